//! What changes a gate between probes: resets, pauses, drains, and markers in the state folder.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use serde::Deserialize;

use super::{
    container::ContainerMonitor,
    evidence::{self, Evidence},
    history::{ClosedBoot, History},
    state::{MonitorState, Observations},
};
use crate::{
    api::{
        control::{Ack, LivenessFailures, StandbySettings},
        duration::{MAX_OVERRIDE, rough},
        ending::{Ending, Observed},
        probe::Probe,
        redact,
        report::Detail,
        text,
    },
    gate::{MonotonicMs, OverrideKind},
    sidecar::{
        check::blocking,
        state::marker::{Content, MarkerFile},
    },
};

/// The kubelet waits on a hook without limit, so a stuck disk must not hold up its answer.
const SAVE_WAIT: Duration = Duration::from_millis(500);
const ATTACH_WAIT: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
#[error(
    "{what} would have no effect, because {container} has no {probe}Probe that asks the sidecar"
)]
pub struct NotOurProbe {
    what: &'static str,
    probe: Probe,
    container: String,
}

impl ContainerMonitor {
    /// The container has started. `pause` is the app's `READYLATCH_PAUSE`.
    pub async fn reset(&self, name: Option<&str>, pause: Option<Duration>) -> Ack {
        self.with_state(|state, now| state.reset(name, pause, now));
        self.acknowledge("the latch was reset".into()).await
    }

    /// Takes the files that this generation's hook has passed, with a name for each. If we have to
    /// wait for the look at them, they come into use later.
    pub async fn attach(
        self: &Arc<Self>,
        names: String,
        descriptors: Vec<OwnedFd>,
        detail: Detail,
    ) {
        // Only one look at a time, so that files which block can't use up our threads.
        let Ok(turn) = self.attaching.clone().try_lock_owned() else { return };
        let (monitor, generation) =
            (self.clone(), self.with_state(|state, _| state.gate.generation().number));
        let attach = tokio::spawn(async move {
            let files = blocking::run(move || evidence::accept(&names, descriptors));
            let Some(files) = files.await else { return };
            monitor.with_state(|state, now| {
                if state.gate.generation().number == generation {
                    state.evidence = Evidence::new(files, detail, now);
                }
            });
            drop(turn);
        });
        tokio::time::timeout(ATTACH_WAIT, attach).await.ok();
    }

    /// A resident has joined. Returns the settings if it is to stand in for us.
    pub fn offer_standby(&self, settings: StandbySettings) -> Option<StandbySettings> {
        self.with_state(|state, _| {
            (state.history.standby, state.is_unsaved) =
                (self.config.standby.then_some(settings), true);
            state.history.standby
        })
    }

    /// The app's own postStart hook has failed, so the kubelet is about to kill the app.
    pub async fn note_failed_hook(&self, how: &str) -> Ack {
        let how = redact::quote(how).unwrap_or_default();
        let message = format!("the app's own postStart hook failed: {how}");
        self.with_state(|state, now| {
            state.history.failed_hook = Some(how);
            state.announce(message.clone(), now);
        });
        self.acknowledge(message).await
    }

    pub async fn begin_override(
        &self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
    ) -> Result<Ack, NotOurProbe> {
        let (what, probe) = match kind {
            OverrideKind::Pause => ("a pause", Probe::Liveness),
            OverrideKind::Drain => ("a drain", Probe::Readiness),
        };
        if self.config.unfronted_probes.contains(&probe) {
            return Err(NotOurProbe { what, probe, container: self.name().into() });
        }
        let message = self.with_state(|state, now| state.begin_override(kind, span, reason, now));
        Ok(self.acknowledge(message).await)
    }

    pub async fn resume(&self, reason: Option<&str>) -> Ack {
        self.acknowledge(self.with_state(|state, now| state.resume(reason, now))).await
    }

    pub fn liveness_failures(&self) -> LivenessFailures {
        self.with_state(|state, _| {
            let failed_probe = state.history.failures(Probe::Liveness, Detail::Full);
            let in_a_row = failed_probe.as_ref().and_then(|it| it.count).unwrap_or_default();
            let observed = Observed { failed_probe, ..Observed::default() };
            let message =
                if in_a_row > 0 { Ending::of(&observed, None).message } else { String::new() };
            let (container, generation) = (self.name().into(), state.gate.generation().number);
            LivenessFailures { container, generation, in_a_row, message }
        })
    }

