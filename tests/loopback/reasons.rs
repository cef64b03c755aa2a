//! The reason reaches the person on call: body, gRPC status, log, `status` and metrics.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::{Value, json};

use crate::support::{app::App, assert_has, process::Running, sidecar::Sidecar};

const TEXT: &str = "rebuilding index, 42%";

fn rebuilding(flags: &str) -> (App, Sidecar) {
    let app = App::answering(503, TEXT);
    let sidecar = Sidecar::start(&format!("--ready {} {flags}", app.url("/ready")));
    (app, sidecar)
}

#[test]
fn a_failure_has_the_documented_body() {
    let (app, sidecar) = rebuilding("");
    sidecar.post("/poststart");
    let mut body = sidecar.get("/readyz").json();
    assert!(body["checks"][0]["duration_ms"].take().is_u64());
    let fact = format!("GET {} answered 503", app.url("/ready"));
    let check = json!({"name": "ready", "status": "fail", "cause": "bad_status", "message": fact, "http_status": 503, "body": TEXT, "attempts": 1, "duration_ms": null});
    assert_eq!(
        body,
        json!({"status": "fail", "probe": "readiness", "container": "app", "cause": "bad_status",
               "message": format!("{fact}: {TEXT}"), "latched": false, "generation": 1, "checks": [check]})
    );
    assert_eq!(
        sidecar.get("/readyz?verbose").body,
        format!("[-]ready failed: {fact}: {TEXT}\nreadyz check failed\n")
    );
    let head = sidecar.request("HEAD /readyz", "");
    assert_eq!((head.code, head.body.as_str()), (503, ""));
    app.answer(200, "");
    assert_eq!(sidecar.get("/readyz?verbose=1").body, "[+]ready ok\nreadyz check passed\n");
}

#[test]
fn over_grpc_a_failure_is_an_error_that_carries_the_message() {
    let (_app, sidecar) = rebuilding("");
    let ask = |service: &str| {
        sidecar.run(&format!("check --timeout 20s grpc://{}/{service}", sidecar.address)).out
    };
    assert_has(&ask("readyz"), &format!("error Unavailable: {}", sidecar.get("/readyz").message()));
    assert_has(&ask("app/startupz"), TEXT);
    assert_has(&ask("livez"), "pass");
    assert_has(&ask("web/livez"), "no container is named `web`");
    assert_has(&ask("alive"), "use [CONTAINER/]livez");
}

#[test]
fn the_log_has_a_line_for_each_change_and_none_for_each_probe() {
    let (app, sidecar) = rebuilding("--log-format json --enforce-after 1h");
    for (status, body) in
        [(503, "loading {n}%"), (503, "indexing at 12:00:{n}"), (500, "indexing"), (200, "")]
    {
        for n in 0..20 {
            app.answer(status, &body.replace("{n}", &n.to_string()));
            sidecar.get("/readyz");
        }
    }
    let lines: Vec<Value> =
        sidecar.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (states, lines): (Vec<_>, Vec<_>) =
        lines.into_iter().partition(|it| it["phase"].is_string());
    let phases = Vec::from_iter(states.iter().map(|it| &it["phase"]));
    assert_eq!(phases, ["starting", "starting", "starting", "starting", "ready"]);
    let endings = [
        "listening",
        "503: loading 0%",
        "503: indexing at 12:00:0",
        "500: indexing",
        "liveness is enforced",
        "readiness passes",
    ];
    assert_eq!(lines.len(), endings.len(), "{lines:#?}");
    lines.iter().zip(endings).for_each(|(line, ending)| {
        assert!(line["message"].as_str().unwrap().ends_with(ending), "{line}")
    });
    assert_eq!(
        [&lines[1]["level"], &lines[1]["cause"], &lines[1]["container"]],
        ["WARN", "bad_status", "app"]
    );
}

#[test]
fn the_apps_text_stays_bounded_text_everywhere() {
    let (app, sidecar) = rebuilding("");
    app.answer(500, &format!("bad\r\nFORGED line \x1b[31m\u{9b}\0\"{}", "é".repeat(9000)));
    let by_grpc =
        sidecar.run(&format!("check --timeout 20s grpc://{}/readyz", sidecar.address)).out;
    for shown in [
        sidecar.get("/readyz").message(),
        sidecar.get("/readyz?verbose").body,
        by_grpc,
        sidecar.log(),
        sidecar.run("status").ok(),
    ] {
        assert_has(&shown, "bad FORGED line");
        assert!(
            shown
                .lines()
                .all(|line| line.chars().count() < 600 && !line.contains(char::is_control)),
            "{shown:?}"
        );
    }
}

