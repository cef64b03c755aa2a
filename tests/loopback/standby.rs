//! The resident has the sidecar's port served while the sidecar is down.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has, eventually, http,
    process::{is_running, processes_in, readylatch, run, state_of, status_of},
    sidecar::{Sidecar, serve},
    sleep_ms,
};

/// The folder is the state folder. Each container's hook works in a folder of its own below it.
struct Pod {
    folder: TempDir,
    address: SocketAddr,
    config: String,
}

fn get(app: &App) -> Value {
    json!([{"httpGet": {"port": app.address.port()}}])
}

impl Pod {
    fn new(containers: Value) -> Self {
        // No other test listens on this address, so the port stays free while the sidecar is down.
        let address =
            ([127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)], 7311).into();
        let config = json!({"version": 1, "containers": containers}).to_string();
        Self { folder: tempfile::tempdir().unwrap(), address, config }
    }

    fn start_sidecar(&self, flags: &str) -> Sidecar {
        let mut serve = serve(&format!("--listen {} {flags} --state-dir", self.address));
        Sidecar::spawn(serve.arg(self.folder.path()).env("READYLATCH_CONFIG_INLINE", &self.config))
    }

    fn run_hook(&self, container: &str) {
        let own = self.folder.path().join(container);
        fs::create_dir_all(&own).unwrap();
        let mut hook = readylatch(&format!("poststart --container {container} --state-dir"));
        run(hook.arg(self.folder.path()).current_dir(own)).ok();
    }

    /// With a resident in each of these containers, and all of that on disk.
    fn start(&self, flags: &str, containers: &[&str]) -> Sidecar {
        let sidecar = self.start_sidecar(flags);
        for name in containers {
            self.run_hook(name);
            self.joins(&sidecar, name);
            sidecar.get(&format!("/readyz?container={name}"));
            sidecar.post_and_save(&format!("/resume?container={name}"));
        }
        sidecar
    }

    fn joins(&self, sidecar: &Sidecar, container: &str) {
        eventually("the resident joins", || {
            let status = sidecar.get(&format!("/status?container={container}")).json();
            status["containers"][0]["resident_connected"] == true
        });
    }

    fn processes(&self, container: &str) -> Vec<Pid> {
        processes_in(&self.folder.path().join(container)).into_iter().map(|it| it.0).collect()
    }

    /// Waits until it is the container's only process.
    fn resident(&self, container: &str) -> Pid {
        eventually("one process is left", || self.processes(container).len() == 1);
        self.processes(container)[0]
    }

    fn verdict(&self, target: &str) -> String {
        http::request(self.address, &format!("GET {target}"), http::AS_KUBELET).unwrap().verdict()
    }

    fn is_served_by_a_standby(&self) {
        eventually("a standby serves the port", || {
            http::request(self.address, "GET /ping", "").is_ok_and(|answer| answer.code == 503)
        });
    }

    fn stays_closed(&self) {
        eventually("the port is closed", || TcpStream::connect(self.address).is_err());
        sleep_ms(1500);
        assert!(TcpStream::connect(self.address).is_err());
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        for entry in fs::read_dir(&self.folder).unwrap().flatten() {
            for (pid, _) in processes_in(&entry.path()) {
                kill_process(pid, Signal::KILL).ok();
            }
        }
    }
}

#[test]
fn a_healthy_app_passes_and_a_hung_one_fails_by_http_and_by_grpc() {
    let app = App::answering(200, "");
    let pod = Pod::new(json!({"app": {"liveness": get(&app), "livenessFailureThreshold": 1}}));
    drop(pod.start("--detail cause", &["app"]));
    pod.is_served_by_a_standby();
    let by_grpc =
        || run(&mut readylatch(&format!("check --timeout 20s grpc://{}/livez", pod.address)));
    assert_eq!((pod.verdict("/livez"), by_grpc().code), ("200 pass".into(), 0));

    app.answer(500, "private");
    eventually("it fails", || pod.verdict("/livez") == "500 fail bad_status");
    let said = by_grpc().out + &http::request(pod.address, "GET /livez", "").unwrap().body;
    assert_eq!((said.matches("answered 500").count() > 1, said.contains("private")), (true, false));
    // The new sidecar learns why the app was restarted.
    pod.run_hook("app");
    app.answer(200, "");
    eventually("the next run passes", || pod.verdict("/livez") == "200 pass");
    assert_has(&pod.start_sidecar("").run("status").ok(), "ago: liveness failed");
}

#[test]
fn each_new_sidecar_gets_the_port_back_with_no_probe_lost_and_the_resident_joins_it() {
    let app = App::answering(200, "");
    let pod = Pod::new(json!({"app": {"liveness": get(&app)}}));
    let mut sidecar = pod.start("", &["app"]);
    let resident = pod.resident("app");
    for _ in 0..3 {
        drop(sidecar);
        pod.is_served_by_a_standby();
        let is_done = AtomicBool::new(false);
        sidecar = thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..50_000).take_while(|_| !is_done.load(SeqCst)) {
                    assert_eq!(pod.verdict("/livez"), "200 pass");
                }
            });
            let sidecar = pod.start_sidecar("");
            pod.joins(&sidecar, "app");
            assert_eq!(pod.resident("app"), resident);
            is_done.store(true, SeqCst);
            sidecar
        });
        assert_has(&sidecar.log(), "has given it back");
    }
}

