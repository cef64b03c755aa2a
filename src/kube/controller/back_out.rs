//! Decides when to back out of a workload, and which pod to delete. There is no I/O here, and time is
//! passed in.
//!
//! A back-out has two steps. First the workload's report gets a *mark*, which the webhook obeys. Only
//! when that mark has come back through the watch is a stuck pod deleted, so that its owner makes one
//! without the sidecar. What has to last is in the report, so a restart costs only some waiting.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use super::{
    events::{Refusal, Warning},
    evidence::TrackedPod,
    reference::{Reference, WorkloadId},
    step::{Action, CALL_INTERVAL, RecentCalls, Snapshot},
    stuck::stuck_pods,
};
use crate::kube::{
    report::{Cause, Fault, MAX_MARKS, Mark, MarkState, RETENTION},
    time::{self, UnixTime},
};

/// How long a fault has to last. The kubelet and the workload controllers try at least twice in it.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// A sidecar in a crash loop runs for a moment after each restart, and shows no fault meanwhile. If it
/// fails again within this time, that is the same fault.
const SHORT_RUN: Duration = Duration::from_secs(20);
pub const DELETE_INTERVAL: Duration = Duration::from_secs(1);
/// How long we wait after writing a mark, so that the watch brings it to every replica of the webhook.
pub const SPREAD_TIME: Duration = Duration::from_secs(4);
/// A pod that got the sidecar this long after the mark shows that the webhook does not obey it. Its
/// replacement would be stuck too, so it is not deleted.
pub const MAX_WEBHOOK_LAG: Duration = Duration::from_secs(20);
/// A refusal that proved not to be ours is put to the test again after this long.
const RETEST_AFTER: Duration = Duration::from_secs(3600);
/// A workload has no pod for moments while a back-out replaces them. To save those writes, a mark that is
/// younger than this is never noted as unused.
const NEW_MARK: Duration = Duration::from_secs(3600);
/// These make a new pod for one that is deleted. A Job would count it as a failure.
const REPLACING_KINDS: [&str; 3] = ["ReplicaSet", "StatefulSet", "DaemonSet"];

/// A pod's controller, as the API server had it when we asked.
#[derive(Clone, Debug, Default)]
pub struct Owner {
    /// It exists, is not being deleted, and wants pods.
    pub is_active: bool,
    /// The pod that it lacks, if the webhook would inject that: its workload and its revision.
    pub lacks_injected_pod: Option<(WorkloadId, String)>,
}

/// The marks that a report should have in place of its own.
pub struct NewMarks {
    pub marks: Vec<Mark>,
    /// If the first mark is new, the owner or the bare pod on which to record an event about it.
    pub subject: Option<Reference>,
}

pub struct BackOut {
    /// If not, we only report.
    is_enabled: bool,
    /// By the key of a pod that is stuck, or of an owner that is refused.
    suspicions: HashMap<String, Suspicion>,
    /// By key, each with the time of the answer.
    owners: HashMap<String, (UnixTime, Owner)>,
    /// By key.
    calls: RecentCalls,
    deleted_at: UnixTime,
}

/// A fault that may not have lasted for long enough yet.
#[derive(Clone, Copy)]
struct Suspicion {
    since: UnixTime,
    /// The fault was there at the last step.
    is_present: bool,
    /// It is forgotten at this time, unless the fault is seen again.
    until: UnixTime,
}

/// All that bears on one workload's report.
#[derive(Default)]
struct Case<'a> {
    pods: Vec<&'a TrackedPod>,
    findings: Vec<Finding<'a>>,
}

/// A fault that has lasted.
struct Finding<'a> {
    revision: String,
    fault: Fault,
    subject: &'a Reference,
    refusal: Option<&'a Refusal>,
}

impl BackOut {
    pub fn new(is_enabled: bool, now: UnixTime) -> Self {
        let (suspicions, owners, calls) = Default::default();
        Self { is_enabled, suspicions, owners, calls, deleted_at: now }
    }

