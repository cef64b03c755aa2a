//! Binds the port and the control socket, and passes sockets and other open files between processes.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{self, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix,
    },
    path::Path,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    thread,
    time::{Duration, Instant},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{UnixListener, UnixStream, unix::OwnedReadHalf},
};

use super::error::ServeError;
use crate::{
    api::{control::MAX_PASSED_FILES, lock},
    config::Listen,
    sidecar::state::Folder,
};

const BACKLOG: i32 = 4096;
/// A resident binds the port first, and then starts the standby that can hand it over.
const STANDBY_START_TIME: Duration = Duration::from_secs(3);
/// A standby shares the app's CPU limit, so it may be slow to answer.
const HAND_OVER_TIME: Duration = Duration::from_secs(10);

pub struct Listeners {
    pub port: net::TcpListener,
    pub socket: Option<unix::net::UnixListener>,
}

impl Listeners {
    pub fn bind(listen: Listen, folder: Option<&Folder>) -> Result<Self, ServeError> {
        let Some(folder) = folder else {
            return Ok(Self { port: bind_port(listen)?, socket: None });
        };
        let port = bind_or_take_over(listen, folder)?;
        let unusable = |error| ServeError::StateFolder(folder.0.clone(), error);
        folder.prepare().map_err(unusable)?;
        let socket = match folder.bind_unless_served() {
            Ok(None) => return Err(unusable(io::Error::other("another sidecar is using it"))),
            Ok(socket) => socket,
            // The volumes of some sandboxes hold no socket. Hooks and probes then use files.
            Err(error) => {
                tracing::warn!(
                    "there is no control socket, so the app's vitals, a resident and the commands \
                     that use --state-dir are not available: {error}"
                );
                None
            }
        };
        Ok(Self { port, socket })
    }
}

/// While we were down, a standby may have bound our port. It passes us that very socket, so the port
/// is never closed and no probe is lost.
fn bind_or_take_over(listen: Listen, folder: &Folder) -> Result<net::TcpListener, ServeError> {
    let started = Instant::now();
    loop {
        let error = match bind_port(listen) {
            Err(ServeError::Bind(port, error)) if error.kind() == io::ErrorKind::AddrInUse => {
                ServeError::Bind(port, error)
            }
            other => return other,
        };
        let mut offered = folder.standby_sockets().into_iter().filter_map(|it| take_port(&it).ok());
        if let Some(port) =
            offered.find(|it| it.local_addr().is_ok_and(|it| it.port() == listen.port()))
        {
            tracing::info!(
                "a standby has served the port while the sidecar was down, and has given it back"
            );
            return Ok(port);
        }
        if started.elapsed() >= STANDBY_START_TIME {
            return Err(error);
        }
        thread::sleep(Duration::from_millis(20));
    }
}

fn take_port(standby: &Path) -> io::Result<net::TcpListener> {
    let channel = unix::net::UnixStream::connect(standby)?;
    channel.set_read_timeout(Some(HAND_OVER_TIME))?;
    let (_, mut files) = receive_files(&channel, &mut [0])?;
    let port = net::TcpListener::from(files.pop().ok_or(io::ErrorKind::UnexpectedEof)?);
    port.set_nonblocking(true).map(|()| port)
}

pub fn bind_port(listen: Listen) -> Result<net::TcpListener, ServeError> {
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
    bound.map_err(|error| ServeError::Bind(shown, error))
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
