//! Every decision about a probe, as a plain state machine: no I/O, no async, and time is passed in.
//!
//! Each watched container has a [`Gate`]. A [`Run`] is one run of that container, and its
//! *latch* is set when the app first passes its startup checks. Until then liveness is not
//! enforced. The postStart hook calls [`Gate::reset`], which begins a new run with no latch.
//!
//! A caller gives each probe to [`Gate::begin`]. The gate decides, or hands out a [`Ticket`] that
//! says which work to do. The caller does it and gives the result to [`Gate::finish`], which again
//! decides or hands out a ticket. HTTP, gRPC and exec probes all go through these two calls.
//!
//! `/livez` takes the first row that applies. A *hold* is a reason not to count a failure.
//!
//! | | when | answer |
//! |---|---|---|
//! | 1 | paused | warn |
//! | 2 | not latched, and past the startup deadline or the stall timeout | fail |
//! | 3 | not latched, `enforce_after` has not passed, and the boot is not idle | warn |
//! | 4 | the liveness checks pass | pass |
//! | 5 | they give no result | warn |
//! | 6 | they fail within the startup period, and have not yet passed | warn |
//! | 7 | they have failed for less than `max_hold`, and a hold of the pod's own applies | warn |
//! | 8 | they have failed for less than `max_hold`, and the controller says that the peers fail too | warn |
//! | 9 | otherwise | fail |
//!
//! To the kubelet a warning is a pass. With `observe`, each failure in this table becomes a warning.
//!
//! `/startupz` passes once the latch is set. `/readyz` fails under a drain, and until the latch is
//! set it begins with the startup checks. For an app with no readiness probe of its own, it fails
//! while we spare an app that the kubelet would have restarted.

#![cfg_attr(test, allow(clippy::restriction))]

mod clock;
mod holds;
mod policy;
mod probe;
mod run;
mod step;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use self::run::Failing;
pub use self::{
    clock::{MonotonicMs, millis},
    policy::{Holds, LatchOn, Limits, Policy, Source, StartupProbe},
    probe::{PerProbe, Probe, Sender, Status, UnknownProbe},
    run::Run,
    step::{
        Decision, DependencySet, Hold, Request, Rule, Step, Ticket, Work, WorkResult,
        dependency_bit,
    },
};

/// Each reset has a name, which we remember so that a marker file that is read again resets nothing. A
/// container in back-off restarts 288 times a day, so this covers markers that can't be removed for several days.
const REMEMBERED_RESETS: usize = 1024;

/// One watched container. It is saved as it stands, less its policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gate {
    #[serde(flatten)]
    run: Run,
    pause: Option<Override>,
    drain: Option<Override>,
    reset_names: VecDeque<String>,
    /// The dependencies that were down while the app was healthy, and have never been seen up. Such
    /// a check is probably wrong, so it grants no hold. `None` until they have been verified.
    #[serde(default, rename = "doubted_dependencies")]
    unverified_dependencies: Option<DependencySet>,
    #[serde(skip)]
    policy: Policy,
}

/// A pause or a drain: a person has overridden the answer to one probe for a time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Override {
    pub since: MonotonicMs,
    pub until: MonotonicMs,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverrideKind {
    Pause,
    Drain,
}

impl OverrideKind {
    pub const ALL: [Self; 2] = [Self::Pause, Self::Drain];

    /// The probe whose answer it overrides.
    pub fn probe(self) -> Probe {
        if self == Self::Pause { Probe::Liveness } else { Probe::Readiness }
    }
}

/// A status, and the rule that gave it.
type Ruling = (Status, Rule);

/// What a probe's checks say about the app.
#[derive(Clone, Copy, PartialEq)]
enum Health {
    Healthy,
    Unhealthy,
    Unknown,
}

