//! The administrator's policy, together with the caches that it needs. So no pod costs a call to the
//! API server.

use std::net::{IpAddr, SocketAddr};

use clap::Args;
use inject::{
    ANNOTATION_PREFIX, Cluster, Get,
    view::{self, Metadata},
};
use k8s_openapi::api::{
    autoscaling::v2::HorizontalPodAutoscaler,
    core::v1::{LimitRange, Namespace, ResourceQuota, Service},
    networking::v1::{Ingress, IngressClass},
};
use kube::Client;
use runtime::terminal::CliError;
use serde_json::{Value, json};

use super::admission::{IMAGE_ANNOTATION, Known, Outcome, Policy};
use crate::{
    api_server::{NotReady, kind},
    cache::{Cache, Update, in_namespace},
    manifests::InjectFlags,
    pod::{LivePod, Workload},
    report::{self, BackOut},
    time,
};

// The controller takes these too, because it has to know what the webhook does with a pod. clap would
// take a doc comment here for the commands' help.
#[derive(Args)]
pub(crate) struct PolicyFlags {
    #[command(flatten)]
    policy: Policy,
    #[command(flatten, next_help_heading = "Defaults for each pod")]
    defaults: InjectFlags,
}

impl PolicyFlags {
    pub(crate) fn into_policy(self) -> Result<Policy, CliError> {
        Ok(Policy { defaults: self.defaults.settings()?, ..self.policy })
    }
}

pub(crate) struct Injector {
    pub policy: Policy,
    /// By kind. A cluster may have thousands of these objects, so each is kept as text.
    rules: Vec<(String, Cache<Box<str>>)>,
    reports: Option<Cache<Vec<BackOut>>>,
    /// The controller's Service, by its name in DNS and by its cluster IP.
    controller: Option<(String, Cache<IpAddr>)>,
}

impl Injector {
    /// Starts the watches that the policy needs. It needs none without a client.
    pub(crate) fn start(policy: Policy, client: Option<&Client>) -> Self {
        let allows_image = policy.allows_image;
        let keep =
            |kind: String| move |it: Update<_>| Some(as_rule(&kind, &it.object, allows_image));
        let kinds = [
            kind::<Namespace>(),
            kind::<LimitRange>(),
            kind::<ResourceQuota>(),
            kind::<HorizontalPodAutoscaler>(),
            kind::<Service>(),
            kind::<Ingress>(),
            kind::<IngressClass>(),
        ];
        let mut injector = Self { rules: Vec::new(), reports: None, controller: None, policy };
        let Some(client) = client else { return injector };
        if injector.policy.reads_namespace_rules {
            let watch = |it| Cache::watch(client, it, None, keep(it.kind.clone()));
            injector.rules.extend(kinds.iter().map(|it| (it.kind.clone(), watch(it))));
        }
        if injector.policy.backs_out {
            injector.reports = Some(Cache::watch(client, &report::kind(), None, only_back_outs));
        }
        injector
    }

    /// Also watches the controller's Service, which is in our own namespace.
    pub(crate) fn with_controller(self, client: &Client, service: &str) -> Self {
        let namespace = self.policy.own_namespace.as_deref().unwrap_or_default();
        let fields = format!("metadata.name={service},metadata.namespace={namespace}");
        let cluster_ip =
            |update: Update<_>| update.object.at("spec").at("clusterIP").as_str()?.parse().ok();
        let cache = Cache::watch(client, &kind::<Service>(), Some(fields), cluster_ip);
        Self { controller: Some((format!("{service}.{namespace}.svc"), cache)), ..self }
    }

    /// DNS may be the very thing that is down when the replicas fail, so the name is the last resort.
    fn controller(&self) -> Option<String> {
        let (name, cache) = self.controller.as_ref()?;
        let ip = cache.read().ok().and_then(|it| it.objects.values().next().copied());
        Some(ip.map_or(name.clone(), |ip| SocketAddr::new(ip, 80).to_string()))
    }

    pub(crate) fn check_caches(&self) -> Result<(), NotReady> {
        self.rules.iter().try_for_each(|(_, cache)| cache.check())?;
        self.controller.iter().try_for_each(|(_, cache)| cache.check())?;
        self.reports.iter().try_for_each(Cache::check)
    }

    pub(crate) fn review(&self, pod: &Value, namespace: &str) -> Outcome {
        let known = self.rules_for(pod, namespace).and_then(|cluster| {
            Ok(Known {
                cluster,
                back_outs: self.back_outs_of(pod, namespace)?,
                controller: self.controller(),
            })
        });
        self.policy.review(pod, namespace, known.map_err(|error| error.to_string()))
    }

