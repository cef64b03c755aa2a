//! `readylatch advise`: reads the record, the workloads and their pods, and prints what the `rules` find.

use std::{collections::BTreeMap, time::Duration};

use clap::Args;
use futures_util::{StreamExt, future::join_all};
use inject::{
    Get,
    view::{self, NAME, Pod},
};
use model::{
    Phase, Probe,
    text::{first_few, inert_lines},
};
use runtime::terminal::{CliError, note, say, say_json};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    kubectl::KubectlError,
    log::{self, LoggedState},
    proxy::{self, Proxy},
    remote,
    reports::{ReportFlags, Reports},
    rules::{self, Case, Failure, Finding, Replica, Rule},
    target::Target,
    template::{KINDS, Surroundings, Template},
};
use crate::{
    controller::{Event, ProbeFailure},
    pod::{KubeletStatus, LivePod},
    report::{self, RETENTION, ReportStatus},
    setup::Setup,
    time::{self, UnixTime},
};

/// A workload that has had an ending within this time is not said to be well.
const LATELY: Duration = Duration::from_secs(3600);

#[derive(Args)]
#[group(skip)]
pub struct AdviseArguments {
    /// Name the workloads that depend on the latch, with the startupProbe that each needs without it
    #[arg(long)]
    without_sidecar: bool,
    /// Exit with 1 if there is advice
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    record: ReportFlags,
}

#[derive(Debug, Serialize)]
pub(crate) struct Advice {
    namespace: String,
    workload: String,
    container: String,
    pub rule: Rule,
    pub evidence: String,
    pub change: String,
    patch: Option<Value>,
}

/// All that we have read about one workload.
#[derive(Default)]
pub(crate) struct Dossier {
    pub namespace: String,
    /// Such as `deployment/shop`.
    pub title: String,
    pub record: ReportStatus,
    pub object: Option<Value>,
    /// A cluster has thousands, and few have to be parsed in full.
    pub pods: Vec<(LivePod, Box<RawValue>)>,
}

/// What is the same for every workload.
#[derive(Default)]
pub(crate) struct Adviser {
    pub without_sidecar: bool,
    pub container: Option<String>,
    /// The words that begin a command.
    pub kubectl: Vec<String>,
    /// By their pod's namespace and UID.
    pub failures: BTreeMap<String, Vec<ProbeFailure>>,
    /// By their pod's UID.
    pub logged: BTreeMap<String, Vec<LoggedState>>,
    pub now: UnixTime,
}

pub async fn advise(arguments: AdviseArguments) -> Result<(), CliError> {
    proxy::until_a_signal(print_advice(arguments)).await
}

async fn print_advice(arguments: AdviseArguments) -> Result<(), CliError> {
    let (AdviseArguments { without_sidecar, exit_code, record }, now) = (arguments, time::now());
    let reports = record.read(now).await?;
    let mut dossiers = read_dossiers(&reports, now).await?;
    let Reports { target, output, beginning, .. } = reports;
    let mut adviser = Adviser {
        without_sidecar,
        container: target.container.clone(),
        kubectl: target.kubectl.words_to_paste(),
        logged: if without_sidecar { BTreeMap::new() } else { read_logs(&target, &dossiers).await },
        failures: BTreeMap::new(),
        now,
    };
    let unnamed =
        Vec::from_iter(dossiers.iter().filter(|it| adviser.is_doubtful(it)).map(Dossier::name));
    dossiers.retain(|it| it.record.last_entry_at().is_some() || it.has_unready_pod());
    let surroundings = read_surroundings(&target, &mut dossiers, &mut adviser).await;
    let none = Surroundings::default();
    let advice = dossiers
        .iter()
        .flat_map(|it| adviser.advise(it, surroundings.get(&it.namespace).unwrap_or(&none)));
    let advice = Vec::from_iter(advice);
    let paragraphs = advice.iter().map(
        |Advice { namespace, workload, container, rule, evidence, change, .. }| {
            let rule: &str = rule.into();
            format!(
                "{workload} in {namespace}, container {container}: {rule}\n  {evidence}\n  {change}"
            )
        },
    );
    if output.is_json() {
        say_json(&json!({"advice": advice}))?;
    } else if !advice.is_empty() {
        say(&inert_lines(&Vec::from_iter(paragraphs).join("\n\n")))?;
    }
    let named =
        Vec::from_iter(advice.iter().map(|it| format!("{} in {}", it.workload, it.namespace)));
    let unnamed = Vec::from_iter(unnamed.into_iter().filter(|it| !named.contains(it)));
    match (first_few(&unnamed), without_sidecar) {
        (_, _) if unnamed.is_empty() && !advice.is_empty() => {}
        (_, false) if unnamed.is_empty() => {
            note(&format!("nothing in the record calls for a change; {beginning}"))
        }
        (_, true) if unnamed.is_empty() => {
            note(&format!("no recorded boot has needed the latch; {beginning}"))
        }
        (names, false) => note(&format!(
            "no rule applies to {names}, but a container there is not Ready or has lately ended; `status` and `history` say more"
        )),
        (names, true) => note(&format!(
            "can't tell whether {names} needs the latch: a pod there last became Ready later than its own probes allow for a boot, or not at all"
        )),
    }
    if exit_code && !advice.is_empty() { Err(CliError::AlreadyReported) } else { Ok(()) }
}

