//! Binds the port and the control socket, and accepts connections.

use std::{
    io,
    net::{self, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix,
    sync::Arc,
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, UnixListener},
    sync::mpsc::UnboundedReceiver,
};

use super::{
    AppState, access::Caller, connection, error::ServeError, limiter::ConnectionLimiter, routes,
};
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

fn bind_port(listen: Listen) -> Result<net::TcpListener, ServeError> {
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

/// `new_sockets` brings a control socket that has been bound again, in place of a removed one.
pub async fn accept(
    port: TcpListener,
    mut socket: Option<UnixListener>,
    mut new_sockets: UnboundedReceiver<unix::net::UnixListener>,
    server: Arc<AppState>,
    limiter: Arc<ConnectionLimiter>,
) {
    let router = routes::router(server.clone());
    let mut yet_to_report = server.supervisor.as_ref();
    loop {
        let on_socket = async {
            match &socket {
                Some(socket) => socket.accept().await,
                None => std::future::pending().await,
            }
        };
        let accepted = tokio::select! {
            Some(listener) = new_sockets.recv() => {
                socket = register_socket(listener).ok();
                continue;
            }
            accepted = port.accept() => accepted.map(|(stream, peer)| {
                let caller = Caller::on_port(&server.access, peer, || stream.local_addr());
                limiter.admit(caller.address, |permit| connection::serve(Box::new(stream), caller, permit, router.clone()));
            }),
            accepted = on_socket => accepted.map(|(stream, _)| {
                limiter.admit(None, |permit| connection::serve(Box::new(stream), Caller::ON_SOCKET, permit, router.clone()));
            }),
        };
        if let Some(supervisor) = yet_to_report.take() {
            supervisor.report_serving();
        }
        match accepted {
            // Open connections get their turn before new ones can evict them.
            Ok(()) if limiter.is_busy() => tokio::task::yield_now().await,
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Out of descriptors or memory. Free some, and do not spin.
            Err(_) => {
                limiter.evict_one();
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    }
}
