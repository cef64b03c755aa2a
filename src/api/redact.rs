//! Removes credentials from the app's text. All such text passes through [`credentials`] before it
//! is kept, logged or shown, and usually by way of [`quote`].
//!
//! The text may be JSON, a stack trace or a fragment that was cut short, so nothing here parses it.
//! Each pass looks for one shape, in linear time, and all that any of them finds is hidden:
//!
//! 1. A token that gives itself away, such as a private key or a JWT.
//! 2. The login and the query of a URL or a DSN, as in `postgres://app:PW@db` or `app:PW@tcp(db)`.
//! 3. A value after a name that suggests a credential, as in `Password=PW;` or `"apiKey": "PW"`.
//! 4. A password that a known error or a known command line repeats, as in `redis-cli -a PW`.
//!
//! A password that stands in a sentence with no such name before it can't be told from a word.

use std::ops::Range;

use super::text;

pub const REDACTED: &str = "[redacted]";

/// How JSON, HTML and URLs spell the characters that the passes go by.
#[rustfmt::skip]
const ESCAPES: [(&str, &str); 25] = [
    (r"\/", "/"), (r"\u0022", "\\\""), (r"\u0026", "&"), (r"\u0027", "'"), (r"\u003d", "="),
    (r"\u003D", "="), (r"\u0040", "@"), (r"\u003c", "<"), (r"\u003e", ">"), (r"\u0060", "`"),
    ("&quot;", "\""), ("&#34;", "\""), ("&#39;", "'"), ("&#x27;", "'"), ("&lt;", "<"), ("&gt;", ">"),
    ("&amp;", "&"),
    ("%3A", ":"), ("%2F", "/"), ("%40", "@"), ("%3D", "="), ("%3B", ";"),
    ("%3a", ":"), ("%2f", "/"), ("%3d", "="),
];
const TOKEN_PREFIXES: [&str; 13] = [
    "eyJ",
    "AKIA",
    "ASIA",
    "AIza",
    "ghp_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "hvs.",
    "sk-",
    "sk_",
    "xoxb-",
    "xoxp-",
];
/// These follow a name such as `token` in an ordinary error, and are worth reading.
const STATUS_WORDS: &str = "up down ok pass fail failed failing error fatal healthy unhealthy \
    degraded unavailable unknown yes no not true false null none nil expired invalid missing required \
    empty revoked timeout denied refused rejected unauthorized forbidden authentication \
    working passing unreachable sealed dial open permission connection access context request \
    timed unable cannot could";
/// With one of these, the text after a value is a sentence and not the rest of a password.
const SENTENCE_WORDS: &str = "is was has not no cannot could at to failed failure error timed timeout \
    refused rejected denied invalid wrong expired unreachable unavailable down reset closed retrying";
/// Errors that go on to quote a value that may be a password. In Go and in Python, a `#` or a `/` in a
/// URL's password makes its start look like a port. pydantic and Spring quote any setting that they
/// reject, and Kafka takes the rest of a password with a quote in it for a key.
const BEFORE_A_VALUE: [&str; 7] = [
    "invalid port ",
    "cast to integer value as ",
    "input_value=",
    "'input': ",
    "\"input\":",
    "rejected value ",
    "Value not specified for key ",
];
/// An `@` in a URL's password makes its end look like a part of the host or the port, which these errors name.
const BEFORE_A_HOST: [&str; 6] = [
    "host name ",
    "resolve host ",
    "nonnumeric port: ",
    "For input string: ",
    "UnknownHostException: ",
    "ENOTFOUND ",
];
/// Redis repeats the arguments of a command that it does not know, which may be AUTH or HELLO.
const BEFORE_REDIS_ARGUMENTS: &str = "with args beginning with: ";
/// Programs that health checks run, each with its short flag for a password.
const PASSWORD_FLAGS: [(&str, &str); 6] = [
    ("mysql", "-p"),
    ("mariadb", "-p"),
    ("mongo", "-p"),
    ("redis-cli", "-a"),
    ("sqlcmd", "-P"),
    ("curl", "-u"),
];
/// Punctuation that follows a URL in a sentence.
const AFTER_URL: [char; 7] = [':', ',', '.', ';', ')', '\'', '\\'];
/// How far to look ahead for the end of a password that has spaces in it.
const MAX_PASSWORD_BYTES: usize = 64;
/// Enough of the text after a name to tell whether a credential begins there.
const LOOKAHEAD_BYTES: usize = 512;

/// The app's text as it is quoted in a message, if there is any.
pub fn quote(text: &str) -> Option<String> {
    text::quote(&credentials(text))
}

/// Text that has no credential comes back unchanged.
pub fn credentials(text: &str) -> String {
    let plain = unescape(text);
    let passes = [private_keys, tokens, urls, named_values, echoes, command_lines];
    let cleaned = hide(&plain, passes.iter().flat_map(|find| find(&plain)).collect());
    if cleaned == plain { text.to_owned() } else { cleaned }
}

