//! Why a pod with probes can't have the sidecar.

use std::path::Path;

use serde_json::Value;

use super::{
    container::GatedContainer,
    json::{Get, items},
    pod::{FOLDER, NAME, containers, matches_expression},
    settings::InjectSettings,
};

const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];

pub fn find(pod: &Value, settings: &InjectSettings, gated: &[GatedContainer]) -> Option<String> {
    let spec = pod.at("spec");
    let port = settings.port();
    let declares_port =
        containers(pod).flat_map(|c| items(c.at("ports"))).any(|p| *p.at("containerPort") == port);
    let is_job = matches!(spec.at("restartPolicy").as_str(), Some("Never" | "OnFailure"));
    let is_in_our_place = |mount: &Value| {
        mount.at("name") == NAME
            || ["mountPath", "devicePath"]
                .iter()
                .any(|key| mount.at(key).as_str().map(Path::new) == Some(Path::new(FOLDER)))
    };
    let why = if runs_on_windows(spec) {
        "it runs on Windows".into()
    } else if spec.at("hostNetwork") == true && settings.port.is_none() {
        "it uses the host's network, where two sidecars on one port would answer for each other; give it a --port of its own".into()
    } else if declares_port || gated.iter().any(|container| container.checks_port(port)) {
        format!("it uses port {port} itself; choose another with --port")
    } else if settings.is_classic() && is_job {
        "a classic sidecar would keep it from completing; use --layout native".into()
    } else if items(spec.at("volumes")).any(|volume| volume.at("name") == NAME)
        || containers(pod)
            .flat_map(|c| items(c.at("volumeMounts")).chain(items(c.at("volumeDevices"))))
            .any(is_in_our_place)
    {
        format!("it already has a volume named {NAME}, or one mounted at {FOLDER}")
    } else {
        return None;
    };
    Some(why)
}

fn runs_on_windows(spec: &Value) -> bool {
    let affinity = spec.at("affinity").at("nodeAffinity");
    let terms =
        affinity.at("requiredDuringSchedulingIgnoredDuringExecution").at("nodeSelectorTerms");
    // A node has to meet every expression of any one term.
    let rules_out_linux = |term: &Value| {
        items(term.at("matchExpressions")).any(|expression| {
            OS_LABELS.iter().any(|label| expression.at("key") == label)
                && !matches_expression(expression, &"linux".into())
        })
    };
    spec.at("os").at("name") == "windows"
        || OS_LABELS.iter().any(|label| spec.at("nodeSelector").at(label) == "windows")
        || (items(terms).next().is_some() && items(terms).all(rules_out_linux))
}
