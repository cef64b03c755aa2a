//! Arguments in, exit code out: 0 for fine, 1 for failed, and 2 for bad usage or configuration.
//!
//! Each command has a file with its flags and a `run`, which turns them into a call on another
//! folder. Only this folder prints, and only it decides an exit code.

mod check;
mod dump;
mod error;
mod flags;
mod hooks;
mod inject;
mod pause;
mod screen;
mod serve;
mod status;
mod table;
mod target;
mod webhook;

use std::{env, ffi::OsString, io, os::unix::process::CommandExt, process::ExitCode};

use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, Parser, builder::BoolishValueParser,
    error::ErrorKind,
};

use crate::{
    agent::{
        command::{self, DISCARD_INPUT},
        resident::{self, RUN, RUN_AND_PRINT, Resident, STAND_IN, STAY},
    },
    api::{
        redact,
        terminal::{CliError, emit, note, say},
        text,
    },
    sidecar::{check::runtime, state::termination_log},
};

/// The commands that the kubelet runs. The app can see their processes, and those of the sidecar too
/// if the pod shares its process namespace.
const IN_THE_POD: [&str; 5] = ["serve", "wait", "probe", "poststart", "prestop"];

/// Keeps a liveness probe from restarting an app that is still starting, and says why a probe failed.
///
/// The sidecar answers the kubelet's probes by making checks of the app. It enforces liveness only
/// once the app has been ready, which sets the latch. The app's postStart hook clears the latch at
/// each start. Begin with `readylatch inject`, which sets all of this up in a manifest.
#[derive(Parser)]
#[command(name = "readylatch", version, defer = true)]
enum Command {
    /// Run the sidecar
    Serve(Box<serve::Arguments>),
    /// Wait until the sidecar answers. This is the sidecar's own postStart hook
    Wait(status::WaitArguments),
    /// Tell the sidecar that the app has started again. This is the app's postStart hook
    Poststart(hooks::PoststartArguments),
    /// Replace a lost resident, which stands in for the sidecar and runs its commands. Run this in the app's container
    Resident(hooks::InTheApp),
    /// Run a command for evidence if liveness is ending the app. This is the app's preStop hook
    Prestop(hooks::PrestopArguments),
    /// Ask the sidecar for a verdict, or run the app's own probe command. This is an exec probe
    Probe(hooks::ProbeArguments),
    /// Show what state each container is in, why, and why it was restarted
    Status(status::Arguments),
    /// Print what the on-kill command found before each of the last restarts
    Dump(dump::Arguments),
    /// Let liveness pass for a while, whatever the app does
    Pause(pause::Arguments),
    /// Fail readiness for a while, to take the pod out of its Services
    Drain(pause::Arguments),
    /// End a pause or a drain early
    Resume(pause::Common),
    /// Run one check and say what it found
    Check(check::Arguments),
    /// Put the sidecar in front of the probes of the workloads in some manifests
    Inject(Box<inject::InjectArguments>),
    /// Give back the manifests as they were before inject
    Eject(inject::EjectArguments),
    /// Run the admission webhook, which injects pods as they are created. deploy/chart installs it
    Webhook(Box<webhook::Arguments>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the `readylatch` command with this process's arguments.
pub fn main() -> ExitCode {
    if let Some(code) = command::hidden_arguments().and_then(|arguments| run_internal(&arguments)) {
        return code;
    }
    crate::api::terminal::get_past_helm();
    let arguments = arguments();
    let (code, message) = match parse(&arguments).and_then(|command| command.map_or(Ok(()), run)) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(CliError::AlreadyReported) => return ExitCode::FAILURE,
        Err(CliError::Exited(code, _)) => return ExitCode::from(code),
        Err(CliError::Failed(message)) => (1, message),
        Err(CliError::Usage(message)) => (2, message),
    };
    note(&message);
    if arguments.first().is_some_and(|command| command == "serve") {
        termination_log::write_own(&message);
    }
    ExitCode::from(code)
}

fn run(command: Command) -> Result<(), CliError> {
    match command {
        Command::Serve(arguments) => block_on(serve::run(*arguments)),
        Command::Wait(arguments) => block_on(status::wait(arguments)),
        Command::Poststart(arguments) => hooks::poststart(arguments),
        Command::Resident(arguments) => block_on(hooks::resident(arguments)),
        Command::Prestop(arguments) => hooks::prestop(arguments),
        Command::Dump(arguments) => block_on(dump::run(arguments)),
        Command::Probe(arguments) => hooks::probe(arguments),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Pause(arguments) => block_on(pause::pause(arguments)),
        Command::Drain(arguments) => block_on(pause::drain(arguments)),
        Command::Resume(arguments) => block_on(pause::resume(arguments)),
        Command::Check(arguments) => block_on(check::run(arguments)),
        Command::Inject(arguments) => inject::inject(*arguments),
        Command::Eject(arguments) => inject::eject(&arguments),
        Command::Webhook(arguments) => block_on(webhook::run(*arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "readylatch", &mut script);
            emit(&script)
        }
    }
}

/// Our arguments, less the program's name. The commands that the kubelet runs first
/// start again with theirs hidden, and go on in plain sight only if that fails.
fn arguments() -> Vec<OsString> {
    command::hidden_arguments().unwrap_or_else(|| {
        let arguments = Vec::from_iter(env::args_os().skip(1));
        if arguments.first().is_some_and(|command| IN_THE_POD.iter().any(|it| command == it)) {
            drop(command::this_program(&arguments).exec());
        }
        arguments
    })
}

/// `None` if help or the version was asked for, and has been printed.
fn parse(arguments: &[OsString]) -> Result<Option<Command>, CliError> {
    let program = if target::is_plugin() { "kubectl readylatch" } else { "readylatch" };
    let words = Vec::from_iter([program.into()].into_iter().chain(arguments.iter().cloned()));
    let matches = definition(&words).try_get_matches_from(&words);
    let parsed = matches.and_then(|matches| Command::from_arg_matches(&matches));
    parsed.map(Some).or_else(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            say(error.to_string().trim_end()).map(|()| None)
        }
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            Err(CliError::Usage(format!("name a command\n\n{error}")))
        }
        // One line, because it ends up as a container's termination message.
        _ => {
            let rendered = error.to_string();
            let is_footer = |line: &str| line.starts_with("Usage:") || line.starts_with("For more");
            let lines = rendered.lines().take_while(|line| !is_footer(line));
            // clap repeats a stray argument, which may be a URL with a password.
            let words = Vec::from_iter(lines.flat_map(str::split_whitespace).skip(1));
            let line = text::one_line(&redact::credentials(&words.join(" ")), 500);
            Err(CliError::Usage(format!("{line} (see --help)")))
        }
    })
}