/// Only in JSON is `\n` a line break. Elsewhere it may be part of a password.
fn unescape(text: &str) -> String {
    let plain = ESCAPES.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    if !plain.trim_start().starts_with(['{', '[']) || !plain.contains("\":") {
        return plain;
    }
    let with_breaks =
        |part: &str| part.replace(r"\n", "\n").replace(r"\r", "\r").replace(r"\t", "\t");
    Vec::from_iter(plain.split(r"\\").map(with_breaks)).join(r"\\")
}

/// Whether a field of this name holds a credential, as `password` does and `keyspace` does not.
pub fn names_a_credential(name: &str) -> bool {
    name.rsplit([' ', ':']).next().and_then(Name::of) > Some(Name::Ambiguous)
}

/// A URL's path and query, without the query's values or a token in the path.
pub fn request_target(target: &str) -> String {
    hide(target, target_parts(target).map(|(_, range)| range).collect())
}

/// Each token in a URL's path and each value of its query, with its name if it has one.
pub fn values_in_target(target: &str) -> impl Iterator<Item = (&str, &str)> {
    target_parts(target).filter_map(|(name, range)| Some((name, target.get(range)?)))
}

/// The parts of a URL's path and query that may be credentials, unlike the `1` of `?full=1`.
pub fn credentials_in_target(target: &str) -> impl Iterator<Item = &str> {
    target_parts(target).filter_map(|(name, range)| {
        let (is_in_path, value) = (!target.get(..range.start)?.contains('?'), target.get(range)?);
        let is_option = |word: &str| {
            word.len() <= 4 || (word.len() <= 15 && word.chars().all(|c| c.is_ascii_lowercase()))
        };
        let is_credential = is_in_path
            || suggests_a_credential(name)
            || name == "code"
            || !value.split([',', '-', '_']).all(is_option);
        is_credential.then_some(value)
    })
}

/// For the name of a header or a query parameter that a check sends. It errs towards yes.
pub fn suggests_a_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words = "token key secret pass pwd auth sig credential cookie session jwt";
    words.split(' ').any(|word| name.contains(word))
}

/// Ranges that overlap or touch are hidden as one.
fn hide(text: &str, mut ranges: Vec<Range<usize>>) -> String {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    let (mut shown, mut from) = (String::with_capacity(text.len()), 0);
    for range in ranges {
        if range.start > from || shown.is_empty() {
            shown.extend([text.get(from..range.start).unwrap_or_default(), REDACTED]);
        }
        from = from.max(range.end);
    }
    shown + after(text, from)
}

/// The start of the text, as far as a password may go.
fn near(text: &str) -> &str {
    first_bytes(text, MAX_PASSWORD_BYTES)
}

fn first_bytes(text: &str, count: usize) -> &str {
    text.get(..text.floor_char_boundary(count)).unwrap_or_default()
}

fn after(text: &str, at: usize) -> &str {
    text.get(at..).unwrap_or_default()
}

/// The pieces between separators, each with its offset. A separator must be one byte long.
fn pieces(text: &str, is_separator: fn(char) -> bool) -> impl Iterator<Item = (usize, &str)> {
    text.split(is_separator)
        .scan(0, |next, piece| Some((std::mem::replace(next, *next + piece.len() + 1), piece)))
}

fn private_keys(text: &str) -> Vec<Range<usize>> {
    let bodies = text.match_indices("PRIVATE KEY-----").step_by(2).map(|(at, marker)| {
        let start = at + marker.len();
        let body = after(text, start);
        start..start + body.find("-----").unwrap_or(body.len())
    });
    bodies.collect()
}

fn tokens(text: &str) -> Vec<Range<usize>> {
    // A name in camel case has few digits, and a hash or an ID has letters of only one case.
    let is_random = |run: &str| {
        let digit_groups = run.split(|c: char| !c.is_ascii_digit()).filter(|it| !it.is_empty());
        run.len() >= 24
            && digit_groups.count() >= 3
            && run.contains(|c: char| c.is_ascii_uppercase())
            && run.contains(|c: char| c.is_ascii_lowercase())
    };
    let words = pieces(text, |c| c.is_ascii() && !c.is_alphanumeric() && !"_-.+".contains(c));
    let tokens = words.filter(|(_, word)| {
        // A host's name may begin with `sk-` too, but is all in small letters.
        let has_prefix = TOKEN_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
            && word.contains(|c: char| c.is_ascii_uppercase() || c.is_ascii_digit());
        word.len() >= 16 && (has_prefix || word.split('.').any(is_random))
    });
    tokens.map(|(at, word)| at..at + word.trim_end_matches('.').len()).collect()
}

