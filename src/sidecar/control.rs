//! What changes a gate between probes: resets, pauses, drains, and messages in the state folder.

use std::time::Duration;

use serde::Deserialize;

use super::{
    History, Watched,
    watched::{Memory, Seen},
};
use crate::{
    api::{
        control::{Ack, MAX_HOLD},
        duration::rough,
        text,
    },
    gate::{HoldKind, Moment},
    state::marker::{Content, Message},
};

/// The kubelet waits on a hook without limit, so a stuck disk must not hold up its answer.
const SAVE_WAIT: Duration = Duration::from_millis(500);

impl Watched {
    /// The container has started. `pause` is the app's `READYLATCH_PAUSE`.
    pub fn restart(&self, name: Option<&str>, pause: Option<Duration>) {
        self.with_memory(|memory, now| self.reset(memory, name, pause, now));
    }

    /// Does nothing for a file that has been taken in already.
    pub(super) fn take_in(&self, message: &Message) {
        self.with_memory(|memory, now| {
            if !memory.messages.insert(message.file_name.clone()) {
                return;
            }
            let before = *memory.gate.generation();
            match &message.content {
                Content::Reset(marker) => {
                    // The boot began when the hook ran, however late we hear of it.
                    let at = marker.left_at().filter(|at| (before.started_at..=now).contains(at));
                    self.reset(memory, Some(&marker.name), marker.pause, at.unwrap_or(now));
                }
                Content::GateCopy { probe, saved, .. } => {
                    if memory.gate.merge(&saved.gate, *probe)
                        && let Ok(copy) = History::deserialize(&saved.notes)
                    {
                        memory.history.merge(copy, *probe);
                    }
                    if let (None, Some(at)) =
                        (before.latched_at, memory.gate.generation().latched_at)
                    {
                        self.announce_latch(memory, at);
                    }
                }
            }
            // The next save removes the file.
            self.changed();
        });
    }

    fn reset(&self, memory: &mut Memory, name: Option<&str>, pause: Option<Duration>, at: Moment) {
        let ended = *memory.gate.generation();
        if !memory.gate.reset(name, at) {
            return;
        }
        let before =
            memory.history.close_boot(&ended, at).map(|why| format!("; before that, {why}"));
        memory.seen = Seen::default();
        let (generation, before) = (memory.gate.generation().number, before.unwrap_or_default());
        let message = format!("postStart: generation {generation} began, latch cleared{before}");
        self.announce(memory, message, at);
        if let Some(span) = pause {
            self.begin_hold(
                memory,
                HoldKind::Pause,
                span.min(MAX_HOLD),
                Some("READYLATCH_PAUSE"),
                at,
            );
        }
    }

    pub fn hold(&self, kind: HoldKind, span: Duration, reason: Option<&str>) -> String {
        self.with_memory(|memory, now| self.begin_hold(memory, kind, span, reason, now))
    }

    fn begin_hold(
        &self,
        memory: &mut Memory,
        kind: HoldKind,
        span: Duration,
        reason: Option<&str>,
        now: Moment,
    ) -> String {
        let reason = reason.and_then(text::quote);
        let what = match kind {
            HoldKind::Pause => "liveness paused",
            HoldKind::Drain => "draining",
        };
        let why = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let message = format!("{what} for {}{why}", rough(span));
        memory.gate.hold(kind, span, reason, now);
        self.announce(memory, message.clone(), now);
        message
    }

    pub fn resume(&self, reason: Option<&str>) -> String {
        self.with_memory(|memory, now| {
            let ended = match [HoldKind::Pause, HoldKind::Drain]
                .map(|kind| memory.gate.release(kind, now))
            {
                [true, true] => "the pause and the drain",
                [true, false] => "the pause",
                [false, true] => "the drain",
                [false, false] => return "neither paused nor draining".into(),
            };
            memory.watched_since = now;
            let why = reason
                .and_then(text::quote)
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            let message = format!("resumed, which ended {ended}{why}");
            self.announce(memory, message.clone(), now);
            message
        })
    }

    /// Answers a control call once its change is on disk.
    pub async fn acknowledge(&self, message: String) -> Ack {
        let (generation, latched) = self
            .with_memory(|memory, _| (memory.gate.generation().number, memory.gate.is_latched()));
        Ack {
            container: self.name().to_owned(),
            generation,
            latched,
            message,
            saved: self.flush(SAVE_WAIT).await,
        }
    }
}
