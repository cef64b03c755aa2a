//! What we add to a pod's start, and what each style of probe costs the node. Start this with
//! `tests/cluster/run --bench [start] [cost] [limits]`.

// The cluster tests use the rest of these.
#![allow(dead_code)]

#[path = "../../tests/cluster/manifest.rs"]
mod manifest;
#[path = "../../tests/cluster/namespace.rs"]
mod namespace;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use manifest::{injected, pod, with};
use namespace::Namespace;
use serde_json::{Value, json};
use support::{http, median, sleep_ms};

const STARTS: usize = 9;
const PODS: usize = 10;
const WINDOWS: usize = 3;
const WINDOW_SECONDS: u32 = 10;

fn main() {
    let sections: [(&str, fn()); 3] =
        [("start", pod_start), ("cost", probe_cost), ("limits", cpu_limits)];
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    for (name, run) in sections {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run();
        }
    }
}

fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}

fn read_number(path: &str) -> f64 {
    first_number(&std::fs::read_to_string(path).unwrap())
}

/// With `flags` for inject, or else as it is.
fn variant(flags: Option<&str>, pod: Value) -> Value {
    flags.map_or(pod.clone(), |flags| injected(flags, pod))
}

fn pod_start() {
    let namespace = Namespace::new();
    let layouts =
        [("no sidecar", None), ("native", Some("")), ("classic", Some("--layout classic"))];
    let start = |(_, flags)| {
        let command = json!({"command": ["sh", "-c", "cat /proc/uptime; exec test-app"]});
        let manifest = variant(flags, with(pod("timed", 0), command));
        let created = read_number("/proc/uptime");
        namespace.start(manifest);
        // Asking sooner would take CPU from the start that is being timed.
        sleep_ms(3000);
        namespace.pod("timed").becomes_ready_after(0);
        let began = first_number(&namespace.kubectl("logs timed -c app"));
        namespace.kubectl("delete pod timed --now");
        began - created
    };
    let runs: Vec<_> = (0..STARTS).map(|_| layouts.map(start)).collect();
    println!("| layout | from `kubectl create` to the app's first instruction, s |\n|---|---|");
    for (n, (name, _)) in layouts.iter().enumerate() {
        println!("| {name} | {:.2} |", median(runs.iter().map(|run| run[n])));
    }
}

/// The node's CPU seconds in a window, with each pod's two probes at that period.
fn node_cpu(flags: Option<&str>, period: u32) -> f64 {
    let namespace = Namespace::new();
    let probe = |path| json!({"httpGet": {"path": path, "port": 8080}, "periodSeconds": period});
    let fields = json!({"readinessProbe": probe("/ready"), "livenessProbe": probe("/live")});
    for n in 0..PODS {
        namespace.start(variant(flags, with(pod(&format!("p{n}"), 0), fields.clone())));
    }
    namespace.kubectl("wait pods --all --for jsonpath={.status.phase}=Running --timeout 120s");
    sleep_ms(10_000);
    let used = || read_number("/sys/fs/cgroup/cpuacct/cpuacct.usage") / 1e9;
    median((0..WINDOWS).map(|_| {
        let before = used();
        sleep_ms(u64::from(WINDOW_SECONDS) * 1000);
        used() - before
    }))
}

fn probe_cost() {
    let probes = 2.0 * PODS as f64 * f64::from(WINDOW_SECONDS);
    let [bare, with_sidecar] = [None, Some("")].map(|flags| node_cpu(flags, 3600));
    println!("\n| style | node CPU for one probe, ms |\n|---|---|");
    println!("| httpGet with no sidecar | {:.1} |", (node_cpu(None, 1) - bare) * 1e3 / probes);
    for style in ["http", "grpc", "exec"] {
        let probed = node_cpu(Some(&format!("--style {style}")), 1);
        println!("| {style} | {:.1} |", (probed - with_sidecar) * 1e3 / probes);
    }
    let a_second = (with_sidecar - bare) * 1e3 / PODS as f64 / f64::from(WINDOW_SECONDS);
    println!("\nan idle sidecar with its own /ping probe: {a_second:.1} ms of node CPU a second");
}

/// A Guaranteed pod whose sidecar has each CPU limit, with two probes a second and the default timeout.
fn cpu_limits() {
    let namespace = Namespace::new();
    println!(
        "\n| CPU limit | pod start, s | failed probes | slowest probe, ms |\n|---|---|---|---|"
    );
    for limit in ["10m", "25m", "50m", "100m"] {
        let probe = |path| json!({"httpGet": {"path": path, "port": 8080}, "periodSeconds": 1});
        let fields = json!({
            "command": ["sh", "-c", "cat /proc/uptime; exec test-app"],
            "readinessProbe": probe("/ready"), "livenessProbe": probe("/live"),
            "resources": {"limits": {"cpu": "500m", "memory": "64Mi"}},
        });
        let manifest = injected(&format!("--cpu-limit {limit}"), with(pod("timed", 0), fields));
        let timed = namespace.pod("timed");
        let start = median((0..3).map(|_| {
            namespace.kubectl("delete pod timed --now --ignore-not-found");
            let created = read_number("/proc/uptime");
            namespace.start(manifest.clone());
            sleep_ms(3000);
            timed.becomes_ready_after(0);
            first_number(&namespace.kubectl("logs timed -c app")) - created
        }));
        let failures = || timed.events().matches("Unhealthy").count();
        let (before, address) =
            (failures(), format!("{}:7311", timed.object()["status"]["podIP"].as_str().unwrap()));
        // Beside the kubelet's, 5 probes and a scrape a second, as for a pod with three containers.
        let times = (0..180).map(|n| {
            sleep_ms(160);
            let (started, target) =
                (Instant::now(), if n % 6 == 0 { "GET /metrics" } else { "GET /livez" });
            assert_eq!(http::request(address.parse().unwrap(), target, "").unwrap().code, 200);
            started.elapsed()
        });
        let slowest = times.max().unwrap().as_millis();
        println!("| {limit} | {start:.1} | {} | {slowest} |", failures() - before);
    }
}
