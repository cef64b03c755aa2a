//! Looks at a boot's progress.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use crate::{
    api::text,
    config::container::{Progress, ProgressSource},
};

/// A log grows at its end, so that is the part of a large file that we read.
const MAX_TAIL_BYTES: u64 = 16 * 1024;

#[derive(Debug)]
pub struct Sight {
    pub fingerprint: u64,
    pub quote: String,
}

/// `None` if there was nothing to see: no answer, no file, or no match.
pub async fn look(progress: &Progress) -> Option<Sight> {
    // Beside its text, an answer has a status and a file has a size.
    let (number, text, summary) = match &progress.source {
        ProgressSource::Check(check) => {
            let outcome = super::run(check).await;
            let text = outcome.text?;
            let status = outcome.http_status.map(|status| format!("status {status}"));
            let summary = text::quote(&text).or(status).unwrap_or_else(|| "an answer".into());
            (outcome.http_status.unwrap_or_default().into(), text, summary)
        }
        ProgressSource::File { path, timeout } => {
            let path = path.clone();
            let read = tokio::task::spawn_blocking(move || size_and_tail(&path));
            let (size, text) = tokio::time::timeout(*timeout, read).await.ok()?.ok()?.ok()?;
            let last_line =
                text.lines().rev().find_map(text::quote).filter(|_| !text.contains('\0'));
            let summary = last_line.unwrap_or_else(|| format!("{size} bytes"));
            (size, text, summary)
        }
    };
    match &progress.pattern {
        None => Some(Sight { fingerprint: fingerprint(number, &text), quote: summary }),
        Some(pattern) => {
            let last =
                pattern.0.find_iter(&text).filter(|found| !found.is_empty()).last()?.as_str();
            Some(Sight {
                fingerprint: fingerprint(0, last),
                quote: text::one_line(last, text::MAX_QUOTE_CHARS),
            })
        }
    }
}

fn size_and_tail(path: &Path) -> io::Result<(u64, String)> {
    // Opening a pipe would block this thread for good.
    if !path.metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    file.seek(SeekFrom::Start(size.saturating_sub(MAX_TAIL_BYTES)))?;
    let mut tail = Vec::new();
    file.take(MAX_TAIL_BYTES).read_to_end(&mut tail)?;
    Ok((size, String::from_utf8_lossy(&tail).into_owned()))
}

/// The hash may change with the compiler. That looks like one step of progress, which is harmless.
fn fingerprint(number: u64, text: &str) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one((number, text))
}
