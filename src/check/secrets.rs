//! Reads the credentials that a check sends, and finds them if the app says them back. That is the first
//! of the three rules in [`model::redact`].

use std::{fs::File, io::Read, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderName;
use model::{config::sent_secrets::suggests_a_credential, redact::REDACTED};
use percent_encoding::percent_decode_str;
use regex_lite::Regex;
use runtime::threads;

use super::result::CheckError;

const MAX_FILE_BYTES: u64 = 512 * 1024;
/// Hiding every `1` or `on` would garble the text and protect nothing.
const MIN_SECRET_BYTES: usize = 4;
/// A shorter start of a secret gives little away, and may be a word of the reason.
const MIN_BEGINNING_BYTES: usize = 12;
/// A longer run of letters is more likely a key than a word.
const MAX_WORD_BYTES: usize = 15;
/// Headers whose values describe the request, and are no secret however they look.
const DESCRIPTIVE_HEADERS: &str = "host user-agent accept accept-encoding accept-language \
    cache-control content-type origin x-forwarded-for x-forwarded-host";
const USUAL_WORDS: &str = "probe kube health live readi ready start check verbose detail include exclude \
    format type mode group forwarded custom false https close";
/// The ways in which JSON, a URL or HTML spells a character that is no letter or digit. A URL
/// inside another is encoded twice.
const ESCAPE: &str =
    r"(?:\\+u[[:xdigit:]]{4}){1,2}|\\+t|(?:%(?:25)*[[:xdigit:]]{2}){1,4}|&#?\w+;|\+";

/// By path and for each check, because the kubelet rotates a mounted Secret by swapping a symlink.
pub(crate) async fn read(path: &Path) -> Result<Vec<u8>, CheckError> {
    let read = threads::for_file(path, |path| {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    });
    read.await.map_err(|error| CheckError::ours(format!("{}: {error}", path.display())))
}

/// Longest first, so that a part of a secret never breaks up the whole.
#[derive(Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// Adds a header's value, unless it is plainly no credential: to hide the `ready` of
    /// `X-Probe: ready` would garble the reason `database not ready`.
    pub(crate) fn add_header(&mut self, name: &HeaderName, value: &str) {
        if is_credential(name, value) {
            self.add(value);
        }
    }

    /// Adds a credential, and the parts of it that an app may echo by themselves: the token after
    /// a scheme, each cookie or parameter of several, and the password of a Basic login.
    pub(crate) fn add(&mut self, value: &str) {
        self.add_part(value);
        if let Some((_scheme, token)) = value.split_once(' ') {
            self.add_part(token);
            self.add_part(token.trim_end_matches('='));
        }
        for item in value.split([';', ',', '&']) {
            let content = item.split_once('=').map_or(item, |(_name, content)| content);
            self.add_part(content.trim().trim_matches('"'));
        }
        let login =
            value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let login = login.and_then(|(_, encoded)| BASE64_STANDARD.decode(encoded).ok());
        if let Some((_user, password)) =
            String::from_utf8_lossy(&login.unwrap_or_default()).split_once(':')
        {
            self.add_part(password);
        }
        self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }

    fn add_part(&mut self, part: &str) {
        for form in [part.to_owned(), percent_decode_str(part).decode_utf8_lossy().into_owned()] {
            if form.len() >= MIN_SECRET_BYTES && !self.0.contains(&form) {
                self.0.push(form);
            }
        }
    }

    pub(crate) fn scrub(&self, bytes: &[u8]) -> String {
        let text = String::from_utf8_lossy(bytes).into_owned();
        self.0.iter().fold(text, |text, secret| {
            let text = text.replace(secret, REDACTED);
            let text = match escaped_forms(secret, &text) {
                Some(forms) => forms.replace_all(&text, REDACTED).into_owned(),
                None => text,
            };
            without_beginnings(secret, text)
        })
    }
}

/// Whether anyone could have guessed this header or query value. A password may be a plain word too, so
/// a word counts only if it or its name is usual in a health check.
pub(crate) fn is_guessable(name: &str, value: &str) -> bool {
    let both = format!("{name} {value}").to_ascii_lowercase();
    value.len() <= MIN_SECRET_BYTES
        || is_descriptive(name)
        || USUAL_WORDS.split(' ').any(|word| both.contains(word))
}

