//! Does the work that a ticket names, shared between callers.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, join_all, ready},
};
use gate::{Work, WorkResult};
use model::{
    ExecResult, MonotonicMs, PerProbe, Probe,
    config::{Check, Container, NamedCheck},
    duration::millis,
    peers::{Canary, Verdict},
};
use runtime::lock;
use tokio::time::Instant;

use super::{answer::Observation, metrics::Metrics};
use crate::{
    check::{
        self, App, CheckResult, Extension, ResidentLink, TaskRunner,
        deadline::Waiter,
        peers::Controller,
        progress::{Sample, SampleError},
    },
    state,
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

/// The run of the app's container that some work is about.
#[derive(Clone, Copy)]
pub(crate) struct AppRun {
    pub generation: u64,
    pub started_at: Option<MonotonicMs>,
}

pub(crate) struct Workers {
    pub resident: Arc<ResidentLink>,
    config: Arc<Container>,
    metrics: Arc<Metrics>,
    groups: PerProbe<Arc<CheckGroup>>,
    dependencies: Arc<CheckGroup>,
    progress: SingleFlight<Result<Sample, SampleError>>,
    /// Only the sidecar has the token, so whatever stands in for it has no controller.
    controller: Option<Controller>,
    peers: SingleFlight<Result<Verdict, String>>,
    boot_report: SingleFlight<()>,
    slots: Slots,
}

#[derive(Default)]
struct Slots {
    checks: PerProbe<Slot>,
    progress: Slot,
    activity: Slot,
    verification: Slot,
    holds: Slot,
}

/// Held while work of one kind is in the background.
type Slot = Arc<tokio::sync::Mutex<()>>;

/// The checks of one probe. Probes with the same checks share their runs.
struct CheckGroup {
    names: Arc<[String]>,
    checks: Vec<Check>,
    runs: Arc<SingleFlight<Arc<[CheckResult]>>>,
}

impl Workers {
    pub(crate) fn new(
        config: Arc<Container>,
        reuse_for: Duration,
        metrics: Arc<Metrics>,
        runner: Option<TaskRunner>,
        controller: Option<Controller>,
    ) -> Self {
        let mut earlier: Vec<Arc<CheckGroup>> = Vec::new();
        let mut group = |checks: Vec<NamedCheck>| {
            let (names, checks): (Vec<_>, Vec<_>) =
                checks.into_iter().map(|named| (named.name, named.check)).unzip();
            let same = earlier.iter().find(|group| group.checks == checks);
            let runs =
                same.map_or_else(|| SingleFlight::new(reuse_for).into(), |it| it.runs.clone());
            let group = Arc::new(CheckGroup { names: names.into(), checks, runs });
            earlier.push(group.clone());
            group
        };
        let groups = PerProbe::from_fn(|probe| group(config.checks_for(probe)));
        let dependencies = group(config.dependencies.clone());
        let (progress, peers) = (SingleFlight::new(reuse_for), SingleFlight::new(reuse_for));
        let resident = Arc::new(ResidentLink::new(state::now, runner));
        Self {
            resident,
            config,
            metrics,
            groups,
            dependencies,
            progress,
            controller,
            peers,
            boot_report: SingleFlight::new(reuse_for),
            slots: Slots::default(),
        }
    }

    /// The work begins at once, and goes on whether or not its future is polled.
    pub(crate) fn start(&self, work: Work, run: AppRun) -> BoxFuture<'static, Observation> {
        match (work, &self.config.progress) {
            (Work::Checks(probe), _) => self.start_checks(probe, run).boxed(),
            (Work::Dependencies | Work::VerifyDependencies, _) => {
                let group = self.dependencies.clone();
                self.start_group(group, Probe::Liveness, run)
                    .map(Observation::into_dependencies)
                    .boxed()
            }
            (Work::Progress | Work::Recovery, Some(progress)) => {
                let sample = self.progress.join(run.generation, |_| {
                    let (progress, resident) = (progress.clone(), self.resident.clone());
                    async move {
                        check::progress::sample(
                            &progress,
                            App { started: None, resident: Some(&resident) },
                        )
                        .await
                    }
                });
                sample.map(|it| it.map(Observation::of_progress).unwrap_or_default()).boxed()
            }
            (Work::ReportBoot { is_alive }, _) => self.report_boot(is_alive, run),
            // A command is run by the caller that wraps it, and the monitor has the vitals and the canary.
            (Work::Progress | Work::Recovery, None)
            | (Work::Command | Work::Activity | Work::Peers, _) => {
                ready(Observation::default()).boxed()
            }
        }
    }

    pub(crate) fn ask_peers(
        &self,
        canary: Option<Canary>,
        run: AppRun,
    ) -> BoxFuture<'static, Observation> {
        let Some(controller) = self.controller.clone() else {
            return ready(WorkResult::Peers { is_held: false }.into()).boxed();
        };
        let name = self.config.name.clone();
        let ask = |_| async move { controller.report_failure(name, canary).await };
        let answer = self.peers.join(run.generation, ask);
        answer.map(|it| it.map(Observation::of_peers).unwrap_or_default()).boxed()
    }

    fn report_boot(&self, is_alive: Option<bool>, run: AppRun) -> BoxFuture<'static, Observation> {
        let Some(controller) = self.controller.clone() else {
            return ready(Observation::default()).boxed();
        };
        let call = self.boot_report.join(run.generation, |_| {
            let is_alive = match is_alive {
                None if !self.groups.liveness.checks.is_empty() => {
                    let checks = self.start_checks(Probe::Liveness, run);
                    checks.map(|it| it.result == WorkResult::Passed).boxed()
                }
                known => ready(known == Some(true)).boxed(),
            };
            let name = self.config.name.clone();
            async move { controller.report_boot(name, is_alive.await).await }
        });
        call.map(|_| Observation::default()).boxed()
    }

    pub(crate) fn start_checks(
        &self,
        probe: Probe,
        run: AppRun,
    ) -> impl Future<Output = Observation> + use<> {
        self.start_group(self.groups[probe].clone(), probe, run)
    }

    fn start_group(
        &self,
        group: Arc<CheckGroup>,
        probe: Probe,
        run: AppRun,
    ) -> impl Future<Output = Observation> + use<> {
        let pending = group.runs.join(run.generation, |extension| {
            let started = run.started_at.map(state::wall_time);
            let (group, config, metrics, resident) =
                (group.clone(), self.config.clone(), self.metrics.clone(), self.resident.clone());
            async move {
                let app = App { started, resident: Some(&resident) };
                let runs =
                    group.checks.iter().map(|check| check::run_shared(check, app, &extension));
                let outcomes = join_all(runs).await;
                for (check, outcome) in group.names.iter().zip(&outcomes) {
                    observe(&metrics, &config.name, probe, check, outcome);
                }
                outcomes.into()
            }
        });
        pending.map(move |outcomes| match outcomes {
            Some(outcomes) => Observation::of_checks(group.names.clone(), outcomes),
            None => group.results(|check| CheckResult::lost(&check.target)),
        })
    }

    /// Takes the result of a command that the caller has run.
    pub(crate) fn command_output(&self, probe: Probe, result: &ExecResult) -> Observation {
        let outcome = check::result::of_command(result);
        observe(&self.metrics, &self.config.name, probe, "exec", &outcome);
        let names = vec!["exec".into()].into();
        Observation::of_checks(names, [outcome].into())
    }

    /// What stands for the work's output when a caller's cutoff comes first.
    pub(crate) fn cut_short(&self, work: Work, cutoff: Cutoff, waited: Duration) -> Observation {
        let Work::Checks(probe) = work else { return Observation::default() };
        self.groups[probe].results(|check| match cutoff {
            Cutoff::Early(_) => CheckResult::lost(&check.target),
            _ => CheckResult::overdue(&check.target, waited),
        })
    }

    /// Keeps the work that has just been started from timing out. `None` if it has no patient check.
    pub(crate) fn waiter(&self, work: Work) -> Option<Waiter> {
        let Work::Checks(probe) = work else { return None };
        let group = &self.groups[probe];
        group.checks.iter().find(|check| check.retry_policy.is_patient)?;
        Some(lock(&group.runs.latest).as_ref()?.extension.waiter())
    }

    pub(crate) fn slot(&self, work: Work) -> &Slot {
        match work {
            Work::Checks(probe) => &self.slots.checks[probe],
            Work::Progress | Work::Command => &self.slots.progress,
            Work::Activity => &self.slots.activity,
            Work::VerifyDependencies => &self.slots.verification,
            Work::Dependencies | Work::Recovery | Work::Peers | Work::ReportBoot { .. } => {
                &self.slots.holds
            }
        }
    }

    /// Waits for the work that no caller is waiting for.
    pub(crate) async fn finish_background_work(&self) {
        let others = [Work::Progress, Work::Activity, Work::VerifyDependencies, Work::Recovery];
        let kinds = Probe::ALL.map(Work::Checks).into_iter().chain(others);
        join_all(kinds.map(|work| self.slot(work).lock())).await;
    }
}

