//! The annotations that inject adds to a pod, and eject removes.

use serde_json::Value;

use super::{
    decision::PlanError,
    json::{Blanks, Object, close, object_at, open, open_map},
    mesh::{self, EXCLUDED_PORTS, Mesh, REWRITES_PROBES},
    pod::NAME,
    record::Record,
    settings::InjectSettings,
};

/// Without it, the cluster autoscaler won't remove a node while the pod has an emptyDir on disk.
const EVICTABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
/// Without it, `kubectl logs` and `kubectl exec` would pick a classic sidecar, which comes first.
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Returns whether Istio will pass the pod's probes through its agent, which makes them depend on
/// it and drops the message of a gRPC probe.
pub fn add(
    pod: &mut Value,
    settings: &InjectSettings,
    mesh: Mesh,
    record: &mut Record,
) -> Result<bool, PlanError> {
    let first_app = pod.pointer("/spec/containers/0/name").cloned().unwrap_or_default();
    let needs_rewrite = mesh::needs_probe_rewrite(pod, record.port);
    let blanks = &mut record.blanks;
    let metadata = open_map(object_at(pod, "")?, "", "metadata", blanks)?;
    let annotations = open_map(metadata, "/metadata", "annotations", blanks)?;
    let add_unless_set = |annotations: &mut Object, key: &str, value| {
        !annotations.contains_key(key) && annotations.insert(key.into(), value).is_none()
    };
    record.added_default_container =
        settings.is_classic() && add_unless_set(annotations, DEFAULT_CONTAINER, first_app);
    record.was_evictable = !add_to_list(annotations, EVICTABLE_VOLUMES, NAME, blanks)?;
    if mesh != Mesh::Istio {
        return Ok(false);
    }
    record.excluded_port =
        add_to_list(annotations, EXCLUDED_PORTS, &record.port.to_string(), blanks)?;
    record.stopped_probe_rewrite =
        !needs_rewrite && add_unless_set(annotations, REWRITES_PROBES, "false".into());
    Ok(annotations.get(REWRITES_PROBES).is_none_or(|rewrites| rewrites != "false"))
}

pub fn remove(annotations: &mut Object, record: &Record) {
    for (key, was_added) in [
        (DEFAULT_CONTAINER, record.added_default_container),
        (REWRITES_PROBES, record.stopped_probe_rewrite),
    ] {
        if was_added {
            annotations.shift_remove(key);
        }
    }
    let port = record.port.to_string();
    for (key, word, was_added) in [
        (EVICTABLE_VOLUMES, NAME, !record.was_evictable),
        (EXCLUDED_PORTS, &port, record.excluded_port),
    ] {
        if was_added {
            close(annotations, key, &record.blanks, |list| {
                let words = list.as_str().unwrap_or_default().split(',');
                *list = Vec::from_iter(words.filter(|other| *other != word)).join(",").into();
            });
        }
    }
}

/// Adds a word to an annotation that is a list with commas, and says whether it was missing.
fn add_to_list(
    annotations: &mut Object,
    key: &str,
    word: &str,
    blanks: &mut Blanks,
) -> Result<bool, PlanError> {
    let list = open(annotations, key, "".into(), blanks);
    *list = match list.as_str() {
        Some("") => word.into(),
        Some(all) if all.split(',').any(|other| other.trim() == word) => return Ok(false),
        Some(others) => format!("{others},{word}").into(),
        None => return Err(PlanError::wrong_type("/metadata/annotations", key, "text")),
    };
    Ok(true)
}
