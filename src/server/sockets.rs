//! Binds the port and the control socket.

use std::{
    io, net,
    os::unix,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use model::config::Listen;
use runtime::sockets::{bind_port, receive_files};

use super::error::ServeError;
use crate::state::Folder;

/// A resident binds the port first, and then starts the standby that can hand it over.
const STANDBY_START_TIME: Duration = Duration::from_secs(3);
/// A standby shares the app's CPU limit, so it may be slow to answer.
const HAND_OVER_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Listeners {
    pub port: net::TcpListener,
    pub socket: Option<unix::net::UnixListener>,
}

impl Listeners {
    pub(crate) fn bind(listen: Listen, folder: Option<&Folder>) -> Result<Self, ServeError> {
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
            Err(error) if error.source.kind() == io::ErrorKind::AddrInUse => error,
            other => return Ok(other?),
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
            return Err(error.into());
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
