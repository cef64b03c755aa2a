//! Checks that are commands, and the process that the hook leaves to run them.

use std::{fs, path::PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    assert_has, eventually,
    process::{is_running, processes_in, readylatch, run, state_of, status_of},
    sidecar::{Sidecar, serve},
    sleep_ms,
};

/// The folder is the state folder and the hook's working directory. A resident ends once it has gone.
struct Container {
    sidecar: Sidecar,
    folder: TempDir,
    config: String,
}

fn script(text: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", text]}})
}

impl Container {
    fn start(gate: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let config = json!({"version": 1, "containers": {"app": gate}}).to_string();
        let container = Self { sidecar: Self::serve(&folder, &config), folder, config };
        container.run_hook();
        container.joins();
        container
    }

    fn serve(folder: &TempDir, config: &str) -> Sidecar {
        Sidecar::spawn(
            serve("--state-dir").arg(folder.path()).env("READYLATCH_CONFIG_INLINE", config),
        )
    }

    fn run_hook(&self) {
        let mut hook = readylatch("poststart --termination-log log --state-dir");
        run(hook.arg(self.folder.path()).current_dir(&self.folder).env("COLOUR", "blue")).ok();
    }

    fn joins(&self) {
        eventually("the resident joins", || self.sidecar.status()["resident_connected"] == true);
    }

    fn processes(&self) -> Vec<(Pid, String)> {
        processes_in(self.folder.path())
    }

