//! `status` and `wait`.

use std::{io::IsTerminal, time::Duration};

use clap::Args;

use super::{
    error::CliError,
    flags::SidecarFlags,
    output::{note, say, say_json},
    screen,
};
use crate::{api::duration, client::CallError};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Arguments {
    /// Print JSON, as /status gives it
    #[arg(long)]
    json: bool,
    /// Print again every second
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let client = arguments.sidecar.client()?;
    let is_terminal = std::io::stdout().is_terminal();
    let has_colour =
        is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let (before, after) = match (arguments.watch, is_terminal) {
        (true, true) => (CLEAR_SCREEN, ""),
        (true, false) => ("", "\n"),
        (false, _) => ("", ""),
    };
    loop {
        match client.status().await {
            Ok(status) if arguments.json => say_json(&status)?,
            Ok(status) => say(&format!("{before}{}{after}", screen::render(&status, has_colour)))?,
            Err(error @ CallError::Refused(_)) => return Err(error.into()),
            Err(error) if arguments.watch => note(&error.to_string()),
            Err(error) => return Err(error.into()),
        }
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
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

pub async fn wait(WaitArguments { timeout, sidecar }: WaitArguments) -> Result<(), CliError> {
    let gave_up = |error| format!("gave up after {}: {error}", duration::rough(timeout));
    sidecar.client()?.wait(timeout).await.map_err(|error| CliError::Failed(gave_up(error)))
}
