//! Says why a run ended, and whether a boot was slow or is stuck, from the pod's status and the kubelet's events.
//!
//! The status has only an exit code, and an app that handles SIGTERM may exit with any. So without our
//! own line in the termination message, only an event tells a probe's kill from an exit. The kubelet
//! drops events when a pod has many, and where that may have happened the cause is `unknown`.

use std::time::Duration;

use inject::Timing;
use model::{EndCause, Ending, FailedProbe, Observed, Probe, Symptom, Termination, text};

use super::{
    events::{KillReason, Killing, PodEvents, ProbeFailure},
    runs::{Restart, Run, Subject},
};
use crate::{
    report::{Boot, Facts, LONG_BOOT, MAX_MESSAGE_CHARS, Restarts, Stage},
    setup::Setup,
    time::{self, UnixTime},
};

/// Kubernetes' times are in whole seconds, and the kubelet acts on a probe a moment after its result.
const SLACK: Duration = Duration::from_secs(3);
/// The API server keeps an event for an hour, unless it has been set up otherwise.
const EVENTS_KEPT_FOR: Duration = Duration::from_secs(1800);
/// The kubelet sends 25 events of a pod in a row, and each start of a container takes three.
const EVENT_BURST: u64 = 25;
const SLOW_SHARE: f64 = 0.7;

pub(crate) struct Diagnoser<'a> {
    pub subject: &'a Subject,
    pub events: &'a PodEvents<'a>,
    /// The setting `detail` is `cause`, so none of the app's text may be kept.
    pub withholds_text: bool,
    pub now: UnixTime,
}

