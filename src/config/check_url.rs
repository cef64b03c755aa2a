//! CHECK strings. Errors never repeat the text, which may hold a password.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::AUTHORIZATION;
use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::{
    check::{Address, Expect, Grpc, Header, Http, Location, Secret, Target, Tls},
    request_target,
};

const FORMS: &str = "write http://HOST:PORT/PATH, https://…, h2c://…, tcp://HOST:PORT, \
                     grpc://HOST:PORT[/SERVICE] or grpcs://…";
const SCHEMES: [&str; 6] = ["http", "https", "h2c", "tcp", "grpc", "grpcs"];

pub fn parse(text: &str) -> Result<Target, String> {
    let (scheme, rest) = text.trim().split_once("://").ok_or(format!("not a check; {FORMS}"))?;
    let scheme = scheme.to_ascii_lowercase();
    if !SCHEMES.contains(&scheme.as_str()) {
        return Err(format!("unknown kind of check; {FORMS}"));
    }
    // The path is cut off first, because `Url` would rewrite it.
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let url = Url::parse(&format!("check://{authority}")).map_err(|e| format!("{e}; {FORMS}"))?;
    let default_port = match scheme.as_str() {
        "http" | "h2c" => Some(80),
        "https" => Some(443),
        _ => None,
    };
    let address = Address {
        host: host_of(&url).ok_or(format!("the host is missing; {FORMS}"))?,
        port: (url.port().or(default_port).filter(|port| *port != 0))
            .ok_or(format!("a port from 1 to 65535 is needed, as in {scheme}://127.0.0.1:8080"))?,
    };
    let login = basic_login(&url);
    match scheme.as_str() {
        _ if default_port.is_none() && login.is_some() => {
            Err(format!("a {scheme} check takes no user or password"))
        }
        "tcp" if matches!(path, "" | "/") => Ok(Target::Tcp(address)),
        "tcp" => Err("a tcp check takes no path; write tcp://HOST:PORT".into()),
        "grpc" | "grpcs" => Ok(Target::Grpc(Box::new(Grpc {
            address,
            service: percent_decode_str(path.strip_prefix('/').unwrap_or(path))
                .decode_utf8_lossy()
                .into(),
            tls: (scheme == "grpcs").then(Tls::default),
        }))),
        _ => {
            // With a host before it, a leading `//` stays part of the path.
            let guard = if path.starts_with("//") { "//host" } else { "" };
            let target = request_target::from_probe_path(&format!("{guard}{path}"))?;
            Ok(Target::Http(Box::new(Http {
                location: Location { https: scheme == "https", address, target },
                h2c: scheme == "h2c",
                headers: login.into_iter().collect(),
                tls: Tls::default(),
                expect: Expect::default(),
            })))
        }
    }
}

/// One variable holds several checks, separated by white space or commas. Both occur within a URL
/// too, so a new check begins only where a scheme does.
pub fn split_list(text: &str) -> Vec<&str> {
    let is_gap = |c: char| c == ',' || c.is_whitespace();
    let begins_check = |rest: &str| {
        SCHEMES.iter().any(|scheme| rest.strip_prefix(scheme).is_some_and(|r| r.starts_with("://")))
    };
    let mut checks = Vec::new();
    let mut rest = text;
    while let Some((check, next)) = (rest.match_indices(is_gap))
        .map(|(at, gap)| rest.split_at(at + gap.len()))
        .find(|(_, next)| begins_check(next))
    {
        checks.extend(Some(check.trim_matches(is_gap)).filter(|check| !check.is_empty()));
        rest = next;
    }
    checks.push(rest);
    checks
}

fn host_of(url: &Url) -> Option<String> {
    match url.host()? {
        Host::Ipv6(ip) => Some(ip.to_string()),
        host => Some(host.to_string()).filter(|host| !host.is_empty()),
    }
}

/// A name or an IP address, in brackets or not.
pub fn parse_host(text: &str) -> Result<String, String> {
    let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if bare.parse::<std::net::IpAddr>().is_ok() || (!bare.is_empty() && bare.chars().all(is_name)) {
        Ok(bare.to_owned())
    } else {
        Err("expected a host name or an IP address, with no scheme or port".into())
    }
}

pub fn basic_login(url: &Url) -> Option<Header> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let encoded = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<u8>>());
    Some(Header { name: AUTHORIZATION, value: Secret(format!("Basic {encoded}")), file: None })
}
