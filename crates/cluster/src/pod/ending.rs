//! What a pod's spec and status show of why one of its containers has ended.

use std::time::Duration;

use model::{EndCause, Ending, Evidence, Observed, Probe, Termination};

use super::{KubeletStatus, LivePod};
use crate::time;

impl LivePod {
    /// For a pod that [has ended](LivePod::has_ended), how it did.
    pub fn how_it_ended(&self) -> String {
        let what = match self.status.phase.as_str() {
            "Succeeded" => "the pod has completed",
            "Failed" => "the pod has failed",
            _ => "the pod is being deleted",
        };
        let endings = self.apps().filter_map(|app| {
            let ending = self.ending(app, app.state.terminated.as_ref()?, None);
            Some(format!("; {}: {}", app.name, ending.message))
        });
        [what.to_owned()].into_iter().chain(endings).collect()
    }

    /// For `status`, which has no events. `observed` is `None` if the sidecar could not be asked.
    pub fn ending(
        &self,
        container: &KubeletStatus,
        termination: &Termination,
        observed: Option<Observed>,
    ) -> Ending {
        let name = &container.name;
        let may_be_unseen =
            observed.is_none() || self.bypasses_sidecar(Some(name), Probe::Liveness).is_some();
        let may_lack_a_kill = self.has_changed()
            || (may_be_unseen
                && self.has_outlasted_a_probe(name, termination, container.restart_count == 0));
        let (observed, eviction) = (observed.unwrap_or_default(), self.eviction());
        let evidence = Evidence {
            observed,
            termination: Some(termination),
            eviction,
            stop: None,
            may_lack_a_kill,
        };
        let (own, at) =
            (Ending::of(&evidence), termination.finished_at.as_deref().and_then(time::parse));
        let mut recorded =
            self.recorded.iter().filter(|it| it.container == *name && Some(it.at) == at);
        match recorded.find(|it| ![own.cause, EndCause::Unknown].contains(&it.cause)) {
            Some(it) => Ending { cause: it.cause, message: it.message.clone(), ..own },
            None => own,
        }
    }

    /// The kubelet's words, if it has evicted the pod.
    pub fn eviction(&self) -> Option<&str> {
        (self.status.reason == "Evicted")
            .then_some(self.status.message.trim_end_matches(['.', ' ']))
    }

    /// Its spec has been changed since it was made, which the kubelet may have restarted a container for.
    /// Pods have a generation since Kubernetes 1.33.
    pub fn has_changed(&self) -> bool {
        self.metadata.generation > 1
    }

    /// Whether that run lasted long enough for a probe to kill it. The first attempt may come at once, and the
    /// kubelet goes on counting the failures of an earlier run.
    pub fn has_outlasted_a_probe(
        &self,
        container: &str,
        run: &Termination,
        is_first: bool,
    ) -> bool {
        let [start, end] = [&run.started_at, &run.finished_at].map(|it| time::parse(it.as_ref()?));
        let lasted = end.zip(start).map_or(Duration::MAX, |(end, start)| end.saturating_sub(start));
        let probes = [Probe::Startup, Probe::Liveness].map(|it| self.spec_of(container)?.probe(it));
        probes.into_iter().flatten().any(|it| {
            let retries = if is_first { it.failure_threshold.saturating_sub(1).into() } else { 0 };
            let soonest =
                it.period_seconds.saturating_mul(retries).saturating_add(it.initial_delay_seconds);
            lasted.as_secs().saturating_add(1) >= soonest
        })
    }
}
