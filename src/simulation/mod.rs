//! The twin simulation: a random app with random probes lives twice under a model of the kubelet,
//! once as it was written and once through `inject`'s real plan and the real gate.
//!
//! `story` makes up the pod, the app and the disturbances, `kubelet` runs one container, `sidecar`
//! does the gate's work in virtual time, and `promise` compares the two runs. The twin restarts
//! whenever the injected container does, so that each run has one to be compared with.
//!
//! `TWIN_LIVES` sets the number of lives. A failure names its seed, and `TWIN_SEED` starts there.

mod kubelet;
mod promise;
mod sidecar;
mod story;

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::Value;

use self::{
    kubelet::Kubelet,
    promise::{Breach, Comparison, Exception},
    sidecar::Sidecar,
    story::{App, Disturbances, STEP},
};
use crate::{
    gate::{Basis, Fault},
    inject::{self, Action, Job},
};

/// Most of the cost is in `inject`, so each pod is used several times.
const LIVES_PER_POD: u64 = 10;
const RUNS_PER_LIFE: usize = 3;

#[derive(Debug, Default)]
struct Tally {
    runs: u64,
    /// Runs in which the twin was killed and the injected container was not.
    spared: u64,
    /// The liveness probes that passed under each hold.
    held: BTreeMap<String, u64>,
    /// The runs that each exception was needed for.
    exceptions: BTreeMap<Exception, u64>,
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

fn simulate(lives: u64, fault: Option<Fault>) -> Result<Tally, (Breach, String)> {
    let mut tally = Tally::default();
    let first_seed = number("TWIN_SEED").unwrap_or_default();
    for seed in first_seed..first_seed + lives / LIVES_PER_POD {
        let mut random = Rng::with_seed(seed);
        let (native, flags) = (story::pod(&mut random), story::flags(&mut random));
        let job = Job { action: Action::Inject(flags.clone()), as_patch: false };
        let injected =
            inject::rewrite(&native.to_string(), &job, &Default::default()).unwrap().text;
        let injected = serde_json::from_str(&injected).unwrap();
        for _ in 0..LIVES_PER_POD {
            live(&native, &injected, fault, &mut random, &mut tally).map_err(
                |(breach, what)| (breach, format!("TWIN_SEED={seed}: {flags:?}\n{native}\n{what}")),
            )?;
        }
    }
    Ok(tally)
}

fn live(
    native: &Value,
    injected: &Value,
    fault: Option<Fault>,
    random: &mut Rng,
    tally: &mut Tally,
) -> Result<(), (Breach, String)> {
    let length = story::length(random);
    let disturbances = Disturbances::random(random, length);
    let mut kubelet = Kubelet::new(injected, random);
    let mut sidecar = Sidecar::new(injected, &disturbances, fault);
    let mut now = 0;
    for _ in 0..RUNS_PER_LIFE {
        let app = App::random(random, now, length);
        let mut twin_kubelet = kubelet.twin(native);
        let twin = twin_kubelet.run(&app, None, length);
        let ours = kubelet.run(&app, sidecar.as_mut(), length);
        let comparison = Comparison {
            app: &app,
            disturbances: &disturbances,
            native: &twin_kubelet.specs,
            injected: &kubelet.specs,
            policy: sidecar.as_ref().map(Sidecar::policy).unwrap_or_default(),
            twin: &twin,
            ours: &ours,
        };
        let exceptions = comparison.judge().map_err(|(breach, attempt)| {
            let (ours, twin) = (&ours.outline, &twin.outline);
            let story = format!("{app:?}\n{disturbances:?}\nours: {ours:?}\ntwin: {twin:?}");
            (breach, format!("{story}\n{attempt:?}"))
        })?;
        for exception in exceptions {
            *tally.exceptions.entry(exception).or_default() += 1;
        }
        for attempt in &ours.attempts {
            if let Some((_, Basis::Held(hold))) = attempt.answer.decision {
                *tally.held.entry(format!("{hold:?}")).or_default() += 1;
            }
        }
        tally.runs += 1;
        tally.spared +=
            u64::from(twin.outline.killed_by.is_some() && ours.outline.killed_by.is_none());
        now = ours.outline.ended_at + STEP * random.u64(1..20);
        if now >= length {
            break;
        }
    }
    Ok(())
}

#[test]
fn the_promise_holds_beside_a_twin_and_each_exception_occurs() {
    let tally = simulate(number("TWIN_LIVES").unwrap_or(5000), None)
        .unwrap_or_else(|(breach, story)| panic!("{breach:?}: {story}"));
    println!("{tally:#?}");
    assert!(tally.spared > 0);
    assert_eq!(Vec::from_iter(tally.held.keys()), ["Busy", "DependencyDown", "Recovering"]);
    assert_eq!(Vec::from_iter(tally.exceptions.into_keys()), Exception::ALL);
}

#[test]
fn it_finds_each_fault_that_is_put_back() {
    for (fault, breach) in [
        (Fault::NoResultRepeatsFailure, Breach::KilledWhereTheTwinLives),
        (Fault::PausePassesEveryStartup, Breach::ReadyTooSoon),
        (Fault::StartupDelayIgnored, Breach::ReadyTooSoon),
        (Fault::PauseNeverEnds, Breach::SparedWithoutAHold),
        (Fault::HoldNeedsNoCause, Breach::SparedWithoutAHold),
        (Fault::HoldNeverEnds, Breach::SparedWithoutAHold),
        (Fault::PassKeepsHoldTimer, Breach::FailedUnderAHold),
    ] {
        let found = simulate(20_000, Some(fault)).unwrap_err();
        assert_eq!(found.0, breach, "{fault:?}: {}", found.1);
    }
}
