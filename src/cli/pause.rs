//! `pause`, `drain` and `resume`.

use std::time::Duration;

use clap::Args;
use reqwest::Method;

use super::{
    CliError, note, say,
    sidecar::{CALL_TIMEOUT, SidecarFlags},
};
use crate::api::{control::Ack, duration, routes, text};

#[derive(Args)]
pub struct Arguments {
    /// For how long, such as 30m; at most 24h
    #[arg(value_name = "D", value_parser = duration::parse_positive)]
    duration: Duration,
    #[command(flatten)]
    call: ResumeArguments,
}

#[derive(Args)]
pub struct ResumeArguments {
    /// Why, for the log and for `status`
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
    let client = arguments.sidecar.client()?;
    let query = [
        ("for", span.map(duration::exact)),
        ("reason", arguments.reason.as_deref().and_then(text::quote)),
    ];
    let ack: Ack =
        client.send(client.request(Method::POST, route, CALL_TIMEOUT).query(&query)).await?;
    if !ack.saved && span.is_some() {
        note("this is not on disk, so a restart of the sidecar would end it");
    }
    say(&text::inert_lines(&format!("{}: {}", ack.container, ack.message)))
}
