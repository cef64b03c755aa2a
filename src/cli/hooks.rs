//! The commands that run in the app's container: its two hooks, `probe` and `resident`. A container
//! has one hook of each kind, so ours runs the app's own afterwards.

use std::{
    ffi::OsString,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    thread::sleep,
    time::Duration,
};

use clap::Args;
use model::{
    Probe,
    config::{self, HttpGet},
    duration,
};
use nix::sys::signal::SigSet;
use runtime::terminal::{CliError, note, say};
use serde::Deserialize;

use super::flags::{AppHostFlag, SidecarFlags};
use crate::{
    agent::{
        Endpoint, command,
        hooks::{self, OnKill, Reset},
        probe::Prober,
        resident::Resident,
    },
    check,
    state::termination_log,
};

#[derive(Args)]
pub(crate) struct PoststartArguments {
    /// Also pause liveness for this long
    #[arg(long, value_name = "D")]
    pause: Option<String>,
    /// The sidecar's --hook-token. It is not needed with --state-dir
    #[arg(long, value_name = "TOKEN")]
    hook_token: Option<String>,
    #[command(flatten)]
    in_the_app: InTheApp,
    #[command(flatten)]
    own_hook: OwnHook,
}

#[derive(Args)]
pub(crate) struct InTheApp {
    /// The container's terminationMessagePath, where the sidecar is to say why liveness fails. With
    /// `none` it says nothing there, as FallbackToLogsOnError needs
    #[arg(long, value_name = "PATH", default_value = termination_log::DEFAULT_PATH)]
    termination_log: OsString,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

pub(crate) fn poststart(arguments: PoststartArguments) -> Result<(), CliError> {
    let pause = arguments.pause.as_deref().filter(|pause| !pause.is_empty());
    let InTheApp { termination_log, sidecar } = arguments.in_the_app;
    let (token, log) = (arguments.hook_token.as_deref(), unless_none(&termination_log));
    // Our own failure is only reported, because the kubelet kills a container whose hook fails.
    let sidecar = sidecar.endpoint();
    match &sidecar {
        Ok(sidecar) => {
            let reset = hooks::reset(sidecar, token, pause, log);
            note(&match &reset {
                Ok(Reset::Done(ack)) => {
                    format!("{}: generation {} began", ack.container, ack.generation)
                }
                Ok(Reset::LeftAsMarker(why)) => format!("{why}; it will find the marker"),
                Err(why) => format!("the latch was not reset: {why}"),
            });
            if sidecar.folder().is_some()
                && hooks::needs_resident(sidecar, &reset)
                && let Err(why) = start_resident(sidecar, log)
            {
                note(&why.to_string());
            }
        }
        Err(why) => note(&format!("the latch was not reset: {why}")),
    }
    // The kubelet kills the app if its own hook fails, and the pod's status will not say why.
    arguments.own_hook.run_as_child().inspect_err(|error| {
        sidecar.iter().for_each(|sidecar| hooks::report_failure(sidecar, &error.to_string()));
    })
}

pub(crate) fn resident(InTheApp { termination_log, sidecar }: InTheApp) -> Result<(), CliError> {
    let sidecar = sidecar.endpoint()?;
    let Some(folder) = sidecar.folder() else {
        return Err(CliError::Usage("a resident needs --state-dir, such as /readylatch".into()));
    };
    let status = || match <[_; 1]>::try_from(sidecar.status()?.containers) {
        Ok([only]) => Ok(only),
        Err(_) => Err(CliError::Usage(
            "the sidecar watches several containers; name this one with --container".into(),
        )),
    };
    if folder.load_checks(&status()?.name).is_some_and(|checks| !checks.needs_resident()) {
        let why = "`standby` is false and no check is a command, so no resident is needed";
        return Err(CliError::Usage(why.into()));
    }
    start_resident(&sidecar, unless_none(&termination_log))?;
    for _ in 0..100 {
        sleep(Duration::from_millis(100));
        if status()?.resident_connected == Some(true) {
            return say("a resident has joined the sidecar");
        }
    }
    Err(CliError::Failed("the resident has not joined; the sidecar's log may say why".into()))
}

fn start_resident(sidecar: &Endpoint, termination_log: Option<&Path>) -> Result<(), CliError> {
    let started = Resident::start(sidecar, termination_log.map(Path::to_owned));
    started.map_err(|error| CliError::Failed(format!("can't start a resident: {error}")))
}

fn unless_none(path: &OsString) -> Option<&Path> {
    (path != "none").then_some(Path::new(path))
}

#[derive(Args)]
pub(crate) struct PrestopArguments {
    /// The command to run if liveness is what ends the app, as a JSON array
    #[arg(long, value_name = "JSON")]
    on_kill: Option<String>,
    /// The liveness probe's failureThreshold
    #[arg(long, value_name = "N", default_value_t = 3)]
    failure_threshold: u32,
    /// How long that command may take. The time comes out of the pod's grace period
    #[arg(long, value_name = "D", default_value = "15s", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[command(flatten)]
    own_hook: OwnHook,
}

pub(crate) fn prestop(arguments: PrestopArguments) -> Result<(), CliError> {
    let PrestopArguments { on_kill, failure_threshold: threshold, timeout, sidecar, own_hook } =
        arguments;
    let keep_dump = |json: String| {
        let words = config::parse_command(&json).map_err(CliError::usage("--on-kill"))?;
        let command = &Vec::from_iter(words.into_iter().map(OsString::from));
        (OnKill { command, threshold, timeout }.run_if_killed(&sidecar.endpoint()?))
            .map_err(|error| CliError::Failed(error.to_string()))
    };
    // Our own failure is only reported, because the app's hook still has to run.
    match on_kill.map(keep_dump) {
        Some(Ok(true)) => note("the on-kill command has run; see `readylatch dump`"),
        Some(Err(why)) => note(&format!("the on-kill command left no dump: {why}")),
        _ => {}
    }
    own_hook.run()
}

#[derive(Args)]
pub(crate) struct OwnHook {
    /// The app's own httpGet or sleep hook, as JSON, to run afterwards
    #[arg(long, value_name = "JSON", conflicts_with = "command")]
    then: Option<String>,
    #[command(flatten)]
    app_host: AppHostFlag,
    /// The app's own exec hook, which runs afterwards and gives the exit code
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Handler {
    HttpGet(HttpGet),
    Sleep { seconds: u32 },
}

impl OwnHook {
    /// Like [`OwnHook::run`], but returns once a command has ended too.
    pub(crate) fn run_as_child(self) -> Result<(), CliError> {
        let Some((program, rest)) = self.command.split_first() else { return self.run() };
        // At the pod's limit of processes, the command can still take our place.
        let Ok(mut child) = command::app_command(program, rest).spawn() else { return self.run() };
        // A signal that the command sends to every process must not fail the hook.
        SigSet::all().thread_block().ok();
        let status = child.wait().map_err(|error| CliError::Failed(error.to_string()))?;
        let (code, how) = match (status.code(), status.signal().unwrap_or_default()) {
            (Some(0), _) => return Ok(()),
            (Some(code), _) => (code, format!("exited with code {code}")),
            (None, signal) => (128 + signal, format!("was killed by signal {signal}")),
        };
        Err(CliError::Exited(
            u8::try_from(code).unwrap_or(1),
            format!("`{}` {how}", program.display()),
        ))
    }

