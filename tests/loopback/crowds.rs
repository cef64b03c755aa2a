//! Anyone on the pod network can reach the port, and the kubelet must still be answered.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::support::{
    app::App,
    assert_has,
    crowd::{self, OPENINGS},
    eventually, http,
    process::Running,
    sidecar::{Sidecar, serve},
};

#[test]
fn a_crowd_of_idle_or_dribbling_connections_costs_bounded_memory_and_keeps_nobody_out() {
    let app = App::answering(200, "");
    for (name, opening) in OPENINGS {
        let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
        sidecar.get("/readyz");
        let before = sidecar.worker_status("RssAnon");
        let _crowd = crowd::gather(sidecar.address, 3000, &opening());
        assert_eq!(sidecar.verdict("/readyz"), "200 pass", "{name}");
        sidecar.run(&format!("check --timeout 20s grpc://{}/readyz", sidecar.address)).ok();
        let grown = sidecar.worker_status("RssAnon").saturating_sub(before);
        assert!(grown < 10 * 1024 && sidecar.descriptors().len() < 300, "{name}: {grown} KiB more");
    }
}

#[test]
fn a_body_that_comes_byte_by_byte_costs_no_buffer_for_each_byte() {
    let sidecar = Sidecar::start("");
    let mut streams =
        crowd::gather(sidecar.address, 20, b"POST /ping HTTP/1.1\r\nContent-Length: 999\r\n\r\n");
    streams.iter().for_each(|stream| stream.set_nodelay(true).unwrap());
    let before = sidecar.worker_status("RssAnon");
    for _ in 0..200 {
        streams.iter_mut().for_each(|stream| drop(stream.write(b"a")));
        sidecar.get("/ping");
    }
    assert!(sidecar.worker_status("RssAnon") < before + 2048);
}

#[test]
fn a_flood_from_one_address_does_not_push_out_a_caller_from_another() {
    let app = App::answering(200, "");
    app.hold_answers(true);
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    let kubelet = crowd::connect_from([127, 0, 0, 9], sidecar.address);
    std::thread::scope(|scope| {
        let asked = scope.spawn(|| http::request_on(kubelet, "GET /readyz", "").unwrap().verdict());
        eventually("the app is asked", || app.requests().len() == 1);
        let _flood = crowd::gather(sidecar.address, 900, b"GET /readyz HTTP/1.1\r\n\r\n");
        sidecar.get("/ping");
        app.hold_answers(false);
        assert_eq!(asked.join().unwrap(), "200 pass");
    });
}

#[test]
fn a_table_that_many_addresses_have_filled_admits_the_kubelets_grpc_probes() {
    let app = App::answering(200, "");
    for (addresses, each) in [(36, 7), (250, 1)] {
        let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
        let sources = (0..addresses).flat_map(|n| [[127, 0, 1, n + 1]].repeat(each));
        let _idle = Vec::from_iter(sources.map(|from| crowd::connect_from(from, sidecar.address)));
        let probe = format!("check --timeout 20s --retries 0 grpc://{}/readyz", sidecar.address);
        app.take_requests();
        app.hold_answers(true);
        std::thread::scope(|scope| {
            let probes = [(); 3].map(|()| scope.spawn(|| sidecar.run(&probe)));
            eventually("the app is asked", || !app.requests().is_empty());
            app.hold_answers(false);
            probes.into_iter().for_each(|probe| drop(probe.join().unwrap().ok()));
        });
    }
}

#[test]
fn a_flood_of_probes_reaches_the_app_at_ten_a_second_at_most() {
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    let started = Instant::now();
    for _ in 0..1000 {
        assert_eq!(sidecar.get("/readyz").code, 200);
    }
    assert!(app.requests().len() as f64 <= 1.0 + started.elapsed().as_secs_f64() * 10.0);
}

#[test]
fn a_request_is_bounded_in_size_and_time() {
    let sidecar = Sidecar::start("--no-loopback-control");
    let status_line = |request: String| {
        let mut stream = TcpStream::connect(sidecar.address).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap()
    };
    assert!(status_line(format!("GET /ping HTTP/1.1\r\nX: {}", "a".repeat(9000))).contains("431"));
    assert!(
        status_line(format!(
            "POST /poststart HTTP/1.1\r\nContent-Length: 9999999\r\n\r\n{}",
            "a".repeat(2000)
        ))
        .contains("413")
    );
    let dribblers =
        OPENINGS.map(|(_, opening)| crowd::gather(sidecar.address, 1, &opening()).remove(0));
    for mut stream in dribblers {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.read_to_end(&mut Vec::new()).expect("closed by the sidecar");
    }
}

/// A sidecar that holds one silent connection, and can open no further descriptor.
fn out_of_descriptors(app: &App) -> (Sidecar, TcpStream) {
    let sidecar =
        Sidecar::start(&format!("--live {} --log-level debug --reuse-for 0s", app.url("/")));
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    // The sidecar closes an answered connection a moment after its caller has read it. The kernel lists
    // each TCP socket with its inode, and only the port itself is to be left.
    let tcp_sockets = || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let inodes = table.lines().filter_map(|line| line.split_whitespace().nth(9));
        let names = Vec::from_iter(inodes.map(|inode| PathBuf::from(format!("socket:[{inode}]"))));
        sidecar.descriptors().values().filter(|it| names.contains(it)).count()
    };
    let first_free = || (0..).find(|number| !sidecar.descriptors().contains_key(number));
    eventually("it has no connection", || tcp_sockets() == 1);
    let silent = TcpStream::connect(sidecar.address).unwrap();
    eventually("it is accepted", || tcp_sockets() == 2);
    limit_descriptors(&sidecar, first_free());
    (sidecar, silent)
}

fn limit_descriptors(sidecar: &Sidecar, current: Option<u64>) {
    let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
    prlimit(Some(sidecar.worker()), Resource::Nofile, limit).unwrap();
}

#[test]
fn with_no_descriptor_for_a_check_liveness_passes_with_a_warning() {
    let app = App::answering(200, "");
    let (sidecar, kubelet) = out_of_descriptors(&app);
    let answer = http::request_on(kubelet, "GET /livez", "").unwrap();
    assert_eq!(answer.verdict(), "200 warn sidecar_error");
    limit_descriptors(&sidecar, Some(100));
    assert_eq!(sidecar.verdict("/livez"), "200 pass");
}

#[test]
fn with_no_descriptor_for_a_new_connection_a_silent_one_is_evicted() {
    let app = App::answering(200, "");
    let (sidecar, _silent) = out_of_descriptors(&app);
    assert_eq!(sidecar.get("/ping").code, 200);
    assert_has(&sidecar.log(), "closed a connection: it was evicted");
}

#[test]
fn a_log_that_nobody_reads_does_not_block_probes() {
    let mut process = Running::start(serve("").stderr(Stdio::piped()));
    let mut log = BufReader::new(process.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address: SocketAddr = log
        .next()
        .unwrap()
        .split("address=")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let log_a_line = || {
        http::request(address, &format!("POST /pause?for=1h&reason={}", "x".repeat(250)), "")
            .unwrap()
    };
    for _ in 0..500 {
        log_a_line();
    }
    assert_eq!(http::request(address, "GET /livez", "").unwrap().code, 200);
    assert!(
        log.take(1000)
            .inspect(|_| drop(log_a_line()))
            .any(|line| line.contains("log lines were dropped"))
    );
}
