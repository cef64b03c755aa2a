//! What the hook passes to the sidecar. `tests/system` has the tests that need a cgroup of their own.

use std::{
    fs::{self, File},
    io::{IoSlice, Read},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    time::{Duration, SystemTime},
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::json;

use crate::support::{
    app::App,
    assert_has, eventually, in_project,
    process::{kill_all_in, readylatch, run},
    sidecar::Sidecar,
};

#[test]
fn the_termination_log_has_the_reason_while_liveness_fails_and_keeps_it_after_a_restart() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar = Sidecar::with_state(
        folder.path(),
        &format!("--live {} --liveness-failure-threshold 3", app.url("/")),
    );
    let start_with = |log: &str| {
        fs::write(folder.path().join(log), "the app's own\n").unwrap();
        let mut hook = readylatch(&format!("poststart --state-dir . --termination-log {log}"));
        run(hook.current_dir(&folder)).ok();
        app.answer(200, "");
        sidecar.get("/readyz");
    };
    let text = |log| fs::read_to_string(folder.path().join(log)).unwrap();
    let liveness = |status, log| {
        app.answer(status, "deadlock");
        eventually("the log is up to date", || {
            sidecar.get("/livez");
            text(log).ends_with("answered 500: deadlock [symptom=bad_answer]\n") == (status == 500)
        });
    };
    start_with("first");
    liveness(500, "first");
    liveness(200, "first");
    assert_eq!(text("first"), "the app's own\n");
    liveness(500, "first");

    start_with("none");
    app.answer(500, "");
    sidecar.get("/livez");
    start_with("second");
    liveness(500, "second");
    liveness(200, "second");
    assert_eq!(text("none"), "the app's own\n");
    assert!(text("first").starts_with("the app's own\nreadylatch: liveness failed "));
}

#[test]
fn a_restarted_sidecar_takes_its_line_out_and_detail_cause_keeps_the_apps_text_out() {
    let (app, folder) = (App::answering(500, "private"), tempfile::tempdir().unwrap());
    let start = || {
        Sidecar::with_state(
            folder.path(),
            &format!("--live {} --enforce-after 0s --detail cause --standby true", app.url("/")),
        )
    };
    let (sidecar, log) = (start(), folder.path().join("log"));
    let has_our_line =
        || fs::read_to_string(&log).unwrap().ends_with("answered 500 [symptom=bad_answer]\n");
    fs::write(&log, "").unwrap();
    run(readylatch("poststart --state-dir . --termination-log log").current_dir(&folder)).ok();
    eventually("the reason is written", || sidecar.get("/livez").code == 500 && has_our_line());
    drop(sidecar);
    app.answer(200, "");
    let sidecar = start();
    eventually("it is taken out", || sidecar.verdict("/livez") == "200 pass" && !has_our_line());
    kill_all_in(folder.path());
}

#[test]
fn files_of_another_kind_are_closed_and_give_no_vitals_no_hold_and_no_stall() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let flags = "--timeout 400ms --hold-when busy --progress activity --stall-timeout 1ms";
    let sidecar = Sidecar::with_state(folder.path(), &format!("--live {} {flags}", app.url("/")));
    let before = sidecar.descriptors().len();
    let (pipe, _writer) = std::io::pipe().unwrap();
    let [plain, a_folder] = ["tests/fixtures/cgroup/v2/cpu.stat", "tests"]
        .map(|it| File::open(in_project(it)).unwrap());
    for strange in [plain.as_fd(), pipe.as_fd(), a_folder.as_fd()] {
        let mut socket = UnixStream::connect(folder.path().join("control.sock")).unwrap();
        let (files, mut space) = ([strange; 200], [MaybeUninit::uninit(); 1024]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        let request = b"POST /poststart?files=cpu.stat,termination-log,passwd HTTP/1.0\r\n\r\n";
        sendmsg(&socket, &[IoSlice::new(request)], &mut control, SendFlags::empty()).unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        assert_has(&answer, "the latch was reset");
        assert_eq!(sidecar.status()["vitals"], json!(null));
    }
    eventually("all are closed", || sidecar.descriptors().len() <= before);
    assert_has(&sidecar.run("status").ok(), "vitals: not available");
    assert_has(&sidecar.get("/metrics").body, r#"vitals_available{container="app"} 0"#);

    app.hold_answers(true);
    assert_has(&sidecar.get("/livez").message(), "the app's vitals are not available");
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    app.hold_answers(false);
    eventually("it is ready", || sidecar.verdict("/readyz") == "200 pass");
    app.hold_answers(true);
    assert_eq!(sidecar.verdict("/livez"), "504 fail timeout");
}

#[test]
#[expect(clippy::disallowed_methods, reason = "the wall clock is what is tested")]
fn status_gives_each_time_by_the_wall_clock_too() {
    let app = App::answering(200, "");
    let before = SystemTime::now() - Duration::from_secs(1);
    let sidecar = Sidecar::start(&format!("--live {}", app.url("/")));
    sidecar.get("/readyz");
    app.answer(500, "");
    sidecar.get("/livez");
    sidecar.post("/pause?for=1h");
    let status = sidecar.status();
    let time =
        |at| humantime::parse_rfc3339(status.pointer(at).unwrap().as_str().unwrap()).unwrap();
    let past = "/phase_since /probes/0/since /boots/0/started_at /boots/0/ready_at \
                /boots/0/last_failure/at /timeline/0/at /timeline/0/first_at";
    for pointer in past.split(' ') {
        assert!(
            (before..SystemTime::now() + Duration::from_secs(1)).contains(&time(pointer)),
            "{pointer}"
        );
    }
    for pointer in ["/pause/until", "/hold/until"] {
        let left = time(pointer).duration_since(time("/phase_since")).unwrap();
        assert_eq!(left.as_secs_f64().round(), 3600.0);
    }
}
