//! Reads text as people save it, up to a limit.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

pub const MIB: u64 = 1024 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("larger than the limit of {} MiB", .0 / MIB)]
    TooLarge(u64),
    #[error("line {0} is not UTF-8; save the file as UTF-8")]
    NotUtf8(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Reads UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
pub fn read_text(source: impl Read, limit: u64) -> Result<String, InputError> {
    let mut bytes = Vec::new();
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(source);
    if decoded.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(InputError::TooLarge(limit));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        InputError::NotUtf8(valid.filter(|byte| **byte == b'\n').count() + 1)
    })
}

pub fn read_file(path: &Path, limit: u64) -> Result<String, InputError> {
    let file = File::open(path)?;
    if file.metadata()?.len() > limit {
        return Err(InputError::TooLarge(limit));
    }
    read_text(file, limit)
}
