//! Hides whatever may be a secret in the app's text, by three rules.
//!
//! 1. What the check itself has sent is hidden. The sidecar does that, in `check/secrets.rs`.
//! 2. A value after a credential's name is hidden, and so are a URL's login and its query's values.
//! 3. Any other word is shown only if it is plain, as a word, a name, a number or an address is.
//!
//! The text may be JSON, a stack trace or a fragment that was cut short, so nothing here parses it.

use std::{
    ops::Range,
    sync::{LazyLock, OnceLock},
};

use regex_lite::Regex;

use super::text;

pub const REDACTED: &str = "[redacted]";
/// Set by a command whose caller can read the app's secrets anyway. [`quote`] then skips rule 3.
pub static READER_IS_TRUSTED: OnceLock<()> = OnceLock::new();

/// How JSON, HTML and URLs spell the marks that rule 2 goes by. Each is followed by its meaning.
const ESCAPES: &str = r#"\/ / \u0022 " \u0026 & \u0027 ' \u003d = \u003D = \u0040 @ \u003c <
    \u003e > &quot; " &#34; " &#39; ' &#x27; ' &lt; < &gt; > &amp; & %3A : %2F / %40 @ %3D = %3B ;"#;
const TOKENS: &str = "secret secretid token credential key auth signature bearer userinfo";
/// These often name something else, so only a value in quotes or after `=` is hidden.
const VAGUE_NAMES: &str = "key auth pass by value input input_value args string supported";
/// These follow a name such as `token` in an ordinary error, and are its reason.
const REASONS: &str = "yes no true false null none up down ok working expired invalid missing \
    failed unreachable permission denied unbound variable connection dial context unable authentication token";
/// After "password is", these begin a complaint. After a mark such as `=`, they may be the password.
const COMPLAINTS: &str = "required incorrect wrong empty not too";
/// For each letter from a to z, those that often follow it in English and in code.
const FOLLOWERS: &str = "abcdfgiklmnprstuvwxy acdeijlorsuy acdefhiklmoprstuy abcdefgilmnorstuy \
    abcdefghilmnopqrstuvwxy acdefiklorstuy aeghilmnorstu aceilmorstuy abcdefgklmnoprstvxz aeou \
    aeilnsu acdefiklnopstuvy abeilmopqsu abcdefghiklmnoprstuvy abcdefgiklmnoprstuvwx acdeghiloprstuy \
    lu abcdefgiklmnoprstuvwy acdefhiklmnopqrstuvwy abcdefghilmnoprstuwy abcdefgilmnoprst aeio \
    aehinors ceipt eilmnopst aei";
/// A word, or a run of short pieces and marks, is hidden once it has this many oddities.
const TOO_ODD: usize = 5;

/// What stands between a name and its value: a mark or `is`, the cells of a table, and Go's types.
const GAP: &str = r#"(?x) ^ [\\"']* [\ \t]* (=>|[=:>,]|\bis\ )?
    ([\ \t] | </?(t[dh]|b|pre|code)\b[^>]*> | \[\]string | \(string\)\ \(len=\d+\))* (\s*")?"#;
/// Where a value with no quotes ends: at the next field, or with its clause.
const TOKEN_END: &str = r#"\s|[;,&]\w+=|,"|["');,:}\]]+([\s"]|$)|</"#;
const PASSWORD_END: &str =
    r#"[\r\n]|([,& ][\w.]+|;[\w ]+)=[^;]| \W| \w+:\S|,"|["');:}\]]+(\s|,|$)|</"#;
const HEADER_END: &str = r#"[\r\n]|"([\s,}\]]|$)"#;
/// A number with its unit, a duration, a part of a time, or an address in memory.
const NUMBER: &str = r"(?x) ^( \d{1,13} (?i:[kmgt]i?b?|b)? | (\d{1,9} ([dhms]|[mun]s))+
    | \d{1,9} (T\d{2,6})? Z? | 0x[[:xdigit:]]{1,16} )$";
static PATTERNS: LazyLock<[(&str, Option<Regex>); 5]> = LazyLock::new(|| {
    [GAP, TOKEN_END, PASSWORD_END, HEADER_END, NUMBER].map(|it| (it, Regex::new(it).ok()))
});

/// The app's text as it is quoted in a message, if there is any.
pub fn quote(text: &str) -> Option<String> {
    text::quote(&READER_IS_TRUSTED.get().map_or_else(|| all(text), |()| credentials(text)))
}

/// Rules 2 and 3, for text that may leave the pod.
pub fn all(text: &str) -> String {
    let text = credentials(text);
    hide(&text, odd_words(&text))
}