    /// Answers a control call once its change is on disk.
    async fn acknowledge(&self, message: String) -> Ack {
        let (generation, latched) =
            self.with_state(|state, _| (state.gate.generation().number, state.gate.is_latched()));
        let saved = self.flush(SAVE_WAIT).await;
        Ack {
            container: self.name().to_owned(),
            generation,
            latched,
            message,
            saved,
            needs_resident: self.config.needs_resident(),
        }
    }
}

impl MonitorState {
    /// Applies a file from the markers' folder, unless that has been done already.
    pub fn apply_marker_file(&mut self, file: &MarkerFile, now: MonotonicMs) {
        if !self.marker_files.insert(file.file_name.clone()) {
            return;
        }
        let before = *self.gate.generation();
        match &file.content {
            Content::Reset(marker) => {
                // The boot began when the hook ran, however late we hear of it.
                let at = marker.left_at().filter(|at| (before.started_at..=now).contains(at));
                self.reset(Some(&marker.name), marker.pause, at.unwrap_or(now));
                if self.gate.generation().number != before.number {
                    // An earlier time is not that of a new container, but of a hook outside any.
                    self.history.container_started_at =
                        marker.container_started_at().filter(|at| *at > before.started_at);
                }
            }
            Content::GateCopy { probe, saved, .. } => {
                if self.gate.merge(&saved.gate, *probe)
                    && let Ok(copy) = History::deserialize(&saved.notes)
                {
                    self.history.merge(copy, *probe);
                }
                if let (None, Some(at)) = (before.latched_at, self.gate.generation().latched_at) {
                    self.announce_latch(at);
                }
            }
        }
        // The next save removes the file.
        self.is_unsaved = true;
    }

    fn reset(&mut self, name: Option<&str>, pause: Option<Duration>, at: MonotonicMs) {
        let ended = *self.gate.generation();
        if !self.gate.reset(name, at) {
            return;
        }
        let closed = self.history.close_boot(&ended, &self.config, at);
        (self.observed, self.evidence) = (Observations::default(), Evidence::default());
        let (container, generation) = (&self.config.name, self.gate.generation().number);
        let began = format!(
            "postStart: generation {generation} began, latch cleared, so liveness waits until the app is {}",
            self.config.latch_on.word()
        );
        match closed {
            Some(ClosedBoot {
                ending: Ending { cause: ended_by, message, .. },
                probe_cause,
                story,
            }) => {
                let (ended_by, cause): (&str, _) =
                    (ended_by.into(), probe_cause.map(|it| it.into_str()));
                let line = format!("restarted: {message}");
                tracing::info!(
                    container,
                    generation,
                    restart = true,
                    ended_by,
                    cause,
                    "{line}; {story}; {began}"
                );
                self.history.note(format!("{line}; {began}"), at);
                self.is_unsaved = true;
            }
            None => self.announce(began, at),
        }
        if let Some(span) = pause.map(|span| span.min(MAX_OVERRIDE)) {
            self.begin_override(OverrideKind::Pause, span, Some("READYLATCH_PAUSE"), at);
        }
    }

    fn begin_override(
        &mut self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
        now: MonotonicMs,
    ) -> String {
        let what = match kind {
            OverrideKind::Pause => "liveness paused",
            OverrideKind::Drain => "draining",
        };
        self.gate.begin_override(kind, span, reason.and_then(text::quote), now);
        self.announce_with_reason(format!("{what} for {}", rough(span)), reason, now)
    }

    fn resume(&mut self, reason: Option<&str>, now: MonotonicMs) -> String {
        let kinds = [OverrideKind::Pause, OverrideKind::Drain];
        let ended = match kinds.map(|kind| self.gate.end_override(kind, now)) {
            [true, true] => "the pause and the drain",
            [true, false] => "the pause",
            [false, true] => "the drain",
            [false, false] => return "neither paused nor draining".into(),
        };
        self.observed_since = now;
        self.announce_with_reason(format!("resumed, which ended {ended}"), reason, now)
    }

    fn announce_with_reason(&mut self, what: String, why: Option<&str>, at: MonotonicMs) -> String {
        let message = why.and_then(text::quote).map(|why| format!("{what}: {why}")).unwrap_or(what);
        self.announce(message.clone(), at);
        message
    }
}
