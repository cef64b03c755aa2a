//! How a probe's time is shared out. inject and the sidecar both go by this file.
//!
//! The app keeps the `timeoutSeconds` that its author gave it. All that we do around its check gets
//! time on top of that, so that our answer comes before the kubelet's timeout. Otherwise the
//! kubelet would report a bare timeout in place of our reason, or fail a probe that we would hold.

use std::time::Duration;

use super::{
    check_spec::CheckSpec,
    spec::{CheckSpecs, ContainerSpec},
};
use crate::Probe;

/// What a liveness probe is given for each of three: its dependencies, a look at its progress, and the
/// call to the controller.
pub const HOLD_CHECK: Duration = Duration::from_secs(1);

/// A runtime starts an exec probe's timeout only once the command is running (`execInternal` in
/// containerd's CRI plugin), and so do we. In a throttled container, the resident can need this long
/// to start a command and to report on it.
pub const RESIDENT_START: Duration = Duration::from_millis(1500);

/// The time for one call of `readylatch probe` that needs no check. A probe makes two of them.
pub fn exec_call(timeout: Duration) -> Duration {
    (timeout / 7).clamp(Duration::from_millis(100), Duration::from_millis(400))
}

/// The `timeoutSeconds` of a probe that asks us. An exec probe also has to start, and to make its calls.
pub fn for_kubelet(app_seconds: u64, extra_seconds: u64, is_exec: bool) -> u64 {
    app_seconds.max(1).saturating_add(extra_seconds).saturating_add(if is_exec { 2 } else { 1 })
}

/// The time that a probe of this container needs for more than its own check.
pub fn extra_seconds(spec: &ContainerSpec, probe: Probe) -> u64 {
    fn first(checks: &CheckSpecs) -> Option<&CheckSpec> {
        Some(&checks.as_ref()?.first()?.value)
    }
    // The rest of the resident's time is in the second that every probe gets.
    let for_resident = |check: Option<&CheckSpec>| match check.and_then(|it| it.exec.as_ref()) {
        Some(_) => RESIDENT_START.as_secs(),
        None => 0,
    };
    let startup = first(&spec.startup);
    match probe {
        Probe::Startup => for_resident(startup),
        // If the startupProbe has moved into the gate, readiness runs its check until the latch is set.
        Probe::Readiness => {
            let moved = if spec.startup_period.is_some() { startup } else { None };
            let timeout = moved.and_then(|check| check.timeout).unwrap_or_default().0;
            timeout.as_secs() + for_resident(moved) + for_resident(first(&spec.readiness))
        }
        Probe::Liveness => {
            let (holds, progress) = (spec.holds(), spec.progress.as_ref());
            let asks_progress =
                holds.progress && progress.is_some_and(|it| it.value.check().is_some());
            let checks =
                u64::from(holds.dependency) + u64::from(asks_progress) + u64::from(holds.peers);
            checks * HOLD_CHECK.as_secs() + for_resident(first(&spec.liveness))
        }
    }
}
