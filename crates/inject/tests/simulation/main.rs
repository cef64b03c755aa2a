//! The twin simulation: a random app with random probes lives twice under a model of the kubelet,
//! once as it was written and once through `inject`'s real plan and the real gate.
//!
//! `story` makes up the pod, the app and the disturbances, `kubelet` runs one container, `sidecar`
//! does the gate's work in virtual time, and `promise` compares the two runs. The twin restarts
//! whenever the injected container does, so that each run has one to be compared with.
//!
//! `TWIN_LIVES` sets the number of lives. A failure names its seed, and `TWIN_SEED` starts there.

#![allow(clippy::restriction)]

extern crate readylatch_inject as inject;

#[path = "../../../gate/tests/proof/fault.rs"]
pub mod fault;
mod kubelet;
mod promise;
mod sidecar;
mod story;

use std::collections::BTreeMap;

use fastrand::Rng;
use gate::Rule;
use inject::{Action, Job};
use model::{Probe, Status, config::RawSettings};
use serde_json::Value;

use self::{
    kubelet::Kubelet,
    promise::{Breach, Comparison, Exception, Past},
    sidecar::{Handler, Sidecar},
    story::{App, Disturbances, STEP},
};
use crate::fault::Fault;

/// Most of the cost is in `inject`, so each pod is used several times.
const LIVES_PER_POD: u64 = 10;
const RUNS_PER_LIFE: usize = 3;

