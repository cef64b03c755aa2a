//! Holds, checks that the settings give, and the hooks that keep evidence.

use serde_json::json;

use super::*;
use crate::support::assert_has;

const BEAT: &str = "file:///run/app/beat?max-age=30s";
const MOUNT: &str = "volumeMounts: [{name: run, mountPath: /run/app}]";

fn hook(pod: &Value, kind: &str) -> String {
    words(&app(pod)["lifecycle"][kind]["exec"]["command"])
}

#[test]
fn holds_reach_the_config_and_the_liveness_probe_gets_time_for_their_checks() {
    let flags = "--depends-on tcp://db:5432 --depends-on http://cache/ --hold-when busy,progress \
                 --progress http://:1/ --stall-timeout 1m --max-hold 1h --observe --latch-on live";
    let out = injected(flags, &pod(&format!("{LIVE}, {READY}")));
    let gate = &gates(&out)["app"];
    assert_eq!(gate["dependsOn"][0], yaml("{tcpSocket: {port: 5432, host: db}, timeout: 1s}"));
    assert_eq!(
        json!(["holdWhen", "maxHold", "observe", "latchOn"].map(|key| &gate[key])),
        yaml("[[busy, progress], 1h, true, live]")
    );
    assert_eq!(
        ["livenessProbe", "readinessProbe"].map(|it| &app(&out)[it]["timeoutSeconds"]),
        [4, 2]
    );

    let wrapped =
        injected("--depends-on tcp://db:1", &pod("livenessProbe: {exec: {command: [a]}}"));
    assert_has(
        &words(&app(&wrapped)["livenessProbe"]["exec"]["command"]),
        "--timeout 1s --hold-timeout 1s -- a",
    );
    assert_eq!(app(&wrapped)["livenessProbe"]["timeoutSeconds"], 4);
}

#[test]
fn a_later_inject_can_take_each_setting_back() {
    let original = pod(&format!("{LIVE}, {MOUNT}"));
    let on = format!(
        "--depends-on tcp://db:1 --hold-when busy --observe --latch-on live --ready {BEAT} --on-kill [\"a\"]"
    );
    let off = "inject --depends-on none --hold-when none --observe=false --latch-on ready --ready none --on-kill none";
    let (back, plain) = (rewritten(off, &injected(&on, &original)), injected("", &original));
    assert_eq!((app(&back), gates(&back)), (app(&plain), gates(&plain)));
}

#[test]
fn a_hold_on_progress_for_all_containers_is_for_those_that_show_it() {
    let both = pod_with("", &format!("{{name: web, {LIVE}}}, {{name: db, {LIVE}}}"));
    let both = annotated("readylatch/progress.db: activity", both);
    let gates = gates(&injected("--hold-when busy,progress --stall-timeout 1m", &both));
    assert_eq!(
        [&gates["web"]["holdWhen"], &gates["db"]["holdWhen"]],
        [&json!(["busy"]), &json!(["busy", "progress"])]
    );
    assert_eq!(gates["db"]["progress"], "activity");
}

#[test]
fn activity_can_be_given_for_all_containers() {
    let both = pod_with("", &format!("{{name: web, {LIVE}}}, {{name: db, {LIVE}}}"));
    let gates = gates(&injected("--progress activity --stall-timeout 1m", &both));
    assert_eq!([&gates["web"]["progress"], &gates["db"]["progress"]], ["activity"; 2]);
}

#[test]
fn a_worker_with_no_probes_gets_a_heartbeat_and_keeps_timing_that_is_changed_later() {
    let original = pod(MOUNT);
    let mut out = injected(&format!("--live {BEAT} --ready {BEAT}"), &original);
    assert_eq!(app(&out)["livenessProbe"]["httpGet"]["path"], "/livez");
    assert_eq!(
        gates(&out)["app"]["readiness"][0]["file"],
        yaml("{path: /run/app/beat, maxAge: 30s}")
    );
    assert_eq!(
        sidecar(&out)["volumeMounts"].as_array().unwrap()[1..],
        [yaml("{name: run, mountPath: /run/app, readOnly: true}")]
    );
    out["spec"]["containers"][0]["livenessProbe"]["periodSeconds"] = 2.into();
    assert_eq!(rewritten("inject", &out), out);
    assert_eq!(rewritten("eject", &out), original);
    assert_eq!(rewritten("inject --live none --ready none", &out), original);
    out["spec"]["containers"][0]["livenessProbe"]["timeoutSeconds"] = 9.into();
    let again = rewritten("inject", &out);
    assert_eq!(gates(&again)["app"]["liveness"][0]["timeout"], "9s");
    assert_eq!(rewritten("inject", &again), again);
}

