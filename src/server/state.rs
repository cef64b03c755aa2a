//! The sidecar as its routes see it.

use std::{net::SocketAddr, os::fd::OwnedFd, sync::Arc, time::Duration};

use axum::http::request::Parts;
use model::{Detail, Probe, RefusalReason, config::Process, duration, text};
use runtime::sockets::Descriptors;
use serde::de::DeserializeOwned;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    call::{Backend, Call, Rejection},
    refusals::Refusals,
};
use crate::{
    monitor::{Answer, ContainerMonitor, Cutoff, Sidecar},
    recovery::repair::Repairer,
};

/// A caller that is answered at once can ask again at once, so those without control wait this long.
const MIN_WITHIN_WITHOUT_CONTROL: Duration = Duration::from_millis(500);

pub(super) struct AppState {
    pub sidecar: Sidecar,
    /// Where we listen.
    pub address: SocketAddr,
    pub process: Process,
    pub refusals: Refusals,
    pub scrapes: Arc<Semaphore>,
    pub repairer: Repairer,
}

impl AppState {
    pub(super) fn start_repair(self: &Arc<Self>) {
        if !self.repairer.is_busy() {
            let state = self.clone();
            tokio::spawn(async move { state.repairer.repair(&state.sidecar).await });
        }
    }
}

impl Backend for AppState {
    async fn probe(
        call: &Call<Self>,
        container: Option<&str>,
        probe: Probe,
    ) -> Result<Option<Answer>, Rejection> {
        Ok(Some(call.monitor_of(container)?.probe(probe, call.sender(), call.cutoff()?).await))
    }

    fn detail(&self) -> Detail {
        self.process.detail
    }

    /// A hook may have left a reset in the state folder, which has to count before any answer.
    fn before_call(self: &Arc<Self>) {
        // Without a supervisor, nothing else would notice a wiped folder.
        if !self.sidecar.read_markers() {
            self.start_repair();
        }
    }

    fn note_refusal(&self, head: &Parts, reason: RefusalReason, message: &str) {
        self.refusals.record(&self.sidecar.metrics, head, reason, message);
    }
}

impl Call<AppState> {
    pub(super) fn monitor(&self) -> Result<&Arc<ContainerMonitor>, Rejection> {
        self.monitor_of(self.parameters.container.as_deref())
    }

    /// Our own commands run in the app's container, so this also takes what they have used off the app's count.
    fn monitor_of(&self, container: Option<&str>) -> Result<&Arc<ContainerMonitor>, Rejection> {
        let found = self.state.sidecar.find(container);
        let monitor = found.map_err(|error| self.refuse(RefusalReason::UnknownContainer, error))?;
        if self.caller.has_control
            && let Some(cpu) = self.parameters.cpu_us.map(Duration::from_micros)
        {
            monitor
                .with_state(|state, _| state.app_files.meter.as_mut().map(|it| it.discount(cpu)));
        }
        Ok(monitor)
    }

    pub(super) fn json<T: DeserializeOwned>(&self) -> Result<T, Rejection> {
        serde_json::from_slice(&self.body)
            .map_err(|error| self.bad_request(text::one_line(&error.to_string(), 200)))
    }

    /// The open files that came with the request.
    pub(super) fn passed_files(&self) -> Vec<OwnedFd> {
        self.head.extensions.get().map(Descriptors::take).unwrap_or_default()
    }

    /// `readylatch probe` has to end before the kubelet's timeout, so it says when it needs an answer by.
    pub(super) fn cutoff(&self) -> Result<Cutoff, Rejection> {
        let Some(within) = &self.parameters.within else { return Ok(Cutoff::Never) };
        let within =
            duration::parse(within).map_err(|e| self.bad_request(format!("within: {e}")))?;
        let floor =
            if self.caller.has_control { Duration::ZERO } else { MIN_WITHIN_WITHOUT_CONTROL };
        Ok(Cutoff::Timeout(Instant::now() + within.max(floor)))
    }
}
