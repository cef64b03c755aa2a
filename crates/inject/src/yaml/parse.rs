//! Builds documents from the parser's events, one at a time and within limits.

use std::{collections::HashMap, ops::Range};

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, Span, StrInput, StructureStyle};
use serde_json::Value;

use super::tree::{self, Document, Key, Member, Node, NodeKind, line_before, line_end, slice};

const MAX_DEPTH: usize = 100;
/// A parsed value takes some hundreds of bytes, however short its text is. The API server stores no
/// object that comes near this.
pub(crate) const MAX_VALUES: usize = 1_000_000;
/// Aliases may add this many values, and one more for every eight bytes of input.
const ALIAS_ALLOWANCE: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum YamlError {
    #[error("{0}")]
    Syntax(String),
    #[error("a value is missing")]
    MissingValue,
    #[error("a key must be plain text; if this is a template, render it first")]
    ComplexKey,
    #[error("nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("an alias stands inside its own anchor")]
    RecursiveAlias,
    #[error(
        "aliases expand past the limit of {ALIAS_ALLOWANCE} values beyond the input's own size"
    )]
    TooManyAliases,
    #[error("it has more than the limit of {MAX_VALUES} values; split it into several documents")]
    TooManyValues,
}

/// An error comes with its line.
type Result<T> = std::result::Result<T, (usize, YamlError)>;

pub(crate) struct Documents<'a> {
    source: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    /// The end of the last token that we have placed.
    cursor: usize,
    document_start: usize,
    comments: Vec<Range<usize>>,
    indents_lists: Option<bool>,
    anchors: HashMap<usize, Size>,
    alias_allowance: usize,
    /// How many more values the document may have, with its aliases expanded.
    values_left: usize,
}

/// Of a node with its aliases expanded.
#[derive(Clone, Copy)]
struct Size {
    values: usize,
    depth: usize,
}

fn range(span: &Span) -> Range<usize> {
    span.byte_range().unwrap_or_default()
}

impl<'a> Documents<'a> {
    pub(crate) fn new(source: &'a str) -> Self {
        Self::reading(source, true)
    }

    /// Quicker, for documents that won't be edited.
    pub(crate) fn without_comments(source: &'a str) -> Self {
        Self::reading(source, false)
    }

    fn reading(source: &'a str, emit_comments: bool) -> Self {
        let options = granit_parser::options! {
            emit_comments: emit_comments,
            emit_anchor_events: true,
            max_buffered_comment_events: usize::MAX,
        };
        Self {
            source,
            parser: Parser::new_from_str_with_options(source, options),
            cursor: 0,
            document_start: 0,
            comments: Vec::new(),
            indents_lists: None,
            anchors: HashMap::new(),
            alias_allowance: ALIAS_ALLOWANCE + source.len() / 8,
            values_left: MAX_VALUES,
        }
    }