impl Health {
    fn of(ticket: Ticket, result: WorkResult) -> Self {
        // The work of a hold is asked for only after the liveness checks have failed.
        if ticket.work.is_for_a_hold() {
            return Self::Unhealthy;
        }
        match (result, ticket.request.probe) {
            (WorkResult::Passed, _) => Self::Healthy,
            (WorkResult::Failed | WorkResult::TimedOutWhileBusy, _) => Self::Unhealthy,
            // Without a resident there would never be a result, and only a restart brings a new
            // one. So this counts as a failure, under a hold of its own.
            (WorkResult::ResidentLost, Probe::Liveness) => Self::Unhealthy,
            _ => Self::Unknown,
        }
    }
}

/// The events that a gate takes.
impl Gate {
    pub fn new(policy: Policy, now: MonotonicMs) -> Self {
        Self { run: Run { started_at: now, ..Run::default() }, policy, ..Self::default() }
    }

    /// For a gate that was read from disk.
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Release 0.1.0 saved this fact beside the gate.
    pub fn recall_readiness_command(&mut self) {
        self.run.readiness_is_command = true;
    }

    /// The container has started again, so a new run begins, with no latch. A pause or a
    /// drain goes on.
    ///
    /// A hook delivers its reset twice, as a marker file and as a call, under one name. The result
    /// is `false` if that name has caused a reset already.
    pub fn reset(&mut self, name: Option<&str>, now: MonotonicMs) -> bool {
        if self.reset_names.iter().any(|known| Some(known.as_str()) == name) {
            return false;
        }
        self.reset_names.extend(name.map(str::to_owned));
        if self.reset_names.len() > REMEMBERED_RESETS {
            self.reset_names.pop_front();
        }
        self.run = self.run.next(now);
        true
    }

    /// A probe has come.
    pub fn begin(&mut self, request: Request, now: MonotonicMs) -> Step {
        if request == Request::by_command(Probe::Readiness) {
            self.run.readiness_is_command = true;
        }
        if matches!(self.source(Probe::Readiness), Source::LivenessFailures(_)) {
            self.run.has_seen_kubelet |= request.sender != Sender::Other;
        }
        // Progress is only sampled when a probe comes, so silence alone proves nothing.
        if request.probe == Probe::Liveness && self.suspects_stall(now) {
            return Step::Do(self.ticket(request, Work::Progress, now));
        }
        self.next_step(request, now)
    }

    /// A ticket's work has been done. The result is recorded first, and the decision then goes by
    /// the state as it is now, because a pause or a restart may have come during the work.
    pub fn finish(&mut self, ticket: Ticket, result: WorkResult, now: MonotonicMs) -> Step {
        self.record(ticket, result, now);
        let Ticket { request, work, .. } = ticket;
        if work.only_updates_state() {
            return self.next_step(request, now);
        }
        // The result is about an earlier run of the container, so it says nothing about this one.
        if !self.is_current(ticket) {
            let status = if request.probe == Probe::Liveness { Status::Warn } else { Status::Fail };
            let ruling = self.overrule(request.probe, now).unwrap_or((status, Rule::Restarted));
            return self.decide(request, ruling, Health::Unknown, now);
        }
        match (request.probe, work) {
            (Probe::Liveness, _) => self.judge_liveness(ticket, result, now),
            // Readiness began with the startup checks, and its own checks come next.
            (Probe::Readiness, Work::Checks(Probe::Startup)) if self.is_latched() => {
                self.next_step(request, now)
            }
            (Probe::Readiness | Probe::Startup, _) => {
                let ruling = self.judge_for_traffic(request.probe, Health::of(ticket, result), now);
                self.decide(request, ruling, Health::Unknown, now)
            }
        }
    }

    /// As [`Gate::finish`], for a caller who has no time for the work of a hold. The holds then go
    /// by what was last known.
    pub fn finish_now(&mut self, ticket: Ticket, result: WorkResult, now: MonotonicMs) -> Step {
        match self.finish(ticket, result, now) {
            Step::Do(next) if next.work.is_for_a_hold() => {
                self.finish_now(next, WorkResult::Unknown, now)
            }
            step => step,
        }
    }

    /// Begins a pause or a drain, in place of any earlier one.
    pub fn begin_override(
        &mut self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<String>,
        now: MonotonicMs,
    ) {
        self.end_override(kind, now);
        *self.slot(kind) = Some(Override { since: now, until: now.after(span), reason });
    }

