//! `pause`, `drain` and `resume`.

use std::time::Duration;

use clap::Args;

use super::{
    error::CliError,
    flags::SidecarFlags,
    output::{note, say},
};
use crate::api::{duration, routes, text};

#[derive(Args)]
pub struct Arguments {
    /// How long it lasts, such as 30m. The most is 24h
    #[arg(value_name = "D", value_parser = duration::parse_positive)]
    duration: Duration,
    #[command(flatten)]
    call: ResumeArguments,
}

#[derive(Args)]
pub struct ResumeArguments {
    /// A reason to show in the log and in `status`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

pub async fn begin(route: &str, arguments: Arguments) -> Result<(), CliError> {
    call(route, Some(arguments.duration), arguments.call).await
}

pub async fn resume(arguments: ResumeArguments) -> Result<(), CliError> {
    call(routes::RESUME, None, arguments).await
}

async fn call(
    route: &str,
    span: Option<Duration>,
    arguments: ResumeArguments,
) -> Result<(), CliError> {
    let reason = arguments.reason.as_deref().and_then(text::quote);
    let ack = arguments.sidecar.client()?.control(route, span, reason).await?;
    if !ack.saved && span.is_some() {
        note("this is not on disk, so a restart of the sidecar would end it");
    }
    say(&text::inert_lines(&format!("{}: {}", ack.container, ack.message)))
}
