//! The webhook and the controller, as the chart installs them, against the real API server.

use std::{
    io::Write,
    net::{IpAddr, SocketAddr},
    ops::Range,
    process::Command,
    sync::{
        Barrier, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, has_sidecar, pod},
    namespace::Namespace,
    release::Release,
    support::{
        http,
        process::{binary, run, status_of},
        sleep_ms, wall_clock,
        webhook::{client_trusting, connect, head, review},
    },
};

const BURST: usize = 500;
const CALLS_A_SECOND: u32 = 200;
const SECONDS: u32 = 30;
const CALLERS: usize = 8;
const FLEET: usize = 1000;
const QUIET_TIME: Duration = Duration::from_secs(30);

/// It is never scheduled.
fn typical_pod(number: usize) -> Value {
    let mut pod = pod(&format!("p{number}"), 0);
    let variable = |n| json!({"name": format!("SETTING_{n}"), "value": "x".repeat(60)});
    app_of(&mut pod)["env"] = (0..40).map(variable).collect();
    pod["spec"]["schedulerName"] = "none".into();
    pod
}

fn process_of(command: &str) -> u32 {
    let found = run(Command::new("pgrep").args(["-f", &format!("readylatch {command} ")])).ok();
    found.trim().parse().unwrap()
}

fn peak_mib(command: &str) -> f64 {
    status_of(process_of(command), "VmHWM") as f64 / 1024.0
}

fn address_of(release: &Release, component: &str, port: u16) -> SocketAddr {
    let pods = release.own.items(&format!("pods -l app.kubernetes.io/component={component}"));
    (pods[0]["status"]["podIP"].as_str().unwrap().parse::<IpAddr>().unwrap(), port).into()
}

fn create_pod(namespace: &Namespace, number: usize, query: &str) -> Value {
    namespace.send("POST", &format!("pods{query}"), &typical_pod(number))
}

/// Does the work for each number on several threads. With a `pace`, number n is due after n times that,
/// and its time in ms is counted from then, so that a slow call can't hide those behind it.
fn paced(numbers: Range<usize>, pace: Duration, work: impl Fn(usize) + Sync) -> Vec<f64> {
    let started = Instant::now();
    let call = |number: usize| {
        let due = started + pace * number as u32;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        work(number);
        due.elapsed().as_secs_f64() * 1e3
    };
    thread::scope(|scope| {
        let calls = |first| numbers.clone().skip(first).step_by(CALLERS);
        let caller = |first| scope.spawn(move || Vec::from_iter(calls(first).map(call)));
        let callers = Vec::from_iter((0..CALLERS).map(caller));
        Vec::from_iter(callers.into_iter().flat_map(|it| it.join().unwrap()))
    })
}

fn median_and_p99(mut times: Vec<f64>) -> [f64; 2] {
    times.sort_by(f64::total_cmp);
    [50, 99].map(|percent| times[times.len() * percent / 100])
}

fn cpu_ms(command: &str) -> f64 {
    crate::read_number(&format!("/proc/{}/schedstat", process_of(command))) / 1e6
}

/// The sum of the controller's series whose names end so.
fn counted(release: &Release, name: &str) -> u64 {
    let metrics =
        http::request(address_of(release, "controller", 8080), "GET /metrics", "").unwrap().body;
    let series = metrics.lines().filter(|line| !line.starts_with('#') && line.contains(name));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// One replica, in a namespace with a LimitRange and a quota.
pub(crate) fn webhook() {
    let release = Release::prepare("helm");
    let limits = json!({"limits": [{"type": "Container", "min": {"cpu": "25m"}}]});
    for (kind, spec) in
        [("LimitRange", limits), ("ResourceQuota", json!({"hard": {"cpu": "1000"}}))]
    {
        release.shop.apply(
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}),
        );
    }
    release.install("--set replicas=1");
    release.injects();
    let (shop, barrier) = (&release.shop, Barrier::new(BURST));
    let injected = thread::scope(|scope| {
        let create = |number| {
            let barrier = &barrier;
            scope.spawn(move || {
                (barrier.wait(), has_sidecar(&create_pod(shop, number, "?dryRun=All"))).1
            })
        };
        let callers = Vec::from_iter((0..BURST).map(create));
        callers.into_iter().map(|it| usize::from(it.join().unwrap())).sum::<usize>()
    });
    println!("\nof {BURST} pods at once, {injected} were injected\n");
    sleep_ms(5000);
    let [median, p99] = steady_stream(&release);
    println!("| a review's median, ms | 99th percentile, ms | peak memory, MiB |\n|---|---|---|");
    println!("| {median:.1} | {p99:.1} | {:.1} |", peak_mib("webhook"));
}

