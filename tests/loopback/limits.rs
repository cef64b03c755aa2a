//! Limits on a boot, and pauses and drains.

use std::{fs, time::Instant};

use crate::support::{
    app::App,
    assert_has, eventually,
    process::run,
    sidecar::{Sidecar, serve},
    sleep_ms,
};

#[test]
fn an_app_that_is_never_ready_is_checked_once_enforce_after_has_passed() {
    let (unready, live) = (App::answering(503, ""), App::answering(200, ""));
    let sidecar = Sidecar::start(&format!(
        "--ready {} --live {} --enforce-after 200ms",
        unready.url("/"),
        live.url("/")
    ));
    eventually("liveness is enforced", || sidecar.verdict("/livez") == "200 pass");
    live.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
    assert_has(&Sidecar::start("").run("status").ok(), "settings: enforce-after=30m\n");
}

#[test]
fn a_missed_deadline_says_what_was_being_waited_for() {
    let app = App::answering(503, "waiting for the database");
    let sidecar = Sidecar::start(&format!("--ready {} --startup-deadline 100ms", app.url("/")));
    sidecar.get("/readyz");
    eventually("the deadline passes", || sidecar.verdict("/livez") == "503 fail startup_deadline");
    assert_has(&sidecar.get("/livez").message(), "answered 503: waiting for the database");
}

/// Takes several steps, each slower than the stall timeout, and then stops.
fn moves_and_then_stalls(sidecar: &Sidecar, step: impl Fn(u32), stand_still: impl Fn()) -> String {
    for n in 1..=4 {
        sleep_ms(150);
        step(n);
        assert_eq!(sidecar.verdict("/livez"), "200 warn starting", "step {n}");
    }
    sleep_ms(150);
    stand_still();
    let answer = sidecar.get("/livez");
    assert_eq!(answer.verdict(), "503 fail startup_stalled");
    answer.message()
}

#[test]
fn a_boot_is_spared_while_its_answer_changes() {
    let app = App::answering(503, "");
    let sidecar =
        Sidecar::start(&format!("--ready {0} --progress {0} --stall-timeout 100ms", app.url("/")));
    let message = moves_and_then_stalls(
        &sidecar,
        |n| app.answer(503, &format!("segment {n}")),
        || app.stop_accepting(),
    );
    assert!(
        message.contains("the last progress was") && message.ends_with("ago: segment 4"),
        "{message}"
    );
}

#[test]
fn a_pattern_keeps_a_timestamp_from_counting_as_progress() {
    let (app, folder) = (App::closed(), tempfile::tempdir().unwrap());
    let log = folder.path().join("boot.log");
    let flags = format!(
        "--ready {} --progress file://{} --stall-timeout 100ms",
        app.url("/"),
        log.display()
    );
    let sidecar = Sidecar::spawn(serve(&flags).env("READYLATCH_PROGRESS_PATTERN", r"\d+%"));
    let write = |text: String| fs::write(&log, "old line 0%\n".repeat(9999) + &text).unwrap();
    let message = moves_and_then_stalls(
        &sidecar,
        |n| write(format!("12:00:0{n} {n}%")),
        || write("12:00:09 4%".into()),
    );
    assert!(message.ends_with(": 4%"), "{message}");
}

#[test]
fn a_file_that_only_grows_is_progress() {
    let (app, folder) = (App::closed(), tempfile::tempdir().unwrap());
    let file = folder.path().join("restore.db");
    let sidecar = Sidecar::start(&format!(
        "--ready {} --progress file://{} --stall-timeout 100ms",
        app.url("/"),
        file.display()
    ));
    let grow = |n| fs::File::create(&file).unwrap().set_len(u64::from(n) << 30).unwrap();
    assert_has(&moves_and_then_stalls(&sidecar, grow, || ()), "4294967296 bytes");
}

