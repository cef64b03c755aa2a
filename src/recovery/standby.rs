//! Serves the sidecar's port from the app's container, while the sidecar's own container is down.
//!
//! The resident binds the port, starts this process and passes it the socket. A new sidecar finds the
//! port taken, and gets the same socket from us. A probe that comes in between waits in its backlog,
//! so none is lost.

use std::{fs, io, net, os::fd::AsFd, path::Path, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Query, Request, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{any, get},
};
use model::{Detail, Probe, Sender, routes};
use runtime::{
    server::{HttpServer, Incoming, Mode},
    sockets::{self, register_socket},
};
use tokio::{
    net::{TcpListener, UnixListener},
    time::{sleep, timeout},
};
use tonic::Status;

use super::{fallback::Standby, supervise::Parent};
use crate::{
    check::TaskRunner,
    monitor::Answer,
    server::{
        context::{Parameters, sender_of},
        grpc::{self, Backend},
        routes::probe_response,
    },
    state::Folder,
};

/// For a connection that we have accepted to send its request.
const LINGER: Duration = Duration::from_secs(1);
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const NO_VERDICT: &str = "the standby reached no verdict";

#[derive(Clone)]
struct StandbyState {
    standby: Arc<Standby>,
    detail: Detail,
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
    let standby = Arc::new(Standby::new(folder.clone(), container, runner));
    let server = HttpServer::new(router(StandbyState { standby, detail }), Mode::Probes);
    let incoming = Incoming::on_port(TcpListener::from_std(listeners.port.try_clone()?)?);
    let socket = folder.standby_socket(container);
    tokio::select! {
        never = server.accept(incoming, || {}) => match never {},
        () = hand_over(listeners.port, offers, &socket) => {}
        () = resident.has_gone() => {}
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

fn router(state: StandbyState) -> Router {
    let probe = |probe| {
        get(move |State(state), Query(query), headers| answer(state, probe, query, headers))
    };
    let health = async |State(state): State<StandbyState>, request: Request| {
        grpc::answer_from(state, request).await
    };
    // `/ping` fails too, so that nobody takes us for the sidecar.
    let down = "the sidecar is down, and its standby answers only probes\n";
    Router::new()
        .route(routes::LIVEZ, probe(Probe::Liveness))
        .route(routes::HEALTHZ, probe(Probe::Liveness))
        .route(routes::READYZ, probe(Probe::Readiness))
        .route(routes::STARTUPZ, probe(Probe::Startup))
        .route(grpc::ROUTE, any(health))
        .fallback((StatusCode::SERVICE_UNAVAILABLE, down))
        .with_state(state)
}

async fn answer(
    state: StandbyState,
    probe: Probe,
    query: Parameters,
    headers: HeaderMap,
) -> Response {
    match state.standby.probe(query.container.as_deref(), probe, sender_of(&headers)).await {
        Ok((_, Some(answer))) => probe_response(&answer, state.detail, query.verbose.is_some()),
        Ok((_, None)) => (StatusCode::INTERNAL_SERVER_ERROR, NO_VERDICT).into_response(),
        Err(error) => (StatusCode::NOT_FOUND, error.to_string()).into_response(),
    }
}

impl Backend for StandbyState {
    async fn probe(
        &self,
        container: Option<&str>,
        probe: Probe,
        sender: Sender,
    ) -> Result<(Answer, Detail), Status> {
        let answer = self.standby.probe(container, probe, sender).await;
        let (_, answer) = answer.map_err(|error| Status::not_found(error.to_string()))?;
        Ok((answer.ok_or_else(|| Status::internal(NO_VERDICT))?, self.detail))
    }
}
