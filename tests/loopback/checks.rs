//! Each kind of check, and each way for one to fail.

use std::{fs, io::Write, net::TcpListener, thread};

use serde_json::{Value, json};

use crate::support::{
    app::App,
    assert_has, eventually, h2_app, in_project,
    process::{readylatch, run},
    sidecar::{Sidecar, serve},
};

fn get(app: &App) -> Value {
    json!({"httpGet": {"port": app.address.port()}})
}

fn with(mut check: Value, key: &str, value: Value) -> Value {
    check[key] = value;
    check
}

#[test]
fn only_attempts_that_got_no_answer_are_repeated() {
    for (reply, verdict, attempts) in [
        (json!({"then": "reset"}), "502 fail connection_reset", 4),
        (json!({"raw": ""}), "502 fail connection_reset", 4),
        (json!({"raw": "HTTP/1.1 200"}), "502 fail bad_response", 1),
        (json!({"raw": "-ERR\r\n"}), "502 fail bad_response", 1),
        (
            json!({"status": 302, "headers": {"Location": "http://{host}:1/"}}),
            "502 fail connection_refused",
            1,
        ),
        (json!({"status": 500}), "500 fail bad_status", 1),
        (json!({"status": 429}), "429 fail throttled", 1),
    ] {
        let app = App::with_routes(&json!({"*": reply}));
        let answer = Sidecar::with_check(&get(&app)).get("/readyz");
        assert_eq!(
            (answer.verdict().as_str(), app.requests().len()),
            (verdict, attempts),
            "{reply}"
        );
        assert_eq!(answer.json()["checks"][0]["attempts"], attempts);
    }
}

#[test]
fn a_retry_rides_out_a_dropped_connection() {
    let app = App::with_routes(&json!({"*": {"then": "reset"}}));
    app.hold_answers(true);
    let sidecar = Sidecar::with_check(&get(&app));
    thread::scope(|scope| {
        let asked = scope.spawn(|| sidecar.get("/readyz"));
        eventually("the first attempt arrives", || app.requests().len() == 1);
        app.answer(200, "ok");
        app.hold_answers(false);
        let answer = asked.join().unwrap();
        assert_eq!((answer.code, &answer.json()["checks"][0]["attempts"]), (200, &json!(2)));
    });
}

#[test]
fn a_hung_app_times_out() {
    let app = App::answering(200, "ok");
    app.hold_answers(true);
    assert_eq!(
        Sidecar::with_check(&with(get(&app), "timeout", "50ms".into())).verdict("/readyz"),
        "504 fail timeout"
    );
}

#[test]
fn throttling_is_named_first_and_retry_after_is_passed_on() {
    let app = App::with_routes(&json!({"*": {"status": 429, "headers": {"Retry-After": 7}}}));
    let answer = Sidecar::with_check(&get(&app)).get("/readyz");
    assert!(answer.message().starts_with("throttled"), "{answer:?}");
    assert_has(&answer.head, "retry-after: 7");
}

#[test]
fn a_body_that_breaks_off_repeats_readiness_and_never_fails_liveness() {
    let cut_short = json!({"*": {"status": 200, "body": "ok", "headers": {"Content-Length": 99}}});
    let app = App::with_routes(&cut_short);
    let sidecar = Sidecar::start(&format!("--live {} --enforce-after 0s", app.url("/")));
    let verdicts = || [sidecar.verdict("/readyz"), sidecar.verdict("/livez")];
    assert_eq!(verdicts(), ["502 fail bad_response", "200 warn bad_response"]);
    for (status, expected) in [(200, "200 warn bad_response"), (500, "502 fail bad_response")] {
        app.answer(status, "");
        verdicts();
        app.set_routes(&cut_short);
        assert_eq!(verdicts(), [expected, "200 warn bad_response"]);
    }
    assert_has(&sidecar.log(), "the body broke off after 2 bytes");
}

