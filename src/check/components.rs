//! Picks the failing components out of a health report, which may list many that pass first.
//!
//! In JSON, a component is an object with a status of its own, or a name with a status for its
//! value. That covers Spring Boot, ASP.NET Core, MicroProfile, Terminus, Dropwizard and
//! `application/health+json`. In text, it is one of kube-apiserver's `[+]` and `[-]` lines. In
//! HTML, it is a row or a paragraph.

use std::sync::LazyLock;

use indexmap::IndexSet;
use model::{
    redact::{self, REDACTED},
    text::{MAX_QUOTE_CHARS, one_line},
};
use regex_lite::{Captures, Regex};
use serde_json::{Map, Value};

const STATUS_KEYS: [&str; 11] = [
    "status",
    "state",
    "healthy",
    "ok",
    "success",
    "passed",
    "pass",
    "passing",
    "isHealthy",
    "is_healthy",
    "up",
];
const NAME_KEYS: [&str; 7] =
    ["name", "component", "checker", "check", "service", "dependency", "id"];
const MESSAGE_KEYS: [&str; 10] = [
    "error",
    "err",
    "message",
    "msg",
    "description",
    "output",
    "reason",
    "cause",
    "detail",
    "exception",
];
const PASSING: &str = "up ok pass passing healthy working green true";
const FAILING: &str =
    "down fail failed failing error unhealthy unavailable out_of_service critical red false";
/// Enough for a name and the start of its message.
const MIN_CHARS_EACH: usize = 48;
const MAX_OPEN_BRACKETS: usize = 16;

/// The components that fail, or `None` if the body names none.
pub(crate) fn failing(body: &str) -> Option<String> {
    let body = body.trim_start_matches('\u{feff}').trim();
    // A set, because Terminus lists each failure twice.
    let mut found = IndexSet::new();
    match parse(body) {
        Some(report) => collect(None, &report, &mut found),
        None if body.starts_with("<!") || body.to_ascii_lowercase().contains("<html") => {
            found.extend(failing_in_page(body))
        }
        // Python prints errors such as `<urlopen error timed out>`, which have no closing tag. And XML
        // may say all that it has to in its attributes.
        None if body.starts_with('<') && body.contains("</") => {
            found.extend(failing_in_page(body).into_iter().filter(|it| !it.is_empty()))
        }
        None => found.extend(body.lines().filter(|it| it.starts_with("[-]")).map(String::from)),
    }
    // One long stack trace must not push out the other components.
    let share = MAX_QUOTE_CHARS.checked_div(found.len())?.saturating_sub(3).max(MIN_CHARS_EACH);
    // A credential that is cut short may no longer look like one.
    let shorten =
        |component: &String| one_line(&redact::quote(component).unwrap_or_default(), share);
    Some(Vec::from_iter(found.iter().map(shorten)).join("; "))
}

/// The lines that tell of a failure, or all the text as one line if it is short or none does. The result
/// is never empty, so that no markup is quoted.
fn failing_in_page(page: &str) -> Vec<String> {
    // Taking out the tags also takes the name from `<password>PW</password>`.
    let text = without_markup(&redact::credentials(page));
    let has = |line: &str, words| {
        line.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| is_one_of(word, words))
    };
    let lines = text.lines().filter(|it| !it.trim().is_empty());
    let mut failing = Vec::from_iter(lines.clone().filter(|it| has(it, FAILING)).map(String::from));
    // A row may give its error in words of its own, among rows that all say that they pass.
    if failing.is_empty() && lines.clone().filter(|it| has(it, PASSING)).count() > 1 {
        failing.extend(lines.filter(|it| !has(it, PASSING)).map(String::from));
    }
    let whole = one_line(&text, usize::MAX);
    if failing.is_empty() || whole.len() <= MAX_QUOTE_CHARS { vec![whole] } else { failing }
}

