//! Answers `/startupz`, `/readyz` and `/livez`.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Verdict, Watched, verdict::Results, watched::Memory};
use crate::{
    api::{
        cause::Cause,
        duration::rough,
        probe::Probe,
        report::{Reason, Status},
    },
    check::progress::Unseen,
    gate::{Finding, Hold, Liveness, Moment},
};

impl Watched {
    /// `deadline` is for a caller who must have some answer by then.
    pub async fn probe(self: &Arc<Self>, probe: Probe, deadline: Option<Instant>) -> Verdict {
        if let Some(verdict) = self.decided_by_gate(probe, deadline).await {
            return verdict;
        }
        if probe == Probe::Readiness
            && !self.is_same_as_startup(probe)
            && let Some(verdict) = self.unready_for_startup(deadline).await
        {
            return verdict;
        }
        if !self.with_memory(|memory, _| self.has_checks_for(probe, memory)) {
            return self.answer(|memory, _| self.without_checks(probe, memory));
        }
        let (generation, results) = self.run(probe, deadline).await;
        self.conclude(probe, generation, results)
    }

    /// Before the latch is set, readiness begins with the startup checks. This is its verdict if
    /// they do not pass.
    pub(super) async fn unready_for_startup(
        self: &Arc<Self>,
        deadline: Option<Instant>,
    ) -> Option<Verdict> {
        if self.config.checks.startup.is_empty()
            || self.with_memory(|memory, _| memory.gate.is_latched())
        {
            return None;
        }
        let (generation, results) = self.run(Probe::Startup, deadline).await;
        let is_latched = self.with_memory(|memory, _| memory.gate.is_latched());
        (!is_latched).then(|| self.conclude(Probe::Readiness, generation, results))
    }

    /// The verdict, if the gate gives one without the probe's own checks.
    pub(super) async fn decided_by_gate(
        self: &Arc<Self>,
        probe: Probe,
        deadline: Option<Instant>,
    ) -> Option<Verdict> {
        self.follow_boot(probe, deadline).await;
        let verdict = self.with_memory(|memory, now| self.gate_verdict(probe, memory, now))?;
        // If nothing else could set the latch, to hold liveness would be to hold it for ever.
        let is_idle =
            self.with_memory(|memory, _| !self.can_latch_without_liveness_command(memory));
        if is_idle && verdict.cause() == Some(Cause::Starting) {
            return None;
        }
        Some(self.answer(|_, _| verdict))
    }

    pub(super) fn gate_verdict(
        &self,
        probe: Probe,
        memory: &Memory,
        now: Moment,
    ) -> Option<Verdict> {
        let gate = &memory.gate;
        match probe {
            Probe::Liveness => {
                self.liveness_verdict(gate.liveness(&self.config.limits, now), memory, now)
            }
            Probe::Readiness => gate
                .drain_at(now)
                .map(|hold| Verdict::fail(probe, gate, held(Cause::Draining, hold, now))),
            Probe::Startup => match gate.pause_at(now) {
                Some(hold) => Some(Verdict::warn(probe, gate, held(Cause::Paused, hold, now))),
                // A restarted kubelet asks again, and must not kill an app that is merely busy.
                None => gate.is_latched().then(|| Verdict::pass(probe, gate)),
            },
        }
    }

