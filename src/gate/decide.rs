//! Every decision about a probe.
//!
//! `/livez` takes the first row that applies:
//!
//! | | when | answer |
//! |---|---|---|
//! | 1 | paused | warn |
//! | 2 | not latched, and past the startup deadline or the stall timeout | fail |
//! | 3 | not latched, `enforce_after` has not passed, and the boot is not idle | warn |
//! | 4 | the liveness checks pass | pass |
//! | 5 | they give no result | warn |
//! | 6 | they have failed for less than `max_hold`, and a hold applies | warn |
//! | 7 | otherwise | fail |
//!
//! With `observe`, each failure in this table becomes a warning.
//!
//! `/startupz` passes once the latch is set. `/readyz` fails under a drain, and until the latch is
//! set it begins with the startup checks. For an app with no readiness probe of its own, it fails
//! while we spare an app that the kubelet would have restarted. The rows that need no check are consulted twice, before
//! the work and after it, because a pause or a restart in the meantime outranks its result.
//!
//! A *hold* is a reason not to count a failure of liveness. `self.has(Fault::…)` is always false
//! outside tests: it plants a bug, to show that the proof would find it.

use std::time::Duration;

use super::{
    fault::Fault,
    hold::HoldStep,
    policy::{LatchOn, Limits, Source},
    state::Gate,
    step::{Basis, Decision, Finding, Findings, Request, Step, Ticket, Work},
};
use crate::api::{
    duration::MonotonicMs,
    probe::{Probe, Sender},
    report::Status,
};

/// An answer, before any background work is added to make it a [`Decision`].
type Ruling = (Status, Basis);

impl Gate {
    /// A probe has come.
    pub fn begin(&mut self, request: Request, now: MonotonicMs) -> Step {
        if request == Request::by_command(Probe::Readiness) {
            self.generation.readiness_is_command = true;
        }
        if matches!(self.source(Probe::Readiness), Source::LivenessFailures(_)) {
            self.generation.has_seen_kubelet |= request.sender != Sender::Other;
        }
        // Progress is only sampled when a probe comes, so silence alone proves nothing.
        if request.probe == Probe::Liveness && self.suspects_stall(now) {
            return Step::Run(self.ticket(request, Work::Progress, now));
        }
        self.next_step(request, now)
    }

    /// A ticket's work has been done.
    pub fn finish(&mut self, ticket: Ticket, findings: Findings, now: MonotonicMs) -> Step {
        self.record_look(ticket, findings, now);
        if !self.is_latched() && self.can_latch(ticket) {
            self.follow_resident_in_boot(findings, now);
        }
        let finding = match findings {
            _ if ticket.work.is_for_a_hold() => Finding::Failed,
            Findings::Checked(finding) => finding,
            Findings::TimedOutWhileBusy => Finding::Failed,
            // This would give no result for ever, and only a restart brings a new resident. So it
            // counts as a failure, under a hold of its own.
            Findings::ResidentLost if ticket.request.probe == Probe::Liveness => Finding::Failed,
            Findings::ResidentLost => Finding::Inconclusive,
            Findings::Progress(_)
            | Findings::Activity { .. }
            | Findings::Dependencies { .. }
            | Findings::Unknown => return self.next_step(ticket.request, now),
        };
        // A lost resident is a fault of ours, for which the kubelet would have restarted nothing.
        if findings != Findings::ResidentLost {
            self.count_liveness(ticket, finding);
        }
        if finding == Finding::Passed && self.can_latch(ticket) && !self.is_delayed(now) {
            self.generation.latched_at.get_or_insert(now);
            self.generation.startup_command_passed |=
                ticket.request == Request::by_command(Probe::Startup);
        }
        let is_readiness_after_startup =
            ticket.request.probe == Probe::Readiness && ticket.work == Work::Checks(Probe::Startup);
        if is_readiness_after_startup && self.is_current(ticket) && self.is_latched() {
            return self.next_step(ticket.request, now);
        }
        let ruling = match self.judge(ticket, finding, now) {
            (Status::Fail, Basis::Findings) if ticket.request.probe == Probe::Liveness => {
                let was_busy = match ticket.work {
                    work if work.is_for_a_hold() => ticket.was_busy,
                    _ => findings == Findings::TimedOutWhileBusy,
                };
                let ticket = Ticket { was_busy, ..ticket };
                match self.try_holds(ticket, findings, now) {
                    HoldStep::Ask(work) => return Step::Run(Ticket { work, ..ticket }),
                    HoldStep::Applies(hold) => (Status::Warn, Basis::Held(hold)),
                    HoldStep::RanOut => (Status::Fail, Basis::HoldRanOut),
                    HoldStep::NoneApplies if self.is_idle() => (Status::Fail, Basis::IdleBoot),
                    HoldStep::NoneApplies => (Status::Fail, Basis::Findings),
                }
            }
            ruling => ruling,
        };
        self.generation.idleness.has_failed |= self.is_idle()
            && !self.policy.holds.observe
            && matches!(ruling, (_, Basis::IdleBoot | Basis::HoldRanOut));
        self.answer(ticket.request, ruling, now)
    }

