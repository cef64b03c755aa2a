//! The latch and every policy, as a plain state machine: no I/O, no async, time passed in.

mod moment;
mod policy;
#[cfg(test)]
mod proof;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Duration};

pub use moment::Moment;
pub use policy::{Limits, Liveness};
use serde::{Deserialize, Serialize};

use crate::api::probe::{PerProbe, Probe};

/// A name can only come back while its marker exists, which is rarely more than one restart.
const REMEMBERED_RESETS: usize = 32;

/// One watched container. A generation is one run of it; 0 means no postStart call has come.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gate {
    generation: u64,
    started_at: Moment,
    latched_at: Option<Moment>,
    /// This generation's time in pauses that have ended.
    paused_ms: u64,
    progress: Progress,
    last_passed: PerProbe<Option<bool>>,
    pause: Option<Hold>,
    drain: Option<Hold>,
    reset_names: VecDeque<String>,
}

/// A pause or a drain.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hold {
    pub since: Moment,
    pub until: Moment,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldKind {
    Pause,
    Drain,
}

/// Times here are ages of the generation, so that a pause does not count as a stall.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Progress {
    fingerprint: Option<u64>,
    changed_at_ms: u64,
    looked_at_ms: u64,
}

impl Progress {
    fn seen_still_for(&self) -> Duration {
        Duration::from_millis(self.looked_at_ms.saturating_sub(self.changed_at_ms))
    }
}

/// What a probe's checks found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Passed,
    Failed,
    /// A result that the kubelet would discard.
    Inconclusive,
}

impl Gate {
    pub fn new(now: Moment) -> Self {
        Self {
            generation: 0,
            started_at: now,
            latched_at: None,
            paused_ms: 0,
            progress: Progress::default(),
            last_passed: PerProbe::default(),
            pause: None,
            drain: None,
            reset_names: VecDeque::new(),
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn started_at(&self) -> Moment {
        self.started_at
    }

    pub fn latched_at(&self) -> Option<Moment> {
        self.latched_at
    }

    pub fn is_latched(&self) -> bool {
        self.latched_at.is_some()
    }

    /// Starts a new generation, unless this name has done so already. A hook delivers its name
    /// twice, by marker and by call. Pause and drain go on.
    pub fn reset(&mut self, name: Option<&str>, now: Moment) -> bool {
        if name.is_some_and(|name| self.has_reset_for(name)) {
            return false;
        }
        let mut reset_names = std::mem::take(&mut self.reset_names);
        reset_names.extend(name.map(str::to_owned));
        if reset_names.len() > REMEMBERED_RESETS {
            reset_names.pop_front();
        }
        *self = Self {
            generation: self.generation.wrapping_add(1),
            pause: self.pause.take(),
            drain: self.drain.take(),
            reset_names,
            ..Self::new(now)
        };
        true
    }

    pub fn has_reset_for(&self, name: &str) -> bool {
        self.reset_names.iter().any(|known| known == name)
    }

    /// Sets the latch, and says whether that is news. The kubelet keeps probing the old process
    /// through a restart, so a pass counts only for the generation that it was begun in.
    pub fn latch(&mut self, generation: u64, now: Moment) -> bool {
        let is_news = generation == self.generation && !self.is_latched();
        if is_news {
            self.latched_at = Some(now);
        }
        is_news
    }

    /// Whether the probe passes. The kubelet discards an inconclusive result and keeps its last
    /// one, and it starts a container as live but neither started nor ready.
    pub fn settle(&mut self, probe: Probe, finding: Finding) -> bool {
        let passed = match finding {
            Finding::Passed => true,
            Finding::Failed => false,
            Finding::Inconclusive => self.last_passed[probe].unwrap_or(probe == Probe::Liveness),
        };
        self.last_passed[probe] = Some(passed);
        passed
    }

    pub fn last_passed(&self, probe: Probe) -> Option<bool> {
        self.last_passed[probe]
    }

    /// Records a look at the progress check, and says whether it had moved. `None` is a look that
    /// saw nothing, which is no progress.
    pub fn look_at_progress(&mut self, generation: u64, seen: Option<u64>, now: Moment) -> bool {
        if generation != self.generation || self.is_latched() {
            return false;
        }
        self.progress.looked_at_ms = self.age_ms(now);
        let has_moved = seen.is_some() && seen != self.progress.fingerprint;
        if has_moved {
            self.progress.fingerprint = seen;
            self.progress.changed_at_ms = self.progress.looked_at_ms;
        }
        has_moved
    }

    /// How long since progress was last seen to move, less the time paused.
    pub fn quiet_for(&self, now: Moment) -> Duration {
        Duration::from_millis(self.age_ms(now).saturating_sub(self.progress.changed_at_ms))
    }

    /// Begins a pause or a drain, in place of any earlier one.
    pub fn hold(&mut self, kind: HoldKind, span: Duration, reason: Option<String>, now: Moment) {
        self.release(kind, now);
        *self.slot(kind) = Some(Hold { since: now, until: now.after(span), reason });
    }

    /// Ends a pause or a drain, and says whether there was one.
    pub fn release(&mut self, kind: HoldKind, now: Moment) -> bool {
        if kind == HoldKind::Pause {
            self.paused_ms = self.paused_ms_at(now);
        }
        self.slot(kind).take().is_some()
    }

    /// Clears a hold that has run out, and says when it did. No verdict depends on this call.
    pub fn clear_expired(&mut self, kind: HoldKind, now: Moment) -> Option<Moment> {
        let until =
            self.slot(kind).as_ref().map(|hold| hold.until).filter(|until| *until <= now)?;
        self.release(kind, now);
        Some(until)
    }

    pub fn pause_at(&self, now: Moment) -> Option<&Hold> {
        self.pause.as_ref().filter(|hold| now < hold.until)
    }

    pub fn drain_at(&self, now: Moment) -> Option<&Hold> {
        self.drain.as_ref().filter(|hold| now < hold.until)
    }

    /// The time since the generation began, less the time paused.
    pub fn age(&self, now: Moment) -> Duration {
        Duration::from_millis(self.age_ms(now))
    }

    fn age_ms(&self, now: Moment) -> u64 {
        now.ms_since(self.started_at).saturating_sub(self.paused_ms_at(now))
    }

    fn paused_ms_at(&self, now: Moment) -> u64 {
        let overlap = |hold: &Hold| now.min(hold.until).ms_since(hold.since.max(self.started_at));
        self.paused_ms.saturating_add(self.pause.as_ref().map_or(0, overlap))
    }

    fn slot(&mut self, kind: HoldKind) -> &mut Option<Hold> {
        match kind {
            HoldKind::Pause => &mut self.pause,
            HoldKind::Drain => &mut self.drain,
        }
    }
}
