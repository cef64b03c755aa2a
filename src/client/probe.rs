//! `readylatch probe`: an exec probe that asks the gate, and judges alone if the sidecar is down.

use std::{ffi::OsString, time::Duration};

use reqwest::{Method, RequestBuilder};
use serde::de::IgnoredAny;

use super::{CallError, Client};
use crate::{
    api::{
        control::{ExecResult, ExecStep},
        duration::exact,
        probe::Probe,
        report::{Detail, Report, Status},
        routes, text,
    },
    check::command,
    gate::{Basis, Finding, Policy, Request, Step},
    state,
};

pub struct Ruling {
    pub passes: bool,
    /// Never empty: the kubelet puts it in the event.
    pub output: String,
}

pub struct Prober<'a> {
    pub client: &'a Client,
    pub probe: Probe,
    /// For the command, or for the sidecar's checks.
    pub timeout: Duration,
}

impl Prober<'_> {
    /// For each of at most two calls to the sidecar, which are never retried: a probe that
    /// outlasts the kubelet's timeout fails, and would kill a healthy app.
    fn grace(&self) -> Duration {
        (self.timeout / 7).clamp(Duration::from_millis(100), Duration::from_millis(400))
    }

    pub async fn ask(&self) -> Ruling {
        let within = self.timeout + self.grace();
        let request = self.client.request(Method::GET, self.probe.route(), within + self.grace());
        match self.client.send(request.query(&[("within", exact(within))])).await {
            Ok(report) => ruling(&report),
            Err(error) => {
                let passes = self.probe != Probe::Readiness;
                let consequence = if passes {
                    "passes, so that the app is not killed for it"
                } else {
                    "is unknown"
                };
                Ruling { passes, output: format!("{error}; {} {consequence}", self.probe.as_str()) }
            }
        }
    }

    pub async fn wrap(&self, program: &OsString, arguments: &[OsString]) -> Ruling {
        let begin =
            self.exec_call(routes::EXEC_BEGIN).query(&[("within", exact(self.grace() / 2))]);
        let generation = match self.client.send(begin).await {
            Ok(ExecStep::Decided(report)) => return ruling(&report),
            Ok(ExecStep::Run { generation }) => generation,
            Err(error) => {
                return match self.held_by_saved_gate(&error) {
                    Some(ruling) => ruling,
                    None => own_ruling(
                        self.probe,
                        &command::run(program, arguments, self.timeout, 0).await,
                        &error,
                    ),
                };
            }
        };
        let result = command::run(program, arguments, self.timeout, generation).await;
        let end =
            self.exec_call(routes::EXEC_END).body(serde_json::to_vec(&result).unwrap_or_default());
        match self.client.send(end).await {
            Ok(report) => with_output(ruling(&report), &result),
            Err(error) => self
                .held_by_saved_gate(&error)
                .unwrap_or_else(|| own_ruling(self.probe, &result, &error)),
        }
    }

    fn exec_call(&self, route: &str) -> RequestBuilder {
        self.client.request(Method::POST, route, self.grace()).query(&[("probe", self.probe)])
    }

    /// A pass, unless the command's own result should stand.
    fn held_by_saved_gate(&self, error: &CallError) -> Option<Ruling> {
        let why = match (self.probe, self.saved_liveness()) {
            (Probe::Readiness, _) => return None,
            (_, Some(Basis::Paused)) => "it is paused",
            (Probe::Liveness, Some(Basis::Starting) | None) => "it is not known to be enforced",
            _ => return None,
        };
        Some(Ruling {
            passes: true,
            output: format!("{error}; {} passes, since {why}", self.probe.as_str()),
        })
    }

    fn saved_liveness(&self) -> Option<Basis> {
        let folder = self.client.folder.as_ref()?;
        let container = self.client.container.clone().or_else(|| folder.only_container())?;
        // Markers first: one is only removed after the gate that knows of it has been saved.
        let messages = folder.messages().unwrap_or_default().into_iter();
        let markers = Vec::from_iter(messages.filter_map(|message| match message.content {
            state::marker::Content::Reset(marker) => Some(marker),
            _ => None,
        }));
        let saved = folder.load::<IgnoredAny>(&container).ok()??;
        let (mut gate, now) = (
            saved.gate.with_policy(Policy { limits: saved.limits, ..Policy::default() }),
            state::now(),
        );
        for marker in markers
            .iter()
            .filter(|marker| marker.container.as_ref().is_none_or(|name| *name == container))
        {
            gate.reset(Some(&marker.name), now);
        }
        Some(match gate.begin(Request::by_command(Probe::Liveness), now) {
            Step::Answer(decision) => decision.basis,
            Step::Run(_) => Basis::Findings,
        })
    }
}

fn ruling(report: &Report) -> Ruling {
    let hint = report.hint.as_ref().map(|hint| format!(" (hint: {hint})")).unwrap_or_default();
    Ruling {
        passes: report.status != Status::Fail,
        output: text::inert_lines(&format!("{}{hint}", report.message)),
    }
}

fn own_ruling(probe: Probe, result: &ExecResult, error: &CallError) -> Ruling {
    let outcome = command::outcome(result);
    let passes = match outcome.finding {
        Finding::Inconclusive => probe == Probe::Liveness,
        finding => finding == Finding::Passed,
    };
    let message = outcome.reason.map_or("ok".into(), |reason| reason.message(Detail::Full));
    with_output(Ruling { passes, output: format!("{message} ({error})") }, result)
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
