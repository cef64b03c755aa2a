//! The webhook under a steady stream of pods, each on a new TLS connection.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    cpu_time, mib,
    support::webhook::{Webhook, review},
};

const CALLS_A_SECOND: u32 = 200;
const SECONDS: u32 = 30;
const CALLERS: u32 = 8;

pub fn admissions() {
    let webhook = Webhook::start("");
    let mut workload: Value =
        serde_saphyr::from_str(include_str!("../../deploy/kustomize/slow-app.yaml")).unwrap();
    let mut pod = workload["spec"]["template"].take();
    pod["kind"] = "Pod".into();
    let variables =
        (0..40).map(|n| json!({"name": format!("SETTING_{n}"), "value": "x".repeat(60)}));
    pod["spec"]["containers"][0]["env"] = variables.collect();
    let (body, started, calls) = (review(&pod), Instant::now(), CALLS_A_SECOND * SECONDS);
    // A call is timed from when it was due, so that a slow one can't hide those behind it.
    let call = |number| {
        let due = started + Duration::from_secs(1) * number / CALLS_A_SECOND;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        assert!(webhook.mutate(&body).unwrap().body.contains("JSONPatch"));
        due.elapsed().as_secs_f64() * 1e3
    };
    let mut times = thread::scope(|scope| {
        let caller = |first| {
            scope.spawn(move || Vec::from_iter((first..calls).step_by(CALLERS as usize).map(call)))
        };
        Vec::from_iter(
            Vec::from_iter((0..CALLERS).map(caller)).into_iter().flat_map(|it| it.join().unwrap()),
        )
    });
    assert!(webhook.get("/metrics").body.contains(&format!("injected_total {calls}")));
    times.sort_by(f64::total_cmp);
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    let cpu = cpu_time(&webhook.process).as_secs_f64() * 1e3 / f64::from(calls);
    println!(
        "| median, ms | 99th percentile, ms | CPU for one call, ms | peak memory, MiB |\n|---|---|---|---|"
    );
    println!("| {median:.1} | {p99:.1} | {cpu:.2} | {:.1} |", mib(&webhook.process, "VmHWM"));
}
