//! `readylatch probe`: an exec probe that asks the sidecar's gate.
//!
//! If the sidecar does not answer, it loads the same gate from the state folder and asks that. No
//! call is retried, because a probe that outlasts the kubelet's timeout kills a healthy app.

use std::{
    cell::Cell,
    ffi::OsString,
    io::{self, BufReader, Write},
    sync::Arc,
    time::Duration,
};

use model::{
    Detail, ExecResult, ExecStep, Exit, Probe, Report, Sender, Status, config::timeouts,
    duration::exact, redact, routes, text,
};
use runtime::threads;
use rustix::process::getppid;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::Instant;

use super::{
    client::{CallError, ControlCall, Endpoint},
    command::{self, Keep},
    sibling,
};
use crate::{
    monitor::{ContainerMonitor, Cutoff},
    recovery::fallback::{Fallback, Reach},
};

pub(crate) struct ProbeOutput {
    pub passes: bool,
    /// Never empty: the kubelet puts it in the event.
    pub output: String,
}

pub(crate) struct Prober {
    sidecar: Endpoint,
    probe: Probe,
    /// For the command, or for the checks.
    timeout: Duration,
    /// For a call that needs no check. A probe takes at most its timeout and two of these.
    grace: Duration,
    started: Instant,
    /// The CPU time that the sidecar has been told of, in microseconds.
    reported_cpu: Cell<i64>,
}

impl Prober {
    pub(crate) fn new(sidecar: Endpoint, probe: Probe, timeout: Duration) -> Self {
        let grace = timeouts::exec_call(timeout);
        Self { sidecar, probe, timeout, grace, started: Instant::now(), reported_cpu: Cell::new(0) }
    }

    /// Gives the verdict of the probe's checks.
    pub(crate) fn ask(&self) -> io::Result<ProbeOutput> {
        // A frozen sidecar has to be found out while there is still time to run the checks here.
        let pinged = self.sidecar.folder().map_or(Ok(()), |_| self.sidecar.ping(self.grace));
        // Time that we have lost, to the app's CPU limit for one, is not taken from the checks.
        let within = self.timeout + self.grace.saturating_sub(self.started.elapsed());
        let (error, cutoff) = match pinged.map(|()| self.call(self.probe.route(), within, None)) {
            Ok(Ok(report)) => return Ok(probe_output(&report, None)),
            Ok(Err(error)) => (error, Cutoff::Early(self.deadline())),
            Err(error) => (error, self.whole_timeout_from_now()),
        };
        let report = self.fallback(async |monitor| {
            monitor.probe(self.probe, Sender::ExecProbe, cutoff).await.report(Detail::Full)
        })?;
        Ok(probe_output(&report, Some(&error)))
    }

    /// Gives the verdict of the app's own command, unless the gate decides without it.
    /// `startup_timeout` is for the startup checks, which readiness may have to run first, and
    /// `hold_timeout` is for the checks that tell whether a failure of liveness is held.
    pub(crate) fn wrap(
        &self,
        words: &[OsString],
        startup_timeout: Duration,
        hold_timeout: Duration,
    ) -> io::Result<ProbeOutput> {
        let checks = if self.probe == Probe::Readiness { startup_timeout } else { Duration::ZERO };
        let within = checks + self.grace / 2;
        let begun = self
            .sidecar
            .ping(self.grace)
            .and_then(|()| self.call(routes::EXEC_BEGIN, within, Some(&[])));
        let (step, error) = match begun {
            Ok(step) => (step, None),
            Err(error) => {
                let cutoff =
                    Cutoff::Timeout(Instant::now().min(self.started + self.grace) + within);
                let step = self.fallback(async |it| it.begin_exec(self.probe, cutoff).await)?;
                (step, Some(error))
            }
        };
        let result = match step {
            ExecStep::Decided(report) => return Ok(probe_output(&report, error.as_ref())),
            ExecStep::Run { generation } => {
                let run = || command::run(words, self.timeout, Keep::Start);
                // To answer without the sidecar we may have started a thread, which rules out a sibling.
                let by_sibling = if error.is_none() { self.run_in_sibling(run) } else { None };
                ExecResult { generation, ..by_sibling.unwrap_or_else(run) }
            }
        };
        // They also get whatever time the command has left.
        let left = self.timeout.saturating_sub(Duration::from_millis(result.duration_ms));
        let for_holds =
            if self.probe == Probe::Liveness { left + hold_timeout } else { Duration::ZERO };
        let cutoff = Cutoff::Timeout(Instant::now() + for_holds);
        let body = serde_json::to_vec(&result).unwrap_or_default();
        let (report, error) =
            match error.map_or_else(|| self.call(routes::EXEC_END, for_holds, Some(&body)), Err) {
                Ok(report) => (report, None),
                Err(error) => {
                    let report = self.fallback(async |monitor| {
                        let answer = monitor.end_exec(self.probe, &result, cutoff).await;
                        answer.report(Detail::Full)
                    })?;
                    (report, Some(error))
                }
            };
        let mut output = probe_output(&report, error.as_ref());
        // The command's own output is added, unless the message has said it all.
        // The kubelet puts it in an event only if the probe fails.
        let has_passed = report.status == Status::Pass && error.is_none();
        let hide = if has_passed { redact::credentials } else { redact::all };
        let said = text::inert_lines(&hide(result.output.trim()));
        if !said.is_empty() && has_passed {
            output.output = said;
        } else if !output.output.contains(&said) {
            output.output = format!("{}\n{said}", output.output);
        }
        Ok(output)
    }

