//! What goes into one step of the controller's decisions, and what comes out.

use std::{collections::HashMap, time::Duration};

use super::{
    events::{Event, PodEvents},
    reference::{PodVersion, Reference, WorkloadId},
    tracked_pod::TrackedPod,
};
use crate::{
    cache::{Objects, in_namespace},
    report::{BackOut, ReportSummary, Restarts},
    time::UnixTime,
};

/// Between two calls about one object, whether or not the first has worked.
pub(crate) const CALL_INTERVAL: Duration = Duration::from_secs(10);
/// The same after a 403, which is a decision and no passing failure.
const FORBIDDEN_INTERVAL: Duration = Duration::from_secs(300);

/// What the caches hold.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    pub pods: &'a Objects<TrackedPod>,
    pub events: &'a Objects<Event>,
    /// The watch of events was last known to be alive at this time, so later ones may be missing.
    pub events_until: UnixTime,
    pub reports: &'a Objects<ReportSummary>,
    /// Whether the setting `detail` is `cause` in a namespace.
    pub withholds_text: &'a dyn Fn(&str) -> bool,
}

impl<'a> Snapshot<'a> {
    /// By the pod's [key](Reference::key).
    pub(crate) fn events_by_pod(self) -> HashMap<&'a str, PodEvents<'a>> {
        let mut pods = HashMap::<&str, PodEvents>::new();
        for event in self.events.values() {
            match event {
                Event::ProbeFailure(it) => pods.entry(&it.pod_key).or_default().failures.push(it),
                Event::Killing(it) => pods.entry(&it.pod_key).or_default().killings.push(it),
                Event::Start(it) => pods.entry(&it.pod_key).or_default().starts.push(it),
                Event::Pull { pod_key, at } => {
                    pods.entry(pod_key).or_default().pull_began_at = Some(*at)
                }
                Event::Eviction(it) => pods.entry(&it.pod_key).or_default().eviction = Some(it),
                Event::Refusal(_) => {}
            }
        }
        pods
    }

    pub(crate) fn back_outs_of(self, workload: &WorkloadId) -> &'a [BackOut] {
        self.reports.get(&workload.report).map_or(&[], |report| &report.back_outs)
    }
}

pub(crate) fn pods_of<'a>(
    pods: &'a Objects<TrackedPod>,
    workload: &WorkloadId,
) -> impl Iterator<Item = &'a TrackedPod> {
    let within = in_namespace(pods, &workload.report.0);
    within.map(|(_, pod)| pod).filter(move |pod| pod.workload == *workload)
}

/// The back-outs that a report should have in place of those that we `found` in it.
#[derive(Clone, Debug)]
pub(crate) struct NewBackOuts {
    pub found: Vec<BackOut>,
    pub back_outs: Vec<BackOut>,
    /// The pod that the change goes by. Our cache may be behind, so it has to be read again first.
    pub pod: Option<PodVersion>,
    /// If the first back-out has just come to its state, the owner or the bare pod that it is about.
    pub subject: Option<Reference>,
}

/// An event, for the workload that is or owns the `subject`.
#[derive(Clone, Debug)]
pub(crate) struct Notice {
    /// `Normal` or `Warning`.
    pub kind: &'static str,
    pub reason: &'static str,
    pub message: String,
    pub subject: Reference,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Read this owner, and pass it to `BackOutPlanner::learn`.
    LookUp(Reference),
    /// Read this report, pass it to `Reconciler::revise`, and write what that returns.
    UpdateReport(WorkloadId, Option<NewBackOuts>),
    RecordEvent(WorkloadId, Notice),
    /// Only if it is still as it was.
    DeletePod(PodVersion),
    /// These restarts are in their report now, so log and count them.
    Announce(WorkloadId, Restarts),
}

/// The objects that no call is to be made about for now.
#[derive(Default)]
pub(crate) struct RecentCalls(
    /// Each with the end of its wait. That is `None` until the next step, when the call has certainly ended.
    HashMap<String, Option<UnixTime>>,
);

impl RecentCalls {
    pub(crate) fn begin_step(&mut self, now: UnixTime) {
        self.0.retain(|_, until| now < *until.get_or_insert(now + CALL_INTERVAL));
    }

    pub(crate) fn has(&self, object: &str) -> bool {
        self.0.contains_key(object)
    }

    /// Whether a call may be made. If so, it is taken to be made.
    pub(crate) fn admit(&mut self, object: &str) -> bool {
        !self.has(object) && self.0.insert(object.into(), None).is_none()
    }

    /// For a call that the API server has forbidden.
    pub(crate) fn postpone(&mut self, object: String, now: UnixTime) {
        self.0.insert(object, Some(now + FORBIDDEN_INTERVAL));
    }
}
