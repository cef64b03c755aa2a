//! Logs and counts the calls that we don't carry out. The kubelet ignores an httpGet hook's status
//! (`runHTTPHandler` in pkg/kubelet/lifecycle/handlers.go), so these are the only signs of a hook
//! that does nothing.

use std::{sync::Mutex, time::Duration};

use axum::http::{header::USER_AGENT, request::Parts};
use model::{RefusalReason, routes, text};
use runtime::{lock, server::Caller};
use tokio::time::Instant;

use crate::monitor::metrics::{CallKind, Metrics};

/// Anyone can be refused, so the lines are rate-limited, and hooks have a limit of their own.
const LINES_A_MINUTE: u32 = 20;

/// When the present minute began, and the refusals in it.
type Tally = Mutex<Option<(Instant, u32)>>;

#[derive(Default)]
pub(crate) struct Refusals {
    of_hooks: Tally,
    of_others: Tally,
}

impl Refusals {
    pub(super) fn record(
        &self,
        metrics: &Metrics,
        head: &Parts,
        reason: RefusalReason,
        message: &str,
    ) {
        let call = call_kind(head);
        metrics.count_refusal(call, reason);
        let mut tally = lock(if call == CallKind::Hook { &self.of_hooks } else { &self.of_others });
        tally.take_if(|(since, _)| since.elapsed() >= Duration::from_secs(60));
        let (_, count) = tally.get_or_insert((Instant::now(), 0));
        *count = count.saturating_add(1);
        let more = match *count {
            ..LINES_A_MINUTE => "",
            LINES_A_MINUTE => " (further refusals this minute are only counted)",
            _ => return,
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
        routes::HOOK_FAILED | routes::RESIDENT | routes::RESIDENT_RESULT => CallKind::Control,
        _ => CallKind::Other,
    }
}
