//! What a workload's next pod would be like, and how to change that.

use inject::{
    ANNOTATION_PREFIX, Cluster, Get, OPT_IN, is_proxy, items, value_at,
    view::{self, Handler, Pod},
    without_sidecar,
};
use model::redact;
use serde_json::{Value, json};

use super::rules::Change;
use crate::{
    pod::LivePod,
    setup::{Setup, timing_of},
    webhook::Policy,
};

/// The kinds whose template we read, each with its API and the template's place. A Job's can't be changed.
pub(super) const KINDS: [(&str, &str, &str); 5] = [
    ("deployment", "apps/v1", "/spec/template"),
    ("statefulset", "apps/v1", "/spec/template"),
    ("daemonset", "apps/v1", "/spec/template"),
    ("cronjob", "batch/v1", "/spec/jobTemplate/spec/template"),
    ("job", "batch/v1", "/spec/template"),
];
const STARTUP_PERIOD: u64 = 5;

/// A Namespace, its LimitRanges and its ResourceQuotas, each with its kind.
#[derive(Default)]
pub(crate) struct Surroundings(pub Vec<(&'static str, Value)>);

impl Surroundings {
    /// As the API server and a webhook with default settings would leave it.
    fn admit(&self, template: &Value, namespace: &str) -> Value {
        let (mut pod, mut cluster) = (template.clone(), Cluster::default());
        let mut opts_in = view::of::<Pod>(template).metadata.opts_in();
        for (kind, object) in &self.0 {
            cluster.add("v1", kind, object);
            opts_in |= *kind == "Namespace" && view::of::<Pod>(object).metadata.opts_in();
            for range in
                items(value_at(object, "/spec/limits")).filter(|it| it.at("type") == "Container")
            {
                let containers = pod.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
                for container in containers.into_iter().flatten() {
                    let own = std::mem::replace(
                        container,
                        json!({"resources": {"limits": range.at("default")}}),
                    );
                    json_patch::merge(container, &own);
                }
            }
        }
        if opts_in {
            let patch = Policy::default().review_in(&pod, namespace, cluster).patch;
            json_patch::patch(&mut pod, &patch).ok();
        }
        pod
    }
}

pub(crate) struct Template<'a> {
    /// Such as `deployment/shop`.
    title: &'a str,
    namespace: &'a str,
    /// As the workload has it. Without a workload that we can read, this is its newest pod.
    written: Value,
    /// Where it is in the workload. `None` if a patch would not last, or would be refused.
    place: Option<&'static str>,
    /// As a pod would have it.
    pub admitted: Value,
    surroundings: &'a Surroundings,
}

impl<'a> Template<'a> {
    /// Other webhooks and the chart's settings change a pod too, so if there is a pod of this template, we
    /// go by that.
    pub(crate) fn new(
        (namespace, title): (&'a str, &'a str),
        workload: Option<&Value>,
        newest_pod: Option<Value>,
        surroundings: &'a Surroundings,
    ) -> Option<Self> {
        let kind = KINDS.iter().find(|(kind, ..)| title.split('/').next() == Some(kind));
        let (written, place, admitted) = match workload.zip(kind) {
            Some((workload, &(kind, _, place))) => {
                let counts = ["updatedReplicas", "updatedNumberScheduled", "active"];
                let has_pod =
                    counts.iter().any(|it| workload.at("status").at(it).as_u64() > Some(0));
                let written = value_at(workload, place).clone();
                let admitted = newest_pod.filter(|_| has_pod);
                let admitted = admitted.unwrap_or_else(|| surroundings.admit(&written, namespace));
                // An operator would undo a patch.
                let is_owned = view::of::<LivePod>(workload).metadata.owner().is_some();
                (written, Some(place).filter(|_| kind != "job" && !is_owned), admitted)
            }
            None => (newest_pod.clone()?, None, newest_pod?),
        };
        Some(Self { title, namespace, written, place, admitted, surroundings })
    }

    /// Whether the label would give this container a gate. The webhook may know more than we do, and says so
    /// on a pod that it has skipped.
    pub(crate) fn can_inject(&self, container: &str) -> bool {
        let (pod, mut labelled) = (view::of::<LivePod>(&self.admitted), self.written.clone());
        json_patch::merge(&mut labelled, &label());
        let admit = || self.surroundings.admit(&labelled, self.namespace);
        pod.could_be_injected() && Setup::read(&admit(), container).gate.is_some()
    }

    /// The change in words or as a command, and as a patch of the workload if one will do. `kubectl` begins a
    /// command, and `stuck` are the pods that would hold up a rollout.
    pub(crate) fn spell_out(
        &self,
        change: &Change,
        container: &str,
        kubectl: &[String],
        stuck: &[&str],
    ) -> (String, Option<Value>) {
        let fields = match self.fields_for(change, container) {
            Ok(fields) => fields,
            Err(words) => return (words, None),
        };
        let is_injected_by_command =
            self.place.is_some() && without_sidecar(&self.written).is_some();
        let step = match self.place {
            _ if is_proxy(container) => {
                "Your mesh adds this container, so make this change through its settings"
            }
            _ if is_injected_by_command && matches!(change, Change::StartupProbe(_)) => {
                "Run `readylatch eject` on its manifest, and merge this into the pod's template"
            }
            _ if is_injected_by_command => {
                "Merge this into the pod's template, and run `readylatch inject` again"
            }
            None => "Merge this into the pod's template, and create the pod again",
            Some(place) => {
                let keys = place.rsplit('/').filter(|key| !key.is_empty());
                let patch = keys.fold(fields, |inner, key| json!({key: inner}));
                return (self.command(&patch, kubectl, stuck), Some(patch));
            }
        };
        (format!("{step}: {fields}"), None)
    }

    fn command(&self, patch: &Value, kubectl: &[String], stuck: &[&str]) -> String {
        let line = |words: &[&str]| {
            let all = kubectl.iter().map(String::as_str).chain(["-n", self.namespace]);
            Vec::from_iter(all.chain(words.iter().copied()).map(shell_word)).join(" ")
        };
        let command = line(&["patch", self.title, "-p", &patch.to_string()]);
        // A StatefulSet does not roll out while one of its pods is not Ready.
        match self.title.starts_with("statefulset/") && !stuck.is_empty() {
            true => format!(
                "{command} && {}",
                line(&[&["delete", "pod", "--ignore-not-found"], stuck].concat())
            ),
            false => command,
        }
    }

    /// What is to be merged into the template. The error has words that stand in for it.
    fn fields_for(&self, change: &Change, container: &str) -> Result<Value, String> {
        match change {
            Change::ByHand(words) => Err((*words).into()),
            Change::Inject => Ok(label()),
            Change::Set(name, value) => {
                let key = self.annotation_for(name, container);
                let mut fields = json!({"metadata": {"annotations": {key: value}}});
                if !view::of::<LivePod>(&self.admitted).has_sidecar() {
                    json_patch::merge(&mut fields, &label());
                }
                Ok(fields)
            }
            Change::StartupProbe(allowed) => {
                // A mesh may have rewritten the probes of a pod, so those of the template come first.
                let source = if is_proxy(container) { &self.admitted } else { &self.written };
                let Setup { own_probes, is_init, .. } = Setup::read(source, container);
                let probe = match timing_of(&own_probes.startup) {
                    Some(own) => {
                        json!({"failureThreshold": allowed.as_secs().div_ceil(own.period)})
                    }
                    None => startup_probe(&own_probes.liveness, allowed.as_secs())?,
                };
                let list = if is_init { "initContainers" } else { "containers" };
                Ok(json!({"spec": {list: [{"name": container, "startupProbe": probe}]}}))
            }
        }
    }

    /// A setting is given for one container if the pod has others, or has given it that way before.
    fn annotation_for(&self, setting: &str, container: &str) -> String {
        let (pod, own) = (view::of::<Pod>(&self.admitted), format!("{setting}.{container}"));
        let has_others =
            pod.containers().any(|it| it.name != container && it.liveness_probe.is_some());
        let is_given = pod.metadata.annotations.has(&format!("{ANNOTATION_PREFIX}{own}"));
        // The name of an annotation has 63 characters at most.
        let name = if (has_others || is_given) && own.len() <= 63 { &own } else { setting };
        format!("{ANNOTATION_PREFIX}{name}")
    }
}

fn label() -> Value {
    json!({"metadata": {"labels": {OPT_IN: "true"}}})
}

/// With the check of this liveness probe. If that may hold a secret, the error describes the probe instead.
fn startup_probe(liveness: &Value, seconds: u64) -> Result<Value, String> {
    let timing = json!({"periodSeconds": STARTUP_PERIOD, "failureThreshold": seconds.div_ceil(STARTUP_PERIOD)});
    let handler: Handler = view::of(liveness);
    let words = handler.command().into_iter().flatten().filter_map(Value::as_str);
    let text = Vec::from_iter(words.chain(handler.network_actions().map(|it| &*it.path))).join(" ");
    let has_headers = liveness.pointer("/httpGet/httpHeaders").is_some();
    if liveness.is_null() || has_headers || redact::all(&text) != text {
        return Err(format!(
            "Give it a startupProbe with the check of its livenessProbe, and with {timing}"
        ));
    }
    let keys = ["httpGet", "tcpSocket", "grpc", "exec", "timeoutSeconds"];
    let mut probe = Value::from_iter(
        keys.into_iter().filter_map(|key| Some((key, liveness.get(key)?.clone()))),
    );
    json_patch::merge(&mut probe, &timing);
    Ok(probe)
}

/// Quotes only where it must, and with single quotes, so that JSON stays readable.
fn shell_word(word: &str) -> String {
    match word.chars().all(|it| it.is_ascii_alphanumeric() || "-_./:=@".contains(it)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
