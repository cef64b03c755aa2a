//! `prestop`: the app's preStop hook, which runs in the app's container.

use std::{ffi::OsString, time::Duration};

use clap::Args;

use super::{error::CliError, flags::SidecarFlags, output::note, own_hook::OwnHook};
use crate::{agent::on_kill::OnKill, api::duration, config::command};

#[derive(Args)]
pub struct Arguments {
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

pub fn run(arguments: Arguments) -> Result<(), CliError> {
    let Arguments { on_kill, failure_threshold: threshold, timeout, sidecar, own_hook } = arguments;
    let keep_evidence = |json: String| {
        let words = command::parse(&json).map_err(CliError::usage("--on-kill"))?;
        let words = Vec::from_iter(words.into_iter().map(OsString::from));
        let Some((program, arguments)) = words.split_first() else { return Ok(false) };
        (OnKill { program, arguments, threshold, timeout }.run_if_killed(&sidecar.endpoint()?))
            .map_err(|error| CliError::Failed(error.to_string()))
    };
    // Our own failure is only reported, because the app's hook still has to run.
    match on_kill.map(keep_evidence) {
        Some(Ok(true)) => note("the on-kill command has run; see `readylatch dump`"),
        Some(Err(why)) => note(&format!("the on-kill command left no dump: {why}")),
        _ => {}
    }
    own_hook.run()
}
