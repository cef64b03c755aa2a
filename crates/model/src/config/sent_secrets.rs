//! Which parts of a check's own URL may be credentials.

use crate::redact::{self, REDACTED};

/// A shorter segment of a path is taken for a name, such as `postgres16`.
const MIN_TOKEN_BYTES: usize = 12;

/// A URL's path and query, without the query's values or a token in the path.
pub fn without_values(target: &str) -> String {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let path = path.split('/').map(|it| if is_token(it) { REDACTED } else { it });
    let pairs = query.split('&').map(|pair| match split(pair) {
        (_, "") => pair.to_owned(),
        ("", _) => REDACTED.to_owned(),
        (name, _) => format!("{name}={REDACTED}"),
    });
    let mark = if target.contains('?') { "?" } else { "" };
    format!("{}{mark}{}", Vec::from_iter(path).join("/"), Vec::from_iter(pairs).join("&"))
}

/// Each value of the query, with its name if it has one.
pub fn query_values(target: &str) -> impl Iterator<Item = (&str, &str)> {
    target.split_once('?').unwrap_or_default().1.split('&').map(split).filter(|it| !it.1.is_empty())
}

/// The parts of a URL's path and query that may be credentials, unlike the `1` of `?full=1`.
pub fn credentials(target: &str) -> impl Iterator<Item = &str> {
    let is_option = |word: &str| {
        word.len() <= 4 || (word.len() <= 15 && word.chars().all(|c| c.is_ascii_lowercase()))
    };
    let values = query_values(target).filter(move |(name, value)| {
        suggests_a_credential(name)
            || *name == "code"
            || !value.split([',', '-', '_']).all(is_option)
    });
    let segments = target.split('?').take(1).flat_map(|path| path.split('/'));
    segments.filter(|it| is_token(it)).chain(values.map(|(_, value)| value))
}

/// For the name of a header or a query parameter. It errs towards yes.
pub fn suggests_a_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words = "token key secret pass pwd auth sig credential cookie session jwt";
    words.split(' ').any(|word| name.contains(word))
}

fn is_token(segment: &str) -> bool {
    let has_parameter = segment.split_once(';').is_some_and(|(_, rest)| rest.contains('='));
    let has_long_run = segment.split(|c: char| !c.is_ascii_alphanumeric()).any(|it| it.len() >= 24);
    has_parameter
        || has_long_run
        || (segment.len() >= MIN_TOKEN_BYTES && redact::all(segment) != segment)
}

/// The `=` at the end of a bare value is the padding of base64.
fn split(pair: &str) -> (&str, &str) {
    pair.split_once('=').filter(|(_, value)| value.contains(|c| c != '=')).unwrap_or(("", pair))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_target_shows_no_value_and_only_some_count_as_credentials() {
        for (target, shown, count) in [
            ("/actuator/health/readiness", "/actuator/health/readiness", 0),
            ("/ready?full=1&exclude=etcd", "/ready?full=[redacted]&exclude=[redacted]", 0),
            ("/ready?code=secret", "/ready?code=[redacted]", 1),
            ("/ping/xK9-f2Qa_7bLm-Zp0w", "/ping/[redacted]", 1),
            ("/ping/abcdefghijKLMNOPQRstuv", "/ping/[redacted]", 1),
            ("/health/livenessStateCheck", "/health/livenessStateCheck", 0),
            ("/a/b;token=secret", "/a/[redacted]", 1),
            ("/ready?c2VjcmV0MQ==", "/ready?[redacted]", 1),
            ("/ping/5b1f0c9e-77aa-4c1d-9e02-3f6d8a41c7be/fail", "/ping/[redacted]/fail", 1),
        ] {
            assert_eq!(without_values(target), shown);
            assert_eq!(credentials(target).count(), count, "{target}");
        }
    }
}
