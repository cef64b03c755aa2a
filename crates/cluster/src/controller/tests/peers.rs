//! The hold on peers, with the real gates and the real state machine, beside twins that lack them.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use fastrand::Rng;
use gate::{Gate, Holds, Policy, Request, Rule, Source, StartupProbe, Step, Work, WorkResult};
use inject::Timing;
use model::{MonotonicMs, PerProbe, Probe, Status, peers::Canary};

use self::Readiness::*;
use super::at;
use crate::controller::canary::{Group, ProbeTiming, Replica};

const TROUBLE_AT: u64 = 60;
const MAX_HOLD: u64 = 600;
const DEFAULT_TIMING: Timing = Timing { delay: 0, period: 10, timeout: 1, threshold: 3 };

#[derive(Clone, Debug, PartialEq)]
enum Trouble {
    OneHangs,
    AllHang,
    /// A dependency is down then, and liveness asks it.
    Outage(Range<u64>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Readiness {
    AsksDependency,
    AsksOnlyTheApp,
    /// It passes only while another replica is alive too.
    NeedsAPeer,
    /// The container is Ready whenever it runs.
    NoProbe,
}

/// All times are in seconds.
#[derive(Clone, Debug)]
struct Story {
    seed: u64,
    replicas: usize,
    trouble: Trouble,
    /// After an outage, the dependency is down again then.
    relapse: Range<u64>,
    liveness: Timing,
    boot: u64,
    /// That of a startupProbe that has moved into the gate. The twin has no such probe.
    startup_period: u64,
    /// From the kubelet's SIGTERM until the container has gone.
    stop: u64,
    readiness: Readiness,
    /// With rollouts, scaling, lost calls and restarts of the controller.
    is_disturbed: bool,
    /// The controller is down in each of these spans, and then knows nothing.
    controller_is_down: Vec<Range<u64>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Stopping { until: u64 },
    BackingOff { until: u64 },
}

struct SimPod {
    name: String,
    /// Where in its period each probe falls.
    phase: u64,
    run: u64,
    state: State,
    started: u64,
    back_off: u64,
    is_hung: bool,
    failures: PerProbe<u64>,
    ready_at: Option<u64>,
    is_ready: bool,
    has_served: bool,
    gate: Gate,
    held_since: Option<u64>,
    /// The canary of its last verdict, if that was a hold.
    held_for: Option<Canary>,
}

#[derive(Debug, Default)]
struct Outcome {
    /// When each kill came, and to which pod.
    kills: Vec<(u64, String)>,
    /// For each second, how many replicas were well and Ready, and how many there were.
    ready: Vec<(usize, usize)>,
    longest_hold: u64,
    spared: u64,
}

impl Outcome {
    /// The first second from `from` on at which all but `less` of the replicas are well.
    fn well_at(&self, from: u64, less: usize) -> Option<u64> {
        (from..self.ready.len() as u64)
            .find(|it| matches!(self.ready[*it as usize], (ready, all) if ready + less >= all))
    }
}

impl SimPod {
    fn new(name: String, story: &Story, random: &mut Rng, now: u64) -> Self {
        let holds =
            Holds { peers: true, max: Some(Duration::from_secs(MAX_HOLD)), ..Holds::default() };
        let mut sources = PerProbe::from_fn(Source::Checks);
        if story.readiness == NoProbe {
            sources.readiness = sources.liveness;
        }
        sources.startup = sources.readiness;
        let startup = StartupProbe {
            period: Duration::from_secs(story.startup_period),
            ..StartupProbe::default()
        };
        let mut gate = Gate::new(
            Policy { holds, sources, startup, ..Policy::default() },
            MonotonicMs(1000 * now),
        );
        gate.reset(None, MonotonicMs(1000 * now));
        let (failures, [is_hung, is_ready, has_served]) = Default::default();
        let (phase, state, [ready_at, held_since]) = (random.u64(..60), State::Running, [None; 2]);
        Self {
            name,
            phase,
            run: 0,
            state,
            started: now,
            back_off: 0,
            is_hung,
            failures,
            ready_at,
            is_ready,
            has_served,
            gate,
            held_since,
            held_for: None,
        }
    }

    fn replica(&self) -> Replica<'_> {
        let is_running = !matches!(self.state, State::BackingOff { .. });
        Replica {
            uid: &self.name,
            name: &self.name,
            run: self.run,
            started_at: is_running.then_some(at(self.started)),
            ready_at: self.ready_at.filter(|_| self.is_ready).map(at),
            has_served: self.has_served,
        }
    }

    /// The kubelet's first restart is immediate, and later ones wait from 10 s to 5 minutes.
    fn advance(&mut self, now: u64) {
        if self.state == (State::Stopping { until: now }) {
            (self.state, self.is_ready) = (State::BackingOff { until: now + self.back_off }, false);
            self.back_off = (2 * self.back_off).clamp(10, 300);
        }
        if self.state == (State::BackingOff { until: now }) {
            (self.state, self.run, self.started) = (State::Running, self.run + 1, now);
            (self.is_hung, self.failures, self.ready_at) = Default::default();
            self.gate.reset(None, MonotonicMs(1000 * now));
        }
    }
}

impl Story {
    fn plain(seed: u64, replicas: usize, trouble: Trouble) -> Self {
        Self {
            seed,
            replicas,
            trouble,
            relapse: 0..0,
            liveness: DEFAULT_TIMING,
            boot: 10,
            startup_period: 0,
            stop: 1,
            readiness: [AsksDependency, AsksOnlyTheApp][seed as usize % 2],
            is_disturbed: false,
            controller_is_down: Vec::new(),
        }
    }

    fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let outage =
            Trouble::Outage(TROUBLE_AT..TROUBLE_AT + random.choice([100, 300, 800]).unwrap());
        let liveness = Timing {
            delay: 20,
            period: random.choice([2, 5, 10]).unwrap(),
            threshold: random.choice([1, 3, 3, 5]).unwrap(),
            ..DEFAULT_TIMING
        };
        Self {
            seed,
            replicas: random.choice([1, 2, 2, 3, 4, 5, 10, 30, 100]).unwrap(),
            trouble: random.choice([Trouble::OneHangs, Trouble::AllHang, outage]).unwrap(),
            relapse: 0..0,
            liveness,
            boot: random.u64(1..15),
            stop: random.choice([1, 30]).unwrap(),
            readiness: random.choice([AsksDependency, AsksOnlyTheApp, NoProbe]).unwrap(),
            is_disturbed: random.bool(),
            controller_is_down: Vec::new(),
            startup_period: random.choice([0, 0, 25]).unwrap(),
        }
    }

    fn passes(&self, pod: &SimPod, probe: Probe, now: u64) -> bool {
        let is_asked = probe == Probe::Liveness || self.readiness == AsksDependency;
        let is_cut_off = is_asked
            && matches!(&self.trouble, Trouble::Outage(span) if span.contains(&now) || self.relapse.contains(&now));
        pod.state == State::Running && now >= pod.started + self.boot && !pod.is_hung && !is_cut_off
    }

