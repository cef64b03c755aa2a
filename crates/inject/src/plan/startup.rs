//! What becomes of a container's startupProbe, and of the limits on its boot.
//!
//! The kubelet sends no other probe until the startupProbe has passed (`doProbe` in
//! pkg/kubelet/prober/worker.go). So the probe stays where it can, with enough attempts to reach our
//! limit. A startup deadline and a stall timeout act through the liveness probe, so for them it has
//! to move into the gate.

use std::time::Duration;

use gate::Limits;
use model::{
    PerProbe,
    config::{ContainerSpec, DEFAULT_ENFORCE_AFTER},
    duration::{self, Limit, rough},
};

use super::probe::{ProbePlan, Target, Timing};

/// The most that the API server takes.
const MAX_THRESHOLD: u64 = i32::MAX as u64;

#[derive(Clone, Copy)]
pub(crate) struct Startup {
    /// As the user wrote it.
    pub timing: Timing,
    pub placement: Placement,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    /// It stays with the kubelet. `because` is why it could not move, if a limit asked for that.
    Stays { failure_threshold: u64, because: Option<&'static str> },
    /// It is removed, and lives on as the gate's startup check.
    Moves,
}

/// Fills in the spec's limits. The result is `None` if there is no startupProbe.
pub(crate) fn plan(
    probes: &PerProbe<Option<ProbePlan>>,
    spec: &mut ContainerSpec,
) -> Option<Startup> {
    if !spec.has_limit() {
        let budget = [&probes.startup, &probes.liveness]
            .into_iter()
            .flatten()
            .map(|it| it.timing.budget())
            .sum();
        spec.enforce_after = limit(DEFAULT_ENFORCE_AFTER.max(budget));
    }
    let ProbePlan { target, timing, .. } = probes.startup.as_ref()?;
    let redirected =
        PerProbe::from_fn(|probe| probes[probe].as_ref().is_some_and(|it| it.style.is_some()));
    let limits = spec.limits();
    let needs_liveness = limits.startup_deadline.is_some() || limits.stall_timeout.is_some();
    let is_late = limits.startup_deadline.is_some_and(|limit| limit.as_secs() <= timing.delay);
    let placement =
        match obstacle(target, redirected).or(is_late.then_some("it begins after the deadline")) {
            None if needs_liveness => Placement::Moves,
            because => Placement::Stays {
                failure_threshold: if redirected.startup {
                    timing.threshold.max(threshold_to_reach(spec, timing))
                } else {
                    timing.threshold
                },
                because: if needs_liveness { because } else { None },
            },
        };
    // Once the probe has moved, or a pause has passed it, nothing else keeps liveness away from a
    // boot that the user allowed this long.
    if redirected.startup && redirected.readiness {
        for given in [&mut spec.enforce_after, &mut spec.enforce_if_idle] {
            if let Some(Limit::After(span)) = *given {
                *given = limit(span.max(timing.longest_budget()));
            }
        }
    }
    Some(Startup { timing: *timing, placement })
}

fn limit(span: Duration) -> Option<Limit> {
    Some(Limit::After(span.min(duration::MAX)))
}

/// Why the probe can't move into the gate.
fn obstacle(target: &Target, redirected: PerProbe<bool>) -> Option<&'static str> {
    Some(match target {
        _ if !redirected.startup => "it does not point at the sidecar",
        Target::Command(_) => "it is a command",
        _ if !redirected.readiness => "no readiness probe of ours would hold traffic back",
        _ if !redirected.liveness => "no liveness probe points at the sidecar",
        _ => return None,
    })
}

/// The attempts that last until the first limit that is a plain span of time.
fn threshold_to_reach(spec: &ContainerSpec, timing: &Timing) -> u64 {
    let end = match (spec.enforce_after, spec.limits().startup_deadline) {
        (Some(Limit::After(after)), Some(deadline)) => after.min(deadline),
        (Some(Limit::After(end)), None) | (_, Some(end)) => end,
        (Some(Limit::Never), None) => return MAX_THRESHOLD,
        (None, None) => DEFAULT_ENFORCE_AFTER,
    };
    end.as_secs().saturating_sub(timing.delay).div_ceil(timing.period)
}

impl Startup {
    /// What the user is told.
    pub(crate) fn describe(&self, limits: Limits) -> String {
        let was = rough(self.timing.budget());
        let Placement::Stays { failure_threshold, because } = self.placement else {
            return format!(
                "its startupProbe, with a budget of {was}, became the sidecar's startup check"
            );
        };
        let budget = Timing { threshold: failure_threshold, ..self.timing }.budget();
        let mut fact = match failure_threshold {
            same if same == self.timing.threshold => {
                format!("its startupProbe keeps its budget of {was}")
            }
            MAX_THRESHOLD => format!("its startupProbe's budget of {was} now has no end"),
            _ => format!("its startupProbe's budget is raised from {was} to {}", rough(budget)),
        };
        if limits.enforce_if_idle.is_some() {
            fact += ", and --enforce-if-idle can't act until it has passed";
        }
        if let Some(because) = because {
            fact += &format!("; it has to stay, since {because}");
            if limits.startup_deadline.is_some_and(|deadline| deadline < self.timing.budget()) {
                fact += ", so --startup-deadline can't end a boot before that budget does";
            }
            if limits.stall_timeout.is_some() {
                fact += ", so --stall-timeout can't act until it has passed";
            }
        }
        fact
    }
}
