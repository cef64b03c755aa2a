//! `serve --supervise`.

use std::{fs, net::TcpStream};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    app::App,
    assert_has, eventually, http,
    process::{is_running, state_of},
    sidecar::Sidecar,
    sleep_ms,
};

fn worker_of(sidecar: &Sidecar) -> Pid {
    sidecar.process.child().expect("there is a worker")
}

#[test]
fn a_killed_worker_is_replaced_with_its_gate_and_a_waiting_probe_is_answered() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
    sidecar.post("/poststart");
    sidecar.get("/readyz");
    sidecar.post_and_save("/resume");
    // More often than it would put up with if these were failures to start.
    for _ in 0..15 {
        let worker = worker_of(&sidecar);
        kill_process(worker, Signal::STOP).unwrap();
        eventually("the worker has stopped", || state_of(worker) == Some('T'));
        let waiting = TcpStream::connect(sidecar.address).unwrap();
        kill_process(worker, Signal::KILL).unwrap();
        assert_eq!(http::request_on(waiting, "GET /livez", "").unwrap().verdict(), "200 pass");
    }
    assert_has(&sidecar.log(), "the serving process ended (signal: 9 (SIGKILL)); starting another");
    let by_socket = format!("status --state-dir {}", folder.path().display());
    assert!(!sidecar.run(&by_socket).ok().contains("the sidecar was down"));
}

#[test]
fn a_replacement_binds_the_socket_again_if_its_predecessor_had_to() {
    let folder = tempfile::tempdir().unwrap();
    let sidecar = Sidecar::with_state(folder.path(), "");
    let status = format!("status --state-dir {}", folder.path().display());
    fs::remove_file(folder.path().join("control.sock")).unwrap();
    sidecar.get("/ping");
    sidecar.run(&status).ok();
    let worker = worker_of(&sidecar);
    kill_process(worker, Signal::KILL).unwrap();
    eventually("the worker is gone", || !is_running(worker));
    eventually("the socket answers", || sidecar.run(&status).code == 0);
}

#[test]
fn it_gives_up_with_the_reason_when_no_worker_can_start() {
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "{version: 1, containers: {app: {}}}").unwrap();
    let mut sidecar = Sidecar::start(&format!("--config {}", config.path().display()));
    fs::write(&config, "{version: 7, containers: {app: {}}}").unwrap();
    kill_process(worker_of(&sidecar), Signal::KILL).unwrap();
    assert_eq!(sidecar.process.0.wait().unwrap().code(), Some(1));
    assert_has(&sidecar.log(), "this release reads `version: 1` only");
    assert_has(sidecar.log().lines().last().unwrap(), "failed to start 10 times in a row");
}

#[test]
fn the_worker_ends_with_its_parent() {
    for signal in [Signal::TERM, Signal::INT, Signal::KILL] {
        let mut sidecar = Sidecar::start("");
        let worker = worker_of(&sidecar);
        sidecar.process.signal(signal);
        assert_eq!(sidecar.process.0.wait().unwrap().success(), signal != Signal::KILL);
        eventually("the worker is gone", || !is_running(worker));
    }
}

/// An exception to the promise.
#[test]
fn a_probe_that_the_worker_had_taken_is_lost_with_it() {
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    app.hold_answers(true);
    std::thread::scope(|scope| {
        let asked = scope.spawn(|| http::request(sidecar.address, "GET /readyz", ""));
        eventually("the app is asked", || !app.requests().is_empty());
        kill_process(worker_of(&sidecar), Signal::KILL).unwrap();
        assert!(asked.join().unwrap().is_err());
    });
    app.hold_answers(false);
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
}

#[test]
fn a_frozen_worker_is_replaced_and_does_not_hold_up_the_end() {
    let mut sidecar = Sidecar::start("");
    for is_ending in [false, true] {
        let worker = worker_of(&sidecar);
        kill_process(worker, Signal::STOP).unwrap();
        eventually("the worker has stopped", || state_of(worker) == Some('T'));
        if is_ending {
            sidecar.process.signal(Signal::TERM);
            eventually("the sidecar exits", || sidecar.process.0.try_wait().unwrap().is_some());
        } else {
            assert_eq!(sidecar.get("/ping").code, 200);
            assert_has(&sidecar.log(), "the serving process is frozen");
        }
        assert!(!is_running(worker));
    }
}

#[test]
fn a_stray_signal_does_not_shorten_the_time_that_a_worker_has_to_answer() {
    let sidecar = Sidecar::start("");
    let worker = worker_of(&sidecar);
    // By then the worker has answered its first ping.
    sleep_ms(500);
    kill_process(worker, Signal::STOP).unwrap();
    for _ in 0..10 {
        sidecar.process.signal(Signal::CONT);
        sleep_ms(100);
    }
    kill_process(worker, Signal::CONT).unwrap();
    assert_eq!((sidecar.get("/ping").code, worker_of(&sidecar)), (200, worker));
}

#[test]
fn it_recovers_each_time_that_both_processes_are_stopped() {
    let sidecar = Sidecar::start("");
    for _ in 0..2 {
        let worker = worker_of(&sidecar);
        sidecar.process.signal(Signal::STOP);
        kill_process(worker, Signal::STOP).unwrap();
        eventually("the worker is replaced", || !is_running(worker));
        assert_eq!(sidecar.get("/ping").code, 200);
    }
}

#[test]
fn a_wiped_folder_is_put_back_with_no_call() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--install-to {}", folder.path().display());
    let _sidecar = Sidecar::with_state(folder.path(), &flags);
    let files = ["readylatch", "control.sock", "app.checks.json"].map(|it| folder.path().join(it));
    eventually("all is there", || files.iter().all(|file| file.exists()));
    files.iter().for_each(|file| fs::remove_file(file).unwrap());
    eventually("all is back", || files.iter().all(|file| file.exists()));
}
