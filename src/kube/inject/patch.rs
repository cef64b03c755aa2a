//! The patch form. A merge only ever adds, so what must go has to be named: otherwise a live probe
//! would end up with its old handler and its new one.

use serde_json::{Value, json};

use super::plan::json::Get;

/// Adds to `new` a null for each field of `old` that it lacks, and a directive for each item.
pub fn name_removals(old: &Value, new: &mut Value) {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return };
    for (key, old) in old {
        match (new.entry(key).or_insert(Value::Null), merge_key(key)) {
            (Value::Array(new), Some(merge_key)) => name_removed_items(old, new, merge_key),
            (new, _) => name_removals(old, new),
        }
    }
}

/// For the lists that we change and that Kubernetes merges item by item.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "volumes" | "env" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        _ => None,
    }
}

fn name_removed_items(old: &Value, new: &mut Vec<Value>, merge_key: &str) {
    for old in old.as_array().into_iter().flatten() {
        if new.contains(old) {
            continue;
        }
        match new.iter_mut().find(|new| new.at(merge_key) == old.at(merge_key)) {
            Some(new) => name_removals(old, new),
            None => new.push(json!({merge_key: old.at(merge_key), "$patch": "delete"})),
        }
    }
}
