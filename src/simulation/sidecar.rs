//! Does the work of the real gate's tickets in virtual time, from the config that `inject` wrote.
//! Each check is one attempt of its own: retries and shared checks have their own tests.

use std::time::Duration;

use serde_json::Value;

use super::story::{App, Disturbances, Time};
use crate::{
    api::{
        DEFAULT_PORT,
        duration::{self, millis},
        probe::{PerProbe, Probe},
        report::Status,
    },
    config::{container::Container, file, model::Defaults},
    gate::{
        Basis, Fault, Finding, Findings, Gate, MonotonicMs, OverrideKind, Policy, Request, Step,
        Ticket, Work,
    },
};

/// What a probe in the manifest asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    /// The app itself.
    Native { port: u64 },
    /// The sidecar, by HTTP or gRPC.
    Network,
    /// `readylatch probe`, perhaps around a command that asks this port.
    Exec { timeout: Time, time_for_checks: Time, command: Option<u64> },
}

#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub finding: Finding,
    /// `None` if the gate gave no answer, or was not asked.
    pub decision: Option<(Status, Basis)>,
    pub is_observed: bool,
}

pub struct Sidecar {
    config: Container,
    /// The port and the timeout of each probe's check.
    checks: PerProbe<Option<(u64, Time)>>,
    gate: Gate,
    fault: Option<Fault>,
    disturbances: Disturbances,
    is_down: bool,
    jobs: Vec<Job>,
    answers: PerProbe<Option<Answer>>,
}

struct Job {
    ticket: Ticket,
    findings: Findings,
    done_at: Time,
    caller: Option<Caller>,
}

#[derive(Clone, Copy)]
struct Caller {
    probe: Probe,
    handler: Handler,
    asked_at: Time,
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

fn after<'a>(flag: &str, words: &[&'a str]) -> Option<&'a str> {
    words.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1])
}

impl Handler {
    pub fn read(spec: &Value) -> Self {
        let command = words(&spec["exec"]["command"]);
        let checked = after("check", &command).map(|port| port.parse().unwrap());
        let time = |flag| after(flag, &command).map(|time| millis(duration::parse(time).unwrap()));
        match (time("--timeout"), checked.or(spec["httpGet"]["port"].as_u64())) {
            (Some(timeout), command) => Self::Exec {
                timeout,
                time_for_checks: time("--startup-timeout")
                    .unwrap_or(timeout + time("--hold-timeout").unwrap_or(0)),
                command,
            },
            (None, Some(port)) if port != u64::from(DEFAULT_PORT) => Self::Native { port },
            (None, _) => Self::Network,
        }
    }
}

impl Answer {
    pub fn bare(finding: Finding) -> Self {
        Self { finding, decision: None, is_observed: false }
    }
}

impl Sidecar {
    /// `None` if inject left the pod alone.
    pub fn new(pod: &Value, disturbances: &Disturbances, fault: Option<Fault>) -> Option<Self> {
        let container = &pod["spec"]["initContainers"][0];
        let mut variables = container["env"].as_array()?.iter();
        let text = &variables.find(|env| env["name"] == "READYLATCH_CONFIG_INLINE")?["value"];
        let limit = after("--enforce-after", &words(&container["args"]));
        let settings =
            limit.map(|limit| ("enforce-after".into(), limit.into())).into_iter().collect();
        let defaults = Defaults { settings, ..Defaults::default() };
        let config = file::parse(text.as_str()?, &defaults).unwrap().remove(0);
        let checks = PerProbe::from_fn(|probe| {
            let check = config.checks_for(probe).pop()?.check;
            Some((check.target.address()?.port.into(), millis(check.retry_policy.timeout)))
        });
        Some(Self {
            gate: Gate::new(config.policy(), MonotonicMs(0)).with_fault(fault),
            config,
            checks,
            fault,
            disturbances: disturbances.clone(),
            is_down: false,
            jobs: Vec::new(),
            answers: PerProbe::default(),
        })
    }

    pub fn policy(&self) -> Policy {
        self.config.policy()
    }

    pub fn latched_at(&self) -> Option<Time> {
        self.gate.generation().latched_at.map(|at| at.0)
    }

    /// Work that was begun for the old container goes on, with nobody waiting for it.
    pub fn post_start(&mut self, now: Time) {
        self.gate.reset(None, MonotonicMs(now));
        self.jobs.iter_mut().for_each(|job| job.caller = None);
        self.answers = PerProbe::default();
    }

    pub fn begin(&mut self, probe: Probe, handler: Handler, app: &App, now: Time) {
        if self.is_down && handler == Handler::Network {
            self.answers[probe] = Some(Answer::bare(Finding::Failed));
            return;
        }
        let has_command = matches!(handler, Handler::Exec { command: Some(_), .. });
        let step = self.gate.begin(Request { probe, has_command }, MonotonicMs(now));
        self.take(step, Caller { probe, handler, asked_at: now }, app, now);
        self.finish_jobs(app, now);
    }