/// Rule 2 alone. Text that has no credential comes back unchanged.
pub fn credentials(text: &str) -> String {
    let escapes = Vec::from_iter(ESCAPES.split_whitespace());
    let plain = escapes.as_chunks().0.iter().fold(text.to_owned(), |it, [a, b]| it.replace(a, b));
    let mut found = [logins_and_queries(&plain), named_values(&plain)].concat();
    let content = |range: &Range<usize>| part(&plain, range.clone()).trim_matches(['[', ']']);
    found.retain(|it| !matches!(content(it), "" | "redacted"));
    if found.is_empty() { text.to_owned() } else { hide(&plain, found) }
}

/// Ranges that overlap or touch are hidden as one.
fn hide(text: &str, mut ranges: Vec<Range<usize>>) -> String {
    ranges.sort_by_key(|range| range.start);
    let (mut shown, mut from) = (String::with_capacity(text.len()), 0);
    for range in ranges {
        if range.start > from || shown.is_empty() {
            shown.extend([part(text, from..range.start), REDACTED]);
        }
        from = from.max(range.end);
    }
    shown + part(text, from..text.len())
}

fn part(text: &str, range: Range<usize>) -> &str {
    text.get(range).unwrap_or_default()
}

/// The text from there on, as far as we look ahead. That keeps the time linear.
fn ahead(text: &str, at: usize) -> &str {
    part(text, at..text.floor_char_boundary(at + 400))
}

fn find(pattern: &str, text: &str) -> Option<Range<usize>> {
    Some(PATTERNS.iter().find(|it| it.0 == pattern)?.1.as_ref()?.find(text)?.range())
}

/// The runs of such characters, each with its offset.
fn runs(text: &str, is_in: impl Fn(char) -> bool) -> impl Iterator<Item = (usize, &str)> {
    let runs = text.split(move |c| !is_in(c)).filter(|it| !it.is_empty());
    runs.map(|it| (it.as_ptr().addr() - text.as_ptr().addr(), it))
}

fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|it| it.eq_ignore_ascii_case(word))
}

/// The words, each with its offset and whether the words before it announce a host.
fn words(text: &str) -> impl Iterator<Item = (usize, &str, bool)> {
    runs(text, |c| !c.is_whitespace() && c != '"').scan(false, |announces, (at, word)| {
        let is_host = *announces;
        *announces = is_among(word, "host lookup ENOTFOUND java.net.UnknownHostException:")
            || (is_host && is_among(word, "name \\"));
        Some((at, word.trim_end_matches([':', ',', '.', ';', ')', '\'', '\\']), is_host))
    })
}

fn logins_and_queries(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for (at, word, is_host) in words(text) {
        // A password is often not escaped, so it may hold a `?`, and goes on to the last `@`.
        let is_query = |rest: &str| rest.split_once('@').is_none_or(|it| it.0.contains('='));
        let split = word.split_once('?').filter(|(path, it)| path.contains('/') && is_query(it));
        let (address, query) = split.unwrap_or((word, ""));
        found.extend(runs(query, |c| c != '&').map(|(start, pair)| {
            let start = at + address.len() + 1 + start;
            start + pair.trim_end_matches('=').find('=').map_or(0, |it| it + 1)..start + pair.len()
        }));
        let mut end = at + address.rfind('@').unwrap_or(0);
        let (login, url) = (part(text, at..end), address.split_once("://").unwrap_or_default());
        let (user, port) = url.1.split_once(':').unwrap_or_default();
        // What is no port is a password with a space in it, or one that was cut short.
        if login.is_empty() && !user.contains(['/', '[']) && port.starts_with(char::is_alphabetic) {
            end = at + word.len() + ahead(text, at + word.len()).find('@').unwrap_or(0);
        }
        let start = match login {
            _ if !url.1.is_empty() && !login.contains(";user") => Some(url.0.len() + "://".len()),
            // The part after an `@` in a password is taken for a host or a port.
            _ if is_host || part(text, 0..at).ends_with("port: ") => login.find(|c| c != '\''),
            _ if login.contains('=') || login.starts_with('/') || login.ends_with('/') => None,
            // As in `app:PW@tcp(db)` and `scott/PW@db`.
            _ => login.find('/').or(login.find(':')).map(|it| it + 1),
        };
        found.extend(start.map(|start| at + start..end));
    }
    found
}

/// What ends the value of this name, if it is a credential's.
fn end_of_value(word: &str) -> Option<&'static str> {
    let name = word.to_ascii_lowercase().replace(['_', '-', '.'], "");
    let stem = name.trim_end_matches(['s', 'v', '2']);
    let ends = |all: &str| all.split(' ').any(|it| stem.ends_with(it) || name.ends_with(it));
    if ends("pass passwd pwd pw psw passphrase") || name.contains("password") {
        return (!ends("error exception file")).then_some(PASSWORD_END);
    }
    let is_token = ends(TOKENS) || is_among(word, VAGUE_NAMES) || word == "-a" || word == "-u";
    ends("authorization cookie").then_some(HEADER_END).or(is_token.then_some(TOKEN_END))
}