    /// As [`Gate::finish`], for a caller who has no time for the work of a hold. The holds then go
    /// by what was last known.
    pub fn finish_now(&mut self, ticket: Ticket, findings: Findings, now: MonotonicMs) -> Step {
        match self.finish(ticket, findings, now) {
            Step::Run(next) if next.work.is_for_a_hold() => {
                self.finish_now(next, Findings::Unknown, now)
            }
            step => step,
        }
    }

    /// Whether a pass of this ticket's work shows that the app has started.
    pub fn can_latch(&self, ticket: Ticket) -> bool {
        let startup = self.source(Probe::Startup);
        let is_on_live = self.policy.latch_on == LatchOn::Live;
        let stands_for_startup = match (ticket.work, ticket.request.probe) {
            (Work::Checks(probe), _) if is_on_live => {
                self.source(probe) == Source::Checks(Probe::Liveness)
            }
            (Work::Command, probe) if is_on_live => probe != Probe::Readiness,
            (Work::Checks(probe), _) => self.source(probe) == startup,
            (Work::Command, Probe::Startup) => true,
            // The kubelet sends readiness only after its startup probe, which may be a command
            // that we don't front.
            (Work::Command, Probe::Readiness) => startup != Source::Checks(Probe::Startup),
            (Work::Command, Probe::Liveness) => startup == Source::None,
            _ => false,
        };
        stands_for_startup && (self.is_current(ticket) || self.has(Fault::LatePassLatches))
    }

    /// What keeps liveness from failing now, `observe` aside, and the longest that it may still
    /// last unless the app makes progress. That is `None` if nothing but the app would end it.
    pub fn hold_at(&self, now: MonotonicMs) -> Option<(Basis, Option<Duration>)> {
        let Limits { enforce_after, startup_deadline, stall_timeout, .. } = self.policy.limits;
        let less = |limit: Option<Duration>, used| limit.map(|limit| limit.saturating_sub(used));
        if let Some(pause) = self.pause_at(now) {
            return Some((Basis::Paused, Some(pause.until.since(now))));
        }
        if let Some((status, basis)) = self.overrule_liveness(now) {
            let (age, quiet) = (self.age(now), self.quiet_for(now));
            let left =
                [less(enforce_after, age), less(startup_deadline, age), less(stall_timeout, quiet)];
            return (status == Status::Warn).then(|| (basis, left.into_iter().flatten().min()));
        }
        if self.is_within_startup_period(now) {
            let period = Some(self.policy.startup.period);
            let used = now.since(self.generation.latched_at?);
            return Some((Basis::StartupPeriod, less(period, used)));
        }
        let (hold, left) = (self.generation.failing?.hold?, self.hold_left(now));
        (left != Some(Duration::ZERO)).then_some((Basis::Held(hold), left))
    }

    /// What answers this probe when it brings no command.
    pub fn source(&self, probe: Probe) -> Source {
        let follows_readiness = match probe {
            Probe::Startup => self.policy.latch_on == LatchOn::Ready,
            Probe::Readiness => true,
            Probe::Liveness => false,
        };
        let is_replaced = follows_readiness && self.generation.readiness_is_command;
        match self.policy.sources[probe] {
            Source::Checks(Probe::Liveness) | Source::None if is_replaced => Source::Command,
            source => source,
        }
    }

