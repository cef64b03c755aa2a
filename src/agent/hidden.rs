//! Keeps our arguments out of the process list in the app's container.
//!
//! `pgrep -f my-worker` is a common liveness probe. It would find its own words in the arguments of
//! the `readylatch probe` that wraps it, or in those of the sidecar, and pass for ever.
//! So we start again with no arguments,
//! and carry them in a variable that the app's command never gets.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        process::CommandExt,
    },
    path::PathBuf,
    process::Command,
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_STANDARD};

/// Encoded, because `ps e` shows variables too.
const VARIABLE: &str = "READYLATCH_HIDDEN_ARGUMENTS";

/// Asked once, because the answer is of no use after the file has been replaced.
pub static OWN_PATH: LazyLock<PathBuf> = LazyLock::new(|| env::current_exe().unwrap_or_default());

/// This binary, with arguments that only [`arguments`] can see.
pub fn this_program(arguments: &[impl AsRef<OsStr>]) -> Command {
    let words = Vec::from_iter(arguments.iter().map(|word| word.as_ref().as_bytes()));
    let mut command = Command::new(&*OWN_PATH);
    command.arg0("readylatch").env(VARIABLE, BASE64_STANDARD.encode(words.join(&0)));
    command
}

/// `None` unless this process was started by [`this_program`].
pub fn arguments() -> Option<Vec<OsString>> {
    let encoded = env::var_os(VARIABLE).filter(|_| env::args_os().len() == 1)?;
    let bytes = BASE64_STANDARD.decode(encoded.as_bytes()).ok()?;
    Some(bytes.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect())
}

/// One of the app's own commands, with the environment that the kubelet gave us.
pub fn app_command(program: &OsStr, arguments: &[OsString]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).env_remove(VARIABLE);
    command
}