    pub(crate) fn run(self) -> Result<(), CliError> {
        if let Some((program, rest)) = self.command.split_first() {
            let error = command::app_command(program, rest).exec();
            return Err(CliError::Failed(format!("can't run {}: {error}", program.display())));
        }
        let Some(json) = self.then else { return Ok(()) };
        // serde's own words might repeat a header's value.
        let handler = serde_json::from_str(&json).map_err(|error| {
            format!("not an httpGet or sleep handler, at column {}", error.column())
        });
        match handler.map_err(CliError::usage("--then"))? {
            Handler::Sleep { seconds } => sleep(Duration::from_secs(seconds.into())),
            Handler::HttpGet(get) => {
                let hook =
                    get.resolve(&self.app_host.host()?).map_err(CliError::usage("--then"))?;
                check::http::call_hook(&hook)
                    .map_err(|error| CliError::Failed(format!("GET {} {error}", hook.location)))?;
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct ProbeArguments {
    /// live, ready or startup
    #[arg(value_parser = Probe::from_word)]
    probe: Probe,
    /// How long the command or the checks may take. The default fits a probe's default second. For
    /// a longer one, make the probe's timeoutSeconds 2 more
    #[arg(long, value_name = "D", default_value = "700ms", value_parser = duration::parse_positive)]
    timeout: Duration,
    /// How long the startup checks may take. They run before a readiness command until they have
    /// passed once [default: the same as --timeout]
    #[arg(long, value_name = "D", value_parser = duration::parse_positive)]
    startup_timeout: Option<Duration>,
    /// More time for the checks of the sidecar's holds, after a liveness command has failed
    #[arg(long, value_name = "D", default_value = "0s", value_parser = duration::parse)]
    hold_timeout: Duration,
    #[command(flatten)]
    sidecar: SidecarFlags,
    /// The app's own probe command, which stands in for the sidecar's checks
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub(crate) fn probe(arguments: ProbeArguments) -> Result<(), CliError> {
    let prober = Prober::new(arguments.sidecar.endpoint()?, arguments.probe, arguments.timeout);
    let startup_timeout = arguments.startup_timeout.unwrap_or(arguments.timeout);
    let result = match &arguments.command[..] {
        [] => prober.ask(),
        words => prober.wrap(words, startup_timeout, arguments.hold_timeout),
    };
    let result = result.map_err(CliError::cannot_start)?;
    // The exit code is the verdict, whether or not anyone reads the words.
    say(&result.output).ok();
    if result.passes { Ok(()) } else { Err(CliError::AlreadyReported) }
}
