//! `readylatch advise`: reads the record and the live pods, and writes what the `rules` find as a
//! command that can be pasted.

use std::collections::BTreeMap;

use inject::{
    ANNOTATION_PREFIX, Get, OPT_IN, is_proxy,
    view::{self, NAME, probe_field},
    with_prefix,
};
use model::text::inert_lines;
use runtime::terminal::{CliError, note, say, say_json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    kubectl::KubectlError,
    reports::{ReportFlags, Reports},
    rules::{self, Case, Change, Finding, Rule},
    target::List,
};
use crate::{
    pod::LivePod,
    report::{self, RETENTION, Report},
    setup::Setup,
    time::{self, UnixTime},
};

#[derive(Serialize)]
struct Advice {
    namespace: String,
    workload: String,
    container: String,
    rule: Rule,
    evidence: String,
    change: String,
}

/// What is kept of each pod of a list, which may be long.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct PodWithSetup {
    pod: LivePod,
    setups: BTreeMap<String, Setup>,
    /// The names of its own annotations that are our settings.
    settings: Vec<String>,
}

impl From<Value> for PodWithSetup {
    fn from(object: Value) -> Self {
        let spec: view::Pod = view::of(&object);
        let setups = spec.containers().map(|it| (it.name.clone(), Setup::read(&object, &it.name)));
        let annotations = view::of(object.at("metadata").at("annotations"));
        let settings = with_prefix(&annotations, ANNOTATION_PREFIX).into_keys().collect();
        Self { pod: view::of(&object), setups: setups.collect(), settings }
    }
}

pub async fn advise(flags: ReportFlags) -> Result<(), CliError> {
    let now = time::now();
    let Reports { cluster, is_json, mut reports, beginning } = flags.read(now).await?;
    let mut pods = BTreeMap::<_, Vec<PodWithSetup>>::new();
    if !reports.is_empty() {
        let list = cluster
            .kubectl
            .json::<List<PodWithSetup>>(&["get", "pods", &cluster.target.scope()])
            .await;
        let list = list.map_err(|error| match error {
            KubectlError::Forbidden(_) => {
                CliError::Failed(format!("{error}; you need the right to list pods"))
            }
            other => other.into(),
        })?;
        for live in list.items.into_iter().filter(|it| !it.pod.has_ended()) {
            pods.entry(report::key_of(live.pod.workload())).or_default().push(live);
        }
    }
    let mut advice = Vec::new();
    for report in &mut reports {
        report.status.restarts.retain(|it| now < it.at + RETENTION);
        report.status.boots.retain(|it| now < it.at + RETENTION);
        advice.extend(advice_for(report, pods.get(&report.key()).map_or(&[], Vec::as_slice), now));
    }
    if is_json {
        return say_json(&json!({"advice": advice}));
    }
    let paragraphs =
        advice.iter().map(|Advice { namespace, workload, container, rule, evidence, change }| {
            let rule: &str = rule.into();
            format!(
                "{workload} in {namespace}, container {container}: {rule}\n  {evidence}\n  {change}"
            )
        });
    match Vec::from_iter(paragraphs).join("\n\n").as_str() {
        "" => note(&format!("nothing in the record calls for a change; {beginning}")),
        text => say(&inert_lines(text))?,
    }
    Ok(())
}

/// The newest pod shows how the workload is set up now. One that has no pod gets no advice.
fn advice_for(report: &Report, pods: &[PodWithSetup], now: UnixTime) -> Vec<Advice> {
    let Some(newest) = pods.iter().max_by_key(|it| it.pod.metadata.created_at()) else {
        return Vec::new();
    };
    let mut advice = Vec::new();
    for (container, setup) in &newest.setups {
        let alike = pods.iter().filter(|it| {
            it.setups.get(container).is_some_and(|it| it.fingerprint == setup.fingerprint)
        });
        let case = Case {
            restarts: report
                .status
                .restarts
                .iter()
                .filter(|it| it.container == *container)
                .collect(),
            boots: report.status.boots.iter().filter(|it| it.container == *container).collect(),
            setup,
            can_inject: newest.pod.could_be_injected() && !setup.is_init && !is_proxy(container),
            has_been_ready: alike.clone().any(|it| it.pod.has_been_ready()),
            ready_for: alike.filter_map(|it| Some(now.saturating_sub(it.pod.ready_since()?))).max(),
        };
        advice.extend(rules::apply(&case).into_iter().map(|Finding { rule, evidence, change }| {
            Advice {
                namespace: newest.pod.metadata.namespace.clone(),
                workload: report.spec.workload.clone(),
                container: container.clone(),
                rule,
                evidence,
                change: newest.spell_out(&change, container, setup, pods),
            }
        }));
    }
    advice
}

