//! The request, header for header as the kubelet sends it.

use http_body_util::Empty;
use hyper::{
    HeaderMap, Uri,
    body::Bytes,
    header::{
        ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderName, HeaderValue, REFERER,
        TRAILER, TRANSFER_ENCODING, USER_AGENT,
    },
};

use super::super::{
    outcome::Problem,
    secrets::{self, Secrets},
};
use crate::config::{
    check::{Header, Http, Location},
    request_target,
};

#[derive(Clone)]
pub struct Request {
    pub location: Location,
    /// A Host header names the site; it never changes where we dial.
    pub custom_host: Option<HeaderValue>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub referer: Option<HeaderValue>,
    /// From the user and password in a redirect's Location.
    pub login: Option<HeaderValue>,
}

impl Request {
    pub async fn first(check: &Http, user_agent: &'static str) -> Result<(Self, Secrets), Problem> {
        let mut secrets = Secrets::default();
        request_target::secrets(&check.location.target).for_each(|value| secrets.add(value));
        let mut headers = Vec::with_capacity(check.headers.len() + 2);
        for header in &check.headers {
            let value = value_of(header, &mut secrets).await?;
            headers.push((header.name.clone(), value));
        }
        let first = |name| headers.iter().find(|(n, _)| *n == name).map(|(_, value)| value.clone());
        let (host, agent, accept) = (first(HOST), first(USER_AGENT), first(ACCEPT));
        // Go sends only the first Host and User-Agent, and never takes framing from the caller.
        // An empty Accept or User-Agent removes that header.
        let has_empty_accept = accept.as_ref().is_some_and(HeaderValue::is_empty);
        headers.retain(|(name, _)| match *name {
            HOST | USER_AGENT | CONTENT_LENGTH | TRANSFER_ENCODING | TRAILER => false,
            ACCEPT => !has_empty_accept,
            _ => true,
        });
        if accept.is_none() {
            headers.push((ACCEPT, HeaderValue::from_static("*/*")));
        }
        let agent = agent.unwrap_or(HeaderValue::from_static(user_agent));
        if !agent.is_empty() {
            headers.push((USER_AGENT, agent));
        }
        let custom_host = host.filter(|host| !host.is_empty());
        let location = check.location.clone();
        Ok((Self { location, custom_host, headers, referer: None, login: None }, secrets))
    }

    pub fn for_http1(&self) -> Result<hyper::Request<Empty<Bytes>>, Problem> {
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 3);
        headers.insert(HOST, self.host()?);
        headers.extend(self.in_order());
        if !headers
            .get_all(CONNECTION)
            .iter()
            .any(|value| value.as_bytes().eq_ignore_ascii_case(b"close"))
        {
            headers.append(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(get(self.location.target.clone().into(), headers))
    }

    pub fn for_http2(&self) -> Result<hyper::Request<Empty<Bytes>>, Problem> {
        let uri = Uri::builder()
            .scheme(self.location.scheme())
            .authority(self.host()?.as_bytes())
            .path_and_query(self.location.target.clone());
        Ok(get(uri.build().map_err(Problem::ours)?, self.in_order()))
    }

    fn host(&self) -> Result<HeaderValue, Problem> {
        let own =
            || HeaderValue::try_from(self.location.address.to_string()).map_err(Problem::ours);
        self.custom_host.clone().map_or_else(own, Ok)
    }

    /// User-Agent first, then the rest by name.
    fn in_order(&self) -> HeaderMap {
        let mut headers = self.headers.clone();
        headers.extend(self.referer.clone().map(|referer| (REFERER, referer)));
        headers.extend(self.login.clone().map(|login| (AUTHORIZATION, login)));
        headers.sort_by(|(a, _), (b, _)| {
            (a != USER_AGENT, a.as_str()).cmp(&(b != USER_AGENT, b.as_str()))
        });
        headers.into_iter().collect()
    }
}

fn get(uri: Uri, headers: HeaderMap) -> hyper::Request<Empty<Bytes>> {
    let mut request = hyper::Request::new(Empty::new());
    *request.uri_mut() = uri;
    *request.headers_mut() = headers;
    request
}

async fn value_of(header: &Header, secrets: &mut Secrets) -> Result<HeaderValue, Problem> {
    let mut value = header.value.0.clone();
    if let Some(path) = &header.file {
        let content = secrets::read(path).await?;
        let content = String::from_utf8_lossy(&content);
        let content = content.trim_start_matches('\u{feff}').trim();
        secrets.add(content);
        value.push_str(content);
    }
    let value = value.trim_matches([' ', '\t']);
    secrets.add(value);
    let unfit = |_| {
        Problem::ours(format!("the file for the header {} holds more than one line", header.name))
    };
    HeaderValue::from_bytes(value.as_bytes()).map_err(unfit)
}
