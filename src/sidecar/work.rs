//! Does the work that a ticket names, shared between callers.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all, ready},
};
use tokio::sync::Mutex;

use super::{ContainerMonitor, Cutoff, single_flight::SingleFlight, verdict::Results};
use crate::{
    api::probe::{PerProbe, Probe},
    check::{
        self, Extension, Outcome,
        progress::{Sample, SampleError},
    },
    config::{check::Check, container::Container},
    gate::{Findings, Ticket, Work},
};

/// The gate's [`Findings`], with the words that go with them.
pub(super) enum WorkOutput {
    Results(Results),
    Progress(Result<Sample, SampleError>),
    /// A look at progress that did not come back.
    Nothing,
}

pub(super) struct Workers {
    groups: PerProbe<CheckGroup>,
    progress: SingleFlight<Result<Sample, SampleError>>,
    progress_slot: Slot,
}

/// Held while work of one kind is in the background.
type Slot = Arc<Mutex<()>>;

/// The checks of one probe. Probes with the same checks share one flight.
struct CheckGroup {
    names: Arc<Vec<String>>,
    checks: Vec<Check>,
    flight: Arc<SingleFlight<Arc<Vec<Outcome>>>>,
    slot: Slot,
}

impl WorkOutput {
    pub fn findings(&self) -> Findings {
        match self {
            Self::Results(results) => Findings::Checked(results.finding()),
            Self::Progress(Ok(sample)) => Findings::Progress(Some(sample.fingerprint)),
            Self::Progress(Err(SampleError::NoOutput(_))) => Findings::Progress(None),
            Self::Progress(Err(SampleError::Unreadable(_))) | Self::Nothing => {
                Findings::ProgressUnknown
            }
        }
    }

    pub fn into_results(self) -> Results {
        match self {
            Self::Results(results) => results,
            _ => Results::default(),
        }
    }
}

impl Workers {
    pub fn new(config: &Container, reuse_for: Duration) -> Self {
        let mut flights: Vec<(Vec<Check>, Arc<SingleFlight<_>>)> = Vec::new();
        let groups = PerProbe::from_fn(|probe| {
            let (names, checks): (Vec<_>, Vec<_>) =
                config.checks_for(probe).into_iter().map(|named| (named.name, named.check)).unzip();
            let shared = flights
                .iter()
                .find(|(known, _)| *known == checks)
                .map(|(_, flight)| flight.clone());
            let flight = shared.unwrap_or_else(|| Arc::new(SingleFlight::new(reuse_for)));
            flights.push((checks.clone(), flight.clone()));
            CheckGroup { names: Arc::new(names), checks, flight, slot: Slot::default() }
        });
        Self { groups, progress: SingleFlight::new(reuse_for), progress_slot: Slot::default() }
    }

    pub fn slot(&self, work: Work) -> &Slot {
        match work {
            Work::Checks(probe) => &self.groups[probe].slot,
            Work::Progress | Work::Command => &self.progress_slot,
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        Probe::ALL.into_iter().map(|probe| &self.groups[probe].slot).chain([&self.progress_slot])
    }
}

impl CheckGroup {
    fn results(&self, outcome: impl Fn(&Check) -> Outcome) -> Results {
        let outcomes = Arc::new(self.checks.iter().map(outcome).collect());
        Results { names: self.names.clone(), outcomes }
    }
}

impl ContainerMonitor {
    /// The work begins at once, and goes on whether or not its future is polled.
    pub(super) fn start_work(self: &Arc<Self>, ticket: Ticket) -> BoxFuture<'static, WorkOutput> {
        match (ticket.work, &self.config.progress) {
            (Work::Checks(probe), _) => {
                self.start_checks(probe, ticket.generation).map(WorkOutput::Results).boxed()
            }
            (Work::Progress, Some(progress)) => {
                let mut look = self.workers.progress.join(ticket.generation, |_| {
                    let progress = progress.clone();
                    async move { check::progress::sample(&progress).await }
                });
                async move { look.result().await.map_or(WorkOutput::Nothing, WorkOutput::Progress) }
                    .boxed()
            }
            // A command is run by the caller that wraps it.
            (Work::Progress, None) | (Work::Command, _) => ready(WorkOutput::Nothing).boxed(),
        }
    }

    pub(super) fn start_checks(
        self: &Arc<Self>,
        probe: Probe,
        generation: u64,
    ) -> impl Future<Output = Results> + use<> {
        let flight = &self.workers.groups[probe].flight;
        let mut run =
            flight.join(generation, |extension| self.clone().run_checks(probe, extension));
        let monitor = self.clone();
        async move {
            let group = &monitor.workers.groups[probe];
            match run.result().await {
                Some(outcomes) => Results { names: group.names.clone(), outcomes },
                None => group.results(|check| Outcome::lost(&check.target)),
            }
        }
    }

    async fn run_checks(
        self: Arc<Self>,
        probe: Probe,
        extension: Arc<Extension>,
    ) -> Arc<Vec<Outcome>> {
        let group = &self.workers.groups[probe];
        let runs = group.checks.iter().map(|check| check::run_extensible(check, &extension));
        let outcomes = join_all(runs).await;
        for (name, outcome) in group.names.iter().zip(&outcomes) {
            self.metrics.observe_check(self.name(), probe, name, outcome);
        }
        Arc::new(outcomes)
    }

    /// What stands for the findings when a caller's cutoff comes first.
    pub(super) fn cut_short(&self, work: Work, cutoff: Cutoff, waited: Duration) -> WorkOutput {
        let Work::Checks(probe) = work else { return WorkOutput::Nothing };
        WorkOutput::Results(self.workers.groups[probe].results(|check| match cutoff {
            Cutoff::Early(_) => Outcome::lost(&check.target),
            _ => Outcome::overdue(&check.target, waited),
        }))
    }
}
