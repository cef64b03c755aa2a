//! The resident: an idle process in the app's container, which the postStart hook leaves there.
//!
//! It blocks on a pipe, whose other end it has passed to the sidecar, and has three jobs.
//!
//! - The pipe ends when the sidecar does. The resident then binds the sidecar's port, and starts a
//!   *standby* to serve it until a new sidecar is there.
//! - It gives each new sidecar the files that show the app's vitals.
//! - For each line on the pipe it starts a `runner`. Nearly all the cost of an exec probe is the
//!   runtime's work in starting a process in the container, and this needs only a fork.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, BufRead, BufReader, PipeReader, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use model::{
    DEFAULT_CONTAINER, ExecResult, Exit, Joined, RunTask, StandbySettings, Task,
    config::{self, Listen},
    duration::millis,
    routes,
};
use nix::sys::signal::SigSet;
use runtime::{sockets, threads};
use rustix::process::{WaitOptions, setsid, wait};
use serde::{Deserialize, Serialize};

use super::{
    client::{CallError, ControlCall, Endpoint, Place},
    command::{self, Keep},
    hooks, sibling,
};
use crate::{
    check,
    recovery::{fallback, standby},
    state::{self, Folder},
};

/// The hidden commands. Each is followed by the [`Resident`] as JSON, and a runner's by its task.
pub(crate) const STAY: &str = "stay-resident";
pub(crate) const STAND_IN: &str = "stand-in";
pub(crate) const RUN: &str = "run-task";
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The bounds on the wait between attempts to join a sidecar that is down. The port may close just
/// after the pipe does, so the first waits are short.
const FIRST_WAIT: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// The kubelet's back-off is five minutes at most. A sidecar that has not answered for longer is
/// probably out of our reach, as in some sandboxes, and is tried less often.
const LONGEST_OUTAGE: Duration = Duration::from_secs(360);
const WAIT_IF_OUT_OF_REACH: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(crate) struct Resident {
    /// The state folder, as the resident and all that it starts see it.
    folder: PathBuf,
    /// If the sidecar's image is changed in a running pod, the resident that starts us is the old one.
    #[serde(default)]
    runs_commands: bool,
    container: Option<String>,
    termination_log: Option<PathBuf>,
    /// `None` until a resident of this container has joined a sidecar. That shows that the two can
    /// reach each other, and so that a port which we take can be given back.
    standby: Option<StandbySettings>,
}

impl Resident {
    /// Leaves a resident, and returns at once. It holds none of our output, which the runtime would
    /// wait for.
    pub(crate) fn start(sidecar: &Endpoint, termination_log: Option<PathBuf>) -> io::Result<()> {
        let no_folder = || io::Error::other("it needs --state-dir, such as /readylatch");
        let (folder, name) = (sidecar.folder().ok_or_else(no_folder)?, sidecar.container_name());
        let checks = name.as_ref().and_then(|name| folder.load_checks(name));
        let resident = Self {
            folder: ".".into(),
            runs_commands: checks.is_some_and(|checks| checks.has_commands()),
            container: sidecar.container.clone(),
            termination_log: termination_log.and_then(|it| std::path::absolute(it).ok()),
            standby: name.as_ref().and_then(|name| fallback::inherited_standby(folder, name)),
        };
        let mut command = resident.command(STAY, "")?;
        // An app may check that nothing else uses its working directory, so ours is the state folder.
        command
            .current_dir(&folder.0)
            .env(command::WORKING_DIR, env::current_dir().unwrap_or("/".into()));
        let exec = || {
            drop(command.exec());
            1
        };
        sibling::start(exec).or_else(|error| {
            // A child of the app's PID 1 is a risk to the app, which only its commands are worth.
            if resident.runs_commands { command.spawn().map(drop) } else { Err(error) }
        })
    }

    fn command(&self, name: &str, task: &str) -> io::Result<Command> {
        let words = [name, &serde_json::to_string(self)?, task];
        let mut command = command::this_program(&words.map(OsStr::new));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(command)
    }

    fn sidecar(&self) -> Endpoint {
        let place = Place::Folder(Folder(self.folder.clone()));
        Endpoint { place, container: self.container.clone() }
    }

