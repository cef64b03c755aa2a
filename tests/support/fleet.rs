//! A cluster made of files, behind the stand-in `kubectl`. Its sidecars are real.

use std::{fs, future, os::unix::net::UnixListener, path::PathBuf, process::Command, thread};

use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    block_on, in_project,
    process::{Ran, binary, run},
    sidecar::{Sidecar, serve},
    wall_clock,
};

pub struct Fleet {
    folder: TempDir,
    pods: Vec<Value>,
}

/// A ready pod of the Deployment that its name begins with, as in `shop-1`.
pub fn pod(name: &str) -> Value {
    let owner = format!("{}-5d9c", name.rsplit_once('-').unwrap().0);
    json!({
        "kind": "Pod",
        "metadata": {
            "namespace": "prod", "name": name, "labels": {"pod-template-hash": "5d9c"},
            "ownerReferences": [{"kind": "ReplicaSet", "name": owner, "controller": true}],
        },
        "spec": {"initContainers": [{"name": "readylatch"}], "containers": [{"name": "app"}]},
        "status": {
            "phase": "Running", "conditions": [{"type": "Ready", "status": "True"}],
            "initContainerStatuses": [{"name": "readylatch", "state": {"running": {}}}],
            "containerStatuses": [{"name": "app", "restartCount": 0}],
        },
    })
}

/// As the kubelet reports one whose app has run since long ago.
pub fn running_pod(name: &str, is_ready: bool) -> Value {
    let mut pod = pod(name);
    let app = &mut pod["status"]["containerStatuses"][0];
    app["state"] = json!({"running": {"startedAt": "2020-01-01T00:00:00Z"}});
    app["ready"] = is_ready.into();
    pod
}

/// The report of a Deployment whose liveness has restarted it so many times, each time in another pod.
pub fn report(name: &str, restarts: usize) -> Value {
    let now = humantime::format_rfc3339_seconds(wall_clock()).to_string();
    let message = "liveness failed 3 times in a row: GET http://10.0.3.7:8080/live timed out";
    let restarts = Vec::from_iter((0..restarts).map(|n| {
        json!({"pod": format!("{name}-{n}"), "container": "app", "firstAt": now, "at": now, "count": 1, "cause": "liveness", "exitCode": 137, "message": message})
    }));
    json!({
        "apiVersion": "readylatch.internal/v1", "kind": "ProbeReport",
        "metadata": {"name": format!("deployment-{name}")},
        "spec": {"workload": format!("deployment/{name}")}, "status": {"restarts": restarts},
    })
}

pub fn pod_without_sidecar(name: &str) -> Value {
    let mut pod = pod(name);
    pod["spec"]["initContainers"] = json!([]);
    pod
}

impl Fleet {
    pub fn with_shop() -> Self {
        let fleet = Self { folder: tempfile::tempdir().unwrap(), pods: Vec::new() };
        let spec = json!({"selector": {"matchLabels": {"app": "shop"}}});
        let shop = json!({"kind": "Deployment", "metadata": {"name": "shop"}, "spec": spec});
        fleet.write("get-deploy-shop.json", shop);
        fleet.write("get-pods.json", json!({"items": []}));
        fleet.write("get-namespace.json", json!({"metadata": {"name": "prod"}}));
        fleet.write("auth-whoami.json", json!({"status": {"userInfo": {"username": "alice"}}}));
        fleet
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl ToString) {
        fs::write(self.path(name), text.to_string()).unwrap();
    }

    pub fn add(&mut self, pod: Value) {
        self.write(&format!("get-pod-{}.json", pod["metadata"]["name"].as_str().unwrap()), &pod);
        self.pods.push(pod);
        self.write("get-pods.json", json!({"items": self.pods}));
    }

    /// Adds a pod, and starts its sidecar.
    pub fn start(&mut self, name: &str, flags: &str) -> Sidecar {
        self.start_with(name, &mut serve(flags))
    }

    pub fn start_with(&mut self, name: &str, serve: &mut Command) -> Sidecar {
        self.start_as(pod(name), serve)
    }

    pub fn start_as(&mut self, pod: Value, serve: &mut Command) -> Sidecar {
        let folder = self.path(pod["metadata"]["name"].as_str().unwrap());
        self.add(pod);
        fs::create_dir(&folder).unwrap();
        Sidecar::spawn(serve.arg("--state-dir").arg(folder))
    }

    /// Lets `kubectl proxy` work. A pod's log is the file `POD.log`, or else `every.log`. Any other answer is the file
    /// with the last part of its path and `.api`.
    pub fn serve_api(&self, may_exec: bool) {
        self.write("selfsubjectaccessreviews.api", json!({"status": {"allowed": may_exec}}));
        let (listener, folder) = (UnixListener::bind(self.path("api")).unwrap(), self.path(""));
        listener.set_nonblocking(true).unwrap();
        let answer = move |request: Request<Incoming>| {
            let read = |name: String| fs::read_to_string(folder.join(name));
            let text = match Vec::from_iter(request.uri().path().rsplit('/'))[..] {
                ["log", pod, ..] => {
                    read(format!("{pod}.log")).or_else(|_| read("every.log".into()))
                }
                ref parts => read(format!("{}.api", parts[0])),
            };
            let response = Response::builder().status(if text.is_ok() { 200 } else { 404 });
            future::ready(response.body(text.unwrap_or_default()))
        };
        thread::spawn(move || {
            block_on(async {
                let listener = tokio::net::UnixListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    let (stream, service) = (TokioIo::new(stream), service_fn(answer.clone()));
                    tokio::spawn(http1::Builder::new().serve_connection(stream, service));
                }
            })
        });
    }

    /// A program that finds the stand-in as `kubectl`.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let path = format!("{}:{}", in_project("tests/support"), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.env("PATH", path).env("CLUSTER", self.folder.path()).env("READYLATCH", binary());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(binary());
        command.args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments))
    }

    /// The arguments of each call of kubectl so far.
    pub fn calls(&self) -> String {
        fs::read_to_string(self.path("calls")).unwrap_or_default()
    }
}

/// A table's cells, by row. A reason has no two spaces in a row.
pub fn cells(table: &str) -> Vec<Vec<&str>> {
    let row = |line| str::split(line, "  ").map(str::trim).filter(|it| !it.is_empty()).collect();
    table.lines().map(row).collect()
}

/// The column with that heading, less the heading.
#[track_caller]
pub fn column<'a>(table: &'a str, heading: &str) -> Vec<&'a str> {
    let rows = cells(table);
    let index = rows[0].iter().position(|it| *it == heading).expect(table);
    rows[1..].iter().map(|row| row.get(index).copied().unwrap_or_default()).collect()
}
