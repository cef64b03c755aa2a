//! Pods for the tests, as a user would write them before `inject`.

use serde_json::{Value, json};

use crate::support::process::{readylatch, run_with_input};

/// Well over the 6 s that [`probe`] allows.
pub const SLOW_BOOT: u32 = 15;

/// The timeout is long, so that a busy machine causes no failure.
pub fn probe(mut handler: Value) -> Value {
    handler["periodSeconds"] = 2.into();
    handler["timeoutSeconds"] = 3.into();
    handler
}

pub fn get(path: &str) -> Value {
    probe(json!({"httpGet": {"path": path, "port": 8080}}))
}

pub fn exec(command: Value) -> Value {
    probe(json!({"exec": {"command": command}}))
}

pub fn shell(script: &str) -> Value {
    json!(["sh", "-c", script])
}

pub fn container(name: &str, command: &[&str]) -> Value {
    json!({
        "name": name, "image": "readylatch-test-app:1", "command": command,
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    })
}

/// The test app, with HTTP probes. Its containers see each other's processes and have the
/// sidecar's user, so a test can signal any of them without access to the node.
pub fn pod(name: &str, boot_seconds: u32) -> Value {
    let mut app = container("app", &["test-app"]);
    app["env"] = json!([{"name": "BOOT", "value": format!("{boot_seconds}.001")}]);
    app["readinessProbe"] = get("/ready");
    app["livenessProbe"] = get("/live");
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "containers": [app],
            "shareProcessNamespace": true,
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    })
}

/// The app listens while it boots, and gives its progress up to that per cent.
pub fn reporting_pod(name: &str, boot_seconds: u32, up_to: u32) -> Value {
    let mut pod = pod(name, boot_seconds);
    push(&mut app_of(&mut pod)["env"], json!({"name": "REPORT_UP_TO", "value": up_to.to_string()}));
    pod
}

/// Debian's PostgreSQL with a table `t` and no probes. The script runs as PID 1, and starts it.
pub fn postgres(name: &str, script: &str) -> Value {
    let prepare = "initdb --no-sync && echo 'create table t ()' | postgres --single postgres \
        && echo 'host all all all trust' >>$PGDATA/pg_hba.conf \
        && printf '%s\\n' \"listen_addresses='*'\" \"unix_socket_directories='/tmp'\" >>$PGDATA/postgresql.conf";
    let fields = json!({
        "image": "readylatch-test-postgres:1",
        "command": shell(&format!("{prepare} && {script}")),
        "env": [{"name": "PGDATA", "value": "/tmp/data"}, {"name": "PGHOST", "value": "/tmp"}],
        "readinessProbe": null, "livenessProbe": null,
    });
    let mut pod = with(pod(name, 0), fields);
    pod["spec"]["shareProcessNamespace"] = false.into();
    pod
}

/// Debian's httpd, whose health page asks the database, and fails for good after /tmp/break.
pub fn web_replicas(name: &str, count: u32, database: &str) -> Value {
    let script = "mkdir -p /tmp/cgi-bin && cd /tmp && cat >cgi-bin/health <<END\n#!/bin/sh\n\
        [ ! -e /tmp/break ] && psql -h $DB -U postgres -c 'select 1' >&2 || echo HTTP/1.0 500 Down\n\
        printf '\\r\\n'\nEND\nchmod +x cgi-bin/health && exec httpd -f -p 8080";
    let health = get("/cgi-bin/health");
    let fields = json!({
        "image": "readylatch-test-postgres:1", "command": shell(script),
        "env": [{"name": "DB", "value": database}],
        "readinessProbe": health, "livenessProbe": health,
    });
    let mut deployment = deployment(with(pod(name, 0), fields));
    deployment["spec"]["replicas"] = count.into();
    deployment
}

/// `Shop.java` on Debian's JVM, as PID 1.
pub fn jvm(name: &str) -> Value {
    let mut startup = get("/ready");
    startup["failureThreshold"] = 100.into();
    let fields = json!({
        "image": "readylatch-test-jvm:1",
        "command": ["java", "-XX:TieredStopAtLevel=1", "-cp", "/shop", "Shop"],
        "startupProbe": startup,
    });
    let mut pod = with(pod(name, 0), fields);
    pod["spec"]["shareProcessNamespace"] = false.into();
    pod
}

/// The list that inject puts the sidecar in. `READYLATCH_LAYOUT` reaches every inject that we run.
pub fn sidecar_list() -> &'static str {
    let is_classic = std::env::var("READYLATCH_LAYOUT").is_ok_and(|layout| layout == "classic");
    if is_classic { "containers" } else { "initContainers" }
}

pub fn has_sidecar(pod: &Value) -> bool {
    pod["spec"][sidecar_list()][0]["name"] == "readylatch"
}

pub fn sidecar_of(pod: &mut Value) -> &mut Value {
    named("readylatch", &mut pod["spec"][sidecar_list()])
}

pub fn app_of(pod: &mut Value) -> &mut Value {
    named("app", &mut pod["spec"]["containers"])
}

fn named<'a>(name: &str, containers: &'a mut Value) -> &'a mut Value {
    containers.as_array_mut().unwrap().iter_mut().find(|it| it["name"] == name).unwrap()
}

/// With these fields of the app's container replaced.
pub fn with(mut pod: Value, fields: Value) -> Value {
    app_of(&mut pod).as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    pod
}

/// With a volume at /data, which outlasts a restart of the app.
pub fn with_data(mut pod: Value) -> Value {
    pod["spec"]["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    with(pod, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}))
}

pub fn push(list: &mut Value, item: Value) {
    list.as_array_mut().unwrap().push(item);
}

pub fn workload(api_version: &str, kind: &str, mut pod: Value) -> Value {
    let metadata = pod["metadata"].take();
    let template = json!({"metadata": {"labels": metadata["labels"]}, "spec": pod["spec"]});
    let mut spec = json!({"template": template});
    if kind == "StatefulSet" {
        spec["serviceName"] = metadata["name"].clone();
    }
    if kind != "Job" {
        spec["selector"] = json!({"matchLabels": metadata["labels"]});
    }
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn with_setting(name: &str, value: &str, mut workload: Value) -> Value {
    workload["spec"]["template"]["metadata"]["annotations"][format!("readylatch/{name}")] =
        value.into();
    workload
}

pub fn deployment(pod: Value) -> Value {
    workload("apps/v1", "Deployment", pod)
}

#[track_caller]
pub fn rewritten(command: &str, manifest: &Value) -> Value {
    let ran = run_with_input(&mut readylatch(command), manifest.to_string().as_bytes());
    serde_json::from_str(&ran.ok()).unwrap()
}

#[track_caller]
pub fn injected(flags: &str, manifest: Value) -> Value {
    rewritten(&format!("inject --strict {flags}"), &manifest)
}
