//! The table of routes, and their handlers.

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::{Request, State},
    http::{
        HeaderValue, StatusCode,
        header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS},
        request::Parts,
    },
    middleware::{Next, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{any, get, post},
};
use futures_util::future::OptionFuture;
use gate::OverrideKind;
use model::{
    Ack, Detail, ExecStep, Joined, LivenessFailures, Probe, RefusalReason, Report, Sender,
    SidecarStatus, StandbySettings, Status, duration, routes, text,
};
use runtime::server::{Caller, HangUp};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    context::{AppState, JsonLine, Rejection, RequestContext, has_hook_token, sender_of},
    grpc,
};
use crate::{monitor::Answer, state::saved::ResetFile};

pub(crate) fn router(state: Arc<AppState>) -> Router {
    let probe = |probe| get(move |context| answer_probe(probe, context));
    let control = Router::new()
        .route(routes::PAUSE, post(|context| begin_override(OverrideKind::Pause, context)))
        .route(routes::DRAIN, post(|context| begin_override(OverrideKind::Drain, context)))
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
    Router::new()
        .route(routes::LIVEZ, probe(Probe::Liveness))
        .route(routes::HEALTHZ, probe(Probe::Liveness))
        .route(routes::READYZ, probe(Probe::Readiness))
        .route(routes::STARTUPZ, probe(Probe::Startup))
        .route(routes::PING, get(ping))
        .route(routes::METRICS, get(metrics))
        .route(routes::POSTSTART, poststart)
        .route(grpc::ROUTE, any(grpc::answer))
        .merge(control)
        .fallback(unknown_route)
        .with_state(state)
}

async fn ping(State(state): State<Arc<AppState>>) -> &'static str {
    state.sidecar.read_markers();
    state.repair().await;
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
    state.read_markers();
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

async fn answer_probe(probe: Probe, context: RequestContext) -> Result<Response, Rejection> {
    let monitor = context.monitor_for_probe()?;
    let (sender, cutoff) = (sender_of(&context.head.headers), context.cutoff()?);
    let hang_up = context.head.extensions.get::<Option<HangUp>>().and_then(Option::as_ref);
    let gives_up =
        OptionFuture::from(hang_up.filter(|_| sender == Sender::Kubelet).map(HangUp::happened));
    // Work that is dropped is finished in the background, where a patient check times out.
    let answer = tokio::select! {
        biased;
        answer = monitor.probe(probe, sender, cutoff) => answer,
        Some(()) = gives_up => return Ok(StatusCode::REQUEST_TIMEOUT.into_response()),
    };
    Ok(probe_response(&answer, context.detail(), context.parameters.verbose.is_some()))
}

