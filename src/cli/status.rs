//! `status` and `wait`.

use std::{io::IsTerminal, time::Duration};

use clap::Args;
use tokio::time::{Instant, sleep};

use super::{flags::SidecarFlags, screen};
#[cfg(feature = "kube")]
use crate::kube::fleet::{self, TargetFlags};
use crate::{
    agent::CallError,
    api::{
        duration,
        terminal::{CliError, OutputFlags, note, say_json},
    },
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[cfg(feature = "kube")]
    #[command(flatten)]
    target: TargetFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let output = &arguments.output;
    #[cfg(feature = "kube")]
    if let Some(cluster) = arguments.target.cluster(arguments.sidecar.container()?) {
        return fleet::status(&cluster, output).await;
    }
    let client = arguments.sidecar.client()?;
    let has_colour = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    loop {
        match client.status().await {
            Ok(status) if output.is_json() => say_json(&status)?,
            Ok(status) => output.draw(&screen::render(&status, has_colour))?,
            Err(error @ CallError::Refused(_)) => return Err(error.into()),
            Err(error) if output.watch => note(&error.to_string()),
            Err(error) => return Err(error.into()),
        }
        if !output.watch {
            return Ok(());
        }
        sleep(Duration::from_secs(1)).await;
    }
}

#[derive(Args)]
pub struct WaitArguments {
    /// Give up after this long
    // It runs in the sidecar's container, where READYLATCH_TIMEOUT is meant for checks.
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::parse, env = "READYLATCH_WAIT_TIMEOUT")]
    timeout: Duration,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

/// The state folder of a sandboxed pod may hold no socket, so the port counts too.
pub async fn wait(WaitArguments { timeout, sidecar }: WaitArguments) -> Result<(), CliError> {
    let (by_address, preferred) = (sidecar.without_folder().client()?, sidecar.client()?);
    let started = Instant::now();
    loop {
        let left = || timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(50));
        match preferred.ping(left()).await {
            Ok(()) => return Ok(()),
            Err(_) if by_address.ping(left().min(Duration::from_secs(1))).await.is_ok() => {
                return Ok(());
            }
            Err(error) if started.elapsed() >= timeout => {
                let timeout = duration::rough(timeout);
                return Err(CliError::Failed(format!("gave up after {timeout}: {error}")));
            }
            // Every millisecond here is added to the pod's start.
            Err(_) => sleep(Duration::from_millis(10)).await,
        }
    }
}
