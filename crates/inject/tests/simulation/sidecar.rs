//! Does the work of the real gate's tickets in virtual time, from the config that `inject` wrote.
//! Each check is one attempt of its own: retries and shared checks have their own tests.

use std::time::Duration;

use gate::{OverrideKind, Policy, Request, Rule, Step, Ticket, Work, WorkResult};
use model::{
    DEFAULT_PORT, MonotonicMs, PerProbe, Probe, Status,
    config::{Container, Defaults, Target, file, timeouts::HOLD_CHECK},
    duration::{self, millis},
};
use serde_json::Value;

use super::story::{App, Disturbances, Time};
use crate::fault::{Fault, FaultyGate};

/// What a probe in the manifest asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handler {
    /// The app itself.
    Native { port: u64 },
    /// The sidecar, by HTTP or gRPC.
    Network,
    /// `readylatch probe`, perhaps around a command that asks this port.
    Exec { timeout: Time, time_for_checks: Time, command: Option<u64> },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Answer {
    pub finding: WorkResult,
    /// `None` if the gate gave no answer, or was not asked.
    pub decision: Option<(Status, Rule)>,
    pub is_observed: bool,
}

pub(crate) struct Sidecar {
    config: Container,
    checks: PerProbe<Option<Check>>,
    gate: FaultyGate,
    disturbances: Disturbances,
    is_down: bool,
    /// When the app's activity was last looked at.
    looked_at: Time,
    /// The gate has failed liveness in this run while the boot was idle.
    pub has_failed_as_idle: bool,
    jobs: Vec<Job>,
    answers: PerProbe<Option<Answer>>,
}

#[derive(Clone, Copy)]
struct Check {
    port: u64,
    timeout: Time,
    /// The resident runs it.
    is_command: bool,
}

struct Job {
    ticket: Ticket,
    findings: WorkResult,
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
    pub(crate) fn read(spec: &Value) -> Self {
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
    pub(crate) fn bare(finding: WorkResult) -> Self {
        Self { finding, decision: None, is_observed: false }
    }
}

impl Sidecar {
    /// `None` if inject left the pod alone.
    pub(crate) fn new(
        pod: &Value,
        disturbances: &Disturbances,
        fault: Option<Fault>,
    ) -> Option<Self> {
        let container = &pod["spec"]["initContainers"][0];
        let mut variables = container["env"].as_array()?.iter();
        let text = &variables.find(|env| env["name"] == "READYLATCH_CONFIG_INLINE")?["value"];
        let config = file::parse(text.as_str()?, &Defaults::default()).unwrap().remove(0);
        let checks = PerProbe::from_fn(|probe| {
            let check = config.checks_for(probe).pop()?.check;
            let (port, is_command) = match &check.target {
                Target::Exec(words) => (words[1].0.parse().unwrap(), true),
                target => (target.address()?.port.into(), false),
            };
            Some(Check { port, timeout: millis(check.retry_policy.timeout), is_command })
        });
        Some(Self {
            gate: FaultyGate::new(config.policy(), fault),
            config,
            checks,
            disturbances: disturbances.clone(),
            is_down: false,
            looked_at: 0,
            has_failed_as_idle: false,
            jobs: Vec::new(),
            answers: PerProbe::default(),
        })
    }

    pub(crate) fn policy(&self) -> Policy {
        self.config.policy()
    }

    pub(crate) fn latched_at(&self) -> Option<Time> {
        self.gate.run().latched_at.map(|at| at.0)
    }

    /// Work that was begun for the old container goes on, with nobody waiting for it.
    pub(crate) fn post_start(&mut self, now: Time) {
        self.gate.reset(None, MonotonicMs(now));
        self.jobs.iter_mut().for_each(|job| job.caller = None);
        (self.answers, self.has_failed_as_idle) = Default::default();
    }

    pub(crate) fn begin(&mut self, probe: Probe, handler: Handler, app: &App, now: Time) {
        if handler == Handler::Network && !self.is_port_served(app, now) {
            self.answers[probe] = Some(Answer::bare(WorkResult::Failed));
            return;
        }
        let has_command = matches!(handler, Handler::Exec { command: Some(_), .. });
        let request = if has_command { Request::by_command } else { Request::by_checks };
        let step = self.gate.begin(request(probe), MonotonicMs(now));
        self.take(step, Caller { probe, handler, asked_at: now }, app, now);
        self.finish_jobs(app, now);
    }

    /// The sidecar is up when the pod starts, so a resident has always joined it once.
    fn is_port_served(&self, app: &App, now: Time) -> bool {
        !self.is_down || (self.config.standby && app.has_resident(now))
    }

