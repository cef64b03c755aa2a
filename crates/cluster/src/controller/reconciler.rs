//! All that the controller decides each second, from what its caches hold. There is no I/O here, and
//! time is passed in.
//!
//! `back_out` and the `recorder` both have things to put in a workload's report. They are joined here
//! into one write, since a report is written at most once in 10 seconds.

use std::collections::BTreeMap;

use super::{
    back_out::BackOutPlanner,
    recorder::Recorder,
    reference::WorkloadId,
    step::{Action, CALL_INTERVAL, NewBackOuts, RecentCalls, Snapshot},
    tracked_pod::TrackedPod,
};
use crate::{
    cache::Objects,
    report::{BackOut, RETENTION, ReportStatus},
    time::UnixTime,
};

/// When a whole cluster restarts, this spares the API server and keeps a back-out from waiting.
const MAX_WRITES_PER_STEP: usize = 50;

pub(crate) struct Reconciler {
    pub planner: BackOutPlanner,
    pub recorder: Recorder,
    started_at: UnixTime,
    written: RecentCalls,
    /// The reports that we were lately forbidden to write. Only a new entry makes us try one again.
    forbidden: RecentCalls,
}

impl Reconciler {
    pub(crate) fn new(backs_out: bool, now: UnixTime) -> Self {
        let (recorder, written, forbidden) = Default::default();
        Self {
            planner: BackOutPlanner::new(backs_out, now),
            recorder,
            started_at: now,
            written,
            forbidden,
        }
    }

    /// The caller carries out the actions in order, and waits a second before it calls again.
    pub(crate) fn step(&mut self, snapshot: Snapshot, now: UnixTime) -> Vec<Action> {
        self.written.begin_step(now);
        self.forbidden.begin_step(now);
        self.recorder.quota.forget_the_old(now);
        self.recorder.settle(snapshot, now);
        let (mut actions, mut back_outs) = self.planner.step(snapshot, now);
        back_outs.retain(|it, _| self.recorder.quota.admits_back_outs(it, snapshot.reports, now));
        let recorded = self.recorder.unannounced.drain(..);
        actions.extend(recorded.map(|(workload, restarts)| Action::Announce(workload, restarts)));
        // The controller before us may just have written a report.
        if now < self.started_at + CALL_INTERVAL {
            return actions;
        }
        let mut due = Vec::from_iter(self.due(&back_outs, snapshot, now));
        due.sort_by_key(|(_, since)| *since);
        let admitted = due.into_iter().filter(|(it, _)| self.written.admit(&it.key()));
        for (workload, _) in admitted.take(MAX_WRITES_PER_STEP) {
            let back_outs = back_outs.remove(&workload);
            actions.push(Action::UpdateReport(workload, back_outs));
        }
        actions
    }

    /// The reports that are to be written or deleted, each with the time since which it has waited.
    /// Pods are stuck until their back-out is written, so back-outs count as the oldest.
    fn due(
        &self,
        back_outs: &BTreeMap<WorkloadId, NewBackOuts>,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> BTreeMap<WorkloadId, UnixTime> {
        let reports = snapshot.reports.iter();
        let spent =
            reports.filter(|(_, it)| !is_worth_keeping(&it.back_outs, it.last_entry_at, now));
        let spent = spent.map(|(key, report)| (WorkloadId::of_report(key, report), now));
        let tried = back_outs.keys().map(|it| (it.clone(), UnixTime::ZERO));
        let mut due = BTreeMap::from_iter(
            spent.chain(tried).filter(|(it, _)| !self.forbidden.has(&it.key())),
        );
        for (workload, since) in self.recorder.due() {
            due.entry(workload.clone()).or_insert(since);
        }
        due
    }

    /// What a report that has just been read should become, or `None` if it should go. The caller tells
    /// [`Recorder::confirm`] once it has written that.
    pub(crate) fn revise(
        &mut self,
        workload: &WorkloadId,
        mut status: ReportStatus,
        back_outs: Option<Vec<BackOut>>,
        pods: &Objects<TrackedPod>,
        now: UnixTime,
    ) -> Option<ReportStatus> {
        // An earlier write may have arrived although its answer did not.
        self.recorder.confirm(workload, &status, now);
        if back_outs.is_some() || self.recorder.is_due(workload) {
            status.back_outs = back_outs.unwrap_or(status.back_outs);
            self.recorder.add_to(&mut status, workload, pods, now);
        }
        is_worth_keeping(&status.back_outs, status.last_entry_at(), now).then_some(status)
    }

    /// The API server has answered this action with a 403, as it does in a namespace that a cloud manages.
    pub(crate) fn give_up(&mut self, action: &Action, now: UnixTime) {
        match action {
            Action::UpdateReport(workload, _) => {
                self.recorder.give_up(workload);
                self.forbidden.postpone(workload.key(), now);
            }
            Action::LookUp(owner) => self.planner.calls.postpone(owner.key(), now),
            Action::DeletePod(it) => self.planner.calls.postpone(it.pod.key(), now),
            Action::RecordEvent(..) | Action::Announce(..) => {}
        }
    }
}

fn is_worth_keeping(back_outs: &[BackOut], last_entry_at: Option<UnixTime>, now: UnixTime) -> bool {
    !back_outs.is_empty() || last_entry_at.is_some_and(|at| now < at + RETENTION)
}