    /// Both worlds draw the same numbers from `random`, so they have the same pods and the same events.
    fn play(&self, has_hold: bool) -> Outcome {
        let (mut random, mut network) = (Rng::with_seed(self.seed), Rng::with_seed(!self.seed));
        let mut pods = Vec::from_iter(
            (0..self.replicas).map(|n| SimPod::new(n.to_string(), self, &mut random, 0)),
        );
        let (mut group, mut outcome, mut controller_is_back_at) =
            (Group::default(), Outcome::default(), 0);
        // inject adds a second for our answer, and one for the call.
        let liveness = Timing { timeout: self.liveness.timeout + 2, ..self.liveness };
        let timing = ProbeTiming {
            liveness,
            grace: Duration::from_secs(30),
            first_call: Duration::from_secs(liveness.delay),
            startup_period: Duration::from_secs(self.startup_period),
        };
        let end = if let Trouble::Outage(span) = &self.trouble {
            span.end + 320
        } else {
            TROUBLE_AT + 500
        };
        for now in 0..end {
            if now == TROUBLE_AT && !matches!(self.trouble, Trouble::Outage(_)) {
                let count = if self.trouble == Trouble::OneHangs { 1 } else { pods.len() };
                // In these cases the boot is protected until liveness has passed once.
                let boot = if self.readiness == NoProbe || self.startup_period > 0 {
                    liveness.delay + liveness.period
                } else {
                    0
                };
                for pod in pods.iter_mut().take(count) {
                    pod.is_hung = pod.is_ready && now > pod.started + boot;
                }
            }
            if self.is_disturbed && now < TROUBLE_AT + 150 {
                // Out of 100: a pod is replaced, added or removed, or the controller restarts.
                let (event, victim) = (random.u8(..100), random.usize(..pods.len()));
                if matches!(event, 0 | 2) && pods.len() > 1 {
                    pods.remove(victim);
                }
                if matches!(event, 0 | 1) {
                    pods.push(SimPod::new(format!("new-{now}"), self, &mut random, now));
                } else if event == 3 {
                    (group, controller_is_back_at) = (Group::default(), now + random.u64(..15));
                }
            }
            if let Some(span) = self.controller_is_down.iter().find(|span| span.start == now) {
                (group, controller_is_back_at) = (Group::default(), span.end);
            }
            for index in 0..pods.len() {
                pods[index].advance(now);
                for (probe, schedule) in
                    [(Probe::Readiness, DEFAULT_TIMING), (Probe::Liveness, self.liveness)]
                {
                    let pod = &pods[index];
                    let is_due = (now + pod.phase).is_multiple_of(schedule.period)
                        && now >= pod.started + schedule.delay;
                    if !is_due || (probe == Probe::Liveness && pod.state != State::Running) {
                        continue;
                    }
                    let (mut passes, mut gate, mut is_held) =
                        (self.passes(pod, probe, now), pod.gate.clone(), false);
                    let is_alive = |pod: &&SimPod| self.passes(pod, Probe::Liveness, now);
                    if (probe, self.readiness) == (Probe::Readiness, NeedsAPeer) {
                        passes &= pods.iter().filter(is_alive).count() >= 2;
                    }
                    let mut held_for = pod.held_for.clone();
                    if (probe, self.readiness) == (Probe::Readiness, NoProbe) {
                        passes = !matches!(pod.state, State::BackingOff { .. });
                    } else if has_hold {
                        let call = |work| {
                            if now < controller_is_back_at
                                || (self.is_disturbed && network.u8(..20) == 0)
                            {
                                return WorkResult::Unknown;
                            }
                            if let Work::ReportBoot { .. } = work {
                                group.report_boot(pod.replica(), is_alive(&pod), at(now));
                                return WorkResult::Unknown;
                            }
                            let replicas = Vec::from_iter(pods.iter().map(SimPod::replica));
                            if let Some(Canary { pod: name, run, .. }) = &held_for
                                && let Some(canary) = replicas.iter().find(|it| it.name == name)
                            {
                                group.resume(pod.replica(), canary, *run, timing, at(now));
                            }
                            let verdict = group.report(pod.replica(), timing, &replicas, at(now));
                            held_for = verdict.canary;
                            WorkResult::Peers { is_held: verdict.is_held }
                        };
                        (passes, is_held) = ask(&mut gate, probe, passes, call, now);
                    }
                    let pod = &mut pods[index];
                    pod.held_for = held_for.filter(|_| is_held || probe == Probe::Readiness);
                    (pod.gate, pod.failures[probe]) =
                        (gate, if passes { 0 } else { pod.failures[probe] + 1 });
                    let has_failed = pod.failures[probe] >= schedule.threshold;
                    if probe == Probe::Readiness {
                        pod.is_ready = passes || (pod.is_ready && !has_failed);
                        pod.ready_at = pod.ready_at.or(passes.then_some(now));
                        pod.has_served |= passes;
                    } else if has_failed {
                        (pod.state, pod.held_since) =
                            (State::Stopping { until: now + self.stop }, None);
                        outcome.kills.push((now, pod.name.clone()));
                    } else if is_held {
                        outcome.longest_hold =
                            outcome.longest_hold.max(now - *pod.held_since.get_or_insert(now));
                    } else if passes {
                        pod.held_since = None;
                    }
                }
            }
            let find = |name: &str| pods.iter().find(|pod| pod.name == name).map(SimPod::replica);
            if now % 5 == 0 {
                outcome.spared =
                    group.sweep(find, at(now)).map_or(outcome.spared, |(_, count)| count);
            }
            let well =
                pods.iter().filter(|pod| pod.is_ready && self.passes(pod, Probe::Liveness, now));
            outcome.ready.push((well.count(), pods.len()));
        }
        outcome
    }
}

fn seeds() -> u64 {
    std::env::var("PEERS_SEEDS").map_or(150, |count| count.parse().unwrap())
}

