//! What a hook or a person asks of a container's gate: the postStart reset, a pause, a drain, and their end.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use gate::OverrideKind;
use model::{
    Ack, Detail, LivenessFailures, MonotonicMs, NotOurProbe, Observed, Probe, StandbySettings,
    duration::{MAX_OVERRIDE, rough},
    redact, text,
};
use runtime::threads;
use serde::Deserialize;
use tokio::time::timeout;

use super::{
    app_files::{self, AppFiles},
    container::ContainerMonitor,
    history::{ClosedRun, History},
    state::{MonitorState, Recent},
};
use crate::state::saved::{Content, Marker};

/// The kubelet waits on a hook without limit, so a stuck disk must not hold up its answer.
const SAVE_WAIT: Duration = Duration::from_millis(500);
const ATTACH_WAIT: Duration = Duration::from_millis(200);

impl ContainerMonitor {
    /// The container has started. `pause` is the app's `READYLATCH_PAUSE`.
    pub(crate) async fn reset(&self, name: Option<&str>, pause: Option<Duration>) -> Ack {
        self.with_state(|state, now| state.reset(name, pause, now));
        self.acknowledge("the latch was reset".into()).await
    }

    /// Takes the files that this run's hook has passed, with a name for each. If their
    /// validation takes over 200 ms, it finishes in the background.
    pub(crate) async fn attach(
        self: &Arc<Self>,
        names: String,
        files: Vec<OwnedFd>,
        detail: Detail,
    ) {
        // A file may block whoever looks at it, so only one validation runs at a time.
        let Ok(turn) = self.attaching.clone().try_lock_owned() else { return };
        let (monitor, run) = (self.clone(), self.with_state(|state, _| state.gate.run().number));
        let attach = tokio::spawn(async move {
            let files = threads::unblock(move || app_files::accept(&names, files));
            let Some(files) = files.await else { return };
            monitor.with_state(|state, now| {
                if state.gate.run().number == run {
                    state.app_files = AppFiles::new(files, detail, now);
                }
            });
            drop(turn);
        });
        timeout(ATTACH_WAIT, attach).await.ok();
    }

    /// A resident has joined. Returns the settings if it is to stand in for us.
    pub(crate) fn offer_standby(&self, settings: StandbySettings) -> Option<StandbySettings> {
        let standby = self.config.standby.then_some(settings);
        self.with_state(|state, _| (state.history.standby, state.is_unsaved) = (standby, true));
        standby
    }

    /// The app's own postStart hook has failed, so the kubelet is about to kill the app.
    pub(crate) async fn note_failed_hook(&self, how: &str) -> Ack {
        let how = redact::quote(how).unwrap_or_default();
        let message = format!("the app's own postStart hook failed: {how}");
        self.with_state(|state, now| {
            state.history.failed_hook = Some(how);
            state.announce(message.clone(), now);
        });
        self.acknowledge(message).await
    }

    pub(crate) async fn begin_override(
        &self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
    ) -> Result<Ack, NotOurProbe> {
        if self.config.probes_not_redirected.contains(&kind.probe()) {
            return Err(NotOurProbe { probe: kind.probe(), container: self.name().into() });
        }
        let message = self.with_state(|state, now| state.begin_override(kind, span, reason, now));
        Ok(self.acknowledge(message).await)
    }

    pub(crate) async fn resume(&self, reason: Option<&str>) -> Ack {
        let message = self.with_state(|state, now| {
            let ended = match OverrideKind::ALL.map(|kind| state.gate.end_override(kind, now)) {
                [true, true] => "the pause and the drain",
                [true, false] => "the pause",
                [false, true] => "the drain",
                [false, false] => return "neither paused nor draining".into(),
            };
            state.observed_since = now;
            state.announce_with_reason(format!("resumed, which ended {ended}"), reason, now)
        });
        self.acknowledge(message).await
    }

    /// For the preStop hook, which has to tell whether liveness is what ends the app.
    pub(crate) fn liveness_failures(&self) -> LivenessFailures {
        self.with_state(|state, _| {
            let failed_probe = state.history.failures(Probe::Liveness, Detail::Full);
            let in_a_row = failed_probe.as_ref().and_then(|it| it.count).unwrap_or_default();
            let message = Observed { failed_probe, ..Observed::default() }.ending().message;
            let (container, generation) = (self.name().into(), state.gate.run().number);
            let message = if in_a_row > 0 { message } else { String::new() };
            LivenessFailures { container, generation, in_a_row, message }
        })
    }

