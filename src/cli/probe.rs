use std::{ffi::OsString, time::Duration};

use clap::Args;

use super::{CliError, cannot_start, say, sidecar::SidecarFlags};
use crate::{
    api::{duration, probe::Probe},
    client::probe::Prober,
};

#[derive(Args)]
pub struct Arguments {
    /// live, ready or startup
    #[arg(value_parser = Probe::from_word)]
    probe: Probe,
    /// Time for the command or the checks. With the default, the probe ends within 900ms, plus any
    /// --startup-timeout; for a longer one, make the kubelet's timeoutSeconds 2 more
    #[arg(long, value_name = "D", default_value = "700ms", value_parser = duration::parse_positive)]
    timeout: Duration,
    /// Further time for the startup checks that run before a readiness command until the latch is
    /// set [default: as --timeout]
    #[arg(long, value_name = "D", value_parser = duration::parse_positive)]
    startup_timeout: Option<Duration>,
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
            prober.wrap(program, rest, arguments.startup_timeout.unwrap_or(arguments.timeout))
        }
        None => prober.ask(),
    };
    let result = result.map_err(cannot_start)?;
    // The exit code is the verdict, whether or not anyone reads the words.
    say(&result.output).ok();
    if result.passes { Ok(()) } else { Err(CliError::AlreadyReported) }
}
