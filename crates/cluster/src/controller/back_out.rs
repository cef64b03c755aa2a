//! Decides which suspicions have lasted long enough for a `trial`, and which pod to delete. There is no
//! I/O here, and time is passed in.
//!
//! First the workload's report gets a back-out, which the webhook obeys. Only when that back-out has come back
//! through the watch is a pod deleted, so that its owner makes one of the other kind. What has to last is
//! in the report, so a restart costs only some waiting.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use super::{
    events::{Event, PodEvents, Refusal},
    reference::{Reference, WorkloadId},
    step::{Action, CALL_INTERVAL, NewBackOuts, RecentCalls, Snapshot},
    stuck,
    tracked_pod::TrackedPod,
    trial::{Suspicion, Trial, Witness},
};
use crate::{cache::in_namespace, report::BackOutState, time::UnixTime};

/// How long a fault has to last. The kubelet and the workload controllers try at least twice in it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const DELETE_INTERVAL: Duration = Duration::from_secs(1);
/// How long we wait after writing a back-out, so that the watch brings it to every replica of the webhook.
const SPREAD_TIME: Duration = Duration::from_secs(4);
/// A pod of the wrong kind that was made this long after the back-out shows that the webhook does not obey it.
/// Its replacement would be the same, so it is not deleted. A webhook that is merely behind has turned
/// unready by then.
const MAX_WEBHOOK_LAG: Duration = Duration::from_secs(60);
/// Refusals come ever more rarely, but we hear of each within this time.
const NEWS: Duration = Duration::from_secs(60);
/// An object that has used up its allowance of events gets another after this long.
const SILENCE: Duration = Duration::from_secs(300);

/// A pod's controller, as the API server had it when we asked.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnerState {
    /// It exists, is not being deleted, and wants pods.
    pub is_active: bool,
    /// The pod that it lacks, if the webhook would inject that: its workload and its revision.
    pub lacks_injected_pod: Option<(WorkloadId, String)>,
}

pub(crate) struct BackOutPlanner {
    /// If not, we only report.
    is_enabled: bool,
    /// By the key of a pod that is stuck or of an owner that is refused, since when it has been so.
    suspected_since: HashMap<String, UnixTime>,
    /// By key, each with the time of the answer.
    owners: HashMap<String, (UnixTime, OwnerState)>,
    pub calls: RecentCalls,
    started_at: UnixTime,
    deleted_at: UnixTime,
}

type Trials<'a> = BTreeMap<WorkloadId, Trial<'a>>;

impl BackOutPlanner {
    pub(crate) fn new(is_enabled: bool, now: UnixTime) -> Self {
        let (suspected_since, owners, calls) = Default::default();
        Self { is_enabled, suspected_since, owners, calls, started_at: now, deleted_at: now }
    }

    pub(crate) fn learn(&mut self, reference: &Reference, owner: OwnerState, now: UnixTime) {
        self.owners.insert(reference.key(), (now, owner));
    }

