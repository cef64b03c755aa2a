//! Which pods we keep from running, by their status and the kubelet's events together.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{
    events::{Motive, PodEvents, ProbeFailure, Pull},
    evidence::{OurProbe, TrackedPod},
    step::Snapshot,
};
use crate::{
    api::probe::Probe,
    kube::{
        report::{Cause, Fault},
        time::UnixTime,
    },
};

/// An event stays for an hour. One that is older than this must not bring back a mark that someone has removed.
const RECENT: Duration = Duration::from_secs(60);
/// Our image is a few megabytes.
const SLOW_PULL: Duration = Duration::from_secs(30);
/// How long we take another pull to last if we do not see its pod.
const LONG_PULL: Duration = Duration::from_secs(900);
/// The longest that we expect from the sidecar's start until the kubelet begins to probe the app.
const START_TIME: Duration = Duration::from_secs(120);

/// Each such pod with its fault, and for how long its events show that the fault has lasted.
pub fn stuck_pods<'a>(
    snapshot: Snapshot<'a>,
    now: UnixTime,
) -> impl Iterator<Item = (&'a TrackedPod, Fault, Duration)> {
    let (mut events, slow_pulls) = (snapshot.events_by_pod(), slow_pulls(snapshot, now));
    snapshot.pods.values().filter(|pod| pod.is_injected).filter_map(move |pod| {
        let events = &events.remove(&*pod.reference.key()).unwrap_or_default();
        let since = now.saturating_sub(RECENT);
        let eviction = events.eviction.filter(|it| it.at >= since).map(|it| it.fault.clone());
        // The harm has been done, so there is nothing to wait for.
        if let Some(fault) = eviction.or_else(|| kill_by_blocked_port(pod, events, since)) {
            Some((pod, fault, Duration::MAX))
        } else if pod.is_ready || pod.has_ended {
            None
        } else if let Some(fault) = &pod.fault {
            Some((pod, fault.clone(), Duration::ZERO))
        } else if slow_pulls.contains(&*pod.reference.uid) {
            Some((pod, Fault::new(Cause::ImageNotPulled, "the pull hangs"), Duration::ZERO))
        } else {
            blocked_port(pod, events).map(|(fault, so_far)| (pod, fault, so_far))
        }
    })
}

/// The UIDs of the pods whose sidecar has waited long for its image. The kubelet pulls one image at a
/// time by default, so a pull does not count while another may be ahead of it.
fn slow_pulls(Snapshot { pods, pulls, .. }: Snapshot<'_>, now: UnixTime) -> HashSet<&str> {
    let pod_of = |pull: &Pull| pods.get(&pull.pod).filter(|it| it.reference.uid == pull.pod_uid);
    let may_be_ahead = |other: &Pull, ours: &Pull| {
        let is_earlier = !other.is_ours && other.pod_uid != ours.pod_uid && other.at <= ours.at;
        is_earlier
            && pod_of(other)
                .map_or(ours.at < other.at + LONG_PULL, |pod| !pod.is_ready && !pod.has_ended)
    };
    let mut by_node = HashMap::<&str, Vec<&Pull>>::new();
    pulls.values().for_each(|it| by_node.entry(&it.node).or_default().push(it));
    let slow = pulls.values().filter(|ours| {
        ours.is_ours
            && now >= ours.at + SLOW_PULL
            && pod_of(ours).is_some_and(|pod| pod.is_sidecar_pending)
            && !by_node.get(&*ours.node).into_iter().flatten().any(|it| may_be_ahead(it, ours))
    });
    slow.map(|it| &*it.pod_uid).collect()
}

fn failures_of<'a>(
    ours: &OurProbe,
    events: &PodEvents<'a>,
) -> impl Iterator<Item = &'a ProbeFailure> {
    let all = events.failures.iter().copied();
    all.filter(|it| it.container == ours.container && it.probe == ours.probe)
}

/// When the sidecar last failed a probe with an answer.
fn last_answer_at(pod: &TrackedPod, events: &PodEvents) -> Option<UnixTime> {
    let failures = pod.probes.iter().flat_map(|ours| failures_of(ours, events));
    failures.filter(|it| !it.is_unanswered()).map(|it| it.last_at).max()
}

/// The fault of a pod that is not ready because its port is blocked, and for how long it has been so.
///
/// The sidecar answers within the probe's timeout even if the app hangs. So a probe that goes on getting
/// no answer while the sidecar runs is being stopped on its way.
///
/// A probe that passes leaves no event. So it is by their number that we tell failures in a row from a
/// few strays on a busy node.
fn blocked_port(pod: &TrackedPod, events: &PodEvents) -> Option<(Fault, Duration)> {
    let since = pod.sidecar_started_at?.max(last_answer_at(pod, events).unwrap_or_default());
    pod.probes.iter().filter(|ours| !ours.is_container_ready).find_map(|ours| {
        let failures = failures_of(ours, events);
        let failures =
            Vec::from_iter(failures.filter(|it| it.is_unanswered() && it.first_at >= since));
        let last = failures.iter().max_by_key(|it| it.last_at)?;
        let span = last.last_at.saturating_sub(failures.iter().map(|it| it.first_at).min()?);
        let count = failures.iter().map(|it| it.count).fold(0, u32::saturating_add);
        // The kubelet sends only 25 events of a pod in a row, which quick probes use up in seconds.
        let has_lasted = span >= Duration::from_secs(15) || count >= 8;
        // A pod that has been ready could be reached, and so it is more likely its node that fails.
        let is_in_a_row = !pod.has_been_ready && ours.interval.saturating_mul(count) >= span;
        let is_recent = last.last_at + Duration::from_secs(60) >= pod.readiness_changed_at;
        let is_blocked = has_lasted && is_recent && (is_in_a_row || ours.is_container_restarting);
        let so_far = if is_in_a_row { span } else { Duration::ZERO };
        is_blocked.then(|| (Fault::new(Cause::PortUnreachable, &last.output), so_far))
    })
}

/// The fault of a pod whose liveness probe has never got through, and has killed its app at `since` or later.
///
/// An exec readiness probe does not use our port, so such a pod becomes ready although the port is blocked.
/// One that outlives its probe's budget has been reached.
fn kill_by_blocked_port(pod: &TrackedPod, events: &PodEvents, since: UnixTime) -> Option<Fault> {
    let started_at = pod.sidecar_started_at.filter(|_| pod.has_been_ready)?;
    if !pod.probes.iter().all(|ours| ours.probe == Probe::Liveness)
        || last_answer_at(pod, events).is_some()
    {
        return None;
    }
    pod.probes.iter().find_map(|ours| {
        let mut killings = events.killings.iter();
        let killing = killings
            .find(|it| it.container == ours.container && it.motive == Motive::Probe(ours.probe))?;
        let deadline = ours.budget.saturating_add(started_at + START_TIME);
        let killed_at = killing.times.last_within(&(since..=deadline))?;
        let mut failures = failures_of(ours, events).filter(|it| it.first_at >= started_at);
        let last = failures.find(|it| it.last_at + ours.interval >= killed_at)?;
        Some(Fault::new(Cause::PortUnreachable, &last.output))
    })
}
