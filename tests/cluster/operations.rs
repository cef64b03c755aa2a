//! What docs/operations.md says, with its own commands.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use crate::{
    manifest::{pod, sidecar_list, sidecar_of, workload},
    namespace::Namespace,
    support::{
        assert_has,
        fleet::column,
        in_project,
        process::{binary, run, run_with_input},
    },
};

const IMAGE: &str = concat!("readylatch:", env!("CARGO_PKG_VERSION"));
const LAST_RELEASE: &str = "0.3.0";

/// Runs the first commands under that heading, with the namespace as the context's own. Returns
/// what they printed.
#[track_caller]
pub(crate) fn follow(namespace: &Namespace, heading: &str, image: &str) -> String {
    let page = fs::read_to_string(in_project("docs/operations.md")).unwrap();
    let section = page.split_once(&format!("## {heading}\n")).unwrap().1;
    let script = section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, namespace.kubectl("config view --minify --flatten")).unwrap();
    let ours = binary();
    let path = format!(
        "{}:{}",
        Path::new(&ours).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let enter = format!("kubectl config set-context --current --namespace {}", namespace.name);
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", &format!("{enter}\n{script}")]);
    run(shell.env("KUBECONFIG", config.path()).env("PATH", path).env("IMAGE", image)).ok()
}

fn shop(boot_seconds: u32) -> Value {
    let mut shop = workload("apps/v1", "Deployment", pod("shop", boot_seconds));
    shop["spec"]["replicas"] = 2.into();
    shop
}

#[track_caller]
fn assert_runs(namespace: &Namespace, version: &str) {
    namespace.kubectl("rollout status deployment/shop --timeout 240s");
    let status: Value =
        serde_json::from_str(&namespace.readylatch("status deploy/shop --json").ok()).unwrap();
    let versions =
        status["pods"].as_array().unwrap().iter().map(|pod| pod["version"].as_str().unwrap());
    assert_eq!((Vec::from_iter(versions), namespace.restarts()), (vec![version; 2], 0));
}

#[test]
#[ignore = "needs the throwaway node, and tests/cluster/build-old-image"]
fn a_workload_on_the_last_release_is_upgraded_and_taken_back() {
    let namespace = Namespace::unique();
    let mut old_inject = Command::new(in_project("target/images/last-release"));
    namespace.apply(run_with_input(old_inject.arg("inject"), shop(15).to_string().as_bytes()).ok());
    assert_runs(&namespace, LAST_RELEASE);
    namespace.readylatch("pause 1h deploy/shop --reason upgrade").ok();
    let table = namespace.readylatch("status deploy/shop").ok();
    assert_eq!(column(&table, "VERSION"), [LAST_RELEASE; 2]);
    assert_has(column(&table, "REASON")[0], "upgrade (asked by ");
    namespace.readylatch(&format!("drain 1h {}", namespace.pod_names()[0])).ok();
    namespace.readylatch("resume deploy/shop").ok();
    assert_has(&namespace.readylatch("dump deploy/shop").err, "there is no dump");

    assert!(!follow(&namespace, "Upgrade", IMAGE).contains("VERSION"));
    assert_runs(&namespace, env!("CARGO_PKG_VERSION"));
    let mut template = namespace.get("deployment/shop")["spec"]["template"].take();
    assert!(sidecar_of(&mut template)["livenessProbe"].is_null());
    follow(&namespace, "Go back", IMAGE);
    assert_runs(&namespace, LAST_RELEASE);
}

#[test]
fn a_bad_tag_stops_a_rollout_beside_the_old_pods_and_the_sidecar_can_be_removed() {
    let namespace = Namespace::unique();
    namespace.apply(shop(0));
    let template = || namespace.get("deployment/shop")["spec"]["template"].take();
    let original = template();
    namespace.kubectl("rollout status deployment/shop --timeout 240s");
    follow(&namespace, "Upgrade", IMAGE);

    namespace.kubectl("set image deployment/shop readylatch=localhost:1/readylatch:typo");
    let mut table = String::new();
    namespace.until("the pull has failed", || {
        table = namespace.readylatch("status deploy/shop").out;
        table.contains("ImagePullBackOff")
    });
    assert_eq!(column(&table, "PHASE"), ["pending", "ready", "ready"]);
    let stuck = namespace.pod(column(&table, "POD")[0]);
    if sidecar_list() == "containers" {
        stuck.gets_event("FailedPostStartHook");
    } else {
        assert_eq!(stuck.app()["state"]["waiting"]["reason"], "PodInitializing");
    }
    follow(&namespace, "Go back", IMAGE);
    assert_runs(&namespace, env!("CARGO_PKG_VERSION"));

    follow(&namespace, "Remove it", IMAGE);
    assert_eq!(template(), original);
}
