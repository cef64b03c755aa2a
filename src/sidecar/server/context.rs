//! What every handler is given, and what it gives back.

use std::{net::SocketAddr, os::fd::OwnedFd, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes},
    extract::{FromRequest, Query, Request},
    http::{HeaderValue, StatusCode, header::CONTENT_TYPE, request::Parts},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    access::{Caller, Refusals},
    repair::Repairer,
    sockets::Descriptors,
};
use crate::{
    api::{
        VERSION,
        control::{Refusal, RefusalReason},
        duration,
        probe::Probe,
        report::Detail,
        routes, text,
    },
    config::Access,
    sidecar::monitor::{ContainerMonitor, Cutoff, Sidecar},
};

/// A caller that is answered at once can ask again at once, so those without control wait this long.
const MIN_WITHIN_WITHOUT_CONTROL: Duration = Duration::from_millis(500);

/// A disk that hangs must not make the sidecar look dead.
const SAVE_WAIT: Duration = Duration::from_millis(250);

pub struct AppState {
    pub sidecar: Sidecar,
    /// Where we listen.
    pub address: SocketAddr,
    pub access: Access,
    pub refusals: Refusals,
    pub scrapes: Arc<Semaphore>,
    pub repairer: Repairer,
}

pub struct RequestContext {
    pub state: Arc<AppState>,
    pub caller: Caller,
    pub head: Parts,
    pub parameters: Parameters,
    pub body: Bytes,
}

/// Every parameter that any route takes.
#[derive(Default, Deserialize)]
pub struct Parameters {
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
    pub fn read_markers(self: &Arc<Self>) {
        // Without a supervisor, nothing else would notice a wiped folder.
        if !self.sidecar.read_markers() {
            self.start_repair();
        }
    }

    pub fn start_repair(self: &Arc<Self>) {
        if !self.repairer.is_busy() {
            tokio::spawn(self.clone().repair());
        }
    }

    /// Puts back whatever is missing from the state folder, and looks for containers that have stopped.
    pub async fn repair(self: Arc<Self>) {
        self.sidecar.notice_stops();
        self.repairer.repair().await;
        self.sidecar.repair_files(SAVE_WAIT).await;
    }

    pub fn refuse(&self, head: &Parts, reason: RefusalReason, message: impl ToString) -> Refusal {
        let message = message.to_string();
        self.refusals.record(head, reason, &message);
        let routes = if reason == RefusalReason::UnknownRoute { &routes::ALL[..] } else { &[] };
        let routes = routes.iter().copied().map(String::from).collect();
        Refusal { error: reason, message, version: VERSION.into(), routes }
    }
}

impl FromRequest<Arc<AppState>> for RequestContext {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, Refusal> {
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
    pub fn refuse(&self, reason: RefusalReason, message: impl ToString) -> Refusal {
        self.state.refuse(&self.head, reason, message)
    }

    pub fn bad_request(&self, message: impl ToString) -> Refusal {
        self.refuse(RefusalReason::BadRequest, message)
    }

    pub fn monitor(&self) -> Result<&Arc<ContainerMonitor>, Refusal> {
        let found = self.state.sidecar.find(self.parameters.container.as_deref());
        found.map_err(|error| self.refuse(RefusalReason::UnknownContainer, error))
    }

    /// The monitor, once it knows what this probe has cost the app's container.
    pub fn monitor_for_probe(&self) -> Result<&Arc<ContainerMonitor>, Refusal> {
        let monitor = self.monitor()?;
        if let Some(micros) = self.parameters.cpu_us.filter(|_| self.caller.has_control) {
            monitor.discount(Duration::from_micros(micros));
        }
        Ok(monitor)
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        serde_json::from_slice(&self.body)
            .map_err(|error| self.bad_request(text::one_line(&error.to_string(), 200)))
    }

    /// The open files that came with the request.
    pub fn passed_files(&self) -> Vec<OwnedFd> {
        self.head.extensions.get().map(Descriptors::take).unwrap_or_default()
    }

    pub fn detail(&self) -> Detail {
        if self.caller.has_control { Detail::Full } else { self.state.access.detail }
    }

    /// `readylatch probe` has to end before the kubelet's timeout, so it says when it needs an
    /// answer by.
    pub fn cutoff(&self) -> Result<Cutoff, Refusal> {
        let Some(within) = &self.parameters.within else { return Ok(Cutoff::Never) };
        let within =
            duration::parse(within).map_err(|e| self.bad_request(format!("within: {e}")))?;
        let floor =
            if self.caller.has_control { Duration::ZERO } else { MIN_WITHIN_WITHOUT_CONTROL };
        Ok(Cutoff::Timeout(Instant::now() + within.max(floor)))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let code = match self.error {
            RefusalReason::Forbidden | RefusalReason::BadToken => StatusCode::FORBIDDEN,
            RefusalReason::UnknownContainer | RefusalReason::UnknownRoute => StatusCode::NOT_FOUND,
            RefusalReason::BadRequest => StatusCode::BAD_REQUEST,
            RefusalReason::NotOurProbe => StatusCode::CONFLICT,
        };
        (code, JsonLine(self)).into_response()
    }
}

/// Like axum's `Json`, but it ends in a newline, for whoever reads it in a terminal.
pub struct JsonLine<T>(pub T);

impl<T: Serialize> IntoResponse for JsonLine<T> {
    fn into_response(self) -> Response {
        let Ok(json) = serde_json::to_string(&self.0) else {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        };
        ([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], Body::from(json + "\n"))
            .into_response()
    }
}
