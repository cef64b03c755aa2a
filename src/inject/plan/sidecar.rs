//! Our container and our volume.

use serde_json::{Value, json};

use super::{
    container::GatedContainer,
    decision::{PlanError, PlanErrorKind},
    image::{Image, SUPERVISE},
    json::{
        Get, Object, escape_dollars, items, object_at, open, open_list, open_map, without_nulls,
    },
    pod::{FOLDER, NAME, pod_ip_variable},
    record::{self, CONFIG_VARIABLE, Record},
    resources,
    settings::InjectSettings,
};
use crate::{
    api::{DEFAULT_PORT, routes},
    config::{
        check_spec::{CheckDefaults, File},
        model::{ConfigFile, unplaced},
    },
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

pub fn add(
    pod: &mut Value,
    existing: Option<&Value>,
    gated: &[GatedContainer],
    settings: &InjectSettings,
    image: &Image,
    mut record: Record,
) -> Result<(), PlanError> {
    let mut container = container(pod, gated, settings, image)?;
    record.checksum = record::checksum(&container);
    let container = object_at(&mut container, "")?;
    let first_app = pod.pointer("/spec/containers/0/name").cloned().unwrap_or_default();
    let blanks = &mut record.blanks;
    let metadata = open_map(object_at(pod, "")?, "", "metadata", blanks)?;
    let annotations = open_map(metadata, "/metadata", "annotations", blanks)?;
    if settings.is_classic() && !annotations.contains_key(DEFAULT_CONTAINER) {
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
            return Err(PlanError::wrong_type("/metadata/annotations", EVICTABLE_VOLUMES, "text"));
        }
    };
    let spec = object_at(pod, "/spec")?;
    let list = if settings.is_classic() { "containers" } else { "initContainers" };
    open_list(spec, "/spec", list, blanks)?;
    open_list(spec, "/spec", "volumes", blanks)?.push(json!({"name": NAME, "emptyDir": {}}));

    let variables = open_list(container, "", "env", &mut Object::new())?;
    variables.push(json!({"name": record::VARIABLE, "value": record.to_variable()}));
    if variables.iter().any(|variable| {
        variable.at("value").as_str().is_some_and(|value| value.len() > MAX_VARIABLE_BYTES)
    }) {
        return Err(PlanErrorKind::ConfigTooLarge.at("/spec/containers"));
    }
    if let Some(existing) = existing {
        keep_tuning(container, existing, settings);
    }
    // Last among init containers, a restarting app waits for it. First among the others, its hook
    // holds them back.
    let containers = open_list(spec, "/spec", list, &mut Object::new())?;
    let place = if settings.is_classic() { 0 } else { containers.len() };
    containers.insert(place, std::mem::take(container).into());
    Ok(())
}

fn container(
    pod: &Value,
    gated: &[GatedContainer],
    settings: &InjectSettings,
    image: &Image,
) -> Result<Value, PlanError> {
    let (spec, port) = (pod.at("spec"), settings.port());
    let first_limit = gated.first().and_then(|first| first.spec.enforce_after);
    let shared_limit =
        first_limit.filter(|_| gated.iter().all(|it| it.spec.enforce_after == first_limit));
    let mut args = Vec::from(["serve", "--install-to", FOLDER].map(String::from));
    args.extend((!image.is_release_0_1).then(|| SUPERVISE.into()));
    args.push("--no-loopback-control".into());
    args.extend(
        shared_limit.into_iter().flat_map(|limit| ["--enforce-after".into(), limit.into()]),
    );
    if port != DEFAULT_PORT {
        args.extend(["--listen".into(), port.to_string()]);
    }
    if settings.is_classic() {
        let grace = spec.at("terminationGracePeriodSeconds").as_u64().unwrap_or(30);
        let limit = format!("{}s", grace.saturating_sub(1).min(24 * 3600));
        args.extend(["--outlast-app".into(), limit]);
    }
    let mut mounts = vec![json!({"name": NAME, "mountPath": FOLDER})];
    for container in gated {
        mounts.extend(progress_mount(pod, container)?.filter(|mount| !mounts.contains(mount)));
    }
    // The image names its user, which leaves room for platforms that assign one.
    let user = (*spec.at("securityContext").at("runAsUser") == 0).then_some(65_532);
    Ok(without_nulls(json!({
        "name": NAME,
        "image": image.reference,
        "restartPolicy": (!settings.is_classic()).then_some("Always"),
        "args": args,
        "env": [
            pod_ip_variable("POD_IP"),
            // A variable, so that `kubectl exec … readylatch status` finds the socket too.
            {"name": "READYLATCH_STATE_DIR", "value": FOLDER},
            {"name": CONFIG_VARIABLE, "value": escape_dollars(&config(gated, image, shared_limit.is_some())?)},
        ],
        "ports": [{"name": NAME, "containerPort": port}],
        "lifecycle": {"postStart": {"exec": {"command": ["/usr/local/bin/readylatch", "wait"]}}},
        // Quick, so that a frozen sidecar is replaced before an app's usual 30 s have run out.
        "livenessProbe": {
            "httpGet": {"path": routes::PING, "port": port},
            "periodSeconds": 5, "timeoutSeconds": 3, "failureThreshold": 2, "terminationGracePeriodSeconds": 2,
        },
        "resources": resources::for_sidecar(pod),
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": user,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    })))
}

/// `has_shared_limit` says that `--enforce-after` is among the arguments, where it is easier to see.
fn config(
    gated: &[GatedContainer],
    image: &Image,
    has_shared_limit: bool,
) -> Result<String, PlanError> {
    let mut file = ConfigFile { version: unplaced(1), containers: Default::default() };
    for container in gated {
        let mut spec = container.config(image);
        spec.enforce_after.take_if(|_| has_shared_limit);
        // What the sidecar would refuse at start is better refused now.
        let resolved = spec.clone().resolve(&container.name, &CheckDefaults::default());
        resolved.map_err(|error| PlanErrorKind::Config(error).at(&container.at))?;
        file.containers.insert(container.name.clone(), unplaced(spec));
    }
    Ok(emit::document(&without_nulls(json!(file))))
}

/// A progress file can only be seen on a volume that the app shares with us.
fn progress_mount(pod: &Value, container: &GatedContainer) -> Result<Option<Value>, PlanError> {
    let progress = container.spec.progress.as_ref();
    let Some(File { path }) = progress.and_then(|progress| progress.value.file.as_ref()) else {
        return Ok(None);
    };
    let mounts = pod.pointer(&container.at).unwrap_or(&Value::Null).at("volumeMounts");
    let holders = items(mounts).filter_map(|mount| {
        let folder = mount.at("mountPath").as_str().filter(|folder| path.starts_with(folder))?;
        Some((folder.len(), mount))
    });
    match holders.max_by_key(|(length, _)| *length) {
        Some((_, mount)) if mount.at("name") == NAME => Ok(None),
        Some((_, mount)) if mount.at("subPathExpr").is_null() => Ok(Some(json!({
            "name": mount.at("name"), "mountPath": mount.at("mountPath"),
            "subPath": mount.at("subPath"), "readOnly": true,
        }))),
        _ => Err(PlanErrorKind::UnsharedFile(path.clone()).at(&container.at)),
    }
}

fn keep_tuning(container: &mut Object, existing: &Value, settings: &InjectSettings) {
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
