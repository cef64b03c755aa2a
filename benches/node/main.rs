//! What we add to a pod's start, what each style of probe costs the node, and what the chart's servers
//! cost. Start this with `tests/cluster/run --bench [start] [cost] [limits] [commands] [webhook] [history] [peers] [reports] [controller]`.

#![allow(clippy::restriction)]

#[path = "../../tests/cluster/manifest.rs"]
pub mod manifest;
#[path = "../../tests/cluster/namespace.rs"]
pub mod namespace;
#[path = "../../tests/cluster/proxy.rs"]
pub mod proxy;
#[path = "../../tests/cluster/release.rs"]
pub mod release;
#[path = "../../tests/support/mod.rs"]
pub mod support;

mod chart;
mod commands;
mod cpu;

use std::time::Instant;

use manifest::{injected, pod, with};
use namespace::Namespace;
use serde_json::{Value, json};
use support::{http, median, sleep_ms, wall_clock};

const STARTS: usize = 15;

fn main() {
    let sections: [(&str, fn()); 9] = [
        ("start", pod_start),
        ("cost", cpu::probe_cost),
        ("limits", cpu_limits),
        ("commands", commands::beside_kubectl),
        ("webhook", chart::webhook),
        ("history", chart::history),
        ("peers", chart::peers),
        ("reports", chart::reports),
        ("controller", chart::controller),
    ];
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
    let namespace = Namespace::unique();
    let layouts =
        [("no sidecar", None), ("native", Some("")), ("classic", Some("--layout classic"))];
    let start = |(_, flags): (&str, Option<&str>)| {
        let command = json!({"command": ["sh", "-c", "echo started; exec test-app"]});
        let mut manifest = variant(flags, with(pod("timed", 0), command));
        // Nearly every pod has this volume, and the kubelet waits 0.3 s for a pod that has any.
        manifest["spec"]["automountServiceAccountToken"] = true.into();
        let created = wall_clock();
        namespace.start(manifest);
        // Asking sooner would take CPU from the start that is being timed. The random part keeps the
        // starts out of step with the kubelet's look at its containers, which comes once a second.
        sleep_ms(3000 + fastrand::u64(..1000));
        namespace.pod("timed").becomes_ready_after(0);
        let first_line = |container| {
            let log = namespace.kubectl(&format!("logs timed -c {container} --timestamps"));
            let time = humantime::parse_rfc3339(log.split(' ').next().unwrap()).unwrap();
            time.duration_since(created).unwrap().as_secs_f64()
        };
        let times = [flags.map_or(f64::NAN, |_| first_line("readylatch")), first_line("app")];
        namespace.kubectl("delete pod timed --now");
        times
    };
    let runs: Vec<_> = (0..STARTS).map(|_| layouts.map(start)).collect();
    println!(
        "| s from `kubectl create` | until the sidecar listens | until the app's first instruction |\n|---|---|---|"
    );
    for (n, (name, _)) in layouts.iter().enumerate() {
        let [sidecar, app] = [0, 1].map(|step| median(runs.iter().map(|run| run[n][step])));
        println!("| {name} | {sidecar:.2} | {app:.2} |");
    }
}

/// A Guaranteed pod whose sidecar has each CPU limit, with two probes a second and the default timeout.
fn cpu_limits() {
    let namespace = Namespace::unique();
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
