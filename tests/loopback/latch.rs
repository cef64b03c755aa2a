//! The latch, its generations, and checks that callers share.

use std::thread;

use serde_json::json;

use crate::support::{app::App, assert_has, eventually, sidecar::Sidecar, sleep_ms};

fn in_front_of(app: &App, flags: &str) -> Sidecar {
    Sidecar::start(&format!("--ready {} --live {} {flags}", app.url("/ready"), app.url("/live")))
}

#[test]
fn a_slow_boot_is_spared_a_later_break_is_not_and_the_second_boot_is_spared_again() {
    let app = App::closed();
    let sidecar = in_front_of(&app, "");
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    assert_eq!(sidecar.verdict("/readyz"), "502 fail connection_refused");
    app.answer(200, "ok");
    app.open(None);
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    assert_eq!(sidecar.verdict("/livez"), "200 pass");

    app.answer(500, "broken");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
    assert_eq!(sidecar.verdict("/healthz"), "500 fail bad_status");
    assert_eq!(sidecar.verdict("/startupz"), "200 pass", "a restarted kubelet asks again");

    // With no /startupz before it, as kubelets 1.35 and 1.36 may do.
    sidecar.post("/poststart");
    let answer = sidecar.get("/livez");
    assert_eq!(answer.verdict(), "200 warn starting");
    assert_eq!(
        (&answer.json()["latched"], &answer.json()["generation"]),
        (&json!(false), &json!(1))
    );
}

#[test]
fn liveness_answers_without_waiting_for_the_app_and_still_sets_the_latch() {
    let app = App::answering(200, "ok");
    app.hold_answers(true);
    let sidecar = in_front_of(&app, "");
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    app.hold_answers(false);
    eventually("the latch is set", || sidecar.is_latched());
    assert_eq!(app.requests().len(), 1);
}

#[test]
fn a_busy_app_is_unready_but_alive_by_default() {
    let app = App::answering(200, "ok");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/ready")));
    sidecar.get("/readyz");
    app.answer(503, "busy");
    assert_eq!(
        [sidecar.verdict("/readyz"), sidecar.verdict("/livez")],
        ["503 fail bad_status", "200 pass"]
    );
    app.stop_accepting();
    assert_eq!(sidecar.verdict("/livez"), "502 fail connection_refused");
}

#[test]
fn readiness_runs_the_startup_checks_first_and_only_until_they_pass() {
    let app = App::with_routes(&json!({"/ready": {"status": 200}}));
    let sidecar = Sidecar::start(&format!(
        "--startup {} --ready {} --reuse-for 0s",
        app.url("/started"),
        app.url("/ready")
    ));
    assert_eq!(sidecar.verdict("/readyz"), "404 fail bad_status");
    app.answer(200, "ok");
    sidecar.get("/readyz");
    sidecar.get("/readyz");
    let paths: Vec<_> = app
        .requests()
        .iter()
        .map(|request| request[0].split(' ').nth(1).unwrap().to_owned())
        .collect();
    assert_eq!(paths, ["/started", "/started", "/ready", "/ready"]);
}

#[test]
fn with_no_port_to_try_liveness_says_so() {
    let app = App::answering(200, "ok");
    let sidecar = Sidecar::start(&format!("--startup {}", app.url("/")));
    assert_eq!(sidecar.verdict("/startupz"), "200 pass");
    assert_eq!(sidecar.verdict("/livez"), "200 warn not_configured");
}

#[test]
fn a_slow_pass_from_the_old_process_does_not_latch_the_new_one() {
    let app = App::answering(200, "ok");
    app.hold_answers(true);
    let sidecar = in_front_of(&app, "");
    thread::scope(|scope| {
        let old = scope.spawn(|| sidecar.verdict("/readyz"));
        eventually("the old process is asked", || app.requests().len() == 1);
        sidecar.post("/poststart");
        app.answer(503, "booting");
        let new = scope.spawn(|| sidecar.verdict("/readyz"));
        eventually("the new caller gets a check of its own", || app.requests().len() == 2);
        app.hold_answers(false);
        assert_eq!(
            [old.join().unwrap(), new.join().unwrap()],
            ["503 fail starting", "503 fail bad_status"]
        );
    });
    assert!(!sidecar.is_latched());
}

