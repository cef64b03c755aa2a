//! Explores every interleaving of events, up to a bound, over the real gate.
//!
//! The invariants are judged against [`Truth`], which counts ticks by itself and shares no code
//! with the gate. Each invariant has a planted bug that the search must find.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use super::*;

const TICKS: u64 = 4;
const LIMIT_TICKS: u64 = 2;
const PAUSE_TICKS: u64 = 2;
const APP_RESTARTS: u8 = 2;
const PAUSES: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Invariant {
    NoFailureWhileStarting,
    NoLatchFromAnOldGeneration,
    AHungLatchedAppFails,
    NoShieldPastALimit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Bug {
    LateLivenessCounts,
    LatePassLatches,
    DuplicateResetsAgain,
    SidecarRestartForgetsTimers,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum App {
    Booting,
    Ready,
    Hung,
}

/// A check in flight, with the result that it will bring.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flight {
    generation: u64,
    told_of_run: u8,
    passes: bool,
}

/// What the sidecar has been told, and the time that has passed since.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Truth {
    told_of_run: u8,
    began_at: u64,
    was_ready: bool,
    progress_seen: Option<(bool, u64)>,
    /// A bit for each tick that is paused.
    paused: u32,
}

impl Truth {
    fn unpaused_ticks(&self, from: u64, to: u64) -> u64 {
        (from..to).filter(|tick| self.paused & (1 << tick) == 0).count() as u64
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    tick: u64,
    app: App,
    run: u8,
    progress: bool,
    gate: Gate,
    truth: Truth,
    has_hook_run: bool,
    startup: Option<Flight>,
    liveness: Option<Flight>,
    pauses: u8,
}

struct Search {
    limits: Limits,
    bug: Option<Bug>,
}

impl World {
    fn now(&self) -> Moment {
        Moment(self.tick * 1000)
    }

    fn begin_check(&self) -> Option<Flight> {
        Some(Flight {
            generation: self.gate.generation(),
            told_of_run: self.truth.told_of_run,
            passes: self.app == App::Ready,
        })
    }

    fn deliver_reset(&mut self, bug: Option<Bug>) {
        let name = self.run.to_string();
        self.gate.reset(
            Some(name.as_str()).filter(|_| bug != Some(Bug::DuplicateResetsAgain)),
            self.now(),
        );
        if self.truth.told_of_run != self.run {
            self.truth = Truth {
                told_of_run: self.run,
                began_at: self.tick,
                paused: self.truth.paused,
                ..Truth::default()
            };
        }
    }

    fn look_at_progress(&mut self) {
        self.gate.look_at_progress(self.gate.generation(), Some(self.progress.into()), self.now());
        if !self.truth.was_ready
            && self.truth.progress_seen.is_none_or(|(seen, _)| seen != self.progress)
        {
            self.truth.progress_seen = Some((self.progress, self.tick));
        }
    }

    /// A change that had not reached the disk is like one that never came, which other steps cover.
    fn crash_sidecar(&mut self, bug: Option<Bug>) {
        self.gate = serde_json::from_str(&serde_json::to_string(&self.gate).unwrap()).unwrap();
        if bug == Some(Bug::SidecarRestartForgetsTimers) {
            self.gate.started_at = self.now();
        }
        if self.has_hook_run {
            self.deliver_reset(bug);
        }
    }

    fn set_pause(&mut self, ticks: u64) {
        match ticks {
            0 => _ = self.gate.release(HoldKind::Pause, self.now()),
            _ => self.gate.hold(HoldKind::Pause, Duration::from_secs(ticks), None, self.now()),
        }
        self.truth.paused =
            self.truth.paused & ((1 << self.tick) - 1) | ((1 << ticks) - 1) << self.tick;
    }
}

impl Search {
    fn successors(&self, world: &World) -> Vec<World> {
        let mut next = Vec::new();
        let mut step = |is_possible: bool, change: &dyn Fn(&mut World)| {
            if is_possible {
                let mut changed = world.clone();
                change(&mut changed);
                next.push(changed);
            }
        };
        let has_stall_limit = self.limits.stall_timeout.is_some();
        // Progress multiplies the states, so that search gets one restart fewer.
        let restarts = APP_RESTARTS - u8::from(has_stall_limit);
        step(world.tick < TICKS, &|w| w.tick += 1);
        step(world.app == App::Booting, &|w| w.app = App::Ready);
        step(world.app != App::Hung, &|w| w.app = App::Hung);
        step(has_stall_limit && world.app == App::Booting, &|w| w.progress = !w.progress);
        step(has_stall_limit, &World::look_at_progress);
        // A restart whose hook leaves its marker, and one whose hook the kubelet loses.
        for has_hook_run in [true, false] {
            step(world.run < restarts, &|w| {
                (w.run, w.app, w.has_hook_run) = (w.run + 1, App::Booting, has_hook_run);
            });
        }
        // The hook's call may come late, twice or never.
        step(world.has_hook_run, &|w| w.deliver_reset(self.bug));
        step(world.startup.is_none() && !world.gate.is_latched(), &|w| {
            w.startup = w.begin_check().filter(|f| f.passes)
        });
        step(world.startup.is_some(), &|w| {
            let flight = w.startup.take().unwrap();
            let generation = if self.bug == Some(Bug::LatePassLatches) {
                w.gate.generation()
            } else {
                flight.generation
            };
            w.gate.latch(generation, w.now());
            w.truth.was_ready |= flight.told_of_run == w.truth.told_of_run;
        });
        step(world.startup.is_some(), &|w| w.startup = None);
        let is_enforced = world.gate.liveness(&self.limits, world.now()) == Liveness::Enforced;
        step(world.liveness.is_none() && is_enforced, &|w| {
            w.liveness = w.begin_check().filter(|f| !f.passes)
        });
        step(world.liveness.is_some(), &|w| w.liveness = None);
        step(world.pauses < PAUSES, &|w| {
            w.pauses += 1;
            w.set_pause(PAUSE_TICKS);
        });
        step(world.gate.pause_at(world.now()).is_some(), &|w| w.set_pause(0));
        step(world.pauses > 0, &|w| _ = w.gate.clear_expired(HoldKind::Pause, w.now()));
        // Checks stay in flight, as an exec probe's would.
        step(true, &|w| w.crash_sidecar(self.bug));
        next
    }