impl PodWithSetup {
    fn spell_out(
        &self,
        change: &Change,
        container: &str,
        setup: &Setup,
        replicas: &[Self],
    ) -> String {
        let list = if setup.is_init { "initContainers" } else { "containers" };
        let in_container =
            |field: &str, value| json!({"spec": {list: [{"name": container, field: value}]}});
        let annotation = |name: &str, value| json!({"metadata": {"annotations": {format!("{ANNOTATION_PREFIX}{name}"): value}}});
        let label = json!({"metadata": {"labels": {OPT_IN: "true"}}});
        let (template, is_for_inject) = match change {
            Change::Inject => (label, false),
            Change::Set(name, value) => {
                let mut template =
                    annotation(&self.name_of_setting(name, container), value.as_str());
                if !self.pod.has_sidecar() {
                    json_patch::merge(&mut template, &label);
                }
                (template, true)
            }
            Change::Probe(probe, field, value) => {
                (in_container(probe_field(*probe), json!({*field: value})), true)
            }
            Change::MemoryLimit(amount) if container == NAME => {
                (annotation("memory-limit", amount), true)
            }
            Change::MemoryLimit(amount) => {
                // A request that equals the limit is what makes the pod Guaranteed, so it rises too.
                let [request, limit] =
                    [&setup.resources.requests, &setup.resources.limits].map(|it| it.get("memory"));
                let lists = ["limits"].into_iter().chain((request == limit).then_some("requests"));
                (
                    in_container(
                        "resources",
                        lists.map(|list| (list, json!({"memory": amount}))).collect(),
                    ),
                    false,
                )
            }
            Change::ByHand(what) => return what.clone(),
        };
        if is_proxy(container) {
            return format!(
                "Your mesh adds this container, so make this change through its settings: {template}"
            );
        }
        // The webhook injects each pod anew, but what `inject` has written stays as it is.
        if is_for_inject && self.pod.has_sidecar() && self.pod.revision().is_none() {
            return format!(
                "Merge this into the pod's template, and run `readylatch inject` again: {template}"
            );
        }
        let workload = self.pod.workload();
        // The API server does not check the name of a pod's owner, and this one is going into a shell.
        let is_plain =
            workload.name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it));
        let patch = match workload.kind {
            "Deployment" | "StatefulSet" | "DaemonSet" if is_plain => {
                json!({"spec": {"template": template}})
            }
            "CronJob" if is_plain => {
                json!({"spec": {"jobTemplate": {"spec": {"template": template}}}})
            }
            _ => {
                return format!(
                    "Merge this into the pod's template, and create the pod again: {template}"
                );
            }
        };
        let kubectl = format!("kubectl -n {}", workload.namespace);
        let mut command = format!("{kubectl} patch {} -p '{patch}'", workload.title());
        // A StatefulSet does not roll out while one of its pods is not Ready.
        let unready =
            replicas.iter().filter(|it| workload.kind == "StatefulSet" && !it.pod.is_ready());
        let unready = Vec::from_iter(unready.map(|it| &*it.pod.metadata.name));
        if !unready.is_empty() {
            command += &format!(" && {kubectl} delete pod {}", unready.join(" "));
        }
        command
    }

    /// A setting is given for one container if the pod has others, or has given it that way before.
    fn name_of_setting(&self, name: &str, container: &str) -> String {
        let own = format!("{name}.{container}");
        let has_others = self
            .setups
            .iter()
            .any(|(other, it)| other != container && it.probes.liveness.is_some());
        // The name of an annotation has 63 characters at most.
        if (has_others || self.settings.contains(&own)) && own.len() <= 63 {
            own
        } else {
            name.into()
        }
    }
}
