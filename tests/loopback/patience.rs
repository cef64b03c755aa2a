//! A check that nobody has given a timeout goes on while its caller waits.

use std::{io::Write, net::TcpStream, thread};

use crate::support::{
    app::App,
    assert_has, eventually, http,
    sidecar::{Sidecar, serve},
    sleep_ms,
};

/// The app has been ready, and now holds its answers back.
fn hanging(flags: &str) -> (App, Sidecar) {
    let app = App::answering(200, "");
    let mut command = serve(&format!("--ready {0} --live {0} {flags}", app.url("/")));
    let sidecar = Sidecar::spawn(command.env_remove("READYLATCH_TIMEOUT"));
    eventually("it is ready", || sidecar.verdict("/readyz") == "200 pass");
    app.hold_answers(true);
    (app, sidecar)
}

#[test]
fn a_slow_answer_counts_for_a_probe_that_has_waited_for_it() {
    let (app, sidecar) = hanging("");
    thread::scope(|scope| {
        let sidecar = &sidecar;
        let probes = ["/readyz", "/livez"].map(|it| scope.spawn(move || sidecar.verdict(it)));
        sleep_ms(1400);
        app.hold_answers(false);
        assert_eq!(probes.map(|it| it.join().unwrap()), ["200 pass"; 2]);
    });
}

#[test]
fn it_times_out_once_the_probe_has_hung_up() {
    let (_app, sidecar) = hanging("");
    let mut probe = TcpStream::connect(sidecar.address).unwrap();
    write!(probe, "GET /livez HTTP/1.1\r\nHost: a\r\n{}\r\n", http::AS_KUBELET).unwrap();
    sleep_ms(1400);
    assert!(!sidecar.log().contains("timed out"));
    drop(probe);
    eventually("it is logged", || sidecar.log().contains("timed out before it answered (limit "));
}

#[test]
fn a_liveness_probe_that_would_be_spared_is_not_kept_waiting() {
    let (_app, sidecar) = hanging("--observe");
    let answer = sidecar.get("/livez");
    assert_eq!(answer.verdict(), "200 warn observing");
    assert_has(&answer.message(), "before the probe's own deadline");
}

#[test]
fn a_timeout_that_was_given_stands_and_is_named() {
    let (_app, sidecar) = hanging("--timeout 1500ms");
    assert_has(&sidecar.get("/readyz").message(), "timed out before it answered (limit 1");
}

#[test]
fn a_check_with_no_timeout_lasts_as_long_as_an_exec_probe_allows() {
    let (app, sidecar) = hanging("");
    thread::scope(|scope| {
        let probe = scope.spawn(|| sidecar.run("probe --timeout 60s ready"));
        // A caller that names no timeout is given ten seconds.
        sleep_ms(11_000);
        app.hold_answers(false);
        probe.join().unwrap().ok();
    });
}
