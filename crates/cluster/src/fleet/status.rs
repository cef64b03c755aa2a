//! What `status` has found in each pod, and its table in kubectl's manner, with the worst first.

use std::{collections::BTreeSet, time::SystemTime};

use model::{
    Cause, CheckReport, ContainerStatus, Ending, OverrideStatus, Phase, Probe, SidecarStatus,
    Status, VERSION,
    duration::{millis, rough_ms},
    text,
};
use serde::{Serialize, Serializer};

use super::{
    remote::PodError,
    table::{self, NONE},
};
use crate::pod::{BACKED_OUT, KubeletStatus, LivePod};

pub(crate) struct PodStatus<'a> {
    pub pod: &'a LivePod,
    pub answer: Result<SidecarStatus, PodError>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    Down,
    /// It waits to be replaced by a pod without the sidecar, or by one with it.
    Stuck,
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
    pub(crate) fn of(container: &ContainerStatus) -> Self {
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
pub(crate) fn failure(container: &ContainerStatus, probe: Probe) -> Option<&str> {
    let answer = container.probes.iter().find(|it| it.probe == probe && it.status == Status::Fail);
    Some(&answer?.message)
}

/// Under a pause the probe passes, and only its checks tell what `resume` would bring. Before the
/// latch they would not count.
pub(crate) fn failed_liveness_check(container: &ContainerStatus) -> Option<&CheckReport> {
    let liveness =
        container.probes.iter().find(|it| it.probe == Probe::Liveness && container.latched);
    liveness?.checks.iter().find(|check| check.status == Status::Fail)
}

/// A container that is not running, in a pod whose sidecar could not be asked.
#[derive(Serialize)]
pub(crate) struct DownContainer<'a> {
    pub name: &'a str,
    pub phase: Phase,
    pub ending: Ending,
    pub waiting_reason: Option<&'a str>,
}

impl<'a> PodStatus<'a> {
    /// Adds what the kubelet knows to the sidecar's answer.
    pub(crate) fn new(pod: &'a LivePod, mut answer: Result<SidecarStatus, PodError>) -> Self {
        if let Ok(SidecarStatus { containers, now, .. }) = &mut answer {
            for container in containers {
                if let Some(kubelet) = pod.container_of_gate(&container.name) {
                    add_kubelets_view(container, pod, kubelet, now);
                }
            }
        }
        Self { pod, answer }
    }

    /// The pod's phase and its rank, if its sidecar did not answer.
    pub(crate) fn unanswered(&self) -> Option<(&'static str, Severity, &PodError)> {
        let error = self.answer.as_ref().err()?;
        let (phase, severity) = match error {
            PodError::NoSidecar(why) if why.starts_with(BACKED_OUT) => {
                ("backed-out", Severity::Warning)
            }
            PodError::NoSidecar(_) => ("no-sidecar", Severity::NoSidecar),
            PodError::Pending(_) => ("pending", Severity::Pending),
            PodError::Ended(_) => ("ended", Severity::Ended),
            PodError::SidecarDown(_) | PodError::NotOurProbe(_) | PodError::Kubectl(_) => {
                ("unknown", Severity::Unknown)
            }
        };
        Some((phase, severity, error))
    }

    /// What the sidecar has not been given in this pod.
    fn notes(&self) -> Vec<String> {
        let Ok(sidecar) = &self.answer else { return Vec::new() };
        let gated = sidecar.containers.iter().map(|it| self.pod.container_of_gate(&it.name));
        let gated = Vec::from_iter(gated.map(|it| it.map(|it| &*it.name)));
        let left = self
            .pod
            .with_only_liveness()
            .filter(|it| !gated.contains(&Some(it)) && !gated.contains(&None));
        let ignored = self.pod.ignored_settings().map(text::inert_line);
        let ignored =
            ignored.map(|it| format!("the namespace has a setting that is ignored: {it}"));
        left.map(inject::how_to_ask).chain(ignored).collect()
    }

