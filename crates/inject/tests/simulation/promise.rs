//! Holds one run of the injected container against its twin's, and against what the app would have
//! told the twin's probes at any moment.

use std::{collections::BTreeSet, ops::Range};

use gate::{Hold, Policy, Rule, WorkResult};
use model::{
    PerProbe, Probe, Status,
    config::RawSettings,
    duration::{self, millis},
};

use super::{
    kubelet::{Attempt, Run, Spec},
    sidecar::Handler,
    story::{App, Disturbances, SECOND, STEP, Time},
};

/// Longer than any probe in a story needs to reach its threshold.
const SETTLING_TIME: Time = 100 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Breach {
    // Promise 1.
    FailedWhereTheTwinPasses,
    KilledWhereTheTwinLives,
    // Promise 2.
    ReadyTooSoon,
    PassedReadinessThatFails,
    SettledOnAnotherReadiness,
    ReadyWhileSpared,
    ReadyTooLate,
    // Promise 3.
    SparedWithoutAHold,
    FailedUnderAHold,
}

/// The ways in which an injected pod may differ from its twin. docs/development.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Exception {
    /// The sidecar is down, and the user has turned the standby off or no liveness probe needs one.
    SidecarDown,
    /// The resident has been killed, and the sidecar is down too or the checks are commands.
    ResidentLost,
    /// The process that was answering the probe died.
    ProbeInFlight,
    NoResult,
    LimitSetByTheUser,
    StartupCheckedAtOtherTimes,
    PauseStartsNativeLiveness,
    ProbesFellAtOtherTimes,
}

impl Exception {
    /// Each with the most runs in 10,000 that may need it. That is a little over what it takes, so an
    /// exception that comes to hide a new breach fails the test.
    pub(crate) const CAPS: [(Self, u64); 8] = [
        (Self::SidecarDown, 600),
        (Self::ResidentLost, 60),
        (Self::ProbeInFlight, 80),
        (Self::NoResult, 1500),
        (Self::LimitSetByTheUser, 150),
        (Self::StartupCheckedAtOtherTimes, 35),
        (Self::PauseStartsNativeLiveness, 12),
        (Self::ProbesFellAtOtherTimes, 8),
    ];
}

/// What earlier runs of the container in the same pod have shown.
#[derive(Clone, Copy, Default)]
pub(crate) struct Past {
    /// The last run failed liveness for being idle, and never started.
    pub was_idle: bool,
    /// When liveness first passed, in an earlier run or in this one.
    pub first_healthy_at: Option<Time>,
}

pub(crate) struct Comparison<'a> {
    pub app: &'a App,
    pub disturbances: &'a Disturbances,
    /// What the user asked for. An excuse goes by this, and not by what inject made of it.
    pub flags: &'a RawSettings,
    pub native: &'a PerProbe<Option<Spec>>,
    pub injected: &'a PerProbe<Option<Spec>>,
    pub policy: Policy,
    pub past: Past,
    pub twin: &'a Run,
    pub ours: &'a Run,
}

#[derive(Clone, Copy)]
enum Certainty {
    Possibly,
    Surely,
}

type Verdict = Result<Option<Exception>, Breach>;

