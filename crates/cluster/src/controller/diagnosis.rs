//! Gathers the evidence on why a run ended, from the pod's status and the kubelet's events, and notes the facts
//! that `advise` goes by. [`Ending::of`] then gives the cause.

use std::time::Duration;

use inject::Timing;
use model::{
    EndCause, Ending, Evidence, FailedProbe, Observed, Probe, Symptom, TERMINATION_PREFIX,
    Termination, redact, text,
};

use super::{
    events::{KillReason, Killing, PodEvents, ProbeFailure},
    runs::{Restart, Run, Subject},
};
use crate::{
    pod::had_stopped,
    report::{Boot, Facts, MAX_MESSAGE_CHARS, REASON_IS_LOST, Restarts, Stage},
    setup::Setup,
    time::{self, UnixTime},
};

/// Kubernetes' times are in whole seconds, and the kubelet acts on a probe a moment after its result.
const SLACK: Duration = Duration::from_secs(3);
/// The kubelet sends this many events of a pod in a row, and may drop further ones.
const EVENT_BURST: u64 = 25;
const KILLING_PROBES: [Probe; 2] = [Probe::Startup, Probe::Liveness];
const SLOW_SHARE: f64 = 0.7;

pub(crate) struct Diagnoser<'a> {
    pub subject: &'a Subject,
    pub events: &'a PodEvents<'a>,
    /// The setting `detail` is `cause`, so none of the app's text may be kept.
    pub withholds_text: bool,
    pub now: UnixTime,
}

