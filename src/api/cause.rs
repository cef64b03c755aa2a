//! Why a probe did not simply pass. One enum feeds the body, the log and the metric label.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    BadStatus,
    Throttled,
    ConnectionRefused,
    ConnectionReset,
    Unreachable,
    Tls,
    BadResponse,
    Timeout,
    NotServing,
    UnknownService,
    NoHealthService,
    GrpcError,
    BodyMismatch,
    ExecFailed,
    Draining,
    StartupDeadline,
    StartupStalled,
    SidecarError,
    Starting,
    Paused,
    NotConfigured,
}

impl Cause {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BadStatus => "bad_status",
            Self::Throttled => "throttled",
            Self::ConnectionRefused => "connection_refused",
            Self::ConnectionReset => "connection_reset",
            Self::Unreachable => "unreachable",
            Self::Tls => "tls",
            Self::BadResponse => "bad_response",
            Self::Timeout => "timeout",
            Self::NotServing => "not_serving",
            Self::UnknownService => "unknown_service",
            Self::NoHealthService => "no_health_service",
            Self::GrpcError => "grpc_error",
            Self::BodyMismatch => "body_mismatch",
            Self::ExecFailed => "exec_failed",
            Self::Draining => "draining",
            Self::StartupDeadline => "startup_deadline",
            Self::StartupStalled => "startup_stalled",
            Self::SidecarError => "sidecar_error",
            Self::Starting => "starting",
            Self::Paused => "paused",
            Self::NotConfigured => "not_configured",
        }
    }

    /// The kubelet shows only the status code of a failed HTTP probe, so the code carries meaning.
    pub fn failure_code(self, app_status: Option<u16>) -> u16 {
        match self {
            Self::BadStatus | Self::Throttled => {
                app_status.filter(|status| (400..600).contains(status)).unwrap_or(503)
            }
            Self::ConnectionRefused
            | Self::ConnectionReset
            | Self::Unreachable
            | Self::Tls
            | Self::BadResponse => 502,
            Self::Timeout => 504,
            _ => 503,
        }
    }
}
