//! The app that the cluster tests run.
//!
//! With no argument it boots for `BOOT` seconds, then serves HTTP on 8080 and gRPC health on 9090.
//! With `REPORT_UP_TO` it listens while it boots and gives its progress, which stops at that per
//! cent. The file /tmp/busy makes it unready, and /tmp/break closes its ports for good.
//!
//! With `quiet` it answers 200 on both ports and does nothing else, for the benchmark.
//!
//! With `answer LIVE READY` it gives these status codes on 8080, with a password in each failure.
//!
//! With `batch` it runs the shell script that follows, and exits once it has no child left.
//!
//! With `cases` it plays every recorded kind of answer twice over, for the kubelet and for the
//! sidecar, and keeps the requests that it got in /tmp/requests.json.

#![allow(clippy::restriction)]

#[path = "../support/mod.rs"]
pub mod support;

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    time::Instant,
};

use serde_json::json;
use support::{app::App, cases, h2_app, sleep_ms};

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("cases") => play_cases(),
        Some("quiet") => serve_quietly(),
        Some("answer") => answer(),
        Some("batch") => run_batch(),
        _ => boot_and_serve(),
    }
}

fn on_port(port: u16) -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, port).into()
}

fn number(variable: &str) -> Option<f64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

fn boot_and_serve() {
    let (started, app) = (Instant::now(), App::closed_on(on_port(8080)));
    let (boot, ceiling) = (number("BOOT").unwrap_or(0.001), number("REPORT_UP_TO"));
    let percent = || (100.0 * started.elapsed().as_secs_f64() / boot).min(ceiling.unwrap_or(100.0));
    let report = || app.answer(503, &format!("rebuilding index, {}%", percent().floor()));
    report();
    if ceiling.is_some() {
        app.open(None);
    }
    while percent() < 100.0 {
        sleep_ms(100);
        report();
    }
    h2_app::start(on_port(9090));
    app.answer(200, "ok");
    if ceiling.is_none() {
        app.open(None);
    }
    while !Path::new("/tmp/break").exists() {
        let ready = if Path::new("/tmp/busy").exists() { 503 } else { 200 };
        app.set_routes(&json!({"/ready": {"status": ready}, "*": {"status": 200}}));
        app.take_requests();
        sleep_ms(100);
    }
    panic!("{}", Command::new("sleep").arg("1d").exec());
}

#[expect(clippy::zombie_processes, reason = "the loop reaps every child")]
fn run_batch() {
    Command::new("sh").arg("-c").args(std::env::args().skip(2)).spawn().unwrap();
    while rustix::process::wait(rustix::process::WaitOptions::empty()).is_ok() {}
}

fn answer() {
    let reply = |position| {
        let status: u16 = std::env::args().nth(position).unwrap().parse().unwrap();
        json!({"status": status, "body": "dial postgres://app:hunter2@db/shop failed"})
    };
    let _app =
        App::closed_on(on_port(8080)).serving(&json!({"/ready": reply(3), "*": reply(2)}), None);
    loop {
        std::thread::park();
    }
}

fn serve_quietly() {
    let healthy = json!({"*": {"status": 200}});
    let _apps = [8080, 9090].map(|port| App::closed_on(on_port(port)).serving(&healthy, None));
    loop {
        std::thread::park();
    }
}

fn play_cases() {
    let cases = cases::all();
    let serve_from = |first_port: u16| -> Vec<App> {
        let serve = |(case, port): (&cases::Case, u16)| {
            App::closed_on(on_port(port)).serving(&case.routes, case.tls.as_deref())
        };
        cases.iter().zip(first_port..).map(serve).collect()
    };
    let sides = [cases::KUBELET_PORTS, cases::SIDECAR_PORTS].map(serve_from);
    // Enough for the longest chain of redirects, four times.
    let first_requests = |app: &App| app.requests().into_iter().take(40).collect::<Vec<_>>();
    loop {
        let requests = sides.each_ref().map(|apps| Vec::from_iter(apps.iter().map(first_requests)));
        std::fs::write("/tmp/requests.new", json!(requests).to_string()).unwrap();
        std::fs::rename("/tmp/requests.new", "/tmp/requests.json").unwrap();
        sleep_ms(1000);
    }
}
