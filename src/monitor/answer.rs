//! The two types that carry a probe's result through the monitor. The whole way is:
//!
//! | type | is |
//! |---|---|
//! | `check::CheckResult` | what one check found |
//! | [`Observation`] | all that one ticket's work found, such as the results of a probe's checks |
//! | `gate::WorkResult` | the part of that which the gate is told |
//! | `gate::Decision` | the status that the gate gives, and the rule that gave it |
//! | [`Answer`] | the decision with its reason in words |
//! | `model::Report` | the answer as JSON, less what its caller may not see

use std::{sync::Arc, time::Duration};

use gate::{WorkResult, dependency_bit};
use model::{
    Cause, Detail, Probe, Reason, Report, Status, Symptom, Tags, config::Container, peers::Verdict,
};

use crate::{
    check::{
        CheckResult,
        progress::{Sample, SampleError},
    },
    vitals::Usage,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Observation {
    pub result: WorkResult,
    /// One for each of `checks`. Probes that share a run of their checks may name them differently.
    names: Arc<[String]>,
    pub checks: Arc<[CheckResult]>,
    /// What the app used meanwhile, if the checks timed out and we have its vitals.
    usage: Option<Usage>,
    pub dependencies: Arc<[CheckResult]>,
    pub progress: Option<Result<Sample, SampleError>>,
    /// What the controller said, or why it said nothing.
    pub peers: Option<Arc<Result<Verdict, String>>>,
}

impl From<WorkResult> for Observation {
    fn from(result: WorkResult) -> Self {
        Self { result, ..Self::default() }
    }
}

impl Observation {
    pub(crate) fn of_checks(names: Arc<[String]>, checks: Arc<[CheckResult]>) -> Self {
        let mut failures = checks.iter().filter(|it| it.has_failed()).peekable();
        let has_no_resident = |it: &CheckResult| it.cause() == Some(Cause::ResidentLost);
        let result = if failures.peek().is_some() {
            // Unless the app is busy, a resident that has not even read its tasks must be stopped.
            if failures.all(CheckResult::is_unread) {
                WorkResult::ResidentLost
            } else {
                WorkResult::Failed
            }
        } else if checks.iter().any(has_no_resident) {
            WorkResult::ResidentLost
        } else if checks.iter().any(CheckResult::is_inconclusive) {
            WorkResult::Inconclusive
        } else {
            WorkResult::Passed
        };
        Self { names, checks, ..result.into() }
    }

    pub(crate) fn of_progress(sample: Result<Sample, SampleError>) -> Self {
        let result = match &sample {
            Ok(sample) => WorkResult::Progress(Some(sample.fingerprint)),
            Err(SampleError::NoOutput(_)) => WorkResult::Progress(None),
            Err(SampleError::Unreadable(_)) => WorkResult::Unknown,
        };
        Self { progress: Some(sample), ..result.into() }
    }

    pub(crate) fn of_peers(answer: Result<Verdict, String>) -> Self {
        let result = match answer {
            Ok(Verdict { is_held, .. }) => WorkResult::Peers { is_held },
            Err(_) => WorkResult::Unknown,
        };
        Self { peers: Some(answer.into()), ..result.into() }
    }

    /// The same checks, as those of the app's dependencies.
    pub(crate) fn into_dependencies(self) -> Self {
        let set_of = |is_in: fn(&CheckResult) -> bool| {
            let members = self.checks.iter().enumerate().filter(|(_, it)| is_in(it));
            members.fold(0, |set, (position, _)| set | dependency_bit(position))
        };
        let (up, down) = (set_of(CheckResult::has_passed), set_of(CheckResult::has_failed));
        Self { dependencies: self.checks, ..WorkResult::Facts { up, down, progress: None }.into() }
    }

    /// Adds a look at the progress to the facts for a hold.
    pub(crate) fn with_progress(mut self, look: Self) -> Self {
        if let (WorkResult::Facts { progress, .. }, WorkResult::Progress(seen)) =
            (&mut self.result, look.result)
        {
            *progress = seen;
        }
        Self { progress: look.progress, ..self }
    }

    /// Adds what the app used while its checks timed out.
    pub(crate) fn add_usage(&mut self, usage: Usage) {
        let mut failures = self.checks.iter().filter(|it| it.has_failed());
        if self.has_failed() && usage.is_working() && failures.all(is_timeout) {
            self.result = WorkResult::TimedOutWhileBusy;
        }
        self.usage = Some(usage);
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.checks.iter().any(CheckResult::has_failed)
    }

    /// Whether the app said the same in both.
    pub(crate) fn have_the_same_answers(&self, other: &Self) -> bool {
        fn answer(it: &CheckResult) -> (Option<Cause>, Option<u16>, Option<&str>, Option<&str>) {
            let quote = it.reason().and_then(|reason| reason.quote.as_deref());
            (it.cause(), it.http_status, it.text.as_deref(), quote)
        }
        self.checks.iter().map(answer).eq(other.checks.iter().map(answer))
    }

    /// How long the decisive check took, if it timed out.
    pub(crate) fn timed_out_after(&self) -> Option<Duration> {
        decisive(&self.checks).filter(|outcome| is_timeout(outcome)).map(|outcome| outcome.took)
    }

    pub(crate) fn reason(&self) -> Option<Reason> {
        let vitals = self.usage.map(|usage| usage.to_string().into());
        let check = decisive(&self.checks)?;
        let reason = check.reason()?.clone();
        let by_vitals = self.usage.and_then(|usage| usage.symptom());
        let symptom = by_vitals.or(Symptom::of(reason.cause, check.http_status));
        Some(Reason { vitals, tags: Tags { symptom, limit: None }, ..reason })
    }
}

/// The first check that failed, or else the first that gave no result.
pub(super) fn decisive(checks: &[CheckResult]) -> Option<&CheckResult> {
    checks.iter().find(|it| it.has_failed()).or(checks.iter().find(|it| it.is_inconclusive()))
}

fn is_timeout(outcome: &CheckResult) -> bool {
    outcome.cause() == Some(Cause::Timeout)
}

#[derive(Clone, Debug)]
pub(crate) struct Answer {
    pub container: Arc<Container>,
    pub probe: Probe,
    pub status: Status,
    pub reason: Option<Reason>,
    pub observation: Observation,
    pub latched: bool,
    pub run: u64,
}

impl Answer {
    pub(crate) fn cause(&self) -> Option<Cause> {
        self.reason.as_ref().map(|reason| reason.cause)
    }

    pub(crate) fn http_code(&self) -> u16 {
        match self.cause() {
            Some(cause) if self.status == Status::Fail => self.failure_code(cause),
            _ => 200,
        }
    }

    /// The status code that a failure of this cause has, given what the app answered.
    pub(crate) fn failure_code(&self, cause: Cause) -> u16 {
        cause.failure_code(
            decisive(&self.observation.checks).and_then(|outcome| outcome.http_status),
        )
    }

    pub(crate) fn retry_after(&self) -> Option<&str> {
        let error = decisive(&self.observation.checks)?.error.as_ref()?;
        if self.cause() == Some(Cause::Throttled) { error.retry_after.as_deref() } else { None }
    }

    pub(crate) fn message(&self, detail: Detail) -> String {
        self.reason.as_ref().map_or_else(|| "ok".to_owned(), |reason| reason.message(detail))
    }

    pub(crate) fn report(&self, detail: Detail) -> Report {
        let checks = self.observation.names.iter().zip(self.observation.checks.iter());
        Report {
            status: self.status,
            probe: self.probe,
            container: self.container.name.clone(),
            cause: self.cause(),
            message: self.message(detail),
            hint: self.reason.as_ref().and_then(|reason| reason.hint.clone()),
            latched: self.latched,
            generation: self.run,
            checks: checks.map(|(name, outcome)| outcome.report(name, detail)).collect(),
        }
    }
}
