//! Passes open files between processes, over a Unix socket. A plain read would throw them away.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{UnixStream, unix::OwnedReadHalf},
};

use crate::{api::control::MAX_PASSED_FILES, sidecar::monitor::lock};

/// macOS lacks this flag. A sidecar starts no program, so there it can do without.
const CLOSE_ON_EXEC: RecvFlags = cfg_select! {
    target_os = "linux" => RecvFlags::CMSG_CLOEXEC,
    _ => RecvFlags::empty(),
};

/// Returns how many of the bytes have gone with the files.
pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other("too many files"));
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::empty())?)
}

/// Returns how many bytes have been read, and the files that came with them.
pub fn receive(socket: impl AsFd, into: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED_FILES))];
    let (mut control, mut files) = (RecvAncillaryBuffer::new(&mut space), Vec::new());
    let received = recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, CLOSE_ON_EXEC)?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            files.extend(passed);
        }
    }
    Ok((received.bytes, files))
}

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
        let (count, files) = receive(self.socket.as_ref(), into)?;
        let mut kept = lock(&self.descriptors.0);
        kept.extend(files);
        kept.truncate(MAX_PASSED_FILES);
        Ok(count)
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
