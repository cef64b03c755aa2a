//! What every handler is given: who is calling, and for which container.
//!
//! A caller with *control* may change a gate, and always sees the app's text. That is a caller on the
//! control socket or, unless it is switched off, on loopback.

use std::{
    net::SocketAddr,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    extract::{FromRequest, Query, Request},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
        request::Parts,
    },
    response::{IntoResponse, Response},
};
use model::{
    Detail, Probe, Refusal, RefusalReason, Sender, VERSION, config::Process, duration, routes, text,
};
use runtime::{lock, server::Caller, sockets::Descriptors};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use subtle::ConstantTimeEq;
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    monitor::{
        ContainerMonitor, Cutoff, Sidecar,
        metrics::{CallKind, Metrics},
    },
    recovery::repair::Repairer,
};

/// A caller that is answered at once can ask again at once, so those without control wait this long.
const MIN_WITHIN_WITHOUT_CONTROL: Duration = Duration::from_millis(500);

/// A disk that hangs must not make the sidecar look dead.
const SAVE_WAIT: Duration = Duration::from_millis(250);

pub(crate) struct AppState {
    pub sidecar: Sidecar,
    /// Where we listen.
    pub address: SocketAddr,
    pub process: Process,
    pub refusals: Refusals,
    pub scrapes: Arc<Semaphore>,
    pub repairer: Repairer,
}

pub(crate) struct RequestContext {
    pub state: Arc<AppState>,
    pub caller: Caller,
    pub head: Parts,
    pub parameters: Parameters,
    pub body: Bytes,
}

/// Every parameter that any route takes.
#[derive(Default, Deserialize)]
pub(crate) struct Parameters {
    pub container: Option<String>,
    pub verbose: Option<String>,
    pub within: Option<String>,
    #[serde(rename = "for")]
    pub span: Option<String>,
    pub reason: Option<String>,
    pub name: Option<String>,
    pub pause: Option<String>,
    pub probe: Option<Probe>,
    pub files: Option<String>,
    /// Of a resident, or of a command that it has run.
    pub id: Option<u64>,
    /// The CPU time that `readylatch probe` has used since its last call.
    pub cpu_us: Option<u64>,
}

impl AppState {
    /// A hook may have left a reset in the state folder, which has to count before any answer.
    pub(crate) fn read_markers(self: &Arc<Self>) {
        // Without a supervisor, nothing else would notice a wiped folder.
        if !self.sidecar.read_markers() {
            self.start_repair();
        }
    }

    pub(crate) fn start_repair(self: &Arc<Self>) {
        if !self.repairer.is_busy() {
            tokio::spawn(self.clone().repair());
        }
    }

    /// Puts back whatever is missing from the state folder, and looks for containers that have stopped.
    pub(crate) async fn repair(self: Arc<Self>) {
        self.sidecar.notice_stops();
        self.repairer.repair().await;
        self.sidecar.repair_files(SAVE_WAIT).await;
    }

    pub(crate) fn refuse(
        &self,
        head: &Parts,
        reason: RefusalReason,
        message: impl ToString,
    ) -> Rejection {
        let message = message.to_string();
        self.refusals.record(head, reason, &message);
        let routes = if reason == RefusalReason::UnknownRoute { routes::ALL } else { &[] };
        let routes = routes.iter().copied().map(String::from).collect();
        Rejection(Refusal { error: reason, message, version: VERSION.into(), routes })
    }
}

impl FromRequest<Arc<AppState>> for RequestContext {
    type Rejection = Rejection;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, Rejection> {
        state.read_markers();
        let (head, body) = request.into_parts();
        let bad =
            |why: String| state.refuse(&head, RefusalReason::BadRequest, text::one_line(&why, 200));
        let Query(parameters) = Query::try_from_uri(&head.uri).map_err(|e| bad(e.body_text()))?;
        // The connection's layers have already bounded the body and read it.
        let body = axum::body::to_bytes(body, usize::MAX).await.map_err(|e| bad(e.to_string()))?;
        Ok(Self { state: state.clone(), caller: Caller::of(&head), head, parameters, body })
    }
}

impl RequestContext {
    pub(crate) fn refuse(&self, reason: RefusalReason, message: impl ToString) -> Rejection {
        self.state.refuse(&self.head, reason, message)
    }

    pub(crate) fn bad_request(&self, message: impl ToString) -> Rejection {
        self.refuse(RefusalReason::BadRequest, message)
    }

    pub(crate) fn monitor(&self) -> Result<&Arc<ContainerMonitor>, Rejection> {
        let found = self.state.sidecar.find(self.parameters.container.as_deref());
        found.map_err(|error| self.refuse(RefusalReason::UnknownContainer, error))
    }

    /// The monitor, once it knows what this probe has cost the app's container.
    pub(crate) fn monitor_for_probe(&self) -> Result<&Arc<ContainerMonitor>, Rejection> {
        let monitor = self.monitor()?;
        if let Some(micros) = self.parameters.cpu_us.filter(|_| self.caller.has_control) {
            let cpu = Duration::from_micros(micros);
            monitor.with_state(|state, _| {
                state.app_files.meter.iter_mut().for_each(|it| it.discount(cpu))
            });
        }
        Ok(monitor)
    }

    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T, Rejection> {
        serde_json::from_slice(&self.body)
            .map_err(|error| self.bad_request(text::one_line(&error.to_string(), 200)))
    }

