//! Does the work that a ticket names, shared between callers.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all, ready},
};
use gate::{Work, WorkResult};
use model::{
    ExecResult, MonotonicMs, PerProbe, Probe,
    config::{Check, Container, NamedCheck},
    duration::millis,
};
use runtime::threads;
use tokio::time::{Instant, timeout};

use super::{answer::Observation, flight::SingleFlight, metrics::Metrics, state::MonitorState};
use crate::{
    check::{
        self, App, CheckResult, ResidentLink, TaskRunner,
        deadline::Waiter,
        peers::Controller,
        progress::{self, Sample, SampleError},
    },
    vitals,
};

/// When a caller must have some answer. What it is told then is for that caller alone: the check
/// goes on, and its real result is the one that is recorded.
#[derive(Clone, Copy)]
pub(crate) enum Cutoff {
    Never,
    /// A check that takes longer has timed out.
    Timeout(Instant),
    /// The caller has lost part of its time to us, so a check that takes longer gives no result.
    Early(Instant),
}

/// What differs between a monitor in the sidecar and one that stands in for it.
#[derive(Clone)]
pub(crate) struct Environment {
    pub reuse_for: Duration,
    pub metrics: Arc<Metrics>,
    /// Only a standby runs commands itself.
    pub runner: Option<TaskRunner>,
    /// Only the sidecar has the token for it.
    pub controller: Option<Controller>,
}

/// Work that has begun, and that goes on whether or not anyone waits for it.
pub(super) struct Job {
    work: BoxFuture<'static, Observation>,
    /// Keeps a patient check from timing out.
    waiter: Option<Waiter>,
}

impl Job {
    fn new(work: impl Future<Output = Observation> + Send + 'static) -> Self {
        Self { work: work.boxed(), waiter: None }
    }

    fn done(found: impl Into<Observation>) -> Self {
        Self::new(ready(found.into()))
    }

    pub(super) fn is_patient(&self) -> bool {
        self.waiter.is_some()
    }

    /// A patient check is given this much time.
    pub(super) async fn result(&mut self, patience: Duration) -> Observation {
        if self.is_patient()
            && let Ok(found) = timeout(patience, &mut self.work).await
        {
            return found;
        }
        self.waiter = None;
        (&mut self.work).await
    }
}

pub(super) struct Workers {
    pub resident: ResidentLink,
    pub env: Environment,
    config: Arc<Container>,
    groups: PerProbe<Arc<CheckGroup>>,
    dependencies: Arc<CheckGroup>,
    progress: SingleFlight<Observation>,
    peers: SingleFlight<Observation>,
    boot_report: SingleFlight<()>,
}

/// The checks of one probe. Probes with the same checks share their flights.
struct CheckGroup {
    names: Arc<[String]>,
    checks: Vec<Check>,
    flights: Arc<SingleFlight<Arc<[CheckResult]>>>,
}

impl Workers {
    pub(super) fn new(config: Arc<Container>, env: Environment) -> Self {
        let mut earlier: Vec<Arc<CheckGroup>> = Vec::new();
        let mut group = |checks: Vec<NamedCheck>| {
            let (names, checks): (Vec<_>, Vec<_>) =
                checks.into_iter().map(|named| (named.name, named.check)).unzip();
            let same = earlier.iter().find(|it| it.checks == checks).map(|it| it.flights.clone());
            let flights = same.unwrap_or_else(|| SingleFlight::new(env.reuse_for).into());
            let group = Arc::new(CheckGroup { names: names.into(), checks, flights });
            earlier.push(group.clone());
            group
        };
        Self {
            resident: ResidentLink::new(env.runner),
            groups: PerProbe::from_fn(|probe| group(config.checks_for(probe))),
            dependencies: group(config.dependencies.clone()),
            progress: SingleFlight::new(env.reuse_for),
            peers: SingleFlight::new(env.reuse_for),
            boot_report: SingleFlight::new(env.reuse_for),
            config,
            env,
        }
    }

    pub(super) fn start(
        self: &Arc<Self>,
        work: Work,
        state: &mut MonitorState,
        now: MonotonicMs,
    ) -> Job {
        match work {
            Work::Checks(probe) => self.run_checks(&self.groups[probe], probe, state),
            // It is run by the caller that wraps it.
            Work::Command => Job::done(WorkResult::Unknown),
            Work::Progress => self.sample_progress(state, now),
            Work::Activity => self.look_at_idleness(state, now),
            Work::Facts { .. } if self.config.holds.progress => {
                self.gather_facts(self.sample_progress(state, now), state)
            }
            Work::Facts { .. } | Work::VerifyDependencies => {
                self.gather_facts(Job::done(WorkResult::Unknown), state)
            }
            Work::Peers => self.ask_peers(state),
            Work::ReportBoot { is_alive } => self.report_boot(is_alive, state),
        }
    }

    fn run_checks(
        self: &Arc<Self>,
        group: &Arc<CheckGroup>,
        probe: Probe,
        state: &MonitorState,
    ) -> Job {
        let flight = group.flights.join(state.gate.run().number, |extension| {
            let (this, group, started) = (self.clone(), group.clone(), state.started_at());
            async move {
                let app = App { started, resident: Some(&this.resident) };
                let runs = group.checks.iter().map(|it| check::run_shared(it, app, &extension));
                let results = join_all(runs).await;
                group
                    .names
                    .iter()
                    .zip(&results)
                    .for_each(|(name, it)| this.observe(probe, name, it));
                results.into()
            }
        });
        let is_patient = group.checks.iter().any(|check| check.retry_policy.is_patient);
        let (waiter, group) =
            (if is_patient { group.flights.waiter() } else { None }, group.clone());
        let work = flight.map(move |results| match results {
            Some(results) => Observation::of_checks(group.names.clone(), results),
            None => group.results(|check| CheckResult::lost(&check.target)),
        });
        Job { work: work.boxed(), waiter }
    }