fn urls(text: &str) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for (at, word) in pieces(text, |c| c.is_ascii_whitespace() || c == '"') {
        if found.last().is_some_and(|last| last.end > at) {
            continue;
        }
        let Some(scheme) = word.find("://") else {
            // Oracle puts a password that has marks in it between quotes.
            let is_quoted = word.contains("oracle:") && word.trim_end_matches('\\').ends_with('/');
            let quoted = near(after(text, at + word.len())).rfind("\"@").filter(|_| is_quoted);
            let quoted = quoted.map(|end| word.len() + 1..word.len() + end);
            let password = quoted.or_else(|| dsn_password(word)).unwrap_or_default();
            let values = query_values(word);
            found.extend([password].into_iter().chain(values).map(|it| at + it.start..at + it.end));
            continue;
        };
        let (start, end) = (at + scheme + 3, at + word.len());
        let login = start + login_length(after(word, scheme + 3), after(text, end));
        found.push(start..login);
        let rest = text.get(login..end).unwrap_or_default();
        let rest = rest.trim_end_matches(AFTER_URL);
        if let Some(path) = rest.find(['/', '?']) {
            let parts = target_parts(after(rest, path));
            found.extend(parts.map(|(_, it)| login + path + it.start..login + path + it.end));
        }
    }
    found
}

/// Many errors quote only a URL's path and query, as in `Cannot GET /a?code=PW`.
fn query_values(word: &str) -> impl Iterator<Item = Range<usize>> {
    let word = word.trim_end_matches(AFTER_URL);
    let at = query_start(word).unwrap_or(word.len());
    target_parts(after(word, at)).map(move |(_, it)| at + it.start..at + it.end)
}

/// The first `?` that follows a path.
fn query_start(text: &str) -> Option<usize> {
    let path = text.find('/')?;
    Some(path + after(text, path).find('?')?)
}

/// `url` is what follows the scheme, up to a space or a quote, and `later` is the text after that. A
/// password is often not escaped, so it may hold any character.
fn login_length(url: &str, later: &str) -> usize {
    let is_user = |name: &str| !name.contains(['/', '?', '[', '{', '$']);
    let is_port = |rest: &str| {
        let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        !rest.starts_with(|c: char| c.is_alphanumeric() || "!#$%&*-_^~".contains(c))
    };
    // The query may have an `@` of its own, as in an address.
    let query = query_start(url)
        .filter(|at| after(url, *at).split('@').next().is_some_and(|it| it.contains('=')));
    match (url.get(..query.unwrap_or(url.len())).and_then(|it| it.rfind('@')), url.split_once(':'))
    {
        (Some(at), _) if url.get(..at).is_some_and(has_properties) => 0,
        (Some(at), _) if url.get(..at).is_some_and(|it| it.contains(':') || !it.contains('/')) => {
            at
        }
        // The password has a space or a quote in it, or the text was cut short.
        (None, Some((user, rest))) if is_user(user) && !user.contains(';') && !is_port(rest) => {
            url.len() + near(later).find('@').unwrap_or_default()
        }
        _ => 0,
    }
}

/// In `db:1433;user=a@srv;password=P@ss`, an `@` belongs to a property and does not end a login.
fn has_properties(text: &str) -> bool {
    let mut names = text.split([';', ',']).skip(1).filter_map(|it| Some(it.split_once('=')?.0));
    names.any(|name| names_a_credential(name) || name.to_ascii_lowercase().starts_with("user"))
}

/// Go's MySQL driver writes `user:PW@tcp(host)`, and Oracle writes `jdbc:oracle:thin:user/PW@host`.
fn dsn_password(word: &str) -> Option<Range<usize>> {
    let login = word.get(..word.rfind('@')?).filter(|it| !has_properties(it))?;
    if login.starts_with('/') {
        return None;
    }
    let is_oracle = login.contains("oracle:") || login.matches(['/', '.', ':']).count() == 1;
    let separator = login.find('/').filter(|_| is_oracle).or_else(|| login.find(':'))?;
    Some(separator + 1..login.len())
}

/// Each token in the path and each value of the query, with its name if it has one.
fn target_parts(target: &str) -> impl Iterator<Item = (&str, Range<usize>)> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let is_token = |segment: &str| {
        let digits = |text: &str| text.matches(|c: char| c.is_ascii_digit()).count();
        let mut runs = segment.split(|c: char| !c.is_ascii_alphanumeric());
        runs.any(|run| run.len() >= 24 || (run.len() >= 12 && digits(run) > 0))
            || (segment.len() >= 20 && digits(segment) >= 4)
            || (segment.len() >= 16 && is_scrambled(segment))
            || segment
                .split_once(';')
                .is_some_and(|(name, rest)| !name.is_empty() && rest.contains('='))
    };
    let tokens = pieces(path, |c| c == '/').filter(move |(_, segment)| is_token(segment));
    let values = pieces(query, |c| c == '&').map(|(at, pair)| {
        // The `=` at the end of a bare value is the padding of base64.
        let (name, _) = pair.trim_end_matches('=').split_once('=').unwrap_or_default();
        let start = path.len() + 1 + at;
        (name, start + name.len() + usize::from(!name.is_empty())..start + pair.len())
    });
    let tokens = tokens.map(|(at, segment)| ("", at..at + segment.len()));
    tokens.chain(values).filter(|(_, range)| !range.is_empty())
}

