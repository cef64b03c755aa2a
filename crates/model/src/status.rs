//! The body of `/status`. Each time is given relative to now, which a jump of the wall clock can't
//! bend, and again as a [`Timestamp`].

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{
    duration::rough_ms,
    ending::{Ending, Observed},
    peers::Verdict,
    probe::{Cause, CheckReport},
};
use crate::{Probe, Status};

/// RFC 3339, by the wall clock as it is set now.
pub type Timestamp = String;

#[derive(Debug, Serialize, Deserialize)]
pub struct SidecarStatus {
    pub version: String,
    pub now: Timestamp,
    pub containers: Vec<ContainerStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ContainerStatus {
    pub name: String,
    pub phase: Phase,
    pub phase_for_ms: u64,
    /// `None` if only the kubelet has told us of the phase, and not since when.
    pub phase_since: Option<Timestamp>,
    /// Why the container is down, or else why it was last restarted.
    pub ending: Option<Ending>,
    /// Why the kubelet has not started it, such as `CrashLoopBackOff`. Only a caller outside the pod knows.
    pub waiting_reason: Option<String>,
    pub generation: u64,
    pub latched: bool,
    pub liveness_enforced: bool,
    pub hold: Option<HoldStatus>,
    /// What the controller last said, while the container has not got over that failure of liveness.
    pub peers: Option<Verdict>,
    /// With `latch-on live`, the times that are named `ready` are those of the first liveness pass.
    pub latches_on_live: bool,
    pub pause: Option<OverrideStatus>,
    pub drain: Option<OverrideStatus>,
    pub progress: Option<ProgressStatus>,
    /// `None` unless this run's hook has passed its cgroup to this very sidecar process.
    pub vitals: Option<Vitals>,
    /// `None` if none of its checks is a command, and no resident has ever joined.
    pub resident_connected: Option<bool>,
    /// What is wrong with our own view of the app, such as a check that gives no result.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The limits and holds that are in force, by the names of their settings.
    #[serde(default)]
    pub settings: IndexMap<String, String>,
    /// The probes that the container lacks, or that do not ask the sidecar.
    #[serde(default)]
    pub probes_not_redirected: Vec<Probe>,
    pub probes: Vec<ProbeStatus>,
    /// Oldest first; the last is the current one.
    pub boots: Vec<Boot>,
    /// Oldest first.
    pub timeline: Vec<Change>,
}

impl ContainerStatus {
    /// When the container was last restarted, and why.
    pub fn last_restart(&self) -> Option<String> {
        let (current, ending) = (self.boots.last()?, self.ending.as_ref()?);
        Some(format!("restarted {} ago: {}", rough_ms(current.started_ago_ms), ending.message))
    }

    /// What has become of the canary, unless the reason for the hold says so already.
    pub fn peers_summary(&self) -> Option<String> {
        let verdict = self.peers.as_ref().filter(|it| it.canary.is_some() && !it.is_held)?;
        Some(format!("at its last failure it was not held: {verdict}"))
    }

    pub fn settings_line(&self) -> Option<String> {
        let pairs =
            Vec::from_iter(self.settings.iter().map(|(name, value)| format!("{name}={value}")));
        (!pairs.is_empty()).then(|| pairs.join(" "))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    /// The container is not running.
    Down,
    Starting,
    Ready,
    Unready,
    /// Liveness fails, so the kubelet is about to restart the container.
    Failing,
    Paused,
    Draining,
}

/// What keeps liveness from failing now.
#[derive(Debug, Serialize, Deserialize)]
pub struct HoldStatus {
    /// `starting`, `paused`, `dependency_down`, `recovering`, `busy`, `peers_failing`, `resident_lost` or
    /// `observing`.
    pub name: Cause,
    pub reason: String,
    /// `None` if it has no end.
    pub left_ms: Option<u64>,
    pub until: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OverrideStatus {
    pub left_ms: u64,
    pub until: Timestamp,
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProgressStatus {
    pub last_seen: String,
    pub unchanged_for_ms: u64,
}

/// What the app's cgroup shows. A figure is `None` if it can't be read, and so is a limit if
/// there is none.
#[derive(Debug, Serialize, Deserialize)]
pub struct Vitals {
    /// This and the next three are about the last `window_ms`, and are `None` just after the hook.
    pub summary: Option<String>,
    pub window_ms: Option<u64>,
    pub cpu_cores: Option<f64>,
    /// From 0 to 1.
    pub throttled_share: Option<f64>,
    pub cpu_limit_cores: Option<f64>,
    pub cpu_seconds_total: f64,
    pub throttled_periods_total: Option<u64>,
    pub io_bytes_total: Option<u64>,
    /// The working set.
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProbeStatus {
    pub probe: Probe,
    pub status: Status,
    pub cause: Option<Cause>,
    pub message: String,
    pub hint: Option<String>,
    /// How long it has given this answer.
    pub for_ms: u64,
    pub since: Timestamp,
    pub asked_ago_ms: u64,
    /// The age of `checks`. Those of a paused or drained probe are run for this very answer.
    pub checked_ago_ms: u64,
    pub checks: Vec<CheckReport>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Boot {
    pub generation: u64,
    pub started_ago_ms: u64,
    pub started_at: Timestamp,
    pub ready_after_ms: Option<u64>,
    pub ready_at: Option<Timestamp>,
    /// `None` while it runs.
    pub ending: Option<Ending>,
    /// Of any probe. It need not be why the boot ended.
    pub last_failure: Option<Failure>,
    #[serde(flatten)]
    pub observed: Observed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub probe: Probe,
    pub cause: Cause,
    pub message: String,
    pub ago_ms: u64,
    pub at: Timestamp,
    /// The probe passed again afterwards, so this is not what ended the boot.
    pub recovered: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    pub message: String,
    pub ago_ms: u64,
    pub at: Timestamp,
    /// A change that keeps coming back is listed once.
    pub count: u64,
    pub first_ago_ms: u64,
    pub first_at: Timestamp,
}