    /// Asks the dependencies, while `progress` is being looked at.
    fn gather_facts(self: &Arc<Self>, mut progress: Job, state: &MonitorState) -> Job {
        let mut dependencies = self.run_checks(&self.dependencies, Probe::Liveness, state);
        let verified = !state.gate.unverified_dependencies();
        Job::new(async move {
            let facts = dependencies.result(Duration::ZERO).await.into_dependencies();
            match facts.result {
                // The look at a hung app may take longer than the probe has, and is no longer needed.
                WorkResult::Facts { down, .. } if down & verified != 0 => facts,
                _ => facts.with_progress(progress.result(Duration::ZERO).await),
            }
        })
    }

    fn sample_progress(self: &Arc<Self>, state: &mut MonitorState, now: MonotonicMs) -> Job {
        let Some(source) = &self.config.progress else { return Job::done(WorkResult::Unknown) };
        if source.check.is_none() {
            return Job::done(
                self.activity(state, now).map(Observation::of_progress).unwrap_or_default(),
            );
        }
        let flight = self.progress.join(state.gate.run().number, |_| {
            let (this, source) = (self.clone(), source.clone());
            async move { Observation::of_progress(progress::sample(&source, &this.resident).await) }
        });
        Job::new(flight.map(Option::unwrap_or_default))
    }

    /// `None` while a command runs, because its CPU would be taken for the app's.
    fn activity(
        &self,
        state: &mut MonitorState,
        now: MonotonicMs,
    ) -> Option<Result<Sample, SampleError>> {
        if self.resident.is_running_a_command() { None } else { state.app_files.activity(now) }
    }

    fn look_at_idleness(&self, state: &mut MonitorState, now: MonotonicMs) -> Job {
        let Some(sample) = self.activity(state, now) else { return Job::done(WorkResult::Unknown) };
        let has_new_answer = std::mem::take(&mut state.recent.has_new_answer);
        // Without the vitals, nothing shows that the app is idle.
        let is_still = matches!(sample, Err(SampleError::NoOutput(_))) && !has_new_answer;
        // An app that uses nothing may still be waiting for another host, as a migration waits for its
        // database. The table of sockets is costly to read, so it comes last.
        let has_no_connection = || vitals::has_outbound_connection().is_ok_and(|has| !has);
        Job::new(async move {
            let is_idle = is_still && threads::unblock(has_no_connection).await == Some(true);
            WorkResult::Activity { is_idle }.into()
        })
    }

    fn ask_peers(&self, state: &MonitorState) -> Job {
        let Some(controller) = self.env.controller.clone() else {
            return Job::done(WorkResult::Peers { is_held: false });
        };
        let (name, canary) = (self.config.name.clone(), state.held_for());
        let ask =
            async move { Observation::of_peers(controller.report_failure(name, canary).await) };
        Job::new(self.peers.join(state.gate.run().number, |_| ask).map(Option::unwrap_or_default))
    }

    fn report_boot(self: &Arc<Self>, is_alive: Option<bool>, state: &MonitorState) -> Job {
        let Some(controller) = self.env.controller.clone() else {
            return Job::done(WorkResult::Unknown);
        };
        let (name, group) = (self.config.name.clone(), &self.groups.liveness);
        let call = self.boot_report.join(state.gate.run().number, |_| {
            let mut liveness = match is_alive {
                None if !group.checks.is_empty() => self.run_checks(group, Probe::Liveness, state),
                Some(true) => Job::done(WorkResult::Passed),
                _ => Job::done(WorkResult::Failed),
            };
            async move {
                let is_alive = liveness.result(Duration::ZERO).await.result == WorkResult::Passed;
                controller.report_boot(name, is_alive).await
            }
        });
        Job::new(call.map(|_| Observation::default()))
    }

    /// Takes the result of a command that the caller has run.
    pub(super) fn of_command(&self, probe: Probe, result: &ExecResult) -> Observation {
        let result = check::result::of_command(result);
        self.observe(probe, "exec", &result);
        Observation::of_checks(["exec".into()].into(), [result].into())
    }

    /// What stands for the work's result when a caller's cutoff comes first.
    pub(super) fn cut_short(&self, work: Work, cutoff: Cutoff, waited: Duration) -> Observation {
        let Work::Checks(probe) = work else { return Observation::default() };
        self.groups[probe].results(|check| match cutoff {
            Cutoff::Early(_) => CheckResult::lost(&check.target),
            _ => CheckResult::overdue(&check.target, waited),
        })
    }

    fn observe(&self, probe: Probe, check: &str, result: &CheckResult) {
        let (container, attempts, took_ms) =
            (&*self.config.name, result.attempts, millis(result.took));
        self.env.metrics.observe_check([container, probe.into_str(), check], result);
        let result = result.reason().map_or("passed", |reason| &reason.fact);
        tracing::debug!(container, %probe, check, attempts, took_ms, "checked: {result}");
    }
}

impl CheckGroup {
    fn results(&self, result: impl Fn(&Check) -> CheckResult) -> Observation {
        Observation::of_checks(self.names.clone(), self.checks.iter().map(result).collect())
    }
}
