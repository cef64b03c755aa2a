//! The gRPC health service. A failure is an error status and not NOT_SERVING, because only an
//! error's message gets into the kubelet's event (`Probe` in pkg/probe/grpc/grpc.go).

use axum::{body::Body, extract::Request, response::IntoResponse};
use futures_util::stream::Empty;
use model::{Probe, RefusalReason, text};
use tonic::Status;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};
use tower::ServiceExt;

use super::{
    call::{Backend, Call},
    probes::NO_VERDICT,
};

pub(crate) const ROUTE: &str = "/grpc.health.v1.Health/{method}";

pub(super) async fn answer<B: Backend>(call: Call<B>) -> impl IntoResponse {
    let request = Request::from_parts(call.head.clone(), Body::from(call.body.clone()));
    // Without a limit, the length in a message's prefix, which the caller chooses, is allocated.
    HealthServer::new(call).max_decoding_message_size(1024).oneshot(request).await
}

#[tonic::async_trait]
impl<B: Backend> Health for Call<B> {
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
        let (container, name) = match service.split_once('/') {
            Some((container, name)) => (Some(container), name),
            None => (None, service.as_str()),
        };
        let Some(probe) = Probe::ALL.into_iter().find(|probe| probe.service() == name) else {
            let (service, known) = (text::one_line(&service, 80), "livez, readyz or startupz");
            let why = format!("no service is named `{service}`; use [CONTAINER/]{known}");
            return Err(Status::not_found(self.refuse(RefusalReason::UnknownRoute, why).0.message));
        };
        let answer = B::probe(self, container, probe).await;
        let answer = answer.map_err(|it| Status::not_found(it.0.message))?;
        let answer = answer.ok_or_else(|| Status::internal(NO_VERDICT))?;
        match answer.status {
            // Not DEADLINE_EXCEEDED even for a timeout: the kubelet drops the message of that one.
            model::Status::Fail => Err(Status::unavailable(answer.message(self.detail()))),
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
