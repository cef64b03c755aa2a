//! Puts the gate's decision into words. Nothing here changes a status.

use std::time::Duration;

use super::{
    state::MonitorState,
    verdict::{Results, Verdict},
};
use crate::{
    api::{
        duration::{MonotonicMs, rough},
        probe::Probe,
        report::{Cause, Reason, Status},
    },
    gate::{Basis, Decision, Finding, Hold, Override, dependency_bit},
    sidecar::check::progress::{self, SampleError},
};

const NO_HOOK_HINT: &str =
    "no postStart call has ever arrived, so a restarted app's boot is not protected";

/// `results` are those of the work that led to the decision, if there was any.
pub(super) fn verdict(
    state: &MonitorState,
    probe: Probe,
    Decision { status, basis, is_observed, .. }: Decision,
    results: Results,
    now: MonotonicMs,
) -> Verdict {
    let results = match basis {
        Basis::Findings | Basis::StartupPeriod | Basis::Draining => results,
        Basis::Held(_) | Basis::HoldRanOut | Basis::IdleBoot => results,
        Basis::LastCommand => state.observed.readiness_command.clone().unwrap_or_default(),
        Basis::Starting | Basis::StartupDeadline | Basis::Stalled => {
            state.observed.waiting_for.clone()
        }
        _ => Results::default(),
    };
    let generation = state.gate.generation().number;
    let mut reason = reason(state, probe, basis, &results, now);
    if let Some(reason) = &mut reason {
        reason.hint = hint(reason, probe, &results, state.observed.last_pass_took[probe]);
    }
    if let Some(reason) = &mut reason
        && (probe, basis, generation) == (Probe::Liveness, Basis::Findings, 0)
    {
        reason.hint.get_or_insert_with(|| NO_HOOK_HINT.into());
    }
    if let Some(reason) = reason.as_mut().filter(|_| is_observed) {
        reason.cause = Cause::Observing;
    }
    let reason = reason.filter(|_| status != Status::Pass);
    Verdict { probe, status, reason, results, latched: state.gate.is_latched(), generation }
}

/// A check's own hint is about how it was set up, which is no longer in doubt once it has passed.
/// And a longer timeout helps only an app that was already slow while it was well.
fn hint(
    reason: &Reason,
    probe: Probe,
    results: &Results,
    last_pass: Option<Duration>,
) -> Option<String> {
    match (last_pass, results.timed_out_after()) {
        (Some(took), Some(timeout)) if took >= timeout / 2 => Some(format!(
            "even its last pass took {}; if the app is only slow, raise the {probe}Probe's timeoutSeconds in your manifest",
            rough(took)
        )),
        (Some(_), _) if reason.cause != Cause::Throttled => None,
        _ => reason.hint.clone(),
    }
}

