//! `poststart`: the app's postStart hook, which runs in the app's container.

use std::{
    ffi::OsString, os::unix::process::CommandExt, path::Path, thread::sleep, time::Duration,
};

use clap::Args;
use serde::Deserialize;

use super::{
    error::CliError,
    flags::{AppHostFlag, SidecarFlags},
    output::note,
};
use crate::{
    check,
    client::{
        hidden,
        hook::{self, Reset},
    },
    config::check_spec::HttpGet,
};

#[derive(Args)]
pub struct Arguments {
    /// Also pause liveness for this long
    #[arg(long, value_name = "D")]
    pause: Option<String>,
    /// The sidecar's --hook-token. It is not needed with --state-dir
    #[arg(long, value_name = "TOKEN")]
    hook_token: Option<String>,
    /// The container's terminationMessagePath, where the sidecar is to say why liveness fails. With
    /// `none` it says nothing there, as FallbackToLogsOnError needs
    #[arg(long, value_name = "PATH", default_value = "/dev/termination-log")]
    termination_log: OsString,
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
    // Our own failure is only reported, because the kubelet kills a container whose hook fails.
    let token = arguments.hook_token.as_deref();
    let log = Some(Path::new(&arguments.termination_log)).filter(|path| *path != "none");
    note(
        &match arguments.sidecar.endpoint().map(|sidecar| hook::reset(&sidecar, token, pause, log))
        {
            Ok(Ok(Reset::Done(ack))) => {
                format!("{}: generation {} began", ack.container, ack.generation)
            }
            Ok(Ok(Reset::LeftAsMarker(why))) => format!("{why}; it will find the marker"),
            Ok(Err(why)) => format!("the latch was not reset: {why}"),
            Err(why) => format!("the latch was not reset: {why}"),
        },
    );
    if let Some((program, rest)) = arguments.command.split_first() {
        let error = hidden::app_command(program, rest).exec();
        return Err(CliError::Failed(format!("can't run {}: {error}", program.display())));
    }
    let Some(json) = arguments.then else { return Ok(()) };
    // serde's own words might repeat a header's value.
    let hook = serde_json::from_str(&json)
        .map_err(|error| format!("not an httpGet or sleep handler, at column {}", error.column()));
    match hook.map_err(CliError::usage("--then"))? {
        Hook::Sleep { seconds } => sleep(Duration::from_secs(seconds.into())),
        Hook::HttpGet(get) => {
            let hook =
                get.resolve(&arguments.app_host.host()?).map_err(CliError::usage("--then"))?;
            check::http::call_hook(&hook)
                .map_err(|error| CliError::Failed(format!("GET {} {error}", hook.location)))?;
        }
    }
    Ok(())
}
