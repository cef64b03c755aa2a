//! The requests of one check: what the kubelet would send, in which version of HTTP, and which
//! redirects it would follow.

use std::net::Ipv6Addr;

use http_body_util::BodyExt;
use hyper::{
    HeaderMap, Uri,
    body::{Body as _, Incoming},
    header::{
        ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderName, HeaderValue, LOCATION,
        REFERER, TRAILER, TRANSFER_ENCODING, USER_AGENT,
    },
};
use model::{
    Cause,
    config::{Address, Header, Http, Location, check_url, request_target, sent_secrets},
};
use tokio::io::{AsyncWriteExt, BufReader};
use url::Url;

use super::http1::{self, Framing};
use crate::check::{
    connect::{self, Stream},
    result::CheckError,
    secrets::{self, Secrets},
};

const READ_BUFFER_BYTES: usize = 1000;

/// A response whose body is still to come. Dropping it closes the connection.
pub(crate) struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    body: Body,
}

enum Body {
    Http1(BufReader<Box<dyn Stream>>, Framing),
    Http2(Incoming),
}

pub(crate) async fn send(check: &Http, request: &Request) -> Result<Response, CheckError> {
    let address = &request.location.address;
    let (mut stream, is_http2): (Box<dyn Stream>, bool) = if request.location.https {
        // The kubelet offers HTTP/2, and the app chooses.
        let stream =
            Box::pin(connect::tls(address, &check.tls, &[connect::H2, connect::HTTP1])).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(connect::H2);
        (Box::new(stream), is_http2)
    } else {
        (Box::new(connect::tcp(address).await?), check.h2c)
    };
    if is_http2 {
        let (head, body) =
            Box::pin(connect::send_http2(stream, request.for_http2()?)).await?.into_parts();
        let status = head.status.as_u16();
        return Ok(Response { status, headers: head.headers, body: Body::Http2(body) });
    }
    // Some servers answer and hang up without waiting to be asked, so only the read may fail.
    if stream.write_all(&request.for_http1()).await.is_ok() {
        stream.flush().await.ok();
    }
    let mut stream = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
    let head = http1::read_head(&mut stream).await?;
    let body = Body::Http1(stream, head.framing()?);
    Ok(Response { status: head.status, headers: head.into_headers(), body })
}

impl Response {
    pub(crate) fn length(&self) -> Option<u64> {
        match &self.body {
            Body::Http1(_, Framing::Length(length)) => Some(*length),
            Body::Http1(..) => None,
            Body::Http2(body) => body.size_hint().exact(),
        }
    }

    /// Reads to the body's end or to the limit. `None` if it broke off; what had come is in `into`.
    pub(crate) async fn read(&mut self, limit: usize, into: &mut Vec<u8>) -> Option<()> {
        match &mut self.body {
            Body::Http1(stream, framing) => http1::read_body(stream, *framing, limit, into).await,
            Body::Http2(body) => {
                while into.len() < limit {
                    let Some(frame) = body.frame().await else { break };
                    let data = frame.ok()?.into_data().unwrap_or_default();
                    into.extend(data.iter().take(limit - into.len()));
                }
                Some(())
            }
        }
    }
}

/// Go reads this much of a redirect's body, so one that stalls costs the whole timeout.
const MAX_REDIRECT_BODY_BYTES: usize = 2 * 1024;
/// The tenth redirect fails the probe.
const MAX_REDIRECTS: u32 = 9;

/// The Location is not quoted: a redirect to a login page often carries a token.
struct Unusable;

/// Sends the request and follows its redirects, counting them. Mirrors `RedirectChecker` in
/// pkg/probe/http/http.go, and `Client.do` in Go's net/http.
pub(super) async fn follow(
    check: &Http,
    mut request: Request,
    redirects: &mut u32,
) -> Result<Response, CheckError> {
    loop {
        let mut answer = send(check, &request).await?;
        if check.expect.names_status(answer.status) {
            return Ok(answer);
        }
        let Some(next) = next_request(&request, answer.status, &answer.headers)? else {
            return Ok(answer);
        };
        if *redirects == MAX_REDIRECTS {
            return Err(CheckError::new(Cause::BadResponse, "stopped after 10 redirects"));
        }
        if answer.length().is_none_or(|length| length <= MAX_REDIRECT_BODY_BYTES as u64) {
            answer.read(MAX_REDIRECT_BODY_BYTES, &mut Vec::new()).await;
        }
        *redirects += 1;
        request = next;
    }
}

/// The request that an answer leads to. `None` makes this answer the final one.
pub(crate) fn next_request(
    sent: &Request,
    status: u16,
    headers: &HeaderMap,
) -> Result<Option<Request>, CheckError> {
    let header = headers.get(LOCATION).filter(|value| !value.is_empty());
    let (301..=303 | 307 | 308, Some(header)) = (status, header) else { return Ok(None) };
    resolve(sent, &String::from_utf8_lossy(header.as_bytes())).map_err(|Unusable| {
        CheckError::new(Cause::BadResponse, format!("answered {status} with an unusable Location"))
    })
}

