//! One request over HTTP/2, for HTTPS, h2c and gRPC.

use std::{
    io::{
        self,
        ErrorKind::{BrokenPipe, ConnectionReset},
    },
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
};

use hyper::{Request, Response, body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::body::Body;

use super::{connect::Stream, result::CheckError};
use crate::api::report::Cause;

/// The connection closes once the response is dropped.
pub async fn send(
    stream: Box<dyn Stream>,
    request: Request<Body>,
) -> Result<Response<Incoming>, CheckError> {
    let greeting = Arc::new(OnceLock::new());
    let tapped = Tap { stream, greeting: greeting.clone() };
    let exchange = async {
        let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
            // The window bounds what an endless answer can make us buffer.
            .initial_stream_window_size(64 * 1024)
            .initial_connection_window_size(64 * 1024)
            .max_header_list_size(1024 * 1024)
            .handshake(TokioIo::new(tapped))
            .await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    };
    exchange.await.map_err(|error| match greeting.get().map(Vec::as_slice) {
        Some([0x15 | 0x16, 0x03, ..]) => CheckError::only_tls(),
        // Any HTTP/2 server begins with a SETTINGS frame.
        None | Some([0, _, _, 0x04, ..]) => CheckError::classify(&error),
        Some(other) => {
            let first_line = other.split(|byte| *byte == b'\n').next().unwrap_or_default();
            CheckError::new(Cause::BadResponse, "does not speak HTTP/2")
                .quoting(&String::from_utf8_lossy(first_line))
        }
    })
}

/// Keeps the first bytes that arrive, to say what the port speaks if it is not HTTP/2.
struct Tap {
    stream: Box<dyn Stream>,
    greeting: Arc<OnceLock<Vec<u8>>>,
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        if !buf.filled().is_empty() {
            self.greeting.get_or_init(|| buf.filled().iter().take(64).copied().collect());
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        match ready!(Pin::new(&mut self.stream).poll_write(cx, buf)) {
            // A server that objects hangs up at once, and its reason is still there to be read.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                Poll::Ready(Ok(buf.len()))
            }
            written => Poll::Ready(written),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