    /// The kubelet knows these even if the sidecar could not be asked.
    pub(crate) fn down_containers(&self) -> Vec<DownContainer<'a>> {
        let is_unknown = self.answer.as_ref().is_err_and(PodError::is_failure);
        let down = self.pod.apps().filter(|app| is_unknown && app.is_down()).filter_map(|app| {
            let ending = self.pod.ending(app, app.termination()?, None);
            let waiting_reason = app.waiting().map(|it| it.reason.as_str());
            Some(DownContainer { name: &app.name, phase: Phase::Down, ending, waiting_reason })
        });
        down.collect()
    }

    /// That of its worst container.
    pub(crate) fn severity(&self) -> Severity {
        let containers = self.answer.iter().flat_map(|status| &status.containers).map(Severity::of);
        let down = self.down_containers().into_iter().map(|_| Severity::Down);
        let unanswered = self.unanswered().map(|(_, severity, _)| severity);
        let stuck = self.pod.back_out.as_ref().map(|_| Severity::Stuck);
        containers.chain(down).chain(unanswered).chain(stuck).min().unwrap_or(Severity::Ready)
    }
}

/// The pod was read before the sidecar was asked, and the kubelet reports late. So its view is
/// left out where it is about an earlier run than the sidecar's.
fn add_kubelets_view(
    container: &mut ContainerStatus,
    pod: &LivePod,
    kubelet: &KubeletStatus,
    now: &str,
) {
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
        let first_wait = if kubelet.termination().is_none() { kubelet.waiting() } else { None };
        container.warnings = Vec::from_iter(first_wait.map(ToString::to_string));
    }
    let Some(termination) = kubelet.termination() else { return };
    let since_end = time(now).zip(termination.finished_at.as_deref().and_then(time));
    if let (true, Some((now, end))) = (kubelet.is_down(), since_end) {
        container.phase_for_ms = millis(now.duration_since(end).unwrap_or_default());
        container.phase_since = termination.finished_at.clone();
    }
    // The sidecar learns of a run from our hook, so it knows nothing of one that has ended before that.
    let mut newest_first = container.boots.iter_mut().rev();
    let boot = newest_first.nth(usize::from(!kubelet.is_down()));
    let boot = boot
        .filter(|boot| time(&boot.started_at) >= termination.started_at.as_deref().and_then(time));
    let observed = boot.as_ref().map(|boot| boot.observed.clone()).unwrap_or_default();
    container.ending = Some(pod.ending(kubelet, termination, Some(observed)));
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
            #[serde(skip_serializing_if = "Option::is_none")]
            stuck: Option<&'a str>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            containers: Vec<DownContainer<'a>>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            notes: Vec<String>,
            #[serde(flatten)]
            status: Option<&'a SidecarStatus>,
        }
        let item = Item {
            namespace: &self.pod.metadata.namespace,
            name: &self.pod.metadata.name,
            has_sidecar: self.pod.has_sidecar(),
            error: self.answer.as_ref().err().map(ToString::to_string),
            phase: self.unanswered().map(|(phase, ..)| phase),
            stuck: self.pod.back_out.as_deref(),
            notes: self.notes(),
            containers: self.down_containers(),
            status: self.answer.as_ref().ok(),
        };
        item.serialize(serializer)
    }
}

const HEADINGS: [&str; 11] = [
    "NAMESPACE",
    "POD",
    "CONTAINER",
    "PHASE",
    "FOR",
    "HOLD",
    "LEFT",
    "RESTARTS",
    "VERSION",
    "SETTINGS",
    "REASON",
];

type Row = [String; HEADINGS.len()];

#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<(Severity, Row)>,
    has_other_version: bool,
    notes: BTreeSet<String>,
}

