//! What `status` has found in one pod, and how much that needs a person's attention.

use std::time::SystemTime;

use serde::{Serialize, Serializer};

use super::{
    pod::{KubeletStatus, Pod},
    remote::PodError,
};
use crate::api::{
    duration::millis,
    ending::{Ending, Observed},
    probe::Probe,
    report::{Cause, CheckReport, Status},
    status::{ContainerStatus, Phase, SidecarStatus},
};

pub struct PodStatus<'a> {
    pub pod: &'a Pod,
    pub answer: Result<SidecarStatus, PodError>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Down,
    Failing,
    /// The sidecar could not be asked.
    Unknown,
    /// Liveness would fail but for a hold or a pause. The one that runs out first is the worst.
    Held {
        left_ms: u64,
    },
    Unready,
    Pending,
    Starting,
    /// It is ready, but a check gives no result, or something else is wrong with our view of it.
    Warning,
    Draining,
    Paused,
    NoSidecar,
    Ready,
    Ended,
}

impl Severity {
    pub fn of(container: &ContainerStatus) -> Self {
        match (container.phase, spared_for_ms(container)) {
            (Phase::Down, _) => Self::Down,
            (Phase::Failing, _) => Self::Failing,
            (_, Some(left_ms)) => Self::Held { left_ms },
            (Phase::Unready, _) => Self::Unready,
            (Phase::Paused, _)
                if container.drain.is_none() && failure(container, Probe::Readiness).is_some() =>
            {
                Self::Unready
            }
            (Phase::Starting, _) => Self::Starting,
            (Phase::Draining, _) => Self::Draining,
            (Phase::Paused, _) => Self::Paused,
            (Phase::Ready, _) if !container.warnings.is_empty() => Self::Warning,
            (Phase::Ready, _) => Self::Ready,
        }
    }
}

/// How much longer a liveness failure is spared, if there is one.
fn spared_for_ms(container: &ContainerStatus) -> Option<u64> {
    if let Some(pause) = &container.pause {
        return failed_liveness_check(container).map(|_| pause.left_ms);
    }
    let hold = container.hold.as_ref()?;
    let is_sparing = match hold.name {
        // This one is shown all the time, but spares only a probe that says so.
        Cause::Observing => container.probes.iter().any(|it| it.cause == Some(Cause::Observing)),
        name => Cause::SPARED.contains(&name),
    };
    is_sparing.then_some(hold.left_ms.unwrap_or(u64::MAX))
}

/// What that probe was last told, if it failed.
pub fn failure(container: &ContainerStatus, probe: Probe) -> Option<&str> {
    let answer = container.probes.iter().find(|it| it.probe == probe && it.status == Status::Fail);
    Some(&answer?.message)
}

/// Under a pause the probe passes, and only its checks tell what `resume` would bring. Before the
/// latch they would not count.
pub fn failed_liveness_check(container: &ContainerStatus) -> Option<&CheckReport> {
    let liveness =
        container.probes.iter().find(|it| it.probe == Probe::Liveness && container.latched);
    liveness?.checks.iter().find(|check| check.status == Status::Fail)
}

/// A container that is not running, in a pod whose sidecar could not be asked.
#[derive(Serialize)]
pub struct DownContainer<'a> {
    pub name: &'a str,
    pub phase: Phase,
    pub ending: Ending,
    pub waiting_reason: Option<&'a str>,
}

impl<'a> PodStatus<'a> {
    /// Adds what the kubelet knows to the sidecar's answer.
    pub fn new(pod: &'a Pod, mut answer: Result<SidecarStatus, PodError>) -> Self {
        if let Ok(SidecarStatus { containers, now, .. }) = &mut answer {
            for container in containers {
                if let Some(kubelet) = pod.container_of_gate(&container.name) {
                    add_kubelets_view(container, kubelet, now);
                }
            }
        }
        Self { pod, answer }
    }

    /// The pod's phase and its rank, if its sidecar did not answer.
    pub fn unanswered(&self) -> Option<(&'static str, Severity, &PodError)> {
        let error = self.answer.as_ref().err()?;
        let (phase, severity) = match error {
            PodError::NoSidecar(_) => ("no-sidecar", Severity::NoSidecar),
            PodError::Pending(_) => ("pending", Severity::Pending),
            PodError::Ended(_) => ("ended", Severity::Ended),
            PodError::SidecarDown(_) | PodError::Kubectl(_) => ("unknown", Severity::Unknown),
        };
        Some((phase, severity, error))
    }

