//! Rewrites manifests: `plan` decides, and `yaml` carries the decision over to the text.

mod patch;
mod pieces;
mod plan;
mod workload;
mod yaml;

pub use plan::settings::{RawSettings, Settings};
use serde_json::Value;

use self::yaml::{Documents, ParseError};
use crate::config::input::MIB;

pub const MAX_INPUT_BYTES: u64 = 256 * MIB;

pub struct Job {
    pub action: Action,
    pub as_patch: bool,
}

pub enum Action {
    Inject(RawSettings),
    Eject { without_probes: bool },
}

/// What was done to one workload, or why not.
pub struct Note {
    pub text: String,
    /// It has probes that nobody asked us to leave, and none is fronted.
    pub is_miss: bool,
}

#[derive(Default)]
pub struct Rewritten {
    pub text: String,
    pub is_json: bool,
    pub notes: Vec<Note>,
    documents: usize,
}

/// An error names the document and the line.
pub fn rewrite(source: &str, job: &Job) -> Result<Rewritten, String> {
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
        if let Some(ParseError { line, message }) = error {
            return Err(format!(
                "document {}, line {}: {message}",
                whole.documents + 1,
                lines + line
            ));
        }
        lines += piece.matches('\n').count();
        whole.text.push_str(&part.text);
        whole.notes.extend(part.notes);
    }
    Ok(whole)
}

impl Rewritten {
    fn add(&mut self, source: &str, job: &Job) -> Result<(), ParseError> {
        let mut documents = Documents::new(source);
        let mut done = 0;
        while let Some(document) = documents.next_document()? {
            let error = |pointer: &str, message: &str| ParseError {
                line: document.line_of(pointer),
                message: message.into(),
            };
            let mut object = document.value().ok_or_else(|| {
                error("", "a merge key (<<) must be given a map, or a list of maps")
            })?;
            if !matches!(object, Value::Object(_) | Value::Null) {
                return Err(error(
                    "",
                    "this is not a Kubernetes object, which is a map with a `kind`",
                ));
            }
            let is_changed =
                workload::rewrite(&mut object, &Default::default(), job, &mut self.notes)
                    .map_err(|problem| error(&problem.pointer, &problem.message))?;
            if is_changed {
                let advice = "this YAML can't be edited without changing its meaning; \
                              write it plainly first, as `kubectl create --dry-run=client -o yaml` does";
                self.text.push_str(source.get(done..document.range.start).unwrap_or_default());
                self.text.push_str(
                    &document.rewrite(&object, self.is_json).ok_or_else(|| error("", advice))?,
                );
                done = document.range.end;
            }
            self.documents += 1;
        }
        self.text.push_str(source.get(done..).unwrap_or_default());
        Ok(())
    }
}
