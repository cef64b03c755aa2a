//! The flags that aim a command at pods in a cluster, and the search for those pods.

use std::{collections::BTreeMap, path::Path, time::Duration};

use clap::{Args, builder::TypedValueParser, value_parser};
use inject::{
    Get,
    view::{self, Expression, Selector},
};
use model::{Probe, duration};
use runtime::terminal::note;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::kubectl::{Kubectl, KubectlError};
use crate::{
    pod::{LivePod, Metadata, Workload},
    report::{self, BackOutState, Cause, Report},
};

/// The pods of these kinds are told by their owner too, because another workload's pods, such as a
/// canary's, can match the same selector.
const OWNERS: [&str; 5] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job"];

/// The kinds that have pods, each with its short name.
const KINDS: [(&str, &str); 9] = [
    ("po", "pod"),
    ("deploy", "deployment"),
    ("sts", "statefulset"),
    ("ds", "daemonset"),
    ("rs", "replicaset"),
    ("job", "job"),
    ("cj", "cronjob"),
    ("ro", "rollout"),
    ("svc", "service"),
];

/// It takes each of kubectl's spellings, such as `deploy` or `Deployments.apps`.
pub(super) fn kind_named(word: &str) -> Option<&'static str> {
    let word = word.split('.').next().filter(|_| !word.contains('/'))?.to_lowercase();
    let is_it = |(short, long): &(&str, &str)| {
        word == *short || word.strip_suffix('s').unwrap_or(&word) == *long
    };
    KINDS.into_iter().find(is_it).map(|(_, long)| long)
}

/// The pods that a command is aimed at, and the way to their cluster.
pub struct Target {
    pub kubectl: Kubectl,
    /// Each is `TYPE/NAME`, or the name of a pod.
    pub names: Vec<String>,
    pub selector: Option<String>,
    pub namespaces: Namespaces,
    /// `None` for every container that has a gate.
    pub container: Option<String>,
}

pub enum Namespaces {
    /// The one that kubectl's context names.
    Current,
    One(String),
    All,
}

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error(transparent)]
    Kubectl(#[from] KubectlError),
    #[error("{0} selects no pods")]
    NoSelector(String),
    #[error("{0} has no pods that are still running")]
    NoPods(String),
    #[error("{0} has no pods: {1}")]
    Refused(String, String),
    #[error("no pod matches")]
    NoMatch,
    #[error("no pod here has the sidecar, or has opted in to it")]
    NoSidecars,
}

#[derive(Deserialize)]
pub(crate) struct List<T> {
    pub items: Vec<T>,
}

#[derive(Deserialize)]
struct Namespace {
    metadata: Metadata,
}

impl Target {
    /// Whether the user has said which pods, and not only which cluster.
    pub fn names_pods(&self) -> bool {
        !self.names.is_empty()
            || self.selector.is_some()
            || !matches!(self.namespaces, Namespaces::Current)
    }

    /// Gives at least one, in the order of their namespaces and names. Pods that were named or selected are all
    /// included, so that nobody takes one without the sidecar for paused. Of whole namespaces, those that have
    /// nothing to do with us are left out.
    pub async fn find(&self) -> Result<Vec<LivePod>, TargetError> {
        let mut pods = Vec::new();
        for name in &self.names {
            pods.extend(self.pods_of(name).await?);
        }
        if self.names.is_empty() {
            pods = self.pods(self.selector.as_deref()).await?;
        }
        let key = |pod: &LivePod| (pod.metadata.namespace.clone(), pod.metadata.name.clone());
        pods.sort_by_cached_key(key);
        pods.dedup_by_key(|pod| key(pod));
        if let Err(error) = self.read_namespaces(&mut pods).await {
            note(&format!("can't tell whether a namespace has opted in: {error}"));
        }
        let is_whole_namespace = self.names.is_empty() && self.selector.is_none();
        pods.retain(|pod| !is_whole_namespace || pod.has_sidecar() || pod.opts_in());
        // In a sidecar that was written by hand, a gate need not have its container's name.
        if let Some(name) = &self.container
            && pods.iter().any(|pod| pod.has_container(name))
        {
            pods.retain(|pod| pod.has_container(name));
        }
        self.read_reports(&mut pods).await;
        match (pods.is_empty(), is_whole_namespace) {
            (false, _) => Ok(pods),
            (true, false) => Err(TargetError::NoMatch),
            (true, true) => Err(TargetError::NoSidecars),
        }
    }

    /// The pods of the target's namespaces that have not ended.
    pub(super) async fn pods(&self, selector: Option<&str>) -> Result<Vec<LivePod>, KubectlError> {
        let selector = format!("--selector={}", selector.unwrap_or_default());
        let list: List<LivePod> =
            self.kubectl.json(&["get", "pods", &self.scope(), &selector]).await?;
        Ok(list.items.into_iter().filter(|pod| !pod.has_ended()).collect())
    }