    /// The open files that came with the request.
    pub(crate) fn passed_files(&self) -> Vec<OwnedFd> {
        self.head.extensions.get().map(Descriptors::take).unwrap_or_default()
    }

    pub(crate) fn detail(&self) -> Detail {
        if self.caller.has_control { Detail::Full } else { self.state.process.detail }
    }

    /// `readylatch probe` has to end before the kubelet's timeout, so it says when it needs an
    /// answer by.
    pub(crate) fn cutoff(&self) -> Result<Cutoff, Rejection> {
        let Some(within) = &self.parameters.within else { return Ok(Cutoff::Never) };
        let within =
            duration::parse(within).map_err(|e| self.bad_request(format!("within: {e}")))?;
        let floor =
            if self.caller.has_control { Duration::ZERO } else { MIN_WITHIN_WITHOUT_CONTROL };
        Ok(Cutoff::Timeout(Instant::now() + within.max(floor)))
    }
}

/// A [`Refusal`] as an HTTP response.
pub(crate) struct Rejection(pub Refusal);

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let code = match self.0.error {
            RefusalReason::Forbidden | RefusalReason::BadToken => StatusCode::FORBIDDEN,
            RefusalReason::UnknownContainer | RefusalReason::UnknownRoute => StatusCode::NOT_FOUND,
            RefusalReason::BadRequest => StatusCode::BAD_REQUEST,
            RefusalReason::NotOurProbe => StatusCode::CONFLICT,
        };
        (code, JsonLine(self.0)).into_response()
    }
}

/// Like axum's `Json`, but it ends in a newline, for whoever reads it in a terminal.
pub(crate) struct JsonLine<T>(pub T);

impl<T: Serialize> IntoResponse for JsonLine<T> {
    fn into_response(self) -> Response {
        let Ok(json) = serde_json::to_string(&self.0) else {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        };
        ([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], Body::from(json + "\n"))
            .into_response()
    }
}

/// This keeps a load balancer or a monitor from being counted. It is no defence against a liar.
pub(crate) fn sender_of(headers: &HeaderMap) -> Sender {
    headers.get(USER_AGENT).map_or(Sender::Other, |agent| Sender::of(agent.as_bytes()))
}

pub(crate) fn has_hook_token(process: &Process, headers: &HeaderMap) -> bool {
    let offered = headers
        .get(AUTHORIZATION)
        .and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
    match (&process.hook_token, offered) {
        (Some(token), Some((scheme, offered))) => {
            scheme.eq_ignore_ascii_case("bearer")
                && offered.trim().as_bytes().ct_eq(token.0.as_bytes()).into()
        }
        _ => false,
    }
}

/// Anyone can be refused, so the lines are rate-limited, and hooks have a limit of their own.
const LINES_A_MINUTE: u32 = 20;

/// Logs and counts the calls that we don't carry out. The kubelet ignores an httpGet hook's status
/// (`runHTTPHandler` in pkg/kubelet/lifecycle/handlers.go), so these are the only signs of a hook
/// that does nothing.
pub(crate) struct Refusals {
    metrics: Arc<Metrics>,
    hook_limit: Mutex<LogRateLimit>,
    other_limit: Mutex<LogRateLimit>,
}

struct LogRateLimit {
    since: Instant,
    used: u32,
}

impl Refusals {
    pub(crate) fn new(metrics: Arc<Metrics>) -> Self {
        let rate_limit = || Mutex::new(LogRateLimit { since: Instant::now(), used: 0 });
        Self { metrics, hook_limit: rate_limit(), other_limit: rate_limit() }
    }

    pub(crate) fn record(&self, head: &Parts, reason: RefusalReason, message: &str) {
        let call = call_kind(head);
        self.metrics.count_refusal(call, reason);
        let mut rate_limit =
            lock(if call == CallKind::Hook { &self.hook_limit } else { &self.other_limit });
        if rate_limit.since.elapsed() >= Duration::from_secs(60) {
            *rate_limit = LogRateLimit { since: Instant::now(), used: 0 };
        }
        rate_limit.used = rate_limit.used.saturating_add(1);
        if rate_limit.used > LINES_A_MINUTE {
            return;
        }
        let more = if rate_limit.used == LINES_A_MINUTE {
            " (further refusals this minute are only counted)"
        } else {
            ""
        };
        // The query is left out, since it may hold a token.
        let request = text::one_line(&format!("{} {}", head.method, head.uri.path()), 80);
        let (from, reason) = (Caller::of(head), reason.into_str());
        if call == CallKind::Hook {
            tracing::error!(%from, reason, "refused a postStart call, {request}: {message}{more}");
        } else {
            tracing::warn!(%from, reason, "refused {request}: {message}{more}");
        }
    }
}

fn call_kind(head: &Parts) -> CallKind {
    use routes::{DRAIN, EXEC_BEGIN, EXEC_END, PAUSE, POSTSTART, PRESTOP, RESUME, STATUS};
    let agent = head.headers.get(USER_AGENT);
    match head.uri.path() {
        POSTSTART => CallKind::Hook,
        _ if agent.is_some_and(|agent| agent.as_bytes().starts_with(b"kube-lifecycle/")) => {
            CallKind::Hook
        }
        PAUSE | DRAIN | RESUME | PRESTOP | STATUS | EXEC_BEGIN | EXEC_END => CallKind::Control,
        routes::RESIDENT | routes::RESIDENT_RESULT => CallKind::Control,
        _ => CallKind::Other,
    }
}
