//! Turns the typed errors of the other folders into an exit code and a line for the terminal. They
//! say what went wrong, and this adds the flag that it came from and the way out.

use std::fmt::Display;

use crate::{api::control::RefusalReason, client::CallError, server::ServeError};

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    /// Exit code 1.
    #[error("{0}")]
    Failed(String),
    /// Exit code 2: the arguments, the config or the input is bad.
    #[error("{0}")]
    Usage(String),
    /// Exit code 1, when the command's own output has said why.
    #[error("failed")]
    AlreadyReported,
}

impl CliError {
    /// `place` is the flag, variable or file that the error is about.
    pub fn usage<E: Display>(place: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::Usage(format!("{place}: {error}"))
    }

    pub fn cannot_start(error: impl Display) -> Self {
        Self::Failed(format!("can't start: {error}"))
    }
}

impl From<CallError> for CliError {
    fn from(error: CallError) -> Self {
        match &error {
            CallError::Refused(refusal) if refusal.error != RefusalReason::Forbidden => {
                Self::Usage(error.to_string())
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<ServeError> for CliError {
    fn from(error: ServeError) -> Self {
        Self::Failed(match error {
            ServeError::Bind(..) => format!("{error}; choose another with --listen"),
            ServeError::Install(..) => {
                format!("--install-to {error}; mount a writable emptyDir there")
            }
            ServeError::StateFolder(..) => {
                format!("--state-dir {error}; give a writable folder of this sidecar's own")
            }
            _ => error.to_string(),
        })
    }
}
