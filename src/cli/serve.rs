use clap::Args;

use super::{CliError, logging::LogFlags};
use crate::{config::flags::ServeFlags, server};

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    flags: ServeFlags,
    #[command(flatten, next_help_heading = "Log")]
    log: LogFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let config = arguments.flags.into_config().map_err(CliError::Usage)?;
    arguments.log.install();
    server::serve(config).await.map_err(CliError::Failed)
}
