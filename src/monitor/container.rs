//! One watched container, and the way of a probe through its gate.
//!
//! [`ContainerMonitor::probe`] asks the gate, does the work of each ticket that it gets, and records
//! the answer. The gate is behind one lock, which is never held while work is awaited.
//!
//! A caller may leave before the work has ended, or have to be answered early. The probe is then
//! finished in the background, one at a time, so we record only what the checks really found.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use gate::{Request, Step, Ticket, Work};
use model::{
    Detail, ExecResult, ExecStep, MonotonicMs, Probe, Sender, Status,
    config::{Container, RetryPolicy},
};
use runtime::lock;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};

use super::{
    answer::{Answer, Observation},
    saver::Saver,
    state::MonitorState,
    state_log, wording,
    work::{Cutoff, Environment, Job, Workers},
};
use crate::{
    check::{PATIENCE, ResidentLink},
    state::{self, Folder},
};

/// A latch that was reported should be on disk, but a slow disk must not fail the probe.
const LATCH_SAVE_WAIT: Duration = Duration::from_millis(50);
/// Ends a patient check if the kubelet's hang-up never reaches us.
const LONGEST_PROBE: Duration = Duration::from_secs(300);

pub(crate) struct ContainerMonitor {
    pub config: Arc<Container>,
    pub(super) workers: Arc<Workers>,
    pub(super) saver: Option<Arc<Saver>>,
    /// Held while the files that a hook has passed are looked at.
    pub(super) attaching: Arc<tokio::sync::Mutex<()>>,
    /// The newest task for each kind of work that no caller waits for.
    background: Mutex<HashMap<Work, JoinHandle<()>>>,
    state: Arc<Mutex<MonitorState>>,
}

/// The gate's [`Step`], with its decision put into words.
enum Next {
    Answer(Box<Answer>),
    Do(Ticket),
}

impl ContainerMonitor {
    /// With a folder, the gate is kept saved there.
    pub(crate) fn start(
        state: MonitorState,
        folder: Option<&Folder>,
        env: Environment,
    ) -> Arc<Self> {
        let (config, state) = (state.config.clone(), Arc::new(Mutex::new(state)));
        let workers = Arc::new(Workers::new(config.clone(), env));
        let saver = folder.map(|folder| Saver::start(folder.clone(), state.clone()));
        let (attaching, background) = Default::default();
        Arc::new(Self { config, workers, saver, attaching, background, state })
    }

    pub(crate) fn name(&self) -> &str {
        &self.config.name
    }

    pub(crate) fn resident(&self) -> &ResidentLink {
        &self.workers.resident
    }

    /// The only way to the gate.
    pub(crate) fn with_state<T>(&self, f: impl FnOnce(&mut MonitorState, MonotonicMs) -> T) -> T {
        let (mut state, now) = (lock(&self.state), state::now());
        state.clear_expired(now);
        let result = f(&mut state, now);
        state_log::log(self, &mut state, now);
        if std::mem::take(&mut state.is_unsaved) {
            self.saver.iter().for_each(|saver| saver.changed());
        }
        result
    }

    /// Whether the gate is on disk within that time.
    pub(crate) async fn flush(&self, limit: Duration) -> bool {
        let Some(saver) = &self.saver else { return false };
        saver.flush(limit).await
    }

    pub(crate) async fn probe(
        self: &Arc<Self>,
        probe: Probe,
        sender: Sender,
        cutoff: Cutoff,
    ) -> Answer {
        self.answer(self.begin(Request::by_checks(probe).sent_by(sender)), cutoff).await
    }

    /// The first half of `readylatch probe … -- COMMAND`: all that comes before the command.
    pub(crate) async fn begin_exec(self: &Arc<Self>, probe: Probe, cutoff: Cutoff) -> ExecStep {
        let mut next = self.begin(Request::by_command(probe));
        loop {
            match next {
                Next::Answer(answer) => return ExecStep::Decided(answer.report(Detail::Full)),
                Next::Do(Ticket { work: Work::Command, run, .. }) => {
                    self.with_state(|state, _| state.app_files.runs_command[probe] = true);
                    return ExecStep::Run { generation: run };
                }
                Next::Do(ticket) => next = self.work_on(ticket, cutoff).await,
            }
        }
    }

