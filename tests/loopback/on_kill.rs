//! `prestop` and `dump`.

use std::{fs, path::Path};

use serde_json::json;

use crate::support::{
    app::App,
    assert_has,
    process::{Ran, readylatch, run},
    sidecar::Sidecar,
};

/// The app's own hook must run whatever becomes of the script.
fn prestop(folder: &Path, flags: &str, script: &str) -> Ran {
    let mut hook = readylatch(&format!("prestop {flags} --on-kill"));
    hook.arg(json!(["sh", "-c", script]).to_string()).args(["--", "sh", "-c", "echo own; exit 7"]);
    let ran = run(hook.env("READYLATCH_STATE_DIR", folder));
    assert_eq!((ran.code, ran.out.as_str()), (7, "own\n"));
    ran
}

fn dump(folder: &Path, flags: &str) -> Ran {
    run(readylatch(&format!("dump {flags}")).env("READYLATCH_STATE_DIR", folder))
}

fn failing(folder: &Path) -> (App, Sidecar) {
    let app = App::answering(500, "hung");
    let sidecar =
        Sidecar::with_state(folder, &format!("--live {} --enforce-after 0s", app.url("/")));
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
    (app, sidecar)
}

#[test]
fn the_command_runs_only_once_liveness_has_reached_its_threshold() {
    let folder = tempfile::tempdir().unwrap();
    let (app, sidecar) = failing(folder.path());
    let runs =
        || prestop(folder.path(), "--failure-threshold 2", "echo found").err.contains("has run");
    assert!(!runs());
    assert_has(&dump(folder.path(), "").err, "there is no dump");
    sidecar.get("/livez");
    sidecar.get("/readyz");
    assert!(runs());
    let text = dump(folder.path(), "--container app").ok();
    for part in ["=== app, generation 0, at 2", "answered 500: hung\n=== `sh` succeeded\nfound\n"] {
        assert_has(&text, part);
    }
    assert_eq!(dump(folder.path(), "--container other").code, 1);

    sidecar.post("/pause?for=1h");
    sidecar.get("/livez");
    assert!(!runs(), "a paused probe has passed");
    sidecar.post("/resume");
    for _ in 0..2 {
        sidecar.get("/livez");
    }
    app.answer(200, "");
    sidecar.get("/livez");
    assert!(!runs(), "the app has recovered");
    drop(sidecar);
    assert_has(&prestop(folder.path(), "", "true").err, "the sidecar does not answer");
}

#[test]
fn failures_before_a_restart_of_the_sidecar_count() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let (_app, sidecar) = failing(folder.path());
        sidecar.get("/livez");
        sidecar.post_and_save("/resume");
    }
    let _both = failing(folder.path());
    assert_has(&prestop(folder.path(), "--failure-threshold 5", "true").err, "has run");
}

#[test]
fn the_last_three_are_kept_each_bounded_in_time_and_size_and_shown_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let _both = failing(folder.path());
    for (timeout, script) in [
        ("20s", "echo oldest"),
        ("20s", r"printf 'a\033[2J\377'; exit 3"),
        ("2s", "echo so far; sleep 600"),
        ("20s", "echo first; seq 500000; echo deadlock"),
    ] {
        prestop(folder.path(), &format!("--failure-threshold 1 --timeout {timeout}"), script);
    }
    let dumps = folder.path().join("dumps");
    let sizes = Vec::from_iter(
        fs::read_dir(&dumps).unwrap().map(|it| it.unwrap().metadata().unwrap().len()),
    );
    assert_eq!(sizes.len(), 3);
    assert!((1_000_000..=1 << 20).contains(sizes.iter().max().unwrap()));
    std::os::unix::fs::symlink("/etc/passwd", dumps.join("app.3.txt")).unwrap();
    let text = dump(folder.path(), "").ok();
    let parts = [
        "code 3\na\u{fffd}[2J\u{fffd}",
        "timed out",
        "so far",
        "first\n1\n",
        "the middle",
        "500000\ndeadlock",
    ];
    assert!(parts.map(|part| text.find(part).expect(part)).is_sorted());
    assert!(!text.contains("oldest") && !text.contains("root:"));
    assert_eq!(text.matches("left out").count(), 1);
}

#[test]
fn the_whole_of_the_newest_dump_is_in_the_log_of_a_sidecar_that_has_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let (_app, mut sidecar) = failing(folder.path());
    prestop(folder.path(), "--failure-threshold 1", "echo older");
    prestop(folder.path(), "--failure-threshold 1", "seq 20000");
    sidecar.process.signal(rustix::process::Signal::TERM);
    sidecar.process.0.wait().unwrap();
    let log = sidecar.log();
    assert_has(&log, "dump: === liveness failed");
    assert_eq!((log.matches("dump: ").count(), log.contains("older")), (20_003, false));
}