/// It has both cases, and more capitals and digits than a name in camel case.
fn is_scrambled(text: &str) -> bool {
    let [lower, upper, digits] =
        [char::is_ascii_lowercase, char::is_ascii_uppercase, char::is_ascii_digit]
            .map(|is_counted| text.chars().filter(is_counted).count());
    lower > 0 && upper > 0 && 3 * (upper + digits) >= text.len()
}

fn echoes(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut after_each = |phrases: &[&str], find: fn(&str) -> Option<Range<usize>>| {
        for (at, phrase) in phrases.iter().flat_map(|it| text.match_indices(it)) {
            let end = at + phrase.len();
            found.extend(find(near(after(text, end))).map(|it| end + it.start..end + it.end));
        }
    };
    after_each(&BEFORE_A_VALUE, |rest| {
        enclosed(rest, true, true).filter(|it| !is_hidden(rest, it))
    });
    // .NET takes what follows a `;` in a password for the start of the next keyword.
    after_each(&["Keyword not supported: '"], |rest| Some(0..rest.split('\'').next()?.rfind(';')?));
    after_each(&BEFORE_A_HOST, |rest| {
        let host = rest.split(' ').next()?;
        Some(host.find(|c| !"\\\"'".contains(c))?..host.rfind('@')?)
    });
    after_each(&[BEFORE_REDIS_ARGUMENTS], |rest| Some(0..line_length(rest)));
    // redis-py names the command of a pipeline that has failed.
    after_each(&["(AUTH "], |rest| Some(0..rest.find(") ")?));
    found
}

/// An error may quote a command as a line, or as a list of words.
fn command_lines(text: &str) -> Vec<Range<usize>> {
    let (mut found, mut flag, mut is_next) = (Vec::new(), None, false);
    for (at, piece) in pieces(text, |c| c.is_ascii_whitespace()) {
        let opened = piece.trim_start_matches(['\\', '"', '\'', '`', '[']);
        let word = opened.trim_end_matches(['\\', '"', '\'', '`', ']', '}', ',']);
        let (start, program) =
            (at + piece.len() - opened.len(), word.rsplit(['/', '"']).next().unwrap_or_default());
        if piece.contains(REDACTED) {
            is_next = false;
        } else if std::mem::take(&mut is_next) && !word.starts_with('-') {
            found.push(start..start + word.len());
        } else if let Some(value) = flag.and_then(|flag| word.strip_prefix(flag)) {
            found.push(start + word.len() - value.len()..start + word.len());
            (flag, is_next) = (None, value.is_empty());
        } else if let Some((_, its)) = PASSWORD_FLAGS.iter().find(|it| program.starts_with(it.0)) {
            flag = Some(*its);
        }
    }
    found
}

/// How strongly a name suggests that a credential follows it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Name {
    /// It is often the name of something else, as `auth` is of a component and `key` of a cache's entry.
    Ambiguous,
    /// It also occurs in errors, as in `invalid token: signature has expired`.
    Secret,
    /// The value of this header has spaces in it.
    Header,
    Password,
}

impl Name {
    fn of(word: &str) -> Option<Self> {
        let name = word.to_ascii_lowercase().replace(['_', '-', '.'], "");
        let name = name.trim_end_matches(|c: char| c.is_ascii_digit());
        // As in `DB_PASSWORD_PROD` or `SECRET_KEY_V2`.
        let mut qualifiers =
            "value string hash prod production staging dev test old new v".split(' ');
        let name = qualifiers
            .find_map(|it| name.strip_suffix(it))
            .filter(|rest| rest.len() > 4)
            .unwrap_or(name);
        let ends = |endings: &str| {
            endings
                .split(' ')
                .any(|it| name.ends_with(it) || name.trim_end_matches('s').ends_with(it))
        };
        Some(if ends("password passwd pwd psw pswd passphrase passcode") || name == "pw" {
            Self::Password
        } else if ends("authorization cookie") {
            Self::Header
        } else if matches!(name, "key" | "keys" | "pass" | "basic" | "by") {
            Self::Ambiguous
        } else if ends(
            "secret secretid token credential key keybase pass signature bearer userinfo",
        ) {
            Self::Secret
        } else if ends("auth sig jwt sas session sessionid") || name.contains("password") {
            Self::Ambiguous
        } else {
            return None;
        })
    }
}

