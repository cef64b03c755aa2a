//! What `status` has found in one pod, and how much that needs a person's attention.

use serde::{Serialize, Serializer};

use super::{pod::Pod, remote::PodError};
use crate::api::{
    cause::Cause,
    probe::Probe,
    report::{CheckReport, Status},
    status::{ContainerStatus, Phase, SidecarStatus},
};

pub struct PodStatus<'a> {
    pub pod: &'a Pod,
    pub answer: Result<SidecarStatus, PodError>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Failing,
    /// The sidecar could not be asked.
    Unknown,
    /// Liveness would fail but for a hold or a pause. The one that runs out first is the worst.
    Held {
        left_ms: u64,
    },
    Unready,
    Starting,
    /// It is ready, but a check gives no result, or something else is wrong with our view of it.
    Warning,
    Draining,
    Paused,
    NoSidecar,
    Ready,
}

impl Severity {
    pub fn of(container: &ContainerStatus) -> Self {
        match (container.phase, spared_for_ms(container)) {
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

impl PodStatus<'_> {
    /// That of its worst container.
    pub fn severity(&self) -> Severity {
        match &self.answer {
            Ok(status) => {
                status.containers.iter().map(Severity::of).min().unwrap_or(Severity::Ready)
            }
            Err(PodError::NoSidecar(_)) => Severity::NoSidecar,
            Err(_) => Severity::Unknown,
        }
    }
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
            #[serde(flatten)]
            status: Option<&'a SidecarStatus>,
        }
        let item = Item {
            namespace: &self.pod.metadata.namespace,
            name: &self.pod.metadata.name,
            has_sidecar: self.pod.has_sidecar(),
            error: self.answer.as_ref().err().map(ToString::to_string),
            status: self.answer.as_ref().ok(),
        };
        item.serialize(serializer)
    }
}