    pub(super) async fn pods_of(&self, name: &str) -> Result<Vec<LivePod>, TargetError> {
        let name = if name.contains('/') { name.into() } else { format!("pod/{name}") };
        let object: Value = self.kubectl.json(&["get", &name, &self.scope()]).await?;
        let kind = object.at("kind").as_str().unwrap_or_default();
        if kind == "Pod" {
            return Ok(vec![LivePod::deserialize(&object).map_err(KubectlError::from)?]);
        }
        let selector = selector_of(object.at("spec").at("selector"));
        if selector.is_empty() {
            return Err(TargetError::NoSelector(name));
        }
        let mut pods = self.pods(Some(&selector)).await?;
        pods.retain(|pod| {
            let mut owners = [pod.controller(), pod.workload()].into_iter();
            !OWNERS.contains(&kind)
                || owners.any(|it| it.kind == kind && object.at("metadata").at("name") == it.name)
        });
        if !pods.is_empty() {
            return Ok(pods);
        }
        // A workload whose pods are refused has none that could show its back-out.
        let metadata: Metadata = view::of(object.at("metadata"));
        let key =
            report::key_of(Workload { namespace: &metadata.namespace, kind, name: &metadata.name });
        let why = self.reports().await.get(&key).and_then(|report| {
            let back_out =
                report.status.back_outs.first().filter(|it| it.cause == Cause::PodRefused)?;
            let wants_pods = *object.at("spec").at("replicas") != 0;
            (wants_pods && back_out.state != BackOutState::Lapsed).then(|| back_out.explain(&key))
        });
        Err(match why {
            Some(why) => TargetError::Refused(name, why),
            None => TargetError::NoPods(name),
        })
    }

    /// By namespace and name. A cluster without the controller has no such resource, and so none.
    async fn reports(&self) -> BTreeMap<(String, String), Report> {
        let reports =
            self.kubectl.json::<List<Report>>(&["get", report::RESOURCE, &self.scope()]).await;
        reports.into_iter().flat_map(|list| list.items).map(|it| (it.key(), it)).collect()
    }