    /// Returns the calls to make, and the back-outs that should change. It gives those again at each step,
    /// until the reports have them.
    pub(crate) fn step(
        &mut self,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> (Vec<Action>, BTreeMap<WorkloadId, NewBackOuts>) {
        self.calls.begin_step(now);
        let (trials, mut actions) = self.gather(snapshot, now);
        actions.extend(self.choose_pod(&trials, snapshot, now));
        let changes = trials.into_iter().filter_map(|(workload, trial)| {
            let found = snapshot.back_outs_of(&workload);
            let (back_outs, witness) = trial.next_back_outs(found, self.is_enabled, now);
            let (pod, subject) = match witness {
                Some(Witness::Pod(it)) => {
                    (Some(it.version()), Some(it.owner.as_ref().unwrap_or(&it.reference).clone()))
                }
                Some(Witness::RefusedOwner(owner)) => (None, Some(owner.clone())),
                None => (None, None),
            };
            let is_change = back_outs != found;
            is_change
                .then(|| (workload, NewBackOuts { found: found.into(), back_outs, pod, subject }))
        });
        (actions, changes.collect())
    }

    /// The workloads that have a back-out or may need one, and the look-ups that it takes to know more.
    fn gather<'a>(&mut self, snapshot: Snapshot<'a>, now: UnixTime) -> (Trials<'a>, Vec<Action>) {
        let (mut trials, mut look_ups) = (Trials::new(), Vec::new());
        let (events, no_events) = (snapshot.events_by_pod(), PodEvents::default());
        let (earlier, mut suspected_since) =
            (std::mem::take(&mut self.suspected_since), HashMap::new());
        let mut has_lasted = |key: String, seen_at: UnixTime| {
            let since = earlier.get(&key).copied().unwrap_or(seen_at);
            suspected_since.insert(key, since);
            seen_at >= since + PATIENCE
        };
        for pod in snapshot.pods.values().filter(|pod| !pod.is_ready) {
            let Some(revision) = &pod.revision else { continue };
            let events = events.get(&*pod.reference.key()).unwrap_or(&no_events);
            if !pod.is_injected {
                if pod.is_killed_in_its_boot(events) {
                    trials.entry(pod.workload.clone()).or_default().killed.push(pod);
                }
            // An eviction has done its harm already, so there is nothing to wait for.
            } else if let Some((fault, seen_at)) = stuck::suspicion(pod, events, now)
                && (has_lasted(pod.reference.key(), seen_at) || pod.has_ended)
            {
                let (revision, witness) = (revision.clone(), Witness::Pod(pod));
                let suspicion = Suspicion { revision, fault, seen_at, witness };
                trials.entry(pod.workload.clone()).or_default().suspicions.push(suspicion);
            }
        }
        for refusal @ Refusal { owner, fault, at, .. } in current_refusals(snapshot) {
            let seen_at = repeated_at(refusal, snapshot, now);
            // An old refusal is the last word again when the pods that followed it have been scaled away.
            let is_revived = !earlier.contains_key(&owner.key())
                && (self.started_at..now.saturating_sub(NEWS)).contains(at);
            if is_revived || !has_lasted(owner.key(), seen_at) {
                continue;
            }
            match (self.fresh_owner(owner, now), self.owners.get(&owner.key())) {
                (Some(OwnerState { lacks_injected_pod: Some((workload, revision)), .. }), _) => {
                    let (revision, witness) = (revision.clone(), Witness::RefusedOwner(owner));
                    let suspicion = Suspicion { revision, fault: fault.clone(), seen_at, witness };
                    trials.entry(workload.clone()).or_default().suspicions.push(suspicion);
                }
                // There is no need to ask again until it is refused again.
                (_, Some((asked_at, OwnerState { lacks_injected_pod: None, .. })))
                    if asked_at > at => {}
                _ => look_ups.extend(self.look_up(owner)),
            }
        }
        self.owners
            .retain(|key, (at, _)| now < *at + CALL_INTERVAL || suspected_since.contains_key(key));
        self.suspected_since = suspected_since;
        for (key, report) in snapshot.reports.iter().filter(|(_, it)| !it.back_outs.is_empty()) {
            trials.entry(WorkloadId::of_report(key, report)).or_default();
        }
        for pod in snapshot.pods.values() {
            trials.get_mut(&pod.workload).into_iter().for_each(|trial| trial.pods.push(pod));
        }
        (trials, look_ups)
    }

