//! What the controller keeps of a pod, and what in its status may point at us.

use std::time::Duration;

use inject::{
    items, value_at,
    view::{self, BINARY, NAME},
};
use model::{Probe, Termination, peers::AUDIENCE};
use runtime::terminal;
use serde_json::Value;

use super::{
    canary::{ProbeTiming, Replica},
    events::{KillReason, PodEvents},
    reference::{PodVersion, Reference, WorkloadId},
    runs::{self, PodUpdate, Run, RunEvent},
};
use crate::{
    pod::{BACKED_OUT, HOOK_ERROR, KubeletStatus, LivePod, had_stopped, hook_error},
    report::{Cause, FIRST_BACK_OUT, PodFault},
    setup::Setup,
    time::UnixTime,
};

/// How long the kubelet and our watch may take to show that a container has ended.
const STATUS_LAG: Duration = Duration::from_secs(10);
/// These make a new pod for one that is deleted. A Job would count it as a failure.
const REPLACING_KINDS: [&str; 3] = ["ReplicaSet", "StatefulSet", "DaemonSet"];

/// What the controller keeps of a pod.
#[derive(Clone, Debug, Default)]
pub(crate) struct TrackedPod {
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
    /// A container other than ours is running.
    pub is_running: bool,
    pub is_ready: bool,
    pub has_been_ready: bool,
    /// When it first became Ready. If we have not watched it since then, this may be a later time. It is
    /// in the future while [`time_to_trust_ready`] has not passed.
    pub ready_at: Option<UnixTime>,
    /// What its status shows, if it has the sidecar.
    pub fault: Option<PodFault>,
    /// A container with a probe that can kill it has ended as it would after the kubelet's signal.
    pub seems_killed: bool,
    /// `None` while the sidecar is not running.
    pub sidecar_started_at: Option<UnixTime>,
    /// The sidecar has never been started.
    pub is_sidecar_pending: bool,
    /// Each with the name of its container.
    pub probes_on_our_port: Vec<(String, Probe)>,
    /// The newest run of each container.
    pub runs: Vec<Run>,
    /// By name, the containers that may call for the hold on peers.
    pub timings: Vec<(String, ProbeTiming)>,
}

impl TrackedPod {
    /// Takes in one update of a pod, and gives the boots and the endings that it shows.
    pub(crate) fn follow(mut previous: Option<Self>, update: PodUpdate) -> (Self, Vec<RunEvent>) {
        previous.take_if(|it| value_at(update.object, "/metadata/uid") != &*it.reference.uid);
        let runs = previous.as_mut().map(|it| std::mem::take(&mut it.runs)).unwrap_or_default();
        let timings = previous
            .as_mut()
            .map_or_else(|| timings(update.object), |it| std::mem::take(&mut it.timings));
        let live: LivePod = view::of(update.object);
        let mut pod = Self { timings, ..Self::read(&live, update, previous.unwrap_or_default()) };
        let run_events;
        (pod.runs, run_events) = runs::follow(runs, &live, update, pod.has_been_ready);
        (pod, run_events)
    }

