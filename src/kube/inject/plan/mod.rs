//! Decides what to do with one pod template: a template in, the changed template out. It does no
//! I/O, and knows nothing of the text that the template was read from.
//!
//! To *front* a probe is to point it at the sidecar and move its handler into the sidecar's
//! config. [`inject`] reads top to bottom in the order that things happen:
//!
//! 1. An injected template is taken back to its original (`eject`), by the `record` that the last
//!    inject left in it.
//! 2. Flags and annotations become `settings` and `container_settings`.
//! 3. For each `container`, the probes to front are read (`probe`), and a command may go to the
//!    `resident`. One with no `readiness` probe gets ours. The fate of its startupProbe is settled (`startup`), and its `holds` get their time.
//! 4. Unless there is an `obstacle`, we `rewire` those containers and give them our `hook`. The pod
//!    gets its `annotations`, some of them for its `mesh`, and the `sidecar`, with its `image`, its
//!    `resources` and any `tuning` that it had.
//! 5. Other objects in the input (`cluster`) shape those resources, may keep a probe for a
//!    `load_balancer`, and may give `warnings`. The user gets those and a `summary`.
//!
//! Pods stay untyped (`json`), so that fields which we don't know pass through.

mod amounts;
mod annotations;
pub mod cluster;
mod container;
pub mod container_settings;
pub mod decision;
mod eject;
mod holds;
mod hook;
mod image;
pub mod json;
mod limit_range;
mod load_balancer;
mod mesh;
mod obstacle;
pub mod pod;
mod probe;
mod quantity;
mod readiness;
mod record;
mod resident;
mod resources;
mod rewire;
pub mod settings;
mod sidecar;
mod startup;
mod summary;
mod tuning;
mod warnings;

use serde_json::Value;

pub use self::eject::eject;
use self::{
    cluster::Surroundings,
    container::{Chooser, GatedContainer},
    decision::{Decision, PlanError, PlanErrorKind},
    json::{Get, items},
    load_balancer::LoadBalancer,
    mesh::Mesh,
    pod::{find_sidecar, has_probes},
    record::Record,
    resources::Fitted,
    settings::{InjectSettings, overlay},
    sidecar::Sidecar,
};
use crate::config::setting::RawSettings;