    /// Deletes one pod, or asks for the owner of one. These conditions are all that permit a deletion.
    fn choose_pod(&mut self, trials: &Trials, snapshot: Snapshot, now: UnixTime) -> Option<Action> {
        if !self.is_enabled || now < self.deleted_at + DELETE_INTERVAL {
            return None;
        }
        let stuck =
            trials.values().flat_map(|it| &it.suspicions).filter_map(|it| match it.witness {
                Witness::Pod(pod) => Some(pod),
                Witness::RefusedOwner(_) => None,
            });
        let killed = trials.values().flat_map(|it| &it.killed).copied();
        let mut candidates = Vec::from_iter(stuck.chain(killed).filter_map(|pod| {
            let owner = pod.owner.as_ref()?;
            let may_go = pod.has_nothing_to_lose() && would_differ(pod, snapshot, now);
            (may_go && !self.calls.has(&pod.reference.key())).then_some((pod, owner))
        }));
        // UIDs are random, so a large workload does not keep the others waiting.
        candidates.sort_by_key(|(pod, _)| &pod.reference.uid);
        let is_active = |owner: &Reference| self.fresh_owner(owner, now).map(|it| it.is_active);
        if let Some((pod, _)) = candidates.iter().find(|(_, it)| is_active(it) == Some(true)) {
            self.deleted_at = now;
            self.calls.admit(&pod.reference.key());
            return Some(Action::DeletePod(pod.version()));
        }
        candidates.retain(|(_, owner)| is_active(owner).is_none());
        candidates.into_iter().find_map(|(_, owner)| self.look_up(owner))
    }

    fn fresh_owner(&self, owner: &Reference, now: UnixTime) -> Option<&OwnerState> {
        let (at, owner) = self.owners.get(&owner.key())?;
        (now < *at + CALL_INTERVAL).then_some(owner)
    }

    fn look_up(&mut self, owner: &Reference) -> Option<Action> {
        self.calls.admit(&owner.key()).then(|| Action::LookUp(owner.clone()))
    }
}

/// Whether the webhook would give the sidecar to this pod's replacement if the pod lacks it, or the reverse.
fn would_differ(pod: &TrackedPod, snapshot: Snapshot, now: UnixTime) -> bool {
    let mut back_outs = snapshot.back_outs_of(&pod.workload).iter();
    let Some(back_out) = back_outs.find(|it| pod.revision.as_ref() == Some(&it.revision)) else {
        return !pod.is_injected;
    };
    let differs = match pod.is_injected {
        true => back_out.keeps_sidecar_out(now),
        false => back_out.state == BackOutState::Withdrawn,
    };
    differs
        && now >= back_out.time() + SPREAD_TIME
        && pod.created_at <= back_out.time() + MAX_WEBHOOK_LAG
}

/// The last time at which the owner was refused, provided that it still lacks its pod.
///
/// On Kubernetes 1.29, a StatefulSet that replaces a pod uses up its allowance of events at once. Unless it
/// has to wait for a pod that is not Ready, it goes on trying, and waits twice as long each time. So one
/// of its attempts was in the second half of that silence.
fn repeated_at(refusal: &Refusal, snapshot: Snapshot, now: UnixTime) -> UnixTime {
    let Refusal { owner, at, is_burst, .. } = refusal;
    let pods = in_namespace(snapshot.pods, &owner.namespace).map(|(_, pod)| pod);
    let mut own = pods.filter(|pod| pod.owner.as_ref().is_some_and(|it| it.uid == owner.uid));
    let is_trying = *is_burst && owner.kind == "StatefulSet" && own.all(|pod| pod.is_ready);
    if is_trying { *at + now.saturating_sub(*at).min(SILENCE) / 2 } else { *at }
}

/// The last refusal of each owner. An event stays for an hour, but a later pod shows that they have ended.
fn current_refusals(snapshot: Snapshot<'_>) -> impl Iterator<Item = &Refusal> {
    let mut refusals = BTreeMap::<String, &Refusal>::new();
    for event in snapshot.events.values() {
        if let Event::Refusal(refusal) = event {
            let last = refusals.entry(refusal.owner.key()).or_insert(refusal);
            *last = std::cmp::max_by_key(*last, refusal, |it| it.at);
        }
    }
    for pod in snapshot.pods.values() {
        if !refusals.is_empty()
            && let Some(owner) = pod.owner.as_ref().map(Reference::key)
            && refusals.get(&owner).is_some_and(|refusal| pod.created_at >= refusal.at)
        {
            refusals.remove(&owner);
        }
    }
    refusals.into_values()
}
