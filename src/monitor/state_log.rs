//! Logs each container's state, for a person and for `status`, which reads the log if it may not ask us.

use model::{MonotonicMs, PerProbe, Phase, STATE_IS_LOGGED_EVERY, Symptom, VERSION};

use super::{container::ContainerMonitor, state::MonitorState, status};

/// The last line.
pub(crate) struct LoggedState {
    outline: Outline,
    reason: String,
    /// Another line about the container has followed it. Those are limited, so they also limit ours.
    pub is_followed: bool,
    /// When it has to be logged again although nothing changes. `None` while all is well.
    due_at: Option<MonotonicMs>,
}

/// The run, the phase, whether there is a hold, the number of warnings, and the ends of a pause and a drain.
type Outline = (u64, Phase, bool, usize, [Option<MonotonicMs>; 2]);

/// This runs several times for each probe, so the whole status is built only if something may have changed.
pub(super) fn log(monitor: &ContainerMonitor, state: &mut MonitorState, now: MonotonicMs) {
    let (fresh, gate) = (PerProbe::default(), &state.gate);
    let (generation, phase) = (gate.run().number, status::phase(state, &fresh, now).0);
    let ends = [gate.pause_at(now), gate.drain_at(now)].map(|it| Some(it?.until));
    let warnings = status::warnings(monitor, state, now).len();
    let outline = (generation, phase, gate.hold_at(now).is_some(), warnings, ends);
    let last = state.logged.as_ref();
    let last = last.filter(|it| it.outline == outline && it.due_at.is_none_or(|at| now < at));
    if last.is_some_and(|it| !it.is_followed) || !runtime::log::is_writable() {
        return;
    }
    let status = status::status(monitor, state, &fresh, now);
    let reason = status.reason();
    if last.is_some_and(|it| it.reason == reason) {
        state.logged.iter_mut().for_each(|it| it.is_followed = false);
        return;
    }
    let (container, hold, colon) =
        (&*status.name, status.hold.as_ref(), if reason.is_empty() { "" } else { ": " });
    // `advise` wants an answer that no boot gives.
    let checks = status.probes.iter().flat_map(|it| &it.checks);
    let mut symptoms = checks.filter_map(|it| Symptom::of(it.cause?, it.http_status));
    tracing::info!(
        container,
        generation,
        phase = phase.into_str(),
        since = status.phase_since,
        hold = hold.map(|it| it.name.into_str()),
        until = hold.and_then(|it| it.until.as_deref()),
        trouble = status.is_in_trouble().then_some("yes"),
        symptom = symptoms.find(|it| !it.fits_a_boot()).map(tracing::field::display),
        version = VERSION,
        "{container} is {}{colon}{reason}",
        phase.into_str(),
    );
    // Progress moves the end of a hold, so the line is also repeated when the end that it gives has come.
    let left = hold
        .and_then(|it| it.left_ms)
        .filter(|ms| *ms > 1000)
        .map(std::time::Duration::from_millis);
    let repeat = left.map_or(STATE_IS_LOGGED_EVERY, |left| left.min(STATE_IS_LOGGED_EVERY));
    let due_at = (phase != Phase::Ready || !reason.is_empty()).then(|| now.after(repeat));
    state.logged = Some(LoggedState { outline, reason, is_followed: false, due_at });
}
