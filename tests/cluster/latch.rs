//! The main job.

use serde_json::json;

use crate::{
    manifest::{SLOW_BOOT, injected, pod, sidecar_of},
    namespace::Namespace,
    support::{assert_has, sleep_ms},
};

#[test]
fn a_slow_app_is_not_killed_while_it_boots_is_restarted_once_broken_and_is_protected_again() {
    let namespace = Namespace::unique();
    let native = namespace.start(pod("native", 2 * SLOW_BOOT));
    let ours = namespace.start(injected("", pod("ours", 2 * SLOW_BOOT)));
    ours.becomes_ready_after(0);
    ours.shell("touch /tmp/break");
    native.crash_loops();
    ours.becomes_ready_after(1);
    assert_eq!(ours.gate()["generation"], 2);
    assert_has(&ours.readylatch("status"), "liveness failed 3 times in a row: GET http://");
}

#[test]
fn a_busy_app_leaves_its_service_and_is_not_restarted() {
    let namespace = Namespace::unique();
    let ours = namespace.start(injected("", pod("ours", 0)));
    namespace.apply(json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "ours"},
        "spec": {"selector": {"app": "ours"}, "ports": [{"port": 8080}]},
    }));
    let is_endpoint = || {
        namespace.get("endpointslices")["items"][0]["endpoints"][0]["conditions"]["ready"] == true
    };
    namespace.until("it joins the Service", is_endpoint);
    ours.shell("touch /tmp/busy");
    namespace.until("it leaves the Service", || !is_endpoint());
    sleep_ms(10_000);
    ours.shell("rm /tmp/busy");
    namespace.until("it comes back", is_endpoint);
    assert_eq!(namespace.restarts(), 0);
}

#[test]
fn another_pod_cannot_reset_or_pause_the_gate() {
    let namespace = Namespace::unique();
    let mut guarded = injected("", pod("ours", 0));
    // Without the flag, so that the control rule itself has to turn the caller away.
    let arguments = sidecar_of(&mut guarded)["args"].as_array_mut().unwrap();
    arguments.retain(|argument| argument != "--no-loopback-control");
    let (ours, other) = (namespace.start(guarded), namespace.start(pod("other", 0)));
    ours.becomes_ready_after(0);
    other.becomes_ready_after(0);
    let address = ours.object()["status"]["podIP"].as_str().unwrap().to_owned();
    for route in ["poststart", "pause?for=1h"] {
        let url = format!("http://{address}:7311/{route}");
        assert_has(&other.exec("app", &["wget", "-qO-", "--post-data=x", &url]).err, "403");
    }
    let gate = ours.gate();
    assert_eq!((&gate["generation"], &gate["phase"]), (&json!(1), &json!("ready")));
    assert_has(&ours.log(), "refused a postStart call");
}

#[test]
fn an_http_hook_with_a_token_protects_the_second_boot() {
    let namespace = Namespace::unique();
    namespace.apply_example("http-hook");
    namespace.kubectl("rollout status deployment/http-hook --timeout 300s");
    let pod = namespace.pod(&namespace.pod_names()[0]);
    pod.becomes_ready_after(0);
    // As PID 1, httpd takes no signal from within. But a new image restarts a container too.
    namespace.kubectl(&format!("set image pod/{} app=readylatch-test-app:1", pod.name));
    pod.becomes_ready_after(1);
    assert_eq!(pod.gate()["generation"], 2);
    assert_has(&pod.log(), "postStart: generation 2 began");
}

#[test]
fn the_migration_example_lives_while_it_makes_progress_and_is_restarted_when_it_stalls() {
    let namespace = Namespace::unique();
    // The example leaves out the security contexts that `restricted` asks for.
    namespace.enforce_only_baseline();
    let example = include_str!("../../examples/migration.yaml");
    let stuck = example.replace("name: migrate", "name: stuck").replace("sleep 2", "sleep 1d");
    for manifest in [example, &stuck] {
        namespace.apply(injected("", serde_saphyr::from_str(manifest).unwrap()));
    }
    namespace.pod("migrate").becomes_ready_after(0);
    let stuck = namespace.pod("stuck");
    stuck.is_restarted();
    assert_has(&stuck.log(), "the boot has stalled for longer than 10s");
}
