//! One watched container, and the way of a probe through its gate.
//!
//! [`ContainerMonitor::probe`] asks the gate, does the work of each ticket that it gets, and records
//! the answer. The gate is behind one lock, which is never held while work is awaited.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};
use gate::{OverrideKind, Request, Step, Ticket, Work, WorkResult};
use model::{
    Ack, ContainerStatus, Detail, Ending, ExecResult, ExecStep, LivenessFailures, MonotonicMs,
    NotOurProbe, Observed, PerProbe, Probe, Sender, StandbySettings, Status,
    config::{Container, ProgressSource, RetryPolicy},
    redact, text,
};
use runtime::{lock, threads};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    answer::{Answer, Observation},
    app_files::{self, AppFiles},
    metrics::Metrics,
    saver::Saver,
    state::MonitorState,
    status, wording,
    work::{Cutoff, Workers},
};
use crate::{
    check::{
        PATIENCE, ResidentLink, TaskRunner,
        deadline::Waiter,
        peers::Controller,
        progress::{Sample, SampleError},
    },
    state::{self, Folder},
    vitals,
};

/// A latch that was reported should be on disk, but a slow disk must not fail the probe.
const LATCH_SAVE_WAIT: Duration = Duration::from_millis(50);

/// The kubelet waits on a hook without limit, so a stuck disk must not hold up its answer.
const SAVE_WAIT: Duration = Duration::from_millis(500);
const ATTACH_WAIT: Duration = Duration::from_millis(200);
/// A paused app is often stopped in a debugger, and `status` must still answer.
const CHECK_WAIT: Duration = Duration::from_secs(2);

/// Ends a patient check if the kubelet's hang-up never reaches us.
const LONGEST_PROBE: Duration = Duration::from_secs(300);

pub(crate) struct ContainerMonitor {
    pub(crate) config: Arc<Container>,
    pub(crate) workers: Workers,
    pub(crate) saver: Option<Arc<Saver>>,
    /// Held while the files that a hook has passed are looked at.
    pub(crate) attaching: Arc<tokio::sync::Mutex<()>>,
    metrics: Arc<Metrics>,
    state: Arc<Mutex<MonitorState>>,
}

/// The gate's [`Step`], with its decision put into words.
enum Next {
    Answer(Box<Answer>),
    Run(Ticket),
}

impl ContainerMonitor {
    /// With a folder, the gate is kept saved there.
    pub(crate) fn start(
        state: MonitorState,
        reuse_for: Duration,
        folder: Option<&Folder>,
        metrics: Arc<Metrics>,
        runner: Option<TaskRunner>,
        controller: Option<Controller>,
    ) -> Arc<Self> {
        let (config, state) = (state.config.clone(), Arc::new(Mutex::new(state)));
        let workers = Workers::new(config.clone(), reuse_for, metrics.clone(), runner, controller);
        let saver = folder.map(|folder| Saver::start(folder.clone(), state.clone()));
        Arc::new(Self { config, workers, saver, attaching: Arc::default(), metrics, state })
    }

    pub(crate) fn name(&self) -> &str {
        &self.config.name
    }

    pub(crate) fn resident(&self) -> &ResidentLink {
        &self.workers.resident
    }

    /// `None` if no resident is expected. A hook that is no command leaves none, and one in a sandbox
    /// may never reach us.
    pub(crate) fn is_resident_connected(&self, state: &MonitorState) -> Option<bool> {
        let is_expected = self.config.has_commands() || state.history.standby.is_some();
        is_expected.then(|| self.resident().is_connected())
    }

    /// Takes note of CPU time that an exec probe has used in the app's container.
    pub(crate) fn discount(&self, cpu: Duration) {
        self.with_state(|state, _| state.app_files.discount(cpu));
    }

    pub(crate) async fn probe(
        self: &Arc<Self>,
        probe: Probe,
        sender: Sender,
        cutoff: Cutoff,
    ) -> Answer {
        self.run_to_answer(self.begin(Request::by_checks(probe).sent_by(sender)), cutoff).await
    }