fn is_descriptive(header: &str) -> bool {
    DESCRIPTIVE_HEADERS.split(' ').any(|known| header == known)
}

pub(crate) fn is_credential(name: &HeaderName, value: &str) -> bool {
    let is_a_word = |word: &str| {
        word.len() <= MAX_WORD_BYTES
            && word.chars().all(|c| c.is_ascii_alphabetic() || " -_".contains(c))
            && !suggests_a_credential(word)
    };
    let is_plain = is_descriptive(name.as_str()) || value.split(',').all(is_a_word);
    suggests_a_credential(name.as_str()) || !is_plain
}

/// An app may show only the start of a token, and our limit on a body may cut one short.
fn without_beginnings(secret: &str, text: String) -> String {
    if !secret.get(..MIN_BEGINNING_BYTES).is_some_and(|beginning| text.contains(beginning)) {
        return text;
    }
    let lengths = (MIN_BEGINNING_BYTES..secret.len().min(text.len() + 1)).rev();
    let beginnings = lengths.filter_map(|length| secret.get(..length));
    beginnings.fold(text, |text, beginning| text.replace(beginning, REDACTED))
}

/// Matches the secret however its marks are escaped. No encoding changes letters and digits, so
/// this is `None`, and nothing is compiled, unless the text has every run of them.
fn escaped_forms(secret: &str, text: &str) -> Option<Regex> {
    let is_mark = |c: char| !c.is_ascii_alphanumeric();
    if !secret.split(is_mark).all(|run| text.contains(run)) {
        return None;
    }
    let spellings = secret.chars().map(|c| match is_mark(c) {
        true => format!(r"(?:{ESCAPE}|\\*{})", regex_lite::escape(&c.to_string())),
        false => c.to_string(),
    });
    Regex::new(&String::from_iter(spellings)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(name: &'static str, value: &str, body: &str) -> String {
        let mut secrets = Secrets::default();
        secrets.add_header(&HeaderName::from_static(name), value);
        secrets.scrub(body.as_bytes())
    }

    #[test]
    fn a_header_that_is_no_credential_leaves_the_reason_whole() {
        for (name, value, body) in [
            ("x-probe", "ready", "database not ready"),
            ("x-probe", "db,cache,queue", "cache is down; queue is full"),
            ("x-forwarded-proto", "https", "https://db is down"),
            ("host", "shop.test", "no site is named shop.test"),
            ("accept", "application/json", "can't produce application/json"),
        ] {
            assert_eq!(shown(name, value, body), body);
        }
    }

    #[test]
    fn a_credential_is_hidden_in_part_and_however_it_is_escaped() {
        for (name, value, echo) in [
            ("x-api-key", "ready", "ready"),
            ("x-shop", "9f8e7d6c", "9f8e7d6c"),
            ("x-shop", "correcthorsebattery", "correcthorsebattery"),
            ("cookie", "theme=dark; sid=abcdefgh; lang=en", "abcdefgh"),
            ("cookie", "a=1; sid=\"ab%2Fcd\"", "ab/cd"),
            ("authorization", "Digest user=me, response=\"6629fae4\"", "6629fae4"),
            ("authorization", "basic bWU6aHVudGVyMg==", "hunter2"),
            ("authorization", "Bearer ab/c+d==", r"ab\/c\u002Bd\u003d\u003d"),
            ("authorization", "Bearer ab/c+d==", "ab%2Fc%2Bd%3D%3D"),
            ("authorization", "Bearer ab/c+d==", "ab%252Fc%252Bd%253D%253D"),
            ("x-token", r#"a"b\c<é"#, r#"a\"b\\c\u003c\u00e9"#),
            ("authorization", "Bearer ab/cd+ef==", "ab/cd+ef"),
            ("authorization", "Bearer sk_live_0123456789abcdefXYZ", "sk_live_0123456789a"),
            ("x-token", "a\"b<c'd", "a&quot;b&lt;c&#39;d"),
        ] {
            assert_eq!(shown(name, value, &format!("got {echo}.")), "got [redacted].", "{value}");
        }
    }
}