/// Only the command that is named, perhaps after `help`, gets its flags. The others' would cost
/// each probe time and each sidecar memory.
fn definition(words: &[OsString]) -> clap::Command {
    Command::command().mut_subcommands(|mut command| {
        if words.iter().take(3).any(|word| word == command.get_name()) {
            command.build();
        }
        command.mut_args(with_variable)
    })
}

/// Every flag has a `READYLATCH_*` variable.
fn with_variable(flag: Arg) -> Arg {
    let Some(name) = flag.get_long().filter(|name| *name != "help") else { return flag };
    let variable = format!("READYLATCH_{}", name.to_uppercase().replace('-', "_"));
    // For a Service named readylatch, the kubelet gives every pod READYLATCH_PORT=tcp://IP:PORT
    // (`FromServices` in pkg/kubelet/envvars/envvars.go).
    if variable.ends_with("_PORT") && env::var(&variable).is_ok_and(|value| value.contains("://")) {
        return flag;
    }
    let flag =
        if flag.get_env().is_some() { flag } else { flag.env(variable) }.hide_env_values(true);
    match flag.get_action() {
        ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
        _ => flag,
    }
}

fn block_on(command: impl Future<Output = Result<(), CliError>>) -> Result<(), CliError> {
    runtime::block_on(command).map_err(CliError::cannot_start)?
}

/// `None` if the arguments are those of an ordinary command.
fn run_internal(arguments: &[OsString]) -> Option<ExitCode> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str()).collect::<Option<_>>()?;
    let resident = |json| serde_json::from_str::<Resident>(json).ok();
    let succeeded = match words[..] {
        [DISCARD_INPUT] => io::copy(&mut io::stdin(), &mut io::sink()).ok().map(drop),
        [STAY, json, _] => resident(json).and_then(|it| it.stay().ok()),
        [STAND_IN, json, _] => resident(json).and_then(Resident::stand_in),
        [RUN, json, task] => resident(json).and_then(|it| it.run(task)),
        [RUN_AND_PRINT, job] => resident::run_and_print(job),
        _ => return None,
    };
    Some(succeeded.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}