#[test]
fn endless_answers_cost_bounded_memory() {
    let app = App::answering(200, "ok");
    let sidecar = Sidecar::with_check(&get(&app));
    sidecar.get("/readyz");
    let before = sidecar.worker_status("VmHWM");
    for (start, verdict) in [
        ("HTTP/1.1 200 OK\r\n\r\n", "200 pass"),
        ("HTTP/1.1 200 OK\r\nX: ", "502 fail bad_response"),
    ] {
        app.set_routes(&json!({"*": {"raw": start, "then": "stream"}}));
        assert_eq!(sidecar.verdict("/readyz"), verdict);
    }
    assert!(sidecar.worker_status("VmHWM") < before + 2048);
}

#[test]
fn an_app_that_answers_before_it_is_asked_passes() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sidecar =
        Sidecar::start(&format!("--ready http://{}/ --retries 0", listener.local_addr().unwrap()));
    let answering = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").map(|()| stream)
    });
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    answering.join().unwrap().unwrap();
}

#[test]
fn every_check_must_pass_and_the_first_failure_gives_the_cause() {
    let (good, bad, down) = (App::answering(200, ""), App::answering(418, "teapot"), App::closed());
    let answer = Sidecar::start(&format!(
        "--ready {} --ready {} --ready tcp://{}",
        good.url("/"),
        bad.url("/"),
        down.address
    ))
    .get("/readyz");
    assert_eq!(answer.verdict(), "418 fail bad_status");
    let checks = answer.json()["checks"].take();
    assert_eq!(
        [0, 1, 2].map(|n| checks[n]["cause"].as_str()),
        [None, Some("bad_status"), Some("connection_refused")]
    );
}

#[test]
fn expectations_judge_status_and_body() {
    let app = App::closed().serving(&json!({}), None);
    for (expect, status, body, verdict) in [
        (
            json!({"json": {"/status": "ok"}}),
            200,
            r#"{"status":"failed"}"#,
            "503 fail body_mismatch",
        ),
        (json!({"json": {"/db/0/lag": 0}}), 200, r#"{"db":[{"lag":0.0}]}"#, "200 pass"),
        (json!({"json": {"/up": true}}), 200, "<html>", "503 fail body_mismatch"),
        (json!({"body": "^(UP|OK)$"}), 200, "UP", "200 pass"),
        (json!({"body": "^(UP|OK)$"}), 200, "NOT OK", "503 fail body_mismatch"),
        (json!({"status": [200, "401-403"]}), 401, "", "200 pass"),
        (json!({"status": [200]}), 204, "", "503 fail bad_status"),
    ] {
        app.answer(status, body);
        assert_eq!(
            Sidecar::with_check(&with(get(&app), "expect", expect.clone())).verdict("/readyz"),
            verdict,
            "{expect} {body}"
        );
    }
}

#[test]
fn a_header_from_a_file_is_read_afresh_and_never_shown() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("token");
    fs::write(&file, "first-secret\n").unwrap();
    let app = App::answering(200, "");
    let mut check = get(&app);
    check["httpGet"]["httpHeaders"] =
        json!([{"name": "Authorization", "value": "Bearer ", "valueFile": file}]);
    let sidecar = Sidecar::with_check(&check);
    sidecar.get("/readyz");
    fs::write(&file, "second-secret\r\n").unwrap();
    app.answer(401, "bad token second-secret");
    let answer = sidecar.get("/readyz");
    assert_eq!(
        [0, 1].map(|n| app.requests()[n][4].clone()),
        ["Authorization: Bearer first-secret", "Authorization: Bearer second-secret"]
    );
    assert_has(&answer.message(), "bad token [redacted]");
    for shown in [answer.body, sidecar.log(), sidecar.get("/status").body] {
        assert!(!shown.contains("-secret"), "{shown}");
    }
    app.answer(200, "");
    sidecar.get("/readyz");
    fs::remove_file(&file).unwrap();
    app.answer(200, "");
    assert_eq!(sidecar.verdict("/readyz"), "200 warn sidecar_error", "our fault is not the app's");
}

