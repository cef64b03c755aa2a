//! The body of `/status`. Each time is given relative to now, which a jump of the wall clock can't
//! bend, and again as a [`Timestamp`].

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{
    duration::rough_ms,
    ending::{Ending, Observed},
    peers::{Outcome, Verdict},
    probe::{Cause, CheckReport},
};
use crate::{Probe, Status};

/// A sidecar logs each container's state when it changes, and again after this long unless all is well. So whoever
/// may read only its log can tell the present state from an old one, even after the log has been rotated.
pub const STATE_IS_LOGGED_EVERY: std::time::Duration = std::time::Duration::from_secs(60);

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

    /// Why it was not held with its peers.
    pub fn peers_summary(&self) -> Option<String> {
        let verdict = self.peers.as_ref().filter(|it| !it.is_held)?;
        let (failing, replicas) = (verdict.failing, verdict.replicas);
        Some(match verdict.canary.as_ref()?.outcome {
            Outcome::Cured => format!("it was left to restart, because {verdict}"),
            _ => format!(
                "it is the canary: {failing} of {replicas} replicas failed, so it was left to restart, to see whether that helps"
            ),
        })
    }

    /// What that probe was last told, if it failed.
    pub fn failure(&self, probe: Probe) -> Option<&str> {
        let answer = self.probes.iter().find(|it| it.probe == probe && it.status == Status::Fail);
        Some(&answer?.message)
    }

    /// The failure of liveness that a hold or a pause spares, if there is one. Under a pause the probe passes, and
    /// only its checks tell what `resume` would bring. Before the latch they would not count.
    pub fn spared_failure(&self) -> Option<String> {
        if self.pause.is_some() {
            let liveness =
                self.probes.iter().find(|it| it.probe == Probe::Liveness && self.latched)?;
            let check = liveness.checks.iter().find(|check| check.status == Status::Fail)?;
            return Some(format!(
                "liveness would fail: {}",
                check.message.as_deref().unwrap_or(&check.name)
            ));
        }
        let hold = self.hold.as_ref()?;
        let is_sparing = match hold.name {
            // This one is shown all the time, but spares only a probe that says so.
            Cause::Observing => self.probes.iter().any(|it| it.cause == Some(Cause::Observing)),
            name => Cause::SPARED.contains(&name),
        };
        // How long it is held is shown apart.
        let why = hold.reason.strip_prefix("held").and_then(|it| it.split_once(", because "));
        is_sparing.then(|| why.map_or(&*hold.reason, |(_, why)| why).into())
    }

    /// Whether it is down, or fails a probe, or would but for a hold. A boot and a drain are meant to be unready.
    pub fn is_in_trouble(&self) -> bool {
        let is_unready = self.drain.is_none() && self.failure(Probe::Readiness).is_some();
        matches!(self.phase, Phase::Down | Phase::Failing | Phase::Unready)
            || (self.phase == Phase::Paused && is_unready)
            || self.spared_failure().is_some()
    }

    /// Why it is in its phase, in one line. It is empty if all is well.
    pub fn reason(&self) -> String {
        let failure = |probe| self.failure(probe).map(String::from);
        let now = match self.phase {
            Phase::Down => self.ending.as_ref().map(|it| it.message.clone()),
            Phase::Failing => failure(Probe::Liveness),
            Phase::Starting => (self.spared_failure().or(failure(Probe::Startup)))
                .or(failure(Probe::Readiness))
                .or_else(|| Some(self.hold.as_ref()?.reason.clone())),
            Phase::Ready => self.spared_failure(),
            _ => {
                self.spared_failure().or(failure(Probe::Readiness).filter(|_| self.drain.is_none()))
            }
        };
        let waiting = self.waiting_reason.as_ref().map(|reason| format!("waiting: {reason}"));
        let pause = self.pause.as_ref().and_then(|pause| pause.reason.clone());
        let drain = self.drain.as_ref().map(|OverrideStatus { left_ms, reason, .. }| {
            let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            format!("the drain ends in {}{reason}", rough_ms(*left_ms))
        });
        let first =
            if self.phase == Phase::Down { [now, waiting, pause] } else { [pause, now, None] };
        let parts = first.into_iter().chain([drain, self.peers_summary()]).flatten();
        Vec::from_iter(parts.chain(self.warnings.iter().cloned())).join("; ")
    }

    pub fn settings_line(&self) -> Option<String> {
        let pairs =
            Vec::from_iter(self.settings.iter().map(|(name, value)| format!("{name}={value}")));
        (!pairs.is_empty()).then(|| pairs.join(" "))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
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