/// The API server's histogram has no bucket between 5 and 25 ms. So we call as it does, on a new TLS
/// connection each time.
fn steady_stream(release: &Release) -> [f64; 2] {
    let (address, client) = (address_of(release, "webhook", 10250), client_trusting(&release.ca()));
    let name = format!("readylatch.{}.svc", release.own.name);
    let body = review(&typical_pod(0)).replace("\"shop\"", &json!(release.shop.name).to_string());
    let calls = 0..(CALLS_A_SECOND * SECONDS) as usize;
    median_and_p99(paced(calls, Duration::from_secs(1) / CALLS_A_SECOND, |_| {
        let mut stream = connect(address, &name, &client).unwrap();
        stream.write_all(format!("{}{body}", head(body.len())).as_bytes()).unwrap();
        let answer = http::read_answer(stream).unwrap().body;
        assert!(answer.contains("JSONPatch") && !answer.contains("warnings"), "{answer}");
    }))
}

/// A thousand containers restart within a minute: first in as many workloads as a namespace has reports
/// for, and then all in one. No kubelet runs the pods, so we write their status.
pub(crate) fn history() {
    let release = Release::prepare("helm");
    release.install("");
    let shop = &release.shop;
    println!(
        "\n| workloads | restarts counted | writes | the controller's CPU, s | its peak memory, MiB | `history -A`, s | its peak memory, MiB |\n|---|---|---|---|---|---|---|"
    );
    for (round, workloads) in [500, 1].into_iter().enumerate() {
        let name = |number| format!("p{}", round * FLEET + number);
        let report = |number, restarts: u64| {
            let now = humantime::format_rfc3339_seconds(wall_clock()).to_string();
            let message = "readylatch: liveness failed 3 times in a row: GET http://10.0.3.7:8080/live timed out";
            let ending =
                json!({"exitCode": 137, "startedAt": now, "finishedAt": now, "message": message});
            let status = json!({
                "name": "app", "image": "a", "imageID": "a", "ready": false, "restartCount": restarts,
                "state": {"running": {"startedAt": now}}, "lastState": {"terminated": (restarts > 0).then_some(ending)},
            });
            shop.send(
                "PATCH",
                &format!("pods/{}/status", name(number)),
                &json!({"status": {"containerStatuses": [status]}}),
            );
        };
        paced(0..FLEET, Duration::ZERO, |number| {
            shop.send(
                "POST",
                "pods",
                &replica(round * FLEET + number, &format!("w{round}-{}", number % workloads)),
            );
            report(number, 0);
        });
        let figures = || {
            (
                counted(&release, "restarts_total"),
                counted(&release, "writes_total"),
                cpu_ms("controller"),
            )
        };
        let before = figures();
        paced(0..FLEET, Duration::from_secs(55) / FLEET as u32, |number| report(number, 1));
        sleep_ms(20_000);
        let after = figures();
        let timed =
            run(Command::new("time").args(["-f", "%e %M", &binary(), "history", "-A", "--json"]));
        let history: Value = serde_json::from_str(&timed.out).unwrap();
        let counts =
            history["restarts"].as_array().unwrap().iter().map(|it| it["count"].as_u64().unwrap());
        assert_eq!(counts.sum::<u64>(), after.0);
        let (seconds, kib) = timed.err.lines().last().unwrap().split_once(' ').unwrap();
        println!(
            "| {workloads} | {} | {} | {:.1} | {:.1} | {seconds} | {} |",
            after.0 - before.0,
            after.1 - before.1,
            (after.2 - before.2) / 1e3,
            peak_mib("controller"),
            kib.parse::<u64>().unwrap() / 1024
        );
    }
}

/// A thousand replicas of one workload fail, each every 10 s. In the first round each token is reviewed.
pub(crate) fn peers() {
    let release = Release::prepare("helm");
    release
        .shop
        .kubectl(&format!("annotate namespace {} readylatch/hold-when=peers", release.shop.name));
    release.install("");
    release.injects();
    let (shop, tokens) = (&release.shop, Mutex::new(Vec::new()));
    paced(0..FLEET, Duration::ZERO, |number| {
        let mut pod = replica(number, "shop");
        app_of(&mut pod)["livenessProbe"]["periodSeconds"] = 10.into();
        let metadata = &shop.send("POST", "pods", &pod)["metadata"];
        let status = json!({"name": "app", "image": "a", "imageID": "a", "ready": true, "restartCount": 0, "state": {"running": {}}});
        let status = json!({"containerStatuses": [status], "conditions": [{"type": "Ready", "status": "True"}]});
        shop.send("PATCH", &format!("pods/p{number}/status"), &json!({"status": status}));
        let bound_to = json!({"kind": "Pod", "apiVersion": "v1", "name": metadata["name"], "uid": metadata["uid"]});
        let request =
            json!({"spec": {"audiences": ["readylatch.internal"], "boundObjectRef": bound_to}});
        let token =
            shop.send("POST", "serviceaccounts/default/token", &request)["status"]["token"].take();
        tokens
            .lock()
            .unwrap()
            .push(format!("Authorization: Bearer {}\r\n", token.as_str().unwrap()));
    });
    sleep_ms(5000);
    let (address, tokens) =
        (address_of(&release, "controller", 8080), tokens.into_inner().unwrap());
    println!("\n| round | held | median, ms | 99th percentile, ms |\n|---|---|---|---|");
    for round in 1..=3 {
        let held = AtomicUsize::new(0);
        let [median, p99] = median_and_p99(paced(0..FLEET, Duration::from_millis(10), |number| {
            let verdict = http::request(address, "POST /peers?container=app", &tokens[number])
                .unwrap()
                .json();
            held.fetch_add((verdict["is_held"] == true).into(), Relaxed);
        }));
        println!("| {round} | {} | {median:.1} | {p99:.1} |", held.into_inner());
    }
}

