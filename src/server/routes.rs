//! The sidecar's routes, and the handlers of all that are no probes.

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::{Request, State},
    http::{
        StatusCode,
        header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE},
        request::Parts,
    },
    middleware::{Next, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use gate::OverrideKind;
use model::{
    Ack, Detail, ExecStep, Joined, LivenessFailures, Probe, RefusalReason, Report, SidecarStatus,
    StandbySettings, duration, routes, text,
};
use runtime::server::Caller;
use subtle::ConstantTimeEq;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    call::{Backend, Call, JsonLine, Rejection},
    probes,
    state::AppState,
};
use crate::state::saved::ResetFile;

pub(super) fn router(state: Arc<AppState>) -> Router {
    let control = Router::new()
        .route(routes::PAUSE, post(|call| begin_override(OverrideKind::Pause, call)))
        .route(routes::DRAIN, post(|call| begin_override(OverrideKind::Drain, call)))
        .route(routes::RESUME, post(resume))
        .route(routes::HOOK_FAILED, post(hook_failed))
        .route(routes::PRESTOP, get(prestop))
        .route(routes::STATUS, get(status))
        .route(routes::EXEC_BEGIN, post(begin_exec))
        .route(routes::EXEC_END, post(end_exec))
        .route(routes::RESIDENT, post(resident_join))
        .route(routes::RESIDENT_RESULT, post(resident_result))
        .route_layer(from_fn_with_state(state.clone(), require_control));
    let poststart = get(poststart).post(poststart).layer(map_response(close_connection));
    probes::router()
        .route(routes::PING, get(ping))
        .route(routes::METRICS, get(metrics))
        .route(routes::POSTSTART, poststart)
        .merge(control)
        .fallback(unknown_route)
        .with_state(state)
}

async fn ping(State(state): State<Arc<AppState>>) -> &'static str {
    state.sidecar.read_markers();
    state.repairer.repair(&state.sidecar).await;
    "ok\n"
}

