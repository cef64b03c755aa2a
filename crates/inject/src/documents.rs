//! Takes the text of manifests through the plan. The text is cut into pieces that can be parsed apart:
//! runs of whole documents, and runs of the items of a large List. The pieces are rewritten side by
//! side, and only one tree for each core is held at a time.

use std::{ops::Range, sync::Arc};

use model::config::file::MIB;
use rayon::prelude::*;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

use super::{
    plan::{
        cluster::{Cluster, KINDS},
        decision::PlanErrorKind,
    },
    workload::{self, Job, Journal, Type},
};
use crate::yaml::{
    self,
    parse::{Documents, MAX_VALUES, YamlError},
};

pub const MAX_INPUT_BYTES: u64 = 256 * MIB;
/// The survey parses only the pieces that name a kind it wants, so they are about one object each.
const SURVEY_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error("document {document}, line {line}: {kind}")]
pub struct InjectError {
    document: usize,
    line: usize,
    kind: InjectErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum InjectErrorKind {
    #[error("a merge key (<<) must be given a map, or a list of maps")]
    BadMerge,
    #[error("this is not a Kubernetes object, which is a map with a `kind`")]
    NotAnObject,
    #[error(
        "this YAML can't be edited without changing its meaning; write it plainly first, as \
             `kubectl create --dry-run=client -o yaml` does"
    )]
    NotEditable,
    #[error(transparent)]
    Yaml(YamlError),
    #[error(transparent)]
    Plan(PlanErrorKind),
}

#[derive(Default)]
pub struct Rewritten {
    pub text: String,
    pub is_json: bool,
    pub journal: Journal,
    documents: usize,
}

/// Collects the objects that bear on the sidecar. Only what names one of their kinds is parsed,
/// and input that is broken is left for [`rewrite`] to report.
pub fn survey(source: &str, cluster: &mut Cluster) {
    let is_wanted = |kind: &str| KINDS.iter().any(|wanted| kind.contains(wanted));
    // Quotes, white space or an anchor may stand between the key and its value.
    let names_a_kind = |text: &str| {
        text.split("kind").skip(1).any(|rest| rest.split_whitespace().take(4).any(is_wanted))
    };
    let objects = |cuts_lists| {
        let ((pieces, is_json), mut objects) = (cut(source, SURVEY_BYTES, cuts_lists), Vec::new());
        for Piece { text, content } in pieces {
            let list = content.list_type();
            let mut documents = Documents::without_comments(text);
            let is_worth_parsing =
                !matches!(content, Content::Frame) && (is_wanted(&list.kind) || names_a_kind(text));
            while is_worth_parsing && let Some(document) = documents.next_document().ok()? {
                let mut value = document.value()?;
                objects.extend(
                    content
                        .objects(&mut value, is_json)
                        .iter_mut()
                        .map(|it| (it.take(), list.clone())),
                );
            }
        }
        Some(objects)
    };
    for (object, list) in objects(true).or_else(|| objects(false)).unwrap_or_default() {
        workload::survey(&object, &list, cluster);
    }
}

pub fn rewrite(source: &str, job: &Job, cluster: &Cluster) -> Result<Rewritten, InjectError> {
    // An error in a piece of a List may come from the cut itself, and earlier Lists are missing from its document number.
    // So we retry with whole Lists, and report that error unless the List was too large to be held whole.
    rewrite_in_pieces(source, job, cluster, true).or_else(|first| {
        rewrite_in_pieces(source, job, cluster, false).map_err(|second| {
            let is_in_an_item = matches!(first.kind, InjectErrorKind::Plan(_));
            let is_too_large =
                matches!(second.kind, InjectErrorKind::Yaml(YamlError::TooManyValues));
            if is_in_an_item && is_too_large { first } else { second }
        })
    })
}

fn rewrite_in_pieces(
    source: &str,
    job: &Job,
    cluster: &Cluster,
    cuts_lists: bool,
) -> Result<Rewritten, InjectError> {
    let (pieces, is_json) = cut(source, PIECE_BYTES, cuts_lists);
    let parts = pieces.par_iter().map(|piece| {
        let mut part = Rewritten { is_json, ..Rewritten::default() };
        let error = part.add(piece, job, cluster).err();
        (part, error)
    });
    let mut whole = Rewritten { is_json, ..Rewritten::default() };
    let mut lines = 0;
    for (piece, (part, error)) in pieces.iter().zip(parts.collect::<Vec<_>>()) {
        whole.documents += part.documents;
        if let Some((line, kind)) = error {
            return Err(InjectError { document: whole.documents + 1, line: lines + line, kind });
        }
        lines += piece.text.matches('\n').count();
        whole.text.push_str(&part.text);
        whole.journal.append(part.journal);
    }
    Ok(whole)
}

impl Rewritten {
    /// An error comes with its line within the piece.
    fn add(
        &mut self,
        piece: &Piece,
        job: &Job,
        cluster: &Cluster,
    ) -> Result<(), (usize, InjectErrorKind)> {
        let Piece { text: source, content } = piece;
        let job = match content {
            Content::Documents => job,
            Content::Items(list) => &workload::job_for_items(list, job)
                .map_err(|e| (1, InjectErrorKind::Plan(e.kind)))?,
            Content::Frame => {
                self.text.push_str(source);
                return Ok(());
            }
        };
        let (mut documents, list, mut done) = (Documents::new(source), content.list_type(), 0);
        while let Some(document) =
            documents.next_document().map_err(|(line, e)| (line, InjectErrorKind::Yaml(e)))?
        {
            let whole = |kind| (document.line_of(""), kind);
            let mut value = document.value().ok_or_else(|| whole(InjectErrorKind::BadMerge))?;
            let (mut is_changed, is_sequence) = (false, value.is_array());
            for (index, object) in content.objects(&mut value, self.is_json).iter_mut().enumerate()
            {
                if !matches!(object, Value::Object(_) | Value::Null) {
                    return Err(whole(InjectErrorKind::NotAnObject));
                }
                is_changed |= workload::rewrite(object, &list, job, cluster, &mut self.journal)
                    .map_err(|e| if is_sequence { e.below(&format!("/{index}")) } else { e })
                    .map_err(|e| (document.line_of(&e.pointer), InjectErrorKind::Plan(e.kind)))?;
            }
            if is_changed {
                let text = yaml::rewrite(&document, &value, self.is_json);
                self.text.push_str(source.get(done..document.range.start).unwrap_or_default());
                self.text.push_str(&text.ok_or_else(|| whole(InjectErrorKind::NotEditable))?);
                done = document.range.end;
            }
            self.documents += usize::from(matches!(content, Content::Documents));
        }
        self.text.push_str(source.get(done..).unwrap_or_default());
        Ok(())
    }
}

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
pub fn json_values(source: &str) -> Option<Vec<&str>> {
    let json = source.trim_start_matches('\u{feff}');
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<IgnoredAny>();
    let (mut pieces, mut start) = (Vec::new(), 0);
    while let Some(value) = values.next() {
        if value.is_err() || !json.trim_start().starts_with('{') || pieces.len() >= MAX_VALUES {
            return None;
        }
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
