//! What becomes of a startupProbe.

use super::*;
use crate::support::assert_has;

const PROGRESS: &str = "--progress http://:1/ --stall-timeout 1m";

fn with_startup(fields: &str, others: &str) -> Value {
    pod(&format!("startupProbe: {{tcpSocket: {{port: 1}}, {fields}}}, {others}"))
}

#[test]
fn it_stays_with_its_threshold_raised_to_reach_enforce_after_and_never_lowered() {
    let (short, two_hours) = ("periodSeconds: 5, failureThreshold: 9", "failureThreshold: 720");
    for (flags, fields, threshold, said) in [
        ("", short, 360, "budget is raised from 45s to 30m"),
        ("", "initialDelaySeconds: 605", 120, "budget is raised from 10m35s to 30m5s"),
        ("--enforce-after 45m", short, 540, "raised from 45s to 45m"),
        ("--enforce-after 45m", two_hours, 720, "keeps its budget of 2h"),
        ("--enforce-after never", two_hours, i32::MAX, "budget of 2h now has no end"),
        ("--probes live,ready", short, 9, "keeps its budget of 45s"),
    ] {
        let original = with_startup(fields, &format!("{LIVE}, {READY}"));
        let out = injected(flags, &original);
        assert_eq!(app(&out)["startupProbe"]["failureThreshold"], threshold, "{flags} {fields}");
        assert_has(&ran(&format!("inject {flags}"), &original).err, said);
    }
}

#[test]
fn for_a_deadline_or_a_stall_timeout_it_moves_into_the_gate_with_its_timing() {
    let timing = "initialDelaySeconds: 25, periodSeconds: 7, timeoutSeconds: 4";
    for flags in ["--startup-deadline 10m", PROGRESS] {
        let out = injected(flags, &with_startup(timing, &format!("{LIVE}, {READY}")));
        assert!(app(&out).get("startupProbe").is_none());
        let gate = &gates(&out)["app"];
        assert_eq!(gate["startup"], yaml("[{tcpSocket: {port: 1}, timeout: 4s}]"));
        assert_eq!([&gate["startupDelay"], &gate["startupPeriod"]], ["25s", "7s"]);
        assert_eq!(app(&out)["readinessProbe"]["timeoutSeconds"], 1 + 4 + 1);
    }
}

#[test]
fn a_shorter_enforce_after_does_not_cut_the_budget_of_one_that_has_moved() {
    let original = with_startup("failureThreshold: 720", &format!("{LIVE}, {READY}"));
    let out = injected(&format!("{PROGRESS} --enforce-after 45m"), &original);
    assert_eq!(gates(&out)["app"]["enforceAfter"], "2h1s");
}

#[test]
fn where_it_has_to_stay_beside_a_limit_inject_says_what_that_limit_cannot_do() {
    let both = with_startup("failureThreshold: 30", &format!("{LIVE}, {READY}"));
    let mut command = both.clone();
    command["spec"]["containers"][0]["startupProbe"] =
        yaml("{exec: {command: [a]}, failureThreshold: 30}");
    for (flags, original, why) in [
        ("--probes live,startup", &both, "no readiness probe of ours"),
        ("--probes ready,startup", &both, "no liveness probe points at the sidecar"),
        ("", &command, "it is a command"),
    ] {
        for (limit, threshold, cannot) in [
            ("--startup-deadline 1m", 30, "--startup-deadline can't end a boot before"),
            ("--startup-deadline 1h", 360, "raised from 5m to 1h"),
            (PROGRESS, 180, "--stall-timeout can't act until it has passed"),
        ] {
            let out = injected(&format!("{flags} {limit}"), original);
            assert_eq!(app(&out)["startupProbe"]["failureThreshold"], threshold);
            let said = ran(&format!("inject {flags} {limit}"), original).err;
            assert_has(&said, why);
            assert_has(&said, cannot);
        }
    }
}

#[test]
fn eject_keeps_a_threshold_that_was_changed_after_inject() {
    let mut out = injected("", &with_startup("failureThreshold: 9", LIVE));
    out["spec"]["containers"][0]["startupProbe"]["failureThreshold"] = 500.into();
    assert_eq!(rewritten("eject", &out), with_startup("failureThreshold: 500", LIVE));
}

#[test]
fn a_deadline_that_ends_before_the_first_check_is_pointed_out() {
    let late = with_startup("initialDelaySeconds: 600", &format!("{LIVE}, {READY}"));
    assert!(app(&injected("--startup-deadline 5m", &late))["startupProbe"].is_object());
    assert_has(&ran("inject --startup-deadline 5m", &late).err, "it begins after the deadline");
    let probe = "{tcpSocket: {port: 1}, initialDelaySeconds: 600}";
    let late = pod(&format!("livenessProbe: {probe}, readinessProbe: {probe}"));
    let said = |limit| ran(&format!("inject --startup-deadline {limit}"), &late).err;
    assert_eq!(["5m", "1h"].map(|limit| said(limit).contains("will fail once")), [true, false]);
}
