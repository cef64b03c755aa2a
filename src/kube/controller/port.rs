//! Whether the kubelet's probes reach the sidecar's port.

use std::time::Duration;

use super::{events::ProbeFailure, evidence::TrackedPod};
use crate::{
    api::probe::Probe,
    kube::report::{Cause, Fault},
};

/// A probe that asks the sidecar's port, in a container that is not ready.
#[derive(Clone, Debug)]
pub struct OurProbe {
    pub container: String,
    pub probe: Probe,
    /// The longest time from one attempt to the next, while the container runs.
    pub interval: Duration,
    pub is_container_restarting: bool,
}

impl TrackedPod {
    /// The sidecar answers within the probe's timeout even if the app hangs. So a probe that goes on
    /// getting no answer while the sidecar runs is being stopped on its way.
    ///
    /// A probe that passes leaves no event. So it is by their number that we tell failures in a row
    /// from a few strays on a busy node.
    pub(super) fn unreachable_port(&self, failures: &[&ProbeFailure]) -> Option<(Fault, Duration)> {
        let of = |ours: &OurProbe| {
            let is_its =
                |it: &&&ProbeFailure| it.container == ours.container && it.probe == ours.probe;
            Vec::from_iter(failures.iter().filter(is_its))
        };
        let answers = self.probes.iter().flat_map(of).filter(|it| !it.is_unanswered());
        let since = answers.map(|it| it.last_at).fold(self.sidecar_started_at?, Ord::max);
        self.probes.iter().find_map(|ours| {
            let mut unanswered = of(ours);
            unanswered.retain(|it| it.is_unanswered() && it.first_at >= since);
            let last = unanswered.iter().max_by_key(|it| it.last_at)?;
            let span = last.last_at.saturating_sub(unanswered.iter().map(|it| it.first_at).min()?);
            let count = unanswered.iter().map(|it| it.count).fold(0, u32::saturating_add);
            // The kubelet sends only 25 events of a pod in a row, which quick probes use up in seconds.
            let has_lasted = span >= Duration::from_secs(15) || count >= 8;
            // A pod that has been ready could be reached, and so it is more likely its node that fails.
            let is_in_a_row = !self.has_been_ready && ours.interval.saturating_mul(count) >= span;
            let is_recent = last.last_at + Duration::from_secs(60) >= self.readiness_changed_at;
            let is_blocked =
                has_lasted && is_recent && (is_in_a_row || ours.is_container_restarting);
            let so_far = if is_in_a_row { span } else { Duration::ZERO };
            is_blocked.then(|| (Fault::new(Cause::PortUnreachable, &last.output), so_far))
        })
    }
}
