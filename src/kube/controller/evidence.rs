//! What a pod shows, and whether that points at us.
//!
//! A pod can fail for many reasons of its own. So nothing counts unless it is about a part that we
//! have added: our container, our hook, our volume or our port.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

use super::{
    canary::{Pace, Replica},
    reference::{Reference, WorkloadId},
    runs::{self, Run, RunEvent, Sighting},
};
use crate::{
    api::{
        ending::{Ending, Observed},
        peers::AUDIENCE,
        probe::Probe,
        terminal,
    },
    kube::{
        inject::{items, value_at},
        pod::{HOOK_ERROR, KubeletStatus, LivePod, had_stopped},
        report::{Cause, Fault},
        setup::Setup,
        time::{self, UnixTime},
        view::{self, BINARY, NAME},
    },
};

/// What the controller keeps of a pod.
#[derive(Clone, Debug, Default)]
pub struct TrackedPod {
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
    pub readiness_changed_at: UnixTime,
    /// What its status shows.
    pub fault: Option<Fault>,
    /// The container and the run in which our hook last could not be run.
    pub failed_hook: Option<(String, u64)>,
    /// By container, the last run in which our hook was killed, and in how many runs it has been.
    pub killed_hooks: BTreeMap<String, (u64, u64)>,
    /// `None` while the sidecar is not running.
    pub sidecar_started_at: Option<UnixTime>,
    /// The sidecar has never been started.
    pub is_sidecar_pending: bool,
    pub probes: Vec<OurProbe>,
    /// The newest run of each container.
    pub runs: Vec<Run>,
    /// By name, the containers that may call for the hold on peers.
    pub paces: Vec<(String, Pace)>,
}

/// A probe that asks the sidecar's port.
#[derive(Clone, Debug)]
pub struct OurProbe {
    pub container: String,
    pub probe: Probe,
    /// The longest time from one attempt to the next, while the container runs.
    pub interval: Duration,
    /// The longest time from there until a probe that never passes has killed the container.
    pub budget: Duration,
    pub is_container_ready: bool,
    pub is_container_restarting: bool,
}

impl OurProbe {
    fn all_of(pod: &LivePod) -> Vec<Self> {
        let pairs = pod.apps().flat_map(|app| Probe::ALL.map(|probe| (app, probe)));
        Vec::from_iter(pairs.filter_map(|(app, probe)| {
            let handler = pod.probe_on_our_port(&app.name, probe)?;
            let seconds = handler.period_seconds.saturating_add(handler.timeout_seconds);
            let (interval, delay) =
                (Duration::from_secs(seconds), Duration::from_secs(handler.initial_delay_seconds));
            Some(Self {
                container: app.name.clone(),
                probe,
                interval,
                budget: interval.saturating_mul(handler.failure_threshold).saturating_add(delay),
                is_container_ready: app.ready,
                is_container_restarting: app.restart_count >= 2,
            })
        }))
    }
}

impl TrackedPod {
    /// Takes in one update of a pod, and gives the starts, boots and restarts that it shows.
    pub fn follow(mut previous: Option<Self>, sighting: Sighting) -> (Self, Vec<RunEvent>) {
        previous.take_if(|it| value_at(sighting.object, "/metadata/uid") != &*it.reference.uid);
        let runs = previous.as_mut().map(|it| std::mem::take(&mut it.runs)).unwrap_or_default();
        let paces = previous
            .as_mut()
            .map_or_else(|| paces(sighting.object), |it| std::mem::take(&mut it.paces));
        let live: LivePod = view::of(sighting.object);
        let mut pod = Self { paces, ..Self::read(&live, sighting.object, previous) };
        let run_events;
        (pod.runs, run_events) = runs::follow(runs, &live, sighting, pod.has_been_ready);
        (pod, run_events)
    }

