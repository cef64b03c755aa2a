//! Plays the stories of tests/stories on the node, and records what the API server says of them.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    thread::{self, JoinHandle},
    time::UNIX_EPOCH,
};

use json_patch::merge;
use serde_json::{Value, json};

use crate::{
    manifest::{app_of, container, injected, pod, push, shell, with, with_data, workload},
    namespace::Namespace,
    support::{
        in_project,
        process::{Running, run},
        sleep_ms, wall_clock,
    },
};

/// `say` sets the answers to liveness and to readiness, and `first` is true in the container's first run.
/// On SIGTERM the app exits with `$code`. A shell runs a trap only between commands, hence `nap`.
const PRELUDE: &str = r#"run=$(ls /data | wc -l); touch /data/$run
first() { [ $run = 0 ]; }
say() { [ -z "$server" ] || { kill -9 $server; wait $server; } 2>&-; test-app answer $1 ${2:-$1} & server=$!; }
hang() { kill -STOP $server; }
nap() { sleep $1 & wait $!; }
trap 'exit ${code:-143}' TERM"#;
/// Two cores carry this many, with their twins.
const AT_ONCE: usize = 16;
/// These differ from one machine to the next or are long, and the controller reads none of them.
const LEFT_OUT: &str = "managedFields resourceVersion tolerations securityContext volumeMounts \
    imageID user allocatedResources hostIP hostIPs podIP podIPs lastProbeTime source \
    reportingComponent reportingInstance eventTime kubectl.kubernetes.io/last-applied-configuration";

type Story<'a> = (&'a String, &'a Value);

#[test]
#[ignore = "needs the throwaway node"]
fn record() {
    let text = fs::read_to_string(in_project("tests/stories/stories.yaml")).unwrap();
    let stories: serde_json::Map<String, Value> = serde_saphyr::from_str(&text).unwrap();
    let only = std::env::var("STORIES").ok();
    let mut groups = BTreeMap::<_, Vec<Story>>::new();
    for story @ (name, fields) in &stories {
        if only.as_ref().is_none_or(|only| only.split(' ').any(|it| it == name)) {
            groups.entry(fields["disturbs"].as_str()).or_default().push(story);
        }
    }
    for (disturbance, stories) in groups {
        stories.chunks(AT_ONCE).for_each(|stories| play(stories, disturbance));
    }
}

fn play(stories: &[Story], disturbance: Option<&str>) {
    let native = Namespace::with_the_node_to_itself();
    let sides = [("native", &native), ("injected", &native.another())];
    let watches = sides.map(|(_, side)| ["pods", "events"].map(|kind| watch(side, kind)));
    thread::scope(|scope| {
        for (label, side) in sides {
            side.kubectl(&format!("label ns {} pod-security.kubernetes.io/enforce-", side.name));
            for (name, story) in stories.iter().filter(|(_, story)| is_played(story, label)) {
                let flags = story["inject"].as_str().unwrap_or_default();
                let manifest = manifest(name, story);
                side.apply(if label == "native" { manifest } else { injected(flags, manifest) });
                if let Some(command) = story["then"].as_str() {
                    scope.spawn(move || act(side, name, command));
                }
            }
        }
        sleep_ms(25_000);
        disturbance.inspect(|it| drop(run(Command::new("sh").args(["-c", it])).ok()));
        // The kubelet measures a volume once a minute, and a CronJob waits for the next full one. After a reboot,
        // the kubelet takes nearly as long to report again.
        let is_long =
            disturbance.is_some() || stories.iter().any(|(_, story)| story["ends"] == true);
        sleep_ms(if is_long { 100_000 } else { 55_000 });
    });
    for ((label, side), watches) in sides.into_iter().zip(watches) {
        let workloads = side.items("deployments,statefulsets,daemonsets,jobs,cronjobs,pods");
        let mut updates = Vec::from_iter(watches.into_iter().flat_map(|(process, reader)| {
            drop(process);
            reader.join().unwrap()
        }));
        updates.sort_by_key(|(at, _)| *at);
        for (name, _) in stories.iter().filter(|(_, story)| is_played(story, label)) {
            let workload = workloads.iter().find(|it| it["metadata"]["name"] == **name).unwrap();
            let path = in_project(&format!("tests/stories/recorded/{name}.{label}.jsonl"));
            fs::write(path, recording(workload, &updates).replace(&side.name, "shop")).unwrap();
        }
    }
}

fn is_played(story: &Value, label: &str) -> bool {
    label == "native" || story.get("with_sidecar") != Some(&Value::Null)
}

