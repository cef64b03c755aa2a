//! Resets, pauses, drains and resumes.

use std::time::Duration;

use super::{
    Watched,
    watched::{Memory, Seen},
};
use crate::{
    api::{
        control::{Ack, MAX_HOLD},
        duration::rough,
        text,
    },
    gate::{HoldKind, Moment},
};

/// The kubelet waits on a hook without limit, so a stuck disk must not hold up its answer.
const SAVE_WAIT: Duration = Duration::from_millis(500);

impl Watched {
    /// The container has started. `pause` is the app's `READYLATCH_PAUSE`.
    pub fn restart(&self, name: Option<&str>, pause: Option<Duration>) {
        self.with_memory(|memory, now| {
            let ended = memory.gate.clone();
            if !memory.gate.reset(name, now) {
                // The next save clears away its marker.
                return self.changed();
            }
            let before =
                memory.history.close_boot(&ended).map(|why| format!("; before that, {why}"));
            memory.seen = Seen::default();
            let (generation, before) =
                (memory.gate.generation().number, before.unwrap_or_default());
            self.announce(
                memory,
                format!("postStart: generation {generation} began, latch cleared{before}"),
                now,
            );
            if let Some(span) = pause {
                self.begin_hold(
                    memory,
                    HoldKind::Pause,
                    span.min(MAX_HOLD),
                    Some("READYLATCH_PAUSE"),
                    now,
                );
            }
        });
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
