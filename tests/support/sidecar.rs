//! The real binary, serving on loopback.

use std::{net::SocketAddr, path::Path, process::Command};

use serde_json::Value;
use tempfile::NamedTempFile;

use super::{
    app::App,
    eventually,
    http::{self, Answer},
    process::{Ran, Running, answered, readylatch, run},
};

pub struct Sidecar {
    pub address: SocketAddr,
    pub process: Running,
    log: NamedTempFile,
}

/// `serve` on any free port. Results are not reused, a busy machine causes no timeout, and no
/// standby outlives the test, unless the flags say otherwise.
pub fn serve(flags: &str) -> Command {
    with_test_defaults(readylatch(&format!("serve {flags}")))
}

pub fn with_test_defaults(mut command: Command) -> Command {
    command.envs([
        ("READYLATCH_LISTEN", "127.0.0.1:0"),
        ("READYLATCH_REUSE_FOR", "0s"),
        ("READYLATCH_TIMEOUT", "20s"),
        ("READYLATCH_STANDBY", "false"),
    ]);
    command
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
            let text = std::fs::read_to_string(&log).unwrap();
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

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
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
