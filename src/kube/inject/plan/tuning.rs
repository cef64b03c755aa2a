//! What a second inject keeps of the sidecar that it finds, because people and other tools tune it.

use serde_json::{Value, json};

use super::{
    json::{Get, Object, is_part_of, items},
    record::Record,
    resources,
};

/// The sidecar as it was found, less the defaults of earlier releases.
pub fn found(sidecar: &Value, record: &Record) -> Value {
    let mut found = sidecar.as_object().cloned().unwrap_or_default();
    found.retain(|key, value| {
        key != "resources" || record.fitted || !resources::is_earlier_default(value)
    });
    if !record.fitted
        && let Some(Value::Object(context)) = found.get_mut("securityContext")
    {
        context.retain(|_, value| *value != json!({"type": "RuntimeDefault"}));
    }
    found.into()
}

/// `volumes` are the pod's.
pub fn keep(ours: &mut Object, found: &Value, volumes: &Value) {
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
