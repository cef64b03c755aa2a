//! One request on one new connection, in the version of HTTP that the kubelet would use.

use http_body_util::BodyExt;
use hyper::{
    HeaderMap,
    body::{Body as _, Incoming},
};
use tokio::io::{AsyncWriteExt, BufReader};

use super::{
    body::{self, Framing},
    head,
    request::Request,
};
use crate::{
    config::check::Http,
    sidecar::check::{
        dial::{self, Stream},
        error::CheckError,
        h2, tls,
    },
};

const READ_BUFFER_BYTES: usize = 1000;

/// A response whose body is still to come. Dropping it closes the connection.
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    body: Body,
}

enum Body {
    Http1(BufReader<Box<dyn Stream>>, Framing),
    Http2(Incoming),
}

pub async fn send(check: &Http, request: &Request) -> Result<Response, CheckError> {
    let address = &request.location.address;
    let (mut stream, is_http2): (Box<dyn Stream>, bool) = if request.location.https {
        // The kubelet offers HTTP/2, and the app chooses.
        let stream = Box::pin(tls::connect(address, &check.tls, &[tls::H2, tls::HTTP1])).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::H2);
        (Box::new(stream), is_http2)
    } else {
        (Box::new(dial::tcp(address).await?), check.h2c)
    };
    if is_http2 {
        let (head, body) = Box::pin(h2::send(stream, request.for_http2()?)).await?.into_parts();
        let status = head.status.as_u16();
        return Ok(Response { status, headers: head.headers, body: Body::Http2(body) });
    }
    // Some servers answer and hang up without waiting to be asked, so only the read may fail.
    if stream.write_all(&request.for_http1()).await.is_ok() {
        stream.flush().await.ok();
    }
    let mut stream = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
    let head = head::read(&mut stream).await?;
    let body = Body::Http1(stream, head.framing()?);
    Ok(Response { status: head.status, headers: head.into_headers(), body })
}

impl Response {
    pub fn length(&self) -> Option<u64> {
        match &self.body {
            Body::Http1(_, Framing::Length(length)) => Some(*length),
            Body::Http1(..) => None,
            Body::Http2(body) => body.size_hint().exact(),
        }
    }

    /// Reads to the body's end or to the limit. `None` if it broke off; what had come is in `into`.
    pub async fn read(&mut self, limit: usize, into: &mut Vec<u8>) -> Option<()> {
        match &mut self.body {
            Body::Http1(stream, framing) => body::read(stream, *framing, limit, into).await,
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
