//! The commands across pods, beside a shell loop over `kubectl exec`.

use std::{process::Stdio, time::Instant};

use serde_json::json;

use crate::support::{
    app::App,
    fleet::{Fleet, pod},
    process::{binary, run},
};

const PODS: usize = 100;

pub(crate) fn against_a_loop() {
    let mut fleet = Fleet::with_shop();
    let _sidecars = Vec::from_iter((0..PODS).map(|n| fleet.start(&format!("shop-{n}"), "")));
    fleet.write("every-exec", "sleep 0.2");
    let seconds = |mut command| {
        let started = Instant::now();
        run(&mut command).ok();
        started.elapsed().as_secs_f64()
    };
    println!("| {PODS} pods | a loop, s | ours, s | ratio |\n|---|---|---|---|");
    for command in ["status", "pause 1h", "resume"] {
        let exec = format!("kubectl exec -n prod shop-$n -c readylatch -- readylatch {command}");
        let mut shell = fleet.program("sh");
        shell.args(["-ec", &format!("for n in $(seq 0 {}); do {exec}; done", PODS - 1)]);
        let (theirs, ours) =
            (seconds(shell), seconds(fleet.command(&format!("{command} deploy/shop"))));
        println!("| {command} | {theirs:.1} | {ours:.1} | {:.2} |", ours / theirs);
    }
}

/// Every pod has 16 kB of spec, and gives the status of an app in a restart loop, which is the longest.
pub(crate) fn a_large_cluster() {
    let (mut fleet, app) =
        (Fleet::with_shop(), App::answering(503, &"the database is down ".repeat(6)));
    let sidecar = fleet.start("shop-0", &format!("--live {} --enforce-after 0s", app.url("/")));
    for route in ["/poststart", "/readyz", "/livez", "/livez", "/livez"].repeat(12) {
        sidecar.get(route);
    }
    let status = sidecar.get("/status").body;
    println!("Each status has {} bytes.\n", status.len());
    fleet.write("status", status);
    fleet.write("every-exec", "exec cat status");
    println!("| `status -A --json` | seconds | peak memory, MiB |\n|---|---|---|");
    for count in [1000, 10_000] {
        let pods = (0..count).map(|n| {
            let mut pod = pod(&format!("shop-{n}"));
            pod["spec"]["containers"][0]["args"] = json!(["x".repeat(16_000)]);
            pod
        });
        fleet.write("get-pods.json", json!({"items": Vec::from_iter(pods)}));
        let mut timed = fleet.program("time");
        timed.args(["-f", "%e %M", &binary(), "status", "-A", "--json"]).stdout(Stdio::null());
        let usage = String::from_utf8(timed.output().unwrap().stderr).unwrap();
        let (seconds, kib) = usage.trim().split_once(' ').unwrap();
        println!("| {count} pods | {seconds} | {} |", kib.parse::<u64>().unwrap() / 1024);
    }
}
