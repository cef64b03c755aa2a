//! Keeps other people's text bounded and inert, wherever it is shown.

use std::borrow::Borrow;

/// Long enough for a sentence; short enough for an event, a log line and a gRPC trailer.
pub const MAX_QUOTE_CHARS: usize = 256;

/// Characters that a terminal or a log viewer would act on instead of showing.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line of at most `limit` characters and an ellipsis.
pub fn one_line(text: &str, limit: usize) -> String {
    let mut words = text.split_whitespace();
    let first = words.next().unwrap_or_default().chars();
    let mut chars = first.chain(words.flat_map(|word| " ".chars().chain(word.chars())));
    let mut line: String = chars.by_ref().take(limit).map(inert).collect();
    if chars.next().is_some() {
        line.push('…');
    }
    line
}

/// A person's text as it is quoted in a message, if there is any. The app's goes through `redact::quote`.
pub fn quote(text: &str) -> Option<String> {
    Some(one_line(text, MAX_QUOTE_CHARS)).filter(|line| !line.is_empty())
}

/// Text from a sidecar, as one line for a terminal. A sidecar has made its text safe already, but what
/// answers at an address or in a pod may be something else.
pub fn inert_line(text: &str) -> String {
    one_line(text, 1024)
}

/// The text with its lines kept.
pub fn inert_lines(text: &str) -> String {
    let kept = text.chars().filter(|c| *c != '\r');
    kept.map(|c| if matches!(c, '\n' | '\t') { c } else { inert(c) }).collect()
}

fn inert(c: char) -> char {
    if is_active(c) { char::REPLACEMENT_CHARACTER } else { c }
}

/// JSON with the same value, in which such characters are escaped. So are those that JSON lets stand in a
/// string and YAML does not. serde has escaped those of ASCII already, but for the line breaks between values.
pub fn inert_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c > '~' && (is_active(c) || matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}')) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// The words that hold no digit. Texts that differ only in a counter, a time or an ID say the
/// same thing.
pub fn words_without_digits(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', '"', ',']).filter(|word| !word.contains(|c: char| c.is_ascii_digit()))
}

/// The first few names, and how many more there are.
pub fn first_few(names: &[impl Borrow<str>]) -> String {
    match names.split_at_checked(5) {
        Some((first, more @ [_, ..])) => format!("{} and {} more", first.join(", "), more.len()),
        _ => names.join(", "),
    }
}

/// The candidate that `word` is most likely a misspelling of, if any is near enough.
pub fn nearest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word = one_line(word, 64).to_lowercase();
    let likeness = |candidate: &str| strsim::jaro_winkler(&word, &candidate.to_lowercase());
    let best = candidates.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.filter(|best| likeness(best) >= 0.8)
}

/// Ends a message about an unknown name with the nearest valid one, or else with all of them.
pub fn suggestion(word: &str, candidates: &[&str], nearest_is: &str) -> String {
    match nearest(word, candidates) {
        Some(nearest) => format!("{nearest_is} `{nearest}`"),
        None => format!("use one of {}", candidates.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_is_one_inert_bounded_line() {
        assert_eq!(
            quote(" a\r\n\tb \u{1b}[2J\u{9b}\u{202e}").unwrap(),
            "a b \u{fffd}[2J\u{fffd}\u{fffd}"
        );
        assert_eq!(quote(&"é".repeat(999)).unwrap(), "é".repeat(MAX_QUOTE_CHARS) + "…");
        assert_eq!(quote(" \n"), None);
    }
}