    /// Returns when a newer resident has taken over, or the state folder has gone.
    pub(crate) fn stay(mut self) -> io::Result<()> {
        // A shutdown script may signal every process and wait for all to leave, so we usually give way. But
        // the app's probes must not end with a `pkill` that was meant for another.
        if self.runs_commands {
            SigSet::all().thread_block()?;
        }
        setsid().ok();
        std::sync::LazyLock::force(&command::OWN_PATH);
        let reaper = start_reaper()?;
        // The random part settles a tie between two hooks.
        let rank = state::now().0 << 16 | u64::from(fastrand::u16(..));
        let (mut wait, mut alone_since, mut standby) = (FIRST_WAIT, Instant::now(), None);
        // A folder that has been removed can still be reached by a relative path, but has no links.
        while self.folder.metadata().is_ok_and(|folder| folder.nlink() > 0) {
            match self.join(rank) {
                Ok(Some(requests)) => {
                    // A sidecar on another port has not taken the standby's. This tells it to stop.
                    standby = None;
                    for line in BufReader::new(requests).lines().map_while(Result::ok) {
                        self.start_runner(&line);
                        reaper.send(()).ok();
                    }
                    (wait, alone_since) = (FIRST_WAIT, Instant::now());
                }
                Ok(None) | Err(CallError::Refused(_)) => break,
                Err(_) => {
                    standby = standby.filter(is_open).or_else(|| {
                        let channel = self.start_standby()?;
                        reaper.send(()).ok().map(|()| channel)
                    });
                    let is_out_of_reach =
                        self.standby.is_none() && alone_since.elapsed() > LONGEST_OUTAGE;
                    thread::sleep(if is_out_of_reach { WAIT_IF_OUT_OF_REACH } else { wait });
                    wait = LONGEST_WAIT.min(wait * 2);
                }
            }
        }
        Ok(())
    }

    /// A restarted sidecar has lost the hook's files, so they go with each call. The result is `None`
    /// if a newer resident has joined.
    fn join(&mut self, rank: u64) -> Result<Option<PipeReader>, CallError> {
        let sidecar = self.sidecar();
        sidecar.ping(CALL_TIMEOUT)?;
        let (reader, writer) = io::pipe().map_err(|error| sidecar.down(error))?;
        let app_files = hooks::open_app_files(self.termination_log.as_deref());
        let names = Vec::from_iter(app_files.iter().map(|(name, _)| *name)).join(",");
        let files = [writer.as_fd()].into_iter().chain(app_files.iter().map(|(_, it)| it.as_fd()));
        let Joined { accepted, standby } = sidecar.call(&ControlCall {
            route: routes::RESIDENT,
            query: &[("id", &rank.to_string()), ("files", &names)],
            body: Some(&[]),
            files: &Vec::from_iter(files),
            timeout: CALL_TIMEOUT,
            ..ControlCall::default()
        })?;
        self.standby = standby;
        Ok(accepted.then_some(reader))
    }

    /// Returns the channel to the standby. The port can be bound only if no process of the sidecar's is
    /// left, and by only one of the pod's residents, so that settles who stands in.
    fn start_standby(&self) -> Option<UnixStream> {
        let port = sockets::bind_port(Listen::On(self.standby?.address)).ok()?;
        let (ours, theirs) = UnixStream::pair().ok()?;
        sockets::send_files(&ours, &[0], &[port.as_fd()]).ok()?;
        ours.set_nonblocking(true).ok()?;
        self.command(STAND_IN, "").ok()?.stdin(OwnedFd::from(theirs)).spawn().ok()?;
        Some(ours)
    }

    /// The standby's part.
    pub(crate) fn stand_in(self) -> Option<()> {
        let container = self.sidecar().container_name().unwrap_or(DEFAULT_CONTAINER.into());
        let (folder, detail) = (Folder(self.folder), self.standby?.detail);
        let serve = standby::stand_in(folder, &container, detail, spawn_and_wait);
        threads::block_on(serve).ok()?.ok()
    }

    fn start_runner(&self, line: &str) {
        let Ok(request) = serde_json::from_str::<RunTask>(line) else { return };
        if state::now().0 <= request.expires_at_ms
            && let Err(error) = self.command(RUN, line).and_then(|mut runner| runner.spawn())
        {
            self.report(request.id, &not_started(error), 0);
        }
    }

