//! A check written as a URL, as flags and annotations take it.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use serde::de::IgnoredAny;
use url::{ParseError, Url};

use super::{
    check_spec::{
        self, ACTIVITY, CheckDefaults, CheckSpec, DurationSpec, ExecAction, File, GrpcAction,
        HttpGet, HttpHeader, Mode, NumberOrText, ProgressSpec, Protocol, Scheme, TcpSocket,
    },
    error::ConfigError,
};
use crate::duration;

const SCHEMES: [&str; 7] = ["http", "https", "h2c", "tcp", "grpc", "grpcs", "file"];
/// Followed by a JSON array.
const EXEC: &str = "exec:";

/// A URL with only a port, such as `http://:8080/live`, asks the app's address.
pub fn parse(text: &str) -> Result<CheckSpec, ConfigError> {
    let spec = parse_unresolved(text)?;
    // A bad host or path is reported here, where the caller knows which flag it came from.
    spec.clone().resolve(&CheckDefaults::default()).map(|_| spec)
}

/// Only the syntax is checked, since a file needs a `max-age` unless it shows progress.
fn parse_unresolved(text: &str) -> Result<CheckSpec, ConfigError> {
    match text.trim_start().strip_prefix(EXEC) {
        Some(json) => {
            let exec = Some(ExecAction { command: check_spec::parse_command(json)? });
            Ok(CheckSpec { exec, ..CheckSpec::default() })
        }
        None if text.trim_start().starts_with("file:") => parse_file(text),
        None => parse_handler(text),
    }
}

impl FromStr for ProgressSpec {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match text.trim() {
            ACTIVITY => Ok(Self::Activity),
            word if !word.contains(':') => Err(ConfigError::Expected(
                "activity, a file as file:///PATH, or a check such as http://:8080/progress",
            )),
            _ => {
                let spec = Self::Check(parse_unresolved(text)?.into());
                spec.clone().resolve(&CheckDefaults::default()).map(|_| spec)
            }
        }
    }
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

fn parse_handler(text: &str) -> Result<CheckSpec, ConfigError> {
    let (scheme, rest) = text.trim().split_once("://").ok_or(ConfigError::NotAUrl)?;
    let scheme = scheme.to_ascii_lowercase();
    if !SCHEMES.contains(&scheme.as_str()) || scheme == "file" {
        return Err(ConfigError::UnknownScheme);
    }
    // The path is cut off first, because `Url` would rewrite it.
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let has_only_port = authority.starts_with(':') && !authority.contains('@');
    let filler = if has_only_port { "app" } else { "" };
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