    /// Answers a control call once its change is on disk.
    async fn acknowledge(&self, mut message: String) -> Ack {
        let (generation, latched) =
            self.with_state(|state, _| (state.gate.run().number, state.gate.is_latched()));
        let saved = self.flush(SAVE_WAIT).await;
        if !saved && self.saver.is_some() {
            message += "; the state could not be saved";
        }
        let (container, needs_resident) = (self.name().into(), self.config.needs_resident());
        Ack { container, generation, latched, message, saved, needs_resident }
    }
}

impl MonitorState {
    /// Begins a new run with no latch, and files the last one in the history.
    fn reset(&mut self, name: Option<&str>, pause: Option<Duration>, at: MonotonicMs) {
        let ended = *self.gate.run();
        if !self.gate.reset(name, at) {
            return;
        }
        // A check that has passed in an earlier run is not set up wrongly in this one.
        self.recent = Recent { last_pass_took: self.recent.last_pass_took, ..Recent::default() };
        (self.app_files, self.is_unsaved) = (AppFiles::default(), true);
        let (container, generation) = (&self.config.name, self.gate.run().number);
        let began = format!(
            "postStart: generation {generation} began, latch cleared, so liveness waits until the app is {}",
            self.config.latch_on.word()
        );
        match self.history.close_run(&ended, &self.config, at) {
            Some(ClosedRun { ending, probe_cause, story }) => {
                let ended_by: &str = ending.cause.into();
                let (cause, line) =
                    (probe_cause.map(|it| it.into_str()), format!("restarted: {}", ending.message));
                tracing::info!(
                    container,
                    generation,
                    restart = true,
                    ended_by,
                    cause,
                    "{line}; {story}; {began}"
                );
                self.history.note(format!("{line}; {began}"), at);
            }
            None => self.announce(began, at),
        }
        if let Some(span) = pause.map(|span| span.min(MAX_OVERRIDE)) {
            self.begin_override(OverrideKind::Pause, span, Some("READYLATCH_PAUSE"), at);
        }
    }

    /// Takes in what a hook or a fallback has left in the state folder, unless that has been done already.
    pub(crate) fn apply_marker(&mut self, marker: &Marker, now: MonotonicMs) {
        if !self.markers.insert(marker.file_name.clone()) {
            return;
        }
        let before = *self.gate.run();
        match &marker.content {
            Content::Reset(reset) => {
                // The boot began when the hook ran, however late we hear of it.
                let at = reset.left_at().filter(|at| (before.started_at..=now).contains(at));
                self.reset(Some(&reset.name), reset.pause, at.unwrap_or(now));
                if self.gate.run().number != before.number {
                    // A hook that is run by hand gives the start of a container that was already running,
                    // so we keep only a time that is later than the previous reset.
                    self.history.container_started_at =
                        reset.container_started_at().filter(|at| *at > before.started_at);
                }
            }
            Content::GateCopy { probe, saved, .. } => {
                if self.gate.merge(&saved.gate, *probe)
                    && let Ok(copy) = History::deserialize(&saved.notes)
                {
                    self.history.merge(copy, *probe);
                }
                self.announce_latch(&before);
            }
        }
        // The next save removes the file.
        self.is_unsaved = true;
    }

    fn begin_override(
        &mut self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
        now: MonotonicMs,
    ) -> String {
        let what = if kind == OverrideKind::Pause { "liveness paused" } else { "draining" };
        self.gate.begin_override(kind, span, reason.and_then(text::quote), now);
        self.announce_with_reason(format!("{what} for {}", rough(span)), reason, now)
    }

    /// No timer runs while we are idle, so the end of a pause or a drain is noticed afterwards.
    pub(super) fn clear_expired(&mut self, now: MonotonicMs) {
        for (kind, name) in OverrideKind::ALL.into_iter().zip(["pause", "drain"]) {
            if let Some(at) = self.gate.clear_expired(kind, now) {
                self.observed_since = at;
                self.announce(format!("the {name} ran out"), at);
            }
        }
    }

    fn announce_with_reason(&mut self, what: String, why: Option<&str>, at: MonotonicMs) -> String {
        let message = why.and_then(text::quote).map(|why| format!("{what}: {why}")).unwrap_or(what);
        self.announce(message.clone(), at);
        message
    }
}
