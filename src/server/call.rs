//! What every handler is given: who is calling, and with which parameters.
//!
//! A caller with *control* may change a gate, and always sees the app's text. That is a caller on the
//! control socket or, unless it is switched off, on loopback.

use std::sync::Arc;

use axum::{
    body::Bytes,
    extract::{FromRequest, Query, Request},
    http::{
        StatusCode,
        header::{CONTENT_TYPE, USER_AGENT},
        request::Parts,
    },
    response::{IntoResponse, Response},
};
use model::{Detail, Probe, Refusal, RefusalReason, Sender, VERSION, routes, text};
use runtime::server::Caller;
use serde::{Deserialize, Serialize};

use crate::monitor::Answer;

/// What gives the verdicts: the sidecar, or a standby.
pub(crate) trait Backend: Sized + Send + Sync + 'static {
    /// The answer is `None` if a fault of ours has left none.
    fn probe(
        call: &Call<Self>,
        container: Option<&str>,
        probe: Probe,
    ) -> impl Future<Output = Result<Option<Answer>, Rejection>> + Send;

    /// How much a caller without control is told.
    fn detail(&self) -> Detail;

    fn before_call(self: &Arc<Self>) {}

    fn note_refusal(&self, _: &Parts, _: RefusalReason, _message: &str) {}

    fn refuse(&self, head: &Parts, reason: RefusalReason, message: impl ToString) -> Rejection {
        let message = message.to_string();
        self.note_refusal(head, reason, &message);
        let routes = if reason == RefusalReason::UnknownRoute { routes::ALL } else { &[] };
        let routes = routes.iter().copied().map(String::from).collect();
        Rejection(Refusal { error: reason, message, version: VERSION.into(), routes })
    }
}

pub(crate) struct Call<B> {
    pub state: Arc<B>,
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

impl<B: Backend> FromRequest<Arc<B>> for Call<B> {
    type Rejection = Rejection;

    async fn from_request(request: Request, state: &Arc<B>) -> Result<Self, Rejection> {
        state.before_call();
        let (head, body) = request.into_parts();
        let bad =
            |why: String| state.refuse(&head, RefusalReason::BadRequest, text::one_line(&why, 200));
        let Query(parameters) = Query::try_from_uri(&head.uri).map_err(|e| bad(e.body_text()))?;
        // The connection's layers have already bounded the body and read it.
        let body = axum::body::to_bytes(body, usize::MAX).await.map_err(|e| bad(e.to_string()))?;
        Ok(Self { state: state.clone(), caller: Caller::of(&head), head, parameters, body })
    }
}

impl<B: Backend> Call<B> {
    pub(crate) fn refuse(&self, reason: RefusalReason, message: impl ToString) -> Rejection {
        self.state.refuse(&self.head, reason, message)
    }

    pub(crate) fn bad_request(&self, message: impl ToString) -> Rejection {
        self.refuse(RefusalReason::BadRequest, message)
    }

    pub(crate) fn detail(&self) -> Detail {
        if self.caller.has_control { Detail::Full } else { self.state.detail() }
    }

    /// This keeps a load balancer or a monitor from being counted. It is no defence against a liar.
    pub(crate) fn sender(&self) -> Sender {
        self.head
            .headers
            .get(USER_AGENT)
            .map_or(Sender::Other, |agent| Sender::of(agent.as_bytes()))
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
        ([(CONTENT_TYPE, "application/json")], json + "\n").into_response()
    }
}
