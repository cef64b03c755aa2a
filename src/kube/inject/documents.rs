//! Takes the text of manifests through the plan, one document at a time.

use serde_json::Value;

use super::{
    pieces::{self, Content, PIECE_BYTES, Piece},
    plan::{
        cluster::{Cluster, KINDS},
        decision::PlanErrorKind,
    },
    workload::{self, Job, Journal},
};
use crate::{
    config::file::MIB,
    kube::yaml::parse::{Documents, YamlError},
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
        let ((pieces, is_json), mut objects) =
            (pieces::cut(source, SURVEY_BYTES, cuts_lists), Vec::new());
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
    // An error in a piece of a List has the wrong document number, or may come from the cut itself.
    // So we try again with whole Lists, unless one is too large for that.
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
    let (pieces, is_json) = pieces::cut(source, PIECE_BYTES, cuts_lists);
    let parts = pieces::on_every_core(&pieces, |piece| {
        let mut part = Rewritten { is_json, ..Rewritten::default() };
        let error = part.add(piece, job, cluster).err();
        (part, error)
    });
    let mut whole = Rewritten { is_json, ..Rewritten::default() };
    let mut lines = 0;
    for (piece, (part, error)) in pieces.iter().zip(parts) {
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
            let mut is_changed = false;
            for object in content.objects(&mut value, self.is_json) {
                if !matches!(object, Value::Object(_) | Value::Null) {
                    return Err(whole(InjectErrorKind::NotAnObject));
                }
                is_changed |= workload::rewrite(object, &list, job, cluster, &mut self.journal)
                    .map_err(|e| (document.line_of(&e.pointer), InjectErrorKind::Plan(e.kind)))?;
            }
            if is_changed {
                let text = document.rewrite(&value, self.is_json);
                self.text.push_str(source.get(done..document.range.start).unwrap_or_default());
                self.text.push_str(&text.ok_or_else(|| whole(InjectErrorKind::NotEditable))?);
                done = document.range.end;
            }
            self.documents += 1;
        }
        self.text.push_str(source.get(done..).unwrap_or_default());
        Ok(())
    }
}