    /// Ends a pause or a drain, and says whether there was one.
    pub fn end_override(&mut self, kind: OverrideKind, now: MonotonicMs) -> bool {
        if kind == OverrideKind::Pause {
            self.run.paused_ms = self.paused_ms_at(now);
        }
        self.slot(kind).take().is_some()
    }

    /// Clears an override that has run out, and says when it did. No verdict depends on this call.
    pub fn clear_expired(&mut self, kind: OverrideKind, now: MonotonicMs) -> Option<MonotonicMs> {
        let until =
            self.slot(kind).as_ref().map(|active| active.until).filter(|until| *until <= now)?;
        self.end_override(kind, now);
        Some(until)
    }

    /// Takes in what a `readylatch probe` learned with its own copy of this gate, while the
    /// sidecar did not answer. A copy of another run is of no use, and gives `false`.
    pub fn merge(&mut self, copy: &Self, probe: Probe) -> bool {
        let sets =
            [self.unverified_dependencies, copy.unverified_dependencies].into_iter().flatten();
        self.unverified_dependencies = sets.reduce(|ours, theirs| ours & theirs);
        let is_current = copy.run.number == self.run.number;
        if is_current {
            self.run.merge(&copy.run, probe);
        }
        is_current
    }

    fn slot(&mut self, kind: OverrideKind) -> &mut Option<Override> {
        match kind {
            OverrideKind::Pause => &mut self.pause,
            OverrideKind::Drain => &mut self.drain,
        }
    }
}

/// What the results of work change.
impl Gate {
    fn record(&mut self, ticket: Ticket, result: WorkResult, now: MonotonicMs) {
        // A dependency is the same for every run.
        if let WorkResult::Facts { up, down, .. } = result {
            self.record_dependencies(ticket.work, up, down);
        }
        match result {
            _ if !self.is_current(ticket) => {}
            WorkResult::Facts { progress: seen @ Some(_), .. } => self.record_progress(seen, now),
            WorkResult::Progress(fingerprint) => self.record_progress(fingerprint, now),
            WorkResult::Activity { is_idle } => {
                let age_ms = self.age_ms(now);
                self.run.idleness.record(is_idle, age_ms);
            }
            WorkResult::Facts { .. } | WorkResult::Peers { .. } | WorkResult::Unknown => {}
            _ => self.record_checks(ticket, result, now),
        }
    }

    fn record_checks(&mut self, ticket: Ticket, result: WorkResult, now: MonotonicMs) {
        let (health, can_latch) = (Health::of(ticket, result), self.can_latch(ticket));
        if can_latch && !self.is_latched() {
            self.follow_resident_in_boot(result, now);
        }
        // A lost resident is a fault of ours, for which the kubelet would have restarted nothing.
        if result != WorkResult::ResidentLost {
            self.count_liveness(ticket, health);
        }
        if can_latch && health == Health::Healthy && !self.is_delayed(now) {
            self.set_latch(ticket.request, now);
        }
    }

    /// The app has passed the check that ends its boot. Only a reset clears the latch again.
    fn set_latch(&mut self, request: Request, now: MonotonicMs) {
        self.run.latched_at.get_or_insert(now);
        self.run.startup_command_passed |= request == Request::by_command(Probe::Startup);
    }

    fn count_liveness(&mut self, ticket: Ticket, health: Health) {
        // Behind a proxy that hides the kubelet, a dead release must still turn unready. So other
        // callers count until the kubelet has been seen.
        let is_other = ticket.request.sender == Sender::Other && self.run.has_seen_kubelet;
        if is_other || !self.counts_failures_of(ticket.request) {
            return;
        }
        let failures = self.run.liveness_failures;
        self.run.liveness_failures = match health {
            Health::Healthy => 0,
            Health::Unhealthy if !self.is_within_startup_period(ticket.issued_at) => {
                failures.saturating_add(1)
            }
            _ => failures,
        };
    }

