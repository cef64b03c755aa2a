//! `readylatch status` for pods in a cluster: a table in kubectl's manner, with the worst first.

use super::screen::{inert, span, why_it_ended};
use crate::{
    api::{
        VERSION,
        probe::Probe,
        status::{ContainerStatus, OverrideStatus, Phase},
    },
    fleet::status::{PodStatus, Severity, failed_liveness_check, failure},
};

const HEADINGS: [&str; 10] = [
    "NAMESPACE",
    "POD",
    "CONTAINER",
    "PHASE",
    "FOR",
    "HOLD",
    "LEFT",
    "RESTARTS",
    "VERSION",
    "REASON",
];
const NONE: &str = "-";

type Row = [String; HEADINGS.len()];

/// `pods` are in the order that rows of one severity keep.
pub fn render(pods: &[PodStatus], has_namespaces: bool) -> String {
    let mut ranked = Vec::from_iter(pods.iter().flat_map(rows));
    ranked.sort_by_key(|(severity, _)| *severity);
    let has_other_version =
        pods.iter().any(|pod| pod.answer.as_ref().is_ok_and(|it| it.version != VERSION));
    let rows = ranked.iter().map(|(_, row)| row.each_ref().map(|cell| inert(cell)));
    let rows = Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(rows));
    let mut lines = vec![String::new(); rows.len()];
    for (index, heading) in HEADINGS.into_iter().enumerate() {
        if (heading == "NAMESPACE" && !has_namespaces)
            || (heading == "VERSION" && !has_other_version)
        {
            continue;
        }
        let column = || rows.iter().filter_map(|row| row.get(index));
        let width = column().map(|cell| cell.chars().count()).max().unwrap_or_default() + 3;
        lines.iter_mut().zip(column()).for_each(|(line, cell)| *line += &format!("{cell:width$}"));
    }
    Vec::from_iter(lines.iter().map(|line| line.trim_end())).join("\n")
}

fn rows(status: &PodStatus) -> Vec<(Severity, Row)> {
    let (namespace, pod) = (status.pod.metadata.namespace.as_str(), &status.pod.metadata.name);
    let sidecar = match &status.answer {
        Ok(sidecar) => sidecar,
        Err(error) => {
            let phase = if status.pod.has_sidecar() { "unknown" } else { "no-sidecar" };
            let row =
                [namespace, pod, NONE, phase, NONE, NONE, NONE, NONE, NONE, &error.to_string()];
            return vec![(status.severity(), row.map(String::from))];
        }
    };
    let row = |container: &ContainerStatus| {
        let (severity, (hold, left_ms)) = (Severity::of(container), hold(container));
        // A sidecar that was written by hand may not know its container's name.
        let restarts = status.pod.restarts(&container.name);
        let row = [
            namespace,
            pod,
            &container.name,
            container.phase.into(),
            &span(container.phase_for_ms),
            hold,
            &left_ms.map_or(NONE.into(), span),
            &restarts.unwrap_or(container.generation.saturating_sub(1)).to_string(),
            &sidecar.version,
            &reason(container, severity),
        ];
        (severity, row.map(String::from))
    };
    sidecar.containers.iter().map(row).collect()
}

/// Its name and the time left. Release 0.1 does not name its holds.
fn hold(container: &ContainerStatus) -> (&'static str, Option<u64>) {
    match (&container.hold, &container.pause) {
        (Some(hold), _) => (hold.name.into_str(), hold.left_ms),
        (None, Some(pause)) => ("paused", Some(pause.left_ms)),
        (None, None) => (if container.liveness_enforced { NONE } else { "starting" }, None),
    }
}

fn reason(container: &ContainerStatus, severity: Severity) -> String {
    let failure = |probe| failure(container, probe).map(String::from);
    let of_hold = || container.hold.as_ref().map(|hold| hold.reason.clone());
    let now = match severity {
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
        format!("the drain ends in {}{reason}", span(*left_ms))
    });
    let restart = match (container.phase, container.boots.as_slice()) {
        (Phase::Ready | Phase::Starting, [.., before, current]) => Some(format!(
            "restarted {} ago: {}",
            span(current.started_ago_ms),
            why_it_ended(before)
        )),
        _ => None,
    };
    let warnings = container.warnings.iter().cloned();
    Vec::from_iter([pause, now, drain, restart].into_iter().flatten().chain(warnings)).join("; ")
}
