//! A failing liveness check that does not count: dependencies, progress and `--observe`.

use serde_json::json;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{readylatch, run},
    sidecar::{Sidecar, broken},
};

#[test]
fn a_dependency_is_asked_only_after_a_failure_and_holds_liveness_alone() {
    let (cache, db) = (App::answering(200, ""), App::answering(503, "starting up"));
    let flags = format!("--depends-on {} --depends-on {}", cache.url("/"), db.url("/?token=abcd"));
    let (app, sidecar) = broken(Sidecar::start, &flags);
    assert_eq!(sidecar.verdict("/readyz"), "500 fail bad_status");
    assert_eq!(db.requests().len(), 0);

    let held = sidecar.get("/livez");
    assert_eq!(held.verdict(), "200 warn dependency_down");
    for part in ["held for up to 9m59s", "?token=[redacted] answered 503", "no connection to the"] {
        assert_has(&held.message().replace("10m", "9m59s"), part);
    }
    let status = sidecar.status();
    assert_eq!(
        [&status["hold"]["name"], &status["liveness_enforced"]],
        [&json!("dependency_down"), &json!(false)]
    );
    assert!((1..=600_000).contains(&status["hold"]["left_ms"].as_u64().unwrap()));
    assert_has(&sidecar.run("status").ok(), "hold dependency_down, 9m");
    let metrics = sidecar.get("/metrics").body;
    assert_has(&metrics, r#"readylatch_spared_total{container="app",hold="dependency_down"} 1"#);
    assert_has(&metrics, r#"hold_remaining_seconds{container="app",hold="dependency_down"} 5"#);

    db.answer(200, "");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
    assert_eq!(sidecar.status()["hold"], json!(null));
    assert_eq!(db.requests().len(), 2);
    app.answer(200, "");
    assert_eq!(sidecar.verdict("/livez"), "200 pass");
}

#[test]
fn a_hold_ends_at_max_hold_although_the_sidecar_keeps_restarting() {
    let (db, folder) = (App::closed(), tempfile::tempdir().unwrap());
    let flags = format!("--depends-on tcp://{} --retries 0 --max-hold 1s", db.address);
    let start = |flags: &str| Sidecar::with_state(folder.path(), flags);
    let (app, sidecar) = broken(start, &flags);
    assert_eq!(sidecar.verdict("/livez"), "200 warn dependency_down");
    sidecar.post_and_save("/resume");
    drop(sidecar);
    eventually("the hold runs out", || {
        let answer = start(&format!("--live {} {flags}", app.url("/"))).get("/livez");
        answer.code == 500 && answer.message().starts_with("the hold ran out after 1s; liveness")
    });
}

#[test]
fn an_exec_probe_is_held_with_or_without_the_sidecar() {
    let (db, folder) = (App::answering(503, ""), tempfile::tempdir().unwrap());
    let start = |flags: &str| Sidecar::with_state(folder.path(), flags);
    let (_app, sidecar) = broken(start, &format!("--depends-on {}", db.url("/")));
    let both_forms_are_held_only_while_it_is_down = || {
        for (status, code) in [(503, 0), (200, 1)] {
            db.answer(status, "");
            for command in ["", "-- false"] {
                let mut probe = readylatch(&format!("probe live --timeout 20s {command}"));
                let ran = run(probe.env("READYLATCH_STATE_DIR", folder.path()));
                assert_eq!((ran.code, ran.out.contains("dependency is down")), (code, code == 0));
            }
        }
    };
    both_forms_are_held_only_while_it_is_down();
    drop(sidecar);
    both_forms_are_held_only_while_it_is_down();
}

#[test]
fn a_caller_who_runs_out_of_time_does_not_take_a_healthy_dependency_for_down() {
    let db = App::answering(200, "");
    let (app, sidecar) = broken(Sidecar::start, &format!("--depends-on {}", db.url("/")));
    app.hold_answers(true);
    assert_eq!(sidecar.verdict("/livez?within=10ms"), "504 fail timeout");
    // The real result comes later, and its dependency is asked for the next caller's sake.
    db.answer(503, "");
    app.hold_answers(false);
    eventually("it is held", || sidecar.status()["hold"]["name"] == "dependency_down");
    app.hold_answers(true);
    assert_eq!(sidecar.verdict("/livez?within=10ms"), "200 warn dependency_down");
}

#[test]
fn a_recovery_is_held_until_its_progress_stands_still() {
    let log = App::answering(200, "redo at 0%");
    let flags = format!("--progress {} --stall-timeout 300ms --hold-when progress", log.url("/"));
    let (_app, sidecar) = broken(Sidecar::start, &flags);
    let mut step = 0;
    for _ in 0..2 {
        eventually("it stands still", || sidecar.verdict("/livez") == "500 fail bad_status");
        eventually("it is held", || {
            step += 1;
            log.answer(200, &format!("redo at {step}%"));
            sidecar.verdict("/livez") == "200 warn recovering"
        });
    }
    eventually("the last step is shown", || {
        sidecar.get("/livez");
        sidecar.status()["progress"]["last_seen"] == format!("redo at {step}%")
    });
}

#[test]
fn observe_turns_each_failure_of_liveness_into_a_counted_warning_with_the_same_message() {
    let (app, enforcing) = broken(Sidecar::start, "");
    let observing =
        Sidecar::start(&format!("--live {} --observe --enforce-after 0s", app.url("/")));
    let (failed, observed) = (enforcing.get("/livez"), observing.get("/livez"));
    assert_eq!(observed.verdict(), "200 warn observing");
    assert_eq!(observed.message(), failed.message());
    assert_eq!(observing.verdict("/readyz"), "500 fail bad_status");
    assert_has(&observing.run("status").ok(), "hold observing, no time limit: liveness would fail");
    assert_has(
        &observing.get("/metrics").body,
        r#"spared_total{container="app",hold="observing"} 1"#,
    );
    let late = Sidecar::start(&format!("--live {} --observe --startup-deadline 0s", app.url("/")));
    assert_eq!(late.verdict("/livez"), "200 warn observing");
}

#[test]
fn a_standby_that_is_never_ready_latches_on_liveness() {
    let app = App::with_routes(&json!({"/live": {"status": 200}, "*": {"status": 503}}));
    let flags = format!("--ready {} --live {} --latch-on live", app.url("/"), app.url("/live"));
    let sidecar = Sidecar::start(&flags);
    assert_eq!(sidecar.verdict("/readyz"), "503 fail bad_status");
    eventually("it latches", || sidecar.verdict("/livez") == "200 pass");
    assert_eq!(sidecar.status()["phase"], "unready");
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
}

#[test]
fn a_bad_hold_is_refused_with_the_way_out() {
    for (flags, said) in [
        ("--hold-when slow", "--hold-when: use busy, progress"),
        ("--hold-when busy,progress", "needs `progress` and `stall-timeout`"),
        ("--depends-on db:5432", "--depends-on: not a check"),
        ("--max-hold 10", "--max-hold: expected a duration"),
        ("--latch-on startup", "use ready or live"),
        ("--progress activty", "use activity, a file"),
    ] {
        let refused = run(&mut readylatch(&format!("serve {flags}")));
        assert_eq!(refused.code, 2);
        assert_has(&refused.err, said);
    }
}

#[test]
fn one_log_line_tells_the_whole_story_of_a_restart() {
    let db = App::answering(503, "");
    let flags =
        format!("--depends-on {} --log-format json --liveness-failure-threshold 3", db.url("/"));
    let (_app, sidecar) = broken(Sidecar::start, &flags);
    sidecar.get("/livez");
    db.answer(200, "");
    for target in ["/livez", "/livez", "/livez", "/readyz", "/poststart", "/poststart"] {
        sidecar.get(target);
    }
    let log = sidecar.log();
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let [killed, exited] =
        Vec::from_iter(lines.filter(|it| it["restart"] == true)).try_into().unwrap();
    let story = "^restarted: liveness failed 3 times in a row: GET .* answered 500: no connection to the \
                 database; generation 0 began at 2.*Z, latched after .*s, failed its checks from 2.*Z, \
                 was held as dependency_down, and was replaced after .*s; ";
    assert!(
        regex_lite::Regex::new(story).unwrap().is_match(killed["message"].as_str().unwrap()),
        "{killed}"
    );
    assert_eq!([&killed["ended_by"], &killed["cause"]], ["liveness", "bad_status"]);
    assert_has(&exited.to_string(), "never latched, and was replaced after");
    assert_has(&exited.to_string(), "the sidecar did not see why");
}

#[test]
fn a_wrong_dependency_shows_in_status_and_grants_no_hold_until_it_has_been_seen_up() {
    let (app, wrong) = (App::answering(200, ""), App::closed());
    let sidecar =
        Sidecar::start(&format!("--live {} --depends-on tcp://{}", app.url("/"), wrong.address));
    let is_doubted = || {
        sidecar.get("/livez");
        sidecar
            .run("status")
            .ok()
            .contains(&format!("\n  the dependency tcp://{} was down", wrong.address))
    };
    eventually("status says so", is_doubted);
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");

    app.answer(200, "");
    wrong.open(None);
    eventually("it has been seen up", || !is_doubted());
    wrong.stop_accepting();
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "200 warn dependency_down");
}

#[test]
fn an_app_with_no_readiness_probe_is_unready_while_it_is_spared_and_can_be_drained() {
    let app = App::answering(500, "dead");
    let gate = format!(
        "{{liveness: [{{httpGet: {{port: {}}}}}], readinessFollowsLiveness: true, livenessFailureThreshold: 2}}",
        app.address.port()
    );
    let sidecar = Sidecar::with_config(
        &format!("{{version: 1, containers: {{app: {gate}}}}}"),
        "--reuse-for 0s",
    );
    let after_liveness = |verdict| {
        assert_eq!(sidecar.verdict("/livez"), verdict);
        sidecar.verdict("/readyz")
    };
    let (starting, paused) = ("200 warn starting", "200 warn paused");
    assert_eq!([starting; 2].map(after_liveness), ["200 pass", "503 fail liveness_failing"]);
    assert_has(&sidecar.get("/readyz").message(), "failed 2 times in a row");
    assert_eq!(app.requests().len(), 2, "readiness itself asks the app nothing");
    app.answer(200, "");
    assert_eq!(after_liveness("200 pass"), "200 pass");

    sidecar.run("pause 1h").ok();
    app.answer(500, "");
    assert_eq!([paused; 2].map(after_liveness), ["200 pass", "503 fail liveness_failing"]);
    assert_has(&sidecar.run("status").ok(), "paused: paused for another");
    app.answer(200, "");
    assert_eq!(after_liveness(paused), "200 pass");
    sidecar.run("drain 1h").ok();
    assert_eq!(sidecar.verdict("/readyz"), "503 fail draining");
}
