//! Our container and our volume.

use std::{path::Path, time::Duration};

use serde_json::{Value, json};

use super::{
    CONTAINER_LISTS, FOLDER, Get, NAME, PlanError,
    container::GatedContainer,
    image::{Image, SUPERVISE},
    json::{Object, escape_dollars, items, object_at, open, open_list, open_map},
    record::{self, CONFIG_VARIABLE, Record},
    resources,
    settings::{Layout, Settings},
};
use crate::{
    api::{DEFAULT_PORT, routes},
    config::{
        check::RetryPolicy,
        file::{self, Defaults},
    },
    gate::Limits,
    inject::yaml::emit,
};

/// Without it, the cluster autoscaler won't remove a node while the pod has an emptyDir on disk.
pub const EVICTABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
/// Without it, `kubectl logs` and `kubectl exec` would pick a classic sidecar, which comes first.
pub const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// Linux won't start a process with a longer variable.
const MAX_VARIABLE_BYTES: usize = 127 * 1024;
/// What people and other tools tune, and a second `inject` leaves as it finds it.
const TUNABLE: [&str; 3] = ["resources", "securityContext", "livenessProbe"];

pub fn find(template: &Value) -> Option<&Value> {
    CONTAINER_LISTS
        .iter()
        .flat_map(|list| items(template.at("spec").at(list)))
        .find(|container| container.at("name") == NAME)
}

pub fn pod_address(variable: &str) -> Value {
    json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
}

pub fn add(
    pod: &mut Value,
    existing: Option<&Value>,
    gated: &[GatedContainer],
    settings: &Settings,
    image: &Image,
    mut record: Record,
) -> Result<(), PlanError> {
    let container = container(pod, gated, settings, image)?;
    record.checksum = record::checksum(&container);
    let mut container = without_nulls(container);
    let first_app = pod.pointer("/spec/containers/0/name").cloned().unwrap_or_default();
    let blanks = &mut record.blanks;
    let metadata = open_map(object_at(pod, "")?, "", "metadata", blanks)?;
    let annotations = open_map(metadata, "/metadata", "annotations", blanks)?;
    if settings.layout == Layout::Classic && !annotations.contains_key(DEFAULT_CONTAINER) {
        annotations.insert(DEFAULT_CONTAINER.into(), first_app);
        record.added_default_container = true;
    }
    let volumes = open(annotations, EVICTABLE_VOLUMES, "".into(), blanks);
    *volumes = match volumes.as_str() {
        Some("") => NAME.into(),
        Some(all) if all.split(',').any(|volume| volume == NAME) => {
            record.was_evictable = true;
            all.into()
        }
        Some(others) => format!("{others},{NAME}").into(),
        None => {
            return Err(PlanError::new(
                "/metadata/annotations",
                "an annotation's value must be text",
            ));
        }
    };
    let spec = object_at(pod, "/spec")?;
    let list = if settings.layout == Layout::Native { "initContainers" } else { "containers" };
    open_list(spec, "/spec", list, blanks)?;
    open_list(spec, "/spec", "volumes", blanks)?.push(json!({"name": NAME, "emptyDir": {}}));

    let variables = open_list(&mut container, "", "env", &mut Object::new())?;
    variables.push(json!({"name": record::VARIABLE, "value": record.to_variable()}));
    if variables.iter().any(|variable| {
        variable.at("value").as_str().is_some_and(|value| value.len() > MAX_VARIABLE_BYTES)
    }) {
        return Err(PlanError::new(
            "/spec/containers",
            "the probes take more than 127 KiB, which no variable can hold",
        ));
    }
    if let Some(existing) = existing {
        keep_tuning(&mut container, existing, settings);
    }
    // Last among init containers, a restarting app waits for it. First among the others, its hook
    // holds them back.
    let containers = open_list(spec, "/spec", list, &mut Object::new())?;
    containers.insert(
        if settings.layout == Layout::Native { containers.len() } else { 0 },
        container.into(),
    );
    Ok(())
}

