//! Decides what to do with one pod template: a template in, the changed template out. It does no
//! I/O, and knows nothing of the text that the template was read from.
//!
//! To *front* a probe is to point it at the sidecar and move its handler into the sidecar's
//! config. [`inject`] reads top to bottom in the order that things happen:
//!
//! 1. An injected template is taken back to its original (`eject`), by the `record` that the last
//!    inject left in it.
//! 2. Flags and annotations become `settings`.
//! 3. For each `container`, the probes to front are read (`probe`), and the fate of its
//!    startupProbe is settled (`startup`).
//! 4. Those containers are rewired, and the `sidecar` is added, with its `image` and `resources`.
//!
//! Pods stay untyped (`json`), so that fields which we don't know pass through.

mod container;
pub mod decision;
mod eject;
mod image;
pub mod json;
pub mod pod;
mod probe;
mod record;
mod resources;
pub mod settings;
mod sidecar;
mod startup;

pub use eject::eject;
use serde_json::Value;

use self::{
    container::GatedContainer,
    decision::{Decision, PlanError, PlanErrorKind},
    image::Image,
    json::{Get, items},
    pod::{FOLDER, NAME, containers, find_sidecar, has_probes},
    record::Record,
    settings::InjectSettings,
};
use crate::config::model::RawSettings;

/// Each of `flags` and `annotations` overrides what comes before it.
pub fn inject(
    template: &Value,
    flags: &RawSettings,
    annotations: &RawSettings,
) -> Result<Decision, PlanError> {
    let leave = |why: &str, is_miss| Ok(Decision::Leave { why: why.into(), is_miss });
    // An injected pod is first taken back to its original, so that doing it twice changes nothing.
    let existing = find_sidecar(template);
    let (mut pod, mut remembered) = match existing.map(Record::read).transpose()? {
        None => (template.clone(), RawSettings::new()),
        Some(None) => {
            return leave("it has a readylatch container that inject did not write", false);
        }
        Some(Some(record)) if existing.is_some_and(|ours| record.is_edited_by_hand(ours)) => {
            let why = "its sidecar's args or config were edited, and inject would undo that; \
                       to change them, eject, edit the original and inject again";
            return leave(why, false);
        }
        Some(Some(record)) => (eject::undo(template, &record)?, record.flags),
    };
    remembered.extend(flags.clone());
    let mut written = remembered.clone();
    written.extend(annotations.clone());
    let settings = InjectSettings::read(&written)
        .map_err(|error| PlanErrorKind::Setting("", error).at("/metadata/annotations"))?;
    if settings.inject == Some(false) {
        return leave("it opts out by annotation", false);
    }
    if !pod.at("spec").at("containers").is_array() {
        return Err(PlanError::wrong_type("/spec", "containers", "a list"));
    }
    if !has_probes(&pod) {
        return leave("it has no probes", false);
    }
    settings.check_names(&pod)?;
    let mut notes = Vec::new();
    let image = Image::choose(settings.image.as_deref(), existing);
    let gated = container::choose(&pod, &settings, &image, &mut notes)?;
    if gated.is_empty() {
        let why = if notes.is_empty() {
            "none of its probes was chosen".into()
        } else {
            notes.join("; ")
        };
        return leave(&why, !notes.is_empty());
    }
    if let Some(why) = obstacle(&pod, &settings, &gated) {
        return leave(&why, existing.is_none());
    }

    // The image is kept on the container itself, where other tools change it.
    remembered.remove("image");
    let mut record = Record::new(settings.port(), remembered);
    for container in &gated {
        container.rewire(&mut pod, &settings, gated.len() > 1, &mut record)?;
    }
    sidecar::add(&mut pod, existing, &gated, &settings, &image, record)?;
    if image.is_release_0_1 {
        notes.push("its image is taken to be of release 0.1, so it gets no --supervise; name a newer one with --image".into());
    }
    let summary =
        gated.iter().map(GatedContainer::summary).chain(notes).collect::<Vec<_>>().join("; ");
    Ok(Decision::Change { template: pod, summary })
}

fn obstacle(pod: &Value, settings: &InjectSettings, gated: &[GatedContainer]) -> Option<String> {
    let spec = pod.at("spec");
    let port = settings.port();
    let declares_port =
        containers(pod).flat_map(|c| items(c.at("ports"))).any(|p| *p.at("containerPort") == port);
    let is_job = matches!(spec.at("restartPolicy").as_str(), Some("Never" | "OnFailure"));
    let why = if spec.at("os").at("name") == "windows"
        || spec.at("nodeSelector").at("kubernetes.io/os") == "windows"
    {
        "it runs on Windows".into()
    } else if spec.at("hostNetwork") == true && settings.port.is_none() {
        "it uses the host's network, where two sidecars on one port would answer for each other; give it a --port of its own".into()
    } else if declares_port || gated.iter().any(|container| container.checks_port(port)) {
        format!("it uses port {port} itself; choose another with --port")
    } else if settings.is_classic() && is_job {
        "a classic sidecar would keep it from completing; use --layout native".into()
    } else if items(spec.at("volumes")).any(|volume| volume.at("name") == NAME)
        || containers(pod)
            .flat_map(|c| items(c.at("volumeMounts")))
            .any(|mount| mount.at("mountPath") == FOLDER)
    {
        format!("it already has a volume named {NAME}, or one mounted at {FOLDER}")
    } else {
        return None;
    };
    Some(why)
}
