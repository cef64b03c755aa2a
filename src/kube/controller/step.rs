//! What goes into one step of the controller's decisions, and what comes out.

use std::{collections::HashMap, time::Duration};

use super::{
    events::{Killing, PodEvents, Pull, Warning},
    evidence::TrackedPod,
    reference::{Reference, WorkloadId},
};
use crate::kube::{
    cache::Objects,
    report::{Report, ReportStatus, Restarts},
    time::UnixTime,
};

/// Between two calls about one object, whether or not the first has worked.
pub const CALL_INTERVAL: Duration = Duration::from_secs(10);

/// What the caches hold.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub pods: &'a Objects<TrackedPod>,
    pub warnings: &'a Objects<Warning>,
    pub killings: &'a Objects<Killing>,
    pub pulls: &'a Objects<Pull>,
    pub reports: &'a Objects<Report>,
    /// Whether the setting `detail` is `cause` in a namespace.
    pub withholds_text: &'a dyn Fn(&str) -> bool,
}

impl<'a> Snapshot<'a> {
    /// By the pod's [key](Reference::key).
    pub fn events_by_pod(self) -> HashMap<&'a str, PodEvents<'a>> {
        let mut pods = HashMap::<&str, PodEvents>::new();
        for warning in self.warnings.values() {
            match warning {
                Warning::ProbeFailure(it) => pods.entry(&it.pod_key).or_default().failures.push(it),
                Warning::Eviction(it) => pods.entry(&it.pod_key).or_default().eviction = Some(it),
                Warning::Refusal(_) => {}
            }
        }
        for killing in self.killings.values() {
            pods.entry(&killing.pod_key).or_default().killings.push(killing);
        }
        pods
    }
}

pub fn pods_of<'a>(
    pods: &'a Objects<TrackedPod>,
    workload: &WorkloadId,
) -> impl Iterator<Item = &'a TrackedPod> {
    let namespace = &workload.report.0;
    let from_here = pods.range((namespace.clone(), String::new())..);
    let within = from_here.take_while(move |((of, _), _)| of == namespace);
    within.map(|(_, pod)| pod).filter(move |pod| pod.workload == *workload)
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Read this owner, and pass it to `BackOut::learn`.
    LookUp(Reference),
    /// Give the report this status, or delete it if there is none. `version` is that of the report as
    /// it was read, and `None` if there was none.
    WriteReport {
        workload: WorkloadId,
        version: Option<String>,
        status: Option<ReportStatus>,
        /// The owner or the bare pod that the first mark is about, if that mark is new.
        subject: Option<Reference>,
    },
    /// Only if it still has this UID and this version.
    DeletePod { pod: Reference, version: String },
    /// These restarts are in their report now, so log and count them.
    Announce(WorkloadId, Restarts),
}

/// The objects that calls were lately made about.
#[derive(Default)]
pub struct RecentCalls(
    /// The time is `None` until the next step, when the call has certainly ended.
    HashMap<String, Option<UnixTime>>,
);

impl RecentCalls {
    pub fn begin_step(&mut self, now: UnixTime) {
        self.0.retain(|_, at| now < *at.get_or_insert(now) + CALL_INTERVAL);
    }

    pub fn has(&self, object: &str) -> bool {
        self.0.contains_key(object)
    }

    /// Whether a call may be made. If so, it is taken to be made.
    pub fn admit(&mut self, object: &str) -> bool {
        !self.has(object) && self.0.insert(object.into(), None).is_none()
    }
}
