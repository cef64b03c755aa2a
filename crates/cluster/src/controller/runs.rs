//! Follows the runs of a pod's containers from one update of the pod to the next, and gives their
//! boots and their restarts, each as a [`RunEvent`].
//!
//! A restart is a step of the kubelet's `restartCount`, so our counts are its counts. Runs are numbered
//! by it too: run 0 is the first, and its end becomes a restart when the count is 1.

use std::{ops::Range, sync::Arc};

use model::{Probe, TERMINATION_PREFIX, Termination};
use serde_json::Value;

use super::reference::{self, WorkloadId};
use crate::{
    pod::{HOOK_ERROR, KubeletStatus, LivePod, had_stopped},
    setup::Setup,
    time::{self, UnixTime},
};

/// What we have seen of one run of a container.
#[derive(Clone, Debug, Default)]
pub(crate) struct Run {
    pub container: String,
    pub number: u64,
    pub started_at: Option<UnixTime>,
    /// When we saw its startupProbe pass. With no such probe, that is at once.
    pub passed_startup_at: Option<UnixTime>,
    /// When it first became Ready.
    pub ready_at: Option<UnixTime>,
    pub is_ready: bool,
    /// We have missed no update since it began, so what we have not seen has not happened.
    pub is_watched: bool,
    /// Whether the kubelet's error about its postStart hook blames the hook, and not an app that had
    /// exited already. `None` if we have seen no such error.
    pub is_hook_at_fault: Option<bool>,
    pub ending: Option<Box<Termination>>,
}

/// A container, and what we knew of its pod when a run of it started, booted or restarted.
#[derive(Clone)]
pub(crate) struct Subject {
    pub workload: WorkloadId,
    pub pod: String,
    pub pod_uid: String,
    pub has_pod_been_ready: bool,
    pub setup: Arc<Setup>,
}

impl Subject {
    pub(crate) fn pod_key(&self) -> String {
        reference::key_of(&self.workload.report.0, &self.pod_uid)
    }
}

pub(crate) enum RunEvent {
    Restart(Subject, Restart),
    /// The run has begun, in a pod that has never been Ready.
    Start(Subject, Run),
    /// The run has just finished its boot.
    Boot(Subject, Run),
}

pub(crate) struct Restart {
    /// The runs that were restarted. There are several only if we have seen nothing of them.
    pub numbers: Range<u64>,
    pub run: Run,
    /// The earliest and the latest time at which they can have ended.
    pub between: [UnixTime; 2],
    /// We had not seen the container before, so an earlier controller may have counted these.
    pub is_from_before: bool,
}

/// One update of a pod. It `is_listed` if others may have come before it that we have missed.
#[derive(Clone, Copy)]
pub(crate) struct PodUpdate<'a> {
    pub object: &'a Value,
    pub is_listed: bool,
    pub now: UnixTime,
}

/// Returns the newest run of each container. `earlier` are those that the pod had when we last saw it.
pub(crate) fn follow(
    mut earlier: Vec<Run>,
    live: &LivePod,
    update: PodUpdate,
    has_pod_been_ready: bool,
) -> (Vec<Run>, Vec<RunEvent>) {
    let (mut runs, mut run_events) = (Vec::new(), Vec::new());
    let pod_created_at = live.metadata.created_at();
    // If a pod with one app has never been Ready, then no run of that app has, even one that we missed.
    let is_never_ready = !has_pod_been_ready && live.apps().count() == 1;
    for status in live.containers() {
        let before = earlier.extract_if(.., |run| run.container == status.name).next();
        let subject = || Subject {
            workload: WorkloadId::of(live),
            pod: live.metadata.name.clone(),
            pod_uid: live.metadata.uid.clone(),
            has_pod_been_ready,
            setup: Setup::read(update.object, &status.name).into(),
        };
        let (same, restarts) = match before {
            Some(run) if run.number == status.restart_count => (Some(run), Vec::new()),
            before => (None, restarts_since(before, status, pod_created_at, update)),
        };
        run_events.extend(restarts.into_iter().map(|mut restart| {
            restart.run.is_watched |= is_never_ready;
            RunEvent::Restart(subject(), restart)
        }));
        let was = same.unwrap_or_else(|| Run { is_watched: true, ..Run::unseen(status) });
        let run = was.updated(status, live, update);
        if !has_pod_been_ready && was.started_at.is_none() && run.is_running() {
            run_events.push(RunEvent::Start(subject(), run.clone()));
        }
        let passes = |run: &Run| [run.passed_startup_at, run.ready_at].map(|it| it.is_some());
        if run.is_watched && passes(&run) != passes(&was) {
            let subject = subject();
            let boot_probe = subject.setup.boot_probe().map(|(probe, _)| probe);
            if boot_probe
                .is_some_and(|it| was.passed_at(it).is_none() && run.passed_at(it).is_some())
            {
                run_events.push(RunEvent::Boot(subject, run.clone()));
            }
        }
        runs.push(Run { is_watched: run.is_watched || is_never_ready, ..run });
    }
    (runs, run_events)
}