/// Its owner is of a kind that the cluster does not know, so nothing collects it as garbage.
fn replica(number: usize, workload: &str) -> Value {
    let mut pod = typical_pod(number);
    let owner = json!({"apiVersion": "test.invalid/v1", "kind": "Rollout", "name": workload, "uid": workload, "controller": true});
    pod["metadata"]["ownerReferences"] = json!([owner]);
    pod
}

/// It has a back-out, and as many entries and counts as a report has room for.
fn full_report(number: usize) -> Value {
    let now = humantime::format_rfc3339_seconds(wall_clock()).to_string();
    let words = |length| String::from_iter((0..length).map(|_| fastrand::alphanumeric()));
    let restarts = Vec::from_iter((0..120).map(|n| {
        json!({"pod": format!("w{number}-{n}"), "container": "app", "firstAt": now, "at": now, "count": 1, "cause": "liveness", "exitCode": 137, "message": words(190)})
    }));
    let counted = Value::from_iter((0..1200).map(|_| (words(10), 1)));
    let mark = json!({"revision": words(16), "state": "backed_out", "cause": "pod_refused", "message": words(500), "at": now});
    json!({
        "apiVersion": "readylatch.internal/v1", "kind": "ProbeReport",
        "metadata": {"name": format!("deployment-w{number}")},
        "spec": {"workload": format!("deployment/w{number}")},
        "status": {"marks": [mark], "restarts": restarts, "restartCount": 120, "counted": counted},
    })
}

/// Both servers first hear of the reports through their watches, and then list them after a restart.
pub(crate) fn reports() {
    let release = Release::prepare("helm");
    release.install("--set replicas=1");
    let (shop, mut created) = (&release.shop, 0);
    let peaks = || ["controller", "webhook"].map(|it| format!("{:.1}", peak_mib(it))).join(" and ");
    println!(
        "\n| reports of {} KiB | peak memory of the controller and the webhook, MiB | the same after a restart | until both are ready, s | the controller's CPU at rest, ms a second |\n|---|---|---|---|---|",
        full_report(0).to_string().len() / 1024
    );
    for reports in [500, 5000] {
        paced(created..reports, Duration::ZERO, |n| {
            _ = shop.send("POST", "probereports", &full_report(n))
        });
        created = reports;
        release.own.until("all are seen", || counted(&release, "back_outs{") == reports as u64);
        let (watched, restarted) = (peaks(), Instant::now());
        release.own.kubectl("delete pods --all");
        release.own.kubectl("wait --for condition=Ready pods --all --timeout 600s");
        let (took, cpu) = (restarted.elapsed().as_secs(), cpu_at_rest());
        println!("| {reports} | {watched} | {} | {took} | {cpu:.1} |", peaks());
    }
}

/// The controller's, in ms a second.
fn cpu_at_rest() -> f64 {
    let (before, started) = (cpu_ms("controller"), Instant::now());
    thread::sleep(QUIET_TIME);
    (cpu_ms("controller") - before) / started.elapsed().as_secs_f64()
}

pub(crate) fn controller() {
    let release = Release::prepare("helm");
    release.install("");
    release.injects();
    let (shop, mut created) = (&release.shop, 0);
    let peak = || peak_mib("controller");
    println!(
        "\n| pods | peak memory, MiB | the same after a restart | writes in {QUIET_TIME:?} | CPU meanwhile, ms a second |\n|---|---|---|---|---|"
    );
    for pods in [0, 1000, 10_000] {
        paced(created..pods, Duration::ZERO, |n| assert!(has_sidecar(&create_pod(shop, n, ""))));
        created = pods;
        let watched = peak();
        release.restart_controller();
        let cpu = cpu_at_rest();
        println!(
            "| {pods} | {watched:.1} | {:.1} | {} | {cpu:.1} |",
            peak(),
            counted(&release, "_total")
        );
    }
    // To delete the pods would take longer than to create them, and the node is about to go.
    std::mem::forget(release);
}