/// Of each workload in the target that has a report or a pod. Those that share a report are left out.
async fn read_dossiers(reports: &Reports, now: UnixTime) -> Result<Vec<Dossier>, CliError> {
    let pods = reports.target.list::<Box<RawValue>>("v1", "pods", "").await;
    let pods = pods.map_err(|error| match error {
        KubectlError::Forbidden(_) => {
            CliError::Failed(format!("{error}; you need the right to list pods"))
        }
        other => other.into(),
    })?;
    let mut dossiers = BTreeMap::<_, Dossier>::new();
    for report in reports.reports.iter().filter(|it| reports.scope.has_workload(&it.key())) {
        let (key, mut record) = (report.key(), report.status.clone());
        record.restarts.retain(|it| now < it.at + RETENTION);
        record.ended.retain(|it| now < it.at + RETENTION);
        record.boots.retain(|it| now < it.at + RETENTION);
        let (namespace, title) = (key.0.clone(), report.spec.workload.clone());
        dossiers.insert(key, Dossier { namespace, title, record, ..Dossier::default() });
    }
    for raw in pods {
        let pod: LivePod = serde_json::from_str(raw.get()).unwrap_or_default();
        let key = report::key_of(pod.workload());
        if (!pod.has_ended() || pod.has_failed()) && reports.scope.has_workload(&key) {
            let (namespace, title) = (key.0.clone(), pod.workload().title());
            let dossier =
                dossiers.entry(key).or_insert(Dossier { namespace, title, ..Dossier::default() });
            dossier.pods.push((pod, raw));
        }
    }
    Ok(dossiers.into_values().collect())
}

/// The kubelet's events do not have the app's answer in every style of probe, but the sidecar's log does.
/// Of each workload, we read that of the newest pod that is not Ready.
async fn read_logs(target: &Target, dossiers: &[Dossier]) -> BTreeMap<String, Vec<LoggedState>> {
    let pods = Vec::from_iter(dossiers.iter().filter_map(|dossier| {
        let pods = dossier.pods.iter().map(|(pod, _)| pod);
        let unready = pods.filter(|pod| !pod.is_ready() && remote::obstacle(pod).is_none());
        unready.max_by_key(|pod| pod.metadata.created_at())
    }));
    let proxy = if pods.is_empty() { None } else { Proxy::start(&target.kubectl).await };
    let Some(proxy) = proxy else { return BTreeMap::new() };
    remote::side_by_side(pods, |pod| proxy.log(pod))
        .map(|(pod, text)| (pod.metadata.uid.clone(), log::states(&text.unwrap_or_default())))
        .collect()
        .await
}

