//! Does what the gates ask: runs and shares checks, words the answers, and keeps history and
//! metrics. It decides nothing about a probe.

mod control;
mod history;
pub mod metrics;
mod monitor;
mod probes;
mod saver;
mod single_flight;
mod standalone;
mod status;
mod verdict;
mod wording;
mod work;

use std::{
    collections::HashSet,
    ffi::OsString,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

pub use history::History;
pub use monitor::ContainerMonitor;
pub use probes::Cutoff;
pub use saver::StartReason;
pub use standalone::Standalone;
pub use verdict::Verdict;

use self::metrics::Metrics;
use crate::{
    api::{control::RefusalReason, text},
    config::{check::Address, container::Container},
    state::Folder,
};

pub struct Sidecar {
    pub containers: Vec<Arc<ContainerMonitor>>,
    pub metrics: Arc<Metrics>,
    folder: Option<Folder>,
    /// Files in the markers' folder that fit no gate and can't be removed.
    stray_messages: Mutex<HashSet<OsString>>,
}

#[derive(Debug, thiserror::Error)]
pub enum UnknownContainer {
    #[error("no container is named `{name}`; this sidecar watches: {known}")]
    NoSuchName { name: String, known: String },
    #[error("name a container with ?container= or --container; this sidecar watches: {known}")]
    NotNamed { known: String },
}

impl Sidecar {
    pub fn start(
        containers: Vec<Container>,
        reuse_for: Duration,
        folder: Option<Folder>,
        start: StartReason,
    ) -> prometheus::Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let watch = |container| {
            let restored = saver::restore(folder.as_ref(), &container, start);
            ContainerMonitor::start(
                container,
                restored,
                reuse_for,
                folder.as_ref(),
                metrics.clone(),
            )
        };
        let containers = containers.into_iter().map(watch).collect();
        let sidecar = Self { containers, metrics, folder, stray_messages: Mutex::default() };
        sidecar.read_messages();
        Ok(sidecar)
    }

    /// Takes in what hooks and probes have left in the state folder, and says whether it could be
    /// read. This comes before every request, because a hook's call may never have reached us.
    /// The folder is nearly always empty and in the kernel's cache, so the read does not wait.
    pub fn read_messages(&self) -> bool {
        let Some(folder) = &self.folder else { return true };
        let Ok(messages) = folder.messages() else { return false };
        for message in messages {
            match self.find(message.container()) {
                Ok(monitor) => monitor.take_in(&message),
                Err(_) if lock(&self.stray_messages).contains(&message.file_name) => {}
                Err(error) => {
                    tracing::error!("a postStart hook left a marker that fits no gate: {error}");
                    self.metrics
                        .count_refusal(metrics::CallKind::Hook, RefusalReason::UnknownContainer);
                    if !folder.remove_message(&message.file_name) {
                        lock(&self.stray_messages).insert(message.file_name);
                    }
                }
            }
        }
        true
    }

    /// Puts back any saved gate or checks that have been removed or changed.
    pub async fn repair_files(&self, limit: Duration) {
        let repairs = self.containers.iter().map(|monitor| monitor.repair_files(limit));
        futures_util::future::join_all(repairs).await;
    }

    pub fn find(&self, name: Option<&str>) -> Result<&Arc<ContainerMonitor>, UnknownContainer> {
        let found = match (name, self.containers.as_slice()) {
            (None, [only]) => Some(only),
            (None, _) => None,
            (Some(name), all) => all.iter().find(|monitor| monitor.name() == name),
        };
        found.ok_or_else(|| {
            let known =
                self.containers.iter().map(|monitor| monitor.name()).collect::<Vec<_>>().join(", ");
            match name {
                Some(name) => {
                    UnknownContainer::NoSuchName { name: text::one_line(name, 63), known }
                }
                None => UnknownContainer::NotNamed { known },
            }
        })
    }

    /// Where the apps listen, as far as the checks tell.
    pub fn app_addresses(&self) -> Vec<Address> {
        let mut addresses = Vec::new();
        for address in self.containers.iter().flat_map(|monitor| monitor.addresses()) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }
}

/// A panic in one request must not take every later one with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
