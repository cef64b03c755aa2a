//! A real cgroup v1, with the hook and some work in it.

use std::{fs, path::PathBuf, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{Running, binary, run},
    sidecar::{Sidecar, serve},
};

/// A cgroup below our own, with a limit of 0.1 CPU, and a sidecar that has been passed its files.
struct Container {
    sidecar: Sidecar,
    folder: TempDir,
    cgroups: [PathBuf; 3],
    /// An idle process, without which the cgroup would not be taken for an app's.
    app: Option<Running>,
}

impl Container {
    fn start(flags: &str) -> Self {
        let (memberships, name) =
            (fs::read_to_string("/proc/self/cgroup").unwrap(), fastrand::u64(..));
        let cgroups = ["cpu", "cpuacct", "pids"].map(|controller| {
            let mut lines = memberships.lines().map(|line| Vec::from_iter(line.split(':')));
            let own = lines.find(|it| it[1].split(',').any(|it| it == controller)).unwrap()[2];
            PathBuf::from(format!("/sys/fs/cgroup/{controller}{own}/readylatch-test-{name}"))
        });
        cgroups.iter().for_each(|cgroup| fs::create_dir_all(cgroup).unwrap());
        fs::write(cgroups[0].join("cpu.cfs_quota_us"), "10000").unwrap();
        let folder = tempfile::tempdir().unwrap();
        // A resident would stay in the cgroup, where in a pod it ends with the app.
        let sidecar = Sidecar::with_state(folder.path(), &format!("--standby false {flags}"));
        let mut container = Self { sidecar, folder, cgroups, app: None };
        fs::write(container.log(), "").unwrap();
        container.start_again("");
        container
    }

    /// The script is the app's first act, and the hook comes after it.
    fn start_again(&mut self, script: &str) {
        self.app = None;
        let app = Running::start(&mut self.shell(&format!("{script} exec sleep 600")));
        let words = || fs::read_to_string(format!("/proc/{}/cmdline", app.0.id())).unwrap();
        eventually("the app runs", || words().starts_with("sleep"));
        self.app = Some(app);
        run(self.shell("exec $0 poststart").env("READYLATCH_TERMINATION_LOG", self.log())).ok();
    }

    fn log(&self) -> PathBuf {
        self.folder.path().join("termination-log")
    }

    /// `$0` is our binary.
    fn shell(&self, script: &str) -> Command {
        let enter =
            self.cgroups.iter().map(|it| format!("echo $$ >{}/cgroup.procs;", it.display()));
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{} {script}", String::from_iter(enter)), &binary()]);
        shell.env("READYLATCH_STATE_DIR", self.folder.path());
        shell
    }

    fn spin(&self) -> Running {
        Running::start(&mut self.shell("while :; do :; done"))
    }

    #[track_caller]
    fn liveness_becomes(&self, verdict: &str, words: &str) {
        eventually(&format!("{verdict}: {words}"), || {
            let answer = self.sidecar.get("/livez");
            answer.verdict() == verdict && answer.message().contains(words)
        });
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.app = None;
        self.cgroups.iter().for_each(|cgroup| drop(fs::remove_dir(cgroup)));
    }
}

