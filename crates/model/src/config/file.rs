//! Reads the files that people write, and the config file in particular, which is YAML or JSON.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_saphyr::Error;

use super::{
    container::Container,
    error::ConfigError,
    spec::{ConfigFile, Defaults},
};
use crate::text;

pub const MAX_BYTES: u64 = MIB;
/// Far more than any real config has, and few enough to expand at once within our memory limit.
const MAX_NODES: usize = 50_000;

pub fn parse(text: &str, defaults: &Defaults) -> Result<Vec<Container>, ConfigError> {
    if text.len() as u64 > MAX_BYTES {
        return Err(ConfigError::TooLarge);
    }
    let options = serde_saphyr::options! {
        // A snippet of the file might show a header's value.
        with_snippet: false,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_total_scalar_bytes: 2 * MAX_BYTES as usize,
            enforce_alias_anchor_ratio: false,
        },
    };
    let file: ConfigFile = serde_saphyr::from_str_with_options(text, options).map_err(classify)?;
    file.resolve(defaults)
}

fn classify(error: Error) -> ConfigError {
    match error {
        Error::SerdeUnknownField { field, expected, location } => {
            let is_timing = field.ends_with("Seconds") || field.ends_with("Threshold");
            let note =
                if is_timing { " (timing and thresholds stay on the kubelet's probe)" } else { "" };
            let suggestion = text::suggestion(&field, &expected, "the nearest valid key is");
            ConfigError::UnknownKey { key: text::one_line(&field, 40), note, suggestion }
                .at(location)
        }
        // One of our own types has refused its value.
        Error::Message { msg, location } => ConfigError::Syntax(msg).at(location),
        Error::AliasError { error, locations, .. } => match classify(*error) {
            ConfigError::Syntax(message) => {
                ConfigError::Syntax(message).at(locations.reference_location)
            }
            placed => placed,
        },
        Error::Budget { .. } => ConfigError::TooManyValues(MAX_NODES),
        error => {
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            match error.location() {
                Some(place) if place.line() == 1 => ConfigError::NotAConfig(message),
                _ => ConfigError::Syntax(message),
            }
        }
    }
}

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
