//! Who is calling. A caller with *control* may change a gate, and always sees the app's text.
//! That is a caller on the control socket or, unless it is switched off, on loopback.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::{
    HeaderMap,
    header::{AUTHORIZATION, USER_AGENT},
    request::Parts,
};
use subtle::ConstantTimeEq;
use tokio::time::Instant;

use crate::{
    api::{control::RefusalReason, lock, probe::Sender, routes, text},
    config::Access,
    sidecar::monitor::metrics::{CallKind, Metrics},
};

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// `None` on the control socket.
    pub address: Option<IpAddr>,
    pub has_control: bool,
}

impl Caller {
    pub const ON_SOCKET: Self = Self { address: None, has_control: true };

    /// Both ends must be loopback, because a mesh delivers outside traffic *from* loopback.
    pub fn on_port(
        allows_loopback_control: bool,
        peer: SocketAddr,
        local: impl FnOnce() -> io::Result<SocketAddr>,
    ) -> Self {
        // On a dual-stack listener, 127.0.0.1 is ::ffff:127.0.0.1.
        let is_loopback = |end: SocketAddr| end.ip().to_canonical().is_loopback();
        Self {
            address: Some(peer.ip().to_canonical()),
            has_control: allows_loopback_control
                && is_loopback(peer)
                && local().is_ok_and(is_loopback),
        }
    }

    /// The connection has put this among the request's extensions.
    pub fn of(head: &Parts) -> Self {
        head.extensions.get().copied().unwrap_or(Self { address: None, has_control: false })
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.address {
            Some(address) => address.fmt(f),
            None => f.write_str("the control socket"),
        }
    }
}

/// This keeps a load balancer or a monitor from being counted. It is no defence against a liar.
pub fn sender_of(headers: &HeaderMap) -> Sender {
    headers.get(USER_AGENT).map_or(Sender::Other, |agent| Sender::of(agent.as_bytes()))
}

pub fn has_hook_token(access: &Access, headers: &HeaderMap) -> bool {
    let offered = headers
        .get(AUTHORIZATION)
        .and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
    match (&access.hook_token, offered) {
        (Some(token), Some((scheme, offered))) => {
            scheme.eq_ignore_ascii_case("bearer")
                && offered.trim().as_bytes().ct_eq(token.0.as_bytes()).into()
        }
        _ => false,
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    fn has_control(loopback_control: bool, peer: &str, local: &str) -> bool {
        let end = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 7311);
        Caller::on_port(loopback_control, end(peer), || Ok(end(local))).has_control
    }

    #[test]
    fn control_needs_loopback_at_both_ends() {
        assert!(has_control(true, "127.0.0.1", "127.0.0.1"));
        assert!(has_control(true, "::1", "::1"));
        assert!(has_control(true, "::ffff:127.0.0.1", "::ffff:127.0.0.1"));
        assert!(!has_control(true, "127.0.0.6", "10.0.3.7"), "a mesh's inbound traffic");
        assert!(!has_control(true, "::ffff:127.0.0.6", "::ffff:10.0.3.7"));
        assert!(!has_control(true, "10.0.3.8", "127.0.0.1"));
        assert!(!has_control(false, "127.0.0.1", "127.0.0.1"));
    }
}
