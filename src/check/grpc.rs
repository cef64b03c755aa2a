//! `grpc.health.v1.Health/Check`. As for the kubelet, only SERVING passes, and no problem is
//! inconclusive.

use hyper::{
    Request, Response, Uri,
    body::Incoming,
    header::{CONTENT_TYPE, HeaderValue, USER_AGENT},
};
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{
    deadline::Deadline,
    dial::{self, Stream},
    h2,
    outcome::{Attempt, Problem},
    tls,
};
use crate::{
    api::cause::Cause,
    config::check::{Grpc, Tls},
};

const MAX_MESSAGE_BYTES: usize = 64 * 1024;

pub async fn attempt(check: &Grpc, deadline: Deadline<'_>) -> Attempt {
    match deadline.bound(call(check)).await {
        Some(Ok(status)) => {
            let name = status.as_str_name();
            let problem = (status != ServingStatus::Serving).then(|| match status {
                ServingStatus::ServiceUnknown => unknown_service(),
                _ => Problem::new(Cause::NotServing, format!("answered {name}")),
            });
            Attempt { problem, http_status: None, text: Some(name.to_owned()) }
        }
        Some(Err(status)) => match dial::find::<Problem>(&status) {
            Some(problem) => problem.clone().into(),
            None => Attempt {
                problem: Some(refusal(&status)),
                http_status: None,
                text: Some(status.message().into()),
            },
        },
        None => Problem::timeout("before it answered").into(),
    }
}

/// A TLS server hangs up on plain text without a word, so only a handshake can tell.
pub async fn look_for_tls(check: &Grpc, last: &mut Attempt, deadline: Deadline<'_>) {
    let has_hung_up =
        last.problem.as_ref().is_some_and(|p| p.reason.cause == Cause::ConnectionReset);
    if has_hung_up && check.tls.is_none() {
        let any_certificate = Tls::default();
        let handshake = tls::connect(&check.address, &any_certificate, &[tls::H2]);
        if let Some(Ok(_)) = deadline.bound(handshake).await {
            *last = h2::only_tls().into();
        }
    }
}

async fn call(check: &Grpc) -> Result<ServingStatus, tonic::Status> {
    let scheme = if check.tls.is_some() { "https" } else { "http" };
    let origin = Uri::try_from(format!("{scheme}://{}", check.address))
        .map_err(|error| tonic::Status::from_error(Box::new(Problem::ours(error))))?;
    let transport = tower::service_fn(|request| send(check, request));
    let mut client =
        HealthClient::with_origin(transport, origin).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let response = client.check(HealthCheckRequest { service: check.service.clone() }).await?;
    Ok(response.get_ref().status())
}

async fn send(
    check: &Grpc,
    mut request: Request<tonic::body::Body>,
) -> Result<Response<Incoming>, Problem> {
    request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(super::USER_AGENT));
    let stream: Box<dyn Stream> = match &check.tls {
        Some(options) => Box::new(tls::connect(&check.address, options, &[tls::H2]).await?),
        None => {
            let tcp = dial::tcp(&check.address).await?;
            tcp.set_nodelay(true).ok();
            Box::new(tcp)
        }
    };
    let response = h2::send(stream, request).await.map_err(|mut problem| {
        if problem.reason.cause == Cause::BadResponse {
            problem.reason.fact = format!("is not gRPC: it {}", problem.reason.fact);
        }
        problem
    })?;
    let content_type = response.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    if !content_type.is_some_and(|name| name.starts_with(b"application/grpc")) {
        let status = response.status().as_u16();
        return Err(Problem::new(
            Cause::BadResponse,
            format!("is not gRPC: it answered HTTP {status}"),
        ));
    }
    Ok(response)
}

fn refusal(status: &tonic::Status) -> Problem {
    let problem = match status.code() {
        Code::NotFound => unknown_service(),
        Code::Unimplemented => Problem::new(
            Cause::NoHealthService,
            "has no health service: grpc.health.v1.Health is unimplemented",
        ),
        code => Problem::new(Cause::GrpcError, format!("answered with the error {code:?}")),
    };
    problem.quoting(status.message())
}

fn unknown_service() -> Problem {
    Problem::new(Cause::UnknownService, "answered NOT_FOUND: unknown service")
        .hinting("is the service registered with the app's health server? An empty name asks about the whole server")
}