fn named_values(text: &str) -> Vec<Range<usize>> {
    let (mut found, is_mysql) = (Vec::new(), text.contains("mysql") || text.contains("mariadb"));
    for (at, word) in runs(text, |c| c.is_alphanumeric() || "_-.".contains(c)) {
        let (before, end) = (part(text, 0..at), at + word.len());
        found.extend((is_mysql && word.starts_with("-p")).then_some(at + 2..end));
        // A shell has a `PWD` too.
        let is_name = !word.ends_with('.') && !part(text, at..end + 2).starts_with("PWD=/");
        let (true, Some(pattern)) = (is_name, end_of_value(word)) else { continue };
        let gap = find(GAP, ahead(text, end)).map_or("", |it| part(text, end..end + it.end));
        let start = end + gap.strip_suffix('"').unwrap_or(gap).len();
        // A header is often printed as a pair, and a command as a list of words.
        let opens_list = before.trim_end_matches(['"', '\'', '\\', 'b']).ends_with(['(', '[']);
        let is_pair = gap.contains(',') && (opens_list || word.contains('-'));
        let is_redis = word == "AUTH" && opens_list;
        let first_word =
            ahead(text, start).split([' ', '.', ',', '"', '\n']).next().unwrap_or_default();
        let is_stated =
            gap.contains("is ") && pattern == PASSWORD_END && !is_among(first_word, COMPLAINTS);
        let is_assigned =
            gap.contains(['=', ':', '>']) || is_pair || is_stated || word.starts_with('-');
        let (value, pattern) = (ahead(text, start), if is_redis { PASSWORD_END } else { pattern });
        let quoted = if is_pair || !gap.contains(',') { enclosed(value) } else { None };
        let is_value = match is_among(word, VAGUE_NAMES) && !is_redis {
            true => gap == "=" || quoted.is_some() && !value.starts_with("{\""),
            false if is_assigned || is_redis || word == "Bearer" => true,
            false => quoted.is_some() && (pattern == PASSWORD_END || value.starts_with("('")),
        };
        let bare = || 0..find(pattern, value).map_or(value.len(), |it| it.start);
        let range = is_value.then(|| quoted.unwrap_or_else(bare));
        let range = range.filter(|it| !is_a_reason(part(value, it.clone()), pattern));
        found.extend(range.map(|it| start + it.start..start + it.end));
    }
    found
}

/// Of a password, every word has to be one of a reason.
fn is_a_reason(value: &str, pattern: &str) -> bool {
    let is_code = |it: &str| it.len() == 3 && it.parse::<u16>().is_ok() || it.starts_with("ECONN");
    let mut words = value.split(' ').take(if pattern == PASSWORD_END { usize::MAX } else { 1 });
    words.all(|it| is_among(it, REASONS) || is_code(it) || it.ends_with("Error"))
        || value.starts_with("\"status\"")
}

/// What is inside the quotes or brackets that `value` begins with. A password may hold the same
/// marks, so one that is escaped, doubled or followed by a letter does not end it.
fn enclosed(value: &str) -> Option<Range<usize>> {
    let start = if value.starts_with("b'") { 2 } else { value.find(|c| c != '\\')? + 1 };
    let close = *b"\"'`]})".get("\"'`[{(".find(value.get(start - 1..start)?)?)?;
    let is_nested = value.starts_with('\\');
    let goes_on = |it: &(usize, u8)| it.1.is_ascii_alphanumeric() || it.1 == close && close != b']';
    let mut bytes = value.bytes().enumerate().skip(start).peekable();
    while let Some((at, byte)) = bytes.next() {
        if byte == b'\\' && !is_nested {
            bytes.next();
        } else if byte == close && bytes.next_if(goes_on).is_none() {
            return Some(start..at - usize::from(is_nested));
        }
    }
    Some(start..value.len())
}

/// A secret may have marks in it, so the pieces between two plain names are judged together.
fn odd_words(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for (at, word, is_host) in words(text) {
        let (mut run, mut sum, mut end) = (None::<Range<usize>>, 0, 0);
        for (start, piece, is_domain) in pieces(word).chain([(word.len(), "", true)]) {
            let gap = part(word, std::mem::replace(&mut end, start + piece.len())..start);
            let (before, rest) = (part(word, 0..start), part(word, end..word.len()));
            let has = |all: &str| usize::from(run.is_some() && gap.contains(|c| all.contains(c)));
            sum += 2 * has("!#$%&*?^~|+") + sum.min(has("{}<>()[]=@\\;"));
            let count = if is_domain { None } else { oddities(piece, before, rest, is_host) };
            let Some(count) = count else {
                if sum >= TOO_ODD {
                    found.extend(run);
                }
                (run, sum) = (None, 0);
                continue;
            };
            // A port or a line's number stays, and so does a short name before the odd pieces.
            if count > 0 || gap != ":" && (sum > 0 || !rest.starts_with([':', '=', '/'])) {
                (run, sum) = (Some(run.map_or(at + start, |it| it.start)..at + end), sum + count);
            }
        }
    }
    found
}

