//! The folder that the sidecar shares with the app's container. Everything here blocks.
//!
//! | name | written by | holds |
//! |---|---|---|
//! | `readylatch` | the sidecar | this binary, for the app's hook and exec probes |
//! | `control.sock` | the sidecar | the socket for control calls |
//! | `CONTAINER.gate.json` | the sidecar | the gate and its history |
//! | `CONTAINER.checks.json` | the sidecar | the checks, for a `probe` that has to run them itself |
//! | `markers/` | the app's container | resets and results for a sidecar that may be down, and a standby's socket |
//! | `dumps/` | the app's container | the output of `on-kill` commands |
//!
//! The app can write here too, so nothing is assumed to be as we left it. `termination_log` is
//! about the one file that we share with the app outside this folder.

mod clock;
pub(crate) mod files;
mod folder;
pub(crate) mod saved;
pub(crate) mod termination_log;

pub(crate) use self::{
    clock::{now, timestamp, wall_time},
    files::FileId,
    folder::{Folder, MAX_DUMP_BYTES, read_dump},
};
