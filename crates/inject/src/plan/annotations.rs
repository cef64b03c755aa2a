//! The annotations that inject adds to a pod, and eject removes.

use serde_json::Value;

use super::{
    decision::PlanError,
    json::{EmptyFields, Object, close, object_at, open, open_map, value_at},
    mesh::{self, Mesh},
    original::Original,
    settings::InjectSettings,
};
use crate::view::{self, NAME};

/// Without it, the cluster autoscaler won't remove a node while the pod has an emptyDir on disk.
const EVICTABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
/// Without it, `kubectl logs` and `kubectl exec` would pick a classic sidecar, which comes first.
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Returns whether the mesh will pass the pod's probes through its proxy.
pub(crate) fn add(
    pod: &mut Value,
    settings: &InjectSettings,
    mesh: Mesh,
    record: &mut Original,
) -> Result<bool, PlanError> {
    let first_app = value_at(pod, "/spec/containers/0/name").clone();
    let needs_rewrite = mesh::needs_probe_rewrite(&view::of(pod), record.port);
    let blanks = &mut record.blanks;
    let metadata = open_map(object_at(pod, "")?, "", "metadata", blanks)?;
    let annotations = open_map(metadata, "/metadata", "annotations", blanks)?;
    let add_unless_set = |annotations: &mut Object, key: &str, value| {
        !annotations.contains_key(key) && annotations.insert(key.into(), value).is_none()
    };
    record.added_default_container =
        settings.is_classic() && add_unless_set(annotations, DEFAULT_CONTAINER, first_app);
    record.was_evictable = !add_to_list(annotations, EVICTABLE_VOLUMES, NAME, blanks)?;
    let Some(names) = mesh.annotations() else { return Ok(false) };
    record.excluded_port =
        add_to_list(annotations, names.excluded_ports, &record.port.to_string(), blanks)?;
    record.stopped_probe_rewrite =
        !needs_rewrite && add_unless_set(annotations, names.rewrites_probes, "false".into());
    Ok(annotations.get(names.rewrites_probes).is_none_or(|rewrites| rewrites != "false"))
}

pub(crate) fn remove(annotations: &mut Object, record: &Original) {
    if record.added_default_container {
        annotations.shift_remove(DEFAULT_CONTAINER);
    }
    if !record.was_evictable {
        remove_from_list(annotations, EVICTABLE_VOLUMES, NAME, &record.blanks);
    }
    let Some(names) = record.mesh.and_then(Mesh::annotations) else { return };
    if record.stopped_probe_rewrite {
        annotations.shift_remove(names.rewrites_probes);
    }
    if record.excluded_port {
        let port = record.port.to_string();
        remove_from_list(annotations, names.excluded_ports, &port, &record.blanks);
    }
}

fn remove_from_list(annotations: &mut Object, key: &str, word: &str, blanks: &EmptyFields) {
    close(annotations, key, blanks, |list| {
        let words = list.as_str().unwrap_or_default().split(',');
        *list = Vec::from_iter(words.filter(|other| *other != word)).join(",").into();
    });
}

/// Adds a word to an annotation that is a list with commas, and says whether it was missing.
fn add_to_list(
    annotations: &mut Object,
    key: &str,
    word: &str,
    blanks: &mut EmptyFields,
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
