//! Backing out: single stories, and then random ones.

use std::{collections::BTreeSet, ops::Range};

use fastrand::Rng;
use serde_json::json;
use strum::VariantArray;

use super::{
    at,
    simulation::{
        App::{self, *},
        Simulation,
        Trouble::{self, *},
        Workload,
    },
};
use crate::{
    report::BackOutState::{self, *},
    time::timestamp,
};

const ALWAYS: Range<u64> = 0..u64::MAX;
const OURS: [Trouble; 5] = [NoImage, SidecarExits, NoHook, BlockedPort, SidecarRefused];

fn one(app: App, troubles: &[(Trouble, Range<u64>)]) -> Simulation {
    Simulation::new(0, vec![Workload::new(app, 1, troubles)], true)
}

fn states(simulation: &Simulation) -> Vec<BackOutState> {
    simulation.workloads[0].states.iter().map(|(_, state)| *state).collect()
}

/// Whether its one pod is Ready and has the sidecar, and how many pods have been deleted.
fn outcome(simulation: &Simulation) -> (bool, bool, usize) {
    let has_sidecar = simulation.pods_of(0).all(|pod| pod.has_sidecar);
    (simulation.is_ready(0), has_sidecar, simulation.workloads[0].deletions)
}

#[test]
fn a_real_cause_ends_in_ready_pods_within_two_minutes_and_only_then_are_we_blamed() {
    for trouble in OURS {
        let mut it = Simulation::new(0, vec![Workload::new(Quick, 3, &[(trouble, ALWAYS)])], true);
        it.run_until(120);
        assert!(it.is_ready(0), "{trouble:?}");
        it.run_until(900);
        assert_eq!(states(&it), [Testing, BackedOut], "{trouble:?}");
    }
}

#[test]
fn without_the_right_to_back_out_it_only_reports_and_stops_when_the_fault_has_ended() {
    for trouble in OURS {
        let workloads = vec![Workload::new(Quick, 1, &[(trouble, 0..200)])];
        let mut it = Simulation::new(0, workloads, false);
        it.run_until(600);
        assert_eq!((states(&it), outcome(&it)), (vec![Reported], (true, true, 0)), "{trouble:?}");
        assert_eq!(it.back_outs[&0], []);
    }
}

#[test]
fn a_migration_runs_once_whatever_points_at_us_and_leaves_no_mark() {
    for (trouble, expected) in [
        ((NoNetwork, 20..40), &[][..]),
        ((NoNetwork, 20..90), &[Testing]),
        ((WrongSuspicion, 0..90), &[Testing]),
    ] {
        let mut it = one(Migration, &[trouble]);
        it.run_until(130);
        assert_eq!((&*states(&it), outcome(&it)), (expected, (true, true, 0)));
        assert!(it.back_outs.values().all(Vec::is_empty));
    }
}

#[test]
fn an_app_that_needs_the_latch_gets_it_back_when_the_fault_has_ended() {
    for (trouble, expected, deletions) in [
        ((AllRefused, 0..24), &[][..], 0),
        ((AllRefused, 0..60), &[Testing, Withdrawn], 1),
        ((AllRefused, 0..100), &[Testing, Withdrawn], 0),
        ((NoImage, 0..75), &[Testing, Withdrawn], 2),
    ] {
        for app in [Slow, SlowButReady] {
            let mut it = one(app, std::slice::from_ref(&trouble));
            it.run_until(220);
            assert_eq!((&*states(&it), outcome(&it)), (expected, (true, true, deletions)));
        }
    }
}

#[test]
fn one_pod_that_is_killed_does_not_end_a_back_out_that_the_others_need() {
    let mut it = one(Quick, &[(NoImage, ALWAYS), (NoNetwork, 100..150)]);
    it.run_until(100);
    it.scale(0, 2);
    it.run_until(220);
    assert_eq!(states(&it), [Testing, BackedOut, Withdrawn, Testing, BackedOut]);
    assert!(it.is_ready(0));
}