    /// The second half, which brings the command's result. `cutoff` is for the work of a hold.
    pub(crate) async fn end_exec(
        self: &Arc<Self>,
        probe: Probe,
        result: &ExecResult,
        cutoff: Cutoff,
    ) -> Answer {
        let issued_at = MonotonicMs(state::now().0.saturating_sub(result.duration_ms));
        let ticket = Ticket::for_command(probe, result.generation, issued_at);
        self.with_state(|state, _| state.app_files.runs_command[probe] = false);
        let next = self.finish(ticket, self.workers.of_command(probe, result)).await;
        self.answer(next, cutoff).await
    }

    /// Waits for the work that no caller is waiting for.
    pub(crate) async fn finish_background_work(&self) {
        let tasks = std::mem::take(&mut *lock(&self.background));
        join_all(tasks.into_values()).await;
    }

    fn begin(self: &Arc<Self>, request: Request) -> Next {
        self.with_state(|state, now| {
            let step = state.begin(request, now);
            self.take_step(state, request, step, Observation::default(), now)
        })
    }

    async fn answer(self: &Arc<Self>, mut next: Next, cutoff: Cutoff) -> Answer {
        loop {
            match next {
                Next::Answer(answer) => return *answer,
                Next::Do(ticket) => next = self.work_on(ticket, cutoff).await,
            }
        }
    }

    /// Does a ticket's work, and gives the gate what it found.
    async fn work_on(self: &Arc<Self>, ticket: Ticket, cutoff: Cutoff) -> Next {
        let job = self.with_state(|state, now| self.workers.start(ticket.work, state, now));
        let early = self.at_cutoff(ticket, cutoff, job.is_patient());
        let patience = match cutoff {
            Cutoff::Timeout(_) | Cutoff::Early(_) => Duration::MAX,
            Cutoff::Never if ticket.request.sender == Sender::Kubelet => LONGEST_PROBE,
            Cutoff::Never => PATIENCE,
        };
        let mut awaited = AwaitedJob { monitor: self, ticket, job: None, patience: Duration::ZERO };
        tokio::select! {
            biased;
            found = awaited.job.insert(job).result(patience) => {
                awaited.job = None;
                self.finish(ticket, found).await
            }
            next = early => {
                // With no cutoff, this was the early answer to a probe that is spared. Nobody's time has
                // run out, so the check goes on.
                if matches!(cutoff, Cutoff::Never) {
                    awaited.patience = PATIENCE;
                }
                next
            }
        }
    }

    /// Returns only if the caller has to go on without the work's result.
    async fn at_cutoff(self: &Arc<Self>, ticket: Ticket, cutoff: Cutoff, is_patient: bool) -> Next {
        let started = Instant::now();
        let answer_early = || {
            self.answer_early(
                ticket,
                self.workers.cut_short(ticket.work, cutoff, started.elapsed()),
            )
        };
        if let Cutoff::Timeout(at) | Cutoff::Early(at) = cutoff {
            sleep_until(at).await;
            return answer_early();
        }
        // A patient check goes on until the kubelet hangs up, which it counts as a failure. So a probe that
        // would be spared is answered within the shortest timeout that a probe can have.
        if is_patient && ticket.request.probe == Probe::Liveness {
            sleep(RetryPolicy::DEFAULT.timeout).await;
            match answer_early() {
                Next::Answer(answer) if answer.status != Status::Fail => {
                    return Next::Answer(answer);
                }
                _ => {}
            }
        }
        pending().await
    }