/// `Url` follows browsers' rules, so it is kept from the host and the query, where Go's differ.
fn resolve(sent: &Request, reference: &str) -> Result<Option<Request>, Unusable> {
    let from = &sent.location;
    let (reference, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    if reference.contains(|c: char| c.is_ascii_control())
        || !request_target::has_valid_escapes(fragment)
    {
        return Err(Unusable);
    }
    let (reference, query) = match reference.split_once('?') {
        Some((reference, query)) => (reference, Some(query)),
        None if reference.is_empty() => (reference, from.target.query()),
        None => (reference, None),
    };
    let scheme_and_rest = reference.split_once(':').filter(|(scheme, _)| !scheme.contains('/'));
    match scheme_and_rest {
        Some((scheme, _)) if !is_scheme(scheme) => return Err(Unusable),
        // Go looks no further into a URL such as `mailto:…`, which has no host.
        Some((_, rest)) if !rest.starts_with('/') => return Ok(None),
        _ if !request_target::has_valid_escapes(reference) => return Err(Unusable),
        _ => {}
    }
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
    let referer =
        if leaves_tls { None } else { HeaderValue::from_bytes(from.url().as_bytes()).ok() };
    let login = match authority {
        Some(_) => check_url::basic_login(&url).and_then(|login| login.parse().ok()),
        None => find(&sent.from_redirect, &AUTHORIZATION),
    };
    let added = [(REFERER, referer), (AUTHORIZATION, login)].into_iter();
    let added = added.filter(|(name, _)| find(&sent.headers, name).is_none());
    Ok(Some(Request {
        custom_host: if scheme_and_rest.is_none() { sent.custom_host.clone() } else { None },
        from_redirect: added.filter_map(|(name, value)| Some((name, value?))).collect(),
        headers: sent.headers.clone(),
        location,
    }))
}

/// Mirrors `getScheme` in Go's net/url.
fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic()) && is_spelt_with(text, "+-.")
}

/// Mirrors `parseAuthority` and `parseHost` in Go's net/url. A Location that they refuse fails the
/// probe, while one that merely names another host passes it, so the difference decides a verdict.
fn host_name(authority_and_path: &str) -> Result<&str, Unusable> {
    let authority = authority_and_path.split('/').next().unwrap_or_default();
    let (login, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (host, port, is_valid_host) = match host_and_port.strip_prefix('[') {
        Some(bracketed) => {
            let (host, rest) = bracketed.rsplit_once(']').ok_or(Unusable)?;
            let port = if rest.is_empty() { "" } else { rest.strip_prefix(':').ok_or(Unusable)? };
            let without_zone = host.split("%25").next().unwrap_or_default();
            (host, port, without_zone.parse::<Ipv6Addr>().is_ok())
        }
        None => {
            let (host, port) = host_and_port.rsplit_once(':').unwrap_or((host_and_port, ""));
            // An escape may stand only for a byte outside ASCII, or for the per cent sign.
            let is_allowed_escape = |rest: &str| rest.starts_with("25") || rest >= "8";
            let ascii: String = host.chars().filter(char::is_ascii).collect();
            let is_valid = is_spelt_with(&ascii, "-_.~!$&'()*+,;=:]<>\"%")
                && host.split('%').skip(1).all(is_allowed_escape);
            (host, port, is_valid)
        }
    };
    let is_valid = is_valid_host
        && port.bytes().all(|byte| byte.is_ascii_digit())
        && is_spelt_with(login, "-._:~!$&'()*+,;=%@");
    if is_valid { Ok(host) } else { Err(Unusable) }
}

/// Whether the text holds only ASCII letters, digits and these marks.
fn is_spelt_with(text: &str, marks: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// Header for header as the kubelet sends it (`newProbeRequest` in pkg/probe/http/request.go, and
/// `Request.write` in Go's net/http).
#[derive(Clone)]
pub(crate) struct Request {
    pub location: Location,
    /// A Host header names the site; it never changes where we dial.
    pub custom_host: Option<HeaderValue>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// A Referer, and the Authorization for a user and password in the Location.
    pub from_redirect: Vec<(HeaderName, HeaderValue)>,
}

impl Request {
    pub(crate) async fn first(
        check: &Http,
        user_agent: &'static str,
    ) -> Result<(Self, Secrets), CheckError> {
        let mut secrets = Secrets::default();
        sent_secrets::credentials(check.location.target.as_str()).for_each(|it| secrets.add(it));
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
    pub(crate) fn for_http1(&self) -> Vec<u8> {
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

    pub(crate) fn for_http2(&self) -> Result<hyper::Request<tonic::body::Body>, CheckError> {
        let address = self.location.address.to_string();
        let uri = Uri::builder()
            .scheme(self.location.scheme())
            .authority(self.custom_host.as_ref().map_or(address.as_bytes(), HeaderValue::as_bytes))
            .path_and_query(self.location.target.clone());
        let request = hyper::Request::get(uri.build().map_err(CheckError::ours)?);
        let request =
            self.in_order().fold(request, |request, (name, value)| request.header(name, value));
        request.body(Default::default()).map_err(CheckError::ours)
    }

    /// User-Agent first, then the rest by name.
    fn in_order(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        let mut headers = Vec::from_iter(self.headers.iter().chain(&self.from_redirect));
        headers.sort_by_key(|(name, _)| (name != USER_AGENT, name.as_str()));
        headers.into_iter().map(|(name, value)| (name, value))
    }
}

pub(crate) fn find(
    headers: &[(HeaderName, HeaderValue)],
    wanted: &HeaderName,
) -> Option<HeaderValue> {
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
