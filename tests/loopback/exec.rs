//! `readylatch probe`, alone and around the app's own command.

use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has,
    process::{Ran, answered, readylatch, run},
    sidecar::Sidecar,
};

pub(crate) fn probe(folder: &Path, arguments: &str, script: Option<&str>) -> Ran {
    let mut command = readylatch(&format!("probe {arguments}"));
    command
        .current_dir(folder)
        .env("READYLATCH_STATE_DIR", folder)
        .env("READYLATCH_TIMEOUT", "20s");
    run(command.args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script])))
}

pub(crate) fn start(flags: &str) -> (Sidecar, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Sidecar::with_state(folder.path(), flags), folder)
}

#[test]
fn the_liveness_command_does_not_run_until_the_readiness_command_has_passed() {
    let (sidecar, folder) = start("--exec-readiness");
    let probe = |arguments, script| answered(|| probe(folder.path(), arguments, Some(script)));
    assert_eq!(probe("live", "touch ran; false").code, 0);
    let loading = probe("ready", "echo LOADING; exit 3");
    assert_eq!((loading.code, loading.out.as_str()), (1, "`sh` exited with code 3: LOADING\n"));
    assert_eq!(sidecar.verdict("/readyz"), "503 fail exec_failed");
    assert!(!folder.path().join("ran").exists());
    assert_eq!(probe("ready", "echo PONG").ok(), "PONG\n");
    assert_eq!(probe("live", "false").code, 1);
    sidecar.post("/pause?for=1h");
    assert_eq!(probe("live", "false").code, 0);
}

#[test]
fn a_lone_liveness_command_runs_so_that_it_can_set_the_latch() {
    let (_sidecar, folder) = start("");
    assert_eq!(
        ["false", "true", "false"].map(|script| probe(folder.path(), "live", Some(script)).code),
        [0, 0, 1]
    );
}

#[test]
fn a_pass_from_before_a_reset_does_not_latch() {
    let (sidecar, folder) = start("");
    let script = format!("{} poststart", crate::support::process::binary());
    assert_eq!(probe(folder.path(), "ready", Some(&script)).code, 1);
    assert!(!sidecar.is_latched());
}

#[test]
fn a_failures_output_is_never_empty() {
    let (_sidecar, folder) = start("");
    for (arguments, script, said) in [
        ("ready", "exit 9", "exited with code 9"),
        ("ready", "kill -9 $$", "killed by signal 9"),
        ("ready --timeout 1s", "echo connecting >&2; sleep 60", "timed out after 1s: connecting"),
        ("ready", "printf 'one\\n\\033[2Jtwo'; false", "\none\n\u{fffd}[2Jtwo"),
    ] {
        let ran = probe(folder.path(), arguments, Some(script));
        assert_eq!(ran.code, 1);
        assert_has(&ran.out, said);
    }
    assert_has(&probe(folder.path(), "ready -- /no/such", None).out, "could not be started");
    assert!(probe(folder.path(), "ready", Some("yes | head -c 5000000; false")).out.len() < 12_000);
}

#[test]
fn alone_it_gives_the_gates_verdict_and_a_slow_check_does_not_pass_for_a_dead_sidecar() {
    let app = App::answering(503, "rebuilding index, 42%");
    let (_sidecar, folder) = start(&format!("--live {}", app.url("/")));
    let ran = answered(|| probe(folder.path(), "ready", None));
    assert_eq!(
        (ran.code, ran.out),
        (1, format!("GET {} answered 503: rebuilding index, 42%\n", app.url("/")))
    );
    app.answer(200, "");
    probe(folder.path(), "ready", None).ok();
    app.hold_answers(true);
    let hung = probe(folder.path(), "live --timeout 3s", None);
    assert!(hung.code == 1 && hung.out.contains("timed out"), "{hung:?}");
}

#[test]
fn a_drain_does_not_keep_the_readiness_command_from_setting_the_latch() {
    let (sidecar, folder) = start("--exec-readiness");
    sidecar.post("/drain?for=1h");
    let drained = probe(folder.path(), "ready", Some("true"));
    assert_eq!((drained.code, sidecar.is_latched()), (1, true));
    assert_has(&drained.out, "draining");
}

#[test]
fn a_worker_that_has_only_commands_starts_without_a_warning() {
    let sidecar =
        Sidecar::with_config("{version: 1, containers: {app: {}}}", "--enforce-after 30m");
    assert!(!sidecar.log().contains("WARN"), "{}", sidecar.log());
}

#[test]
fn a_readiness_command_typed_by_hand_has_no_effect_past_its_generation() {
    let app = App::answering(200, "");
    let (sidecar, folder) = start(&format!("--live {}", app.url("/")));
    probe(folder.path(), "ready", Some("true")).ok();
    sidecar.post("/poststart");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
}

#[test]
fn a_readiness_command_waits_for_the_startup_check_and_gives_its_reason() {
    let app = App::with_routes(&json!({"*": {"status": 503, "body": "loading", "delay_ms": 600}}));
    let (_sidecar, folder) = start(&format!("--exec-readiness --startup {}", app.url("/")));
    for arguments in ["ready", "ready --timeout 100ms --startup-timeout 20s"] {
        let ran = probe(folder.path(), arguments, Some("touch ran"));
        assert_eq!((ran.code, folder.path().join("ran").exists()), (1, false));
        assert_has(&ran.out, "503: loading");
    }
}