    /// Once the latch is set only a change matters, so a look that finds none leaves nothing to save.
    fn record_progress(&mut self, fingerprint: Option<u64>, now: MonotonicMs) {
        let is_change = fingerprint.is_some_and(|seen| !self.run.shows_progress(seen));
        if !self.is_latched() || (is_change && self.policy.holds.progress) {
            let age_ms = self.age_ms(now);
            self.run.progress.record(fingerprint, age_ms);
        }
    }

    /// A boot whose checks can't be run will never end, so `max_hold` bounds its protection too.
    fn follow_resident_in_boot(&mut self, result: WorkResult, now: MonotonicMs) {
        let lost = Failing::since(self.age_ms(now), Some(Hold::ResidentLost));
        match result {
            WorkResult::ResidentLost => _ = self.run.failing.get_or_insert(lost),
            // Once the boot is overdue, `failing` times the hold on liveness. Liveness may need the resident
            // although this check does not, so the timer keeps running.
            _ if self.is_boot_overdue(now) => {}
            _ => _ = self.run.failing.take_if(|failing| failing.hold == lost.hold),
        }
    }
}

/// The rules.
impl Gate {
    /// Decides without any work if it can, and otherwise asks for the probe's checks.
    fn next_step(&self, request: Request, now: MonotonicMs) -> Step {
        let Request { probe, has_command, .. } = request;
        if let Some(ruling @ (_, rule)) = self.overrule(probe, now)
            && !self.runs_checks_despite(rule, request, now)
        {
            return self.decide(request, ruling, Health::Unknown, now);
        }
        let run = |work| Step::Do(self.ticket(request, work, now));
        let has_startup_checks = self.source(Probe::Startup) == Source::Checks(Probe::Startup);
        if probe == Probe::Readiness && has_startup_checks && !self.is_latched() {
            return run(Work::Checks(Probe::Startup));
        }
        let ruling = match self.source(probe) {
            _ if has_command => return run(Work::Command),
            Source::Checks(_) => return run(Work::Checks(probe)),
            Source::Command => match self.run.last_passed.readiness {
                Some(true) if self.is_latched() => (Status::Pass, Rule::LastCommand),
                Some(false) => (Status::Fail, Rule::LastCommand),
                _ => (Status::Fail, Rule::AwaitingCommand),
            },
            Source::LivenessFailures(threshold) => self.readiness_by_liveness(threshold),
            Source::None => (Status::Warn, Rule::NotConfigured),
            // We can't ask the app. Failing liveness or startup may restart a healthy app, and
            // passing startup or readiness may send it traffic too early. So liveness passes and
            // readiness fails. Startup fails where there is a state folder, because inject has then
            // given that probe many attempts.
            source @ (Source::Unknown | Source::Unavailable) => match (probe, source) {
                (Probe::Liveness, _) | (Probe::Startup, Source::Unknown) => {
                    (Status::Warn, Rule::UnknownChecks)
                }
                _ => (Status::Fail, Rule::UnknownChecks),
            },
        };
        self.decide(request, ruling, Health::Unknown, now)
    }

    /// Whether a probe's checks are needed although this rule will give the answer.
    fn runs_checks_despite(&self, rule: Rule, request: Request, now: MonotonicMs) -> bool {
        // With no startup check, only the liveness probe's own check can set the latch.
        let sets_the_latch = self.source(Probe::Startup) == Source::None;
        self.counts_failures_of(request)
            || match rule {
                // The app's own command runs as often as it would without us.
                Rule::Draining => request.has_command,
                // We can run checks in the background for the controller, but not the caller's command.
                Rule::Starting => sets_the_latch || (request.has_command && self.reports_boot(now)),
                Rule::StartupDeadline | Rule::Stalled => sets_the_latch && request.has_command,
                _ => false,
            }
    }

