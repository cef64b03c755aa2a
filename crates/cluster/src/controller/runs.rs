//! Follows the runs of a pod's containers from one update of the pod to the next, and gives their
//! boots and their endings, each as a [`RunEvent`].
//!
//! A restart is a step of the kubelet's `restartCount`, so our counts are its counts. Runs are numbered
//! by it too: run 0 is the first, and its end becomes a restart when the count is 1.

use std::{ops::Range, sync::Arc};

use inject::{is_proxy, view::NAME};
use model::{PerProbe, Probe, TERMINATION_PREFIX, Termination, redact, text};
use runtime::terminal;
use serde_json::Value;

use super::reference::{self, WorkloadId};
use crate::{
    pod::{HOOK_ERROR, KubeletStatus, LivePod, hook_error},
    report::MAX_MESSAGE_CHARS,
    setup::Setup,
    time::{self, UnixTime},
};

/// What we have seen of one run of a container.
#[derive(Clone, Debug, Default)]
pub(crate) struct Run {
    pub container: String,
    pub number: u64,
    /// The pod's spec has a new image before the run with the old one ends.
    pub image: Option<String>,
    pub started_at: Option<UnixTime>,
    /// When we saw its startupProbe pass. With no such probe, that is at once.
    pub passed_startup_at: Option<UnixTime>,
    /// When it first became Ready.
    pub ready_at: Option<UnixTime>,
    /// When it first ceased to be Ready, and when it then was again.
    pub first_lapse: [Option<UnixTime>; 2],
    pub is_ready: bool,
    /// We have missed no update since it began, so what we have not seen has not happened.
    pub is_watched: bool,
    /// The kubelet shows a container as running only once its postStart hook has passed.
    pub has_passed_hook: bool,
    pub hook_error: Option<Box<str>>,
    /// The pod had no sandbox at some time during it.
    pub has_lost_sandbox: bool,
    /// The kubelet restarts a container in the very step in which it kills it, or else shows why it waits. So one
    /// that goes straight to the state `terminated`, and is to be restarted, was dead when the kubelet looked.
    pub was_found_dead: bool,
    /// The status may never show it, since the kubelet can remove a dead container as soon as it makes the next.
    pub ending: Option<Box<Termination>>,
    /// When the next run began, or else when we saw that it was about to.
    pub replaced_at: Option<UnixTime>,
    /// Its ending has been given as one that no restart follows.
    is_last: bool,
}

/// A container, and what we knew of its pod when a run of it booted or ended.
#[derive(Clone)]
pub(crate) struct Subject {
    pub workload: WorkloadId,
    pub pod: String,
    pub pod_uid: String,
    pub pod_created_at: UnixTime,
    pub node: Option<String>,
    pub has_pod_been_ready: bool,
    /// No other container of the pod has such a probe.
    pub is_alone_with: PerProbe<bool>,
    pub setup: Arc<Setup>,
}

impl Subject {
    pub(crate) fn pod_key(&self) -> String {
        reference::key_of(&self.workload.report.0, &self.pod_uid)
    }
}

pub(crate) enum RunEvent {
    Restart(Subject, Restart),
    /// The run has just finished its boot.
    Boot(Subject, Run),
}

