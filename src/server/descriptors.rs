//! Receives the open files that come with a request on the control socket. A plain read would
//! throw them away.

use std::{
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::fd::OwnedFd,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{UnixStream, unix::OwnedReadHalf},
};

use crate::{api::control::MAX_PASSED_FILES, sidecar::lock};

/// macOS lacks this flag. A sidecar starts no program, so there it can do without.
pub const CLOSE_ON_EXEC: RecvFlags = cfg_select! {
    target_os = "linux" => RecvFlags::CMSG_CLOEXEC,
    _ => RecvFlags::empty(),
};

/// What has come on one connection, and has not been taken yet. Any beyond the limit are closed.
#[derive(Clone, Default)]
pub struct Descriptors(Arc<Mutex<Vec<OwnedFd>>>);

impl Descriptors {
    /// The same stream, whose descriptors now come here.
    pub fn receive_from(&self, stream: UnixStream) -> impl AsyncRead + AsyncWrite + use<> {
        let (socket, writer) = stream.into_split();
        tokio::io::join(Reader { socket, descriptors: self.clone() }, writer)
    }

    pub fn take(&self) -> Vec<OwnedFd> {
        std::mem::take(&mut lock(&self.0))
    }
}

struct Reader {
    socket: OwnedReadHalf,
    descriptors: Descriptors,
}

impl Reader {
    fn receive(&self, into: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(into)];
        let received = recvmsg(self.socket.as_ref(), data, &mut control, CLOSE_ON_EXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                let mut kept = lock(&self.descriptors.0);
                kept.extend(descriptors);
                kept.truncate(MAX_PASSED_FILES);
            }
        }
        Ok(received.bytes)
    }
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let socket: &UnixStream = self.socket.as_ref();
        loop {
            ready!(socket.poll_read_ready(cx))?;
            match socket.try_io(Interest::READABLE, || self.receive(buf.initialize_unfilled())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|count| buf.advance(count))),
            }
        }
    }
}
