//! Changes untyped objects, so that the fields which we don't know pass through.

use serde_json::{Map, Value, json};

use super::decision::PlanError;

pub(crate) type Object = Map<String, Value>;

pub trait Get {
    /// Null where there is nothing.
    fn at(&self, key: &str) -> &Value;
}

impl Get for Value {
    fn at(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&Value::Null)
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

pub(crate) fn object_at<'a>(
    root: &'a mut Value,
    pointer: &str,
) -> Result<&'a mut Object, PlanError> {
    let (parent, key) = pointer.rsplit_once('/').unwrap_or_default();
    root.pointer_mut(pointer)
        .and_then(Value::as_object_mut)
        .ok_or_else(|| PlanError::wrong_type(parent, key, "a map"))
}

/// The fields that were there but empty, as `null`, `[]` or `{}`. `eject` must tell them from
/// those that we created.
pub(crate) type EmptyFields = Object;

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.is_empty(),
        Value::String(text) => text.is_empty(),
        other => other.is_null(),
    }
}

/// A field that is about to be added to. It is made `empty` if it was missing or null.
pub(crate) fn open<'a>(
    parent: &'a mut Object,
    key: &str,
    empty: Value,
    blanks: &mut EmptyFields,
) -> &'a mut Value {
    if let Some(blank) = parent.get(key).filter(|value| is_blank(value)) {
        blanks.insert(key.into(), blank.clone());
    }
    let field = parent.entry(key).or_insert(Value::Null);
    if field.is_null() {
        *field = empty;
    }
    field
}

pub(crate) fn open_list<'a>(
    parent: &'a mut Object,
    at: &str,
    key: &str,
    blanks: &mut EmptyFields,
) -> Result<&'a mut Vec<Value>, PlanError> {
    let list = open(parent, key, Value::Array(Vec::new()), blanks).as_array_mut();
    list.ok_or_else(|| PlanError::wrong_type(at, key, "a list"))
}

pub(crate) fn open_map<'a>(
    parent: &'a mut Object,
    at: &str,
    key: &str,
    blanks: &mut EmptyFields,
) -> Result<&'a mut Object, PlanError> {
    let map = open(parent, key, Value::Object(Object::new()), blanks).as_object_mut();
    map.ok_or_else(|| PlanError::wrong_type(at, key, "a map"))
}

/// Undoes [`open`]: takes our part out of a field, and puts it back as it was if nothing is left.
pub(crate) fn close(
    parent: &mut Object,
    key: &str,
    blanks: &EmptyFields,
    take_out: impl FnOnce(&mut Value),
) {
    let Some(field) = parent.get_mut(key).filter(|field| !is_blank(field)) else { return };
    take_out(field);
    match blanks.get(key) {
        _ if !is_blank(field) => {}
        Some(blank) => *field = blank.clone(),
        None => drop(parent.shift_remove(key)),
    }
}

pub(crate) fn remove_named(parent: &mut Object, key: &str, name: &str, blanks: &EmptyFields) {
    close(parent, key, blanks, |list| {
        if let Some(list) = list.as_array_mut() {
            list.retain(|item| item.at("name") != name);
        }
    });
}

/// Whether `whole` is the same, except that its maps may have more fields.
pub(crate) fn is_part_of(part: &Value, whole: &Value) -> bool {
    match part {
        Value::Object(map) => map.iter().all(|(key, value)| is_part_of(value, whole.at(key))),
        _ => part == whole,
    }
}

/// Removes every field that is null, at any depth.
pub(crate) fn without_nulls(mut value: Value) -> Value {
    fn remove_nulls(value: &mut Value) {
        match value {
            Value::Object(object) => {
                object.retain(|_, field| !field.is_null());
                object.values_mut().for_each(remove_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(remove_nulls),
            _ => {}
        }
    }
    remove_nulls(&mut value);
    value
}

/// The kubelet expands `$(NAME)` in a container's arguments and variables, and turns `$$` into `$`
/// (`ExpandContainerCommandAndArgs` in pkg/kubelet/container/helpers.go).
pub(crate) fn escape_dollars(text: &str) -> String {
    text.replace('$', "$$")
}

/// The part of an object that a JSON pointer names, or null.
pub fn value_at<'a>(root: &'a Value, pointer: &str) -> &'a Value {
    root.pointer(pointer).unwrap_or(&Value::Null)
}

/// A variable that the kubelet fills from this field of the pod.
pub(crate) fn field_variable(name: &str, field: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}