impl Diagnoser<'_> {
    pub(crate) fn restart(&self, Restart { numbers, run, between, .. }: &Restart) -> Restarts {
        let (Ending { cause, exit_code, message }, facts) = match &run.ending {
            Some(termination) => self.ending(run, termination),
            None => {
                let message = "the pod no longer showed why when the controller saw it".into();
                (Ending { cause: EndCause::Unknown, exit_code: None, message }, Facts::default())
            }
        };
        let [first_at, at] = between.map(time::whole_seconds);
        Restarts {
            pod: Some(self.subject.pod.clone()),
            container: run.container.clone(),
            first_at,
            at,
            count: numbers.end - numbers.start,
            cause,
            exit_code,
            // The ellipsis takes one character.
            message: text::one_line(&message, MAX_MESSAGE_CHARS - 1),
            facts,
            together: None,
        }
    }

    fn ending(&self, run: &Run, termination: &Termination) -> (Ending, Facts) {
        let setup = &*self.subject.setup;
        let mut termination = termination.clone();
        if setup.gate.is_none() {
            termination.message.clear();
        }
        let killing = self.killing(run);
        // The kubelet's event settles what a sidecar that was not told the threshold could not.
        if let Some((_, KillReason::Probe(Probe::Liveness))) = killing {
            termination.message = termination.message.replace(model::AS_CONTEXT, "");
        }
        let of_status = Ending::of(&Observed::default(), Some(&termination));
        let (_, tags) = termination.our_line().unwrap_or_default();
        let killed_at = killing.map(|(at, _)| at).or(run.finished_at()).unwrap_or(self.now);
        let with_cause = |cause, why: &str| Ending {
            cause,
            message: format!("{why}; exit code {}", termination.exit_code),
            ..of_status
        };
        let (ending, symptom) = match (of_status.cause, killing.map(|(_, reason)| reason)) {
            (EndCause::OomKilled, _) => (of_status, None),
            (EndCause::Liveness | EndCause::Startup, _) => (of_status, tags.symptom),
            (_, Some(KillReason::Probe(probe))) => {
                let output = self.last_failure(run, probe, killed_at).map(|it| &*it.output);
                let failed_probe =
                    Some(FailedProbe { probe, count: None, first: None, last: self.shown(output) });
                let ending = Ending::of(
                    &Observed { failed_probe, ..Observed::default() },
                    Some(&termination),
                );
                // Where the probe asks the sidecar, the kubelet's words are not about the app.
                (
                    ending,
                    if setup.gate.is_none() { output.and_then(kubelets_symptom) } else { None },
                )
            }
            (_, reason)
                if reason == Some(KillReason::FailedHook) || run.is_hook_at_fault.is_some() =>
            {
                // A hook also fails if the app has exited before it could run.
                let ending = match (run.is_hook_at_fault, termination.exit_code) {
                    (Some(true), _) | (_, 137 | 143) => {
                        with_cause(EndCause::HookFailed, "its postStart hook failed")
                    }
                    (None, 0) => {
                        with_cause(EndCause::Unknown, "it ended as its postStart hook failed")
                    }
                    _ => of_status,
                };
                (ending, None)
            }
            (_, Some(_)) => {
                (with_cause(EndCause::Unknown, "the kubelet stopped it, and not for a probe"), None)
            }
            (EndCause::Exited, None) if self.may_have_lost_killing(run, termination.exit_code) => (
                with_cause(
                    EndCause::Unknown,
                    "it exited, or a probe stopped it and the event is lost",
                ),
                None,
            ),
            (_, None) => (of_status, None),
        };
        let limit_of = |resource| setup.resources.limits.get(resource)?.thousandths.try_into().ok();
        let facts = match ending.cause {
            EndCause::OomKilled => Facts { resource_limit: limit_of("memory"), ..Facts::default() },
            EndCause::Liveness | EndCause::Startup => {
                let is_booting = ending.cause == EndCause::Startup || tags.limit.is_some();
                let stage =
                    if is_booting { Some(Stage::Booting) } else { stage(setup, run, killed_at) };
                let is_throttled = symptom == Some(Symptom::Throttled);
                Facts {
                    stage,
                    symptom,
                    limit: tags.limit,
                    had_booted: stage == Some(Stage::Booting)
                        && self.subject.has_pod_been_ready
                        && setup.boot_probe().is_some(),
                    probes: setup.fingerprint.clone(),
                    resource_limit: if is_throttled { limit_of("cpu") } else { None },
                }
            }
            _ => Facts::default(),
        };
        (ending, facts)
    }

    /// When and why the kubelet set out to stop this run. A probe's kill in the very second of its start
    /// is that of the run before.
    fn killing(&self, run: &Run) -> Option<(UnixTime, KillReason)> {
        let (started_at, finished_at) = (run.started_at?, run.finished_at()?);
        let killings = self.events.killings.iter().filter(|it| it.container == run.container);
        let within = killings.filter_map(|Killing { reason, times, .. }| {
            let skipped = Duration::from_secs((*reason != KillReason::FailedHook).into());
            Some((times.last_within(&(started_at + skipped..=finished_at))?, *reason))
        });
        within.min_by_key(|(at, reason)| (*reason == KillReason::Other, *at))
    }

    fn failures<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a ProbeFailure> {
        self.events.failures.iter().copied().filter(|it| it.container == run.container)
    }

    fn last_failure<'a>(
        &'a self,
        run: &'a Run,
        probe: Probe,
        until: UnixTime,
    ) -> Option<&'a ProbeFailure> {
        let span = run.started_at?..=until;
        let failures = self.failures(run).filter(|it| it.probe == probe);
        let timed = failures.filter_map(|it| Some((it.times.last_within(&span)?, it)));
        timed.max_by_key(|(at, _)| *at).map(|(_, failure)| failure)
    }

    fn shown(&self, output: Option<&str>) -> String {
        let shown = match output {
            None => "the kubelet's event with the reason is lost",
            Some("") => "its command printed nothing",
            Some(output) if self.withholds_text && status_code(output).is_none() => {
                "its output is withheld"
            }
            Some(output) => output,
        };
        shown.into()
    }

    /// Whether a probe may have killed this run, although we have no event of it.
    fn may_have_lost_killing(&self, run: &Run, exit_code: i32) -> bool {
        let setup = &self.subject.setup;
        let lasted =
            run.finished_at().zip(run.started_at).map(|(end, start)| end.saturating_sub(start));
        let is_possible = |timing: &Timing| {
            let soonest = timing.budget().saturating_sub(Duration::from_secs(timing.period + 1));
            lasted.is_none_or(|lasted| lasted >= soonest)
        };
        // With our hook, a kill by the gate leaves our line in the pod's status, so that can't be lost.
        let killers = match (setup.has_our_hook, setup.liveness_gate()) {
            (false, _) => [setup.probes.liveness, setup.probes.startup],
            (true, None) => [setup.probes.liveness, None],
            (true, Some(_)) => [None, None],
        };
        let PodEvents { killings, failures, .. } = self.events;
        let counts = killings.iter().map(|it| it.count).chain(failures.iter().map(|it| it.count));
        let sent = counts
            .map(u64::from)
            .sum::<u64>()
            .saturating_add(run.number.saturating_add(1).saturating_mul(3));
        let have_expired = run.finished_at().is_none_or(|end| self.now > end + EVENTS_KEPT_FOR);
        let has_killed = killings.iter().any(|it| matches!(it.reason, KillReason::Probe(_)));
        // An app that gets SIGTERM mostly exits with 0, so that code may hide a probe's kill. We suspect
        // the same of another code only if a probe has killed this container before.
        let is_suspect = has_killed || exit_code == 0;
        killers.iter().flatten().any(is_possible)
            && (have_expired || (is_suspect && sent >= EVENT_BURST))
    }

    /// `None` if we can't tell how long it took.
    pub(crate) fn boot(&self, run: &Run) -> Option<Boot> {
        let setup = &self.subject.setup;
        let (probe, timing) = setup.boot_probe()?;
        let at = time::whole_seconds(run.passed_at(probe)?);
        let seconds = at.checked_sub(run.started_at?)?.as_secs();
        // A pass of the very first probe shows only its delay. A later one comes half a period late.
        let used = seconds as f64 - timing.period as f64 / 2.0;
        let is_measured = seconds > timing.delay + timing.period;
        // A native liveness probe that passes during the boot sets it no limit.
        let is_at_risk = match setup.probes.liveness {
            Some(liveness) if probe != Probe::Startup && setup.liveness_gate().is_none() => {
                seconds <= liveness.delay + liveness.period
                    || self.last_failure(run, Probe::Liveness, at).is_some()
            }
            _ => true,
        };
        let allowed = setup.boot_allowance().unwrap_or(Duration::MAX).as_secs_f64();
        let is_slow = is_measured && is_at_risk && (SLOW_SHARE * allowed..=allowed).contains(&used);
        Some(Boot { is_slow, ..self.boot_entry(run, at, seconds) })
    }

    /// For a run that is not Ready after [`LONG_BOOT`]. `None` unless its readiness check looks wrong.
    pub(crate) fn stuck_boot(&self, run: &Run) -> Option<Boot> {
        let setup = &self.subject.setup;
        let symptom =
            kubelets_symptom(&self.last_failure(run, Probe::Readiness, self.now)?.output)?;
        let looks_wrong = match symptom {
            // The sidecar passes on the app's status code, but that may be of a startup check.
            Symptom::NotFound => setup.gate.is_none_or(|gate| gate.startup_period.is_zero()),
            // An app may keep its port closed for as long as it waits for a database.
            _ => setup.asks_undeclared_port[Probe::Readiness],
        };
        let boot = self.boot_entry(run, run.started_at? + LONG_BOOT, LONG_BOOT.as_secs());
        looks_wrong.then_some(Boot { stuck_on: Some(symptom), ..boot })
    }

    fn boot_entry(&self, run: &Run, at: UnixTime, seconds: u64) -> Boot {
        let (pod, container) = (self.subject.pod.clone(), run.container.clone());
        let probes = self.subject.setup.fingerprint.clone();
        Boot { pod, container, at, seconds, is_slow: false, stuck_on: None, probes }
    }
}