impl Comparison<'_> {
    /// The exceptions that the run needed, or the breach and the attempt that shows it.
    pub(crate) fn judge(&self) -> Result<BTreeSet<Exception>, (Breach, Option<Attempt>)> {
        let mut exceptions = BTreeSet::new();
        for attempt in &self.ours.attempts {
            let verdict = match (attempt.answer.finding, attempt.probe) {
                (WorkResult::Failed, _) => self.judge_failure(attempt),
                (WorkResult::Passed, Probe::Readiness) => self.judge_readiness_pass(attempt),
                (WorkResult::Passed, Probe::Liveness) => self.judge_liveness_pass(attempt),
                _ => Ok(None),
            };
            exceptions.extend(verdict.map_err(|breach| (breach, Some(*attempt)))?);
        }
        for verdict in [
            self.judge_kill(),
            self.judge_start(),
            self.judge_delay(),
            self.judge_settled_readiness(),
        ] {
            exceptions
                .extend(verdict.map_err(|breach| (breach, self.ours.attempts.last().copied()))?);
        }
        Ok(exceptions)
    }

    fn judge_failure(&self, attempt: &Attempt) -> Verdict {
        if attempt.probe == Probe::Liveness && self.must_be_held(attempt) {
            return Err(Breach::FailedUnderAHold);
        }
        let passes_natively = match self.is_added(attempt.probe) {
            true => !self.twin_is_restarted(attempt.ended_at + STEP, Certainty::Possibly),
            false => self.natively(attempt).all(|finding| finding == WorkResult::Passed),
        };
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
            attempt.probe == probe && attempt.answer.finding != WorkResult::Inconclusive
        });
        let failures = Vec::from_iter(
            attempts.clone().take_while(|it| it.answer.finding == WorkResult::Failed),
        );
        let is_whole_run = failures.len() == attempts.count();
        let inherited = if is_whole_run { self.ours.inherited_failures[probe] } else { 0 };
        if failures.len() as u64 + inherited < self.native[probe].unwrap().failure_threshold {
            return Err(Breach::KilledWhereTheTwinLives);
        }
        let mut exception = Exception::ProbesFellAtOtherTimes;
        for attempt in failures {
            let is_the_apps = self.natively(attempt).any(|finding| finding == WorkResult::Failed)
                && (probe == Probe::Startup || self.twin_would_send(attempt));
            exception = (self.excuse(attempt).or(is_the_apps.then_some(exception)))
                .ok_or(Breach::KilledWhereTheTwinLives)?;
        }
        Ok(Some(exception))
    }

    /// Why we may fail where the twin would not.
    fn excuse(&self, attempt: &Attempt) -> Option<Exception> {
        let handler = self.injected[attempt.probe].unwrap().handler;
        if let Some(exception) = self.unanswered(attempt) {
            Some(exception)
        } else if self.lacks_resident(attempt) {
            Some(Exception::ResidentLost)
        } else if self.is_past_a_limit(attempt) {
            Some(Exception::LimitSetByTheUser)
        } else if attempt.probe == Probe::Startup {
            let has_no_result =
                self.natively(attempt).any(|found| found == WorkResult::Inconclusive);
            has_no_result.then_some(Exception::NoResult)
        } else if self.twin_outlived_its_startup_budget(attempt) {
            Some(Exception::NoResult)
        } else if matches!(handler, Handler::Native { .. }) && self.pause_passed_startup() {
            Some(Exception::PauseStartsNativeLiveness)
        } else {
            self.saw_another_startup(attempt).then_some(Exception::StartupCheckedAtOtherTimes)
        }
    }

    /// The kubelet does not count a startup probe that gives no result, so the twin can wait for ever.
    fn twin_outlived_its_startup_budget(&self, attempt: &Attempt) -> bool {
        let has_started = self.twin.outline.started_at.is_some_and(|at| at <= attempt.began_at);
        let attempts = (self.twin.attempts.iter())
            .filter(|it| it.probe == Probe::Startup && it.ended_at <= attempt.ended_at);
        !has_started
            && self.native.startup.is_some_and(|it| attempts.count() as u64 >= it.failure_threshold)
            && self.twin.outline.ended_at > attempt.ended_at
    }

    /// Why nothing answered this probe of our port. With default settings and a resident, a liveness
    /// probe that comes while the sidecar is down has no excuse.
    fn unanswered(&self, attempt: &Attempt) -> Option<Exception> {
        let is_network =
            |probe| self.injected[probe].is_some_and(|it| it.handler == Handler::Network);
        let outage = &self.disturbances.outage;
        if !is_network(attempt.probe)
            || attempt.answer.decision.is_some()
            || overlap(outage, &span(attempt)) == 0
        {
            None
        } else if attempt.began_at < outage.start {
            Some(Exception::ProbeInFlight)
        } else if self.flags.contains_key("standby") || !is_network(Probe::Liveness) {
            Some(Exception::SidecarDown)
        } else {
            (!self.app.has_resident(attempt.ended_at)).then_some(Exception::ResidentLost)
        }
    }

    /// The user has chosen a resident for the app's commands, and it can't be reached.
    fn lacks_resident(&self, attempt: &Attempt) -> bool {
        let is_exec = matches!(self.injected[attempt.probe].unwrap().handler, Handler::Exec { .. });
        let is_alone = is_exec && overlap(&self.disturbances.outage, &span(attempt)) > 0;
        self.flags.contains_key("exec-probes")
            && (is_alone || !self.app.has_resident(attempt.ended_at))
    }

    /// The gate says that a limit has passed, the user has set that limit, and it really has passed.
    fn is_past_a_limit(&self, attempt: &Attempt) -> bool {
        let mut moments = span(attempt).step_by(STEP as usize);
        match attempt.answer.decision {
            Some((_, Rule::StartupDeadline)) => {
                self.setting("startup-deadline").is_some_and(|limit| self.age(attempt) >= limit)
            }
            Some((_, Rule::Stalled)) => self.setting("stall-timeout").is_some_and(|limit| {
                moments.any(|now| {
                    now >= self.app.started_at + limit
                        && self.app.progress(now - limit) == self.app.progress(now)
                })
            }),
            _ => false,
        }
    }

    fn setting(&self, name: &str) -> Option<Time> {
        duration::parse(self.flags.get(name)?).ok().map(millis)
    }

    /// Of the run when the attempt ends, less the time paused.
    fn age(&self, attempt: &Attempt) -> Time {
        let life = self.app.started_at..attempt.ended_at;
        life.end - life.start - overlap(&self.disturbances.pause, &life)
    }

    /// The startup check ran at other moments than in the twin, and so one of them has seen it pass
    /// and the other has not.
    fn saw_another_startup(&self, attempt: &Attempt) -> bool {
        let (Some(startup), ours) = (self.native.startup, &self.ours.outline) else { return false };
        let is_left_to_the_gate = self.injected.startup.is_none() || self.pause_passed_startup();
        let seen_at = if is_left_to_the_gate { ours.latched_at } else { ours.started_at };
        match seen_at.filter(|at| *at <= attempt.began_at) {
            Some(at) => {
                let allowed = self.app.started_at + startup.delay..at + STEP;
                let from = at.saturating_sub(startup.timeout).max(self.app.started_at);
                !allowed.is_empty()
                    && self
                        .findings(Probe::Startup, from..at + STEP)
                        .any(|f| f == WorkResult::Passed)
                    && !self.twin_would_send(attempt)
            }
            // Until we have seen it pass, only traffic may be held back. A failure of liveness then
            // would be a restart in the middle of the boot. A readiness probe has time for both
            // checks only if the startupProbe has moved.
            None => {
                attempt.probe == Probe::Readiness
                    && (self.pause_passed_startup()
                        || self
                            .findings(Probe::Startup, span(attempt))
                            .any(|f| f != WorkResult::Passed))
            }
        }
    }

    /// Whether the twin lacks this probe, which is then our readiness probe.
    fn is_added(&self, probe: Probe) -> bool {
        self.native[probe].is_none()
    }

    /// Whether the liveness probes that we have answered before this time would have restarted the twin.
    fn twin_is_restarted(&self, before: Time, certainty: Certainty) -> bool {
        let threshold = self.native.liveness.unwrap().failure_threshold as usize;
        let attempts = &self.ours.attempts;
        let (earlier, later) =
            attempts.split_at(attempts.partition_point(|it| it.ended_at < before));
        let is_liveness = |attempt: &&Attempt| attempt.probe == Probe::Liveness;
        let earlier = earlier.iter().rev().filter(is_liveness);
        let finds = |attempt: &Attempt, wanted| self.natively(attempt).any(|found| found == wanted);
        let has_passed = |it: &&Attempt| matches!(it.answer.decision, Some((Status::Pass, _)));
        match certainty {
            Certainty::Possibly => {
                // The checks of a probe may have failed already while its holds are being tried.
                let is_in_flight = (self.policy.holds.dependency || self.policy.holds.peers)
                    && later.iter().find(is_liveness).is_none_or(|it| it.began_at < before);
                // Probes that end at the same moment do so in no set order.
                let failures = earlier
                    .skip_while(|it| has_passed(it) && it.ended_at + STEP == before)
                    .take_while(|it| !has_passed(it))
                    .filter(|it| finds(it, WorkResult::Failed));
                failures.take(threshold).count() + usize::from(is_in_flight) >= threshold
            }
            Certainty::Surely => {
                let failures = earlier
                    .take_while(|it| {
                        !finds(it, WorkResult::Passed) && !finds(it, WorkResult::Inconclusive)
                    })
                    .take_while(|it| it.answer.decision.is_some() && !self.lacks_resident(it))
                    .take_while(|it| self.is_past_startup(it));
                failures.take(threshold).count() == threshold
            }
        }
    }

    /// Whether a kubelet that had seen the startup check pass when we did would have sent this probe.
    fn is_past_startup(&self, attempt: &Attempt) -> bool {
        self.native.startup.is_none_or(|startup| {
            let latched_at = self.ours.outline.latched_at;
            latched_at.is_some_and(|at| attempt.began_at > at + startup.period)
        })
    }

    fn pause_passed_startup(&self) -> bool {
        self.ours.attempts.iter().any(|attempt| {
            attempt.probe == Probe::Startup
                && attempt.answer.decision == Some((Status::Warn, Rule::Paused))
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
            .any(|finding| finding == WorkResult::Passed)
            .then_some(None)
            .ok_or(Breach::ReadyTooSoon)
    }

    /// A container with no readiness probe is Ready as soon as it has started, and ours within 2 s.
    fn judge_delay(&self) -> Verdict {
        let (ours, Disturbances { pause, outage, .. }) = (&self.ours.outline, self.disturbances);
        let Some(started_at) = ours.started_at else { return Ok(None) };
        let soon = started_at..started_at + 2 * SECOND + STEP;
        let is_due = self.flags.is_empty()
            && self.native.readiness.is_none()
            && ours.ended_at >= soon.end
            && overlap(pause, &(self.app.started_at..soon.end)) + overlap(outage, &soon) == 0
            && self.twin.outline.ended_at >= soon.end;
        match ours.first_ready_at.is_some_and(|at| soon.contains(&at)) {
            false if is_due => Err(Breach::ReadyTooLate),
            _ => Ok(None),
        }
    }

    fn judge_readiness_pass(&self, attempt: &Attempt) -> Verdict {
        let finds = |wanted| self.natively(attempt).any(|finding| finding == wanted);
        if self.is_added(Probe::Readiness) {
            let is_spared = self.twin_is_restarted(attempt.began_at, Certainty::Surely)
                && self.twin_is_restarted(attempt.ended_at + STEP, Certainty::Surely);
            if is_spared { Err(Breach::ReadyWhileSpared) } else { Ok(None) }
        } else if finds(WorkResult::Passed) {
            Ok(None)
        } else if self.lacks_resident(attempt) {
            Ok(Some(Exception::ResidentLost))
        } else if finds(WorkResult::Inconclusive) {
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
        if self.flags.contains_key("exec-probes") && !self.app.has_resident(ours.ended_at) {
            return Ok(Some(Exception::ResidentLost));
        }
        let end = ours.ended_at..ours.ended_at + STEP;
        let has_no_result =
            |probe| self.findings(probe, end.clone()).any(|f| f == WorkResult::Inconclusive);
        if has_no_result(Probe::Readiness) || has_no_result(Probe::Startup) {
            return Ok(Some(Exception::NoResult));
        }
        // A startup check that passed only for a while may have been seen by one side alone.
        let startup_fails =
            self.findings(Probe::Startup, end.clone()).any(|f| f == WorkResult::Failed);
        let exception = startup_fails.then_some(Exception::StartupCheckedAtOtherTimes);
        exception.map(Some).ok_or(Breach::SettledOnAnotherReadiness)
    }

    fn judge_liveness_pass(&self, attempt: &Attempt) -> Verdict {
        if self.natively(attempt).any(|finding| finding == WorkResult::Inconclusive) {
            return Ok(Some(Exception::NoResult));
        }
        let is_held = match attempt.answer.decision {
            _ if self.natively(attempt).any(|finding| finding == WorkResult::Passed) => true,
            _ if attempt.answer.is_observed => self.policy.holds.observe,
            Some((Status::Warn, Rule::Held(hold))) => self.may_be_held(hold, attempt),
            Some((Status::Warn, Rule::Paused)) => {
                self.disturbances.pause.contains(&attempt.ended_at)
            }
            Some((Status::Warn, Rule::Starting)) => self.may_be_starting(attempt),
            Some((Status::Warn, Rule::StartupPeriod)) => (self.ours.outline.latched_at)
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
            Hold::ResidentLost => self.lacks_resident(attempt),
            Hold::PeersFailing => {
                holds.peers && overlap(&self.disturbances.peers_failing, &span(attempt)) > 0
            }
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
            .filter(|it| matches!(it.answer.decision, Some((_, Rule::Held(_)))))
            .last();
        let held = first_held.map_or(0..0, |first| first.ended_at..attempt.began_at);
        let lasted = held.end.saturating_sub(held.start) - overlap(&self.disturbances.pause, &held);
        has_reason && Some(lasted) < holds.max.map(millis)
    }

    /// This also shows that inject has given the probe the time to ask the dependency and the controller.
    fn must_be_held(&self, attempt: &Attempt) -> bool {
        let (holds, span) = (self.policy.holds, span(attempt));
        let outage = &self.disturbances.dependency_outage;
        // A dependency that is down when the app is first healthy grants no hold.
        let is_down = overlap(outage, &span) == span.end - span.start
            && self.past.first_healthy_at.is_none_or(|at| !outage.contains(&at));
        let since = self.since_liveness_passed(attempt).last().unwrap_or(attempt).began_at;
        let has_time = Some(attempt.ended_at - since) < holds.max.map(millis);
        let is_ours = !matches!(self.injected.liveness.unwrap().handler, Handler::Native { .. });
        let do_peers_fail = overlap(&self.disturbances.peers_failing, &span)
            == span.end - span.start
            && overlap(&self.disturbances.outage, &span) == 0;
        let has_hold = (holds.dependency && is_down || holds.peers && do_peers_fail)
            && has_time
            && !self.is_past_a_limit(attempt)
            && !self.lacks_resident(attempt);
        is_ours
            && self.unanswered(attempt).is_none()
            && (holds.observe || has_hold || self.is_wrongly_idle(attempt))
    }

    /// The limit on idleness, if the user has set one.
    fn idle_limit(&self) -> Option<Time> {
        self.setting("enforce-if-idle").filter(|_| !self.past.was_idle)
    }

    /// The gate calls the boot idle although it has not been for that long lately, or is a second try.
    fn is_wrongly_idle(&self, attempt: &Attempt) -> bool {
        let lately = attempt.began_at.saturating_sub(SETTLING_TIME)..=attempt.ended_at;
        let was_idle_for = |limit| {
            let mut ends = lately.step_by(STEP as usize);
            ends.any(|end| {
                end >= self.app.started_at + limit && self.app.is_idle(&(end - limit..end))
            })
        };
        matches!(attempt.answer.decision, Some((_, Rule::IdleBoot)))
            && !self.idle_limit().is_some_and(was_idle_for)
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
        let limits = [self.policy.limits.enforce_after, self.policy.limits.startup_deadline];
        let boot = life.start.max(pause.end).max(outage.end);
        let boot = boot..life.end.min(boot + SETTLING_TIME);
        let was_healthy = boot.end == boot.start + SETTLING_TIME
            && Probe::ALL
                .into_iter()
                .all(|probe| self.findings(probe, boot.clone()).all(|f| f == WorkResult::Passed));
        // inject may raise the limit for a startupProbe, and the gate looks only when probes come.
        let idle_limit = self
            .idle_limit()
            .map(|it| it.max(millis(self.policy.limits.enforce_if_idle.unwrap_or_default())));
        let is_idle = idle_limit.is_some_and(|limit| {
            let from = boot.start.max(self.ours.outline.started_at.unwrap_or(life.end));
            let span = life.end.saturating_sub(limit + SETTLING_TIME / 2)..life.end;
            from <= span.start && span.start > 0 && self.app.is_idle(&span)
        });
        limits.into_iter().flatten().all(|limit| self.age(attempt) < millis(limit))
            && (!was_healthy || self.lacks_resident(attempt))
            && !is_idle
    }

    fn twin_would_send(&self, attempt: &Attempt) -> bool {
        let twin = &self.twin.outline;
        let has_started = twin.started_at.is_some_and(|at| at <= attempt.began_at);
        attempt.began_at <= twin.ended_at && has_started != (attempt.probe == Probe::Startup)
    }

    /// What the twin's probe would find, begun at any moment of this attempt.
    fn natively(&self, attempt: &Attempt) -> impl Iterator<Item = WorkResult> {
        self.findings(attempt.probe, span(attempt))
    }

    fn findings(&self, probe: Probe, span: Range<Time>) -> impl Iterator<Item = WorkResult> {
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
