//! Turns a probe's `path` into the bytes of the request line, as the kubelet's Go does.
//! Browsers' rules differ: Go resolves no dot segments and leaves the query alone.

use http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::error::ConfigError;

/// What Go escapes when it has to spell a path itself.
#[rustfmt::skip]
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'$').remove(b'&').remove(b'+')
    .remove(b',').remove(b'/').remove(b':').remove(b';').remove(b'=').remove(b'@');

/// Mirrors `formatURL` in pkg/probe/http/request.go.
pub fn from_probe_path(text: &str) -> Result<PathAndQuery, ConfigError> {
    // Text that is no URL is taken whole as a path, question mark and all.
    let target = as_url(text).unwrap_or_else(|| escape_path(text.as_bytes()));
    let rooted = if target.starts_with('/') { target } else { format!("/{target}") };
    Ok(rooted.parse()?)
}

fn as_url(text: &str) -> Option<String> {
    let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
    let (reference, query) = match text.split_once('?') {
        Some((reference, query)) => (reference, Some(query)),
        None => (text, None),
    };
    let path = without_origin(reference)?;
    if text.contains(|c: char| c.is_ascii_control())
        || !has_valid_escapes(path)
        || !has_valid_escapes(fragment)
    {
        return None;
    }
    let is_spelt_well = |c: char| c.is_ascii_alphanumeric() || "-_.~$&+,/:;=@!'()*[]%".contains(c);
    let path = if path.chars().all(is_spelt_well) {
        path.to_owned()
    } else {
        escape_path(&percent_decode_str(path).collect::<Vec<u8>>())
    };
    Some(match query {
        Some(query) => format!("{path}?{}", escape_query(query)),
        None => path,
    })
}

/// The kubelet overwrites scheme and host, so `//x/y` and `http://x/y` both ask for `/y`.
fn without_origin(reference: &str) -> Option<&str> {
    let first_segment = reference.split('/').next().unwrap_or_default();
    let rest = if first_segment.contains(':') {
        reference.split_once(':').map(|(_, rest)| rest).filter(|rest| rest.starts_with('/'))?
    } else {
        reference
    };
    Some(match rest.strip_prefix("//") {
        Some(host_and_path) if !reference.starts_with("///") => {
            host_and_path.trim_start_matches(|c| c != '/')
        }
        _ => rest,
    })
}

pub fn has_valid_escapes(text: &str) -> bool {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    text.split('%').skip(1).all(is_escape)
}

fn escape_path(path: &[u8]) -> String {
    percent_encode(path, ESCAPED_IN_PATH).to_string()
}

/// Go sends even these raw, but hyper holds to the standard.
fn escape_query(query: &str) -> String {
    query.replace(' ', "%20").replace('"', "%22").replace('<', "%3C").replace('>', "%3E")
}
