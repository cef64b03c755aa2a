//! Stands between the socket and hyper, and hands hyper a tidy copy of the response's head.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use hyper::body::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{super::dial::Stream, head::HeadReader};

pub struct Tidy {
    stream: Box<dyn Stream>,
    /// Until the head is complete.
    head: Option<HeadReader>,
    ready: Bytes,
    has_written: bool,
    reader: Option<Waker>,
}

impl Tidy {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            head: Some(HeadReader::default()),
            ready: Bytes::new(),
            has_written: false,
            reader: None,
        }
    }

    fn poll_stream(&mut self, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.stream).poll_read(cx, buf)) {
            // Go takes TLS that ends without close_notify for a plain end.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => Poll::Ready(read),
        }
    }
}

impl AsyncRead for Tidy {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        // Some servers answer without waiting to be asked, which hyper would take for an error.
        if !self.has_written {
            self.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let start = buf.filled().len();
        while self.ready.is_empty() {
            let read = ready!(self.poll_stream(cx, buf));
            let Some(head) = &mut self.head else { return Poll::Ready(read) };
            let arrived = buf.filled().get(start..).unwrap_or_default();
            if arrived.is_empty() {
                return Poll::Ready(
                    head.broken_off().map_or(read, |problem| Err(io::Error::other(problem))),
                );
            }
            if let Some(tidied) = head.feed(arrived).map_err(io::Error::other)? {
                self.head = None;
                self.ready = tidied.into();
            }
            buf.set_filled(start);
        }
        let count = self.ready.len().min(buf.remaining());
        buf.put_slice(&self.ready.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tidy {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, buf));
        self.has_written = true;
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// The socket is closed straight afterwards, which says the same with one system call less.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
