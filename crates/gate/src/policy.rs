//! What a gate is told by the config. None of it changes while the sidecar runs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{PerProbe, Probe};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    pub limits: Limits,
    pub sources: PerProbe<Source>,
    pub startup: StartupProbe,
    pub holds: Holds,
    pub latch_on: LatchOn,
}

/// The reasons for which a failure of liveness is not to count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Holds {
    /// A check of something that the app depends on fails too.
    pub dependency: bool,
    /// The app's progress has changed within the stall timeout.
    pub progress: bool,
    /// The checks timed out while the app was working.
    pub busy: bool,
    /// The controller says that most replicas fail, and that another is restarted first.
    pub peers: bool,
    /// How long those four may last, from the first of the failures in a row. `None` is for ever.
    pub max: Option<Duration>,
    /// No failure ever counts.
    pub observe: bool,
}

impl Holds {
    /// Whether there is any that `max` bounds.
    pub fn any(&self) -> bool {
        self.dependency || self.progress || self.busy || self.peers
    }

    /// Those that are on, as the setting `hold-when` names them.
    pub fn conditions(&self) -> impl Iterator<Item = &'static str> + use<> {
        let all = [("busy", self.busy), ("progress", self.progress), ("peers", self.peers)];
        all.into_iter().filter_map(|(name, is_on)| is_on.then_some(name))
    }
}

/// Which probe's first pass sets the latch, where there are no startup checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LatchOn {
    #[default]
    Ready,
    Live,
}

impl LatchOn {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ready => Probe::Readiness.word(),
            Self::Live => Probe::Liveness.word(),
        }
    }
}

/// Bounds on a boot, timed from the run's start, less the time paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Limits {
    pub enforce_after: Option<Duration>,
    /// Timed from when the app was last seen to be active. This is saved, and 0.2.0 had none.
    #[serde(default)]
    pub enforce_if_idle: Option<Duration>,
    pub startup_deadline: Option<Duration>,
    pub stall_timeout: Option<Duration>,
    /// Stands in for `enforce_after` while the progress can't be read, and is timed from the last look.
    #[serde(default)]
    pub enforce_if_blind: Option<Duration>,
}

/// What answers a probe that brings no command of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Source {
    /// The checks that were written for the named probe, which may stand in for another.
    Checks(Probe),
    /// The last result of the app's readiness command.
    Command,
    /// The readiness of an app that has no readiness probe of its own. It fails once liveness has
    /// failed this many times in a row, since the kubelet would have restarted the app without us.
    LivenessFailures(u32),
    /// Nothing is configured.
    None,
    /// The config is out of reach, as for a `readylatch probe` that has no state folder.
    #[default]
    Unknown,
    /// There is a state folder, but the checks are missing from it or can't be run from here.
    Unavailable,
}

/// What the gate must know of the app's own startupProbe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StartupProbe {
    /// The `initialDelaySeconds` of a startupProbe that has moved into the gate. A port that opens
    /// early says nothing before then, so no pass counts.
    pub delay: Duration,
    /// Its `periodSeconds`. The kubelet could have taken that much longer than we did to see the
    /// startup check pass, and would have sent no liveness probe until then.
    pub period: Duration,
    /// It is a command, which no other probe's pass can stand in for.
    pub is_command: bool,
}
