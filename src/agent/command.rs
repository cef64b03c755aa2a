//! Runs a command of the app's, such as its exec probe, so that neither it nor the app can tell that it is wrapped.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::{self, PipeReader, Read},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        process::{CommandExt, ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use model::{ExecResult, Exit, duration::millis, redact};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait, waitpid},
};

/// The hidden command that reads its input to the end.
pub(crate) const DISCARD_INPUT: &str = "discard-input";
const MAX_OUTPUT_BYTES: usize = 10 * 1024;
const GAP: &[u8] = b"\n[readylatch left out the middle of this output]\n";
/// For output that is on its way when the command ends. A helper may never close the pipe.
const LAST_OUTPUT_WAIT: Duration = Duration::from_millis(20);
/// The bounds on how often we look whether the command has ended. Its output also wakes us.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Which part of a long output is kept.
#[derive(Clone, Copy)]
pub(crate) enum Keep {
    /// As much of its start as the kubelet would keep.
    Start,
    /// This many bytes, with the middle left out. A thread dump ends with its deadlocks.
    BothEnds(usize),
}

/// The first of the `words` is the program.
pub(crate) fn run(words: &[OsString], limit: Duration, keep: Keep) -> ExecResult {
    let (started, mut output) = (Instant::now(), Output { pipe: None, keep, kept: Vec::new() });
    let program = words.first().cloned().unwrap_or_default();
    let arguments = words.get(1..).unwrap_or_default();
    let ending = run_to_end(app_command(&program, arguments), limit, &mut output);
    let is_silent = output.kept.trim_ascii().is_empty() && !matches!(ending, Ok(Exit::Exited(0)));
    ExecResult {
        generation: 0,
        silent_command: (is_silent && !arguments.is_empty())
            .then(|| describe(&words.join(OsStr::new(" ")).to_string_lossy()))
            .flatten(),
        program: program.to_string_lossy().into_owned(),
        ending: ending.unwrap_or_else(|error| why_not_started(&program, &error)),
        output: String::from_utf8_lossy(&output.kept).into_owned(),
        duration_ms: millis(started.elapsed()),
    }
}

/// A command line as it may be shown. Programs differ in what these flags mean, so any may bring a password.
pub(crate) fn describe(line: &str) -> Option<String> {
    let is_flag = |it: &str| {
        it.starts_with('-') && (it.ends_with(['p', 'P', 'w', 'u', 'U']) || it == "--user")
    };
    let words = line.split_whitespace().scan("", |last, word| {
        let is_value = is_flag(std::mem::replace(last, word)) && word.parse::<u16>().is_err();
        Some(if is_value { redact::REDACTED } else { word })
    });
    redact::quote(&Vec::from_iter(words).join(" "))
}

/// The CPU time of this process and of the commands that it has run, in microseconds. It is spent
/// in the app's cgroup, so the sidecar has to be told that it is not the app's.
pub(crate) fn cpu_micros() -> i64 {
    let usages = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(getrusage);
    let times = usages.into_iter().flatten().flat_map(|it| [it.user_time(), it.system_time()]);
    times.map(|time| time.num_microseconds()).sum()
}

fn why_not_started(program: &OsStr, error: &io::Error) -> Exit {
    let is_found = || match program.as_encoded_bytes().contains(&b'/') {
        true => Path::new(&env::var_os(WORKING_DIR).unwrap_or_default()).join(program).is_file(),
        false => env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(program).is_file()),
    };
    match Errno::from_io_error(error) {
        Some(Errno::NOEXEC) => Exit::NotLoaded(error.to_string()),
        Some(Errno::NOENT) if is_found() => Exit::NotLoaded("its interpreter is missing".into()),
        _ => Exit::NotStarted(error.to_string()),
    }
}

fn run_to_end(mut command: Command, limit: Duration, output: &mut Output) -> io::Result<Exit> {
    adopt_orphans(true);
    let (reader, writer) = io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).process_group(0).spawn()?;
    // It holds our copies of the pipe's writing end, which would keep the output from ever ending.
    drop(command);
    output.pipe = Some(reader);
    let ending = wait_for(&mut child, limit, output)?;
    if matches!(ending, Exit::TimedOut { .. }) {
        kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
        // Each round brings us the children of those that it has killed.
        while kill_and_reap_children() > 0 {}
    }
    output.finish();
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    // The app's own hook may take over this process, and would inherit the role.
    adopt_orphans(false);
    Ok(ending)
}

/// An orphan would go to the container's PID 1. PostgreSQL, for one, takes a killed child for a
/// crash of its own, and drops every connection. This makes orphans ours to reap instead.
#[cfg(target_os = "linux")]
pub(super) fn adopt_orphans(is_on: bool) {
    rustix::process::set_child_subreaper(is_on.then(rustix::process::getpid)).ok();
}

