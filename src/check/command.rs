//! Runs the app's own exec probe, in the app's container, and puts its ending into words.

use std::{ffi::OsString, io, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    process::Command,
    time::{Instant, sleep, timeout},
};

use super::outcome::{Attempt, Kind, Outcome, Problem};
use crate::api::{
    cause::Cause,
    control::{Ending, ExecResult},
    duration::{self, millis},
    text,
};

/// As much as the kubelet would keep.
const MAX_OUTPUT_BYTES: usize = 10 * 1024;
/// For output still in the pipe. A child that has left the process group may never close it.
const LAST_WORDS: Duration = Duration::from_millis(20);

pub async fn run(
    program: &OsString,
    arguments: &[OsString],
    limit: Duration,
    generation: u64,
) -> ExecResult {
    let started = Instant::now();
    let mut output = Vec::new();
    let ending = supervise(program, arguments, limit, &mut output).await;
    ExecResult {
        generation,
        program: program.to_string_lossy().into_owned(),
        ending: ending.unwrap_or_else(|error| Ending::NotStarted(error.to_string())),
        output: String::from_utf8_lossy(&output).into_owned(),
        duration_ms: millis(started.elapsed()),
    }
}

async fn supervise(
    program: &OsString,
    arguments: &[OsString],
    limit: Duration,
    output: &mut Vec<u8>,
) -> io::Result<Ending> {
    let (reader, writer) = io::pipe()?;
    let mut pipe = pipe::Receiver::from_owned_fd(reader.into())?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let ending = tokio::select! {
        status = child.wait() => status.map(|status| match status.code() {
            Some(code) => Ending::Exited(code),
            None => Ending::Signalled(status.signal().unwrap_or_default()),
        }),
        () = sleep(limit) => Ok(Ending::TimedOut { after_ms: millis(limit) }),
        never = async { collect(&mut pipe, output).await; std::future::pending().await } => never,
    };
    // Also after a clean exit: children left behind would pile up, one for each probe.
    if let Some(group) = group {
        kill_process_group(group, Signal::KILL).ok();
    }
    timeout(LAST_WORDS, async { tokio::join!(collect(&mut pipe, output), child.wait()) })
        .await
        .ok();
    ending
}

/// Reads on past the limit, so that a talkative command is not blocked.
async fn collect(pipe: &mut pipe::Receiver, output: &mut Vec<u8>) {
    let mut chunk = vec![0; 16 * 1024];
    while let Ok(count @ 1..) = pipe.read(&mut chunk).await {
        output.extend(chunk.iter().take(count.min(MAX_OUTPUT_BYTES - output.len())));
    }
}

pub fn outcome(result: &ExecResult) -> Outcome {
    let failed = |predicate: String| Some(Problem::new(Cause::ExecFailed, predicate));
    let problem = match &result.ending {
        Ending::Exited(0) => None,
        Ending::Exited(code) => failed(format!("exited with code {code}")),
        Ending::Signalled(signal) => failed(format!("was killed by signal {signal}")),
        Ending::TimedOut { after_ms } => Some(Problem::timeout(&format!(
            "after {}",
            duration::rough(Duration::from_millis(*after_ms))
        ))),
        // To the kubelet a missing program is an error, and it discards those.
        Ending::NotStarted(error) => {
            failed(format!("could not be started: {}", text::one_line(error, 100)))
                .map(|problem| problem.of_kind(Kind::Inconclusive))
        }
    };
    let attempt = Attempt {
        problem: problem.map(|p| p.quoting(&result.output)),
        http_status: None,
        text: None,
    };
    let subject = format!("`{}`", text::one_line(&result.program, 100));
    Outcome::new(&subject, attempt, 1, Duration::from_millis(result.duration_ms))
}
