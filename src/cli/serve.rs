use clap::Args;

use super::{Failure, logging::LogFlags};
use crate::{config::flags::ServeFlags, server};

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    flags: ServeFlags,
    #[command(flatten, next_help_heading = "Log")]
    log: LogFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), Failure> {
    let config = arguments.flags.into_config().map_err(Failure::Usage)?;
    arguments.log.install();
    server::serve(config).await.map_err(Failure::Failed)
}