    fn next_step(&self, request: Request, now: MonotonicMs) -> Step {
        let Request { probe, has_command, .. } = request;
        match self.overrule(probe, now) {
            // The app's command runs as often as it would without us, and may set the latch. The
            // drain still gives the verdict.
            Some((_, Basis::Draining)) if has_command => {}
            // Readiness goes by these checks, so they run as often as they would without us.
            Some(_) if self.counts_failures_of(request) => {}
            // Nothing else could set the latch, so to wait for it would be to wait for ever.
            Some((_, Basis::Starting)) if self.source(Probe::Startup) == Source::None => {}
            Some((_, Basis::StartupDeadline | Basis::Stalled))
                if has_command && self.source(Probe::Startup) == Source::None => {}
            Some(ruling) => return self.answer(request, ruling, now),
            None => {}
        }
        let run = |work| Step::Run(self.ticket(request, work, now));
        let has_startup_checks = self.source(Probe::Startup) == Source::Checks(Probe::Startup);
        if probe == Probe::Readiness && has_startup_checks && !self.is_latched() {
            return run(Work::Checks(Probe::Startup));
        }
        let ruling = match self.source(probe) {
            _ if has_command => return run(Work::Command),
            Source::Checks(_) => return run(Work::Checks(probe)),
            Source::Command => match self.generation.last_passed.readiness {
                Some(true) if self.is_latched() => (Status::Pass, Basis::LastCommand),
                Some(false) => (Status::Fail, Basis::LastCommand),
                _ => (Status::Fail, Basis::AwaitingCommand),
            },
            Source::LivenessFailures(threshold) => self.readiness_by_liveness(threshold),
            Source::None => (Status::Warn, Basis::NotConfigured),
            // Traffic needs a pass from the app, and a restart needs a failure of the app's. A failed
            // startup probe risks the one, and a passed one the other. Where there is a state
            // folder it fails, since inject has given it many attempts.
            source @ (Source::Unknown | Source::Unavailable) => match (probe, source) {
                (Probe::Liveness, _) | (Probe::Startup, Source::Unknown) => {
                    (Status::Warn, Basis::UnknownChecks)
                }
                _ => (Status::Fail, Basis::UnknownChecks),
            },
        };
        self.answer(request, ruling, now)
    }

    fn readiness_by_liveness(&self, threshold: u32) -> Ruling {
        let failures = self.generation.liveness_failures;
        if self.policy.startup.is_command && !self.is_latched() {
            (Status::Fail, Basis::Starting)
        } else if failures >= threshold && !self.has(Fault::SparedStaysReady) {
            (Status::Fail, Basis::LivenessFailures)
        } else {
            (Status::Pass, Basis::LivenessFailures)
        }
    }

    /// Whether this is a liveness probe that readiness goes by. Without us, the kubelet would send
    /// none until the startup checks had passed.
    fn counts_failures_of(&self, Request { probe, has_command, .. }: Request) -> bool {
        probe == Probe::Liveness
            && (has_command || matches!(self.source(probe), Source::Checks(_)))
            && matches!(self.source(Probe::Readiness), Source::LivenessFailures(_))
            && (self.is_latched() || self.source(Probe::Startup) != Source::Checks(Probe::Startup))
    }

    fn count_liveness(&mut self, ticket: Ticket, finding: Finding) {
        // Behind a proxy that hides the kubelet, a dead release must still turn unready. So other
        // callers count until the kubelet has been seen.
        let is_other = ticket.request.sender == Sender::Other && self.generation.has_seen_kubelet;
        if !self.counts_failures_of(ticket.request)
            || is_other
            || !self.is_current(ticket)
            || ticket.work.is_for_a_hold()
        {
            return;
        }
        let failures = self.generation.liveness_failures;
        self.generation.liveness_failures = match finding {
            Finding::Passed => 0,
            Finding::Failed if !self.is_within_startup_period(ticket.issued_at) => {
                failures.saturating_add(1)
            }
            _ => failures,
        };
    }

    fn judge(&mut self, ticket: Ticket, finding: Finding, now: MonotonicMs) -> Ruling {
        let probe = ticket.request.probe;
        let is_current = self.is_current(ticket);
        match self.overrule(probe, now) {
            _ if self.has(Fault::LateResultCounts) => {}
            // It was this very result that set the latch, so the answer shows it.
            Some((_, Basis::Latched)) if is_current && finding == Finding::Passed => {}
            Some((_, Basis::Draining)) if self.has(Fault::LateResultOutranksDrain) => {}
            Some(ruling @ (_, Basis::Draining)) if is_current => {
                self.settle(probe, finding);
                return ruling;
            }
            Some(ruling) => return ruling,
            None if is_current => {}
            None if probe == Probe::Liveness => return (Status::Warn, Basis::Restarted),
            None => return (Status::Fail, Basis::Restarted),
        }
        if probe == Probe::Liveness
            && finding == Finding::Failed
            && self.is_within_startup_period(ticket.issued_at)
        {
            return (Status::Warn, Basis::StartupPeriod);
        }
        if (probe, finding) == (Probe::Liveness, Finding::Passed)
            && !self.has(Fault::PassKeepsHoldTimer)
        {
            self.generation.failing = None;
        }
        (self.settle(probe, finding), Basis::Findings)
    }

