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

/// Probes that have done no harm for this long have been getting through.
const TRIAL_TIME: Duration = Duration::from_secs(300);

/// A probe that asks the sidecar's port.
#[derive(Clone, Debug)]
pub struct OurProbe {
    container: String,
    probe: Probe,
    /// The longest time from one attempt to the next, while the container runs.
    interval: Duration,
    is_container_ready: bool,
    is_container_restarting: bool,
}

impl OurProbe {
    pub fn all_of(pod: &LivePod) -> Vec<Self> {
        let pairs = pod.apps().flat_map(|app| Probe::ALL.map(|probe| (app, probe)));
        Vec::from_iter(pairs.filter_map(|(app, probe)| {
            let handler = pod.probe_on_our_port(&app.name, probe)?;
            let seconds = handler.period_seconds.saturating_add(handler.timeout_seconds);
            Some(Self {
                container: app.name.clone(),
                probe,
                interval: Duration::from_secs(seconds),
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

/// Each probe of ours, with its failures since the sidecar started or last gave any of them an answer.
fn unanswered<'a>(
    pod: &'a TrackedPod,
    events: &PodEvents<'a>,
) -> Option<impl Iterator<Item = (&'a OurProbe, Vec<&'a ProbeFailure>)>> {
    let failures = pod.probes.iter().flat_map(|ours| ours.failures(events));
    let answers = failures.filter(|it| !it.is_unanswered());
    let since = answers.map(|it| it.last_at).fold(pod.sidecar_started_at?, Ord::max);
    Some(pod.probes.iter().map(move |ours| {
        let failures = ours.failures(events);
        (ours, failures.filter(|it| it.is_unanswered() && it.first_at >= since).collect())
    }))
}

/// The fault of a pod that is not ready because its port is blocked, and for how long it has been so.
///
/// A probe that passes leaves no event. So it is by their number that we tell failures in a row from a
/// few strays on a busy node.
pub fn keeps_unready(pod: &TrackedPod, events: &PodEvents) -> Option<(Fault, Duration)> {
    let mut probes = unanswered(pod, events)?.filter(|(ours, _)| !ours.is_container_ready);
    probes.find_map(|(ours, failures)| {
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

/// The fault of a new pod whose app has been killed, at `since` or later, by a probe that got no answer.
///
/// An exec readiness probe does not use our port, so such a pod becomes ready although the port is blocked.
pub fn has_killed(pod: &TrackedPod, events: &PodEvents, since: UnixTime) -> Option<Fault> {
    if !pod.has_been_ready || pod.probes.iter().any(|ours| ours.probe == Probe::Readiness) {
        return None;
    }
    let span = since..=pod.sidecar_started_at? + TRIAL_TIME;
    unanswered(pod, events)?.find_map(|(ours, failures)| {
        let mut killings = events.killings.iter();
        let killing = killings
            .find(|it| it.container == ours.container && it.motive == Motive::Probe(ours.probe))?;
        let killed_at = killing.times.last_within(&span)?;
        let last = failures.iter().find(|it| it.last_at + ours.interval >= killed_at)?;
        Some(Fault::new(Cause::PortUnreachable, &last.output))
    })
}
