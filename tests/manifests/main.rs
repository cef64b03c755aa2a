//! `inject` and `eject`, as the real binary runs them.

#![allow(clippy::restriction)]

#[path = "../support/mod.rs"]
pub mod support;

mod choices;
mod defaults;
mod holds;
mod lists;
mod load_balancers;
mod meshes;
mod pods;
mod refusals;
mod released;
mod resident;
mod round_trip;
mod startup;
mod surroundings;
mod text;

use serde_json::{Value, json};
use support::process::{Ran, readylatch, run_with_input};

fn ran(arguments: &str, input: &(impl ToString + ?Sized)) -> Ran {
    run_with_input(&mut readylatch(arguments), input.to_string().as_bytes())
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

#[track_caller]
fn rewritten(arguments: &str, object: &Value) -> Value {
    serde_json::from_str(&ran(arguments, object).ok()).unwrap()
}

/// Also checks that a second inject changes nothing, and that eject gives the original back.
#[track_caller]
fn injected(flags: &str, original: &Value) -> Value {
    let once = rewritten(&format!("inject {flags}"), original);
    assert_eq!(rewritten("inject", &once), once);
    assert_eq!(&rewritten("eject", &once), original);
    once
}

/// A pod whose one container, `app`, has these fields.
fn pod(fields: &str) -> Value {
    pod_with("", &format!("{{name: app, image: shop, {fields}}}"))
}

fn pod_with(spec_fields: &str, containers: &str) -> Value {
    let spec = yaml(&format!("{{containers: [{containers}], {spec_fields}}}"));
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "shop"}, "spec": spec})
}

fn annotated(annotations: &str, mut pod: Value) -> Value {
    pod["metadata"]["annotations"] = yaml(annotations);
    pod
}

const LIVE: &str = "livenessProbe: {httpGet: {path: /live, port: 8080}}";
const READY: &str = "readinessProbe: {httpGet: {path: /ready, port: 8080}}";

fn app(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]
}

fn sidecar(pod: &Value) -> &Value {
    pod["spec"]["initContainers"].as_array().unwrap().last().unwrap()
}

/// As the sidecar gets it, once the kubelet has undone the doubling of `$`.
fn config_text(pod: &Value) -> String {
    let mut variables = sidecar(pod)["env"].as_array().unwrap().iter();
    let variable = variables.find(|v| v["name"] == "READYLATCH_CONFIG_INLINE").unwrap();
    variable["value"].as_str().unwrap().replace("$$", "$")
}

fn gates(pod: &Value) -> Value {
    yaml(&config_text(pod))["containers"].take()
}

fn words(list: &Value) -> String {
    Vec::from_iter(list.as_array().unwrap().iter().map(|word| word.as_str().unwrap())).join(" ")
}

/// Injects a List of the pod and some other objects, and returns the pod and the warnings. Also
/// checks that a second inject changes nothing even without the others, and that eject undoes it.
#[track_caller]
fn injected_among(flags: &str, pod: &Value, others: &[Value]) -> (Value, Vec<String>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": ([std::slice::from_ref(pod), others].concat())});
    let first = injected(flags, &list)["items"][0].take();
    assert_eq!(rewritten("inject", &first), first);
    let said = ran(&format!("inject {flags}"), &list).err;
    let warnings = said.lines().filter_map(|line| line.strip_prefix("readylatch: warning: "));
    (first, warnings.filter(|line| !line.contains("kubectl drain")).map(String::from).collect())
}

fn object(api_version: &str, kind: &str, spec: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}, "spec": yaml(spec)})
}