    pub fn learn(&mut self, reference: &Reference, owner: Owner, now: UnixTime) {
        self.owners.insert(reference.key(), (now, owner));
    }

    /// Returns the calls to make, and the marks that should change. It gives those again at each step,
    /// until the reports have them.
    pub fn step(
        &mut self,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> (Vec<Action>, BTreeMap<WorkloadId, NewMarks>) {
        self.calls.begin_step(now);
        let (stuck, refusals) = self.lasting_faults(snapshot, now);
        let mut actions = Vec::from_iter(self.choose_pod(&stuck, snapshot, now));
        let mut cases = BTreeMap::<WorkloadId, Case>::new();
        for (pod, fault) in stuck {
            let revision = pod.revision.clone().unwrap_or_default();
            let subject = pod.owner.as_ref().unwrap_or(&pod.reference);
            let finding = Finding { revision, fault, subject, refusal: None };
            cases.entry(pod.workload.clone()).or_default().findings.push(finding);
        }
        for (refusal, fault) in refusals {
            match self.refused_pod(refusal, now) {
                Ok(Some((workload, revision))) => {
                    let (subject, refusal) = (&refusal.owner, Some(refusal));
                    let finding = Finding { revision, fault, subject, refusal };
                    cases.entry(workload).or_default().findings.push(finding);
                }
                Ok(None) => {}
                Err(Unknown) => actions.extend(self.look_up(&refusal.owner)),
            }
        }
        for report in snapshot.reports.values().filter(|it| !it.status.marks.is_empty()) {
            cases.entry(WorkloadId::of_report(report)).or_default();
        }
        for pod in snapshot.pods.values() {
            cases.get_mut(&pod.workload).into_iter().for_each(|case| case.pods.push(pod));
        }
        let marks = cases.into_iter().filter_map(|(workload, case)| {
            self.new_marks(&workload, &case, snapshot, now).map(|marks| (workload, marks))
        });
        (actions, marks.collect())
    }

    /// The pods that have been stuck, and the owners that have been refused, for long enough.
    #[expect(clippy::type_complexity, reason = "they are two lists of pairs")]
    fn lasting_faults<'a>(
        &mut self,
        snapshot @ Snapshot { pods, warnings, .. }: Snapshot<'a>,
        now: UnixTime,
    ) -> (Vec<(&'a TrackedPod, Fault)>, Vec<(&'a Refusal, Fault)>) {
        let mut refusals = BTreeMap::<String, &Refusal>::new();
        for warning in warnings.values() {
            if let Warning::Refusal(it) = warning {
                let latest = refusals.entry(it.owner.key()).or_insert(it);
                *latest = std::cmp::max_by_key(*latest, it, |it| (it.last_at, it.seen_at));
            }
        }
        // An event stays for an hour, but a later pod shows that the refusals have ended.
        for (pod, owner) in pods.values().filter_map(|pod| Some((pod, pod.owner.as_ref()?.key()))) {
            if refusals.get(&owner).is_some_and(|refusal| pod.created_at >= refusal.last_at) {
                refusals.remove(&owner);
            }
        }
        let earlier = self.suspicions.clone();
        self.suspicions.retain(|_, it| now < it.until);
        self.suspicions.values_mut().for_each(|it| it.is_present = false);
        let mut has_lasted = |uid: &str, fault: &Fault, so_far: Duration| {
            let comes_and_goes = fault.cause == Cause::SidecarFailing;
            let earlier = earlier.get(uid).filter(|it| it.is_present || comes_and_goes);
            let since = earlier.map_or(now, |it| it.since).min(now.saturating_sub(so_far));
            let until = if comes_and_goes { now + SHORT_RUN } else { now };
            self.suspicions.insert(uid.into(), Suspicion { since, is_present: true, until });
            now >= since + PATIENCE
        };
        let stuck = stuck_pods(snapshot, now).filter_map(|(pod, fault, so_far)| {
            has_lasted(&pod.reference.key(), &fault, so_far).then_some((pod, fault))
        });
        let stuck = Vec::from_iter(stuck);
        let refused = refusals.into_values().filter_map(|refusal| {
            let fault = refusal.fault.clone()?;
            has_lasted(&refusal.owner.key(), &fault, Duration::ZERO).then_some((refusal, fault))
        });
        let refused = Vec::from_iter(refused);
        let Self { owners, suspicions, .. } = self;
        owners.retain(|uid, (at, _)| now < *at + CALL_INTERVAL || suspicions.contains_key(uid));
        (stuck, refused)
    }

