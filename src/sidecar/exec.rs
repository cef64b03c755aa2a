//! The gate's side of `readylatch probe … -- COMMAND`: asked first, and told afterwards.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Verdict, Watched, runs::LATCH_SAVE_WAIT, verdict::Results};
use crate::{
    api::{
        control::{ExecResult, ExecStep},
        probe::Probe,
        report::Detail,
    },
    check,
    gate::Finding,
};

impl Watched {
    pub async fn begin_exec(self: &Arc<Self>, probe: Probe, deadline: Option<Instant>) -> ExecStep {
        self.with_memory(|memory, _| {
            if probe == Probe::Readiness
                && !std::mem::replace(&mut memory.history.has_exec_readiness, true)
            {
                self.changed();
            }
        });
        // A drain must not keep the command from setting the latch. It still gives the verdict.
        let may_latch =
            probe == Probe::Readiness && self.with_memory(|memory, _| !memory.gate.is_latched());
        let mut decided = if may_latch {
            self.follow_boot(probe, deadline).await;
            None
        } else {
            self.decided_by_gate(probe, deadline).await
        };
        if decided.is_none() && probe == Probe::Readiness {
            decided = self.unready_for_startup(deadline).await;
        }
        match decided {
            Some(verdict) => ExecStep::Decided(verdict.report(self.name(), Detail::Full)),
            None => {
                ExecStep::Run { generation: self.with_memory(|memory, _| memory.gate.generation()) }
            }
        }
    }

    pub async fn end_exec(&self, probe: Probe, result: &ExecResult) -> Verdict {
        let outcome = check::command::outcome(result);
        self.metrics.observe_check(self.name(), probe, "exec", &outcome);
        let results =
            Results { names: Arc::new(vec!["exec".into()]), outcomes: Arc::new(vec![outcome]) };
        let has_latched = self.with_memory(|memory, now| {
            if result.generation != memory.gate.generation() {
                return false;
            }
            let stands_for_startup = match probe {
                Probe::Startup => true,
                // Also beside a startup command, which the kubelet never runs again once it has
                // been let pass by a pause.
                Probe::Readiness => {
                    memory.exec_readiness = Some(results.clone());
                    self.config.checks.startup.is_empty()
                }
                Probe::Liveness => !self.can_latch_without_liveness_command(memory),
            };
            if !stands_for_startup {
                return false;
            }
            memory.waiting_for = results.clone();
            results.finding() == Finding::Passed && self.set_latch(memory, result.generation, now)
        });
        if has_latched {
            self.flush(LATCH_SAVE_WAIT).await;
        }
        self.conclude(probe, result.generation, results)
    }
}
