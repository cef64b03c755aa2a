use std::{ffi::OsString, os::unix::process::CommandExt, thread::sleep, time::Duration};

use clap::Args;
use serde::Deserialize;

use super::{CliError, note, sidecar::SidecarFlags};
use crate::{
    check,
    client::{hidden, hook},
    config::{check_spec::HttpGet, flags::AppHostFlag},
};

#[derive(Args)]
pub struct Arguments {
    /// Also pause liveness for this long
    #[arg(long, value_name = "D")]
    pause: Option<String>,
    /// The sidecar's token, if this caller has no control
    #[arg(long, value_name = "TOKEN")]
    hook_token: Option<String>,
    /// The app's own httpGet or sleep hook, as JSON, to run afterwards
    #[arg(long, value_name = "JSON", conflicts_with = "command")]
    then: Option<String>,
    #[command(flatten)]
    app_host: AppHostFlag,
    #[command(flatten)]
    sidecar: SidecarFlags,
    /// The app's own exec hook, which runs afterwards and gives the exit code
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Hook {
    HttpGet(HttpGet),
    Sleep { seconds: u32 },
}

pub fn run(arguments: Arguments) -> Result<(), CliError> {
    let pause = arguments.pause.as_deref().filter(|pause| !pause.is_empty());
    match arguments.sidecar.endpoint() {
        Ok(sidecar) => note(&hook::reset(&sidecar, arguments.hook_token.as_deref(), pause)),
        Err(CliError::Usage(why) | CliError::Failed(why)) => {
            note(&format!("the latch was not reset: {why}"))
        }
        Err(CliError::AlreadyReported) => {}
    }
    if let Some((program, rest)) = arguments.command.split_first() {
        let error = hidden::app_command(program, rest).exec();
        return Err(CliError::Failed(format!("can't run {}: {error}", program.display())));
    }
    let Some(json) = arguments.then else { return Ok(()) };
    let bad = |why: String| CliError::Usage(format!("--then: {why}"));
    // serde's own words might repeat a header's value.
    match serde_json::from_str(&json)
        .map_err(|e| bad(format!("not an httpGet or sleep handler, at column {}", e.column())))?
    {
        Hook::Sleep { seconds } => sleep(Duration::from_secs(seconds.into())),
        Hook::HttpGet(get) => {
            let hook =
                arguments.app_host.host().and_then(|host| get.validate(&host)).map_err(bad)?;
            check::http::call_hook(&hook).map_err(CliError::Failed)?;
        }
    }
    Ok(())
}