#[test]
fn a_password_in_a_url_is_sent_and_never_shown() {
    let app = App::answering(401, "hunter2 is wrong");
    let sidecar = Sidecar::start(&format!("--ready http://me:hunter2@{}/", app.address));
    assert!(!(sidecar.get("/readyz").body + &sidecar.log()).contains("hunter2"));
    assert!(app.requests()[0].contains(&"Authorization: Basic bWU6aHVudGVyMg==".into()));
}

#[test]
fn a_ca_makes_the_certificate_count() {
    for (certificate, name, verdict) in [
        ("signed", "app.test", "200 pass"),
        ("signed", "other.test", "502 fail tls"),
        ("self-signed", "app.test", "502 fail tls"),
    ] {
        let app = App::closed().serving(&json!({"*": {"status": 200}}), Some(certificate));
        let mut check = with(
            get(&app),
            "tls",
            json!({"caFile": in_project("tests/fixtures/tls/ca.pem"), "serverName": name}),
        );
        check["httpGet"]["scheme"] = "HTTPS".into();
        assert_eq!(
            Sidecar::with_check(&check).verdict("/readyz"),
            verdict,
            "{certificate} as {name}"
        );
    }
}

#[test]
fn a_handler_with_no_host_dials_the_pods_address_and_ignores_proxies() {
    let proxy = App::answering(500, "");
    for ip in ["127.0.0.2", "::1"] {
        if TcpListener::bind((ip, 0)).is_err() {
            println!("this machine has no {ip}");
            continue;
        }
        let app = App::healthy_on(ip.parse().unwrap());
        let config =
            json!({"version": 1, "containers": {"app": {"readiness": [get(&app)]}}}).to_string();
        let variables = [
            ("READYLATCH_CONFIG_INLINE", config),
            ("POD_IP", ip.into()),
            ("http_proxy", proxy.url("")),
        ];
        let sidecar = Sidecar::spawn(serve("--listen 0").envs(variables));
        let at_pod_address = (app.address.ip(), sidecar.address.port()).into();
        assert_eq!(
            crate::support::http::request(at_pod_address, "GET /readyz", "").unwrap().verdict(),
            "200 pass"
        );
        assert_eq!(app.requests()[0][1], format!("Host: {}", app.address));
    }
}

#[test]
fn grpc_and_h2c_checks_name_what_they_found() {
    let h2 = h2_app::start(([127, 0, 0, 1], 0).into());
    let (http, tls) = (App::answering(200, ""), App::closed().serving(&json!({}), Some("signed")));
    for (check, found) in [
        (format!("grpc://{h2}"), "pass"),
        (format!("grpc://{h2}/db"), "fail (not_serving)"),
        (format!("grpc://{h2}/nope"), "fail (unknown_service)"),
        (format!("grpc://{}", http.address), "is not gRPC"),
        (format!("grpc://{}", tls.address), "speaks only TLS"),
        (format!("grpcs://{}", http.address), "answered without TLS"),
        (format!("h2c://{h2}/health"), "pass"),
        (format!("h2c://{}/", http.address), "does not speak HTTP/2"),
    ] {
        let ran = run(&mut readylatch(&format!("check --timeout 20s {check}")));
        assert_has(&ran.out, found);
        assert_eq!(ran.code, i32::from(found != "pass"), "{check}");
    }
}

#[test]
fn after_a_404_check_names_the_paths_that_answer_and_serve_only_hints() {
    let app = App::with_routes(&json!({"/healthz": {"status": 200}, "/ready": {"status": 503}}));
    let answer = Sidecar::start(&format!("--ready {}", app.url("/readyz"))).get("/readyz");
    assert_has(answer.json()["hint"].as_str().unwrap(), "older than the manifest");
    assert_eq!(app.requests().len(), 1);
    let ran = run(&mut readylatch(&format!("check --timeout 20s {}", app.url("/readyz"))));
    assert_eq!(ran.code, 1);
    assert_has(&ran.out, &answer.message());
    assert_has(&ran.out, "same port: /healthz (200), /ready (503)\n");
}
