//! The request, header for header as the kubelet sends it (`newProbeRequest` in
//! pkg/probe/http/request.go, and `Request.write` in Go's net/http).

use hyper::{
    Uri,
    header::{
        ACCEPT, CONNECTION, CONTENT_LENGTH, HOST, HeaderName, HeaderValue, TRAILER,
        TRANSFER_ENCODING, USER_AGENT,
    },
};
use tonic::body::Body;

use crate::{
    api::redact,
    config::check::{Header, Http, Location},
    sidecar::check::{
        result::CheckError,
        secrets::{self, Secrets},
    },
};

#[derive(Clone)]
pub struct Request {
    pub location: Location,
    /// A Host header names the site; it never changes where we dial.
    pub custom_host: Option<HeaderValue>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// A Referer, and the Authorization for a user and password in the Location.
    pub from_redirect: Vec<(HeaderName, HeaderValue)>,
}

impl Request {
    pub async fn first(
        check: &Http,
        user_agent: &'static str,
    ) -> Result<(Self, Secrets), CheckError> {
        let mut secrets = Secrets::default();
        redact::credentials_in_target(check.location.target.as_str())
            .for_each(|it| secrets.add(it));
        let mut headers = Vec::with_capacity(check.headers.len() + 2);
        for header in &check.headers {
            let value = value_of(header, &mut secrets).await?;
            headers.push((header.name.clone(), value));
        }
        let [host, agent, accept] = [HOST, USER_AGENT, ACCEPT].map(|name| find(&headers, &name));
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
        Ok((Self { location, custom_host, headers, from_redirect: Vec::new() }, secrets))
    }

    /// Every part has been validated, so none can hold a line break.
    pub fn for_http1(&self) -> Vec<u8> {
        let Location { target, address, .. } = &self.location;
        let mut bytes = Vec::with_capacity(256);
        let mut put = |parts: &[&[u8]]| parts.iter().for_each(|part| bytes.extend_from_slice(part));
        put(&[b"GET ", target.as_str().as_bytes(), b" HTTP/1.1\r\nHost: "]);
        match &self.custom_host {
            Some(host) => put(&[host.as_bytes()]),
            None => put(&[address.to_string().as_bytes()]),
        }
        let mut has_close = false;
        for (name, value) in self.in_order() {
            has_close |= name == CONNECTION && value.as_bytes().eq_ignore_ascii_case(b"close");
            put(&[b"\r\n", &title_case(name), b": ", value.as_bytes()]);
        }
        put(&[if has_close { b"\r\n\r\n" } else { b"\r\nConnection: close\r\n\r\n" }]);
        bytes
    }

    pub fn for_http2(&self) -> Result<hyper::Request<Body>, CheckError> {
        let address = self.location.address.to_string();
        let uri = Uri::builder()
            .scheme(self.location.scheme())
            .authority(self.custom_host.as_ref().map_or(address.as_bytes(), HeaderValue::as_bytes))
            .path_and_query(self.location.target.clone());
        let request = hyper::Request::get(uri.build().map_err(CheckError::ours)?);
        let request =
            self.in_order().fold(request, |request, (name, value)| request.header(name, value));
        request.body(Body::empty()).map_err(CheckError::ours)
    }

    /// User-Agent first, then the rest by name.
    fn in_order(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        let mut headers = Vec::from_iter(self.headers.iter().chain(&self.from_redirect));
        headers.sort_by_key(|(name, _)| (name != USER_AGENT, name.as_str()));
        headers.into_iter().map(|(name, value)| (name, value))
    }
}

pub fn find(headers: &[(HeaderName, HeaderValue)], wanted: &HeaderName) -> Option<HeaderValue> {
    headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone())
}

fn title_case(name: &HeaderName) -> Vec<u8> {
    let mut name = name.as_str().as_bytes().to_vec();
    let initials = name.split_mut(|byte| *byte == b'-').filter_map(<[u8]>::first_mut);
    initials.for_each(u8::make_ascii_uppercase);
    name
}

async fn value_of(header: &Header, secrets: &mut Secrets) -> Result<HeaderValue, CheckError> {
    let mut value = header.value.0.clone();
    if let Some(path) = &header.file {
        let content = secrets::read(path).await?;
        let content = String::from_utf8_lossy(&content);
        let content = content.trim_start_matches('\u{feff}').trim();
        secrets.add(content);
        value.push_str(content);
    }
    let value = value.trim_matches([' ', '\t']);
    secrets.add_header(&header.name, value);
    let unfit = |_| {
        CheckError::ours(format!(
            "the file for the header {} holds more than one line",
            header.name
        ))
    };
    HeaderValue::from_bytes(value.as_bytes()).map_err(unfit)
}
