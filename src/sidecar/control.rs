//! What changes a gate between probes: resets, pauses, drains, and messages in the state folder.

use std::time::Duration;

use serde::Deserialize;

use super::{
    ContainerMonitor, History,
    monitor::{MonitorState, Observations},
};
use crate::{
    api::{
        control::{Ack, MAX_OVERRIDE},
        duration::rough,
        text,
    },
    gate::{MonotonicMs, OverrideKind},
    state::marker::{Content, Message},
};

/// The kubelet waits on a hook without limit, so a stuck disk must not hold up its answer.
const SAVE_WAIT: Duration = Duration::from_millis(500);

impl ContainerMonitor {
    /// The container has started. `pause` is the app's `READYLATCH_PAUSE`.
    pub fn restart(&self, name: Option<&str>, pause: Option<Duration>) {
        self.with_state(|state, now| self.reset(state, name, pause, now));
    }

    /// Does nothing for a file that has been taken in already.
    pub(super) fn take_in(&self, message: &Message) {
        self.with_state(|state, now| {
            if !state.messages.insert(message.file_name.clone()) {
                return;
            }
            let before = *state.gate.generation();
            match &message.content {
                Content::Reset(marker) => {
                    // The boot began when the hook ran, however late we hear of it.
                    let at = marker.left_at().filter(|at| (before.started_at..=now).contains(at));
                    self.reset(state, Some(&marker.name), marker.pause, at.unwrap_or(now));
                }
                Content::GateCopy { probe, saved, .. } => {
                    if state.gate.merge(&saved.gate, *probe)
                        && let Ok(copy) = History::deserialize(&saved.notes)
                    {
                        state.history.merge(copy, *probe);
                    }
                    if let (None, Some(at)) =
                        (before.latched_at, state.gate.generation().latched_at)
                    {
                        self.announce_latch(state, at);
                    }
                }
            }
            // The next save removes the file.
            self.changed();
        });
    }

    fn reset(
        &self,
        state: &mut MonitorState,
        name: Option<&str>,
        pause: Option<Duration>,
        at: MonotonicMs,
    ) {
        let ended = *state.gate.generation();
        if !state.gate.reset(name, at) {
            return;
        }
        let before =
            state.history.close_boot(&ended, at).map(|why| format!("; before that, {why}"));
        state.observed = Observations::default();
        let (generation, before) = (state.gate.generation().number, before.unwrap_or_default());
        let message = format!("postStart: generation {generation} began, latch cleared{before}");
        self.announce(state, message, at);
        if let Some(span) = pause {
            self.apply_override(
                state,
                OverrideKind::Pause,
                span.min(MAX_OVERRIDE),
                Some("READYLATCH_PAUSE"),
                at,
            );
        }
    }

    pub fn begin_override(
        &self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
    ) -> String {
        self.with_state(|state, now| self.apply_override(state, kind, span, reason, now))
    }

    fn apply_override(
        &self,
        state: &mut MonitorState,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
        now: MonotonicMs,
    ) -> String {
        let reason = reason.and_then(text::quote);
        let what = match kind {
            OverrideKind::Pause => "liveness paused",
            OverrideKind::Drain => "draining",
        };
        let why = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let message = format!("{what} for {}{why}", rough(span));
        state.gate.begin_override(kind, span, reason, now);
        self.announce(state, message.clone(), now);
        message
    }

    pub fn resume(&self, reason: Option<&str>) -> String {
        self.with_state(|state, now| {
            let ended = match [OverrideKind::Pause, OverrideKind::Drain]
                .map(|kind| state.gate.end_override(kind, now))
            {
                [true, true] => "the pause and the drain",
                [true, false] => "the pause",
                [false, true] => "the drain",
                [false, false] => return "neither paused nor draining".into(),
            };
            state.observed_since = now;
            let why = reason
                .and_then(text::quote)
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            let message = format!("resumed, which ended {ended}{why}");
            self.announce(state, message.clone(), now);
            message
        })
    }

    /// Answers a control call once its change is on disk.
    pub async fn acknowledge(&self, message: String) -> Ack {
        let (generation, latched) =
            self.with_state(|state, _| (state.gate.generation().number, state.gate.is_latched()));
        Ack {
            container: self.name().to_owned(),
            generation,
            latched,
            message,
            saved: self.flush(SAVE_WAIT).await,
        }
    }
}