#[test]
fn a_slow_failure_of_the_old_process_does_not_kill_the_new_one() {
    let app = App::answering(200, "ok");
    let sidecar = in_front_of(&app, "");
    sidecar.get("/readyz");
    app.answer(500, "dying");
    app.hold_answers(true);
    thread::scope(|scope| {
        let old = scope.spawn(|| sidecar.verdict("/livez"));
        eventually("the old process is asked", || app.requests().len() == 2);
        sidecar.post("/poststart");
        app.hold_answers(false);
        assert_eq!(old.join().unwrap(), "200 warn starting");
    });
}

#[test]
fn fifty_callers_at_once_cost_the_app_one_request() {
    let app = App::answering(200, "ok");
    app.hold_answers(true);
    let sidecar = in_front_of(&app, "--reuse-for 1h");
    thread::scope(|scope| {
        let callers: Vec<_> = (0..50).map(|_| scope.spawn(|| sidecar.verdict("/readyz"))).collect();
        sleep_ms(200);
        app.hold_answers(false);
        callers.into_iter().for_each(|caller| assert_eq!(caller.join().unwrap(), "200 pass"));
    });
    assert_eq!(app.requests().len(), 1);
    sidecar.post("/poststart");
    app.answer(503, "booting");
    assert_eq!(
        sidecar.verdict("/readyz"),
        "503 fail bad_status",
        "a reset clears the reused result"
    );
}

#[test]
fn each_container_has_a_gate_of_its_own() {
    let (web, db) = (App::answering(200, "ok"), App::closed());
    let gate = |app: &App| json!({"readiness": [{"tcpSocket": {"port": app.address.port()}}]});
    let sidecar = Sidecar::with_config(
        &json!({"version": 1, "containers": {"web": gate(&web), "db": gate(&db)}}).to_string(),
        "",
    );
    assert_eq!(sidecar.verdict("/readyz?container=web"), "200 pass");
    sidecar.post("/poststart?container=db");
    assert_eq!(
        [sidecar.verdict("/livez?container=web"), sidecar.verdict("/livez?container=db")],
        ["200 pass", "200 warn starting"]
    );
    assert_has(&sidecar.get("/livez").message(), "watches: db, web");
}

#[test]
fn a_caller_that_cannot_wait_is_the_only_one_told_of_a_timeout() {
    let app = App::answering(200, "ok");
    let sidecar = in_front_of(&app, "");
    sidecar.get("/readyz");
    app.hold_answers(true);
    assert_eq!(sidecar.verdict("/livez?within=50ms"), "504 fail timeout");
    assert_eq!(sidecar.verdict("/readyz?within=50ms"), "504 fail timeout");
    assert_eq!(sidecar.status()["phase"], "ready");
    app.hold_answers(false);
    eventually("the real result is recorded", || sidecar.log().contains("liveness passes"));
    assert!(!sidecar.log().contains("fails") && !sidecar.get("/metrics").body.contains("timeout"));
}

#[test]
fn a_check_whose_caller_has_gone_still_sets_the_latch() {
    let app = App::answering(200, "ok");
    app.hold_answers(true);
    let sidecar = in_front_of(&app, "");
    let asked = sidecar.run(&format!("check --timeout 2s grpc://{}/readyz", sidecar.address));
    assert_has(&asked.out, "timed out");
    app.hold_answers(false);
    eventually("the latch is set", || sidecar.is_latched());
}

#[test]
fn one_liveness_failure_is_not_repeated_by_answers_that_break_off() {
    let app = App::answering(200, "ok");
    let sidecar = in_front_of(&app, "");
    sidecar.get("/readyz");
    app.answer(500, "blip");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
    app.set_routes(&json!({"*": {"status": 200, "headers": {"Content-Length": 99}}}));
    assert_eq!(sidecar.verdict("/livez"), "200 warn bad_response");
}
