//! What has happened to one container: bounded, and saved with its gate.

use std::{collections::VecDeque, mem, time::Duration};

use gate::{Gate, Run};
use model::{
    Cause, Detail, EndCause, Ending, FailedProbe, MonotonicMs, Observed, Probe, Sender,
    StandbySettings, Status, config::Container, duration::rough, text::words_without_digits,
};
use serde::{Deserialize, Serialize};

use super::{
    answer::Answer,
    streak::{FailureStreak, LastFailure},
};
use crate::state::timestamp;

const MAX_CHANGES: usize = 32;
const MAX_PAST_RUNS: usize = 8;
/// How far back a repeated entry is looked for. If two probes each flap between two answers, the
/// same entry comes back after three others.
const REPEAT_DEPTH: usize = 4;
/// The kubelet restarts a container within its grace period and its back-off, which is five minutes
/// at most. A later restart has nothing to do with an outage.
const OUTAGE_AFTERMATH: Duration = Duration::from_secs(600);
/// When the kubelet stops a whole pod, it signals a native sidecar as soon as the app has exited. An app
/// that stopped earlier than this had another reason.
const POD_STOP: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct History {
    /// Only release 0.1.0 wrote this. It is now part of the gate's run.
    #[serde(skip_serializing)]
    pub has_exec_readiness: bool,
    pub progress: Option<String>,
    /// The app runs for a moment before its hook does, which begins the run.
    pub container_started_at: Option<MonotonicMs>,
    /// What a resident of this container was told when it joined. The next one may begin while the
    /// sidecar is down, and then takes this over.
    pub standby: Option<StandbySettings>,
    /// When we noticed that the container had stopped.
    pub stopped_at: Option<MonotonicMs>,
    pub failed_hook: Option<String>,
    /// That of the last streak that has ended.
    last_failure: Option<LastFailure>,
    /// Liveness probes come to our port, and so fail while nothing serves it.
    liveness_needs_port: bool,
    /// When the sidecar came back, if nothing has shown since that the app outlived the outage. The
    /// kubelet sends no liveness probe to a container that it has decided to restart.
    outage_ended_at: Option<MonotonicMs>,
    /// Tells the pod's present sandbox from another.
    sandbox: Option<String>,
    sandbox_replaced: bool,
    /// When the sidecar was told to stop. The next one takes this out.
    signalled_at: Option<MonotonicMs>,
    #[serde(rename = "trouble")]
    liveness_streak: Option<FailureStreak>,
    #[serde(rename = "startup_trouble")]
    startup_streak: Option<FailureStreak>,
    readiness_streak: Option<FailureStreak>,
    #[serde(rename = "past_boots")]
    past_runs: VecDeque<PastRun>,
    timeline: VecDeque<SavedChange>,
}