fn named_values(text: &str) -> Vec<Range<usize>> {
    let (mut found, mut last_name) = (Vec::<Range<usize>>::new(), None);
    for (at, word) in pieces(text, |c| c.is_ascii() && !c.is_alphanumeric() && !"_-.".contains(c)) {
        if word.is_empty() || found.last().is_some_and(|last| last.end > at) {
            continue;
        }
        let before = text.get(..at).unwrap_or_default();
        let name = match last_name.take() {
            // As in `{"name": "DB_PASSWORD", "value": "PW"}`, or `IDENTIFIED BY 'PW'`.
            Some(name) if word.eq_ignore_ascii_case("value") => Some(name),
            // ioredis prints a command as `name: 'auth', args: ['PW']`.
            Some(_) if word == "args" => Some(Name::Secret),
            // As in `Incorrect API key provided: PW`.
            Some(_) if word == "provided" => Some(Name::Secret),
            // Redis' AUTH command may name the user first.
            _ if word == "default" && before.ends_with("AUTH ") => Some(Name::Secret),
            _ if word.eq_ignore_ascii_case("by") => {
                let is_sql = before.ends_with("IDENTIFIED ") || before.ends_with("identified ");
                is_sql.then_some(Name::Password)
            }
            _ => Name::of(word),
        };
        let Some(name) = name else { continue };
        let end = at + word.len();
        // A text may be full of names with no credential, so each is first judged by the start of the rest.
        let (rest, value_in) = (after(text, end), |rest| value_after(name, before, word, rest));
        match value_in(first_bytes(rest, LOOKAHEAD_BYTES)).and_then(|_| value_in(rest)) {
            Some(value) => {
                let value = end + value.start..end + value.end;
                // As in `{"key": "DB_PASSWORD", "value": "PW"}`.
                last_name = text.get(value.clone()).and_then(Name::of);
                found.push(value);
            }
            None => last_name = Some(name),
        }
    }
    found
}

/// Where in `rest` the credential is, if the name `word` is followed by one.
fn value_after(name: Name, before: &str, word: &str, rest: &str) -> Option<Range<usize>> {
    let unquoted = rest.trim_start_matches(['\\', '"', '\'']);
    let spaced = unquoted.trim_start_matches([' ', '\t']);
    let separators = ["=>", "=", ":", ">", ",", "is ", "was "];
    let separator = separators.into_iter().find(|it| spaced.starts_with(it));
    // In a table, the value is in the next cell.
    let separator = separator.or(spaced.starts_with("</t").then_some(":")).unwrap_or(" ");
    let value = after_inline_tags(spaced.strip_prefix(separator).unwrap_or(spaced));
    // As in `HTTPBasicAuth('app', 'PW')`.
    if ["('", "(\"", "(\\\""].iter().any(|it| rest.starts_with(it)) {
        return enclosed(rest, true, true).filter(|it| !is_hidden(rest, it));
    }
    // JSON may have the value on the next line, and Go prints its type before it.
    let value = Some(value.trim_start()).filter(|it| it.starts_with('"')).unwrap_or(value);
    let value = value.strip_prefix("[]string").unwrap_or(value);
    let quote_at = near(value).find('"').filter(|_| value.starts_with("(string) (len="));
    let value = after(value, quote_at.unwrap_or_default());
    let (start, has_space) = (rest.len() - value.len(), spaced.len() < unquoted.len());
    let is_attribute = before.trim_end_matches(['"', '\\']).ends_with("name=");
    let is_assigned = match separator {
        "=>" | "=" | ":" => true,
        ">" if before.ends_with('<') || (is_attribute && name > Name::Ambiguous) => {
            return Some(start..start + value.find('<').unwrap_or(value.len()));
        }
        // .NET prints an entry of a dictionary as `[Password, PW]`.
        "," if before.ends_with('[') && name > Name::Ambiguous && !value.starts_with(REDACTED) => {
            let end = near(value).find("], ").or(near(value).rfind(']'));
            return Some(start..start + end.unwrap_or_else(|| bare_length(value, false)));
        }
        // A header is often printed as a pair, and a command as a list of words.
        "," if before.ends_with(['"', '\'']) => {
            let opening = before.trim_end_matches(['"', '\'', '\\', 'b']);
            let is_listed_header =
                opening.trim_end().ends_with(',') && (name == Name::Header || word.contains('-'));
            (opening.ends_with(['(', '[']) || word.starts_with("--") || is_listed_header)
                .then_some(true)?
        }
        " " | "is " | "was " if has_space && !word.ends_with('.') => word.starts_with("--"),
        _ => return None,
    };
    let is_attached = start == separator.len();
    let candidate = Candidate { name, before, word, separator, is_assigned, is_attached, value };
    candidate.credential().map(|it| start + it.start..start + it.end)
}

