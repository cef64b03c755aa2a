//! The routes that change a gate or look inside it.

use std::sync::Arc;

use axum::{
    body::Bytes,
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, CONNECTION},
        request::Parts,
    },
    middleware::Next,
    response::Response,
};

use super::{
    AppState,
    access::has_hook_token,
    refusal::Origin,
    routes::{Rejection, RequestContext, json},
};
use crate::{
    api::{
        control::{MAX_OVERRIDE, RefusalReason},
        duration::{self, rough},
        probe::Probe,
        report::Detail,
        text,
    },
    gate::OverrideKind,
    state::marker::Marker,
};

pub async fn require_control(
    State(server): State<Arc<AppState>>,
    head: Parts,
    request: Request,
    next: Next,
) -> Response {
    let origin = Origin::of(&head);
    if origin.caller.has_control {
        return next.run(request).await;
    }
    server.refusals.refuse(&origin, RefusalReason::Forbidden, ways_in(&server))
}

fn ways_in(server: &AppState) -> String {
    let loopback = if server.access.loopback_control { ", or a loopback connection" } else { "" };
    format!("this route needs control: the socket in --state-dir{loopback}")
}

/// The kubelet's hook client would keep the connection for ever.
pub async fn close_connection(mut response: Response) -> Response {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

pub async fn poststart(context: RequestContext, headers: HeaderMap) -> Result<Response, Rejection> {
    let RequestContext { server, origin, parameters } = &context;
    if !origin.caller.has_control && !has_hook_token(&server.access, &headers) {
        return Err(if headers.contains_key(AUTHORIZATION) {
            context.refuse(RefusalReason::BadToken, "the bearer token does not match --hook-token")
        } else {
            context.refuse(
                RefusalReason::Forbidden,
                format!("{}, or else the --hook-token", ways_in(server)),
            )
        });
    }
    let monitor = context.monitor()?;
    let name = parameters.name.as_deref();
    if name.is_some_and(|name| !Marker::is_valid_name(name)) {
        return Err(context.refuse(
            RefusalReason::BadRequest,
            "a reset's name is 1 to 64 letters, digits and dashes",
        ));
    }
    // A bad pause must not cost the reset.
    let pause = parameters.pause.as_deref().and_then(|pause| {
        let (reason, why) = match duration::parse_positive(pause) {
            Ok(span) if origin.caller.has_control => return Some(span),
            Ok(_) => (RefusalReason::Forbidden, "the token allows no pause".into()),
            Err(error) => (RefusalReason::BadRequest, error.to_string()),
        };
        server.refusals.record(
            origin,
            reason,
            &format!("the reset stands, but not READYLATCH_PAUSE: {why}"),
        );
        None
    });
    Ok(json(StatusCode::OK, &monitor.reset(name, pause).await))
}

pub async fn pause(context: RequestContext) -> Result<Response, Rejection> {
    begin_override(OverrideKind::Pause, &context).await
}

pub async fn drain(context: RequestContext) -> Result<Response, Rejection> {
    begin_override(OverrideKind::Drain, &context).await
}

async fn begin_override(
    kind: OverrideKind,
    context: &RequestContext,
) -> Result<Response, Rejection> {
    let monitor = context.monitor()?;
    let span = match context.parameters.span.as_deref().map(duration::parse_positive) {
        Some(Ok(span)) if span <= MAX_OVERRIDE => Ok(span),
        Some(Ok(_)) => {
            Err(format!("the maximum is {}; call again before it runs out", rough(MAX_OVERRIDE)))
        }
        Some(Err(error)) => Err(format!("for: {error}")),
        None => Err("say how long, as in ?for=10m".into()),
    };
    let span = span.map_err(|error| context.refuse(RefusalReason::BadRequest, error))?;
    let ack = monitor.begin_override(kind, span, context.parameters.reason.as_deref()).await;
    Ok(json(StatusCode::OK, &ack))
}

pub async fn resume(context: RequestContext) -> Result<Response, Rejection> {
    let monitor = context.monitor()?;
    let ack = monitor.resume(context.parameters.reason.as_deref()).await;
    Ok(json(StatusCode::OK, &ack))
}

pub async fn status(context: RequestContext) -> Result<Response, Rejection> {
    let status = context.server.sidecar.status(context.parameters.container.as_deref()).await;
    Ok(json(
        StatusCode::OK,
        &status.map_err(|error| context.refuse(RefusalReason::UnknownContainer, error))?,
    ))
}

pub async fn begin_exec(context: RequestContext) -> Result<Response, Rejection> {
    let (monitor, probe, cutoff) = (context.monitor()?, probe_of(&context)?, context.cutoff()?);
    Ok(json(StatusCode::OK, &monitor.begin_exec(probe, cutoff).await))
}

pub async fn end_exec(context: RequestContext, body: Bytes) -> Result<Response, Rejection> {
    let (monitor, probe) = (context.monitor()?, probe_of(&context)?);
    let result = serde_json::from_slice(&body).map_err(|error| {
        context.refuse(RefusalReason::BadRequest, text::one_line(&error.to_string(), 200))
    })?;
    let verdict = monitor.end_exec(probe, &result).await;
    Ok(json(StatusCode::OK, &verdict.report(monitor.name(), Detail::Full)))
}

fn probe_of(context: &RequestContext) -> Result<Probe, Rejection> {
    context.parameters.probe.ok_or_else(|| {
        context.refuse(RefusalReason::BadRequest, "name the probe, as in ?probe=liveness")
    })
}
