//! Explores the interleavings of events, up to a bound, through the real `begin` and `finish`.
//!
//! Holds are explored one at a time and without drains. The twin simulation mixes them, and covers
//! idle boots, the startup period and the readiness that follows liveness.
//!
//! The invariants are judged against [`Truth`], which counts ticks by itself and shares no code
//! with the gate. For each of them a [`Fault`] is planted, which the search must find.

#![allow(clippy::restriction)]

extern crate readylatch_gate as gate;

pub mod fault;

use std::{
    collections::{HashSet, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use gate::{MonotonicMs, PerProbe, Probe, Status, *};

use self::fault::{Fault, FaultyGate};

const TICKS: u64 = 3;
const LIMIT_TICKS: u64 = 2;
const OVERRIDE_TICKS: u64 = 2;
const MAX_HOLD_TICKS: u64 = 2;
const DELAY_TICKS: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Invariant {
    NoFailureWhileStartingOrPaused,
    NoFailureWithoutAResult,
    NoLatchWithoutAPass,
    AHungLatchedAppFails,
    NoShieldPastALimit,
    NoTrafficBeforeTheStart,
    NoTrafficUnderADrain,
    AHealthyAppPasses,
    NoTrafficToAHungApp,
    NoHoldPastMaxHold,
    NoFailureUnderAHold,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum App {
    Booting,
    Ready,
    Hung,
    /// Its answers break off, so they give no result.
    Garbled,
}

/// Work in flight, with what it will bring.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flight {
    ticket: Ticket,
    result: WorkResult,
    told_of_run: u8,
}

/// What the sidecar has been told, and the time that has passed since.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Truth {
    told_of_run: u8,
    began_at: u64,
    /// A startup check of this run has been seen to pass, after the delay.
    has_started: bool,
    progress_seen: Option<(bool, u64)>,
    /// The first of the liveness failures in a row, where holds are asked for.
    failing_since: Option<u64>,
    /// The first of the checks in a row that found no resident.
    lost_since: Option<u64>,
    /// A bit for each tick that is paused, and the same for a drain.
    overrides: [u32; 2],
}

impl Truth {
    fn is_overridden(&self, kind: OverrideKind, tick: u64) -> bool {
        self.overrides[kind as usize] & (1 << tick) != 0
    }

    fn unpaused_ticks(&self, from: u64, to: u64) -> u64 {
        (from..to).filter(|tick| !self.is_overridden(OverrideKind::Pause, *tick)).count() as u64
    }

    fn has_given_up_on_resident(&self, tick: u64) -> bool {
        self.lost_since.is_some_and(|since| self.unpaused_ticks(since, tick) >= MAX_HOLD_TICKS)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    tick: u64,
    app: App,
    run: u8,
    progress: bool,
    /// The dependency is down, the app is busy, or the controller says to hold: whichever the policy holds for.
    has_excuse: bool,
    is_resident_lost: bool,
    gate: FaultyGate,
    truth: Truth,
    has_hook_run: bool,
    flight: Option<Flight>,
    has_overridden: bool,
}

#[derive(Clone, Copy)]
struct Search {
    policy: Policy,
    /// The probes wrap commands, in place of the sidecar's checks.
    has_commands: bool,
    /// The checks are commands that a resident runs, and it can be lost and come back.
    has_resident: bool,
    fault: Option<Fault>,
}

/// What a probe was told.
struct Answer {
    probe: Probe,
    passes: bool,
    /// Its checks were run just now, and were not in flight.
    is_new: bool,
    /// The resident had been lost for `max_hold` when the probe came.
    had_given_up: bool,
}

impl World {
    fn now(&self) -> MonotonicMs {
        MonotonicMs(self.tick * 1000)
    }

    fn begin_work(&self, mut ticket: Ticket) -> Flight {
        let holds = self.gate.policy.holds;
        let result = match (ticket.work, self.app) {
            (Work::Progress, _) => WorkResult::Progress(Some(self.progress.into())),
            (Work::Facts { .. }, _) => WorkResult::Facts {
                up: (holds.dependency && !self.has_excuse).into(),
                down: (holds.dependency && self.has_excuse).into(),
                progress: holds.progress.then_some(self.progress.into()),
            },
            (Work::Peers, _) => WorkResult::Peers { is_held: self.has_excuse },
            _ if self.is_resident_lost => WorkResult::ResidentLost,
            (_, App::Hung) if self.has_excuse => WorkResult::TimedOutWhileBusy,
            // A standby is live, but never ready.
            _ if self.gate.policy.latch_on == LatchOn::Live
                && ticket.request.probe == Probe::Readiness =>
            {
                WorkResult::Failed
            }
            (_, App::Ready) => WorkResult::Passed,
            (_, App::Garbled) => WorkResult::Inconclusive,
            (_, App::Booting | App::Hung) => WorkResult::Failed,
        };
        // Nothing that is explored here depends on this time, and it would multiply the states.
        ticket.issued_at = MonotonicMs(u64::MAX);
        Flight { ticket, result, told_of_run: self.truth.told_of_run }
    }

    fn deliver_reset(&mut self) {
        self.gate.reset(Some(&self.run.to_string()), self.now());
        if self.truth.told_of_run != self.run {
            let (told_of_run, began_at, overrides) = (self.run, self.tick, self.truth.overrides);
            self.truth = Truth { told_of_run, began_at, overrides, ..Truth::default() };
        }
    }

    fn set_override(&mut self, kind: OverrideKind, ticks: u64) {
        let now = self.now();
        match ticks {
            0 => _ = self.gate.end_override(kind, now),
            _ => self.gate.begin_override(kind, Duration::from_secs(ticks), now),
        }
        let overrides = &mut self.truth.overrides[kind as usize];
        *overrides = *overrides & ((1 << self.tick) - 1) | ((1 << ticks) - 1) << self.tick;
    }
}

impl Search {
    fn begin(&self, world: &mut World, probe: Probe) -> Step {
        let request = if self.has_commands { Request::by_command } else { Request::by_checks };
        world.gate.begin(request(probe), world.now())
    }

    fn has_holds(&self) -> bool {
        let Holds { dependency, progress, busy, peers, .. } = self.policy.holds;
        dependency || progress || busy || peers
    }

    fn is_past_delay(&self, world: &World) -> bool {
        world.tick - world.truth.began_at >= self.policy.startup.delay.as_secs()
    }

    fn land(&self, world: &mut World, Flight { ticket, result, told_of_run }: Flight) -> Step {
        let is_past_delay = self.is_past_delay(world);
        let (truth, tick) = (&mut world.truth, world.tick);
        let (probe, holds) = (ticket.request.probe, self.policy.holds);
        let is_enforced = (truth.has_started || truth.has_given_up_on_resident(tick))
            && !truth.is_overridden(OverrideKind::Pause, tick);
        if told_of_run == truth.told_of_run {
            let follows_boot = !truth.has_started && ticket.work == Work::Checks(Probe::Startup);
            if follows_boot || (is_enforced && probe == Probe::Liveness) {
                let is_lost = result == WorkResult::ResidentLost;
                truth.lost_since = is_lost.then(|| truth.lost_since.unwrap_or(tick));
            }
            match result {
                WorkResult::Progress(Some(seen))
                | WorkResult::Facts { progress: Some(seen), .. }
                    if (!truth.has_started || holds.progress)
                        && truth.progress_seen.is_none_or(|(last, _)| u64::from(last) != seen) =>
                {
                    truth.progress_seen = Some((seen == 1, tick));
                }
                WorkResult::Passed if !ticket.work.is_for_a_hold() => {
                    let shows_start =
                        probe != Probe::Liveness || self.policy.latch_on == LatchOn::Live;
                    truth.has_started |= is_past_delay && shows_start;
                }
                _ => {}
            }
            match result {
                _ if !self.has_holds() || !is_enforced || probe != Probe::Liveness => {}
                _ if ticket.work.is_for_a_hold() => _ = truth.failing_since.get_or_insert(tick),
                WorkResult::Passed => truth.failing_since = None,
                WorkResult::Failed | WorkResult::TimedOutWhileBusy => {
                    truth.failing_since.get_or_insert(tick);
                }
                _ => {}
            }
        }
        world.gate.finish(ticket, result, world.now())
    }

    /// Goes on to the answer with no other event in between.
    fn complete(&self, world: &mut World, mut step: Step) -> Decision {
        loop {
            match step {
                Step::Answer(decision) => return decision,
                Step::Do(ticket) => step = self.land(world, world.begin_work(ticket)),
            }
        }
    }

    /// Makes one state of those that differ only in what no decision and no invariant reads.
    fn forget_the_past(&self, world: &mut World) {
        let run = world.gate.run_mut();
        run.last_passed.startup = None;
        if self.fault != Some(Fault::NoResultRepeatsFailure) {
            run.last_passed.liveness = None;
        }
        if run.latched_at.is_some() && world.truth.has_started {
            run.latched_at = Some(MonotonicMs(0));
            if !self.policy.holds.progress {
                (run.progress, world.truth.progress_seen) = Default::default();
            }
        }
        world.truth.overrides[OverrideKind::Drain as usize] &= u32::MAX << world.tick;
    }

    fn successors(&self, world: &World) -> Vec<World> {
        let mut next = Vec::new();
        let mut step = |is_possible: bool, change: &dyn Fn(&mut World)| {
            if is_possible {
                let mut changed = world.clone();
                change(&mut changed);
                self.forget_the_past(&mut changed);
                next.push(changed);
            }
        };
        let has_stall_limit = self.policy.limits.stall_timeout.is_some();
        step(world.tick < TICKS, &|w| w.tick += 1);
        step(world.app == App::Booting, &|w| w.app = App::Ready);
        step(world.app == App::Ready, &|w| w.app = App::Hung);
        // Holds multiply the states, so their searches leave out drains and garbled answers.
        let holds = self.policy.holds;
        let is_plain = !has_stall_limit && !self.has_holds() && !self.has_resident;
        step(world.app == App::Hung && is_plain, &|w| w.app = App::Garbled);
        step(world.app == App::Hung && self.has_holds(), &|w| w.app = App::Ready);
        step(holds.dependency || holds.busy || holds.peers, &|w| w.has_excuse = !w.has_excuse);
        step(self.has_resident, &|w| w.is_resident_lost = !w.is_resident_lost);
        let may_progress = if holds.progress { App::Hung } else { App::Booting };
        step(has_stall_limit && world.app == may_progress, &|w| w.progress = !w.progress);
        // A restart whose hook leaves its marker, and one whose hook the kubelet loses. Progress
        // multiplies the states, so the search with a stall timeout leaves out some other events.
        for has_hook_run in [true, false] {
            step(world.run == 0 && (has_hook_run || is_plain) && !holds.progress, &|w| {
                (w.run, w.app, w.has_hook_run) = (1, App::Booting, has_hook_run)
            });
        }
        // The hook's call may come late, twice or never.
        step(world.has_hook_run, &World::deliver_reset);
        for probe in Probe::ALL {
            // Any number of probes may come and go while one piece of work is in flight.
            step(true, &|w| {
                let first = self.begin(w, probe);
                self.complete(w, first);
            });
            for index in 0..2 {
                step(world.flight.is_none(), &|w| {
                    let ticket = match self.begin(w, probe) {
                        Step::Do(ticket) => Some(ticket),
                        Step::Answer(decision) => decision.background[index],
                    };
                    let is_explored = |ticket: &Ticket| match has_stall_limit {
                        true => ticket.work == Work::Progress,
                        false => !self.has_holds() || ticket.request.probe == Probe::Liveness,
                    };
                    w.flight = ticket.filter(is_explored).map(|ticket| w.begin_work(ticket));
                });
            }
        }
        if let Some(flight) = world.flight {
            step(true, &|w| {
                w.flight = match self.land(w, flight) {
                    Step::Do(ticket) => Some(w.begin_work(ticket)),
                    Step::Answer(_) => None,
                };
            });
        }
        for kind in [OverrideKind::Pause, OverrideKind::Drain] {
            step(!world.has_overridden && (kind == OverrideKind::Pause || is_plain), &|w| {
                w.has_overridden = true;
                w.set_override(kind, OVERRIDE_TICKS);
            });
            step(world.truth.is_overridden(kind, world.tick), &|w| w.set_override(kind, 0));
            step(world.has_overridden, &|w| _ = w.gate.clear_expired(kind, world.now()));
        }
        next
    }

    /// Judges what each probe would be told now: a new one, and one whose work is in flight.
    fn broken_invariants(&self, world: &World) -> Vec<Invariant> {
        let mut broken = Vec::new();
        let had_given_up = world.truth.has_given_up_on_resident(world.tick);
        for probe in Probe::ALL {
            let mut world = world.clone();
            let first = self.begin(&mut world, probe);
            let passes = self.complete(&mut world, first).status != Status::Fail;
            broken.extend(self.judge(&world, Answer { probe, passes, is_new: true, had_given_up }));
        }
        if let Some(flight) = world.flight {
            let mut world = world.clone();
            let next = self.land(&mut world, flight);
            let passes = self.complete(&mut world, next).status != Status::Fail;
            let probe = flight.ticket.request.probe;
            broken
                .extend(self.judge(&world, Answer { probe, passes, is_new: false, had_given_up }));
        }
        broken
    }

    fn judge(&self, world: &World, answer: Answer) -> Vec<Invariant> {
        use Invariant::*;
        let Answer { probe, passes, is_new, had_given_up } = answer;
        // Without the resident, no check sees the app.
        let (is_lost, is_new) =
            (is_new && world.is_resident_lost, is_new && !world.is_resident_lost);
        let World { gate, truth, app, tick, .. } = world;
        let (limits, app) = (self.policy.limits, *app);
        let [is_paused, is_drained] =
            [OverrideKind::Pause, OverrideKind::Drain].map(|kind| truth.is_overridden(kind, *tick));
        let counted_from = truth
            .progress_seen
            .filter(|_| limits.stall_timeout.is_some())
            .map_or(truth.began_at, |(_, at)| at);
        let is_past_limit = !truth.has_started
            && Limits { enforce_if_idle: None, ..limits } != Limits::default()
            && truth.unpaused_ticks(counted_from, *tick) >= LIMIT_TICKS;
        let is_starting = !truth.has_started && !is_past_limit && !had_given_up;
        let has_readiness_probe = self.policy.sources.readiness != Source::None;
        let is_healthy = is_new && app == App::Ready && self.is_past_delay(world);
        let is_within = |ticks, since| truth.unpaused_ticks(since, *tick) < ticks;
        let is_recovering = truth.progress_seen.is_some_and(|(_, at)| is_within(LIMIT_TICKS, at));
        let has_reason = world.has_excuse || (self.policy.holds.progress && is_recovering);
        let has_time = truth.failing_since.is_some_and(|since| is_within(MAX_HOLD_TICKS, since));
        let observes = self.policy.holds.observe;
        let is_hung = is_new && app == App::Hung;
        let is_judged_hung = is_hung && truth.has_started && !is_paused && !observes;
        let mut rules = vec![(NoLatchWithoutAPass, gate.is_latched() && !truth.has_started)];
        rules.extend(match probe {
            Probe::Liveness => vec![
                (NoFailureWhileStartingOrPaused, (is_paused || is_starting) && !passes),
                (
                    NoFailureWithoutAResult,
                    is_new && app == App::Garbled && !is_past_limit && !passes,
                ),
                (AHealthyAppPasses, is_healthy && !is_past_limit && !passes),
                (AHungLatchedAppFails, is_judged_hung && !has_reason && passes),
                (NoFailureUnderAHold, is_lost && !had_given_up && !passes),
                (NoHoldPastMaxHold, is_lost && had_given_up && !is_paused && passes),
                (NoHoldPastMaxHold, is_judged_hung && has_reason && !has_time && passes),
                (
                    NoFailureUnderAHold,
                    (observes || is_judged_hung && has_reason && has_time) && !passes,
                ),
                (
                    NoShieldPastALimit,
                    is_new
                        && app == App::Booting
                        && is_past_limit
                        && !is_paused
                        && !observes
                        && passes,
                ),
            ],
            Probe::Readiness => vec![
                (NoTrafficBeforeTheStart, !truth.has_started && passes),
                (NoTrafficUnderADrain, is_drained && passes),
                (NoTrafficToAHungApp, is_hung && has_readiness_probe && passes),
                (
                    AHealthyAppPasses,
                    is_healthy && !is_drained && self.policy.latch_on == LatchOn::Ready && !passes,
                ),
            ],
            // With no readiness probe, a container that has started is ready.
            Probe::Startup => vec![
                (
                    NoTrafficBeforeTheStart,
                    !(truth.has_started || is_paused && has_readiness_probe) && passes,
                ),
                (AHealthyAppPasses, is_healthy && !passes),
            ],
        });
        rules.into_iter().filter_map(|(rule, is_broken)| is_broken.then_some(rule)).collect()
    }

    /// The number of states, or the first broken invariant that `counts`.
    fn explore(&self, counts: impl Fn(Invariant) -> bool) -> Result<usize, Invariant> {
        let mut pending = VecDeque::from([World {
            tick: 0,
            app: App::Booting,
            run: 0,
            progress: false,
            has_excuse: false,
            is_resident_lost: false,
            gate: FaultyGate::new(self.policy, self.fault),
            truth: Truth::default(),
            has_hook_run: false,
            flight: None,
            has_overridden: false,
        }]);
        let (mut seen, mut saved) = (HashSet::new(), HashSet::new());
        while let Some(world) = pending.pop_front() {
            if let Some(rule) =
                self.broken_invariants(&world).into_iter().find(|rule| counts(*rule))
            {
                return Err(rule);
            }
            // Saving loses nothing, so a restart of the sidecar is no event of its own. A change
            // that had not reached the disk is like one that never came.
            if saved.insert(hash(&world.gate)) {
                assert_eq!(world.gate.saved_and_loaded(), world.gate);
            }
            pending
                .extend(self.successors(&world).into_iter().filter(|next| seen.insert(hash(next))));
        }
        Ok(seen.len())
    }
}

fn hash(value: &impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

const LIMIT: Option<Duration> = Some(Duration::from_secs(LIMIT_TICKS));

/// Three probes, each with checks of its own.
fn with_limits(limits: Limits) -> Search {
    let policy = Policy { limits, sources: PerProbe::from_fn(Source::Checks), ..Policy::default() };
    Search { policy, has_commands: false, has_resident: false, fault: None }
}

fn with_enforce_after() -> Search {
    with_limits(Limits { enforce_after: LIMIT, ..Limits::default() })
}

fn with_a_deadline_and_a_delay() -> Search {
    let mut search = with_limits(Limits { startup_deadline: LIMIT, ..Limits::default() });
    search.policy.startup.delay = Duration::from_secs(DELAY_TICKS);
    search
}

fn with_no_readiness_probe() -> Search {
    let mut search = with_limits(Limits::default());
    search.policy.sources.readiness = Source::None;
    search
}

fn with_holds(holds: Holds) -> Search {
    let mut search = with_limits(Limits {
        stall_timeout: LIMIT.filter(|_| holds.progress),
        ..Limits::default()
    });
    search.policy.holds = Holds { max: Some(Duration::from_secs(MAX_HOLD_TICKS)), ..holds };
    search
}

fn with_a_dependency() -> Search {
    with_holds(Holds { dependency: true, ..Holds::default() })
}

fn with_peers() -> Search {
    with_holds(Holds { peers: true, ..Holds::default() })
}

fn with_a_resident() -> Search {
    Search { has_resident: true, ..with_holds(Holds::default()) }
}

fn prove(search: Search) {
    let states = search.explore(|_| true).unwrap();
    println!("{states} states");
    assert!(states > 10_000, "the search has lost most of its steps");
}

#[test]
fn the_invariants_hold_with_no_limit_and_no_readiness_probe() {
    prove(with_no_readiness_probe());
}

#[test]
fn the_invariants_hold_with_enforce_after() {
    prove(with_enforce_after());
}

#[test]
fn the_invariants_hold_with_a_deadline_and_a_delay() {
    prove(with_a_deadline_and_a_delay());
}

#[test]
fn the_invariants_hold_with_a_stall_timeout() {
    prove(with_limits(Limits { stall_timeout: LIMIT, ..Limits::default() }));
}

#[test]
fn the_invariants_hold_for_wrapped_commands() {
    let mut search = Search { has_commands: true, ..with_enforce_after() };
    search.policy.sources =
        PerProbe { startup: Source::Command, readiness: Source::Command, liveness: Source::None };
    prove(search);
}

#[test]
fn the_invariants_hold_with_each_hold() {
    prove(with_a_dependency());
    prove(with_holds(Holds { busy: true, ..Holds::default() }));
    prove(with_holds(Holds { progress: true, ..Holds::default() }));
}

#[test]
fn the_invariants_hold_with_the_hold_on_peers() {
    prove(with_peers());
}

#[test]
fn the_invariants_hold_with_a_resident_that_can_be_lost() {
    prove(with_a_resident());
}

#[test]
fn the_invariants_hold_for_an_observed_app_and_for_a_standby() {
    let (mut observed, mut standby) = (with_enforce_after(), with_enforce_after());
    observed.policy.holds.observe = true;
    standby.policy.latch_on = LatchOn::Live;
    standby.policy.sources.startup = Source::Checks(Probe::Liveness);
    prove(observed);
    prove(standby);
}

#[test]
fn the_search_finds_each_fault_that_is_planted_in_the_gate() {
    use Fault::*;
    use Invariant::*;
    for (search, fault, invariant) in [
        (with_enforce_after(), LateResultCounts, NoFailureWhileStartingOrPaused),
        (with_enforce_after(), NoResultRepeatsFailure, NoFailureWithoutAResult),
        (with_enforce_after(), LatePassLatches, NoLatchWithoutAPass),
        (with_enforce_after(), DuplicateResetsAgain, AHungLatchedAppFails),
        (with_enforce_after(), DuplicateResetsAgain, NoShieldPastALimit),
        (with_enforce_after(), PauseNeverEnds, AHungLatchedAppFails),
        (with_enforce_after(), LateResultOutranksDrain, NoTrafficUnderADrain),
        (with_no_readiness_probe(), PausePassesEveryStartup, NoTrafficBeforeTheStart),
        (with_a_deadline_and_a_delay(), StartupDelayIgnored, NoTrafficBeforeTheStart),
        (with_a_deadline_and_a_delay(), DuplicateResetsAgain, AHealthyAppPasses),
        (with_a_dependency(), HoldNeedsNoCause, AHungLatchedAppFails),
        (with_a_dependency(), HoldNeverEnds, NoHoldPastMaxHold),
        (with_a_dependency(), PassKeepsHoldTimer, NoFailureUnderAHold),
        (with_peers(), HoldNeedsNoCause, AHungLatchedAppFails),
        (with_peers(), HoldNeverEnds, NoHoldPastMaxHold),
        (with_a_resident(), HoldNeverEnds, NoHoldPastMaxHold),
        (with_a_resident(), PassKeepsHoldTimer, NoFailureUnderAHold),
    ] {
        let search = Search { fault: Some(fault), ..search };
        assert_eq!(search.explore(|broken| broken == invariant), Err(invariant), "{fault:?}");
    }
}
