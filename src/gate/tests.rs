use super::{Liveness::*, *};

fn at(seconds: u64) -> Moment {
    Moment(seconds * 1000)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

const NO_LIMITS: Limits =
    Limits { enforce_after: None, startup_deadline: None, stall_timeout: None };

fn latched() -> Gate {
    let mut gate = Gate::new(at(0));
    assert!(gate.latch(0, at(1)));
    gate
}

#[test]
fn with_no_limits_a_boot_may_take_for_ever() {
    assert_eq!(Gate::new(at(0)).liveness(&NO_LIMITS, at(9_999_999)), Starting);
    assert_eq!(latched().liveness(&NO_LIMITS, at(2)), Enforced);
}

#[test]
fn a_second_boot_is_protected_like_the_first() {
    let limits = Limits { enforce_after: Some(secs(60)), ..NO_LIMITS };
    let mut gate = latched();
    gate.reset(None, at(100));
    assert_eq!(gate.liveness(&limits, at(159)), Starting);
    assert_eq!(gate.liveness(&limits, at(160)), Enforced);
}

#[test]
fn a_pass_from_the_old_process_does_not_latch_the_new_one() {
    let mut gate = Gate::new(at(0));
    gate.reset(None, at(1));
    assert!(!gate.latch(0, at(2)));
    assert!(!gate.is_latched());
}

#[test]
fn a_failure_of_the_old_process_does_not_count_against_the_new_one() {
    let mut gate = latched();
    gate.reset(None, at(2));
    gate.latch(1, at(3));
    assert_eq!(gate.liveness_after_check(0, &NO_LIMITS, at(3)), Starting);
    assert_eq!(gate.liveness_after_check(1, &NO_LIMITS, at(3)), Enforced);
}

#[test]
fn one_name_resets_once() {
    let mut gate = Gate::new(at(0));
    assert!(gate.reset(Some("a"), at(1)));
    gate.latch(1, at(2));
    assert!(!gate.reset(Some("a"), at(3)));
    assert!(gate.is_latched());
    assert!(gate.reset(Some("b"), at(4)));
    assert_eq!(gate.generation(), 2);
}

#[test]
fn remembered_names_are_bounded() {
    let mut gate = Gate::new(at(0));
    for n in 0..1000 {
        gate.reset(Some(&n.to_string()), at(n));
    }
    assert_eq!(gate.reset_names.len(), REMEMBERED_RESETS);
}

#[test]
fn the_first_row_that_applies_wins() {
    let limits = Limits {
        enforce_after: Some(secs(10)),
        stall_timeout: Some(secs(20)),
        startup_deadline: Some(secs(30)),
    };
    let mut gate = Gate::new(at(0));
    let rows = [9, 10, 20, 30].map(|now| {
        gate.look_at_progress(0, None, at(now));
        gate.liveness(&limits, at(now))
    });
    assert_eq!(rows, [Starting, Enforced, Stalled, DeadlinePassed]);
    gate.hold(HoldKind::Pause, secs(1), None, at(30));
    assert_eq!(gate.liveness(&limits, at(30)), Paused);
    gate.latch(0, at(31));
    assert_eq!(gate.liveness(&limits, at(31)), Enforced);
}

#[test]
fn a_boot_that_keeps_moving_is_never_stalled_however_rarely_we_look() {
    let limits = Limits { stall_timeout: Some(secs(5)), ..NO_LIMITS };
    let mut gate = Gate::new(at(0));
    for step in 1..1000 {
        let now = at(step * 10);
        assert!(gate.suspects_stall(&limits, now));
        assert_eq!(gate.liveness(&limits, now), Starting, "silence alone is no proof");
        gate.look_at_progress(0, Some(step), now);
        assert_eq!(gate.liveness(&limits, now), Starting);
    }
}

#[test]
fn an_answer_that_comes_and_goes_is_not_progress() {
    let limits = Limits { stall_timeout: Some(secs(5)), ..NO_LIMITS };
    let mut gate = Gate::new(at(0));
    for (now, seen) in [(1, Some(7)), (3, None), (5, Some(7)), (6, None)] {
        gate.look_at_progress(0, seen, at(now));
    }
    assert_eq!(gate.liveness(&limits, at(6)), Stalled);
}

#[test]
fn time_paused_does_not_count_towards_a_limit() {
    let limits = Limits { startup_deadline: Some(secs(10)), ..NO_LIMITS };
    let mut gate = Gate::new(at(0));
    gate.hold(HoldKind::Pause, secs(100), None, at(4));
    gate.hold(HoldKind::Pause, secs(100), None, at(50));
    gate.release(HoldKind::Pause, at(54));
    assert_eq!(gate.liveness(&limits, at(59)), Starting);
    assert_eq!(gate.liveness(&limits, at(60)), DeadlinePassed);
}

#[test]
fn holds_outlast_a_new_generation_and_still_expire() {
    let mut gate = latched();
    gate.hold(HoldKind::Pause, secs(10), None, at(10));
    gate.hold(HoldKind::Drain, secs(20), None, at(10));
    gate.reset(None, at(15));
    assert_eq!(gate.liveness(&NO_LIMITS, at(19)), Paused);
    assert_eq!(gate.liveness(&NO_LIMITS, at(20)), Starting);
    assert_eq!(gate.age(at(23)), secs(3));
    assert!(gate.drain_at(at(29)).is_some() && gate.drain_at(at(30)).is_none());
}

#[test]
fn an_inconclusive_result_repeats_the_last_verdict() {
    let mut gate = latched();
    assert!(gate.settle(Probe::Liveness, Finding::Inconclusive));
    assert!(!gate.settle(Probe::Readiness, Finding::Inconclusive));
    gate.settle(Probe::Liveness, Finding::Failed);
    gate.settle(Probe::Readiness, Finding::Passed);
    assert!(!gate.settle(Probe::Liveness, Finding::Inconclusive));
    assert!(gate.settle(Probe::Readiness, Finding::Inconclusive));
    gate.reset(None, at(5));
    assert!(!gate.settle(Probe::Readiness, Finding::Inconclusive));
}