/// We read only the start of a body, so a long report is closed after its last whole value.
fn parse(body: &str) -> Option<Value> {
    let read = |text: &str| serde_json::from_str::<Value>(text);
    let is_unfinished = |text: &str| read(text).is_err_and(|error| error.is_eof());
    if !is_unfinished(body) {
        return read(body).ok();
    }
    let end = ["\",", "},", "],"].iter().filter_map(|ending| body.rfind(ending)).max()?;
    let mut text = body.get(..=end)?.to_owned();
    for _ in 0..MAX_OPEN_BRACKETS {
        let mut closed = ['}', ']'].into_iter().map(|bracket| format!("{text}{bracket}"));
        text = closed.find(|text| is_unfinished(text) || read(text).is_ok())?;
        if let Ok(report) = read(&text) {
            return Some(report);
        }
    }
    None
}

/// `key` is `None` for the report as a whole. Of a group that fails, only the members are named.
fn collect(key: Option<&str>, value: &Value, found: &mut IndexSet<String>) {
    let fields = match value {
        Value::Object(fields) => fields,
        Value::Array(items) => {
            return items.iter().for_each(|item| collect(key.or(Some("check")), item, found));
        }
        _ => return,
    };
    let status = STATUS_KEYS.iter().find_map(|name| field(fields, name));
    if key.is_some() && status.is_some_and(|status| says(status, PASSING)) {
        return;
    }
    let mut members = IndexSet::new();
    let others = || fields.iter().filter(|(name, _)| !is_among(name, &STATUS_KEYS));
    let is_list = others().any(|(_, value)| value.is_string() && says(value, PASSING));
    for (name, value) in others() {
        match value {
            Value::String(text) if is_list && says(value, FAILING) => {
                members.insert(format!("{name}: {text}"));
            }
            _ => collect(Some(name), value, &mut members),
        }
    }
    // A group may give the error itself, and list its members with nothing but their status.
    let error = ["error", "message"].iter().find_map(|name| field(fields, name)?.as_str());
    if let Some(error) = error
        && !members.is_empty()
        && !members.iter().any(|it| it.contains(error))
    {
        members.insert(error.into());
    }
    if let (Some(key), Some(status), true) = (key, status, members.is_empty())
        && says(status, FAILING)
    {
        members.insert(describe(key, status, fields));
    }
    found.extend(members);
}

/// Such as `db is DOWN: pool exhausted`.
fn describe(key: &str, status: &Value, fields: &Map<String, Value>) -> String {
    let name = NAME_KEYS.iter().find_map(|name| field(fields, name)?.as_str()).unwrap_or(key);
    let is_told = |name: &str| is_among(name, &STATUS_KEYS) || is_among(name, &NAME_KEYS);
    let mut details = Vec::new();
    for (name, value) in fields.iter().filter(|(name, _)| !is_told(name)) {
        flatten(name, value, &mut details);
    }
    let (messages, figures): (Vec<_>, Vec<_>) =
        details.into_iter().partition(|(name, _)| is_among(name, &MESSAGE_KEYS));
    let details = match messages.is_empty() {
        true => IndexSet::<_>::from_iter(figures.iter().map(|(name, it)| format!("{name}={it}"))),
        false => messages.into_iter().map(|(_, message)| message).collect(),
    };
    let (status, colon) =
        (status.as_str().unwrap_or("failing"), if details.is_empty() { "" } else { ": " });
    format!("{name} is {status}{colon}{}", Vec::from_iter(details).join(", "))
}

/// Each value at any depth, with the name nearest to it. The result has no quotes to show where a value
/// ends, so one whose name gives it away is hidden here.
fn flatten<'a>(name: &'a str, value: &'a Value, into: &mut Vec<(&'a str, String)>) {
    match value {
        Value::Null => {}
        Value::String(_) if names_a_credential(name) => into.push((name, REDACTED.into())),
        Value::Object(fields) => {
            // The name of a credential goes for all that is under it, or beside it as `value`.
            let of_pair = ["key", "name"].iter().filter_map(|it| field(fields, it)?.as_str());
            let credential = of_pair.chain([name]).find(|it| names_a_credential(it));
            for (own, value) in fields {
                let name =
                    if is_among(own, &MESSAGE_KEYS) { own } else { credential.unwrap_or(own) };
                flatten(name, value, into);
            }
        }
        Value::Array(items)
            if items.iter().any(Value::is_object) || is_among(name, &MESSAGE_KEYS) =>
        {
            items.iter().for_each(|item| flatten(name, item, into));
        }
        Value::String(text) => into.push((name, text.clone())),
        // A list stays whole, because one of its items may name the next as a credential.
        other => into.push((name, other.to_string())),
    }
}

