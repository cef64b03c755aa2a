//! Finds the few changes that make a document mean a wanted value.

use std::ops::Range;

use serde_json::{Map, Value};

use super::{
    emit::{EmitStyle, indented},
    parse::Documents,
    tree::{Anchors, Document, Key, Member, Node, NodeKind, line_before, line_end, merged, slice},
};

/// The document's text, changed to mean `wanted`. `None` unless reading it back proves that.
pub(crate) fn rewrite(document: &Document, wanted: &Value, is_json: bool) -> Option<String> {
    let mut original = Anchors::new();
    if document.source.get(document.range.clone())?.contains('&') {
        document.root.value(&Anchors::new(), &mut original);
    }
    let mut editor =
        Editor { splicer: Splicer::new(document, is_json), original, live: Anchors::new() };
    if !editor.edit_within(&document.root, wanted) {
        editor.splicer.replace_root(wanted);
    }
    let text = editor.splicer.finish()?;
    let mut reread = Documents::without_comments(&text);
    let is_right =
        reread.next_document().ok()??.means(wanted) && reread.next_document().ok()?.is_none();
    is_right.then_some(text)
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

/// Turns changes of members into changes of text. No comment is lost.
pub(crate) struct Splicer<'a> {
    document: &'a Document<'a>,
    source: &'a str,
    json_indent: Option<&'a str>,
    edits: Vec<(Range<usize>, String)>,
}

/// New members, to stand before the member with this index or in its place.
pub(crate) struct Addition<'a> {
    pub at: usize,
    pub members: Vec<(Option<&'a str>, &'a Value)>,
}

impl<'a> Splicer<'a> {
    pub(crate) fn new(document: &'a Document<'a>, is_json: bool) -> Self {
        let source = document.source;
        let second_line =
            slice(source, document.root.span.clone()).lines().nth(1).unwrap_or_default();
        let indent = slice(second_line, ..second_line.len() - second_line.trim_start().len());
        // An item of a List is indented as a whole.
        let margin = line_before(source, document.root.span.start).unwrap_or_default();
        let indent = indent.strip_prefix(margin).unwrap_or(indent);
        Self { document, source, json_indent: is_json.then_some(indent), edits: Vec::new() }
    }