    fn liveness_verdict(&self, row: Liveness, memory: &Memory, now: Moment) -> Option<Verdict> {
        let (probe, gate) = (Probe::Liveness, &memory.gate);
        let limit = |limit: Option<Duration>| rough(limit.unwrap_or_default());
        let waiting = |cause, fact: String| match memory.waiting_for.reason() {
            Some(last) => Reason {
                cause,
                fact: format!("{fact}; last startup check: {}", last.fact),
                ..last.clone()
            },
            None => Reason::new(cause, fact),
        };
        let verdict = match row {
            Liveness::Enforced => return None,
            Liveness::Paused => {
                return Some(Verdict::warn(
                    probe,
                    gate,
                    held(Cause::Paused, gate.pause_at(now)?, now),
                ));
            }
            Liveness::Starting => {
                let mut fact = format!("starting for {}, not yet ready", rough(gate.age(now)));
                if let Some(Unseen::Blind(why)) = &memory.unseen {
                    fact = format!("{fact}; its progress is unknown, because {why}");
                }
                Verdict::warn(probe, gate, waiting(Cause::Starting, fact))
            }
            Liveness::DeadlinePassed => {
                let fact = format!(
                    "not ready within the startup deadline of {}",
                    limit(self.config.limits.startup_deadline)
                );
                Verdict::fail(probe, gate, waiting(Cause::StartupDeadline, fact))
            }
            Liveness::Stalled => {
                let timeout = limit(self.config.limits.stall_timeout);
                let mut stalled = format!("the boot has stalled for longer than {timeout}");
                if let Some(Unseen::Nothing(why)) = &memory.unseen {
                    stalled = format!("{stalled} ({why})");
                }
                let quiet = rough(gate.quiet_for(now));
                let fact = match memory.history.progress {
                    Some(_) => format!("{stalled}; the last progress was {quiet} ago"),
                    None => format!("{stalled}; no progress was seen in its {quiet}"),
                };
                Verdict::fail(
                    probe,
                    gate,
                    Reason::new(Cause::StartupStalled, fact)
                        .quoting(memory.history.progress.clone()),
                )
            }
        };
        Some(Verdict { results: memory.waiting_for.clone(), ..verdict })
    }

    /// Records the verdict on checks that were begun in `generation`.
    pub(super) fn conclude(&self, probe: Probe, generation: u64, results: Results) -> Verdict {
        self.answer(|memory, now| {
            let is_stale = generation != memory.gate.generation();
            let overruled = match probe {
                Probe::Liveness => {
                    let row = memory.gate.liveness_after_check(generation, &self.config.limits, now);
                    self.liveness_verdict(row, memory, now)
                }
                _ => self.gate_verdict(probe, memory, now).filter(|verdict| {
                    is_stale || verdict.status != Status::Pass || results.finding() != Finding::Passed
                }),
            };
            if let Some(verdict) = overruled {
                return verdict;
            }
            if is_stale {
                let reason = Reason::new(Cause::Starting, "the container restarted during the check");
                return Verdict::fail(probe, &memory.gate, reason);
            }
            let mut verdict = Verdict::of_checks(probe, &mut memory.gate, results);
            if let Some(reason) = verdict.reason.as_mut().filter(|_| probe == Probe::Liveness && generation == 0) {
                let hint = "no postStart call has ever arrived, so a restarted app's boot is not protected";
                reason.hint.get_or_insert_with(|| hint.into());
            }
            verdict
        })
    }

    fn without_checks(&self, probe: Probe, memory: &mut Memory) -> Verdict {
        if probe == Probe::Liveness || !self.has_exec_readiness(memory) {
            let fact = format!("no {} check is configured", probe.as_str());
            return Verdict::warn(probe, &memory.gate, Reason::new(Cause::NotConfigured, fact));
        }
        match memory.exec_readiness.clone() {
            Some(results) => Verdict::of_checks(probe, &mut memory.gate, results),
            None => {
                let reason =
                    Reason::new(Cause::Starting, "`readylatch probe ready` has not reported yet");
                Verdict::fail(probe, &memory.gate, reason)
            }
        }
    }

    fn has_exec_readiness(&self, memory: &Memory) -> bool {
        self.config.exec_readiness || memory.history.has_exec_readiness
    }

    /// Liveness checks stand in for startup and readiness, unless readiness is a command.
    pub(super) fn has_checks_for(&self, probe: Probe, memory: &Memory) -> bool {
        let checks = &self.config.checks;
        let has_own = !checks[probe].is_empty() || !checks.readiness.is_empty();
        has_own || (!checks.liveness.is_empty() && !self.has_exec_readiness(memory))
    }

    pub(super) fn can_latch_without_liveness_command(&self, memory: &Memory) -> bool {
        self.has_checks_for(Probe::Startup, memory) || self.has_exec_readiness(memory)
    }
}

fn held(cause: Cause, hold: &Hold, now: Moment) -> Reason {
    let fact = format!("{} for another {}", cause.as_str(), rough(hold.until.since(now)));
    Reason::new(cause, fact).quoting(hold.reason.clone())
}