/// Also gives each dossier its workload's object, and the adviser the events. We do without what the user may not read.
async fn read_surroundings(
    target: &Target,
    dossiers: &mut [Dossier],
    adviser: &mut Adviser,
) -> BTreeMap<String, Surroundings> {
    let mut surroundings = BTreeMap::<_, Surroundings>::new();
    let Some(namespace) = dossiers.first().map(|it| it.namespace.clone()) else {
        return surroundings;
    };
    let mut lists = vec![("LimitRange", "v1", ""), ("ResourceQuota", "v1", "")];
    if dossiers.iter().any(|it| it.has_unready_pod()) {
        lists.push(("Event", "v1", "reason=Unhealthy"));
    }
    let has_kind = |kind| dossiers.iter().any(|it| it.title.split('/').next() == Some(kind));
    lists.extend(
        KINDS.into_iter().filter(|it| has_kind(it.0)).map(|(kind, api, _)| (kind, api, "")),
    );
    let read = lists.into_iter().map(async |(kind, api, fields)| {
        (
            kind,
            target.list::<Box<RawValue>>(api, &format!("{}s", kind.to_lowercase()), fields).await,
        )
    });
    let (lists, namespaces) = tokio::join!(join_all(read), target.namespaces(&namespace));
    let mut by_name = BTreeMap::from_iter(
        dossiers.iter_mut().map(|it| ((it.namespace.clone(), it.title.clone()), it)),
    );
    for (kind, list) in lists.into_iter().chain([("Namespace", namespaces)]) {
        for raw in list.unwrap_or_default() {
            let object = parsed(&raw);
            let [name, namespace] =
                ["name", "namespace"].map(|it| object.at("metadata").at(it).as_str());
            let (name, namespace) =
                (name.unwrap_or_default(), namespace.or(name).unwrap_or_default().to_owned());
            if let "Namespace" | "LimitRange" | "ResourceQuota" = kind {
                surroundings.entry(namespace).or_default().0.push((kind, object));
            } else if let Some(event) = Event::read(&object, None, adviser.now) {
                adviser.hear(event);
            } else if let Some(dossier) = by_name.get_mut(&(namespace, format!("{kind}/{name}"))) {
                dossier.object = Some(object);
            }
        }
    }
    surroundings
}

impl Dossier {
    fn name(&self) -> String {
        format!("{} in {}", self.title, self.namespace)
    }

    fn has_unready_pod(&self) -> bool {
        self.pods.iter().any(|(pod, _)| !pod.is_ready() && !pod.has_ended())
    }
}

fn parsed(raw: &RawValue) -> Value {
    serde_json::from_str(raw.get()).unwrap_or_default()
}

impl Adviser {
    pub(crate) fn hear(&mut self, event: Event) {
        if let Event::ProbeFailure(failure) = event {
            self.failures.entry(failure.pod_key.clone()).or_default().push(failure);
        }
    }

    pub(crate) fn advise(&self, dossier: &Dossier, surroundings: &Surroundings) -> Vec<Advice> {
        let Dossier { namespace, title, record, object, pods } = dossier;
        let objects = Vec::from_iter(pods.iter().map(|(pod, raw)| (pod, parsed(raw))));
        let newest = objects
            .iter()
            .max_by_key(|(pod, _)| (!pod.has_ended(), pod.metadata.created_at()))
            .map(|it| it.1.clone());
        let Some(template) =
            Template::new((namespace, title), object.as_ref(), newest, surroundings)
        else {
            return Vec::new();
        };
        let pod: Pod = view::of(&template.admitted);
        let mut advice = Vec::new();
        for name in pod.containers().map(|it| &it.name) {
            if self.container.as_ref().is_some_and(|wanted| wanted != name) {
                continue;
            }
            let case = Case {
                endings: record.endings().filter(|it| it.container == *name).collect(),
                boots: record.boots.iter().filter(|it| it.container == *name).collect(),
                setup: &Setup::read(&template.admitted, name),
                can_inject: template.can_inject(name),
                replicas: objects
                    .iter()
                    .filter_map(|(pod, object)| self.replica(pod, object, name))
                    .collect(),
            };
            let findings = match self.without_sidecar {
                true => Vec::from_iter(case.needs_the_latch()),
                false => rules::apply(&case),
            };
            for Finding { rule, evidence, change } in findings {
                // Only a pod that keeps being killed in its boot has nothing to lose.
                let is_stuck = |pod: &&LivePod| {
                    rule == Rule::KilledWhileStarting
                        && pod.container(name).is_some_and(|it| !it.ready && it.restart_count > 0)
                };
                let stuck = Vec::from_iter(
                    pods.iter().map(|it| &it.0).filter(is_stuck).map(|it| &*it.metadata.name),
                );
                let (change, patch) = template.spell_out(&change, name, &self.kubectl, &stuck);
                let [namespace, workload, container] = [namespace, title, name].map(String::clone);
                advice.push(Advice {
                    namespace,
                    workload,
                    container,
                    rule,
                    evidence,
                    change,
                    patch,
                });
            }
        }
        advice
    }

