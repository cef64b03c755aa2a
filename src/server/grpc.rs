//! The gRPC health service. A failure is an error status and not NOT_SERVING, because only an
//! error's message gets into the kubelet's event (`Probe` in pkg/probe/grpc/grpc.go).

use axum::{body::Body, extract::Request, response::IntoResponse};
use futures_util::stream::Empty;
use tonic::Status;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};
use tower::ServiceExt;

use super::context::RequestContext;
use crate::{
    api::{control::RefusalReason, probe::Probe, report, text},
    sidecar::Cutoff,
};

pub async fn answer(context: RequestContext) -> impl IntoResponse {
    let request = Request::from_parts(context.head.clone(), Body::from(context.body.clone()));
    // Without a limit, the length in a message's prefix, which the caller chooses, is allocated.
    HealthServer::new(Service(context)).max_decoding_message_size(1024).oneshot(request).await
}

struct Service(RequestContext);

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
        let not_found = |reason, why: String| Status::not_found(self.0.refuse(reason, why).message);
        let (container, name) = match service.split_once('/') {
            Some((container, name)) => (Some(container), name),
            None => (None, service.as_str()),
        };
        let Some(probe) = Probe::ALL.into_iter().find(|probe| probe.service() == name) else {
            let (service, known) = (text::one_line(&service, 80), "livez, readyz or startupz");
            let why = format!("no service is named `{service}`; use [CONTAINER/]{known}");
            return Err(not_found(RefusalReason::UnknownRoute, why));
        };
        let monitor = self.0.state.sidecar.find(container);
        let monitor =
            monitor.map_err(|e| not_found(RefusalReason::UnknownContainer, e.to_string()))?;
        let verdict = monitor.probe(probe, Cutoff::Never).await;
        match verdict.status {
            // Not DEADLINE_EXCEEDED even for a timeout: the kubelet drops the message of that one.
            report::Status::Fail => Err(Status::unavailable(verdict.message(self.0.detail()))),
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
