//! A *runner* does one task for the sidecar in the app's container, and exits. It is this binary
//! again, and it runs a command just as the wrapper of an exec probe does.
//!
//! With a process for each task, several can run side by side, and a timeout kills all that one of
//! them has started and nothing else.

use std::{env, ffi::OsString, process::Stdio, time::Duration};

use nix::sys::signal::SigSet;

use super::{
    command::{self, Keep},
    hidden,
};
use crate::{
    api::{
        control::{Ending, ExecResult, Task},
        duration::millis,
    },
    config,
    sidecar::check,
};

/// The hidden command of a runner that prints its result. The task and its time follow.
pub const RUN_AND_PRINT: &str = "run-and-print";

/// The runner's own part.
pub fn run(task: Task, limit: Duration) -> ExecResult {
    // The resident blocks all signals, and the app's command must not inherit that.
    SigSet::empty().thread_set_mask().ok();
    let words = match task {
        Task::Command(words) => words,
        Task::File { path, tail_bytes } => {
            let found = check::file::look_for_sidecar(&path, tail_bytes);
            return ExecResult::bare(Ending::Exited(0), found);
        }
    };
    let value_of = |name: &str| env::vars_os().find(|(key, _)| key == name)?.1.into_string().ok();
    let mut words =
        words.iter().map(|word| OsString::from(config::command::expand(word, "$", value_of)));
    let program = words.next().unwrap_or_default();
    command::run(&program, &Vec::from_iter(words), limit, Keep::Start, 0)
}

/// Starts a runner and waits for its result. This is for a standby, which has no sidecar to ask.
pub fn spawn_and_wait(task: Task, limit: Duration) -> ExecResult {
    let job = serde_json::to_string(&(task, millis(limit))).unwrap_or_default();
    let output = hidden::this_program(&[RUN_AND_PRINT, &job]).stdin(Stdio::null()).output();
    let result = output.and_then(|output| Ok(serde_json::from_slice(&output.stdout)?));
    result.unwrap_or_else(not_started)
}

/// The other side of [`spawn_and_wait`].
pub fn run_and_print(job: &str) -> Option<()> {
    let (task, limit_ms) = serde_json::from_str(job).ok()?;
    serde_json::to_writer(std::io::stdout(), &run(task, Duration::from_millis(limit_ms))).ok()
}

/// The runtime could not have started a process either, and the kubelet discards such a probe.
pub fn not_started(error: std::io::Error) -> ExecResult {
    ExecResult::bare(Ending::NotStarted(error.to_string()), String::new())
}
