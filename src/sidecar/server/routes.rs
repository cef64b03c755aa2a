//! The table of routes, and those about the sidecar itself.

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{
        StatusCode,
        header::{CONNECTION, CONTENT_TYPE},
        request::Parts,
    },
    middleware::{from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{any, get, post},
};
use tokio::sync::OwnedSemaphorePermit;

use super::{context::AppState, control, grpc, probes, resident};
use crate::{
    api::{control::RefusalReason, probe::Probe, routes, text},
    gate::OverrideKind,
};

pub fn router(state: Arc<AppState>) -> Router {
    let probe = |probe| get(move |context| probes::answer(probe, context));
    let control = Router::new()
        .route(routes::PAUSE, post(|context| control::begin_override(OverrideKind::Pause, context)))
        .route(routes::DRAIN, post(|context| control::begin_override(OverrideKind::Drain, context)))
        .route(routes::RESUME, post(control::resume))
        .route(routes::HOOK_FAILED, post(control::hook_failed))
        .route(routes::PRESTOP, get(control::prestop))
        .route(routes::STATUS, get(control::status))
        .route(routes::EXEC_BEGIN, post(control::begin_exec))
        .route(routes::EXEC_END, post(control::end_exec))
        .route(routes::RESIDENT, post(resident::join))
        .route(routes::RESIDENT_RESULT, post(resident::report))
        .route_layer(from_fn_with_state(state.clone(), control::require_control));
    let poststart =
        get(control::poststart).post(control::poststart).layer(map_response(close_connection));
    Router::new()
        .route(routes::LIVEZ, probe(Probe::Liveness))
        .route(routes::HEALTHZ, probe(Probe::Liveness))
        .route(routes::READYZ, probe(Probe::Readiness))
        .route(routes::STARTUPZ, probe(Probe::Startup))
        .route(routes::PING, get(ping))
        .route(routes::METRICS, get(metrics))
        .route(routes::POSTSTART, poststart)
        .route(grpc::ROUTE, any(grpc::answer))
        .merge(control)
        .fallback(unknown_route)
        .with_state(state)
}

async fn ping(State(state): State<Arc<AppState>>) -> &'static str {
    state.sidecar.read_markers();
    state.repair().await;
    "ok\n"
}

async fn metrics(State(state): State<Arc<AppState>>) -> Response {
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
    let Ok(permit) = state.scrapes.clone().try_acquire_owned() else {
        return (StatusCode::SERVICE_UNAVAILABLE, "too many scrapes at once\n").into_response();
    };
    state.read_markers();
    match state.sidecar.render_metrics() {
        Ok(text) => (
            [(CONTENT_TYPE, prometheus::TEXT_FORMAT)],
            Bytes::from_owner(Scrape { text, _permit: permit }),
        )
            .into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn unknown_route(State(state): State<Arc<AppState>>, head: Parts) -> impl IntoResponse {
    let nearest = text::nearest(head.uri.path(), &routes::ALL);
    let nearest = nearest.map(|route| format!("; the nearest is {route}")).unwrap_or_default();
    let message = format!("no such route{nearest}");
    close_connection(state.refuse(&head, RefusalReason::UnknownRoute, message).into_response())
        .await
}

/// The kubelet's client for hooks would keep the connection for ever.
async fn close_connection(response: Response) -> impl IntoResponse {
    ([(CONNECTION, "close")], response)
}