/// A name that suggests a credential, with the text around it.
struct Candidate<'a> {
    name: Name,
    before: &'a str,
    word: &'a str,
    separator: &'a str,
    /// The value belongs to the name, and does not just follow it in a sentence.
    is_assigned: bool,
    /// Nothing but the separator stands between them.
    is_attached: bool,
    /// From the start of the value to the end of the text.
    value: &'a str,
}

impl Candidate<'_> {
    /// Where in `value` the credential is, if it is one.
    fn credential(&self) -> Option<Range<usize>> {
        let Self { name, word, separator, value, .. } = *self;
        let is_auth = word.to_ascii_lowercase().ends_with("auth");
        // The fields of such an object are judged by their own names.
        if is_auth && value.starts_with("{\"") {
            return None;
        }
        let may_be_login = is_auth || (name > Name::Ambiguous && value.starts_with('('));
        if separator == ":"
            && may_be_login
            && let Some(length) = pair_length(value)
        {
            return Some(0..length);
        }
        let enclosed = enclosed(value, separator == "=", name > Name::Ambiguous);
        let range = enclosed.clone().unwrap_or_else(|| 0..self.unquoted_length());
        let (content, is_enclosed) = (value.get(range.clone())?, enclosed.is_some());
        let is_credential = !is_hidden(value, &range)
            && !self.is_harmless(content, is_enclosed)
            && self.is_likely(content, is_enclosed);
        is_credential.then_some(range)
    }

    fn unquoted_length(&self) -> usize {
        let Self { name, before, separator, value, .. } = *self;
        if name == Name::Header && self.is_assigned {
            return line_length(value);
        }
        let is_dotnet = separator == "=" && is_among_semicolons(before, value);
        let length = bare_length(value, is_dotnet);
        let allows_spaces = name == Name::Password && (is_dotnet || separator == ":");
        length + if allows_spaces { rest_of_passphrase(after(value, length)) } else { 0 }
    }

    /// Whether the value is one of the things that follow such a name in ordinary errors.
    fn is_harmless(&self, content: &str, is_enclosed: bool) -> bool {
        let Self { name, before, word, separator, .. } = *self;
        // A password that is set off from the sentence may begin with any word.
        let is_set_off = name == Name::Password && (is_enclosed || separator == "=");
        let status = if is_set_off { content } else { first_word(content) };
        let is_status = STATUS_WORDS.split(' ').any(|it| it.eq_ignore_ascii_case(status))
            || content.contains("\"status\"");
        let is_error =
            separator == ":" && !is_enclosed && is_part_of_an_error(first_word(content), name);
        // A shell has a `PWD` too, but that does not stand in an ODBC string.
        let is_directory = word.ends_with("PWD")
            && content.starts_with('/')
            && !before.ends_with(';')
            && !word.contains('_');
        // In an ARN, the name of a secret follows the account's number.
        let is_arn = word == "secret"
            && before
                .strip_suffix(':')
                .is_some_and(|it| it.ends_with(|c: char| c.is_ascii_digit()));
        // A server says what it wants in `Bearer error="invalid_token"`.
        let is_challenge =
            !self.is_assigned && ["error=", "realm="].iter().any(|it| content.starts_with(it));
        is_status || is_error || is_directory || is_arn || is_challenge
    }

    /// The less the name says, the more the value has to look like a credential.
    fn is_likely(&self, content: &str, is_enclosed: bool) -> bool {
        let Self { name, word, separator, is_assigned, value, .. } = *self;
        let (first, later) = (first_word(content), after(value, content.len()));
        let is_word = first.chars().skip(1).all(|c| c.is_lowercase() || "-_.".contains(c));
        let looks_random = !is_word && first.len() >= 6 && !first.contains("://");
        // A struct's field has no space after its colon, as in `{Token:word Port:80}`, or a brace after it.
        let is_field = self.is_attached || later.starts_with(" }");
        let begins_sentence = is_word && !is_field && !is_enclosed && later.starts_with(' ');
        match (name, is_assigned) {
            (Name::Password, false) => is_enclosed || looks_random,
            (_, false) => {
                !is_enclosed && looks_random && (name > Name::Ambiguous || is_scheme(word))
            }
            (_, true) if word == "pass" && is_enclosed => true,
            (_, true) if word == "auth" && content.contains(':') && !content.contains(' ') => true,
            (Name::Ambiguous, true) => separator == "=" || looks_random && !content.contains(' '),
            (Name::Secret, true) => separator == "=" || !begins_sentence,
            (Name::Header | Name::Password, true) => true,
        }
    }
}

