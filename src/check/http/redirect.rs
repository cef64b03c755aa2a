//! Which redirects the kubelet follows, and with what request.

use hyper::{
    HeaderMap,
    header::{HeaderValue, LOCATION, REFERER},
};
use url::Url;

use super::{super::outcome::Problem, request::Request};
use crate::{
    api::cause::Cause,
    config::{
        check::{Address, Location},
        request_target, spec,
    },
};

/// `None` makes this answer the final one.
pub fn next(sent: &Request, status: u16, headers: &HeaderMap) -> Result<Option<Request>, Problem> {
    let header = headers.get(LOCATION).filter(|value| !value.is_empty());
    let (301..=303 | 307 | 308, Some(header)) = (status, header) else { return Ok(None) };
    let reference = String::from_utf8_lossy(header.as_bytes());
    // The address is not quoted: a redirect to a login page often carries a token.
    let unusable =
        || Problem::new(Cause::BadResponse, format!("answered {status} with an unusable Location"));
    let from = &sent.location;
    let base = Url::parse(&from.url()).map_err(|_| unusable())?;
    let before_query = reference.split('?').next().unwrap_or_default();
    let first_segment = before_query.split('/').next().unwrap_or_default();
    if !request_target::has_valid_escapes(before_query) || first_segment.starts_with(':') {
        return Err(unusable());
    }
    // To Go a backslash is a character like any other, where browsers see a slash.
    let url = match base.join(&reference.replace('\\', "%5C")) {
        Err(url::ParseError::EmptyHost) => return Ok(None),
        joined => joined.map_err(|_| unusable())?,
    };
    // Port and scheme may change. Another host name ends the chain, and the probe passes.
    if spec::host_of(&url) != spec::host_of(&base) {
        return Ok(None);
    }
    let (Some(port), "http" | "https") = (url.port_or_known_default(), url.scheme()) else {
        return Err(unusable());
    };
    let target = format!("//host{}", &url[url::Position::BeforePath..url::Position::AfterQuery]);
    let location = Location {
        https: url.scheme() == "https",
        address: Address { host: from.address.host.clone(), port },
        target: request_target::from_probe_path(&target).map_err(|_| unusable())?,
    };
    let is_relative = !first_segment.contains(':');
    let has_own_referer = sent.headers.iter().any(|(name, _)| name == REFERER);
    let leaves_tls = from.https && !location.https;
    Ok(Some(Request {
        custom_host: sent.custom_host.clone().filter(|_| is_relative),
        referer: HeaderValue::from_bytes(from.url().as_bytes())
            .ok()
            .filter(|_| !has_own_referer && !leaves_tls),
        headers: sent.headers.clone(),
        location,
    }))
}
