//! The three probes that a kubelet sends, and the status that each can get.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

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

    pub const fn route(self) -> &'static str {
        match self {
            Self::Startup => "/startupz",
            Self::Readiness => "/readyz",
            Self::Liveness => "/livez",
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
