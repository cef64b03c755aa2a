//! What survives a restart of the sidecar.

use std::{fs, path::Path, process::Command};

use rustix::process::{Resource, Rlimit, Signal, kill_process, prlimit};

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{binary, contained, readylatch, run},
    sidecar::{Sidecar, with_test_defaults},
    sleep_ms, this_boot,
};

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
    sidecar.post_and_save("/drain?for=1h");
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
    // A write past the limit that is set below then fails, and does not kill the process.
    let mut serve = with_test_defaults(Command::new("sh"));
    serve.args([
        "-c",
        "trap '' XFSZ; exec \"$@\"",
        "sh",
        &binary(),
        "serve",
        "--live",
        &app.url("/"),
    ]);
    let sidecar = Sidecar::spawn(serve.arg("--state-dir").arg(folder.path()));
    sidecar.get("/readyz");
    eventually("the last change is saved", || {
        saved_text(folder.path()).contains("readiness passes")
    });
    let no_bytes = Rlimit { current: Some(0), maximum: Some(0) };
    prlimit(Some(sidecar.worker()), Resource::Fsize, no_bytes).unwrap();
    assert_eq!(sidecar.post("/poststart").json()["saved"], false);
    eventually("the file is gone", || saved_text(folder.path()).is_empty());
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
}

fn markers(folder: &Path) -> usize {
    let entries = fs::read_dir(folder.join("markers")).unwrap();
    entries.filter(|entry| entry.as_ref().unwrap().file_name() != "data").count()
}

/// As a hook does whose call does not get through.
fn leave_marker(folder: &Path, n: usize) {
    fs::create_dir_all(folder.join("markers")).unwrap();
    fs::write(folder.join(format!("markers/{n:x}-00000000..")), "").unwrap();
}

#[test]
fn each_of_many_markers_resets_once() {
    for count in [40, 1500] {
        let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
        let start = || Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
        (0..count).for_each(|n| leave_marker(folder.path(), n));
        let sidecar = start();
        sidecar.get("/readyz");
        sidecar.post_and_save("/resume");
        assert_eq!(markers(folder.path()), 0);
        drop(sidecar);
        let status = start().status();
        assert_eq!((&status["generation"], &status["latched"]), (&count.into(), &true.into()));
    }
}

#[test]
fn a_marker_whose_call_never_came_counts_for_the_very_next_probe() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
    sidecar.get("/readyz");
    app.answer(500, "booting again");
    leave_marker(folder.path(), 1);
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    eventually("the marker is gone", || markers(folder.path()) == 0);
    assert_eq!(sidecar.status()["generation"], 1);
}

const OUR_NAMES: [&str; 7] = [
    "readylatch",
    "readylatch.tmp",
    "control.sock",
    "app.gate.json",
    "app.gate.json.tmp",
    "app.checks.json",
    "markers",
];

/// Each leaves something of its own under one of our names.
const DAMAGE: [&str; 6] = [
    "true",
    "mkdir $name",
    "mkdir $name; echo precious >$name/data",
    "echo rubbish >$name",
    "mkfifo $name",
    "ln -s /nowhere $name",
];

fn damage(folder: &Path, how: &str) {
    let script = format!("rm -rf ./*; for name in {}; do {how}; done", OUR_NAMES.join(" "));
    run(Command::new("sh").args(["-c", &script]).current_dir(folder)).ok();
}

/// The installed binary reaches the sidecar, which saves what it is told.
fn assert_is_whole(sidecar: &Sidecar, folder: &Path, how: &str) {
    eventually("the hook gets through", || {
        let mut hook = contained(folder.join("readylatch"));
        run(hook.args(["poststart", "--state-dir"]).arg(folder)).err.contains("began")
    });
    sidecar.post_and_save("/resume");
    assert!(folder.join("app.checks.json").is_file() && markers(folder) == 0, "{how}");
    if how.contains("precious") {
        let kept = fs::read_dir(folder)
            .unwrap()
            .filter(|e| e.as_ref().unwrap().path().join("data").exists());
        assert_eq!(kept.count(), OUR_NAMES.len());
    }
}

#[test]
fn a_damaged_folder_is_put_in_order_by_a_ping() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let flags = format!("--live {} --install-to {}", app.url("/"), folder.path().display());
    let sidecar = Sidecar::with_state(folder.path(), &flags);
    for how in DAMAGE {
        eventually("the latch is set", || sidecar.verdict("/readyz") == "200 pass");
        sidecar.post_and_save("/resume");
        // The supervisor's ping could begin a repair in the middle of the damage.
        kill_process(sidecar.worker(), Signal::STOP).unwrap();
        damage(folder.path(), how);
        kill_process(sidecar.worker(), Signal::CONT).unwrap();
        // One ping begins the repair. A debug binary on a busy machine may take longer to copy.
        sidecar.get("/ping");
        let is_installed = || {
            folder.path().join("readylatch").metadata().is_ok_and(|m| m.is_file() && m.len() > 999)
        };
        eventually("the binary is back", is_installed);
        eventually("the gate is back", || {
            folder.path().join("app.gate.json").is_file()
                && saved_text(folder.path()).contains("latched: ready")
        });
        assert_is_whole(&sidecar, folder.path(), how);
    }
}

#[test]
fn whatever_is_in_the_way_at_start_is_cleared_and_no_folder_is_lost() {
    for how in DAMAGE {
        let folder = tempfile::tempdir().unwrap();
        damage(folder.path(), how);
        let flags = format!("--install-to {}", folder.path().display());
        assert_is_whole(&Sidecar::with_state(folder.path(), &flags), folder.path(), how);
    }
}

#[test]
fn state_that_was_restored_from_another_pod_is_set_aside_with_its_markers_and_dumps() {
    let folder = tempfile::tempdir().unwrap();
    let start = |uid| {
        let mut serve = crate::support::sidecar::serve("--state-dir");
        Sidecar::spawn(serve.arg(folder.path()).env("READYLATCH_POD_UID", uid))
    };
    let command = |words| run(readylatch(words).env("READYLATCH_STATE_DIR", folder.path()));
    let first = start("a");
    first.post_and_save("/drain?for=1h");
    drop(first);
    assert_eq!(start("a").status()["phase"], "draining");

    command("poststart").ok();
    fs::write(folder.path().join("dumps/app.2026.txt"), "of the first pod").unwrap();
    let other = start("b");
    let status = other.status();
    assert_eq!((&status["phase"], &status["generation"]), (&"starting".into(), &0.into()));
    assert_has(&other.log(), "it is from another pod");
    assert_has(&command("dump").err, "there is no dump");
}

/// No socket can be bound at so long a path, as none can on the volumes of some sandboxes.
#[test]
fn the_sidecar_serves_without_a_control_socket_and_hooks_still_reset_it() {
    let (app, top) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let folder = top.path().join("x".repeat(120));
    let sidecar = Sidecar::with_state(&folder, &format!("--live {}", app.url("/")));
    assert_has(&sidecar.log(), "there is no control socket");
    let in_pod = |words| run(sidecar.command(words).env("READYLATCH_STATE_DIR", &folder)).ok();
    in_pod("wait");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    in_pod("poststart");
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    assert_eq!(sidecar.status()["warnings"], serde_json::json!([]));
}
