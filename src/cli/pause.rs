//! `pause`, `drain` and `resume`.

use std::time::Duration;

use clap::Args;

use super::{
    error::CliError,
    flags::SidecarFlags,
    output::{note, say},
};
use crate::api::{duration, text};

#[derive(Args)]
pub struct Arguments {
    /// How long it lasts, such as 30m. The most is 24h
    #[arg(value_name = "D", value_parser = duration::parse_positive)]
    pub duration: Duration,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Common {
    /// A reason to show in the log and in `status`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

/// `span` is `None` for `resume`.
pub async fn run(route: &str, span: Option<Duration>, arguments: Common) -> Result<(), CliError> {
    let reason = arguments.reason.as_deref().and_then(text::quote);
    let ack = arguments.sidecar.client()?.control(route, span, reason).await?;
    if !ack.saved && span.is_some() {
        note("this is not on disk, so a restart of the sidecar would end it");
    }
    say(&text::inert_lines(&format!("{}: {}", ack.container, ack.message)))
}