fn first_word(text: &str) -> &str {
    text.split([' ', ':', ',']).next().unwrap_or_default()
}

/// Text may pass through here twice, and the brackets of [`REDACTED`] must not be taken for a value's own.
fn is_hidden(value: &str, content: &Range<usize>) -> bool {
    value.starts_with(REDACTED) || after(value, content.start).starts_with(REDACTED)
}

/// The length of the pair that `value` begins with, such as `('app', 'PW')` or `["app","PW"]`.
fn pair_length(value: &str) -> Option<usize> {
    let first = near(value.strip_prefix(['(', '['])?).split_once(',').map(|it| it.0);
    let first = first.filter(|it| !it.ends_with([')', ']']))?;
    let second = after(value, first.len() + "(,".len()).trim_start();
    let end = enclosed(second, false, false)?.end;
    let rest = after(second, end).trim_start_matches(['\\', '"', '\'']);
    Some(value.len() - rest.strip_prefix([')', ']']).unwrap_or(rest).len())
}

/// Skips spaces, and the tags of HTML that do not end a row or a paragraph.
fn after_inline_tags(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches([' ', '\t']);
        let tag = near(text).strip_prefix('<').and_then(|it| it.split_once('>')).map(|it| it.0);
        let name = tag.and_then(|it| it.trim_start_matches('/').split(' ').next());
        match (tag, name) {
            (
                Some(tag),
                Some("td" | "th" | "dt" | "dd" | "b" | "strong" | "em" | "span" | "code" | "pre"),
            ) => {
                text = after(text, tag.len() + "<>".len());
            }
            _ => return text,
        }
    }
}

/// Errors are often chained with colons, as in `can't get token: 401 Unauthorized`. What follows the
/// name is then a status code, an errno, an exception, the name of a variable or a path.
fn is_part_of_an_error(word: &str, name: Name) -> bool {
    let is_all = |is_allowed: fn(char) -> bool| word.chars().all(is_allowed);
    let is_code = word.len() == 3 && word.starts_with(['4', '5']) && is_all(|c| c.is_ascii_digit());
    let is_constant = is_all(|c| c.is_ascii_uppercase() || c == '_')
        && (word.starts_with('E') || word.contains('_'));
    let is_path = word.starts_with('/') && is_all(|c| c.is_ascii_lowercase() || "/._-".contains(c));
    word.starts_with("</")
        || (name != Name::Password
            && (is_code
                || is_constant
                || is_path
                || word.ends_with("Error")
                || word.ends_with("Exception")))
}

/// Whether the value is in a connection string of .NET's kind, as its first part or as a later one.
fn is_among_semicolons(before: &str, value: &str) -> bool {
    let is_first = near(value).split_once(';').is_some_and(|(own, next)| {
        !own.contains('=') && next.starts_with(char::is_uppercase) && next.contains('=')
    });
    is_first || before.trim_end().ends_with(';')
}

/// HTTP's Basic scheme, or Redis' AUTH command.
fn is_scheme(word: &str) -> bool {
    matches!(word, "Basic" | "basic" | "AUTH")
}

/// What is inside the quotes or brackets that `value` begins with. In JSON inside JSON, the quotes
/// have backslashes before them. If the text was cut short, the value goes on to its end.
fn enclosed(value: &str, follows_equals: bool, allows_brackets: bool) -> Option<Range<usize>> {
    // Python puts `b` before bytes.
    let prefix = usize::from(value.starts_with("b'"));
    let escapes = after(value, prefix).len() - after(value, prefix).trim_start_matches('\\').len();
    let close = match after(value, prefix + escapes).bytes().next()? {
        quote @ (b'"' | b'\'' | b'`') => quote,
        b'{' if follows_equals || allows_brackets => b'}',
        b'[' if allows_brackets => b']',
        b'(' if follows_equals => b')',
        _ => return None,
    };
    // SQL and ODBC escape the closing character by doubling it.
    let can_double = !b"])".contains(&close) && (close != b'}' || follows_equals);
    let start = prefix + escapes + 1;
    let (mut bytes, mut backslashes) = (value.bytes().enumerate().skip(start).peekable(), 0);
    while let Some((at, byte)) = bytes.next() {
        if byte == close
            && backslashes % (2 * escapes + 2) == escapes
            && bytes.next_if(|(_, next)| *next == close && can_double).is_none()
        {
            return Some(start..at - escapes);
        }
        backslashes = if byte == b'\\' { backslashes + 1 } else { 0 };
    }
    Some(start..value.len())
}

/// Up to the end of the line, or of the JSON string that holds it.
fn line_length(value: &str) -> usize {
    let mut ends = value.match_indices(['\r', '\n', '"', '\\']).map(|(at, _)| at);
    let is_end = |at: &usize| {
        let rest = after(value, *at);
        ends_string(rest) || ["\r", "\n", r"\r", r"\n"].iter().any(|end| rest.starts_with(end))
    };
    ends.find(is_end).unwrap_or(value.len())
}

