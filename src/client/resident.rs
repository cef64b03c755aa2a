//! The resident: an idle process in the app's container, which runs commands for the sidecar.
//!
//! Nearly all the cost of an exec probe is the runtime's work in starting a process in the
//! container. A process that is already there needs only a fork.
//!
//! The resident blocks on a pipe, whose other end it has passed to the sidecar. For each line it
//! starts a *runner*, which is this binary again, and which runs the command just as the wrapper of
//! an exec probe does. With a process for each command, several can run side by side, and a timeout
//! kills all that one of them has started and nothing else.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, BufRead, BufReader, PipeReader},
    os::fd::AsFd,
    path::Path,
    process::Stdio,
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::process::{WaitOptions, setsid, wait};

use super::{
    blocking::Call,
    command::{self, Keep},
    endpoint::{CallError, Endpoint, Place},
    hidden, hook,
};
use crate::{
    api::{
        control::{Ending, ExecResult, Joined, RunCommand},
        routes,
    },
    config,
    state::{self, Folder},
};

/// The hidden commands. Each is followed by the folder, the container, and one more word.
pub const STAY: &str = "stay-resident";
pub const RUN: &str = "run-command";
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The bounds on the wait between attempts to join a sidecar that is down.
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub struct Resident {
    pub folder: Folder,
    pub container: Option<String>,
}

impl Resident {
    /// Returns at once. The new process holds none of our output, which the runtime would wait for.
    pub fn start(&self, termination_log: Option<&Path>) -> io::Result<()> {
        self.spawn(STAY, termination_log.map(Path::as_os_str).unwrap_or_default())
    }

    fn spawn(&self, command: &str, word: &OsStr) -> io::Result<()> {
        let container = self.container.as_deref().unwrap_or_default();
        let words = [command.as_ref(), self.folder.0.as_os_str(), container.as_ref(), word];
        let mut process = hidden::this_program(&words);
        process.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
    }

    fn sidecar(&self) -> Endpoint {
        Endpoint { place: Place::Folder(self.folder.clone()), container: self.container.clone() }
    }

    /// Returns when a newer resident has taken over, or the state folder has gone.
    pub fn stay(&self, termination_log: Option<&Path>) -> io::Result<()> {
        std::sync::LazyLock::force(&hidden::OWN_PATH);
        // A signal to the hook's process group is not meant for us.
        setsid().ok();
        let reaper = start_reaper()?;
        // The random part settles a tie between two hooks.
        let rank = state::now().0 << 16 | u64::from(fastrand::u16(..));
        let mut wait = FIRST_WAIT;
        while self.folder.0.is_dir() {
            match self.join(rank, termination_log) {
                Ok(Some(requests)) => {
                    for line in BufReader::new(requests).lines().map_while(Result::ok) {
                        self.start_runner(&line);
                        reaper.send(()).ok();
                    }
                    wait = FIRST_WAIT;
                }
                Ok(None) | Err(CallError::Refused(_)) => break,
                Err(_) => wait = LONGEST_WAIT.min(wait * 2),
            }
            thread::sleep(wait);
        }
        Ok(())
    }

    /// The pipe ends when the sidecar does. A restarted one has lost the hook's files, so they go
    /// with each call.
    fn join(
        &self,
        rank: u64,
        termination_log: Option<&Path>,
    ) -> Result<Option<PipeReader>, CallError> {
        let sidecar = self.sidecar();
        sidecar.ping(CALL_TIMEOUT)?;
        let (reader, writer) = io::pipe().map_err(|error| sidecar.down(error))?;
        let evidence = hook::open_evidence(termination_log);
        let names = Vec::from_iter(evidence.iter().map(|(name, _)| *name)).join(",");
        let files = [writer.as_fd()].into_iter().chain(evidence.iter().map(|(_, it)| it.as_fd()));
        let Joined { accepted } = sidecar.call(&Call {
            route: routes::RESIDENT,
            query: &[("id", &rank.to_string()), ("files", &names)],
            body: Some(&[]),
            files: &Vec::from_iter(files),
            timeout: CALL_TIMEOUT,
            ..Call::default()
        })?;
        Ok(accepted.then_some(reader))
    }

    fn start_runner(&self, line: &str) {
        let Ok(request) = serde_json::from_str::<RunCommand>(line) else { return };
        if state::now().0 <= request.expires_at_ms
            && let Err(error) = self.spawn(RUN, line.as_ref())
        {
            // The runtime could not have started a process either, and the kubelet discards that.
            let (program, output) = Default::default();
            let ending = Ending::NotStarted(error.to_string());
            self.report(
                request.id,
                &ExecResult { generation: 0, program, ending, output, duration_ms: 0 },
                0,
            );
        }
    }

    /// The runner's part.
    pub fn run(&self, line: &str) -> Option<()> {
        let RunCommand { id, command, timeout_ms, .. } = serde_json::from_str(line).ok()?;
        let value_of =
            |name: &str| env::vars_os().find(|(key, _)| key == name)?.1.into_string().ok();
        let words = command.iter().map(|word| config::command::expand(word, "$", value_of));
        let words = Vec::from_iter(words.map(OsString::from));
        let (program, arguments) = words.split_first()?;
        let result =
            command::run(program, arguments, Duration::from_millis(timeout_ms), Keep::Start, 0);
        self.report(id, &result, command::cpu_micros());
        Some(())
    }

    /// If this fails, the sidecar has gone, and nobody waits for the result.
    fn report(&self, id: u64, result: &ExecResult, cpu_micros: i64) {
        let call = Call {
            route: routes::RESIDENT_RESULT,
            query: &[("id", &id.to_string()), ("cpu_us", &cpu_micros.to_string())],
            body: Some(&serde_json::to_vec(result).unwrap_or_default()),
            timeout: CALL_TIMEOUT,
            ..Call::default()
        };
        self.sidecar().call::<()>(&call).ok();
    }
}

/// Reaps the runners, and any helper that a command has left, so that the container's PID 1 never
/// sees them. The thread sleeps while there is no child, until it is told of a new one.
fn start_reaper() -> io::Result<mpsc::Sender<()>> {
    command::adopt_orphans(true);
    let (sender, new_children) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        for () in &new_children {
            while wait(WaitOptions::empty()).is_ok() {
                // A helper that lives on keeps us here, and the news would pile up.
                new_children.try_iter().for_each(drop);
            }
        }
    })?;
    Ok(sender)
}
