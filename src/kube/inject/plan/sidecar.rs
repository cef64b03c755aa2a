//! Our container and our volume.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    container::GatedContainer,
    decision::{PlanError, PlanErrorKind},
    json::{Get, Object, escape_dollars, items, object_at, open_list, without_nulls},
    mesh::{ISTIO_PROXY_ID, Mesh},
    pod::{FOLDER, NAME, POD_IP, containers, field_variable, grace_seconds},
    record::{self, CONFIG_VARIABLE, Record},
    settings::InjectSettings,
    tuning,
};
use crate::{
    api::{DEFAULT_PORT, POD_UID_VARIABLE, duration::Limit},
    config::{
        check_spec::CheckDefaults,
        model::{ConfigFile, ContainerSpec, unplaced},
    },
    kube::yaml::emit,
};

/// Linux won't start a process with a longer variable.
const MAX_VARIABLE_BYTES: usize = 127 * 1024;
const IMAGE_BINARY: &str = "/usr/local/bin/readylatch";
/// The user that our image names.
const OUR_ID: u64 = 65_532;

/// All that the sidecar's container is made from.
pub struct Sidecar<'a> {
    pub gated: &'a [GatedContainer],
    pub settings: &'a InjectSettings,
    pub image: &'a str,
    pub resources: Value,
    pub mesh: Mesh,
    /// What an earlier inject left, to keep what has been tuned since.
    pub found: Option<&'a Value>,
}

pub fn add(pod: &mut Value, sidecar: &Sidecar, mut record: Record) -> Result<(), PlanError> {
    let mut container = container(pod, sidecar)?;
    record.checksum = record::checksum(&container);
    let container = object_at(&mut container, "")?;
    let (spec, is_classic) = (object_at(pod, "/spec")?, sidecar.settings.is_classic());
    let list = if is_classic { "containers" } else { "initContainers" };
    open_list(spec, "/spec", list, &mut record.blanks)?;
    open_list(spec, "/spec", "volumes", &mut record.blanks)?
        .push(json!({"name": NAME, "emptyDir": {}}));

    let variables = open_list(container, "", "env", &mut Object::new())?;
    variables.push(json!({"name": record::VARIABLE, "value": record.to_variable()}));
    if variables.iter().any(|it| it.at("value").as_str().map(str::len) > Some(MAX_VARIABLE_BYTES)) {
        return Err(PlanErrorKind::ConfigTooLarge.at("/spec/containers"));
    }
    if let (Some(found), Some(volumes)) = (sidecar.found, spec.get("volumes")) {
        tuning::keep(container, found, volumes);
    }
    // Last among init containers, a restarting app waits for it. First among the others, its hook
    // holds them back.
    let containers = open_list(spec, "/spec", list, &mut Object::new())?;
    containers
        .insert(if is_classic { 0 } else { containers.len() }, std::mem::take(container).into());
    Ok(())
}

fn container(pod: &Value, sidecar: &Sidecar) -> Result<Value, PlanError> {
    let Sidecar { gated, settings, image, .. } = *sidecar;
    let (spec, port) = (pod.at("spec"), settings.port());
    let (mut specs, mut limits) =
        (Vec::from_iter(gated.iter().map(GatedContainer::config)), Vec::new());
    limits.extend(take_shared(&mut specs, "--enforce-if-idle", |it| &mut it.enforce_if_idle));
    limits.extend(take_shared(&mut specs, "--enforce-after", |it| &mut it.enforce_after));
    let always = ["serve", "--install-to", FOLDER, "--supervise", "--no-loopback-control"];
    let mut args = Vec::from(always.map(String::from));
    args.extend(limits.into_iter().flatten());
    let mut wait = Vec::from([IMAGE_BINARY, "wait"].map(String::from));
    if port != DEFAULT_PORT {
        args.extend(["--listen".into(), port.to_string()]);
        wait.extend(["--addr".into(), format!("127.0.0.1:{port}")]);
    }
    for (flag, value) in
        [("--log-format", settings.log_format.as_deref()), ("--detail", detail(sidecar))]
    {
        args.extend(value.into_iter().flat_map(|value| [flag.into(), value.into()]));
    }
    if settings.is_classic() {
        let limit = format!("{}s", grace_seconds(&[spec]).saturating_sub(1));
        args.extend(["--outlast-app".into(), limit]);
    }
    let mut mounts = vec![json!({"name": NAME, "mountPath": FOLDER})];
    for container in gated {
        for file in container.config().checks().filter_map(|check| check.file.as_ref()) {
            add_mount(&mut mounts, &file.path, pod, &container.at)?;
        }
    }
    Ok(without_nulls(json!({
        "name": NAME,
        "image": image,
        "restartPolicy": (!settings.is_classic()).then_some("Always"),
        "args": args,
        "env": [
            field_variable("POD_IP", POD_IP),
            field_variable(POD_UID_VARIABLE, "metadata.uid"),
            // A variable, so that `kubectl exec … readylatch status` finds the socket too.
            {"name": "READYLATCH_STATE_DIR", "value": FOLDER},
            {"name": CONFIG_VARIABLE, "value": escape_dollars(&config(gated, specs)?)},
        ],
        "ports": [{"name": NAME, "containerPort": port}],
        "lifecycle": {"postStart": {"exec": {"command": wait}}},
        "resources": sidecar.resources,
        "securityContext": security_context(pod),
        "volumeMounts": mounts,
    })))
}

