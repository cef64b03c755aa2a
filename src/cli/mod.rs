//! Arguments in, exit code out: 0 for fine, 1 for failed, and 2 for bad usage or configuration.
//!
//! Each command's flags are turned into a call on another folder. The commands that run outside a pod
//! have their flags and their output in the crate `cluster`.

mod check;
mod control;
mod flags;
mod help;
mod hooks;
mod serve;
mod status;

use std::{env, ffi::OsString, io, os::unix::process::CommandExt, process::ExitCode};

use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, Parser, builder::BoolishValueParser,
    error::ErrorKind,
};
use model::{Intervention, redact, text};
use runtime::terminal::{CliError, block_on, note, say};

use crate::{
    agent::{
        command::{self, DISCARD_INPUT},
        resident::{self, RUN, RUN_AND_PRINT, Resident, STAND_IN, STAY},
    },
    state::termination_log,
};

/// The commands that the kubelet runs. The app can see their processes, and those of the sidecar too
/// if the pod shares its process namespace.
const IN_THE_POD: [&str; 5] = ["serve", "wait", "probe", "poststart", "prestop"];
const OUTSIDE_THE_POD: [&str; 7] =
    ["inject", "eject", "webhook", "controller", "completions", "history", "advise"];

/// Keeps a liveness probe from restarting an app that is still starting, and says why a probe failed.
///
/// The sidecar answers the kubelet's probes by making checks of the app. It enforces liveness only
/// once the app has been ready, which sets the latch. The app's postStart hook clears the latch at
/// each start. The chart's webhook sets all of this up in a cluster, and `readylatch inject` in a manifest.
#[derive(Parser)]
#[command(name = "readylatch", version, defer = true)]
enum Command {
    /// Show what state each container is in, why, and why it was restarted
    Status(status::StatusArguments),
    /// Print what the on-kill command found before each of the last restarts
    Dump(control::DumpArguments),
    /// Let liveness pass for a while, whatever the app does
    Pause(control::TimedArguments),
    /// Fail readiness for a while, to take the pod out of its Services
    Drain(control::TimedArguments),
    /// End a pause or a drain early
    Resume(control::ControlArguments),
    /// Run one check and say what it found
    Check(check::CheckArguments),
    #[cfg(feature = "kube")]
    #[command(flatten)]
    Cluster(cluster::Command),
    /// Print a shell's completion script
    #[cfg(feature = "kube")]
    Completions { shell: clap_complete::Shell },
    /// Print the version
    Version,
    /// Run the sidecar
    Serve(Box<serve::ServeArguments>),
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
}

/// Runs the `readylatch` command with this process's arguments.
pub fn main() -> ExitCode {
    if let Some(code) = command::hidden_arguments().and_then(|arguments| run_internal(&arguments)) {
        return code;
    }
    #[cfg(feature = "kube")]
    cluster::get_past_helm();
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
        Command::Wait(arguments) => status::wait(arguments),
        Command::Poststart(arguments) => hooks::poststart(arguments),
        Command::Resident(arguments) => hooks::resident(arguments),
        Command::Prestop(arguments) => hooks::prestop(arguments),
        Command::Dump(arguments) => control::dump(arguments),
        Command::Probe(arguments) => hooks::probe(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Pause(arguments) => control::pause_or_drain(Intervention::Pause, arguments),
        Command::Drain(arguments) => control::pause_or_drain(Intervention::Drain, arguments),
        Command::Resume(arguments) => control::intervene(Intervention::Resume, arguments, false),
        Command::Version => say(&format!("readylatch {}", model::VERSION)),
        Command::Check(arguments) => block_on(check::run(arguments)),
        #[cfg(feature = "kube")]
        Command::Cluster(command) => command.run(),
        #[cfg(feature = "kube")]
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "readylatch", &mut script);
            runtime::terminal::emit(&script)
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
    let program = "readylatch";
    #[cfg(feature = "kube")]
    let program = if cluster::fleet::is_plugin() { "kubectl readylatch" } else { program };
    let mut words = Vec::from_iter([program.into()].into_iter().chain(arguments.iter().cloned()));
    help::put_command_first(&mut words);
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
            let line = text::one_line(&redact::all(&words.join(" ")), 500);
            Err(CliError::Usage(format!("{line} ({})", where_to_look(arguments, error.kind()))))
        }
    })
}

/// The pod's build lacks some commands, and the flags with which others reach across pods.
fn where_to_look(arguments: &[OsString], error: ErrorKind) -> &'static str {
    let command = arguments.first().and_then(|command| command.to_str()).unwrap_or_default();
    let is_left_out = match command {
        "status" | "dump" | "pause" | "drain" | "resume" => error == ErrorKind::UnknownArgument,
        _ => OUTSIDE_THE_POD.contains(&command),
    };
    if is_left_out && !cfg!(feature = "kube") {
        "this build has only what runs inside a pod; for the rest, use readylatch on your own machine, \
         or /usr/local/bin/kubectl-readylatch in the image"
    } else {
        "see --help"
    }
}

/// Only the command that is named, perhaps after `help`, gets its flags. The others' would cost
/// each probe time and each sidecar memory.
fn definition(words: &[OsString]) -> clap::Command {
    let definition = Command::command().mut_subcommands(|mut command| {
        if words.iter().take(3).any(|word| word == command.get_name()) {
            command.build();
            command = help::with_example(command);
        }
        command.mut_args(with_variable)
    });
    let is_named = words.get(1).is_some_and(|word| definition.find_subcommand(word).is_some());
    if is_named { definition } else { help::with_pods_commands_apart(definition) }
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

/// The commands that we start for ourselves, with hidden arguments. They run for every probe or stay
/// for good, so they are spared the time and the memory of building clap's definition.
///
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
