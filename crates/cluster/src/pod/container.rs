//! What the kubelet says about one container of a pod.

use std::fmt;

use inject::{view, views};
use model::Termination;
use serde::Deserialize;

use crate::time::{self, UnixTime};

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletStatus {
    pub name: String,
    /// That of its newest run, whether or not that has ended.
    #[serde(rename = "containerID")]
    container_id: String,
    pub started: Option<bool>,
    pub ready: bool,
    pub restart_count: u64,
    pub state: State,
    last_state: State,
}

views! {
    /// At most one field is set.
    pub struct State { waiting: Option<Waiting>, running: Option<Running>, terminated: Option<Termination> }
    pub struct Running { started_at: String }
    pub struct Waiting { reason: String, message: Option<String> }
}

impl KubeletStatus {
    /// `None` unless it is running.
    pub fn started_at(&self) -> Option<UnixTime> {
        time::parse(&self.state.running.as_ref()?.started_at)
    }

    pub fn is_down(&self) -> bool {
        self.state.waiting.is_some() || self.state.terminated.is_some()
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        self.state.waiting.as_ref()
    }

    /// That of the newest run that has ended.
    pub fn termination(&self) -> Option<&Termination> {
        self.state.terminated.as_ref().or(self.last_state.terminated.as_ref())
    }

    /// How the run before the newest ended, and how the newest did. While the kubelet backs off, it
    /// shows the newest run as the last state, and the one before is no longer there. For a container that
    /// has left the runtime, it makes up a last state with no ID, and counts a restart.
    pub fn last_two_endings(&self) -> [Option<&Termination>; 2] {
        match (&self.last_state.terminated, self.waiting()) {
            (Some(last), Some(_))
                if last.container_id == self.container_id && !last.container_id.is_empty() =>
            {
                [None, Some(last)]
            }
            (last, _) => [last.as_ref(), self.state.terminated.as_ref()],
        }
    }

    /// How many times the container has been started.
    pub fn runs(&self) -> u64 {
        self.restart_count + u64::from(self.waiting().is_none() || self.termination().is_some())
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.reason)?;
        self.message.iter().try_for_each(|message| write!(f, ": {message}"))
    }
}

/// What a container waits with when its postStart hook has failed.
pub(crate) const HOOK_ERROR: &str = "PostStartHookError";

/// Whether the error of containerd, CRI-O or runc says that the container was no longer there to run a hook in.
pub(crate) fn had_stopped(error: &str) -> bool {
    let words = [
        "stopped",
        "EXITED",
        "no running task",
        "setns",
        "namespace path",
        "deleted state",
        "not created or running",
    ];
    words.iter().any(|it| error.contains(it))
}

/// The kubelet's message about a hook, without the command, which may hold the app's secrets.
pub(crate) fn hook_error(message: &str) -> &str {
    let error = message.split_once("failed - error: ").map_or(message, |(_, error)| error);
    let error = error.get(error.rfind("' exited with ").map_or(0, |at| at + 2)..).unwrap_or(error);
    // The hook's output follows once more.
    error
        .rsplit_once(", message: \"")
        .map_or(error, |(error, _)| error)
        .trim_end_matches([':', ' ', '\n'])
}