    /// With `gives_up`, the kubelet's own timeout has come.
    pub fn answer(&mut self, probe: Probe, gives_up: bool) -> Option<Answer> {
        let answer =
            self.answers[probe].take().or(gives_up.then_some(Answer::bare(Finding::Failed)))?;
        for job in &mut self.jobs {
            job.caller.take_if(|caller| caller.probe == probe);
        }
        Some(answer)
    }

    pub fn advance(&mut self, app: &App, now: Time) {
        let Disturbances { pause, outage, .. } = self.disturbances.clone();
        if pause.contains(&now) && self.gate.pause_at(MonotonicMs(now)).is_none() {
            let left = Duration::from_millis(pause.end - now);
            self.gate.begin_override(OverrideKind::Pause, left, None, MonotonicMs(now));
        }
        if outage.contains(&now) && !self.is_down {
            self.go_down();
        }
        self.is_down = outage.contains(&now);
        self.finish_jobs(app, now);
    }

    /// Only the saved gate is left, and `readylatch probe` goes on with that.
    fn go_down(&mut self) {
        let saved: Gate =
            serde_json::from_value(serde_json::to_value(&self.gate).unwrap()).unwrap();
        self.gate = saved.with_policy(self.config.policy()).with_fault(self.fault);
        self.jobs.retain(|job| match job.caller {
            Some(Caller { probe, handler: Handler::Network, .. }) => {
                self.answers[probe] = Some(Answer::bare(Finding::Failed));
                false
            }
            caller => caller.is_some(),
        });
    }

    fn finish_jobs(&mut self, app: &App, now: Time) {
        while let Some(index) = self.jobs.iter().position(|job| job.done_at <= now) {
            let job = self.jobs.remove(index);
            let step = self.gate.finish(job.ticket, job.findings, MonotonicMs(now));
            if let Some(caller) = job.caller {
                self.take(step, caller, app, now);
            }
        }
        // `readylatch probe` waits for checks only as long as its flags say.
        for index in 0..self.jobs.len() {
            let Job { ticket, caller, .. } = &mut self.jobs[index];
            let is_cut_off = |caller: &mut Caller| {
                matches!(caller.handler, Handler::Exec { time_for_checks, .. } if now >= caller.asked_at + time_for_checks)
                    && ticket.work != Work::Command
            };
            if let Some(caller) = caller.take_if(is_cut_off) {
                let found = match ticket.work {
                    Work::Checks(_) => Findings::Checked(Finding::Failed),
                    _ => Findings::Unknown,
                };
                let step = self.gate.clone().finish_now(*ticket, found, MonotonicMs(now));
                self.take(step, caller, app, now);
            }
        }
    }

    fn take(&mut self, step: Step, caller: Caller, app: &App, now: Time) {
        let decision = match step {
            Step::Run(ticket) => return self.start(ticket, Some(caller), app, now),
            Step::Answer(decision) => decision,
        };
        let finding =
            if decision.status == Status::Fail { Finding::Failed } else { Finding::Passed };
        self.answers[caller.probe] = Some(Answer {
            finding,
            decision: Some((decision.status, decision.basis)),
            is_observed: decision.is_observed,
        });
        for ticket in decision.background.into_iter().flatten() {
            if !self.jobs.iter().any(|job| job.caller.is_none() && job.ticket.work == ticket.work) {
                self.start(ticket, None, app, now);
            }
        }
    }

    fn start(&mut self, ticket: Ticket, caller: Option<Caller>, app: &App, now: Time) {
        let check = match (ticket.work, caller.map(|caller| caller.handler)) {
            (Work::Checks(probe), _) => Some(self.checks[probe].unwrap()),
            (Work::Command, Some(Handler::Exec { timeout, command, .. })) => {
                Some((command.unwrap(), timeout))
            }
            _ => None,
        };
        let (findings, takes) =
            match check.map(|(port, timeout)| (app.ask(port, timeout, now), timeout)) {
                Some((reply, timeout)) if reply.takes == timeout && app.spins => {
                    (Findings::TimedOutWhileBusy, timeout)
                }
                Some((reply, _)) => (Findings::Checked(reply.finding), reply.takes),
                None if ticket.work != Work::Dependencies => {
                    (Findings::Progress(Some(app.progress(now))), 0)
                }
                None if self.disturbances.dependency_outage.contains(&now) => {
                    let timeout = self.config.dependencies[0].check.retry_policy.timeout;
                    (Findings::Checked(Finding::Failed), millis(timeout))
                }
                None => (Findings::Checked(Finding::Passed), 0),
            };
        self.jobs.push(Job { ticket, findings, done_at: now + takes, caller });
    }
}