    /// Deletes one stuck pod, or asks for the owner of one. These conditions are all that permit a deletion.
    fn choose_pod(
        &mut self,
        stuck: &[(&TrackedPod, Fault)],
        snapshot: Snapshot,
        now: UnixTime,
    ) -> Option<Action> {
        if !self.is_enabled || now < self.deleted_at + DELETE_INTERVAL {
            return None;
        }
        let mut candidates = Vec::from_iter(stuck.iter().filter_map(|(pod, _)| {
            let mark = snapshot.reports.get(&pod.workload.report)?.mark(pod.revision.as_ref()?)?;
            let (marked_at, owner) = (time::parse(&mark.at)?, pod.owner.as_ref()?);
            let may_go = pod.is_injected
                && !pod.has_been_ready
                && !pod.has_ended
                && !pod.is_running
                && owner.api_version == "apps/v1"
                && REPLACING_KINDS.contains(&&*owner.kind)
                && mark.state == MarkState::BackedOut
                && now >= marked_at + SPREAD_TIME
                && pod.created_at <= marked_at + MAX_WEBHOOK_LAG;
            (may_go && !self.calls.has(&pod.reference.uid)).then_some((*pod, owner))
        }));
        // UIDs are random, so a large workload does not keep the others waiting.
        candidates.sort_by_key(|(pod, _)| &pod.reference.uid);
        let is_active = |owner: &Reference| self.fresh_owner(owner, now).map(|it| it.is_active);
        if let Some((pod, _)) = candidates.iter().find(|(_, it)| is_active(it) == Some(true)) {
            self.deleted_at = now;
            self.calls.admit(&pod.reference.uid);
            let (pod, version) = (pod.reference.clone(), pod.resource_version.clone());
            return Some(Action::DeletePod { pod, version });
        }
        candidates.retain(|(_, owner)| is_active(owner).is_none());
        candidates.into_iter().find_map(|(_, owner)| self.look_up(owner))
    }

    fn fresh_owner(&self, owner: &Reference, now: UnixTime) -> Option<&Owner> {
        let (at, owner) = self.owners.get(&owner.key())?;
        (now < *at + CALL_INTERVAL).then_some(owner)
    }

    fn look_up(&mut self, owner: &Reference) -> Option<Action> {
        self.calls.admit(&owner.key()).then(|| Action::LookUp(owner.clone()))
    }

    /// The workload and the revision of the pod that was refused, or `None` if the webhook would not inject it.
    fn refused_pod(
        &self,
        refusal: &Refusal,
        now: UnixTime,
    ) -> Result<Option<(WorkloadId, String)>, Unknown> {
        match self.owners.get(&refusal.owner.key()) {
            // There is no need to ask again until it is refused again.
            Some((at, Owner { lacks_injected_pod: None, .. })) if *at >= refusal.seen_at => {
                Ok(None)
            }
            _ => {
                Ok(self.fresh_owner(&refusal.owner, now).ok_or(Unknown)?.lacks_injected_pod.clone())
            }
        }
    }

