//! Why a probe did not simply pass. One enum feeds the body, the log and the metric label.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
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
    Stale,
    Draining,
    StartupDeadline,
    StartupStalled,
    SidecarError,
    Starting,
    Paused,
    NotConfigured,
    DependencyDown,
    Recovering,
    Busy,
    Observing,
    ResidentLost,
    LivenessFailing,
}

impl Cause {
    /// Those of a liveness probe that passes although the app's checks have failed, or can't be run.
    pub const SPARED: [Self; 5] =
        [Self::DependencyDown, Self::Recovering, Self::Busy, Self::Observing, Self::ResidentLost];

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
