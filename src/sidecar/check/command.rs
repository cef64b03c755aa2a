//! Puts the ending of the app's own exec probe into words. `client/command.rs` runs it.

use std::time::Duration;

use super::{
    error::{CheckError, ErrorKind},
    outcome::Outcome,
};
use crate::api::{
    cause::Cause,
    control::{Ending, ExecResult},
    duration, text,
};

pub fn outcome(result: &ExecResult) -> Outcome {
    let subject = format!("`{}`", text::one_line(&result.program, 100));
    attempt(result).private().concluded(&subject, 1, Duration::from_millis(result.duration_ms))
}

/// Mirrors `Probe` in pkg/probe/exec/exec.go.
pub(super) fn attempt(result: &ExecResult) -> Outcome {
    let failed = |predicate: String| Some(CheckError::new(Cause::ExecFailed, predicate));
    let not_started =
        |error| failed(format!("could not be started: {}", text::one_line(error, 100)));
    let error = match &result.ending {
        Ending::Exited(0) => None,
        Ending::Exited(code) => failed(format!("exited with code {code}")),
        Ending::Signalled(signal) => failed(format!("was killed by signal {signal}")),
        Ending::TimedOut { after_ms } => Some(CheckError::timeout(&format!(
            "after {}",
            duration::rough(Duration::from_millis(*after_ms))
        ))),
        // To the kubelet a missing program is an error, and it discards those.
        Ending::NotStarted(error) => {
            not_started(error).map(|error| error.of_kind(ErrorKind::Inconclusive))
        }
        // runc finds this out only in the new process, which then exits as a failed probe.
        Ending::NotLoaded(error) => not_started(error),
    };
    let text = matches!(result.ending, Ending::Exited(_)).then(|| result.output.clone());
    Outcome { error: error.map(|e| e.quoting(&result.output)), text, ..Outcome::default() }
}
