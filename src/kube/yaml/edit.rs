//! Finds the few changes that make a document mean a wanted value.

use serde_json::{Map, Value};

use super::{
    parse::Documents,
    splice::{Addition, Splicer},
    tree::{Anchors, Document, Key, Member, Node, NodeKind, merged},
};

impl Document<'_> {
    /// The document's text, changed to mean `wanted`. `None` unless reading it back proves that.
    pub fn rewrite(&self, wanted: &Value, is_json: bool) -> Option<String> {
        let mut original = Anchors::new();
        if self.source.get(self.range.clone())?.contains('&') {
            self.root.value(&Anchors::new(), &mut original);
        }
        let mut editor =
            Editor { splicer: Splicer::new(self, is_json), original, live: Anchors::new() };
        if !editor.edit_within(&self.root, wanted) {
            editor.splicer.replace_root(wanted);
        }
        let text = editor.splicer.finish()?;
        let mut reread = Documents::without_comments(&text);
        let is_right =
            reread.next_document().ok()??.means(wanted) && reread.next_document().ok()?.is_none();
        is_right.then_some(text)
    }
}

struct Editor<'a> {
    splicer: Splicer<'a>,
    original: Anchors,
    /// The anchors passed so far that survive our edits, with their new values. An alias may stay
    /// only if it will still mean what is wanted in its own place.
    live: Anchors,
}

impl Editor<'_> {
    /// False if the node can't be made to mean `wanted`, and must be written anew.
    fn edit_within(&mut self, node: &Node, wanted: &Value) -> bool {
        match (&node.kind, wanted) {
            (NodeKind::Scalar { value, .. }, _) if value == wanted => {}
            (NodeKind::Alias(id), _) if self.live.get(id) == Some(wanted) => {}
            (NodeKind::Collection { is_map: true, is_flow, members }, Value::Object(map))
                if self.can_edit(node, map.is_empty()) =>
            {
                self.edit_map(members, *is_flow, map);
            }
            (NodeKind::Collection { is_map: false, is_flow, members }, Value::Array(items))
                if self.can_edit(node, items.is_empty()) =>
            {
                self.edit_list(members, *is_flow, items);
            }
            _ => return self.keep_if_equal(node, wanted),
        }
        if node.anchor != 0 {
            self.live.insert(node.anchor, wanted.clone());
        }
        true
    }

    /// An empty collection has no member to take its layout from, and `[a: b]` has no braces.
    fn can_edit(&self, node: &Node, becomes_empty: bool) -> bool {
        let NodeKind::Collection { is_map, is_flow, members } = &node.kind else { return false };
        let is_bare_pair = *is_map
            && *is_flow
            && members.last().is_some_and(|last| last.value.span.end == node.span.end);
        !members.is_empty() && !becomes_empty && !is_bare_pair
    }

    fn keep_if_equal(&mut self, node: &Node, wanted: &Value) -> bool {
        let mut defined = Anchors::new();
        let is_equal = node.value(&self.live, &mut defined).as_ref() == Some(wanted);
        if is_equal {
            self.live.extend(defined);
        }
        is_equal
    }

    fn edit_member(&mut self, member: &Member, is_flow: bool, wanted: &Value) {
        if !self.edit_within(&member.value, wanted) {
            self.splicer.replace(member, is_flow, wanted);
        }
    }

    fn edit_map(&mut self, members: &[Member], is_flow: bool, wanted: &Map<String, Value>) {
        // For each key that the text gives, whether it gives the wanted value.
        let mut given = std::collections::HashMap::<&str, bool>::with_capacity(members.len());
        let mut kept = Vec::with_capacity(members.len());
        let mut after_merges = 0;
        for member in members {
            kept.push(match &member.key {
                Key::Name(name) => wanted.get(name).is_some_and(|value| {
                    self.edit_member(member, is_flow, value);
                    given.insert(name, true);
                    true
                }),
                _ => {
                    let mut defined = Anchors::new();
                    let base = member.value.value(&self.live, &mut defined).and_then(merged);
                    // A merged key can be overridden further down, but never taken away.
                    let gives = base.and_then(|base| {
                        let gives = base.iter().map(|(key, value)| {
                            let (key, wanted) = wanted.get_key_value(key)?;
                            (value == wanted || !given.contains_key(key.as_str()))
                                .then_some((key.as_str(), value == wanted))
                        });
                        gives.collect::<Option<Vec<_>>>()
                    });
                    gives.is_some_and(|gives| {
                        given.extend(gives);
                        self.live.extend(defined);
                        after_merges = kept.len() + 1;
                        true
                    })
                }
            });
        }
        let missing = wanted.iter().filter(|(key, _)| given.get(key.as_str()) != Some(&true));
        // A new handler takes the old one's place.
        let vacancy = kept.iter().enumerate().skip(after_merges).find(|(_, is_kept)| !**is_kept);
        let addition = Addition {
            at: vacancy.map_or(members.len(), |(index, _)| index),
            members: missing.map(|(key, value)| (Some(key.as_str()), value)).collect(),
        };
        self.splicer.regroup(members, is_flow, &kept, &addition);
    }

    /// We only ever add or remove one run of items, so the rest match up from both ends.
    fn edit_list(&mut self, members: &[Member], is_flow: bool, wanted: &[Value]) {
        let shorter = members.len().min(wanted.len());
        let is_same = |(member, wanted): &(&Member, &Value)| {
            let old = member.value.value(&self.original, &mut Anchors::new()).unwrap_or_default();
            old == **wanted || old.get("name").is_some_and(|name| wanted.get("name") == Some(name))
        };
        let tail = if members.len() == wanted.len() {
            0
        } else {
            members.iter().rev().zip(wanted.iter().rev()).take_while(is_same).count()
        };
        let head = shorter - tail;
        let mut kept = Vec::with_capacity(members.len());
        for (index, member) in members.iter().enumerate() {
            let from_end = members.len() - index;
            let partner = if index < head {
                Some(index)
            } else {
                (from_end <= tail).then(|| wanted.len() - from_end)
            };
            let partner = partner.and_then(|index| wanted.get(index));
            kept.push(
                partner.inspect(|wanted| self.edit_member(member, is_flow, wanted)).is_some(),
            );
        }
        let added = wanted.iter().skip(head).take(wanted.len() - shorter);
        let addition = Addition { at: head, members: added.map(|value| (None, value)).collect() };
        self.splicer.regroup(members, is_flow, &kept, &addition);
    }
}
