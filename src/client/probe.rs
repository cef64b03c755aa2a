//! `readylatch probe`: an exec probe that asks the sidecar's gate.
//!
//! If the sidecar does not answer, it loads the same gate from the state folder and asks that. No
//! call is retried, because a probe that outlasts the kubelet's timeout kills a healthy app.

use std::{
    ffi::{OsStr, OsString},
    io,
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    blocking::Call,
    command,
    endpoint::{CallError, Endpoint},
};
use crate::{
    api::{
        control::{ExecResult, ExecStep},
        duration::exact,
        probe::Probe,
        report::{Detail, Report, Status},
        routes, text,
    },
    check::runtime,
    sidecar::{Alone, Cutoff, Watched},
};

pub struct Ruling {
    pub passes: bool,
    /// Never empty: the kubelet puts it in the event.
    pub output: String,
}

pub struct Prober {
    sidecar: Endpoint,
    probe: Probe,
    /// For the command, or for the checks.
    timeout: Duration,
    /// For a call that needs no check. A probe takes at most its timeout and two of these.
    grace: Duration,
    started: Instant,
}

impl Prober {
    pub fn new(sidecar: Endpoint, probe: Probe, timeout: Duration) -> Self {
        let grace = (timeout / 7).clamp(Duration::from_millis(100), Duration::from_millis(400));
        Self { sidecar, probe, timeout, grace, started: Instant::now() }
    }

    /// Gives the verdict of the probe's checks.
    pub fn ask(&self) -> io::Result<Ruling> {
        // A frozen sidecar has to be found out while there is still time to run the checks here.
        let pinged = self.sidecar.folder().map_or(Ok(()), |_| self.sidecar.ping(self.grace));
        let (error, cutoff) = match pinged.map(|()| self.ask_sidecar()) {
            Ok(Ok(report)) => return Ok(ruling(&report, None)),
            Ok(Err(error)) => (error, Cutoff::Early(self.deadline())),
            Err(error) => (error, self.whole_timeout_from_now()),
        };
        let report = self.alone(async |watched| {
            watched.probe(self.probe, cutoff).await.report(watched.name(), Detail::Full)
        })?;
        Ok(ruling(&report, Some(&error)))
    }

    /// Gives the verdict of the app's own command, unless the gate decides without it.
    /// `startup_timeout` is for the startup checks, which readiness may have to run first.
    pub fn wrap(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        startup_timeout: Duration,
    ) -> io::Result<Ruling> {
        let checks = if self.probe == Probe::Readiness { startup_timeout } else { Duration::ZERO };
        let within = checks + self.grace / 2;
        let begun = self.sidecar.ping(self.grace).and_then(|()| self.begin_exec(within));
        let (step, error) = match begun {
            Ok(step) => (step, None),
            Err(error) => {
                let cutoff =
                    Cutoff::Timeout(Instant::now().min(self.started + self.grace) + within);
                (self.alone(async |gate| gate.begin_exec(self.probe, cutoff).await)?, Some(error))
            }
        };
        let result = match step {
            ExecStep::Decided(report) => return Ok(ruling(&report, error.as_ref())),
            ExecStep::Run { generation } => {
                command::run(program, arguments, self.timeout, generation)
            }
        };
        let ruling = match error.map_or_else(|| self.end_exec(&result), Err) {
            Ok(report) => ruling(&report, None),
            Err(error) => {
                let report = self.alone(async |watched| {
                    let verdict = watched.end_exec(self.probe, &result).await;
                    verdict.report(watched.name(), Detail::Full)
                })?;
                ruling(&report, Some(&error))
            }
        };
        Ok(with_output(ruling, &result))
    }

    fn ask_sidecar(&self) -> Result<Report, CallError> {
        // Time that we have lost, to the app's CPU limit for one, is not taken from the checks.
        let within = self.timeout + self.grace.saturating_sub(self.started.elapsed());
        self.sidecar.call(&Call {
            route: self.probe.route(),
            query: &[("within", &exact(within))],
            timeout: within + self.grace,
            ..Call::default()
        })
    }

    fn begin_exec(&self, within: Duration) -> Result<ExecStep, CallError> {
        self.sidecar.call(&Call {
            route: routes::EXEC_BEGIN,
            query: &[("probe", self.probe.as_str()), ("within", &exact(within))],
            body: Some(&[]),
            timeout: within + self.grace,
            ..Call::default()
        })
    }

    fn end_exec(&self, result: &ExecResult) -> Result<Report, CallError> {
        self.sidecar.call(&Call {
            route: routes::EXEC_END,
            query: &[("probe", self.probe.as_str())],
            body: Some(&serde_json::to_vec(result).unwrap_or_default()),
            timeout: self.grace,
            ..Call::default()
        })
    }

    /// Takes one step on the gate in the state folder, and leaves there what it has learned.
    fn alone<T>(&self, step: impl AsyncFn(&Arc<Watched>) -> T) -> io::Result<T> {
        let run = async |can_check| {
            let (folder, container) = (self.sidecar.folder(), self.sidecar.container.as_deref());
            let alone = Alone::load(folder, container, can_check).map_err(io::Error::other)?;
            let answer = step(&alone.watched).await;
            timeout_at(self.deadline(), alone.watched.finish_background_work()).await.ok();
            alone.leave_changes(self.probe);
            Ok(answer)
        };
        runtime::block_on(run(true)).or_else(|_| runtime::block_on_without_io(run(false)))?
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
fn ruling(report: &Report, error: Option<&CallError>) -> Ruling {
    let hint = report.hint.as_ref().map(|hint| format!(" (hint: {hint})")).unwrap_or_default();
    let error = error.map(|error| format!(" ({error})")).unwrap_or_default();
    Ruling {
        passes: report.status != Status::Fail,
        output: text::inert_lines(&format!("{}{hint}{error}", report.message)),
    }
}

/// Adds the command's output, unless the message has said it all.
fn with_output(mut ruling: Ruling, result: &ExecResult) -> Ruling {
    let output = text::inert_lines(result.output.trim());
    if !output.is_empty() && ruling.output == "ok" {
        ruling.output = output;
    } else if !ruling.output.contains(&output) {
        ruling.output = format!("{}\n{output}", ruling.output);
    }
    ruling
}
