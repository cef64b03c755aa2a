//! The table of routes, and what their handlers share.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{FromRequestParts, Query, Request, State},
    http::{HeaderValue, StatusCode, header::CONTENT_TYPE, request::Parts},
    middleware::{from_fn_with_state, map_request_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{any, get, post},
};
use serde::{Deserialize, Serialize};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{AppState, control, grpc, probes, refusal::Origin};
use crate::{
    api::{control::RefusalReason, duration, probe::Probe, routes, text},
    sidecar::{ContainerMonitor, Cutoff},
};

/// A caller that is told to go at once can ask again at once, so strangers are slowed down.
const MIN_WITHIN_WITHOUT_CONTROL: Duration = Duration::from_millis(500);

/// A disk that hangs must not make the sidecar look dead.
const SAVE_WAIT: Duration = Duration::from_millis(250);

pub fn router(server: Arc<AppState>) -> Router {
    let probe = |probe| get(move |context| probes::answer(probe, context));
    let control = Router::new()
        .route(routes::PAUSE, post(control::pause))
        .route(routes::DRAIN, post(control::drain))
        .route(routes::RESUME, post(control::resume))
        .route(routes::STATUS, get(control::status))
        .route(routes::EXEC_BEGIN, post(control::begin_exec))
        .route(routes::EXEC_END, post(control::end_exec))
        .route_layer(from_fn_with_state(server.clone(), control::require_control));
    let poststart = get(control::poststart)
        .post(control::poststart)
        .layer(map_response(control::close_connection));
    Router::new()
        .route(routes::LIVEZ, probe(Probe::Liveness))
        .route(routes::HEALTHZ, probe(Probe::Liveness))
        .route(routes::READYZ, probe(Probe::Readiness))
        .route(routes::STARTUPZ, probe(Probe::Startup))
        .route(routes::PING, get(ping))
        .route(routes::METRICS, get(metrics))
        .route(routes::POSTSTART, poststart)
        .route("/grpc.health.v1.Health/{method}", any(grpc::answer))
        .merge(control)
        .fallback(unknown_route)
        .layer(map_request_with_state(server.clone(), read_messages))
        .with_state(server)
}

async fn read_messages(State(server): State<Arc<AppState>>, request: Request) -> Request {
    // A sidecar that was added by hand may have no probe of its own to ask `/ping`.
    if !server.sidecar.read_messages() && !server.repairer.is_busy() {
        tokio::spawn(ping(State(server)));
    }
    request
}

async fn ping(State(server): State<Arc<AppState>>) -> &'static str {
    server.repairer.repair().await;
    server.sidecar.repair_files(SAVE_WAIT).await;
    "ok\n"
}

/// Every parameter that any route takes.
#[derive(Default, Deserialize)]
pub struct Parameters {
    pub container: Option<String>,
    pub verbose: Option<String>,
    pub within: Option<String>,
    #[serde(rename = "for")]
    pub span: Option<String>,
    pub reason: Option<String>,
    pub name: Option<String>,
    pub pause: Option<String>,
    pub probe: Option<Probe>,
}

/// What every handler needs: the server, who is calling, and the parsed query.
pub struct RequestContext {
    pub server: Arc<AppState>,
    pub origin: Origin,
    pub parameters: Parameters,
}

/// A response that says why not.
pub struct Rejection(Box<Response>);

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        *self.0
    }
}

impl FromRequestParts<Arc<AppState>> for RequestContext {
    type Rejection = Response;

    async fn from_request_parts(
        head: &mut Parts,
        server: &Arc<AppState>,
    ) -> Result<Self, Response> {
        let origin = Origin::of(head);
        match Query::try_from_uri(&head.uri) {
            Ok(Query(parameters)) => Ok(Self { server: server.clone(), origin, parameters }),
            Err(error) => Err(server.refusals.refuse(
                &origin,
                RefusalReason::BadRequest,
                text::one_line(&error.body_text(), 200),
            )),
        }
    }
}

impl RequestContext {
    pub fn refuse(&self, reason: RefusalReason, message: impl ToString) -> Rejection {
        Rejection(Box::new(self.server.refusals.refuse(&self.origin, reason, message)))
    }

    pub fn monitor(&self) -> Result<&Arc<ContainerMonitor>, Rejection> {
        let found = self.server.sidecar.find(self.parameters.container.as_deref());
        found.map_err(|error| self.refuse(RefusalReason::UnknownContainer, error))
    }

    /// `readylatch probe` has to end before the kubelet's timeout, so it says when it needs an
    /// answer by.
    pub fn cutoff(&self) -> Result<Cutoff, Rejection> {
        let Some(within) = &self.parameters.within else { return Ok(Cutoff::Never) };
        let within = duration::parse(within)
            .map_err(|error| self.refuse(RefusalReason::BadRequest, format!("within: {error}")))?;
        let floor = if self.origin.caller.has_control {
            Duration::ZERO
        } else {
            MIN_WITHIN_WITHOUT_CONTROL
        };
        Ok(Cutoff::Timeout(Instant::now() + within.max(floor)))
    }
}

pub fn json(code: StatusCode, body: &impl Serialize) -> Response {
    let mut bytes = Vec::with_capacity(512);
    if serde_json::to_writer(&mut bytes, body).is_err() {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    bytes.push(b'\n');
    (
        code,
        [(CONTENT_TYPE, HeaderValue::from_static("application/json"))],
        axum::body::Body::from(bytes),
    )
        .into_response()
}

async fn metrics(State(server): State<Arc<AppState>>) -> Response {
    /// Holds its permit until the last byte has been written.
    struct Scrape {
        text: String,
        _permit: OwnedSemaphorePermit,
    }
    impl AsRef<[u8]> for Scrape {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    let Ok(permit) = server.scrapes.clone().try_acquire_owned() else {
        return (StatusCode::SERVICE_UNAVAILABLE, "too many scrapes at once\n").into_response();
    };
    match server.sidecar.render_metrics() {
        Ok(text) => (
            [(CONTENT_TYPE, prometheus::TEXT_FORMAT)],
            Bytes::from_owner(Scrape { text, _permit: permit }),
        )
            .into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn unknown_route(State(server): State<Arc<AppState>>, head: Parts) -> Response {
    let nearest = text::nearest(head.uri.path(), &routes::ALL).unwrap_or_default();
    let message = format!("no such route; the nearest is {nearest}");
    let refusal = server.refusals.refuse(&Origin::of(&head), RefusalReason::UnknownRoute, message);
    control::close_connection(refusal).await
}
