//! `probe`: an exec probe, which runs in the app's container.

use std::{ffi::OsString, time::Duration};

use clap::Args;

use super::{error::CliError, flags::SidecarFlags, output::say};
use crate::{
    agent::probe::Prober,
    api::{duration, probe::Probe},
};

#[derive(Args)]
pub struct Arguments {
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

pub fn run(arguments: Arguments) -> Result<(), CliError> {
    let prober = Prober::new(arguments.sidecar.endpoint()?, arguments.probe, arguments.timeout);
    let result = match arguments.command.split_first() {
        Some((program, rest)) => {
            let startup_timeout = arguments.startup_timeout.unwrap_or(arguments.timeout);
            prober.wrap(program, rest, startup_timeout, arguments.hold_timeout)
        }
        None => prober.ask(),
    };
    let result = result.map_err(CliError::cannot_start)?;
    // The exit code is the verdict, whether or not anyone reads the words.
    say(&result.output).ok();
    if result.passes { Ok(()) } else { Err(CliError::AlreadyReported) }
}
