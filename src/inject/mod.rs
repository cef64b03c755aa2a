//! `inject` and `eject`: manifests in, manifests out.
//!
//! The input is cut into runs of documents (`pieces`), and each document is parsed (`yaml`). The
//! pod templates in it are found (`workload`), and `plan` turns each into the template that it
//! should be. `yaml` then edits the original text until it means the new object, so that comments
//! and layout stay. With `--patch`, `patch` first names what has been removed.

mod patch;
mod pieces;
mod plan;
mod workload;
mod yaml;

pub use plan::settings::InjectSettings;
use serde_json::Value;
pub use workload::{Action, Job, Note};

use self::{
    plan::decision::PlanErrorKind,
    yaml::parse::{Documents, YamlError},
};
use crate::config::input::MIB;

pub const MAX_INPUT_BYTES: u64 = 256 * MIB;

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
    pub notes: Vec<Note>,
    documents: usize,
}

pub fn rewrite(source: &str, job: &Job) -> Result<Rewritten, InjectError> {
    let json_values = pieces::of_json(source);
    let is_json = json_values.is_some();
    let pieces = json_values.unwrap_or_else(|| pieces::of_yaml(source));
    let parts = pieces::on_every_core(&pieces, |piece| {
        let mut part = Rewritten { is_json, ..Rewritten::default() };
        let error = part.add(piece, job).err();
        (part, error)
    });
    let mut whole = Rewritten { is_json, ..Rewritten::default() };
    let mut lines = 0;
    for (piece, (part, error)) in pieces.iter().zip(parts) {
        whole.documents += part.documents;
        if let Some((line, kind)) = error {
            return Err(InjectError { document: whole.documents + 1, line: lines + line, kind });
        }
        lines += piece.matches('\n').count();
        whole.text.push_str(&part.text);
        whole.notes.extend(part.notes);
    }
    Ok(whole)
}

impl Rewritten {
    /// An error comes with its line within `source`.
    fn add(&mut self, source: &str, job: &Job) -> Result<(), (usize, InjectErrorKind)> {
        let mut documents = Documents::new(source);
        let mut done = 0;
        while let Some(document) =
            documents.next_document().map_err(|(line, e)| (line, InjectErrorKind::Yaml(e)))?
        {
            let whole = |kind| (document.line_of(""), kind);
            let mut object = document.value().ok_or_else(|| whole(InjectErrorKind::BadMerge))?;
            if !matches!(object, Value::Object(_) | Value::Null) {
                return Err(whole(InjectErrorKind::NotAnObject));
            }
            let is_changed =
                workload::rewrite(&mut object, &Default::default(), job, &mut self.notes)
                    .map_err(|e| (document.line_of(&e.pointer), InjectErrorKind::Plan(e.kind)))?;
            if is_changed {
                let text = document.rewrite(&object, self.is_json);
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
