use std::time::Duration;

use clap::Args;

use super::{CliError, sidecar::SidecarFlags};
use crate::api::duration;

#[derive(Args)]
pub struct Arguments {
    /// Give up after this long
    // It runs in the sidecar's container, where READYLATCH_TIMEOUT is meant for checks.
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::parse, env = "READYLATCH_WAIT_TIMEOUT")]
    timeout: Duration,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    arguments.sidecar.client()?.wait(arguments.timeout).await.map_err(CliError::Failed)
}