    fn read(live: &LivePod, object: &Value, previous: Option<Self>) -> Self {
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
            created_at: metadata.created_at(),
            workload: WorkloadId::of(live),
            owner: metadata.owner().map(|owner| Reference::to(owner, &metadata.namespace)),
            revision: live.revision().map(String::from),
            is_injected: live.revision().is_some() && live.has_sidecar(),
            has_ended: live.has_ended(),
            is_running: live.runs_a_users_container(),
            is_ready: live.is_ready(),
            has_been_ready: live.has_been_ready(),
            readiness_changed_at: ready
                .and_then(|it| time::parse(&it.last_transition_time))
                .unwrap_or_default(),
            sidecar_started_at: sidecar.and_then(|it| time::parse(&it.started_at)),
            is_sidecar_pending: live.container(NAME).is_some_and(|it| it.runs() == 0),
            probes: OurProbe::all_of(live),
            ..Self::default()
        };
        let previous = previous.unwrap_or_default();
        pod.has_been_ready |= previous.has_been_ready;
        if pod.is_injected && !pod.is_ready {
            pod.find_fault(live, &view::of(object), previous);
        }
        pod
    }

    /// `None` if the pod has ended, or has no such container.
    pub fn replica(&self, container: &str) -> Option<Replica<'_>> {
        let run = self.runs.iter().find(|run| run.container == container && !self.has_ended)?;
        Some(Replica {
            uid: &self.reference.uid,
            name: &self.reference.name,
            run: run.number,
            started_at: run.started_at.filter(|_| run.is_running()),
            ready_at: run.ready_at.filter(|_| run.is_ready),
            has_served: self.has_been_ready,
        })
    }

    fn find_fault(&mut self, live: &LivePod, spec: &view::Pod, previous: Self) {
        self.killed_hooks = previous.killed_hooks;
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
            if !wraps_own && self.count_killed_hook(app) {
                self.fault = Some(Fault::new(Cause::HookNotRun, "it is killed in every run"));
            } else if let Some(detail) = why_hook_is_not_run(app, wraps_own) {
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

    /// Counts this run if our hook was killed in it, and returns whether that has happened in every run.
    ///
    /// A security agent may kill our hook, and an app that handles the kubelet's SIGTERM then exits with 0.
    /// It looks the same when an app exits with 0 by itself and takes the hook with it. But the hook is
    /// over in moments, so such an app does not catch it in run after run. We may have missed the first run.
    fn count_killed_hook(&mut self, app: &KubeletStatus) -> bool {
        let error =
            app.waiting().filter(|it| it.reason == HOOK_ERROR).and_then(|it| it.message.as_ref());
        let run = app.restart_count;
        if error.is_some_and(|it| it.contains("' exited with 137"))
            && app.termination().is_some_and(|it| it.exit_code == 0)
        {
            let (last, count) = self.killed_hooks.entry(app.name.clone()).or_insert((run, 1));
            (*last, *count) = (run, *count + u64::from(*last < run));
        }
        self.killed_hooks
            .get(&app.name)
            .is_some_and(|(last, count)| *last == run && *count >= run.max(3))
    }
}

/// Empty unless the pod has a token for us.
fn paces(object: &Value) -> Vec<(String, Pace)> {
    let mut sources = items(value_at(object, "/spec/volumes"))
        .flat_map(|it| items(value_at(it, "/projected/sources")));
    if !sources.any(|it| value_at(it, "/serviceAccountToken/audience") == AUDIENCE) {
        return Vec::new();
    }
    let pod: view::Pod = view::of(object);
    let paces = pod.spec.containers.iter().filter_map(|container| {
        let setup = Setup::read(object, &container.name);
        let grace = Duration::from_secs(pod.grace_seconds(container.liveness_probe.as_ref()));
        let pace = Pace {
            liveness: setup.probes.liveness?,
            grace,
            first_call: setup.time_until_liveness_shows()?,
            startup_period: setup.liveness_gate()?.startup_period,
        };
        Some((container.name.clone(), pace))
    });
    paces.collect()
}

fn fault_of_sidecar(pod: &LivePod) -> Option<Fault> {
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
/// The kubelet reports all three alike, so we go by the runtime's message and by how the app ended.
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
    if had_stopped(error) {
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
