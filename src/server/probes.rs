//! `/livez`, `/readyz`, `/startupz` and their gRPC twin. The sidecar and its standby both serve these routes.

use std::sync::Arc;

use axum::{
    Router,
    http::{
        HeaderValue, StatusCode,
        header::{RETRY_AFTER, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Response},
    routing::{any, get},
};
use futures_util::future::OptionFuture;
use model::{Probe, Report, Sender, Status, routes};
use runtime::server::HangUp;

use super::{
    call::{Backend, Call, JsonLine, Rejection},
    grpc,
};

pub(super) const NO_VERDICT: &str = "a fault of ours has left no verdict";

pub(crate) fn router<B: Backend>() -> Router<Arc<B>> {
    let probe = |probe| get(move |call| answer::<B>(probe, call));
    Router::new()
        .route(routes::LIVEZ, probe(Probe::Liveness))
        .route(routes::HEALTHZ, probe(Probe::Liveness))
        .route(routes::READYZ, probe(Probe::Readiness))
        .route(routes::STARTUPZ, probe(Probe::Startup))
        .route(grpc::ROUTE, any(grpc::answer::<B>))
}

async fn answer<B: Backend>(probe: Probe, call: Call<B>) -> Result<Response, Rejection> {
    // Other clients may close their half of the connection as soon as they have asked.
    let hang_up = match call.sender() {
        Sender::Kubelet => call.head.extensions.get::<Option<HangUp>>().and_then(Option::as_ref),
        _ => None,
    };
    // A probe that is dropped is finished in the background, where a patient check times out.
    let answer = tokio::select! {
        biased;
        answer = B::probe(&call, call.parameters.container.as_deref(), probe) => answer?,
        Some(()) = OptionFuture::from(hang_up.map(HangUp::happened)) => {
            return Ok(StatusCode::REQUEST_TIMEOUT.into_response());
        }
    };
    let Some(answer) = answer else {
        return Ok((StatusCode::INTERNAL_SERVER_ERROR, NO_VERDICT).into_response());
    };
    let report = answer.report(call.detail());
    let code = StatusCode::from_u16(answer.http_code()).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let retry_after = answer.retry_after().and_then(|it| HeaderValue::from_str(it).ok());
    let retry_after = retry_after.map(|value| [(RETRY_AFTER, value)]);
    Ok(match call.parameters.verbose {
        Some(_) => (code, retry_after, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], verbose(&report))
            .into_response(),
        None => (code, retry_after, JsonLine(report)).into_response(),
    })
}

/// Lines like kube-apiserver's (`handleRootHealth`), but with the reason given.
fn verbose(report: &Report) -> String {
    let mut lines = Vec::new();
    for check in &report.checks {
        let body = check.body.as_ref().map(|body| format!(": {body}")).unwrap_or_default();
        lines.push(match &check.message {
            Some(message) => format!("[-]{} failed: {message}{body}", check.name),
            None => format!("[+]{} ok", check.name),
        });
    }
    let is_told_by_a_check = report.status == Status::Fail
        && report.checks.iter().any(|check| check.cause == report.cause);
    if !is_told_by_a_check && let Some(cause) = report.cause {
        let (mark, word) =
            if report.status == Status::Fail { ('-', "failed") } else { ('+', "ok") };
        lines.push(format!("[{mark}]gate {word}: {cause}: {}", report.message));
    }
    lines.extend(report.hint.iter().map(|hint| format!("hint: {hint}")));
    let ending = if report.status == Status::Fail { "failed" } else { "passed" };
    lines.push(format!("{} check {ending}\n", report.probe.service()));
    lines.join("\n")
}