/// For a run that liveness has killed. A pass leaves no event, but a probe that never passes kills
/// within its budget. So a run that lasted longer has passed.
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
        Some((Probe::Readiness, Some(_))) if !is_gated => Some(after_boot(started_at)),
        Some((_, Some(booted_at))) => Some(after_boot(booted_at)),
        // Before its limit the gate lets liveness fail only if something else has set the latch.
        Some((Probe::Readiness, None)) if run.is_watched && is_gated => {
            Some(if limit.is_some_and(|limit| killed_at + tolerance >= limit) {
                Stage::Booting
            } else {
                Stage::Booted
            })
        }
        Some((Probe::Readiness, None)) if run.is_watched => Some(Stage::Booting),
        Some(_) => (!is_gated && has_outlived(limit?)).then_some(Stage::Healthy),
        // With no probe that shows the end of the boot, only the time of the kill can tell. The gate spares
        // a boot until its limit and fails it at the next probe, so a kill at any other time came after a boot.
        None if is_gated => {
            let is_at_limit = limit.is_some_and(|limit| killed_at.abs_diff(limit) <= tolerance);
            Some(if is_at_limit { Stage::Booting } else { Stage::Healthy })
        }
        None => Some(if has_outlived(started_at) { Stage::Healthy } else { Stage::Booting }),
    }
}

fn kubelets_symptom(output: &str) -> Option<Symptom> {
    let is_its_own = ["Get \"", "dial tcp "].iter().any(|it| output.starts_with(it));
    match status_code(output) {
        Some(404) => Some(Symptom::NotFound),
        _ => (is_its_own && output.ends_with("connection refused")).then_some(Symptom::Refused),
    }
}

fn status_code(output: &str) -> Option<u16> {
    output.strip_prefix("HTTP probe failed with statuscode: ")?.parse().ok()
}
