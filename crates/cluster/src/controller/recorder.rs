//! Brings restarts and boots into the reports, each exactly once. There is no I/O here, and time is
//! passed in.
//!
//! A restart waits a moment for the kubelet's events, is diagnosed, and is then *pending* until we
//! have seen it in its report. The report says up to which run each container has been
//! counted. So neither a write whose answer is lost, nor a new controller, counts a restart again.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    ops::Range,
    time::Duration,
};

use model::{EndCause, Symptom};

use super::{
    diagnosis::Diagnoser,
    entries,
    events::PodEvents,
    quota::{self, ReportQuota},
    reference::WorkloadId,
    runs::{Restart, RunEvent, Subject},
    step::{Snapshot, pods_of},
    tracked_pod::TrackedPod,
};
use crate::{
    cache::{Objects, in_namespace},
    pod,
    report::{Boot, RETENTION, ReportStatus, Restarts, SEVERAL, Spared, Stage, Together},
    time::{self, UnixTime},
};

/// The kubelet sends its events through a queue, so they may come after the pod's status.
const SETTLING_TIME: Duration = Duration::from_secs(6);
/// No restart is diagnosed while a cache is not ready. That may last long, so the queue is bounded.
const MAX_SETTLING: usize = 50_000;
/// If a node's clock is ahead, a restart gets the time at which we heard of it, and two controllers that
/// overlap hear of it a little apart.
const CLOCK_SLACK: Duration = Duration::from_secs(10);
const TOGETHER_WITHIN: Duration = Duration::from_secs(120);
/// A restart may follow the end of its run by a back-off of five minutes.
const KILLS_KEPT_FOR: Duration = Duration::from_secs(600);
/// A report has room to say how far this many containers have been counted.
pub(crate) const MAX_COUNTED: usize = 1200;
/// After this many writes that have not arrived, the namespace has probably gone.
const MAX_ATTEMPTS: u32 = 360;
/// A quick boot causes no write. It is kept for this long, in case its report is written for another reason.
const QUICK_BOOTS_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
const MAX_PENDING_FOR_QUICK_BOOTS: usize = 20_000;

#[derive(Default)]
pub(crate) struct Recorder {
    /// Boots and restarts that wait out [`SETTLING_TIME`], each with the time at which we saw it.
    settling: VecDeque<(UnixTime, RunEvent)>,
    pub quota: ReportQuota,
    /// By the report that they go to, which may be a shared one.
    pending: BTreeMap<WorkloadId, Pending>,
    /// The restarts that are no longer pending, and have yet to be logged and counted in the metrics.
    pub unannounced: Vec<(WorkloadId, Restarts)>,
    /// For each workload and container, when liveness last killed a run of each pod that had been well.
    kills: BTreeMap<(WorkloadId, String), HashMap<String, UnixTime>>,
}

#[derive(Default)]
struct Pending {
    restarts: Vec<PendingRestart>,
    boots: Vec<Boot>,
    spared: Vec<Spared>,
    /// Since when it has had an entry that is reason enough to write the report.
    due_since: Option<UnixTime>,
    attempts: u32,
}

struct PendingRestart {
    /// The container's, in [`ReportStatus::counted`].
    key: String,
    numbers: Range<u64>,
    entry: Restarts,
    is_from_before: bool,
    /// It goes in [`ReportStatus::ended`], and is neither logged nor counted as a restart.
    is_last: bool,
    /// The pod says when its run ended.
    is_dated: bool,
    is_written: bool,
}

impl Recorder {
    pub(crate) fn hear(&mut self, event: RunEvent, now: UnixTime) {
        if self.settling.len() < MAX_SETTLING {
            self.settling.push_back((now, event));
        }
    }

    pub(crate) fn hear_of_spared(
        &mut self,
        workload: &WorkloadId,
        spared: Spared,
        snapshot: Snapshot,
        now: UnixTime,
    ) {
        entries::set_spared(&mut self.make_due(workload, snapshot, now).spared, spared);
    }