impl CheckGroup {
    fn results(&self, outcome: impl Fn(&Check) -> CheckResult) -> Observation {
        let outcomes = self.checks.iter().map(outcome).collect();
        Observation::of_checks(self.names.clone(), outcomes)
    }
}

fn observe(metrics: &Metrics, container: &str, probe: Probe, check: &str, outcome: &CheckResult) {
    metrics.observe_check(container, probe, check, outcome);
    let (attempts, took_ms) = (outcome.attempts, millis(outcome.took));
    let result = outcome.reason().map_or("passed", |reason| &reason.fact);
    tracing::debug!(container, %probe, check, attempts, took_ms, "checked: {result}");
}

/// How long after its start a run can be joined, even if its result is never reused.
const JOIN_WINDOW: Duration = Duration::from_millis(100);

/// One run of some work that callers share, so that a flood of probes reaches the app at about ten
/// checks a second.
///
/// Only callers who come at nearly the same time share a run. A later caller would inherit an older
/// deadline, and could be told of a timeout where the kubelet's own probe would have passed.
pub(crate) struct SingleFlight<T> {
    reuse_for: Duration,
    latest: Mutex<Option<Flight<T>>>,
}

struct Flight<T> {
    generation: u64,
    started: Instant,
    extension: Arc<Extension>,
    result: Pending<T>,
}

