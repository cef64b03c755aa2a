//! Serves the sidecar's port from the app's container, while the sidecar's own container is down.
//!
//! The resident binds the port, starts this process and passes it the socket. A new sidecar finds the
//! port taken, and gets the same socket from us. A probe that comes in between waits in its backlog,
//! so none is lost.

use std::{fs, io, net, os::fd::AsFd, path::Path, sync::Arc, time::Duration};

use axum::http::StatusCode;
use model::{Detail, PerProbe, Probe, RefusalReason, Sender};
use runtime::{
    server::{HttpServer, Incoming, Mode},
    sockets::{self, register_socket},
};
use tokio::{
    net::{TcpListener, UnixListener},
    time::{Instant, sleep, timeout},
};

use super::{
    fallback::{Fallback, Reach},
    supervise::Parent,
};
use crate::{
    check::TaskRunner,
    monitor::{Answer, Cutoff, SingleFlight, find_container},
    server::{
        call::{Backend, Call, Rejection},
        probes,
    },
    state::Folder,
};

/// For a connection that we have accepted to send its request.
const LINGER: Duration = Duration::from_secs(1);
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Our work is charged to the app, so a flood of probes shares its answers for this long.
const REUSE_FOR: Duration = Duration::from_millis(100);
/// Checks have timeouts of their own, so this only bounds what a fault could leave behind.
const MAX_BACKGROUND_TIME: Duration = Duration::from_secs(60);

/// Each answer comes from a new [`Fallback`], so a hook or an exec probe that has changed the state folder
/// meanwhile is seen.
struct Standby {
    folder: Folder,
    detail: Detail,
    containers: Vec<Watched>,
}

struct Watched {
    name: String,
    reach: Reach,
    /// The kubelet's probes are counted, so they share no answer with those of other callers.
    for_kubelet: PerProbe<SingleFlight<Option<Answer>>>,
    for_others: PerProbe<SingleFlight<Option<Answer>>>,
}

/// `container` is the one that this process is in. Returns once a sidecar has the port again, or the
/// resident has gone.
pub(crate) async fn stand_in(
    folder: Folder,
    container: &str,
    detail: Detail,
    runner: TaskRunner,
) -> io::Result<()> {
    let (resident, listeners, _) = Parent::attach()?;
    // Without this socket no sidecar could have the port back, so we must not keep it either.
    let offers = register_socket(folder.bind_standby_socket(container)?)?;
    let (mut names, socket) = (folder.containers(), folder.standby_socket(container));
    names.insert(container.into());
    let watch = |name: String| Watched {
        reach: if name == container { Reach::Container(Some(runner)) } else { Reach::Pod },
        for_kubelet: PerProbe::from_fn(|_| SingleFlight::new(REUSE_FOR)),
        for_others: PerProbe::from_fn(|_| SingleFlight::new(REUSE_FOR)),
        name,
    };
    let standby = Standby { folder, detail, containers: names.into_iter().map(watch).collect() };
    // `/ping` fails too, so that nobody takes us for the sidecar.
    let down = "the sidecar is down, and its standby answers only probes\n";
    let router = probes::router().fallback((StatusCode::SERVICE_UNAVAILABLE, down));
    let server = HttpServer::new(router.with_state(Arc::new(standby)), Mode::Probes);
    let incoming = Incoming::on_port(TcpListener::from_std(listeners.port.try_clone()?)?);
    tokio::select! {
        never = server.accept(incoming, || {}) => match never {},
        () = hand_over(listeners.port, offers, &socket) => {}
        // A resident sends no pings, so this only tells us that it has gone.
        () = resident.answer_pings(|| {}) => {}
    }
    // The new sidecar may die at once, and the resident must then be free to start another standby.
    fs::remove_file(&socket).ok();
    resident.leave();
    sleep(LINGER).await;
    server.shutdown().await;
    Ok(())
}

/// Passes the port to the first sidecar that asks. It also returns if the socket has been removed,
/// as by an app that wipes the folder, since none could ask then.
async fn hand_over(port: net::TcpListener, offers: UnixListener, socket: &Path) {
    while socket.exists() {
        if let Ok(Ok((sidecar, _))) = timeout(SOCKET_CHECK_INTERVAL, offers.accept()).await
            && sockets::send_files(&sidecar, &[0], &[port.as_fd()]).is_ok()
        {
            return;
        }
    }
}

impl Backend for Standby {
    async fn probe(
        call: &Call<Self>,
        container: Option<&str>,
        probe: Probe,
    ) -> Result<Option<Answer>, Rejection> {
        let watched = find_container(&call.state.containers, container, |it| &it.name);
        let watched =
            watched.map_err(|error| call.refuse(RefusalReason::UnknownContainer, error))?;
        let (folder, sender) = (call.state.folder.clone(), call.sender());
        let (name, reach) = (watched.name.clone(), watched.reach);
        let answer = async move {
            let mut fallback = Fallback::load(Some(&folder), Some(&name), reach).ok()?;
            let answer = fallback.monitor.probe(probe, sender, Cutoff::Never).await;
            fallback.save(probe);
            // The background work follows the boot, and may end after the next probe of this kind. Each probe
            // has one file, so we save that work under startup, where it can't overwrite that probe's count.
            let deadline = Instant::now() + MAX_BACKGROUND_TIME;
            tokio::spawn(async move { fallback.finish(Probe::Startup, deadline).await });
            Some(answer)
        };
        let flights =
            if sender == Sender::Other { &watched.for_others } else { &watched.for_kubelet };
        Ok(flights[probe].join(0, |_| answer).await.flatten())
    }

    fn detail(&self) -> Detail {
        self.detail
    }
}
