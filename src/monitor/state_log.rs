//! Logs each container's state, for a person and for `status`, which reads the log if it may not ask us.

use model::{
    MonotonicMs, PerProbe, Phase, STATE_IS_LOGGED_EVERY, VERSION, text::words_without_digits,
};

use super::{container::ContainerMonitor, state::MonitorState, status};

/// The last line.
pub(crate) struct LoggedState {
    outline: Outline,
    generation: u64,
    reason: String,
    /// When it has to be logged again although nothing changes. `None` while all is well.
    due_at: Option<MonotonicMs>,
}

/// The phase, whether there is a hold, and the number of warnings.
type Outline = (Phase, bool, usize);

/// This runs several times for each probe, so the whole status is built only if something may have changed.
pub(super) fn log(monitor: &ContainerMonitor, state: &mut MonitorState, now: MonotonicMs) {
    let fresh = PerProbe::default();
    let (phase, warnings) =
        (status::phase(state, &fresh, now).0, status::warnings(monitor, state, now));
    let outline = (phase, state.gate.hold_at(now).is_some(), warnings.len());
    let last = state.logged.as_ref();
    let last = last.filter(|it| it.outline == outline && it.due_at.is_none_or(|at| now < at));
    if (last.is_some() && !state.is_unsaved) || !runtime::log::is_writable() {
        return;
    }
    let status = status::status(monitor, state, &fresh, now);
    let (generation, reason) = (status.generation, status.reason());
    if last.is_some_and(|it| {
        it.generation == generation
            && words_without_digits(&it.reason).eq(words_without_digits(&reason))
    }) {
        return;
    }
    let (container, hold, colon) =
        (&*status.name, status.hold.as_ref(), if reason.is_empty() { "" } else { ": " });
    tracing::info!(
        container,
        generation,
        phase = phase.into_str(),
        since = status.phase_since,
        hold = hold.map(|it| it.name.into_str()),
        until = hold.and_then(|it| it.until.as_deref()),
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
    state.logged = Some(LoggedState { outline, generation, reason, due_at });
}
