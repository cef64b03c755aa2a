//! Serves one connection, HTTP/1 or HTTP/2, within bounds of size and time.

use std::{convert::Infallible, io::Cursor, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use hyper::{
    Request,
    body::{Body as _, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tower::ServiceExt;

use super::{access::Caller, limiter::Permit};

/// To send a whole request, or to begin the next one.
const MAX_IDLE: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: u32 = 8 * 1024;
const MAX_STREAMS: u32 = 8;
/// Enough for a gRPC health request.
const MAX_BODY_BYTES: usize = 1024;
/// Enough for a command's output, escaped as JSON.
const MAX_CONTROL_BODY_BYTES: usize = 128 * 1024;
/// Ample for a probe. Reading more from each of thousands would keep the kubelet waiting.
const MAX_BYTES_WHEN_HALF_FULL: u64 = 4 * 1024;
const HTTP2_PREFACE: &[u8] = b"PRI ";

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub async fn serve(stream: Box<dyn Transport>, caller: Caller, permit: Permit, router: Router) {
    let permit = Arc::new(permit);
    tokio::select! {
        biased;
        _ = serve_connection(stream, caller, &permit, router) => {}
        () = permit.idle_for(MAX_IDLE) => {}
    }
}

async fn serve_connection(
    mut stream: Box<dyn Transport>,
    caller: Caller,
    permit: &Arc<Permit>,
    router: Router,
) -> Option<()> {
    // Until something is said, a connection costs only this small buffer.
    let mut opening = Vec::with_capacity(256);
    while opening.len() < HTTP2_PREFACE.len() {
        stream.read_buf(&mut opening).await.ok().filter(|count| *count > 0)?;
    }
    let is_http2 = opening.starts_with(HTTP2_PREFACE);
    let is_limited = caller.address.is_some() && permit.is_table_half_full();
    let (reader, writer) = tokio::io::split(stream);
    let reader = reader.take(if is_limited { MAX_BYTES_WHEN_HALF_FULL } else { u64::MAX });
    let io = TokioIo::new(tokio::io::join(Cursor::new(opening).chain(reader), writer));
    let service =
        service_fn(|request| Box::pin(call(request, caller, permit.clone(), router.clone())));
    if is_http2 {
        permit.count_as_http2();
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES)
            .initial_connection_window_size(65_535);
        Box::pin(builder.serve_connection(io, service)).await.ok()
    } else {
        let mut builder = http1::Builder::new();
        // With `half_close`, a reset is carried out even if its caller has given up waiting.
        builder.max_buf_size(MAX_HEAD_BYTES as usize).half_close(true).title_case_headers(true);
        Box::pin(builder.serve_connection(io, service).without_shutdown()).await.ok().map(drop)
    }
}

async fn call(
    request: Request<Incoming>,
    caller: Caller,
    permit: Arc<Permit>,
    router: Router,
) -> Result<Response, Infallible> {
    // The body is read first, so that dribbling one counts as being idle.
    let (mut head, body) = request.into_parts();
    let limit = if caller.has_control { MAX_CONTROL_BODY_BYTES } else { MAX_BODY_BYTES };
    let body = if body.is_end_stream() {
        Body::empty()
    } else if let Some(bytes) = read_body(body, limit).await {
        Body::from(bytes)
    } else {
        return Ok(StatusCode::PAYLOAD_TOO_LARGE.into_response());
    };
    head.extensions.insert(caller);
    let _call = permit.begin_call();
    router.oneshot(Request::from_parts(head, body)).await
}

/// Each piece is copied out, because to keep one would keep hyper's whole buffer with it.
async fn read_body(mut body: Incoming, limit: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let piece = frame.ok()?.into_data().unwrap_or_default();
        if bytes.len() + piece.len() > limit {
            return None;
        }
        bytes.extend_from_slice(&piece);
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::AsyncWriteExt;

    use super::{super::limiter::ConnectionLimiter, *};

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_connection() {
        let limiter = Arc::new(ConnectionLimiter::new());
        let handler = async |uri: hyper::Uri| assert_eq!(uri, "/fine", "a planted panic");
        let router = Router::new().fallback(get(handler));
        for (path, is_answered) in [("/other", false), ("/fine", true)] {
            let (mut ours, theirs) = tokio::io::duplex(1024);
            limiter.admit(None, |permit| {
                serve(Box::new(theirs), Caller::ON_SOCKET, permit, router.clone())
            });
            ours.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
            let mut answer = String::new();
            ours.read_to_string(&mut answer).await.unwrap();
            assert_eq!(answer.contains("200 OK"), is_answered);
        }
        let no_call_is_left = tokio::time::timeout(MAX_IDLE, limiter.finish_calls());
        assert!(no_call_is_left.await.is_ok());
    }
}