    /// With `gives_up`, the kubelet's own timeout has come.
    pub(crate) fn answer(&mut self, probe: Probe, gives_up: bool) -> Option<Answer> {
        let answer =
            self.answers[probe].take().or(gives_up.then_some(Answer::bare(WorkResult::Failed)))?;
        for job in &mut self.jobs {
            job.caller.take_if(|caller| caller.probe == probe);
        }
        Some(answer)
    }

    pub(crate) fn advance(&mut self, app: &App, now: Time) {
        let Disturbances { pause, outage, .. } = self.disturbances.clone();
        if pause.contains(&now) && self.gate.pause_at(MonotonicMs(now)).is_none() {
            let left = Duration::from_millis(pause.end - now);
            self.gate.begin_override(OverrideKind::Pause, left, MonotonicMs(now));
        }
        // A standby ends with its resident.
        if outage.contains(&now) && (!self.is_down || app.loses_resident_at == Some(now)) {
            self.go_down();
        }
        self.is_down = outage.contains(&now);
        self.finish_jobs(app, now);
    }

    /// Only the saved gate is left, and `readylatch probe` and a standby go on with that.
    fn go_down(&mut self) {
        self.gate = self.gate.saved_and_loaded();
        self.jobs.retain(|job| match job.caller {
            Some(Caller { probe, handler: Handler::Network, .. }) => {
                self.answers[probe] = Some(Answer::bare(WorkResult::Failed));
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
                    Work::Checks(_) => WorkResult::Failed,
                    _ => WorkResult::Unknown,
                };
                let step = self.gate.clone().finish_now(*ticket, found, MonotonicMs(now));
                self.take(step, caller, app, now);
            }
        }
    }

    fn take(&mut self, step: Step, caller: Caller, app: &App, now: Time) {
        let decision = match step {
            Step::Do(ticket) => return self.start(ticket, Some(caller), app, now),
            Step::Answer(decision) => decision,
        };
        let finding =
            if decision.status == Status::Fail { WorkResult::Failed } else { WorkResult::Passed };
        self.has_failed_as_idle |=
            (decision.status, decision.rule) == (Status::Fail, Rule::IdleBoot);
        self.answers[caller.probe] = Some(Answer {
            finding,
            decision: Some((decision.status, decision.rule)),
            is_observed: decision.is_observed,
        });
        for ticket in decision.background.into_iter().flatten() {
            if !self.jobs.iter().any(|job| job.caller.is_none() && job.ticket.work == ticket.work) {
                self.start(ticket, None, app, now);
            }
        }
    }

    fn start(&mut self, ticket: Ticket, caller: Option<Caller>, app: &App, now: Time) {
        let handler = caller.map(|caller| caller.handler);
        let ask = |port, timeout| match app.ask(port, timeout, now) {
            reply if reply.takes == timeout && app.spins && !self.is_down => {
                (WorkResult::TimedOutWhileBusy, timeout)
            }
            reply => (reply.finding, reply.takes),
        };
        let (findings, takes) = match (ticket.work, handler) {
            (Work::Checks(probe), _) => {
                let Check { port, timeout, is_command } = self.checks[probe].unwrap();
                // Of those that answer without the sidecar, only a standby runs commands.
                let is_alone = self.is_down && matches!(handler, Some(Handler::Exec { .. }));
                match is_command && (is_alone || !app.has_resident(now)) {
                    true => (WorkResult::ResidentLost, 0),
                    false => ask(port, timeout),
                }
            }
            (Work::Command, Some(Handler::Exec { timeout, command, .. })) => {
                ask(command.unwrap(), timeout)
            }
            (Work::Facts { .. } | Work::VerifyDependencies, _) => {
                let progress = self.config.holds.progress.then(|| app.progress(now));
                match self.config.dependencies.first() {
                    Some(it) if self.disturbances.dependency_outage.contains(&now) => {
                        let timeout = millis(it.check.retry_policy.timeout);
                        (WorkResult::Facts { up: 0, down: 1, progress }, timeout)
                    }
                    other => {
                        (WorkResult::Facts { up: other.is_some().into(), down: 0, progress }, 0)
                    }
                }
            }
            // Only the sidecar has the token. Either answer takes all the time that it may.
            (Work::Peers, _) if self.is_down => (WorkResult::Peers { is_held: false }, 0),
            (Work::Peers, _) => (
                WorkResult::Peers { is_held: self.disturbances.peers_failing.contains(&now) },
                millis(HOLD_CHECK),
            ),
            (Work::ReportBoot { .. }, _) => (WorkResult::Unknown, 0),
            // Only the sidecar has the vitals.
            (Work::Activity, _) => {
                let since = std::mem::replace(&mut self.looked_at, now);
                (WorkResult::Activity { is_idle: !self.is_down && app.is_idle(&(since..now)) }, 0)
            }
            _ => (WorkResult::Progress(Some(app.progress(now))), 0),
        };
        self.jobs.push(Job { ticket, findings, done_at: now + takes, caller });
    }
}
