//! Puts the gate's decision into words. Nothing here changes a status.

use std::time::Duration;

use gate::{Decision, Hold, Override, Rule, dependency_bit};
use model::{BootLimit, Cause, MonotonicMs, Probe, Reason, Status, duration::rough};

use super::{
    answer::{Answer, Observation},
    state::MonitorState,
};
use crate::check::progress::{self, SampleError};

const NO_HOOK_HINT: &str =
    "no postStart call has ever arrived, so a restarted app's boot is not protected";

/// `found` is from the work that led to the decision, if there was any.
pub(crate) fn answer(
    state: &MonitorState,
    probe: Probe,
    Decision { status, rule, is_observed, .. }: Decision,
    found: Observation,
    now: MonotonicMs,
) -> Answer {
    let checks = &state.recent.checks;
    let observation = match rule {
        Rule::Starting | Rule::StartupDeadline | Rule::Stalled => checks.startup.clone(),
        Rule::LastCommand => checks.readiness.clone(),
        // The work of a hold has no checks of the app, and its answer is about those that came before it.
        Rule::Checks | Rule::Held(_) | Rule::HoldRanOut | Rule::IdleBoot
            if found.checks.is_empty() =>
        {
            checks[probe].clone()
        }
        Rule::Checks
        | Rule::Held(_)
        | Rule::HoldRanOut
        | Rule::IdleBoot
        | Rule::StartupPeriod
        | Rule::Draining => found,
        _ => Observation::default(),
    };
    let (run, latched) = (state.gate.run().number, state.gate.is_latched());
    let mut reason =
        if status == Status::Pass { None } else { reason(state, probe, rule, &observation, now) };
    if let Some(reason) = &mut reason {
        let has_no_hook = (probe, rule, run) == (Probe::Liveness, Rule::Checks, 0);
        reason.hint =
            hint(state, probe, reason, &observation).or(has_no_hook.then(|| NO_HOOK_HINT.into()));
        reason.tags.limit = boot_limit(rule);
        if is_observed {
            reason.cause = Cause::Observing;
        }
    }
    Answer { container: state.config.clone(), probe, status, reason, observation, latched, run }
}

fn boot_limit(rule: Rule) -> Option<BootLimit> {
    match rule {
        Rule::StartupDeadline => Some(BootLimit::StartupDeadline),
        Rule::Stalled => Some(BootLimit::StallTimeout),
        Rule::IdleBoot => Some(BootLimit::EnforceIfIdle),
        _ => None,
    }
}

/// A check's own hint is about how it was set up, which is no longer in doubt once it has passed.
/// And a longer timeout helps only an app that was already slow while it was well, and that has
/// not said since that it is unwell.
fn hint(
    state: &MonitorState,
    probe: Probe,
    reason: &Reason,
    found: &Observation,
) -> Option<String> {
    let is_unwell = state.history.streak(probe).is_some_and(|it| it.has_failed_outright);
    match (state.recent.last_pass_took[probe], found.timed_out_after()) {
        (Some(took), Some(timeout)) if took >= timeout / 2 && !is_unwell => Some(format!(
            "even its last pass took {}; if the app is only slow, raise the {probe}Probe's timeoutSeconds in your manifest",
            rough(took)
        )),
        (Some(_), _) if reason.cause != Cause::Throttled => None,
        _ => reason.hint.clone(),
    }
}

