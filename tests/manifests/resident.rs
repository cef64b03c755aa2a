//! `--exec-probes resident`.

use serde_json::json;

use super::*;
use crate::support::assert_has;

const RESIDENT: &str = "--exec-probes resident";

#[test]
fn an_exec_probe_becomes_a_network_probe_and_its_command_a_check() {
    let probe = "{exec: {command: [pg_isready, -q]}, timeoutSeconds: 5}";
    let original =
        pod(&format!("startupProbe: {probe}, readinessProbe: {probe}, livenessProbe: {probe}"));
    let out = injected(&format!("{RESIDENT} --style ready=grpc,startup=exec"), &original);
    assert_eq!(
        app(&out)["livenessProbe"],
        yaml("{httpGet: {path: /livez, port: 7311, scheme: HTTP}, timeoutSeconds: 7}")
    );
    assert_eq!(app(&out)["readinessProbe"]["grpc"]["service"], "readyz");
    assert!(words(&app(&out)["startupProbe"]["exec"]["command"]).ends_with("-- pg_isready -q"));
    assert_eq!(
        gates(&out)["app"]["liveness"],
        yaml("[{exec: {command: [pg_isready, -q]}, timeout: 5s}]")
    );
    assert_has(&ran("inject", &out).err, "a resident process runs the commands");
    let wrapped = rewritten("inject --exec-probes wrap --style exec", &out);
    assert_eq!(app(&wrapped), app(&injected("", &original)));
}

#[test]
fn readiness_has_time_for_the_resident_to_run_a_startup_command_that_has_moved() {
    let original = pod("startupProbe: {exec: {command: [pg_isready]}, timeoutSeconds: 5}, \
                        readinessProbe: {tcpSocket: {port: 80}}, livenessProbe: {tcpSocket: {port: 80}}");
    let out = injected(&format!("{RESIDENT} --startup-deadline 10m"), &original);
    // Its own second and the usual one more, and then the command's five and one to start it.
    assert_eq!(app(&out)["readinessProbe"]["timeoutSeconds"], 1 + 1 + 5 + 1);
    assert_eq!(rewritten("inject", &out), out);
    assert_eq!(rewritten("eject", &out), original);
}

#[test]
fn a_variable_is_left_to_the_resident_only_where_the_kubelet_would_agree() {
    let variables = "env: [{name: PLAIN, value: a}, {name: NESTED, value: $(PLAIN)b}, \
                     {name: FROM, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]";
    let command = "[x, $(PLAIN), $(NESTED), <$(FROM)>, $(hostname), $$(PLAIN), $HOME]";
    let out = injected(
        RESIDENT,
        &pod(&format!("{variables}, livenessProbe: {{exec: {{command: {command}}}}}")),
    );
    assert_eq!(
        gates(&out)["app"]["liveness"][0]["exec"]["command"],
        json!(["x", "$(PLAIN)", "$$(PLAIN)b", "<>", "$$(hostname)", "$$(PLAIN)", "$HOME"])
    );
}

#[test]
fn it_can_be_for_one_container_and_a_very_long_command_stays_wrapped() {
    let container = |name, word: &str| {
        format!("{{name: {name}, livenessProbe: {{exec: {{command: [{word}]}}}}}}")
    };
    let three = [container("a", "x"), container("b", "x"), container("c", &"x".repeat(20_000))];
    let annotations = "{readylatch/exec-probes: resident, readylatch/exec-probes.b: wrap}";
    let out = injected("", &annotated(annotations, pod_with("", &three.join(","))));
    let is_wrapped =
        [0, 1, 2].map(|n| out["spec"]["containers"][n]["livenessProbe"]["exec"].is_object());
    assert_eq!(is_wrapped, [false, true, true]);
}

#[test]
fn a_command_can_be_given_as_a_dependency_or_as_progress() {
    let flags = r#"--depends-on exec:["a","http://b"] --depends-on tcp://db:1 --progress exec:["c"] --stall-timeout 1m"#;
    let gate = gates(&injected(flags, &pod(LIVE)))["app"].take();
    assert_eq!(gate["dependsOn"][0]["exec"]["command"], json!(["a", "http://b"]));
    assert_eq!(gate["dependsOn"][1]["tcpSocket"]["host"], "db");
    assert_eq!(gate["progress"], yaml("exec: {command: [c]}"));
}

#[test]
fn a_pod_with_a_runtime_class_gets_a_resident_for_its_commands_only_by_its_own_annotation() {
    let container = "{name: app, livenessProbe: {exec: {command: [a]}}}";
    let sandboxed = pod_with("runtimeClassName: gvisor", container);
    let is_wrapped =
        |pod| app(&injected("--exec-probes resident", pod))["livenessProbe"]["exec"].is_object();
    let asking = annotated("readylatch/exec-probes: resident", sandboxed.clone());
    assert_eq!([&sandboxed, &asking].map(is_wrapped), [true, false]);
    for setting in ["readylatch/exec-probes.app: resident", r#"readylatch/live: 'exec:["b"]'"#] {
        let namespace = [annotated(setting, object("v1", "Namespace", "{}"))];
        let has_command = |pod| {
            gates(&injected_among("", pod, &namespace).0)["app"].to_string().contains("command")
        };
        assert_eq!([&sandboxed, &asking].map(has_command), [false, true], "{setting}");
    }
}
