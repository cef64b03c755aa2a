//! Holds one run of the injected container against its twin's, and against what the app would have
//! told the twin's probes at any moment.

use std::{collections::BTreeSet, ops::Range};

use super::{
    kubelet::{Attempt, Run, Spec},
    sidecar::Handler,
    story::{App, Disturbances, SECOND, STEP, Time},
};
use crate::{
    api::{
        duration::millis,
        probe::{PerProbe, Probe},
        report::Status,
    },
    gate::{Basis, Finding, Hold, Policy},
};

/// Longer than any probe in a story needs to reach its threshold.
const SETTLING_TIME: Time = 100 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    // Promise 1.
    FailedWhereTheTwinPasses,
    KilledWhereTheTwinLives,
    // Promise 2.
    ReadyTooSoon,
    PassedReadinessThatFails,
    SettledOnAnotherReadiness,
    // Promise 3.
    SparedWithoutAHold,
    FailedUnderAHold,
}

/// The rows of the table in docs/promise.md that this model can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exception {
    SidecarDown,
    NoResult,
    LimitSetByTheUser,
    StartupCheckedAtOtherTimes,
    PauseStartsNativeLiveness,
    ProbesFellAtOtherTimes,
}

impl Exception {
    pub const ALL: [Self; 6] = [
        Self::SidecarDown,
        Self::NoResult,
        Self::LimitSetByTheUser,
        Self::StartupCheckedAtOtherTimes,
        Self::PauseStartsNativeLiveness,
        Self::ProbesFellAtOtherTimes,
    ];
}

pub struct Comparison<'a> {
    pub app: &'a App,
    pub disturbances: &'a Disturbances,
    pub native: &'a PerProbe<Option<Spec>>,
    pub injected: &'a PerProbe<Option<Spec>>,
    pub policy: Policy,
    pub twin: &'a Run,
    pub ours: &'a Run,
}

type Verdict = Result<Option<Exception>, Breach>;

