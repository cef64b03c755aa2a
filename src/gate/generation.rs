//! All that a gate knows about one run of the container. A reset replaces it whole.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{monotonic::MonotonicMs, step::Hold};
use crate::api::probe::{PerProbe, Probe};

/// This is part of the saved gate, so a new field needs a default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Generation {
    /// The count of postStart calls; 0 means that none has come.
    #[serde(rename = "generation")]
    pub number: u64,
    pub started_at: MonotonicMs,
    pub latched_at: Option<MonotonicMs>,
    /// The time spent in pauses that have ended.
    pub(super) paused_ms: u64,
    pub(super) progress: Progress,
    /// Whether each probe's last conclusive result was a pass.
    pub last_passed: PerProbe<Option<bool>>,
    /// `readylatch probe ready -- COMMAND` has asked, so no other check stands in for readiness.
    #[serde(default)]
    pub(super) readiness_is_command: bool,
    #[serde(default)]
    pub(super) startup_command_passed: bool,
    /// `None` unless liveness has failed since it last passed, and a hold could apply.
    #[serde(default)]
    pub(super) failing: Option<Failing>,
}

/// Failures of liveness in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Failing {
    /// The generation's age at the first, so that a pause does not use up a hold.
    pub since_ms: u64,
    /// What applied when the holds were last tried.
    pub hold: Option<Hold>,
}

/// Times here are ages of the generation, so that a pause does not count as a stall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Progress {
    pub fingerprint: Option<u64>,
    pub changed_at_ms: u64,
    pub looked_at_ms: u64,
}

impl Progress {
    /// `None` is a look that saw nothing, which is no progress.
    pub fn record(&mut self, fingerprint: Option<u64>, age_ms: u64) {
        self.looked_at_ms = age_ms;
        if fingerprint.is_some() && fingerprint != self.fingerprint {
            self.fingerprint = fingerprint;
            self.changed_at_ms = age_ms;
        }
    }

    /// For how long it has been seen to stand still, counting from this age at the earliest.
    pub fn seen_still_since(&self, age: Duration) -> Duration {
        let since = Duration::from_millis(self.changed_at_ms).max(age);
        Duration::from_millis(self.looked_at_ms).saturating_sub(since)
    }
}

impl Generation {
    pub(super) fn new(number: u64, started_at: MonotonicMs) -> Self {
        Self {
            number,
            started_at,
            latched_at: None,
            paused_ms: 0,
            progress: Progress::default(),
            last_passed: PerProbe::default(),
            readiness_is_command: false,
            startup_command_passed: false,
            failing: None,
        }
    }

    /// Whether this is the progress that was last seen.
    pub fn shows_progress(&self, fingerprint: u64) -> bool {
        self.progress.fingerprint == Some(fingerprint)
    }

    /// Adds what a copy of this generation learned while it answered `probe`.
    pub(super) fn merge(&mut self, copy: &Self, probe: Probe) {
        self.latched_at = self.latched_at.or(copy.latched_at);
        if copy.progress.looked_at_ms > self.progress.looked_at_ms {
            self.progress = copy.progress;
        }
        self.last_passed[probe] = copy.last_passed[probe].or(self.last_passed[probe]);
        if probe == Probe::Liveness {
            self.failing = copy.failing;
        }
        self.readiness_is_command |= copy.readiness_is_command;
        self.startup_command_passed |= copy.startup_command_passed;
    }
}
