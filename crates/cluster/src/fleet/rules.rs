//! The rules of `advise`, for one container. There is no I/O here.
//!
//! A false alarm costs more than a missed one. So each rule needs evidence of its own, and restarts that
//! one rule explains are not given to the next.

use std::time::Duration;

use inject::view::probe_field;
use model::{
    BootLimit, EndCause, Probe, Symptom,
    duration::{exact, rough},
};
use serde::Serialize;
use strum::IntoStaticStr;

use crate::{
    report::{Boot, LONG_BOOT, Restarts, Stage, Together},
    setup::Setup,
    time::{self, UnixTime},
};

const RUNS_FOR_NEVER_PASSED: u64 = 3;
/// Replicas are killed within this time of each other, and the boots after an outage fail for as long.
const BEFORE_OUTAGE: Duration = Duration::from_secs(120);
const AFTER_OUTAGE: Duration = Duration::from_secs(6 * 3600);
/// It works in any image with a shell, and shows where in the kernel each thread waits.
const WHERE_THREADS_WAIT: &str = r#"["sh","-c","grep -H . /proc/[0-9]*/task/*/wchan"]"#;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Rule {
    KilledWhileStarting,
    SlowBoot,
    NeverPassed,
    FailedTogether,
    Throttled,
    Hung,
    OutOfMemory,
}

pub(crate) struct Case<'a> {
    /// The newest comes first.
    pub restarts: Vec<&'a Restarts>,
    pub boots: Vec<&'a Boot>,
    /// As it is now.
    pub setup: &'a Setup,
    /// The label would give it the sidecar.
    pub can_inject: bool,
    /// The longest that a pod with these probes has now been Ready. `None` if none is.
    pub ready_for: Option<Duration>,
    /// A pod with these probes is Ready, or has been.
    pub has_been_ready: bool,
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
    /// A field of one of its own probes.
    Probe(Probe, &'static str, u64),
    MemoryLimit(String),
    ByHand(String),
}