    fn settle(&mut self, probe: Probe, finding: Finding) -> Status {
        let repeats_failure = self.has(Fault::NoResultRepeatsFailure);
        let last_passed = &mut self.generation.last_passed[probe];
        if finding != Finding::Inconclusive {
            *last_passed = Some(finding == Finding::Passed);
        }
        // The kubelet discards a probe that gives no result, and keeps its counters as they were
        // (`doProbe` in pkg/kubelet/prober/worker.go). We have to answer something.
        match (finding, probe) {
            (Finding::Passed, _) => Status::Pass,
            (Finding::Failed, _) => Status::Fail,
            (_, Probe::Liveness) if repeats_failure && *last_passed == Some(false) => Status::Fail,
            // A repeated failure would count towards the threshold, and turn one bad answer into
            // a restart.
            (Finding::Inconclusive, Probe::Liveness) => Status::Warn,
            (Finding::Inconclusive, Probe::Readiness) if *last_passed == Some(true) => Status::Warn,
            (Finding::Inconclusive, _) => Status::Fail,
        }
    }

    /// Keeps what was found by work that is no check of a probe.
    fn record_look(&mut self, ticket: Ticket, findings: Findings, now: MonotonicMs) {
        match findings {
            Findings::Dependencies { up, down } => self.record_dependencies(ticket.work, up, down),
            _ if !self.is_current(ticket) => {}
            Findings::Progress(fingerprint) => self.record_progress(fingerprint, now),
            Findings::Activity { is_idle } => {
                let (is_idle, age) =
                    (is_idle || self.has(Fault::ActivityIgnored), self.age_ms(now));
                self.generation.idleness.record(is_idle, age);
            }
            _ => {}
        }
    }

    /// Once the latch is set only a change matters, so a look that finds none leaves nothing to save.
    fn record_progress(&mut self, fingerprint: Option<u64>, now: MonotonicMs) {
        let is_change = fingerprint.is_some_and(|seen| !self.generation.shows_progress(seen));
        if !self.is_latched() || (is_change && self.policy.holds.progress) {
            let age_ms = self.age_ms(now);
            self.generation.progress.record(fingerprint, age_ms);
        }
    }

    /// The answer that stands whatever the probe's checks say, if there is one.
    fn overrule(&self, probe: Probe, now: MonotonicMs) -> Option<Ruling> {
        match probe {
            Probe::Liveness => self.overrule_liveness(now),
            Probe::Readiness if self.drain_at(now).is_some() => {
                Some((Status::Fail, Basis::Draining))
            }
            Probe::Startup if self.pause_at(now).is_some() && self.readiness_guards_boot() => {
                Some((Status::Warn, Basis::Paused))
            }
            // A restarted kubelet runs the startup probe again, and must not kill an app that is
            // merely busy.
            Probe::Startup if self.has_started() => Some((Status::Pass, Basis::Latched)),
            _ if self.is_delayed(now) => Some((Status::Fail, Basis::StartupDelay)),
            _ => None,
        }
    }

    /// Rows 1 to 3.
    fn overrule_liveness(&self, now: MonotonicMs) -> Option<Ruling> {
        let limits = self.policy.limits;
        let has_passed = |limit: Option<_>| limit.is_some_and(|limit| self.age(now) >= limit);
        // An app that has finished its boot stands still, and can't say so until the delay is over.
        let still_for = self.generation.progress.seen_still_since(self.policy.startup.delay);
        let has_stalled = limits.stall_timeout.is_some_and(|limit| still_for >= limit);
        let missed = if has_passed(limits.startup_deadline) {
            Some(Basis::StartupDeadline)
        } else {
            has_stalled.then_some(Basis::Stalled)
        };
        if self.pause_at(now).is_some() {
            Some((Status::Warn, Basis::Paused))
        } else if self.is_latched() {
            None
        } else if let Some(missed) = missed {
            // Without the startup checks we can't tell whether the app is still booting.
            let lacks_checks =
                matches!(self.source(Probe::Startup), Source::Unknown | Source::Unavailable);
            (!lacks_checks).then_some((Status::Fail, missed))
        } else if has_passed(limits.enforce_after)
            || self.is_idle()
            || self.has_given_up_on_resident(now)
        {
            None
        } else {
            Some((Status::Warn, Basis::Starting))
        }
    }

