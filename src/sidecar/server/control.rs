//! The routes that change a gate or look inside it.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::header::AUTHORIZATION,
    middleware::Next,
    response::Response,
};

use super::{
    access::{Caller, has_hook_token},
    context::{AppState, JsonLine, RequestContext},
};
use crate::{
    api::{
        control::{Ack, ExecStep, LivenessFailures, Refusal, RefusalReason},
        duration,
        probe::Probe,
        report::{Detail, Report},
        status::SidecarStatus,
    },
    gate::OverrideKind,
    sidecar::state::marker::Marker,
};

type Reply<T> = Result<JsonLine<T>, Refusal>;

pub async fn require_control(
    State(state): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    if !Caller::of(&head).has_control {
        return Err(state.refuse(&head, RefusalReason::Forbidden, ways_in(&state)));
    }
    Ok(next.run(Request::from_parts(head, body)).await)
}

fn ways_in(state: &AppState) -> String {
    let loopback = if state.access.loopback_control { ", or a loopback connection" } else { "" };
    format!("this route needs control: the socket in --state-dir{loopback}")
}

pub async fn poststart(context: RequestContext) -> Reply<Ack> {
    let RequestContext { state, caller, head, parameters, .. } = &context;
    if !caller.has_control && !has_hook_token(&state.access, &head.headers) {
        return Err(if head.headers.contains_key(AUTHORIZATION) {
            context.refuse(RefusalReason::BadToken, "the bearer token does not match --hook-token")
        } else {
            let message = format!("{}, or else the --hook-token", ways_in(state));
            context.refuse(RefusalReason::Forbidden, message)
        });
    }
    let (monitor, name) = (context.monitor()?, parameters.name.as_deref());
    if name.is_some_and(|name| !Marker::is_valid_name(name)) {
        return Err(context.bad_request("a reset's name is 1 to 64 letters, digits and dashes"));
    }
    // A bad pause must not cost the reset.
    let pause = parameters.pause.as_deref().and_then(|pause| {
        let (reason, why) = match duration::parse_positive(pause) {
            Ok(span) if caller.has_control => return Some(span),
            Ok(_) => (RefusalReason::Forbidden, "the token allows no pause".into()),
            Err(error) => (RefusalReason::BadRequest, error.to_string()),
        };
        let message = format!("the reset stands, but not READYLATCH_PAUSE: {why}");
        state.refusals.record(head, reason, &message);
        None
    });
    let ack = monitor.reset(name, pause).await;
    if let (Some(names), None) = (&parameters.files, caller.address) {
        monitor.attach(names.clone(), context.passed_files(), state.access.detail).await;
    }
    Ok(JsonLine(ack))
}

pub async fn hook_failed(context: RequestContext) -> Reply<Ack> {
    let how = context.parameters.reason.as_deref().unwrap_or_default();
    Ok(JsonLine(context.monitor()?.note_failed_hook(how).await))
}

pub async fn prestop(context: RequestContext) -> Reply<LivenessFailures> {
    Ok(JsonLine(context.monitor()?.liveness_failures()))
}

/// `/pause` and `/drain`.
pub async fn begin_override(kind: OverrideKind, context: RequestContext) -> Reply<Ack> {
    let (monitor, reason) = (context.monitor()?, context.parameters.reason.as_deref());
    match context.parameters.span.as_deref().map(duration::parse_override) {
        Some(Ok(span)) => (monitor.begin_override(kind, span, reason).await.map(JsonLine))
            .map_err(|error| context.refuse(RefusalReason::NotOurProbe, error)),
        Some(Err(error)) => Err(context.bad_request(format!("for: {error}"))),
        None => Err(context.bad_request("say how long, as in ?for=10m")),
    }
}

pub async fn resume(context: RequestContext) -> Reply<Ack> {
    Ok(JsonLine(context.monitor()?.resume(context.parameters.reason.as_deref()).await))
}

pub async fn status(context: RequestContext) -> Reply<SidecarStatus> {
    let status = context.state.sidecar.status(context.parameters.container.as_deref()).await;
    status.map(JsonLine).map_err(|error| context.refuse(RefusalReason::UnknownContainer, error))
}

pub async fn begin_exec(context: RequestContext) -> Reply<ExecStep> {
    Ok(JsonLine(
        context.monitor_for_probe()?.begin_exec(probe_of(&context)?, context.cutoff()?).await,
    ))
}

pub async fn end_exec(context: RequestContext) -> Reply<Report> {
    let (monitor, probe) = (context.monitor_for_probe()?, probe_of(&context)?);
    Ok(JsonLine(
        monitor
            .end_exec(probe, &context.json()?, context.cutoff()?)
            .await
            .report(monitor.name(), Detail::Full),
    ))
}

fn probe_of(context: &RequestContext) -> Result<Probe, Refusal> {
    let missing = || context.bad_request("name the probe, as in ?probe=liveness");
    context.parameters.probe.ok_or_else(missing)
}
