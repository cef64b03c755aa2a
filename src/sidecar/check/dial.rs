//! Opens a TCP connection to the app.

use std::{io, net::SocketAddr, time::Duration};

use rustix::io::Errno;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::{
    blocking::lookup_host,
    error::{CheckError, ErrorKind},
};
use crate::{api::cause::Cause, config::check::Address};

/// Apps and their access logs tell probes from traffic by this prefix.
pub const USER_AGENT: &str = "kube-probe/1.34";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Each check makes a new connection, as the kubelet does (`NewWithTLSConfig` in
/// pkg/probe/http/http.go). A pooled one would hide a dead accept loop.
pub async fn tcp(address: &Address) -> Result<TcpStream, CheckError> {
    connect(address).await.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED) => {
            CheckError::new(Cause::ConnectionRefused, "failed: connection refused")
                .of_kind(ErrorKind::Unanswered)
        }
        Some(Errno::CONNRESET) => CheckError::reset(),
        Some(Errno::TIMEDOUT) => CheckError::timeout("before it could connect"),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => {
            CheckError::ours(error)
        }
        // The pod is at its limit of processes, so there was no thread to look up the host.
        Some(Errno::AGAIN) => CheckError::ours(error),
        // The pod has run out of local ports. The kubelet dials from the node, which has its own.
        Some(Errno::ADDRNOTAVAIL) => CheckError::ours(error),
        _ => CheckError::new(Cause::Unreachable, format!("is unreachable: {error}")),
    })
}

async fn connect(address: &Address) -> io::Result<TcpStream> {
    let mut connected = Err(io::ErrorKind::NotFound.into());
    for ip in lookup_host(&address.host, address.port).await? {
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
    if stream
        .local_addr()
        .is_ok_and(|own| own.port() == ip.port() && stream.peer_addr().ok() == Some(own))
    {
        // A reset leaves no TIME_WAIT behind, which would keep the app from binding its port.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(stream)
}
