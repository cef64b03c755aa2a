//! Arguments in, exit code out: 0 fine, 1 failed, 2 bad usage or configuration.

mod check;
mod completions;
mod inject;
mod logging;
mod pause;
mod poststart;
mod probe;
mod serve;
mod sidecar;
mod status;
mod wait;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::ExitCode,
};

use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, Parser, builder::BoolishValueParser,
    error::ErrorKind,
};

use crate::{
    api::{routes, text},
    check::runtime,
    client::{command::DISCARD_INPUT, hidden},
};

/// Holds a container's liveness probe until the app has been ready, and says why a probe failed.
#[derive(Parser)]
#[command(name = "readylatch", version)]
enum Command {
    /// Run the sidecar
    Serve(Box<serve::Arguments>),
    /// Wait until the sidecar answers: its own postStart hook
    Wait(wait::Arguments),
    /// Start a new generation, then run the app's own hook: the app's postStart hook
    Poststart(poststart::Arguments),
    /// Ask the gate, or wrap the app's own command: an exec probe
    Probe(probe::Arguments),
    /// Show what state each container is in, why, and why it was restarted
    Status(status::Arguments),
    /// Let liveness pass for a while, whatever the app does
    Pause(pause::Arguments),
    /// Fail readiness for a while, to take the pod out of its Services
    Drain(pause::Arguments),
    /// End a pause or a drain early
    Resume(pause::ResumeArguments),
    /// Run one check and say what it found
    Check(check::Arguments),
    /// Put the sidecar in front of the probes of the workloads in some manifests
    Inject(Box<inject::InjectArguments>),
    /// Give back the manifests as they were before inject
    Eject(inject::EjectArguments),
    /// Print a shell's completion script
    Completions(completions::Arguments),
    #[command(name = DISCARD_INPUT, hide = true)]
    DiscardInput,
}

enum CliError {
    Failed(String),
    Usage(String),
    /// The command has already said why.
    AlreadyReported,
}

/// Runs the `readylatch` command with this process's arguments.
pub fn main() -> ExitCode {
    let (code, message) = match parse().and_then(run) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(CliError::AlreadyReported) => return ExitCode::FAILURE,
        Err(CliError::Failed(message)) => (1, message),
        Err(CliError::Usage(message)) => (2, message),
    };
    note(&message);
    ExitCode::from(code)
}

fn run(command: Option<Command>) -> Result<(), CliError> {
    match command {
        None => Ok(()),
        Some(Command::Serve(arguments)) => block_on(serve::run(*arguments)),
        Some(Command::Wait(arguments)) => block_on(wait::run(arguments)),
        Some(Command::Poststart(arguments)) => poststart::run(arguments),
        Some(Command::Probe(arguments)) => probe::run(arguments),
        Some(Command::Status(arguments)) => block_on(status::run(arguments)),
        Some(Command::Pause(arguments)) => block_on(pause::begin(routes::PAUSE, arguments)),
        Some(Command::Drain(arguments)) => block_on(pause::begin(routes::DRAIN, arguments)),
        Some(Command::Resume(arguments)) => block_on(pause::resume(arguments)),
        Some(Command::Check(arguments)) => block_on(check::run(arguments)),
        Some(Command::Inject(arguments)) => inject::inject(*arguments),
        Some(Command::Eject(arguments)) => inject::eject(&arguments),
        Some(Command::Completions(arguments)) => completions::run(&arguments, definition()),
        Some(Command::DiscardInput) => io::copy(&mut io::stdin(), &mut io::sink())
            .map(drop)
            .map_err(|_| CliError::AlreadyReported),
    }
}

/// Our arguments, less the program's name. The commands that run in the app's container first
/// start again with theirs hidden, and go on in plain sight only if that fails.
fn arguments() -> Vec<OsString> {
    hidden::arguments().unwrap_or_else(|| {
        let arguments = Vec::from_iter(std::env::args_os().skip(1));
        if arguments.first().is_some_and(|command| command == "probe" || command == "poststart") {
            hidden::this_program(&arguments).map(|mut again| again.exec()).ok();
        }
        arguments
    })
}

/// `None` if help or the version was asked for, and has been printed.
fn parse() -> Result<Option<Command>, CliError> {
    let words = ["readylatch".into()].into_iter().chain(arguments());
    let matches = definition().try_get_matches_from(words);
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
            let lines = rendered
                .lines()
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            let words = lines.flat_map(str::split_whitespace).skip(1).map(without_login);
            Err(CliError::Usage(format!(
                "{} (see --help)",
                text::one_line(&words.collect::<Vec<_>>().join(" "), 500)
            )))
        }
    })
}

/// clap repeats a stray argument, which may be a URL with a password.
fn without_login(word: &str) -> String {
    match (word.split_once("://"), word.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, rest))) => format!("{scheme}://{rest}"),
        _ => word.to_owned(),
    }
}

fn definition() -> clap::Command {
    Command::command().mut_subcommands(|command| command.mut_args(with_variable))
}

/// Every flag has a `READYLATCH_*` variable.
fn with_variable(flag: Arg) -> Arg {
    let Some(name) = flag.get_long() else { return flag };
    let variable = format!("READYLATCH_{}", name.to_uppercase().replace('-', "_"));
    let flag =
        if flag.get_env().is_some() { flag } else { flag.env(variable) }.hide_env_values(true);
    match flag.get_action() {
        ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
        _ => flag,
    }
}

fn block_on(command: impl Future<Output = Result<(), CliError>>) -> Result<(), CliError> {
    runtime::block_on(command).map_err(cannot_start)?
}

fn cannot_start(error: io::Error) -> CliError {
    CliError::Failed(format!("can't start: {error}"))
}

fn say(line: &str) -> Result<(), CliError> {
    emit(format!("{line}\n").as_bytes())
}

fn emit(bytes: &[u8]) -> Result<(), CliError> {
    let mut output = io::stdout().lock();
    output.write_all(bytes).and_then(|()| output.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => CliError::AlreadyReported,
        _ => CliError::Failed(format!("can't write the output: {error}")),
    })
}

fn say_json(value: &impl serde::Serialize) -> Result<(), CliError> {
    say(&serde_json::to_string(value).map_err(|error| CliError::Failed(error.to_string()))?)
}

fn note(line: &str) {
    let line = format!("readylatch: {}\n", text::inert_lines(line));
    io::stderr().write_all(line.as_bytes()).ok();
}
