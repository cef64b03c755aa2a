//! The part of the preStop hook that keeps the evidence, before the kubelet ends a hung app.

use std::{
    ffi::{OsStr, OsString},
    io,
    time::{Duration, Instant},
};

use super::{
    blocking::Call,
    command::{self, Keep},
    endpoint::{CallError, Endpoint},
};
use crate::{
    api::{control::LivenessFailures, redact, routes, text},
    sidecar::{
        check,
        state::{self, dumps},
    },
};

/// The app's own preStop waits this long for a sidecar that is frozen.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Room for the lines above the output.
const HEADING_BYTES: usize = 8 * 1024;

pub struct OnKill<'a> {
    pub program: &'a OsStr,
    pub arguments: &'a [OsString],
    /// The liveness probe's `failureThreshold`.
    pub threshold: u32,
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum OnKillError {
    #[error("there is no --state-dir to keep its output in")]
    NoFolder,
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("its output can't be saved: {0}")]
    Save(#[from] io::Error),
}

impl OnKill<'_> {
    /// Says whether the command was run. The kubelet does not tell a hook why it stops the container
    /// (`killContainer` in pkg/kubelet/kuberuntime/kuberuntime_container.go), so we count as it does.
    pub fn run_if_killed(&self, sidecar: &Endpoint) -> Result<bool, OnKillError> {
        let (started, folder) = (Instant::now(), sidecar.folder().ok_or(OnKillError::NoFolder)?);
        let timeout = CALL_TIMEOUT.min(self.timeout);
        let LivenessFailures { container, generation, in_a_row, message } =
            sidecar.call(&Call { route: routes::PRESTOP, timeout, ..Call::default() })?;
        if in_a_row < self.threshold.max(1) {
            return Ok(false);
        }
        let (at, left) =
            (state::timestamp(state::now()), self.timeout.saturating_sub(started.elapsed()));
        let keep = Keep::BothEnds(dumps::MAX_BYTES - HEADING_BYTES);
        let result = command::run(self.program, self.arguments, left, keep, generation);
        let ending = match check::command::outcome(&result).reason() {
            Some(reason) => reason.fact.clone(),
            None => format!("`{}` succeeded", text::one_line(&result.program, 100)),
        };
        let mut dump = format!(
            "=== {container}, generation {generation}, at {at}\n=== {message}\n=== {ending}\n{}",
            redact::credentials(&result.output)
        );
        // Each byte that was not UTF-8 has grown to three.
        dump.truncate(dump.floor_char_boundary(dumps::MAX_BYTES));
        folder.save_dump(&container, dump.as_bytes())?;
        Ok(true)
    }
}
