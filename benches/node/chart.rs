//! The webhook and the controller, as the chart installs them, against the real API server.

use std::{
    io::{BufRead, BufReader, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    process::{Command, Stdio},
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, has_sidecar, pod},
    release::Release,
    support::{
        http,
        process::{Running, run, status_of},
        sleep_ms,
        webhook::{client_trusting, connect, head, review},
    },
};

const BURST: usize = 500;
const CALLS_A_SECOND: u32 = 200;
const SECONDS: u32 = 30;
const CALLERS: u32 = 8;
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

/// Creates pods through `kubectl proxy`, which is far cheaper than a kubectl for each.
struct Creator {
    address: SocketAddr,
    path: String,
    _proxy: Running,
}

impl Creator {
    fn start(release: &Release) -> Self {
        let mut proxy =
            Running::start(release.shop.command("proxy --port 0").stdout(Stdio::piped()));
        let line = BufReader::new(proxy.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let path = format!("/api/v1/namespaces/{}/pods", release.shop.name);
        Self { address: line.rsplit(' ').next().unwrap().parse().unwrap(), path, _proxy: proxy }
    }

    fn create(&self, number: usize, query: &str) -> Value {
        let pod = typical_pod(number);
        let (body, mut stream) = (pod.to_string(), TcpStream::connect(self.address).unwrap());
        let head = format!(
            "POST {}{query} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json",
            self.path
        );
        write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        let answer = std::io::read_to_string(stream).unwrap();
        assert!(answer.contains(" 201 "), "{answer}");
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
    }
}

/// One replica, in a namespace with a LimitRange and a quota.
pub fn webhook() {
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
    let (creator, barrier) = (Creator::start(&release), Barrier::new(BURST));
    let injected = thread::scope(|scope| {
        let create = |number| {
            let (creator, barrier) = (&creator, &barrier);
            scope.spawn(move || {
                (barrier.wait(), has_sidecar(&creator.create(number, "?dryRun=All"))).1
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
    let started = Instant::now();
    // A call is timed from when it was due, so that a slow one can't hide those behind it.
    let call = |number| {
        let due = started + Duration::from_secs(1) * number / CALLS_A_SECOND;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let mut stream = connect(address, &name, &client).unwrap();
        stream.write_all(format!("{}{body}", head(body.len())).as_bytes()).unwrap();
        let answer = http::read_answer(stream).unwrap().body;
        assert!(answer.contains("JSONPatch") && !answer.contains("warnings"), "{answer}");
        due.elapsed().as_secs_f64() * 1e3
    };
    let mut times = thread::scope(|scope| {
        let calls = |first| (first..CALLS_A_SECOND * SECONDS).step_by(CALLERS as usize);
        let caller = |first| scope.spawn(move || Vec::from_iter(calls(first).map(call)));
        let callers = Vec::from_iter((0..CALLERS).map(caller));
        Vec::from_iter(callers.into_iter().flat_map(|it| it.join().unwrap()))
    });
    times.sort_by(f64::total_cmp);
    [50, 99].map(|percent| times[times.len() * percent / 100])
}

pub fn controller() {
    let release = Release::prepare("helm");
    release.install("");
    release.injects();
    let (own, creator, mut created) = (&release.own, Creator::start(&release), 0);
    let selector = "-l app.kubernetes.io/component=controller";
    let peak = || peak_mib("controller");
    println!(
        "\n| pods | peak memory, MiB | the same after a restart | writes in {QUIET_TIME:?} | CPU meanwhile, ms a second |\n|---|---|---|---|---|"
    );
    for pods in [0, 1000, 10_000] {
        thread::scope(|scope| {
            for first in created..created + 8 {
                let creator = &creator;
                scope.spawn(move || {
                    (first..pods)
                        .step_by(8)
                        .for_each(|n| assert!(has_sidecar(&creator.create(n, ""))))
                });
            }
        });
        created = pods;
        let watched = peak();
        own.kubectl(&format!("delete pod {selector}"));
        own.kubectl("rollout status deployment/readylatch-controller --timeout 240s");
        let (address, process) =
            (address_of(&release, "controller", 8080), process_of("controller"));
        let cpu = || crate::read_number(&format!("/proc/{process}/schedstat")) / 1e6;
        let (before, started) = (cpu(), Instant::now());
        thread::sleep(QUIET_TIME);
        let cpu = (cpu() - before) / started.elapsed().as_secs_f64();
        let metrics = http::request(address, "GET /metrics", "").unwrap().body;
        let counters =
            metrics.lines().filter_map(|line| line.split_once("_total ")?.1.parse::<u64>().ok());
        println!(
            "| {pods} | {watched:.1} | {:.1} | {} | {cpu:.1} |",
            peak(),
            counters.sum::<u64>()
        );
    }
    // To delete the pods would take longer than to create them, and the node is about to go.
    std::mem::forget(release);
}
