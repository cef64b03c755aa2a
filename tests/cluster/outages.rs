//! What happens to the app when the sidecar, the kubelet or the node has a bad moment.

use serde_json::json;

use crate::{
    manifest::{SLOW_BOOT, container, get, injected, pod, push, with},
    namespace::{Namespace, Pod},
    support::{assert_has, process::run, sleep_ms},
};

const STYLES: [&str; 3] = ["http", "grpc", "exec"];

fn signal_sidecar(pod: &Pod, signal: &str) {
    pod.shell(&format!("kill -{signal} $(ps -o pid,args | awk '$3 == \"serve\" {{print $1}}')"));
}

/// The first restart is immediate. The kubelet holds the next back for 10 s, and then for 20 s.
fn kill_sidecar(namespace: &Namespace, pod: &Pod, times: u64) {
    for earlier in 0..times {
        namespace.until("the sidecar runs", || {
            let sidecar = pod.container("readylatch");
            sidecar["restartCount"] == earlier && sidecar["started"] == true
        });
        signal_sidecar(pod, "KILL");
    }
}

fn sidecar_comes_back(namespace: &Namespace, pod: &Pod, restarts: u64) {
    namespace.until("the sidecar is back", || {
        let sidecar = pod.container("readylatch");
        sidecar["restartCount"] == restarts && sidecar["ready"] == true
    });
}

#[test]
fn a_killed_sidecar_comes_back_latched_and_the_app_is_not_restarted() {
    let namespace = Namespace::new();
    let mut liveness = get("/live");
    // Half the default budget. No HTTP probe of 6 s is sure to outlast a container's restart.
    liveness["periodSeconds"] = 5.into();
    let ours =
        namespace.start(injected("", with(pod("ours", 0), json!({"livenessProbe": liveness}))));
    ours.becomes_ready_after(0);
    // So that only the saved gate can say "latched".
    ours.shell("touch /tmp/busy");
    kill_sidecar(&namespace, &ours, 1);
    sidecar_comes_back(&namespace, &ours, 1);
    let gate = ours.gate();
    assert_eq!((&gate["latched"], &gate["generation"]), (&json!(true), &json!(1)));
    ours.shell("rm /tmp/busy");
    ours.becomes_ready_after(0);
}

#[test]
fn a_frozen_sidecar_is_replaced_before_an_app_with_the_default_budget_is() {
    let namespace = Namespace::new();
    let liveness = json!({"livenessProbe": {"httpGet": {"port": 8080}}});
    let ours = namespace.start(injected("", with(pod("ours", 0), liveness)));
    ours.becomes_ready_after(0);
    signal_sidecar(&ours, "STOP");
    sidecar_comes_back(&namespace, &ours, 1);
    each_passes_liveness(&namespace, &[ours], 1);
}

#[test]
fn with_the_sidecar_in_back_off_an_exec_probed_app_lives_and_its_reset_is_not_lost() {
    let namespace = Namespace::new();
    // With another container running, the kubelet restarts the app without waiting for us.
    let mut both = pod("ours", 2 * SLOW_BOOT);
    push(&mut both["spec"]["containers"], container("other", &["sleep", "1d"]));
    let ours = namespace.start(injected("--style exec", both));
    ours.becomes_ready_after(0);
    // The 10 s between the second kill and the third are more than the app's liveness allows.
    kill_sidecar(&namespace, &ours, 3);
    assert_eq!(ours.restarts(), 0);

    ours.exec("other", &["sh", "-c", "kill -KILL $(pidof test-app)"]).ok();
    namespace.until("the hook leaves its marker", || {
        !ours.exec("app", &["ls", "/readylatch/markers"]).out.is_empty()
    });
    assert!(ours.container("readylatch")["state"]["running"].is_null());
    sidecar_comes_back(&namespace, &ours, 3);
    assert_eq!(ours.gate()["generation"], 2);
    ours.becomes_ready_after(1);
    assert!(!ours.events().contains("FailedPostStartHook"));
}

/// A Guaranteed pod in each style, so the sidecar has its CPU limit. The probes have the default
/// timeout and come every second.
fn healthy_pods(namespace: &Namespace) -> [Pod<'_>; 3] {
    let probe = |path| json!({"httpGet": {"path": path, "port": 8080}, "periodSeconds": 1});
    let mut startup = probe("/ready");
    startup["failureThreshold"] = 30.into();
    let fields = json!({
        "startupProbe": startup, "readinessProbe": probe("/ready"), "livenessProbe": probe("/live"),
        "resources": {"limits": {"cpu": "250m", "memory": "64Mi"}},
    });
    let pods = STYLES.map(|style| {
        namespace.start(injected(&format!("--style {style}"), with(pod(style, 0), fields.clone())))
    });
    for pod in &pods {
        pod.becomes_ready_after(0);
        assert_eq!(pod.object()["status"]["qosClass"], "Guaranteed");
    }
    pods
}

fn liveness_passes(pod: &Pod) -> u64 {
    let metrics = pod.exec("app", &["wget", "-qO-", "http://127.0.0.1:7311/metrics"]).out;
    let line = metrics.lines().find(|line| line.contains(r#"probe="liveness",status="pass""#));
    line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).unwrap_or_default()
}

fn each_passes_liveness(namespace: &Namespace, pods: &[Pod], times: u64) {
    let before: Vec<_> = pods.iter().map(liveness_passes).collect();
    for (pod, before) in pods.iter().zip(before) {
        namespace.until("it goes on being probed", || liveness_passes(pod) >= before + times);
        pod.becomes_ready_after(0);
    }
}

#[test]
#[ignore = "needs the throwaway node"]
fn no_healthy_app_is_restarted_by_a_restart_of_the_kubelet() {
    let namespace = Namespace::with_the_node_to_itself();
    let pods = healthy_pods(&namespace);
    let pid_file = format!("{}/kubelet.pid", std::env::var("NODE_DIR").unwrap());
    let pid = || std::fs::read_to_string(&pid_file).unwrap();
    let first = pid();
    run(std::process::Command::new("sh").args(["-c", &format!("kill -KILL {first}")])).ok();
    namespace.until("a new kubelet answers", || {
        pid() != first && pods[0].exec("app", &["true"]).code == 0
    });
    each_passes_liveness(&namespace, &pods, 8);
    assert_eq!(namespace.restarts(), 0);
    pods.iter().for_each(|pod| assert_eq!(pod.gate()["generation"], 1));
}

#[test]
#[ignore = "needs the throwaway node"]
fn no_healthy_app_is_restarted_under_our_limits_with_every_core_busy() {
    let namespace = Namespace::with_the_node_to_itself();
    let pods = healthy_pods(&namespace);
    let spin = "for n in $(seq $(($(nproc) * 2))); do timeout 300 sh -c 'while :; do :; done' & done; wait";
    let fields = json!({
        "command": ["sh", "-c", spin], "readinessProbe": null, "livenessProbe": null,
        "resources": {"requests": {"cpu": "500m"}},
    });
    let burner = namespace.start(with(pod("burner", 0), fields));
    burner.becomes_ready_after(0);
    sleep_ms(2000);
    assert_has(&burner.shell("top -bn2 -d1 | grep ^CPU: | tail -n1"), " 0% idle");
    each_passes_liveness(&namespace, &pods, 20);
    assert_eq!(namespace.restarts(), 0);
}