#[test]
fn a_check_replaces_any_handler_and_keeps_the_probes_timing() {
    for handler in ["exec: {command: [a]},", "tcpSocket: {port: 1, host: db},", ""] {
        let original =
            pod(&format!("livenessProbe: {{{handler} periodSeconds: 7, timeoutSeconds: 5}}"));
        let out = injected("--live tcp://:9", &original);
        assert_eq!(
            app(&out)["livenessProbe"],
            yaml(
                "{httpGet: {path: /livez, port: 7311, scheme: HTTP}, periodSeconds: 7, timeoutSeconds: 6}"
            )
        );
        assert_eq!(gates(&out)["app"]["liveness"], yaml("[{tcpSocket: {port: 9}, timeout: 5s}]"));
    }
}

#[test]
fn on_kill_gets_half_of_the_grace_period_and_then_runs_the_apps_own_hook() {
    let flags = r#"--on-kill ["jcmd","1"]"#;
    let own = "lifecycle: {preStop: {exec: {command: [drain]}}}";
    assert_eq!(
        hook(&injected(flags, &pod(&format!("{LIVE}, {own}"))), "preStop"),
        r#"/readylatch/readylatch prestop --state-dir /readylatch --on-kill ["jcmd","1"] --failure-threshold 3 --timeout 15s -- drain"#
    );
    let probe =
        "livenessProbe: {grpc: {port: 1}, failureThreshold: 5, terminationGracePeriodSeconds: 3}";
    assert!(
        hook(&injected(flags, &pod(probe)), "preStop").ends_with("threshold 5 --timeout 1s500ms")
    );
    assert_eq!(app(&injected(flags, &pod(READY)))["lifecycle"].get("preStop"), None);
    assert_has(&ran(&format!("inject {flags}"), &pod(READY)).err, "--on-kill, to no effect");
}

#[test]
fn the_hook_is_told_of_another_termination_log_and_leaves_a_fallback_to_logs_alone() {
    for (field, ending) in [
        ("terminationMessagePath: /dev/termination-log", "--state-dir /readylatch"),
        ("terminationMessagePath: /tmp/why", "--termination-log /tmp/why"),
        ("terminationMessagePolicy: FallbackToLogsOnError", "--termination-log none"),
    ] {
        assert!(
            hook(&injected("", &pod(&format!("{LIVE}, {field}"))), "postStart").ends_with(ending)
        );
    }
}

#[test]
fn what_cannot_work_is_refused_or_warned_of_with_the_way_out() {
    let (one, other) = (pod(LIVE), MOUNT.replace("name: run", "name: other"));
    let two = pod_with("", &format!("{{name: a, {MOUNT}}}, {{name: b, {other}}}"));
    let clashing = annotated(
        &format!("{{readylatch/live.a: '{BEAT}', readylatch/live.b: '{BEAT}'}}"),
        two.clone(),
    );
    for (flags, pod, code, words) in [
        ("--live tcp://:1", &two, 2, "readylatch/live.NAME"),
        ("", &clashing, 2, "two volumes at /run/app"),
        (&format!("--live {BEAT}"), &one, 2, "put it on a volume"),
        ("--live file:///readylatch/beat", &one, 2, "max-age=30s"),
        ("--ready tcp://db:1", &one, 2, "the pod's own address"),
        ("--on-kill jcmd", &one, 2, "a JSON array"),
        ("--on-kill []", &one, 2, "a JSON array"),
        ("--hold-when progress", &one, 2, "needs `progress`"),
        ("--depends-on tcp://db:1 --mesh istio", &one, 0, "never looks down"),
    ] {
        let ran = ran(&format!("inject {flags}"), pod);
        assert_has(&ran.err, words);
        assert_eq!((ran.code, ran.out.is_empty()), (code, code == 2), "{flags}");
    }
}

#[test]
fn only_a_pod_whose_liveness_can_be_held_on_peers_gets_a_token_and_only_in_the_sidecar() {
    let flags = "--hold-when peers --controller http://10.96.0.7:80/";
    let held = injected(flags, &pod(&format!("{READY}, {LIVE}")));
    assert_has(&words(&sidecar(&held)["args"]), "--controller 10.96.0.7");
    assert_eq!(app(&held)["livenessProbe"]["timeoutSeconds"], 3);
    let token = &held["spec"]["volumes"][1];
    assert_eq!(
        token["projected"]["sources"][0]["serviceAccountToken"]["audience"],
        "readylatch.internal"
    );
    assert_eq!(sidecar(&held)["volumeMounts"][1]["name"], token["name"]);
    assert_eq!(app(&held)["volumeMounts"].as_array().unwrap().len(), 1);
    for other in [
        injected(flags, &pod(READY)),
        injected("--controller a", &pod(LIVE)),
        rewritten("inject --hold-when none", &held),
    ] {
        let text = other.to_string();
        assert!(!text.contains("readylatch-token") && !text.contains("controller"), "{text}");
    }
    let wrapped = injected("--hold-when peers", &pod("livenessProbe: {exec: {command: [check]}}"));
    assert_has(&words(&app(&wrapped)["livenessProbe"]["exec"]["command"]), "--hold-timeout 1s");
    assert_has(
        &words(&sidecar(&wrapped)["args"]),
        "--controller readylatch-controller.readylatch.svc",
    );
}
