//! `readylatch serve`: from a validated config to a clean exit.

mod access;
mod connection;
mod control;
mod error;
mod grpc;
mod limiter;
mod listen;
mod probes;
mod refusal;
mod repair;
mod routes;
mod signals;
mod supervise;

use std::{sync::Arc, time::Duration};

use rustix::process::Signal;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};

pub use self::error::ServeError;
use self::{
    limiter::ConnectionLimiter, listen::Listeners, refusal::Refusals, repair::Repairer,
    signals::Signals, supervise::Supervisor,
};
use crate::{
    api::{VERSION, cause::Cause, duration::rough},
    check,
    config::{
        Access, Config,
        check::{Check, RetryPolicy, Target},
        container::Container,
    },
    sidecar::{Sidecar, StartReason},
    state::{Folder, install},
};

/// A scrape is our one large answer, and a caller need not read it.
const MAX_UNREAD_SCRAPES: usize = 16;

/// What every request can reach.
struct AppState {
    sidecar: Sidecar,
    access: Access,
    refusals: Refusals,
    scrapes: Arc<Semaphore>,
    repairer: Repairer,
    supervisor: Option<Supervisor>,
}

pub async fn serve(config: Config) -> Result<(), ServeError> {
    // First of all: PID 1 has no default action, so an earlier SIGTERM would be lost.
    let signals = Signals::listen()?;
    let attached = Supervisor::attach().map_err(ServeError::Attach)?;
    if let Some((supervisor, listeners, start)) = attached {
        return serve_on(listeners, config, start, Some(supervisor), signals).await;
    }
    // Before listening, because `wait` then lets the app start, and its hook is this binary.
    if let Some(folder) = &config.install_to {
        install::install_to(folder).map_err(|error| ServeError::Install(folder.clone(), error))?;
    }
    let listeners = Listeners::bind(config.listen, config.state_dir.clone().map(Folder).as_ref())?;
    if config.supervise {
        return supervise::supervise(&listeners, signals).await;
    }
    serve_on(listeners, config, StartReason::Container, None, signals).await
}

async fn serve_on(
    listeners: Listeners,
    config: Config,
    start: StartReason,
    supervisor: Option<Supervisor>,
    mut signals: Signals,
) -> Result<(), ServeError> {
    let port = TcpListener::from_std(listeners.port)?;
    let socket = listeners.socket.map(listen::register_socket).transpose()?;
    let address = port.local_addr()?;
    tracing::info!(%address, version = VERSION, "listening");
    warn_of_missing_limits(&config.containers);
    if socket.is_none() && !config.access.loopback_control && config.access.hook_token.is_none() {
        tracing::warn!("nothing can call /poststart; add --state-dir or --hook-token");
    }
    let folder = config.state_dir.map(Folder);
    let (repairer, new_sockets) = Repairer::new(folder.clone(), config.install_to, start);
    let sidecar = Sidecar::start(config.containers, config.reuse_for, folder, start)?;
    let server = Arc::new(AppState {
        refusals: Refusals::new(sidecar.metrics.clone()),
        sidecar,
        access: config.access,
        scrapes: Arc::new(Semaphore::new(MAX_UNREAD_SCRAPES)),
        repairer,
        supervisor,
    });
    let limiter = Arc::new(ConnectionLimiter::new());
    let accepting =
        tokio::spawn(listen::accept(port, socket, new_sockets, server.clone(), limiter.clone()));

    // The parent's socket is the first one, which an earlier worker may have had to replace.
    if start == StartReason::Replacement {
        let server = server.clone();
        tokio::spawn(async move { server.repairer.repair().await });
    }

    let is_orphaned = async {
        match &server.supervisor {
            Some(supervisor) => supervisor.has_gone().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        () = is_orphaned => return Err(ServeError::Orphaned),
        signal = signals.next() => if let (Signal::TERM, Some(bound)) = (signal, config.outlast_app) {
            tracing::info!("told to stop; serving until the app has closed its ports, for {} at most", rough(bound));
            timeout(bound, app_has_gone(&server.sidecar)).await.ok();
        }
    }
    accepting.abort();
    limiter.finish_calls().await;
    let flushes =
        server.sidecar.containers.iter().map(|monitor| monitor.flush(Duration::from_secs(1)));
    futures_util::future::join_all(flushes).await;
    tracing::info!("stopped");
    Ok(())
}

/// A classic sidecar is signalled together with the app, whose readiness is still being probed.
async fn app_has_gone(sidecar: &Sidecar) {
    let retry_policy = RetryPolicy { timeout: Duration::from_secs(1), retries: 0 };
    for address in sidecar.app_addresses() {
        let check = Check { target: Target::Tcp(address), retry_policy };
        while check::run(&check).await.reason().is_none_or(|reason| reason.cause == Cause::Timeout)
        {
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
