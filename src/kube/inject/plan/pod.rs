//! The names that we use in a pod, and how to find things in a pod template.

use serde_json::{Value, json};

use super::json::{Get, items};
use crate::api::probe::Probe;

/// The name of our container, our volume and our port.
pub const NAME: &str = "readylatch";
/// Where the shared emptyDir is mounted. It holds the state and the binary.
pub const FOLDER: &str = "/readylatch";
pub const BINARY: &str = "/readylatch/readylatch";
pub const POD_IP: &str = "status.podIP";
pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

/// The containers of both lists.
pub fn containers(template: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS.iter().flat_map(|list| items(template.at("spec").at(list)))
}

pub fn find_sidecar(template: &Value) -> Option<&Value> {
    containers(template).find(|container| container.at("name") == NAME)
}

pub fn probe_field(probe: Probe) -> &'static str {
    match probe {
        Probe::Startup => "startupProbe",
        Probe::Readiness => "readinessProbe",
        Probe::Liveness => "livenessProbe",
    }
}

pub fn is_probed(container: &Value) -> bool {
    Probe::ALL.iter().any(|probe| container.at(probe_field(*probe)).is_object())
}

pub fn has_probes(template: &Value) -> bool {
    containers(template).any(is_probed)
}

/// The `terminationGracePeriodSeconds` of the first of these that has one, up to a day.
pub fn grace_seconds(holders: &[&Value]) -> u64 {
    let given =
        holders.iter().find_map(|holder| holder.at("terminationGracePeriodSeconds").as_u64());
    given.unwrap_or(30).min(24 * 3600)
}

/// A variable that the kubelet fills from this field of the pod.
pub fn field_variable(name: &str, field: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}

/// Whether a label selector selects a pod with these labels.
pub fn selects(selector: &Value, labels: &Value) -> bool {
    let mut wanted = selector.at("matchLabels").as_object().into_iter().flatten();
    wanted.all(|(key, value)| labels.at(key) == value)
        && items(selector.at("matchExpressions")).all(|expression| {
            let label = labels.at(expression.at("key").as_str().unwrap_or_default());
            matches_expression(expression, label)
        })
}

/// Whether a label's value, or null if there is no such label, meets a selector's expression.
pub fn matches_expression(expression: &Value, label: &Value) -> bool {
    let is_listed = items(expression.at("values")).any(|value| value == label);
    match expression.at("operator").as_str() {
        Some("In") => is_listed,
        Some("NotIn") => !is_listed,
        Some("DoesNotExist") => label.is_null(),
        _ => !label.is_null(),
    }
}
