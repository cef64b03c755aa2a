//! What inject does by default so that a pod is no worse off: our readiness probe, the limit on a
//! boot, the standby, and a folder that one container can't turn against another.

use super::*;
use crate::support::assert_has;

const COMMAND: &str = "livenessProbe: {exec: {command: [a]}}";

#[test]
fn a_container_with_only_a_liveness_probe_gets_our_readiness_probe() {
    let out = injected("", &pod("livenessProbe: {exec: {command: [a]}, failureThreshold: 5}"));
    let expected = "{httpGet: {path: /readyz, port: 7311, scheme: HTTP}, periodSeconds: 2, \
                    timeoutSeconds: 5, failureThreshold: 2}";
    assert_eq!(app(&out)["readinessProbe"], yaml(expected));
    let gate = gates(&out)["app"].take();
    assert_eq!(
        (&gate["readinessFollowsLiveness"], &gate["livenessFailureThreshold"]),
        (&json!(true), &json!(5))
    );

    let by_exec = injected("--style exec", &pod(LIVE));
    assert_eq!(app(&by_exec)["readinessProbe"]["periodSeconds"], 10);
    assert_has(&words(&app(&by_exec)["readinessProbe"]["exec"]["command"]), "probe ready");
    assert!(app(&injected("--probes live", &pod(LIVE))).get("readinessProbe").is_none());
    assert_has(&ran("inject --probes live", &pod(LIVE)).err, "stays Ready while we spare it");
}

#[test]
fn beside_a_container_with_a_readiness_probe_it_keeps_its_own_until_it_is_asked_for() {
    let two = pod_with("", &format!("{{name: a, {LIVE}, {READY}}}, {{name: b, {LIVE}}}"));
    assert_eq!(injected("", &two)["spec"]["containers"][1], two["spec"]["containers"][1]);
    assert_has(&ran("inject", &two).err, "b has only a liveness probe, and keeps it; to give it");
    let asked = injected("", &annotated("readylatch/latch-on.b: live", two));
    assert_eq!(gates(&asked)["b"]["readinessFollowsLiveness"], true);
}

#[test]
fn our_readiness_probe_keeps_its_tuning_and_gives_way_to_one_of_the_users() {
    let mut tuned = injected("", &pod(LIVE));
    tuned["spec"]["containers"][0]["readinessProbe"]["periodSeconds"] = 7.into();
    assert_eq!(rewritten("inject", &tuned), tuned);
    let flag = "--ready tcp://:1";
    assert_eq!(rewritten(&format!("inject {flag}"), &tuned), injected(flag, &pod(LIVE)));
    let both = pod(&format!("{LIVE}, {READY}"));
    tuned["spec"]["containers"][0]["readinessProbe"] = app(&both)["readinessProbe"].clone();
    assert_eq!(rewritten("inject", &tuned), injected("", &both));
}

#[test]
fn the_default_limit_is_30_minutes_and_one_on_an_idle_boot_never_cuts_a_startup_probe_short() {
    let startup = format!("{LIVE}, startupProbe: {{tcpSocket: {{port: 1}}, failureThreshold: 30}}");
    for (flags, probes, after, if_idle) in [
        ("", LIVE, "30m", None),
        ("", &startup, "30m", None),
        ("--enforce-if-idle 5m", LIVE, "30m", Some("5m")),
        ("--enforce-if-idle never", LIVE, "30m", Some("never")),
        ("--enforce-after 2h", LIVE, "2h", None),
        ("--enforce-if-idle 2m", &startup, "30m", Some("5m1s")),
    ] {
        let gate = &gates(&injected(flags, &pod(probes)))["app"];
        let limits = [&gate["enforceAfter"], &gate["enforceIfIdle"]].map(Value::as_str);
        assert_eq!(limits, [Some(after), if_idle], "{flags}");
    }
}

#[test]
fn a_standby_is_left_where_liveness_goes_to_our_port_and_the_sidecar_has_no_probe() {
    for (flags, probes, has_standby) in [
        ("", LIVE, true),
        ("--style grpc", LIVE, true),
        ("--exec-probes resident", COMMAND, true),
        ("--standby false", LIVE, false),
        ("--style live=exec", LIVE, false),
        ("", COMMAND, false),
        ("", READY, false),
    ] {
        let out = injected(flags, &pod(probes));
        assert_eq!(gates(&out)["app"]["standby"] != false, has_standby, "{flags} {probes}");
        assert!(!sidecar(&out).as_object().unwrap().keys().any(|key| key.ends_with("Probe")));
    }
}

#[test]
fn where_containers_share_our_folder_none_can_write_to_the_binary_or_the_state() {
    let two = pod_with("", &format!("{{name: a, {LIVE}}}, {{name: b, {LIVE}}}"));
    let writable = |pod: &Value, index: usize| {
        let mounts = pod["spec"]["containers"][index]["volumeMounts"].as_array().unwrap().iter();
        let paths = mounts.map(|it| format!("{} {}", it["mountPath"], it["readOnly"] != true));
        Vec::from_iter(paths).join(", ").replace('"', "")
    };
    let protected = "/readylatch false, /readylatch/markers true, /readylatch/dumps true";
    assert_eq!([0, 1].map(|index| writable(&injected("", &two), index)), [protected; 2]);

    let beating = annotated("readylatch/live.b: 'file:///readylatch/beat?max-age=1m'", two);
    let out = injected("", &beating);
    let parts = "/readylatch/state/markers true, /readylatch/state/dumps true";
    assert_eq!(writable(&out, 0), format!("/readylatch false, {parts}"));
    assert_eq!(
        writable(&out, 1),
        format!("/readylatch true, /readylatch/readylatch false, /readylatch/state false, {parts}")
    );
    assert_eq!(out.to_string().matches(r#""--state-dir","/readylatch/state""#).count(), 2);
}

#[test]
fn the_sidecar_is_told_the_startup_threshold_and_which_probes_are_not_ours() {
    let startup = "startupProbe: {tcpSocket: {port: 80}, periodSeconds: 60}";
    let gate = gates(&injected("", &pod(startup)))["app"].take();
    assert_eq!(gate["startupFailureThreshold"], 30);
    assert_eq!(gate["probesNotRedirected"], json!(["readiness", "liveness"]));
    for (flags, not_redirected) in [("", json!(null)), ("--probes live", json!(["readiness"]))] {
        assert_eq!(
            gates(&injected(flags, &pod(LIVE)))["app"]["probesNotRedirected"],
            not_redirected
        );
    }
}

#[test]
fn detail_is_written_only_where_the_sidecar_could_not_choose_it() {
    let in_events = "--exec-probes resident --style grpc";
    for (flags, detail) in [
        ("", None),
        ("--exec-probes resident", None),
        (in_events, Some("full")),
        (&format!("{in_events} --mesh istio"), Some("cause")),
        ("--mesh consul --detail auto", Some("cause")),
        ("--mesh istio --detail full", Some("full")),
    ] {
        let out = injected(flags, &pod(COMMAND));
        let arguments = words(&sidecar(&out)["args"]);
        assert_eq!(arguments.split_once("--detail ").map(|it| it.1), detail, "{flags}");
        // The kubelet would copy our log, with the app's text, into the pod's status.
        assert!(sidecar(&out).get("terminationMessagePolicy").is_none());
    }
}
