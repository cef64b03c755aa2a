//! All that the controller decides each second, from what its caches hold. There is no I/O here, and
//! time is passed in.
//!
//! `back_out` and the `recorder` both have things to put in a workload's report. They are joined here
//! into one write, since a report is written at most once in 10 seconds.

use std::collections::BTreeMap;

use super::{
    back_out::{BackOut, NewMarks},
    recorder::Recorder,
    reference::WorkloadId,
    step::{Action, CALL_INTERVAL, RecentCalls, Snapshot},
};
use crate::kube::{
    report::{RETENTION, ReportStatus},
    time::UnixTime,
};

/// When a whole cluster restarts, this spares the API server and keeps a back-out from waiting.
const MAX_WRITES_PER_STEP: usize = 50;

pub struct Reconciler {
    pub back_out: BackOut,
    pub recorder: Recorder,
    started_at: UnixTime,
    written: RecentCalls,
}

impl Reconciler {
    pub fn new(backs_out: bool, now: UnixTime) -> Self {
        let (recorder, written) = Default::default();
        Self { back_out: BackOut::new(backs_out, now), recorder, started_at: now, written }
    }

    /// The caller carries out the actions in order, and waits a second before it calls again.
    pub fn step(&mut self, snapshot: Snapshot, now: UnixTime) -> Vec<Action> {
        self.written.begin_step(now);
        let (mut actions, mut marks) = self.back_out.step(snapshot, now);
        self.recorder.settle(snapshot, now);
        let recorded = self.recorder.confirm(snapshot, now).into_iter();
        actions.extend(recorded.map(|(workload, restarts)| Action::Announce(workload, restarts)));
        // The controller before us may just have written a report.
        if now < self.started_at + CALL_INTERVAL {
            return actions;
        }
        let mut due = Vec::from_iter(self.due(&marks, snapshot, now));
        due.sort_by_key(|(_, since)| *since);
        due.retain(|(workload, _)| !self.written.has(&workload.key()));
        for (workload, _) in due.into_iter().take(MAX_WRITES_PER_STEP) {
            self.written.admit(&workload.key());
            let report = snapshot.reports.get(&workload.report);
            let mut status = report.map(|report| report.status.clone()).unwrap_or_default();
            let subject = marks.remove(&workload).and_then(|NewMarks { marks, subject }| {
                status.marks = marks;
                subject
            });
            self.recorder.add_to(&mut status, &workload, snapshot, now);
            let status = Some(status).filter(|status| is_worth_keeping(status, now));
            let version = report.and_then(|report| report.metadata.resource_version.clone());
            if status.as_ref() != report.map(|report| &report.status) {
                actions.push(Action::WriteReport { workload, version, status, subject });
            }
        }
        actions
    }

    /// The reports that are to be written or deleted, each with the time since which it has waited.
    /// Pods are stuck until their mark is written, so marks count as the oldest.
    fn due(
        &self,
        marks: &BTreeMap<WorkloadId, NewMarks>,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> BTreeMap<WorkloadId, UnixTime> {
        let spent =
            snapshot.reports.values().filter(|report| !is_worth_keeping(&report.status, now));
        let spent = spent.map(|report| (WorkloadId::of_report(report), now));
        let recorded = self.recorder.due().map(|(workload, since)| (workload.clone(), since));
        spent.chain(recorded).chain(marks.keys().map(|it| (it.clone(), UnixTime::ZERO))).collect()
    }
}

fn is_worth_keeping(status: &ReportStatus, now: UnixTime) -> bool {
    !status.marks.is_empty() || status.last_entry_at().is_some_and(|at| now < at + RETENTION)
}
