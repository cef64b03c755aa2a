//! A gate with a planted bug, to show that the proof and the simulation would find one.
//!
//! Each bug is made by changing what goes into the real gate or what comes out of it, so the gate's
//! own code knows nothing of them.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use gate::{
    Decision, Gate, MonotonicMs, OverrideKind, Policy, Probe, Request, Rule, Source, Status, Step,
    Ticket, WorkResult,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    LateResultCounts,
    LatePassLatches,
    LateResultOutranksDrain,
    DuplicateResetsAgain,
    PauseNeverEnds,
    NoResultRepeatsFailure,
    PausePassesEveryStartup,
    StartupDelayIgnored,
    HoldNeverEnds,
    HoldNeedsNoCause,
    PassKeepsHoldTimer,
    SparedStaysReady,
    EveryBootMayBeIdle,
    ActivityIgnored,
}

/// With no fault, this is the real gate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FaultyGate {
    gate: Gate,
    pub policy: Policy,
    fault: Option<Fault>,
}

impl FaultyGate {
    pub fn new(mut policy: Policy, fault: Option<Fault>) -> Self {
        match (fault, &mut policy.sources.readiness) {
            (Some(Fault::StartupDelayIgnored), _) => policy.startup.delay = Duration::ZERO,
            (Some(Fault::HoldNeverEnds), _) => policy.holds.max = None,
            (Some(Fault::SparedStaysReady), Source::LivenessFailures(threshold)) => {
                *threshold = u32::MAX
            }
            _ => {}
        }
        Self { gate: Gate::new(policy, MonotonicMs(0)), policy, fault }
    }

    /// The gate as a restarted sidecar would have it.
    pub fn saved_and_loaded(&self) -> Self {
        let saved: Gate =
            serde_json::from_str(&serde_json::to_string(&self.gate).unwrap()).unwrap();
        Self { gate: saved.with_policy(self.policy), ..*self }
    }

    pub fn reset(&mut self, name: Option<&str>, now: MonotonicMs) {
        self.gate.reset(name.filter(|_| self.fault != Some(Fault::DuplicateResetsAgain)), now);
        if self.fault == Some(Fault::EveryBootMayBeIdle) {
            self.gate.run_mut().idleness.is_second_try = false;
        }
    }

    pub fn begin_override(&mut self, kind: OverrideKind, span: Duration, now: MonotonicMs) {
        let never_ends = (self.fault, kind) == (Some(Fault::PauseNeverEnds), OverrideKind::Pause);
        self.gate.begin_override(
            kind,
            if never_ends { Duration::from_secs(365 * 24 * 3600) } else { span },
            None,
            now,
        );
    }

    pub fn begin(&mut self, request: Request, now: MonotonicMs) -> Step {
        let step = self.gate.begin(request, now);
        match (self.fault, request.probe) {
            (Some(Fault::PausePassesEveryStartup), Probe::Startup)
                if self.pause_at(now).is_some() =>
            {
                answer(Status::Warn, Rule::Paused)
            }
            _ => step,
        }
    }

    pub fn finish(&mut self, mut ticket: Ticket, mut result: WorkResult, now: MonotonicMs) -> Step {
        use Fault::*;
        use Probe::*;
        use WorkResult::*;
        let (before, probe) = (*self.gate.run(), ticket.request.probe);
        match (self.fault, probe, result) {
            (Some(LatePassLatches), _, Passed) => ticket.run = before.number,
            (Some(NoResultRepeatsFailure), Liveness, Inconclusive)
                if before.last_passed.liveness == Some(false) =>
            {
                result = Failed
            }
            (Some(HoldNeedsNoCause), _, Facts { progress, .. }) if ticket.work.is_for_a_hold() => {
                result = Facts { up: 0, down: 1, progress }
            }
            (Some(HoldNeedsNoCause), _, Peers { .. }) => result = Peers { is_held: true },
            (Some(ActivityIgnored), _, Activity { .. }) => result = Activity { is_idle: true },
            _ => {}
        }
        let step = self.gate.finish(ticket, result, now);
        match (self.fault, probe, result) {
            (Some(LateResultCounts), Liveness, Failed) => answer(Status::Fail, Rule::Checks),
            (Some(LateResultOutranksDrain), Readiness, Passed) if self.drain_at(now).is_some() => {
                answer(Status::Pass, Rule::Checks)
            }
            (Some(PassKeepsHoldTimer), Liveness, Passed) => {
                self.gate.run_mut().failing = before.failing;
                step
            }
            _ => step,
        }
    }
}

fn answer(status: Status, rule: Rule) -> Step {
    Step::Answer(Decision { status, rule, is_observed: false, background: [None; 5] })
}

impl Deref for FaultyGate {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.gate
    }
}

impl DerefMut for FaultyGate {
    fn deref_mut(&mut self) -> &mut Gate {
        &mut self.gate
    }
}
