//! The answer to one probe, before it is worded for a caller.

use std::{sync::Arc, time::Duration};

use crate::{
    api::{
        probe::Probe,
        report::{Cause, Detail, Reason, Report, Status},
    },
    gate::{Finding, Findings, dependency_bit},
    sidecar::{check::Outcome, vitals::Usage},
};

/// One run of a probe's checks.
#[derive(Clone, Debug, Default)]
pub struct Results {
    pub names: Arc<Vec<String>>,
    pub outcomes: Arc<Vec<Outcome>>,
    /// What the app used meanwhile, if they timed out and we have its vitals.
    pub usage: Option<Usage>,
}

impl Results {
    pub fn new(names: Arc<Vec<String>>, outcomes: Arc<Vec<Outcome>>) -> Self {
        Self { names, outcomes, usage: None }
    }

    /// The first check that failed, or else the first that was inconclusive.
    pub fn decisive(&self) -> Option<&Outcome> {
        let first = |finding| self.outcomes.iter().find(|outcome| outcome.finding() == finding);
        first(Finding::Failed).or_else(|| first(Finding::Inconclusive))
    }

    pub fn finding(&self) -> Finding {
        self.decisive().map_or(Finding::Passed, Outcome::finding)
    }

    pub fn findings(&self) -> Findings {
        let mut failures = self.outcomes.iter().filter(|it| it.finding() == Finding::Failed);
        let is_working = self.usage.is_some_and(|it| it.is_working());
        let has_no_resident =
            |it: &Outcome| it.reason().is_some_and(|it| it.cause == Cause::ResidentLost);
        match self.finding() {
            Finding::Failed if is_working && failures.clone().all(is_timeout) => {
                Findings::TimedOutWhileBusy
            }
            // The app left it CPU, so the resident itself must be stopped.
            Finding::Failed if failures.all(Outcome::is_unread) => Findings::ResidentLost,
            Finding::Inconclusive if self.outcomes.iter().any(has_no_resident) => {
                Findings::ResidentLost
            }
            finding => Findings::Checked(finding),
        }
    }

    /// For the checks of the dependencies, those that found this.
    pub fn set_of(&self, finding: Finding) -> u64 {
        let found = self.outcomes.iter().enumerate().filter(|(_, it)| it.finding() == finding);
        found.fold(0, |set, (position, _)| set | dependency_bit(position))
    }

    /// Whether the app said the same in both.
    pub fn have_the_same_answers(&self, other: &Self) -> bool {
        fn answer(it: &Outcome) -> (Option<Cause>, Option<u16>, Option<&str>, Option<&str>) {
            let quote = it.reason().and_then(|reason| reason.quote.as_deref());
            (it.reason().map(|reason| reason.cause), it.http_status, it.text.as_deref(), quote)
        }
        self.outcomes.iter().map(answer).eq(other.outcomes.iter().map(answer))
    }

    /// How long the decisive check took, if it timed out.
    pub fn timed_out_after(&self) -> Option<Duration> {
        self.decisive().filter(|outcome| is_timeout(outcome)).map(|outcome| outcome.took)
    }

    pub fn reason(&self) -> Option<Reason> {
        let vitals = self.usage.map(|usage| usage.to_string().into());
        Some(Reason { vitals, ..self.decisive()?.reason()?.clone() })
    }
}

fn is_timeout(outcome: &Outcome) -> bool {
    outcome.reason().is_some_and(|reason| reason.cause == Cause::Timeout)
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub probe: Probe,
    pub status: Status,
    pub reason: Option<Reason>,
    pub results: Results,
    pub latched: bool,
    pub generation: u64,
}

impl Verdict {
    pub fn cause(&self) -> Option<Cause> {
        self.reason.as_ref().map(|reason| reason.cause)
    }

    pub fn http_code(&self) -> u16 {
        match self.cause() {
            Some(cause) if self.status == Status::Fail => self.failure_code(cause),
            _ => 200,
        }
    }

    /// The status code that a failure of this cause has, given what the app answered.
    pub fn failure_code(&self, cause: Cause) -> u16 {
        cause.failure_code(self.results.decisive().and_then(|outcome| outcome.http_status))
    }

    pub fn retry_after(&self) -> Option<&str> {
        let error = self.results.decisive()?.error.as_ref()?;
        error.retry_after.as_deref().filter(|_| self.cause() == Some(Cause::Throttled))
    }

    pub fn message(&self, detail: Detail) -> String {
        self.reason.as_ref().map_or_else(|| "ok".to_owned(), |reason| reason.message(detail))
    }

    pub fn report(&self, container: &str, detail: Detail) -> Report {
        let checks = self.results.names.iter().zip(self.results.outcomes.iter());
        Report {
            status: self.status,
            probe: self.probe,
            container: container.to_owned(),
            cause: self.cause(),
            message: self.message(detail),
            hint: self.reason.as_ref().and_then(|reason| reason.hint.clone()),
            latched: self.latched,
            generation: self.generation,
            checks: checks.map(|(name, outcome)| outcome.report(name, detail)).collect(),
        }
    }
}