    fn emit_style(&self, is_flow: bool) -> EmitStyle<'a> {
        match self.json_indent {
            Some(indent) => EmitStyle::Json { indent },
            None if is_flow => EmitStyle::Flow,
            None => EmitStyle::Block { indents_lists: self.document.indents_lists },
        }
    }

    pub(crate) fn replace_root(&mut self, value: &Value) {
        self.edits.push((self.document.root.span.clone(), self.emit_style(true).value(value)));
    }

    pub(crate) fn replace(&mut self, member: &Member, is_flow: bool, value: &Value) {
        let key = if let Key::Name(name) = &member.key { Some(name.as_str()) } else { None };
        let was_literal = matches!(member.value.kind, NodeKind::Scalar { is_block: true, .. });
        let is_literal = was_literal && value.is_string();
        self.overwrite(member, &self.emit_style(is_flow).member(key, value, is_literal));
    }

    fn overwrite(&mut self, member: &Member, text: &str) {
        let range = member.start..member.value.span.end;
        let space = if self.begins_line(member) { "" } else { " " };
        let comments: String =
            self.comments_in(&range).map(|comment| format!("{space}{comment}\n")).collect();
        self.edits.push((range, indented(&(comments + text), &self.indent_of(member))));
    }

    /// Removes the members that are not kept, and adds the new ones.
    pub(crate) fn regroup(
        &mut self,
        members: &[Member],
        is_flow: bool,
        kept: &[bool],
        addition: &Addition,
    ) {
        if addition.members.is_empty() && !kept.contains(&false) {
            return;
        }
        let Some(model) = members.get(addition.at).or(members.last()) else { return };
        let separator = match (is_flow, self.begins_line(model)) {
            (false, _) => "\n",
            (true, true) => ",\n",
            (true, false) => ", ",
        };
        let emit_style = match self.emit_style(is_flow) {
            EmitStyle::Json { .. } if !self.begins_line(model) => EmitStyle::Json { indent: "" },
            emit_style => emit_style,
        };
        let texts =
            addition.members.iter().map(|(key, value)| emit_style.member(*key, value, false));
        let text = texts.collect::<Vec<_>>().join(separator);
        let takes_a_place = !text.is_empty() && kept.get(addition.at) == Some(&false);
        let mut has_predecessor = false;
        for (index, (member, is_kept)) in members.iter().zip(kept).enumerate() {
            if takes_a_place && index == addition.at {
                self.overwrite(member, &text);
            } else if !is_kept && is_flow {
                // Each member takes one comma with it.
                let previous = if has_predecessor { index.checked_sub(1) } else { None };
                let previous = previous.and_then(|index| members.get(index));
                let range = match (previous, members.get(index + 1)) {
                    (Some(previous), _) => previous.value.span.end..member.value.span.end,
                    (None, next) => {
                        member.start..next.map_or(member.value.span.end, |next| next.start)
                    }
                };
                let comments: String =
                    self.comments_in(&range).map(|comment| format!(" {comment}\n")).collect();
                self.edits.push((range, indented(&comments, &self.indent_of(member))));
                continue;
            } else if !is_kept {
                self.remove_lines(member);
            }
            has_predecessor = true;
        }
        if text.is_empty() || takes_a_place {
            return;
        }
        let (at, text) = match addition.at.checked_sub(1).and_then(|index| members.get(index)) {
            Some(previous) if is_flow => (previous.value.span.end, format!("{separator}{text}")),
            Some(previous) => (line_end(self.source, previous.value.span.end), format!("\n{text}")),
            None if is_flow || !self.begins_line(model) => {
                (model.start, format!("{text}{separator}"))
            }
            None => (self.above_comments(model), format!("\n{text}")),
        };
        self.edits.push((at..at, indented(&text, &self.indent_of(model))));
    }

    fn remove_lines(&mut self, member: &Member) {
        // The first key of a list's item shares its line with the dash, which has to stay.
        let (true, Some(start)) = (self.begins_line(member), self.previous_line_end(member.start))
        else {
            return self.overwrite(member, "");
        };
        let range = start..line_end(self.source, member.value.span.end);
        let comments: String =
            self.comments_in(&range).map(|comment| format!("\n{comment}")).collect();
        self.edits.push((range, indented(&comments, &self.indent_of(member))));
    }

    /// The comments above an item are about that item, so a new first item goes above them.
    fn above_comments(&self, member: &Member) -> usize {
        let mut at = member.start;
        while let Some(end) = self.previous_line_end(at) {
            at = end;
            if !line_before(self.source, at).is_some_and(|line| line.trim_start().starts_with('#'))
            {
                break;
            }
        }
        at
    }

    fn previous_line_end(&self, position: usize) -> Option<usize> {
        let before = slice(self.source, ..position - line_before(self.source, position)?.len());
        let without_break = before.strip_suffix("\r\n").or(before.strip_suffix(['\r', '\n']))?;
        Some(without_break.len()).filter(|end| *end >= self.document.range.start)
    }

    fn begins_line(&self, member: &Member) -> bool {
        line_before(self.source, member.start).is_some_and(|before| before.trim().is_empty())
    }

    fn indent_of(&self, member: &Member) -> String {
        let before = line_before(self.source, member.start).unwrap_or_default();
        if self.json_indent.is_some() {
            return before.chars().take_while(|c| c.is_whitespace()).collect();
        }
        " ".repeat(before.chars().count())
    }

    fn comments_in(&self, range: &Range<usize>) -> impl Iterator<Item = &'a str> + use<'a> {
        let (comments, source, end) = (&self.document.comments, self.source, range.end);
        let first = comments.partition_point(|comment| comment.start < range.start);
        let later = comments.get(first..).unwrap_or_default();
        let within = later.iter().take_while(move |comment| comment.start < end);
        within.map(move |comment| slice(source, comment.clone()))
    }

    /// The document's new text, or `None` if two edits collide.
    pub(crate) fn finish(mut self) -> Option<String> {
        let Range { start, end } = self.document.range;
        let uses_crlf = slice(self.source, start..end).contains("\r\n");
        // Stable, so that at one place what belongs to an inner collection comes first.
        self.edits.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut text, mut done) = (String::new(), start);
        for (range, new) in self.edits {
            text.push_str(self.source.get(done..range.start)?);
            text.push_str(&if uses_crlf { new.replace('\n', "\r\n") } else { new });
            done = range.end;
        }
        text.push_str(self.source.get(done..end)?);
        Some(text)
    }
}
