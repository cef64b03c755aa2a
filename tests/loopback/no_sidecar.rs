//! `readylatch probe` reaches the sidecar's verdict when the sidecar is down or frozen.

use std::{fs, path::Path};

use rustix::process::{Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    exec::{probe, start},
    support::{
        app::App,
        assert_has, eventually,
        process::{readylatch, run},
        sidecar::{Sidecar, serve},
    },
};

/// The folder that a killed sidecar leaves.
fn left_by(flags: &str) -> TempDir {
    let (sidecar, folder) = start(flags);
    is_saved(&sidecar);
    folder
}

fn is_saved(sidecar: &Sidecar) {
    sidecar.post_and_save("/resume");
}

/// Of startup, readiness and liveness.
fn codes(folder: &Path, script: Option<&str>) -> [i32; 3] {
    ["startup", "ready", "live"].map(|name| probe(folder, name, script).code)
}

fn restart_app(folder: &Path, flags: &str) {
    run(readylatch(&format!("poststart {flags} --state-dir")).arg(folder)).ok();
}

#[test]
fn it_runs_the_checks_itself_through_a_boot_a_failure_and_a_restart() {
    for is_frozen in [false, true] {
        let app = App::answering(503, "loading");
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        // A supervisor would soon replace a frozen worker.
        let mut serve =
            serve(&format!("--ready {0} --live {0} --standby false --state-dir", app.url("/")));
        let sidecar = Sidecar::spawn(serve.arg(folder).env_remove("READYLATCH_SUPERVISE"));
        is_saved(&sidecar);
        if is_frozen {
            kill_process(sidecar.worker(), Signal::STOP).unwrap()
        } else {
            sidecar.kill()
        }
        assert_eq!(codes(folder, None), [1, 1, 0]);
        app.answer(200, "");
        assert_eq!(codes(folder, None), [0, 0, 0]);
        app.answer(500, "deadlock");
        assert_eq!(codes(folder, None), [0, 1, 1]);
        let said = probe(folder, "live", None).out;
        assert_has(&said, "answered 500: deadlock");
        assert_has(&said, "(the sidecar does not answer at ");
        restart_app(folder, "");
        assert_eq!(codes(folder, None), [1, 1, 0]);
    }
}

#[test]
fn a_latch_that_it_set_reaches_the_next_sidecar() {
    let app = App::answering(200, "");
    let flags = format!("--live {}", app.url("/"));
    let folder = left_by(&flags);
    restart_app(folder.path(), "");
    probe(folder.path(), "live", None).ok();
    app.answer(500, "");
    assert_eq!(Sidecar::with_state(folder.path(), &flags).verdict("/livez"), "500 fail bad_status");
}

#[test]
fn a_wrapped_command_goes_through_the_same_gate() {
    let folder = left_by("--exec-readiness");
    let folder = folder.path();
    assert_eq!(codes(folder, Some("false")), [1, 1, 0]);
    probe(folder, "ready", Some("true")).ok();
    assert_eq!(probe(folder, "live", Some("false")).code, 1);
    probe(folder, "live", Some("true")).ok();
    restart_app(folder, "");
    assert_eq!(probe(folder, "live", Some("false")).code, 0);
}

#[test]
fn a_pause_in_a_marker_and_a_saved_drain_are_honoured() {
    let app = App::answering(200, "");
    let (sidecar, folder) = start(&format!("--live {} --enforce-after 1ms", app.url("/")));
    sidecar.post("/drain?for=1h");
    sidecar.post_and_save("/poststart");
    drop(sidecar);
    assert_has(&probe(folder.path(), "ready", None).out, "draining for another");
    app.answer(500, "");
    assert_eq!(probe(folder.path(), "live", None).code, 1);
    restart_app(folder.path(), "--pause 1h");
    for script in [None, Some("false")] {
        assert_has(&probe(folder.path(), "live", script).ok(), "paused for another");
    }
}

#[test]
fn a_sidecar_that_dies_during_a_check_or_a_command_costs_no_verdict() {
    let app = App::answering(200, "");
    let (sidecar, folder) = start(&format!("--live {}", app.url("/")));
    is_saved(&sidecar);
    app.hold_answers(true);
    std::thread::scope(|scope| {
        let asked = scope.spawn(|| probe(folder.path(), "ready", None));
        eventually("the app is asked", || !app.requests().is_empty());
        drop(sidecar);
        app.hold_answers(false);
        asked.join().unwrap().ok();
    });

    let (sidecar, folder) = start("--exec-readiness");
    probe(folder.path(), "ready", Some("true")).ok();
    is_saved(&sidecar);
    let script = format!("kill -STOP {}; false", sidecar.worker());
    assert_eq!(probe(folder.path(), "live", Some(&script)).code, 1);
}

#[test]
fn with_no_state_folder_only_readiness_fails() {
    let nobody = App::closed();
    let code = |name| run(&mut readylatch(&format!("probe {name} --addr {}", nobody.address))).code;
    assert_eq!(["startup", "ready", "live"].map(code), [0, 1, 0]);
}

#[test]
fn a_file_that_only_the_sidecar_could_read_gives_no_result() {
    let (app, folder) = (App::answering(500, ""), tempfile::tempdir().unwrap());
    let token = tempfile::NamedTempFile::new().unwrap();
    let get = json!({"port": app.address.port(), "httpHeaders": [{"name": "A", "valueFile": token.path()}]});
    let config = json!({"version": 1, "containers": {"app": {"liveness": [{"httpGet": get}]}}});
    let flags = format!("--enforce-after 1ms --state-dir {}", folder.path().display());
    is_saved(&Sidecar::with_config(&config.to_string(), &flags));
    assert_eq!(probe(folder.path(), "live", None).code, 1);
    drop(token);
    assert_has(&probe(folder.path(), "live", None).ok(), "could not be checked");
}

#[test]
fn a_booting_app_does_not_count_as_started_because_the_checks_have_been_removed() {
    let app = App::answering(503, "");
    let folder = left_by(&format!("--startup {0} --live {0}", app.url("/")));
    fs::remove_file(folder.path().join("app.checks.json")).unwrap();
    assert_eq!(codes(folder.path(), None), [1, 1, 0]);
}

#[test]
fn the_latch_is_set_again_if_the_saved_gate_has_been_removed() {
    let app = App::with_routes(&json!({"/ready": {"status": 200}, "/live": {"status": 500}}));
    let folder = left_by(&format!("--ready {} --live {}", app.url("/ready"), app.url("/live")));
    fs::remove_file(folder.path().join("app.gate.json")).unwrap();
    assert_eq!(
        ["ready", "live"].map(|name| probe(
            folder.path(),
            &format!("{name} --container app"),
            None
        )
        .code),
        [0, 1]
    );
}

#[test]
fn a_restart_for_a_failure_that_it_found_is_not_blamed_on_the_sidecar() {
    let folder = left_by("--exec-readiness");
    let folder = folder.path();
    restart_app(folder, "");
    probe(folder, "ready", Some("true")).ok();
    (0..3).for_each(|_| assert_eq!(probe(folder, "live", Some("echo deadlock; false")).code, 1));
    restart_app(folder, "");
    let screen = Sidecar::with_state(folder, "--exec-readiness").run("status").ok();
    assert_has(
        screen.lines().nth(1).unwrap(),
        "liveness failed 3 times in a row: `sh` exited with code 1: deadlock",
    );
}
