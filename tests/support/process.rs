//! Runs programs, and looks at running ones.

use std::{
    ffi::OsStr,
    io::Write,
    path::Path,
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use rustix::process::{Pid, Signal, kill_process};

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// The output of a run that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.out
    }
}

/// `READYLATCH_BINARY` names another build, such as the static one.
pub fn binary() -> String {
    std::env::var("READYLATCH_BINARY")
        .unwrap_or_else(|_| option_env!("CARGO_BIN_EXE_readylatch").unwrap_or("readylatch").into())
}

/// A hook leaves a resident, which in a pod ends with its container. Here, a shell kills whatever has
/// this variable once the tests have exited, which closes its input.
static CLEAN_UP: LazyLock<(String, Child)> = LazyLock::new(|| {
    let id = fastrand::u64(..).to_string();
    let script = "cat; grep -lsxz TEST_RUN=$0 /proc/*/environ | cut -d/ -f3 | xargs -r kill -KILL";
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script, &id])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    (id, shell.spawn().unwrap())
});

/// A program whose descendants do not outlive the tests.
pub fn contained(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("TEST_RUN", &CLEAN_UP.0);
    command
}

/// The binary, with arguments that are split at spaces.
pub fn readylatch(arguments: &str) -> Command {
    // `READYLATCH_POD_BINARY` names the build that a sidecar runs, if that is another.
    let for_sidecars =
        std::env::var("READYLATCH_POD_BINARY").ok().filter(|_| arguments.starts_with("serve"));
    let mut command = contained(for_sidecars.unwrap_or_else(binary));
    command.args(arguments.split_whitespace());
    command.env_remove("POD_IP").env_remove("KUBERNETES_SERVICE_HOST");
    // The developer's own cluster must never be called.
    if arguments.starts_with("webhook") || arguments.starts_with("controller") {
        command.env("KUBECONFIG", "/dev/null").env_remove("HTTPS_PROXY").env_remove("https_proxy");
    }
    command
}

pub fn run(command: &mut Command) -> Ran {
    run_with_input(command, b"")
}

/// A probe waits 400 ms at most for the sidecar, and then decides alone. This runs it until it has not.
pub fn answered(mut probe: impl FnMut() -> Ran) -> Ran {
    let mut ran = None;
    super::eventually("the sidecar answers", || {
        !ran.insert(probe()).out.contains("the sidecar does not answer")
    });
    ran.unwrap()
}

pub fn run_with_input(command: &mut Command, input: &[u8]) -> Ran {
    let spawned =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child =
        spawned.unwrap_or_else(|error| panic!("can't run {:?}: {error}", command.get_program()));
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        code: output.status.code().unwrap_or(-1),
        out: text(&output.stdout),
        err: text(&output.stderr),
    }
}

/// The letter that `ps` shows, such as `T` for stopped and `Z` for a zombie.
pub fn state_of(pid: Pid) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// A number in /proc/PID/status, such as `VmRSS` (in KiB) or `Threads`.
pub fn status_of(id: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Every live process whose working directory is this folder, or that is ours and has left it, with its command line.
pub fn processes_in(folder: &Path) -> Vec<(Pid, String)> {
    let found = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let words = std::fs::read_to_string(entry.path().join("cmdline")).ok()?;
        let variables = std::fs::read_to_string(entry.path().join("environ")).unwrap_or_default();
        let has_left =
            variables.contains(&format!("READYLATCH_WORKING_DIR={}\0", folder.display()));
        (has_left || std::fs::read_link(entry.path().join("cwd")).ok()? == folder)
            .then_some((pid, words))
    });
    found.collect()
}

/// Some may end by themselves meanwhile.
pub fn kill_all_in(folder: &Path) {
    processes_in(folder).into_iter().for_each(|(pid, _)| _ = kill_process(pid, Signal::KILL));
}

pub fn is_running(pid: Pid) -> bool {
    state_of(pid).is_some_and(|state| state != 'Z')
}

/// A child that is killed when this is dropped.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .spawn()
                .unwrap_or_else(|error| panic!("can't run {:?}: {error}", command.get_program())),
        )
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn child(&self) -> Option<Pid> {
        let children = format!("/proc/{0}/task/{0}/children", self.0.id());
        Pid::from_raw(std::fs::read_to_string(children).unwrap().trim().parse().ok()?)
    }

    pub fn status(&self, field: &str) -> u64 {
        status_of(self.0.id(), field)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