/// Whether the gate passes the probe, and whether that is by a hold.
fn ask(
    gate: &mut Gate,
    probe: Probe,
    check_passes: bool,
    mut call: impl FnMut(Work) -> WorkResult,
    now: u64,
) -> (bool, bool) {
    let now = MonotonicMs(1000 * now);
    let found = if check_passes { WorkResult::Passed } else { WorkResult::Failed };
    let mut step = gate.begin(Request::by_checks(probe), now);
    loop {
        step = match step {
            Step::Answer(it) => {
                for ticket in it.background.into_iter().flatten() {
                    if let Work::ReportBoot { .. } = ticket.work {
                        call(ticket.work);
                    } else if gate.source(Probe::Startup) == Source::Checks(probe) {
                        gate.finish(ticket, found, now);
                    }
                }
                return (it.status != Status::Fail, matches!(it.rule, Rule::Held(_)));
            }
            Step::Do(ticket) if ticket.work == Work::Peers => {
                gate.finish(ticket, call(ticket.work), now)
            }
            Step::Do(ticket) => gate.finish(ticket, found, now),
        };
    }
}

#[test]
fn a_lone_failure_is_not_delayed_no_hold_outlasts_its_limit_and_a_cure_reaches_every_replica() {
    let (mut longest_hold, mut spared) = (0, 0);
    for seed in 0..seeds() {
        let story = Story::random(seed);
        let [twin, ours] = [false, true].map(|has_hold| story.play(has_hold));
        assert!(ours.longest_hold < MAX_HOLD, "{story:?}");
        (longest_hold, spared) = (longest_hold.max(ours.longest_hold), spared + ours.spared);
        let mut killed = Vec::from_iter(ours.kills.iter().map(|(_, pod)| pod));
        killed.sort();
        killed.dedup();
        match &story.trouble {
            Trouble::OneHangs => {
                assert_eq!((&ours.kills, ours.longest_hold), (&twin.kills, 0), "{story:?}")
            }
            // The story ends before `max-hold` could have cured them.
            Trouble::AllHang => {
                assert!(ours.well_at(TROUBLE_AT + 150, 0).is_some(), "{story:?} {:?}", ours.kills);
                assert_eq!(
                    (killed.len(), ours.spared),
                    (ours.kills.len(), 0),
                    "{story:?} {:?}",
                    ours.kills
                );
            }
            // With a threshold of 1, a replica is restarted before the others have been heard.
            Trouble::Outage(_) if story.is_disturbed || story.liveness.threshold == 1 => {}
            Trouble::Outage(span) if span.end < MAX_HOLD => {
                assert_eq!((killed.len(), ours.spared), (1, story.replicas as u64 - 1), "{story:?}")
            }
            Trouble::Outage(_) => {
                assert_eq!(killed.len(), story.replicas, "{story:?}")
            }
        }
    }
    assert!(longest_hold + 10 >= MAX_HOLD && spared > 0, "{longest_hold} {spared}");
}

#[test]
fn a_pause_between_two_outages_is_not_taken_for_a_cure() {
    let outage = TROUBLE_AT..TROUBLE_AT + 100;
    for (seed, pause) in (0..20).flat_map(|seed| (10..35).map(move |pause| (seed, pause))) {
        let relapse = outage.end + pause..outage.end + pause + 100;
        let story =
            Story { relapse, boot: 1, ..Story::plain(seed, 4, Trouble::Outage(outage.clone())) };
        let killed = BTreeSet::from_iter(story.play(true).kills.into_iter().map(|(_, pod)| pod));
        assert!(killed.len() <= 2, "{story:?}");
    }
}

#[test]
fn members_that_are_ready_only_together_are_all_cured_of_a_hang() {
    for seed in 0..20 {
        let story = Story { readiness: NeedsAPeer, ..Story::plain(seed, 3, Trouble::AllHang) };
        let [twin, ours] = [false, true].map(|it| story.play(it).well_at(TROUBLE_AT, 0).unwrap());
        assert!(ours <= twin + 70, "seed {seed}: {twin} and {ours}");
    }
}