#[test]
fn a_timeout_is_held_only_while_the_app_works_and_says_what_it_used() {
    let app = App::answering(200, "");
    let container =
        Container::start(&format!("--live {} --timeout 1s --hold-when busy", app.url("/")));
    eventually("it is ready", || container.sidecar.verdict("/readyz") == "200 pass");
    app.hold_answers(true);
    container.liveness_becomes(
        "504 fail timeout",
        "answered (limit 1s); the app used no CPU in the last",
    );

    let work = container.spin();
    container.liveness_becomes("200 warn busy", " of 0.10 CPU and was throttled ");
    assert_has(&container.sidecar.run("status").ok(), "vitals: the app used 0.");
    let metrics = container.sidecar.get("/metrics").body;
    assert_has(&metrics, r#"readylatch_app_cpu_limit_cores{container="app"} 0.1"#);
    assert_has(&metrics, "# TYPE readylatch_app_cpu_seconds_total counter");
    app.answer(500, "");
    app.hold_answers(false);
    container.liveness_becomes("500 fail bad_status", "");

    drop(work);
    app.hold_answers(true);
    container.liveness_becomes("504 fail timeout", "no CPU");
}

#[test]
fn the_termination_message_tags_a_timeout_as_hung_or_as_throttled() {
    let app = App::answering(200, "");
    let container =
        Container::start(&format!("--live {} --timeout 1s --enforce-after 0s", app.url("/")));
    let is_tagged = |tag| {
        eventually(tag, || {
            container.sidecar.get("/livez");
            fs::read_to_string(container.log()).unwrap().ends_with(tag)
        })
    };
    app.hold_answers(true);
    is_tagged(" [symptom=hung]\n");
    let _work = container.spin();
    is_tagged(" [symptom=throttled]\n");
}

#[test]
fn a_boot_stalls_when_its_work_ends_however_much_its_probes_use() {
    let container = Container::start("--exec-readiness --progress activity --stall-timeout 6s");
    let work = container.spin();
    eventually("it outlives the stall timeout", || {
        assert_eq!(container.sidecar.verdict("/livez"), "200 warn starting");
        container.sidecar.status()["phase_for_ms"].as_u64() > Some(8000)
    });
    drop(work);
    let costly =
        "exec $0 probe ready --timeout 20s -- sh -c 'for i in $(seq 20000); do :; done; exit 1'";
    eventually("it stalls", || {
        assert_eq!(run(&mut container.shell(costly)).code, 1);
        crate::support::sleep_ms(1000);
        container.sidecar.verdict("/livez") == "503 fail startup_stalled"
    });
    container.liveness_becomes("503 fail startup_stalled", "(next to no CPU or disk I/O)");
}

#[test]
fn a_probe_that_comes_after_a_crash_is_not_blamed_for_it() {
    let app = App::answering(500, "alive");
    let mut container = Container::start(&format!("--live {} --enforce-after 0s", app.url("/")));
    let process = container.app.take();
    let blamed = || container.sidecar.status()["boots"][0]["last_failure"]["message"].to_string();
    eventually("a failure of the running app is kept", || {
        container.sidecar.get("/livez");
        fs::read_to_string(container.log()).unwrap().contains("alive")
    });
    drop(process);
    app.answer(500, "dead");
    for is_removed in [false, true] {
        if is_removed {
            fs::remove_dir(&container.cgroups[2]).unwrap();
        }
        assert_eq!(container.sidecar.verdict("/livez"), "500 fail bad_status");
        assert_has(&blamed(), "alive");
        assert_has(&fs::read_to_string(container.log()).unwrap(), "alive");
    }
}

#[test]
fn a_new_sandbox_is_not_blamed_for_a_crash_that_the_sidecar_saw() {
    for is_blamed in [true, false] {
        let mut container = Container::start("");
        container.app = None;
        eventually("it is down", || container.sidecar.status()["phase"] == "down");
        container.sidecar.post_and_save("/drain?for=1ms");
        if is_blamed {
            container.sidecar.process.signal(Signal::TERM)
        } else {
            container.sidecar.kill()
        }
        container.sidecar.process.0.wait().unwrap();
        let mut serve = serve(&format!("--state-dir {}", container.folder.path().display()));
        let ending =
            Sidecar::spawn(serve.env("POD_IP", "127.0.0.2")).status()["ending"].to_string();
        assert_eq!(ending.contains("sandbox"), is_blamed, "{ending}");
    }
}

#[test]
fn a_heartbeat_from_before_the_hook_counts_and_one_from_before_the_container_does_not() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().display();
    let mut container = Container::start(&format!("--ready file://{path}?max-age=1h"));
    for (script, verdict) in [
        (format!("sleep 0.1; touch {path}; sleep 0.2;"), "200 pass"),
        (String::new(), "503 fail stale"),
    ] {
        crate::support::sleep_ms(200);
        container.start_again(&script);
        assert_eq!(container.sidecar.verdict("/readyz"), verdict);
    }
}