impl Diagnoser<'_> {
    pub(crate) fn restart(&self, restart: &Restart) -> Restarts {
        let Restart { numbers, run, between, .. } = restart;
        let plain = |cause, message: &str| {
            (Ending { cause, exit_code: None, message: message.into() }, Facts::default())
        };
        let was_killed = matches!(self.killing(run), Some((_, KillReason::Probe(_))));
        let (Ending { cause, exit_code, message }, facts) = if restart.had_completed {
            let why =
                "it had completed, and ran again because the kubelet began the whole pod anew";
            plain(EndCause::Stopped, why)
        } else if run.ending.is_some() || restart.eviction.is_some() || was_killed {
            self.ending(restart)
        } else {
            plain(EndCause::Unknown, "the pod no longer showed why when the controller saw it")
        };
        let [first_at, at] = between.map(time::whole_seconds);
        Restarts {
            pod: Some(self.subject.pod.clone()),
            container: run.container.clone(),
            node: self.subject.node.clone(),
            image: run.image.as_ref().map(|it| text::one_line(it, MAX_MESSAGE_CHARS)),
            first_at,
            at,
            count: numbers.end - numbers.start,
            times: Vec::new(),
            cause,
            exit_code,
            // The ellipsis takes one character.
            message: text::one_line(&message, MAX_MESSAGE_CHARS - 1),
            facts,
            together: None,
        }
    }

    fn ending(&self, restart: &Restart) -> (Ending, Facts) {
        let (setup, run) = (&*self.subject.setup, &restart.run);
        let (killed_at, mut reason) = self.killing(run).unzip();
        // If a probe kills the last app of a pod that is not restarted, the kubelet says only that it stops the pod.
        if let (Some(at), Some(KillReason::Pod), true, None) =
            (killed_at, reason, restart.is_last, &restart.pod_failure)
            && let Some((failed_at, failure)) = self.last_failure(run, &KILLING_PROBES, at)
            && at <= failed_at + SLACK
        {
            reason = Some(KillReason::Probe(failure.probe));
        }
        // An app that ignores SIGTERM ends a grace period after the kubelet's decision.
        let got_sigkill =
            run.ending.as_ref().is_some_and(|it| it.exit_code == 137 && it.seems_stopped());
        let delay = if got_sigkill && !run.was_found_dead { setup.grace } else { Duration::ZERO };
        let killed_at =
            killed_at.or(run.finished_at().map(|at| at.saturating_sub(delay))).unwrap_or(self.now);
        let termination = run.ending.as_deref().map(|it| self.with_trusted_message(it, reason));
        let termination = termination.as_ref();
        let line = termination.and_then(Termination::our_line);
        let failed_probe = match reason {
            // Our line has the app's own answer, so it is the better of the two.
            Some(KillReason::Probe(probe)) if line.is_none() => {
                Some(self.failed(run, probe, killed_at))
            }
            _ => None,
        };
        let failed_hook = self.failed_hook(run, reason);
        let was_stopped =
            termination.is_some_and(Termination::seems_stopped) || reason == Some(KillReason::Pod);
        let stop = match (&restart.pod_failure, reason) {
            (Some(words), _) if was_stopped => Some(format!("with the rest of its pod: {words}")),
            (_, Some(KillReason::Resize)) => Some("for a resize".into()),
            (_, Some(KillReason::NewDefinition)) => {
                Some("because its image or its definition had changed".into())
            }
            (_, Some(KillReason::Pod)) if !restart.is_last => {
                Some("with the rest of its pod, as it does for a new sandbox".into())
            }
            _ => None,
        };
        let ending = Ending::of(&Evidence {
            observed: Observed {
                failed_probe,
                failed_hook,
                sandbox_replaced: run.has_lost_sandbox,
                ..Observed::default()
            },
            termination,
            eviction: restart.eviction.as_deref(),
            stop: stop.as_deref(),
            may_lack_a_kill: !run.was_found_dead && self.may_have_been_killed(restart, reason),
        });
        let (_, tags) = line.unwrap_or_default();
        let is_booting = ending.cause == EndCause::Startup || tags.limit.is_some();
        let stage = if is_booting { Some(Stage::Booting) } else { stage(setup, run, killed_at) };
        let symptom = match ending.cause {
            EndCause::Liveness | EndCause::Startup => {
                tags.symptom.or_else(|| self.symptom(run, stage, killed_at))
            }
            _ => None,
        };
        let resource_limit = match (ending.cause, symptom) {
            (EndCause::OomKilled, _) => setup.memory_limit.clone(),
            (_, Some(Symptom::Throttled)) => setup.resources.limits.get("cpu"),
            _ => None,
        };
        let facts = Facts {
            stage,
            symptom,
            limit: tags.limit,
            had_booted: stage == Some(Stage::Booting)
                && self.subject.has_pod_been_ready
                && setup.boot_probe().is_some(),
            probes: setup.fingerprint.clone(),
            revision: setup.revision.clone(),
            resource_limit: resource_limit.and_then(|it| it.thousandths.try_into().ok()),
        };
        (ending, facts)
    }

    /// A line like ours counts only if the container has a gate.
    fn with_trusted_message(
        &self,
        ending: &Termination,
        reason: Option<KillReason>,
    ) -> Termination {
        let is_kept = |line: &&str| match line.starts_with(TERMINATION_PREFIX) {
            true => self.subject.setup.gate.is_some(),
            false => !self.withholds_text || !ending.was_started(),
        };
        let mut message = Vec::from_iter(ending.message.lines().filter(is_kept)).join("\n");
        // The kubelet's event settles what a sidecar that was not told the threshold could not.
        if reason == Some(KillReason::Probe(Probe::Liveness)) {
            message = message.replace(model::AS_CONTEXT, "");
        }
        Termination { message, ..ending.clone() }
    }

    /// When and why the kubelet first set out to stop this run. A kill in the very second of its start is
    /// that of the run before, unless it is for a hook.
    fn killing(&self, run: &Run) -> Option<(UnixTime, KillReason)> {
        let (started_at, finished_at) = (run.started_at?, run.finished_at().or(run.replaced_at)?);
        let killings = self.events.killings.iter().filter(|it| it.container == run.container);
        let within = killings.filter_map(|Killing { reason, times, .. }| {
            let skipped = Duration::from_secs((*reason != KillReason::FailedHook).into());
            Some((times.last_within(&(started_at + skipped..=finished_at))?, *reason))
        });
        within.min_by_key(|(at, reason)| (*at, *reason == KillReason::Pod))
    }

    fn last_failure(
        &self,
        run: &Run,
        probes: &[Probe],
        until: UnixTime,
    ) -> Option<(UnixTime, &ProbeFailure)> {
        let span = run.started_at?..=until;
        let failures = self.events.failures.iter().filter(|it| {
            probes.contains(&it.probe)
                && it.is_of(&run.container, self.subject.is_alone_with[it.probe])
        });
        let timed = failures.filter_map(|it| Some((it.times.last_within(&span)?, *it)));
        timed.max_by_key(|(at, _)| *at)
    }

    fn failed(&self, run: &Run, probe: Probe, until: UnixTime) -> FailedProbe {
        let asks_sidecar = self.subject.setup.gate.is_some();
        let failure = self.last_failure(run, &[probe], until);
        let last =
            failure.map_or(REASON_IS_LOST, |(_, it)| it.words(asks_sidecar, self.withholds_text));
        FailedProbe { probe, count: None, first: None, last: last.into() }
    }

    /// In a boot, the failures of readiness may have used up the kubelet's events, and then stand in. A failure in
    /// the first half of a run says nothing of its end.
    fn symptom(&self, run: &Run, stage: Option<Stage>, killed_at: UnixTime) -> Option<Symptom> {
        // The kubelet probes readiness once more as it kills, and so sees the app die.
        let before_the_kill = killed_at.saturating_sub(Duration::from_secs(1));
        let of_readiness = || self.last_failure(run, &[Probe::Readiness], before_the_kill);
        let (at, failure) = self
            .last_failure(run, &KILLING_PROBES, killed_at)
            .or_else(|| of_readiness().filter(|_| stage == Some(Stage::Booting)))?;
        let is_late = 2 * at >= run.started_at.unwrap_or(at) + killed_at;
        if is_late { failure.symptom(self.subject.setup.gate.is_some()) } else { None }
    }

    /// A hook also fails if the app ends first. So the error has to be one that only the hook can cause, or else
    /// the app has to have ended as it would after the kubelet's signal.
    fn failed_hook(&self, run: &Run, reason: Option<KillReason>) -> Option<String> {
        let was_signalled = run.ending.as_ref().is_some_and(|it| it.exit_code == 143);
        let how = match run.hook_error.as_deref() {
            _ if !self.subject.setup.has_own_hook => return None,
            Some(error) if blames_the_hook(error) || (was_signalled && !had_stopped(error)) => {
                error
            }
            None if was_signalled && reason == Some(KillReason::FailedHook) => REASON_IS_LOST,
            _ => return None,
        };
        let how = if self.withholds_text { how.split(':').next()? } else { how };
        Some(text::one_line(&redact::all(how), MAX_MESSAGE_CHARS / 2))
    }

    fn may_have_been_killed(&self, restart: &Restart, reason: Option<KillReason>) -> bool {
        let (setup, run) = (&self.subject.setup, &restart.run);
        let seems_stopped = run.ending.as_deref().is_some_and(Termination::seems_stopped);
        let for_a_hook = match run.hook_error.as_deref() {
            Some(error) => {
                !had_stopped(error) && (seems_stopped || !error.contains("exited with 137"))
            }
            None if reason == Some(KillReason::FailedHook) => setup.has_own_hook || seems_stopped,
            None => setup.has_own_hook && !run.has_passed_hook,
        };
        // The kubelet probes a container only once its hook has passed.
        let has_failed_hook = run.hook_error.is_some() || reason == Some(KillReason::FailedHook);
        // Events have to do where the status could not have shown that it was found dead.
        let is_vouched_for =
            (restart.is_last || !run.is_watched) && !seems_stopped && self.has_had_no_failure(run);
        for_a_hook
            || restart.may_have_changed
            || restart.pod_failure.is_some()
            || reason == Some(KillReason::Pod)
            || (restart.has_outlasted_a_probe && !has_failed_hook && !is_vouched_for)
    }

    /// The event of its start is still there, the kubelet has had no reason to drop any, and none tells of a failure.
    /// Each start takes three events.
    fn has_had_no_failure(&self, run: &Run) -> bool {
        let PodEvents { killings, failures, starts, .. } = self.events;
        let sent = (killings.iter().map(|it| u64::from(it.count)))
            .chain(failures.iter().map(|it| u64::from(it.count)))
            .chain(starts.iter().map(|it| 3 * u64::from(it.count)));
        starts.iter().any(|it| run.started_at.is_some_and(|at| it.at.abs_diff(at) <= SLACK))
            && sent.sum::<u64>() < EVENT_BURST
            && self
                .last_failure(run, &KILLING_PROBES, run.finished_at().unwrap_or(self.now))
                .is_none()
    }

    /// `None` if we can't tell how long it took.
    pub(crate) fn boot(&self, run: &Run) -> Option<Boot> {
        let setup = &self.subject.setup;
        let (probe, timing) =
            setup.boot_probe().or(setup.probes.readiness.map(|it| (Probe::Readiness, it)))?;
        let at = time::whole_seconds(run.booted_at(setup)?);
        let seconds = at.checked_sub(run.started_at?)?.as_secs();
        // A pass of the very first probe shows only its delay. A later one comes half a period late.
        let is_measured = seconds > timing.delay + timing.period;
        let share_of = |allowed: Option<Duration>| {
            let allowed = allowed.filter(|_| is_measured).unwrap_or(Duration::MAX);
            (seconds as f64 - timing.period as f64 / 2.0) / allowed.as_secs_f64()
        };
        // A native liveness probe that passes during the boot sets it no limit.
        let is_at_risk = match setup.probes.liveness {
            Some(liveness) if probe != Probe::Startup && setup.liveness_gate().is_none() => {
                seconds <= liveness.delay + liveness.period
                    || self.last_failure(run, &[Probe::Liveness], at).is_some()
            }
            _ => true,
        };
        Some(Boot {
            pod: self.subject.pod.clone(),
            container: run.container.clone(),
            at,
            seconds,
            is_slow: is_at_risk && (SLOW_SHARE..=1.0).contains(&share_of(setup.boot_allowance())),
            needs_latch: setup.gate.is_some() && share_of(setup.own_allowance()) > 1.0,
            stuck_on: None,
            probes: setup.fingerprint.clone(),
            revision: setup.revision.clone(),
        })
    }
}

