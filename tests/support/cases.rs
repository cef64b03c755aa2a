//! Kinds of HTTP answer, each with the verdict that a real kubelet gave it.

use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Case {
    pub name: String,
    pub http_get: Value,
    pub routes: Value,
    pub tls: Option<String>,
    pub kubelet: Recorded,
    /// Why our verdict or request is not the kubelet's. Each is listed in docs/checks.md.
    pub differs: Option<String>,
}

#[derive(Deserialize)]
pub struct Recorded {
    pub ready: bool,
    pub request: Option<Vec<String>>,
}

pub fn all() -> Vec<Case> {
    let tables = [
        include_str!("../fixtures/verdicts.json"),
        include_str!("../fixtures/verdicts-untidy.json"),
    ];
    let cases = |table| {
        serde_json::from_value::<Vec<Case>>(
            serde_json::from_str::<Value>(table).unwrap()["cases"].take(),
        )
        .unwrap()
    };
    tables.into_iter().flat_map(cases).collect()
}

impl Case {
    pub fn handler(&self, port: u16) -> Value {
        let mut get = self.http_get.clone();
        get["port"] = port.into();
        json!({"httpGet": get})
    }
}

/// A sidecar's config with a gate for each case, named `case-N`.
pub fn config(cases: &[Case], port_of: impl Fn(usize) -> u16) -> String {
    let gates = cases
        .iter()
        .enumerate()
        .map(|(n, case)| (format!("case-{n}"), json!({"readiness": [case.handler(port_of(n))]})));
    json!({"version": 1, "containers": gates.collect::<serde_json::Map<_, _>>()}).to_string()
}

/// In a cluster each case has two ports, counted from these.
pub const KUBELET_PORTS: u16 = 10_000;
pub const SIDECAR_PORTS: u16 = 20_000;
