//! What must hold for any input to our parsers. `tests/fuzz` drives these with cargo-fuzz.

use std::time::Duration;

use crate::{
    api::probe::Probe,
    config::{
        check_spec::CheckDefaults,
        check_url, file,
        model::{Defaults, RawSettings},
        request_target,
    },
    gate::{Findings, MonotonicMs, OverrideKind, Policy, Request, Step},
    inject::{self, Action, Job},
    sidecar::History,
    state::saved::Saved,
};

pub fn check(text: &str) {
    for spec in check_url::split_list(text).into_iter().filter_map(|url| check_url::parse(url).ok())
    {
        let target = spec.resolve(&CheckDefaults::default()).unwrap().target;
        assert!(!target.address().host.is_empty() && !target.to_string().contains(['\r', '\n']));
    }
    if let Ok(target) = request_target::from_probe_path(text) {
        assert!(target.as_str().starts_with('/') && !target.as_str().contains([' ', '\r', '\n']));
    }
}

pub fn config(text: &str) {
    match file::parse(text, &Defaults::default()) {
        Ok(containers) => assert!(containers.iter().all(|c| !c.name.contains(['/', '.']))),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

/// Whatever the file said, a reset clears the latch.
pub fn state(text: &str) {
    let Ok(Saved::<History> { gate, notes: mut history, limits, .. }) = serde_json::from_str(text)
    else {
        return;
    };
    let mut gate = gate.with_policy(Policy { limits, ..Policy::default() });
    for now in [0, 5000, u64::MAX].map(MonotonicMs) {
        for probe in Probe::ALL {
            if let Step::Run(ticket) = gate.begin(Request::by_command(probe), now) {
                gate.finish(ticket, Findings::Progress(Some(now.0)), now);
            }
        }
        history.boots(&gate, now);
        history.timeline(now);
        history.close_boot(gate.generation(), now);
        gate.begin_override(OverrideKind::Pause, Duration::from_secs(1), None, now);
        assert!(gate.reset(None, now) && !gate.is_latched());
    }
}

/// Whatever inject writes, a second inject leaves alone, and eject accepts.
pub fn inject(text: &str) {
    let run = |action, text: &str| {
        inject::rewrite(text, &Job { action, as_patch: false })
            .map(|done| done.text)
            .map_err(|e| e.to_string())
    };
    let eject = |text| run(Action::Eject { without_probes: false }, text);
    let was_ejectable = eject(text).is_ok();
    let Ok(once) = run(Action::Inject(RawSettings::new()), text) else { return };
    assert_eq!(run(Action::Inject(RawSettings::new()), &once).as_ref(), Ok(&once));
    assert_eq!(eject(&once).err().filter(|_| was_ejectable), None);
}

#[test]
fn seeded_damage_to_good_inputs_breaks_no_rule() {
    let mut random = fastrand::Rng::with_seed(7);
    let targets = [
        (check as fn(&str), "http://me:pw@[::1]:80/a%20b?key=1#f grpcs://a:1/b"),
        (config, include_str!("../tests/fixtures/config.yaml")),
        (state, include_str!("../tests/fixtures/gate-format-1.json")),
        (inject, include_str!("../tests/fixtures/before-inject.yaml")),
    ];
    for (target, sample) in targets {
        for _ in 0..300 {
            let mut text: Vec<char> = sample.chars().collect();
            let at = random.usize(..text.len());
            let cut = at..text.len().min(at + random.usize(..4));
            text.splice(cut, random.choice(Vec::from_iter(" \n\t#&*:-,[]{}'\"%9é".chars())));
            target(&String::from_iter(text));
        }
    }
}