async fn metrics(State(state): State<Arc<AppState>>) -> Response {
    /// Holds its permit until the last byte has been written.
    struct Scrape {
        text: String,
        _permit: OwnedSemaphorePermit,
    }
    impl AsRef<[u8]> for Scrape {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    let Ok(permit) = state.scrapes.clone().try_acquire_owned() else {
        return (StatusCode::SERVICE_UNAVAILABLE, "too many scrapes at once\n").into_response();
    };
    state.before_call();
    match state.sidecar.render_metrics() {
        Ok(text) => (
            [(CONTENT_TYPE, prometheus::TEXT_FORMAT)],
            Bytes::from_owner(Scrape { text, _permit: permit }),
        )
            .into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn unknown_route(State(state): State<Arc<AppState>>, head: Parts) -> impl IntoResponse {
    let nearest = text::nearest(head.uri.path(), routes::ALL);
    let nearest = nearest.map(|route| format!("; the nearest is {route}")).unwrap_or_default();
    let message = format!("no such route{nearest}");
    close_connection(state.refuse(&head, RefusalReason::UnknownRoute, message).into_response())
        .await
}

/// The kubelet's client for hooks would keep the connection for ever.
async fn close_connection(response: Response) -> impl IntoResponse {
    ([(CONNECTION, "close")], response)
}

type Reply<T> = Result<JsonLine<T>, Rejection>;

async fn require_control(
    State(state): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Result<Response, Rejection> {
    let (head, body) = request.into_parts();
    if !Caller::of(&head).has_control {
        return Err(state.refuse(&head, RefusalReason::Forbidden, ways_in(&state)));
    }
    Ok(next.run(Request::from_parts(head, body)).await)
}

fn ways_in(state: &AppState) -> String {
    let loopback =
        if state.process.no_loopback_control { "" } else { ", or a loopback connection" };
    format!("this route needs control: the socket in --state-dir{loopback}")
}

async fn poststart(call: Call<AppState>) -> Reply<Ack> {
    let Call { state, caller, head, parameters, .. } = &call;
    if !caller.has_control && !has_hook_token(&call) {
        return Err(if head.headers.contains_key(AUTHORIZATION) {
            call.refuse(RefusalReason::BadToken, "the bearer token does not match --hook-token")
        } else {
            let message = format!("{}, or else the --hook-token", ways_in(state));
            call.refuse(RefusalReason::Forbidden, message)
        });
    }
    let (monitor, name) = (call.monitor()?, parameters.name.as_deref());
    if name.is_some_and(|name| !ResetFile::is_valid_name(name)) {
        return Err(call.bad_request("a reset's name is 1 to 64 letters, digits and dashes"));
    }
    // A bad pause must not cost the reset.
    let pause = parameters.pause.as_deref().and_then(|pause| {
        let (reason, why) = match duration::parse_positive(pause) {
            Ok(span) if caller.has_control => return Some(span),
            Ok(_) => (RefusalReason::Forbidden, "the token allows no pause".into()),
            Err(error) => (RefusalReason::BadRequest, error.to_string()),
        };
        let message = format!("the reset stands, but not READYLATCH_PAUSE: {why}");
        state.note_refusal(head, reason, &message);
        None
    });
    let ack = monitor.reset(name, pause).await;
    if let (Some(names), None) = (&parameters.files, caller.address) {
        monitor.attach(names.clone(), call.passed_files(), state.process.detail).await;
    }
    Ok(JsonLine(ack))
}

fn has_hook_token(Call { state, head, .. }: &Call<AppState>) -> bool {
    let offered = head.headers.get(AUTHORIZATION).and_then(|it| str::from_utf8(it.as_bytes()).ok());
    let offered = offered.and_then(|it| it.split_once(' '));
    state.process.hook_token.as_ref().zip(offered).is_some_and(|(token, (scheme, offered))| {
        scheme.eq_ignore_ascii_case("bearer")
            && offered.trim().as_bytes().ct_eq(token.0.as_bytes()).into()
    })
}

async fn hook_failed(call: Call<AppState>) -> Reply<Ack> {
    let how = call.parameters.reason.as_deref().unwrap_or_default();
    Ok(JsonLine(call.monitor()?.note_failed_hook(how).await))
}

async fn prestop(call: Call<AppState>) -> Reply<LivenessFailures> {
    Ok(JsonLine(call.monitor()?.liveness_failures()))
}

/// `/pause` and `/drain`.
async fn begin_override(kind: OverrideKind, call: Call<AppState>) -> Reply<Ack> {
    let (monitor, reason) = (call.monitor()?, call.parameters.reason.as_deref());
    match call.parameters.span.as_deref().map(duration::parse_override) {
        Some(Ok(span)) => (monitor.begin_override(kind, span, reason).await.map(JsonLine))
            .map_err(|error| call.refuse(RefusalReason::NotOurProbe, error)),
        Some(Err(error)) => Err(call.bad_request(format!("for: {error}"))),
        None => Err(call.bad_request("say how long, as in ?for=10m")),
    }
}

async fn resume(call: Call<AppState>) -> Reply<Ack> {
    Ok(JsonLine(call.monitor()?.resume(call.parameters.reason.as_deref()).await))
}

async fn status(call: Call<AppState>) -> Reply<SidecarStatus> {
    let status = call.state.sidecar.status(call.parameters.container.as_deref()).await;
    status.map(JsonLine).map_err(|error| call.refuse(RefusalReason::UnknownContainer, error))
}

async fn begin_exec(call: Call<AppState>) -> Reply<ExecStep> {
    Ok(JsonLine(call.monitor()?.begin_exec(probe_of(&call)?, call.cutoff()?).await))
}

async fn end_exec(call: Call<AppState>) -> Reply<Report> {
    let answer = call.monitor()?.end_exec(probe_of(&call)?, &call.json()?, call.cutoff()?).await;
    Ok(JsonLine(answer.report(Detail::Full)))
}

fn probe_of(call: &Call<AppState>) -> Result<Probe, Rejection> {
    let missing = || call.bad_request("name the probe, as in ?probe=liveness");
    call.parameters.probe.ok_or_else(missing)
}

/// The first file that comes with the call is the pipe, and the others are those of the hook.
async fn resident_join(call: Call<AppState>) -> Reply<Joined> {
    let (id, monitor, mut files) =
        (id_of(&call)?, call.monitor()?, call.passed_files().into_iter());
    let pipe = files.next().ok_or_else(|| call.bad_request("no pipe came with the call"))?;
    let accepted = monitor.resident().join(id, pipe).map_err(|error| call.bad_request(error))?;
    let (address, detail) = (call.state.address, call.state.process.detail);
    if accepted {
        tracing::info!(container = monitor.name(), "the resident has joined");
        let names = call.parameters.files.clone().unwrap_or_default();
        monitor.attach(names, files.collect(), detail).await;
    }
    let standby = monitor.offer_standby(StandbySettings { address, detail });
    Ok(JsonLine(Joined { accepted, standby }))
}

async fn resident_result(call: Call<AppState>) -> Reply<()> {
    let id = id_of(&call)?;
    call.monitor()?.resident().report(id, call.json()?);
    Ok(JsonLine(()))
}

/// A resident's calls are taken only on the control socket, even where loopback has control, because
/// whoever makes them gives the verdicts.
fn id_of(call: &Call<AppState>) -> Result<u64, Rejection> {
    if call.caller.address.is_some() {
        return Err(
            call.refuse(RefusalReason::Forbidden, "this route needs the socket in --state-dir")
        );
    }
    call.parameters.id.ok_or_else(|| call.bad_request("give an ?id="))
}
