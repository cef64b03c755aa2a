//! The chart, installed for one test.

use std::{
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::{
    manifest::{has_sidecar, pod},
    namespace::Namespace,
    support::{
        in_project,
        process::{Ran, run, run_with_input},
    },
};

pub const CONFIGURATION: &str = "mutatingwebhookconfiguration/00-readylatch";
/// A cluster has room for one.
static INSTALLED: Mutex<()> = Mutex::new(());

pub struct Release {
    helm: &'static str,
    pub own: Namespace,
    /// It has the label.
    pub shop: Namespace,
    _turn: MutexGuard<'static, ()>,
}

impl Release {
    pub fn prepare(helm: &'static str) -> Self {
        let (_turn, own) = (
            INSTALLED.lock().unwrap_or_else(PoisonError::into_inner),
            Namespace::in_the_charts_place(),
        );
        Self { helm, shop: labelled(own.another()), own, _turn }
    }

    /// It is returned once the installed webhook injects its pods.
    pub fn another_shop(&self) -> Namespace {
        let shop = labelled(self.own.another());
        shop.until("pods are injected", || has_sidecar(&admitted(&shop, &pod("a", 0))));
        shop
    }

    pub fn helm(&self, arguments: &str) -> Ran {
        run(Command::new(self.helm).args(arguments.split_whitespace()).args(["-n", &self.own.name]))
    }

    pub fn install(&self, values: &str) {
        let (chart, version) = (in_project("deploy/chart"), env!("CARGO_PKG_VERSION"));
        self.helm(&format!(
            "upgrade --install readylatch {chart} --set image=readylatch:{version} {values}"
        ))
        .ok();
        self.own.kubectl("rollout status deployment/readylatch --timeout 240s");
        self.own.kubectl("rollout status deployment/readylatch-controller --timeout 240s");
    }

    pub fn restart_controller(&self) {
        self.own.kubectl("delete pod -l app.kubernetes.io/component=controller");
        self.own.kubectl("rollout status deployment/readylatch-controller --timeout 240s");
    }

    /// The names of the webhook's pods.
    pub fn replicas(&self) -> Vec<Value> {
        let pods = self.own.pods("app.kubernetes.io/component=webhook");
        pods.into_iter().map(|mut pod| pod["metadata"]["name"].take()).collect()
    }

    /// A dry run in the namespace that has the label.
    pub fn try_to_create(&self, pod: &Value) -> Ran {
        try_to_create(&self.shop, "-o json", pod)
    }

    pub fn injects(&self) {
        self.shop.until("pods are injected", || has_sidecar(&admitted(&self.shop, &pod("a", 0))));
    }

    /// Each entry's, in PEM.
    pub fn bundles(&self) -> [String; 2] {
        let configuration = self.own.get(CONFIGURATION);
        [0, 1].map(|n| decoded(&configuration["webhooks"][n]["clientConfig"]["caBundle"]))
    }

    pub fn ca(&self) -> String {
        decoded(&self.own.get("secret/readylatch-ca")["data"]["ca.crt"])
    }

    pub fn may(&self, account: &str, what: &str) -> bool {
        let account = format!("system:serviceaccount:{}:{account}", self.own.name);
        run(&mut self.own.command(&format!("auth can-i {what} --as {account}"))).code == 0
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if thread::panicking() {
            println!(
                "{}",
                run(&mut self.own.command("logs -l app.kubernetes.io/name=readylatch --prefix"))
                    .out
            );
        }
        self.helm("uninstall readylatch");
        run(&mut self
            .own
            .command("wait --for delete crd/probereports.readylatch.internal --timeout 60s"));
    }
}

fn labelled(shop: Namespace) -> Namespace {
    shop.kubectl(&format!("label namespace {} readylatch/inject=true", shop.name));
    shop
}

fn decoded(field: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(field.as_str().unwrap_or_default()).unwrap()).unwrap()
}

pub fn try_to_create(namespace: &Namespace, flags: &str, object: &Value) -> Ran {
    let mut create =
        namespace.command(&format!("create --dry-run=server --validate=false {flags} -f -"));
    run_with_input(&mut create, object.to_string().as_bytes())
}

pub fn admitted(namespace: &Namespace, pod: &Value) -> Value {
    serde_json::from_str(&try_to_create(namespace, "-o json", pod).ok()).unwrap()
}
