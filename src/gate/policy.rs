//! What `/livez` does: the policy table, first row that applies.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Gate, Moment};

/// Bounds on a boot, timed from the generation's start, less the time paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub enforce_after: Option<Duration>,
    pub startup_deadline: Option<Duration>,
    pub stall_timeout: Option<Duration>,
}

impl Limits {
    pub fn is_unbounded(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Paused,
    DeadlinePassed,
    Stalled,
    Starting,
    /// The liveness checks decide.
    Enforced,
}

impl Gate {
    pub fn liveness(&self, limits: &Limits, now: Moment) -> Liveness {
        let has_passed =
            |limit: Option<Duration>| limit.is_some_and(|limit| self.age(now) >= limit);
        if self.pause_at(now).is_some() {
            Liveness::Paused
        } else if self.is_latched() {
            Liveness::Enforced
        } else if has_passed(limits.startup_deadline) {
            Liveness::DeadlinePassed
        } else if limits.stall_timeout.is_some_and(|limit| self.progress.seen_still_for() >= limit)
        {
            Liveness::Stalled
        } else if has_passed(limits.enforce_after) {
            Liveness::Enforced
        } else {
            Liveness::Starting
        }
    }

    /// The row that applies when a liveness check begun in `generation` comes back. A pause or a
    /// restart in the meantime outranks its result.
    pub fn liveness_after_check(&self, generation: u64, limits: &Limits, now: Moment) -> Liveness {
        match self.liveness(limits, now) {
            Liveness::Enforced if generation != self.generation => Liveness::Starting,
            row => row,
        }
    }

    /// Progress is only sampled when a probe comes, so silence alone proves nothing: when this is
    /// true, the caller looks again before it asks for [`Gate::liveness`].
    pub fn suspects_stall(&self, limits: &Limits, now: Moment) -> bool {
        !self.is_latched()
            && self.pause_at(now).is_none()
            && limits.stall_timeout.is_some_and(|limit| self.quiet_for(now) >= limit)
    }
}
