//! What goes into `Gate::begin` and `Gate::finish`, and what comes out.

use serde::{Deserialize, Serialize};

use crate::{MonotonicMs, Probe, Sender, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub probe: Probe,
    /// The caller wraps the app's own command, which takes the place of the probe's checks.
    pub has_command: bool,
    pub sender: Sender,
}

impl Request {
    /// From the kubelet, unless [`Request::sent_by`] follows.
    pub fn by_checks(probe: Probe) -> Self {
        Self { probe, has_command: false, sender: Sender::Kubelet }
    }

    pub fn by_command(probe: Probe) -> Self {
        Self { probe, has_command: true, sender: Sender::ExecProbe }
    }

    pub fn sent_by(self, sender: Sender) -> Self {
        Self { sender, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Answer(Decision),
    /// Do this work, and call `finish` with what it found.
    Do(Ticket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub request: Request,
    pub work: Work,
    /// The kubelet keeps probing the old process through a restart, so a result counts only for
    /// the run that it was begun in.
    pub run: u64,
    pub issued_at: MonotonicMs,
}

impl Ticket {
    /// The ticket of a wrapped command, whose result comes back from another process.
    pub fn for_command(probe: Probe, run: u64, issued_at: MonotonicMs) -> Self {
        Self { request: Request::by_command(probe), work: Work::Command, run, issued_at }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// Run the checks that the config has for this probe, or that stand in for them.
    Checks(Probe),
    /// Run the command that the caller wraps.
    Command,
    /// Look at the boot's progress.
    Progress,
    /// Look whether the boot is idle.
    Activity,
    /// Liveness has passed, so the checks of what the app depends on should pass too.
    VerifyDependencies,
    /// The container has been restarted, perhaps as the canary of the hold on peers. Its readiness may need
    /// the very peers that are held, so tell the controller whether its liveness check passes. If we have
    /// not just seen that, run the check first.
    ReportBoot { is_alive: Option<bool> },
    /// Liveness has failed, so ask the dependencies and look at the progress, side by side. `is_busy` is
    /// for the gate, and says that the hold on a busy app applies if no other does.
    Facts { is_busy: bool },
    /// Liveness has failed, and no other hold applies, so tell the controller.
    Peers,
}

impl Work {
    /// Whether the result of this work only updates the gate, and says nothing about a probe.
    pub fn only_updates_state(self) -> bool {
        matches!(
            self,
            Self::Progress | Self::Activity | Self::VerifyDependencies | Self::ReportBoot { .. }
        )
    }

    /// Whether this work only tells if a failure of liveness is held.
    pub fn is_for_a_hold(self) -> bool {
        matches!(self, Self::Facts { .. } | Self::Peers)
    }
}

/// What a ticket's work found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WorkResult {
    /// The probe's checks, or its command, have all passed.
    Passed,
    Failed,
    /// They gave no result: the kubelet would discard it, or the fault was ours.
    Inconclusive,
    /// The checks failed, but only by timing out, and the app was working meanwhile.
    TimedOutWhileBusy,
    /// The checks are commands, and the process that runs them in the app's container is not there.
    ResidentLost,
    /// A fingerprint of the progress that was seen, or `None` if there was nothing to see.
    Progress(Option<u64>),
    /// Whether the app has done nothing since the last look: it has used next to no CPU or disk, its
    /// startup check has given the same answer, and it has no connection to another host.
    Activity {
        is_idle: bool,
    },
    /// Which dependencies' checks passed and which failed. Those with no result are in neither.
    /// `progress` is a fingerprint, if one was seen.
    Facts {
        up: DependencySet,
        down: DependencySet,
        progress: Option<u64>,
    },
    /// What the controller said. With no answer, the result is `Unknown`.
    Peers {
        is_held: bool,
    },
    /// A fault of ours or a lack of time kept us from looking, which says nothing about the app.
    #[default]
    Unknown,
}

/// A bit for each dependency, by its position in the config.
pub type DependencySet = u64;

/// The bit of the dependency at this position. Beyond 64 dependencies, some share a bit.
pub fn dependency_bit(position: usize) -> DependencySet {
    1 << (position % 64)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    pub status: Status,
    pub rule: Rule,
    /// The status would be a failure, but for `observe`.
    pub is_observed: bool,
    /// Nothing polls, so a boot is followed whenever a probe comes. The caller starts this work
    /// without waiting for it, gives the result to `finish`, and drops the step that follows.
    pub background: [Option<Ticket>; 5],
}

/// Why a probe got its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// What the last ticket's checks or command found.
    Checks,
    /// What the app's readiness command found when it last ran.
    LastCommand,
    /// That command has not reported yet.
    AwaitingCommand,
    Latched,
    Starting,
    /// The startupProbe's initial delay has not passed.
    StartupDelay,
    /// Liveness failed so soon after the latch that the kubelet might not yet have asked.
    StartupPeriod,
    /// Liveness failed, and this hold applies.
    Held(Hold),
    /// Liveness failed, and has been held for as long as it may be.
    HoldRanOut,
    /// Liveness failed, and counts because the boot is idle.
    IdleBoot,
    /// Readiness goes by how many times in a row liveness has failed.
    LivenessFailures,
    StartupDeadline,
    Stalled,
    Paused,
    Draining,
    /// The container restarted while the work was being done.
    Restarted,
    NotConfigured,
    UnknownChecks,
}

/// Why a failure of liveness did not count. This is part of the saved gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    DependencyDown,
    Recovering,
    Busy,
    PeersFailing,
    ResidentLost,
}
