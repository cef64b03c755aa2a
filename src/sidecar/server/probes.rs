//! `/livez`, `/readyz` and `/startupz`.

use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{RETRY_AFTER, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Response},
};

use super::{
    access::sender_of,
    context::{JsonLine, RequestContext},
};
use crate::{
    api::{
        control::Refusal,
        probe::Probe,
        report::{Detail, Report, Status},
    },
    sidecar::monitor::Verdict,
};

pub async fn answer(probe: Probe, context: RequestContext) -> Result<Response, Refusal> {
    let monitor = context.monitor_for_probe()?;
    let verdict = monitor.probe(probe, sender_of(&context.head.headers), context.cutoff()?).await;
    Ok(response(&verdict, monitor.name(), context.detail(), context.parameters.verbose.is_some()))
}

pub fn response(verdict: &Verdict, container: &str, detail: Detail, is_verbose: bool) -> Response {
    let report = verdict.report(container, detail);
    let code = StatusCode::from_u16(verdict.http_code()).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let mut response = match is_verbose {
        true => (code, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], verbose(&report)).into_response(),
        false => (code, JsonLine(report)).into_response(),
    };
    if let Some(Ok(value)) = verdict.retry_after().map(HeaderValue::from_str) {
        response.headers_mut().insert(RETRY_AFTER, value);
    }
    response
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
    if let Some(cause) = report.cause.filter(|_| !is_told_by_a_check) {
        let (mark, word) =
            if report.status == Status::Fail { ('-', "failed") } else { ('+', "ok") };
        lines.push(format!("[{mark}]gate {word}: {cause}: {}", report.message));
    }
    lines.extend(report.hint.iter().map(|hint| format!("hint: {hint}")));
    let ending = if report.status == Status::Fail { "failed" } else { "passed" };
    lines.push(format!("{} check {ending}\n", report.probe.service()));
    lines.join("\n")
}
