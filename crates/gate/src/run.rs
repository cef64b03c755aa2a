//! All that a gate knows about one run of the container. A reset replaces it whole.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::step::Hold;
use crate::{MonotonicMs, PerProbe, Probe};

/// This is part of the saved gate, so a new field needs a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Run {
    /// The count of postStart calls; 0 means that none has come.
    #[serde(rename = "generation")]
    pub number: u64,
    pub started_at: MonotonicMs,
    pub latched_at: Option<MonotonicMs>,
    /// The time spent in pauses that have ended.
    pub paused_ms: u64,
    pub progress: Progress,
    /// Whether each probe's last conclusive result was a pass.
    pub last_passed: PerProbe<Option<bool>>,
    /// `readylatch probe ready -- COMMAND` has asked, so no other check stands in for readiness.
    #[serde(default)]
    pub readiness_is_command: bool,
    #[serde(default)]
    pub startup_command_passed: bool,
    /// `None` unless liveness has failed since it last passed, and a hold could apply.
    #[serde(default)]
    pub failing: Option<Failing>,
    /// Failures of the liveness checks in a row, spared or not. They are counted only where
    /// readiness goes by them.
    #[serde(default)]
    pub liveness_failures: u32,
    #[serde(default)]
    pub has_seen_kubelet: bool,
    #[serde(default)]
    pub idleness: Idleness,
}

/// What is known for `enforce_if_idle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Idleness {
    /// The run's age when the app was last seen to be active. `None` before the first look.
    active_at_ms: Option<u64>,
    looked_at_ms: u64,
    /// Liveness has failed because this boot was idle.
    pub has_failed: bool,
    /// The boot before this one was restarted for being idle, so this one never is.
    pub is_second_try: bool,
}

impl Idleness {
    /// Nothing is known of the time before the first look, so it does not count as idle.
    pub fn record(&mut self, is_idle: bool, age_ms: u64) {
        if !is_idle || self.active_at_ms.is_none() {
            self.active_at_ms = Some(age_ms);
        }
        self.looked_at_ms = age_ms;
    }

    /// For how long the app has been seen to be idle.
    pub fn duration(&self) -> Duration {
        let since = self.active_at_ms.unwrap_or(self.looked_at_ms);
        Duration::from_millis(self.looked_at_ms.saturating_sub(since))
    }
}

/// Failures of liveness in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Failing {
    /// The run's age at the first, so that a pause does not use up a hold.
    pub since_ms: u64,
    /// What applied when the holds were last tried.
    pub hold: Option<Hold>,
    /// The run's age when the controller last granted the hold on peers, unless it has refused it since.
    #[serde(default)]
    pub granted_at_ms: Option<u64>,
}

impl Failing {
    pub fn since(age_ms: u64, hold: Option<Hold>) -> Self {
        Self { since_ms: age_ms, hold, granted_at_ms: None }
    }
}

/// Times here are ages of the run, so that a pause does not count as a stall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Progress {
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

impl Run {
    /// The run that a restart at this time begins. It has no `latched_at`, so this is what clears the latch.
    pub(super) fn next(&self, started_at: MonotonicMs) -> Self {
        let is_second_try = self.idleness.has_failed && self.latched_at.is_none();
        let idleness = Idleness { is_second_try, ..Idleness::default() };
        Self { number: self.number.wrapping_add(1), started_at, idleness, ..Self::default() }
    }

    /// Whether this is the progress that was last seen.
    pub fn shows_progress(&self, fingerprint: u64) -> bool {
        self.progress.fingerprint == Some(fingerprint)
    }

    /// Adds what a copy of this run learned while it answered `probe`.
    pub(super) fn merge(&mut self, copy: &Self, probe: Probe) {
        self.latched_at = self.latched_at.or(copy.latched_at);
        if copy.progress.looked_at_ms > self.progress.looked_at_ms {
            self.progress = copy.progress;
        }
        self.last_passed[probe] = copy.last_passed[probe].or(self.last_passed[probe]);
        if probe == Probe::Liveness {
            (self.failing, self.liveness_failures) = (copy.failing, copy.liveness_failures);
        }
        let has_failed = self.idleness.has_failed || copy.idleness.has_failed;
        let newest = std::cmp::max_by_key(copy.idleness, self.idleness, |it| it.looked_at_ms);
        self.idleness = Idleness { has_failed, ..newest };
        self.has_seen_kubelet |= copy.has_seen_kubelet;
        self.readiness_is_command |= copy.readiness_is_command;
        self.startup_command_passed |= copy.startup_command_passed;
    }
}
