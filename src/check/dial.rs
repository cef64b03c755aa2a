//! Opens a connection, and names what went wrong with one by its type, never by its text.

use std::{error::Error, io, net::SocketAddr, time::Duration};

use rustix::io::Errno;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
};

use super::outcome::{CheckError, ErrorKind};
use crate::{api::cause::Cause, config::check::Address};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A new connection each time: a pooled one would hide a dead accept loop.
pub async fn tcp(address: &Address) -> Result<TcpStream, CheckError> {
    connect(address).await.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED) => {
            CheckError::new(Cause::ConnectionRefused, "failed: connection refused")
                .of_kind(ErrorKind::Unanswered)
        }
        Some(Errno::CONNRESET) => reset(),
        Some(Errno::TIMEDOUT) => CheckError::timeout("before it could connect"),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => {
            CheckError::ours(error)
        }
        // The pod has run out of local ports. The kubelet dials from the node, which has its own.
        Some(Errno::ADDRNOTAVAIL) => CheckError::ours(error),
        _ => CheckError::new(Cause::Unreachable, format!("is unreachable: {error}")),
    })
}

async fn connect(address: &Address) -> io::Result<TcpStream> {
    let mut connected = Err(io::ErrorKind::NotFound.into());
    for ip in lookup_host((address.host.as_str(), address.port)).await? {
        connected = connect_to(ip).await;
        if connected.is_ok() {
            break;
        }
    }
    connected
}

async fn connect_to(ip: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(ip).await?;
    // We dial an address of our own pod. If nothing listens there, the kernel may pick that very
    // port for our end and connect the socket to itself. Go's dialer guards against the same
    // (`selfConnect` in net/tcpsock_posix.go).
    if stream.peer_addr().is_ok_and(|peer| stream.local_addr().is_ok_and(|own| own == peer)) {
        // A reset leaves no TIME_WAIT behind, which would keep the app from binding its port.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(stream)
}

pub fn closed() -> CheckError {
    CheckError::new(Cause::ConnectionReset, "failed: connection closed without an answer")
        .of_kind(ErrorKind::Unanswered)
}

fn reset() -> CheckError {
    CheckError::new(Cause::ConnectionReset, "failed: connection reset")
        .of_kind(ErrorKind::Unanswered)
}

/// For a connection that broke before the app had answered.
pub fn classify(error: &(dyn Error + 'static)) -> CheckError {
    if let Some(error) = find::<CheckError>(error) {
        return error.clone();
    }
    if let Some(error) = find::<rustls::Error>(error) {
        return super::tls::classify(error);
    }
    let has_hung_up =
        |e: &hyper::Error| e.is_incomplete_message() || e.is_canceled() || e.is_closed();
    match find::<io::Error>(error).map(io::Error::kind) {
        Some(io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted) => reset(),
        Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) => closed(),
        _ if find::<hyper::Error>(error).is_some_and(has_hung_up) => closed(),
        _ => {
            let root = chain(error).last().unwrap_or(error);
            CheckError::new(Cause::BadResponse, "gave a broken answer").quoting(&root.to_string())
        }
    }
}

pub fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    chain(error).find_map(|error| error.downcast_ref())
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        // `io::Error::source` skips the error that it wraps.
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
}