    /// Asks the sidecar to answer within that time. With a body, the call is a POST.
    fn call<T: DeserializeOwned>(
        &self,
        route: &str,
        within: Duration,
        body: Option<&[u8]>,
    ) -> Result<T, CallError> {
        // The runtime's work in setting up this process is counted as ours too.
        let total_cpu = command::cpu_micros();
        let cpu = (total_cpu - self.reported_cpu.replace(total_cpu)).max(0).to_string();
        let query =
            &[("probe", self.probe.into_str()), ("within", &exact(within)), ("cpu_us", &cpu)];
        self.sidecar.call(&ControlCall {
            route,
            query,
            body,
            timeout: within + self.grace,
            ..ControlCall::default()
        })
    }

    /// The runtime kills us if a starved node makes us overrun the probe's timeout, and our command would
    /// then pass to the app's PID 1. So a sibling runs it, which outlives us and reaps it.
    ///
    /// `None` if nothing was run. A parent within the container, unlike the runtime, may never reap a sibling.
    fn run_in_sibling(&self, run: impl Fn() -> ExecResult) -> Option<ExecResult> {
        let (reader, writer) = getppid().is_none().then(io::pipe)?.ok()?;
        let report = move || {
            let report = json!([run(), command::cpu_micros()]).to_string();
            (&writer).write_all(report.as_bytes()).is_err().into()
        };
        sibling::start(report).ok()?;
        let killed = || ExecResult::bare(Exit::Signalled(9), String::new());
        let (result, cpu) =
            serde_json::from_reader(BufReader::new(reader)).unwrap_or_else(|_| (killed(), 0_i64));
        self.reported_cpu.update(|reported| reported - cpu);
        Some(result)
    }

    /// Takes one step on the gate in the state folder, and leaves there what it has learned.
    fn fallback<T>(&self, step: impl AsyncFn(&Arc<ContainerMonitor>) -> T) -> io::Result<T> {
        let run = async |reach| {
            let (folder, container) = (self.sidecar.folder(), self.sidecar.container.as_deref());
            let mut fallback =
                Fallback::load(folder, container, reach).map_err(io::Error::other)?;
            let answer = step(&fallback.monitor).await;
            fallback.finish(self.probe, self.deadline()).await;
            Ok(answer)
        };
        threads::block_on(run(Reach::Container(None)))
            .or_else(|_| threads::block_on_without_io(run(Reach::Nothing)))?
    }

    /// A little over the timeout, so that the check's own comes first and gives the reason.
    fn whole_timeout_from_now(&self) -> Cutoff {
        Cutoff::Timeout(Instant::now() + self.timeout + self.grace / 2)
    }

    fn deadline(&self) -> Instant {
        self.started + self.timeout + self.grace
    }
}

/// `error` is why the report is our own and not the sidecar's.
fn probe_output(report: &Report, error: Option<&CallError>) -> ProbeOutput {
    let hint = report.hint.as_ref().map(|hint| format!(" (hint: {hint})")).unwrap_or_default();
    let error = error.map(|error| format!(" ({error})")).unwrap_or_default();
    ProbeOutput {
        passes: report.status != Status::Fail,
        output: text::inert_lines(&format!("{}{hint}{error}", report.message)),
    }
}
