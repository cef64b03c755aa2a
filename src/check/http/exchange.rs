//! One request on one new connection.

use std::pin::pin;

use http_body_util::{BodyExt, Empty};
use hyper::{
    HeaderMap, Response,
    body::{Body, Bytes, Incoming},
    client::conn::http1,
};
use hyper_util::rt::TokioIo;

use super::{
    super::{
        dial::{self, Stream},
        h2,
        outcome::Problem,
        tls,
    },
    request::Request,
    tidy::Tidy,
};
use crate::config::check::Http;

type Connection = http1::Connection<TokioIo<Tidy>, Empty<Bytes>>;

/// A response whose body is still to come. Dropping it closes the connection.
pub struct Answer {
    response: Response<Incoming>,
    /// Driven by whoever waits on it, so that no task can outlive the check.
    connection: Option<Box<Connection>>,
}

pub async fn send(check: &Http, request: &Request) -> Result<Answer, Problem> {
    let address = &request.location.address;
    let (stream, is_http2): (Box<dyn Stream>, bool) = if request.location.https {
        // The kubelet offers HTTP/2, and the app chooses.
        let stream = Box::pin(tls::connect(address, &check.tls, &[tls::H2, tls::HTTP1])).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::H2);
        (Box::new(stream), is_http2)
    } else {
        (Box::new(dial::tcp(address).await?), check.h2c)
    };
    if is_http2 {
        let response = Box::pin(h2::send(stream, request.for_http2()?)).await?;
        return Ok(Answer { response, connection: None });
    }
    let mut builder = http1::Builder::new();
    let handshake = builder.title_case_headers(true).handshake(TokioIo::new(Tidy::new(stream)));
    let (mut sender, connection) = handshake.await.map_err(|error| dial::classify(&error))?;
    let mut connection = Some(Box::new(connection));
    let response = driving(&mut connection, sender.send_request(request.for_http1()?)).await;
    Ok(Answer { response: response.map_err(|error| dial::classify(&error))?, connection })
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    pub fn length(&self) -> Option<u64> {
        self.response.body().size_hint().exact()
    }

    /// Reads to the body's end or to the limit. What had come is in `body` even after an error.
    pub async fn read(&mut self, limit: usize, body: &mut Vec<u8>) -> hyper::Result<()> {
        while body.len() < limit {
            let Some(frame) = driving(&mut self.connection, self.response.body_mut().frame()).await
            else {
                break;
            };
            let data = frame?.into_data().unwrap_or_default();
            body.extend(data.iter().take(limit - body.len()));
        }
        Ok(())
    }
}

async fn driving<T>(connection: &mut Option<Box<Connection>>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    if let Some(running) = connection {
        tokio::select! {
            biased;
            // An error of the connection reaches `work` too.
            _ = running => *connection = None,
            done = &mut work => return done,
        }
    }
    work.await
}