    fn replica(&self, pod: &LivePod, object: &Value, name: &str) -> Option<Replica> {
        let (setup, status) = (Setup::read(object, name), pod.container(name)?);
        let started_at = status.started_at();
        let is_booting = !status.ready
            && (!pod.has_been_ready()
                || pod.readiness_changed_at() <= setup.unready_in_boot_by(started_at));
        Some(Replica {
            has_been_ready: pod.has_been_ready() || status.ready,
            ready_for: pod.ready_since().map(|at| self.now.saturating_sub(at)),
            booting_for: started_at.filter(|_| is_booting).map(|at| self.now.saturating_sub(at)),
            failure: (self.logged_failure(pod, status))
                .or_else(|| self.failure_in_events(pod, status, &setup)),
            setup,
        })
    }

    fn logged_failure(&self, pod: &LivePod, app: &KubeletStatus) -> Option<Failure> {
        let mut states = self.logged.get(&pod.metadata.uid)?.iter();
        let state = states.find(|it| it.is_of(pod, app))?;
        let is_failing = state.phase == Phase::Starting
            && state.is_about(app)
            && state.is_current(app, self.now);
        is_failing.then_some(Failure {
            what: "health check".into(),
            symptom: Some(state.symptom?),
            words: state.reason.clone(),
        })
    }

    fn failure_in_events(
        &self,
        pod: &LivePod,
        app: &KubeletStatus,
        setup: &Setup,
    ) -> Option<Failure> {
        let key = format!("{}/{}", pod.metadata.namespace, pod.metadata.uid);
        let failures = self.failures.get(&key)?.iter().filter(|it| {
            it.probe != Probe::Liveness
                && Some(it.last_at) >= app.started_at()
                && it.is_of(&app.name, pod.is_alone_with(&app.name, it.probe))
        });
        let last = failures.max_by_key(|it| it.last_at)?;
        let withholds_text = setup.detail.as_deref() == Some("cause");
        Some(Failure {
            what: format!("{} probe", last.probe),
            symptom: last.symptom(setup.gate.is_some()),
            words: last.words(setup.gate.is_some(), withholds_text).into(),
        })
    }

    /// Whether it would be wrong to say of this workload, for want of advice, that all is well.
    fn is_doubtful(&self, dossier: &Dossier) -> bool {
        if !self.without_sidecar {
            let has_ended_lately = dossier.record.endings().any(|it| self.now < it.at + LATELY);
            return has_ended_lately || dossier.has_unready_pod();
        }
        // A pod shows only when it last became Ready, which may be long after its boot.
        dossier.pods.iter().filter(|(pod, _)| pod.container(NAME).is_some()).any(|(pod, raw)| {
            let (object, ready_at) = (parsed(raw), pod.ready_since().unwrap_or(self.now));
            pod.apps().any(|app| {
                let setup = Setup::read(&object, &app.name);
                let limit = setup.gate.and(app.started_at()).zip(setup.own_allowance());
                limit.is_some_and(|(started_at, allowed)| ready_at > started_at + allowed)
            })
        })
    }
}
