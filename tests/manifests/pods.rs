//! What inject makes of a pod.

use serde_json::{Value, json};

use super::*;
use crate::support::{app::App, assert_has, sidecar::Sidecar};

#[test]
fn every_kind_of_workload_is_injected() {
    let template = json!({"spec": pod(LIVE)["spec"]});
    let object = |version: &str, kind: &str, spec: Value| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "a"}, "spec": spec});
    let job = json!({"template": template});
    let mut items =
        vec![pod(LIVE), object("batch/v1", "CronJob", json!({"jobTemplate": {"spec": job}}))];
    for (version, kinds) in [
        ("apps/v1", "Deployment StatefulSet DaemonSet ReplicaSet"),
        ("v1", "ReplicationController"),
        ("batch/v1", "Job"),
        ("argoproj.io/v1alpha1", "Rollout"),
    ] {
        items.extend(kinds.split(' ').map(|kind| object(version, kind, job.clone())));
    }
    let list = injected("--strict", &json!({"apiVersion": "v1", "kind": "List", "items": items}));
    for item in list["items"].as_array().unwrap() {
        assert_has(&item.to_string(), r#"{"path":"/livez","port":7311,"scheme":"HTTP"}"#);
    }
}

#[test]
fn a_probe_keeps_its_timing() {
    let timing = "initialDelaySeconds: 7, periodSeconds: 9, failureThreshold: 5";
    let out = injected("", &pod(&format!("livenessProbe: {{tcpSocket: {{port: 1}}, {timing}}}")));
    let expected = format!(
        "{{httpGet: {{path: /livez, port: 7311, scheme: HTTP}}, timeoutSeconds: 2, {timing}}}"
    );
    assert_eq!(app(&out)["livenessProbe"], yaml(&expected));
    assert!(app(&out).get("startupProbe").is_none());
    assert_eq!(gates(&out)["app"]["liveness"], yaml("[{tcpSocket: {port: 1}, timeout: 1s}]"));
}

#[test]
fn an_answer_after_seven_seconds_passes_if_the_probe_allowed_ten() {
    let slow = App::with_routes(&json!({"*": {"status": 200, "delay_ms": 7000}}));
    let probe = format!(
        "readinessProbe: {{httpGet: {{port: {}}}, timeoutSeconds: 10}}",
        slow.address.port()
    );
    let out = injected("", &pod(&probe));
    assert_eq!(app(&out)["readinessProbe"]["timeoutSeconds"], 11);
    let sidecar = Sidecar::with_config(&config_text(&out), "--timeout 900ms");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
}

#[test]
fn a_ports_name_is_looked_up_in_its_own_container() {
    let container = |name, port| {
        format!(
            "{{name: {name}, ports: [{{name: health, containerPort: {port}}}], \
              livenessProbe: {{httpGet: {{port: health}}}}}}"
        )
    };
    let out = injected("", &pod_with("", &[container("a", 81), container("b", 82)].join(",")));
    let port = |name: &str| gates(&out)[name]["liveness"][0]["httpGet"]["port"].clone();
    assert_eq!([port("a"), port("b")], [81, 82]);
    let second = &out["spec"]["containers"][1];
    assert_eq!(second["livenessProbe"]["httpGet"]["path"], "/livez?container=b");
    assert_has(&words(&second["lifecycle"]["postStart"]["exec"]["command"]), "--container b");
}

