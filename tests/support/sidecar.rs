//! The real binary, serving on loopback.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{
    app::App,
    eventually,
    http::{self, Answer},
    process::{Ran, Running, answered, is_running, readylatch, run, status_of},
};

pub struct Sidecar {
    pub address: SocketAddr,
    pub process: Running,
    log: NamedTempFile,
}

/// `serve` as it is shipped: supervised, with results that are reused, and with a standby.
pub fn serve(flags: &str) -> Command {
    let mut command = with_test_defaults(readylatch(&format!("serve {flags}")));
    command.env("READYLATCH_SUPERVISE", "true");
    command
}

/// It takes any free port, and a busy machine causes no timeout, unless the flags say otherwise.
pub fn with_test_defaults(mut command: Command) -> Command {
    command.envs([("READYLATCH_LISTEN", "127.0.0.1:0"), ("READYLATCH_TIMEOUT", "20s")]);
    command
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Sidecar {
    pub fn start(flags: &str) -> Self {
        Self::spawn(&mut serve(flags))
    }

    pub fn with_state(folder: &Path, flags: &str) -> Self {
        Self::spawn(serve(flags).arg("--state-dir").arg(folder))
    }

    pub fn with_config(config: &str, flags: &str) -> Self {
        Self::spawn(serve(flags).env("READYLATCH_CONFIG_INLINE", config))
    }

    /// With one readiness check, written as in the config file.
    pub fn with_check(check: &Value) -> Self {
        Self::with_config(
            &format!("{{version: 1, containers: {{app: {{readiness: [{check}]}}}}}}"),
            "",
        )
    }

    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut process = Running::start(command.stderr(log.reopen().unwrap()));
        let pattern = regex_lite::Regex::new(r#"address(?:=|":")(\S+?:\d+)[ "]"#).unwrap();
        let mut address = None;
        eventually("the sidecar listens", || {
            let has_exited = process.0.try_wait().unwrap().is_some();
            let text = fs::read_to_string(&log).unwrap();
            assert!(!has_exited, "the sidecar exited: {text}");
            address = pattern.captures(&text).map(|found| found[1].parse::<SocketAddr>().unwrap());
            address.is_some()
        });
        let mut address = address.unwrap();
        if address.ip().is_unspecified() {
            address.set_ip([127, 0, 0, 1].into());
        }
        let sidecar = Self { address, process, log };
        assert_eq!(sidecar.get("/ping").code, 200);
        sidecar
    }

    pub fn get(&self, target: &str) -> Answer {
        self.request(&format!("GET {target}"), http::AS_KUBELET)
    }

    pub fn post(&self, target: &str) -> Answer {
        self.request(&format!("POST {target}"), "")
    }

    pub fn request(&self, method_and_target: &str, headers: &str) -> Answer {
        http::request(self.address, method_and_target, headers).unwrap()
    }

    pub fn verdict(&self, target: &str) -> String {
        self.get(target).verdict()
    }

    /// The first container's part of `/status`.
    pub fn status(&self) -> Value {
        self.get("/status").json()["containers"][0].take()
    }

    pub fn is_latched(&self) -> bool {
        self.status()["latched"] == true
    }

    /// A command that talks to this sidecar.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = readylatch(arguments);
        command.env("READYLATCH_ADDR", self.address.to_string());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments))
    }

    pub fn probe(&self, arguments: &str) -> Ran {
        answered(|| self.run(&format!("probe --timeout 20s {arguments}")))
    }

    /// A call is answered after half a second whether or not it is on disk, so this repeats it until it is.
    pub fn post_and_save(&self, target: &str) {
        eventually("it is saved", || self.post(target).json()["saved"] == true);
    }

    /// The process that serves.
    pub fn worker(&self) -> Pid {
        self.process.child().unwrap_or(Pid::from_child(&self.process.0))
    }

    /// A number in the worker's /proc/PID/status.
    pub fn worker_status(&self, field: &str) -> u64 {
        status_of(self.worker().as_raw_pid().unsigned_abs(), field)
    }

    /// What the worker has open, by the number of each descriptor.
    pub fn descriptors(&self) -> BTreeMap<u64, PathBuf> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.worker())).unwrap().flatten();
        entries
            .filter_map(|it| {
                Some((it.file_name().to_str()?.parse().ok()?, fs::read_link(it.path()).ok()?))
            })
            .collect()
    }

    /// Kills both processes, as the runtime does with a container, and returns once their sockets are closed.
    pub fn kill(&self) {
        let parent = Pid::from_child(&self.process.0);
        // A parent that has been reaped has no ID any more, and one that is stopped starts no further worker.
        if waitid(
            WaitId::Pid(parent),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT,
        )
        .is_err()
        {
            return;
        }
        self.process.signal(Signal::STOP);
        let both = [self.worker(), parent];
        both.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
        let has_gone = |pid: &Pid| {
            fs::read_dir(format!("/proc/{pid}/task"))
                .map_or(true, |it| it.count() <= 1 && !is_running(*pid))
        };
        eventually("both have gone", || both.iter().all(has_gone));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

/// An app that has been ready, and now fails both of its probes.
pub fn broken(start: impl Fn(&str) -> Sidecar, flags: &str) -> (App, Sidecar) {
    let app = App::answering(200, "");
    let sidecar = start(&format!("--ready {0} --live {0} {flags}", app.url("/")));
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    app.answer(500, "no connection to the database");
    (app, sidecar)
}
