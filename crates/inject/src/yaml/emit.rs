//! Writes new values, in the manner of the text around them.

use std::borrow::Cow;

use model::text::inert_json;
use serde::Serialize;
use serde_json::{Value, ser::PrettyFormatter};

use super::tree;

const MAX_FLOW_LIST_BYTES: usize = 100;

#[derive(Clone, Copy)]
pub(crate) enum EmitStyle<'a> {
    Block {
        indents_lists: bool,
    },
    Flow,
    /// `indent` is empty for JSON on one line.
    Json {
        indent: &'a str,
    },
}

pub(crate) fn document(value: &Value) -> String {
    Block::written(true, |block| block.value(value, 0, false)) + "\n"
}

impl EmitStyle<'_> {
    /// An entry, or an item if there is no key. Later lines are relative to the first.
    /// A `|` text swallows what follows it, so the last value is one only if that is safe.
    pub(crate) fn member(
        self,
        key: Option<&str>,
        value: &Value,
        may_end_in_literal: bool,
    ) -> String {
        match (self, key) {
            (Self::Block { indents_lists }, _) => Block::written(indents_lists, |block| {
                block.member(key, value, 0, may_end_in_literal)
            }),
            (Self::Flow, Some(key)) => format!("{}: {}", string(key, true), flow(value)),
            (Self::Json { .. }, Some(key)) => format!("{}: {}", quoted(key), self.value(value)),
            (_, None) => self.value(value),
        }
    }

    pub(crate) fn value(self, value: &Value) -> String {
        match self {
            Self::Block { indents_lists } => {
                Block::written(indents_lists, |block| block.value(value, 0, false))
            }
            Self::Flow => flow(value),
            Self::Json { indent: "" } => inert_json(&value.to_string()),
            Self::Json { indent } => {
                let mut bytes = Vec::new();
                let formatter = PrettyFormatter::with_indent(indent.as_bytes());
                value
                    .serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, formatter))
                    .ok();
                inert_json(&String::from_utf8_lossy(&bytes))
            }
        }
    }
}

struct Block {
    text: String,
    indents_lists: bool,
}

impl Block {
    fn written(indents_lists: bool, write: impl FnOnce(&mut Self)) -> String {
        let mut block = Self { text: String::new(), indents_lists };
        write(&mut block);
        block.text
    }

    fn new_line(&mut self, depth: usize) {
        self.text.push('\n');
        (0..depth).for_each(|_| self.text.push_str("  "));
    }

    fn value(&mut self, value: &Value, depth: usize, may_end_in_literal: bool) {
        let members: Vec<_> = match value {
            Value::Object(map) if !is_inline(value) => {
                map.iter().map(|(key, value)| (Some(key.as_str()), value)).collect()
            }
            Value::Array(items) if !is_inline(value) => {
                items.iter().map(|value| (None, value)).collect()
            }
            Value::String(text) if may_end_in_literal && suits_literal(text) => {
                self.text.push('|');
                return text.lines().for_each(|line| {
                    self.new_line(depth);
                    self.text.push_str(line);
                });
            }
            Value::String(text) => return self.text.push_str(&string(text, false)),
            _ => return self.text.push_str(&flow(value)),
        };
        for (index, (key, value)) in members.iter().enumerate() {
            if index > 0 {
                self.new_line(depth);
            }
            self.member(*key, value, depth, may_end_in_literal || index + 1 < members.len());
        }
    }

    fn member(&mut self, key: Option<&str>, value: &Value, depth: usize, may_end_in_literal: bool) {
        let is_below_key = key.is_some() && !is_inline(value);
        let depth = depth + usize::from(!is_below_key || self.indents_lists || value.is_object());
        match key {
            Some(key) => self.text.extend([&string(key, false), ":"]),
            None => self.text.push('-'),
        }
        if is_below_key {
            self.new_line(depth)
        } else {
            self.text.push(' ')
        }
        self.value(value, depth, may_end_in_literal);
    }
}

/// Indents every line but the first.
pub(crate) fn indented(text: &str, indent: &str) -> String {
    text.replace('\n', &format!("\n{indent}"))
}

fn is_inline(value: &Value) -> bool {
    match value {
        Value::Object(map) => map.is_empty(),
        Value::Array(items) => {
            let width =
                items.iter().try_fold(0, |width, item| Some(width + item.as_str()?.len() + 2));
            width.is_some_and(|width| width <= MAX_FLOW_LIST_BYTES)
        }
        _ => true,
    }
}

fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => string(text, true).into(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", "))
        }
        Value::Object(map) => {
            let entries =
                map.iter().map(|(key, value)| EmitStyle::Flow.member(Some(key), value, false));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

fn is_printable(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_graphic() || c == ' ')
}

fn suits_literal(text: &str) -> bool {
    let is_tidy = |line: &str| is_printable(line) && !line.trim().is_empty();
    !text.starts_with(' ')
        && text.strip_suffix('\n').is_some_and(|text| text.split('\n').all(is_tidy))
}

/// Bare only if no version of YAML could take it for anything but text.
fn string(text: &str, in_flow: bool) -> Cow<'_, str> {
    let punctuation = if in_flow { "_./-" } else { "_./-?=:" };
    let word = text.strip_prefix("--").unwrap_or(text);
    let begins_safely = word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        || (word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with(['s', 'm', 'h', 'i']));
    let is_bare = begins_safely
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        && !text.ends_with(':')
        && !tree::could_be_other_than_text(text);
    if is_bare {
        text.into()
    } else if text.contains('"') && is_printable(text) {
        format!("'{}'", text.replace('\'', "''")).into()
    } else {
        quoted(text).into()
    }
}

fn quoted(text: &str) -> String {
    inert_json(&Value::from(text).to_string())
}
