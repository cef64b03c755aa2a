//! Our container and our volume, and what a second inject keeps of the container that it finds.

use std::path::Path;

use model::{
    DEFAULT_PORT, POD_UID_VARIABLE, VERSION,
    config::{CheckDefaults, ConfigFile, unplaced},
    peers,
};
use serde_json::{Value, json};

use super::{
    container::GatedContainer,
    decision::{PlanError, PlanErrorKind},
    json::{
        Get, Object, escape_dollars, field_variable, is_part_of, items, object_at, open_list,
        value_at, without_nulls,
    },
    mesh::{ISTIO_PROXY_ID, Mesh},
    original::{self, CONFIG_VARIABLE, Original},
    settings::InjectSettings,
};
use crate::{
    view::{self, Container, FOLDER, NAME, Pod, SecurityContext, TOKEN_VOLUME},
    yaml::emit,
};

/// Linux won't start a process with a longer variable.
const MAX_VARIABLE_BYTES: usize = 127 * 1024;
const IMAGE_BINARY: &str = "/usr/local/bin/readylatch";
/// Where the README installs the chart.
const DEFAULT_CONTROLLER: &str = "readylatch-controller.readylatch.svc";
/// The user that our image names.
const OUR_ID: u64 = 65_532;

/// Earlier releases wrote these as the default, so nobody chose them.
const EARLIER_DEFAULTS: [&str; 3] = ["readylatch:0.1.0", "readylatch:0.2.0", "readylatch:0.3.0"];

/// All that the sidecar's container is made from.
pub(crate) struct Sidecar<'a> {
    /// The pod without us.
    pub pod: &'a Pod,
    pub gated: &'a [GatedContainer<'a>],
    pub settings: &'a InjectSettings,
    pub image: &'a str,
    pub resources: Value,
    pub mesh: Mesh,
    pub state_dir: &'a str,
    /// The container that an earlier inject left, which people and other tools may have tuned since.
    pub tuned: Option<&'a Value>,
}

impl Sidecar<'_> {
    fn asks_controller(&self) -> bool {
        self.gated.iter().any(GatedContainer::asks_controller)
    }
}

/// It has the API server's defaults, which would otherwise show in `--diff`.
fn token_volume() -> Value {
    let token = json!({"audience": peers::AUDIENCE, "expirationSeconds": 3600, "path": "token"});
    json!({"name": TOKEN_VOLUME, "projected": {"defaultMode": 0o644, "sources": [{"serviceAccountToken": token}]}})
}

pub(crate) fn add(
    template: &mut Value,
    sidecar: &Sidecar,
    mut record: Original,
) -> Result<(), PlanError> {
    let mut container = container(template, sidecar)?;
    record.added_token = sidecar.asks_controller();
    // The webhook has the address for every pod, and one that makes no call should not carry it.
    record.flags.retain(|name, _| name != "controller" || record.added_token);
    record.checksum = original::checksum(&view::of(&container));
    let container = object_at(&mut container, "")?;
    let (spec, is_classic) = (object_at(template, "/spec")?, sidecar.settings.is_classic());
    let list = if is_classic { "containers" } else { "initContainers" };
    open_list(spec, "/spec", list, &mut record.blanks)?;
    open_list(spec, "/spec", "volumes", &mut record.blanks)?.extend(
        [json!({"name": NAME, "emptyDir": {}})]
            .into_iter()
            .chain(record.added_token.then(token_volume)),
    );

    let variables = open_list(container, "", "env", &mut Object::new())?;
    variables.push(json!({"name": original::VARIABLE, "value": record.to_variable()}));
    if variables.iter().any(|it| it.at("value").as_str().map(str::len) > Some(MAX_VARIABLE_BYTES)) {
        return Err(PlanErrorKind::ConfigTooLarge.located_at("/spec/containers"));
    }
    if let (Some(found), Some(volumes)) = (sidecar.tuned, spec.get("volumes")) {
        keep_tuning(container, found, volumes);
    }
    // A native sidecar comes last among the init containers, so that the kubelet starts it just before
    // the app, also after a restart. A classic one comes first, so that its hook holds the others back.
    let containers = open_list(spec, "/spec", list, &mut Object::new())?;
    containers
        .insert(if is_classic { 0 } else { containers.len() }, std::mem::take(container).into());
    Ok(())
}

