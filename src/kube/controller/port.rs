//! Whether the kubelet's probes reach the sidecar's port.
//!
//! The sidecar answers within the probe's timeout even if the app hangs. So a probe that goes on getting
//! no answer while the sidecar runs is being stopped on its way.

use std::time::Duration;

use super::{
    events::{Motive, PodEvents, ProbeFailure},
    evidence::TrackedPod,
};
use crate::{
    api::probe::Probe,
    kube::{
        pod::LivePod,
        report::{Cause, Fault},
        time::UnixTime,
    },
};

/// The longest that we expect from the sidecar's start until the kubelet begins to probe the app.
const START_TIME: Duration = Duration::from_secs(120);

/// A probe that asks the sidecar's port.
#[derive(Clone, Debug)]
pub struct OurProbe {
    container: String,
    probe: Probe,
    /// The longest time from one attempt to the next, while the container runs.
    interval: Duration,
    /// The longest time from there until a probe that never passes has killed the container.
    budget: Duration,
    is_container_ready: bool,
    is_container_restarting: bool,
}

impl OurProbe {
    pub fn all_of(pod: &LivePod) -> Vec<Self> {
        let pairs = pod.apps().flat_map(|app| Probe::ALL.map(|probe| (app, probe)));
        Vec::from_iter(pairs.filter_map(|(app, probe)| {
            let handler = pod.probe_on_our_port(&app.name, probe)?;
            let seconds = handler.period_seconds.saturating_add(handler.timeout_seconds);
            let (interval, delay) =
                (Duration::from_secs(seconds), Duration::from_secs(handler.initial_delay_seconds));
            Some(Self {
                container: app.name.clone(),
                probe,
                interval,
                budget: interval.saturating_mul(handler.failure_threshold).saturating_add(delay),
                is_container_ready: app.ready,
                is_container_restarting: app.restart_count >= 2,
            })
        }))
    }

    fn failures<'a>(&self, events: &PodEvents<'a>) -> impl Iterator<Item = &'a ProbeFailure> {
        let all = events.failures.iter().copied();
        all.filter(|it| it.container == self.container && it.probe == self.probe)
    }
}

/// When the sidecar last failed a probe with an answer.
fn last_answer_at(pod: &TrackedPod, events: &PodEvents) -> Option<UnixTime> {
    let failures = pod.probes.iter().flat_map(|ours| ours.failures(events));
    failures.filter(|it| !it.is_unanswered()).map(|it| it.last_at).max()
}

/// The fault of a pod that is not ready because its port is blocked, and for how long it has been so.
///
/// A probe that passes leaves no event. So it is by their number that we tell failures in a row from a
/// few strays on a busy node.
pub fn keeps_unready(pod: &TrackedPod, events: &PodEvents) -> Option<(Fault, Duration)> {
    let since = pod.sidecar_started_at?.max(last_answer_at(pod, events).unwrap_or_default());
    pod.probes.iter().filter(|ours| !ours.is_container_ready).find_map(|ours| {
        let failures = ours.failures(events);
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
pub fn has_killed(pod: &TrackedPod, events: &PodEvents, since: UnixTime) -> Option<Fault> {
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
        let mut failures = ours.failures(events).filter(|it| it.first_at >= started_at);
        let last = failures.find(|it| it.last_at + ours.interval >= killed_at)?;
        Some(Fault::new(Cause::PortUnreachable, &last.output))
    })
}
