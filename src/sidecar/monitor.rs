//! One watched container: its gate, and the record kept of what happens to it.

use std::{
    collections::HashSet,
    ffi::OsString,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    History, Verdict, history::wording, metrics::Metrics, saver::Saver, verdict::Results,
    work::Workers,
};
use crate::{
    api::{
        duration::rough,
        probe::{PerProbe, Probe},
        report::{Detail, Status},
    },
    check::progress::SampleError,
    config::{check::Address, container::Container},
    gate::{Gate, MonotonicMs, OverrideKind},
    state::{self, Folder, saved::Saved},
};

/// An app may reword its answer for every probe. After this many times we log it once a minute.
const FREE_REWORDINGS: u32 = 5;
const REWORDING_INTERVAL: Duration = Duration::from_secs(60);

pub struct ContainerMonitor {
    pub(super) config: Container,
    pub(super) workers: Workers,
    pub(super) metrics: Arc<Metrics>,
    state: Mutex<MonitorState>,
    saver: Option<Arc<Saver>>,
}

pub(super) struct MonitorState {
    pub gate: Gate,
    pub history: History,
    pub observed: Observations,
    /// The files in the markers' folder that the gate has taken in, and that are still there.
    pub messages: HashSet<OsString>,
    /// When the last pause or drain ended, or else when this process took up the gate. What the
    /// app did before then is not known.
    pub observed_since: MonotonicMs,
}

/// What this generation's probes have found, in words. A reset replaces it.
#[derive(Default)]
pub(super) struct Observations {
    pub latest: PerProbe<Option<Latest>>,
    /// What the startup checks last found, for `/livez` to say what it is waiting for.
    pub waiting_for: Results,
    /// The last result of the app's own readiness command.
    pub readiness_command: Option<Results>,
    /// Why the last look at the boot's progress saw nothing.
    pub sample_error: Option<SampleError>,
}

/// A probe's most recent answer.
pub(super) struct Latest {
    pub verdict: Verdict,
    pub since: MonotonicMs,
    pub asked_at: MonotonicMs,
    logged: String,
    logged_at: MonotonicMs,
    rewordings: u32,
}

