//! Which pods the sidecar may be keeping from running, by their status and the kubelet's events.
//!
//! These rules only arouse a suspicion, and a `trial` then finds out whether it is right. So they are few
//! and coarse. Each is about a part that we have added: our container, our hook, our volume or our port.

use std::time::Duration;

use model::Probe;

use super::{
    events::{PodEvents, ProbeFailure},
    tracked_pod::TrackedPod,
};
use crate::{
    report::{Cause, PodFault},
    time::UnixTime,
};

/// An event stays for an hour, but one eviction should begin only one trial.
const RECENT: Duration = Duration::from_secs(60);
/// Our image is a few megabytes.
const SLOW_PULL: Duration = Duration::from_secs(30);

/// What points at us in an injected pod that is not ready, and the last time at which it was seen to.
pub(crate) fn suspicion(
    pod: &TrackedPod,
    events: &PodEvents,
    now: UnixTime,
) -> Option<(PodFault, UnixTime)> {
    if pod.has_ended {
        let eviction = events.eviction.filter(|it| now < it.at + RECENT)?;
        return Some((eviction.fault.clone(), now));
    }
    if let Some(fault) = &pod.fault {
        return Some((fault.clone(), now));
    }
    // The status shows a classic sidecar as started only once the app's image has been pulled too.
    let is_pending = pod.is_sidecar_pending && !events.starts.iter().any(|it| it.is_ours);
    if is_pending && events.pull_began_at.is_some_and(|at| now >= at + SLOW_PULL) {
        return Some((PodFault::new(Cause::ImageNotPulled, "the pull hangs"), now));
    }
    // The sidecar answers in time even if the app hangs, so a probe with no answer was stopped on its way.
    let failure = last_failure_on_our_port(pod, events).filter(|it| it.is_unanswered())?;
    // A probe that passes leaves no event, so a failure tells only of its own moment. But the kubelet
    // soon drops a pod's events, so we take the fault to go on if the app has been restarted too.
    let mut runs = pod.runs.iter();
    let has_restarted = runs.any(|run| run.container == failure.container && run.number > 0);
    let seen_at = if has_restarted { now } else { failure.last_at };
    Some((PodFault::new(Cause::PortUnreachable, &failure.output), seen_at))
}

/// `None` if the pod has shown that the port can be reached, by becoming ready through it.
fn last_failure_on_our_port<'a>(
    pod: &TrackedPod,
    events: &PodEvents<'a>,
) -> Option<&'a ProbeFailure> {
    let (started_at, probes) = (pod.sidecar_started_at?, &pod.probes_on_our_port);
    if pod.has_been_ready && probes.iter().any(|(_, probe)| *probe != Probe::Liveness) {
        return None;
    }
    let ours = events.failures.iter().copied().filter(|it| {
        it.last_at >= started_at && probes.contains(&(it.container.clone(), it.probe))
    });
    ours.max_by_key(|it| it.last_at)
}
