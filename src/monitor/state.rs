//! All that the sidecar knows about one container: its gate, and the record of what has happened.
//! Each change of state is logged here, and put in the timeline.

use std::{
    collections::HashSet,
    ffi::OsString,
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use gate::{Gate, Hold, Policy, Request, Run, Step, Ticket, Work, WorkResult, dependency_bit};
use model::{
    Detail, MonotonicMs, PerProbe, Probe, Sender, Status,
    config::Container,
    duration::rough,
    peers::{Canary, Verdict},
    text::words_without_digits,
};

use super::{
    answer::{Answer, Observation},
    app_files::AppFiles,
    history::History,
    state_log::LoggedState,
};
use crate::{
    check::{
        CheckResult,
        progress::{Sample, SampleError},
    },
    state::{self, saved::Saved},
};

/// An app may reword its answer for every probe. After this many times we log it once a minute.
const FREE_REWORDINGS: u32 = 5;
const REWORDING_INTERVAL: Duration = Duration::from_secs(60);

/// The count of failures in a row has to outlast us. A startupProbe can fail hundreds of times in a
/// good boot, so beyond this many only the count that reaches the threshold is saved.
const SAVED_FAILURES: u32 = 30;
/// The kubelet probes a container that has stopped only until it notices, which is well within this.
const PROBED_AFTER_STOP: Duration = Duration::from_secs(30);

pub(crate) struct MonitorState {
    pub config: Arc<Container>,
    pub gate: Gate,
    pub history: History,
    pub recent: Recent,
    pub app_files: AppFiles,
    /// The last call to the controller. If it failed, the container was restarted without the hold.
    /// `status` should still say so afterwards, so a new run does not clear this.
    pub peers: Option<PeersCall>,
    /// The files in the markers' folder that the gate has taken in, and that are still there.
    pub markers: HashSet<OsString>,
    /// When the last pause or drain ended, or else when this process took up the gate. What the
    /// app did before then is not known.
    pub observed_since: MonotonicMs,
    /// Something has changed that the saver has not been told of.
    pub is_unsaved: bool,
    pub logged: Option<LoggedState>,
}

pub(crate) struct PeersCall {
    pub at: MonotonicMs,
    pub answer: Arc<Result<Verdict, String>>,
    /// The canary that we were held for after this call. With no answer, that is still the one before.
    pub held_for: Option<Canary>,
    /// Liveness has passed since.
    pub is_over: bool,
}

impl PeersCall {
    /// What has come of the call, if it got no verdict.
    pub(crate) fn failure(&self) -> Option<String> {
        let why = self.answer.as_ref().as_ref().err()?;
        Some(match self.held_for {
            Some(_) => format!("the hold went on, although {why}"),
            None => format!("nothing was held, because {why}"),
        })
    }
}

/// What this run's probes have found, in words. A reset replaces it.
#[derive(Default)]
pub(crate) struct Recent {
    pub latest: PerProbe<Option<Latest>>,
    /// What each probe's checks or command last found. For startup, that is whatever can set the latch.
    pub checks: PerProbe<Observation>,
    /// That has changed since we last looked whether the boot is idle.
    pub has_new_answer: bool,
    /// What the checks of the app's dependencies last found.
    pub dependencies: Arc<[CheckResult]>,
    /// How long each probe's checks took when they last passed.
    pub last_pass_took: PerProbe<Option<Duration>>,
    /// Why the last attempt to sample the boot's progress gave nothing.
    pub sample_error: Option<SampleError>,
}

/// A probe's most recent answer.
pub(crate) struct Latest {
    pub answer: Answer,
    pub since: MonotonicMs,
    pub asked_at: MonotonicMs,
    logged: String,
    logged_at: MonotonicMs,
    rewordings: u32,
}

impl MonitorState {
    /// With nothing saved, the gate is a new one.
    pub(crate) fn new(config: Container, policy: Policy, saved: Option<Saved<History>>) -> Self {
        let (mut gate, history) = match saved {
            Some(Saved { gate, notes, .. }) => (gate.with_policy(policy), notes),
            None => (Gate::new(policy, state::now()), History::default()),
        };
        if history.has_exec_readiness {
            gate.recall_readiness_command();
        }
        let (config, observed_since) = (Arc::new(config), state::now());
        let (recent, app_files, peers, markers, is_unsaved) = Default::default();
        Self {
            config,
            gate,
            history,
            recent,
            app_files,
            peers,
            markers,
            observed_since,
            is_unsaved,
            logged: None,
        }
    }

    /// When the container started. Before the first hook we don't know, since the run's start is only our own.
    pub(super) fn started_at(&self) -> Option<SystemTime> {
        let Run { number, started_at, .. } = *self.gate.run();
        let at = self.history.container_started_at.map_or(started_at, |at| at.min(started_at));
        (number > 0).then(|| state::wall_time(at))
    }

    /// Gives a probe to the gate.
    pub(crate) fn begin(&mut self, request: Request, now: MonotonicMs) -> Step {
        let before = *self.gate.run();
        self.app_files.meter.iter_mut().for_each(|meter| meter.sample(now));
        // A probe never overlaps itself, so its last command has ended even if we were not told.
        self.app_files.runs_command[request.probe] &= !request.has_command;
        let step = self.gate.begin(request, now);
        self.is_unsaved |= *self.gate.run() != before;
        step
    }

    /// Gives the result to the gate, and keeps the words that later answers will need.
    pub(crate) fn finish(&mut self, ticket: Ticket, found: &Observation, now: MonotonicMs) -> Step {
        let (before, unverified) = (*self.gate.run(), self.gate.unverified_dependencies());
        let is_startup_result = self.gate.can_latch(ticket) && !self.gate.is_latched();
        let step = self.gate.finish(ticket, found.result, now);
        if ticket.run == self.gate.run().number {
            if matches!(ticket.work, Work::Checks(_) | Work::Command) {
                self.recent.keep_checks(ticket, found, is_startup_result);
            }
            if !found.dependencies.is_empty() {
                self.recent.dependencies = found.dependencies.clone();
            }
            found.progress.iter().for_each(|sample| self.keep_progress(sample, &before));
        }
        found.peers.iter().for_each(|answer| self.keep_peers(answer, now));
        if self.gate.unverified_dependencies() != unverified {
            let all_are_up = || "every dependency has now been seen up".into();
            self.announce(self.unverified_warning().unwrap_or_else(all_are_up), now);
        }
        self.announce_latch(&before);
        self.is_unsaved |= *self.gate.run() != before;
        step
    }

    /// The number of failing replicas changes all the time, so only a change of the rest is logged.
    fn keep_peers(&mut self, answer: &Arc<Result<Verdict, String>>, at: MonotonicMs) {
        let canary = match &**answer {
            Ok(verdict) => verdict.canary.clone(),
            Err(_) => self.held_for(),
        };
        let held_for = if self.is_held_by_peers() { canary } else { None };
        let call = PeersCall { at, answer: answer.clone(), held_for, is_over: false };
        let gist = |call: &PeersCall| match &*call.answer {
            Ok(verdict) => Ok(verdict.canary.clone().map(|it| (it.pod, it.outcome))),
            Err(_) => Err(call.failure()),
        };
        if self.peers.take().filter(|it| !it.is_over).map_or(Ok(None), |it| gist(&it))
            != gist(&call)
        {
            let words = answer.as_ref().as_ref().map(ToString::to_string).ok().or(call.failure());
            self.announce(format!("peers: {}", words.unwrap_or_default()), at);
        }
        self.peers = Some(call);
    }

    /// The canary that we are being held for.
    pub(crate) fn held_for(&self) -> Option<Canary> {
        if self.is_held_by_peers() { self.peers.as_ref()?.held_for.clone() } else { None }
    }

    fn is_held_by_peers(&self) -> bool {
        self.gate.run().failing.is_some_and(|it| it.hold == Some(Hold::PeersFailing))
    }

    /// What the controller has said of a failure that the container has not got over.
    pub(crate) fn verdict_of_peers(&self) -> Option<&Verdict> {
        self.peers.as_ref().filter(|call| !call.is_over)?.answer.as_ref().as_ref().ok()
    }

    fn keep_progress(&mut self, sample: &Result<Sample, SampleError>, before: &Run) {
        let earlier = mem::replace(&mut self.recent.sample_error, sample.clone().err());
        match sample {
            Ok(sample) if !before.shows_progress(sample.fingerprint) => {
                self.history.progress = Some(sample.quote.clone())
            }
            Err(SampleError::Unreadable(why)) if earlier != self.recent.sample_error => {
                let container = self.config.name.as_str();
                tracing::error!(container, "the stall timeout can't act, because {why}");
            }
            _ => {}
        }
    }

    /// Says which dependencies grant no hold, if there are any.
    pub(crate) fn unverified_warning(&self) -> Option<String> {
        let dependencies = self.config.dependencies.iter().enumerate();
        let unverified = dependencies
            .filter(|(position, _)| {
                self.gate.unverified_dependencies() & dependency_bit(*position) != 0
            })
            .map(|(_, named)| named.check.target.to_string());
        let names =
            Some(Vec::from_iter(unverified).join(", ")).filter(|names| !names.is_empty())?;
        Some(format!(
            "the dependency {names} was down while the app was healthy, so it grants no hold until \
             it has been seen up; is the address in `readylatch/depends-on` right?"
        ))
    }

    /// Adds what the app has used meanwhile to checks that have timed out. It may have been idle and well
    /// before they began to fail, so that time is left out.
    pub(super) fn add_usage(&self, ticket: Ticket, found: &mut Observation, now: MonotonicMs) {
        let since =
            self.history.streak(ticket.request.probe).map_or(ticket.issued_at, |it| it.since);
        let usage = |took| {
            self.app_files.meter.as_ref()?.usage(took, Some(since.min(ticket.issued_at)), now)
        };
        if let Some(usage) = found.timed_out_after().and_then(usage) {
            found.add_usage(usage);
        }
    }

    /// Looks whether the container has stopped, and returns whether it has.
    pub(crate) fn notice_stop(&mut self, now: MonotonicMs) -> bool {
        if self.history.stopped_at.is_none() && self.app_files.has_app_exited() {
            self.history.stopped_at = Some(now);
            let ending = self.history.observed(&self.config, Detail::Full, now).ending();
            self.announce(format!("the container has stopped: {}", ending.message), now);
        }
        self.history.stopped_at.is_some()
    }

    /// Keeps an answer, and logs it if it differs from the last.
    pub(crate) fn record(&mut self, answer: &Answer, sender: Sender, now: MonotonicMs) {
        // The container has been started again, and the kubelet died before it ran our hook.
        let is_long_stopped = |at| now.since(at) > PROBED_AFTER_STOP;
        if sender != Sender::Other && self.history.stopped_at.is_some_and(is_long_stopped) {
            self.history.note_running();
            self.app_files = AppFiles::default();
        }
        // A failure after the container has stopped is not the reason for the restart.
        if answer.status != Status::Fail || !self.notice_stop(now) {
            self.history.track_failure(answer, sender, now);
            if answer.probe != Probe::Readiness && sender != Sender::Other {
                self.note_failures(answer.probe, now);
            }
        }
        if let (Some(call), Probe::Liveness, Status::Pass) =
            (&mut self.peers, answer.probe, answer.status)
        {
            call.is_over = true;
        }
        let slot = &mut self.recent.latest[answer.probe];
        let (latest, should_log) = Latest::after(slot.take(), answer.clone(), now);
        *slot = Some(latest);
        if should_log {
            let line = self.log(answer);
            self.history.note_or_count(line, self.gate.run().started_at, now);
            self.note_change();
        }
    }

    fn note_failures(&mut self, probe: Probe, now: MonotonicMs) {
        let failures = self.history.streak(probe).map_or(0, |streak| streak.failures);
        self.is_unsaved |= (1..=SAVED_FAILURES).contains(&failures)
            || self.config.failure_threshold(probe) == Some(failures);
        self.app_files.set_termination_message(|detail| {
            self.history.termination_line(&self.config, detail, now)
        });
    }

    fn log(&self, answer: &Answer) -> String {
        let probe = answer.probe.into_str();
        let line = match answer.status {
            Status::Pass => format!("{probe} passes"),
            Status::Warn => {
                format!("{probe} passes with a warning: {}", answer.message(Detail::Full))
            }
            Status::Fail => format!("{probe} fails: {}", answer.message(Detail::Full)),
        };
        let (container, generation, status) =
            (self.config.name.as_str(), answer.run, answer.status.into_str());
        let cause = answer.cause().map(|cause| cause.into_str());
        let hint = answer.reason.as_ref().and_then(|reason| reason.hint.as_deref());
        if answer.status == Status::Fail {
            tracing::warn!(container, generation, probe, status, cause, hint, "{line}");
        } else {
            tracing::info!(container, generation, probe, status, cause, hint, "{line}");
        }
        line
    }

    /// Logs a change of the gate, and puts it in the timeline and on disk.
    pub(crate) fn announce(&mut self, message: String, at: MonotonicMs) {
        let (container, generation) = (&self.config.name, self.gate.run().number);
        tracing::info!(container, generation, "{message}");
        self.history.note(message, at);
        self.note_change();
    }

    fn note_change(&mut self) {
        self.is_unsaved = true;
        self.logged.iter_mut().for_each(|it| it.is_followed = true);
    }

    /// Does nothing unless the latch has been set since the run was as `before`.
    pub(super) fn announce_latch(&mut self, before: &Run) {
        let (None, Some(at)) = (before.latched_at, self.gate.run().latched_at) else { return };
        let took = rough(at.since(self.gate.run().started_at));
        let passed = self.config.latch_on.word();
        let effect = if self.config.holds.observe { "observed" } else { "enforced" };
        self.announce(format!("latched: {passed} after {took}, so liveness is {effect}"), at);
    }

    pub(crate) fn snapshot(&self) -> Saved<History> {
        Saved::new(self.config.limits, self.gate.clone(), self.history.clone())
    }
}

impl Recent {
    fn keep_checks(&mut self, ticket: Ticket, found: &Observation, is_for_the_latch: bool) {
        let probe =
            if let Work::Checks(probe) = ticket.work { probe } else { ticket.request.probe };
        if found.result == WorkResult::Passed {
            self.last_pass_took[ticket.request.probe] = found.checks.iter().map(|it| it.took).max();
        }
        if is_for_the_latch {
            let earlier = mem::replace(&mut self.checks.startup, found.clone());
            self.has_new_answer |=
                !earlier.checks.is_empty() && !earlier.have_the_same_answers(found);
        }
        self.checks[probe] = found.clone();
    }
}

impl Latest {
    /// Also says whether the verdict is a change of state, and so worth a line in the log.
    fn after(previous: Option<Self>, answer: Answer, now: MonotonicMs) -> (Self, bool) {
        let state = |answer: &Answer| (answer.status, answer.cause(), answer.http_code());
        let logged = answer.message(Detail::Full);
        let same = previous.filter(|previous| state(&previous.answer) == state(&answer));
        let fresh =
            Self { answer, since: now, asked_at: now, logged, logged_at: now, rewordings: 0 };
        let Some(Self { since, logged, logged_at, rewordings, .. }) = same else {
            return (fresh, true);
        };
        let may_log = rewordings < FREE_REWORDINGS || now.since(logged_at) >= REWORDING_INTERVAL;
        if may_log && !words_without_digits(&fresh.logged).eq(words_without_digits(&logged)) {
            (Self { since, rewordings: rewordings.saturating_add(1), ..fresh }, true)
        } else {
            (Self { since, logged, logged_at, rewordings, ..fresh }, false)
        }
    }
}