    /// `None` if the report has the right ones.
    fn new_marks(
        &self,
        workload: &WorkloadId,
        case: &Case,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> Option<NewMarks> {
        let report = snapshot.reports.get(&workload.report);
        let found = report.map_or(&[][..], |report| &report.status.marks);
        let mut marks = Vec::from_iter(found.iter().filter_map(|mark| case.keep(mark, now)));
        let changed = case.findings.iter().find_map(|finding| {
            let mark = self.next_mark(&marks, finding, case, now)?;
            Some((mark, finding.subject.clone()))
        });
        let subject = changed.and_then(|(mark, subject)| {
            marks.retain(|other| other.revision != mark.revision);
            if marks.len() >= MAX_MARKS {
                marks.remove(marks.iter().rposition(|it| !case.has_pod_of(&it.revision))?);
            }
            marks.insert(0, mark);
            Some(subject)
        });
        (marks != found).then_some(NewMarks { marks, subject })
    }

    /// `None` if the finding changes nothing.
    fn next_mark(
        &self,
        marks: &[Mark],
        Finding { revision, fault, refusal, .. }: &Finding,
        case: &Case,
        now: UnixTime,
    ) -> Option<Mark> {
        let wanted = if self.is_enabled { MarkState::BackedOut } else { MarkState::Reported };
        let mark = |state| Mark {
            revision: revision.clone(),
            state,
            cause: fault.cause,
            message: fault.message.clone(),
            at: time::timestamp(now),
            unused_since: None,
        };
        let Some(found) = marks.iter().find(|it| it.revision == *revision) else {
            return Some(mark(wanted));
        };
        let found_at = time::parse(&found.at).unwrap_or_default();
        let same_refusal = refusal.filter(|refusal| {
            let [found, new] = [&found.message, &fault.message].map(|it| gist(it, &refusal.owner));
            found == new
        });
        match (found.state, same_refusal) {
            (MarkState::Withdrawn, Some(refusal)) if refusal.seen_at < found_at + RETEST_AFTER => {
                None
            }
            // We can't tell why a pod is refused, but the same refusal after the back-out shows that we are
            // not the cause. A wrong withdrawal would stall the workload again, so the refusal has to be
            // later than the mark both by our clock and by the event's.
            (MarkState::BackedOut, Some(refusal))
                if self.is_enabled
                    && found.cause == Cause::PodRefused
                    && !refusal.is_listed
                    && refusal.seen_at.min(refusal.last_at) >= found_at + CALL_INTERVAL
                    && !case.has_native_pod_of(revision) =>
            {
                Some(mark(MarkState::Withdrawn))
            }
            (state, _) => (state != wanted).then(|| mark(wanted)),
        }
    }
}

/// We have to ask the API server first.
struct Unknown;

/// A refusal's message, less the name of the pod and a quota's figures, which differ each time.
fn gist<'a>(message: &'a str, owner: &Reference) -> Vec<&'a str> {
    message.split(' ').filter(|word| !word.contains(&owner.name) && !word.contains('=')).collect()
}

impl Case<'_> {
    /// A mark lasts while a pod depends on it. After that it goes once a later revision has become
    /// ready with the sidecar, or else a week later.
    fn keep(&self, mark: &Mark, now: UnixTime) -> Option<Mark> {
        let marked_at = time::parse(&mark.at).unwrap_or_default();
        let is_superseded = self
            .pods
            .iter()
            .any(|pod| pod.is_injected && pod.is_ready && pod.created_at > marked_at);
        let is_used = self.has_pod_of(&mark.revision)
            || self.findings.iter().any(|finding| finding.revision == mark.revision);
        let unused_since = mark.unused_since.as_deref().and_then(time::parse).unwrap_or(now);
        let is_noted = !is_used && now >= marked_at + NEW_MARK;
        let mark =
            Mark { unused_since: is_noted.then(|| time::timestamp(unused_since)), ..mark.clone() };
        (is_used || (!is_superseded && now < unused_since + RETENTION)).then_some(mark)
    }

    fn has_pod_of(&self, revision: &str) -> bool {
        self.pods.iter().any(|pod| pod.revision.as_deref() == Some(revision))
    }

    fn has_native_pod_of(&self, revision: &str) -> bool {
        self.pods.iter().any(|pod| !pod.is_injected && pod.revision.as_deref() == Some(revision))
    }
}
