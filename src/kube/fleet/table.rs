//! `readylatch status` for pods in a cluster: a table in kubectl's manner, with the worst first.

use super::status::{PodStatus, Severity, failed_liveness_check, failure};
use crate::api::{
    VERSION,
    duration::rough_ms,
    ending::Ending,
    probe::Probe,
    status::{ContainerStatus, OverrideStatus, Phase},
    text::inert_line,
};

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
const NONE: &str = "-";

type Row = [String; HEADINGS.len()];

#[derive(Default)]
pub struct Table {
    rows: Vec<(Severity, Row)>,
    has_other_version: bool,
}

impl Table {
    pub fn add(&mut self, status: &PodStatus) {
        self.has_other_version |= status.answer.as_ref().is_ok_and(|it| it.version != VERSION);
        let (namespace, pod) = (status.pod.metadata.namespace.as_str(), &status.pod.metadata.name);
        let mut add =
            |severity, row: [&str; HEADINGS.len()]| self.rows.push((severity, row.map(inert_line)));
        let restarts = |name| status.pod.container_of_gate(name).map(|it| it.restart_count);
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

    pub fn render(mut self, has_namespaces: bool, is_wide: bool) -> String {
        // Rows of one rank are in the order of their first cells, which name them.
        self.rows.sort();
        let rows = self.rows.into_iter().map(|(_, row)| row);
        let rows = Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(rows));
        let mut lines = vec![String::new(); rows.len()];
        for (index, heading) in HEADINGS.into_iter().enumerate() {
            let column = || rows.iter().filter_map(|row| row.get(index));
            let width = match heading {
                "NAMESPACE" if !has_namespaces => continue,
                "VERSION" if !self.has_other_version && !is_wide => continue,
                "SETTINGS" if !is_wide => continue,
                "REASON" => 0,
                _ => column().map(|cell| cell.chars().count()).max().unwrap_or_default() + 3,
            };
            lines
                .iter_mut()
                .zip(column())
                .for_each(|(line, cell)| *line += &format!("{cell:width$}"));
        }
        Vec::from_iter(lines.iter().map(|line| line.trim_end())).join("\n")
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
    let restart = container
        .last_restart()
        .filter(|_| matches!(container.phase, Phase::Ready | Phase::Starting));
    let first = if severity == Severity::Down { [now, pause] } else { [pause, now] };
    let warnings = container.warnings.iter().cloned();
    Vec::from_iter(first.into_iter().chain([drain, restart]).flatten().chain(warnings)).join("; ")
}