impl ContainerMonitor {
    /// With a folder, the gate is kept saved there.
    pub(super) fn start(
        config: Container,
        (gate, history): (Gate, History),
        reuse_for: Duration,
        folder: Option<&Folder>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let (observed, messages) = Default::default();
        let monitor = Arc::new(Self {
            workers: Workers::new(&config, reuse_for),
            metrics,
            state: Mutex::new(MonitorState {
                gate,
                history,
                observed,
                messages,
                observed_since: state::now(),
            }),
            saver: folder.map(|folder| Arc::new(Saver::new(folder.clone()))),
            config,
        });
        if let Some(saver) = &monitor.saver {
            // Even a new gate is saved: its timers have begun.
            saver.changed();
            tokio::spawn(saver.clone().run(monitor.clone()));
        }
        monitor
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = &Address> {
        let checks = Probe::ALL.into_iter().flat_map(|probe| &self.config.checks[probe]);
        checks.map(|named| named.check.target.address())
    }

    /// The only way to the gate. No timer runs while we are idle, so this is also where the end of
    /// a pause or drain is noticed.
    pub(super) fn with_state<T>(
        &self,
        work: impl FnOnce(&mut MonitorState, MonotonicMs) -> T,
    ) -> T {
        let mut state = super::lock(&self.state);
        let now = state::now();
        for (kind, message) in
            [(OverrideKind::Pause, "the pause ran out"), (OverrideKind::Drain, "the drain ran out")]
        {
            if let Some(at) = state.gate.clear_expired(kind, now) {
                state.observed_since = at;
                self.announce(&mut state, message.into(), at);
            }
        }
        work(&mut state, now)
    }

    /// Logs a change of the gate, and puts it in the timeline and on disk.
    pub(super) fn announce(&self, state: &mut MonitorState, message: String, at: MonotonicMs) {
        tracing::info!(
            container = self.name(),
            generation = state.gate.generation().number,
            "{message}"
        );
        state.history.note(message, at);
        self.changed();
    }

    pub(super) fn announce_latch(&self, state: &mut MonitorState, at: MonotonicMs) {
        let took = rough(at.since(state.gate.generation().started_at));
        self.announce(state, format!("latched: ready after {took}, so liveness is enforced"), at);
    }

    /// Counts an answer, and logs it if it differs from the last.
    pub(super) fn record(&self, state: &mut MonitorState, verdict: &Verdict, now: MonotonicMs) {
        self.metrics.count_verdict(self.name(), verdict);
        state.history.track_failure(verdict, now);
        let slot = &mut state.observed.latest[verdict.probe];
        let (latest, is_news) = Latest::after(slot.take(), verdict, now);
        *slot = Some(latest);
        if is_news {
            let line = self.log(verdict);
            state.history.note_folding(line, state.gate.generation().started_at, now);
            self.changed();
        }
    }

    fn log(&self, verdict: &Verdict) -> String {
        let probe = verdict.probe.into_str();
        let line = match verdict.status {
            Status::Pass => format!("{probe} passes"),
            Status::Warn => {
                format!("{probe} passes with a warning: {}", verdict.message(Detail::Full))
            }
            Status::Fail => format!("{probe} fails: {}", verdict.message(Detail::Full)),
        };
        let (container, generation, status) =
            (self.name(), verdict.generation, verdict.status.into_str());
        let cause = verdict.cause().map(|cause| cause.into_str());
        let hint = verdict.reason.as_ref().and_then(|reason| reason.hint.as_deref());
        if verdict.status == Status::Fail {
            tracing::warn!(container, generation, probe, status, cause, hint, "{line}");
        } else {
            tracing::info!(container, generation, probe, status, cause, hint, "{line}");
        }
        line
    }

    pub(super) fn changed(&self) {
        if let Some(saver) = &self.saver {
            saver.changed();
        }
    }

    /// Whether the gate is on disk within that time.
    pub async fn flush(&self, limit: Duration) -> bool {
        match &self.saver {
            Some(saver) => saver.flush(limit).await,
            None => false,
        }
    }

    /// Saves again if someone has removed or changed our files.
    pub(super) async fn repair_files(&self, limit: Duration) {
        if let Some(saver) = self.saver.as_ref().filter(|saver| !saver.is_intact(self.name())) {
            saver.changed();
            saver.flush(limit).await;
        }
    }

    pub fn gate(&self) -> Gate {
        self.with_state(|state, _| state.gate.clone())
    }

    /// What is to be saved, and the messages that it makes needless.
    pub(super) fn snapshot(&self) -> (Saved<History>, Vec<OsString>) {
        let state = super::lock(&self.state);
        let saved = Saved::new(self.config.limits, state.gate.clone(), state.history.clone());
        (saved, state.messages.iter().cloned().collect())
    }

    pub(super) fn forget_messages(&self, removed: &[OsString]) {
        let mut state = super::lock(&self.state);
        for file_name in removed {
            state.messages.remove(file_name);
        }
    }
}

impl Latest {
    /// Also says whether the verdict is a change of state, and so worth a line in the log.
    fn after(previous: Option<Self>, verdict: &Verdict, now: MonotonicMs) -> (Self, bool) {
        let state = |verdict: &Verdict| (verdict.status, verdict.cause(), verdict.http_code());
        let message = verdict.message(Detail::Full);
        let verdict = verdict.clone();
        let Some(same) = previous.filter(|previous| state(&previous.verdict) == state(&verdict))
        else {
            return (
                Self {
                    verdict,
                    since: now,
                    asked_at: now,
                    logged: message,
                    logged_at: now,
                    rewordings: 0,
                },
                true,
            );
        };
        let same = Self { verdict, asked_at: now, ..same };
        let may_log =
            same.rewordings < FREE_REWORDINGS || now.since(same.logged_at) >= REWORDING_INTERVAL;
        if may_log && !wording(&message).eq(wording(&same.logged)) {
            (
                Self {
                    logged: message,
                    logged_at: now,
                    rewordings: same.rewordings.saturating_add(1),
                    ..same
                },
                true,
            )
        } else {
            (same, false)
        }
    }
}