    /// The kubelet knows these even if the sidecar could not be asked.
    pub fn down_containers(&self) -> Vec<DownContainer<'a>> {
        let is_unknown = self.answer.as_ref().is_err_and(PodError::is_failure);
        let down = self.pod.apps().filter(|app| is_unknown && app.is_down()).filter_map(|app| {
            let ending = Ending::of(&Observed::default(), Some(app.termination()?));
            let waiting_reason = app.waiting().map(|it| it.reason.as_str());
            Some(DownContainer { name: &app.name, phase: Phase::Down, ending, waiting_reason })
        });
        down.collect()
    }

    /// That of its worst container.
    pub fn severity(&self) -> Severity {
        let containers = self.answer.iter().flat_map(|status| &status.containers).map(Severity::of);
        let down = self.down_containers().into_iter().map(|_| Severity::Down);
        let unanswered = self.unanswered().map(|(_, severity, _)| severity);
        containers.chain(down).chain(unanswered).min().unwrap_or(Severity::Ready)
    }
}

/// The pod was read before the sidecar was asked, and the kubelet reports late. So its view is
/// left out where it is about an earlier run than the sidecar's.
fn add_kubelets_view(container: &mut ContainerStatus, kubelet: &KubeletStatus, now: &str) {
    let has_just_stopped = container.phase == Phase::Down && !kubelet.is_down();
    if container.generation > kubelet.runs() || has_just_stopped {
        return;
    }
    if kubelet.is_down() {
        if container.phase != Phase::Down {
            (container.phase_for_ms, container.phase_since) = (0, None);
        }
        (container.phase, container.hold) = (Phase::Down, None);
        container.waiting_reason = kubelet.waiting().map(|it| it.reason.clone());
        // Before its first run, only the kubelet's own words say what it waits for.
        let first_wait = kubelet.waiting().filter(|_| kubelet.termination().is_none());
        container.warnings = Vec::from_iter(first_wait.map(ToString::to_string));
    }
    let Some(termination) = kubelet.termination() else { return };
    let since_end = time(now).zip(termination.finished_at.as_deref().and_then(time));
    if let (true, Some((now, end))) = (kubelet.is_down(), since_end) {
        container.phase_for_ms = millis(now.duration_since(end).unwrap_or_default());
        container.phase_since = termination.finished_at.clone();
    }
    // A run that ends before our hook has run begins no generation, so the sidecar knows nothing of it.
    let mut newest_first = container.boots.iter_mut().rev();
    let boot = newest_first.nth(usize::from(!kubelet.is_down()));
    let boot = boot
        .filter(|boot| time(&boot.started_at) >= termination.started_at.as_deref().and_then(time));
    let observed = boot.as_ref().map(|boot| boot.observed.clone()).unwrap_or_default();
    container.ending = Some(Ending::of(&observed, Some(termination)));
    if let Some(boot) = boot {
        boot.ending = container.ending.clone();
    }
}

fn time(timestamp: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(timestamp).ok()
}

/// An item of `pods` in `status --json`: the pod's own `/status`, or else why there is none.
impl Serialize for PodStatus<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Item<'a> {
            namespace: &'a str,
            name: &'a str,
            has_sidecar: bool,
            error: Option<String>,
            #[serde(skip_serializing_if = "Option::is_none")]
            phase: Option<&'a str>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            containers: Vec<DownContainer<'a>>,
            #[serde(flatten)]
            status: Option<&'a SidecarStatus>,
        }
        let item = Item {
            namespace: &self.pod.metadata.namespace,
            name: &self.pod.metadata.name,
            has_sidecar: self.pod.has_sidecar(),
            error: self.answer.as_ref().err().map(ToString::to_string),
            phase: self.unanswered().map(|(phase, ..)| phase),
            containers: self.down_containers(),
            status: self.answer.as_ref().ok(),
        };
        item.serialize(serializer)
    }
}
