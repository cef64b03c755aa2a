//! Healthy apps on a node that has a bad moment.

use std::time::Instant;

use serde_json::json;

use crate::{
    manifest::{injected, pod, with},
    namespace::{Namespace, Pod},
    support::{http, process::run, sleep_ms},
};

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
    let pods = ["http", "grpc", "exec"].map(|style| {
        namespace.start(injected(&format!("--style {style}"), with(pod(style, 0), fields.clone())))
    });
    for pod in &pods {
        pod.becomes_ready_after(0);
        assert_eq!(pod.object()["status"]["qosClass"], "Guaranteed");
    }
    pods
}

#[test]
#[ignore = "needs the throwaway node"]
fn no_healthy_app_is_restarted_by_a_restart_of_the_kubelet() {
    let namespace = Namespace::with_the_node_to_itself();
    // Pods of earlier tests that are still stopping could hold up the new kubelet.
    namespace.until("the node is empty", || namespace.items("pods --all-namespaces").is_empty());
    let pods = healthy_pods(&namespace);
    let pid_file = format!("{}/kubelet.pid", std::env::var("NODE_DIR").unwrap());
    let pid = || std::fs::read_to_string(&pid_file).unwrap();
    let first = pid();
    run(std::process::Command::new("sh").args(["-c", &format!("kill -KILL {first}")])).ok();
    namespace.until("a new kubelet answers", || {
        pid() != first && pods[0].exec("app", &["true"]).code == 0
    });
    pods.iter().for_each(|pod| pod.goes_on_passing_liveness(3));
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
    namespace.until("every core is busy", || {
        burner.shell("top -bn2 -d1 | grep ^CPU: | tail -n1").contains(" 0% idle")
    });
    pods.iter().for_each(|pod| pod.goes_on_passing_liveness(7));
    assert_eq!(namespace.restarts(), 0);
}

#[test]
#[ignore = "needs the throwaway node"]
fn no_probe_is_late_beside_an_app_that_requests_and_uses_the_whole_node() {
    let namespace = Namespace::with_the_node_to_itself();
    let probe = |path| json!({"httpGet": {"path": path, "port": 8080}, "periodSeconds": 1});
    let spin =
        "for n in $(seq $(($(nproc) * 2))); do timeout 300 sh -c 'while :; do :; done' & done";
    let cores = std::thread::available_parallelism().unwrap().get();
    let fields = json!({
        "command": ["sh", "-c", format!("test-app & until [ -e /tmp/go ]; do sleep 1; done; {spin}; wait")],
        "readinessProbe": probe("/ready"), "livenessProbe": probe("/live"),
        "resources": {"requests": {"cpu": format!("{}m", cores * 900)}},
    });
    let ours = namespace.start(injected("", with(pod("greedy", 0), fields)));
    ours.becomes_ready_after(0);
    ours.shell("touch /tmp/go");
    let address = format!("{}:7311", ours.object()["status"]["podIP"].as_str().unwrap());
    let times = (0..200).map(|_| {
        sleep_ms(110);
        let asked = Instant::now();
        assert_eq!(http::request(address.parse().unwrap(), "GET /livez", "").unwrap().code, 200);
        asked.elapsed()
    });
    println!("the slowest probe beside a greedy app took {:?}", times.max().unwrap());
    assert!(!ours.events().contains("deadline exceeded"), "{}", ours.events());
    assert_eq!((namespace.restarts(), ours.log().contains("frozen")), (0, false));
}
