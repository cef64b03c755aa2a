//! What pods and events show, and whether that points at us.
//!
//! A pod can fail for many reasons of its own. So nothing counts unless it is about a part that we
//! have added: our container, our hook, our volume or our port.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::{
    api::{
        ending::{Ending, Observed},
        probe::Probe,
        redact, terminal, text,
    },
    kube::{
        pod::{self, KubeletStatus},
        report::{self, Cause, MAX_MESSAGE_CHARS},
        time::{self, UnixTime},
        view::{self, BINARY, NAME, views},
    },
};

/// Names an object, as an event's `involvedObject` does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Reference {
    pub fn to(owner: &pod::Owner, namespace: &str) -> Self {
        let pod::Owner { api_version, kind, name, uid, .. } = owner.clone();
        Self { api_version, kind, namespace: namespace.into(), name, uid }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadId {
    /// The namespace and the name of its report.
    pub report: (String, String),
    /// Such as `deployment/shop`.
    pub title: String,
}

impl WorkloadId {
    pub fn of(pod: &pod::Pod) -> Self {
        let workload = pod.workload();
        let report = (workload.namespace.into(), report::name_for(workload));
        Self { report, title: workload.title() }
    }
}

/// Why a pod can't start because of us.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
}

impl Fault {
    /// `detail` is someone else's text.
    pub fn new(cause: Cause, detail: &str) -> Self {
        let what = match cause {
            Cause::PodRefused => "the cluster refuses its pods with the sidecar",
            Cause::ImageNotPulled => "the sidecar's image can't be pulled",
            Cause::SidecarFailing => "the sidecar can't run",
            Cause::HookNotRun => "our hook can't be run in the app's container",
            Cause::PortUnreachable => "the kubelet's probes don't reach the sidecar's port",
        };
        let detail = redact::credentials(&text::one_line(detail, 4 * MAX_MESSAGE_CHARS));
        // The ellipsis takes one character.
        Self { cause, message: text::one_line(&format!("{what}: {detail}"), MAX_MESSAGE_CHARS - 1) }
    }
}

/// What the controller keeps of a pod.
#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub reference: Reference,
    pub resource_version: String,
    pub created_at: UnixTime,
    pub workload: WorkloadId,
    /// Its controller.
    pub owner: Option<Reference>,
    /// `None` unless the webhook has injected it, or has left it alone because of a back-out.
    pub revision: Option<String>,
    /// The webhook gave it the sidecar. One that `inject` wrote would come back with the next pod.
    pub is_injected: bool,
    /// It is being deleted, or has finished.
    pub has_ended: bool,
    pub is_ready: bool,
    pub has_been_ready: bool,
    pub readiness_changed_at: UnixTime,
    /// What its status shows.
    pub fault: Option<Fault>,
    /// The container and the run in which our hook last could not be run.
    pub failed_hook: Option<(String, u64)>,
    /// `None` while the sidecar is not running.
    pub sidecar_started_at: Option<UnixTime>,
    pub probes: Vec<OurProbe>,
}

/// A probe that asks the sidecar's port, in a container that is not ready.
#[derive(Clone, Debug)]
pub struct OurProbe {
    container: String,
    probe: Probe,
    /// The longest time from one attempt to the next, while the container runs.
    interval: Duration,
    is_container_restarting: bool,
}

impl Pod {
    pub fn read(object: &Value, previous: Option<Self>) -> Self {
        let live: pod::Pod = view::of(object);
        let (metadata, ready) = (&live.metadata, live.condition("Ready"));
        let sidecar = live.container(NAME).and_then(|it| it.state.running.as_ref());
        let mut pod = Self {
            reference: Reference {
                api_version: "v1".into(),
                kind: "Pod".into(),
                namespace: metadata.namespace.clone(),
                name: metadata.name.clone(),
                uid: metadata.uid.clone(),
            },
            resource_version: metadata.resource_version.clone(),
            created_at: metadata
                .creation_timestamp
                .as_deref()
                .and_then(time::parse)
                .unwrap_or_default(),
            workload: WorkloadId::of(&live),
            owner: metadata.owner().map(|owner| Reference::to(owner, &metadata.namespace)),
            revision: live.revision().map(String::from),
            is_injected: live.revision().is_some() && live.has_sidecar(),
            has_ended: live.has_ended(),
            is_ready: live.is_ready(),
            has_been_ready: has_been_ready(&live),
            readiness_changed_at: ready
                .and_then(|it| time::parse(&it.last_transition_time))
                .unwrap_or_default(),
            sidecar_started_at: sidecar.and_then(|it| time::parse(&it.started_at)),
            ..Self::default()
        };
        let previous = previous.filter(|it| it.reference == pod.reference).unwrap_or_default();
        pod.has_been_ready |= previous.has_been_ready;
        if pod.is_injected && !pod.is_ready {
            pod.find_fault(&live, &view::of(object), previous);
        }
        pod
    }