    /// The answer that stands whatever the probe's checks say, if there is one.
    fn overrule(&self, probe: Probe, now: MonotonicMs) -> Option<Ruling> {
        match probe {
            Probe::Liveness => self.overrule_liveness(now),
            Probe::Readiness if self.drain_at(now).is_some() => {
                Some((Status::Fail, Rule::Draining))
            }
            Probe::Startup if self.pause_at(now).is_some() && self.readiness_guards_boot() => {
                Some((Status::Warn, Rule::Paused))
            }
            // A restarted kubelet runs the startup probe again, and must not kill an app that is
            // merely busy.
            Probe::Startup if self.has_started() => Some((Status::Pass, Rule::Latched)),
            _ if self.is_delayed(now) => Some((Status::Fail, Rule::StartupDelay)),
            _ => None,
        }
    }

    /// Rows 1 to 3 of `/livez`, which need no check. Row 3 is the latch at work: until it is set, liveness
    /// gets a warning, which the kubelet takes for a pass.
    fn overrule_liveness(&self, now: MonotonicMs) -> Option<Ruling> {
        let limits = self.policy.limits;
        // An app that has finished its boot stands still, and can't say so until the delay is over.
        let still_for = self.run.progress.seen_still_since(self.policy.startup.delay);
        let has_stalled = limits.stall_timeout.is_some_and(|limit| still_for >= limit);
        let missed = if self.has_outlived(limits.startup_deadline, now) {
            Some(Rule::StartupDeadline)
        } else {
            has_stalled.then_some(Rule::Stalled)
        };
        if self.pause_at(now).is_some() {
            Some((Status::Warn, Rule::Paused))
        } else if self.is_latched() {
            None
        } else if let Some(missed) = missed {
            // Without the startup checks we can't tell whether the app is still booting.
            let lacks_checks =
                matches!(self.source(Probe::Startup), Source::Unknown | Source::Unavailable);
            (!lacks_checks).then_some((Status::Fail, missed))
        } else if self.is_boot_overdue(now) || self.has_given_up_on_resident(now) {
            None
        } else {
            Some((Status::Warn, Rule::Starting))
        }
    }

    /// `/livez`, once its checks or the work of a hold have been done.
    fn judge_liveness(&mut self, ticket: Ticket, result: WorkResult, now: MonotonicMs) -> Step {
        let health = Health::of(ticket, result);
        let ruling = match (self.overrule_liveness(now), health) {
            (Some(ruling), _) => ruling,
            (None, Health::Healthy) => {
                (self.run.last_passed.liveness, self.run.failing) = (Some(true), None);
                (Status::Pass, Rule::Checks)
            }
            // The kubelet discards a probe that gives no result (`doProbe` in
            // pkg/kubelet/prober/worker.go), but we have to answer. To repeat an earlier failure
            // would count it twice towards the threshold.
            (None, Health::Unknown) => (Status::Warn, Rule::Checks),
            (None, Health::Unhealthy) if self.is_within_startup_period(ticket.issued_at) => {
                (Status::Warn, Rule::StartupPeriod)
            }
            (None, Health::Unhealthy) => {
                self.run.last_passed.liveness = Some(false);
                match self.try_holds(ticket.work, result, now) {
                    Continue(work) => return Step::Do(Ticket { work, ..ticket }),
                    Break(ruling) => ruling,
                }
            }
        };
        self.run.idleness.has_failed |= self.is_idle()
            && !self.policy.holds.observe
            && matches!(ruling, (_, Rule::IdleBoot | Rule::HoldRanOut));
        self.decide(ticket.request, ruling, health, now)
    }

    /// `/readyz` or `/startupz`, once its checks have been run.
    fn judge_for_traffic(&mut self, probe: Probe, health: Health, now: MonotonicMs) -> Ruling {
        let overruled = match self.overrule(probe, now) {
            // This very result has set the latch, so the answer shows its checks.
            Some((_, Rule::Latched)) if health == Health::Healthy => None,
            // The result is still kept, for when the drain ends.
            drain @ Some((_, Rule::Draining)) => drain,
            Some(ruling) => return ruling,
            None => None,
        };
        let last_passed = &mut self.run.last_passed[probe];
        if health != Health::Unknown {
            *last_passed = Some(health == Health::Healthy);
        }
        let status = match health {
            Health::Healthy => Status::Pass,
            // The kubelet would discard this probe, and the pod would stay as ready as it was.
            Health::Unknown if probe == Probe::Readiness && *last_passed == Some(true) => {
                Status::Warn
            }
            Health::Unknown | Health::Unhealthy => Status::Fail,
        };
        overruled.unwrap_or((status, Rule::Checks))
    }