    /// All of them, or else just this one. Who has rights in one namespace can usually get it, but not list them.
    pub(super) async fn namespaces<T: DeserializeOwned + Send + 'static>(
        &self,
        name: &str,
    ) -> Result<Vec<T>, KubectlError> {
        Ok(match self.namespaces {
            Namespaces::All => self.kubectl.json::<List<T>>(&["get", "namespaces"]).await?.items,
            _ => vec![self.kubectl.json(&["get", "namespace", name]).await?],
        })
    }

    /// A namespace's label matters only to a pod that has no sidecar.
    async fn read_namespaces(&self, pods: &mut [LivePod]) -> Result<(), KubectlError> {
        let Some(pod) = pods.iter().find(|pod| !pod.has_sidecar()) else { return Ok(()) };
        let namespaces: Vec<Namespace> = self.namespaces(&pod.metadata.namespace).await?;
        let by_name = BTreeMap::from_iter(
            namespaces.iter().map(|it| (&it.metadata.name, it.metadata.opt_in())),
        );
        for pod in pods {
            let opt_in = by_name.get(&pod.metadata.namespace).copied().unwrap_or_default();
            [pod.namespace_opts_in, pod.namespace_is_annotated] =
                opt_in.map(|it| it == Some("true"));
        }
        Ok(())
    }

    /// A pod that the controller would replace, but may not delete, has the reason only in its workload's
    /// report. That also has the causes which only the kubelet's events tell.
    async fn read_reports(&self, pods: &mut [LivePod]) {
        // With a blocked port and an exec readiness probe, a pod is ready between its restarts.
        let may_be_blocked = |pod: &LivePod| {
            pod.apps().any(|app| {
                let asks_us = |probe| pod.probe_on_our_port(&app.name, probe).is_some();
                app.restart_count > 0 && asks_us(Probe::Liveness) && !asks_us(Probe::Readiness)
            })
        };
        let may_be_stuck = |pod: &LivePod| match pod.has_sidecar() {
            true => !pod.is_ready() || may_be_blocked(pod),
            false => !pod.has_been_ready() && pod.apps().any(|app| app.restart_count > 0),
        };
        let has_ending =
            |pod: &LivePod| pod.has_sidecar() && pod.apps().any(|it| it.termination().is_some());
        if !pods
            .iter()
            .any(|pod| has_ending(pod) || (may_be_stuck(pod) && pod.revision().is_some()))
        {
            return;
        }
        let reports = self.reports().await;
        let explain = |pod: &LivePod| {
            let key = report::key_of(pod.workload());
            let back_out = reports.get(&key)?.back_out(pod.revision()?)?;
            let applies = !pod.is_ready() || back_out.cause == Cause::PortUnreachable;
            match (pod.has_sidecar(), back_out.state) {
                (
                    true,
                    BackOutState::Testing | BackOutState::BackedOut | BackOutState::Reported,
                ) => applies.then(|| back_out.explain(&key)),
                (false, BackOutState::Withdrawn) => Some(
                    "it went without the sidecar as a trial, and does not start that way; \
                     delete the pod, and its replacement gets the sidecar"
                        .into(),
                ),
                _ => None,
            }
        };
        for pod in pods {
            pod.back_out = if may_be_stuck(pod) { explain(pod) } else { None };
            let endings = reports
                .get(&report::key_of(pod.workload()))
                .into_iter()
                .flat_map(|it| it.status.endings());
            pod.recorded =
                endings.filter(|it| it.pod.as_ref() == Some(&pod.metadata.name)).cloned().collect();
        }
    }

    pub(super) fn spans_namespaces(&self) -> bool {
        matches!(self.namespaces, Namespaces::All)
    }

    /// The objects of a resource in the target's namespaces that have these `fields`.
    pub(super) async fn list<T: DeserializeOwned + Send + 'static>(
        &self,
        api_version: &str,
        resource: &str,
        fields: &str,
    ) -> Result<Vec<T>, KubectlError> {
        let (root, plural) =
            (if api_version == "v1" { "api" } else { "apis" }, resource.split('.').next());
        let list: List<T> = match self.spans_namespaces() {
            true => {
                let path = format!(
                    "/{root}/{api_version}/{}?fieldSelector={fields}",
                    plural.unwrap_or_default()
                );
                self.kubectl.raw(&path).await?
            }
            false => {
                let fields = format!("--field-selector={fields}");
                self.kubectl.json(&["get", resource, &self.scope(), &fields]).await?
            }
        };
        Ok(list.items)
    }

    pub(super) fn container(&self) -> Option<&str> {
        self.container.as_deref()
    }

    pub(super) fn name_of(&self, pod: &LivePod) -> String {
        let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
        if self.spans_namespaces() { format!("{namespace}/{name}") } else { name.clone() }
    }

    /// kubectl takes an empty namespace for that of the context.
    pub(super) fn scope(&self) -> String {
        match &self.namespaces {
            Namespaces::Current => "--namespace=".into(),
            Namespaces::One(name) => format!("--namespace={name}"),
            Namespaces::All => "--all-namespaces".into(),
        }
    }
}

/// A workload's LabelSelector, or a Service's plain map of labels, as `--selector` takes it.
fn selector_of(selector: &Value) -> String {
    let Selector { match_labels, match_expressions } = view::of(selector);
    let labels = selector.as_object().into_iter().flatten().chain(&match_labels.0);
    let labels = labels.filter_map(|(key, it)| Some(format!("{key}={}", it.as_str()?)));
    let expressions = match_expressions.iter().map(|Expression { key, operator, values }| {
        let values = Vec::from_iter(values.iter().filter_map(Value::as_str)).join(",");
        match operator.as_str() {
            "In" => format!("{key} in ({values})"),
            "NotIn" => format!("{key} notin ({values})"),
            "DoesNotExist" => format!("!{key}"),
            _ => key.into(),
        }
    });
    Vec::from_iter(labels.chain(expressions)).join(",")
}

/// Under this name kubectl finds us, and runs us as `kubectl readylatch`.
const PLUGIN: &str = "kubectl-readylatch";