/// A run that has been filed among the past ones.
pub(crate) struct ClosedRun {
    pub ending: Ending,
    /// Why the probe failed, if one ended it.
    pub probe_cause: Option<Cause>,
    /// The whole run in one sentence.
    pub story: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PastRun {
    generation: u64,
    started_at: MonotonicMs,
    latched_at: Option<MonotonicMs>,
    last_failure: Option<LastFailure>,
    /// Only release 0.2.0 set this. It is now part of `observed`.
    #[serde(default)]
    sidecar_was_down: bool,
    observed: Option<Observed>,
}

impl PastRun {
    /// Releases before 0.3.0 kept only the last failure.
    fn observed(&self) -> Observed {
        self.observed.clone().unwrap_or_else(|| {
            let failure = self.last_failure.as_ref();
            let fatal = failure.filter(|it| it.probe == Probe::Liveness && !it.recovered);
            let failed_probe = fatal.map(|LastFailure { probe, message, .. }| FailedProbe {
                probe: *probe,
                count: None,
                first: None,
                last: message.clone(),
            });
            Observed {
                failed_probe,
                sidecar_was_down: self.sidecar_was_down,
                ..Observed::default()
            }
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedChange {
    message: String,
    at: MonotonicMs,
    first_at: MonotonicMs,
    count: u64,
}

impl History {
    pub(crate) fn note(&mut self, message: String, at: MonotonicMs) {
        self.timeline.push_back(SavedChange { message, at, first_at: at, count: 1 });
        if self.timeline.len() > MAX_CHANGES {
            self.timeline.pop_front();
        }
    }

    /// Moves a recent entry that says the same to the end, instead of adding another.
    pub(crate) fn note_or_count(&mut self, message: String, since: MonotonicMs, at: MonotonicMs) {
        let recent = self.timeline.iter().enumerate().rev().take(REPEAT_DEPTH);
        let mut this_run = recent.take_while(|(_, change)| change.at >= since);
        let same = this_run.find(|(_, change)| {
            words_without_digits(&change.message).eq(words_without_digits(&message))
        });
        match same.map(|(index, _)| index).and_then(|index| self.timeline.remove(index)) {
            Some(same) => {
                let count = same.count.saturating_add(1);
                self.timeline.push_back(SavedChange { message, at, count, ..same });
            }
            None => self.note(message, at),
        }
    }

    /// The sidecar's container has started again. That matters to the app only if nothing stood in.
    pub(crate) fn note_outage(&mut self, ended_at: MonotonicMs) {
        let was_felt = self.liveness_needs_port && self.standby.is_none();
        self.outage_ended_at = was_felt.then_some(ended_at);
    }

    /// The sidecar has been told to stop.
    pub(crate) fn note_signal(&mut self, now: MonotonicMs) {
        self.signalled_at = Some(now);
    }

    /// Returns whether the pod had another sandbox before. The app has then stopped with that one,
    /// unless we saw it stop earlier.
    pub(crate) fn note_sandbox(&mut self, sandbox: String, now: MonotonicMs) -> bool {
        let is_new = self.sandbox.replace(sandbox.clone()).is_some_and(|old| old != sandbox);
        let signalled_at = self.signalled_at.take();
        if is_new {
            let is_with_pod =
                |stopped_at| signalled_at.is_some_and(|at| at.since(stopped_at) < POD_STOP);
            self.sandbox_replaced |= self.stopped_at.is_none_or(is_with_pod);
            self.stopped_at.get_or_insert(now);
        }
        is_new
    }

    /// The container runs, although it seemed to have stopped.
    pub(crate) fn note_running(&mut self) {
        (self.stopped_at, self.sandbox_replaced) = (None, false);
    }

    /// Takes in what a `readylatch probe` or a standby found while it answered that probe for us.
    pub(crate) fn merge(&mut self, copy: Self, probe: Probe) {
        *self.slot(probe) = copy.streak(probe).cloned();
        if let Some(failure) = copy.last_failure.filter(|failure| failure.probe == probe) {
            self.last_failure = Some(failure);
        }
    }

    pub(crate) fn track_failure(&mut self, answer: &Answer, sender: Sender, at: MonotonicMs) {
        if answer.probe != Probe::Readiness || answer.status == Status::Pass {
            self.outage_ended_at = None;
        }
        if answer.probe == Probe::Liveness && sender != Sender::Other {
            self.liveness_needs_port = sender == Sender::Kubelet;
        }
        let ended = FailureStreak::track(self.slot(answer.probe), answer, sender, at);
        let failure = ended.and_then(|streak| streak.last_failure(answer.probe));
        self.last_failure = failure.or(self.last_failure.take());
        if let Some(last) = self.last_failure.as_mut().filter(|it| it.probe == answer.probe) {
            last.recovered |= answer.status == Status::Pass;
        }
        // Once the boot is over, no startup probe comes that could end its streak.
        if let (Status::Pass, Some(streak)) = (answer.status, &mut self.startup_streak) {
            streak.has_recovered = true;
        }
    }

    fn slot(&mut self, probe: Probe) -> &mut Option<FailureStreak> {
        match probe {
            Probe::Startup => &mut self.startup_streak,
            Probe::Readiness => &mut self.readiness_streak,
            Probe::Liveness => &mut self.liveness_streak,
        }
    }

    pub(crate) fn streak(&self, probe: Probe) -> Option<&FailureStreak> {
        match probe {
            Probe::Startup => self.startup_streak.as_ref(),
            Probe::Readiness => self.readiness_streak.as_ref(),
            Probe::Liveness => self.liveness_streak.as_ref(),
        }
    }

    /// The failures in a row of that probe, whether or not they have reached its threshold.
    pub(crate) fn failures(&self, probe: Probe, detail: Detail) -> Option<FailedProbe> {
        self.streak(probe)?.in_a_row(probe, detail, self.last_failure.as_ref())
    }

    /// What we know of why the current run has ended, or is about to.
    pub(crate) fn observed(
        &self,
        config: &Container,
        detail: Detail,
        now: MonotonicMs,
    ) -> Observed {
        let failed_probe = [Probe::Liveness, Probe::Startup].into_iter().find_map(|probe| {
            let has_reached = self.streak(probe)?.failures >= config.failure_threshold(probe)?;
            has_reached.then(|| self.failures(probe, detail))?
        });
        Observed {
            failed_probe,
            failing_liveness: (config.liveness_failure_threshold.is_none())
                .then(|| self.failures(Probe::Liveness, detail))
                .flatten(),
            failed_hook: self.failed_hook.clone(),
            sandbox_replaced: self.sandbox_replaced,
            sidecar_was_down: self
                .outage_ended_at
                .is_some_and(|at| now.since(at) < OUTAGE_AFTERMATH),
        }
    }

    /// Our line for the app's termination message. `None` while no probe may be about to end it.
    pub(crate) fn termination_line(
        &self,
        config: &Container,
        detail: Detail,
        now: MonotonicMs,
    ) -> Option<String> {
        let observed = self.observed(config, detail, now);
        let (probe, words) = match (&observed.failed_probe, &observed.failing_liveness) {
            (Some(failed), _) => (failed.probe, observed.ending().message),
            (None, failing) => (Probe::Liveness, failing.as_ref()?.as_context()),
        };
        let last = &self.streak(probe)?.last;
        let tags = last.as_ref().map(|(_, reason)| reason.tags).unwrap_or_default();
        Some(format!("{words}{tags}"))
    }

    /// Files a run among the past ones. The result is `None` if no app ran in it.
    pub(crate) fn close_run(
        &mut self,
        ended: &Run,
        config: &Container,
        now: MonotonicMs,
    ) -> Option<ClosedRun> {
        let boot = self.current_run(ended, config, now);
        let ending = boot.observed().ending();
        let streak = match ending.cause {
            EndCause::Liveness => self.streak(Probe::Liveness),
            EndCause::Startup => self.streak(Probe::Startup),
            _ => None,
        };
        let probe_cause = streak.and_then(|it| Some(it.last.as_ref()?.1.cause));
        let closed = ClosedRun { ending, probe_cause, story: story(ended, streak, now) };
        *self = Self {
            standby: self.standby,
            liveness_needs_port: self.liveness_needs_port,
            sandbox: self.sandbox.take(),
            past_runs: mem::take(&mut self.past_runs),
            timeline: mem::take(&mut self.timeline),
            ..Self::default()
        };
        // Before the first hook there was usually no app at all.
        if boot.generation == 0 && boot.latched_at.is_none() && boot.last_failure.is_none() {
            return None;
        }
        self.past_runs.push_back(boot);
        if self.past_runs.len() > MAX_PAST_RUNS {
            self.past_runs.pop_front();
        }
        Some(closed)
    }

    fn current_run(&self, run: &Run, config: &Container, now: MonotonicMs) -> PastRun {
        let Run { number, started_at, latched_at, .. } = *run;
        let standing = Probe::ALL.map(|probe| self.streak(probe)?.last_failure(probe));
        let last_failure = standing.into_iter().fold(self.last_failure.clone(), newest);
        let observed = Some(self.observed(config, Detail::Full, now));
        PastRun {
            generation: number,
            started_at,
            latched_at,
            last_failure,
            sidecar_was_down: false,
            observed,
        }
    }

    pub(crate) fn boots(
        &self,
        gate: &Gate,
        config: &Container,
        now: MonotonicMs,
    ) -> Vec<model::Boot> {
        let current = self.current_run(gate.run(), config, now);
        let past = self.past_runs.iter().map(|boot| (boot, true));
        let failure = |LastFailure { probe, cause, message, at, recovered }| {
            let ago_ms = now.ms_since(at);
            model::Failure { probe, cause, message, ago_ms, at: timestamp(at), recovered }
        };
        let shown = past.chain([(&current, self.stopped_at.is_some())]).map(|(boot, has_ended)| {
            model::Boot {
                generation: boot.generation,
                started_ago_ms: now.ms_since(boot.started_at),
                started_at: timestamp(boot.started_at),
                ready_at: boot.latched_at.map(timestamp),
                ready_after_ms: boot.latched_at.map(|at| at.ms_since(boot.started_at)),
                ending: has_ended.then(|| boot.observed().ending()),
                last_failure: boot.last_failure.clone().map(failure),
                observed: boot.observed(),
            }
        });
        shown.collect()
    }

    pub(crate) fn timeline(&self, now: MonotonicMs) -> Vec<model::Change> {
        let shown = self.timeline.iter().map(|change| model::Change {
            message: change.message.clone(),
            ago_ms: now.ms_since(change.at),
            at: timestamp(change.at),
            count: change.count,
            first_ago_ms: now.ms_since(change.first_at),
            first_at: timestamp(change.first_at),
        });
        shown.collect()
    }
}

/// Readiness goes on being probed while the kubelet kills the container, and its "connection refused"
/// must not bury the reason for the kill. So a failure that may be fatal counts as the newest.
fn newest(one: Option<LastFailure>, other: Option<LastFailure>) -> Option<LastFailure> {
    one.into_iter()
        .chain(other)
        .max_by_key(|it| (it.probe != Probe::Readiness && !it.recovered, it.at))
}

/// The log outlives the pod, so this has to be understood without `status`.
fn story(ended: &Run, streak: Option<&FailureStreak>, now: MonotonicMs) -> String {
    let Run { number, started_at, latched_at, .. } = *ended;
    let mut parts = vec![format!("generation {number} began at {}", timestamp(started_at))];
    parts.push(latched_at.map_or("never latched".into(), |at| {
        format!("latched after {}", rough(at.since(started_at)))
    }));
    if let Some(FailureStreak { since, last_hold, .. }) = streak {
        parts.push(format!("failed its checks from {}", timestamp(*since)));
        parts.extend(last_hold.map(|hold| format!("was held as {hold}")));
    }
    format!("{}, and was replaced after {}", parts.join(", "), rough(now.since(started_at)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_sandbox_is_blamed_only_for_an_app_that_stopped_with_the_pod() {
        let at = |second: u64| MonotonicMs(1000 * second);
        for (stopped_at, signalled_at, is_blamed) in [
            (None, None, true),
            (Some(99), Some(100), true),
            (Some(102), Some(100), true),
            (Some(90), Some(100), false),
            (Some(99), None, false),
        ] {
            let mut history = History { stopped_at: stopped_at.map(at), ..History::default() };
            assert!(!history.note_sandbox("first".into(), at(0)));
            history.signalled_at = signalled_at.map(at);
            for sandbox in ["second", "third"] {
                assert!(history.note_sandbox(sandbox.into(), at(105)));
                assert_eq!(history.sandbox_replaced, is_blamed, "{stopped_at:?} {signalled_at:?}");
            }
        }
    }
}
