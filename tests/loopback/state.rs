//! What survives a restart of the sidecar.

use std::{fs, path::Path};

use crate::support::{app::App, assert_has, eventually, sidecar::Sidecar, sleep_ms, this_boot};

fn saved_text(folder: &Path) -> String {
    fs::read_to_string(folder.join("app.gate.json")).unwrap_or_default()
}

#[test]
fn the_latch_and_holds_survive_a_kill() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let start = || Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
    let sidecar = start();
    sidecar.get("/readyz");
    eventually("the latch is saved", || saved_text(folder.path()).contains("latched: ready"));
    drop(sidecar);
    app.answer(500, "");
    let sidecar = start();
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
    sidecar.post("/pause?for=1h");
    eventually("the holds are saved", || sidecar.post("/drain?for=1h").json()["saved"] == true);
    drop(sidecar);
    let sidecar = start();
    assert_eq!(
        [sidecar.verdict("/livez"), sidecar.verdict("/readyz")],
        ["200 warn paused", "503 fail draining"]
    );
}

#[test]
fn a_restart_of_the_sidecar_does_not_restart_the_timers() {
    let (app, folder) = (App::closed(), tempfile::tempdir().unwrap());
    let start = || {
        Sidecar::with_state(
            folder.path(),
            &format!("--live {} --startup-deadline 1s", app.url("/")),
        )
    };
    let first = start();
    eventually("the gate is saved", || !saved_text(folder.path()).is_empty());
    drop(first);
    sleep_ms(1000);
    assert_eq!(start().verdict("/livez"), "503 fail startup_deadline");
}

#[test]
fn nothing_is_written_while_nothing_changes() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
    sidecar.get("/readyz");
    sidecar.get("/livez");
    eventually("the last change is saved", || {
        saved_text(folder.path()).contains("liveness passes")
    });
    fs::remove_file(folder.path().join("app.gate.json")).unwrap();
    for _ in 0..50 {
        sidecar.get("/readyz");
        sidecar.get("/livez");
    }
    assert_eq!(saved_text(folder.path()), "");
}

fn format_1(boot_id: &str) -> String {
    include_str!("../fixtures/gate-format-1.json").replace("BOOT_ID", boot_id)
}

#[test]
fn a_file_in_format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("app.gate.json"), format_1(&this_boot())).unwrap();
    let sidecar = Sidecar::with_state(folder.path(), "");
    let status = sidecar.status();
    assert_eq!((status["generation"].as_u64(), status["latched"].as_bool()), (Some(2), Some(true)));
    assert_eq!(status["pause"]["reason"], "heap dump");
    assert_eq!(status["boots"][0]["last_failure"]["cause"], "timeout");
    assert_eq!(status["boots"][1]["ready_after_ms"], 4000);
    assert_eq!(sidecar.post("/poststart?name=1f-00000001").json()["generation"], 2);
}

#[test]
fn a_file_that_cannot_be_trusted_is_set_aside() {
    let later_format = format_1(&this_boot()).replace("\"version\": 1", "\"version\": 2");
    for (text, why) in [
        (format_1("another"), "another boot"),
        (later_format, "format 2"),
        ("{\"vers".into(), "unreadable"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("app.gate.json"), &text).unwrap();
        let sidecar = Sidecar::with_state(folder.path(), "");
        assert!(!sidecar.is_latched());
        assert_has(&sidecar.log(), why);
        assert_eq!(
            fs::read_to_string(folder.path().join("app.gate.json.set-aside")).unwrap(),
            text
        );
    }
}

#[test]
fn a_failed_write_removes_the_file_that_says_latched() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
    sidecar.get("/readyz");
    eventually("the last change is saved", || {
        saved_text(folder.path()).contains("readiness passes")
    });
    fs::create_dir(folder.path().join("app.gate.json.tmp")).unwrap();
    assert_eq!(sidecar.post("/poststart").json()["saved"], false);
    eventually("the failure is logged", || sidecar.log().contains("can't save the gate"));
    assert_eq!(saved_text(folder.path()), "");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
}