#[test]
fn a_pause_holds_liveness_until_it_runs_out_while_readiness_tells_the_truth() {
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--live {}", app.url("/")));
    sidecar.get("/readyz");
    app.answer(500, "");
    assert_eq!(
        run(sidecar.command("pause 1h --reason").arg("heap dump")).ok(),
        "app: liveness paused for 1h: heap dump\n"
    );
    assert_eq!(
        [sidecar.verdict("/livez"), sidecar.verdict("/readyz")],
        ["200 warn paused", "500 fail bad_status"]
    );
    assert_has(&sidecar.log(), "liveness paused for 1h: heap dump");
    assert_has(&sidecar.run("status").ok(), "app: paused for");
    assert_has(
        &sidecar.get("/metrics").body,
        "readylatch_pause_remaining_seconds{container=\"app\"} 35",
    );
    sidecar.run("pause 100ms").ok();
    eventually("the pause runs out", || sidecar.verdict("/livez") == "500 fail bad_status");
    assert_has(&sidecar.log(), "the pause ran out");
}

#[test]
fn a_pause_passes_startup_without_latching_and_a_drain_fails_readiness_only() {
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    sidecar.run("pause 1h").ok();
    sidecar.run("drain 1h").ok();
    sidecar.post("/poststart");
    assert_eq!(
        [sidecar.verdict("/startupz"), sidecar.verdict("/readyz")],
        ["200 warn paused", "503 fail draining"]
    );
    assert!(!sidecar.is_latched());
    assert_has(&sidecar.run("resume").ok(), "ended the pause and the drain");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    sidecar.run("drain 1h").ok();
    assert_eq!(sidecar.verdict("/livez"), "200 pass");
}

#[test]
fn a_hold_must_have_a_bounded_length() {
    let sidecar = Sidecar::start("");
    for query in ["", "?for=10", "?for=0s", "?for=25h"] {
        assert_eq!(sidecar.post(&format!("/pause{query}")).verdict(), "400 bad_request", "{query}");
    }
    let too_long = sidecar.run("drain 2d");
    assert!(too_long.code == 2 && too_long.err.contains("the maximum is 24h"), "{too_long:?}");
    assert_eq!(sidecar.status()["phase"], "starting");
}

#[test]
fn a_progress_file_that_is_missing_is_a_stall_and_one_that_cannot_be_read_is_our_fault() {
    let (app, folder) = (App::closed(), tempfile::tempdir().unwrap());
    let following = |file: &str| {
        let progress = format!("--progress file://{}/{file}", folder.path().display());
        Sidecar::start(&format!("--live {} {progress} --stall-timeout 1ms", app.url("/")))
    };
    let (missing, unreadable) = (following("log"), following("."));
    eventually("it has stalled", || missing.verdict("/livez") == "503 fail startup_stalled");
    assert_has(&missing.get("/livez").message(), "log does not exist");
    eventually("it has looked", || unreadable.get("/livez").message().contains("not a file"));
    assert_eq!(unreadable.verdict("/livez"), "200 warn starting");
    assert_eq!(unreadable.log().matches("the stall timeout can't act").count(), 1);
}

#[test]
fn with_no_readiness_check_a_pause_does_not_let_traffic_reach_a_booting_app() {
    let app = App::answering(503, "booting");
    let sidecar = Sidecar::start(&format!("--startup {0} --live {0}", app.url("/")));
    sidecar.run("pause 1h").ok();
    assert_eq!(sidecar.verdict("/startupz"), "503 fail bad_status");
    app.answer(200, "");
    assert_eq!(sidecar.verdict("/startupz"), "200 pass");
}

#[test]
fn status_shows_what_the_checks_say_under_a_hold_and_true_times_after_it() {
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--ready {} --live {}", app.url("/r"), app.url("/l")));
    sidecar.get("/readyz");
    sidecar.run("pause 1h").ok();
    sidecar.run("drain 1h").ok();
    sidecar.get("/readyz");
    app.answer(500, "still broken");
    let screen = sidecar.run("status").ok();
    assert_has(&screen, "/r answered 500: still broken");
    assert_has(&screen, "/l answered 500: still broken");
    assert!(sidecar.status()["boots"][0]["last_failure"].is_null(), "looking records nothing");

    sleep_ms(300);
    let resumed = Instant::now();
    sidecar.run("resume").ok();
    assert_eq!(sidecar.status()["phase"], "unready");
    let readiness = sidecar.status()["probes"][0].take();
    assert_eq!([&readiness["probe"], &readiness["cause"]], ["readiness", "bad_status"]);
    app.answer(200, "");
    let status = sidecar.status();
    assert_eq!(status["phase"], "ready");
    assert!(
        u128::from(status["phase_for_ms"].as_u64().unwrap()) <= resumed.elapsed().as_millis() + 1
    );
}