    fn read(live: &LivePod, PodUpdate { object, now, .. }: PodUpdate, previous: Self) -> Self {
        let metadata = &live.metadata;
        let is_injected = live.revision().is_some() && live.has_sidecar();
        let is_on_trial = live.skipped().is_some_and(|it| it.starts_with(BACKED_OUT));
        // We can't tell how long the earlier runs of an old pod lasted.
        let is_known = !previous.reference.uid.is_empty() && !previous.has_been_ready
            || now < metadata.created_at() + FIRST_BACK_OUT;
        let (has_been_ready, ready_at) =
            match (is_on_trial && is_known).then(|| time_to_trust_ready(live, object)).flatten() {
                Some(trusted_at) => {
                    let earlier = previous.ready_at.filter(|at| *at <= now);
                    let ready_at = earlier.or(live.ready_since().map(|it| it.max(trusted_at)));
                    (ready_at.is_some_and(|at| at <= now), ready_at)
                }
                None => (live.has_been_ready(), previous.ready_at.or(live.ready_since())),
            };
        let probes = live.apps().flat_map(|app| Probe::ALL.map(|probe| (app.name.clone(), probe)));
        Self {
            reference: Reference {
                api_version: "v1".into(),
                kind: "Pod".into(),
                namespace: metadata.namespace.clone(),
                name: metadata.name.clone(),
                uid: metadata.uid.clone(),
            },
            resource_version: metadata.resource_version.clone(),
            created_at: metadata.created_at(),
            workload: WorkloadId::of(live),
            owner: metadata.owner().map(|owner| Reference::to(owner, &metadata.namespace)),
            revision: if is_injected || is_on_trial {
                live.revision().map(String::from)
            } else {
                None
            },
            is_injected,
            has_ended: live.has_ended(),
            is_running: live.runs_a_users_container(),
            is_ready: live.is_ready(),
            has_been_ready: previous.has_been_ready || has_been_ready,
            ready_at,
            fault: match is_injected && !live.is_ready() {
                true => fault_of(live, &view::of(object), previous.fault),
                false => None,
            },
            seems_killed: live.containers().any(|it| {
                live.has_killing_probe(&it.name)
                    && it.termination().is_some_and(Termination::seems_stopped)
            }),
            sidecar_started_at: live.container(NAME).and_then(KubeletStatus::started_at),
            is_sidecar_pending: live.container(NAME).is_some_and(|it| it.runs() == 0),
            probes_on_our_port: probes
                .filter(|(app, probe)| live.probe_on_our_port(app, *probe).is_some())
                .collect(),
            ..Self::default()
        }
    }

    pub(crate) fn version(&self) -> PodVersion {
        PodVersion { pod: self.reference.clone(), resource_version: self.resource_version.clone() }
    }

    /// An app may exit with any code when it is stopped, and the kubelet may drop the event of a kill. So
    /// either of the two is enough.
    pub(crate) fn is_killed_in_its_boot(&self, events: &PodEvents) -> bool {
        let has_event = events.killings.iter().any(|it| matches!(it.reason, KillReason::Probe(_)));
        let has_ending = self.runs.iter().any(|run| run.number > 0 || run.ending.is_some());
        !self.has_been_ready && !self.has_ended && has_ending && (has_event || self.seems_killed)
    }

    /// A pod is deleted only if this holds.
    pub(crate) fn has_nothing_to_lose(&self) -> bool {
        let is_replaced = |owner: &Reference| {
            owner.api_version == "apps/v1" && REPLACING_KINDS.contains(&&*owner.kind)
        };
        !self.has_been_ready
            && !self.is_running
            && !self.has_ended
            && self.owner.as_ref().is_some_and(is_replaced)
    }

    /// One or two exits are common while an app waits for what it depends on.
    pub(crate) fn keeps_exiting(&self) -> bool {
        !self.has_been_ready && self.runs.iter().any(|run| run.number >= 2)
    }

    /// `None` if the pod has ended, or has no such container.
    pub(crate) fn replica(&self, container: &str) -> Option<Replica<'_>> {
        let run = self.runs.iter().find(|run| run.container == container && !self.has_ended)?;
        Some(Replica {
            uid: &self.reference.uid,
            name: &self.reference.name,
            run: run.number,
            started_at: if run.is_running() { run.started_at } else { None },
            ready_at: if run.is_ready { run.ready_at } else { None },
            has_served: self.has_been_ready,
        })
    }
}

/// A container with a liveness probe and no readiness probe is Ready from its start, even if it is killed
/// in every boot. This is when liveness would have ended its present run. `None` if there is no such container.
fn time_to_trust_ready(live: &LivePod, object: &Value) -> Option<UnixTime> {
    let pod: view::Pod = view::of(object);
    let ends =
        pod.spec.containers.iter().filter(|it| it.readiness_probe.is_none()).filter_map(|it| {
            let Setup { probes, grace, .. } = Setup::read(object, &it.name);
            let started_at =
                live.container(&it.name).and_then(KubeletStatus::started_at).unwrap_or_default();
            Some(started_at + probes.liveness?.longest_budget() + grace + STATUS_LAG)
        });
    ends.max()
}