fn container(template: &Value, sidecar: &Sidecar) -> Result<Value, PlanError> {
    let Sidecar { pod, gated, settings, image, .. } = *sidecar;
    let port = settings.port();
    let always = ["serve", "--install-to", FOLDER, "--supervise", "--no-loopback-control"];
    let mut args = Vec::from(always.map(String::from));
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
        let limit = format!("{}s", pod.grace_seconds(None).saturating_sub(1));
        args.extend(["--outlast-app".into(), limit]);
    }
    let mut mounts = vec![json!({"name": NAME, "mountPath": FOLDER})];
    if sidecar.asks_controller() {
        args.extend([
            "--controller".into(),
            settings.controller.as_deref().unwrap_or(DEFAULT_CONTROLLER).into(),
        ]);
        mounts.push(json!({"name": TOKEN_VOLUME, "mountPath": Path::new(peers::TOKEN_FILE).parent(), "readOnly": true}));
    }
    for container in gated {
        for file in container.spec.checks().filter_map(|check| check.file.as_ref()) {
            add_mount(&mut mounts, &file.path, template, &container.at)?;
        }
    }
    Ok(without_nulls(json!({
        "name": NAME,
        "image": image,
        "restartPolicy": (!settings.is_classic()).then_some("Always"),
        "args": args,
        "env": [
            field_variable("POD_IP", "status.podIP"),
            field_variable(POD_UID_VARIABLE, "metadata.uid"),
            // A variable, so that `kubectl exec … readylatch status` finds the socket too.
            {"name": "READYLATCH_STATE_DIR", "value": sidecar.state_dir},
            {"name": CONFIG_VARIABLE, "value": escape_dollars(&config(gated)?)},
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
    let mut grpc_probes = sidecar.gated.iter().flat_map(GatedContainer::grpc_probes);
    match sidecar.settings.detail.as_deref() {
        // The mesh's policy guards the app's port, and no longer guards ours.
        None | Some("auto") if sidecar.mesh.annotations().is_some() => Some("cause"),
        // Someone who asks for a resident in the grpc style wants to have a command's output in events.
        None if grpc_probes.any(|it| it.check().is_some_and(|check| check.exec.is_some())) => {
            Some("full")
        }
        chosen => chosen,
    }
}

fn security_context(pod: &Pod) -> Value {
    let of_pod = &pod.spec.security_context;
    // The image names its user, which leaves room for platforms that assign one.
    let (user, group) = (of_pod.run_as_user, of_pod.run_as_group);
    // Pod Security `restricted` wants a profile on the pod or on every container. Elsewhere we name
    // none, because OpenShift's `anyuid` refuses a pod that does.
    let has_profile = |it: &SecurityContext| {
        matches!(&*it.seccomp_profile.r#type, "RuntimeDefault" | "Localhost")
    };
    // A profile of the pod's own allows what the app needs, which may be too little for us.
    let needs_profile = of_pod.seccomp_profile.r#type == "Localhost"
        || !has_profile(of_pod) && pod.containers().all(|it| has_profile(&it.security_context));
    let default_profile = || json!({"type": "RuntimeDefault"});
    json!({
        "runAsNonRoot": true,
        "runAsUser": matches!(user, Some(0 | ISTIO_PROXY_ID)).then_some(OUR_ID),
        "runAsGroup": (group == Some(ISTIO_PROXY_ID)).then_some(OUR_ID),
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": needs_profile.then(default_profile),
        "appArmorProfile": (of_pod.app_armor_profile.r#type == "Localhost").then(default_profile),
    })
}

fn config(gated: &[GatedContainer]) -> Result<String, PlanError> {
    let mut file = ConfigFile { version: unplaced(1), containers: Default::default() };
    for GatedContainer { container: Container { name, .. }, spec, at, .. } in gated {
        // What the sidecar would refuse at start is better refused now.
        let resolved = spec.clone().resolve(name, &CheckDefaults::default());
        resolved.map_err(|error| PlanErrorKind::Config(error).located_at(at))?;
        file.containers.insert(name.clone(), unplaced(spec.clone()));
    }
    Ok(emit::document(&without_nulls(json!(file))))
}

/// We can see a file of the container at `at` only on a volume that it shares with us.
fn add_mount(
    ours: &mut Vec<Value>,
    file: &Path,
    template: &Value,
    at: &str,
) -> Result<(), PlanError> {
    let theirs = view::of::<Container>(value_at(template, at)).volume_mounts;
    let holders = theirs.iter().filter_map(|mount| {
        Some((mount.mount_path.as_deref().filter(|it| file.starts_with(it))?, mount))
    });
    let (folder, mount) = match holders.max_by_key(|(folder, _)| folder.len()) {
        Some((_, mount)) if mount.name == NAME => return Ok(()),
        Some((folder, mount)) if mount.sub_path_expr.is_none() => (folder, mount),
        _ => return Err(PlanErrorKind::UnsharedFile(file.into()).located_at(at)),
    };
    let mount = json!({"name": mount.name, "mountPath": folder, "subPath": mount.sub_path, "readOnly": true});
    match ours.iter().find(|own| own.at("mountPath") == folder) {
        None => ours.push(mount),
        Some(own) if *own == mount => {}
        Some(_) => return Err(PlanErrorKind::MountClash(folder.into()).located_at(at)),
    }
    Ok(())
}

/// `existing` is the sidecar that an earlier inject wrote, with the record `earlier`. Its image is
/// kept, since other tools change it there.
///
/// People tag their own builds as they like, so a tag does not say which release an image is. The
/// image that an earlier release was given would refuse what we write now, and the pod would never
/// start. So the user has to name the image once more.
pub(crate) fn choose_image(
    wanted: Option<&str>,
    existing: Option<&Container>,
    earlier: &Original,
) -> Result<String, PlanError> {
    let default = format!("{NAME}:{VERSION}");
    let found = existing.and_then(|sidecar| sidecar.image.as_deref());
    match (wanted, found.filter(|image| *image != default && !EARLIER_DEFAULTS.contains(image))) {
        (Some(image), _) => Ok(image.into()),
        (None, None) => Ok(default),
        (None, Some(image)) if earlier.is_of_this_release() => Ok(image.into()),
        (None, Some(_)) => Err(PlanErrorKind::ImageOfEarlierRelease.located_at("/spec")),
    }
}

/// Keeps what has been added to the sidecar that was found. `volumes` are the pod's.
fn keep_tuning(ours: &mut Object, found: &Value, volumes: &Value) {
    for (key, theirs) in found.as_object().into_iter().flatten() {
        match (key.as_str(), ours.get_mut(key)) {
            // The API server writes this where there are none, and it should not show in `--diff`.
            ("resources", None) if *theirs == json!({}) => {
                drop(ours.insert(key.clone(), json!({})))
            }
            // These follow from the settings, and the resources have been made from the found ones.
            ("restartPolicy" | "resources", _) => {}
            // Earlier releases wrote one. It is one more way for the kubelet to kill the sidecar.
            ("livenessProbe", _) => {}
            // Earlier releases wrote this, which copies the app's text from our log into the pod's status.
            ("terminationMessagePolicy", _) if theirs == "FallbackToLogsOnError" => {}
            ("securityContext", Some(context)) => {
                let mut kept = theirs.as_object().cloned().unwrap_or_default();
                for needed in ["runAsUser", "runAsGroup", "seccompProfile", "appArmorProfile"] {
                    if let Some(value) = context.get(needed) {
                        kept.entry(needed).or_insert(value.clone());
                    }
                }
                *context = kept.into();
            }
            ("env", Some(Value::Array(variables))) => add_missing(variables, items(theirs), "name"),
            ("volumeMounts", Some(Value::Array(mounts))) => {
                let exists =
                    |mount: &&Value| items(volumes).any(|it| it.at("name") == mount.at("name"));
                add_missing(mounts, items(theirs).filter(exists), "mountPath");
            }
            // The API server's defaults for a port would otherwise show in `--diff`.
            ("ports", Some(ports))
                if ports.pointer("/0/containerPort") == theirs.pointer("/0/containerPort") =>
            {
                *ports = theirs.clone()
            }
            (_, Some(_)) => {}
            (_, None) => drop(ours.insert(key.clone(), theirs.clone())),
        }
    }
}

/// Where one of ours is there already with no more than the API server's defaults added, it stays so.
fn add_missing<'a>(ours: &mut Vec<Value>, theirs: impl Iterator<Item = &'a Value>, key: &str) {
    for item in theirs {
        match ours.iter_mut().find(|own| own.at(key) == item.at(key)) {
            Some(own) if is_part_of(own, item) => *own = item.clone(),
            Some(_) => {}
            None => ours.push(item.clone()),
        }
    }
}
