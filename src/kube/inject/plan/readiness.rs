//! The readiness probe that a container gets if it has only a liveness probe.
//!
//! Such a container is Ready for as long as it runs, so only its restart keeps a dead release from
//! rolling out. We may spare it that restart, and our probe then makes it unready instead.

use serde_json::{Value, json};

use super::{probe::Timing, settings::Style};

/// Without a readiness probe, the container would be Ready as soon as it started.
const PERIOD_SECONDS: u64 = 2;
/// The gate answers at once. This is for a frozen serving process, until it has been replaced.
const TIMEOUT_SECONDS: u64 = 4;

/// The probe, with no handler yet. The gate counts the failures, so the kubelet need not.
pub fn probe(style: Style, liveness: &Timing) -> Value {
    // An exec probe costs the node too much to run more often than the app's own.
    let period = if style == Style::Exec { liveness.period } else { 0 }.max(PERIOD_SECONDS);
    json!({"periodSeconds": period, "timeoutSeconds": TIMEOUT_SECONDS, "failureThreshold": 1})
}