/// A password may hold the very marks that separate a connection string's parts, so a mark ends it
/// only if another part follows. In .NET's strings it may hold spaces too.
fn bare_length(value: &str, allows_spaces: bool) -> usize {
    let has_semicolon = near(value).contains(';');
    let is_end = |&(at, c): &(usize, char)| match c {
        ' ' => !(allows_spaces && has_semicolon),
        ',' | '&' if allows_spaces && has_semicolon => false,
        ';' | ',' | '&' => {
            let next = after(value, at + 1);
            let name = near(next);
            let marks =
                if allows_spaces || name.starts_with(char::is_uppercase) { " _-." } else { "_-." };
            let rest = name.trim_start_matches(|c: char| c.is_alphanumeric() || marks.contains(c));
            next.is_empty() || next.starts_with([' ', '"', '\'', '\n']) || rest.starts_with('=')
        }
        '<' => after(value, at).starts_with("</"),
        _ => c.is_whitespace() || ends_string(after(value, at)),
    };
    let end = value.char_indices().find(is_end).map_or(value.len(), |(at, _)| at);
    value.get(..end).unwrap_or_default().trim_end_matches([')', '}', '\'', '\\']).len()
}

/// In YAML and in .NET's strings a password may hold spaces, and nothing marks its end if it comes last.
/// So a few more words up to the end of the line go with it, unless they read as a sentence.
fn rest_of_passphrase(rest: &str) -> usize {
    let near = near(rest);
    let length = line_length(near);
    let words = near.get(..length).unwrap_or_default().trim_end_matches([' ', '\\', '\'']);
    let is_sentence = words.contains([':', '=', '(', ',', ';', '"'])
        || words
            .split([' ', '.'])
            .any(|word| SENTENCE_WORDS.split(' ').any(|it| it.eq_ignore_ascii_case(word)));
    let ends_nearby = length < near.len() || near.len() == rest.len();
    if words.starts_with(' ') && ends_nearby && !is_sentence { words.len() } else { 0 }
}

fn ends_string(text: &str) -> bool {
    text.strip_prefix('"')
        .is_some_and(|rest| rest.is_empty() || rest.starts_with([',', '}', ']', ' ', '\n']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_goes_and_the_rest_stays() {
        // In each line, the part that has to go is between guillemets.
        let marked = regex_lite::Regex::new("«.*?»").unwrap();
        let lines = include_str!("../../tests/fixtures/credentials.txt").lines();
        let wrong = lines.filter_map(|line| {
            let shown = credentials(&line.replace(['«', '»'], ""));
            let is_right =
                shown == marked.replace_all(line, REDACTED) && credentials(&shown) == shown;
            (!is_right).then(|| format!("{line}\n{shown}\n{}\n\n", credentials(&shown)))
        });
        let wrong = String::from_iter(wrong);
        assert!(wrong.is_empty(), "{wrong}");
    }

    #[test]
    fn a_credential_is_found_behind_escapes_and_in_text_that_was_cut_short() {
        for text in [
            r"redis:\/\/:hunter2@cache",
            r"Server\u003ddb;Password\u003dhunter2;",
            r"{\u0022password\u0022:\u0022hunter2\u0022}",
            "{&quot;password&quot;: &quot;hunter2&quot;}",
            "{&quot;password&quot;=&gt;&quot;hunter2&quot;}",
            "next=postgres%3A%2F%2Fapp%3Ahunter2%40db",
            "postgres://app:hunter2",
            r#"{"error":"sent\nBasic YXBwhunter2"}"#,
            r#"{"error":"Server=db;Password=a\\nhunter2"}"#,
            "{\"password\":\n  \"hunter2\"}",
            r#"{"password":"my hunter2"#,
            "-----BEGIN RSA PRIVATE KEY-----\nhunter2\nab",
        ] {
            assert!(!credentials(text).contains("hunter2"), "{}", credentials(text));
        }
    }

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
            assert_eq!(request_target(target), shown);
            assert_eq!(credentials_in_target(target).count(), count, "{target}");
        }
    }

    #[test]
    fn no_mixture_of_the_marks_that_it_goes_by_makes_it_panic() {
        let parts = "password|token|cookie|value|curl|-u|</td>|(|oracle:|://|:|=|@|/|?|&|;|,| |\"|'|\\|{|}|[|<|>|é|\u{2003}|b|1";
        let (parts, mut random) = (Vec::from_iter(parts.split('|')), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let text = String::from_iter((0..12).map(|_| *random.choice(&parts).unwrap()));
            let shown = credentials(&text);
            assert!(shown == text || shown.contains(REDACTED), "{text}");
        }
    }
}
