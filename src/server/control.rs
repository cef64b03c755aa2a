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
    routes::{Asked, Refusal, json},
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

pub async fn poststart(asked: Asked, headers: HeaderMap) -> Result<Response, Refusal> {
    let Asked { server, origin, parameters } = &asked;
    if !origin.caller.has_control && !has_hook_token(&server.access, &headers) {
        return Err(if headers.contains_key(AUTHORIZATION) {
            asked.refuse(Refused::BadToken, "the bearer token does not match --hook-token")
        } else {
            asked.refuse(
                Refused::Forbidden,
                format!("{}, or else the --hook-token", ways_in(server)),
            )
        });
    }
    let watched = asked.watched()?;
    let name = parameters.name.as_deref();
    if name.is_some_and(|name| !Marker::is_valid_name(name)) {
        return Err(asked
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
    watched.restart(name, pause);
    Ok(json(StatusCode::OK, &watched.acknowledge("the latch was reset".into()).await))
}

pub async fn pause(asked: Asked) -> Result<Response, Refusal> {
    hold(HoldKind::Pause, &asked).await
}

pub async fn drain(asked: Asked) -> Result<Response, Refusal> {
    hold(HoldKind::Drain, &asked).await
}

async fn hold(kind: HoldKind, asked: &Asked) -> Result<Response, Refusal> {
    let watched = asked.watched()?;
    let span = match asked.parameters.span.as_deref().map(duration::parse_positive) {
        Some(Ok(span)) if span <= MAX_HOLD => Ok(span),
        Some(Ok(_)) => {
            Err(format!("the maximum is {}; call again before it runs out", rough(MAX_HOLD)))
        }
        Some(Err(error)) => Err(format!("for: {error}")),
        None => Err("say how long, as in ?for=10m".into()),
    };
    let span = span.map_err(|error| asked.refuse(Refused::BadRequest, error))?;
    let message = watched.hold(kind, span, asked.parameters.reason.as_deref());
    Ok(json(StatusCode::OK, &watched.acknowledge(message).await))
}

pub async fn resume(asked: Asked) -> Result<Response, Refusal> {
    let watched = asked.watched()?;
    let message = watched.resume(asked.parameters.reason.as_deref());
    Ok(json(StatusCode::OK, &watched.acknowledge(message).await))
}

pub async fn status(asked: Asked) -> Result<Response, Refusal> {
    let status = asked.server.sidecar.status(asked.parameters.container.as_deref()).await;
    Ok(json(
        StatusCode::OK,
        &status.map_err(|error| asked.refuse(Refused::UnknownContainer, error))?,
    ))
}

pub async fn begin_exec(asked: Asked) -> Result<Response, Refusal> {
    let (watched, probe, cutoff) = (asked.watched()?, probe_of(&asked)?, asked.cutoff()?);
    Ok(json(StatusCode::OK, &watched.begin_exec(probe, cutoff).await))
}

pub async fn end_exec(asked: Asked, body: Bytes) -> Result<Response, Refusal> {
    let (watched, probe) = (asked.watched()?, probe_of(&asked)?);
    let result = serde_json::from_slice(&body).map_err(|error| {
        asked.refuse(Refused::BadRequest, text::one_line(&error.to_string(), 200))
    })?;
    let verdict = watched.end_exec(probe, &result).await;
    Ok(json(StatusCode::OK, &verdict.report(watched.name(), Detail::Full)))
}

fn probe_of(asked: &Asked) -> Result<Probe, Refusal> {
    asked
        .parameters
        .probe
        .ok_or_else(|| asked.refuse(Refused::BadRequest, "name the probe, as in ?probe=liveness"))
}
