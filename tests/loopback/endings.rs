//! What a restart is blamed on, as far as the sidecar alone can know.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{Ran, readylatch, run},
    sidecar::Sidecar,
};

struct Pod {
    app: App,
    folder: TempDir,
    sidecar: Sidecar,
}

impl Pod {
    /// `flags` may name the app's URL as `APP`, and its port as `PORT`. The app has been ready.
    fn start(flags: &str) -> Self {
        let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
        let flags = flags.replace("APP", &app.url("/"));
        let flags = flags.replace("PORT", &app.address.port().to_string());
        let sidecar = Sidecar::with_state(folder.path(), &flags);
        let pod = Self { app, folder, sidecar };
        pod.restart();
        pod.sidecar.get("/readyz");
        pod
    }

    fn run(&self, arguments: &str) -> Ran {
        run(readylatch(arguments).env("READYLATCH_STATE_DIR", ".").current_dir(&self.folder))
    }

    /// Gives the ending of the run before.
    fn restart(&self) -> Value {
        fs::write(self.folder.path().join("log"), r#"{"rows":42}"#).unwrap();
        self.run("poststart --termination-log log").ok();
        self.sidecar.status()["ending"].take()
    }

    fn ask(&self, route: &str, times: usize) {
        (0..times).for_each(|_| drop(self.sidecar.get(route)));
    }

    fn termination_log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

#[test]
fn only_the_kubelets_own_failures_up_to_its_threshold_are_blamed_or_written() {
    let pod = Pod::start("--live APP --liveness-failure-threshold 3");
    pod.app.answer(503, "db is down");
    pod.ask("/readyz", 5);
    pod.ask("/startupz", 5);
    pod.ask("/livez", 2);
    (0..5).for_each(|_| drop(pod.sidecar.request("GET /livez", "User-Agent: curl/8\r\n")));
    assert_eq!(pod.sidecar.get("/prestop").json()["in_a_row"], 2);
    assert_eq!(pod.termination_log(), r#"{"rows":42}"#);
    assert_eq!(pod.restart()["cause"], "unknown");
    assert_has(&pod.sidecar.run("status").ok(), "ago: the sidecar did not see why");
    assert_has(&pod.sidecar.status()["boots"][0]["last_failure"].to_string(), "db is down");
}

#[test]
fn failures_are_told_but_not_blamed_if_we_do_not_know_the_threshold() {
    let pod = Pod::start("--live APP");
    pod.app.answer(503, "db is down");
    pod.ask("/livez", 5);
    let context = "before it ended, liveness failed 5 times in a row: GET";
    eventually("it is written", || pod.termination_log().contains(context));
    let ending = pod.restart();
    assert_eq!(ending["cause"], "unknown");
    assert_has(ending["message"].as_str().unwrap(), context);
}

#[test]
fn the_first_failure_and_the_last_are_told_alike_everywhere() {
    let pod = Pod::start("--live APP --timeout 2s --liveness-failure-threshold 3");
    pod.app.answer(503, "db is down");
    pod.ask("/livez", 1);
    pod.app.hold_answers(true);
    pod.ask("/livez", 2);
    // The app was quick while it was well, so a longer timeout would not help.
    assert_eq!(pod.sidecar.get("/readyz").json()["hint"], Value::Null);
    eventually("it is written", || pod.termination_log().contains("timed out"));
    let (written, ending) = (pod.termination_log(), pod.restart());
    let message = ending["message"].as_str().unwrap();
    let url = pod.app.url("/");
    let begins = format!(
        "liveness failed 3 times in a row: first GET {url} answered 503: db is down; last GET {url} timed out"
    );
    assert!(message.starts_with(&begins), "{message}");
    assert!(
        written.starts_with(&format!("{{\"rows\":42}}\nreadylatch: {message} [symptom=")),
        "{written}"
    );
    assert_has(&pod.sidecar.log(), &format!("restarted: {message}; generation 1 began"));
    assert_has(&pod.sidecar.run("status").ok(), &format!("ago: {message}"));
}

#[test]
fn the_termination_message_ends_with_tags_for_the_controller_which_status_leaves_out() {
    for (flags, tags) in [
        ("--ready APP --live APP", "[symptom=not_found]"),
        ("--ready APP --live tcp://127.0.0.1:1", "[symptom=refused]"),
        ("--ready tcp://127.0.0.1:1 --live APP --startup-deadline 1ms", "[limit=startup-deadline]"),
    ] {
        let pod = Pod::start(flags);
        pod.app.answer(404, "");
        pod.ask("/livez", 3);
        eventually(tags, || pod.termination_log().ends_with(&format!(" {tags}\n")));
        assert!(!pod.restart().to_string().contains(tags));
    }
}

#[test]
fn a_body_that_does_not_match_may_be_that_of_a_boot() {
    let pod = Pod::start(
        r#"--config-inline {"version":1,"containers":{"app":{"liveness":[{"httpGet":{"port":PORT},"expect":{"body":"^$"}}]}}}"#,
    );
    pod.app.answer(200, "starting");
    pod.ask("/livez", 3);
    eventually("it is written", || pod.termination_log().contains("starting"));
    assert_has(&pod.termination_log(), "starting [symptom=unavailable]");
}

#[test]
fn a_startup_probe_is_blamed_once_it_has_run_out() {
    let pod = Pod::start("--live APP --startup-failure-threshold 4");
    pod.app.answer(503, "");
    for (times, cause) in [(0, "unknown"), (3, "unknown"), (4, "startup")] {
        pod.ask("/startupz", times);
        assert_eq!(pod.restart()["cause"], cause);
    }
}

#[test]
fn a_failed_hook_of_the_apps_own_is_the_cause() {
    let pod = Pod::start("--live APP");
    assert_eq!(pod.run("poststart -- ls /missing").code, 2);
    let message = "its own postStart hook failed: `ls` exited with code 2";
    assert_eq!(
        pod.restart(),
        json!({"cause": "hook_failed", "exit_code": null, "message": message})
    );
    pod.run("poststart -- true").ok();
    assert_eq!(pod.restart()["cause"], "unknown");
}

#[test]
fn an_outage_of_the_sidecar_is_named_only_if_liveness_probes_needed_it() {
    for (has_liveness, passes_since, is_named) in
        [(true, false, true), (true, true, false), (false, false, false)]
    {
        let Pod { app, folder, sidecar } = Pod::start("--live APP --standby false");
        if has_liveness {
            sidecar.get("/livez");
        }
        sidecar.post_and_save("/drain?for=1ms");
        drop(sidecar);
        let sidecar = Sidecar::with_state(folder.path(), &format!("--live {}", app.url("/")));
        let pod = Pod { app, folder, sidecar };
        pod.ask("/readyz", passes_since.into());
        pod.app.answer(503, "own words");
        pod.ask("/readyz", 1);
        assert_eq!(pod.restart().to_string().contains("the sidecar was down"), is_named);
        assert_has(&pod.sidecar.status()["boots"][0]["last_failure"].to_string(), "own words");
    }
}