    /// Waits until it is the only process.
    fn resident(&self) -> Pid {
        let mut all = Vec::new();
        eventually("one process is left", || {
            all = self.processes();
            all.len() == 1
        });
        // An emulator puts its own words first.
        assert_eq!(all[0].1.rsplit_terminator('\0').next(), Some("readylatch"));
        all[0].0
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn touch(&self, name: &str) {
        fs::write(self.file(name), "").unwrap();
    }
}

#[test]
fn a_command_has_the_hooks_environment_and_its_output_is_the_reason() {
    let words = [
        "sh",
        "-c",
        "echo $0 $COLOUR `ls app.checks.json`; env | grep -E 'READYLATCH_(HID|WORK)'; cat; exit 3",
        "$(COLOUR)-$$(COLOUR)-$(NONE)",
    ];
    let app = Container::start(json!({
        "readiness": [{"exec": {"command": words}}],
        "liveness": [{"exec": {"command": ["no-such-program", "hunter2"]}}],
        "enforceAfter": "0s",
    }));
    let answer = app.sidecar.get("/readyz");
    assert_eq!(answer.verdict(), "503 fail exec_failed");
    assert_eq!(
        answer.message(),
        "`sh` exited with code 3: blue-$(COLOUR)-$(NONE) blue app.checks.json"
    );
    assert_eq!(app.sidecar.verdict("/livez"), "200 warn exec_failed");
    let saved = fs::read_to_string(app.file("app.checks.json")).unwrap();
    assert!(!(app.sidecar.log() + &app.sidecar.get("/status").body + &saved).contains("hunter2"));
}

#[test]
fn a_timeout_kills_all_that_its_command_started_and_spares_other_commands_and_their_helpers() {
    let mut hangs = script("setsid sleep 600 & echo $! >stuck; sleep 600");
    hangs["timeout"] = "1s".into();
    let app = Container::start(json!({
        "startup": [script("sleep 600 >/dev/null 2>&1 & echo $! >helper")],
        "readiness": [hangs],
        "liveness": [script("until [ -e go ]; do sleep 0.1; done")],
    }));
    assert_eq!(app.sidecar.verdict("/startupz"), "200 pass");
    let pid_in = |name| {
        Pid::from_raw(fs::read_to_string(app.file(name)).unwrap().trim().parse().unwrap()).unwrap()
    };
    std::thread::scope(|scope| {
        let liveness = scope.spawn(|| app.sidecar.verdict("/livez"));
        assert_eq!(app.sidecar.verdict("/readyz"), "504 fail timeout");
        eventually("it is reaped", || state_of(pid_in("stuck")).is_none());
        app.touch("go");
        assert_eq!(liveness.join().unwrap(), "200 pass");
    });
    let helper = pid_in("helper");
    assert!(is_running(helper));
    let parent = || status_of(helper.as_raw_pid() as u32, "PPid") as i32;
    let adopter = parent();
    kill_process(helper, Signal::KILL).unwrap();
    eventually("the helper is reaped", || state_of(helper).is_none());
    assert_eq!(adopter, app.resident().as_raw_pid());
}

#[test]
fn there_is_one_resident_however_often_the_hook_runs_and_it_sleeps_while_idle() {
    // At the end, a standby would race the removal of the folder.
    let app = Container::start(json!({"liveness": [script("true")], "standby": false}));
    let first = app.resident();
    (0..5).for_each(|_| app.run_hook());
    let last = app.resident();
    assert_ne!(first, last);
    assert_eq!(app.processes(), [(last, "readylatch\0".into())]);
    assert_eq!(app.sidecar.verdict("/readyz"), "200 pass");
    let switches = || {
        let threads = fs::read_dir(format!("/proc/{}/task", last.as_raw_pid())).unwrap().flatten();
        let ids = threads.map(|thread| thread.file_name().to_str().unwrap().parse().unwrap());
        ids.map(|id| status_of(id, "voluntary_ctxt_switches")).sum::<u64>()
    };
    eventually("it sleeps through two seconds", || {
        let before = switches();
        sleep_ms(2000);
        switches() == before
    });
    drop(app);
    eventually("it ends with its folder", || !is_running(last));
}

#[test]
fn it_joins_a_restarted_sidecar_with_the_hooks_files_also_if_the_hook_found_none() {
    let mut app = Container::start(
        json!({"liveness": [script("echo hung; false")], "enforceAfter": "0s", "standby": false}),
    );
    app.touch("log");
    for runs_hook in [false, true] {
        app.sidecar.kill();
        if runs_hook {
            kill_process(app.resident(), Signal::KILL).unwrap();
            app.run_hook();
        }
        app.touch("log");
        app.sidecar = Container::serve(&app.folder, &app.config);
        eventually("the reason is in the termination log", || {
            app.sidecar.get("/livez");
            fs::read_to_string(app.file("log")).unwrap().contains("code 1: hung")
        });
    }
}

#[test]
fn a_lost_resident_holds_liveness_until_max_hold_and_can_be_replaced() {
    let mut check = script("true");
    check["timeout"] = "1s".into();
    let app = Container::start(json!({"liveness": [check], "maxHold": "3s"}));
    eventually("it is ready", || app.sidecar.verdict("/readyz") == "200 pass");
    kill_process(app.resident(), Signal::KILL).unwrap();
    eventually("it is missed", || {
        app.sidecar.run("status").ok().contains("resident: not connected")
    });
    assert_has(&app.sidecar.get("/metrics").body, r#"resident_connected{container="app"} 0"#);
    sleep_ms(100);
    assert_eq!(app.sidecar.verdict("/readyz"), "200 warn resident_lost");
    assert_eq!(app.sidecar.verdict("/livez"), "200 warn resident_lost");
    eventually("the hold ends", || app.sidecar.verdict("/livez") == "503 fail resident_lost");

    run(readylatch("resident --state-dir").arg(app.folder.path())).ok();
    eventually("it passes again", || app.sidecar.verdict("/livez") == "200 pass");
    assert_eq!(app.sidecar.status()["generation"], 1);
    let misnamed = run(readylatch("resident --container other --state-dir").arg(app.folder.path()));
    assert_eq!((misnamed.code, misnamed.err.contains("this sidecar watches: app")), (2, true));
}

#[test]
fn a_boot_that_has_lost_its_resident_is_protected_only_until_max_hold() {
    let mut check = script("false");
    check["timeout"] = "500ms".into();
    let app = Container::start(json!({"liveness": [check], "maxHold": "1s"}));
    assert_eq!(app.sidecar.verdict("/livez"), "200 warn starting");
    kill_process(app.resident(), Signal::KILL).unwrap();
    eventually("it fails", || app.sidecar.verdict("/livez") == "503 fail resident_lost");
    run(readylatch("resident --state-dir").arg(app.folder.path())).ok();
    eventually("the boot is protected again", || {
        app.sidecar.verdict("/livez") == "200 warn starting"
    });
}

#[test]
fn a_stopped_resident_is_lost_too_and_skips_what_it_has_missed() {
    let mut check = script("echo >>runs");
    check["timeout"] = "3s".into();
    let app = Container::start(json!({"liveness": [check], "enforceAfter": "0s"}));
    // This drops the vitals, which are those of all the tests and would make it seem starved.
    app.sidecar.post("/poststart");
    let resident = app.resident();
    kill_process(resident, Signal::STOP).unwrap();
    eventually("it stops", || state_of(resident) == Some('T'));
    let verdict = app.sidecar.verdict("/livez");
    // The task has expired by the time that its probe is answered, but the clock counts whole milliseconds.
    sleep_ms(2);
    kill_process(resident, Signal::CONT).unwrap();
    assert_eq!(verdict, "200 warn resident_lost");
    // The resident takes its tasks in order, so by the next result it has dealt with the first.
    assert_eq!(app.sidecar.verdict("/livez"), "200 pass");
    app.resident();
    assert_eq!(fs::read(app.file("runs")).unwrap().len(), 1);
}

#[test]
fn a_command_can_be_a_dependency_or_show_progress() {
    let app = Container::start(json!({
        "liveness": [script("test ! -e broken")], "dependsOn": [script("test ! -e outage")],
        "progress": script("cat step"), "stallTimeout": "1h", "holdWhen": "progress",
    }));
    fs::write(app.file("step"), "step 7").unwrap();
    assert_eq!(app.sidecar.verdict("/readyz"), "200 pass");
    app.touch("broken");
    sleep_ms(100);
    assert_eq!(app.sidecar.verdict("/livez"), "200 warn recovering");
    assert_eq!(app.sidecar.status()["progress"]["last_seen"], "step 7");
    app.touch("outage");
    sleep_ms(100);
    assert_eq!(app.sidecar.verdict("/livez"), "200 warn dependency_down");
}

#[test]
fn the_network_can_neither_pose_as_the_resident_nor_pile_up_commands() {
    let app = Container::start(
        json!({"readiness": [script("echo >>runs; until [ -e go ]; do sleep 0.1; done")]}),
    );
    for route in ["/resident?id=1", "/resident/result?id=1"] {
        assert_eq!(app.sidecar.post(route).verdict(), "403 forbidden");
    }
    std::thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| assert_eq!(app.sidecar.verdict("/readyz"), "200 pass"));
            sleep_ms(150);
        }
        let runs = || fs::read(app.file("runs")).unwrap_or_default().len();
        eventually("three commands have begun", || runs() >= 3);
        let most = runs();
        app.touch("go");
        assert_eq!(most, 3);
    });
}

#[test]
fn a_command_in_a_flag_is_a_json_array_and_needs_a_state_folder() {
    let checks = r#"exec:["echo", "a, http://b"] tcp://127.0.0.1:1"#;
    let refused = run(serve("--live").arg(checks));
    assert_eq!((refused.code, refused.err.contains("needs --state-dir")), (2, true));
    let folder = tempfile::tempdir().unwrap();
    let sidecar = Sidecar::spawn(
        serve("--timeout 10ms --ready").arg(checks).arg("--state-dir").arg(folder.path()),
    );
    let checks = sidecar.get("/readyz").json()["checks"].take();
    assert_eq!([&checks[0]["cause"], &checks[1]["cause"]], ["resident_lost", "connection_refused"]);
}
