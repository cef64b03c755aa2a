use std::time::Duration;

use super::{WorkResult::*, *};
use crate::{
    MonotonicMs, PerProbe,
    Probe::{self, *},
    Status::{self, *},
};

fn at(seconds: u64) -> MonotonicMs {
    MonotonicMs(seconds * 1000)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Each probe has checks of its own.
fn policy() -> Policy {
    Policy { sources: PerProbe::from_fn(Source::Checks), ..Policy::default() }
}

fn limited(limits: Limits) -> Gate {
    Gate::new(Policy { limits, ..policy() }, at(0))
}

fn latched() -> Gate {
    let mut gate = Gate::new(policy(), at(0));
    assert_eq!(ask(&mut gate, Startup, Passed, 1), (Pass, Rule::Checks));
    gate
}

/// Takes a probe to its answer. Every check finds the same, and progress shows `fingerprint`.
fn drive(
    gate: &mut Gate,
    mut step: Step,
    finding: WorkResult,
    fingerprint: Option<u64>,
    now: u64,
) -> (Status, Rule) {
    loop {
        step = match step {
            Step::Answer(decision) => return (decision.status, decision.rule),
            Step::Do(ticket) if ticket.work == Work::Progress => {
                gate.finish(ticket, WorkResult::Progress(fingerprint), at(now))
            }
            Step::Do(ticket) => gate.finish(ticket, finding, at(now)),
        };
    }
}

fn ask(gate: &mut Gate, probe: Probe, finding: WorkResult, now: u64) -> (Status, Rule) {
    let step = gate.begin(Request::by_checks(probe), at(now));
    drive(gate, step, finding, None, now)
}

fn wrap(gate: &mut Gate, probe: Probe, finding: WorkResult, now: u64) -> (Status, Rule) {
    let step = gate.begin(Request::by_command(probe), at(now));
    drive(gate, step, finding, None, now)
}

fn look(gate: &mut Gate, fingerprint: Option<u64>, now: u64) -> (Status, Rule) {
    let step = gate.begin(Request::by_checks(Liveness), at(now));
    drive(gate, step, Failed, fingerprint, now)
}

const STARTING: (Status, Rule) = (Warn, Rule::Starting);
const FAILS: (Status, Rule) = (Fail, Rule::Checks);

#[test]
fn with_no_limits_a_boot_may_take_for_ever() {
    assert_eq!(ask(&mut limited(Limits::default()), Liveness, Failed, 9_999_999), STARTING);
    assert_eq!(ask(&mut latched(), Liveness, Failed, 2), FAILS);
}

#[test]
fn a_second_boot_is_protected_like_the_first() {
    let mut gate = limited(Limits { enforce_after: Some(secs(60)), ..Limits::default() });
    ask(&mut gate, Startup, Passed, 1);
    gate.reset(None, at(100));
    assert_eq!(ask(&mut gate, Liveness, Failed, 159), STARTING);
    assert_eq!(ask(&mut gate, Liveness, Failed, 160), FAILS);
}

#[test]
fn a_result_from_the_old_process_does_not_count_for_the_new_one() {
    let mut gate = Gate::new(policy(), at(0));
    let old = gate.begin(Request::by_checks(Readiness), at(0));
    gate.reset(None, at(1));
    assert_eq!(drive(&mut gate, old, Passed, None, 2), (Fail, Rule::Restarted));
    assert!(!gate.is_latched());

    let mut gate = latched();
    let old = gate.begin(Request::by_checks(Liveness), at(1));
    gate.reset(None, at(2));
    ask(&mut gate, Startup, Passed, 3);
    assert_eq!(drive(&mut gate, old, Failed, None, 3), (Warn, Rule::Restarted));
}

#[test]
fn one_name_resets_once() {
    let mut gate = Gate::new(policy(), at(0));
    assert!(gate.reset(Some("a"), at(1)));
    ask(&mut gate, Startup, Passed, 2);
    assert!(!gate.reset(Some("a"), at(3)));
    assert!(gate.is_latched());
    assert!(gate.reset(Some("b"), at(4)));
    assert_eq!(gate.run().number, 2);
}

#[test]
fn remembered_names_are_bounded() {
    let mut gate = Gate::new(policy(), at(0));
    for n in 0..2000 {
        gate.reset(Some(&n.to_string()), at(n));
    }
    assert_eq!(gate.reset_names.len(), REMEMBERED_RESETS);
}

#[test]
fn a_boot_whose_progress_can_not_be_read_is_spared_only_for_the_default_time() {
    let (stall_timeout, enforce_if_blind) = (Some(secs(20)), Some(secs(100)));
    let mut gate = limited(Limits { stall_timeout, enforce_if_blind, ..Limits::default() });
    assert_eq!(gate.hold_at(at(40)), Some((Rule::Starting, Some(secs(60)))));
    assert_eq!(gate.hold_at(at(100)), None);
    assert_eq!(look(&mut gate, Some(1), 110), STARTING);
}

#[test]
fn the_first_row_that_applies_wins() {
    let mut gate = limited(Limits {
        enforce_after: Some(secs(10)),
        stall_timeout: Some(secs(20)),
        startup_deadline: Some(secs(30)),
        ..Limits::default()
    });
    assert_eq!(
        [9, 10, 20, 30].map(|now| look(&mut gate, None, now)),
        [STARTING, FAILS, (Fail, Rule::Stalled), (Fail, Rule::StartupDeadline)]
    );
    gate.begin_override(OverrideKind::Pause, secs(1), None, at(30));
    assert_eq!(look(&mut gate, None, 30), (Warn, Rule::Paused));
    ask(&mut gate, Startup, Passed, 31);
    assert_eq!(ask(&mut gate, Liveness, Passed, 31), (Pass, Rule::Checks));
}

#[test]
fn a_boot_that_keeps_moving_is_never_stalled_however_rarely_we_look() {
    let mut gate = limited(Limits { stall_timeout: Some(secs(5)), ..Limits::default() });
    for step in 1..1000 {
        assert_eq!(look(&mut gate, Some(step), step * 10), STARTING);
    }
}

#[test]
fn an_answer_that_comes_and_goes_is_not_progress_and_a_fault_of_ours_is_no_stall() {
    let mut gate = limited(Limits { stall_timeout: Some(secs(5)), ..Limits::default() });
    assert_eq!(look(&mut gate, Some(7), 10), STARTING);
    let Step::Do(ticket) = gate.begin(Request::by_checks(Liveness), at(15)) else { panic!() };
    let blind = gate.finish(ticket, WorkResult::Unknown, at(15));
    assert_eq!(drive(&mut gate, blind, Failed, None, 15), STARTING);
    assert_eq!([None, Some(7)].map(|seen| look(&mut gate, seen, 16).1), [Rule::Stalled; 2]);
}

#[test]
fn time_paused_does_not_count_towards_a_limit() {
    let mut gate = limited(Limits { startup_deadline: Some(secs(10)), ..Limits::default() });
    gate.begin_override(OverrideKind::Pause, secs(100), None, at(4));
    gate.begin_override(OverrideKind::Pause, secs(100), None, at(50));
    gate.end_override(OverrideKind::Pause, at(54));
    assert_eq!(ask(&mut gate, Liveness, Failed, 59), STARTING);
    assert_eq!(ask(&mut gate, Liveness, Failed, 60), (Fail, Rule::StartupDeadline));
}

#[test]
fn holds_outlast_a_new_generation_and_still_expire() {
    let mut gate = latched();
    gate.begin_override(OverrideKind::Pause, secs(10), None, at(10));
    gate.begin_override(OverrideKind::Drain, secs(20), None, at(10));
    gate.reset(None, at(15));
    assert_eq!(ask(&mut gate, Liveness, Failed, 19), (Warn, Rule::Paused));
    assert_eq!(ask(&mut gate, Liveness, Failed, 20), STARTING);
    assert_eq!(gate.age(at(23)), secs(3));
    assert_eq!(ask(&mut gate, Readiness, Passed, 29), (Fail, Rule::Draining));
    assert_eq!(ask(&mut gate, Readiness, Passed, 30), (Pass, Rule::Checks));
}

#[test]
fn with_no_result_liveness_passes_readiness_repeats_itself_and_startup_waits() {
    let mut gate = Gate::new(policy(), at(0));
    let mut statuses = |probe, findings: &[WorkResult]| {
        Vec::from_iter(findings.iter().map(|f| ask(&mut gate, probe, *f, 1).0))
    };
    assert_eq!(statuses(Startup, &[Inconclusive, Passed]), [Fail, Pass]);
    assert_eq!(statuses(Liveness, &[Inconclusive, Failed, Inconclusive]), [Warn, Fail, Warn]);
    assert_eq!(
        statuses(Readiness, &[Inconclusive, Passed, Inconclusive, Failed, Inconclusive]),
        [Fail, Pass, Warn, Fail, Fail]
    );
}

#[test]
fn a_pause_passes_startup_only_beside_a_readiness_probe_of_ours() {
    for (readiness, status) in [
        (Source::Checks(Readiness), Warn),
        (Source::Command, Warn),
        (Source::Checks(Liveness), Fail),
        (Source::None, Fail),
    ] {
        let sources = PerProbe { readiness, ..policy().sources };
        let mut gate = Gate::new(Policy { sources, ..policy() }, at(0));
        gate.begin_override(OverrideKind::Pause, secs(10), None, at(0));
        assert_eq!(ask(&mut gate, Startup, Failed, 1).0, status, "{readiness:?}");
        assert_eq!(ask(&mut gate, Readiness, Failed, 1).0, Fail);
    }
}

#[test]
fn a_readiness_command_replaces_the_stand_in_for_one_generation() {
    let sources = PerProbe::from_fn(|_| Source::Checks(Liveness));
    let mut gate = Gate::new(Policy { sources, ..policy() }, at(0));
    wrap(&mut gate, Readiness, Failed, 1);
    assert_eq!(ask(&mut gate, Readiness, Passed, 2), (Fail, Rule::LastCommand));
    gate.reset(None, at(3));
    assert_eq!(ask(&mut gate, Readiness, Passed, 4), (Pass, Rule::Checks));
    assert_eq!(ask(&mut gate, Liveness, Failed, 5), FAILS);
}

#[test]
fn a_startup_probe_that_moved_into_the_gate_keeps_its_delay_and_its_period() {
    let startup = StartupProbe { delay: secs(25), period: secs(10), is_command: false };
    let mut gate = Gate::new(Policy { startup, ..policy() }, at(0));
    assert_eq!(ask(&mut gate, Readiness, Passed, 24), (Fail, Rule::StartupDelay));
    let Step::Answer(decision) = gate.begin(Request::by_checks(Liveness), at(24)) else { panic!() };
    assert_eq!(decision.background, [None; 5]);
    assert_eq!(ask(&mut gate, Readiness, Passed, 25).0, Pass);
    assert_eq!(ask(&mut gate.clone(), Liveness, Failed, 34), (Warn, Rule::StartupPeriod));
    assert_eq!(ask(&mut gate.clone(), Liveness, Failed, 35), FAILS);
    ask(&mut gate, Liveness, Passed, 26);
    assert_eq!(ask(&mut gate, Liveness, Failed, 27), FAILS);
}

#[test]
fn no_other_pass_stands_in_for_a_startup_command() {
    let sources = PerProbe { startup: Source::Checks(Readiness), ..policy().sources };
    let startup = StartupProbe { is_command: true, ..StartupProbe::default() };
    let mut gate = Gate::new(Policy { sources, startup, ..policy() }, at(0));
    ask(&mut gate, Readiness, Passed, 1);
    assert_eq!(
        [Failed, Passed, Failed].map(|finding| wrap(&mut gate, Startup, finding, 2)),
        [FAILS, (Pass, Rule::Checks), (Pass, Rule::Latched)]
    );
}

#[test]
fn a_boot_does_not_stall_while_it_waits_for_the_startup_delay() {
    let limits = Limits { stall_timeout: Some(secs(10)), ..Limits::default() };
    let startup = StartupProbe { delay: secs(25), ..StartupProbe::default() };
    let mut gate = Gate::new(Policy { limits, startup, ..policy() }, at(0));
    for now in [1, 24, 34] {
        assert_eq!(look(&mut gate, Some(1), now), (Warn, Rule::Starting));
    }
    assert_eq!(look(&mut gate, Some(1), 35), (Fail, Rule::Stalled));
}

#[test]
fn a_pause_does_not_pass_a_startup_command_that_readiness_could_not_run() {
    let startup = StartupProbe { is_command: true, ..StartupProbe::default() };
    let mut gate = Gate::new(Policy { startup, ..policy() }, at(0));
    gate.begin_override(OverrideKind::Pause, secs(60), None, at(0));
    assert_eq!(wrap(&mut gate, Startup, Failed, 1), (Fail, Rule::Checks));
}

#[test]
fn a_lone_liveness_command_runs_even_if_it_first_comes_after_the_deadline() {
    let limits = Limits { startup_deadline: Some(secs(10)), ..Limits::default() };
    let sources = PerProbe::from_fn(|_| Source::None);
    let mut gate = Gate::new(Policy { limits, sources, ..policy() }, at(0));
    assert_eq!(wrap(&mut gate, Liveness, Failed, 20), (Fail, Rule::StartupDeadline));
    assert_eq!(wrap(&mut gate, Liveness, Passed, 21), (Pass, Rule::Checks));
}

/// Latched at 1 s, with every hold, a `max_hold` of 60 s and a stall timeout of 10 s.
fn holding() -> Gate {
    let holds = Holds {
        dependency: true,
        progress: true,
        busy: true,
        max: Some(secs(60)),
        ..Holds::default()
    };
    let limits = Limits { stall_timeout: Some(secs(10)), ..Limits::default() };
    latched().with_policy(Policy { holds, limits, ..policy() })
}

/// A liveness probe whose checks, dependencies and progress give these, in that order.
fn fail(gate: &mut Gate, found: (WorkResult, WorkResult, u64), now: u64) -> (Status, Rule) {
    let mut step = gate.begin(Request::by_checks(Liveness), at(now));
    while let Step::Do(ticket) = step {
        let findings = match ticket.work {
            Work::Facts { .. } => WorkResult::Facts {
                up: (found.1 == Passed).into(),
                down: (found.1 == Failed).into(),
                progress: Some(found.2).filter(|seen| *seen > 0),
            },
            _ => found.0,
        };
        step = gate.finish(ticket, findings, at(now));
    }
    drive(gate, step, Failed, None, now)
}

const FAILED: WorkResult = Failed;
const BUSY: WorkResult = WorkResult::TimedOutWhileBusy;

fn held(hold: Hold) -> (Status, Rule) {
    (Warn, Rule::Held(hold))
}

#[test]
fn the_first_hold_that_applies_is_named_and_a_fault_of_ours_grants_none() {
    for (found, answer) in [
        ((BUSY, Failed, 1), held(Hold::DependencyDown)),
        ((BUSY, Passed, 1), held(Hold::Recovering)),
        ((BUSY, Passed, 0), held(Hold::Busy)),
        ((FAILED, Passed, 0), FAILS),
        ((FAILED, Inconclusive, 0), FAILS),
    ] {
        assert_eq!(fail(&mut holding(), found, 2), answer);
    }
    assert_eq!(fail(&mut latched(), (BUSY, Failed, 1), 2), FAILS);
}

#[test]
fn max_hold_runs_from_the_first_failure_in_a_row_less_pauses_whichever_holds_apply() {
    let mut gate = holding();
    assert_eq!(fail(&mut gate, (FAILED, Passed, 0), 100), FAILS);
    assert_eq!(fail(&mut gate, (BUSY, Passed, 0), 110), held(Hold::Busy));
    ask(&mut gate, Liveness, Inconclusive, 120);
    gate.begin_override(OverrideKind::Pause, secs(30), None, at(130));
    assert_eq!(fail(&mut gate, (FAILED, Failed, 0), 189), held(Hold::DependencyDown));
    assert_eq!(gate.hold_at(at(189)), Some((Rule::Held(Hold::DependencyDown), Some(secs(1)))));
    assert_eq!(gate.hold_at(at(190)), None);
    assert_eq!(fail(&mut gate, (BUSY, Failed, 1), 190), (Fail, Rule::HoldRanOut));
    ask(&mut gate, Liveness, Passed, 191);
    assert_eq!(fail(&mut gate, (BUSY, Passed, 0), 192), held(Hold::Busy));
}

#[test]
fn a_startup_check_renews_the_hold_of_a_lost_resident_only_while_the_boot_is_protected() {
    let ran_out = (Fail, Rule::HoldRanOut);
    for (enforce_after, at_the_end) in [(5, ran_out), (999, STARTING)] {
        let limits = Limits { enforce_after: Some(secs(enforce_after)), ..Limits::default() };
        let holds = Holds { max: Some(secs(60)), ..Holds::default() };
        let mut gate = Gate::new(Policy { limits, holds, ..policy() }, at(0));
        ask(&mut gate, Startup, ResidentLost, 10);
        ask(&mut gate, Startup, Failed, 40);
        assert_eq!(ask(&mut gate, Liveness, ResidentLost, 69).0, Warn);
        assert_eq!(ask(&mut gate, Liveness, ResidentLost, 70), at_the_end);
    }
}

#[test]
fn progress_that_changed_long_before_the_failure_is_no_recovery() {
    let mut gate = holding();
    let passing = gate.begin(Request::by_checks(Liveness), at(5));
    let Step::Do(ticket) = passing else { panic!() };
    let Step::Answer(decision) = gate.finish(ticket, Passed, at(5)) else { panic!() };
    gate.finish(decision.background[1].unwrap(), WorkResult::Progress(Some(7)), at(5));
    assert_eq!(fail(&mut gate.clone(), (FAILED, Passed, 7), 14), held(Hold::Recovering));
    assert_eq!(fail(&mut gate.clone(), (FAILED, Passed, 7), 15), FAILS);
    assert_eq!(fail(&mut gate, (FAILED, Passed, 8), 15), held(Hold::Recovering));
}

#[test]
fn a_caller_with_no_time_for_the_dependency_gets_its_last_answer() {
    for (last, answer) in [(Failed, held(Hold::DependencyDown)), (Passed, FAILS)] {
        let mut gate = holding();
        fail(&mut gate, (FAILED, last, 0), 2);
        let Step::Do(ticket) = gate.begin(Request::by_checks(Liveness), at(3)) else { panic!() };
        let Step::Answer(decision) = gate.finish_now(ticket, FAILED, at(3)) else { panic!() };
        assert_eq!((decision.status, decision.rule), answer);
    }
}

#[test]
fn with_latch_on_live_only_liveness_sets_the_latch() {
    for (startup, has_command) in [(Source::Checks(Liveness), false), (Source::None, true)] {
        let sources = PerProbe { startup, ..policy().sources };
        let mut gate = Gate::new(Policy { sources, latch_on: LatchOn::Live, ..policy() }, at(0));
        assert_eq!(wrap(&mut gate, Readiness, Passed, 1).0, Pass);
        assert_eq!(ask(&mut gate, Readiness, Passed, 1).0, Pass);
        assert!(!gate.is_latched());
        let request = Request { has_command, ..Request::by_checks(Liveness) };
        let ticket = match gate.begin(request, at(2)) {
            Step::Do(ticket) => ticket,
            Step::Answer(decision) => decision.background[0].unwrap(),
        };
        gate.finish(ticket, Passed, at(2));
        assert_eq!(ask(&mut gate, Liveness, Failed, 3), FAILS);
    }
}

/// Takes a probe to its answer, and returns the background work of this kind that it asks for.
fn background(
    gate: &mut Gate,
    probe: Probe,
    finding: WorkResult,
    work: Work,
    now: u64,
) -> Option<Ticket> {
    let mut step = gate.begin(Request::by_checks(probe), at(now));
    loop {
        match step {
            Step::Do(ticket) => step = gate.finish(ticket, finding, at(now)),
            Step::Answer(decision) => {
                return decision.background.into_iter().flatten().find(|it| it.work == work);
            }
        }
    }
}

#[test]
fn a_dependency_that_is_down_while_the_app_is_healthy_grants_no_hold_until_it_is_seen_up() {
    let holds = Holds { dependency: true, ..Holds::default() };
    let mut gate = latched().with_policy(Policy { holds, ..policy() });
    let verify = |gate: &mut Gate, up, down| {
        let ticket = background(gate, Liveness, Passed, Work::VerifyDependencies, 2)?;
        Some(gate.finish(ticket, WorkResult::Facts { up, down, progress: None }, at(2)))
    };
    let is_held = |gate: &Gate, down: u64| {
        let (mut gate, up) = (gate.clone(), 0b11 & !down);
        let Step::Do(checks) = gate.begin(Request::by_checks(Liveness), at(3)) else { panic!() };
        let Step::Do(hold) = gate.finish(checks, FAILED, at(3)) else { panic!() };
        let step = gate.finish(hold, WorkResult::Facts { up, down, progress: None }, at(3));
        drive(&mut gate, step, Failed, None, 3) == held(Hold::DependencyDown)
    };
    assert!(is_held(&gate, 0b10), "none is unverified before the app has been healthy");
    verify(&mut gate, 0b01, 0b10).unwrap();
    assert_eq!([0b01, 0b10].map(|down| is_held(&gate, down)), [true, false]);
    verify(&mut gate, 0b10, 0b01).unwrap();
    assert_eq!([0b01, 0b10].map(|down| is_held(&gate, down)), [true, true]);
    assert_eq!(verify(&mut gate, 0, 0b11), None);
}

fn with_peers(resets: usize) -> Gate {
    let holds = Holds { peers: true, max: Some(secs(600)), ..Holds::default() };
    let mut gate = Gate::new(Policy { holds, ..policy() }, at(0));
    (0..resets).for_each(|_| _ = gate.reset(None, at(0)));
    gate
}

#[test]
fn a_boot_is_reported_to_the_peers_after_a_restart_until_it_is_ready_or_no_hold_can_be_left() {
    let reports = |gate: &mut Gate, probe, finding, is_alive, now| {
        background(gate, probe, finding, Work::ReportBoot { is_alive }, now).is_some()
    };
    assert!(!reports(&mut with_peers(1), Liveness, Failed, None, 1), "this is its first run");
    assert!(!reports(&mut with_peers(2).with_policy(policy()), Liveness, Failed, None, 1));
    assert!(!reports(&mut with_peers(2), Liveness, Failed, None, 600));
    let gate = &mut with_peers(2);
    assert!(reports(gate, Liveness, Failed, None, 1));
    assert!(
        reports(gate, Startup, Failed, None, 1),
        "no liveness probe comes during a startupProbe"
    );
    ask(gate, Startup, Passed, 2);
    assert!(reports(gate, Liveness, Passed, Some(true), 3));
    assert!(!reports(gate, Liveness, Failed, Some(false), 4), "the call for a hold has said that");
    ask(gate, Readiness, Passed, 5);
    assert!(!reports(gate, Liveness, Passed, Some(true), 6));

    let gate = &mut with_peers(2);
    let Step::Do(command) = gate.begin(Request::by_command(Liveness), at(1)) else { panic!() };
    let Step::Answer(decision) = gate.finish(command, Passed, at(1)) else { panic!() };
    let mut works = decision.background.into_iter().flatten().map(|it| it.work);
    assert!(works.any(|it| it == Work::ReportBoot { is_alive: Some(true) }));
    assert_eq!((decision.rule, gate.is_latched()), (Rule::Starting, false));
}

#[test]
fn a_hold_that_the_controller_has_granted_outlasts_a_minute_without_an_answer() {
    let gate = &mut with_peers(1);
    ask(gate, Startup, Passed, 0);
    let [granted, refused] = [true, false].map(|is_held| Peers { is_held });
    for (now, answer, is_held) in [
        (1, Unknown, false),
        (10, granted, true),
        (99, Unknown, true),
        (100, Unknown, false),
        (110, granted, true),
        (120, refused, false),
        (130, Unknown, false),
    ] {
        let Step::Do(checks) = gate.begin(Request::by_checks(Liveness), at(now)) else { panic!() };
        let step = gate.finish(checks, Failed, at(now));
        assert_eq!(
            drive(gate, step, answer, None, now) == held(Hold::PeersFailing),
            is_held,
            "{now}"
        );
    }
}

/// It has only a liveness probe, with a threshold of 2.
fn without_readiness(startup: Source) -> Policy {
    let sources = PerProbe { startup, readiness: Source::LivenessFailures(2), ..policy().sources };
    Policy { sources, ..policy() }
}

#[test]
fn a_spared_app_with_no_readiness_probe_is_unready_from_the_threshold_until_liveness_passes() {
    let starting = Gate::new(without_readiness(Source::Checks(Liveness)), at(0));
    let mut live = starting.clone();
    ask(&mut live, Liveness, Passed, 0);
    let mut paused = live.clone();
    paused.begin_override(OverrideKind::Pause, secs(60), None, at(0));
    let with = |holds| live.clone().with_policy(Policy { holds, ..starting.policy });
    let observed = with(Holds { observe: true, ..Holds::default() });
    let held = with(Holds { dependency: true, ..Holds::default() });
    for mut gate in [starting.clone(), paused, observed, held] {
        assert_eq!(ask(&mut gate, Readiness, Failed, 1).0, Pass);
        let readiness = [Failed, Inconclusive, Failed, Failed, Passed].map(|finding| {
            assert_ne!(fail(&mut gate, (finding, Failed, 0), 2).0, Fail);
            ask(&mut gate, Readiness, Failed, 2).0
        });
        assert_eq!(readiness, [Pass, Pass, Fail, Fail, Pass], "{gate:?}");
    }
}

#[test]
fn that_readiness_waits_for_the_startup_checks_and_liveness_counts_only_from_then() {
    let mut gate = Gate::new(without_readiness(Source::Checks(Startup)), at(0));
    for _ in 0..3 {
        assert_eq!(ask(&mut gate, Liveness, Failed, 1), STARTING);
        assert_eq!(ask(&mut gate, Readiness, Failed, 1), FAILS);
    }
    assert_eq!(ask(&mut gate, Readiness, Passed, 2).0, Pass);
}

#[test]
fn an_idle_boot_is_enforced_while_it_stays_idle_and_never_twice_in_a_row() {
    let mut gate = limited(Limits { enforce_if_idle: Some(secs(20)), ..Limits::default() });
    let look = |gate: &mut Gate, is_idle, now| {
        if let Some(ticket) = background(gate, Readiness, Failed, Work::Activity, now) {
            gate.finish(ticket, WorkResult::Activity { is_idle }, at(now));
        }
        ask(gate, Liveness, Failed, now)
    };
    let idle = (Fail, Rule::IdleBoot);
    let looks = [(true, 100), (true, 119), (false, 120), (true, 139), (true, 140), (false, 141)];
    let answers = looks.map(|(is_idle, now)| look(&mut gate, is_idle, now));
    assert_eq!(answers, [STARTING, STARTING, STARTING, STARTING, idle, STARTING]);
    for (began, answer) in [(200, STARTING), (300, idle), (400, STARTING)] {
        gate.reset(None, at(began));
        look(&mut gate, true, began);
        assert_eq!(look(&mut gate, true, began + 50), answer, "{began}");
    }
}
