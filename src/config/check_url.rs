//! A check written as a URL, as flags and annotations take it.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::de::IgnoredAny;
use url::{ParseError, Url};

use super::{
    check_spec::{
        CheckDefaults, CheckSpec, DurationSpec, ExecAction, File, GrpcAction, HttpGet, HttpHeader,
        Mode, NumberOrText, Protocol, Scheme, TcpSocket,
    },
    command,
    error::ConfigError,
};
use crate::api::duration;

const SCHEMES: [&str; 7] = ["http", "https", "h2c", "tcp", "grpc", "grpcs", "file"];
/// Followed by a JSON array.
const EXEC: &str = "exec:";

pub fn parse(text: &str) -> Result<CheckSpec, ConfigError> {
    parse_url(text, false)
}

/// As [`parse`], but a URL with only a port, such as `http://:8080/live`, asks the app's address.
pub fn parse_with_optional_host(text: &str) -> Result<CheckSpec, ConfigError> {
    parse_url(text, true)
}

/// A progress file has no age, and a `?` may be part of its name.
pub fn parse_progress(text: &str) -> Result<CheckSpec, ConfigError> {
    let spec = if is_file(text) { parse_file(text)? } else { parse_with_optional_host(text)? };
    spec.clone().resolve_progress(&CheckDefaults::default())?;
    Ok(spec)
}

fn is_file(text: &str) -> bool {
    text.trim_start().starts_with("file:")
}

fn parse_file(text: &str) -> Result<CheckSpec, ConfigError> {
    let rest = text.trim().strip_prefix("file://").filter(|path| path.starts_with('/'));
    let rest = rest.ok_or(ConfigError::Expected("file:///PATH, with three slashes"))?;
    let (path, max_age) = match rest.rsplit_once("?max-age=") {
        Some((path, age)) => {
            let age = duration::parse(age).map_err(|e| ConfigError::from(e).under("max-age"))?;
            (path, Some(DurationSpec(age)))
        }
        None => (rest, None),
    };
    Ok(CheckSpec { file: Some(File { path: path.into(), max_age }), ..CheckSpec::default() })
}

fn parse_url(text: &str, is_host_optional: bool) -> Result<CheckSpec, ConfigError> {
    let spec = match text.trim_start().strip_prefix(EXEC) {
        Some(json) => CheckSpec {
            exec: Some(ExecAction { command: command::parse(json)? }),
            ..CheckSpec::default()
        },
        None if is_file(text) => parse_file(text)?,
        None => parse_handler(text, is_host_optional)?,
    };
    // A bad host or path is reported here, where the caller knows which flag it came from.
    spec.clone().resolve(&CheckDefaults::default())?;
    Ok(spec)
}

fn parse_handler(text: &str, is_host_optional: bool) -> Result<CheckSpec, ConfigError> {
    let (scheme, rest) = text.trim().split_once("://").ok_or(ConfigError::NotAUrl)?;
    let scheme = scheme.to_ascii_lowercase();
    if !SCHEMES.contains(&scheme.as_str()) || scheme == "file" {
        return Err(ConfigError::UnknownScheme);
    }
    // The path is cut off first, because `Url` would rewrite it.
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let has_only_port = authority.starts_with(':') && !authority.contains('@');
    let filler = if is_host_optional && has_only_port { "app" } else { "" };
    let url = Url::parse(&format!("check://{filler}{authority}"))?;
    let host = url.host_str().ok_or(ParseError::EmptyHost)?.trim_matches(['[', ']']);
    let host = filler.is_empty().then(|| host.to_owned());
    let default_port = match scheme.as_str() {
        "http" | "h2c" => Some(80),
        "https" => Some(443),
        _ => None,
    };
    let Some(port @ 1..) = url.port().or(default_port) else {
        return Err(ConfigError::NoPort(scheme));
    };
    let (port, login) = (NumberOrText::Number(port.into()), basic_login(&url));
    let mut spec = CheckSpec::default();
    match scheme.as_str() {
        _ if default_port.is_none() && login.is_some() => {
            return Err(ConfigError::UnusedLogin(scheme));
        }
        "tcp" if matches!(path, "" | "/") => spec.tcp_socket = Some(TcpSocket { port, host }),
        "tcp" => return Err(ConfigError::UnusedPath),
        "grpc" | "grpcs" => {
            let service = percent_decode_str(path.strip_prefix('/').unwrap_or(path));
            let service = Some(service.decode_utf8_lossy().into());
            let mode = (scheme == "grpcs").then_some(Mode::Tls);
            spec.grpc = Some(GrpcAction { port, host, service, mode });
        }
        _ => {
            // The kubelet takes `//x/y` for a host and a path, unless a host comes before it.
            let guard = if path.starts_with("//") { "//host" } else { "" };
            let name = "Authorization".into();
            spec.http_get = Some(HttpGet {
                path: Some(if path.is_empty() { "/".into() } else { format!("{guard}{path}") }),
                port,
                host,
                scheme: (scheme == "https").then_some(Scheme::Https),
                protocol: (scheme == "h2c").then_some(Protocol::Http2),
                http_headers: login
                    .map(|login| vec![HttpHeader { name, value: Some(login), value_file: None }]),
            });
        }
    }
    Ok(spec)
}

/// One variable holds several checks, separated by white space or commas. Both occur within a URL
/// too, so a new check begins only where a scheme does.
pub fn split_list(text: &str) -> Vec<&str> {
    let is_gap = |c: char| c == ',' || c.is_whitespace();
    let begins_check = |rest: &str| {
        rest.starts_with(EXEC)
            || SCHEMES
                .iter()
                .any(|scheme| rest.strip_prefix(scheme).is_some_and(|r| r.starts_with("://")))
    };
    // A command's words may well be URLs.
    let command_length = |rest: &str| {
        let mut values =
            serde_json::Deserializer::from_str(rest.strip_prefix(EXEC)?).into_iter::<IgnoredAny>();
        values.next()?.ok().map(|_| EXEC.len() + values.byte_offset())
    };
    let mut checks = Vec::new();
    let mut rest = text;
    while let Some((check, next)) = (rest.match_indices(is_gap))
        .skip_while({
            let end = command_length(rest).unwrap_or_default();
            move |(at, _)| *at < end
        })
        .map(|(at, gap)| rest.split_at(at + gap.len()))
        .find(|(_, next)| begins_check(next))
    {
        checks.extend(Some(check.trim_matches(is_gap)).filter(|check| !check.is_empty()));
        rest = next;
    }
    checks.push(rest);
    checks
}

/// The value of the Authorization header for a URL's user and password, if it has any.
pub fn basic_login(url: &Url) -> Option<String> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    Some(format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)))))
}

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
    Some(match rest.strip_prefix("//").filter(|_| !reference.starts_with("///")) {
        Some(host_and_path) => host_and_path.trim_start_matches(|c| c != '/'),
        None => rest,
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
