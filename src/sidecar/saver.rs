//! Keeps a gate on disk without ever making a probe wait for long.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::timeout};

use super::{History, Watched};
use crate::{
    config::container::Container,
    gate::Gate,
    state::{self, Folder, saved::Saved},
};

/// Counts the changes made and the changes written.
pub struct Saver {
    wanted: watch::Sender<u64>,
    /// The newest change whose write has ended, and whether it succeeded.
    written: watch::Sender<(u64, bool)>,
}

impl Saver {
    pub fn new() -> Self {
        Self { wanted: watch::Sender::new(0), written: watch::Sender::new((0, true)) }
    }

    pub fn changed(&self) {
        self.wanted.send_modify(|change| *change += 1);
    }

    /// Whether every change so far is on disk within that time.
    pub async fn flush(&self, patience: Duration) -> bool {
        let wanted = *self.wanted.borrow();
        let mut written = self.written.subscribe();
        let caught_up = timeout(patience, written.wait_for(|(change, _)| *change >= wanted)).await;
        caught_up.is_ok_and(|written| written.is_ok_and(|written| written.1))
    }

    /// One write at a time, each of the newest state, so an old one can't overtake a new one.
    pub async fn run(&self, watched: &Arc<Watched>, folder: Folder) {
        let mut wanted = self.wanted.subscribe();
        loop {
            let (done, was_working) = *self.written.borrow();
            let Ok(change) = wanted.wait_for(|change| *change > done).await.map(|change| *change)
            else {
                return;
            };
            let (saved, watched_there, folder) =
                (watched.snapshot(), watched.clone(), folder.clone());
            let write = tokio::task::spawn_blocking(move || {
                let written = folder.save(watched_there.name(), &saved);
                // Until the reset is on disk, its marker is the only record of it.
                if written.is_ok() {
                    folder.remove_markers(|marker| saved.gate.has_reset_for(&marker.name));
                }
                written
            });
            let result = write.await.unwrap_or_else(|error| Err(error.into()));
            let container = watched.name();
            match &result {
                Err(error) if was_working => {
                    tracing::warn!(
                        container,
                        "can't save the gate, so it would not survive a restart of the sidecar: {error}"
                    );
                }
                Ok(()) if !was_working => {
                    tracing::info!(container, "the gate is being saved again")
                }
                _ => {}
            }
            self.written.send_replace((change, result.is_ok()));
        }
    }
}

/// The gate as it was saved, or a new one.
pub fn restore(folder: Option<&Folder>, config: &Container) -> (Gate, History) {
    let container = config.name.as_str();
    let saved = folder.and_then(|folder| {
        folder.load(container).unwrap_or_else(|why| {
            let kept = match folder.set_aside(container) {
                Ok(path) => format!("set aside as {}", path.display()),
                Err(error) => format!("ignored ({error})"),
            };
            tracing::warn!(container, "the saved gate was {kept}: {why}");
            None
        })
    });
    let now = state::now();
    let Some(Saved::<History> { gate, notes: mut history, .. }) = saved else {
        return (Gate::new(config.policy(), now), History::default());
    };
    let mut gate = gate.with_policy(config.policy());
    if history.has_exec_readiness {
        gate.recall_readiness_command();
    }
    let message = "the sidecar restarted and took up the saved gate";
    tracing::info!(
        container,
        generation = gate.generation().number,
        latched = gate.is_latched(),
        "{message}"
    );
    history.note_folding(message.into(), gate.generation().started_at, now);
    (gate, history)
}