pub(crate) fn apply(case: &Case) -> Vec<Finding> {
    let of_probes = match case.never_passed().or_else(|| case.never_ready()) {
        Some(finding) => vec![Some(finding)],
        None => vec![
            case.failed_together(),
            case.killed_while_starting().or_else(|| case.slow_boot()),
            case.throttled(),
            case.hung(),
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

/// `None` if it has failed in too few runs.
fn wrong_check(probe: Probe, symptom: Symptom, runs: u64) -> Option<Finding> {
    let (what, part) = match symptom {
        Symptom::NotFound => ("got a 404", "path"),
        _ => ("was refused", "port"),
    };
    let field = probe_field(probe);
    (runs >= RUNS_FOR_NEVER_PASSED).then(|| Finding {
        rule: Rule::NeverPassed,
        evidence: format!(
            "Its {probe} check {what} in {runs} runs, and has never been seen to pass."
        ),
        change: Change::ByHand(format!(
            "Correct the {part} of its {field}; no other probe setting will help."
        )),
    })
}

impl Case<'_> {
    fn select(&self, is_wanted: impl Fn(&Restarts) -> bool) -> Vec<&Restarts> {
        self.restarts.iter().copied().filter(|entry| is_wanted(entry)).collect()
    }

    fn has_these_probes(&self, entry: &Restarts) -> bool {
        entry.facts.probes == self.setup.fingerprint
    }

    fn is_part_of_outage(&self, first_at: UnixTime, at: UnixTime) -> bool {
        let mut outages = self.restarts.iter().filter(|it| it.together.is_some());
        outages.any(|it| at + BEFORE_OUTAGE >= it.first_at && first_at <= it.at + AFTER_OUTAGE)
    }

    /// Whatever made liveness kill a healthy run, such as an outage, may hold up the next boots too.
    fn follows_a_failure(&self, pod: Option<&String>, at: UnixTime) -> bool {
        let of_pod = self.restarts.iter().filter(|it| it.pod.as_ref() == pod);
        let mut failures = of_pod.filter(|it| it.facts.stage == Some(Stage::Healthy));
        failures.any(|it| (it.first_at..=it.at + AFTER_OUTAGE).contains(&at))
    }

    /// A slow boot is refused too, and some servers answer 404 until the app is deployed. So something
    /// has to show that the app was up, or at least that it has never got anywhere.
    fn never_passed(&self) -> Option<Finding> {
        let (setup, kills) = (self.setup, self.select(|it| self.has_these_probes(it)));
        let wrong = self.select(|it| {
            self.has_these_probes(it)
                && matches!(it.facts.symptom, Some(Symptom::Refused | Symptom::NotFound))
        });
        let (last, probe) = wrong.first().map(|it| (it, probe_of(it)))?;
        // A pass is inferred from how long a run lasted, and a busy kubelet is late with a kill now and then.
        let healthy =
            self.select(|it| self.has_these_probes(it) && it.facts.stage == Some(Stage::Healthy));
        let has_passed = healthy.iter().any(|it| !wrong.contains(it))
            || count(&healthy) >= count(&wrong).div_ceil(2)
            || self.ready_for > Some(2 * setup.probes[probe]?.longest_budget());
        let was_up = wrong.iter().any(|it| it.facts.stage == Some(Stage::Booted));
        let has_booted = self.finished_boots().any(|it| it.probes == setup.fingerprint)
            || kills.iter().any(|it| it.facts.had_booted)
            || (self.ready_for.is_some() && setup.boot_probe().is_some());
        let symptom = last.facts.symptom?;
        let is_no_slow_boot = symptom == Symptom::NotFound
            || setup.asks_undeclared_port[probe]
            || setup.boot_allowance().is_none_or(|allowed| allowed >= LONG_BOOT);
        let is_wrong = !has_passed && (was_up || is_no_slow_boot && !has_booted);
        if is_wrong { wrong_check(probe, symptom, count(&wrong)) } else { None }
    }

    /// The same for a readiness check, which restarts nothing.
    fn never_ready(&self) -> Option<Finding> {
        let setup = self.setup;
        let boots = self.boots.iter().filter(|it| it.probes == setup.fingerprint);
        let symptoms = Vec::from_iter(boots.clone().filter_map(|it| it.stuck_on));
        // A boot ends when readiness passes, unless there is a startup probe.
        let has_passed = self.has_been_ready
            || (setup.probes.startup.is_none() && boots.count() > symptoms.len());
        if has_passed {
            return None;
        }
        wrong_check(Probe::Readiness, *symptoms.first()?, symptoms.len() as u64)
    }

    fn killed_while_starting(&self) -> Option<Finding> {
        let killed = self.select(|it| {
            self.has_these_probes(it)
                && it.facts.stage == Some(Stage::Booting)
                && !self.is_part_of_outage(it.first_at, it.at)
                && !self.follows_a_failure(it.pod.as_ref(), it.first_at)
        });
        let last = killed.first()?;
        let (probe, limit) = (probe_of(last), last.facts.limit);
        let limits = self.setup.gate.map(|gate| gate.limits).unwrap_or_default();
        let allowed = match limit {
            // That restart is meant to cure a boot that hangs. It is a fault only if boots do take that long.
            Some(BootLimit::EnforceIfIdle) => {
                limits.enforce_if_idle.filter(|limit| self.longest_boot() > *limit)
            }
            Some(BootLimit::StallTimeout) => limits.stall_timeout,
            Some(BootLimit::StartupDeadline) => limits.startup_deadline,
            None => self.setup.boot_allowance(),
        }?;
        Some(Finding {
            rule: Rule::KilledWhileStarting,
            evidence: format!(
                "Its {probe} probe killed {} that had not finished booting, at a limit of {}.",
                runs(&killed),
                rough(allowed)
            ),
            change: match limit {
                Some(setting) => self.raised(&setting.to_string(), allowed),
                None => self.more_time_to_boot()?,
            },
        })
    }

    fn slow_boot(&self) -> Option<Finding> {
        let slow = self.boots.iter().filter(|it| {
            it.is_slow
                && it.probes == self.setup.fingerprint
                && !self.is_part_of_outage(it.at, it.at)
                && !self.follows_a_failure(Some(&it.pod), it.at)
        });
        let (took, allowed) = (slow.map(|it| it.seconds).max()?, self.setup.boot_allowance()?);
        Some(Finding {
            rule: Rule::SlowBoot,
            evidence: format!(
                "A boot took {} of the {} that its probes allow.",
                rough(Duration::from_secs(took)),
                rough(allowed)
            ),
            change: self.more_time_to_boot()?,
        })
    }

    fn finished_boots(&self) -> impl Iterator<Item = &&Boot> {
        self.boots.iter().filter(|boot| boot.stuck_on.is_none())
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

    fn more_time_to_boot(&self) -> Option<Change> {
        let (setup, allowed) = (self.setup, self.setup.boot_allowance()?);
        let gate = if setup.probes.startup.is_some() { setup.gate } else { setup.liveness_gate() };
        Some(match (gate.map(|gate| gate.limits), setup.probes.startup) {
            _ if self.can_inject && allowed < LONG_BOOT => Change::Inject,
            (Some(limits), _)
                if limits
                    .startup_deadline
                    .is_some_and(|it| limits.enforce_after.is_none_or(|other| it <= other)) =>
            {
                self.raised("startup-deadline", allowed)
            }
            (Some(_), _) => self.raised("enforce-after", allowed),
            (None, Some(startup)) => Change::Probe(
                Probe::Startup,
                "failureThreshold",
                self.raised_limit(allowed).as_secs().div_ceil(startup.period),
            ),
            (None, None) => Change::Probe(
                Probe::Liveness,
                "initialDelaySeconds",
                self.raised_limit(allowed).as_secs(),
            ),
        })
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
        let outages = self.select(|it| !has_dependency || self.has_these_probes(it));
        let (Together { restarted, replicas }, at) =
            outages.iter().filter_map(|it| Some((it.together?, it.first_at))).max()?;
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
        let kills = self.select(|it| {
            it.facts.symptom == Some(Symptom::Throttled)
                && it.facts.stage != Some(Stage::Booting)
                && it.facts.resource_limit.map(u128::from) >= Some(limit.thousandths)
        });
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

    fn hung(&self) -> Option<Finding> {
        let kills = self.select(|it| {
            it.facts.symptom == Some(Symptom::Hung)
                && it.facts.stage != Some(Stage::Booting)
                && !self.is_part_of_outage(it.first_at, it.at)
        });
        (!kills.is_empty() && self.setup.liveness_gate().is_some() && !self.setup.has_on_kill).then(|| Finding {
            rule: Rule::Hung,
            evidence: format!("Liveness timed out in {} while the app used no CPU, and no dump shows what it waited for.", runs(&kills)),
            change: Change::Set("on-kill".into(), WHERE_THREADS_WAIT.into()),
        })
    }

    fn out_of_memory(&self) -> Option<Finding> {
        let limit = self.setup.resources.limits.get("memory").map(|it| it.thousandths);
        let kills = self.select(|it| {
            let then = it.facts.resource_limit.map(u128::from);
            it.cause == EndCause::OomKilled && then.is_some() == limit.is_some() && then >= limit
        });
        kills.first()?;
        let (place, change) = match limit.map(|thousandths| thousandths.div_ceil(1000 << 20)) {
            Some(mib) => (
                format!("at its memory limit of {mib}Mi"),
                Change::MemoryLimit(format!("{}Mi", 2 * mib)),
            ),
            None => {
                let what = "Raise its memory request to what it uses; no probe setting will help.";
                ("with no memory limit of its own".into(), Change::ByHand(what.into()))
            }
        };
        let evidence = format!("It was OOMKilled in {}, {place}.", runs(&kills));
        Some(Finding { rule: Rule::OutOfMemory, evidence, change })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Its liveness probe allows 30 s. With `flags`, it has the sidecar.
    fn setup(flags: Option<&str>, fields: Value) -> Setup {
        let limits = json!({"cpu": "150m", "memory": "64Mi"});
        let mut app = json!({"name": "app", "livenessProbe": {}, "readinessProbe": {}, "resources": {"limits": limits}});
        json_patch::merge(&mut app, &fields);
        let sidecar = flags
            .map(|flags| json!({"name": "readylatch", "args": Vec::from_iter(flags.split(' '))}));
        Setup::read(
            &json!({"spec": {"containers": [app], "initContainers": Vec::from_iter(sidecar)}}),
            "app",
        )
    }

    fn native() -> Setup {
        setup(None, json!({}))
    }

    fn injected(flags: &str) -> Setup {
        setup(Some(flags), json!({}))
    }

    /// Three kills by liveness, under the probes of `then`.
    fn kills(then: &Setup, facts: Value, fields: Value) -> Restarts {
        let at = "2030-01-01T00:00:00Z";
        let mut entry = json!({"container": "app", "firstAt": at, "at": at, "count": 3, "cause": "liveness", "message": "", "facts": facts});
        json_patch::merge(&mut entry, &fields);
        entry["facts"]["probes"] = then.fingerprint.clone().into();
        serde_json::from_value(entry).unwrap()
    }

    fn slow_boot(then: &Setup) -> Boot {
        let (pod, container, at, stuck_on) = Default::default();
        let probes = then.fingerprint.clone();
        Boot { pod, container, at, seconds: 25, is_slow: true, stuck_on, probes }
    }

    fn case<'a>(setup: &'a Setup, restarts: &'a [Restarts]) -> Case<'a> {
        let restarts = restarts.iter().collect();
        Case {
            restarts,
            boots: Vec::new(),
            setup,
            can_inject: setup.gate.is_none(),
            ready_for: None,
            has_been_ready: false,
        }
    }

    fn found(case: &Case) -> Vec<(Rule, Change)> {
        apply(case).into_iter().map(|it| (it.rule, it.change)).collect()
    }

    fn set(name: &str, value: &str) -> Change {
        Change::Set(name.into(), value.into())
    }

    #[test]
    fn each_rule_gives_its_change_until_the_workload_has_it() {
        use Rule::*;
        let (booting, none) = (|| json!({"stage": "booting", "symptom": "refused"}), || json!({}));
        let together = json!({"together": {"restarted": 2, "replicas": 3}});
        let throttled = json!({"stage": "healthy", "symptom": "throttled", "resourceLimit": 150});
        let hook = json!({"lifecycle": {"preStop": {"exec": {"command": ["/readylatch/readylatch", "prestop"]}}}});
        let limits = |limits| json!({"resources": {"limits": limits}});
        let wrong_path = "Correct the path of its livenessProbe; no other probe setting will help.";
        for (then, facts, fields, rule, change, changed) in [
            (native(), booting(), none(), KilledWhileStarting, Change::Inject, injected("")),
            (
                injected("--enforce-after 1m"),
                booting(),
                none(),
                KilledWhileStarting,
                set("enforce-after", "10m"),
                injected("--enforce-after 10m"),
            ),
            (
                injected("--startup-deadline 1h"),
                json!({"stage": "booting", "limit": "startup-deadline"}),
                none(),
                KilledWhileStarting,
                set("startup-deadline", "2h"),
                injected("--startup-deadline 2h"),
            ),
            (
                native(),
                json!({"stage": "booted", "symptom": "not_found"}),
                none(),
                NeverPassed,
                Change::ByHand(wrong_path.into()),
                setup(None, json!({"livenessProbe": {"httpGet": {"path": "/"}}})),
            ),
            (
                injected("--hold-when busy"),
                json!({"symptom": "hung"}),
                together.clone(),
                FailedTogether,
                set("hold-when", "busy,peers"),
                injected("--depends-on tcp://db:1"),
            ),
            (
                native(),
                none(),
                together,
                FailedTogether,
                set("hold-when", "peers"),
                injected("--hold-when peers"),
            ),
            (
                injected(""),
                throttled.clone(),
                none(),
                Throttled,
                set("hold-when", "busy"),
                injected("--hold-when busy"),
            ),
            (
                injected(""),
                throttled,
                none(),
                Throttled,
                set("hold-when", "busy"),
                setup(Some(""), limits(json!({"cpu": 1}))),
            ),
            (
                injected(""),
                json!({"symptom": "hung"}),
                none(),
                Hung,
                set("on-kill", WHERE_THREADS_WAIT),
                setup(Some(""), hook),
            ),
            (
                native(),
                json!({"resourceLimit": 64_000_u64 << 20}),
                json!({"cause": "oom_killed"}),
                OutOfMemory,
                Change::MemoryLimit("128Mi".into()),
                setup(None, limits(json!({"memory": "65Mi"}))),
            ),
        ] {
            let restarts = [kills(&then, facts, fields)];
            assert_eq!(found(&case(&then, &restarts)), [(rule, change)]);
            assert_eq!(found(&case(&changed, &restarts)), [], "{rule:?}");
        }
    }

    #[test]
    fn what_looks_like_a_fault_of_the_probes_but_is_none_gets_no_such_advice() {
        let (native, idle) = (native(), injected("--enforce-if-idle 2m"));
        let of = |facts| kills(&native, facts, json!({}));
        let not_found = |stage| of(json!({"stage": stage, "symptom": "not_found"}));
        let outage = kills(
            &native,
            json!({"stage": "healthy"}),
            json!({"together": {"restarted": 3, "replicas": 3}}),
        );
        for (setup, restarts, rules) in [
            (&native, vec![of(json!({"stage": "healthy"}))], &[][..]),
            (&native, vec![kills(&native, json!({}), json!({"cause": "exited"}))], &[]),
            (&native, vec![Restarts { count: 2, ..not_found("booted") }], &[]),
            (&native, vec![not_found("booted"), not_found("healthy")], &[]),
            (
                &native,
                vec![not_found("booted"), Restarts { count: 1, ..not_found("healthy") }],
                &[Rule::NeverPassed],
            ),
            (&native, vec![not_found("booted"), of(json!({"stage": "healthy"}))], &[]),
            (
                &native,
                vec![of(json!({"stage": "booting", "symptom": "not_found", "hadBooted": true}))],
                &[Rule::KilledWhileStarting],
            ),
            (&native, vec![of(json!({"stage": "booting"})), of(json!({"stage": "healthy"}))], &[]),
            (&native, vec![of(json!({"stage": "booting"})), outage], &[Rule::FailedTogether]),
            (
                &idle,
                vec![kills(
                    &idle,
                    json!({"stage": "booting", "limit": "enforce-if-idle"}),
                    json!({}),
                )],
                &[],
            ),
        ] {
            assert_eq!(
                Vec::from_iter(apply(&case(setup, &restarts)).iter().map(|it| it.rule)),
                rules,
                "{restarts:?}"
            );
        }
        let (restarts, ready_for) = ([not_found("booted")], Some(Duration::from_secs(90)));
        assert_eq!(found(&Case { ready_for, ..case(&native, &restarts) }), [], "it passes now");
        let restarts = [kills(&native, json!({"stage": "healthy"}), json!({"pod": "a"}))];
        for (pod, advice) in [("a", 0), ("b", 1)] {
            let boot = Boot { pod: pod.into(), at: restarts[0].at, ..slow_boot(&native) };
            assert_eq!(
                found(&Case { boots: vec![&boot], ..case(&native, &restarts) }).len(),
                advice
            );
        }
    }

    #[test]
    fn a_readiness_check_is_wrong_if_three_boots_are_stuck_on_it_and_none_has_ended() {
        let (native, mended) = (native(), setup(None, json!({"readinessProbe": {"httpGet": {}}})));
        let quick = Boot { is_slow: false, ..slow_boot(&native) };
        let stuck = Boot { stuck_on: Some(Symptom::NotFound), ..quick.clone() };
        let three = || Case { boots: vec![&stuck; 3], ..case(&native, &[]) };
        let change = "Correct the path of its readinessProbe; no other probe setting will help.";
        assert_eq!(found(&three()), [(Rule::NeverPassed, Change::ByHand(change.into()))]);
        for case in [
            Case { boots: vec![&stuck; 2], ..three() },
            Case { boots: vec![&stuck, &stuck, &stuck, &quick], ..three() },
            Case { has_been_ready: true, ..three() },
            Case { setup: &mended, ..three() },
        ] {
            assert_eq!(found(&case), []);
        }
    }

    #[test]
    fn a_slow_boot_that_cannot_have_the_sidecar_gets_a_change_to_its_own_probe() {
        for (fields, change) in [
            (json!({}), Change::Probe(Probe::Liveness, "initialDelaySeconds", 600)),
            (
                json!({"startupProbe": {"periodSeconds": 5}}),
                Change::Probe(Probe::Startup, "failureThreshold", 120),
            ),
        ] {
            let setup = setup(None, fields);
            let boot = slow_boot(&setup);
            assert_eq!(
                found(&Case { boots: vec![&boot], can_inject: false, ..case(&setup, &[]) }),
                [(Rule::SlowBoot, change)]
            );
        }
    }
}