    fn find_fault(&mut self, live: &pod::Pod, spec: &view::Pod, previous: Self) {
        let port = spec.container(NAME).and_then(|it| it.ports.first()?.container_port);
        for app in live.apps().filter(|app| !app.ready) {
            self.probes.extend(Probe::ALL.into_iter().filter_map(|probe| {
                let handler = spec.container(&app.name)?.probe(probe)?;
                let seconds = handler.period_seconds.saturating_add(handler.timeout_seconds);
                handler.asks_port(port?).then(|| OurProbe {
                    container: app.name.clone(),
                    probe,
                    interval: Duration::from_secs(seconds),
                    is_container_restarting: app.restart_count >= 2,
                })
            }));
        }
        // While the pod has no sandbox, its containers are down through no fault of theirs.
        if live.condition("PodReadyToStartContainers").is_some_and(|it| it.status == "False") {
            return;
        }
        self.fault = fault_of_sidecar(live);
        for app in live.apps().filter(|app| app.is_down()) {
            let hook = spec.container(&app.name).and_then(|it| it.lifecycle.post_start.as_ref());
            let Some(hook) = hook.filter(|it| it.runs_ours("poststart") && self.fault.is_none())
            else {
                continue;
            };
            let wraps_own = hook.command().unwrap_or_default().iter().any(|word| word == "--");
            if let Some(detail) = why_hook_is_not_run(app, wraps_own) {
                self.fault = Some(Fault::new(Cause::HookNotRun, detail));
                self.failed_hook = Some((app.name.clone(), app.restart_count));
            // The kubelet soon replaces the error with CrashLoopBackOff, until the next run has failed.
            } else if let Some((name, run)) = &previous.failed_hook
                && *name == app.name
                && app.restart_count <= run + 1
                && app.waiting().is_none_or(|it| it.reason != HOOK_ERROR)
            {
                (self.fault, self.failed_hook) =
                    (previous.fault.clone(), previous.failed_hook.clone());
            }
        }
    }

    /// What keeps it from starting, by its status or else by its `failures` of probes.
    pub fn why_stuck(&self, failures: &[&ProbeFailure]) -> Option<Fault> {
        if !self.is_injected || self.is_ready || self.has_ended {
            return None;
        }
        self.fault.clone().or_else(|| self.unreachable_port(failures))
    }

    /// The sidecar answers within the probe's timeout even if the app hangs. So a probe that goes on
    /// getting no answer while the sidecar runs is being stopped on its way.
    ///
    /// A probe that passes leaves no event. So it is by their number that we tell failures in a row
    /// from a few strays on a busy node.
    fn unreachable_port(&self, failures: &[&ProbeFailure]) -> Option<Fault> {
        let of = |ours: &OurProbe| {
            let is_its =
                |it: &&&ProbeFailure| it.container == ours.container && it.probe == ours.probe;
            Vec::from_iter(failures.iter().filter(is_its))
        };
        let answers = self.probes.iter().flat_map(of).filter(|it| it.unanswered.is_none());
        let since = answers.map(|it| it.last_at).fold(self.sidecar_started_at?, Ord::max);
        self.probes.iter().find_map(|ours| {
            let mut unanswered = of(ours);
            unanswered.retain(|it| it.unanswered.is_some() && it.first_at >= since);
            let last = unanswered.iter().max_by_key(|it| it.last_at)?;
            let span = last.last_at.saturating_sub(unanswered.iter().map(|it| it.first_at).min()?);
            let count = unanswered.iter().map(|it| it.count).fold(0, u32::saturating_add);
            // The kubelet sends only 25 events of a pod in a row, which quick probes use up in seconds.
            let has_lasted = span >= Duration::from_secs(15) || count >= 8;
            // A pod that has been ready could be reached, and so it is more likely its node that fails.
            let is_in_a_row = !self.has_been_ready && ours.interval.saturating_mul(count) >= span;
            let is_recent = last.last_at + Duration::from_secs(60) >= self.readiness_changed_at;
            let is_blocked =
                has_lasted && is_recent && (is_in_a_row || ours.is_container_restarting);
            Some(Fault::new(
                Cause::PortUnreachable,
                last.unanswered.as_deref().filter(|_| is_blocked)?,
            ))
        })
    }
}

