//! The rules of `advise`, for one container. There is no I/O here.
//!
//! Nobody reads a second piece of advice after a wrong one. So each rule needs evidence of its own, which
//! has to be about the revision and the probes that the workload has now.

use std::time::Duration;

use model::{
    BootLimit, EndCause, Probe, Symptom,
    duration::{exact, rough},
};
use serde::Serialize;
use strum::IntoStaticStr;

use crate::{
    report::{Boot, LONG_BOOT, Restarts, Stage, Together},
    setup::Setup,
    time,
};

/// Replicas are killed within this time of each other, and the boots after an outage fail for as long.
const BEFORE_OUTAGE: Duration = Duration::from_secs(120);
const AFTER_OUTAGE: Duration = Duration::from_secs(6 * 3600);
/// The kubelet waits for five minutes at most before a restart, and this leaves a minute for the next run.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(360);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Rule {
    KilledWhileStarting,
    SlowBoot,
    NeverPassed,
    FailedTogether,
    Throttled,
    OutOfMemory,
    NeedsTheLatch,
}

pub(crate) struct Case<'a> {
    /// The newest comes first.
    pub endings: Vec<&'a Restarts>,
    pub boots: Vec<&'a Boot>,
    /// As the workload's next pod would have it.
    pub setup: &'a Setup,
    /// The label would put the sidecar in front of it.
    pub can_inject: bool,
    pub replicas: Vec<Replica>,
}

/// The container in one live pod.
pub(crate) struct Replica {
    pub setup: Setup,
    pub has_been_ready: bool,
    /// `None` unless it is Ready.
    pub ready_for: Option<Duration>,
    /// `None` unless it is running, and has not finished its boot.
    pub booting_for: Option<Duration>,
    /// The last word on why this run is not Ready.
    pub failure: Option<Failure>,
}

pub(crate) struct Failure {
    /// Such as `readiness probe`.
    pub what: String,
    pub symptom: Option<Symptom>,
    pub words: String,
}

pub(crate) struct Finding {
    pub rule: Rule,
    pub evidence: String,
    pub change: Change,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Change {
    Inject,
    /// One of our settings, along with the sidecar if it has none.
    Set(String, String),
    /// Its own startupProbe, or else a new one, is to allow this long.
    StartupProbe(Duration),
    ByHand(&'static str),
}

pub(crate) fn apply(case: &Case) -> Vec<Finding> {
    let of_probes = match case.never_passed().or_else(|| case.never_ready()) {
        Some(finding) => vec![Some(finding)],
        None => vec![
            case.failed_together(),
            case.killed_while_starting().or_else(|| case.slow_boot()),
            case.throttled(),
        ],
    };
    of_probes.into_iter().chain([case.out_of_memory()]).flatten().collect()
}

fn count(entries: &[&Restarts]) -> u64 {
    entries.iter().map(|entry| entry.count).fold(0, u64::saturating_add)
}

fn runs(entries: &[&Restarts]) -> String {
    match count(entries) {
        1 => "1 run".into(),
        count => format!("{count} runs"),
    }
}

fn probe_of(entry: &Restarts) -> Probe {
    if entry.cause == EndCause::Startup { Probe::Startup } else { Probe::Liveness }
}

impl Replica {
    /// It has been Ready for longer than a liveness probe that never passes would let it.
    fn is_well(&self) -> bool {
        let budget = self.setup.probes.liveness.map(|it| it.longest_budget()).unwrap_or_default();
        self.ready_for > Some(2 * budget)
    }
}

impl Case<'_> {
    /// An entry of release 0.3.0 has no revision.
    fn is_current(&self, probes: &str, revision: &str) -> bool {
        probes == self.setup.fingerprint && (revision.is_empty() || revision == self.setup.revision)
    }

    fn current(&self, is_wanted: impl Fn(&Restarts) -> bool) -> Vec<&Restarts> {
        let wanted = self.endings.iter().copied().filter(|it| is_wanted(it));
        wanted.filter(|it| self.is_current(&it.facts.probes, &it.facts.revision)).collect()
    }

    fn current_boots(&self) -> impl Iterator<Item = &&Boot> {
        self.finished_boots().filter(|it| self.is_current(&it.probes, &it.revision))
    }

    fn finished_boots(&self) -> impl Iterator<Item = &&Boot> {
        self.boots.iter().filter(|boot| boot.stuck_on.is_none())
    }

    fn current_replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(|it| self.is_current(&it.setup.fingerprint, &it.setup.revision))
    }

