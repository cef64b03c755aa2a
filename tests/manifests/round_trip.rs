//! Random pods, written in random YAML styles, and read back by another YAML reader than ours.

use fastrand::Rng;
use serde_json::{Map, json};

use super::*;
use crate::support::scale;

const FLAGS: [&str; 9] = [
    "--exec-probes resident --startup-deadline 1h",
    "--on-kill [\"a\",\"--\"] --depends-on tcp://db:1 --observe",
    "--containers c0 --live file:///readylatch/a?max-age=1s --startup tcp://:1 --ready grpc://:1",
    "",
    "--layout classic",
    "--style exec",
    "--style grpc --startup-deadline 1h",
    "--probes live --port 9000",
    "--progress http://:1/p --stall-timeout 1m --containers c0",
];

#[test]
fn any_pod_in_any_style_is_injected_alike_keeps_its_comments_and_comes_back() {
    for seed in 0..scale("ROUND_TRIP_SEEDS", FLAGS.len()) {
        let mut random = Rng::with_seed(seed as u64);
        let inject = format!("inject {}", FLAGS[seed % FLAGS.len()]);
        let pods: Vec<Value> = (0..50).map(|_| random_pod(&mut random)).collect();
        let text = String::from_iter(
            pods.iter().map(|pod| format!("---{}\n", written(pod, 0, &mut random))),
        );
        let read = |text: &str| serde_saphyr::from_multiple::<Value>(text).unwrap();
        assert_eq!(read(&text), pods, "the test's own writer, seed {seed}");

        let once = ran(&inject, &text).ok();
        let from_json = rewritten(&inject, &json!({"kind": "List", "items": pods}));
        assert_eq!(json!(read(&once)), from_json["items"], "seed {seed}");
        assert!(once != text);
        assert_eq!(ran(&format!("{inject} --diff"), &once).ok(), "", "seed {seed}");
        let back = ran("eject", &once).ok();
        assert_eq!(read(&back), pods, "seed {seed}");
        assert_eq!(back.matches("# note").count(), text.matches("# note").count(), "seed {seed}");
    }
}

/// Some of these fields, each with one of its values, in any order.
fn some_of(random: &mut Rng, fields: &[(&str, &[&str])]) -> Map<String, Value> {
    let mut fields = fields.to_vec();
    random.shuffle(&mut fields);
    fields.retain(|_| random.bool());
    let choose =
        |(key, values): (&str, &[&str])| (key.into(), yaml(random.choice(values).unwrap()));
    fields.into_iter().map(choose).collect()
}

fn random_pod(random: &mut Rng) -> Value {
    let probes = &[
        "null",
        "httpGet: {path: '/a$(B)?c=\"#', port: web, httpHeaders: [{name: 'on', value: '010'}]}",
        "{httpGet: {port: 80, scheme: HTTPS}, timeoutSeconds: 4, next: {}}",
        "{periodSeconds: 3, tcpSocket: {port: 80}, timeoutSeconds: 0}",
        "{grpc: {port: 80, service: ''}, exec: null}",
        "exec: {command: [sh, -c, \"a\\n  b: é\\n\", --]}",
        "httpGet: {port: 80, host: db}",
    ][..];
    let hooks = &[
        "null",
        "{}",
        "postStart: null",
        "preStop: {sleep: {seconds: 1}}",
        "{preStop: {httpGet: {port: web}}, postStart: {httpGet: {port: 1}}}",
        "preStop: {exec: {command: [a, --]}}",
        "postStart: {sleep: {seconds: 1}}",
        "postStart: {httpGet: {port: web}}",
        "postStart: {exec: {command: [a, --]}}",
    ][..];
    let list = &["null", "[]", "[{name: x}]", "[{name: x}, {name: z}]"][..];
    let containers = (0..random.usize(1..4)).map(|n| {
        let mut container = some_of(
            random,
            &[
                ("livenessProbe", probes),
                ("readinessProbe", probes),
                ("startupProbe", probes),
                ("lifecycle", hooks),
                ("env", list),
                ("volumeMounts", list),
            ],
        );
        container.insert("ports".into(), yaml("[{name: web, containerPort: 81}]"));
        container.shift_insert(random.usize(..2), "name".into(), format!("c{n}").into());
        Value::from(container)
    });
    let containers = Value::from_iter(containers);
    let mut spec = some_of(random, &[("initContainers", list), ("volumes", list)]);
    spec.shift_insert(random.usize(..=spec.len()), "containers".into(), containers);
    let metadata = &[
        "null",
        "{}",
        "annotations: {}",
        "annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: x}",
        "annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: readylatch}",
    ][..];
    let mut pod = some_of(random, &[("metadata", metadata)]);
    pod.extend(
        [("apiVersion", json!("v1")), ("kind", json!("Pod")), ("spec", spec.into())]
            .map(|(k, v)| (k.into(), v)),
    );
    pod.into()
}

/// What follows the colon or the dash.
fn written(value: &Value, indent: usize, random: &mut Rng) -> String {
    let comment = if random.u8(..6) == 0 { " # note" } else { "" };
    let members: Vec<(String, &Value)> = match value {
        Value::Object(map) => map.iter().map(|(key, value)| (format!("{key}:"), value)).collect(),
        Value::Array(items) => items.iter().map(|item| ("-".into(), item)).collect(),
        Value::Null if random.bool() => return comment.into(),
        _ => Vec::new(),
    };
    if members.is_empty() || (indent > 0 && random.u8(..8) == 0) {
        return format!(" {}{comment}", value.to_string().replace("\":", "\": "));
    }
    let pad = " ".repeat(indent);
    let lines = members.into_iter().map(|(lead, member)| {
        let above = if random.u8(..10) == 0 { format!("\n{pad}# note") } else { String::new() };
        let is_flush_list = lead != "-" && member.is_array() && random.bool();
        let step = if is_flush_list { 0 } else { 2 };
        let mut text = written(member, indent + step, random);
        if lead == "-"
            && text.starts_with('\n')
            && !text.trim_start().starts_with('#')
            && random.u8(..4) > 0
        {
            text = format!(" {}", text.trim_start());
        }
        format!("{above}\n{pad}{lead}{text}")
    });
    format!("{comment}{}", String::from_iter(lines))
}
