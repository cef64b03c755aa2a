//! Short forms of the long runs. `SOAK_PROBES` and `KILLS` make them long.

use std::thread;

use serde_json::json;

use crate::support::{app::App, eventually, h2_app, http, scale, sidecar::Sidecar};

#[test]
fn a_soak_over_mixed_faults_gives_no_wrong_verdict_and_leaks_nothing() {
    let probes = scale("SOAK_PROBES", 10_000);
    let (app, secure) = (
        App::answering(200, ""),
        App::closed().serving(&json!({"*": {"status": 200}}), Some("signed")),
    );
    let (closed, grpc) = (App::closed(), h2_app::start(([127, 0, 0, 1], 0).into()));
    let http =
        |port: u16, more| json!({"readiness": [{"httpGet": {"port": port}, "timeout": more}]});
    let hung = App::with_routes(&json!({"*": {"raw": "", "then": "stall"}}));
    let config = json!({"version": 1, "containers": {
        "app": http(app.address.port(), "20s"),
        "hung": http(hung.address.port(), "2ms"),
        "closed": http(closed.address.port(), "20s"),
        "tls": {"readiness": [{"httpGet": {"port": secure.address.port(), "scheme": "HTTPS"}}]},
        "grpc": {"readiness": [{"grpc": {"port": grpc.port(), "service": "db"}}]},
    }});
    let folder = tempfile::tempdir().unwrap();
    let sidecar = Sidecar::with_config(
        &config.to_string(),
        &format!("--retries 0 --reuse-for 0s --state-dir {}", folder.path().display()),
    );
    let replies = [
        (json!({"status": 200}), "200 pass"),
        (json!({"status": 200, "pad": 50_000}), "200 pass"),
        (json!({"status": 503, "body": "busy"}), "503 fail bad_status"),
        (json!({"status": 429}), "429 fail throttled"),
        (json!({"then": "reset"}), "502 fail connection_reset"),
        (json!({"raw": "-ERR\r\n"}), "502 fail bad_response"),
    ];
    let rare = [
        ("hung", "504 fail timeout"),
        ("closed", "502 fail connection_refused"),
        ("tls", "200 pass"),
        ("grpc", "503 fail not_serving"),
    ];
    let idle_descriptors = sidecar.descriptors().len();
    let mut random = fastrand::Rng::with_seed(1);
    let (mut warm, mut expected) = (0, "200 pass");
    for n in 0..probes {
        if n % 25 == 0 {
            let (reply, verdict) = random.choice(&replies).unwrap();
            app.set_routes(&json!({"*": reply}));
            expected = verdict;
            [&app, &hung, &secure].iter().for_each(|app| drop(app.take_requests()));
        }
        if n % 1000 == 0 {
            sidecar.post("/poststart?container=app");
        }
        let (container, expected) =
            if n % 20 == 0 { random.choice(rare).unwrap() } else { ("app", expected) };
        assert_eq!(
            sidecar.verdict(&format!("/readyz?container={container}")),
            expected,
            "probe {n}"
        );
        if n == probes / 5 {
            warm = sidecar.worker_status("RssAnon");
        }
    }
    eventually("every descriptor is closed", || sidecar.descriptors().len() <= idle_descriptors);
    let end = sidecar.worker_status("RssAnon");
    println!("{probes} probes; anonymous memory {warm} KiB after a fifth, {end} KiB at the end");
    assert!(end < warm + 512);
}

#[test]
fn kills_at_random_moments_lose_nothing_that_was_acknowledged() {
    let (folder, kills) = (tempfile::tempdir().unwrap(), scale("KILLS", 40));
    let mut random = fastrand::Rng::with_seed(2);
    // The changes alternate: reset number n, then a pause whose reason is n.
    let (mut acknowledged, mut attempted, mut mid_write) = ((0, 0), (0, 0), 0);
    for _ in 0..=kills {
        let sidecar = Sidecar::with_state(folder.path(), "");
        assert!(!sidecar.log().contains("set aside"), "a torn file: {}", sidecar.log());
        let status = sidecar.status();
        let found = (
            status["generation"].as_u64().unwrap(),
            status["pause"]["reason"].as_str().map_or(0, |n| n.parse().unwrap()),
        );
        assert!(
            acknowledged.0 <= found.0 && acknowledged.1 <= found.1 && found <= attempted,
            "{acknowledged:?} {found:?} {attempted:?}"
        );
        (acknowledged, attempted) = (found, found);
        let is_saved = |call: &str| {
            http::request(sidecar.address, call, "")
                .ok()
                .map(|answer| answer.json()["saved"] == true)
        };
        let delay = std::time::Duration::from_micros(random.u64(..15_000));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(delay);
                sidecar.kill();
            });
            for n in found.0 + 1..found.0 + 100_000 {
                for (call, after) in [
                    ("POST /poststart".into(), (n, attempted.1)),
                    (format!("POST /pause?for=1h&reason={n}"), (n, n)),
                ] {
                    attempted = after;
                    match is_saved(&call) {
                        Some(true) => acknowledged = after,
                        Some(false) => {}
                        None => return,
                    }
                }
            }
        });
        drop(sidecar);
        mid_write += usize::from(folder.path().join("app.gate.json.tmp").exists());
    }
    println!(
        "{kills} kills, {mid_write} of them in mid-write; {} resets acknowledged",
        acknowledged.0
    );
    assert!(acknowledged.0 > 0);
}
