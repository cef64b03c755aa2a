//! Why an attempt at a check did not pass. An error from a library is told by its type, never by
//! its text.

use std::{error::Error, fmt, io};

use rustls::InvalidMessage;

use crate::api::{cause::Cause, redact, report::Reason};

/// It is an `Error`, because it has to travel through hyper and tonic as one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", reason.fact)]
pub struct CheckError {
    /// Its fact is a predicate, such as "answered 503", until the check's name is put before it.
    pub reason: Reason,
    pub kind: ErrorKind,
    pub retry_after: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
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
        self.reason.quote = redact::quote(text);
        self
    }

    pub fn hinting(self, hint: &str) -> Self {
        Self { reason: self.reason.hinting(hint), ..self }
    }

    pub fn closed() -> Self {
        Self::new(Cause::ConnectionReset, "failed: connection closed without an answer")
            .of_kind(ErrorKind::Unanswered)
    }

    pub fn reset() -> Self {
        Self::new(Cause::ConnectionReset, "failed: connection reset").of_kind(ErrorKind::Unanswered)
    }

    pub fn only_tls() -> Self {
        Self::new(Cause::Tls, "speaks only TLS")
            .hinting("give the probe `scheme: HTTPS`, or write the check as https:// or grpcs://")
    }

    /// Names the error of a connection that broke before the app had answered.
    pub fn classify(error: &(dyn Error + 'static)) -> Self {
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

pub fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    chain(error).find_map(|error| error.downcast_ref())
}

/// The innermost error, which says what went wrong and not which layer noticed.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    chain(error).last().unwrap_or(error)
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        // `io::Error::source` skips the error that it wraps.
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
}