/// The restarts from the run that we knew `before` to the container's newest.
fn restarts_since(
    before: Option<Run>,
    status: &KubeletStatus,
    pod_created_at: UnixTime,
    PodUpdate { is_listed, now, .. }: PodUpdate,
) -> Vec<Restart> {
    let (count, is_from_before) = (status.restart_count, before.is_none());
    // A node that loses its containers and their logs counts from 0 again.
    let before = before.filter(|run| run.number < count);
    let first = before.as_ref().map_or(0, |run| run.number);
    let Some(last) = count.checked_sub(1) else { return Vec::new() };
    let mut known = Vec::from_iter(before);
    known.iter_mut().for_each(|run| run.is_watched &= !is_listed);
    if let [Some(ending), _] = status.last_two_endings() {
        if known.last().is_none_or(|run| run.number != last) {
            known.push(Run { number: last, ..Run::unseen(status) });
        }
        known.last_mut().into_iter().for_each(|run| run.end(ending));
    }
    let newest = Run::unseen(status).with_times_of(status);
    let (mut restarts, mut next, mut earliest) = (Vec::new(), first, pod_created_at);
    for run in known.into_iter().chain([newest]) {
        let latest = run.started_at.unwrap_or(now).min(now);
        // Of the restarts that we have missed, the last has a time, which is the start of this run.
        let dated = run.number.saturating_sub(run.started_at.is_some().into()).max(next);
        let missed =
            [(next..dated, [earliest.min(latest), latest]), (dated..run.number, [latest; 2])];
        for (numbers, between) in missed.into_iter().filter(|(numbers, _)| !numbers.is_empty()) {
            restarts.push(Restart { numbers, run: Run::unseen(status), between, is_from_before });
        }
        if run.number < count {
            (next, earliest) = (run.number + 1, run.finished_at().unwrap_or(now).min(now));
            let (numbers, between) = (run.number..next, [earliest; 2]);
            restarts.push(Restart { numbers, run, between, is_from_before });
        }
    }
    restarts
}

impl Run {
    fn unseen(status: &KubeletStatus) -> Self {
        Self { container: status.name.clone(), number: status.restart_count, ..Self::default() }
    }

    fn with_times_of(mut self, status: &KubeletStatus) -> Self {
        if let Some(running) = &status.state.running {
            self.started_at = time::parse(&running.started_at);
        }
        if let [_, Some(ending)] = status.last_two_endings() {
            self.end(ending);
        }
        self
    }

    fn updated(&self, status: &KubeletStatus, pod: &LivePod, update: PodUpdate) -> Self {
        let mut run = self.clone().with_times_of(status);
        // The pod's condition has the node's own time, and is not made late by a slow watch.
        let now = pod.ready_since().map_or(update.now, |since| since.min(update.now));
        run.passed_startup_at =
            run.passed_startup_at.or((status.started == Some(true)).then_some(now));
        run.ready_at = run.ready_at.or(status.ready.then_some(now));
        (run.is_ready, run.is_watched) = (status.ready, run.is_watched && !update.is_listed);
        if let Some(error) = status.waiting().filter(|it| it.reason == HOOK_ERROR) {
            let words = error.message.as_deref().unwrap_or_default();
            run.is_hook_at_fault = Some(!had_stopped(words) && !words.contains("exited with 137"));
        }
        run
    }

    /// Of the termination message only our line is kept. The rest is the app's, and may be its log.
    fn end(&mut self, ending: &Termination) {
        let line = ending.message.lines().rfind(|line| line.starts_with(TERMINATION_PREFIX));
        // A container that could not be started has the time 0.
        let started_at = ending.started_at.as_deref().and_then(time::parse);
        self.started_at = started_at.filter(|time| !time.is_zero());
        self.ending =
            Some(Termination { message: line.unwrap_or_default().into(), ..ending.clone() }.into());
    }

    pub(crate) fn is_running(&self) -> bool {
        self.started_at.is_some() && self.ending.is_none()
    }

    pub(crate) fn finished_at(&self) -> Option<UnixTime> {
        time::parse(self.ending.as_ref()?.finished_at.as_deref()?)
    }

    /// When its startup probe or its readiness probe first passed.
    pub(crate) fn passed_at(&self, probe: Probe) -> Option<UnixTime> {
        if probe == Probe::Startup { self.passed_startup_at } else { self.ready_at }
    }
}