fn container(
    pod: &Value,
    gated: &[GatedContainer],
    settings: &Settings,
    image: &Image,
) -> Result<Value, PlanError> {
    let (spec, port) = (pod.at("spec"), settings.port());
    let first_limit = gated.first().and_then(GatedContainer::enforce_after);
    let shared_limit = first_limit
        .filter(|limit| gated.iter().all(|other| other.enforce_after().as_ref() == Some(limit)));
    let mut args = Vec::from(["serve", "--install-to", FOLDER].map(String::from));
    args.extend((!image.is_release_0_1).then(|| SUPERVISE.into()));
    args.push("--no-loopback-control".into());
    args.extend(shared_limit.iter().flat_map(|limit| ["--enforce-after".into(), limit.clone()]));
    if port != DEFAULT_PORT {
        args.extend(["--listen".into(), port.to_string()]);
    }
    if settings.layout == Layout::Classic {
        let grace = spec.at("terminationGracePeriodSeconds").as_u64().unwrap_or(30);
        args.extend([
            "--outlast-app".into(),
            format!("{}s", grace.saturating_sub(1).min(24 * 3600)),
        ]);
    }
    let mut mounts = vec![json!({"name": NAME, "mountPath": FOLDER})];
    for container in gated {
        mounts.extend(progress_mount(pod, container)?.filter(|mount| !mounts.contains(mount)));
    }
    // The image names its user, which leaves room for platforms that assign one.
    let user = (*spec.at("securityContext").at("runAsUser") == 0).then_some(65_532);
    Ok(json!({
        "name": NAME,
        "image": image.reference,
        "restartPolicy": (settings.layout == Layout::Native).then_some("Always"),
        "args": args,
        "env": [
            pod_address("POD_IP"),
            // A variable, so that `kubectl exec … readylatch status` finds the socket too.
            {"name": "READYLATCH_STATE_DIR", "value": FOLDER},
            {"name": CONFIG_VARIABLE, "value": escape_dollars(&config(gated, image, shared_limit.is_none())?)},
        ],
        "ports": [{"name": NAME, "containerPort": port}],
        "lifecycle": {"postStart": {"exec": {"command": ["/usr/local/bin/readylatch", "wait"]}}},
        // Quick, so that a frozen sidecar is replaced before an app's usual 30 s have run out.
        "livenessProbe": {
            "httpGet": {"path": routes::PING, "port": port},
            "periodSeconds": 5, "timeoutSeconds": 3, "failureThreshold": 2, "terminationGracePeriodSeconds": 2,
        },
        "resources": resources::for_sidecar(spec),
        "securityContext": without_nulls(json!({
            "runAsNonRoot": true,
            "runAsUser": user,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        })),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }))
}

fn without_nulls(value: Value) -> Object {
    let Value::Object(mut object) = value else { return Object::new() };
    object.retain(|_, value| !value.is_null());
    object
}

fn config(gated: &[GatedContainer], image: &Image, with_limits: bool) -> Result<String, PlanError> {
    let containers = gated.iter().map(|container| {
        let mut config = container.config(image);
        config.extend(
            container
                .enforce_after()
                .filter(|_| with_limits)
                .map(|limit| ("enforceAfter".into(), limit.into())),
        );
        (container.name.clone(), config.into())
    });
    let text = emit::document(&json!({"version": 1, "containers": containers.collect::<Object>()}));
    // What the sidecar would refuse at start is better refused now.
    let retry_policy = RetryPolicy { timeout: Duration::from_secs(1), retries: 0 };
    let defaults =
        Defaults { app_host: "127.0.0.1".into(), retry_policy, limits: Limits::default() };
    let at = gated.first().map_or("/spec", |container| &container.at);
    file::parse(&text, &defaults).map_err(|error| {
        PlanError::new(at, format!("the sidecar would refuse its config, at {error}"))
    })?;
    Ok(text)
}

/// A progress file can only be seen on a volume that the app shares with us.
fn progress_mount(pod: &Value, container: &GatedContainer) -> Result<Option<Value>, PlanError> {
    let Some(path) = container
        .policy
        .progress
        .as_ref()
        .and_then(|progress| progress.at("file").at("path").as_str())
    else {
        return Ok(None);
    };
    let mounts = pod.pointer(&container.at).unwrap_or(&Value::Null).at("volumeMounts");
    let holders = items(mounts).filter_map(|mount| {
        let folder =
            mount.at("mountPath").as_str().filter(|folder| Path::new(path).starts_with(folder))?;
        Some((folder.len(), mount))
    });
    match holders.max_by_key(|(length, _)| *length) {
        Some((_, mount)) if mount.at("name") == NAME => Ok(None),
        Some((_, mount)) if mount.at("subPathExpr").is_null() => {
            Ok(Some(Value::Object(without_nulls(json!({
                "name": mount.at("name"), "mountPath": mount.at("mountPath"), "subPath": mount.at("subPath"), "readOnly": true,
            })))))
        }
        _ => Err(PlanError::new(
            &container.at,
            format!("the sidecar can't see {path}; put it on a volume, or in {FOLDER}"),
        )),
    }
}

fn keep_tuning(container: &mut Object, existing: &Value, settings: &Settings) {
    let has_moved = *existing.at("livenessProbe").at("httpGet").at("port") != settings.port();
    for (key, value) in existing.as_object().into_iter().flatten() {
        let is_kept = match key.as_str() {
            "livenessProbe" if has_moved => false,
            "restartPolicy" => false,
            key => TUNABLE.contains(&key) || !container.contains_key(key),
        };
        if is_kept {
            container.insert(key.clone(), value.clone());
        }
    }
    if let Some(Value::Array(ours)) = container.get_mut("env") {
        let is_theirs =
            |variable: &&Value| !ours.iter().any(|own| own.at("name") == variable.at("name"));
        let theirs: Vec<_> = items(existing.at("env")).filter(is_theirs).cloned().collect();
        ours.extend(theirs);
    }
}
