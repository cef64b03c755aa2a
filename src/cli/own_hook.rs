//! The app's own hook. A container has one of each kind, so ours runs it afterwards.

use std::{
    ffi::OsString,
    os::unix::process::{CommandExt, ExitStatusExt},
    thread::sleep,
    time::Duration,
};

use clap::Args;
use nix::sys::signal::SigSet;
use serde::Deserialize;

use super::{error::CliError, flags::AppHostFlag};
use crate::{agent::hidden, config::check_spec::HttpGet, sidecar::check};

#[derive(Args)]
pub struct OwnHook {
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
    pub fn run_as_child(self) -> Result<(), CliError> {
        let Some((program, rest)) = self.command.split_first() else { return self.run() };
        // At the pod's limit of processes, the command can still take our place.
        let Ok(mut child) = hidden::app_command(program, rest).spawn() else { return self.run() };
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

    pub fn run(self) -> Result<(), CliError> {
        if let Some((program, rest)) = self.command.split_first() {
            let error = hidden::app_command(program, rest).exec();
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