/// The kubelet stamps a pod's first conditions just before it sets the pod's `startTime`
/// (`updateStatusInternal` in pkg/kubelet/status). So a condition that is false with a later stamp has
/// been true in between, and the answer outlasts a restart of the controller.
fn has_been_ready(pod: &pod::Pod) -> bool {
    let started_at = time::parse(&pod.status.start_time);
    let mut conditions =
        ["Ready", "ContainersReady"].into_iter().filter_map(|it| pod.condition(it));
    conditions.any(|it| it.status != "False" || time::parse(&it.last_transition_time) > started_at)
}

const HOOK_ERROR: &str = "PostStartHookError";

fn fault_of_sidecar(pod: &pod::Pod) -> Option<Fault> {
    let sidecar = pod.container(NAME)?;
    if sidecar.state.running.is_some() {
        // A kubelet that does not know native sidecars waits for ours to exit.
        let waits_for = pod.condition("Initialized")?.message.as_deref()?;
        let is_awaited = waits_for.split(['[', ' ', ']']).any(|name| name == NAME);
        return is_awaited.then(|| Fault::new(Cause::SidecarFailing, waits_for));
    }
    // An app that is booting has something to lose, so one or two kills of the sidecar are not enough.
    let keeps_exiting = sidecar.restart_count >= 2 || pod.apps().all(|app| app.runs() == 0);
    let exits = || {
        let last = sidecar.termination().filter(|_| keeps_exiting)?;
        let ending = Ending::of(&Observed::default(), Some(last)).message;
        let detail = format!("{ending}. {}", last.message);
        Some(Fault::new(Cause::SidecarFailing, detail.trim_end_matches(['.', ' '])))
    };
    let Some(waiting) = sidecar.waiting() else { return exits() };
    let cause = match waiting.reason.as_str() {
        // It waits for its turn, or for the pod's volumes, or is being pulled.
        "" | "PodInitializing" | "ContainerCreating" | "ContainerStatusUnknown" => return None,
        "CrashLoopBackOff" | "RunContainerError" | HOOK_ERROR => return exits(),
        "RegistryUnavailable" | "SignatureValidationFailed" => Cause::ImageNotPulled,
        reason if reason.contains("Image") => Cause::ImageNotPulled,
        _ => Cause::SidecarFailing,
    };
    Some(Fault::new(cause, &waiting.to_string()))
}

/// A hook also fails if the app exits before it has run, or if the app's own hook fails within ours.
/// The kubelet reports all three alike, so we go by the runtime's words and by how the app ended.
fn why_hook_is_not_run(app: &KubeletStatus, wraps_own_hook: bool) -> Option<&str> {
    let waiting = app.waiting().map(|it| (&*it.reason, it.message.as_deref().unwrap_or_default()));
    let Some((HOOK_ERROR, message)) = waiting else {
        // The hook's binary is on our volume, and the runtime may fail to mount that.
        let of_start = app.termination().filter(|it| it.reason == "StartError");
        let mut messages =
            waiting.map(|it| it.1).into_iter().chain(of_start.map(|it| &*it.message));
        return messages.find(|it| it.contains("empty-dir/readylatch\""));
    };
    let error = message.split_once("failed - error: ").map_or(message, |(_, error)| error);
    let error = error.trim_end_matches(", message: \"\"");
    let ended = app.termination().filter(|it| it.reason != "OOMKilled")?;
    let was_killed = matches!(ended.exit_code, 137 | 143);
    if ["stopped", "EXITED", "no running task", "setns"].iter().any(|it| error.contains(it)) {
        return None;
    }
    // The part before this has the command, which may hold the app's secrets.
    let Some(at) = error.rfind("' exited with ") else {
        let names_cause = error.contains(BINARY) || error.contains("chdir");
        return (was_killed || names_cause).then_some(error);
    };
    let exit = error.get(at + 2..)?;
    // A container whose first process ends takes the hook with it.
    let died_with_app = exit.starts_with("exited with 137") && (!was_killed || wraps_own_hook);
    let has_run = exit.replace(BINARY, "").contains(terminal::PREFIX);
    (!died_with_app && !has_run).then_some(exit)
}

