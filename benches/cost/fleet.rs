//! The commands across pods, beside a shell loop over `kubectl exec`.

use std::time::Instant;

use serde_json::json;

use crate::support::{
    app::App,
    fleet::{Fleet, report, running_pod},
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

/// Every pod has 16 kB of spec. Its log says that it is well, and `exec` gives the status of an app in a restart loop,
/// which is the longest.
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
    fleet.serve_api(true);
    let at = "2027-01-01T00:00:00Z";
    fleet.write(
        "every.log",
        format!(
            r#"{at}  INFO app is ready container="app" phase="ready" since="{at}" version="1""#
        ),
    );
    println!("| pods, and reports | command | seconds | peak memory, MiB |\n|---|---|---|---|");
    for count in [50, 500, 1000, 5000] {
        let pods = (0..count).map(|n| {
            let mut pod = running_pod(&format!("shop-{n}"), true);
            pod["spec"]["containers"][0]["args"] = json!(["x".repeat(16_000)]);
            pod
        });
        fleet.write("get-pods.json", json!({"items": Vec::from_iter(pods)}));
        let reports = Vec::from_iter((0..count).map(|n| report(&format!("w{n}"), 10)));
        fleet.write("get-probereports.readylatch.internal.json", json!({"items": reports}));
        for command in ["status -A", "status -A --json", "history -A", "advise -A"] {
            let mut timed = fleet.program("time");
            timed.args(["-f", "%e %M", &binary()]).args(command.split(' '));
            let ran = run(&mut timed);
            let (seconds, kib) = ran.err.lines().last().unwrap().split_once(' ').unwrap();
            println!(
                "| {count} | {command} | {seconds} | {} |",
                kib.parse::<u64>().unwrap() / 1024
            );
            ran.ok();
        }
    }
}