    /// Judges what `/livez` would answer now: to a new probe, and to one whose check is in flight.
    fn broken_invariant(&self, world: &World) -> Option<Invariant> {
        let (mut world, limits) = (world.clone(), &self.limits);
        if world.gate.suspects_stall(limits, world.now()) {
            world.look_at_progress();
        }
        let World { gate, truth, app, tick, .. } = &world;
        let fails = |row, passes: bool| {
            matches!(row, Liveness::DeadlinePassed | Liveness::Stalled)
                || (row == Liveness::Enforced && !passes)
        };
        let new_probe_fails = fails(gate.liveness(limits, world.now()), *app == App::Ready);
        let late_probe_fails = world.liveness.is_some_and(|flight| {
            let row = gate.liveness_after_check(flight.generation, limits, world.now());
            fails(
                if self.bug == Some(Bug::LateLivenessCounts) { Liveness::Enforced } else { row },
                flight.passes,
            )
        });
        let is_paused = truth.paused & (1 << tick) != 0;
        let counted_from = truth
            .progress_seen
            .filter(|_| limits.stall_timeout.is_some())
            .map_or(truth.began_at, |(_, at)| at);
        let limit_has_run_out =
            !limits.is_unbounded() && truth.unpaused_ticks(counted_from, *tick) >= LIMIT_TICKS;
        let is_starting = *app == App::Booting && truth.told_of_run == world.run;
        [
            (Invariant::NoLatchFromAnOldGeneration, is_starting && gate.is_latched()),
            (
                Invariant::NoFailureWhileStarting,
                (is_paused || is_starting && !limit_has_run_out)
                    && (new_probe_fails || late_probe_fails),
            ),
            (
                Invariant::AHungLatchedAppFails,
                *app == App::Hung && truth.was_ready && !is_paused && !new_probe_fails,
            ),
            (
                Invariant::NoShieldPastALimit,
                *app != App::Ready && limit_has_run_out && !is_paused && !new_probe_fails,
            ),
        ]
        .into_iter()
        .find_map(|(invariant, is_broken)| is_broken.then_some(invariant))
    }

    /// The number of states, or the first broken invariant that `counts`.
    fn explore(&self, counts: impl Fn(Invariant) -> bool) -> Result<usize, Invariant> {
        let (gate, truth) = (Gate::new(Moment(0)), Truth::default());
        let mut pending = VecDeque::from([World {
            tick: 0,
            app: App::Booting,
            run: 0,
            progress: false,
            gate,
            truth,
            has_hook_run: false,
            startup: None,
            liveness: None,
            pauses: 0,
        }]);
        let mut seen = HashSet::new();
        while let Some(world) = pending.pop_front() {
            if let Some(invariant) =
                self.broken_invariant(&world).filter(|invariant| counts(*invariant))
            {
                return Err(invariant);
            }
            let is_new = |world: &World| {
                seen.insert(BuildHasherDefault::<DefaultHasher>::default().hash_one(world))
            };
            pending.extend(self.successors(&world).into_iter().filter(is_new));
        }
        Ok(seen.len())
    }
}

const LIMIT: Option<Duration> = Some(Duration::from_secs(LIMIT_TICKS));

fn prove(limits: Limits) {
    let states = Search { limits, bug: None }.explore(|_| true).unwrap();
    println!("{states} states");
    assert!(states > 10_000, "the search has lost most of its steps");
}

#[test]
fn the_invariants_hold_with_no_limit() {
    prove(Limits::default());
}

#[test]
fn the_invariants_hold_with_enforce_after() {
    prove(Limits { enforce_after: LIMIT, ..Limits::default() });
}

#[test]
fn the_invariants_hold_with_a_deadline() {
    prove(Limits { startup_deadline: LIMIT, ..Limits::default() });
}

#[test]
fn the_invariants_hold_with_a_stall_timeout() {
    prove(Limits { stall_timeout: LIMIT, ..Limits::default() });
}

#[test]
fn the_search_finds_a_planted_bug_for_each_invariant() {
    for (bug, invariant) in [
        (Bug::LateLivenessCounts, Invariant::NoFailureWhileStarting),
        (Bug::LatePassLatches, Invariant::NoLatchFromAnOldGeneration),
        (Bug::DuplicateResetsAgain, Invariant::AHungLatchedAppFails),
        (Bug::SidecarRestartForgetsTimers, Invariant::NoShieldPastALimit),
    ] {
        let search =
            Search { limits: Limits { enforce_after: LIMIT, ..Limits::default() }, bug: Some(bug) };
        assert_eq!(search.explore(|broken| broken == invariant), Err(invariant));
    }
}
