//! A parsed document that knows where each of its parts is in the text.

use std::{collections::HashMap, ops::Range};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Number, Value};

pub(crate) struct Document<'a> {
    /// The whole stream. Every position is an offset into it.
    pub(super) source: &'a str,
    pub range: Range<usize>,
    pub(super) root: Node,
    pub(super) comments: Vec<Range<usize>>,
    /// Whether this document indents a list below its key.
    pub(super) indents_lists: bool,
}

pub(super) struct Node {
    pub kind: NodeKind,
    /// From its anchor or tag, if any, to its last character.
    pub span: Range<usize>,
    pub line: usize,
    /// 0 for none.
    pub anchor: usize,
}

pub(super) enum NodeKind {
    Scalar { value: Value, is_block: bool },
    Alias(usize),
    Collection { is_map: bool, is_flow: bool, members: Vec<Member> },
}

/// A map's entry or a list's item.
pub(super) struct Member {
    /// Where its key or its dash is.
    pub start: usize,
    pub key: Key,
    pub value: Node,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    /// In a list.
    None,
    Name(String),
    /// `<<`
    Merge,
}

pub(super) type Anchors = HashMap<usize, Value>;

impl Node {
    /// The value, given the anchors defined before this node. Its own are added to `defined`.
    /// `None` if an alias has lost its anchor, or a merge key is not given maps.
    pub(crate) fn value(&self, earlier: &Anchors, defined: &mut Anchors) -> Option<Value> {
        let value = match &self.kind {
            NodeKind::Scalar { value, .. } => value.clone(),
            NodeKind::Alias(id) => defined.get(id).or(earlier.get(id))?.clone(),
            NodeKind::Collection { is_map: false, members, .. } => {
                let items = members.iter().map(|item| item.value.value(earlier, defined));
                Value::Array(items.collect::<Option<_>>()?)
            }
            NodeKind::Collection { members, .. } => {
                let mut map = Map::with_capacity(members.len());
                for member in members {
                    let value = member.value.value(earlier, defined)?;
                    match &member.key {
                        Key::Name(name) => drop(map.insert(name.clone(), value)),
                        // Unlike the specification, kubectl lets a merge override earlier keys.
                        _ => map.extend(merged(value)?),
                    }
                }
                Value::Object(map)
            }
        };
        if self.anchor != 0 {
            defined.insert(self.anchor, value.clone());
        }
        Some(value)
    }

    /// Compares without building the value. False for whatever has an alias or a merge key.
    fn plainly_means(&self, wanted: &Value) -> bool {
        match (&self.kind, wanted) {
            (NodeKind::Scalar { value, .. }, _) => value == wanted,
            (NodeKind::Collection { is_map: false, members, .. }, Value::Array(items)) => {
                members.len() == items.len()
                    && members.iter().zip(items).all(|(m, item)| m.value.plainly_means(item))
            }
            (NodeKind::Collection { is_map: true, members, .. }, Value::Object(map)) => {
                let mut members = Vec::from_iter(members.iter().map(|m| (&m.key, &m.value)));
                let mut entries = Vec::from_iter(map);
                members.sort_unstable_by_key(|(key, _)| *key);
                entries.sort_unstable_by_key(|(key, _)| *key);
                members.len() == entries.len()
                    && members.into_iter().zip(entries).all(|((key, node), (name, value))| {
                        matches!(key, Key::Name(key) if key == name) && node.plainly_means(value)
                    })
            }
            _ => false,
        }
    }
}

/// What a merge key brings in. In a list of maps, the earlier ones win.
pub(super) fn merged(value: Value) -> Option<Map<String, Value>> {
    match value {
        Value::Object(map) => Some(map),
        Value::Array(maps) => maps.into_iter().rev().try_fold(Map::new(), |mut all, map| {
            all.extend(merged(map)?);
            Some(all)
        }),
        _ => None,
    }
}