#[test]
fn a_refusal_that_is_not_ours_earns_no_blame_whenever_it_ends() {
    for trouble in [AllRefused, RefusedByName] {
        for end in [100, 200, 400, 700, 1400, 2400, 3400] {
            let mut it = one(Quick, &[(trouble, 0..end)]);
            it.run_until(end + 1100);
            let trials = states(&it).into_iter().filter(|it| *it == Testing).count();
            assert!(it.is_ready(0) && !states(&it).contains(&BackedOut), "{:?}", it.workloads);
            assert!(trials as u64 <= 1 + end / 1200, "{:?}", it.workloads);
        }
    }
}

#[test]
fn a_stateful_set_that_has_run_out_of_events_has_the_same_trial() {
    for (trouble, expected, has_sidecar) in [
        ((SidecarRefused, ALWAYS), &[Testing, BackedOut][..], false),
        ((AllRefused, 0..24), &[], true),
        ((AllRefused, 0..150), &[Testing, Withdrawn], true),
    ] {
        let mut it = one(Quick, &[trouble, (OwnerIsSilenced, ALWAYS)]);
        it.workloads[0].kind = "StatefulSet";
        it.run_until(180);
        assert_eq!((&*states(&it), outcome(&it)), (expected, (true, has_sidecar, 0)));
    }
}

#[test]
fn a_silent_stateful_set_that_may_be_waiting_for_a_pod_is_not_taken_to_be_refused() {
    let mut it = one(Migration, &[(SidecarRefused, 2..999), (OwnerIsSilenced, ALWAYS)]);
    it.workloads[0].kind = "StatefulSet";
    it.run_until(2);
    it.scale(0, 2);
    it.run_until(95);
    assert_eq!(states(&it), []);
}

#[test]
fn an_old_refusal_does_not_make_a_short_one_seem_long() {
    let mut it = one(Quick, &[(AllRefused, 0..3), (AllRefused, 300..324)]);
    for (second, replicas) in [(200, 0), (300, 1)] {
        it.run_until(second);
        it.scale(0, replicas);
    }
    it.run_until(400);
    assert_eq!((states(&it), outcome(&it)), (vec![], (true, true, 0)));
}

#[test]
fn a_kill_without_the_sidecar_is_undone_with_no_event_or_no_mark() {
    let mut it = one(Slow, &[(NoImage, 0..40), (EventsAreLost, ALWAYS)]);
    it.run_until(120);
    assert_eq!(outcome(&it), (true, true, 2));

    let mut it = one(Slow, &[(NoImage, 0..40)]);
    while outcome(&it).1 {
        it.run_until(it.now + 1);
        assert!(it.now < 60);
    }
    it.store_back_outs(0, Vec::new());
    it.run_until(120);
    assert_eq!((states(&it), outcome(&it)), (vec![Testing], (true, true, 2)));
}

#[test]
fn a_fault_that_is_not_ours_is_never_blamed_on_us() {
    for (trouble, expected) in [(AllRefused, &[Testing, Withdrawn][..]), (NoDatabase, &[])] {
        let mut it = one(Quick, &[(trouble, ALWAYS)]);
        it.run_until(900);
        assert_eq!((&*states(&it), outcome(&it).2), (expected, 0));
    }
}

#[test]
fn a_withdrawal_does_not_hide_a_real_cause_once_its_reason_has_gone() {
    for real in OURS {
        let mut it = one(Quick, &[(real, ALWAYS), (AllRefused, 0..100)]);
        it.run_until(400);
        assert_eq!(states(&it), [Testing, Withdrawn, Testing, BackedOut], "{real:?}");
    }
    let mut it = one(Quick, &[(NoImage, ALWAYS), (NoDatabase, 0..100)]);
    it.run_until(200);
    assert_eq!((states(&it), outcome(&it)), (vec![Testing, Withdrawn], (true, false, 1)));
    it.workloads[0].replicas = 2;
    it.run_until(260);
    assert!(it.is_ready(0));
}

