//! One container's part of a sidecar, inside a `readylatch probe` whose sidecar does not answer.
//!
//! It is rebuilt from the state folder and runs the same gate and the same checks, so it reaches
//! the same verdict. What it learns is left in the folder, for the next probe and for the sidecar.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    history::History, metrics::Metrics, monitor::ContainerMonitor, saver, state::MonitorState,
};
use crate::{
    api::{
        DEFAULT_CONTAINER,
        probe::{PerProbe, Probe},
    },
    config::container::Container,
    gate::{Gate, Generation, Source},
    state::{self, Folder},
};

pub struct Standalone {
    pub monitor: Arc<ContainerMonitor>,
    /// Where a change is left, and what it would be a change from. `None` if the checks can't
    /// be run, so that what we learn is not to be trusted.
    origin: Option<(Folder, Generation)>,
}

impl Standalone {
    /// `can_check` is false where this process may not open the connections that checks need.
    pub fn load(
        folder: Option<&Folder>,
        container: Option<&str>,
        can_check: bool,
    ) -> prometheus::Result<Self> {
        let name = container.map(String::from).or_else(|| folder?.only_container());
        let name = name.unwrap_or_else(|| DEFAULT_CONTAINER.into());
        // Markers first: one is removed only after the gate that has taken it in is saved.
        let marker_files = folder.and_then(|folder| folder.marker_files().ok()).unwrap_or_default();
        let saved = folder.and_then(|folder| folder.load::<History>(&name).ok()?);
        let checks = folder.and_then(|folder| folder.load_checks(&name));
        let can_check = can_check && checks.is_some();

        let limits = saved.as_ref().map(|saved| saved.limits).unwrap_or_default();
        let config = checks.unwrap_or_else(|| Container { name, limits, ..Container::default() });
        let mut policy = config.policy();
        if !can_check {
            let source = if folder.is_some() { Source::Unavailable } else { Source::Unknown };
            policy.sources = PerProbe::from_fn(|_| source);
        }
        let (gate, history) = saved
            .map_or_else(|| (Gate::new(policy, state::now()), History::default()), saver::unpack);
        let mut state = MonitorState::new(config, gate.with_policy(policy), history);
        for file in &marker_files {
            if file.container().is_none_or(|name| name == state.config.name) {
                state.apply_marker_file(file, state::now());
            }
        }
        let origin = folder.filter(|_| can_check).cloned().zip(Some(*state.gate.generation()));
        let monitor = ContainerMonitor::start(state, Duration::ZERO, None, Metrics::new()?.into());
        Ok(Self { monitor, origin })
    }

    /// Waits for background work until the deadline, and leaves what has been learned in the
    /// folder. If that fails, the next probe learns the same again.
    pub async fn finish(&self, probe: Probe, deadline: Instant) {
        timeout_at(deadline, self.monitor.workers.finish_background_work()).await.ok();
        let saved = self.monitor.with_state(|state, _| state.snapshot());
        if let Some((folder, loaded)) = &self.origin
            && saved.gate.generation() != loaded
        {
            folder.leave_gate_copy(self.monitor.name(), probe, &saved).ok();
        }
    }
}