    /// The runner's part.
    pub(crate) fn run(&self, line: &str) -> Option<()> {
        let RunTask { id, task, timeout_ms, .. } = serde_json::from_str(line).ok()?;
        let result = run_task(task, Duration::from_millis(timeout_ms));
        self.report(id, &result, command::cpu_micros());
        Some(())
    }

    /// If this fails, the sidecar has gone, and nobody waits for the result.
    fn report(&self, id: u64, result: &ExecResult, cpu_micros: i64) {
        let call = ControlCall {
            route: routes::RESIDENT_RESULT,
            query: &[("id", &id.to_string()), ("cpu_us", &cpu_micros.to_string())],
            body: Some(&serde_json::to_vec(result).unwrap_or_default()),
            timeout: CALL_TIMEOUT,
            ..ControlCall::default()
        };
        self.sidecar().call::<()>(&call).ok();
    }
}

/// A standby sends nothing, and its end of the channel closes when it exits.
fn is_open(mut channel: &UnixStream) -> bool {
    channel.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Reaps our children, and any helper that a command has left, so that the container's PID 1 never
/// sees them. The thread sleeps while there is no child, until it is told of a new one.
fn start_reaper() -> io::Result<mpsc::Sender<()>> {
    command::adopt_orphans(true);
    let (sender, new_children) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        for () in &new_children {
            while wait(WaitOptions::empty()).is_ok() {
                // A helper that lives on keeps us in this loop, so drain the channel to keep it bounded.
                new_children.try_iter().for_each(drop);
            }
        }
    })?;
    Ok(sender)
}

/// The hidden command of a runner that prints its result. The task and its time follow.
pub(crate) const RUN_AND_PRINT: &str = "run-and-print";

/// A *runner* is this binary again, which does one task and exits. With a process for each task,
/// several can run side by side, and a timeout kills all that one of them has started and nothing else.
fn run_task(task: Task, limit: Duration) -> ExecResult {
    // The resident blocks all signals, and the app's command must not inherit that.
    SigSet::empty().thread_set_mask().ok();
    let words = match task {
        Task::Command(words) => words,
        Task::File { path, tail_bytes } => {
            let found = check::file::look_for_sidecar(&path, tail_bytes);
            return ExecResult::bare(Exit::Exited(0), found);
        }
    };
    let value_of = |name: &str| env::vars_os().find(|(key, _)| key == name)?.1.into_string().ok();
    let expanded = words.iter().map(|word| OsString::from(config::expand(word, "$", value_of)));
    let result = command::run(&Vec::from_iter(expanded), limit, Keep::Start);
    // A variable's value may be a secret, so the command is named as it was written.
    let silent_command = result.silent_command.and_then(|_| command::describe(&words.join(" ")));
    ExecResult { silent_command, ..result }
}

/// Starts a runner and waits for its result. This is for a standby, which has no sidecar to ask.
pub(crate) fn spawn_and_wait(task: Task, limit: Duration) -> ExecResult {
    let job = serde_json::to_string(&(task, millis(limit))).unwrap_or_default();
    let output = command::this_program(&[RUN_AND_PRINT, &job]).stdin(Stdio::null()).output();
    let result = output.and_then(|output| Ok(serde_json::from_slice(&output.stdout)?));
    result.unwrap_or_else(not_started)
}

/// The other side of [`spawn_and_wait`].
pub(crate) fn run_and_print(job: &str) -> Option<()> {
    let (task, limit_ms) = serde_json::from_str(job).ok()?;
    serde_json::to_writer(std::io::stdout(), &run_task(task, Duration::from_millis(limit_ms))).ok()
}

/// The runtime could not have started a process either, and the kubelet discards such a probe.
pub(crate) fn not_started(error: std::io::Error) -> ExecResult {
    ExecResult::bare(Exit::NotStarted(error.to_string()), String::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resident_of_the_last_release_can_start_this_binary() {
        let json =
            r#"{"folder":"/readylatch","container":"app","termination_log":null,"standby":null}"#;
        assert_eq!(
            serde_json::from_str::<Resident>(json).unwrap().folder,
            PathBuf::from("/readylatch")
        );
    }
}
