//! A parsed document that knows where each of its parts is in the text.

use std::{collections::HashMap, ops::Range};

use serde_json::{Map, Value};

pub struct Document<'a> {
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
    pub fn value(&self, earlier: &Anchors, defined: &mut Anchors) -> Option<Value> {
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
    pub fn value(&self) -> Option<Value> {
        self.root.value(&Anchors::new(), &mut Anchors::new())
    }

    pub fn means(&self, wanted: &Value) -> bool {
        self.root.plainly_means(wanted) || self.value().as_ref() == Some(wanted)
    }

    /// The line of the node that a JSON pointer names, or of the nearest one above it.
    pub fn line_of(&self, pointer: &str) -> usize {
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
