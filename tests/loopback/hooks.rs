//! `wait`, `--install-to` and `poststart`.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Command,
};

use serde_json::json;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{Running, readylatch, run},
    sidecar::Sidecar,
    sleep_ms,
};

#[test]
fn wait_holds_until_the_sidecar_listens_and_gives_up_in_the_end() {
    let folder = tempfile::tempdir().unwrap();
    let wait =
        |flags: &str| readylatch(&format!("wait --state-dir {} {flags}", folder.path().display()));
    assert_eq!(run(&mut wait("--timeout 50ms")).code, 1);
    let mut waiting = Running::start(wait("").env("READYLATCH_TIMEOUT", "1ms"));
    sleep_ms(200);
    assert!(waiting.0.try_wait().unwrap().is_none());
    let _sidecar = Sidecar::with_state(folder.path(), "");
    assert!(waiting.0.wait().unwrap().success());
}

#[test]
fn the_binary_is_installed_for_any_user_and_replaced_only_if_it_differs() {
    let folder = tempfile::tempdir().unwrap();
    let (flags, installed) =
        (format!("--install-to {}", folder.path().display()), folder.path().join("readylatch"));
    fs::write(&installed, "an older release").unwrap();
    drop(Sidecar::with_state(folder.path(), &flags));
    assert_has(&run(Command::new(&installed).arg("--version")).ok(), "readylatch");
    let mode =
        |name: &str| folder.path().join(name).metadata().unwrap().permissions().mode() & 0o7777;
    assert_eq!(["readylatch", "control.sock", "markers"].map(mode), [0o755, 0o666, 0o1777]);
    let inode = installed.metadata().unwrap().ino();
    drop(Sidecar::start(&flags));
    assert_eq!(installed.metadata().unwrap().ino(), inode);
}

#[test]
fn a_reset_while_the_sidecar_is_down_is_not_lost_and_counts_once() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let start = || Sidecar::with_state(folder.path(), &format!("--ready {}", app.url("/")));
    let hook = || readylatch(&format!("poststart --state-dir {}", folder.path().display()));
    start().get("/readyz");
    run(hook().env("READYLATCH_PAUSE", "2h")).ok();

    let sidecar = start();
    let status = sidecar.status();
    assert_eq!(
        [&status["latched"], &status["generation"], &status["phase"]],
        [&json!(false), &json!(1), &json!("paused")]
    );
    run(&mut hook()).ok();
    eventually("the markers are gone", || {
        fs::read_dir(folder.path().join("markers")).unwrap().count() == 0
    });
    drop(sidecar);
    assert_eq!(start().status()["generation"], 2);
}

#[test]
fn one_name_resets_once() {
    let sidecar = Sidecar::start("");
    assert_eq!(
        ["a", "a", "b"].map(|name| {
            sidecar.post(&format!("/poststart?name={name}")).json()["generation"].take()
        }),
        [1, 1, 2]
    );
}

#[test]
fn our_part_never_fails_the_hook_and_theirs_gives_the_exit_code() {
    let (nobody, sidecar) = (App::closed(), Sidecar::start(""));
    run(&mut readylatch(&format!("poststart --addr {}", nobody.address))).ok();
    sidecar.run("poststart --container unknown").ok();
    run(sidecar.command("poststart").env("READYLATCH_PAUSE", "soon")).ok();
    assert_has(&sidecar.log(), "the reset stands, but not READYLATCH_PAUSE");
    let theirs = run(sidecar.command("poststart -- sh -c").arg("echo $0; exit 7").arg("--flag"));
    assert_eq!((theirs.code, theirs.out.as_str()), (7, "--flag\n"));
    assert_eq!(sidecar.status()["generation"], 2);
}

#[test]
fn their_http_hook_is_called_as_the_kubelet_would() {
    let (app, nobody, sidecar) = (App::answering(500, ""), App::closed(), Sidecar::start(""));
    let then = |get| {
        run(sidecar.command("poststart --then").arg(json!({"httpGet": get}).to_string())).code
    };
    let headers = json!([{"name": "Authorization", "value": "secret"}]);
    assert_eq!(
        then(
            json!({"path": "/warm", "port": app.address.port(), "scheme": "HTTPS", "httpHeaders": headers})
        ),
        0
    );
    assert_eq!(
        app.requests()[0][2..],
        ["User-Agent: kube-lifecycle/1.34", "Accept: */*", "Connection: close"]
    );
    assert_eq!(then(json!({"port": nobody.address.port()})), 1);
}

#[test]
fn a_bad_variable_neither_fails_the_hook_nor_skips_the_apps_own() {
    let folder = tempfile::tempdir().unwrap();
    for variable in ["READYLATCH_APP_HOST", "READYLATCH_ADDR", "READYLATCH_CONTAINER"] {
        let mut hook = readylatch("poststart --state-dir . -- echo theirs");
        assert_eq!(run(hook.current_dir(&folder).env(variable, "?")).ok(), "theirs\n");
    }
}