    /// The kubelet calls a started container ready unless a readiness probe says otherwise
    /// (`UpdatePodStatus` in pkg/kubelet/prober/prober_manager.go). Only one of ours knows that
    /// the startup checks have yet to pass, and even that can't run a startup command.
    fn readiness_guards_boot(&self) -> bool {
        let source = self.source(Probe::Readiness);
        let is_ours = matches!(
            source,
            Source::Checks(Probe::Readiness) | Source::Command | Source::LivenessFailures(_)
        );
        (is_ours && !self.policy.startup.is_command) || self.has(Fault::PausePassesEveryStartup)
    }

    fn has_started(&self) -> bool {
        self.is_latched()
            && (self.generation.startup_command_passed || !self.policy.startup.is_command)
    }

    fn is_delayed(&self, now: MonotonicMs) -> bool {
        !self.is_latched()
            && now.since(self.generation.started_at) < self.policy.startup.delay
            && !self.has(Fault::StartupDelayIgnored)
    }

    fn is_within_startup_period(&self, now: MonotonicMs) -> bool {
        let Some(latched_at) = self.generation.latched_at else { return false };
        self.generation.last_passed.liveness.is_none()
            && now.since(latched_at) < self.policy.startup.period
    }

    fn is_booting(&self, now: MonotonicMs) -> bool {
        !self.is_latched() && self.pause_at(now).is_none()
    }

    /// The limit on idleness, if it applies to this boot. An app may really sleep through its boot,
    /// so the one that follows a restart for idleness gets its whole time.
    fn idle_limit(&self) -> Option<Duration> {
        let is_exempt =
            self.generation.idleness.is_second_try && !self.has(Fault::EveryBootMayBeIdle);
        self.policy.limits.enforce_if_idle.filter(|_| !self.is_latched() && !is_exempt)
    }

    fn is_idle(&self) -> bool {
        self.idle_limit().is_some_and(|limit| self.generation.idleness.duration() >= limit)
    }

    fn suspects_stall(&self, now: MonotonicMs) -> bool {
        self.is_booting(now)
            && self.policy.limits.stall_timeout.is_some_and(|limit| self.quiet_for(now) >= limit)
    }

    fn is_current(&self, ticket: Ticket) -> bool {
        ticket.generation == self.generation.number
    }

    fn ticket(&self, request: Request, work: Work, now: MonotonicMs) -> Ticket {
        Ticket {
            request,
            work,
            generation: self.generation.number,
            issued_at: now,
            was_busy: false,
        }
    }

    fn answer(&self, request: Request, (status, basis): Ruling, now: MonotonicMs) -> Step {
        // Liveness may be the only probe that comes, and it does not wait for a booting app.
        let checks_startup = request.probe == Probe::Liveness
            && matches!(self.source(Probe::Startup), Source::Checks(_))
            && !self.is_delayed(now)
            && !self.counts_failures_of(request);
        let is_booting = self.is_booting(now);
        // A hold must know when progress last changed, and not only that it differs from the boot's.
        let looks_at_progress = (is_booting && self.policy.limits.stall_timeout.is_some())
            || self.policy.holds.progress;
        // No liveness probe comes during a startupProbe, and past `enforce_after` none is spared.
        let looks_at_activity = is_booting
            && self.idle_limit().is_some()
            && request.probe != Probe::Startup
            && self.policy.limits.enforce_after.is_none_or(|limit| self.age(now) < limit);
        let verifies_dependencies = (request.probe, status) == (Probe::Liveness, Status::Pass)
            && self.has_unverified_dependencies();
        let follow = |work| self.ticket(Request::by_checks(Probe::Startup), work, now);
        let background = [
            (checks_startup && is_booting).then(|| follow(Work::Checks(Probe::Startup))),
            looks_at_progress.then(|| follow(Work::Progress)),
            looks_at_activity.then(|| follow(Work::Activity)),
            verifies_dependencies.then(|| follow(Work::VerifyDependencies)),
        ];
        let is_observed =
            self.policy.holds.observe && request.probe == Probe::Liveness && status == Status::Fail;
        let status = if is_observed { Status::Warn } else { status };
        Step::Answer(Decision { status, basis, is_observed, background })
    }
}