    /// The pod's revision, if it would get the sidecar were there no back-out.
    pub(crate) fn would_inject(
        &self,
        pod: &Value,
        namespace: &str,
    ) -> Result<Option<String>, NotReady> {
        let cluster = self.rules_for(pod, namespace)?;
        let revision = self.policy.revision(pod, namespace, &cluster);
        let outcome = self.policy.review_in(pod, namespace, cluster);
        Ok(outcome.skipped.is_none().then_some(revision))
    }

    /// The setting that a pod of this namespace has unless it says otherwise.
    pub(crate) fn setting_in(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<String>, NotReady> {
        let own = self
            .rules_of(namespace, |kind, _| kind == "Namespace")?
            .settings_of(Some(namespace))
            .unwrap_or_default();
        Ok(own.get(name).or(self.policy.defaults.get(name)).cloned())
    }

    /// A namespace may have thousands of autoscalers and Services, so only those that name the pod's
    /// workload or one of its labels are parsed.
    fn rules_for(&self, pod: &Value, namespace: &str) -> Result<Cluster, NotReady> {
        let (live, Metadata { labels, .. }) =
            (view::of::<LivePod>(pod), view::of(pod.at("metadata")));
        let names = labels.0.values().filter_map(Value::as_str).chain([live.workload().name]);
        let names = Vec::from_iter(names.map(|it| json!(it).to_string()));
        self.rules_of(namespace, |kind, text| {
            !matches!(kind, "HorizontalPodAutoscaler" | "Service")
                || names.iter().any(|it| text.contains(it))
        })
    }

    fn rules_of(
        &self,
        namespace: &str,
        is_wanted: impl Fn(&str, &str) -> bool,
    ) -> Result<Cluster, NotReady> {
        let mut cluster = Cluster::default();
        for (kind, cache) in &self.rules {
            let objects = &cache.read()?.objects;
            let own = objects.get(&(String::new(), namespace.into()));
            let within = in_namespace(objects, if kind == "IngressClass" { "" } else { namespace });
            for text in
                own.into_iter().chain(within.map(|(_, it)| it)).filter(|it| is_wanted(kind, it))
            {
                cluster.add("v1", kind, &serde_json::from_str(text).unwrap_or_default());
            }
        }
        Ok(cluster)
    }

    fn back_outs_of(
        &self,
        pod: &Value,
        namespace: &str,
    ) -> Result<Vec<(String, String)>, NotReady> {
        let Some(reports) = &self.reports else { return Ok(Vec::new()) };
        let key = report::key_of(Workload { namespace, ..view::of::<LivePod>(pod).workload() });
        let (reports, now) = (reports.read()?, time::now());
        let back_outs = reports.objects.get(&key).into_iter().flatten();
        let in_force = back_outs.filter(|back_out| back_out.keeps_sidecar_out(now));
        Ok(in_force.map(|back_out| (back_out.revision.clone(), back_out.explain(&key))).collect())
    }
}

/// The rest of a report can be large, and most reports have none.
fn only_back_outs(update: Update<Vec<BackOut>>) -> Option<Vec<BackOut>> {
    let back_outs: Vec<BackOut> = view::of(update.object.at("status").at("marks"));
    let back_outs =
        Vec::from_iter(back_outs.iter().filter(|it| it.keeps_sidecar_out(time::now())).cloned());
    (!back_outs.is_empty()).then_some(back_outs)
}

/// What the planner reads of an object.
fn as_rule(kind: &str, object: &Value, allows_image: bool) -> Box<str> {
    let Metadata { name, namespace, mut labels, mut annotations, .. } =
        view::of(object.at("metadata"));
    labels.0.retain(|_, _| kind == "Namespace");
    annotations.0.retain(|key, _| match kind {
        "Namespace" => !key.starts_with("kubectl.kubernetes.io/"),
        _ => key.ends_with("class"),
    });
    if !allows_image && annotations.0.shift_remove(IMAGE_ANNOTATION).is_some() {
        tracing::warn!(
            namespace = name,
            "{ANNOTATION_PREFIX}image is ignored, because the webhook does not allow it"
        );
    }
    let metadata = json!({"name": name, "namespace": namespace, "labels": labels.0, "annotations": annotations.0});
    let (spec, status) =
        (object.at("spec"), (kind == "ResourceQuota").then(|| object.at("status")));
    let spec = if kind == "Service" { &json!({"selector": spec.at("selector")}) } else { spec };
    json!({"metadata": metadata, "spec": spec, "status": status}).to_string().into()
}
