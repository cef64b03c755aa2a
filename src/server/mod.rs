//! `readylatch serve`: from a validated config to a clean exit.

mod access;
mod connection;
mod control;
mod crowd;
mod grpc;
mod listen;
mod probes;
mod refusal;
mod routes;

use std::{sync::Arc, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
    time::{sleep, timeout},
};

use self::{crowd::Crowd, refusal::Refusals};
use crate::{
    api::{VERSION, cause::Cause, duration::rough},
    check,
    config::{
        Access, Config,
        check::{Check, Patience, Target},
        container::Container,
    },
    sidecar::Sidecar,
    state::{Folder, install},
};

/// A scrape is our one large answer, and a caller need not read it.
const MAX_UNREAD_SCRAPES: usize = 16;

/// What every request can reach.
struct Server {
    sidecar: Sidecar,
    access: Access,
    refusals: Refusals,
    scrapes: Arc<Semaphore>,
}

pub async fn serve(config: Config) -> Result<(), String> {
    // First of all: PID 1 has no default action, so an earlier SIGTERM would be lost.
    let listen_for =
        |kind| signal(kind).map_err(|error| format!("can't listen for signals: {error}"));
    let (mut terminate, mut interrupt) =
        (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);

    // Before listening, because `wait` then lets the app start, and its hook is this binary.
    if let Some(folder) = &config.install_to {
        let unusable = |error| {
            format!("--install-to {}: {error}; mount a writable emptyDir there", folder.display())
        };
        install::install_to(folder).map_err(unusable)?;
    }
    let port = listen::bind(config.listen)?;
    let folder = config.state_dir.map(Folder);
    let socket = folder.as_ref().map(listen::bind_socket).transpose()?;

    let address = port.local_addr().map_err(|error| error.to_string())?;
    tracing::info!(%address, version = VERSION, "listening");
    warn_of_missing_limits(&config.containers);
    if socket.is_none() && !config.access.loopback_control && config.access.hook_token.is_none() {
        tracing::warn!("nothing can call /poststart; add --state-dir or --hook-token");
    }
    let sidecar = Sidecar::start(config.containers, config.reuse_for, folder.as_ref())
        .map_err(|error| error.to_string())?;
    let server = Arc::new(Server {
        refusals: Refusals::new(sidecar.metrics.clone()),
        sidecar,
        access: config.access,
        scrapes: Arc::new(Semaphore::new(MAX_UNREAD_SCRAPES)),
    });
    let crowd = Arc::new(Crowd::new());
    let accepting = tokio::spawn(listen::accept(port, socket, server.clone(), crowd.clone()));

    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => if let Some(bound) = config.outlast_app {
            tracing::info!("told to stop; serving until the app has closed its ports, for {} at most", rough(bound));
            timeout(bound, app_has_gone(&server.sidecar)).await.ok();
        }
    }
    accepting.abort();
    crowd.finish_calls().await;
    let flushes =
        server.sidecar.containers.iter().map(|watched| watched.flush(Duration::from_secs(1)));
    futures_util::future::join_all(flushes).await;
    tracing::info!("stopped");
    Ok(())
}

/// A classic sidecar is signalled together with the app, whose readiness is still being probed.
async fn app_has_gone(sidecar: &Sidecar) {
    let patience = Patience { timeout: Duration::from_secs(1), retries: 0 };
    for address in sidecar.app_addresses() {
        let check = Check { target: Target::Tcp(address), patience };
        while check::run(&check).await.reason.is_none_or(|reason| reason.cause == Cause::Timeout) {
            sleep(Duration::from_millis(200)).await;
        }
    }
}

fn warn_of_missing_limits(containers: &[Container]) {
    for container in containers.iter().filter(|container| container.limits.is_unbounded()) {
        tracing::warn!(
            container = container.name,
            "no limit is set, so an app that never gets ready is never restarted; \
             see --enforce-after, --startup-deadline and --stall-timeout"
        );
    }
}
