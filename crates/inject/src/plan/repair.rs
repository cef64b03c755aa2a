//! Puts right what others have done to a pod that the webhook has injected.

use model::{Probe, config::RawSettings};
use serde_json::Value;

use super::{
    cluster::Context,
    decision::{Notes, PlanError, PlanErrorKind},
    eject,
    json::{Get, items, value_at},
    mesh,
    original::Original,
    resources,
    settings::{InjectSettings, overlay},
};
use crate::view::{self, NAME, Pod, probe_field};

pub enum Refit {
    Fitted(Value),
    /// The pod without the sidecar, and why it would be refused with it.
    Ejected(Value, String),
}

/// A webhook that was built before Kubernetes 1.28 drops the field that makes an init container a
/// sidecar, and the API server then refuses our hook.
pub fn restore_restart_policy(pod: &mut Value) {
    let is_ours = read_original(&view::of(pod)).is_some();
    let list = pod.pointer_mut("/spec/initContainers").and_then(Value::as_array_mut);
    let sidecar = list.into_iter().flatten().find(|it| is_ours && it.at("name") == NAME);
    if let Some(Value::Object(sidecar)) = sidecar {
        sidecar.entry("restartPolicy").or_insert("Always".into());
    }
}

/// The defaults and the namespace's settings that this sidecar was injected with.
pub fn inherited_settings(sidecar: &view::Container) -> Option<[RawSettings; 2]> {
    Original::read(sidecar).ok()?.map(|it| [it.flags, it.namespace_settings])
}

/// The pod as it was before inject. `None` if it has no sidecar, or one that was written by hand.
pub fn without_sidecar(pod: &Value) -> Option<Value> {
    eject::undo(pod, &read_original(&view::of(pod))?).ok()
}

/// Fits the sidecar's resources again, after a later webhook, such as VPA's, has changed the apps'.
pub(crate) fn refit(
    pod: &Value,
    annotations: &RawSettings,
    context: Context,
) -> Result<Refit, PlanError> {
    let (given, mut fitted, mut notes) = (view::of(pod), pod.clone(), Notes::default());
    let record = read_original(&given).ok_or(PlanErrorKind::DamagedRecord.located_at("/spec"))?;
    let original = eject::undo(pod, &record)?;
    let defaults = overlay(record.flags.clone(), &record.namespace_settings);
    let settings = InjectSettings::read(&overlay(defaults, annotations))
        .map_err(|error| PlanErrorKind::Setting("", error).located_at("/metadata/annotations"))?;
    let needed = resources::for_sidecar(&view::of(&original), None, &settings, context, &mut notes);
    // Istio may have pointed the probes at its proxy by now, and we could not give them back.
    if !mesh::is_injected_by_istio(&given)
        && let Some(why) = notes.refusals.pop()
    {
        return Ok(Refit::Ejected(original, why));
    }
    for list in ["/spec/initContainers", "/spec/containers"] {
        let containers = fitted.pointer_mut(list).and_then(Value::as_array_mut);
        let sidecar = containers.into_iter().flatten().find(|it| it.at("name") == NAME);
        if let (Some(Value::Object(sidecar)), false) = (sidecar, needed.is_null()) {
            let found = sidecar.entry("resources").or_insert(Value::Null);
            *found = resources::at_least(found, &needed);
        }
    }
    Ok(Refit::Fitted(fitted))
}

/// A second `kubectl apply` of a bare pod sets its probes and hooks back to those in the file. The
/// API server would refuse that, because they can't change. This returns the `updated` pod with ours
/// again. A real change to one of them stays, and is refused as it would be without us.
pub fn keep_injected(live: &Value, updated: &Value) -> Value {
    let mut kept = updated.clone();
    let original =
        read_original(&view::of(live)).and_then(|record| eject::undo(live, &record).ok());
    let containers = kept.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
    for container in containers.into_iter().flatten() {
        let name = container.at("name").clone();
        let [Some(live), Some(original)] = [Some(live), original.as_ref()]
            .map(|pod| items(value_at(pod?, "/spec/containers")).find(|it| *it.at("name") == name))
        else {
            continue;
        };
        for field in Probe::ALL.map(probe_field).into_iter().chain(["lifecycle"]) {
            keep_field(container, field, live, original);
        }
    }
    kept
}

/// A patch merges the file into the live pod, so a probe may be part the file's and part ours.
fn keep_field(parent: &mut Value, key: &str, live: &Value, original: &Value) {
    let (Value::Object(parent), live, original) = (parent, live.at(key), original.at(key)) else {
        return;
    };
    match parent.get_mut(key) {
        Some(updated) if updated == original && live.is_null() => drop(parent.shift_remove(key)),
        Some(updated) if updated == original => *updated = live.clone(),
        Some(updated) => {
            let keys = updated.as_object().into_iter().flatten().map(|(key, _)| key.clone());
            for key in Vec::from_iter(keys) {
                keep_field(updated, &key, live, original);
            }
        }
        None => {}
    }
}

fn read_original(pod: &Pod) -> Option<Original> {
    Original::read(pod.container(NAME)?).ok()?
}
