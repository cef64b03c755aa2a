//! Rows 7 to 9 of `/livez`: whether a failure of the liveness checks is held.
//!
//! The pod's own holds come first, and one step gathers the facts for all of them. The peers are asked only
//! if none applies. The controller picks its canary from the replicas that call it, and one that we hold
//! for a reason of its own would never be restarted.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    time::Duration,
};

use crate::{
    DependencySet, Gate, Hold, Limits, MonotonicMs, Rule, Ruling, Status, Work, WorkResult,
    run::Failing,
};

/// The hold on peers goes on for this long without an answer, so that a restart of the controller costs
/// no replica its hold.
const GRANT_LASTS: Duration = Duration::from_secs(90);

impl Gate {
    /// The liveness checks have failed, and `work` is the last that has been done since the probe came.
    /// Returns the ruling, or the work that it still takes.
    pub(crate) fn try_holds(
        &mut self,
        work: Work,
        result: WorkResult,
        now: MonotonicMs,
    ) -> ControlFlow<Ruling, Work> {
        let holds = self.policy.holds;
        let fail = (Status::Fail, if self.is_idle() { Rule::IdleBoot } else { Rule::Checks });
        if !holds.any() && result != WorkResult::ResidentLost {
            self.run.failing = None;
            return Break(fail);
        }
        let first = Failing::since(self.age_ms(now), None);
        let mut failing = *self.run.failing.get_or_insert(first);
        if self.hold_left(now) == Some(Duration::ZERO) {
            return Break(failing.hold.map_or(fail, |_| (Status::Fail, Rule::HoldRanOut)));
        }
        let is_busy = holds.busy && result == WorkResult::TimedOutWhileBusy;
        failing.hold = match (work, result) {
            (_, WorkResult::ResidentLost) => Some(Hold::ResidentLost),
            (Work::Facts { .. }, _) if self.is_dependency_down(result) => {
                Some(Hold::DependencyDown)
            }
            (Work::Facts { .. }, _) if self.is_recovering(now) => Some(Hold::Recovering),
            (Work::Facts { is_busy }, _) => is_busy.then_some(Hold::Busy),
            (Work::Peers, WorkResult::Peers { is_held }) => {
                failing.granted_at_ms = is_held.then_some(self.age_ms(now));
                is_held.then_some(Hold::PeersFailing)
            }
            (Work::Peers, _) => {
                let lasts = |at| self.age(now) < Duration::from_millis(at) + GRANT_LASTS;
                failing.granted_at_ms.is_some_and(lasts).then_some(Hold::PeersFailing)
            }
            _ if holds.dependency || holds.progress => return Continue(Work::Facts { is_busy }),
            _ => is_busy.then_some(Hold::Busy),
        };
        if failing.hold.is_none() && holds.peers && work != Work::Peers {
            return Continue(Work::Peers);
        }
        self.run.failing = Some(failing);
        Break(failing.hold.map_or(fail, |hold| (Status::Warn, Rule::Held(hold))))
    }

    fn is_dependency_down(&self, result: WorkResult) -> bool {
        match result {
            WorkResult::Facts { down, .. } => down & !self.unverified_dependencies() != 0,
            // The caller could not wait for the dependencies, so their last answer stands.
            _ => self.run.failing.is_some_and(|it| it.hold == Some(Hold::DependencyDown)),
        }
    }

    fn is_recovering(&self, now: MonotonicMs) -> bool {
        self.policy.holds.progress
            && self.run.progress.fingerprint.is_some()
            && self.policy.limits.stall_timeout.is_some_and(|limit| self.quiet_for(now) < limit)
    }

    /// A dependency that is down while the app is healthy may be misspelt, so it stays unverified and
    /// grants no hold. Only the first verification marks one so, and any later pass clears that for good.
    pub(crate) fn record_dependencies(
        &mut self,
        work: Work,
        up: DependencySet,
        down: DependencySet,
    ) {
        let first = (work == Work::VerifyDependencies).then_some(down);
        self.unverified_dependencies =
            self.unverified_dependencies.map(|unverified| unverified & !up).or(first);
    }

    /// What keeps liveness from failing now, `observe` aside, and the longest that it may still
    /// last unless the app makes progress. That is `None` if nothing but the app would end it.
    pub fn hold_at(&self, now: MonotonicMs) -> Option<(Rule, Option<Duration>)> {
        let Limits { enforce_after, startup_deadline, stall_timeout, .. } = self.policy.limits;
        let less = |limit: Option<Duration>, used| limit.map(|limit| limit.saturating_sub(used));
        if let Some(pause) = self.pause_at(now) {
            return Some((Rule::Paused, Some(pause.until.since(now))));
        }
        if let Some((status, rule)) = self.overrule_liveness(now) {
            let (age, quiet) = (self.age(now), self.quiet_for(now));
            let stall = match self.policy.limits.enforce_if_blind {
                blind @ Some(_) if stall_timeout < Some(quiet) => less(blind, self.blind_for(now)),
                _ => less(stall_timeout, quiet),
            };
            let left = [less(enforce_after, age), less(startup_deadline, age), stall];
            return (status == Status::Warn).then(|| (rule, left.into_iter().flatten().min()));
        }
        if self.is_within_startup_period(now) {
            let period = Some(self.policy.startup.period);
            let used = now.since(self.run.latched_at?);
            return Some((Rule::StartupPeriod, less(period, used)));
        }
        let (hold, left) = (self.run.failing?.hold?, self.hold_left(now));
        (left != Some(Duration::ZERO)).then_some((Rule::Held(hold), left))
    }

    /// The time until `max_hold` ends any hold of these failures. `None` if it never does.
    pub fn hold_left(&self, now: MonotonicMs) -> Option<Duration> {
        let since = Duration::from_millis(self.run.failing?.since_ms);
        Some(self.policy.holds.max?.saturating_sub(self.age(now).saturating_sub(since)))
    }

    pub fn unverified_dependencies(&self) -> DependencySet {
        self.unverified_dependencies.unwrap_or_default()
    }

    /// Whether a pass of liveness is to be followed by the checks of the dependencies.
    pub(crate) fn needs_verification(&self) -> bool {
        self.policy.holds.dependency && self.unverified_dependencies != Some(0)
    }

    pub(crate) fn has_given_up_on_resident(&self, now: MonotonicMs) -> bool {
        self.run.failing.is_some_and(|failing| failing.hold == Some(Hold::ResidentLost))
            && self.hold_left(now) == Some(Duration::ZERO)
    }
}