views! {
    struct Event {
        involved_object: Subject,
        reason: String,
        message: String,
        count: u32,
        first_timestamp: String,
        last_timestamp: String,
    }

    struct Subject { field_path: String }
}

/// What the controller keeps of a Warning event.
#[derive(Clone, Debug)]
pub enum Warning {
    Refusal(Refusal),
    ProbeFailure(ProbeFailure),
}

/// A workload's controller could not create a pod.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub owner: Reference,
    /// `None` if it has nothing to do with what is in the pod.
    pub fault: Option<Fault>,
    pub last_at: UnixTime,
    /// When we heard of it, by our own clock.
    pub seen_at: UnixTime,
    /// We heard of it from a list, so it may be much older than `seen_at`.
    pub is_listed: bool,
}

#[derive(Clone, Debug)]
pub struct ProbeFailure {
    pub pod_uid: String,
    pub container: String,
    pub probe: Probe,
    /// The kubelet's words, unless it has had an answer.
    pub unanswered: Option<String>,
    pub count: u32,
    pub first_at: UnixTime,
    pub last_at: UnixTime,
}

/// The API server refuses a pod in these words whatever is in it, as when another webhook is down.
const UNRELATED_REFUSALS: [&str; 11] = [
    "error looking up service account",
    "because it is being terminated",
    "no PriorityClass with name",
    "no endpoints available for service",
    "connect: connection refused",
    "context deadline exceeded",
    "x509: ",
    "etcdserver: ",
    "Operation cannot be fulfilled",
    "already exists",
    "PersistentVolumeClaim",
];

impl Warning {
    /// `checks_quotas` says that the webhook adds no sidecar for which a quota lacks room.
    pub fn read(
        object: &Value,
        now: UnixTime,
        is_listed: bool,
        checks_quotas: bool,
    ) -> Option<Self> {
        let event: Event = view::of(object);
        let subject: Reference = view::of(object.get("involvedObject")?);
        // Whoever can write events in one namespace must have no say over another.
        object.pointer("/metadata/namespace").filter(|it| **it == subject.namespace)?;
        let message = event.message.trim_start_matches("(combined from similar events): ");
        let last_at = time::parse(&event.last_timestamp)?;
        if event.reason == "FailedCreate" {
            let is_unrelated = UNRELATED_REFUSALS.iter().any(|it| message.contains(it))
                || (checks_quotas && message.contains("exceeded quota"));
            let fault = (!is_unrelated).then(|| Fault::new(Cause::PodRefused, message));
            let refusal = Refusal { owner: subject, fault, last_at, seen_at: now, is_listed };
            return Some(Self::Refusal(refusal));
        }
        let (probe, output) = message.split_once(" probe failed: ")?;
        let container = event.involved_object.field_path.strip_prefix("spec.containers{")?;
        (event.reason == "Unhealthy").then_some(Self::ProbeFailure(ProbeFailure {
            pod_uid: subject.uid,
            container: container.strip_suffix('}')?.into(),
            probe: Probe::from_word(&probe.to_lowercase()).ok()?,
            unanswered: is_unanswered(output).then(|| text::one_line(message, MAX_MESSAGE_CHARS)),
            count: event.count,
            first_at: time::parse(&event.first_timestamp)?,
            last_at,
        }))
    }
}

/// By the words of pkg/probe/http and pkg/probe/grpc. The sidecar passes on the app's own status
/// code, so any code counts as its answer.
fn is_unanswered(output: &str) -> bool {
    let beginnings = [
        "Get \"",
        "timeout: ",
        "error: failed to connect",
        "error: this server does not implement",
        "error: health rpc probe failed: rpc error: code = Unavailable desc = connection error",
    ];
    beginnings.iter().any(|it| output.starts_with(it))
}
