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
    Server,
    access::has_hook_token,
    refusal::Origin,
    routes::{Refusal, RequestContext, json},
};
use crate::{
    api::{
        control::MAX_HOLD,
        duration::{self, rough},
        probe::Probe,
        report::Detail,
        text,
    },
    gate::HoldKind,
    sidecar::metrics::Refused,
    state::marker::Marker,
};

pub async fn require_control(
    State(server): State<Arc<Server>>,
    head: Parts,
    request: Request,
    next: Next,
) -> Response {
    let origin = Origin::of(&head);
    if origin.caller.has_control {
        return next.run(request).await;
    }
    server.refusals.refuse(&origin, Refused::Forbidden, ways_in(&server))
}

fn ways_in(server: &Server) -> String {
    let loopback = if server.access.loopback_control { ", or a loopback connection" } else { "" };
    format!("this route needs control: the socket in --state-dir{loopback}")
}

/// The kubelet's hook client would keep the connection for ever.
pub async fn close_connection(mut response: Response) -> Response {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

pub async fn poststart(context: RequestContext, headers: HeaderMap) -> Result<Response, Refusal> {
    let RequestContext { server, origin, parameters } = &context;
    if !origin.caller.has_control && !has_hook_token(&server.access, &headers) {
        return Err(if headers.contains_key(AUTHORIZATION) {
            context.refuse(Refused::BadToken, "the bearer token does not match --hook-token")
        } else {
            context.refuse(
                Refused::Forbidden,
                format!("{}, or else the --hook-token", ways_in(server)),
            )
        });
    }
    let monitor = context.monitor()?;
    let name = parameters.name.as_deref();
    if name.is_some_and(|name| !Marker::is_valid_name(name)) {
        return Err(context
            .refuse(Refused::BadRequest, "a reset's name is 1 to 64 letters, digits and dashes"));
    }
    // A bad pause must not cost the reset.
    let pause = parameters.pause.as_deref().and_then(|pause| {
        let (reason, why) = match duration::parse_positive(pause) {
            Ok(span) if origin.caller.has_control => return Some(span),
            Ok(_) => (Refused::Forbidden, "the token allows no pause".into()),
            Err(error) => (Refused::BadRequest, error),
        };
        server.refusals.record(
            origin,
            reason,
            &format!("the reset stands, but not READYLATCH_PAUSE: {why}"),
        );
        None
    });
    monitor.restart(name, pause);
    Ok(json(StatusCode::OK, &monitor.acknowledge("the latch was reset".into()).await))
}

pub async fn pause(context: RequestContext) -> Result<Response, Refusal> {
    hold(HoldKind::Pause, &context).await
}

pub async fn drain(context: RequestContext) -> Result<Response, Refusal> {
    hold(HoldKind::Drain, &context).await
}

async fn hold(kind: HoldKind, context: &RequestContext) -> Result<Response, Refusal> {
    let monitor = context.monitor()?;
    let span = match context.parameters.span.as_deref().map(duration::parse_positive) {
        Some(Ok(span)) if span <= MAX_HOLD => Ok(span),
        Some(Ok(_)) => {
            Err(format!("the maximum is {}; call again before it runs out", rough(MAX_HOLD)))
        }
        Some(Err(error)) => Err(format!("for: {error}")),
        None => Err("say how long, as in ?for=10m".into()),
    };
    let span = span.map_err(|error| context.refuse(Refused::BadRequest, error))?;
    let message = monitor.hold(kind, span, context.parameters.reason.as_deref());
    Ok(json(StatusCode::OK, &monitor.acknowledge(message).await))
}

pub async fn resume(context: RequestContext) -> Result<Response, Refusal> {
    let monitor = context.monitor()?;
    let message = monitor.resume(context.parameters.reason.as_deref());
    Ok(json(StatusCode::OK, &monitor.acknowledge(message).await))
}

pub async fn status(context: RequestContext) -> Result<Response, Refusal> {
    let status = context.server.sidecar.status(context.parameters.container.as_deref()).await;
    Ok(json(
        StatusCode::OK,
        &status.map_err(|error| context.refuse(Refused::UnknownContainer, error))?,
    ))
}

pub async fn begin_exec(context: RequestContext) -> Result<Response, Refusal> {
    let (monitor, probe, cutoff) = (context.monitor()?, probe_of(&context)?, context.cutoff()?);
    Ok(json(StatusCode::OK, &monitor.begin_exec(probe, cutoff).await))
}

pub async fn end_exec(context: RequestContext, body: Bytes) -> Result<Response, Refusal> {
    let (monitor, probe) = (context.monitor()?, probe_of(&context)?);
    let result = serde_json::from_slice(&body).map_err(|error| {
        context.refuse(Refused::BadRequest, text::one_line(&error.to_string(), 200))
    })?;
    let verdict = monitor.end_exec(probe, &result).await;
    Ok(json(StatusCode::OK, &verdict.report(monitor.name(), Detail::Full)))
}

fn probe_of(context: &RequestContext) -> Result<Probe, Refusal> {
    context
        .parameters
        .probe
        .ok_or_else(|| context.refuse(Refused::BadRequest, "name the probe, as in ?probe=liveness"))
}
