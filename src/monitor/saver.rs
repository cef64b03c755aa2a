//! Keeps a gate and its checks on disk without ever making a probe wait for long.

use std::{
    env,
    ffi::OsString,
    fs, io,
    sync::{Arc, Mutex},
    time::Duration,
};

use model::config::Container;
use runtime::{lock, threads};
use tokio::{sync::watch, time::timeout};

use super::{history::History, state::MonitorState};
use crate::state::{
    self, FileId, Folder,
    saved::{LoadError, Saved},
};

/// Counts the changes made and the changes written.
pub(crate) struct Saver {
    pub folder: Folder,
    wanted: watch::Sender<u64>,
    /// The newest change whose write has ended, and whether it succeeded.
    written: watch::Sender<(u64, bool)>,
    ids: Mutex<FileIds>,
}

#[derive(Clone, Copy, Default)]
struct FileIds {
    gate: Option<FileId>,
    checks: Option<FileId>,
}

impl Saver {
    pub(crate) fn start(folder: Folder, state: Arc<Mutex<MonitorState>>) -> Arc<Self> {
        // Even a new gate is saved, because its timers have begun.
        let (wanted, written) = (watch::Sender::new(1), watch::Sender::new((0, true)));
        let saver = Arc::new(Self { folder, wanted, written, ids: Mutex::default() });
        tokio::spawn(saver.clone().run(state));
        saver
    }

    pub(crate) fn changed(&self) {
        self.wanted.send_modify(|change| *change += 1);
    }

    /// Saves again if someone has removed or changed our files.
    pub(crate) async fn repair(&self, container: &str, limit: Duration) {
        let FileIds { gate, checks } = *lock(&self.ids);
        let is_intact = FileId::matches(gate, &self.folder.gate_file(container))
            && FileId::matches(checks, &self.folder.checks_file(container));
        if !is_intact {
            self.changed();
            self.flush(limit).await;
        }
    }

    /// Whether every change so far is on disk within that time.
    pub(crate) async fn flush(&self, limit: Duration) -> bool {
        let wanted = *self.wanted.borrow();
        let mut written = self.written.subscribe();
        let caught_up = timeout(limit, written.wait_for(|(change, _)| *change >= wanted)).await;
        caught_up.is_ok_and(|written| written.is_ok_and(|written| written.1))
    }

    /// One write at a time, each of the newest state, so an old one can't overtake a new one.
    async fn run(self: Arc<Self>, state: Arc<Mutex<MonitorState>>) {
        let (mut wanted, config) = (self.wanted.subscribe(), lock(&state).config.clone());
        loop {
            let (done, was_working) = *self.written.borrow();
            let Ok(change) = wanted.wait_for(|change| *change > done).await.map(|change| *change)
            else {
                return;
            };
            // The markers are listed first, so that the saved gate has taken in each of them.
            let markers = Vec::from_iter(lock(&state).markers.iter().cloned());
            let (saver, copy, saved) = (self.clone(), config.clone(), lock(&state).snapshot());
            let write = move || saver.write(&copy, &saved, markers);
            let result =
                threads::unblock(write).await.unwrap_or_else(|| Err(io::Error::other("a panic")));
            let container = config.name.as_str();
            match &result {
                Ok(removed) => {
                    lock(&state).markers.retain(|file_name| !removed.contains(file_name));
                    if !was_working {
                        tracing::info!(container, "the state is being saved again");
                    }
                }
                Err(error) if was_working => tracing::warn!(
                    container,
                    "can't save the state, so it would not survive a restart of the sidecar: {error}"
                ),
                Err(_) => {}
            }
            self.written.send_replace((change, result.is_ok()));
        }
    }

    /// Returns the markers that it has removed. Until the gate is on disk, they are the only
    /// record of what they say.
    fn write(
        &self,
        config: &Container,
        saved: &Saved<History>,
        mut markers: Vec<OsString>,
    ) -> io::Result<Vec<OsString>> {
        let folder = &self.folder;
        let gate = Some(folder.save(&config.name, saved)?);
        let mut checks = lock(&self.ids).checks;
        if !FileId::matches(checks, &folder.checks_file(&config.name)) {
            checks = Some(folder.save_checks(config)?);
        }
        *lock(&self.ids) = FileIds { gate, checks };
        markers.retain(|file_name| folder.remove_marker(file_name));
        Ok(markers)
    }
}

/// How this process came to be serving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StartReason {
    /// The sidecar's container has started, so nothing answered for some time before.
    Container,
    /// The supervisor has replaced a process that died, and kept the probes waiting meanwhile.
    Replacement,
}

/// The state as it was saved, or a new one.
pub(super) fn restore(
    folder: Option<&Folder>,
    config: Container,
    start: StartReason,
) -> MonitorState {
    let container = config.name.as_str();
    let saved = folder.and_then(|folder| {
        folder.load(container).unwrap_or_else(|why| {
            if matches!(why, LoadError::OtherPod) {
                folder.set_aside_leftovers(container);
            }
            let kept = match folder.set_aside(container) {
                Ok(path) => format!("set aside as {}", path.display()),
                Err(error) => format!("ignored ({error})"),
            };
            tracing::warn!(container, "the saved state was {kept}: {why}");
            None
        })
    });
    let (is_new, policy, now) = (saved.is_none(), config.policy(), state::now());
    let mut state = MonitorState::new(config, policy, saved);
    let MonitorState { config, gate, history, .. } = &mut state;
    let has_new_sandbox = history.note_sandbox(sandbox(), now);
    let message = match start {
        _ if is_new => return state,
        _ if has_new_sandbox => "the pod has a new sandbox; the sidecar has loaded its saved state",
        StartReason::Container => {
            history.note_outage(now);
            "the sidecar was down; it has restarted and loaded its saved state"
        }
        StartReason::Replacement => {
            "the serving process died; its replacement loaded the saved state"
        }
    };
    let (container, generation, latched) = (&*config.name, gate.run().number, gate.is_latched());
    tracing::info!(container, generation, latched, "{message}");
    history.note_or_count(message.into(), gate.run().started_at, now);
    state
}

/// A new sandbox has a new network. Its number and its address can both be reused, and the change
/// then goes unnoticed.
fn sandbox() -> String {
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {}", network.display(), env::var("POD_IP").unwrap_or_default())
}