pub(crate) fn probe_response(answer: &Answer, detail: Detail, is_verbose: bool) -> Response {
    let report = answer.report(detail);
    let code = StatusCode::from_u16(answer.http_code()).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let mut response = match is_verbose {
        true => (code, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], verbose(&report)).into_response(),
        false => (code, JsonLine(report)).into_response(),
    };
    if let Some(Ok(value)) = answer.retry_after().map(HeaderValue::from_str) {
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

type Reply<T> = Result<JsonLine<T>, Rejection>;

pub(crate) async fn require_control(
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

pub(crate) async fn poststart(context: RequestContext) -> Reply<Ack> {
    let RequestContext { state, caller, head, parameters, .. } = &context;
    if !caller.has_control && !has_hook_token(&state.process, &head.headers) {
        return Err(if head.headers.contains_key(AUTHORIZATION) {
            context.refuse(RefusalReason::BadToken, "the bearer token does not match --hook-token")
        } else {
            let message = format!("{}, or else the --hook-token", ways_in(state));
            context.refuse(RefusalReason::Forbidden, message)
        });
    }
    let (monitor, name) = (context.monitor()?, parameters.name.as_deref());
    if name.is_some_and(|name| !ResetFile::is_valid_name(name)) {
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
        monitor.attach(names.clone(), context.passed_files(), state.process.detail).await;
    }
    Ok(JsonLine(ack))
}

pub(crate) async fn hook_failed(context: RequestContext) -> Reply<Ack> {
    let how = context.parameters.reason.as_deref().unwrap_or_default();
    Ok(JsonLine(context.monitor()?.note_failed_hook(how).await))
}

pub(crate) async fn prestop(context: RequestContext) -> Reply<LivenessFailures> {
    Ok(JsonLine(context.monitor()?.liveness_failures()))
}

/// `/pause` and `/drain`.
pub(crate) async fn begin_override(kind: OverrideKind, context: RequestContext) -> Reply<Ack> {
    let (monitor, reason) = (context.monitor()?, context.parameters.reason.as_deref());
    match context.parameters.span.as_deref().map(duration::parse_override) {
        Some(Ok(span)) => (monitor.begin_override(kind, span, reason).await.map(JsonLine))
            .map_err(|error| context.refuse(RefusalReason::NotOurProbe, error)),
        Some(Err(error)) => Err(context.bad_request(format!("for: {error}"))),
        None => Err(context.bad_request("say how long, as in ?for=10m")),
    }
}

pub(crate) async fn resume(context: RequestContext) -> Reply<Ack> {
    Ok(JsonLine(context.monitor()?.resume(context.parameters.reason.as_deref()).await))
}

pub(crate) async fn status(context: RequestContext) -> Reply<SidecarStatus> {
    let status = context.state.sidecar.status(context.parameters.container.as_deref()).await;
    status.map(JsonLine).map_err(|error| context.refuse(RefusalReason::UnknownContainer, error))
}

pub(crate) async fn begin_exec(context: RequestContext) -> Reply<ExecStep> {
    Ok(JsonLine(
        context.monitor_for_probe()?.begin_exec(probe_of(&context)?, context.cutoff()?).await,
    ))
}

pub(crate) async fn end_exec(context: RequestContext) -> Reply<Report> {
    let (monitor, probe) = (context.monitor_for_probe()?, probe_of(&context)?);
    Ok(JsonLine(
        monitor.end_exec(probe, &context.json()?, context.cutoff()?).await.report(Detail::Full),
    ))
}

fn probe_of(context: &RequestContext) -> Result<Probe, Rejection> {
    let missing = || context.bad_request("name the probe, as in ?probe=liveness");
    context.parameters.probe.ok_or_else(missing)
}

/// The first file that comes with the call is the pipe, and the others are those of the hook.
async fn resident_join(context: RequestContext) -> Result<JsonLine<Joined>, Rejection> {
    let (id, monitor, mut files) =
        (id_of(&context)?, context.monitor()?, context.passed_files().into_iter());
    let pipe = files.next().ok_or_else(|| context.bad_request("no pipe came with the call"))?;
    let accepted = monitor.resident().join(id, pipe).map_err(|error| context.bad_request(error))?;
    if accepted {
        tracing::info!(container = monitor.name(), "the resident has joined");
        monitor
            .attach(
                context.parameters.files.clone().unwrap_or_default(),
                files.collect(),
                context.state.process.detail,
            )
            .await;
    }
    let settings =
        StandbySettings { address: context.state.address, detail: context.state.process.detail };
    Ok(JsonLine(Joined { accepted, standby: monitor.offer_standby(settings) }))
}

async fn resident_result(context: RequestContext) -> Result<JsonLine<()>, Rejection> {
    let (id, monitor) = (id_of(&context)?, context.monitor_for_probe()?);
    monitor.resident().report(id, context.json()?);
    Ok(JsonLine(()))
}

/// A resident's calls are taken only on the control socket, even where loopback has control, because
/// whoever makes them gives the verdicts.
fn id_of(context: &RequestContext) -> Result<u64, Rejection> {
    if context.caller.address.is_some() {
        return Err(
            context.refuse(RefusalReason::Forbidden, "this route needs the socket in --state-dir")
        );
    }
    context.parameters.id.ok_or_else(|| context.bad_request("give an ?id="))
}
