//! Reads the containers' states from a sidecar's log, in either format. The sidecar's `state_log` writes them.

use model::{Cause, Phase, STATE_IS_LOGGED_EVERY};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    pod::KubeletStatus,
    time::{UnixTime, rfc3339},
};

#[derive(Debug, Deserialize)]
pub(crate) struct LoggedState {
    #[serde(rename = "timestamp", with = "rfc3339")]
    pub at: UnixTime,
    #[serde(rename = "message")]
    pub reason: String,
    pub container: String,
    pub phase: Phase,
    #[serde(with = "rfc3339")]
    pub since: UnixTime,
    pub hold: Option<Cause>,
    pub until: Option<String>,
    pub version: String,
}

/// The newest of each container.
pub(crate) fn states(log: &str) -> Vec<LoggedState> {
    let mut states = Vec::from_iter(log.lines().rev().filter_map(LoggedState::read));
    states.sort_by(|a, b| a.container.cmp(&b.container));
    states.dedup_by(|a, b| a.container == b.container);
    states
}

impl LoggedState {
    /// An app's words may look like fields or like a whole line. But they never begin a message, and the fields come last.
    fn read(line: &str) -> Option<Self> {
        let fields = serde_json::from_str(line).ok().or_else(|| {
            let (timestamp, rest) = line.split_once("  INFO ")?;
            let (message, fields) = rest.split_at_checked(rest.rfind(" container=")?)?;
            let fields = fields.split(' ').filter_map(|it| it.split_once('='));
            let fields = fields.map(|(name, value)| (name, value.trim_matches('"')));
            Some(Value::from_iter(fields.chain([("timestamp", timestamp), ("message", message)])))
        })?;
        let mut state = Self::deserialize(fields).ok()?;
        let reason = state.reason.strip_prefix(&format!(
            "{} is {}",
            state.container,
            state.phase.into_str()
        ))?;
        state.reason = reason.trim_start_matches(": ").into();
        Some(state)
    }

    pub(crate) fn is_well(&self) -> bool {
        self.phase == Phase::Ready && self.reason.is_empty()
    }

    /// It has to be about the run that the kubelet has now. A state in which all is well is not logged again, so
    /// the kubelet has to agree with it. Any other must not have missed its turn.
    pub(crate) fn is_current(&self, kubelet: &KubeletStatus, now: UnixTime) -> bool {
        let is_confirmed = match self.is_well() {
            true => kubelet.ready,
            false => now < self.at + 2 * STATE_IS_LOGGED_EVERY,
        };
        is_confirmed && kubelet.started_at().is_some_and(|at| at <= self.at)
    }
}