    /// What is pending for the workload's report, which is now to be written.
    fn make_due(
        &mut self,
        workload: &WorkloadId,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> &mut Pending {
        let report = self.quota.report_for_history(workload, snapshot.reports, now);
        let pending = self.pending.entry(report).or_default();
        pending.due_since.get_or_insert(now);
        pending
    }

    /// Diagnoses the boots and the restarts that have waited long enough for the kubelet's events.
    pub(crate) fn settle(&mut self, snapshot: Snapshot, now: UnixTime) {
        self.pending.retain(|_, pending| {
            let has_recent_boot = pending.boots.iter().any(|it| now < it.at + QUICK_BOOTS_KEPT_FOR);
            pending.attempts < MAX_ATTEMPTS && (pending.due_since.is_some() || has_recent_boot)
        });
        // If the watch of events has gone silent, a kill by a probe would look like an exit.
        let heard_by = now.saturating_sub(SETTLING_TIME).min(snapshot.events_until);
        let count = self.settling.partition_point(|(heard_at, _)| *heard_at <= heard_by);
        let due = Vec::from_iter(self.settling.drain(..count));
        if due.is_empty() {
            return;
        }
        let (events, none) = (snapshot.events_by_pod(), PodEvents::default());
        let mut restarts = Vec::new();
        for (_, event) in due {
            let (RunEvent::Boot(subject, _) | RunEvent::Restart(subject, _)) = &event;
            let diagnoser = Diagnoser {
                subject,
                events: events.get(&*subject.pod_key()).unwrap_or(&none),
                withholds_text: match &subject.setup.detail {
                    Some(detail) => detail == "cause",
                    None => (snapshot.withholds_text)(&subject.workload.report.0),
                },
                now,
            };
            match &event {
                RunEvent::Boot(_, run) => {
                    self.add_boot(subject, diagnoser.boot(run), snapshot, now)
                }
                RunEvent::Restart(_, restart) => restarts.push((diagnoser.restart(restart), event)),
            }
        }
        restarts.sort_by_key(|(entry, _)| entry.at);
        let mut replicas = HashMap::new();
        for (mut entry, event) in restarts {
            let RunEvent::Restart(subject, restart) = event else { continue };
            let replicas = replicas.entry(subject.workload.report.clone()).or_insert_with(|| {
                pods_of(snapshot.pods, &subject.workload).filter(|it| !it.has_ended).count()
            });
            entry.together =
                self.together(&subject, &entry, *replicas).filter(|_| !restart.is_last);
            self.enqueue(subject, restart, entry, snapshot, now);
        }
        self.kills.retain(|_, pods| {
            pods.retain(|_, at| now < *at + KILLS_KEPT_FOR);
            !pods.is_empty()
        });
    }

    fn add_boot(
        &mut self,
        subject: &Subject,
        boot: Option<Boot>,
        snapshot: Snapshot,
        now: UnixTime,
    ) {
        let Some(boot) = boot.filter(|it| now < it.at + RETENTION) else { return };
        let pending = match boot.is_notable() {
            true => self.make_due(&subject.workload, snapshot, now),
            // A quick boot is only kept for comparison, and one-off names would have no end.
            false if self.pending.len() >= MAX_PENDING_FOR_QUICK_BOOTS => return,
            false => self.pending.entry(subject.workload.clone()).or_default(),
        };
        entries::add_boot(&mut pending.boots, boot);
    }

    /// Whether liveness restarted half of the replicas together. A slow boot or a wrong probe also
    /// fails in every replica, but needs other advice, so those kills are not counted.
    fn together(
        &mut self,
        subject: &Subject,
        entry: &Restarts,
        replicas: usize,
    ) -> Option<Together> {
        let is_wrong_probe =
            entry.facts.symptom.is_none_or(|it| it == Symptom::Refused || !it.fits_a_boot());
        let was_well = match entry.facts.stage {
            Some(Stage::Healthy) => true,
            Some(Stage::Booted) | None => !is_wrong_probe,
            Some(Stage::Booting) => false,
        };
        if entry.cause != EndCause::Liveness || !was_well {
            return None;
        }
        let pods =
            self.kills.entry((subject.workload.clone(), entry.container.clone())).or_default();
        pods.insert(subject.pod_uid.clone(), entry.at);
        // A back-off can make us hear of a kill after a later one.
        let end = pods.values().copied().filter(|at| *at <= entry.at + TOGETHER_WITHIN).max()?;
        // A pod that was killed before this one was made may be the very one that it has replaced.
        let start = end.saturating_sub(TOGETHER_WITHIN).max(subject.pod_created_at);
        let restarted = pods.values().filter(|at| (start..=end).contains(*at)).count();
        let replicas = replicas.max(restarted);
        (restarted > 1 && 2 * restarted >= replicas).then_some(Together { restarted, replicas })
    }

    fn enqueue(
        &mut self,
        subject: Subject,
        restart: Restart,
        entry: Restarts,
        snapshot: Snapshot,
        now: UnixTime,
    ) {
        let Restart { numbers, run, is_from_before, is_last, .. } = restart;
        let key = key_of(&subject.pod_uid, &run.container);
        if now < entry.at + RETENTION {
            let pending = self.make_due(&subject.workload, snapshot, now);
            pending.restarts.push(PendingRestart {
                key,
                numbers,
                entry,
                is_from_before,
                is_last,
                is_dated: run.finished_at().is_some(),
                is_written: false,
            });
        }
    }

    /// Forgets what the report holds, as it has just been read or written.
    pub(crate) fn confirm(&mut self, workload: &WorkloadId, status: &ReportStatus, now: UnixTime) {
        let recorded = self.pending.get_mut(workload).map(|it| it.confirm(status, now));
        self.unannounced.extend(recorded.into_iter().flatten().map(|it| (workload.clone(), it)));
    }

    /// We may not write this report. Its restarts are still logged and counted, unless an earlier
    /// controller may have done that.
    pub(crate) fn give_up(&mut self, workload: &WorkloadId) {
        let restarts = self.pending.remove(workload).into_iter().flat_map(|it| it.restarts);
        let new = restarts.filter(|it| !it.is_from_before && !it.is_last);
        // The quota counts reports, so here it would not bound the series of one-off names.
        let series = if quota::is_lasting(workload) { workload.clone() } else { workload.shared() };
        self.unannounced.extend(new.map(|it| (series.clone(), it.entry)));
    }

    pub(crate) fn has_unwritten(&self) -> bool {
        !self.settling.is_empty() || !self.unannounced.is_empty() || self.due().next().is_some()
    }

    pub(crate) fn is_due(&self, workload: &WorkloadId) -> bool {
        self.pending.get(workload).is_some_and(|it| it.due_since.is_some())
    }

    /// The workloads whose reports are to be written, each with the time since which it has waited.
    pub(crate) fn due(&self) -> impl Iterator<Item = (&WorkloadId, UnixTime)> {
        self.pending.iter().filter_map(|(workload, it)| Some((workload, it.due_since?)))
    }

    /// Adds the workload's pending entries to a status that is about to be written.
    pub(crate) fn add_to(
        &mut self,
        status: &mut ReportStatus,
        workload: &WorkloadId,
        pods: &Objects<TrackedPod>,
        now: UnixTime,
    ) {
        let mut counted = BTreeMap::new();
        if let Some(pending) = self.pending.get_mut(workload) {
            pending.attempts += 1;
            pending.due_since = pending.due_since.and(Some(now));
            for restart in &mut pending.restarts {
                if counted.len() < MAX_COUNTED || counted.contains_key(&restart.key) {
                    let count: &mut u64 = counted.entry(restart.key.clone()).or_default();
                    (*count, restart.is_written) = (restart.numbers.end.max(*count), true);
                    let list =
                        if restart.is_last { &mut status.ended } else { &mut status.restarts };
                    entries::add_restarts(list, restart.entry.clone());
                }
            }
            pending
                .boots
                .iter()
                .for_each(|boot| entries::add_boot(&mut status.boots, boot.clone()));
            pending
                .spared
                .iter()
                .for_each(|it| entries::set_spared(&mut status.spared, it.clone()));
        }
        let keys = |pod: &TrackedPod| {
            Vec::from_iter(pod.runs.iter().map(|run| key_of(&pod.reference.uid, &run.container)))
        };
        let pods = in_namespace(pods, &workload.report.0).map(|(_, pod)| pod);
        let own = pods.filter(|pod| pod.workload == *workload || workload.is_shared());
        let live = HashSet::<String>::from_iter(own.flat_map(keys));
        for (key, count) in std::mem::take(&mut status.counted) {
            if !live.contains(&key) || counted.contains_key(&key) {
                continue;
            } else if counted.len() < MAX_COUNTED {
                counted.insert(key, count);
            } else {
                status.overflowed_at = Some(time::timestamp(now));
            }
        }
        status.counted = counted;
        entries::tidy(status, now);
    }
}

impl Pending {
    fn confirm(&mut self, status: &ReportStatus, now: UnixTime) -> Vec<Restarts> {
        let overflowed_at = status.overflowed_at.as_deref().and_then(time::parse);
        let counted = self.restarts.extract_if(.., |it| match status.counted.get(&it.key) {
            // A new controller finds the last restart of each container again.
            Some(count) if *count == it.numbers.end && it.is_from_before => true,
            // The kubelet's count may have fallen below ours.
            Some(count) if *count >= it.numbers.end => !it.is_later_than(status),
            Some(count) => {
                it.numbers.start = it.numbers.start.max(*count);
                it.entry.count = it.numbers.end - it.numbers.start;
                false
            }
            // A report is deleted after a week. An older restart may have been in one, and is not counted again.
            None => {
                let first_at = it.entry.first_at;
                it.is_from_before
                    && (Some(first_at) <= overflowed_at || first_at + RETENTION <= now)
            }
        });
        let recorded = Vec::from_iter(counted.filter(|it| it.is_written));
        self.boots.retain(|boot| entries::would_keep(&status.boots, boot));
        self.spared.retain(|it| !status.spared.contains(it));
        if self.restarts.is_empty()
            && self.spared.is_empty()
            && !self.boots.iter().any(Boot::is_notable)
        {
            self.due_since = None;
        }
        if self.due_since.is_none() || !recorded.is_empty() {
            self.attempts = 0;
        }
        recorded.into_iter().filter(|it| !it.is_last).map(|it| it.entry).collect()
    }
}

impl PendingRestart {
    /// Whether its time alone shows that it is not among the report's entries.
    fn is_later_than(&self, status: &ReportStatus) -> bool {
        let Restarts { pod, container, at, .. } = &self.entry;
        let may_hold_it = |it: &Restarts| {
            (it.pod.is_none() || it.pod == *pod)
                && (it.container == SEVERAL || it.container == *container)
                && it.at + CLOCK_SLACK >= *at
        };
        self.is_dated && !status.endings().any(may_hold_it)
    }
}

/// The key is cut to ten hex digits, so that a report has room for [`MAX_COUNTED`] of them. Two keys then
/// collide in about one full report in a million.
fn key_of(pod_uid: &str, container: &str) -> String {
    pod::hash(&format!("{container}/{pod_uid}/")).chars().skip(6).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_keys_of_a_reports_counts_are_the_same_in_every_release() {
        let keys = ["a", "b", "c"].map(|container| super::key_of("p", container));
        assert_eq!(keys, ["827de4936c", "9a8b360f1f", "9254f6b2ae"]);
    }
}
