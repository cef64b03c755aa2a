//! The app's own hook. A container has one of each kind, so ours runs it afterwards.

use std::{ffi::OsString, os::unix::process::CommandExt, thread::sleep, time::Duration};

use clap::Args;
use serde::Deserialize;

use super::{error::CliError, flags::AppHostFlag};
use crate::{check, client::hidden, config::check_spec::HttpGet};

#[derive(Args)]
pub struct OwnHook {
    /// The app's own httpGet or sleep hook, as JSON, to run afterwards
    #[arg(long, value_name = "JSON", conflicts_with = "command")]
    then: Option<String>,
    #[command(flatten)]
    app_host: AppHostFlag,
    /// The app's own exec hook, which runs afterwards and gives the exit code
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Handler {
    HttpGet(HttpGet),
    Sleep { seconds: u32 },
}

impl OwnHook {
    pub fn run(self) -> Result<(), CliError> {
        if let Some((program, rest)) = self.command.split_first() {
            let error = hidden::app_command(program, rest).exec();
            return Err(CliError::Failed(format!("can't run {}: {error}", program.display())));
        }
        let Some(json) = self.then else { return Ok(()) };
        // serde's own words might repeat a header's value.
        let handler = serde_json::from_str(&json).map_err(|error| {
            format!("not an httpGet or sleep handler, at column {}", error.column())
        });
        match handler.map_err(CliError::usage("--then"))? {
            Handler::Sleep { seconds } => sleep(Duration::from_secs(seconds.into())),
            Handler::HttpGet(get) => {
                let hook =
                    get.resolve(&self.app_host.host()?).map_err(CliError::usage("--then"))?;
                check::http::call_hook(&hook)
                    .map_err(|error| CliError::Failed(format!("GET {} {error}", hook.location)))?;
            }
        }
        Ok(())
    }
}