    fn readiness_by_liveness(&self, threshold: u32) -> Ruling {
        let failures = self.run.liveness_failures;
        if self.policy.startup.is_command && !self.is_latched() {
            (Status::Fail, Rule::Starting)
        } else if failures >= threshold {
            (Status::Fail, Rule::LivenessFailures)
        } else {
            (Status::Pass, Rule::LivenessFailures)
        }
    }

    /// Completes a ruling with the work that should begin in the background. `liveness` is what the
    /// liveness checks have just found, if this probe has run them.
    fn decide(
        &self,
        request: Request,
        (status, rule): Ruling,
        liveness: Health,
        now: MonotonicMs,
    ) -> Step {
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
            && !self.has_outlived(self.policy.limits.enforce_after, now);
        let verifies_dependencies =
            (request.probe, status) == (Probe::Liveness, Status::Pass) && self.needs_verification();
        let is_alive = (liveness != Health::Unknown).then_some(liveness == Health::Healthy);
        // A failure that counts has been reported already, by the call that asks for a hold.
        let has_failed = liveness == Health::Unhealthy && rule != Rule::Starting;
        let reports_boot =
            request.probe != Probe::Readiness && !has_failed && self.reports_boot(now);
        let follow = |work| self.ticket(Request::by_checks(Probe::Startup), work, now);
        let background = [
            (checks_startup && is_booting).then(|| follow(Work::Checks(Probe::Startup))),
            looks_at_progress.then(|| follow(Work::Progress)),
            looks_at_activity.then(|| follow(Work::Activity)),
            verifies_dependencies.then(|| follow(Work::VerifyDependencies)),
            reports_boot.then(|| follow(Work::ReportBoot { is_alive })),
        ];
        let is_observed =
            self.policy.holds.observe && request.probe == Probe::Liveness && status == Status::Fail;
        let status = if is_observed { Status::Warn } else { status };
        Step::Answer(Decision { status, rule, is_observed, background })
    }

    fn ticket(&self, request: Request, work: Work, now: MonotonicMs) -> Ticket {
        Ticket { request, work, run: self.run.number, issued_at: now }
    }
}

/// Questions about the state.
impl Gate {
    pub fn run(&self) -> &Run {
        &self.run
    }

    pub fn is_latched(&self) -> bool {
        self.run.latched_at.is_some()
    }

    pub fn pause_at(&self, now: MonotonicMs) -> Option<&Override> {
        self.pause.as_ref().filter(|active| now < active.until)
    }

    pub fn drain_at(&self, now: MonotonicMs) -> Option<&Override> {
        self.drain.as_ref().filter(|active| now < active.until)
    }

    /// The time since the run began, less the time paused.
    pub fn age(&self, now: MonotonicMs) -> Duration {
        Duration::from_millis(self.age_ms(now))
    }

    /// How long since progress was last seen to move, less the time paused.
    pub fn quiet_for(&self, now: MonotonicMs) -> Duration {
        self.age(now).saturating_sub(Duration::from_millis(self.run.progress.changed_at_ms))
    }

    /// What answers this probe when it brings no command.
    pub fn source(&self, probe: Probe) -> Source {
        let follows_readiness = match probe {
            Probe::Startup => self.policy.latch_on == LatchOn::Ready,
            Probe::Readiness => true,
            Probe::Liveness => false,
        };
        let is_replaced = follows_readiness && self.run.readiness_is_command;
        match self.policy.sources[probe] {
            Source::Checks(Probe::Liveness) | Source::None if is_replaced => Source::Command,
            source => source,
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
            // that we don't redirect.
            (Work::Command, Probe::Readiness) => startup != Source::Checks(Probe::Startup),
            (Work::Command, Probe::Liveness) => startup == Source::None,
            _ => false,
        };
        stands_for_startup && self.is_current(ticket)
    }

