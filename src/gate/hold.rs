//! Row 6 of `/livez`: the liveness checks have failed, but a restart may not help.
//!
//! The holds are tried in the order dependency, progress, busy. The first two need work, which is
//! asked for only once those before them have been ruled out. The hold for a lost resident
//! comes before them all, and needs no setting.

use std::time::Duration;

use super::{
    fault::Fault,
    generation::Failing,
    state::Gate,
    step::{DependencySet, Findings, Hold, Ticket, Work},
};
use crate::api::duration::MonotonicMs;

pub(super) enum HoldStep {
    /// This work will tell whether the next hold applies.
    Ask(Work),
    Applies(Hold),
    /// One applied until `max_hold` ended it.
    RanOut,
    NoneApplies,
}

impl Gate {
    /// `ticket` is the failed checks, or the work that the last call asked for.
    pub(super) fn try_holds(
        &mut self,
        ticket: Ticket,
        findings: Findings,
        now: MonotonicMs,
    ) -> HoldStep {
        let holds = self.policy.holds;
        let is_lost = findings == Findings::ResidentLost && !ticket.work.is_for_a_hold();
        if !(holds.dependency || holds.progress || holds.busy || is_lost) {
            self.generation.failing = None;
            return HoldStep::NoneApplies;
        }
        let first = Failing { since_ms: self.age_ms(now), hold: None };
        let failing = *self.generation.failing.get_or_insert(first);
        if self.hold_left(now) == Some(Duration::ZERO) && !self.has(Fault::HoldNeverEnds) {
            return failing.hold.map_or(HoldStep::NoneApplies, |_| HoldStep::RanOut);
        }
        let is_dependency_down = match findings {
            // The caller could not wait for the dependency, so its last answer stands.
            Findings::Unknown => failing.hold == Some(Hold::DependencyDown),
            _ if self.has(Fault::HoldNeedsNoCause) => true,
            Findings::Dependencies { down, .. } => down & !self.doubted_dependencies() != 0,
            _ => false,
        };
        let hold = match ticket.work {
            _ if is_lost => Some(Hold::ResidentLost),
            Work::Checks(_) | Work::Command if holds.dependency => {
                return HoldStep::Ask(Work::Dependencies);
            }
            Work::Dependencies if is_dependency_down => Some(Hold::DependencyDown),
            Work::Recovery if self.is_recovering(now) => Some(Hold::Recovering),
            work if holds.progress && work != Work::Recovery => {
                return HoldStep::Ask(Work::Recovery);
            }
            _ => (holds.busy && ticket.was_busy).then_some(Hold::Busy),
        };
        self.generation.failing = Some(Failing { hold, ..failing });
        hold.map_or(HoldStep::NoneApplies, HoldStep::Applies)
    }

    pub fn doubted_dependencies(&self) -> DependencySet {
        self.doubted_dependencies.unwrap_or_default()
    }

    /// Whether a pass of liveness is to be followed by the checks of the dependencies.
    pub(super) fn has_unverified_dependencies(&self) -> bool {
        self.policy.holds.dependency && self.doubted_dependencies != Some(0)
    }

    /// Only the first verification can raise a doubt, and any pass settles it for good.
    pub(super) fn record_dependencies(
        &mut self,
        work: Work,
        up: DependencySet,
        down: DependencySet,
    ) {
        let first = (work == Work::VerifyDependencies).then_some(down);
        self.doubted_dependencies =
            self.doubted_dependencies.map(|doubted| doubted & !up).or(first);
    }

    /// A boot whose checks can't be run will never end, so `max_hold` bounds its protection too.
    pub(super) fn follow_resident_in_boot(&mut self, findings: Findings, now: MonotonicMs) {
        let lost = Failing { since_ms: self.age_ms(now), hold: Some(Hold::ResidentLost) };
        match findings {
            Findings::ResidentLost => _ = self.generation.failing.get_or_insert(lost),
            _ => _ = self.generation.failing.take_if(|failing| failing.hold == lost.hold),
        }
    }

    pub(super) fn has_given_up_on_resident(&self, now: MonotonicMs) -> bool {
        self.generation.failing.is_some_and(|failing| failing.hold == Some(Hold::ResidentLost))
            && self.hold_left(now) == Some(Duration::ZERO)
    }

    /// The time until `max_hold` ends any hold of these failures. `None` if it never does.
    pub fn hold_left(&self, now: MonotonicMs) -> Option<Duration> {
        let since = Duration::from_millis(self.generation.failing?.since_ms);
        Some(self.policy.holds.max?.saturating_sub(self.age(now).saturating_sub(since)))
    }

    fn is_recovering(&self, now: MonotonicMs) -> bool {
        self.generation.progress.fingerprint.is_some()
            && self.policy.limits.stall_timeout.is_some_and(|limit| self.quiet_for(now) < limit)
    }
}