/// As `password` does, and `keyspace` does not.
fn names_a_credential(name: &str) -> bool {
    redact::credentials(&format!("{name}: a")).ends_with(REDACTED)
}

fn field<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    fields.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|other| other.eq_ignore_ascii_case(name))
}

/// Whether a status begins with one of these words.
fn says(status: &Value, words: &str) -> bool {
    let first = match status {
        Value::String(text) => text.split([' ', ':']).next().unwrap_or_default(),
        Value::Bool(true) => "true",
        Value::Bool(false) => "false",
        _ => return false,
    };
    is_one_of(first, words)
}

fn is_one_of(word: &str, words: &str) -> bool {
    words.split(' ').any(|other| other.eq_ignore_ascii_case(word))
}

/// The page may have been cut short anywhere.
static MARKUP: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let unseen = r"<style.*?(?:</style>|$)|<script.*?(?:</script>|$)|<!--.*?(?:-->|$)";
    let block = r"<(/?(?:tr|p|li|div|h\d|br|title))\b[^>]*>";
    Regex::new(&format!(r"(?is){unseen}|{block}|<[a-z/!?][^>]*>?|[\r\n]")).ok()
});
#[rustfmt::skip]
const ENTITIES: [(&str, &str); 8] = [
    ("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#34;", "\""), ("&#39;", "'"), ("&#x27;", "'"),
    ("&nbsp;", " "), ("&amp;", "&"),
];

