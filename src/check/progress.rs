//! Samples a boot's progress.

use std::{io, path::Path, time::Duration};

use model::{
    Cause,
    config::{Progress, Target},
    redact::{self, REDACTED},
    text,
};

use super::{
    ResidentLink,
    file::{self, FileState},
    run::{self, App, run_shared},
};
use crate::check::deadline::Extension;

/// A log grows at its end, so that is the part of a large file that we read.
const MAX_TAIL_BYTES: u64 = 16 * 1024;

#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub fingerprint: u64,
    pub quote: String,
}

/// Why there is no sample.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SampleError {
    /// No answer, no file or no match, which is no progress.
    NoOutput(String),
    /// A fault of ours, which says nothing about the boot.
    Unreadable(String),
}

impl SampleError {
    pub(crate) fn no_vitals() -> Self {
        Self::Unreadable("the app's vitals are not available".into())
    }
}

pub(crate) async fn sample(
    progress: &Progress,
    resident: &ResidentLink,
) -> Result<Sample, SampleError> {
    // Only the holder of the app's vitals can sample its activity.
    let check = progress.check.as_ref().ok_or_else(SampleError::no_vitals)?;
    // Beside its text, an answer has a status and a file has a size.
    let (number, text, summary) = match &check.target {
        Target::File(file) => {
            let FileState { size, tail, .. } =
                read(&file.path, check.retry_policy.timeout, resident).await?;
            (size, tail, None)
        }
        _ => {
            let app = App { started: None, resident: Some(resident) };
            let outcome = run_shared(check, app, &Extension::default()).await;
            let is_our_fault = outcome.is_inconclusive()
                && matches!(
                    outcome.cause(),
                    Some(Cause::SidecarError | Cause::ResidentLost | Cause::ExecFailed)
                );
            let why = outcome.reason().map(|reason| reason.fact.clone()).unwrap_or_default();
            let text = outcome.text.ok_or(match is_our_fault {
                true => SampleError::Unreadable(why),
                false => SampleError::NoOutput(why),
            })?;
            let status = outcome.http_status.map(|status| format!("status {status}"));
            let summary = redact::quote(&text).or(status).unwrap_or_else(|| "an answer".into());
            (outcome.http_status.unwrap_or_default().into(), text, Some(summary))
        }
    };
    let Some(pattern) = &progress.pattern else {
        let quote = summary.unwrap_or_else(|| summary_of_file(&text, number));
        return Ok(Sample { fingerprint: fingerprint(number, &text), quote });
    };
    let last = pattern.0.find_iter(&text).filter(|found| !found.is_empty()).last();
    let last =
        last.ok_or_else(|| SampleError::NoOutput("the pattern does not match".into()))?.as_str();
    // The match may be part of a credential that only its surroundings give away.
    let quote = if redact::all(&text).contains(last) { redact::quote(last) } else { None };
    Ok(Sample { fingerprint: fingerprint(0, last), quote: quote.unwrap_or(REDACTED.into()) })
}

/// Its last line, or else its size. A credential's name may be on the line before, so the whole tail is redacted.
fn summary_of_file(tail: &str, size: u64) -> String {
    match redact::all(tail).lines().rev().find_map(text::quote) {
        Some(last_line) if !tail.contains('\0') => last_line,
        _ => format!("{size} bytes"),
    }
}

/// Whether a caller from the network could not have had the sample from the app itself.
pub(crate) fn is_private(progress: &Progress) -> bool {
    progress.check.as_ref().is_some_and(|check| run::is_private(&check.target))
}

async fn read(
    path: &Path,
    timeout: Duration,
    resident: &ResidentLink,
) -> Result<FileState, SampleError> {
    let read = file::look(path, MAX_TAIL_BYTES, timeout, Some(resident));
    let read = async { tokio::time::timeout(timeout, read).await? };
    read.await.map_err(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => {
            SampleError::NoOutput(format!("{} does not exist", path.display()))
        }
        _ => SampleError::Unreadable(format!("{} can't be read: {error}", path.display())),
    })
}

/// The hash may change with the compiler. That looks like one step of progress, which is harmless.
fn fingerprint(number: u64, text: &str) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one((number, text))
}