    /// Any caller can ask for an early answer, so it comes from a copy of the gate and is not recorded.
    fn answer_early(self: &Arc<Self>, ticket: Ticket, mut found: Observation) -> Next {
        self.with_state(|state, now| {
            state.add_usage(ticket, &mut found, now);
            match state.gate.clone().finish_now(ticket, found.result, now) {
                // A look at the progress only comes before the probe, which can go on without it.
                step if ticket.work.only_updates_state() => {
                    self.take_step(state, ticket.request, step, found, now)
                }
                Step::Do(ticket) => Next::Do(ticket),
                Step::Answer(decision) => Next::Answer(
                    wording::answer(state, ticket.request.probe, decision, found, now).into(),
                ),
            }
        })
    }

    /// Decides and records under one lock, so that no reset can come between the two.
    async fn finish(self: &Arc<Self>, ticket: Ticket, mut found: Observation) -> Next {
        let (next, has_latched) = self.with_state(|state, now| {
            let was_latched = state.gate.is_latched();
            state.add_usage(ticket, &mut found, now);
            let step = state.finish(ticket, &found, now);
            let next = self.take_step(state, ticket.request, step, found, now);
            (next, state.gate.is_latched() && !was_latched)
        });
        if has_latched {
            self.flush(LATCH_SAVE_WAIT).await;
        }
        next
    }

    fn take_step(
        self: &Arc<Self>,
        state: &mut MonitorState,
        Request { probe, sender, .. }: Request,
        step: Step,
        found: Observation,
        now: MonotonicMs,
    ) -> Next {
        let container = self.name();
        let decision = match step {
            Step::Answer(decision) => decision,
            Step::Do(ticket) => {
                tracing::debug!(container, %probe, work = ?ticket.work, "the gate asks for work");
                return Next::Do(ticket);
            }
        };
        let (status, rule) = (decision.status.into_str(), decision.rule);
        tracing::debug!(container, %probe, status, ?rule, "the gate has decided");
        for ticket in decision.background.into_iter().flatten() {
            self.in_background(ticket.work, || {
                self.clone().update_state(ticket, self.workers.start(ticket.work, state, now))
            });
        }
        let answer = wording::answer(state, probe, decision, found, now);
        self.workers.env.metrics.count_answer(&answer);
        state.record(&answer, sender, now);
        Next::Answer(answer.into())
    }

    /// Does nothing if work of this kind is in the background already, so callers who hang up can't pile up tasks.
    fn in_background<F: Future<Output = ()> + Send + 'static>(
        &self,
        work: Work,
        task: impl FnOnce() -> F,
    ) {
        let mut tasks = lock(&self.background);
        if tasks.get(&work).is_none_or(JoinHandle::is_finished) {
            tasks.insert(work, tokio::spawn(task()));
        }
    }

    /// For work that leads to no answer.
    async fn update_state(self: Arc<Self>, ticket: Ticket, mut job: Job) {
        let found = job.result(PATIENCE).await;
        self.with_state(|state, now| state.finish(ticket, &found, now));
    }
}

/// A job that a caller is waiting for. If it is dropped before the job has ended, the caller has gone on.
struct AwaitedJob<'a> {
    monitor: &'a Arc<ContainerMonitor>,
    ticket: Ticket,
    job: Option<Job>,
    /// How much longer a patient check may then take.
    patience: Duration,
}

impl Drop for AwaitedJob<'_> {
    fn drop(&mut self) {
        let Some(mut job) = self.job.take() else { return };
        let (monitor, ticket, patience) = (self.monitor.clone(), self.ticket, self.patience);
        self.monitor.in_background(ticket.work, || async move {
            if ticket.work.only_updates_state() {
                return monitor.update_state(ticket, job).await;
            }
            let next = monitor.finish(ticket, job.result(patience).await).await;
            if matches!(&next, Next::Do(ticket) if ticket.work.is_for_a_hold()) {
                monitor.answer(next, Cutoff::Never).await;
            }
        });
    }
}
