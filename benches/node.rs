//! What we add to a pod's start, and what each style of probe costs the node. Start this with
//! `tests/cluster/run --bench`.

// The cluster tests use the rest of these.
#![allow(dead_code)]

#[path = "../tests/cluster/manifest.rs"]
mod manifest;
#[path = "../tests/cluster/namespace.rs"]
mod namespace;
#[path = "../tests/support/mod.rs"]
mod support;

use manifest::{injected, pod, with};
use namespace::Namespace;
use serde_json::{Value, json};
use support::{median, sleep_ms};

const STARTS: usize = 9;
const PODS: usize = 10;
const WINDOWS: usize = 3;
const WINDOW_SECONDS: u32 = 10;

fn main() {
    pod_start();
    probe_cost();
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
