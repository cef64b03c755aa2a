//! Standard output and standard error. Unlike `println!`, these never panic on a closed pipe.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::unix::process::parent_id,
};

use super::text;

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
    let line = format!("readylatch: {}\n", text::inert_lines(line));
    io::stderr().write_all(line.as_bytes()).ok();
}

/// Passes on what another program asks of the user, which may not end its line.
pub fn prompt(text: &str) {
    io::stderr().write_all(text::inert_lines(text).as_bytes()).ok();
}

/// Helm 4 throws away a post-renderer's standard error, even if it fails. So as its plugin we
/// write to Helm's own standard error, or to the terminal where there is no /proc.
pub fn get_past_helm() {
    if std::env::var_os("HELM_PLUGIN_NAME").is_some() {
        let open = |path: &str| File::options().append(true).open(path);
        let helms = open(&format!("/proc/{}/fd/2", parent_id())).or_else(|_| open("/dev/tty"));
        helms.map(rustix::stdio::dup2_stderr).ok();
    }
}
