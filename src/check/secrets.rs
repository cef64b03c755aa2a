//! Reads credentials, and keeps them out of whatever the app says back.

use std::{fs::File, io::Read, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::outcome::Problem;
use crate::config::check::REDACTED;

const MAX_FILE_BYTES: u64 = 512 * 1024;
/// Hiding every `1` or `on` would garble the text and protect nothing.
const MIN_SECRET_BYTES: usize = 4;

/// By path and for each check, because the kubelet rotates a mounted Secret by swapping a symlink.
pub async fn read(path: &Path) -> Result<Vec<u8>, Problem> {
    let owned = path.to_owned();
    let read = tokio::task::spawn_blocking(move || {
        let mut bytes = Vec::new();
        File::open(owned)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    });
    let bytes = read.await.map_err(Problem::ours)?;
    bytes.map_err(|error| Problem::ours(format!("{}: {error}", path.display())))
}

#[derive(Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    /// Adds a header's value, and the parts of it that an app may echo by themselves.
    pub fn add(&mut self, value: &str) {
        let credential = value.split_once([' ', '=']).map(|(_scheme, rest)| rest.to_owned());
        let login = value.strip_prefix("Basic ").and_then(|text| BASE64_STANDARD.decode(text).ok());
        let login = login.and_then(|bytes| String::from_utf8(bytes).ok());
        let password = login.and_then(|login| Some(login.split_once(':')?.1.to_owned()));
        let parts = [Some(value.to_owned()), credential, password].into_iter().flatten();
        self.0.extend(parts.filter(|part| part.len() >= MIN_SECRET_BYTES));
        self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }

    pub fn scrub(&self, bytes: &[u8]) -> String {
        let text = String::from_utf8_lossy(bytes).into_owned();
        self.0.iter().fold(text, |text, secret| text.replace(secret, REDACTED))
    }
}