#[derive(Debug, Default)]
struct Tally {
    runs: u64,
    /// Runs in which the twin was killed and the injected container was not.
    spared: u64,
    /// The answers that were given under each hold, or by one of the rules that end a hold.
    rules: BTreeMap<String, u64>,
    /// The runs that each exception was needed for.
    exceptions: BTreeMap<Exception, u64>,
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

/// `tamper` changes the injected pod as a fault in inject would.
fn simulate(
    lives: u64,
    fault: Option<Fault>,
    tamper: fn(&mut Value),
) -> Result<Tally, (Breach, String)> {
    let mut tally = Tally::default();
    let first_seed = number("TWIN_SEED").unwrap_or_default();
    for seed in first_seed..first_seed + lives / LIVES_PER_POD {
        let mut random = Rng::with_seed(seed);
        let (native, flags) = (story::pod(&mut random), story::flags(&mut random));
        let job = Job { action: Action::Inject(flags.clone()), as_patch: false };
        let injected = inject::documents::rewrite(&native.to_string(), &job, &Default::default())
            .unwrap()
            .text;
        let mut injected = serde_json::from_str(&injected).unwrap();
        tamper(&mut injected);
        for _ in 0..LIVES_PER_POD {
            live(&native, &injected, &flags, fault, &mut random, &mut tally).map_err(
                |(breach, what)| (breach, format!("TWIN_SEED={seed}: {flags:?}\n{native}\n{what}")),
            )?;
        }
    }
    Ok(tally)
}

fn live(
    native: &Value,
    injected: &Value,
    flags: &RawSettings,
    fault: Option<Fault>,
    random: &mut Rng,
    tally: &mut Tally,
) -> Result<(), (Breach, String)> {
    let length = story::length(random);
    let disturbances = Disturbances::random(random, length);
    let mut kubelet = Kubelet::new(injected, random);
    let mut sidecar = Sidecar::new(injected, &disturbances, fault);
    let (mut now, mut past) = (0, Past::default());
    for _ in 0..RUNS_PER_LIFE {
        let app = App::random(random, now, length);
        let mut twin_kubelet = kubelet.twin(native);
        let twin = twin_kubelet.run(&app, None, length);
        let ours = kubelet.run(&app, sidecar.as_mut(), length);
        let liveness = ours.attempts.iter().filter(|it| it.probe == Probe::Liveness);
        let passed =
            liveness.clone().find(|it| matches!(it.answer.decision, Some((Status::Pass, _))));
        past.first_healthy_at = past.first_healthy_at.or(passed.map(|it| it.ended_at));
        let comparison = Comparison {
            flags,
            past,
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
            let is_by_standby = disturbances.outage.contains(&attempt.began_at)
                && kubelet.specs[attempt.probe].is_some_and(|it| it.handler == Handler::Network);
            let rule = match attempt.answer.decision {
                Some((_, Rule::Held(hold))) => format!("{hold:?}"),
                Some((Status::Fail, rule @ (Rule::IdleBoot | Rule::LivenessFailures))) => {
                    format!("{rule:?}")
                }
                Some(_) if is_by_standby => "Standby".into(),
                _ => continue,
            };
            *tally.rules.entry(rule).or_default() += 1;
        }
        past.was_idle = sidecar.as_ref().is_some_and(|it| it.has_failed_as_idle)
            && ours.outline.latched_at.is_none();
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
fn the_promise_holds_beside_a_twin_and_each_exception_occurs_but_rarely() {
    let tally = simulate(number("TWIN_LIVES").unwrap_or(5000), None, |_| {})
        .unwrap_or_else(|(breach, story)| panic!("{breach:?}: {story}"));
    println!("{tally:#?}");
    assert!(tally.spared > 0);
    let rules = "Busy DependencyDown IdleBoot LivenessFailures PeersFailing Recovering ResidentLost Standby";
    assert_eq!(Vec::from_iter(tally.rules.into_keys()).join(" "), rules);
    for (exception, cap) in Exception::CAPS {
        let runs = tally.exceptions.get(&exception).copied().unwrap_or_default();
        assert!((1..=tally.runs * cap / 10_000).contains(&runs), "{exception:?}: {runs}");
    }
}

#[test]
fn it_finds_each_fault_that_is_put_back_into_the_gate() {
    for (fault, breach) in [
        (Fault::NoResultRepeatsFailure, Breach::KilledWhereTheTwinLives),
        (Fault::PausePassesEveryStartup, Breach::ReadyTooSoon),
        (Fault::StartupDelayIgnored, Breach::ReadyTooSoon),
        (Fault::PauseNeverEnds, Breach::SparedWithoutAHold),
        (Fault::HoldNeedsNoCause, Breach::SparedWithoutAHold),
        (Fault::HoldNeverEnds, Breach::SparedWithoutAHold),
        (Fault::PassKeepsHoldTimer, Breach::FailedUnderAHold),
        (Fault::SparedStaysReady, Breach::ReadyWhileSpared),
        (Fault::EveryBootMayBeIdle, Breach::FailedUnderAHold),
        (Fault::ActivityIgnored, Breach::FailedUnderAHold),
    ] {
        let found = simulate(50_000, Some(fault), |_| {}).unwrap_err();
        assert_eq!(found.0, breach, "{fault:?}: {}", found.1);
    }
}

/// Adds a key to the container's part of the sidecar's config, unless it has that key.
fn add_to_config(pod: &mut Value, key: &str, value: &str) {
    let variables = pod.pointer_mut("/spec/initContainers/0/env").and_then(Value::as_array_mut);
    let mut variables = variables.into_iter().flatten();
    if let Some(config) = variables.find(|it| it["name"] == "READYLATCH_CONFIG_INLINE")
        && let Some(text) = config["value"].as_str().filter(|text| !text.contains(key))
    {
        config["value"] = format!("{text}    {key}: {value}\n").into();
    }
}

#[test]
fn no_exception_hides_a_fault_of_inject() {
    type Tamper = fn(&mut Value);
    let faults: [(&str, Tamper); 4] = [
        ("a lower threshold", |pod| {
            if let Some(liveness) = pod.pointer_mut("/spec/containers/0/livenessProbe") {
                liveness["failureThreshold"] = 1.into();
            }
        }),
        ("a deadline that nobody set", |pod| add_to_config(pod, "startupDeadline", "20s")),
        ("no standby", |pod| add_to_config(pod, "standby", "false")),
        ("liveness in the middle of a startupProbe's time", |pod| {
            if pod.to_string().contains("startupPeriod") {
                add_to_config(pod, "enforceAfter", "1s");
            }
        }),
    ];
    for (fault, tamper) in faults {
        let (breach, story) = simulate(50_000, None, tamper).expect_err(fault);
        let expected = [Breach::KilledWhereTheTwinLives, Breach::FailedWhereTheTwinPasses];
        assert!(expected.contains(&breach), "{fault}: {breach:?}: {story}");
    }
}