    /// Whether liveness has passed in this revision.
    fn has_been_well(&self) -> bool {
        !self.current(|it| it.facts.stage == Some(Stage::Healthy)).is_empty()
            || self.current_replicas().any(Replica::is_well)
    }

    /// Whether a boot of this revision has come to its end. With no probe for that, Ready does not show it.
    fn has_booted(&self) -> bool {
        let is_shown = |it: &Restarts| it.facts.had_booted || it.facts.stage == Some(Stage::Booted);
        self.has_been_well()
            || self.current_boots().next().is_some()
            || !self.current(is_shown).is_empty()
            || self
                .current_replicas()
                .any(|it| it.has_been_ready && it.setup.boot_probe().is_some())
    }

    /// For a revision that has never been well or booted, so any that has is an earlier one.
    fn of_earlier_revisions(&self) -> &'static str {
        let has_passed = self.endings.iter().any(|it| it.facts.stage == Some(Stage::Healthy))
            || self.replicas.iter().any(Replica::is_well)
            || (!self.has_booted()
                && self.finished_boots().any(|it| it.revision != self.setup.revision));
        if has_passed { " An earlier revision passed." } else { "" }
    }

    /// Whatever made liveness kill a run that was well, such as an outage, may hold up the next boots too. That
    /// is over once a boot has finished, or else after some hours, unless the app still answers that it is unwell.
    fn follows_a_failure(&self, [first_at, at]: [Duration; 2], symptom: Option<Symptom>) -> bool {
        self.endings.iter().any(|it| {
            let was_well = it.facts.stage == Some(Stage::Healthy) || it.together.is_some();
            // A run that its node has lost has the code 255.
            let may_be_killed = it.cause == EndCause::Liveness
                || (it.cause == EndCause::Unknown && it.exit_code != Some(255));
            let is_over = self
                .finished_boots()
                .any(|boot| it.at < boot.at && boot.at + BEFORE_OUTAGE < first_at)
                || (first_at > it.at + AFTER_OUTAGE && symptom != Some(Symptom::Unavailable));
            let is_of_this_release =
                it.facts.revision.is_empty() || it.facts.revision == self.setup.revision;
            was_well
                && may_be_killed
                && is_of_this_release
                && at + BEFORE_OUTAGE >= it.first_at
                && !is_over
        })
    }

    fn wrong_check(&self, seen: &str, answer: &str) -> Finding {
        Finding {
            rule: Rule::NeverPassed,
            evidence: format!(
                "{seen}, and has never been seen to pass: {answer}.{}",
                self.of_earlier_revisions()
            ),
            change: Change::ByHand(
                "Unless a boot really looks like that, mend the release, or the path or port that the probe asks.",
            ),
        }
    }

    /// A slow boot is refused too. So either the answer is one that no boot gives, or readiness has shown that
    /// the app was up, or the boot has had the latch for long.
    fn never_passed(&self) -> Option<Finding> {
        let has_had_time =
            self.setup.gate.is_some() && self.setup.boot_allowance() >= Some(LONG_BOOT);
        let has_booted = self.has_booted();
        let wrong = self.current(|it| match (it.facts.stage, it.facts.symptom) {
            (Some(Stage::Booted), Some(symptom)) => {
                symptom == Symptom::Refused || !symptom.fits_a_boot()
            }
            (Some(Stage::Booting), Some(symptom)) => {
                !has_booted && it.facts.limit.is_none() && (has_had_time || !symptom.fits_a_boot())
            }
            _ => false,
        });
        let last = wrong.first().filter(|_| count(&wrong) > 1 && !self.has_been_well())?;
        let seen = format!("Its {} probe killed {}", probe_of(last), runs(&wrong));
        Some(self.wrong_check(&seen, &last.message))
    }

    /// The same for a run that nothing kills. If only the latch spares it, it need not wait for longer than its
    /// own probes would have.
    fn never_ready(&self) -> Option<Finding> {
        let is_gated = self.setup.gate.is_some();
        let own_limit = self.setup.own_allowance().filter(|_| is_gated).unwrap_or(LONG_BOOT);
        let patience = LONG_BOOT
            .max(self.setup.own_allowance().unwrap_or_default())
            .max(self.longest_boot().saturating_mul(2));
        let (waited, failure) = self.current_replicas().find_map(|it| {
            let (waited, failure) = it.booting_for.zip(it.failure.as_ref())?;
            let is_wrong = failure.symptom.is_some_and(|it| !it.fits_a_boot());
            (waited > patience || (is_wrong && waited > own_limit)).then_some((waited, failure))
        })?;
        let seen = format!("Its {} has been failing for {}", failure.what, rough(waited));
        (!self.has_booted()).then(|| self.wrong_check(&seen, &failure.words))
    }

    /// The kubelet goes on counting a probe's failures from one run to the next. So each run that has died in its
    /// boot can get the next one killed long before its time is up.
    fn crashes_explain(&self, kills: &[&Restarts]) -> bool {
        let crashes = self.current(|it| {
            matches!(it.cause, EndCause::Exited | EndCause::OomKilled)
                && matches!(it.facts.stage, None | Some(Stage::Booting))
                && kills.iter().any(|kill| kill.first_at <= it.at + LONGEST_BACK_OFF)
        });
        count(&crashes) >= count(kills)
    }

    fn killed_while_starting(&self) -> Option<Finding> {
        let in_boot = self.current(|it| {
            it.facts.stage == Some(Stage::Booting)
                && matches!(it.cause, EndCause::Liveness | EndCause::Startup)
                && !self.follows_a_failure([it.first_at, it.at], it.facts.symptom)
        });
        // Where the events are lost, there is no symptom. The newest that there is decides.
        let last =
            in_boot.iter().find(|it| it.facts.symptom.is_some() || it.facts.limit.is_some())?;
        if last.facts.symptom.is_some_and(|it| !it.fits_a_boot()) || self.crashes_explain(&in_boot)
        {
            return None;
        }
        let limits = self.setup.gate.map(|gate| gate.limits).unwrap_or_default();
        let allowed = match last.facts.limit {
            // That restart is meant to cure a boot that hangs. It is a fault only if boots do take that long.
            Some(BootLimit::EnforceIfIdle) => {
                limits.enforce_if_idle.filter(|limit| self.longest_boot() > *limit)
            }
            Some(BootLimit::StallTimeout) => limits.stall_timeout,
            Some(BootLimit::StartupDeadline) => limits.startup_deadline,
            None => self.setup.boot_allowance(),
        }?;
        let doubt = match self.has_booted() {
            true => "",
            false => {
                " No run of this revision has been seen to boot, so the release may be broken instead."
            }
        };
        Some(Finding {
            rule: Rule::KilledWhileStarting,
            evidence: format!(
                "Its {} probe killed {} that had not finished booting, at a limit of {}.{doubt}",
                probe_of(last),
                runs(&in_boot),
                rough(allowed)
            ),
            change: match last.facts.limit {
                Some(setting) => self.raised(&setting.to_string(), allowed),
                None => self.more_time_to_boot(allowed),
            },
        })
    }

    /// The next release probably boots as slowly, so any revision with these probes counts.
    fn slow_boot(&self) -> Option<Finding> {
        let slow = self.boots.iter().filter(|it| {
            it.is_slow
                && it.probes == self.setup.fingerprint
                && !self.follows_a_failure([it.at; 2], None)
        });
        let (took, allowed) = (slow.map(|it| it.seconds).max()?, self.setup.boot_allowance()?);
        Some(Finding {
            rule: Rule::SlowBoot,
            evidence: format!(
                "A boot took {} of the {} that its probes allow.",
                rough(Duration::from_secs(took)),
                rough(allowed)
            ),
            change: self.more_time_to_boot(allowed),
        })
    }

    pub(crate) fn needs_the_latch(&self) -> Option<Finding> {
        let (took, allowed) = (self.longest_boot(), self.setup.own_allowance()?);
        let is_noted = |it: &&Boot| it.needs_latch || it.revision.is_empty();
        let is_needed =
            self.setup.gate.is_some() && self.finished_boots().any(is_noted) && took > allowed;
        is_needed.then(|| Finding {
            rule: Rule::NeedsTheLatch,
            evidence: format!(
                "A boot took {}, and its own probes allow {}.",
                rough(took),
                rough(allowed)
            ),
            change: Change::StartupProbe(self.raised_limit(allowed)),
        })
    }

    fn longest_boot(&self) -> Duration {
        Duration::from_secs(
            self.finished_boots().map(|boot| boot.seconds).max().unwrap_or_default(),
        )
    }

    /// We can't know how long a boot that was killed would have taken, so the new limit is generous.
    fn raised_limit(&self, limit: Duration) -> Duration {
        limit.max(self.longest_boot()).saturating_mul(2).max(LONG_BOOT)
    }

    fn raised(&self, setting: &str, limit: Duration) -> Change {
        let minutes = self.raised_limit(limit).as_secs().div_ceil(60);
        Change::Set(setting.into(), exact(Duration::from_secs(minutes.saturating_mul(60))))
    }

    fn more_time_to_boot(&self, allowed: Duration) -> Change {
        let setup = self.setup;
        let gate = if setup.probes.startup.is_some() { setup.gate } else { setup.liveness_gate() };
        match gate.map(|gate| (gate.limits.startup_deadline, gate.limits.enforce_after)) {
            None if self.can_inject && allowed < LONG_BOOT => Change::Inject,
            None => Change::StartupProbe(self.raised_limit(allowed)),
            Some((Some(deadline), other)) if other.is_none_or(|other| deadline <= other) => {
                self.raised("startup-deadline", allowed)
            }
            Some(_) => self.raised("enforce-after", allowed),
        }
    }

    /// `None` if it has that hold, or can't be given one.
    fn with_hold(&self, condition: &str) -> Option<Change> {
        let holds = match self.setup.liveness_gate() {
            Some(gate) if !gate.holds.observe => gate.holds,
            None if self.can_inject && self.setup.probes.liveness.is_some() => Default::default(),
            _ => return None,
        };
        let mut conditions = Vec::from_iter(holds.conditions());
        (!conditions.contains(&condition)).then(|| {
            conditions.push(condition);
            Change::Set("hold-when".into(), conditions.join(","))
        })
    }

    fn failed_together(&self) -> Option<Finding> {
        // A dependency that has been named since may well be the cure.
        let has_dependency = self.setup.gate.is_some_and(|gate| gate.holds.dependency);
        let outages = self
            .endings
            .iter()
            .filter(|it| !has_dependency || it.facts.probes == self.setup.fingerprint);
        let (Together { restarted, replicas }, at) =
            outages.filter_map(|it| Some((it.together?, it.first_at))).max()?;
        Some(Finding {
            rule: Rule::FailedTogether,
            evidence: format!(
                "Liveness restarted {restarted} of its {replicas} replicas within two minutes, around {}.",
                time::timestamp(at)
            ),
            change: self.with_hold("peers")?,
        })
    }

    fn throttled(&self) -> Option<Finding> {
        let limit = self.setup.resources.limits.get("cpu")?;
        let kills = Vec::from_iter(self.endings.iter().copied().filter(|it| {
            it.facts.symptom == Some(Symptom::Throttled)
                && it.facts.stage != Some(Stage::Booting)
                && it.facts.resource_limit.map(u128::from) >= Some(limit.thousandths)
        }));
        kills.first()?;
        Some(Finding {
            rule: Rule::Throttled,
            evidence: format!(
                "Liveness timed out in {} while the app was throttled at its CPU limit of {}m.",
                runs(&kills),
                limit.thousandths
            ),
            change: self.with_hold("busy")?,
        })
    }

    fn out_of_memory(&self) -> Option<Finding> {
        let limit = self.setup.memory_limit.as_ref().map(|it| it.thousandths);
        let kills = Vec::from_iter(self.endings.iter().copied().filter(|it| {
            let then = it.facts.resource_limit.map(u128::from);
            it.cause == EndCause::OomKilled && then.is_some() == limit.is_some() && then >= limit
        }));
        let met = kills.first()?.facts.resource_limit.map(|it| it.div_ceil(1000 << 20));
        let is_its_own = self.setup.resources.limits.get("memory") == self.setup.memory_limit;
        let place = match met {
            Some(mib) if is_its_own => format!("at its memory limit of {mib}Mi"),
            Some(mib) => format!("at its pod's memory limit of {mib}Mi"),
            None => "with no memory limit, so its node ran short".into(),
        };
        Some(Finding {
            rule: Rule::OutOfMemory,
            evidence: format!("It was OOMKilled in {}, {place}.", runs(&kills)),
            change: Change::ByHand(
                "Find out how much it needs, or whether it leaks. No probe setting will help.",
            ),
        })
    }
}