impl Table {
    pub(crate) fn add(&mut self, status: &PodStatus) {
        self.has_other_version |= status.answer.as_ref().is_ok_and(|it| it.version != VERSION);
        self.notes.extend(status.notes());
        let (namespace, pod) = (status.pod.metadata.namespace.as_str(), &status.pod.metadata.name);
        let mut add = |severity, row: [&str; HEADINGS.len()]| {
            self.rows.push((severity, row.map(String::from)))
        };
        let restarts = |name| status.pod.container_of_gate(name).map(|it| it.restart_count);
        if let Some(reason) = &status.pod.back_out {
            add(
                Severity::Stuck,
                [namespace, pod, NONE, "stuck", NONE, NONE, NONE, NONE, NONE, NONE, reason],
            );
        }
        if let Some((phase, severity, error)) = status.unanswered() {
            let reason = &error.to_string();
            add(
                severity,
                [namespace, pod, NONE, phase, NONE, NONE, NONE, NONE, NONE, NONE, reason],
            );
        }
        for down in status.down_containers() {
            let restarts = &restarts(down.name).unwrap_or_default().to_string();
            let (phase, reason) = (down.phase.into(), &why_down(&down.ending, down.waiting_reason));
            add(
                Severity::Down,
                [namespace, pod, down.name, phase, NONE, NONE, NONE, restarts, NONE, NONE, reason],
            );
        }
        let Ok(sidecar) = &status.answer else { return };
        for container in &sidecar.containers {
            let (severity, hold) = (Severity::of(container), container.hold.as_ref());
            let restarts =
                restarts(&container.name).unwrap_or(container.generation.saturating_sub(1));
            let is_timed = container.phase != Phase::Down || container.phase_since.is_some();
            let row = [
                namespace,
                pod,
                &container.name,
                container.phase.into(),
                &if is_timed { rough_ms(container.phase_for_ms) } else { NONE.into() },
                hold.map_or(NONE, |hold| hold.name.into_str()),
                &hold.and_then(|hold| hold.left_ms).map_or(NONE.into(), rough_ms),
                &restarts.to_string(),
                &sidecar.version,
                &container.settings_line().unwrap_or(NONE.into()),
                &reason(container, severity),
            ];
            add(severity, row);
        }
    }

    pub(crate) fn render(mut self, has_namespaces: bool, is_wide: bool) -> String {
        // Rows of one rank are in the order of their first cells, which name them.
        self.rows.sort();
        let table = table::render(HEADINGS, self.rows.into_iter().map(|(_, row)| row), |heading| {
            match heading {
                "NAMESPACE" => !has_namespaces,
                "VERSION" => !self.has_other_version && !is_wide,
                "SETTINGS" => !is_wide,
                _ => false,
            }
        });
        self.notes.iter().fold(table, |text, note| format!("{text}\nnote: {note}"))
    }
}

fn why_down(ending: &Ending, waiting_reason: Option<&str>) -> String {
    let waiting = waiting_reason.map(|reason| format!("; waiting: {reason}"));
    format!("{}{}", ending.message, waiting.unwrap_or_default())
}

fn reason(container: &ContainerStatus, severity: Severity) -> String {
    let failure = |probe| failure(container, probe).map(String::from);
    let of_hold = || container.hold.as_ref().map(|hold| hold.reason.clone());
    let now = match severity {
        Severity::Down => {
            container.ending.as_ref().map(|it| why_down(it, container.waiting_reason.as_deref()))
        }
        Severity::Failing => failure(Probe::Liveness),
        Severity::Held { .. } if container.phase == Phase::Paused => {
            failed_liveness_check(container).map(|it| {
                format!("liveness would fail: {}", it.message.as_deref().unwrap_or(&it.name))
            })
        }
        Severity::Held { .. } => of_hold(),
        Severity::Unready => failure(Probe::Readiness),
        Severity::Starting => {
            failure(Probe::Startup).or(failure(Probe::Readiness)).or_else(of_hold)
        }
        _ => None,
    };
    let pause = container.pause.as_ref().and_then(|pause| pause.reason.clone());
    let drain = container.drain.as_ref().map(|OverrideStatus { left_ms, reason, .. }| {
        let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("the drain ends in {}{reason}", rough_ms(*left_ms))
    });
    let is_calm = matches!(container.phase, Phase::Ready | Phase::Starting);
    let restart = if is_calm { container.last_restart() } else { None };
    let first = if severity == Severity::Down { [now, pause] } else { [pause, now] };
    let warnings = container.warnings.iter().cloned();
    Vec::from_iter(
        first
            .into_iter()
            .chain([drain, restart, container.peers_summary()])
            .flatten()
            .chain(warnings),
    )
    .join("; ")
}
