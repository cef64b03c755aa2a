//! The sidecar's requests and limits, chosen so that the pod keeps its QoS class.

use serde_json::{Value, json};

use super::{json::Get, pod};

const MEMORY_LIMIT: &str = "32Mi";
/// Below this, throttling alone could make a probe late.
const CPU_LIMIT: &str = "100m";
const RESOURCES: [&str; 2] = ["cpu", "memory"];

/// The classes are those of `ComputePodQOS` in pkg/apis/core/v1/helper/qos/qos.go.
pub fn for_sidecar(template: &Value) -> Option<Value> {
    let (spec, containers) = (template.at("spec"), || pod::containers(template));
    let amount = |holder: &Value, kind: &str, resource: &str| {
        quantity(holder.at("resources").at(kind).at(resource))
    };
    let states_any = |holder: &Value| {
        ["requests", "limits"]
            .iter()
            .any(|kind| RESOURCES.iter().any(|name| amount(holder, kind, name).is_some()))
    };
    // A missing request defaults to the limit.
    let is_guaranteed = |container: &Value| {
        RESOURCES.iter().all(|name| {
            let is_unstated = container.at("resources").at("requests").at(name).is_null();
            let limit = amount(container, "limits", name);
            limit.is_some() && (is_unstated || amount(container, "requests", name) == limit)
        })
    };
    let limits = json!({"cpu": CPU_LIMIT, "memory": MEMORY_LIMIT});
    let requests = json!({"cpu": "10m", "memory": "16Mi"});
    if states_any(spec) || !containers().any(states_any) {
        // Pod-level resources set the class and bound the sum. In BestEffort, any amount ends it.
        None
    } else if containers().all(is_guaranteed) {
        Some(json!({"requests": limits, "limits": limits}))
    } else if containers().all(|container| amount(container, "limits", "cpu").is_some()) {
        // A ResourceQuota may well demand one.
        Some(json!({"requests": requests, "limits": limits}))
    } else {
        Some(json!({"requests": requests, "limits": {"memory": MEMORY_LIMIT}}))
    }
}

/// In thousandths. To Kubernetes, zero is the same as no amount at all.
fn quantity(value: &Value) -> Option<u128> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power = |units: [&str; 6], suffix| {
        units.iter().zip(1..).find(|(unit, _)| **unit == suffix).map(|(_, power)| power)
    };
    let scale = match text.strip_prefix(number)? {
        "" => 1.0,
        "m" => 0.001,
        suffix => match power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], suffix) {
            Some(power) => 1024_f64.powi(power),
            None => 1000_f64.powi(power(["k", "M", "G", "T", "P", "E"], suffix)?),
        },
    };
    Some((number.parse::<f64>().ok()? * scale * 1000.0).round() as u128)
        .filter(|amount| *amount > 0)
}