fn manifest(name: &str, story: &Value) -> Value {
    let change =
        |target: &mut Value, field| story.get(field).into_iter().for_each(|it| merge(target, it));
    let script = format!("{PRELUDE}\n{}\nnap 1d", story["script"].as_str().unwrap_or_default());
    let mut pod = with_data(with(pod(name, 0), json!({"command": shell(&script), "env": []})));
    pod["spec"]["shareProcessNamespace"] = false.into();
    pod["spec"]["terminationGracePeriodSeconds"] = 3.into();
    change(app_of(&mut pod), "app");
    change(&mut pod["spec"], "pod");
    change(&mut pod["metadata"]["labels"], "labels");
    if story.get("neighbour").is_some() {
        let mut neighbour = container("neighbour", &[]);
        change(&mut neighbour, "neighbour");
        push(&mut pod["spec"]["containers"], neighbour);
    }
    let mut manifest = match story["kind"].as_str().unwrap_or("Deployment") {
        "Pod" => pod,
        "Job" => workload("batch/v1", "Job", pod),
        "CronJob" => {
            let mut job = workload("batch/v1", "Job", pod);
            job["spec"] = json!({"jobTemplate": {"spec": job["spec"]}});
            job["kind"] = "CronJob".into();
            job
        }
        kind => workload("apps/v1", kind, pod),
    };
    change(&mut manifest["spec"], "spec");
    manifest
}

fn act(side: &Namespace, name: &str, command: &str) {
    let pod = || side.pods(&format!("app={name}")).pop().unwrap_or_default();
    let app = || pod()["status"]["containerStatuses"][0].clone();
    side.until(&format!("{name} is ready"), || app()["ready"] == true);
    sleep_ms(2000);
    let script = format!(r#"kubectl() {{ command kubectl -n {} "$@"; }}; {command}"#, side.name);
    run(Command::new("sh")
        .args(["-c", &script])
        .env("NAME", name)
        .env("POD", pod()["metadata"]["name"].as_str().unwrap())
        .env(
            "CONTAINER",
            app()["containerID"].as_str().unwrap().trim_start_matches("containerd://"),
        ))
    .ok();
}

fn now_ms() -> u64 {
    wall_clock().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

/// Once the process has ended, the thread gives each update with its time.
fn watch(side: &Namespace, kind: &str) -> (Running, JoinHandle<Vec<(u64, Value)>>) {
    let mut get =
        side.command(&format!("get --raw /api/v1/namespaces/{}/{kind}?watch=1", side.name));
    let mut process = Running::start(get.stdout(Stdio::piped()));
    let lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
    let updates = lines.map_while(|line| Some((now_ms(), serde_json::from_str(&line.ok()?).ok()?)));
    (process, thread::spawn(|| updates.collect()))
}

/// A line has the time, an object's name, and a JSON patch to its previous state or else null if it has been
/// deleted. The last line has the workload, as it was at the end.
fn recording(workload: &Value, updates: &[(u64, Value)]) -> String {
    let (mut objects, mut lines) = (BTreeMap::<&str, Value>::new(), String::new());
    for (at, update) in updates {
        let object = &update["object"];
        let subject = object["involvedObject"]["name"].as_str();
        if object["metadata"]["labels"]["app"] == workload["metadata"]["name"]
            || subject.is_some_and(|it| objects.contains_key(it))
        {
            let (name, object) = (object["metadata"]["name"].as_str().unwrap(), trimmed(object));
            let before = objects.insert(name, object.clone()).unwrap_or_default();
            let patch = (update["type"] != "DELETED").then(|| json_patch::diff(&before, &object));
            lines += &format!("{}\n", json!([at, name, patch]));
        }
    }
    format!("{lines}{}\n", json!([now_ms(), "", trimmed(workload)]))
}

fn trimmed(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(trimmed).collect(),
        Value::Object(fields) => {
            // A container's status names its image with a registry.
            let is_status = fields.contains_key("restartCount");
            let is_left_out = |key: &str| {
                LEFT_OUT.split_whitespace().any(|it| it == key) || (is_status && key == "image")
            };
            let kept = fields.iter().filter(|(key, _)| !is_left_out(key));
            kept.map(|(key, value)| (key.clone(), trimmed(value))).collect()
        }
        Value::String(text) if text.starts_with(PRELUDE) => text[PRELUDE.len()..].trim().into(),
        Value::String(id) if id.starts_with("containerd://") => id[id.len() - 8..].into(),
        other => other.clone(),
    }
}
