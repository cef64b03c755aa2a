//! Reads the containers' states from a sidecar's log, in either format. The sidecar's `state_log` writes them.

use std::collections::BTreeMap;

use model::{Cause, Phase, STATE_IS_LOGGED_EVERY, Symptom};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    pod::{KubeletStatus, LivePod},
    time::{self, UnixTime, rfc3339},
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
    until: Option<String>,
    /// It is there if [`model::ContainerStatus::is_in_trouble`].
    pub trouble: Option<String>,
    /// It is there if a check has got an answer that a boot does not give.
    pub symptom: Option<Symptom>,
    pub version: String,
}

/// The newest of each container. If a later release has logged one that we can't read, no older one stands in for it.
pub(crate) fn states(log: &str) -> Vec<LoggedState> {
    let lines = log.lines().filter_map(fields_of).filter(|it| it.get("phase").is_some());
    let newest =
        BTreeMap::from_iter(lines.map(|it| (it.get("container").map(Value::to_string), it)));
    newest.into_values().filter_map(LoggedState::read).collect()
}

/// An app's words may look like fields or like a whole line. But they never begin a message, and the fields come last.
fn fields_of(line: &str) -> Option<Value> {
    serde_json::from_str(line).ok().or_else(|| {
        let (timestamp, rest) = line.split_once("  INFO ")?;
        let (message, fields) = rest.split_at_checked(rest.rfind(" container=")?)?;
        let fields = fields.split(' ').filter_map(|it| it.split_once('='));
        let fields = fields.map(|(name, value)| (name, value.trim_matches('"')));
        Some(Value::from_iter(fields.chain([("timestamp", timestamp), ("message", message)])))
    })
}

impl LoggedState {
    fn read(fields: Value) -> Option<Self> {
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

    /// In a sidecar that was added by hand, a gate need not have its container's name.
    pub(crate) fn is_of(&self, pod: &LivePod, app: &KubeletStatus) -> bool {
        pod.container_of_gate(&self.container).is_some_and(|it| it.name == app.name)
    }

    /// Whether it is about the run that the kubelet has now.
    pub(crate) fn is_about(&self, kubelet: &KubeletStatus) -> bool {
        kubelet.started_at().is_some_and(|at| at <= self.at)
    }

    /// A state in which all is well is not logged again, so the kubelet has to agree with it.
    pub(crate) fn is_current(&self, kubelet: &KubeletStatus, now: UnixTime) -> bool {
        let is_over = self.phase == Phase::Paused && self.until().is_some_and(|at| at < now);
        if self.is_well() { kubelet.ready } else { !is_over && !self.is_overdue(now) }
    }

    pub(crate) fn is_overdue(&self, now: UnixTime) -> bool {
        !self.is_well() && now >= self.at + 2 * STATE_IS_LOGGED_EVERY
    }

    pub(crate) fn until(&self) -> Option<UnixTime> {
        time::parse(self.until.as_ref()?)
    }
}
