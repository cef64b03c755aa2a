//! The gRPC health service. A failure is an error status and not NOT_SERVING, because only an
//! error's message gets into the kubelet's event (`Probe` in pkg/probe/grpc/grpc.go).

use axum::{body::Body, extract::Request, response::IntoResponse};
use futures_util::stream::Empty;
use model::{Detail, Probe, RefusalReason, Sender, text};
use tonic::Status;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};
use tower::ServiceExt;

use super::context::{RequestContext, sender_of};
use crate::monitor::{Answer, Cutoff};

pub(crate) const ROUTE: &str = "/grpc.health.v1.Health/{method}";

/// What gives the verdicts: the sidecar, or a standby.
pub(crate) trait Backend: Send + Sync + 'static {
    /// The verdict, and how much of it the caller may see.
    fn probe(
        &self,
        container: Option<&str>,
        probe: Probe,
        sender: Sender,
    ) -> impl Future<Output = Result<(Answer, Detail), Status>> + Send;

    fn not_found(&self, _: RefusalReason, why: String) -> Status {
        Status::not_found(why)
    }
}

impl Backend for RequestContext {
    async fn probe(
        &self,
        container: Option<&str>,
        probe: Probe,
        sender: Sender,
    ) -> Result<(Answer, Detail), Status> {
        let monitor = self.state.sidecar.find(container);
        let monitor =
            monitor.map_err(|e| self.not_found(RefusalReason::UnknownContainer, e.to_string()))?;
        Ok((monitor.probe(probe, sender, Cutoff::Never).await, self.detail()))
    }

    fn not_found(&self, reason: RefusalReason, why: String) -> Status {
        Status::not_found(self.refuse(reason, why).0.message)
    }
}

pub(crate) async fn answer(context: RequestContext) -> impl IntoResponse {
    let request = Request::from_parts(context.head.clone(), Body::from(context.body.clone()));
    answer_from(context, request).await
}

pub(crate) async fn answer_from<B: Backend>(
    backend: B,
    request: Request,
) -> impl IntoResponse + use<B> {
    // Without a limit, the length in a message's prefix, which the caller chooses, is allocated.
    HealthServer::new(Service(backend)).max_decoding_message_size(1024).oneshot(request).await
}

struct Service<B>(B);

#[tonic::async_trait]
impl<B: Backend> Health for Service<B> {
    async fn check(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        let serving =
            tonic::Response::new(HealthCheckResponse { status: ServingStatus::Serving.into() });
        let sender = sender_of(request.metadata().as_ref());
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
            return Err(self.0.not_found(RefusalReason::UnknownRoute, why));
        };
        let (answer, detail) = self.0.probe(container, probe, sender).await?;
        match answer.status {
            // Not DEADLINE_EXCEEDED even for a timeout: the kubelet drops the message of that one.
            model::Status::Fail => Err(Status::unavailable(answer.message(detail))),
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
