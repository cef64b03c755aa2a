//! A gate's state, and what changes it between probes: a reset, a pause and a drain.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};

use super::{fault::Fault, generation::Generation, policy::Policy, step::DependencySet};
use crate::api::{duration::MonotonicMs, probe::Probe};

/// A name comes back only while its marker exists. A container in back-off restarts 288 times a
/// day, so this covers markers that can't be removed for several days.
pub(super) const REMEMBERED_RESETS: usize = 1024;

/// One watched container. It is saved as it stands, less its policy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gate {
    #[serde(flatten)]
    pub(super) generation: Generation,
    pause: Option<Override>,
    drain: Option<Override>,
    pub(super) reset_names: VecDeque<String>,
    /// The dependencies that were down while the app was healthy, and have never been seen up. Such
    /// a check is probably wrong, so it grants no hold. `None` until they have been verified.
    #[serde(default)]
    pub(super) doubted_dependencies: Option<DependencySet>,
    #[serde(skip)]
    pub(super) policy: Policy,
    #[cfg(test)]
    #[serde(skip)]
    fault: Option<Fault>,
}

/// A pause or a drain: a person has overridden the answer to one probe for a time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Override {
    pub since: MonotonicMs,
    pub until: MonotonicMs,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverrideKind {
    Pause,
    Drain,
}

impl Gate {
    pub fn new(policy: Policy, now: MonotonicMs) -> Self {
        Self {
            generation: Generation::new(0, now),
            pause: None,
            drain: None,
            reset_names: VecDeque::new(),
            doubted_dependencies: None,
            policy,
            #[cfg(test)]
            fault: None,
        }
    }

    /// For a gate that was read from disk.
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Release 0.1.0 saved this fact beside the gate.
    pub fn recall_readiness_command(&mut self) {
        self.generation.readiness_is_command = true;
    }

    pub fn generation(&self) -> &Generation {
        &self.generation
    }

    pub fn is_latched(&self) -> bool {
        self.generation.latched_at.is_some()
    }

    /// Starts a new generation, unless this name has done so already. A hook delivers its name
    /// twice, by marker and by call. Pause and drain go on.
    pub fn reset(&mut self, name: Option<&str>, now: MonotonicMs) -> bool {
        let is_known = self.reset_names.iter().any(|known| Some(known.as_str()) == name);
        if is_known && !self.has(Fault::DuplicateResetsAgain) {
            return false;
        }
        self.reset_names.extend(name.filter(|_| !is_known).map(str::to_owned));
        if self.reset_names.len() > REMEMBERED_RESETS {
            self.reset_names.pop_front();
        }
        self.generation = self.generation.next(now);
        true
    }

    /// Takes in what a `readylatch probe` learned with its own copy of this gate, while the
    /// sidecar did not answer. A copy of another generation is of no use, and gives `false`.
    pub fn merge(&mut self, copy: &Self, probe: Probe) -> bool {
        let doubts = [self.doubted_dependencies, copy.doubted_dependencies].into_iter().flatten();
        self.doubted_dependencies = doubts.reduce(|ours, theirs| ours & theirs);
        let is_current = copy.generation.number == self.generation.number;
        if is_current {
            self.generation.merge(&copy.generation, probe);
        }
        is_current
    }

    /// How long since progress was last seen to move, less the time paused.
    pub fn quiet_for(&self, now: MonotonicMs) -> Duration {
        self.age(now).saturating_sub(Duration::from_millis(self.generation.progress.changed_at_ms))
    }

    /// Begins a pause or a drain, in place of any earlier one.
    pub fn begin_override(
        &mut self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<String>,
        now: MonotonicMs,
    ) {
        self.end_override(kind, now);
        *self.slot(kind) = Some(Override { since: now, until: now.after(span), reason });
    }

    /// Ends a pause or a drain, and says whether there was one.
    pub fn end_override(&mut self, kind: OverrideKind, now: MonotonicMs) -> bool {
        if kind == OverrideKind::Pause {
            self.generation.paused_ms = self.paused_ms_at(now);
        }
        self.slot(kind).take().is_some()
    }

    /// Clears an override that has run out, and says when it did. No verdict depends on this call.
    pub fn clear_expired(&mut self, kind: OverrideKind, now: MonotonicMs) -> Option<MonotonicMs> {
        let until =
            self.slot(kind).as_ref().map(|active| active.until).filter(|until| *until <= now)?;
        self.end_override(kind, now);
        Some(until)
    }

    pub fn pause_at(&self, now: MonotonicMs) -> Option<&Override> {
        self.pause.as_ref().filter(|active| now < active.until || self.has(Fault::PauseNeverEnds))
    }

    pub fn drain_at(&self, now: MonotonicMs) -> Option<&Override> {
        self.drain.as_ref().filter(|active| now < active.until)
    }

    /// The time since the generation began, less the time paused.
    pub fn age(&self, now: MonotonicMs) -> Duration {
        Duration::from_millis(self.age_ms(now))
    }

    pub(super) fn age_ms(&self, now: MonotonicMs) -> u64 {
        now.ms_since(self.generation.started_at).saturating_sub(self.paused_ms_at(now))
    }

    fn paused_ms_at(&self, now: MonotonicMs) -> u64 {
        let overlap = |active: &Override| {
            now.min(active.until).ms_since(active.since.max(self.generation.started_at))
        };
        self.generation.paused_ms.saturating_add(self.pause.as_ref().map_or(0, overlap))
    }

    fn slot(&mut self, kind: OverrideKind) -> &mut Option<Override> {
        match kind {
            OverrideKind::Pause => &mut self.pause,
            OverrideKind::Drain => &mut self.drain,
        }
    }

    #[cfg(not(test))]
    pub(super) fn has(&self, _: Fault) -> bool {
        false
    }

    #[cfg(test)]
    pub(super) fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    #[cfg(test)]
    pub fn with_fault(self, fault: Option<Fault>) -> Self {
        Self { fault, ..self }
    }
}