/// The runs of letters and digits, each with its offset and whether it is in a domain or an IP address.
fn pieces(word: &str) -> impl Iterator<Item = (usize, &str, bool)> {
    runs(word, |c| c.is_ascii_alphanumeric() || ".-".contains(c)).flat_map(|(at, name)| {
        let (labels, last) = name.rsplit_once('.').unwrap_or_default();
        let is_domain = labels.contains('.') && last.len() < 9 && name == name.to_lowercase();
        runs(name, char::is_alphanumeric).map(move |(start, it)| (at + start, it, is_domain))
    })
}

/// An oddity is a number among letters, an acronym, a very short syllable, or a rare pair of letters.
/// `None` stands for a plain name.
fn oddities(piece: &str, before: &str, rest: &str, is_host: bool) -> Option<usize> {
    // The `n` of a `\n` is no part of the word.
    let piece = if before.ends_with('\\') {
        piece.strip_prefix(['n', 't']).unwrap_or(piece)
    } else {
        piece
    };
    let is_of = |limit, all: &str| piece.len() <= limit && piece.chars().all(|c| all.contains(c));
    let is_number = (piece.starts_with(char::is_numeric) && find(NUMBER, piece).is_some())
        || (before.ends_with('.') && is_of(20, "0123456789"))
        || ((before.ends_with(':') || rest.starts_with(':')) && is_of(4, "0123456789abcdef"));
    let ends_pod = before.ends_with('-') && is_of(10, "bcdfghjklmnpqrstvwxz2456789");
    let is_hump = |a: &u8, b: &u8| a.is_ascii_lowercase() && b.is_ascii_uppercase();
    let goes_on = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit() && !is_hump(a, b);
    let syllables = piece.as_bytes().chunk_by(goes_on).map(|it| (it, oddities_of_syllable(it)));
    let is_word = |(it, count): &(&[u8], usize)| it.len() >= 4 && *count <= it.len() / 7;
    let words: usize = syllables.clone().filter(is_word).map(|it| 1 + it.0.len() / 9).sum();
    let (count, is_one) = (syllables.clone().map(|it| it.1).sum::<usize>(), syllables.count() == 1);
    // `psycopg2` can't be told from `hunter2`, unless it is a host, or a part of a name or a path.
    let is_joined = (is_host || rest.len() > 1 && rest.starts_with(['.', '/', '_', '-', ':']))
        || before.len() > 2 && before.ends_with(['.', '/', '_', '+']);
    let is_dated = piece.starts_with(char::is_uppercase) && piece.ends_with(char::is_numeric);
    let has_digits = piece.contains(char::is_numeric);
    let is_plain = match has_digits {
        true if is_joined && !is_dated => words > 0 && count <= words + 2,
        true => words > 1 && count <= words && !piece.ends_with(char::is_numeric),
        false => count <= words.max(1) + usize::from(is_one && piece.len() >= 10),
    };
    match piece.len() {
        _ if is_number || ends_pod => Some(0),
        5.. if count == 0 => None,
        ..=6 if is_one && (piece.len() <= 2 || is_joined) => Some(0),
        ..=6 if piece.contains(char::is_uppercase) => Some(count + usize::from(!is_one)),
        ..=6 => Some(count.saturating_sub(is_joined.into())),
        _ if is_plain => (has_digits || count > 0 && piece.len() < 10).then_some(0),
        _ => Some(TOO_ODD),
    }
}

/// A syllable is a number, or a word of a name in camel case with any acronym before it.
fn oddities_of_syllable(syllable: &[u8]) -> usize {
    let capitals = syllable.iter().take_while(|it| it.is_ascii_uppercase()).count();
    let acronym = if capitals < syllable.len() { capitals.saturating_sub(1) } else { capitals };
    let acronym = if acronym <= 5 { acronym } else { 0 };
    let word = syllable.get(acronym..).unwrap_or_default().to_ascii_lowercase();
    let after = |letter: u8| FOLLOWERS.split(' ').nth(letter.wrapping_sub(b'a').into());
    let is_rare = |(a, b): &(&u8, &u8)| after(**a).is_some_and(|it| !it.contains(char::from(**b)));
    let rare_pairs = word.iter().zip(word.iter().skip(1)).filter(is_rare).count();
    let is_short = matches!(word.len(), 1 | 2) || word.first().is_some_and(u8::is_ascii_digit);
    acronym.min(1) + if is_short { 1 + word.len() / 7 } else { rare_pairs }
}

#[cfg(test)]
mod tests;
