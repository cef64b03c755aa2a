//! `poststart`: the app's postStart hook, which runs in the app's container. `resident` is
//! one part of it, for a person to run there.

use std::{ffi::OsString, path::Path, time::Duration};

use clap::Args;
use tokio::time::sleep;

use super::{
    error::CliError,
    flags::SidecarFlags,
    output::{note, say},
    own_hook::OwnHook,
};
use crate::{
    agent::{
        Client, Endpoint,
        hook::{self, Reset},
        resident::Resident,
    },
    sidecar::state::termination_log,
};

#[derive(Args)]
pub struct Arguments {
    /// Also pause liveness for this long
    #[arg(long, value_name = "D")]
    pause: Option<String>,
    /// The sidecar's --hook-token. It is not needed with --state-dir
    #[arg(long, value_name = "TOKEN")]
    hook_token: Option<String>,
    #[command(flatten)]
    in_the_app: InTheApp,
    #[command(flatten)]
    own_hook: OwnHook,
}

#[derive(Args)]
pub struct InTheApp {
    /// The container's terminationMessagePath, where the sidecar is to say why liveness fails. With
    /// `none` it says nothing there, as FallbackToLogsOnError needs
    #[arg(long, value_name = "PATH", default_value = termination_log::DEFAULT_PATH)]
    termination_log: OsString,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

pub fn run(arguments: Arguments) -> Result<(), CliError> {
    let pause = arguments.pause.as_deref().filter(|pause| !pause.is_empty());
    let InTheApp { termination_log, sidecar } = arguments.in_the_app;
    let (token, log) = (arguments.hook_token.as_deref(), unless_none(&termination_log));
    // Our own failure is only reported, because the kubelet kills a container whose hook fails.
    let sidecar = sidecar.endpoint();
    match &sidecar {
        Ok(sidecar) => {
            let reset = hook::reset(sidecar, token, pause, log);
            note(&match &reset {
                Ok(Reset::Done(ack)) => {
                    format!("{}: generation {} began", ack.container, ack.generation)
                }
                Ok(Reset::LeftAsMarker(why)) => format!("{why}; it will find the marker"),
                Err(why) => format!("the latch was not reset: {why}"),
            });
            if sidecar.folder().is_some()
                && hook::needs_resident(sidecar, &reset)
                && let Err(why) = start_resident(sidecar, log)
            {
                note(&why.to_string());
            }
        }
        Err(why) => note(&format!("the latch was not reset: {why}")),
    }
    // The kubelet kills the app if its own hook fails, and the pod's status will not say why.
    arguments.own_hook.run_as_child().inspect_err(|error| {
        sidecar.iter().for_each(|sidecar| hook::report_failure(sidecar, &error.to_string()));
    })
}

pub async fn resident(InTheApp { termination_log, sidecar }: InTheApp) -> Result<(), CliError> {
    let sidecar = sidecar.endpoint()?;
    let client = Client::new(sidecar.clone()).map_err(CliError::cannot_start)?;
    let Some(folder) = sidecar.folder() else {
        return Err(CliError::Usage("a resident needs --state-dir, such as /readylatch".into()));
    };
    let status = async || match <[_; 1]>::try_from(client.status().await?.containers) {
        Ok([only]) => Ok(only),
        Err(_) => Err(CliError::Usage(
            "the sidecar watches several containers; name this one with --container".into(),
        )),
    };
    if folder.load_checks(&status().await?.name).is_some_and(|checks| !checks.needs_resident()) {
        let why = "`standby` is false and no check is a command, so no resident is needed";
        return Err(CliError::Usage(why.into()));
    }
    start_resident(&sidecar, unless_none(&termination_log))?;
    for _ in 0..100 {
        sleep(Duration::from_millis(100)).await;
        if status().await?.resident_connected == Some(true) {
            return say("a resident has joined the sidecar");
        }
    }
    Err(CliError::Failed("the resident has not joined; the sidecar's log may say why".into()))
}

fn start_resident(sidecar: &Endpoint, termination_log: Option<&Path>) -> Result<(), CliError> {
    let started = Resident::start(sidecar, termination_log.map(Path::to_owned));
    started.map_err(|error| CliError::Failed(format!("can't start a resident: {error}")))
}

fn unless_none(path: &OsString) -> Option<&Path> {
    (path != "none").then_some(Path::new(path))
}