/// `None` leaves it to the sidecar's own `auto`, which can't know these two cases.
fn detail<'a>(sidecar: &Sidecar<'a>) -> Option<&'a str> {
    match sidecar.settings.detail.as_deref() {
        // The mesh's policy guards the app's port, and no longer guards ours.
        None | Some("auto") if sidecar.mesh.annotations().is_some() => Some("cause"),
        // The point of that pair of settings is to have a command's output in events.
        None if sidecar.gated.iter().any(GatedContainer::has_resident_grpc) => Some("full"),
        chosen => chosen,
    }
}

fn security_context(pod: &Value) -> Value {
    let of_pod = pod.at("spec").at("securityContext");
    // The image names its user, which leaves room for platforms that assign one.
    let (user, group) = (of_pod.at("runAsUser"), of_pod.at("runAsGroup"));
    // Pod Security `restricted` wants a profile on the pod or on every container. Elsewhere we name
    // none, because OpenShift's `anyuid` refuses a pod that does.
    let has_profile = |context: &Value| {
        matches!(
            context.at("seccompProfile").at("type").as_str(),
            Some("RuntimeDefault" | "Localhost")
        )
    };
    // A profile of the pod's own allows what the app needs, which may be too little for us.
    let has_own = |profile| of_pod.at(profile).at("type") == "Localhost";
    let needs_profile = has_own("seccompProfile")
        || !has_profile(of_pod) && containers(pod).all(|it| has_profile(it.at("securityContext")));
    let default_profile = || json!({"type": "RuntimeDefault"});
    json!({
        "runAsNonRoot": true,
        "runAsUser": (*user == 0 || *user == ISTIO_PROXY_ID).then_some(OUR_ID),
        "runAsGroup": (*group == ISTIO_PROXY_ID).then_some(OUR_ID),
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": needs_profile.then(default_profile),
        "appArmorProfile": has_own("appArmorProfile").then(default_profile),
    })
}

/// Takes a limit out of the specs if they all have the same, and gives it as a flag and its value. It
/// is easier to see among the arguments.
fn take_shared(
    specs: &mut [ContainerSpec],
    flag: &str,
    field: fn(&mut ContainerSpec) -> &mut Option<Limit>,
) -> Option<[String; 2]> {
    let first = (*field(specs.first_mut()?))?;
    specs.iter_mut().all(|spec| *field(spec) == Some(first)).then(|| {
        specs.iter_mut().for_each(|spec| *field(spec) = None);
        [flag.into(), first.into()]
    })
}

fn config(gated: &[GatedContainer], specs: Vec<ContainerSpec>) -> Result<String, PlanError> {
    let mut file = ConfigFile { version: unplaced(1), containers: Default::default() };
    for (container, spec) in gated.iter().zip(specs) {
        // What the sidecar would refuse at start is better refused now.
        let resolved = spec.clone().resolve(&container.name, &CheckDefaults::default());
        resolved.map_err(|error| PlanErrorKind::Config(error).at(&container.at))?;
        file.containers.insert(container.name.clone(), unplaced(spec));
    }
    Ok(emit::document(&without_nulls(json!(file))))
}

/// We can see a file of the container at `at` only on a volume that it shares with us.
fn add_mount(ours: &mut Vec<Value>, file: &Path, pod: &Value, at: &str) -> Result<(), PlanError> {
    let theirs = pod.pointer(at).unwrap_or(&Value::Null).at("volumeMounts");
    let holders = items(theirs).filter_map(|mount| {
        let folder = mount.at("mountPath").as_str().filter(|folder| file.starts_with(folder))?;
        Some((folder, mount))
    });
    let (folder, mount) = match holders.max_by_key(|(folder, _)| folder.len()) {
        Some((_, mount)) if mount.at("name") == NAME => return Ok(()),
        Some((folder, mount)) if mount.at("subPathExpr").is_null() => (folder, mount),
        _ => return Err(PlanErrorKind::UnsharedFile(file.into()).at(at)),
    };
    let mount = json!({
        "name": mount.at("name"), "mountPath": folder, "subPath": mount.at("subPath"), "readOnly": true,
    });
    match ours.iter().find(|own| own.at("mountPath") == folder) {
        None => ours.push(mount),
        Some(own) if *own == mount => {}
        Some(_) => return Err(PlanErrorKind::MountClash(folder.into()).at(at)),
    }
    Ok(())
}