/// The text, with a line for each row or paragraph.
fn without_markup(page: &str) -> String {
    let mut is_in_row = false;
    let gap = |found: &Captures| match found
        .get(1)
        .map(|tag| tag.as_str().to_ascii_lowercase())
        .as_deref()
    {
        Some(tag @ ("tr" | "/tr")) => {
            is_in_row = tag == "tr";
            "\n"
        }
        Some(_) if !is_in_row => "\n",
        _ => " ",
    };
    let text = MARKUP.as_ref().map(|markup| markup.replace_all(page, gap)).unwrap_or_default();
    ENTITIES.iter().fold(text.into_owned(), |text, (from, to)| text.replace(from, to))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_frameworks_report_gives_its_failing_components() {
        for (body, quoted) in [
            (
                r#"{"db":{"status":"DOWN","details":{"url":"postgres://u:hunter2@db/x","password":"hunter2"}}}"#,
                "db is DOWN: url=postgres://[redacted]@db/x, password=[redacted]",
            ),
            (
                r#"{"db":{"status":"DOWN","details":{"password":{"value":"hunter2"},"env":[{"key":"PW_SECRET","value":"hunter2"}]}}}"#,
                "db is DOWN: password=[redacted], PW_SECRET=[redacted]",
            ),
            (
                r#"{"db":{"status":"DOWN","command":{"name":"auth","args":["a","hunter2"]},"headers":[["x-api-key","hunter2"]]}}"#,
                r#"db is DOWN: name=auth, args=[[redacted]], headers=[["x-api-key","[redacted]"]]"#,
            ),
            (
                r#"{"sso":{"status":"DOWN","data":{"Keycloak":"connection refused"}}}"#,
                "sso is DOWN: Keycloak=connection refused",
            ),
            (
                r#"{"status":"DOWN","error":"no route","details":{"db":{"status":"DOWN"}}}"#,
                "db is DOWN; no route",
            ),
            (
                r#"{"db":{"status":"down","err":"refused","description":"orders"}}"#,
                "db is down: refused, orders",
            ),
            (
                r#"{"status":"DOWN","components":{"ping":{"status":"UP","details":{"last":"failed"}},"db":{"status":"DOWN",
                    "components":{"main":{"status":"UP"},"replica":{"status":"DOWN","details":{"error":"pool exhausted"}}}}}}"#,
                "replica is DOWN: pool exhausted",
            ),
            (
                r#"{"Status":"Unhealthy","Entries":{"self":{"Status":"Healthy"},"sql":{"Data":{},"Description":"no route",
                    "Duration":"00:00:01","Exception":"no route","Status":"Unhealthy"}}}"#,
                "sql is Unhealthy: no route",
            ),
            (
                r#"{"status":"DOWN","checks":[{"name":"a","status":"UP"},{"name":"disk","status":"DOWN","data":{"free":0}}]}"#,
                "disk is DOWN: free=0",
            ),
            (
                r#"{"status":"fail","checks":{"db:time":[{"status":"pass"},{"status":"fail","output":"slow"}]}}"#,
                "db:time is fail: slow",
            ),
            (
                r#"{"status":"error","error":{"redis":{"status":"down"}},"details":{"a":{"status":"up"},"redis":{"status":"down"}}}"#,
                "redis is down",
            ),
            (
                r#"{"results":[{"checker":"db","passed":true,"output":"ok"},{"checker":"redis","passed":false,"output":"refused"}]}"#,
                "redis is failing: refused",
            ),
            (
                r#"{"deadlocks":{"healthy":true},"db":{"healthy":false,"message":"gone"},"mq":{"healthy":false}}"#,
                "db is failing: gone; mq is failing",
            ),
            (
                "\u{feff}{\"Cache\":\"working\",\"version\":\"1.2\",\"Database\":\"unavailable: no route\"}",
                "Database: unavailable: no route",
            ),
            (
                "[+]ping ok\r\n[-]etcd failed: timeout\r\nlivez check failed",
                "[-]etcd failed: timeout",
            ),
            (
                r#"{"checks":[{"name":"db","status":"DOWN","error":"gone","stack":"at a.b.c(D.java:1) at"#,
                "db is DOWN: gone",
            ),
        ] {
            assert_eq!(failing(body).as_deref(), Some(quoted), "{body}");
        }
    }

    #[test]
    fn a_body_that_lists_no_failing_component_is_left_as_it_is() {
        let deep = "[".repeat(10_000) + "\"a\",";
        for body in [
            "",
            "database down",
            "<urlopen error [Errno 111] Connection refused>",
            "<class 'redis.exceptions.ConnectionError'>",
            r#"<health><check name="db" status="down"/></health>"#,
            r#"{"status":"DOWN","error":"failed to connect"}"#,
            r#"{"status":"DOWN","components":{"db":{"status":"UP"}}}"#,
            r#"{"a":"}, "#,
            &deep,
        ] {
            assert_eq!(failing(body), None, "{body}");
        }
    }

    #[test]
    fn a_page_gives_its_text_and_a_long_one_only_the_rows_that_fail() {
        let head =
            format!("<!DOCTYPE html><head><style>{}</style></head>", "a>b{color:red}".repeat(260));
        let passing = "<tr><td>Cache</td>\n<td>working</td></tr>".repeat(30);
        let row = "<tr>\n<td class='x'>Database</td>\n<td>unavailable: can&#39;t connect</td></tr>";
        for (page, quoted) in [
            (format!("{head}<table>{passing}{row}</table>"), "Database unavailable: can't connect"),
            (
                format!("{head}<h1>Sorry</h1><!-- a > b --><p>1 < 2 &amp; more<scr"),
                "Sorry 1 < 2 & more",
            ),
            (format!("{head}<script>cut('short"), ""),
            ("<h1>Sorry</h1>".into(), "Sorry"),
            (format!("{head}{passing}<tr><td>Database<td>no route</tr>"), "Database no route"),
            (
                format!("{head}{passing}<tr><td><p>Database</p><td><div>DOWN</div></tr>"),
                "Database DOWN",
            ),
            (format!("Warning: x\n<html>{head}<p>Sorry"), "Warning: x Sorry"),
        ] {
            assert_eq!(failing(&page).unwrap(), quoted);
        }
    }

    #[test]
    fn a_long_message_leaves_room_for_the_next_component() {
        let long = "no route ".repeat(99);
        let body = format!(r#"{{"a":{{"ok":false,"error":"{long}"}},"b":{{"ok":false}}}}"#);
        let quoted = failing(&body).unwrap();
        assert!(quoted.ends_with("…; b is failing") && quoted.chars().count() < 256, "{quoted}");
    }
}