/// The hook has exited by itself, or its command is missing. If the app's first process ends, the hook gets SIGKILL.
fn blames_the_hook(error: &str) -> bool {
    let has_exited = error.starts_with("exited with ") && !error.starts_with("exited with 137");
    (has_exited || error.contains("exec: \"")) && !had_stopped(error)
}

/// A pass leaves no event, but a liveness probe that never passes kills within its budget. So a run that lasted
/// longer has passed. A busy kubelet begins to probe late, so the budget is counted from when the run was Ready.
fn stage(setup: &Setup, run: &Run, killed_at: UnixTime) -> Option<Stage> {
    let (liveness, started_at) = (setup.probes.liveness?, run.started_at?);
    let is_gated = setup.liveness_gate().is_some();
    let has_outlived = |since: UnixTime| {
        let from = since.max(started_at + Duration::from_secs(liveness.delay));
        killed_at > from + Timing { delay: 0, ..liveness }.budget() + SLACK
    };
    let limit = setup.boot_allowance().map(|allowed| started_at + allowed);
    let tolerance = Duration::from_secs(liveness.period) + SLACK;
    let after_boot = |since| if has_outlived(since) { Stage::Healthy } else { Stage::Booted };
    match setup.boot_probe().map(|(probe, _)| (probe, run.passed_at(probe))) {
        Some((_, Some(booted_at))) => Some(after_boot(booted_at)),
        // A run that ended before its limit may or may not have been near the end of its boot.
        Some((Probe::Readiness, None)) if run.is_watched => {
            (killed_at + tolerance >= limit?).then_some(Stage::Booting)
        }
        Some(_) => (!is_gated && has_outlived(limit?)).then_some(Stage::Healthy),
        // With no probe that shows the end of the boot, only the time of the kill can tell. The gate spares
        // a boot until its limit and fails it at the next probe, so a kill at any other time came after a boot.
        None if is_gated => {
            let is_at_limit = limit.is_some_and(|limit| killed_at.abs_diff(limit) <= tolerance);
            Some(if is_at_limit { Stage::Booting } else { Stage::Healthy })
        }
        None if has_outlived(run.ready_at.filter(|_| run.is_watched).unwrap_or(started_at)) => {
            Some(Stage::Healthy)
        }
        None => Some(Stage::Booting),
    }
}