pub(super) fn reason(
    state: &MonitorState,
    probe: Probe,
    basis: Basis,
    results: &Results,
    now: MonotonicMs,
) -> Option<Reason> {
    let (gate, config) = (&state.gate, &state.config);
    let latching = config.latch_on.word();
    let starting = |fact: &str| Reason::new(Cause::Starting, fact);
    // Our own fact comes first, and then what the app said.
    let adding = |cause, fact: String, link: &str| match results.reason() {
        Some(last) => Reason { cause, fact: format!("{fact}; {link}: {}", last.fact), ..last },
        None => Reason::new(cause, fact),
    };
    Some(match basis {
        Basis::Latched => return None,
        Basis::Findings => results.reason()?,
        // The command's words do not outlast a restart of the sidecar.
        Basis::LastCommand => results.reason().unwrap_or_else(|| {
            Reason::new(Cause::ExecFailed, "the readiness command failed when it last ran")
        }),
        Basis::AwaitingCommand => starting("`readylatch probe ready` has not reported yet"),
        Basis::Starting => {
            let mut fact = format!("starting for {}, not yet {latching}", rough(gate.age(now)));
            if let Some(SampleError::Unreadable(why)) = &state.observed.sample_error {
                fact = format!("{fact}; its progress is unknown, because {why}");
            }
            adding(Cause::Starting, fact, "last startup check")
        }
        Basis::StartupDelay => {
            let delay = rough(config.startup_probe.delay);
            starting(&format!("starting; the first startup check comes after {delay}"))
        }
        Basis::StartupPeriod => {
            let period = rough(config.startup_probe.period);
            let fact = format!("started less than the startup period of {period} ago");
            adding(Cause::Starting, fact, "liveness check")
        }
        Basis::Held(hold) => {
            let (cause, why) = why_held(state, hold, now);
            let left = gate.hold_left(now).map(|left| format!(" for up to {}", rough(left)));
            adding(
                cause,
                format!("held{}, because {why}", left.unwrap_or_default()),
                "liveness check",
            )
        }
        Basis::HoldRanOut => {
            let fact = format!("the hold ran out after {}", rough(config.holds.max?));
            adding(results.reason()?.cause, fact, "liveness check")
        }
        Basis::IdleBoot => {
            let idle = rough(config.limits.enforce_if_idle?);
            let fact = format!("not yet {latching}, and the boot has been idle for over {idle}");
            adding(results.reason()?.cause, fact, "liveness check")
        }
        Basis::LivenessFailures => {
            let count = gate.generation().liveness_failures;
            let fact =
                format!("liveness has failed {count} times in a row, which is its threshold");
            match state.observed.liveness.reason() {
                Some(last) => Reason {
                    cause: Cause::LivenessFailing,
                    fact: format!("{fact}: {}", last.fact),
                    ..last
                },
                None => Reason::new(Cause::LivenessFailing, fact),
            }
        }
        Basis::StartupDeadline => {
            let deadline = rough(config.limits.startup_deadline.unwrap_or_default());
            let fact = format!("not {latching} within the startup deadline of {deadline}");
            adding(Cause::StartupDeadline, fact, "last startup check")
        }
        Basis::Stalled => stalled(state, config.limits.stall_timeout.unwrap_or_default(), now),
        Basis::Paused => overridden(Cause::Paused, gate.pause_at(now)?, now),
        Basis::Draining => overridden(Cause::Draining, gate.drain_at(now)?, now),
        Basis::Restarted => starting("the container restarted during the check"),
        Basis::NotConfigured => {
            Reason::new(Cause::NotConfigured, format!("no {probe} check is configured"))
        }
        Basis::UnknownChecks => {
            Reason::new(Cause::SidecarError, format!("the {probe} checks can't be run from here"))
        }
    })
}

fn why_held(state: &MonitorState, hold: Hold, now: MonotonicMs) -> (Cause, String) {
    match hold {
        Hold::DependencyDown => {
            // The check's words do not outlast a restart of the sidecar.
            let outcomes = state.observed.dependencies.outcomes.iter().enumerate();
            let fact = outcomes
                .filter(|(position, _)| {
                    state.gate.doubted_dependencies() & dependency_bit(*position) == 0
                })
                .find(|(_, outcome)| outcome.finding() == Finding::Failed)
                .and_then(|(_, outcome)| outcome.reason())
                .map(|it| format!(" ({})", it.fact));
            (Cause::DependencyDown, format!("a dependency is down{}", fact.unwrap_or_default()))
        }
        Hold::Recovering => {
            let quiet = rough(state.gate.quiet_for(now));
            (Cause::Recovering, format!("the app made progress {quiet} ago"))
        }
        Hold::Busy => (Cause::Busy, "the app is busy".into()),
        Hold::ResidentLost => (Cause::ResidentLost, "the resident is lost".into()),
    }
}

fn stalled(state: &MonitorState, timeout: Duration, now: MonotonicMs) -> Reason {
    let mut stalled = format!("the boot has stalled for longer than {}", rough(timeout));
    if let Some(SampleError::NoOutput(why)) = &state.observed.sample_error {
        stalled = format!("{stalled} ({why})");
    }
    let quiet = rough(state.gate.quiet_for(now));
    let fact = match state.history.progress {
        Some(_) => format!("{stalled}; the last progress was {quiet} ago"),
        None => format!("{stalled}; no progress was seen in its {quiet}"),
    };
    let is_private = state.config.progress.as_ref().is_some_and(progress::is_private);
    Reason {
        is_private,
        ..Reason::new(Cause::StartupStalled, fact).quoting(state.history.progress.clone())
    }
}

fn overridden(cause: Cause, active: &Override, now: MonotonicMs) -> Reason {
    let fact = format!("{cause} for another {}", rough(active.until.since(now)));
    Reason::new(cause, fact).quoting(active.reason.clone())
}
