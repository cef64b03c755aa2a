//! Our answer to a probe.

use gate::{Probe, Status};
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::tags::Tags;

/// Our words and the app's are kept apart, so that `--detail cause` can withhold the app's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reason {
    pub cause: Cause,
    pub fact: String,
    /// The app's own text, already bounded and made safe by [`super::redact::quote`].
    pub quote: Option<String>,
    /// A caller from the network could not have had that text from the app itself.
    pub is_private: bool,
    /// What the app's vitals showed meanwhile.
    pub vitals: Option<Box<str>>,
    /// A guess at what to do; never part of the message.
    pub hint: Option<String>,
    #[serde(default)]
    pub tags: Tags,
}

impl Reason {
    pub fn new(cause: Cause, fact: impl Into<String>) -> Self {
        Self {
            cause,
            fact: fact.into(),
            quote: None,
            is_private: false,
            vitals: None,
            hint: None,
            tags: Tags::default(),
        }
    }

    pub fn quoting(self, quote: Option<String>) -> Self {
        Self { quote, ..self }
    }

    pub fn hinting(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// The app's text, if the caller may see it.
    pub fn quote_for(&self, detail: Detail) -> Option<&str> {
        match detail {
            Detail::Cause => None,
            Detail::Auto if self.is_private => None,
            Detail::Auto | Detail::Full => self.quote.as_deref(),
        }
    }

    pub fn message(&self, detail: Detail) -> String {
        let quote = self.quote_for(detail).into_iter().flat_map(|it| [": ", it]);
        let vitals = self.vitals.iter().flat_map(|vitals| ["; ", vitals]);
        [self.fact.as_str()].into_iter().chain(quote).chain(vitals).collect()
    }
}

/// How much a caller is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// Include what the app said, if the caller could have asked the app itself
    Auto,
    /// Include what the app said
    Full,
    /// Keep the app's text from callers who lack control
    Cause,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub status: Status,
    pub probe: Probe,
    pub container: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    pub latched: bool,
    pub generation: u64,
    pub checks: Vec<CheckReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckReport {
    pub name: String,
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    pub attempts: u32,
    pub duration_ms: u64,
}

/// Why a probe did not simply pass. One enum feeds the body, the log and the metric label.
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
    PeersFailing,
    Observing,
    ResidentLost,
    LivenessFailing,
}

impl Cause {
    /// Those of a liveness probe that passes although the app's checks have failed, or can't be run.
    pub const SPARED: [Self; 6] = [
        Self::DependencyDown,
        Self::Recovering,
        Self::Busy,
        Self::PeersFailing,
        Self::Observing,
        Self::ResidentLost,
    ];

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