#[derive(Default)]
pub(crate) struct Restart {
    /// The runs that have ended. There are several only if we have seen nothing of them.
    pub numbers: Range<u64>,
    pub run: Run,
    /// The earliest and the latest time at which they can have ended.
    pub between: [UnixTime; 2],
    /// We had not seen the container before, so an earlier controller may have counted these.
    pub is_from_before: bool,
    /// No restart follows.
    pub is_last: bool,
    /// It is an init container that had done its work. Only a new sandbox, or a restart of all containers, runs it again.
    pub had_completed: bool,
    /// The kubelet's words, if it has evicted the pod, or has failed it for another reason.
    pub eviction: Option<String>,
    pub pod_failure: Option<String>,
    /// The pod's spec may have changed during the run.
    pub may_have_changed: bool,
    pub has_outlasted_a_probe: bool,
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
    // If a pod with one app has never been Ready, then no run of that app has, even one that we missed.
    let is_never_ready = !has_pod_been_ready && live.apps().count() == 1;
    for status in live.containers() {
        let before = earlier.extract_if(.., |run| run.container == status.name).next();
        let subject = || Subject {
            workload: WorkloadId::of(live),
            pod: live.metadata.name.clone(),
            pod_uid: live.metadata.uid.clone(),
            pod_created_at: live.metadata.created_at(),
            node: live.spec.node_name.clone(),
            has_pod_been_ready,
            is_alone_with: PerProbe::from_fn(|probe| live.is_alone_with(&status.name, probe)),
            setup: Setup::read(update.object, &status.name).into(),
        };
        let (unseen, is_from_before) = (Run::unseen(status, live), before.is_none());
        let (same, mut restarts) = match before {
            Some(run) if run.number == unseen.number => (Some(run), Vec::new()),
            before => (None, restarts_since(before, status, live, update)),
        };
        let was = same.unwrap_or(Run { is_watched: true, ..unseen });
        let mut run = was.updated(status, live, update);
        if !run.is_last && has_failed_for_good(status, live) {
            // An evicted pod may be months old, and have no time for its containers.
            let at = run
                .finished_at()
                .or(live.readiness_changed_at())
                .unwrap_or(update.now)
                .min(update.now);
            let shown = |words| text::one_line(&redact::credentials(words), MAX_MESSAGE_CHARS);
            run.is_last = true;
            restarts.push(Restart {
                numbers: run.number..run.number.saturating_add(1),
                run: run.clone(),
                between: [at; 2],
                is_from_before,
                is_last: true,
                eviction: live.eviction().map(shown),
                pod_failure: Some(shown(&live.status.message)).filter(|it| !it.is_empty()),
                ..Restart::default()
            });
        }
        for mut restart in restarts {
            restart.had_completed = restart.run.has_completed(live);
            let Run { image, ending, is_watched, number, .. } = &mut restart.run;
            *is_watched |= is_never_ready;
            restart.may_have_changed =
                live.has_changed() || *image != Run::unseen(status, live).image;
            restart.has_outlasted_a_probe = ending
                .as_ref()
                .is_some_and(|it| live.has_outlasted_a_probe(&status.name, it, *number == 0));
            run_events.push(RunEvent::Restart(subject(), restart));
        }
        let passes = |run: &Run| [run.passed_startup_at, run.ready_at, run.first_lapse[1]];
        if run.is_watched && passes(&run) != passes(&was) {
            let subject = subject();
            if was.booted_at(&subject.setup).is_none() && run.booted_at(&subject.setup).is_some() {
                run_events.push(RunEvent::Boot(subject, run.clone()));
            }
        }
        runs.push(Run { is_watched: run.is_watched || is_never_ready, ..run });
    }
    (runs, run_events)
}

/// An eviction counts once, for the pod's first app. The kubelet gives the reason for a pod's failure only after
/// it has stopped every container, so until then only a container that has ended alone is taken.
fn has_failed_for_good(status: &KubeletStatus, live: &LivePod) -> bool {
    if live.eviction().is_some() {
        let mut apps =
            live.spec.containers.iter().filter(|it| it.name != NAME && !is_proxy(&it.name));
        return apps.next().is_some_and(|app| app.name == status.name);
    }
    let has_ended_alone =
        live.spec.restart_policy == "Never" && live.apps().any(|it| it.state.running.is_some());
    // Sidecars are stopped when the apps have ended, and their exit codes mean nothing.
    let is_sidecar = live.spec_of(&status.name).is_some_and(|it| it.restart_policy == "Always");
    status
        .state
        .terminated
        .as_ref()
        .is_some_and(|it| it.exit_code != 0 && !it.container_id.is_empty())
        && (live.has_failed() || has_ended_alone)
        && !(live.is_being_deleted() || is_sidecar || status.name == NAME)
}

/// The restarts from the run that we knew `before` to the container's newest.
fn restarts_since(
    before: Option<Run>,
    status: &KubeletStatus,
    live: &LivePod,
    PodUpdate { is_listed, now, .. }: PodUpdate,
) -> Vec<Restart> {
    let unseen = Run::unseen(status, live);
    let (count, is_from_before) = (unseen.number, before.is_none());
    // A node that loses its containers and their logs counts from 0 again.
    let before = before.filter(|run| run.number < count);
    let first = before.as_ref().map_or(0, |run| run.number);
    let Some(last) = count.checked_sub(1) else { return Vec::new() };
    let mut known = Vec::from_iter(before);
    known.iter_mut().for_each(|run| run.is_watched &= !is_listed);
    if let [Some(ending), _] = status.last_two_endings() {
        if known.last().is_none_or(|run| run.number != last) {
            known.push(Run { number: last, ..unseen.clone() });
        }
        known.last_mut().into_iter().for_each(|run| run.end(ending));
    }
    let newest = unseen.clone().with_times_of(status);
    let (mut restarts, mut next, mut earliest) = (Vec::new(), first, live.metadata.created_at());
    let mut add = |numbers, run, between| {
        restarts.push(Restart { numbers, run, between, is_from_before, ..Restart::default() });
    };
    let start_of = |run: &Run| run.started_at.unwrap_or(now).min(now);
    let mut runs = known.into_iter().chain([newest]).peekable();
    while let Some(mut run) = runs.next() {
        let latest = start_of(&run);
        run.replaced_at = runs.peek().filter(|next| next.number == run.number + 1).map(start_of);
        // Of the restarts that we have missed, the last has a time, which is the start of this run.
        let dated = run.number.saturating_sub(run.started_at.is_some().into()).max(next);
        let missed =
            [(next..dated, [earliest.min(latest), latest]), (dated..run.number, [latest; 2])];
        for (numbers, between) in missed.into_iter().filter(|(numbers, _)| !numbers.is_empty()) {
            add(numbers, unseen.clone(), between);
        }
        if run.number < count {
            // The ending of an init container that had completed may be weeks old.
            let finished_at = if run.has_completed(live) { None } else { run.finished_at() };
            let ended_at = finished_at.or(run.replaced_at);
            (next, earliest) = (run.number + 1, ended_at.unwrap_or(now).min(now));
            add(run.number..next, run, [earliest; 2]);
        }
    }
    restarts
}