    pub(crate) fn next_document(&mut self) -> Result<Option<Document<'a>>> {
        loop {
            match self.event()? {
                (Event::StreamEnd, _) => return Ok(None),
                (Event::DocumentStart(explicit, _), span) => {
                    self.cursor = if explicit { range(&span).end } else { self.document_start };
                    break;
                }
                _ => {}
            }
        }
        self.values_left = MAX_VALUES;
        let first = self.event()?;
        let (root, _) = self.node(first, 0)?;
        let (_, closing) = self.event()?;
        let end = match range(&closing) {
            dots if slice(self.source, dots.clone()) == "..." => line_end(self.source, dots.end),
            _ => slice(self.source, root.span.end..)
                .find("\n---")
                .map_or(self.source.len(), |at| root.span.end + at + 1),
        };
        self.anchors.clear();
        self.comments.sort_by_key(|comment| comment.start);
        Ok(Some(Document {
            source: self.source,
            range: std::mem::replace(&mut self.document_start, end)..end,
            root,
            comments: std::mem::take(&mut self.comments),
            indents_lists: self.indents_lists.take().unwrap_or(true),
        }))
    }

    fn event(&mut self) -> Result<(Event<'a>, Span)> {
        loop {
            match self.parser.next_event() {
                Some(Ok((Event::Comment(..), span))) => {
                    self.count(1, span.start.line())?;
                    self.comments.push(range(&span));
                }
                Some(Ok(event)) => return Ok(event),
                Some(Err(error)) => {
                    let kind = match error.kind() {
                        ErrorKind::RecursionLimitExceeded => YamlError::TooDeep,
                        _ => YamlError::Syntax(error.info()),
                    };
                    return Err((error.marker().line(), kind));
                }
                None => return Ok((Event::StreamEnd, Span::default())),
            }
        }
    }

    fn count(&mut self, values: usize, line: usize) -> Result<()> {
        let left = self.values_left.checked_sub(values);
        left.map(|left| self.values_left = left).ok_or((line, YamlError::TooManyValues))
    }

    fn node(&mut self, (event, span): (Event<'a>, Span), depth: usize) -> Result<(Node, Size)> {
        let line = span.start.line();
        if depth > MAX_DEPTH {
            return Err((line, YamlError::TooDeep));
        }
        self.count(1, line)?;
        let anchor = event.anchor_id().unwrap_or(0);
        let mut start =
            span.tag_start.and_then(|tag| tag.byte_offset()).unwrap_or(range(&span).start);
        if anchor != 0 {
            start = start.min(range(&self.event()?.1).start);
        }
        let (kind, size) = match event {
            Event::Scalar(text, style, _, tag) => {
                let is_block = matches!(style, ScalarStyle::Literal | ScalarStyle::Folded);
                self.cursor = self.scalar_end(range(&span), is_block, &text);
                let value = match (tag, style) {
                    (Some(tag), _) => tree::tagged(
                        &text,
                        tag.suffix_in_namespace("tag:yaml.org,2002:").as_deref(),
                    ),
                    (None, ScalarStyle::Plain) => tree::plain(&text),
                    (None, _) => text.as_ref().into(),
                };
                (
                    NodeKind::Scalar { value, is_block },
                    Size { values: 1 + text.len() / 32, depth: 1 },
                )
            }
            Event::Alias(anchor_id) => {
                self.cursor = range(&span).end;
                let size =
                    *self.anchors.get(&anchor_id).ok_or((line, YamlError::RecursiveAlias))?;
                let left = self.alias_allowance.checked_sub(size.values);
                self.alias_allowance = left.ok_or((line, YamlError::TooManyAliases))?;
                self.count(size.values, line)?;
                (NodeKind::Alias(anchor_id), size)
            }
            Event::MappingStart(style, ..) => self.collection(true, style, &span, depth)?,
            Event::SequenceStart(style, ..) => self.collection(false, style, &span, depth)?,
            _ => return Err((line, YamlError::MissingValue)),
        };
        if depth + size.depth > MAX_DEPTH + 1 {
            return Err((line, YamlError::TooDeep));
        }
        if anchor != 0 {
            self.anchors.insert(anchor, size);
        }
        Ok((Node { kind, span: start..self.cursor, line, anchor }, size))
    }

    fn collection(
        &mut self,
        is_map: bool,
        style: StructureStyle,
        opening: &Span,
        depth: usize,
    ) -> Result<(NodeKind, Size)> {
        let is_flow = style == StructureStyle::Flow;
        let key_line = self.cursor;
        let (mut members, mut size) = (Vec::new(), Size { values: 1, depth: 1 });
        if is_flow {
            self.cursor = self.cursor.max(range(opening).end);
        }
        loop {
            let event = self.event()?;
            if let Event::MappingEnd | Event::SequenceEnd = event.0 {
                let bracket = range(&event.1);
                if is_flow
                    && !bracket.is_empty()
                    && slice(self.source, range(opening)).starts_with(['[', '{'])
                {
                    self.cursor = bracket.end;
                }
                members.shrink_to_fit();
                return Ok((NodeKind::Collection { is_map, is_flow, members }, size));
            }
            let (start, key, event) = if is_map {
                let (start, key) = self.key(event, depth)?;
                (Some(start), key, self.event()?)
            } else {
                ((!is_flow).then(|| self.pass_dash(key_line)), Key::None, event)
            };
            let (value, inner) = self.node(event, depth + 1)?;
            let key_size = if let Key::Name(name) = &key { name.len() / 32 } else { 0 };
            size = Size {
                values: size.values + inner.values + key_size,
                depth: size.depth.max(inner.depth + 1),
            };
            members.push(Member { start: start.unwrap_or(value.span.start), key, value });
        }
    }

    fn key(&mut self, event: (Event<'a>, Span), depth: usize) -> Result<(usize, Key)> {
        let (node, _) = self.node(event, depth + 1)?;
        let key = match node.kind {
            _ if slice(self.source, node.span.clone()).trim_start_matches("!!merge ") == "<<" => {
                Key::Merge
            }
            NodeKind::Scalar { value: Value::String(name), .. } => Key::Name(name),
            NodeKind::Scalar { value, .. } => Key::Name(value.to_string()),
            _ => return Err((node.line, YamlError::ComplexKey)),
        };
        Ok((node.span.start, key))
    }

    /// The parser reports no dashes. Only a colon, an anchor, a tag and comments can precede one.
    fn pass_dash(&mut self, key_end: usize) -> usize {
        let mut at = self.cursor;
        loop {
            let rest = slice(self.source, at..)
                .trim_start_matches([' ', '\t', '\r', '\n', ':', '?', '\u{feff}']);
            at = self.source.len() - rest.len();
            at = match rest.chars().next() {
                Some('#') => line_end(self.source, at),
                Some('&' | '!') => at + rest.find([' ', '\t', '\r', '\n']).unwrap_or(rest.len()),
                _ => break,
            };
        }
        if self.indents_lists.is_none() {
            let key_indent = |line: &str| line.len() - line.trim_start_matches([' ', '-']).len();
            self.indents_lists = Some(
                line_before(self.source, at).map(str::len)
                    > line_before(self.source, key_end).map(key_indent),
            );
        }
        self.cursor = (at + 1).min(self.source.len());
        at
    }

    fn scalar_end(&self, span: Range<usize>, is_block: bool, text: &str) -> usize {
        let before = slice(self.source, ..span.end);
        if is_block {
            // The span runs on to the next token. Blank lines belong to the value only with `|+`.
            let value = match before.rsplit_once('\n') {
                Some((kept, _)) if text.ends_with("\n\n") => {
                    kept.strip_suffix('\r').unwrap_or(kept)
                }
                _ => before.trim_end_matches([' ', '\t', '\r', '\n']),
            };
            return value.len();
        }
        // A value that is left out is placed before its colon.
        let has_colon = span.is_empty() && slice(self.source, span.end..).starts_with(':');
        self.cursor.max(span.end + usize::from(has_colon))
    }
}
