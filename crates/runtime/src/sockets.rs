//! Binds a port, and passes sockets and other open files between processes.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{self, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix,
    },
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use model::{MAX_PASSED_FILES, config::Listen};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{UnixListener, UnixStream, unix::OwnedReadHalf},
};

use crate::lock;

const BACKLOG: i32 = 4096;

#[derive(Debug, thiserror::Error)]
#[error("can't listen on {address}: {source}")]
pub struct BindError {
    address: String,
    pub source: io::Error,
}

pub fn bind_port(listen: Listen) -> Result<net::TcpListener, BindError> {
    let (bound, shown) = match listen {
        Listen::On(address) => (bind_to(address), address.to_string()),
        Listen::EveryAddress(port) => {
            let bound =
                bind_to((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
                    io::ErrorKind::AddrInUse => Err(error),
                    _ => bind_to((Ipv4Addr::UNSPECIFIED, port).into()),
                });
            (bound, format!("port {port}"))
        }
    };
    bound.map_err(|source| BindError { address: shown, source })
}

fn bind_to(address: SocketAddr) -> io::Result<net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A restarted sidecar must not wait for its old connections to leave TIME_WAIT.
    socket.set_reuse_address(true)?;
    // Accepted connections inherit this.
    socket.set_tcp_nodelay(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub fn register_socket(listener: unix::net::UnixListener) -> io::Result<UnixListener> {
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// macOS lacks this flag. A sidecar starts no program, so there it can do without.
const CLOSE_ON_EXEC: RecvFlags = cfg_select! {
    target_os = "linux" => RecvFlags::CMSG_CLOEXEC,
    _ => RecvFlags::empty(),
};

/// Returns how many of the bytes have gone with the files.
pub fn send_files(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other("too many files"));
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::empty())?)
}

/// Returns how many bytes have been read, and the files that came with them.
pub fn receive_files(socket: impl AsFd, into: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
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
        let (count, files) = receive_files(self.socket.as_ref(), into)?;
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
