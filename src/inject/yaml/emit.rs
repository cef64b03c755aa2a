//! Writes new values, in the manner of the text around them.

use serde::Serialize;
use serde_json::{Value, ser::PrettyFormatter};

use super::scalar;

const MAX_FLOW_LIST_BYTES: usize = 100;

#[derive(Clone, Copy)]
pub enum Manner<'a> {
    Block {
        indents_lists: bool,
    },
    Flow,
    /// `indent` is empty for JSON on one line.
    Json {
        indent: &'a str,
    },
}

pub fn document(value: &Value) -> String {
    block(value, true, false) + "\n"
}

impl Manner<'_> {
    /// An entry, or an item if there is no key. Later lines are relative to the first.
    /// A `|` text swallows what follows it, so the last value is one only if that is safe.
    pub fn member(self, key: Option<&str>, value: &Value, may_end_in_literal: bool) -> String {
        match (self, key) {
            (Self::Block { indents_lists }, _) => {
                block_member(key, value, indents_lists, may_end_in_literal)
            }
            (Self::Flow, Some(key)) => format!("{}: {}", string(key, true), flow(value)),
            (Self::Json { .. }, Some(key)) => format!("{}: {}", quoted(key), self.value(value)),
            (_, None) => self.value(value),
        }
    }

    pub fn value(self, value: &Value) -> String {
        match self {
            Self::Block { indents_lists } => block(value, indents_lists, false),
            Self::Flow => flow(value),
            Self::Json { indent: "" } => escape_unprintable(&value.to_string()),
            Self::Json { indent } => {
                let mut bytes = Vec::new();
                let formatter = PrettyFormatter::with_indent(indent.as_bytes());
                value
                    .serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, formatter))
                    .ok();
                escape_unprintable(&String::from_utf8_lossy(&bytes))
            }
        }
    }
}

fn block(value: &Value, indents_lists: bool, may_end_in_literal: bool) -> String {
    let members: Vec<_> = match value {
        Value::Object(map) if !is_inline(value) => {
            map.iter().map(|(key, value)| (Some(key.as_str()), value)).collect()
        }
        Value::Array(items) if !is_inline(value) => {
            items.iter().map(|value| (None, value)).collect()
        }
        Value::String(text) if may_end_in_literal && suits_literal(text) => {
            return format!("|\n{}", text.trim_end_matches('\n'));
        }
        Value::String(text) => return string(text, false),
        _ => return flow(value),
    };
    let lines = members.iter().enumerate().map(|(index, (key, value))| {
        block_member(*key, value, indents_lists, may_end_in_literal || index + 1 < members.len())
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn block_member(
    key: Option<&str>,
    value: &Value,
    indents_lists: bool,
    may_end_in_literal: bool,
) -> String {
    let text = block(value, indents_lists, may_end_in_literal);
    let Some(key) = key.map(|key| string(key, false)) else {
        return format!("- {}", indented(&text, "  "));
    };
    match value {
        _ if is_inline(value) => format!("{key}: {}", indented(&text, "  ")),
        Value::Array(_) if !indents_lists => format!("{key}:\n{text}"),
        _ => format!("{key}:\n  {}", indented(&text, "  ")),
    }
}

/// Indents every line but the first.
pub fn indented(text: &str, indent: &str) -> String {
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
        Value::String(text) => string(text, true),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", "))
        }
        Value::Object(map) => {
            let entries =
                map.iter().map(|(key, value)| Manner::Flow.member(Some(key), value, false));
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
fn string(text: &str, in_flow: bool) -> String {
    let punctuation = if in_flow { "_./-" } else { "_./-?=:" };
    let word = text.strip_prefix("--").unwrap_or(text);
    let begins_safely = word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        || (word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with(['s', 'm', 'h', 'i']));
    let is_bare = begins_safely
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        && !text.ends_with(':')
        && scalar::plain(&text.to_ascii_lowercase()).is_string();
    if is_bare {
        text.to_owned()
    } else if text.contains('"') && is_printable(text) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        quoted(text)
    }
}

fn quoted(text: &str) -> String {
    escape_unprintable(&Value::from(text).to_string())
}

/// JSON lets these stand in a string; YAML 1.1 takes them for line breaks or rejects them.
fn escape_unprintable(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
            }
            c => escaped.push(c),
        }
    }
    escaped
}
