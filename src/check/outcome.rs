//! What one attempt found, and what a whole check did.

use std::{fmt, time::Duration};

use crate::{
    api::{
        cause::Cause,
        duration::millis,
        report::{CheckReport, Detail, Reason, Status},
        text,
    },
    gate::Finding,
};

#[derive(Debug)]
pub struct Attempt {
    pub error: Option<CheckError>,
    pub http_status: Option<u16>,
    /// What the app said, less any secrets. `None` if it gave no whole answer.
    pub text: Option<String>,
}

/// The reason's fact is a predicate, such as "answered 503"; the check's name goes before it.
#[derive(Clone, Debug)]
pub struct CheckError {
    pub reason: Reason,
    pub kind: ErrorKind,
    pub retry_after: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Refused, reset or closed before the first byte: worth another attempt.
    Unanswered,
    /// Cut short by the deadline.
    Unfinished,
    Final,
    /// The kubelet would discard this result.
    Inconclusive,
}

impl CheckError {
    pub fn new(cause: Cause, predicate: impl Into<String>) -> Self {
        Self { reason: Reason::new(cause, predicate), kind: ErrorKind::Final, retry_after: None }
    }

    pub fn timeout(when: &str) -> Self {
        Self::new(Cause::Timeout, format!("timed out {when}")).of_kind(ErrorKind::Unfinished)
    }

    /// A fault of ours says nothing about the app, so it must not kill it.
    pub fn ours(error: impl fmt::Display) -> Self {
        Self::new(Cause::SidecarError, format!("could not be checked: {error}"))
            .of_kind(ErrorKind::Inconclusive)
    }

    pub fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn quoting(mut self, text: &str) -> Self {
        self.reason.quote = text::quote(text);
        self
    }

    pub fn hinting(self, hint: &str) -> Self {
        Self { reason: self.reason.hinting(hint), ..self }
    }
}

// A problem has to travel through hyper and tonic as an error.
impl fmt::Display for CheckError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.reason.fact)
    }
}

impl std::error::Error for CheckError {}

impl From<CheckError> for Attempt {
    fn from(error: CheckError) -> Self {
        Self { error: Some(error), http_status: None, text: None }
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub finding: Finding,
    pub reason: Option<Reason>,
    pub retry_after: Option<String>,
    pub http_status: Option<u16>,
    pub text: Option<String>,
    pub attempts: u32,
    pub took: Duration,
}

impl Outcome {
    pub(super) fn new(
        subject: &dyn fmt::Display,
        last: Attempt,
        attempts: u32,
        took: Duration,
    ) -> Self {
        let Attempt { error, http_status, text } = last;
        let passed = Self {
            finding: Finding::Passed,
            reason: None,
            retry_after: None,
            http_status,
            text,
            attempts,
            took,
        };
        let Some(CheckError { mut reason, kind, retry_after }) = error else { return passed };
        let prefix = if reason.cause == Cause::Throttled { "throttled: " } else { "" };
        reason.fact = format!("{prefix}{subject} {}", reason.fact);
        let finding =
            if kind == ErrorKind::Inconclusive { Finding::Inconclusive } else { Finding::Failed };
        Self { finding, reason: Some(reason), retry_after, ..passed }
    }

    /// For a caller who could not wait for the check to end.
    pub fn overdue(subject: &dyn fmt::Display, waited: Duration) -> Self {
        Self::new(subject, CheckError::timeout("before the probe's own deadline").into(), 1, waited)
    }

    /// For a check whose task died, or that a fault of ours left too little time.
    pub fn lost(subject: &dyn fmt::Display) -> Self {
        Self::new(
            subject,
            CheckError::ours("the check ended without a result").into(),
            0,
            Duration::ZERO,
        )
    }

    pub fn report(&self, name: &str, detail: Detail) -> CheckReport {
        let reason = self.reason.as_ref();
        CheckReport {
            name: name.to_owned(),
            status: if reason.is_some() { Status::Fail } else { Status::Pass },
            cause: reason.map(|reason| reason.cause),
            message: reason.map(|reason| reason.fact.clone()),
            http_status: self.http_status,
            body: reason.and_then(|reason| reason.quote.clone()).filter(|_| detail == Detail::Full),
            attempts: self.attempts,
            duration_ms: millis(self.took),
        }
    }
}
