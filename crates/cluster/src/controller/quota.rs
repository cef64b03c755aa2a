//! Bounds the number of reports in each namespace, and with it that of metric series.
//!
//! Jobs and bare pods often have one-off names, and a namespace may run thousands a day. So only the first
//! workloads of a kind get a report of their own, and the others share one.

use std::{collections::BTreeSet, time::Duration};

use super::reference::WorkloadId;
use crate::{
    cache::{Objects, in_namespace},
    report::ReportSummary,
    time::UnixTime,
};

/// People name these, and keep them for long.
const LASTING_KINDS: [&str; 5] = ["deployment", "statefulset", "daemonset", "rollout", "cronjob"];
const MAX_OF_A_LASTING_KIND: usize = 500;
const MAX_OF_ANOTHER_KIND: usize = 50;
/// By then the report has been written, and has come back through the watch.
const CLAIM_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct ReportQuota {
    /// The reports that may not be in the cache yet, each with the time at which it was granted.
    claimed: Objects<UnixTime>,
}

impl ReportQuota {
    /// The report that says how far a container has been counted must stay the same. So while the shared
    /// one exists, no workload begins a history of its own, even if there is room again.
    pub(crate) fn report_for_history(
        &mut self,
        workload: &WorkloadId,
        reports: &Objects<ReportSummary>,
        now: UnixTime,
    ) -> WorkloadId {
        let shared = workload.shared();
        let has_only_back_outs =
            reports.get(&workload.report).is_some_and(|it| it.last_entry_at.is_none());
        let has_own = match self.exists(&shared, reports) {
            true => self.exists(workload, reports) && !has_only_back_outs,
            false => self.claim(workload, limit_of(&shared), reports, now),
        };
        if has_own {
            return workload.clone();
        }
        self.claimed.insert(shared.report.clone(), now);
        shared
    }

    /// Back-outs can't be shared, so they have as much room again, which the history can't use up.
    pub(crate) fn admits_back_outs(
        &mut self,
        workload: &WorkloadId,
        reports: &Objects<ReportSummary>,
        now: UnixTime,
    ) -> bool {
        self.claim(workload, 2 * limit_of(&workload.shared()), reports, now)
    }

    pub(crate) fn forget_the_old(&mut self, now: UnixTime) {
        self.claimed.retain(|_, at| now < *at + CLAIM_TIME);
    }

    /// Whether the workload has a report, or gets one because its kind has fewer than `limit`.
    fn claim(
        &mut self,
        workload: &WorkloadId,
        limit: usize,
        reports: &Objects<ReportSummary>,
        now: UnixTime,
    ) -> bool {
        if self.exists(workload, reports) {
            return true;
        }
        let (namespace, kind) = workload.shared().report;
        let cached = in_namespace(reports, &namespace).map(|((_, name), _)| name);
        let claimed = in_namespace(&self.claimed, &namespace).map(|((_, name), _)| name);
        let prefix = format!("{kind}-");
        let names = BTreeSet::from_iter(cached.chain(claimed).filter(|it| it.starts_with(&prefix)));
        let has_room = names.len() < limit;
        if has_room {
            self.claimed.insert(workload.report.clone(), now);
        }
        has_room
    }

    fn exists(&self, workload: &WorkloadId, reports: &Objects<ReportSummary>) -> bool {
        reports.contains_key(&workload.report) || self.claimed.contains_key(&workload.report)
    }
}

fn limit_of(shared: &WorkloadId) -> usize {
    if is_lasting(shared) { MAX_OF_A_LASTING_KIND } else { MAX_OF_ANOTHER_KIND }
}

pub(crate) fn is_lasting(workload: &WorkloadId) -> bool {
    LASTING_KINDS.contains(&&*workload.shared().report.1)
}
