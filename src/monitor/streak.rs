//! The one record of a probe that is failing. The gate keeps its own counters, and all that we say of
//! failures comes from here.

use model::{
    Cause, Detail, FailedProbe, MonotonicMs, Probe, Reason, Sender, Status,
    text::words_without_digits,
};
use serde::{Deserialize, Serialize};

use super::answer::Answer;

/// What one probe has found since its checks last passed. This is part of the saved gate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct FailureStreak {
    pub since: MonotonicMs,
    pub last_hold: Option<Cause>,
    /// The failures in a row that the kubelet counts towards a restart.
    pub failures: u32,
    /// A failure that was held counts as the first too. Each has its status code.
    first: Option<(u16, Reason)>,
    pub last: Option<(u16, Reason)>,
    last_at: Option<MonotonicMs>,
    /// Its last failure can no longer end the run, as when the probe has been held since.
    pub has_recovered: bool,
    /// The checks have failed in another way than by timing out, so the app is not merely slow.
    pub has_failed_outright: bool,
}

/// The end of a streak, as `/status` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LastFailure {
    pub probe: Probe,
    pub cause: Cause,
    pub message: String,
    pub at: MonotonicMs,
    pub recovered: bool,
}

impl FailureStreak {
    /// Adds an answer to its probe's streak, and returns the streak if a pass has ended it.
    pub(super) fn track(
        slot: &mut Option<Self>,
        answer: &Answer,
        sender: Sender,
        at: MonotonicMs,
    ) -> Option<Self> {
        let counts = sender != Sender::Other && answer.probe != Probe::Readiness;
        let is_held = answer.cause().is_some_and(|cause| Cause::SPARED.contains(&cause));
        match (answer.status, &mut *slot) {
            // Only the kubelet's probes lead to a restart, so no other caller may end or add to their count.
            (_, Some(streak)) if streak.failures > 0 && !counts => {}
            (Status::Pass, _) => return slot.take(),
            (Status::Fail, _)
                if answer.probe == Probe::Readiness && answer.cause().is_some_and(is_our_doing) => {
            }
            (Status::Fail, _) => {
                let streak = Self::going_on(slot, answer, answer.reason.clone(), at);
                streak.failures = streak.failures.saturating_add(counts.into());
                streak.last = answer.reason.clone().map(|reason| (answer.http_code(), reason));
                (streak.last_at, streak.has_recovered) = (Some(at), false);
            }
            // To the kubelet a warning is a pass, after which it begins its count of failures again.
            (Status::Warn, _) if is_held => {
                let streak = Self::going_on(slot, answer, answer.observation.reason(), at);
                (streak.failures, streak.last_hold, streak.has_recovered) =
                    (0, answer.cause(), true);
            }
            (Status::Warn, streak) => streak.iter_mut().for_each(|it| it.failures = 0),
        }
        None
    }

    fn going_on<'a>(
        slot: &'a mut Option<Self>,
        answer: &Answer,
        reason: Option<Reason>,
        since: MonotonicMs,
    ) -> &'a mut Self {
        let first = reason.map(|reason| (answer.failure_code(reason.cause), reason));
        let streak = slot.get_or_insert(Self { since, first, ..Self::default() });
        let found = &answer.observation;
        streak.has_failed_outright |= found.has_failed() && found.timed_out_after().is_none();
        streak
    }

    /// `None` if the app has not failed this probe, as when every answer was held.
    pub(super) fn last_failure(&self, probe: Probe) -> Option<LastFailure> {
        let (_, reason) = self.last.as_ref().filter(|(_, reason)| !is_our_doing(reason.cause))?;
        let (cause, message) = (reason.cause, reason.message(Detail::Full));
        Some(LastFailure {
            probe,
            cause,
            message,
            at: self.last_at?,
            recovered: self.has_recovered,
        })
    }

    /// The failures that the kubelet counts. `earlier` has the words for a streak that was saved without any.
    pub(super) fn in_a_row(
        &self,
        probe: Probe,
        detail: Detail,
        earlier: Option<&LastFailure>,
    ) -> Option<FailedProbe> {
        let message = |(_, reason): &(u16, Reason)| reason.message(detail);
        let last = self.last.as_ref().map(message).or(earlier.map(|it| it.message.clone()))?;
        let both = self.first.as_ref().zip(self.last.as_ref());
        let first =
            both.filter(|(first, last)| differ(first, last)).map(|(first, _)| message(first));
        (self.failures > 0).then_some(FailedProbe {
            probe,
            count: Some(self.failures),
            first,
            last,
        })
    }
}

/// With these causes the gate fails a probe without having asked the app.
fn is_our_doing(cause: Cause) -> bool {
    matches!(cause, Cause::Starting | Cause::Draining | Cause::LivenessFailing)
}

/// Whether two failures differ in more than their figures.
fn differ((code, one): &(u16, Reason), (other_code, other): &(u16, Reason)) -> bool {
    let [quote, other_quote] = [one, other].map(|it| it.quote.as_deref().unwrap_or_default());
    (code, one.cause) != (other_code, other.cause)
        || !words_without_digits(quote).eq(words_without_digits(other_quote))
}