#[test]
fn an_app_that_restarts_while_the_sidecar_is_down_has_its_boot_protected() {
    let app = App::answering(200, "");
    let pod = Pod::new(json!({"app": {"liveness": get(&app)}}));
    drop(pod.start("", &["app"]));
    pod.is_served_by_a_standby();
    pod.processes("app").into_iter().for_each(|pid| kill_process(pid, Signal::KILL).unwrap());
    eventually("the container has ended", || pod.processes("app").is_empty());
    app.answer(500, "");
    pod.run_hook("app");
    pod.is_served_by_a_standby();
    assert_eq!(pod.verdict("/livez"), "200 warn starting");
    app.answer(200, "");
    eventually("it latches", || pod.verdict("/livez") == "200 pass");
}

#[test]
fn one_standby_answers_for_all_containers_and_runs_the_commands_of_its_own_alone() {
    let app = App::answering(200, "");
    let command = json!([{"exec": {"command": ["test", "!", "-e", "broken"]}}]);
    let pod = Pod::new(json!({
        "db": {"liveness": command},
        "queue": {"liveness": command, "standby": false},
        "web": {"liveness": get(&app), "standby": false},
    }));
    let sidecar = pod.start("", &["db", "queue"]);
    assert_eq!(sidecar.verdict("/readyz?container=web"), "200 pass");
    sidecar.post_and_save("/resume?container=web");
    drop(sidecar);
    pod.is_served_by_a_standby();
    let verdicts =
        || ["db", "queue", "web"].map(|name| pod.verdict(&format!("/livez?container={name}")));
    assert_eq!(verdicts(), ["200 pass", "200 warn sidecar_error", "200 pass"]);
    app.answer(500, "");
    fs::write(pod.folder.path().join("db/broken"), "").unwrap();
    let failing = ["503 fail exec_failed", "200 warn sidecar_error", "500 fail bad_status"];
    eventually("two of them fail", || verdicts() == failing);
}

#[test]
fn nothing_stands_in_if_that_is_turned_off_or_no_resident_has_ever_joined() {
    let pod = Pod::new(json!({"app": {"standby": false}}));
    let sidecar = pod.start_sidecar("");
    pod.run_hook("app");
    assert_eq!(
        (pod.processes("app"), sidecar.status()["resident_connected"].is_null()),
        (vec![], true)
    );

    let pod = Pod::new(json!({"app": {}}));
    drop(pod.start_sidecar(""));
    pod.run_hook("app");
    pod.resident("app");
    pod.stays_closed();
    pod.joins(&pod.start_sidecar(""), "app");
    pod.is_served_by_a_standby();
}

#[test]
fn a_resident_that_is_killed_or_stopped_costs_only_the_standby() {
    for signal in [Signal::KILL, Signal::STOP] {
        let app = App::answering(200, "");
        let pod = Pod::new(json!({"app": {"liveness": get(&app), "maxHold": "1ms"}}));
        let sidecar = pod.start("", &["app"]);
        let resident = pod.resident("app");
        kill_process(resident, signal).unwrap();
        eventually("it has had the signal", || {
            !is_running(resident) || state_of(resident) == Some('T')
        });
        assert_eq!(sidecar.verdict("/livez"), "200 pass");
        drop(sidecar);
        pod.stays_closed();
        let sidecar = pod.start_sidecar("");
        assert_eq!(sidecar.verdict("/livez"), "200 pass");
        assert_has(
            &sidecar.run("status").ok(),
            "resident: not connected, so nothing would stand in",
        );
        kill_process(resident, Signal::KILL).ok();
    }
}

#[test]
fn the_resident_is_a_sibling_of_the_hook_and_holds_no_folder_of_the_apps() {
    let pod = Pod::new(json!({"app": {}}));
    let _sidecar = pod.start("", &["app"]);
    let resident = pod.resident("app").as_raw_pid();
    assert_eq!(status_of(resident as u32, "PPid"), u64::from(std::process::id()));
    assert_eq!(fs::read_link(format!("/proc/{resident}/cwd")).unwrap(), pod.folder.path());
}

#[test]
fn only_a_resident_that_runs_commands_outlasts_a_signal() {
    let command = json!([{"exec": {"command": ["sh", "-c", "pwd >here"]}}]);
    let pod = Pod::new(json!({"idle": {}, "runs": {"readiness": command}}));
    let sidecar = pod.start("", &["idle", "runs"]);
    assert!(pod.folder.path().join("runs/here").exists());
    let [idle, runs] = ["idle", "runs"].map(|it| pod.resident(it));
    for signal in [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1] {
        kill_process(runs, signal).unwrap();
    }
    kill_process(idle, Signal::TERM).unwrap();
    eventually("the idle one has left", || !is_running(idle));
    assert_eq!(sidecar.verdict("/readyz?container=runs"), "200 pass");
    assert!(is_running(runs));
}

#[test]
fn a_standby_whose_socket_is_wiped_makes_way_for_one_that_can_give_the_port_back() {
    let pod = Pod::new(json!({"app": {}}));
    drop(pod.start("", &["app"]));
    pod.is_served_by_a_standby();
    fs::remove_dir_all(pod.folder.path().join("markers")).unwrap();
    eventually("there is a new socket", || pod.folder.path().join("markers/@app").exists());
    assert_has(&pod.start_sidecar("").log(), "has given it back");
}
