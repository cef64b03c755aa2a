//! Does what the gates ask: runs and shares checks, words the answers, and keeps history and
//! metrics. It decides nothing about a probe.
//!
//! A [`Sidecar`] has one [`ContainerMonitor`] for each container. Begin at `container.rs`, which takes a
//! probe through the gate.
//!
//! | file | job |
//! |---|---|
//! | `work` | does what a ticket names, in a `flight` that callers share |
//! | `state` | holds the gate, gives it each result, and logs what changes |
//! | `wording` | puts the gate's decision into words, which makes it an `answer` |
//! | `control` | takes the postStart reset, a pause and a drain |
//! | `history` | remembers the past runs, and each probe's `streak` of failures |
//! | `app_files` | reads the app's cgroup, and writes its termination log |
//! | `saver` | keeps the state on disk, off the probe's path |
//! | `status`, `state_log`, `metrics` | show all of this |

mod answer;
mod app_files;
mod container;
mod control;
mod flight;
mod history;
pub(crate) mod metrics;
mod saver;
mod state;
mod state_log;
mod status;
mod streak;
#[cfg(test)]
pub(crate) mod tests;
mod wording;
mod work;

use std::{
    collections::HashSet,
    ffi::OsString,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use model::{
    Probe, RefusalReason, SidecarStatus, VERSION,
    config::{Address, Container},
    text,
};
use runtime::lock;

use self::metrics::{CallKind, Metrics, Snapshot};
pub(crate) use self::{
    answer::Answer,
    container::ContainerMonitor,
    flight::SingleFlight,
    history::History,
    saver::StartReason,
    state::MonitorState,
    work::{Cutoff, Environment},
};
use crate::{
    check::peers::Controller,
    state::{Folder, now, timestamp},
};

pub(crate) struct Sidecar {
    pub containers: Vec<Arc<ContainerMonitor>>,
    pub metrics: Arc<Metrics>,
    folder: Option<Folder>,
    /// Files in the markers' folder that fit no gate and can't be removed.
    stray_markers: Mutex<HashSet<OsString>>,
}

impl Sidecar {
    pub(crate) fn start(
        containers: Vec<Container>,
        reuse_for: Duration,
        folder: Option<Folder>,
        start: StartReason,
        controller: Option<Controller>,
    ) -> prometheus::Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let env = Environment { reuse_for, metrics: metrics.clone(), runner: None, controller };
        let watch = |container| {
            let state = saver::restore(folder.as_ref(), container, start);
            ContainerMonitor::start(state, folder.as_ref(), env.clone())
        };
        let containers = containers.into_iter().map(watch).collect();
        let sidecar = Self { containers, metrics, folder, stray_markers: Mutex::default() };
        sidecar.read_markers();
        Ok(sidecar)
    }

    /// Takes in what hooks and probes have left in the state folder, and says whether it could be
    /// read. This comes before every request, because a hook's call may never have reached us.
    /// The folder is nearly always empty and in the kernel's cache, so the read does not wait.
    pub(crate) fn read_markers(&self) -> bool {
        let Some(folder) = &self.folder else { return true };
        let Ok(markers) = folder.markers() else { return false };
        for file in markers {
            match self.find(file.container()) {
                Ok(monitor) => monitor.with_state(|state, now| state.apply_marker(&file, now)),
                Err(_) if lock(&self.stray_markers).contains(&file.file_name) => {}
                Err(error) => {
                    tracing::error!(
                        "a postStart hook left a marker for a container that we do not watch: {error}"
                    );
                    self.metrics.count_refusal(CallKind::Hook, RefusalReason::UnknownContainer);
                    if !folder.remove_marker(&file.file_name) {
                        lock(&self.stray_markers).insert(file.file_name);
                    }
                }
            }
        }
        true
    }

    pub(crate) fn notice_stops(&self) {
        for monitor in &self.containers {
            monitor.with_state(MonitorState::notice_stop);
        }
    }

    /// We have been told to stop, perhaps because the whole pod has.
    pub(crate) fn note_signal(&self) {
        for monitor in &self.containers {
            monitor.with_state(|state, now| {
                state.history.note_signal(now);
                state.is_unsaved = true;
            });
        }
    }

    /// Puts back any saved gate or checks that have been removed or changed.
    pub(crate) async fn repair_files(&self, limit: Duration) {
        let repairs = self
            .containers
            .iter()
            .filter_map(|monitor| Some(monitor.saver.as_ref()?.repair(monitor.name(), limit)));
        join_all(repairs).await;
    }

    pub(crate) async fn status(
        &self,
        container: Option<&str>,
    ) -> Result<SidecarStatus, UnknownContainer> {
        let chosen = match container {
            Some(_) => std::slice::from_ref(self.find(container)?),
            None => &self.containers,
        };
        let containers = join_all(chosen.iter().map(|monitor| monitor.status())).await;
        Ok(SidecarStatus { version: VERSION.into(), now: timestamp(now()), containers })
    }

    pub(crate) fn render_metrics(&self) -> prometheus::Result<String> {
        let snapshots = self.containers.iter().map(|monitor| {
            monitor.with_state(|state, now| Snapshot {
                name: monitor.name(),
                gate: state.gate.clone(),
                now,
                hold: status::hold(state, now),
                vitals: state.app_files.vitals(now),
                resident_connected: monitor.is_resident_connected(state),
            })
        });
        self.metrics.render(&Vec::from_iter(snapshots))
    }

    pub(crate) fn find(
        &self,
        name: Option<&str>,
    ) -> Result<&Arc<ContainerMonitor>, UnknownContainer> {
        find_container(&self.containers, name, |monitor| monitor.name())
    }

    /// Where the apps listen, as far as the checks tell.
    pub(crate) fn app_addresses(&self) -> HashSet<Address> {
        let configs = self.containers.iter().map(|monitor| &monitor.config);
        let checks = configs.flat_map(|config| Probe::ALL.map(|probe| &config.checks[probe]));
        checks.flatten().filter_map(|named| named.check.target.address().cloned()).collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum UnknownContainer {
    #[error("no container is named `{name}`; this sidecar watches: {known}")]
    NoSuchName { name: String, known: String },
    #[error("name a container with ?container= or --container; this sidecar watches: {known}")]
    NotNamed { known: String },
}

/// The name may be left out if there is one container.
pub(crate) fn find_container<'a, T>(
    all: &'a [T],
    name: Option<&str>,
    name_of: fn(&T) -> &str,
) -> Result<&'a T, UnknownContainer> {
    let known = || Vec::from_iter(all.iter().map(name_of)).join(", ");
    match (name, all) {
        (None, [only]) => Ok(only),
        (None, _) => Err(UnknownContainer::NotNamed { known: known() }),
        (Some(name), _) => all.iter().find(|it| name_of(it) == name).ok_or_else(|| {
            UnknownContainer::NoSuchName { name: text::one_line(name, 63), known: known() }
        }),
    }
}