/// The result of a run that may still be going. It is `None` if the work panicked.
pub(crate) type Pending<T> = Shared<BoxFuture<'static, Option<T>>>;

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    pub(crate) fn new(reuse_for: Duration) -> Self {
        Self { reuse_for, latest: Mutex::new(None) }
    }

    /// Joins this run's run, or starts one. It goes on whether or not anyone waits.
    pub(crate) fn join<F>(
        &self,
        generation: u64,
        work: impl FnOnce(Arc<Extension>) -> F,
    ) -> Pending<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut latest = lock(&self.latest);
        if let Some(run) =
            latest.as_ref().filter(|run| run.generation == generation && self.can_share(run))
        {
            run.extension.raise_to(run.started.elapsed().min(JOIN_WINDOW));
            return run.result.clone();
        }
        let extension = Arc::<Extension>::default();
        // tokio copies a task's future several times, and this one is large unless it is boxed.
        let result =
            tokio::spawn(Box::pin(work(extension.clone()))).map(Result::ok).boxed().shared();
        *latest =
            Some(Flight { generation, started: Instant::now(), extension, result: result.clone() });
        result
    }

    fn can_share(&self, run: &Flight<T>) -> bool {
        let age = run.started.elapsed();
        match run.result.clone().now_or_never() {
            Some(result) => result.is_some() && age < self.reuse_for,
            None => age < self.reuse_for.max(JOIN_WINDOW),
        }
    }
}

#[cfg(test)]
mod tests {
    use model::config::RetryPolicy;
    use tokio::time::sleep;

    use super::*;
    use crate::check::Deadline;

    const REUSE: Duration = Duration::from_millis(100);

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// Work that takes so long to give its answer, with a timeout of one second.
    fn ask(flight: &SingleFlight<u32>, generation: u64, takes: u64, answer: u32) -> Pending<u32> {
        flight.join(generation, |extension| async move {
            assert_ne!(answer, 0, "a planted panic");
            Deadline::of(RetryPolicy::DEFAULT.with_timeout(Some(ms(1000))), &extension)
                .bound(sleep(ms(takes)))
                .await
                .map_or(0, |()| answer)
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_is_shared_outlives_its_caller_and_is_reused_briefly() {
        let flight = SingleFlight::new(REUSE);
        drop(ask(&flight, 1, 10, 1));
        assert_eq!(ask(&flight, 1, 10, 2).await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 10, 3).await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 10, 4).await, Some(4));
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_has_a_whole_timeout_whenever_it_comes() {
        for comes_at in (0..1500).step_by(10) {
            let flight = SingleFlight::new(REUSE);
            // The app stalls until just before this caller's own second is up.
            drop(ask(&flight, 1, comes_at + 995, 1));
            sleep(ms(comes_at)).await;
            assert_eq!(ask(&flight, 1, 995, 1).await, Some(1), "at {comes_at} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_starts_ten_runs_a_second_however_slow_the_app_is() {
        for takes in [0, 50, 5000] {
            let (flight, mut runs) = (SingleFlight::new(REUSE), 0);
            for _ in 0..3000 {
                drop(flight.join(1, |_| {
                    runs += 1;
                    sleep(ms(takes))
                }));
                sleep(ms(1)).await;
            }
            assert_eq!(runs, 30);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_caller_joins_an_older_generation() {
        let flight = SingleFlight::new(REUSE);
        let old = ask(&flight, 1, 10, 1);
        assert_eq!(ask(&flight, 2, 10, 2).await, Some(2));
        assert_eq!(old.await, Some(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_run() {
        let flight = SingleFlight::new(REUSE);
        assert_eq!(ask(&flight, 1, 10, 0).await, None);
        assert_eq!(ask(&flight, 1, 10, 2).await, Some(2));
    }
}
