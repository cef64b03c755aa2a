//! Binds the port and the control socket.

use std::{
    io,
    net::{self, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix,
};

use socket2::{Domain, Socket, Type};
use tokio::net::UnixListener;

use super::error::ServeError;
use crate::{config::Listen, state::Folder};

const BACKLOG: i32 = 4096;

pub struct Listeners {
    pub port: net::TcpListener,
    pub socket: Option<unix::net::UnixListener>,
}

impl Listeners {
    pub fn bind(listen: Listen, folder: Option<&Folder>) -> Result<Self, ServeError> {
        let claim = |folder: &Folder| {
            folder.claim().map_err(|e| ServeError::StateFolder(folder.0.clone(), e))
        };
        Ok(Self { port: bind_port(listen)?, socket: folder.map(claim).transpose()? })
    }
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