/// tests/stories has a story for each rule. These cases would take a node too long.
#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Its liveness probe allows 30 s. With `flags`, it has the sidecar.
    fn setup(flags: Option<&str>, fields: Value) -> Setup {
        let limits = json!({"cpu": "150m", "memory": "64Mi"});
        let mut app = json!({"name": "app", "livenessProbe": {}, "readinessProbe": {}, "resources": {"limits": limits}});
        json_patch::merge(&mut app, &fields);
        let sidecar =
            flags.map(|it| json!({"name": "readylatch", "args": Vec::from_iter(it.split(' '))}));
        Setup::read(
            &json!({"spec": {"containers": [app], "initContainers": Vec::from_iter(sidecar)}}),
            "app",
        )
    }

    fn injected(flags: &str) -> Setup {
        setup(Some(flags), json!({}))
    }

    /// Three kills by liveness, under the probes of `then`.
    fn kills(then: &Setup, fields: Value) -> Restarts {
        let (at, facts) = ("2030-01-01T00:00:00Z", json!({"probes": then.fingerprint}));
        let mut entry = json!({"container": "app", "firstAt": at, "at": at, "count": 3, "cause": "liveness", "message": "", "facts": facts});
        json_patch::merge(&mut entry, &fields);
        serde_json::from_value(entry).unwrap()
    }

    fn found(setup: &Setup, entry: &Restarts) -> Vec<(Rule, Change)> {
        let (endings, can_inject) = (vec![entry], setup.gate.is_none());
        let case = Case { endings, boots: Vec::new(), setup, can_inject, replicas: Vec::new() };
        apply(&case).into_iter().map(|it| (it.rule, it.change)).collect()
    }

    #[test]
    fn each_rule_gives_its_change_until_the_workload_has_it() {
        use Rule::*;
        let set = |name: &str, value: &str| Some(Change::Set(name.into(), value.into()));
        let native = |fields| setup(None, fields);
        let limits = |limits| json!({"resources": {"limits": limits}});
        let refused = json!({"facts": {"stage": "booting", "symptom": "refused"}});
        let deadline = json!({"facts": {"stage": "booting", "limit": "startup-deadline"}});
        let together = json!({"together": {"restarted": 2, "replicas": 3}});
        let throttled =
            json!({"facts": {"stage": "healthy", "symptom": "throttled", "resourceLimit": 150}});
        let oom = json!({"cause": "oom_killed", "facts": {"resourceLimit": 64_000_u64 << 20}});
        let mut of_release = refused.clone();
        of_release["facts"]["revision"] = native(json!({})).revision.into();
        for (then, entry, rule, change, changed) in [
            (native(json!({})), &refused, KilledWhileStarting, Some(Change::Inject), injected("")),
            (
                native(json!({})),
                &of_release,
                KilledWhileStarting,
                None,
                native(json!({"image": "b"})),
            ),
            (injected(""), &refused, NeverPassed, None, injected("--enforce-after 1h")),
            (
                injected("--startup-deadline 1h"),
                &deadline,
                KilledWhileStarting,
                set("startup-deadline", "2h"),
                injected("--startup-deadline 2h"),
            ),
            (
                injected("--hold-when busy"),
                &together,
                FailedTogether,
                set("hold-when", "busy,peers"),
                injected("--depends-on tcp://db:1"),
            ),
            (
                native(json!({})),
                &together,
                FailedTogether,
                set("hold-when", "peers"),
                injected("--hold-when peers"),
            ),
            (
                injected(""),
                &throttled,
                Throttled,
                set("hold-when", "busy"),
                injected("--hold-when busy"),
            ),
            (injected(""), &throttled, Throttled, None, setup(Some(""), limits(json!({"cpu": 1})))),
            (native(json!({})), &oom, OutOfMemory, None, native(limits(json!({"memory": "65Mi"})))),
        ] {
            let entry = kills(&then, entry.clone());
            let [(given, how)] = &found(&then, &entry)[..] else { panic!("{entry:?}") };
            assert_eq!((*given, how), (rule, change.as_ref().unwrap_or(how)));
            assert_eq!(found(&changed, &entry), [], "{rule:?}");
        }
    }

    #[test]
    fn boots_that_fail_after_a_hang_or_in_a_long_outage_are_not_slow_but_those_after_a_reboot_are()
    {
        let setup = setup(None, json!({}));
        for (first, hour, symptom, is_advised) in [
            (json!({}), 1, "refused", false),
            (json!({}), 8, "refused", true),
            (json!({}), 8, "unavailable", false),
            (json!({"cause": "unknown", "exitCode": 255}), 1, "refused", true),
        ] {
            let mut first = kills(&setup, first);
            first.facts.stage = Some(Stage::Healthy);
            let at = format!("2030-01-01T0{hour}:00:00Z");
            let later = kills(
                &setup,
                json!({"firstAt": at, "at": at, "facts": {"stage": "booting", "symptom": symptom}}),
            );
            let (endings, boots, replicas) = (vec![&later, &first], Vec::new(), Vec::new());
            let case = Case { endings, boots, setup: &setup, can_inject: true, replicas };
            assert_eq!(case.killed_while_starting().is_some(), is_advised, "{hour} {symptom}");
        }
    }

    #[test]
    fn a_limit_that_has_ended_an_idle_boot_has_done_its_job() {
        let idle = injected("--enforce-if-idle 2m");
        let entry =
            kills(&idle, json!({"facts": {"stage": "booting", "limit": "enforce-if-idle"}}));
        assert_eq!(found(&idle, &entry), []);
    }
}
