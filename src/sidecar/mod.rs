//! Does what the gates ask: runs and shares checks, words the answers, and keeps history and
//! metrics. It decides nothing about a probe.

mod control;
mod flight;
mod history;
pub mod metrics;
mod probes;
mod saver;
mod status;
mod verdict;
mod watched;
mod wording;
mod work;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

pub use history::History;
pub use probes::Cutoff;
pub use verdict::Verdict;
pub use watched::Watched;

use self::metrics::Metrics;
use crate::{
    api::text,
    config::{check::Address, container::Container},
    state::Folder,
};

pub struct Sidecar {
    pub containers: Vec<Arc<Watched>>,
    pub metrics: Arc<Metrics>,
}

impl Sidecar {
    /// Call this once the listeners are bound. A hook leaves its marker before it calls, so any
    /// reset is then either in the folder already or will get through.
    pub fn start(
        containers: Vec<Container>,
        reuse_for: Duration,
        folder: Option<&Folder>,
    ) -> prometheus::Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let watch = |container| Watched::start(container, reuse_for, folder, metrics.clone());
        let sidecar = Self { containers: containers.into_iter().map(watch).collect(), metrics };
        if let Some(folder) = folder {
            sidecar.pick_up_markers(folder);
        }
        Ok(sidecar)
    }

    fn pick_up_markers(&self, folder: &Folder) {
        for marker in folder.markers() {
            match self.find(marker.container.as_deref()) {
                Ok(watched) => watched.restart(Some(&marker.name), marker.pause),
                Err(error) => {
                    tracing::error!("a postStart hook left a marker that fits no gate: {error}");
                    self.metrics
                        .count_refusal(metrics::Call::Hook, metrics::Refused::UnknownContainer);
                    folder.remove_markers(|other| *other == marker);
                }
            }
        }
    }

    pub fn find(&self, name: Option<&str>) -> Result<&Arc<Watched>, String> {
        let found = match (name, self.containers.as_slice()) {
            (None, [only]) => Some(only),
            (None, _) => None,
            (Some(name), all) => all.iter().find(|watched| watched.name() == name),
        };
        found.ok_or_else(|| {
            let known = self.containers.iter().map(|watched| watched.name()).collect::<Vec<_>>().join(", ");
            match name {
                Some(name) => format!("no container is named `{}`; this sidecar watches: {known}", text::one_line(name, 63)),
                None => format!("name a container with ?container= or --container; this sidecar watches: {known}"),
            }
        })
    }

    /// Where the apps listen, as far as the checks tell.
    pub fn app_addresses(&self) -> Vec<Address> {
        let mut addresses = Vec::new();
        for address in self.containers.iter().flat_map(|watched| watched.addresses()) {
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