impl Document<'_> {
    pub(crate) fn value(&self) -> Option<Value> {
        self.root.value(&Anchors::new(), &mut Anchors::new())
    }

    pub(crate) fn means(&self, wanted: &Value) -> bool {
        self.root.plainly_means(wanted) || self.value().as_ref() == Some(wanted)
    }

    /// The line of the node that a JSON pointer names, or of the nearest one above it.
    pub(crate) fn line_of(&self, pointer: &str) -> usize {
        let mut node = &self.root;
        for step in pointer.split('/').skip(1).map(|step| step.replace("~1", "/")) {
            let NodeKind::Collection { is_map, members, .. } = &node.kind else { break };
            let member = if *is_map {
                members
                    .iter()
                    .rfind(|member| matches!(&member.key, Key::Name(name) if *name == step))
            } else {
                step.parse().ok().and_then(|index: usize| members.get(index))
            };
            let Some(member) = member else { break };
            node = &member.value;
        }
        node.line
    }
}

/// Slicing that can't panic.
pub(super) fn slice(text: &str, range: impl std::slice::SliceIndex<str, Output = str>) -> &str {
    text.get(range).unwrap_or_default()
}

/// Where the line that holds `position` ends, before any CR or LF.
pub(super) fn line_end(text: &str, position: usize) -> usize {
    slice(text, position..).find(['\r', '\n']).map_or(text.len(), |length| position + length)
}

/// What stands before `position` on its line. It gives up on a very long line, which is JSON on
/// one line and has no indentation to follow.
pub(super) fn line_before(text: &str, position: usize) -> Option<&str> {
    let before = slice(text, ..position);
    let length = before.bytes().rev().take(512).position(|byte| matches!(byte, b'\n' | b'\r'));
    let line = slice(before, position - length.or((position < 512).then_some(position))?..);
    Some(line.trim_start_matches('\u{feff}'))
}

/// What a scalar means to kubectl, which reads YAML 1.1: `0400` is 256, and `on` is true.
pub(crate) fn tagged(text: &str, core_tag: Option<&str>) -> Value {
    match core_tag {
        Some("int" | "float" | "bool" | "null") => plain(text),
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
            bytes.map_or_else(|_| text.into(), |bytes| String::from_utf8_lossy(&bytes).into())
        }
        _ => text.into(),
    }
}

pub(crate) fn plain(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ => number(text).map_or_else(|| text.into(), Value::Number),
    }
}

/// In any spelling of upper and lower case, since readers differ there.
pub(crate) fn could_be_other_than_text(text: &str) -> bool {
    !plain(&text.to_ascii_lowercase()).is_string()
}

fn number(text: &str) -> Option<Number> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| {
        let is_decimal = text.chars().all(|c| c.is_ascii_digit() || "+-.eE".contains(c));
        let float: f64 = if is_decimal { text.parse().ok()? } else { return None };
        // On its way through JSON, 1.0 becomes 1.
        if float.fract() == 0.0 && float.abs() < 1e15 {
            Some((float as i64).into())
        } else {
            Number::from_f64(float)
        }
    })
}

fn integer(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (radix, digits) = [(16, "0x"), (8, "0o"), (2, "0b"), (8, "0")]
        .into_iter()
        .find_map(|(radix, prefix)| {
            Some((radix, unsigned.strip_prefix(prefix).filter(|rest| !rest.is_empty())?))
        })
        .unwrap_or((10, &unsigned));
    let magnitude = u64::from_str_radix(digits, radix).ok()?;
    if digits.starts_with('+') {
        None
    } else if text.starts_with('-') {
        0_i64.checked_sub_unsigned(magnitude).map(Number::from)
    } else {
        Some(magnitude.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The values are those that `kubectl label --local -o json` prints.
    #[test]
    fn plain_scalars_mean_what_kubectl_takes_them_to() {
        let texts = "0400 0o17 0x1F 1_000 0b11 089 1e3 1. .5 +1 yes Y n oN ~ 2001-01-01 12:30 -0b11 0_7 1e400 _1 1e 0";
        assert_eq!(
            Value::from_iter(texts.split(' ').map(plain)),
            json!([
                256,
                15,
                31,
                1000,
                3,
                89,
                1000,
                1,
                0.5,
                1,
                true,
                true,
                false,
                "oN",
                null,
                "2001-01-01",
                "12:30",
                -3,
                7,
                "1e400",
                "_1",
                "1e",
                0
            ])
        );
    }
}
