//! The bodies of control calls.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

use super::{
    probe::{Detail, Report},
    routes,
};
use crate::Probe;

/// The hook passes open files with its call, and names them in the parameter `files`. All but this
/// one are named as in its cgroup.
pub const TERMINATION_LOG: &str = "termination-log";
pub const MAX_PASSED_FILES: usize = 16;

/// The answer to `/poststart`, `/pause`, `/drain` and `/resume`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ack {
    pub container: String,
    pub generation: u64,
    pub latched: bool,
    pub message: String,
    /// Whether the change would survive a restart of the sidecar.
    pub saved: bool,
    /// The hook is to leave a resident.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_resident: bool,
}

/// The answer to `/prestop`, from which the hook tells whether liveness is what ends the app.
#[derive(Debug, Serialize, Deserialize)]
pub struct LivenessFailures {
    pub container: String,
    pub generation: u64,
    pub in_a_row: u32,
    /// Why they failed.
    pub message: String,
}

/// The answer to a call that was not carried out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub error: RefusalReason,
    pub message: String,
    pub version: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<String>,
}

/// It is also the `reason` label of `readylatch_refused_calls_total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum RefusalReason {
    Forbidden,
    BadToken,
    UnknownContainer,
    UnknownRoute,
    BadRequest,
    /// A pause or a drain would have no effect, because that probe does not ask the sidecar.
    NotOurProbe,
}

/// What the gate tells `readylatch probe` before the app's own command is run.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExecStep {
    /// The gate has decided without the command.
    Decided(Report),
    Run {
        generation: u64,
    },
}

/// The answer to `/resident`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Joined {
    /// If not, a newer resident has joined, and this one is to exit.
    pub accepted: bool,
    /// `None` if the resident is not to stand in for the sidecar.
    pub standby: Option<StandbySettings>,
}

/// How the sidecar's port is to be served while the sidecar is down.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StandbySettings {
    pub address: SocketAddr,
    pub detail: Detail,
}

/// A line that the sidecar writes to the resident's pipe.
#[derive(Serialize, Deserialize)]
pub struct RunTask {
    pub id: u64,
    #[serde(flatten)]
    pub task: Task,
    pub timeout_ms: u64,
    /// By the monotonic clock. After this nobody waits for the result.
    pub expires_at_ms: u64,
}

/// Something that can only be done in the app's container. A command may hold a password, so this
/// is not `Debug`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Command(Vec<String>),
    /// Look at a file that the sidecar's user may not, and read this much of its end.
    File {
        path: PathBuf,
        tail_bytes: u64,
    },
}

/// How the app's own command ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecResult {
    pub generation: u64,
    /// The program's name alone: its arguments may hold a password.
    pub program: String,
    /// The plain words of the whole command, if it has printed nothing.
    #[serde(default)]
    pub silent_command: Option<String>,
    pub ending: Exit,
    pub output: String,
    pub duration_ms: u64,
}

impl ExecResult {
    /// For a task that is no command, or whose command was never run.
    pub fn bare(ending: Exit, output: String) -> Self {
        Self {
            generation: 0,
            program: String::new(),
            silent_command: None,
            ending,
            output,
            duration_ms: 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Exited(i32),
    Signalled(i32),
    TimedOut {
        after_ms: u64,
    },
    /// There is no such program, or it may not be run.
    NotStarted(String),
    /// The program was found, but the kernel can't load it or its interpreter.
    NotLoaded(String),
}

/// What a person asks of a gate.
#[derive(Clone, Copy, PartialEq)]
pub enum Intervention {
    Pause(Duration),
    Drain(Duration),
    Resume,
}

impl Intervention {
    /// The name of its command, its route, and its duration.
    pub fn parts(self) -> (&'static str, &'static str, Option<Duration>) {
        match self {
            Self::Pause(span) => ("pause", routes::PAUSE, Some(span)),
            Self::Drain(span) => ("drain", routes::DRAIN, Some(span)),
            Self::Resume => ("resume", routes::RESUME, None),
        }
    }
}

/// A pause acts through the liveness probe, and a drain through the readiness probe.
#[derive(Debug, thiserror::Error)]
#[error("it would have no effect, because {container} has no {probe}Probe that asks the sidecar")]
pub struct NotOurProbe {
    pub probe: Probe,
    pub container: String,
}
