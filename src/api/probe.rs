//! The three probes that a kubelet sends, and our answer to one.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::{routes, tags::Tags};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Probe {
    Startup,
    Readiness,
    Liveness,
}

/// Who has sent a probe. Only the kubelet's failures lead to a restart, so no others are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sender {
    /// By an httpGet or grpc probe.
    Kubelet,
    /// The kubelet, by way of `readylatch probe`.
    ExecProbe,
    Other,
}

impl Sender {
    /// Our own calls have this User-Agent.
    pub const OUR_AGENT: &str = "readylatch";

    /// Istio's agent passes on the kubelet's User-Agent over HTTP, but sends its own over gRPC.
    pub fn of(user_agent: &[u8]) -> Self {
        match user_agent.split(|byte| *byte == b'/').next() {
            Some(b"kube-probe" | b"istio-probe") => Self::Kubelet,
            Some(name) if name == Self::OUR_AGENT.as_bytes() => Self::ExecProbe,
            _ => Self::Other,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a probe; use live, ready or startup")]
pub struct UnknownProbe(String);

impl Probe {
    pub const ALL: [Self; 3] = [Self::Startup, Self::Readiness, Self::Liveness];

    /// The name on the command line.
    pub fn word(self) -> &'static str {
        match self {
            Self::Startup => "startup",
            Self::Readiness => "ready",
            Self::Liveness => "live",
        }
    }

    pub fn from_word(word: &str) -> Result<Self, UnknownProbe> {
        Self::ALL
            .into_iter()
            .find(|probe| probe.word() == word || probe.into_str() == word)
            .ok_or_else(|| UnknownProbe(word.into()))
    }

    pub fn route(self) -> &'static str {
        match self {
            Self::Startup => routes::STARTUPZ,
            Self::Readiness => routes::READYZ,
            Self::Liveness => routes::LIVEZ,
        }
    }

    /// The name of the gRPC health service: the route without its slash.
    pub fn service(self) -> &'static str {
        self.route().trim_start_matches('/')
    }
}

/// One value for each probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PerProbe<T> {
    pub startup: T,
    pub readiness: T,
    pub liveness: T,
}

impl<T> PerProbe<T> {
    pub fn from_fn(mut make: impl FnMut(Probe) -> T) -> Self {
        Self {
            startup: make(Probe::Startup),
            readiness: make(Probe::Readiness),
            liveness: make(Probe::Liveness),
        }
    }
}

impl<T> Index<Probe> for PerProbe<T> {
    type Output = T;

    fn index(&self, probe: Probe) -> &T {
        match probe {
            Probe::Startup => &self.startup,
            Probe::Readiness => &self.readiness,
            Probe::Liveness => &self.liveness,
        }
    }
}

impl<T> IndexMut<Probe> for PerProbe<T> {
    fn index_mut(&mut self, probe: Probe) -> &mut T {
        match probe {
            Probe::Startup => &mut self.startup,
            Probe::Readiness => &mut self.readiness,
            Probe::Liveness => &mut self.liveness,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Status {
    Pass,
    /// Passes, although the app was not found healthy.
    Warn,
    Fail,
}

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
