//! What a startupProbe can't do.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, get, injected, pod, reporting_pod, with},
    namespace::Namespace,
    support::{assert_has, in_project},
};

fn with_startup_budget(seconds: u32, pod: Value) -> Value {
    let mut probe = get("/ready");
    probe["failureThreshold"] = (seconds / 2).into();
    with(pod, json!({"startupProbe": probe}))
}

const FOLLOW_PROGRESS: &str = "--progress http://:8080/progress --stall-timeout 10s";

#[test]
fn a_boot_of_five_times_the_native_budget_lives_while_it_makes_progress() {
    let namespace = Namespace::unique();
    let slow = |name| with_startup_budget(6, reporting_pod(name, 30, 100));
    let native = namespace.start(slow("native"));
    let ours = namespace.start(injected(FOLLOW_PROGRESS, slow("ours")));
    native.crash_loops();
    ours.becomes_ready_after(0);
}

#[test]
fn a_boot_that_hangs_early_is_restarted_long_before_a_generous_native_budget_runs_out() {
    let namespace = Namespace::unique();
    let hanging = |name| with_startup_budget(600, reporting_pod(name, 10, 7));
    let native = namespace.start(hanging("native"));
    let ours = namespace.start(injected(FOLLOW_PROGRESS, hanging("ours")));
    namespace.until("ours is restarted", || ours.restarts() > 0);
    assert_eq!(native.restarts(), 0);
    let ended = &ours.app()["lastState"]["terminated"];
    println!("the hung boot ran from {} to {}", ended["startedAt"], ended["finishedAt"]);
    let failure = &ours.gate()["boots"][0]["last_failure"];
    assert_eq!(failure["cause"], "startup_stalled");
    assert_has(failure["message"].as_str().unwrap(), "ago: rebuilding index, 7%");
}

#[test]
fn a_frozen_app_lives_through_a_pause_and_is_restarted_after_it() {
    let namespace = Namespace::unique();
    let ours = namespace.start(injected("", pod("ours", 0)));
    ours.becomes_ready_after(0);
    let asked = Instant::now();
    // Without it, three timeouts and the restart would take under 15 s.
    ours.readylatch("pause 25s --reason breakpoint");
    ours.shell("kill -STOP $(pidof test-app)");
    namespace.until("readiness tells the truth", || ours.app()["ready"] == false);
    namespace.until("it is restarted", || ours.restarts() > 0);
    assert!(asked.elapsed() > Duration::from_secs(25));
    assert_has(&ours.log(), "liveness paused for 25s: breakpoint");
}

#[test]
fn a_debug_copy_that_only_sleeps_stays_up_with_its_probes_kept() {
    let namespace = Namespace::unique();
    let original = injected("--enforce-after 10s", with_startup_budget(10, pod("ours", 0)));
    namespace.start(original).becomes_ready_after(0);
    let copy = |name: &str, flags: &str| {
        namespace.kubectl(&format!(
            "debug ours --copy-to {name} --container app --profile restricted \
             --keep-liveness --keep-readiness --keep-startup {flags} -- sleep 1d"
        ));
        namespace.pod(name)
    };
    let paused = copy("paused", &format!("--custom {}", in_project("deploy/debug-profile.json")));
    copy("plain", "").crash_loops();
    let app = app_of(&mut paused.object()).take();
    assert!(app["livenessProbe"].is_object() && app["startupProbe"].is_object());
    assert_eq!((&paused.gate()["phase"], paused.restarts()), (&json!("paused"), 0));
}