impl Comparison<'_> {
    /// The exceptions that the run needed, or the breach and the attempt that shows it.
    pub fn judge(&self) -> Result<BTreeSet<Exception>, (Breach, Option<Attempt>)> {
        let mut exceptions = BTreeSet::new();
        for attempt in &self.ours.attempts {
            let verdict = match (attempt.answer.finding, attempt.probe) {
                (Finding::Failed, _) => self.judge_failure(attempt),
                (Finding::Passed, Probe::Readiness) => self.judge_readiness_pass(attempt),
                (Finding::Passed, Probe::Liveness) => self.judge_liveness_pass(attempt),
                _ => Ok(None),
            };
            exceptions.extend(verdict.map_err(|breach| (breach, Some(*attempt)))?);
        }
        for verdict in [self.judge_kill(), self.judge_start(), self.judge_settled_readiness()] {
            exceptions
                .extend(verdict.map_err(|breach| (breach, self.ours.attempts.last().copied()))?);
        }
        Ok(exceptions)
    }

    fn judge_failure(&self, attempt: &Attempt) -> Verdict {
        if attempt.probe == Probe::Liveness && self.must_be_held(attempt) {
            return Err(Breach::FailedUnderAHold);
        }
        let passes_natively = self.natively(attempt).all(|finding| finding == Finding::Passed);
        if !passes_natively || !self.twin_would_send(attempt) {
            return Ok(None);
        }
        self.excuse(attempt).map(Some).ok_or(Breach::FailedWhereTheTwinPasses)
    }

    /// Each failure that led to the kill must be the app's own, or have an exception.
    fn judge_kill(&self) -> Verdict {
        let (ours, twin) = (&self.ours.outline, &self.twin.outline);
        let Some(probe) = ours.killed_by else { return Ok(None) };
        if twin.killed_by.is_some() && twin.ended_at <= ours.ended_at {
            return Ok(None);
        }
        let attempts = self.ours.attempts.iter().rev().filter(|attempt| {
            attempt.probe == probe && attempt.answer.finding != Finding::Inconclusive
        });
        let threshold = self.injected[probe].unwrap().failure_threshold as usize;
        let mut exception = Exception::ProbesFellAtOtherTimes;
        for attempt in attempts.take(threshold) {
            let is_the_apps = self.natively(attempt).any(|finding| finding == Finding::Failed)
                && (probe == Probe::Startup || self.twin_would_send(attempt));
            exception = (self.excuse(attempt).or(is_the_apps.then_some(exception)))
                .ok_or(Breach::KilledWhereTheTwinLives)?;
        }
        Ok(Some(exception))
    }

    /// Why we may fail where the twin would not.
    fn excuse(&self, attempt: &Attempt) -> Option<Exception> {
        let handler = self.injected[attempt.probe].unwrap().handler;
        let basis = attempt.answer.decision.map(|(_, basis)| basis);
        if handler == Handler::Network && overlap(&self.disturbances.outage, &span(attempt)) > 0 {
            Some(Exception::SidecarDown)
        } else if matches!(basis, Some(Basis::StartupDeadline | Basis::Stalled)) {
            Some(Exception::LimitSetByTheUser)
        } else if attempt.probe == Probe::Startup {
            let has_no_result = self.natively(attempt).any(|found| found == Finding::Inconclusive);
            has_no_result.then_some(Exception::NoResult)
        } else if matches!(handler, Handler::Native { .. }) && self.pause_passed_startup() {
            Some(Exception::PauseStartsNativeLiveness)
        } else {
            self.saw_another_startup(attempt).then_some(Exception::StartupCheckedAtOtherTimes)
        }
    }

    /// The startup check ran at other moments than in the twin, and so one of them has seen it pass
    /// and the other has not.
    fn saw_another_startup(&self, attempt: &Attempt) -> bool {
        let (Some(startup), ours) = (self.native.startup, &self.ours.outline) else { return false };
        let is_left_to_the_gate = self.injected.startup.is_none() || self.pause_passed_startup();
        let seen_at = if is_left_to_the_gate { ours.latched_at } else { ours.started_at };
        match seen_at.filter(|at| *at <= attempt.began_at) {
            Some(at) => at >= self.app.started_at + startup.delay && !self.twin_would_send(attempt),
            // A readiness probe has time for both checks only if the startupProbe has moved.
            None => {
                self.pause_passed_startup()
                    || self.findings(Probe::Startup, span(attempt)).any(|f| f != Finding::Passed)
            }
        }
    }

    fn pause_passed_startup(&self) -> bool {
        self.ours.attempts.iter().any(|attempt| {
            attempt.probe == Probe::Startup
                && attempt.answer.decision == Some((Status::Warn, Basis::Paused))
        })
    }

    fn judge_start(&self) -> Verdict {
        let (Some(ready_at), Some(startup)) =
            (self.ours.outline.first_ready_at, self.native.startup)
        else {
            return Ok(None);
        };
        let mut findings =
            self.findings(Probe::Startup, self.app.started_at + startup.delay..ready_at + STEP);
        findings
            .any(|finding| finding == Finding::Passed)
            .then_some(None)
            .ok_or(Breach::ReadyTooSoon)
    }

    fn judge_readiness_pass(&self, attempt: &Attempt) -> Verdict {
        let finds = |wanted| self.natively(attempt).any(|finding| finding == wanted);
        if finds(Finding::Passed) {
            Ok(None)
        } else if finds(Finding::Inconclusive) {
            Ok(Some(Exception::NoResult))
        } else {
            Err(Breach::PassedReadinessThatFails)
        }
    }

    /// When nothing has changed for a long time, both pods are ready or neither is.
    fn judge_settled_readiness(&self) -> Verdict {
        let (ours, twin) = (&self.ours.outline, &self.twin.outline);
        let Disturbances { pause, outage, .. } = self.disturbances;
        let last_change = self.app.last_change().max(pause.end).max(outage.end);
        if ours.killed_by.or(twin.killed_by).is_some()
            || ours.ended_at < last_change + SETTLING_TIME
            || ours.is_ready == twin.is_ready
        {
            return Ok(None);
        }
        let end = ours.ended_at..ours.ended_at + STEP;
        let has_no_result =
            |probe| self.findings(probe, end.clone()).any(|f| f == Finding::Inconclusive);
        if has_no_result(Probe::Readiness) || has_no_result(Probe::Startup) {
            return Ok(Some(Exception::NoResult));
        }
        // A startup check that passed only for a while may have been seen by one side alone.
        let startup_fails =
            self.findings(Probe::Startup, end.clone()).any(|f| f == Finding::Failed);
        let exception = startup_fails.then_some(Exception::StartupCheckedAtOtherTimes);
        exception.map(Some).ok_or(Breach::SettledOnAnotherReadiness)
    }

    fn judge_liveness_pass(&self, attempt: &Attempt) -> Verdict {
        if self.natively(attempt).any(|finding| finding == Finding::Inconclusive) {
            return Ok(Some(Exception::NoResult));
        }
        let is_held = match attempt.answer.decision {
            _ if self.natively(attempt).any(|finding| finding == Finding::Passed) => true,
            _ if attempt.answer.is_observed => self.policy.holds.observe,
            Some((Status::Warn, Basis::Held(hold))) => self.may_be_held(hold, attempt),
            Some((Status::Warn, Basis::Paused)) => {
                self.disturbances.pause.contains(&attempt.ended_at)
            }
            Some((Status::Warn, Basis::Starting)) => self.may_be_starting(attempt),
            Some((Status::Warn, Basis::StartupPeriod)) => (self.ours.outline.latched_at)
                .is_some_and(|at| attempt.began_at < at + self.native.startup.unwrap().period),
            _ => false,
        };
        is_held.then_some(None).ok_or(Breach::SparedWithoutAHold)
    }

    /// The hold was asked for, its reason is real, and `max-hold` has not passed.
    fn may_be_held(&self, hold: Hold, attempt: &Attempt) -> bool {
        let holds = self.policy.holds;
        let has_reason = match hold {
            Hold::DependencyDown => {
                holds.dependency
                    && overlap(&self.disturbances.dependency_outage, &span(attempt)) > 0
            }
            Hold::ResidentLost => false,
            Hold::Busy => holds.busy && self.app.spins,
            // A change is seen at the next look, and the first look always finds one.
            Hold::Recovering => {
                holds.progress && {
                    let stall = millis(self.policy.limits.stall_timeout.unwrap());
                    let lately = attempt.ended_at.saturating_sub(stall + SETTLING_TIME)
                        ..attempt.ended_at + STEP;
                    lately.contains(&self.app.started_at)
                        || self.app.works.iter().any(|work| overlap(work, &lately) > 0)
                }
            }
        };
        let first_held = self
            .since_liveness_passed(attempt)
            .filter(|it| matches!(it.answer.decision, Some((_, Basis::Held(_)))))
            .last();
        let held = first_held.map_or(0..0, |first| first.ended_at..attempt.began_at);
        let lasted = held.end.saturating_sub(held.start) - overlap(&self.disturbances.pause, &held);
        has_reason && Some(lasted) < holds.max.map(millis)
    }

    /// This also shows that inject has given the probe the time to ask the dependency.
    fn must_be_held(&self, attempt: &Attempt) -> bool {
        let (holds, span) = (self.policy.holds, span(attempt));
        let is_down = overlap(&self.disturbances.dependency_outage, &span) == span.end - span.start;
        let since = self.since_liveness_passed(attempt).last().unwrap_or(attempt).began_at;
        let is_a_limit =
            matches!(attempt.answer.decision, Some((_, Basis::StartupDeadline | Basis::Stalled)));
        let has_time = Some(attempt.ended_at - since) < holds.max.map(millis);
        let is_ours = !matches!(self.injected.liveness.unwrap().handler, Handler::Native { .. });
        is_ours
            && overlap(&self.disturbances.outage, &span) == 0
            && (holds.observe || holds.dependency && is_down && has_time && !is_a_limit)
    }

    /// The liveness probes before this one that did not simply pass, newest first.
    fn since_liveness_passed(&self, attempt: &Attempt) -> impl Iterator<Item = &Attempt> {
        let attempts = self.ours.attempts.iter().rev();
        let earlier =
            attempts.filter(|it| it.probe == Probe::Liveness && it.began_at < attempt.began_at);
        earlier.take_while(|it| !matches!(it.answer.decision, Some((Status::Pass, _))))
    }

    /// The hold on a boot ends at its limits, and once the app has been healthy for a while.
    fn may_be_starting(&self, attempt: &Attempt) -> bool {
        let Disturbances { pause, outage, .. } = self.disturbances;
        let life = self.app.started_at..attempt.ended_at;
        let age = life.end - life.start - overlap(pause, &life);
        let limits = [self.policy.limits.enforce_after, self.policy.limits.startup_deadline];
        let boot = life.start.max(pause.end).max(outage.end);
        let boot = boot..life.end.min(boot + SETTLING_TIME);
        let was_healthy = boot.end == boot.start + SETTLING_TIME
            && Probe::ALL
                .into_iter()
                .all(|probe| self.findings(probe, boot.clone()).all(|f| f == Finding::Passed));
        limits.into_iter().flatten().all(|limit| age < millis(limit)) && !was_healthy
    }

    fn twin_would_send(&self, attempt: &Attempt) -> bool {
        let twin = &self.twin.outline;
        let has_started = twin.started_at.is_some_and(|at| at <= attempt.began_at);
        attempt.began_at <= twin.ended_at && has_started != (attempt.probe == Probe::Startup)
    }

    /// What the twin's probe would find, begun at any moment of this attempt.
    fn natively(&self, attempt: &Attempt) -> impl Iterator<Item = Finding> {
        self.findings(attempt.probe, span(attempt))
    }

    fn findings(&self, probe: Probe, span: Range<Time>) -> impl Iterator<Item = Finding> {
        span.step_by(STEP as usize).filter_map(move |now| match self.native[probe]? {
            Spec { handler: Handler::Native { port }, timeout, .. } => {
                Some(self.app.ask(port, timeout, now).finding)
            }
            _ => unreachable!("the twin has no sidecar"),
        })
    }
}

fn span(attempt: &Attempt) -> Range<Time> {
    attempt.began_at..attempt.ended_at + STEP
}

fn overlap(a: &Range<Time>, b: &Range<Time>) -> Time {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}
