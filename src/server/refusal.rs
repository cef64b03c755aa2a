//! Calls that we don't carry out. The kubelet ignores a hook's status, so the log and the counter
//! are the only signs of a hook that does nothing.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    http::{Method, StatusCode, header::USER_AGENT, request::Parts},
    response::Response,
};
use tokio::time::Instant;

use super::{access::Caller, routes::json};
use crate::{
    api::{
        VERSION,
        control::{Refusal, RefusalReason},
        routes, text,
    },
    sidecar::{
        lock,
        metrics::{CallKind, Metrics},
    },
};

/// Anyone can be refused, so the lines are rate-limited, and hooks have a limit of their own.
const LINES_A_MINUTE: u32 = 20;

pub struct Refusals {
    metrics: Arc<Metrics>,
    hook_limit: Mutex<LogRateLimit>,
    other_limit: Mutex<LogRateLimit>,
}

struct LogRateLimit {
    since: Instant,
    used: u32,
}

/// Who asked for what. The query is left out, since it may hold a token.
#[derive(Clone)]
pub struct Origin {
    pub caller: Caller,
    call: CallKind,
    method: Method,
    uri: axum::http::Uri,
}

impl Origin {
    pub fn of(head: &Parts) -> Self {
        let is_from_hook = head
            .headers
            .get(USER_AGENT)
            .is_some_and(|agent| agent.as_bytes().starts_with(b"kube-lifecycle/"));
        let call = match head.uri.path() {
            routes::POSTSTART => CallKind::Hook,
            _ if is_from_hook => CallKind::Hook,
            routes::PAUSE
            | routes::DRAIN
            | routes::RESUME
            | routes::STATUS
            | routes::EXEC_BEGIN
            | routes::EXEC_END => CallKind::Control,
            _ => CallKind::Other,
        };
        let caller =
            head.extensions.get().copied().unwrap_or(Caller { address: None, has_control: false });
        Self { caller, call, method: head.method.clone(), uri: head.uri.clone() }
    }
}

impl Refusals {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let rate_limit = || Mutex::new(LogRateLimit { since: Instant::now(), used: 0 });
        Self { metrics, hook_limit: rate_limit(), other_limit: rate_limit() }
    }

    pub fn refuse(
        &self,
        origin: &Origin,
        reason: RefusalReason,
        message: impl ToString,
    ) -> Response {
        let message = message.to_string();
        self.record(origin, reason, &message);
        let code = match reason {
            RefusalReason::Forbidden | RefusalReason::BadToken => StatusCode::FORBIDDEN,
            RefusalReason::UnknownContainer | RefusalReason::UnknownRoute => StatusCode::NOT_FOUND,
            RefusalReason::BadRequest => StatusCode::BAD_REQUEST,
        };
        let routes = routes::ALL
            .into_iter()
            .filter(|_| reason == RefusalReason::UnknownRoute)
            .map(String::from)
            .collect();
        json(code, &Refusal { error: reason, message, version: VERSION.into(), routes })
    }

    pub fn record(&self, origin: &Origin, reason: RefusalReason, message: &str) {
        self.metrics.count_refusal(origin.call, reason);
        let mut rate_limit =
            lock(if origin.call == CallKind::Hook { &self.hook_limit } else { &self.other_limit });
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
        let request = text::one_line(&format!("{} {}", origin.method, origin.uri.path()), 80);
        let (from, reason) = (origin.caller, reason.into_str());
        if origin.call == CallKind::Hook {
            tracing::error!(%from, reason, "refused a postStart call, {request}: {message}{more}");
        } else {
            tracing::warn!(%from, reason, "refused {request}: {message}{more}");
        }
    }
}