#[test]
fn a_new_controller_goes_on_with_the_same_canary_after_a_minute_without_one() {
    for seed in 0..seeds() {
        let mut random = Rng::with_seed(seed);
        let (first, replicas) =
            (TROUBLE_AT + random.u64(30..90), random.choice([2, 3, 10]).unwrap());
        let story = Story {
            stop: random.choice([1, 30]).unwrap(),
            liveness: Timing { threshold: random.u64(2..=3), ..DEFAULT_TIMING },
            controller_is_down: vec![first..first + 2, first + 40..first + 100, 300..305],
            ..Story::plain(seed, replicas, Trouble::Outage(TROUBLE_AT..400))
        };
        let killed = BTreeSet::from_iter(story.play(true).kills.into_iter().map(|(_, pod)| pod));
        assert_eq!(killed.len(), 1, "{story:?}");
    }
}

/// Each run begins 30 s after the one before, and is Ready at once.
fn replica(name: &str, run: u64) -> Replica<'_> {
    let since = Some(at(30 * run));
    Replica { uid: name, name, run, started_at: since, ready_at: since, has_served: true }
}

#[test]
fn a_replica_that_fails_only_now_and_then_is_not_held_for_ever_beside_a_cured_canary() {
    let (grace, first_call, startup_period) = Default::default();
    let timing = ProbeTiming { liveness: DEFAULT_TIMING, grace, first_call, startup_period };
    let (mut group, before) = (Group::default(), [replica("a", 0), replica("b", 0)]);
    for (caller, now) in [(0, 0), (1, 1), (0, 10), (1, 11), (0, 20), (1, 21)] {
        assert_eq!(
            group.report(before[caller], timing, &before, at(now)).is_held,
            now % 10 == 0 && now > 0
        );
    }
    let after = [replica("a", 0), replica("b", 1)];
    let held =
        [30, 40, 60, 70, 90].map(|now| group.report(after[0], timing, &after, at(now)).is_held);
    assert_eq!(held, [true, true, true, true, false]);
}

#[test]
fn a_replica_was_spared_if_it_failed_as_often_as_its_threshold_however_long_its_timeout_is() {
    let (grace, first_call, startup_period) = Default::default();
    let timing = ProbeTiming {
        liveness: Timing { timeout: 30, ..DEFAULT_TIMING },
        grace,
        first_call,
        startup_period,
    };
    let replicas = ["a", "b"].map(|name| replica(name, 0));
    for (calls, spared) in [(&[0, 10, 20][..], Some(1)), (&[0, 30], None), (&[0, 1, 2], None)] {
        let mut group = Group::default();
        for (now, caller) in calls.iter().flat_map(|now| replicas.map(|it| (*now, it))) {
            group.report(caller, timing, &replicas, at(now));
        }
        let find = |name: &str| replicas.into_iter().find(|it| it.name == name);
        assert_eq!(group.sweep(find, at(999)).map(|(_, count)| count), spared, "{calls:?}");
    }
}

/// This prints the figures in docs/development.md.
#[test]
fn ten_replicas_ride_out_an_outage_and_are_cured_of_a_hang_not_much_later_than_their_twins() {
    let (outage, boot) = (TROUBLE_AT..TROUBLE_AT + 300, 10);
    for stop in [1, 30] {
        let (mut kills, mut back_after, mut cured_later) = ([0; 2], [0; 2], 0);
        for seed in 0..20 {
            let play = |trouble: Trouble| {
                let story = Story { stop, boot, ..Story::plain(seed, 10, trouble) };
                [false, true].map(|has_hold| story.play(has_hold))
            };
            let both = play(Trouble::Outage(outage.clone()));
            assert!(5 * both[1].kills.len() <= both[0].kills.len(), "seed {seed}");
            for (side, outcome) in both.iter().enumerate() {
                kills[side] += outcome.kills.len();
                back_after[side] = back_after[side]
                    .max(outcome.well_at(outage.end, 1).unwrap_or(u64::MAX) - outage.end);
            }
            let [twin, ours] = play(Trouble::AllHang).map(|it| it.well_at(TROUBLE_AT, 0).unwrap());
            cured_later = cured_later.max(ours - twin);
        }
        println!(
            "with a stop of {stop} s, for twins and ours: {kills:?} restarts in 20 outages, nine Ready after {back_after:?} s at worst, and a hang cured {cured_later} s later at worst"
        );
        assert!(
            back_after[1] <= 15
                && cured_later <= stop + boot + 2 * DEFAULT_TIMING.budget().as_secs()
        );
    }
}
