//! What a command prints, and how it fails. Unlike `println!`, nothing here panics on a closed pipe.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use clap::{Args, ValueEnum};
use model::text;

/// Begins each line that we write to standard error.
pub const PREFIX: &str = "readylatch: ";

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    /// Exit code 1.
    #[error("{0}")]
    Failed(String),
    /// Exit code 2: the arguments, the config or the input is bad.
    #[error("{0}")]
    Usage(String),
    /// The exit code of the app's own hook, whose own output has said why.
    #[error("{1}")]
    Exited(u8, String),
    /// Exit code 1, when the command's own output has said why.
    #[error("failed")]
    AlreadyReported,
}

impl CliError {
    /// `place` is the flag, variable or file that the error is about.
    pub fn usage<E: Display>(place: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::Usage(format!("{place}: {error}"))
    }

    pub fn cannot_start(error: impl Display) -> Self {
        Self::Failed(format!("can't start: {error}"))
    }
}

/// Runs a command that needs an event loop.
pub fn block_on<T>(command: impl Future<Output = Result<T, CliError>>) -> Result<T, CliError> {
    crate::threads::block_on(command).map_err(CliError::cannot_start)?
}

pub fn say(line: &str) -> Result<(), CliError> {
    emit(format!("{line}\n").as_bytes())
}

pub fn emit(bytes: &[u8]) -> Result<(), CliError> {
    let mut output = io::stdout().lock();
    output.write_all(bytes).and_then(|()| output.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => CliError::AlreadyReported,
        _ => CliError::Failed(format!("can't write the output: {error}")),
    })
}

pub fn say_json(value: &impl serde::Serialize) -> Result<(), CliError> {
    say(&to_json(value)?)
}

pub fn to_json(value: &impl serde::Serialize) -> Result<String, CliError> {
    let json = serde_json::to_string(value).map_err(|error| CliError::Failed(error.to_string()))?;
    Ok(text::inert_json(&json))
}

/// Writes a line for a person to standard error.
pub fn note(line: &str) {
    let line = format!("{PREFIX}{}\n", text::inert_lines(line));
    io::stderr().write_all(line.as_bytes()).ok();
}

/// Passes on what another program asks of the user, which may not end its line.
pub fn prompt(text: &str) {
    io::stderr().write_all(text::inert_lines(text).as_bytes()).ok();
}

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct OutputFlags {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// As for kubectl. json is the same as --json, and wide adds columns to the table and shortens nothing
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<OutputFormat>,
    /// Leave out the table's headings
    #[arg(long)]
    pub no_headers: bool,
}

#[derive(Args)]
pub struct StatusFlags {
    #[command(flatten)]
    pub output: OutputFlags,
    /// Print again every second, or every two with a target
    #[arg(short, long)]
    pub watch: bool,
    /// Exit with 1 if a container is down, unready, or fails its liveness check
    #[arg(long, conflicts_with = "watch")]
    pub exit_code: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OutputFormat {
    Json,
    Wide,
}

impl OutputFlags {
    pub fn is_json(&self) -> bool {
        self.json || self.output == Some(OutputFormat::Json)
    }

    pub fn is_wide(&self) -> bool {
        self.output == Some(OutputFormat::Wide)
    }
}

impl StatusFlags {
    pub fn draw(&self, screen: &str) -> Result<(), CliError> {
        match (self.watch, io::stdout().is_terminal()) {
            (true, true) => say(&format!("{CLEAR_SCREEN}{screen}")),
            (true, false) => say(&format!("{screen}\n")),
            (false, _) => say(screen),
        }
    }
}
