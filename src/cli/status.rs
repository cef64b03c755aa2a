use std::{io::IsTerminal, time::Duration};

use clap::Args;
use reqwest::Method;

use super::{
    CliError, note, say, say_json,
    sidecar::{CALL_TIMEOUT, SidecarFlags},
};
use crate::{
    api::{routes, status::SidecarStatus},
    client::{CallError, screen},
};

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
        match client
            .send::<SidecarStatus>(client.request(Method::GET, routes::STATUS, CALL_TIMEOUT))
            .await
        {
            Ok(status) if arguments.json => say_json(&status)?,
            Ok(status) => say(&format!("{before}{}{after}", screen::render(&status, has_colour)))?,
            Err(CallError::Down(why)) if arguments.watch => note(&why),
            Err(error) => return Err(error.into()),
        }
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
