//! Logs and counts the calls that we don't carry out. The kubelet ignores an httpGet hook's status
//! (`runHTTPHandler` in pkg/kubelet/lifecycle/handlers.go), so these are the only signs of a hook
//! that does nothing.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::{header::USER_AGENT, request::Parts};
use tokio::time::Instant;

use super::access::Caller;
use crate::{
    api::{control::RefusalReason, routes, text},
    sidecar::monitor::{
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

impl Refusals {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let rate_limit = || Mutex::new(LogRateLimit { since: Instant::now(), used: 0 });
        Self { metrics, hook_limit: rate_limit(), other_limit: rate_limit() }
    }

    pub fn record(&self, head: &Parts, reason: RefusalReason, message: &str) {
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
