//! What one check found.

use std::{fmt, time::Duration};

use super::error::{CheckError, ErrorKind};
use crate::{
    api::{
        cause::Cause,
        duration::millis,
        report::{CheckReport, Detail, Reason, Status},
    },
    gate::Finding,
};

/// The default is a pass.
#[derive(Debug, Default)]
pub struct Outcome {
    pub error: Option<CheckError>,
    pub http_status: Option<u16>,
    /// What the app said, less any secrets. `None` if it gave no whole answer.
    pub text: Option<String>,
    pub attempts: u32,
    pub took: Duration,
}

impl From<CheckError> for Outcome {
    fn from(error: CheckError) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

impl Outcome {
    /// Makes the last attempt's outcome that of the whole check, which `subject` names.
    pub(super) fn concluded(
        mut self,
        subject: &dyn fmt::Display,
        attempts: u32,
        took: Duration,
    ) -> Self {
        if let Some(CheckError { reason, .. }) = &mut self.error {
            let prefix = if reason.cause == Cause::Throttled { "throttled: " } else { "" };
            reason.fact = format!("{prefix}{subject} {}", reason.fact);
        }
        Self { attempts, took, ..self }
    }

    /// Marks the app's text as something that a caller from the network could not have asked for.
    pub(super) fn private(mut self) -> Self {
        if let Some(error) = &mut self.error {
            error.reason.is_private = true;
        }
        self
    }

    /// For a caller who could not wait for the check to end.
    pub fn overdue(subject: &dyn fmt::Display, waited: Duration) -> Self {
        Self::from(CheckError::timeout("before the probe's own deadline"))
            .concluded(subject, 1, waited)
    }

    /// For a check whose task died, or that a fault of ours left too little time.
    pub fn lost(subject: &dyn fmt::Display) -> Self {
        let error = CheckError::ours("the check ended without a result");
        Self::from(error).concluded(subject, 0, Duration::ZERO)
    }

    pub fn reason(&self) -> Option<&Reason> {
        self.error.as_ref().map(|error| &error.reason)
    }

    pub fn is_unread(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind == ErrorKind::Unread)
    }

    pub fn finding(&self) -> Finding {
        match &self.error {
            None => Finding::Passed,
            Some(error) if error.kind == ErrorKind::Inconclusive => Finding::Inconclusive,
            Some(_) => Finding::Failed,
        }
    }

    pub fn report(&self, name: &str, detail: Detail) -> CheckReport {
        let reason = self.reason();
        CheckReport {
            name: name.to_owned(),
            status: if reason.is_some() { Status::Fail } else { Status::Pass },
            cause: reason.map(|reason| reason.cause),
            message: reason.map(|reason| reason.fact.clone()),
            http_status: self.http_status,
            body: reason.and_then(|reason| reason.quote_for(detail)).map(String::from),
            attempts: self.attempts,
            duration_ms: millis(self.took),
        }
    }
}
