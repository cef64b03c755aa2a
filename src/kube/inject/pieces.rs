//! Cuts input into pieces that can be parsed apart: runs of whole documents, and runs of the items of
//! a large List. They are rewritten side by side, and only one tree for each core is held at a time.

use std::{ops::Range, sync::Arc, thread};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

use super::workload::Type;
use crate::kube::yaml::parse::{Documents, MAX_VALUES};

/// A larger document may be a List that is worth cutting up, and a smaller piece is not worth a thread.
pub const PIECE_BYTES: usize = 64 * 1024;

pub struct Piece<'a> {
    pub text: &'a str,
    pub content: Content,
}

pub enum Content {
    Documents,
    /// Items of this List, which is here without them. In JSON a piece is one item, and in YAML a
    /// sequence of them.
    Items(Arc<Value>),
    /// The parts of a List around and between its items, which stay as they are.
    Frame,
}

impl Content {
    /// The type of the List that the objects are in, if they are in one.
    pub fn list_type(&self) -> Type {
        match self {
            Self::Items(list) => Type::of(list, &Type::default()),
            _ => Type::default(),
        }
    }

    /// The objects in one parsed document of such a piece.
    pub fn objects<'a>(&self, value: &'a mut Value, is_json: bool) -> &'a mut [Value] {
        if !is_json && value.is_array() && matches!(self, Self::Items(_)) {
            return value.as_array_mut().map_or(&mut [], Vec::as_mut_slice);
        }
        std::slice::from_mut(value)
    }
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The pieces, which add up to the source, and whether they are JSON. A run ends once it has
/// `size` bytes.
///
/// Where a List's items begin is judged from the text alone, and an item may use an anchor from
/// another. In both cases a piece fails to parse, and the caller has to try again with whole Lists.
pub fn cut(source: &str, size: usize, cuts_lists: bool) -> (Vec<Piece<'_>>, bool) {
    let json = json_values(source);
    let is_json = json.is_some();
    let runs = json.unwrap_or_else(|| runs(source, document_starts(source), size));
    let pieces = runs.into_iter().flat_map(|text| {
        let list = (cuts_lists && text.len() > PIECE_BYTES).then(|| cut_list(text, is_json, size));
        list.flatten().unwrap_or_else(|| vec![Piece { text, content: Content::Documents }])
    });
    (pieces.collect(), is_json)
}

/// kubectl also reads JSON objects that simply follow one another, which is not YAML.
fn json_values(source: &str) -> Option<Vec<&str>> {
    let json = source.trim_start_matches('\u{feff}');
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<IgnoredAny>();
    let (mut pieces, mut start) = (Vec::new(), 0);
    while let Some(value) = values.next() {
        value.ok().filter(|_| json.trim_start().starts_with('{') && pieces.len() < MAX_VALUES)?;
        let end = source.len() - json.get(values.byte_offset()..)?.trim_start().len();
        pieces.push(source.get(start..end)?);
        start = end;
    }
    Some(pieces).filter(|pieces| !pieces.is_empty())
}

/// Three dashes at the start of a line begin a document, wherever they stand.
fn document_starts(source: &str) -> impl Iterator<Item = usize> {
    // A directive stands before its document's dashes.
    let has_directive = source.contains("\n%");
    let starts = source.match_indices("\n---").map(|(at, _)| at + 1);
    starts.filter(move |at| {
        !has_directive && source.as_bytes().get(at + 3).is_some_and(u8::is_ascii_whitespace)
    })
}

/// Joins the parts that begin at `starts` into runs of `size` bytes. A larger part is a run by itself.
fn runs(text: &str, starts: impl Iterator<Item = usize>, size: usize) -> Vec<&str> {
    let (mut runs, mut run) = (Vec::new(), 0..0);
    for end in starts.chain([text.len()]) {
        if !run.is_empty() && (run.len() >= size || end - run.end >= size) {
            runs.extend(text.get(run.clone()));
            run.start = run.end;
        }
        run.end = end;
    }
    runs.extend(text.get(run));
    runs
}