/// Empty unless the pod has a token for us.
fn timings(object: &Value) -> Vec<(String, ProbeTiming)> {
    let mut sources = items(value_at(object, "/spec/volumes"))
        .flat_map(|it| items(value_at(it, "/projected/sources")));
    if !sources.any(|it| value_at(it, "/serviceAccountToken/audience") == AUDIENCE) {
        return Vec::new();
    }
    let pod: view::Pod = view::of(object);
    let timings = pod.spec.containers.iter().filter_map(|container| {
        let setup = Setup::read(object, &container.name);
        let timing = ProbeTiming {
            liveness: setup.probes.liveness?,
            grace: setup.grace,
            first_call: setup.time_until_liveness_shows()?,
            startup_period: setup.liveness_gate()?.startup_period,
        };
        Some((container.name.clone(), timing))
    });
    timings.collect()
}

/// `earlier` is what the pod showed before this update.
fn fault_of(pod: &LivePod, spec: &view::Pod, earlier: Option<PodFault>) -> Option<PodFault> {
    if pod.lacks_sandbox() {
        return None;
    }
    let mut with_our_hook = pod.apps().filter(|app| {
        let hook = spec.container(&app.name).and_then(|it| it.lifecycle.post_start.as_ref());
        app.is_down() && hook.is_some_and(|it| it.runs_ours("poststart"))
    });
    let of_hook = |app: &KubeletStatus| match why_hook_is_not_run(app) {
        Some(why) => Some(PodFault::new(Cause::HookNotRun, why)),
        None if app.waiting().is_some_and(|it| it.reason == HOOK_ERROR) => None,
        // The kubelet soon replaces the error with CrashLoopBackOff, until the next run has failed.
        None => earlier.clone().filter(|it| it.cause == Cause::HookNotRun),
    };
    fault_of_sidecar(pod).or_else(|| with_our_hook.find_map(of_hook))
}

fn fault_of_sidecar(pod: &LivePod) -> Option<PodFault> {
    let sidecar = pod.container(NAME)?;
    if sidecar.state.running.is_some() {
        // A kubelet that does not know native sidecars waits for ours to exit.
        let waits_for = pod.condition("Initialized")?.message.as_deref()?;
        let is_awaited = waits_for.split(['[', ' ', ']']).any(|name| name == NAME);
        return is_awaited.then(|| PodFault::new(Cause::SidecarFailing, waits_for));
    }
    let exits = || {
        let last = sidecar.termination()?;
        let own_words = last.our_line().map(|(words, _)| format!(". {words}"));
        let detail = last.ending().message + &own_words.unwrap_or_default();
        Some(PodFault::new(Cause::SidecarFailing, &detail))
    };
    let Some(waiting) = sidecar.waiting() else { return exits() };
    let cause = match waiting.reason.as_str() {
        // It waits for its turn, or for the pod's volumes, or is being pulled.
        "" | "PodInitializing" | "ContainerCreating" => return None,
        "ContainerStatusUnknown" | "RestartingAllContainers" => return None,
        "CrashLoopBackOff" | "RunContainerError" | HOOK_ERROR => return exits(),
        "RegistryUnavailable" | "SignatureValidationFailed" => Cause::ImageNotPulled,
        reason if reason.contains("Image") => Cause::ImageNotPulled,
        _ => Cause::SidecarFailing,
    };
    Some(PodFault::new(cause, &waiting.to_string()))
}

/// A hook also fails if the app exits before it has run, or if the app's own hook fails within ours.
/// The kubelet reports all three alike, so we go by the runtime's message and by how the app ended.
fn why_hook_is_not_run(app: &KubeletStatus) -> Option<&str> {
    let waiting = app.waiting().map(|it| (&*it.reason, it.message.as_deref().unwrap_or_default()));
    let Some((HOOK_ERROR, message)) = waiting else {
        // The hook's binary is on our volume, and the runtime may fail to mount that.
        let of_start = app.termination().filter(|it| it.reason == "StartError");
        let mut messages =
            waiting.map(|it| it.1).into_iter().chain(of_start.map(|it| &*it.message));
        return messages.find(|it| it.contains("empty-dir/readylatch\""));
    };
    let error = hook_error(message);
    // A container whose first process ends takes the hook with it.
    let died_with_app = had_stopped(error)
        || (error.starts_with("exited with 137")
            && !app.termination().is_some_and(Termination::seems_stopped));
    let has_run = error.replace(BINARY, "").contains(terminal::PREFIX);
    (!died_with_app && !has_run).then_some(error)
}
