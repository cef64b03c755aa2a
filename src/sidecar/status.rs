//! Builds `/status`.

use super::{Sidecar, Watched, watched::Memory};
use crate::{
    api::{
        VERSION,
        duration::millis,
        probe::Probe,
        report::{Detail, Status},
        status::{ContainerStatus, HoldStatus, Phase, ProbeStatus, ProgressStatus, SidecarStatus},
    },
    gate::{Hold, Liveness, Moment},
};

impl Sidecar {
    pub fn status(&self, container: Option<&str>) -> Result<SidecarStatus, String> {
        let containers = match container {
            Some(_) => vec![self.find(container)?.status()],
            None => self.containers.iter().map(|watched| watched.status()).collect(),
        };
        Ok(SidecarStatus { version: VERSION.into(), containers })
    }
}

impl Watched {
    fn status(&self) -> ContainerStatus {
        self.with_memory(|memory, now| {
            let gate = &memory.gate;
            let (phase, since) = phase(memory, now);
            let hold = |hold: &Hold| HoldStatus {
                left_ms: hold.until.ms_since(now),
                reason: hold.reason.clone(),
            };
            let progress = memory.history.progress.clone().filter(|_| !gate.is_latched());
            let probes = Probe::ALL
                .into_iter()
                .filter_map(|probe| memory.latest[probe].as_ref())
                .map(|latest| {
                    let report = latest.verdict.report(self.name(), Detail::Full);
                    ProbeStatus {
                        probe: report.probe,
                        status: report.status,
                        cause: report.cause,
                        message: report.message,
                        hint: report.hint,
                        for_ms: now.ms_since(latest.since),
                        asked_ago_ms: now.ms_since(latest.asked_at),
                        checks: report.checks,
                    }
                });
            ContainerStatus {
                name: self.name().to_owned(),
                phase,
                phase_for_ms: now.ms_since(since),
                generation: gate.generation(),
                latched: gate.is_latched(),
                liveness_enforced: !matches!(
                    gate.liveness(&self.config.limits, now),
                    Liveness::Paused | Liveness::Starting
                ),
                pause: gate.pause_at(now).map(hold),
                drain: gate.drain_at(now).map(hold),
                progress: progress.map(|last_seen| ProgressStatus {
                    last_seen,
                    unchanged_for_ms: millis(gate.quiet_for(now)),
                }),
                probes: probes.collect(),
                boots: memory.history.boots(gate, now),
                timeline: memory.history.timeline(now),
            }
        })
    }
}

/// The most pressing thing that is true, and since when.
fn phase(memory: &Memory, now: Moment) -> (Phase, Moment) {
    let gate = &memory.gate;
    if let Some(pause) = gate.pause_at(now) {
        return (Phase::Paused, pause.since);
    }
    if let Some(failing) =
        memory.latest.liveness.as_ref().filter(|latest| latest.verdict.status == Status::Fail)
    {
        return (Phase::Failing, failing.since);
    }
    if let Some(drain) = gate.drain_at(now) {
        return (Phase::Draining, drain.since);
    }
    let Some(latched_at) = gate.latched_at() else { return (Phase::Starting, gate.started_at()) };
    // A failure from before the latch was set is old news.
    let readiness = memory.latest.readiness.as_ref();
    let is_unready = gate.last_passed(Probe::Readiness) == Some(false)
        && readiness.is_none_or(|latest| latest.verdict.latched);
    let since = readiness.map_or(latched_at, |latest| latest.since.max(latched_at));
    (if is_unready { Phase::Unready } else { Phase::Ready }, since)
}