impl Run {
    /// The container's newest. The kubelet counts a restart when it removes a container of a pod that has ended.
    fn unseen(status: &KubeletStatus, pod: &LivePod) -> Self {
        let [last, _] = status.last_two_endings();
        let is_made_up = pod.has_ended() && last.is_some_and(|it| it.container_id.is_empty());
        Self {
            container: status.name.clone(),
            number: status.restart_count.saturating_sub(is_made_up.into()),
            image: pod.spec_of(&status.name).and_then(|it| it.image.clone()),
            ..Self::default()
        }
    }

    fn with_times_of(mut self, status: &KubeletStatus) -> Self {
        if let Some(running) = &status.state.running {
            (self.started_at, self.has_passed_hook) = (time::parse(&running.started_at), true);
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
        let [lapsed_at, back_at] = &mut run.first_lapse;
        *lapsed_at = lapsed_at.or((self.is_ready && !status.ready).then_some(update.now));
        *back_at = back_at.or(lapsed_at.and(status.ready.then_some(now)));
        (run.is_ready, run.is_watched) = (status.ready, run.is_watched && !update.is_listed);
        if let Some(error) = status.waiting().filter(|it| it.reason == HOOK_ERROR) {
            let error = hook_error(error.message.as_deref().unwrap_or_default());
            // Our hook first says that a generation began.
            let parts =
                error.split(terminal::PREFIX).filter(|it| !it.trim_end().ends_with(" began"));
            let error = text::one_line(&String::from_iter(parts), 2 * MAX_MESSAGE_CHARS);
            run.hook_error = Some(error.trim_end_matches(':').into());
        }
        if self.ending.is_none() && !pod.has_ended() {
            let is_restarted = pod.spec.restart_policy != "Never";
            run.has_lost_sandbox |= run.started_at.is_some() && pod.lacks_sandbox() && is_restarted;
            run.was_found_dead =
                status.state.terminated.is_some() && is_restarted && !update.is_listed;
        }
        run
    }

    /// The ending that we see first stays, since the kubelet may later make one up. The termination message may be
    /// the app's log, so only its last words and our line are kept.
    fn end(&mut self, ending: &Termination) {
        if self.ending.is_some() {
            return;
        }
        let ours = ending.message.lines().rfind(|line| line.starts_with(TERMINATION_PREFIX));
        let message =
            format!("{}\n{}", ending.last_words().unwrap_or_default(), ours.unwrap_or_default());
        // A container that could not be started has the time 0.
        let started_at = ending.started_at.as_deref().and_then(time::parse).or(self.started_at);
        self.started_at = started_at.filter(|time| !time.is_zero());
        self.ending = Some(Termination { message, ..ending.clone() }.into());
    }

    /// Whether it is of an init container, and has done its work. A native sidecar is never done.
    fn has_completed(&self, pod: &LivePod) -> bool {
        let mut init_containers = pod.spec.init_containers.iter();
        init_containers.any(|it| it.name == self.container && it.restart_policy != "Always")
            && self.ending.as_ref().is_some_and(|it| it.exit_code == 0)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.started_at.is_some() && self.ending.is_none()
    }

    pub(crate) fn finished_at(&self) -> Option<UnixTime> {
        time::parse(self.ending.as_ref()?.finished_at.as_deref()?)
    }

    /// `None` if it has not, or if no probe shows that. A readiness probe that follows liveness passes at first, and
    /// fails from when the app's own probe would have killed it until the boot is over.
    pub(crate) fn booted_at(&self, setup: &Setup) -> Option<UnixTime> {
        match (setup.boot_probe(), self.first_lapse) {
            (Some((probe, _)), _) => self.passed_at(probe),
            (None, [Some(lapsed_at), back_at]) => {
                back_at.filter(|_| Some(lapsed_at) <= setup.unready_in_boot_by(self.started_at))
            }
            (None, _) => None,
        }
    }

    /// When its startup probe or its readiness probe first passed.
    pub(crate) fn passed_at(&self, probe: Probe) -> Option<UnixTime> {
        if probe == Probe::Startup { self.passed_startup_at } else { self.ready_at }
    }
}
