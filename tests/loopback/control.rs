//! Who may call what, and what a refused call leaves behind.

use std::os::unix::net::UnixStream;

use crate::support::{app::App, assert_has, http, sidecar::Sidecar};

const CONTROL_CALLS: [&str; 6] = [
    "POST /pause?for=1m",
    "POST /drain?for=1m",
    "POST /resume",
    "GET /status",
    "POST /exec/begin?probe=liveness",
    "POST /exec/end",
];
const TOKEN: &str = "Authorization: Bearer s3cret\r\n";

#[test]
fn without_control_only_the_token_resets_and_it_opens_nothing_else() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(
        folder.path(),
        &format!("--ready {} --no-loopback-control --hook-token s3cret", app.url("/")),
    );
    sidecar.get("/readyz");
    for call in CONTROL_CALLS {
        assert_eq!(sidecar.request(call, TOKEN).verdict(), "403 forbidden", "{call}");
    }
    assert_eq!(
        sidecar.request("GET /poststart", "X-Forwarded-For: 127.0.0.1\r\n").verdict(),
        "403 forbidden"
    );
    assert_eq!(
        sidecar.request("GET /poststart", "Authorization: Bearer s3cre\r\n").verdict(),
        "403 bad_token"
    );
    assert_eq!(sidecar.verdict("/livez"), "200 pass");

    app.answer(503, "");
    assert_eq!(sidecar.request("GET /poststart?pause=1h", TOKEN).code, 200);
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting", "reset, but not paused");
    let socket = UnixStream::connect(folder.path().join("control.sock")).unwrap();
    assert_eq!(http::request_on(socket, "GET /status", "").unwrap().code, 200);
    assert!(!sidecar.log().contains("s3cre"));
}

#[test]
fn a_hook_that_does_nothing_is_logged_loudly_and_counted() {
    let sidecar = Sidecar::start("--no-loopback-control --hook-token s3cret");
    let as_kubelet = |target: &str, headers: &str| {
        sidecar.request(
            &format!("GET {target}"),
            &format!("User-Agent: kube-lifecycle/1.34\r\n{headers}"),
        )
    };
    let misspelt = as_kubelet("/post-start", TOKEN);
    assert_has(&misspelt.message(), "the nearest is /poststart");
    assert_eq!(misspelt.json()["version"], env!("CARGO_PKG_VERSION"));
    assert!(misspelt.json()["routes"].as_array().unwrap().contains(&"/livez".into()));
    as_kubelet("/poststart", "Authorization: Bearer wrong\r\n");
    as_kubelet("/poststart?container=web", TOKEN);
    for reason in ["unknown_route", "bad_token", "unknown_container"] {
        assert!(
            sidecar.log().lines().any(|line| line.contains("ERROR") && line.contains(reason)),
            "{reason}"
        );
        assert_has(
            &sidecar.get("/metrics").body,
            &format!("readylatch_refused_calls_total{{call=\"hook\",reason=\"{reason}\"}} 1\n"),
        );
    }
}

#[test]
fn strangers_can_neither_flood_the_log_nor_silence_a_hook() {
    let sidecar = Sidecar::start("");
    for n in 0..200 {
        sidecar.get(&format!("/scan/{n}"));
    }
    sidecar.get("/poststart?container=web");
    assert!(sidecar.log().lines().count() < 50);
    assert_has(&sidecar.log(), "refused a postStart call");
}

#[test]
fn poststart_closes_its_connection_and_leaves_the_app_alone() {
    use std::io::{Read, Write};
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    let mut stream = std::net::TcpStream::connect(sidecar.address).unwrap();
    stream.write_all(b"GET /poststart HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert_has(&answer, "Connection: close");
    assert!(app.requests().is_empty());
}

#[test]
fn detail_cause_keeps_the_apps_text_from_callers_without_control() {
    let (app, folder) = (App::answering(503, "customer 42"), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(
        folder.path(),
        &format!("--ready {} --detail cause --no-loopback-control", app.url("/")),
    );
    let by_grpc =
        sidecar.run(&format!("check --timeout 20s grpc://{}/readyz", sidecar.address)).out;
    for shown in ["/readyz", "/readyz?verbose", "/startupz", "/livez"]
        .map(|target| sidecar.get(target).body)
        .iter()
        .chain([&by_grpc])
    {
        assert!(shown.contains("answered 503") && !shown.contains("customer"), "{shown}");
    }
    assert_has(
        &sidecar
            .run(&format!("probe ready --timeout 20s --state-dir {}", folder.path().display()))
            .out,
        "customer 42",
    );
}