pub(crate) fn reason(
    state: &MonitorState,
    probe: Probe,
    rule: Rule,
    observation: &Observation,
    now: MonotonicMs,
) -> Option<Reason> {
    let (gate, config) = (&state.gate, &state.config);
    let latching = config.latch_on.word();
    let starting = |fact: &str| Reason::new(Cause::Starting, fact);
    // Our own fact comes first, and then what the app said.
    let adding = |cause, fact: String, link: &str| match observation.reason() {
        Some(last) => Reason { cause, fact: format!("{fact}; {link}: {}", last.fact), ..last },
        None => Reason::new(cause, fact),
    };
    Some(match rule {
        Rule::Latched => return None,
        Rule::Checks => observation.reason()?,
        // The command's words do not outlast a restart of the sidecar.
        Rule::LastCommand => observation.reason().unwrap_or_else(|| {
            Reason::new(Cause::ExecFailed, "the readiness command failed when it last ran")
        }),
        Rule::AwaitingCommand => starting("`readylatch probe ready` has not reported yet"),
        Rule::Starting => {
            let mut fact = format!("starting for {}, not yet {latching}", rough(gate.age(now)));
            if let Some(SampleError::Unreadable(why)) = &state.recent.sample_error {
                fact = format!("{fact}; its progress is unknown, because {why}");
            }
            adding(Cause::Starting, fact, "last startup check")
        }
        Rule::StartupDelay => {
            let delay = rough(config.startup_probe.delay);
            starting(&format!("starting; the first startup check comes after {delay}"))
        }
        Rule::StartupPeriod => {
            let period = rough(config.startup_probe.period);
            let fact = format!("started less than the startup period of {period} ago");
            adding(Cause::Starting, fact, "liveness check")
        }
        Rule::Held(hold) => {
            let (cause, why) = why_held(state, hold, now);
            let left = gate.hold_left(now).map(|left| format!(" for up to {}", rough(left)));
            adding(
                cause,
                format!("held{}, because {why}", left.unwrap_or_default()),
                "liveness check",
            )
        }
        Rule::HoldRanOut => {
            let fact = format!("the hold ran out after {}", rough(config.holds.max?));
            adding(observation.reason()?.cause, fact, "liveness check")
        }
        Rule::IdleBoot => {
            let idle = rough(config.limits.enforce_if_idle?);
            let fact = format!("not yet {latching}, and the boot has been idle for over {idle}");
            adding(observation.reason()?.cause, fact, "liveness check")
        }
        Rule::LivenessFailures => {
            let count = gate.run().liveness_failures;
            let fact =
                format!("liveness has failed {count} times in a row, which is its threshold");
            let (cause, last) = (Cause::LivenessFailing, state.recent.checks.liveness.reason());
            let with_last =
                last.map(|it| Reason { cause, fact: format!("{fact}: {}", it.fact), ..it });
            with_last.unwrap_or(Reason::new(cause, fact))
        }
        Rule::StartupDeadline => {
            let deadline = rough(config.limits.startup_deadline.unwrap_or_default());
            let fact = format!("not {latching} within the startup deadline of {deadline}");
            adding(Cause::StartupDeadline, fact, "last startup check")
        }
        Rule::Stalled => stalled(state, config.limits.stall_timeout.unwrap_or_default(), now),
        Rule::Paused => overridden(Cause::Paused, gate.pause_at(now)?, now),
        Rule::Draining => overridden(Cause::Draining, gate.drain_at(now)?, now),
        Rule::Restarted => starting("the container restarted during the check"),
        Rule::NotConfigured => {
            Reason::new(Cause::NotConfigured, format!("no {probe} check is configured"))
        }
        Rule::UnknownChecks => {
            Reason::new(Cause::SidecarError, format!("the {probe} checks can't be run from here"))
        }
    })
}

fn why_held(state: &MonitorState, hold: Hold, now: MonotonicMs) -> (Cause, String) {
    match hold {
        Hold::DependencyDown => {
            // The check's words do not outlast a restart of the sidecar.
            let outcomes = state.recent.dependencies.iter().enumerate();
            let fact = outcomes
                .filter(|(position, _)| {
                    state.gate.unverified_dependencies() & dependency_bit(*position) == 0
                })
                .find(|(_, outcome)| outcome.has_failed())
                .and_then(|(_, outcome)| outcome.reason())
                .map(|it| format!(" ({})", it.fact));
            (Cause::DependencyDown, format!("a dependency is down{}", fact.unwrap_or_default()))
        }
        Hold::Recovering => {
            let quiet = rough(state.gate.quiet_for(now));
            (Cause::Recovering, format!("the app made progress {quiet} ago"))
        }
        Hold::Busy => (Cause::Busy, "the app is busy".into()),
        // The controller's words do not outlast a restart of the sidecar.
        Hold::PeersFailing => (
            Cause::PeersFailing,
            state.verdict_of_peers().map_or("its peers fail too".into(), ToString::to_string),
        ),
        Hold::ResidentLost => (Cause::ResidentLost, "the resident is lost".into()),
    }
}

fn stalled(state: &MonitorState, timeout: Duration, now: MonotonicMs) -> Reason {
    let mut stalled = format!("the boot has stalled for longer than {}", rough(timeout));
    if let Some(SampleError::NoOutput(why)) = &state.recent.sample_error {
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
    // The reason and the operator's name are for those who have control.
    Reason { is_private: true, ..Reason::new(cause, fact).quoting(active.reason.clone()) }
}
