//! Runs a container's checks, shared between callers, and feeds the results to its gate.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::{
    Watched,
    flight::{Flight, Pending},
    verdict::Results,
};
use crate::{
    api::probe::{PerProbe, Probe},
    check::{self, Outcome, progress::Unseen},
    config::{check::Check, container::Container},
    gate::Finding,
};

/// A latch that was reported should be on disk, but a slow disk must not fail the probe.
pub(super) const LATCH_SAVE_WAIT: Duration = Duration::from_millis(50);

/// The checks of one probe. Probes with the same checks share one flight.
pub(super) struct Group {
    names: Arc<Vec<String>>,
    checks: Vec<Check>,
    flight: Arc<Flight<Arc<Vec<Outcome>>>>,
}

impl Group {
    pub fn for_each_probe(config: &Container, reuse_for: Duration) -> PerProbe<Self> {
        let mut flights: Vec<(Vec<Check>, Arc<Flight<_>>)> = Vec::new();
        PerProbe::from_fn(|probe| {
            let (names, checks): (Vec<_>, Vec<_>) =
                config.checks_for(probe).into_iter().map(|named| (named.name, named.check)).unzip();
            let shared = flights
                .iter()
                .find(|(known, _)| *known == checks)
                .map(|(_, flight)| flight.clone());
            let flight = shared.unwrap_or_else(|| Arc::new(Flight::new(reuse_for)));
            flights.push((checks.clone(), flight.clone()));
            Self { names: Arc::new(names), checks, flight }
        })
    }
}

impl Watched {
    pub(super) fn is_same_as_startup(&self, probe: Probe) -> bool {
        Arc::ptr_eq(&self.groups[probe].flight, &self.groups.startup.flight)
    }

    /// The probe's results, and the generation that they were begun in.
    pub(super) async fn run(
        self: &Arc<Self>,
        probe: Probe,
        deadline: Option<Instant>,
    ) -> (u64, Results) {
        let group = &self.groups[probe];
        let started = Instant::now();
        let was_latched = self.with_memory(|memory, _| memory.gate.is_latched());
        let generation = self.with_memory(|memory, _| memory.gate.generation());
        let mut ticket = self.join(probe);
        let stand_ins =
            |make: &dyn Fn(&Check) -> Outcome| Arc::new(group.checks.iter().map(make).collect());
        let outcomes = match until(deadline, ticket.result()).await {
            Some(Some(outcomes)) => outcomes,
            Some(None) => stand_ins(&|check| Outcome::lost(&check.target)),
            None => stand_ins(&|check| Outcome::overdue(&check.target, started.elapsed())),
        };
        let results = Results { names: group.names.clone(), outcomes };
        if !was_latched && results.finding() == Finding::Passed {
            until(deadline, self.flush(LATCH_SAVE_WAIT)).await;
        }
        (generation, results)
    }

    fn join(self: &Arc<Self>, probe: Probe) -> Pending<Arc<Vec<Outcome>>> {
        let generation = self.with_memory(|memory, _| memory.gate.generation());
        self.groups[probe]
            .flight
            .join(generation, |extension| self.clone().fly(probe, generation, extension))
    }

    async fn fly(
        self: Arc<Self>,
        probe: Probe,
        generation: u64,
        extension: Arc<check::Extension>,
    ) -> Arc<Vec<Outcome>> {
        let group = &self.groups[probe];
        let outcomes = Arc::new(
            join_all(group.checks.iter().map(|check| check::run_extensible(check, &extension)))
                .await,
        );
        for (name, outcome) in group.names.iter().zip(outcomes.iter()) {
            self.metrics.observe_check(self.name(), probe, name, outcome);
        }
        // Here and not in the caller, who may have hung up or never waited.
        self.with_memory(|memory, now| {
            let is_startup =
                self.is_same_as_startup(probe) && self.has_checks_for(Probe::Startup, memory);
            if is_startup && !memory.gate.is_latched() && generation == memory.gate.generation() {
                memory.waiting_for =
                    Results { names: group.names.clone(), outcomes: outcomes.clone() };
                if memory.waiting_for.finding() == Finding::Passed {
                    self.set_latch(memory, generation, now);
                }
            }
        });
        outcomes
    }

    /// Nothing polls, so a boot is followed whenever a probe comes. The caller waits only when
    /// the boot seems to have stalled, since that must not be said on stale evidence.
    pub(super) async fn follow_boot(self: &Arc<Self>, probe: Probe, deadline: Option<Instant>) {
        let booting = self.with_memory(|memory, now| {
            let gate = &memory.gate;
            (!gate.is_latched() && gate.pause_at(now).is_none()).then(|| {
                let has_startup_checks = self.has_checks_for(Probe::Startup, memory);
                (
                    gate.generation(),
                    has_startup_checks,
                    gate.suspects_stall(&self.config.limits, now),
                )
            })
        });
        let Some((generation, has_startup_checks, suspects_stall)) = booting else { return };
        if probe == Probe::Liveness && has_startup_checks {
            self.join(Probe::Startup);
        }
        if self.config.progress.is_some() {
            let mut look =
                self.progress.join(generation, |_| self.clone().look_at_progress(generation));
            if probe == Probe::Liveness && suspects_stall {
                until(deadline, look.result()).await;
            }
        }
    }

    async fn look_at_progress(self: Arc<Self>, generation: u64) {
        let Some(progress) = &self.config.progress else { return };
        let sight = check::progress::look(progress).await;
        self.with_memory(|memory, now| {
            let earlier = std::mem::replace(&mut memory.unseen, sight.as_ref().err().cloned());
            if let Err(Unseen::Blind(why)) = &sight {
                if earlier != memory.unseen {
                    let container = self.name();
                    tracing::error!(container, "the stall timeout can't act, because {why}");
                }
                return;
            }
            let (fingerprint, quote) = sight.ok().map(|s| (s.fingerprint, s.quote)).unzip();
            if memory.gate.look_at_progress(generation, fingerprint, now) {
                memory.history.progress = quote;
                self.changed();
            }
        });
    }
}

async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
}
