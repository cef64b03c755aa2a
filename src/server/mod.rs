//! The sidecar's process and its HTTP server, from a validated config to a clean exit.
//!
//! | file | job |
//! |---|---|
//! | `probes`, `grpc` | `/livez`, `/readyz` and `/startupz`, which ask the container's monitor |
//! | `routes` | `/poststart`, and all the other routes |
//! | `call`, `state` | what a handler is given; before each call, any reset in the state folder is taken in |
//! | `sockets` | binds the port and the control socket |

pub(crate) mod call;
mod error;
mod grpc;
pub(crate) mod probes;
mod refusals;
mod routes;
pub(crate) mod sockets;
mod state;

use std::{sync::Arc, time::Duration};

use futures_util::future::{OptionFuture, join_all};
use model::{
    Cause, VERSION,
    config::{Check, Config, RetryPolicy, Target},
    duration::rough,
    redact, text,
};
use runtime::{
    Signals,
    server::{HttpServer, Incoming, Mode},
    sockets::register_socket,
};
use rustix::process::Signal;
use tokio::{
    net::TcpListener,
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};

pub(crate) use self::error::ServeError;
use self::{refusals::Refusals, sockets::Listeners, state::AppState};
use crate::{
    check::{self, peers::Controller},
    monitor::{Sidecar, StartReason},
    recovery::{
        repair::Repairer,
        supervise::{self, Parent},
    },
    state::{Folder, files, read_dump},
};

/// A scrape is our one large answer, and a caller need not read it.
const MAX_UNREAD_SCRAPES: usize = 16;

pub(crate) async fn serve(config: Config) -> Result<(), ServeError> {
    // First of all: PID 1 has no default action, so an earlier SIGTERM would be lost.
    let signals = Signals::listen()?;
    let attached = Parent::of_worker().map_err(ServeError::Attach)?;
    if let Some((supervisor, listeners, start)) = attached {
        return serve_on(listeners, config, start, Some(supervisor), signals).await;
    }
    // Before listening, because `wait` then lets the app start, and its hook is this binary.
    if let Some(folder) = &config.process.install_to {
        files::install_to(folder).map_err(|error| ServeError::Install(folder.clone(), error))?;
    }
    let listeners = Listeners::bind(
        config.process.listen,
        config.process.state_dir.clone().map(Folder).as_ref(),
    )?;
    if config.process.supervise {
        return supervise::supervise(&listeners, signals).await;
    }
    serve_on(listeners, config, StartReason::Container, None, signals).await
}

async fn serve_on(
    listeners: Listeners,
    config: Config,
    start: StartReason,
    supervisor: Option<Parent>,
    signals: Signals,
) -> Result<(), ServeError> {
    let port = TcpListener::from_std(listeners.port)?;
    let socket = listeners.socket.map(register_socket).transpose()?;
    let address = port.local_addr()?;
    tracing::info!(%address, version = VERSION, "listening");
    if socket.is_none() && config.process.no_loopback_control && config.process.hook_token.is_none()
    {
        tracing::warn!("nothing can call /poststart; add --state-dir or --hook-token");
    }
    let folder = config.process.state_dir.clone().map(Folder);
    let (sender, new_sockets) = mpsc::unbounded_channel();
    let repairer = Repairer::new(&config.process, socket.is_some().then_some(sender), start);
    let controller = Controller::of(&config.process);
    let sidecar =
        Sidecar::start(config.containers, config.reuse_for, folder.clone(), start, controller)?;
    let allows_loopback_control = !config.process.no_loopback_control;
    let state = Arc::new(AppState {
        refusals: Refusals::default(),
        sidecar,
        address,
        process: config.process,
        scrapes: Arc::new(Semaphore::new(MAX_UNREAD_SCRAPES)),
        repairer,
    });
    let supervisor = supervisor.map(Arc::new);
    // This is a task, so that it goes on while we shut down. A ping wakes us anyway, so that is also when
    // the state folder is looked after.
    let pings = supervisor.clone().map(|supervisor| {
        let state = state.clone();
        tokio::spawn(async move { supervisor.answer_pings(|| state.start_repair()).await })
    });
    let server = HttpServer::new(routes::router(state.clone()), Mode::Probes);
    let incoming = Incoming { port, socket, new_sockets, allows_loopback_control };
    let report_serving = || supervisor.iter().for_each(|it| it.report_serving());
    tokio::select! {
        never = server.accept(incoming, report_serving) => match never {},
        // A worker that outlived its parent would keep the port from the next sidecar.
        Some(_) = OptionFuture::from(pings) => return Err(ServeError::Orphaned),
        () = time_to_stop(signals, state.process.outlast_app, &state.sidecar) => {}
    }
    server.shutdown().await;
    join_all(state.sidecar.containers.iter().map(|it| it.flush(Duration::from_secs(1)))).await;
    if let Some(folder) = &folder {
        for monitor in &state.sidecar.containers {
            log_newest_dump(folder, monitor.name()).await;
        }
    }
    tracing::info!("stopped");
    Ok(())
}

async fn time_to_stop(mut signals: Signals, outlast_app: Option<Duration>, sidecar: &Sidecar) {
    let signal = signals.next().await;
    sidecar.note_signal();
    if let (Signal::TERM, Some(limit)) = (signal, outlast_app) {
        let most = rough(limit);
        tracing::info!(
            "told to stop; serving until the app has closed its ports, for {most} at most"
        );
        timeout(limit, app_has_gone(sidecar)).await.ok();
    }
}

/// A classic sidecar is signalled together with the app, whose readiness is still being probed.
async fn app_has_gone(sidecar: &Sidecar) {
    let retry_policy =
        RetryPolicy { timeout: Duration::from_secs(1), retries: 0, is_patient: false };
    for address in sidecar.app_addresses() {
        let check = Check { target: Target::Tcp(address), retry_policy };
        while check::run(&check).await.reason().is_none_or(|reason| reason.cause == Cause::Timeout)
        {
            sleep(Duration::from_millis(200)).await;
        }
    }
}

/// It comes out of the pod's grace period.
const DUMP_LOG_TIME: Duration = Duration::from_secs(5);

/// The state folder ends with the pod, and a pod that is not restarted ends as soon as liveness has
/// killed its app. So the newest dump is copied into our log as we stop. A log leaves the pod, so it
/// gets only the plain words.
async fn log_newest_dump(folder: &Folder, container: &str) {
    let newest = folder.dumps(Some(container)).unwrap_or_default().pop();
    let Some(dump) = newest.and_then(|path| read_dump(&path).ok()) else { return };
    let log = async {
        for line in text::inert_lines(&redact::all(&dump)).lines() {
            // The log drops a line that it can't write at once, and a dump is larger than a pipe.
            while !runtime::log::is_writable() {
                sleep(Duration::from_millis(1)).await;
            }
            tracing::warn!(container, "dump: {line}");
            tokio::task::consume_budget().await;
        }
    };
    timeout(DUMP_LOG_TIME, log).await.ok();
}