fn cut_list(text: &str, is_json: bool, size: usize) -> Option<Vec<Piece<'_>>> {
    let items = if is_json { json_items(text)? } else { yaml_items(text, size)? };
    let (head, tail) = (text.get(..items.first()?.start)?, text.get(items.last()?.end..)?);
    let frame = format!("{head}{tail}");
    let mut documents = Documents::without_comments(&frame);
    let list = Arc::new(documents.next_document().ok()??.value()?);
    let is_list = Type::of(&list, &Type::default()).is_list()
        && list
            .get("items")
            .is_some_and(|items| items.is_null() || items.as_array().is_some_and(Vec::is_empty))
        && documents.next_document().ok()?.is_none();
    let (mut pieces, mut done) = (Vec::new(), 0);
    for item in items {
        pieces.push(Piece { text: text.get(done..item.start)?, content: Content::Frame });
        done = item.end;
        pieces.push(Piece { text: text.get(item)?, content: Content::Items(list.clone()) });
    }
    pieces.push(Piece { text: tail, content: Content::Frame });
    is_list.then_some(pieces)
}

/// Each with the indentation before it.
fn json_items(text: &str) -> Option<Vec<Range<usize>>> {
    #[derive(Deserialize)]
    struct List<T> {
        items: Vec<T>,
    }
    let json = text.trim_start_matches('\u{feff}');
    // A piece takes far more memory than a tiny item, so the items are counted first.
    let counted: List<IgnoredAny> = serde_json::from_str(json).ok()?;
    if counted.items.len() > MAX_VALUES {
        return None;
    }
    let list: List<&RawValue> = serde_json::from_str(json).ok()?;
    let places = list.items.iter().map(|item| {
        let start = item.get().as_ptr().addr() - text.as_ptr().addr();
        Some(text.get(..start)?.trim_end().len()..start + item.get().len())
    });
    places.collect()
}

/// Runs of the items below an `items:` at the margin, as kubectl and kustomize write them.
fn yaml_items(text: &str, size: usize) -> Option<Vec<Range<usize>>> {
    let lines = text
        .split_inclusive('\n')
        .scan(0, |at, line| Some((std::mem::replace(at, *at + line.len()), line)));
    let below = lines.skip_while(|(_, line)| line.trim_end() != "items:").skip(1);
    let mut lines =
        below.filter(|(_, line)| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
    let dash = |line: &str| {
        let rest = line.trim_start_matches(' ');
        rest.strip_prefix('-')?.starts_with([' ', '\r', '\n']).then_some(line.len() - rest.len())
    };
    let (first, line) = lines.next()?;
    let (indent, mut starts, mut end) = (dash(line)?, Vec::new(), text.len());
    for (at, line) in lines {
        if dash(line) == Some(indent) {
            starts.push(at - first);
        } else if !line.starts_with([' ', '\t']) {
            end = at;
            break;
        }
    }
    let runs = runs(text.get(first..end)?, starts.into_iter(), size).into_iter();
    Some(runs.scan(first, |at, run| Some(std::mem::replace(at, *at + run.len())..*at)).collect())
}

/// The results keep the order of the pieces.
pub fn on_every_core<T: Send>(pieces: &[Piece], work: impl Fn(&Piece) -> T + Sync) -> Vec<T> {
    let run = |share: &[Piece]| Vec::from_iter(share.iter().map(&work));
    let mut shares = pieces.chunks(pieces.len().div_ceil(cores()).max(1));
    let first = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let spawn = |share| (share, thread::Builder::new().spawn_scoped(scope, move || run(share)));
        let others = Vec::from_iter(shares.map(spawn));
        let mut results = run(first);
        for (share, thread) in others {
            // What no thread could be had for is done here.
            results.extend(thread.ok().and_then(|t| t.join().ok()).unwrap_or_else(|| run(share)));
        }
        results
    })
}