/// Other systems can't, and there we run in no container.
#[cfg(not(target_os = "linux"))]
pub(super) fn adopt_orphans(_: bool) {}

fn wait_for(child: &mut Child, limit: Duration, output: &mut Output) -> io::Result<Exit> {
    let started = Instant::now();
    loop {
        // The clock comes first, so that a command which ended while we were throttled counts.
        let elapsed = started.elapsed();
        if let Some(status) = child.try_wait()? {
            let signalled = || Exit::Signalled(status.signal().unwrap_or_default());
            return Ok(status.code().map_or_else(signalled, Exit::Exited));
        }
        let Some(left) = limit.checked_sub(elapsed) else {
            return Ok(Exit::TimedOut { after_ms: millis(limit) });
        };
        output.read_for((elapsed / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL).min(left));
    }
}

/// Finds those that have left the process group too, and returns how many there were.
fn kill_and_reap_children() -> usize {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let reap = |pid: &Pid| match waitpid(Some(*pid), WaitOptions::NOHANG) {
        Err(_not_our_child) => false,
        Ok(Some(_)) => true,
        Ok(None) => {
            kill_process(*pid, Signal::KILL).is_ok()
                && waitpid(Some(*pid), WaitOptions::empty()).is_ok()
        }
    };
    pids.filter(reap).count()
}

struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<PipeReader>,
    keep: Keep,
    kept: Vec<u8>,
}

impl Output {
    /// Returns as soon as something has been read. Reading goes on past the limit, so that a
    /// talkative command is not blocked.
    fn read_for(&mut self, limit: Duration) {
        let Some(pipe) = &mut self.pipe else { return std::thread::sleep(limit) };
        let timeout = Timespec::try_from(limit).unwrap_or_default();
        if poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&timeout)) != Ok(1) {
            return;
        }
        let mut chunk = [0; 16 * 1024];
        match pipe.read(&mut chunk) {
            Ok(0) | Err(_) => self.pipe = None,
            Ok(count) => self.kept.extend(chunk.iter().take(count)),
        }
        match self.keep {
            Keep::Start => self.kept.truncate(MAX_OUTPUT_BYTES),
            Keep::BothEnds(most) if self.kept.len() > most => {
                let middle = most / 2 - GAP.len()..self.kept.len() - most / 2;
                self.kept.splice(middle, GAP.iter().copied());
            }
            Keep::BothEnds(_) => {}
        }
    }

    fn finish(&mut self) {
        let started = Instant::now();
        while self.pipe.is_some()
            && let Some(left) = LAST_OUTPUT_WAIT.checked_sub(started.elapsed())
        {
            self.read_for(left);
        }
        // The command has left a helper that holds the pipe. With no reader, its next write would
        // kill it with SIGPIPE. This reader ends when the helper does.
        if let Some(pipe) = self.pipe.take() {
            let mut reader = this_program(&[DISCARD_INPUT]);
            reader.stdin(pipe).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
            reader.spawn().ok();
        }
    }
}

/// Carries our arguments, to keep them out of the process list. `pgrep -f my-worker` is a common liveness
/// probe. It would find its own words in the arguments of the `readylatch probe` that wraps it, or in
/// those of the sidecar, and pass for ever. The app's command never gets this variable.
///
/// It is encoded, because `ps e` shows variables too.
const VARIABLE: &str = "READYLATCH_HIDDEN_ARGUMENTS";

/// The app's working directory, which the resident has left.
pub(crate) const WORKING_DIR: &str = "READYLATCH_WORKING_DIR";

/// Asked once, because the answer is of no use after the file has been replaced.
pub(crate) static OWN_PATH: LazyLock<PathBuf> =
    LazyLock::new(|| env::current_exe().unwrap_or_default());

/// This binary, with arguments that only [`hidden_arguments`] can see.
pub(crate) fn this_program(arguments: &[impl AsRef<OsStr>]) -> Command {
    let words = Vec::from_iter(arguments.iter().map(|word| word.as_ref().as_bytes()));
    let mut command = Command::new(&*OWN_PATH);
    command.arg0("readylatch").env(VARIABLE, BASE64_STANDARD.encode(words.join(&0)));
    command
}

/// `None` unless this process was started by [`this_program`].
pub(crate) fn hidden_arguments() -> Option<Vec<OsString>> {
    let encoded = if env::args_os().len() == 1 { env::var_os(VARIABLE)? } else { return None };
    let bytes = BASE64_STANDARD.decode(encoded.as_bytes()).ok()?;
    Some(bytes.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect())
}

/// One of the app's own commands, with the environment that the kubelet gave us.
pub(crate) fn app_command(program: &OsStr, arguments: &[OsString]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).env_remove(VARIABLE).env_remove(WORKING_DIR);
    if let Some(folder) = env::var_os(WORKING_DIR) {
        command.current_dir(folder);
    }
    command
}
