//! Takes a probe through the gate: does the work of each ticket, and records the answer.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use tokio::time::{Instant, timeout_at};

use super::{ContainerMonitor, Verdict, monitor::MonitorState, verdict::Results, work::WorkOutput};
use crate::{
    api::{
        control::{ExecResult, ExecStep},
        probe::Probe,
        report::Detail,
    },
    check::{self, progress::SampleError},
    gate::{MonotonicMs, Request, Step, Ticket, Work},
    state,
};

/// A latch that was reported should be on disk, but a slow disk must not fail the probe.
const LATCH_SAVE_WAIT: Duration = Duration::from_millis(50);

/// When a caller must have some answer. What it is told then is for that caller alone: the check
/// goes on, and its real result is the one that is recorded.
#[derive(Clone, Copy)]
pub enum Cutoff {
    Never,
    /// A check that takes longer has timed out.
    Timeout(Instant),
    /// The caller has lost part of its time to us, so a check that takes longer gives no result.
    Early(Instant),
}

/// The gate's [`Step`], with an answer put into words.
enum Next {
    Answer(Box<Verdict>),
    Run(Ticket),
}

/// Work that a caller is waiting for. If the caller leaves, it is finished in the background.
struct Awaited<'a> {
    monitor: &'a Arc<ContainerMonitor>,
    ticket: Ticket,
    work: Option<BoxFuture<'static, WorkOutput>>,
}

impl ContainerMonitor {
    pub async fn probe(self: &Arc<Self>, probe: Probe, cutoff: Cutoff) -> Verdict {
        let mut next = self.begin(Request::by_checks(probe));
        loop {
            match next {
                Next::Answer(verdict) => return *verdict,
                Next::Run(ticket) => next = self.carry_out(ticket, cutoff).await,
            }
        }
    }

    /// The first half of `readylatch probe … -- COMMAND`: all that comes before the command.
    pub async fn begin_exec(self: &Arc<Self>, probe: Probe, cutoff: Cutoff) -> ExecStep {
        let mut next = self.begin(Request::by_command(probe));
        loop {
            match next {
                Next::Answer(verdict) => {
                    return ExecStep::Decided(verdict.report(self.name(), Detail::Full));
                }
                Next::Run(Ticket { work: Work::Command, generation, .. }) => {
                    return ExecStep::Run { generation };
                }
                Next::Run(ticket) => next = self.carry_out(ticket, cutoff).await,
            }
        }
    }

    /// The second half, which brings the command's result.
    pub async fn end_exec(self: &Arc<Self>, probe: Probe, result: &ExecResult) -> Verdict {
        let outcome = check::command::outcome(result);
        self.metrics.observe_check(self.name(), probe, "exec", &outcome);
        let results =
            Results { names: Arc::new(vec!["exec".into()]), outcomes: Arc::new(vec![outcome]) };
        let ticket = Ticket {
            request: Request::by_command(probe),
            work: Work::Command,
            generation: result.generation,
            issued_at: MonotonicMs(state::now().0.saturating_sub(result.duration_ms)),
        };
        let mut next = self.finish_and_save(ticket, WorkOutput::Results(results)).await;
        loop {
            match next {
                Next::Answer(verdict) => return *verdict,
                Next::Run(ticket) => next = self.carry_out(ticket, Cutoff::Never).await,
            }
        }
    }

    /// Waits for the work that no caller is waiting for.
    pub async fn finish_background_work(&self) {
        join_all(self.workers.slots().map(|slot| slot.lock())).await;
    }

    fn begin(self: &Arc<Self>, request: Request) -> Next {
        self.with_state(|state, now| {
            let before = *state.gate.generation();
            let step = state.gate.begin(request, now);
            if *state.gate.generation() != before {
                self.changed();
            }
            self.take_step(state, request.probe, step, Results::default(), now)
        })
    }

