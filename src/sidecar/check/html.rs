//! Takes the markup out of a health page. The result is only quoted, so it need not be exact.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

/// The page may have been cut short anywhere.
static MARKUP: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let unseen = r"<style.*?(?:</style>|$)|<script.*?(?:</script>|$)|<!--.*?(?:-->|$)";
    let block = r"</?(?:tr|p|li|div|h\d|br|title)\b[^>]*>";
    Regex::new(&format!(r"(?is){unseen}|({block})|<[a-z/!?][^>]*>?|[\r\n]")).ok()
});
#[rustfmt::skip]
const ENTITIES: [(&str, &str); 8] = [
    ("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#34;", "\""), ("&#39;", "'"), ("&#x27;", "'"),
    ("&nbsp;", " "), ("&amp;", "&"),
];

/// The text, with a line for each row or paragraph.
pub fn text(page: &str) -> String {
    let gap = |found: &Captures| if found.get(1).is_some() { "\n" } else { " " };
    let text = MARKUP.as_ref().map(|markup| markup.replace_all(page, gap)).unwrap_or_default();
    ENTITIES.iter().fold(text.into_owned(), |text, (from, to)| text.replace(from, to))
}