    /// The first half of `readylatch probe … -- COMMAND`: all that comes before the command.
    pub(crate) async fn begin_exec(self: &Arc<Self>, probe: Probe, cutoff: Cutoff) -> ExecStep {
        let mut next = self.begin(Request::by_command(probe));
        loop {
            match next {
                Next::Answer(answer) => {
                    return ExecStep::Decided(answer.report(self.name(), Detail::Full));
                }
                Next::Run(Ticket { work: Work::Command, run: generation, .. }) => {
                    self.with_state(|state, _| state.app_files.runs_command[probe] = true);
                    return ExecStep::Run { generation };
                }
                Next::Run(ticket) => next = self.run(ticket, cutoff).await,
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
        let next = self.finish_and_save(ticket, self.workers.command_output(probe, result)).await;
        self.run_to_answer(next, cutoff).await
    }

    fn begin(self: &Arc<Self>, request: Request) -> Next {
        self.with_state(|state, now| {
            let step = state.begin(request, now);
            self.take_step(state, request, step, Observation::default(), now)
        })
    }

    async fn run_to_answer(self: &Arc<Self>, mut next: Next, cutoff: Cutoff) -> Answer {
        loop {
            match next {
                Next::Answer(answer) => return *answer,
                Next::Run(ticket) => next = self.run(ticket, cutoff).await,
            }
        }
    }

    /// Does a ticket's work, and gives the gate what it found.
    async fn run(self: &Arc<Self>, ticket: Ticket, cutoff: Cutoff) -> Next {
        let started = Instant::now();
        let mut awaited = AwaitedWork { monitor: self, ticket, work: None };
        let work =
            awaited.work.insert(self.with_state(|state, now| self.start_work(state, ticket, now)));
        let output = match (cutoff, self.workers.waiter(ticket.work)) {
            (Cutoff::Never, None) => Some(work.await),
            (Cutoff::Never, Some(waiter)) => {
                match self.wait_patiently(ticket, work, waiter).await {
                    Ok(output) => Some(output),
                    Err(spared) => return spared,
                }
            }
            (Cutoff::Timeout(at) | Cutoff::Early(at), _waiter) => timeout_at(at, work).await.ok(),
        };
        let Some(output) = output else {
            return self.finish_early(
                ticket,
                self.workers.cut_short(ticket.work, cutoff, started.elapsed()),
            );
        };
        awaited.work = None;
        self.finish_and_save(ticket, output).await
    }

    /// We don't know the probe's timeout, so the check goes on until the caller hangs up. That would count
    /// as a failure, so a liveness probe that would be spared is answered within the shortest timeout.
    async fn wait_patiently(
        self: &Arc<Self>,
        ticket: Ticket,
        work: &mut BoxFuture<'static, Observation>,
        waiter: Waiter,
    ) -> Result<Observation, Next> {
        let (Request { probe, sender, .. }, shortest) =
            (ticket.request, RetryPolicy::DEFAULT.timeout);
        if let Ok(output) = timeout(shortest, &mut *work).await {
            return Ok(output);
        }
        let overdue = self.workers.cut_short(ticket.work, Cutoff::Never, shortest);
        if probe == Probe::Liveness
            && let Next::Answer(answer) = self.finish_early(ticket, overdue)
            && answer.status != Status::Fail
        {
            keep_waiting(waiter);
            return Err(Next::Answer(answer));
        }
        let limit = if sender == Sender::Kubelet { LONGEST_PROBE } else { PATIENCE };
        if let Ok(output) = timeout(limit - shortest, &mut *work).await {
            return Ok(output);
        }
        drop(waiter);
        Ok(work.await)
    }

    fn start_work(
        &self,
        state: &mut MonitorState,
        ticket: Ticket,
        now: MonotonicMs,
    ) -> BoxFuture<'static, Observation> {
        let source = self.config.progress.as_ref().map(|progress| &progress.source);
        match (ticket.work, source) {
            (Work::Progress | Work::Recovery, Some(ProgressSource::Activity)) => {
                let sample = self.activity(state, now);
                ready(sample.map(Observation::of_progress).unwrap_or_default()).boxed()
            }
            (Work::Activity, _) => match self.activity(state, now) {
                None => ready(Observation::default()).boxed(),
                Some(sample) => {
                    // Without the vitals, nothing shows that the app is idle.
                    let is_still = matches!(sample, Err(SampleError::NoOutput(_)));
                    let has_new_answer = std::mem::take(&mut state.recent.has_new_answer);
                    look_at_idleness(is_still && !has_new_answer).boxed()
                }
            },
            (Work::Peers, _) => self.workers.ask_peers(state.held_for(), state.app_run()),
            _ => self.workers.start(ticket.work, state.app_run()),
        }
    }

    /// `None` while a command runs, because its CPU would be taken for the app's.
    fn activity(
        &self,
        state: &mut MonitorState,
        now: MonotonicMs,
    ) -> Option<Result<Sample, SampleError>> {
        let is_quiet = !self.resident().is_running_a_command();
        is_quiet.then(|| state.app_files.activity(now)).flatten()
    }

    async fn finish_and_save(self: &Arc<Self>, ticket: Ticket, output: Observation) -> Next {
        let (next, has_latched) = self.with_state(|state, now| {
            let was_latched = state.gate.is_latched();
            let next = self.finish(state, ticket, output, now);
            (next, state.gate.is_latched() && !was_latched)
        });
        if has_latched {
            self.flush(LATCH_SAVE_WAIT).await;
        }
        next
    }

    /// Decides and records under one lock, so that no reset can come between the two.
    fn finish(
        self: &Arc<Self>,
        state: &mut MonitorState,
        ticket: Ticket,
        output: Observation,
        now: MonotonicMs,
    ) -> Next {
        let output = state.explain(ticket, output, now);
        let step = state.finish(ticket, &output, now);
        let observation = state.results_of(ticket, output);
        self.take_step(state, ticket.request, step, observation, now)
    }

    /// Answers a caller who can wait no longer. Any caller can ask for that, so the answer comes
    /// from a copy of the gate and is not recorded.
    fn finish_early(self: &Arc<Self>, ticket: Ticket, output: Observation) -> Next {
        self.with_state(|state, now| {
            let (mut gate, output) = (state.gate.clone(), state.explain(ticket, output, now));
            match gate.finish_now(ticket, output.result, now) {
                Step::Do(ticket) => Next::Run(ticket),
                Step::Answer(_) if ticket.work == Work::Progress => {
                    self.finish(state, ticket, output, now)
                }
                Step::Answer(decision) => {
                    let (probe, observation) =
                        (ticket.request.probe, state.results_of(ticket, output));
                    Next::Answer(wording::answer(state, probe, decision, observation, now).into())
                }
            }
        })
    }

    fn take_step(
        self: &Arc<Self>,
        state: &mut MonitorState,
        Request { probe, sender, .. }: Request,
        step: Step,
        observation: Observation,
        now: MonotonicMs,
    ) -> Next {
        let container = self.name();
        let decision = match step {
            Step::Answer(decision) => decision,
            Step::Do(ticket) => {
                tracing::debug!(container, %probe, work = ?ticket.work, "the gate asks for work");
                return Next::Run(ticket);
            }
        };
        let (status, rule) = (decision.status.into_str(), decision.rule);
        tracing::debug!(container, %probe, status, ?rule, "the gate has decided");
        for ticket in decision.background.into_iter().flatten() {
            let records_answer = false;
            self.in_background(ticket, records_answer, || {
                let work = self.start_work(state, ticket, now);
                self.workers.waiter(ticket.work).into_iter().for_each(keep_waiting);
                work
            });
        }
        let answer = wording::answer(state, probe, decision, observation, now);
        self.metrics.count_answer(container, &answer);
        state.record(&answer, sender, now);
        Next::Answer(answer.into())
    }

    /// Does nothing if work of this kind is in the background already, so callers who hang up
    /// can't pile up tasks.
    fn in_background(
        self: &Arc<Self>,
        ticket: Ticket,
        records_answer: bool,
        start: impl FnOnce() -> BoxFuture<'static, Observation>,
    ) {
        let Ok(slot) = self.workers.slot(ticket.work).clone().try_lock_owned() else { return };
        let (monitor, work) = (self.clone(), start());
        tokio::spawn(async move {
            let output = work.await;
            if !records_answer {
                monitor.with_state(|state, now| state.finish(ticket, &output, now));
            } else if let Next::Run(ticket) =
                monitor.with_state(|state, now| monitor.finish(state, ticket, output, now))
                && ticket.work.is_for_a_hold()
            {
                monitor.run_to_answer(Next::Run(ticket), Cutoff::Never).await;
            }
            drop(slot);
        });
    }

    /// The only way to the gate.
    pub(crate) fn with_state<T>(
        &self,
        work: impl FnOnce(&mut MonitorState, MonotonicMs) -> T,
    ) -> T {
        let (mut state, now) = (lock(&self.state), state::now());
        state.clear_expired(now);
        let result = work(&mut state, now);
        if std::mem::take(&mut state.is_unsaved)
            && let Some(saver) = &self.saver
        {
            saver.changed();
        }
        result
    }

    /// Whether the gate is on disk within that time.
    pub(crate) async fn flush(&self, limit: Duration) -> bool {
        match &self.saver {
            Some(saver) => saver.flush(limit).await,
            None => false,
        }
    }

    /// The container has started. `pause` is the app's `READYLATCH_PAUSE`.
    pub(crate) async fn reset(&self, name: Option<&str>, pause: Option<Duration>) -> Ack {
        self.with_state(|state, now| state.reset(name, pause, now));
        self.acknowledge("the latch was reset".into()).await
    }

    /// Takes the files that this run's hook has passed, with a name for each. If their
    /// validation takes over 200 ms, it finishes in the background.
    pub(crate) async fn attach(
        self: &Arc<Self>,
        names: String,
        descriptors: Vec<OwnedFd>,
        detail: Detail,
    ) {
        // A file may block whoever looks at it, so only one validation runs at a time.
        let Ok(turn) = self.attaching.clone().try_lock_owned() else { return };
        let (monitor, generation) =
            (self.clone(), self.with_state(|state, _| state.gate.run().number));
        let attach = tokio::spawn(async move {
            let files = threads::unblock(move || app_files::accept(&names, descriptors));
            let Some(files) = files.await else { return };
            monitor.with_state(|state, now| {
                if state.gate.run().number == generation {
                    state.app_files = AppFiles::new(files, detail, now);
                }
            });
            drop(turn);
        });
        tokio::time::timeout(ATTACH_WAIT, attach).await.ok();
    }

    /// A resident has joined. Returns the settings if it is to stand in for us.
    pub(crate) fn offer_standby(&self, settings: StandbySettings) -> Option<StandbySettings> {
        self.with_state(|state, _| {
            (state.history.standby, state.is_unsaved) =
                (self.config.standby.then_some(settings), true);
            state.history.standby
        })
    }

    /// The app's own postStart hook has failed, so the kubelet is about to kill the app.
    pub(crate) async fn note_failed_hook(&self, how: &str) -> Ack {
        let how = redact::quote(how).unwrap_or_default();
        let message = format!("the app's own postStart hook failed: {how}");
        self.with_state(|state, now| {
            state.history.failed_hook = Some(how);
            state.announce(message.clone(), now);
        });
        self.acknowledge(message).await
    }

    pub(crate) async fn begin_override(
        &self,
        kind: OverrideKind,
        span: Duration,
        reason: Option<&str>,
    ) -> Result<Ack, NotOurProbe> {
        let probe = match kind {
            OverrideKind::Pause => Probe::Liveness,
            OverrideKind::Drain => Probe::Readiness,
        };
        if self.config.probes_not_redirected.contains(&probe) {
            return Err(NotOurProbe { probe, container: self.name().into() });
        }
        let message = self.with_state(|state, now| state.begin_override(kind, span, reason, now));
        Ok(self.acknowledge(message).await)
    }

    pub(crate) async fn resume(&self, reason: Option<&str>) -> Ack {
        self.acknowledge(self.with_state(|state, now| state.resume(reason, now))).await
    }

    pub(crate) fn liveness_failures(&self) -> LivenessFailures {
        self.with_state(|state, _| {
            let failed_probe = state.history.failures(Probe::Liveness, Detail::Full);
            let in_a_row = failed_probe.as_ref().and_then(|it| it.count).unwrap_or_default();
            let observed = Observed { failed_probe, ..Observed::default() };
            let message =
                if in_a_row > 0 { Ending::of(&observed, None).message } else { String::new() };
            let (container, generation) = (self.name().into(), state.gate.run().number);
            LivenessFailures { container, generation, in_a_row, message }
        })
    }

    /// Answers a control call once its change is on disk.
    async fn acknowledge(&self, mut message: String) -> Ack {
        let (generation, latched) =
            self.with_state(|state, _| (state.gate.run().number, state.gate.is_latched()));
        let saved = self.flush(SAVE_WAIT).await;
        if !saved && self.saver.is_some() {
            message += "; the state could not be saved";
        }
        Ack {
            container: self.name().to_owned(),
            generation,
            latched,
            message,
            saved,
            needs_resident: self.config.needs_resident(),
        }
    }

    pub(crate) async fn status(&self) -> ContainerStatus {
        let (readiness, liveness) = tokio::join!(
            self.check_if_overridden(Probe::Readiness),
            self.check_if_overridden(Probe::Liveness)
        );
        let fresh = PerProbe { startup: None, readiness, liveness };
        self.with_state(|state, now| {
            state.notice_stop(now);
            let folder = self.saver.as_ref().map(|saver| &saver.folder);
            status::of(state, &fresh, self.is_resident_connected(state), folder, now)
        })
    }

    /// A pause or a drain answers without asking the app, but whoever is about to end it wants to
    /// know what the app would say. The gate is not told, so looking changes nothing.
    async fn check_if_overridden(&self, probe: Probe) -> Option<Observation> {
        let run = self.with_state(|state, now| {
            status::needs_fresh_checks(state, probe, now).then(|| state.app_run())
        })?;
        let checks = self.workers.start_checks(probe, run);
        let _waiter = self.workers.waiter(Work::Checks(probe));
        let observation = timeout(CHECK_WAIT, checks).await;
        Some(observation.unwrap_or_else(|_| {
            self.workers.cut_short(Work::Checks(probe), Cutoff::Never, CHECK_WAIT)
        }))
    }
}

/// For a patient check that has no caller any more, or never had one.
fn keep_waiting(mut waiter: Waiter) {
    tokio::spawn(async move { timeout(PATIENCE, waiter.changed()).await.map(drop) });
}

/// An app that uses nothing may still be waiting for another host, as a migration waits for its
/// database. The table of sockets is costly to read, so it comes last.
async fn look_at_idleness(is_still: bool) -> Observation {
    let has_no_connection = || vitals::has_outbound_connection().is_ok_and(|has| !has);
    let is_idle = is_still && threads::unblock(has_no_connection).await == Some(true);
    WorkResult::Activity { is_idle }.into()
}

/// Work that a caller is waiting for. If the caller leaves, it is finished in the background.
struct AwaitedWork<'a> {
    monitor: &'a Arc<ContainerMonitor>,
    ticket: Ticket,
    work: Option<BoxFuture<'static, Observation>>,
}

impl Drop for AwaitedWork<'_> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            // After a sample of progress the probe goes on, and will record an answer of its own.
            let records_answer = self.ticket.work != Work::Progress;
            self.monitor.in_background(self.ticket, records_answer, || work);
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum UnknownContainer {
    #[error("no container is named `{name}`; this sidecar watches: {known}")]
    NoSuchName { name: String, known: String },
    #[error("name a container with ?container= or --container; this sidecar watches: {known}")]
    NotNamed { known: String },
}

/// The name may be left out if there is one container.
pub(crate) fn find_container<'a, T>(
    containers: &'a [T],
    name: Option<&str>,
    name_of: impl Fn(&T) -> &str,
) -> Result<&'a T, UnknownContainer> {
    let found = match (name, containers) {
        (None, [only]) => Some(only),
        (None, _) => None,
        (Some(name), all) => all.iter().find(|container| name_of(container) == name),
    };
    found.ok_or_else(|| {
        let known = Vec::from_iter(containers.iter().map(name_of)).join(", ");
        match name {
            Some(name) => UnknownContainer::NoSuchName { name: text::one_line(name, 63), known },
            None => UnknownContainer::NotNamed { known },
        }
    })
}