#[test]
fn a_back_out_lapses_and_each_repeat_lasts_twice_as_long_up_to_a_day() {
    let mut it = one(Quick, &[(NoImage, 0..2000)]);
    for (second, has_sidecar) in [(800, false), (1000, true), (2700, false), (2900, true)] {
        it.run_until(second);
        it.replace_pods(0);
        it.run_until(second + 10);
        assert_eq!(outcome(&it).1, has_sidecar, "{second}");
    }
    assert_eq!(states(&it), [Testing, BackedOut, Lapsed, Testing, BackedOut, Lapsed]);
    it.run_until(3000);
    assert_eq!(it.back_outs[&0], []);

    for (repeats, minutes) in [(0, 15), (1, 30), (6, 960), (7, 1440), (u32::MAX, 1440)] {
        let back_out = json!({"revision": "", "state": "backed_out", "cause": "pod_refused", "message": "", "at": timestamp(at(0)), "repeats": repeats});
        let back_out: crate::report::BackOut = serde_json::from_value(back_out).unwrap();
        let end = 60 * minutes;
        assert_eq!([end - 1, end].map(|it| back_out.keeps_sidecar_out(at(it))), [true, false]);
    }
}

#[test]
fn an_app_that_can_run_neither_way_is_tried_ever_more_rarely() {
    let mut it = one(Slow, &[(NoImage, ALWAYS)]);
    it.run_until(4 * 3600);
    let trials = it.workloads[0].states.iter().filter(|(_, state)| *state == Testing);
    let minutes = Vec::from_iter(trials.map(|(second, _)| second / 60));
    assert_eq!((minutes, outcome(&it).2), (vec![0, 16, 46, 106, 227], 10));
}

#[test]
fn a_pod_that_has_got_well_behind_a_frozen_watch_is_neither_marked_nor_deleted() {
    let mut it = one(Quick, &[(NoImage, 0..8)]);
    it.run_until(5);
    it.freeze_pod_watch(50);
    it.run_until(100);
    assert_eq!((states(&it), outcome(&it)), (vec![], (true, true, 0)));
}

/// The simulation itself asserts that no pod is deleted while its app runs, and that we are blamed only
/// on proof.
#[test]
fn whatever_happens_no_running_app_is_lost_deletions_are_bounded_and_all_are_ready_in_the_end() {
    const CALM_AT: u64 = 2400;
    // An owner waits up to 1,000 s after a refusal. A pod may then be stuck, be killed, and be replaced.
    const RECOVERY: u64 = 1000 + 500;
    let seeds = std::env::var("BACK_OUT_SEEDS").map_or(30, |count| count.parse().unwrap());
    let (mut deletions, mut states) = (0, BTreeSet::new());
    for seed in 0..seeds {
        let mut random = Rng::with_seed(seed);
        let workloads = Vec::from_iter((0..4).map(|_| {
            let troubles = Vec::from_iter((0..random.usize(1..=4)).map(|_| {
                let start = random.choice([0, 0, 600, 1200, 1800]).unwrap() + random.u64(..40);
                let length = random.choice([20, 50, 75, 300, CALM_AT]).unwrap();
                (*random.choice(Trouble::VARIANTS).unwrap(), start..CALM_AT.min(start + length))
            }));
            let app = *random.choice(App::VARIANTS).unwrap();
            let mut workload = Workload::new(app, random.usize(1..=4), &troubles);
            workload.kind =
                random.choice(["ReplicaSet", "StatefulSet", "DaemonSet", "Job"]).unwrap();
            workload
        }));
        let mut it = Simulation::new(seed, workloads, seed % 8 != 7);
        it.is_stormy = seed % 2 == 1;
        for rollout in [610, 1210, 1810] {
            it.run_until(rollout);
            (0..4).for_each(|index| it.replace_pods(index));
        }
        it.run_until(CALM_AT);
        it.is_stormy = false;
        it.run_until(CALM_AT + RECOVERY);
        for (index, workload) in it.workloads.iter().enumerate() {
            // We may not delete a Job's pod, so one that went without the latch can't get it back.
            let is_beyond_help =
                workload.kind == "Job" && matches!(workload.app, Slow | SlowButReady);
            assert!(it.is_ready(index) || is_beyond_help, "seed {seed}: {workload:?}");
            // Each of the four sets of pods may be replaced by the other kind and back, and once more after a lapse.
            assert!(workload.deletions <= 4 * 3 * workload.replicas, "seed {seed}: {workload:?}");
            deletions += workload.deletions;
            states.extend(workload.states.iter().map(|(_, state)| <&str>::from(*state)));
        }
    }
    assert!(deletions as u64 > seeds && states.len() == 5, "{deletions} {states:?}");
}
