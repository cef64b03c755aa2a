//! One container's part of a sidecar, inside a `readylatch probe` or a standby, while the sidecar
//! does not answer.
//!
//! It is rebuilt from the state folder and runs the same gate and the same checks, so it reaches
//! the same verdict. What it learns is left in the folder, for the next probe and for the sidecar.

use std::{sync::Arc, time::Duration};

use gate::{Gate, Source};
use model::{DEFAULT_CONTAINER, PerProbe, Probe, StandbySettings, config::Container};
use tokio::time::{Instant, timeout_at};

use crate::{
    check::TaskRunner,
    monitor::{ContainerMonitor, Environment, History, MonitorState, metrics::Metrics},
    state::{self, Folder},
};

pub(crate) struct Fallback {
    pub monitor: Arc<ContainerMonitor>,
    /// Where a change is left, and what it would be a change from. `None` if the checks can't
    /// be run, so that what we learn is not to be trusted.
    origin: Option<(Folder, Known)>,
}

/// The gate, and each probe's count of failures, which tells the sidecar why the app was restarted.
type Known = (Gate, PerProbe<Option<u32>>);

fn known(state: &MonitorState) -> Known {
    let failures = PerProbe::from_fn(|probe| state.history.streak(probe).map(|it| it.failures));
    (state.gate.clone(), failures)
}

/// Which of the container's checks this process can run.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// None, because it may not open the connections that they need.
    Nothing,
    /// It is in another container of the pod, and shares only the network and the state folder.
    Pod,
    /// It is in that container, and can run commands too if it has a runner.
    Container(Option<TaskRunner>),
}

impl Reach {
    fn covers(self, config: &Container, folder: &Folder) -> bool {
        match self {
            Self::Nothing => false,
            Self::Pod => {
                !config.has_commands() && config.watched_files().all(|it| it.starts_with(&folder.0))
            }
            Self::Container(_) => true,
        }
    }
}

/// What an earlier resident of this container was told, if one has ever joined the sidecar.
pub(crate) fn inherited_standby(folder: &Folder, container: &str) -> Option<StandbySettings> {
    folder.load::<History>(container).ok()??.notes.standby
}

impl Fallback {
    pub(crate) fn load(
        folder: Option<&Folder>,
        container: Option<&str>,
        reach: Reach,
    ) -> prometheus::Result<Self> {
        let name = container.map(String::from).or_else(|| folder?.only_container());
        let name = name.unwrap_or_else(|| DEFAULT_CONTAINER.into());
        // Markers first: one is removed only after the gate that has taken it in is saved.
        let markers = folder.and_then(|folder| folder.markers().ok()).unwrap_or_default();
        let saved = folder.and_then(|folder| folder.load::<History>(&name).ok()?);
        let checks = folder.and_then(|folder| folder.load_checks(&name));
        let can_check = checks.as_ref().zip(folder).is_some_and(|(it, at)| reach.covers(it, at));

        let limits = saved.as_ref().map(|saved| saved.limits).unwrap_or_default();
        let config = checks.unwrap_or_else(|| Container { name, limits, ..Container::default() });
        let mut policy = config.policy();
        if !can_check {
            let source = if folder.is_some() { Source::Unavailable } else { Source::Unknown };
            policy.sources = PerProbe::from_fn(|_| source);
        }
        let mut state = MonitorState::new(config, policy, saved);
        for file in &markers {
            if file.container().is_none_or(|name| name == state.config.name) {
                state.apply_marker(file, state::now());
            }
        }
        let origin = if can_check { folder.cloned().zip(Some(known(&state))) } else { None };
        let runner = if let Reach::Container(runner) = reach { runner } else { None };
        let (reuse_for, metrics) = (Duration::ZERO, Metrics::new()?.into());
        let env = Environment { reuse_for, metrics, runner, controller: None };
        let monitor = ContainerMonitor::start(state, None, env);
        Ok(Self { monitor, origin })
    }

    /// Waits for background work until the deadline, and saves.
    pub(crate) async fn finish(&mut self, probe: Probe, deadline: Instant) {
        timeout_at(deadline, self.monitor.finish_background_work()).await.ok();
        self.save(probe);
    }

    /// Leaves what has been learned for this probe in the folder. If that fails, the next probe
    /// learns the same again.
    pub(super) fn save(&mut self, probe: Probe) {
        let (saved, now_known) =
            self.monitor.with_state(|state, _| (state.snapshot(), known(state)));
        if let Some((folder, known)) = &mut self.origin
            && now_known != *known
        {
            folder.leave_gate_copy(self.monitor.name(), probe, &saved).ok();
            *known = now_known;
        }
    }
}
