//! A cluster made of files, behind the stand-in `kubectl`. Its sidecars are real.

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    in_project,
    process::{Ran, binary, run},
    sidecar::{Sidecar, serve},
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