#[test]
fn the_apps_own_hooks_are_chained_or_left() {
    for (hook, chained) in [
        ("exec: {command: [warm, --all]}", "-- warm --all"),
        ("sleep: {seconds: 3}", r#"--then {"sleep":{"seconds":3}}"#),
        ("httpGet: {port: 8080}", r#"--then {"httpGet":{"port":8080}}"#),
    ] {
        let hooks = format!("lifecycle: {{postStart: {{{hook}}}, preStop: {{{hook}}}}}");
        let out = injected("", &pod(&format!("{LIVE}, {hooks}")));
        let lifecycle = &app(&out)["lifecycle"];
        assert_eq!(
            words(&lifecycle["postStart"]["exec"]["command"]),
            format!("/readylatch/readylatch poststart --state-dir /readylatch {chained}")
        );
        assert_eq!(lifecycle["preStop"], yaml(hook));
    }
}

#[test]
fn a_container_added_after_inject_is_gated_by_the_next_which_keeps_flags_and_tuning() {
    let mut out = injected("--port 9000 --image mine:1", &pod(LIVE));
    out["spec"]["initContainers"][0]["resources"] = yaml("limits: {memory: 64Mi}");
    let added = yaml(&format!("{{name: new, {READY}}}"));
    out["spec"]["containers"].as_array_mut().unwrap().push(added);
    let again = rewritten("inject", &out);
    assert_eq!(
        again["spec"]["containers"][1]["readinessProbe"]["httpGet"],
        yaml("{path: '/readyz?container=new', port: 9000, scheme: HTTP}")
    );
    assert_eq!(gates(&again)["app"], gates(&out)["app"]);
    assert_eq!(sidecar(&again)["image"], "mine:1");
    assert_eq!(sidecar(&again)["resources"], sidecar(&out)["resources"]);
}

#[test]
fn edits_to_the_sidecars_args_or_config_are_never_undone_in_silence() {
    let out = injected("", &pod(LIVE)).to_string();
    for edited in [out.replace("30m", "3h"), out.replace("path: /live", "path: /other")] {
        let again = ran("inject", &edited);
        assert_has(&again.err, "were edited, and inject would undo that");
        assert_eq!(again.ok(), edited);
        assert_has(&ran("eject", &edited).err, "without the edits");
    }
}

#[test]
fn unknown_fields_are_kept() {
    let container = "{name: app, next: 2, livenessProbe: {next: 3, httpGet: {port: 1, next: 4}}}";
    let out = injected("", &pod_with("next: 1", container));
    let probe = &app(&out)["livenessProbe"];
    let kept = [&out["spec"], app(&out), probe, &probe["httpGet"]].map(|map| map["next"].clone());
    assert_eq!(kept, [1, 2, 3, 4]);
}

#[test]
fn the_pod_keeps_its_qos_class() {
    let guaranteed = "{requests: {cpu: 50m, memory: 32Mi}, limits: {cpu: 50m, memory: 32Mi}}";
    let burstable = "{requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 32Mi}}";
    for (theirs, ours) in [
        ("{}", "null"),
        ("{requests: {cpu: 0}}", "null"),
        ("{requests: {cpu: 1}}", burstable),
        ("{limits: {cpu: 1, memory: 1Gi}}", guaranteed),
        ("{requests: {cpu: 500m, memory: 1024Mi}, limits: {cpu: 0.5, memory: 1Gi}}", guaranteed),
    ] {
        let out = injected("", &pod(&format!("{LIVE}, resources: {theirs}")));
        assert_eq!(sidecar(&out)["resources"], yaml(ours), "{theirs}");
    }
}

#[test]
fn a_dollar_is_doubled_where_the_kubelet_would_expand_it() {
    let out = injected("", &pod("livenessProbe: {httpGet: {port: 1, path: '/$(A)'}}"));
    let variables = sidecar(&out)["env"].to_string();
    assert_eq!((variables.matches("/$$(A)").count(), variables.matches("/$(A)").count()), (2, 0));
    let out = injected("", &pod("livenessProbe: {exec: {command: [check, '$(A)']}}"));
    assert!(words(&app(&out)["livenessProbe"]["exec"]["command"]).ends_with("-- check $(A)"));
}

#[test]
fn a_native_sidecar_goes_last_and_a_classic_one_first() {
    let original = pod_with("initContainers: [{name: migrate}]", &format!("{{name: app, {LIVE}}}"));
    let native = injected("", &original);
    assert_eq!(native["spec"]["initContainers"][1]["restartPolicy"], "Always");
    let classic = injected("--layout classic", &original);
    assert_has(&words(&classic["spec"]["containers"][0]["args"]), "--outlast-app 29s");
    assert_eq!(
        classic["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"],
        "app"
    );
}

#[test]
fn an_address_that_the_app_sets_for_our_hook_is_neither_doubled_nor_ejected() {
    let hook = "lifecycle: {postStart: {httpGet: {port: 8080}}}";
    let original =
        pod(&format!("{LIVE}, {hook}, env: [{{name: READYLATCH_APP_HOST, value: '::1'}}]"));
    assert_eq!(app(&injected("", &original))["env"], app(&original)["env"]);
}