    async fn carry_out(self: &Arc<Self>, ticket: Ticket, cutoff: Cutoff) -> Next {
        let started = Instant::now();
        let mut awaited = Awaited { monitor: self, ticket, work: None };
        let work = awaited.work.insert(self.start_work(ticket));
        let found = match cutoff {
            Cutoff::Never => Some(work.await),
            Cutoff::Timeout(at) | Cutoff::Early(at) => timeout_at(at, work).await.ok(),
        };
        if let Some(found) = found {
            awaited.work = None;
            return self.finish_and_save(ticket, found).await;
        }
        let found = self.cut_short(ticket.work, cutoff, started.elapsed());
        self.with_state(|state, now| {
            match state.gate.clone().finish(ticket, found.findings(), now) {
                Step::Run(ticket) => Next::Run(ticket),
                Step::Answer(_) if ticket.work == Work::Progress => {
                    self.finish(state, ticket, found, now)
                }
                Step::Answer(decision) => {
                    let (probe, results) = (ticket.request.probe, found.into_results());
                    Next::Answer(self.word(state, probe, decision, results, now).into())
                }
            }
        })
    }

    async fn finish_and_save(self: &Arc<Self>, ticket: Ticket, found: WorkOutput) -> Next {
        let (next, has_latched) = self.with_state(|state, now| {
            let was_latched = state.gate.is_latched();
            let next = self.finish(state, ticket, found, now);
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
        found: WorkOutput,
        now: MonotonicMs,
    ) -> Next {
        let step = self.tell_gate(state, ticket, &found, now);
        self.take_step(state, ticket.request.probe, step, found.into_results(), now)
    }

    /// Gives the findings to the gate, and keeps the words that later answers will need.
    fn tell_gate(
        &self,
        state: &mut MonitorState,
        ticket: Ticket,
        found: &WorkOutput,
        now: MonotonicMs,
    ) -> Step {
        let before = *state.gate.generation();
        let follows_boot = state.gate.can_latch(ticket) && !state.gate.is_latched();
        let step = state.gate.finish(ticket, found.findings(), now);
        let after = *state.gate.generation();
        match found {
            _ if ticket.generation != after.number => {}
            WorkOutput::Results(results) => {
                if follows_boot {
                    state.observed.waiting_for = results.clone();
                }
                if ticket.work == Work::Command && ticket.request.probe == Probe::Readiness {
                    state.observed.readiness_command = Some(results.clone());
                }
            }
            WorkOutput::Progress(Ok(sample)) => {
                state.observed.sample_error = None;
                if !before.shows_progress(sample.fingerprint) {
                    state.history.progress = Some(sample.quote.clone());
                }
            }
            WorkOutput::Progress(Err(sample_error)) => {
                let earlier = state.observed.sample_error.replace(sample_error.clone());
                if let SampleError::Unreadable(why) = sample_error
                    && earlier.as_ref() != Some(sample_error)
                {
                    let container = self.name();
                    tracing::error!(container, "the stall timeout can't act, because {why}");
                }
            }
            WorkOutput::Nothing => {}
        }
        if after.latched_at != before.latched_at {
            self.announce_latch(state, now);
        } else if after != before {
            self.changed();
        }
        step
    }

    fn take_step(
        self: &Arc<Self>,
        state: &mut MonitorState,
        probe: Probe,
        step: Step,
        results: Results,
        now: MonotonicMs,
    ) -> Next {
        let decision = match step {
            Step::Run(ticket) => return Next::Run(ticket),
            Step::Answer(decision) => decision,
        };
        for ticket in decision.background.into_iter().flatten() {
            self.in_background(ticket, false, || self.start_work(ticket));
        }
        let verdict = self.word(state, probe, decision, results, now);
        self.record(state, &verdict, now);
        Next::Answer(verdict.into())
    }

    /// Does nothing if work of this kind is in the background already, so callers who hang up
    /// can't pile up tasks.
    fn in_background(
        self: &Arc<Self>,
        ticket: Ticket,
        records_answer: bool,
        start: impl FnOnce() -> BoxFuture<'static, WorkOutput>,
    ) {
        let Ok(slot) = self.workers.slot(ticket.work).clone().try_lock_owned() else { return };
        let (monitor, work) = (self.clone(), start());
        tokio::spawn(async move {
            let found = work.await;
            monitor.with_state(|state, now| {
                if records_answer {
                    monitor.finish(state, ticket, found, now);
                } else {
                    monitor.tell_gate(state, ticket, &found, now);
                }
            });
            drop(slot);
        });
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            // After a look at progress the probe goes on, and will record an answer of its own.
            let records_answer = self.ticket.work != Work::Progress;
            self.monitor.in_background(self.ticket, records_answer, || work);
        }
    }
}