    /// Whether this is a liveness probe that readiness goes by. Without us, the kubelet would send
    /// none until the startup checks had passed.
    fn counts_failures_of(&self, Request { probe, has_command, .. }: Request) -> bool {
        probe == Probe::Liveness
            && (has_command || matches!(self.source(probe), Source::Checks(_)))
            && matches!(self.source(Probe::Readiness), Source::LivenessFailures(_))
            && (self.is_latched() || self.source(Probe::Startup) != Source::Checks(Probe::Startup))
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
        is_ours && !self.policy.startup.is_command
    }

    /// Whether the controller may be waiting to hear how a restart has gone. It sees for itself when the
    /// pod is Ready, and once `max_hold` has passed it holds nobody any more.
    fn reports_boot(&self, now: MonotonicMs) -> bool {
        self.policy.holds.peers
            && self.run.number > 1
            && !(self.is_latched() && self.run.last_passed.readiness == Some(true))
            && !self.has_outlived(self.policy.holds.max, now)
    }

    fn has_started(&self) -> bool {
        self.is_latched() && (self.run.startup_command_passed || !self.policy.startup.is_command)
    }

    fn is_delayed(&self, now: MonotonicMs) -> bool {
        !self.is_latched() && now.since(self.run.started_at) < self.policy.startup.delay
    }

    fn is_within_startup_period(&self, now: MonotonicMs) -> bool {
        let Some(latched_at) = self.run.latched_at else { return false };
        self.run.last_passed.liveness.is_none()
            && now.since(latched_at) < self.policy.startup.period
    }

    fn is_booting(&self, now: MonotonicMs) -> bool {
        !self.is_latched() && self.pause_at(now).is_none()
    }

    /// The limit on idleness, if it applies to this boot. An app may really sleep through its boot,
    /// so the one that follows a restart for idleness gets its whole time.
    fn idle_limit(&self) -> Option<Duration> {
        let applies = !self.is_latched() && !self.run.idleness.is_second_try;
        if applies { self.policy.limits.enforce_if_idle } else { None }
    }

    fn is_idle(&self) -> bool {
        self.idle_limit().is_some_and(|limit| self.run.idleness.duration() >= limit)
    }

    /// Whether the boot has lost its protection from liveness.
    fn is_boot_overdue(&self, now: MonotonicMs) -> bool {
        let Limits { enforce_after, enforce_if_blind, .. } = self.policy.limits;
        self.has_outlived(enforce_after, now)
            || enforce_if_blind.is_some_and(|limit| self.blind_for(now) >= limit)
            || self.is_idle()
    }

    /// How long since the progress could last be read.
    fn blind_for(&self, now: MonotonicMs) -> Duration {
        self.age(now).saturating_sub(Duration::from_millis(self.run.progress.looked_at_ms))
    }

    fn has_outlived(&self, limit: Option<Duration>, now: MonotonicMs) -> bool {
        limit.is_some_and(|limit| self.age(now) >= limit)
    }

    fn suspects_stall(&self, now: MonotonicMs) -> bool {
        self.is_booting(now)
            && self.policy.limits.stall_timeout.is_some_and(|limit| self.quiet_for(now) >= limit)
    }

    fn is_current(&self, ticket: Ticket) -> bool {
        ticket.run == self.run.number
    }

    fn age_ms(&self, now: MonotonicMs) -> u64 {
        now.ms_since(self.run.started_at).saturating_sub(self.paused_ms_at(now))
    }

    fn paused_ms_at(&self, now: MonotonicMs) -> u64 {
        let overlap = |active: &Override| {
            now.min(active.until).ms_since(active.since.max(self.run.started_at))
        };
        self.run.paused_ms.saturating_add(self.pause.as_ref().map_or(0, overlap))
    }

    /// For the proof and the simulation, which plant faults.
    #[doc(hidden)]
    pub fn run_mut(&mut self) -> &mut Run {
        &mut self.run
    }
}