#[test]
fn status_says_why_the_app_was_restarted_even_after_the_sidecar_was() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let start = || {
        Sidecar::with_state(
            folder.path(),
            &format!("--live {} --liveness-failure-threshold 3", app.url("/")),
        )
    };
    let sidecar = start();
    sidecar.post("/poststart");
    sidecar.get("/readyz");
    app.answer(500, "deadlock in the worker pool");
    (0..3).for_each(|_| drop(sidecar.get("/livez")));
    assert_has(&sidecar.run("status").ok(), "app: failing liveness for");
    // The kubelet kills it, and probes its readiness meanwhile.
    app.stop_accepting();
    sidecar.get("/readyz");
    sidecar.post_and_save("/resume");
    drop(sidecar);

    let sidecar = start();
    sidecar.post("/poststart");
    let screen = sidecar.run("status").ok();
    let lines: Vec<_> = screen.lines().collect();
    assert!(
        lines[0].starts_with("app: starting for")
            && lines[0].ends_with("(generation 2, liveness held)"),
        "{screen}"
    );
    assert!(
        lines[1].contains("liveness failed 3 times")
            && lines[1].ends_with("deadlock in the worker pool"),
        "{screen}"
    );
    let json: Value = serde_json::from_str(&sidecar.run("status --json").ok()).unwrap();
    assert!(json["containers"][0]["boots"][0]["ready_after_ms"].is_u64());
}

#[test]
fn history_folds_repeats_and_is_bounded() {
    let (app, sidecar) = rebuilding("");
    for status in [200, 503].repeat(30) {
        app.answer(status, TEXT);
        sidecar.get("/readyz");
    }
    assert_eq!(sidecar.status()["timeline"].as_array().unwrap().len(), 3);
    assert_has(&sidecar.run("status").ok(), &format!("{TEXT} (30 times in"));
    for _ in 0..100 {
        sidecar.post("/poststart");
    }
    assert_eq!(
        ["timeline", "boots"].map(|key| sidecar.status()[key].as_array().unwrap().len()),
        [32, 9]
    );
}

#[test]
fn status_watch_keeps_printing() {
    let (_app, sidecar) = rebuilding("");
    let mut watching =
        Running::start(sidecar.command("status --watch --json").stdout(Stdio::piped()));
    let mut lines = BufReader::new(watching.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_has(&lines.next().unwrap(), "\"generation\":0");
    sidecar.post("/poststart");
    assert!(lines.take(20).any(|line| line.contains("\"generation\":1")));
}

#[test]
fn metrics_count_what_happened_under_labels_that_no_caller_chooses() {
    let app = App::closed();
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    sidecar.post("/poststart");
    sidecar.get("/readyz");
    app.answer(200, "");
    app.open(None);
    sidecar.get("/readyz");
    sidecar.get("/readyz?container=stranger");
    let metrics = sidecar.get("/metrics").body;
    for line in [
        r#"readylatch_verdicts_total{cause="connection_refused",container="app",probe="readiness",status="fail"} 1"#,
        r#"readylatch_verdicts_total{cause="none",container="app",probe="readiness",status="pass"} 1"#,
        r#"readylatch_check_retries_total{check="ready",container="app",probe="readiness"} 3"#,
        r#"readylatch_check_duration_seconds_count{check="ready",container="app",probe="readiness"} 2"#,
        r#"readylatch_latched{container="app"} 1"#,
        r#"readylatch_generation{container="app"} 1"#,
        r#"readylatch_time_to_ready_seconds{container="app"} "#,
    ] {
        assert_has(&metrics, line);
    }
    assert!(!metrics.contains("stranger"));
}

#[test]
fn a_hint_about_the_path_is_given_only_until_the_check_has_passed() {
    let app = App::answering(404, "");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    let hint = || sidecar.get("/readyz").json()["hint"].to_string();
    assert_has(&hint(), "`httpGet.path`");
    app.answer(200, "");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    app.answer(404, "");
    assert_eq!(hint(), "null");
    sidecar.post("/poststart");
    assert_eq!(hint(), "null");
}

#[test]
fn the_failing_component_of_a_long_report_is_quoted_without_its_secret() {
    let mut components = json!({});
    for n in 0..9 {
        components[format!("cache{n}")] = json!({"status": "UP", "details": {"version": "7.0.15"}});
    }
    components["db"] = json!({"status": "DOWN", "details": {"error": "pool exhausted for SECRET"}});
    let body = json!({"status": "DOWN", "components": components}).to_string();
    let app = App::answering(503, &body.replace("SECRET", r"\u0068unter2"));
    let sidecar = Sidecar::start(&format!("--ready http://me:hunter2@{}/", app.address));
    let message = sidecar.get("/readyz").message();
    assert!(message.ends_with("503: db is DOWN: pool exhausted for [redacted]"), "{message}");
}
