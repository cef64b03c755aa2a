//! Which redirects the kubelet follows, and with what request.

use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderValue, LOCATION, REFERER},
};
use url::Url;

use super::{
    super::outcome::Problem,
    request::{Request, find},
};
use crate::{
    api::cause::Cause,
    config::{
        check::{Address, Location},
        request_target, spec,
    },
};

/// The Location is not quoted: a redirect to a login page often carries a token.
struct Unusable;

/// `None` makes this answer the final one.
pub fn next(sent: &Request, status: u16, headers: &HeaderMap) -> Result<Option<Request>, Problem> {
    let header = headers.get(LOCATION).filter(|value| !value.is_empty());
    let (301..=303 | 307 | 308, Some(header)) = (status, header) else { return Ok(None) };
    follow(sent, &String::from_utf8_lossy(header.as_bytes())).map_err(|Unusable| {
        Problem::new(Cause::BadResponse, format!("answered {status} with an unusable Location"))
    })
}

/// `Url` follows browsers' rules, so it is kept from the host and the query, where Go's differ.
fn follow(sent: &Request, reference: &str) -> Result<Option<Request>, Unusable> {
    let from = &sent.location;
    let reference = reference.split('#').next().unwrap_or_default();
    let (reference, query) = match reference.split_once('?') {
        Some((reference, query)) => (reference, Some(query)),
        None => (reference, from.target.query().filter(|_| reference.is_empty())),
    };
    if !request_target::has_valid_escapes(reference) || reference.starts_with(':') {
        return Err(Unusable);
    }
    let scheme_and_rest = reference.split_once(':').filter(|(scheme, _)| !scheme.contains('/'));
    let authority = scheme_and_rest.map_or(reference, |(_, rest)| rest).strip_prefix("//");
    // Port and scheme may change. Another host name, or none, ends the chain, and the probe passes.
    let is_elsewhere = match authority {
        Some(authority) => host_name(authority)? != from.address.host,
        None => scheme_and_rest.is_some(),
    };
    if is_elsewhere {
        return Ok(None);
    }
    // To Go a backslash is a character like any other, where browsers see a slash.
    let url = Url::parse(&from.url()).and_then(|base| base.join(&reference.replace('\\', "%5C")));
    let url = url.map_err(|_| Unusable)?;
    let (Some(port), "http" | "https") = (url.port_or_known_default(), url.scheme()) else {
        return Err(Unusable);
    };
    let query = query.map(|query| format!("?{query}")).unwrap_or_default();
    let target = request_target::from_probe_path(&format!("//host{}{query}", url.path()));
    let location = Location {
        https: url.scheme() == "https",
        address: Address { host: from.address.host.clone(), port },
        target: target.map_err(|_| Unusable)?,
    };
    let leaves_tls = from.https && !location.https;
    let referer = HeaderValue::from_bytes(from.url().as_bytes()).ok().filter(|_| !leaves_tls);
    let login = match authority {
        Some(_) => spec::basic_login(&url).and_then(|login| login.value.0.parse().ok()),
        None => find(&sent.from_redirect, &AUTHORIZATION),
    };
    let added = [(REFERER, referer), (AUTHORIZATION, login)].into_iter();
    let added = added.filter(|(name, _)| find(&sent.headers, name).is_none());
    Ok(Some(Request {
        custom_host: sent.custom_host.clone().filter(|_| scheme_and_rest.is_none()),
        from_redirect: added.filter_map(|(name, value)| Some((name, value?))).collect(),
        headers: sent.headers.clone(),
        location,
    }))
}

/// Go asks only that a port be digits, and compares the name as it is spelt.
fn host_name(authority_and_path: &str) -> Result<&str, Unusable> {
    let authority = authority_and_path.split('/').next().unwrap_or_default();
    let host_and_port = authority.rsplit('@').next().unwrap_or_default();
    let (host, port) = match host_and_port.rsplit_once(':') {
        Some((host, port)) if !host_and_port.ends_with(']') => (host, port),
        _ => (host_and_port, ""),
    };
    if host.contains([' ', '\\']) || !port.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Unusable);
    }
    Ok(host.trim_matches(['[', ']']))
}
