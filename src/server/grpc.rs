//! The gRPC health service. A failure is an error status and not NOT_SERVING, because only an
//! error's message gets into the kubelet's event.

use std::{convert::Infallible, sync::Arc};

use axum::{
    extract::{Request, State},
    http::request::Parts,
    response::{IntoResponse, Response},
};
use futures_util::stream::Empty;
use tonic::Status;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};
use tower::ServiceExt;

use super::{AppState, refusal::Origin};
use crate::{
    api::{control::RefusalReason, probe::Probe, report, text},
    sidecar::Cutoff,
};

pub async fn answer(
    State(server): State<Arc<AppState>>,
    head: Parts,
    request: Request,
) -> Result<Response, Infallible> {
    let service = HealthServer::new(Service { server, origin: Origin::of(&head) });
    // Or else the length in a message's prefix, which the caller chooses, would be allocated.
    service.max_decoding_message_size(1024).oneshot(request).await.map(IntoResponse::into_response)
}

struct Service {
    server: Arc<AppState>,
    origin: Origin,
}

#[tonic::async_trait]
impl Health for Service {
    async fn check(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        let serving =
            tonic::Response::new(HealthCheckResponse { status: ServingStatus::Serving.into() });
        let service = request.into_inner().service;
        // By convention the empty name is the server itself, like `/ping`.
        if service.is_empty() {
            return Ok(serving);
        }
        let not_found = |reason, message: String| {
            self.server.refusals.record(&self.origin, reason, &message);
            Status::not_found(message)
        };
        let (container, name) = service
            .split_once('/')
            .map_or((None, &*service), |(container, name)| (Some(container), name));
        let probe =
            Probe::ALL.into_iter().find(|probe| probe.service() == name).ok_or_else(|| {
                let service = text::one_line(&service, 80);
                not_found(
                    RefusalReason::UnknownRoute,
                    format!(
                        "no service is named `{service}`; use [CONTAINER/]livez, readyz or startupz"
                    ),
                )
            })?;
        let monitor = self
            .server
            .sidecar
            .find(container)
            .map_err(|error| not_found(RefusalReason::UnknownContainer, error.to_string()))?;
        let verdict = monitor.probe(probe, Cutoff::Never).await;
        match verdict.status {
            // Not DEADLINE_EXCEEDED even for a timeout: the kubelet drops the message of that one.
            report::Status::Fail => Err(Status::unavailable(
                verdict.message(self.origin.caller.detail(&self.server.access)),
            )),
            _ => Ok(serving),
        }
    }

    type WatchStream = Empty<Result<HealthCheckResponse, Status>>;

    async fn watch(
        &self,
        _: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("readylatch checks the app only when it is asked; use Check"))
    }
}