/// Each of `flags` and `annotations` overrides what comes before it.
pub fn inject(
    template: &Value,
    flags: &RawSettings,
    annotations: &RawSettings,
    around: Surroundings,
) -> Result<Decision, PlanError> {
    let leave = |why: &str, is_miss| Ok(Decision::Leave { why: why.into(), is_miss });
    // An injected pod is first taken back to its original, so that doing it twice changes nothing.
    let existing = find_sidecar(template);
    let (mut pod, earlier) = match existing.map(Record::read).transpose()? {
        None => (template.clone(), Record::default()),
        Some(None) => {
            return leave("it has a readylatch container that inject did not write", false);
        }
        Some(Some(record)) => (eject::undo(template, &record)?, record),
    };
    // An earlier inject's work must not stay in force once the settings have taken it back.
    let leave_or_eject = |why: &str, is_miss: bool, original| match existing {
        Some(_) if !is_miss => Ok(Decision::Change {
            template: original,
            summary: format!("ejected, because {why}"),
            warnings: Vec::new(),
            refusals: Vec::new(),
        }),
        _ => leave(why, is_miss),
    };
    let (mut remembered, mut notes) = (overlay(earlier.flags.clone(), flags), Vec::new());
    let inherited = resident::for_runtime(remembered.clone(), annotations, &pod, &mut notes);
    let settings = InjectSettings::read(&overlay(inherited, annotations))
        .map_err(|error| PlanErrorKind::Setting("", error).at("/metadata/annotations"))?;
    if settings.inject == Some(false) {
        return leave_or_eject("it opts out", false, pod);
    }
    if existing.is_some_and(|ours| earlier.is_edited_by_hand(ours)) {
        let why = "its sidecar's args or config were edited, and inject would undo that; \
                   to change them, eject, edit the original and inject again";
        return leave(why, false);
    }
    if !pod.at("spec").at("containers").is_array() {
        return Err(PlanError::wrong_type("/spec", "containers", "a list"));
    }
    if !has_probes(&pod) && !settings.adds_probes() {
        return leave_or_eject("it has no probes", false, pod);
    }
    if mesh::is_injected_by_istio(template) {
        let why =
            "Istio has already injected it, and would capture our port; inject before Istio does";
        return leave(why, existing.is_none());
    }
    // A misspelt name must not take the sidecar away from a container that has it.
    let drops_a_gate = items(pod.at("spec").at("containers"))
        .filter_map(|container| container.at("name").as_str())
        .any(|name| earlier.containers.contains_key(name) && !settings.chooses_container(name));
    settings.check_names(&pod, drops_a_gate || annotations.contains_key("containers"))?;

    let load_balancer = LoadBalancer::detect(&pod, around).max(earlier.load_balancer);
    let with_added_probes = &eject::undo_but_for_added_probes(template, &earlier)?;
    let chooser =
        Chooser { settings: &settings, load_balancer, earlier: &earlier, with_added_probes };
    let mut unfronted = Vec::new();
    let mut gated = chooser.choose(&pod, &mut unfronted)?;
    if gated.is_empty() && unfronted.is_empty() {
        return leave_or_eject("none of its probes was chosen", false, pod);
    } else if gated.is_empty() {
        return leave(&unfronted.join("; "), true);
    }
    if let Some(why) = obstacle::find(&pod, &settings, &gated) {
        return leave(&why, existing.is_none());
    }

    let image = image::choose(settings.image.as_deref(), existing, &earlier)?;
    let mesh = settings.mesh.or(mesh::detect(&pod, around.all("Namespace"))).or(earlier.mesh);
    let mesh = mesh.unwrap_or(Mesh::None);
    let found = existing.map(|sidecar| tuning::found(sidecar, &earlier));
    let (kept, mut warnings) = (found.as_ref().and_then(|it| it.get("resources")), Vec::new());
    let Fitted { resources, refusals } =
        resources::for_sidecar(&pod, kept, &settings, around, &mut warnings);
    warnings.extend(warnings::about(&pod, &resources, settings.port(), mesh, around));
    if mesh == Mesh::Linkerd && gated.iter_mut().fold(false, |any, it| it.avoid_grpc() | any) {
        warnings.push("Linkerd does not authorise gRPC probes, so they became http; use --style exec to have the reason in events".into());
    }
    if mesh != Mesh::None && gated.iter().any(|it| holds::has_tcp_dependency(&it.spec)) {
        warnings.push("the mesh's proxy accepts every connection, so a tcp:// dependency never looks down; use an http:// or grpc:// check, or exclude its port from the mesh".into());
    }

    if gated.len() > 1 && gated.iter().any(GatedContainer::writes_to_our_folder) {
        warnings.push("a container keeps a file in /readylatch, so it can write there and change the checks that the others run; put the file on a volume of its own".into());
    }

    // The image is kept on the container itself, where other tools change it.
    remembered.remove("image");
    let mut record = Record::new(settings.port(), remembered);
    (record.mesh, record.load_balancer) = ((mesh != Mesh::None).then_some(mesh), load_balancer);
    for container in &gated {
        container.rewire(&mut pod, &settings, gated.len() > 1, &mut record)?;
    }
    let rewrites_probes = annotations::add(&mut pod, &settings, mesh, &mut record)?;
    if mesh == Mesh::Istio && rewrites_probes && gated.iter().any(GatedContainer::has_grpc) {
        warnings.push("Istio still rewrites the pod's probes, which drops the reason from a gRPC probe's event; use --style exec to keep it".into());
    }
    let (gated, settings, image, found) = (&gated[..], &settings, &*image, found.as_ref());
    sidecar::add(&mut pod, &Sidecar { gated, settings, image, resources, mesh, found }, record)?;
    let facts = gated.iter().map(GatedContainer::summary).chain(unfronted).chain(notes);
    let summary = Vec::from_iter(facts).join("; ");
    Ok(Decision::Change { template: pod, summary, warnings, refusals })
}