// Serialized, these are the flags that each call of kubectl gets. clap would show a doc comment as help.
#[derive(Args, Serialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Pods in a cluster, through kubectl")]
#[group(id = "target", conflicts_with = "state_dir")]
pub struct TargetFlags {
    /// A workload or a pod, such as deploy/shop or pod/shop-0. With no target, and none of -l, -n
    /// and -A, the command is for the pod that it runs in
    #[arg(value_name = "TARGET", help_heading = None, conflicts_with_all = ["selector", "all_namespaces"])]
    #[serde(skip)]
    pub names: Vec<String>,
    /// The pods that have these labels, such as app=shop
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = not_empty)]
    #[serde(skip)]
    selector: Option<String>,
    /// The namespace to look in. By itself it means all of its pods
    #[arg(short, long, value_name = "NAME", value_parser = not_empty)]
    #[serde(skip)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    #[serde(skip)]
    all_namespaces: bool,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME", value_parser = not_empty)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, value_name = "FILE", value_parser = not_empty)]
    kubeconfig: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER", value_parser = not_empty, hide_short_help = true)]
    #[serde(rename = "as")]
    as_user: Option<String>,
    /// The UID to impersonate
    #[arg(long, value_name = "UID", value_parser = not_empty, hide_short_help = true)]
    as_uid: Option<String>,
    /// The kubeconfig user to use
    #[arg(long, value_name = "NAME", value_parser = not_empty, hide_short_help = true)]
    user: Option<String>,
    /// The kubeconfig cluster to use
    #[arg(long, value_name = "NAME", value_parser = not_empty, hide_short_help = true)]
    cluster: Option<String>,
    /// The API server's address
    #[arg(short, long, value_name = "URL", value_parser = not_empty, hide_short_help = true)]
    server: Option<String>,
    /// A bearer token for the API server
    #[arg(long, value_name = "TOKEN", value_parser = not_empty, hide_short_help = true)]
    token: Option<String>,
    /// The API server's CA
    #[arg(long, value_name = "FILE", value_parser = not_empty, hide_short_help = true)]
    certificate_authority: Option<String>,
    /// A client certificate for the API server
    #[arg(long, value_name = "FILE", value_parser = not_empty, hide_short_help = true)]
    client_certificate: Option<String>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", value_parser = not_empty, hide_short_help = true)]
    client_key: Option<String>,
    /// The name in the API server's certificate
    #[arg(long, value_name = "NAME", value_parser = not_empty, hide_short_help = true)]
    tls_server_name: Option<String>,
    /// kubectl's cache
    #[arg(long, value_name = "DIR", value_parser = not_empty, hide_short_help = true)]
    cache_dir: Option<String>,
    /// A group to impersonate. You can give several
    #[arg(long, value_name = "GROUP", value_parser = not_empty, hide_short_help = true)]
    as_group: Vec<String>,
    /// Do not check the API server's certificate
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_short_help = true)]
    insecure_skip_tls_verify: Option<String>,
    /// Show kubectl's log at this level
    #[arg(short, long, value_name = "LEVEL", value_parser = value_parser!(u8).map(|it| it.to_string()), hide_short_help = true)]
    v: Option<String>,
    /// How long each call of kubectl may take [default: 15s]
    #[arg(long, value_name = "D", value_parser = request_timeout)]
    #[serde(skip)]
    request_timeout: Option<Duration>,
}

/// kubectl takes an empty value for none, so an unset shell variable would widen the target.
fn not_empty(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("it must not be empty") } else { Ok(text.into()) }
}

/// kubectl also takes bare seconds, and 0 for no limit.
fn request_timeout(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(0) => Ok(duration::MAX),
        Ok(seconds) => Ok(Duration::from_secs(seconds).min(duration::MAX)),
        Err(_) => duration::parse_positive(text).map_err(|error| error.to_string()),
    }
}

pub fn is_plugin() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(PLUGIN))
}

impl TargetFlags {
    /// `None` if the command is for the sidecar beside us.
    pub fn cluster(self, container: Option<String>) -> Option<Target> {
        let target = self.into_target(container);
        (target.names_pods() || target.kubectl.has_flags() || is_plugin()).then_some(target)
    }

    pub(super) fn into_target(self, container: Option<String>) -> Target {
        let mut flags = Vec::new();
        for (name, given) in json!(self).as_object().into_iter().flatten() {
            let values = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
            flags.extend(values.iter().filter_map(|it| Some(format!("--{name}={}", it.as_str()?))));
        }
        let namespaces = match self.namespace {
            Some(name) => Namespaces::One(name),
            None if self.all_namespaces => Namespaces::All,
            None => Namespaces::Current,
        };
        let names = match &self.names[..] {
            [kind, names @ ..] if !names.is_empty() && kind_named(kind).is_some() => {
                names.iter().map(|name| format!("{kind}/{name}")).collect()
            }
            _ => self.names,
        };
        let timeout = self.request_timeout.unwrap_or(Duration::from_secs(15));
        let kubectl = Kubectl::new(flags, timeout);
        Target { kubectl, names, selector: self.selector, namespaces, container }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_shapes_of_selector_are_written_as_kubectl_takes_them() {
        assert_eq!(selector_of(&json!({"app": "shop", "tier": ""})), "app=shop,tier=");
        let expressions = json!([
            {"key": "a", "operator": "In", "values": ["1", "2"]},
            {"key": "b", "operator": "NotIn", "values": ["3"]},
            {"key": "c", "operator": "Exists"},
            {"key": "d", "operator": "DoesNotExist"},
        ]);
        assert_eq!(
            selector_of(&json!({"matchLabels": {"app": "shop"}, "matchExpressions": expressions})),
            "app=shop,a in (1,2),b notin (3),c,!d"
        );
        assert_eq!(selector_of(&Value::Null), "");
    }
}
