//! `grpc.health.v1.Health/Check`. As for the kubelet (`Probe` in pkg/probe/grpc/grpc.go), only
//! SERVING passes, and whatever else the app does is a failure.

use hyper::{
    Request, Response, Uri,
    body::Incoming,
    header::{CONTENT_TYPE, HeaderValue, USER_AGENT},
};
use model::{
    Cause,
    config::{Grpc, Tls},
};
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{
    connect::{self, Stream},
    result::{self, CheckError, CheckResult},
};
use crate::check::deadline::Deadline;

const MAX_MESSAGE_BYTES: usize = 64 * 1024;

pub(crate) async fn attempt(check: &Grpc, deadline: Deadline<'_>) -> CheckResult {
    match deadline.bound(call(check)).await {
        Some(Ok(status)) => {
            let name = status.as_str_name();
            let error = (status != ServingStatus::Serving).then(|| match status {
                ServingStatus::ServiceUnknown => unknown_service(),
                _ => CheckError::new(Cause::NotServing, format!("answered {name}")),
            });
            CheckResult { error, text: Some(name.to_owned()), ..CheckResult::default() }
        }
        Some(Err(status)) => match result::find::<CheckError>(&status) {
            Some(error) => error.clone().into(),
            None => {
                CheckResult { text: Some(status.message().into()), ..from_status(&status).into() }
            }
        },
        None => CheckError::timeout("before it answered").into(),
    }
}

/// A TLS server hangs up on plain text without a word, so only a handshake can tell.
pub(crate) async fn look_for_tls(check: &Grpc, last: &mut CheckResult, deadline: Deadline<'_>) {
    let has_hung_up = last.error.as_ref().is_some_and(|p| p.reason.cause == Cause::ConnectionReset);
    if has_hung_up && check.tls.is_none() {
        let any_certificate = Tls::default();
        let handshake = connect::tls(&check.address, &any_certificate, &[connect::H2]);
        if let Some(Ok(_)) = deadline.bound(handshake).await {
            *last = CheckError::only_tls().into();
        }
    }
}

async fn call(check: &Grpc) -> Result<ServingStatus, tonic::Status> {
    let scheme = if check.tls.is_some() { "https" } else { "http" };
    let origin = Uri::try_from(format!("{scheme}://{}", check.address))
        .map_err(|error| tonic::Status::from_error(Box::new(CheckError::ours(error))))?;
    let transport = tower::service_fn(|request| send(check, request));
    let mut client =
        HealthClient::with_origin(transport, origin).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let response = client.check(HealthCheckRequest { service: check.service.clone() }).await?;
    Ok(response.get_ref().status())
}

async fn send(
    check: &Grpc,
    mut request: Request<tonic::body::Body>,
) -> Result<Response<Incoming>, CheckError> {
    request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(connect::USER_AGENT));
    let stream: Box<dyn Stream> = match &check.tls {
        Some(options) => Box::new(connect::tls(&check.address, options, &[connect::H2]).await?),
        None => {
            let tcp = connect::tcp(&check.address).await?;
            tcp.set_nodelay(true).ok();
            Box::new(tcp)
        }
    };
    let response = connect::send_http2(stream, request).await.map_err(|mut error| {
        if error.reason.cause == Cause::BadResponse {
            error.reason.fact = format!("is not gRPC: it {}", error.reason.fact);
        }
        error
    })?;
    let content_type = response.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    if !content_type.is_some_and(|name| name.starts_with(b"application/grpc")) {
        let fact = format!("is not gRPC: it answered HTTP {}", response.status().as_u16());
        return Err(CheckError::new(Cause::BadResponse, fact));
    }
    Ok(response)
}

fn from_status(status: &tonic::Status) -> CheckError {
    let error = match status.code() {
        Code::NotFound => unknown_service(),
        Code::Unimplemented => CheckError::new(
            Cause::NoHealthService,
            "has no health service: grpc.health.v1.Health is unimplemented",
        ),
        code => CheckError::new(Cause::GrpcError, format!("answered with the error {code:?}")),
    };
    error.quoting(status.message())
}

fn unknown_service() -> CheckError {
    CheckError::new(Cause::UnknownService, "answered NOT_FOUND: unknown service")
        .hinting("is the probe's `grpc.service` registered with the app's health server? An empty name asks about the whole server")
}
