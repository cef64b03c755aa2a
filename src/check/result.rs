//! What one check found, and why it did not pass. An error from a library is told by its type, never
//! by its text.

use std::{error::Error, fmt, io, time::Duration};

use model::{
    Cause, CheckReport, Detail, ExecResult, Exit, Reason, Status,
    duration::{self, millis},
    redact, text,
};
use runtime::root_cause;
use rustls::InvalidMessage;

/// The default is a pass.
#[derive(Debug, Default)]
pub(crate) struct CheckResult {
    pub error: Option<CheckError>,
    pub http_status: Option<u16>,
    /// What the app said, less any secrets. `None` if it gave no whole answer.
    pub text: Option<String>,
    pub attempts: u32,
    pub took: Duration,
}

impl From<CheckError> for CheckResult {
    fn from(error: CheckError) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

impl CheckResult {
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
    pub(crate) fn overdue(subject: &dyn fmt::Display, waited: Duration) -> Self {
        Self::from(CheckError::timeout("before the probe's own deadline"))
            .concluded(subject, 1, waited)
    }

    /// For a check whose task died, or that a fault of ours left too little time.
    pub(crate) fn lost(subject: &dyn fmt::Display) -> Self {
        let error = CheckError::ours("the check ended without a result");
        Self::from(error).concluded(subject, 0, Duration::ZERO)
    }

    pub(crate) fn reason(&self) -> Option<&Reason> {
        self.error.as_ref().map(|error| &error.reason)
    }

    pub(crate) fn is_unread(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind == ErrorKind::Unread)
    }

    pub(crate) fn cause(&self) -> Option<Cause> {
        self.reason().map(|reason| reason.cause)
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.error.is_none()
    }

    /// A check that gave no result has neither passed nor failed.
    pub(crate) fn is_inconclusive(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind == ErrorKind::Inconclusive)
    }

    pub(crate) fn has_failed(&self) -> bool {
        !self.has_passed() && !self.is_inconclusive()
    }

    pub(crate) fn report(&self, name: &str, detail: Detail) -> CheckReport {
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

/// It is an `Error`, because it has to travel through hyper and tonic as one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", reason.fact)]
pub(crate) struct CheckError {
    /// Its fact is a predicate, such as "answered 503", until the check's name is put before it.
    pub reason: Reason,
    pub kind: ErrorKind,
    pub retry_after: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// The connection was refused, reset or closed before the first byte, so it is tried again.
    Unanswered,
    /// The deadline cut the attempt short.
    Unfinished,
    /// The resident did not even read the request in time. It is stopped, or starved of CPU.
    Unread,
    /// The app answered, or can't be expected to.
    Final,
    /// It says nothing about the app: the kubelet would discard this result, or the fault is ours.
    Inconclusive,
}

impl CheckError {
    pub(crate) fn new(cause: Cause, predicate: impl Into<String>) -> Self {
        Self { reason: Reason::new(cause, predicate), kind: ErrorKind::Final, retry_after: None }
    }

    pub(crate) fn timeout(when: &str) -> Self {
        Self::new(Cause::Timeout, format!("timed out {when}")).of_kind(ErrorKind::Unfinished)
    }

    /// A fault of ours says nothing about the app, so it must not kill it.
    pub(crate) fn ours(error: impl fmt::Display) -> Self {
        Self::new(Cause::SidecarError, format!("could not be checked: {error}"))
            .of_kind(ErrorKind::Inconclusive)
    }

    pub(crate) fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn quoting(mut self, text: &str) -> Self {
        self.reason.quote = redact::quote(text);
        self
    }

    pub(crate) fn hinting(self, hint: &str) -> Self {
        Self { reason: self.reason.hinting(hint), ..self }
    }

    pub(crate) fn closed() -> Self {
        Self::new(Cause::ConnectionReset, "failed: connection closed without an answer")
            .of_kind(ErrorKind::Unanswered)
    }

    pub(crate) fn reset() -> Self {
        Self::new(Cause::ConnectionReset, "failed: connection reset").of_kind(ErrorKind::Unanswered)
    }

    pub(crate) fn only_tls() -> Self {
        Self::new(Cause::Tls, "speaks only TLS")
            .hinting("give the probe `scheme: HTTPS`, or write the check as https:// or grpcs://")
    }

    /// Names the error of a connection that broke before the app had answered.
    pub(crate) fn classify(error: &(dyn Error + 'static)) -> Self {
        if let Some(ours) = find::<Self>(error) {
            return ours.clone();
        }
        match find::<rustls::Error>(error) {
            Some(rustls::Error::InvalidMessage(
                InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
            )) => {
                return Self::new(Cause::Tls, "answered without TLS").hinting(
                    "if this is a plain-text port, take `scheme: HTTPS` out of the probe",
                );
            }
            Some(error) => return Self::new(Cause::Tls, format!("failed in TLS: {error}")),
            None => {}
        }
        let has_hung_up =
            |e: &hyper::Error| e.is_incomplete_message() || e.is_canceled() || e.is_closed();
        match find::<io::Error>(error).map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted) => {
                Self::reset()
            }
            Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) => Self::closed(),
            _ if find::<hyper::Error>(error).is_some_and(has_hung_up) => Self::closed(),
            _ => {
                let root = root_cause(error);
                Self::new(Cause::BadResponse, "gave a broken answer").quoting(&root.to_string())
            }
        }
    }
}

pub(crate) fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    runtime::error_chain(error).find_map(|error| error.downcast_ref())
}

pub(crate) fn of_command(result: &ExecResult) -> CheckResult {
    let subject = format!("`{}`", text::one_line(&result.program, 100));
    of_attempted_command(result).private().concluded(
        &subject,
        1,
        Duration::from_millis(result.duration_ms),
    )
}

/// Mirrors `Probe` in pkg/probe/exec/exec.go.
pub(super) fn of_attempted_command(result: &ExecResult) -> CheckResult {
    let failed = |predicate: String| Some(CheckError::new(Cause::ExecFailed, predicate));
    let not_started =
        |error| failed(format!("could not be started: {}", text::one_line(error, 100)));
    let error = match &result.ending {
        Exit::Exited(0) => None,
        Exit::Exited(code) => failed(format!("exited with code {code}")),
        Exit::Signalled(signal) => failed(format!("was killed by signal {signal}")),
        Exit::TimedOut { after_ms } => Some(CheckError::timeout(&format!(
            "after {}",
            duration::rough(Duration::from_millis(*after_ms))
        ))),
        // To the kubelet a missing program is an error, and it discards those.
        Exit::NotStarted(error) => {
            not_started(error).map(|error| error.of_kind(ErrorKind::Inconclusive))
        }
        // runc finds this out only in the new process, which then exits as a failed probe.
        Exit::NotLoaded(error) => not_started(error),
    };
    let text = matches!(result.ending, Exit::Exited(_)).then(|| result.output.clone());
    let silence = result.silent_command.as_ref().map(|it| format!("no output from `{it}`"));
    let error = error.map(|it| it.quoting(silence.as_ref().unwrap_or(&result.output)));
    CheckResult { error, text, ..CheckResult::default() }
}
