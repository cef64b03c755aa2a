//! `poststart`: the app's postStart hook, which runs in the app's container.

use std::{ffi::OsString, path::Path};

use clap::Args;

use super::{error::CliError, flags::SidecarFlags, output::note, own_hook::OwnHook};
use crate::client::hook::{self, Reset};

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
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[command(flatten)]
    own_hook: OwnHook,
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
    arguments.own_hook.run()
}
