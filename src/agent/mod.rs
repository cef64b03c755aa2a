//! What runs in the app's container.
//!
//! | file | job |
//! |---|---|
//! | `hooks` | the postStart hook, which resets the latch, and the preStop hook, which keeps evidence |
//! | `probe` | an exec probe, which asks the sidecar or wraps the app's own command |
//! | `resident` | the idle process that the postStart hook leaves, to stand in for a sidecar that is down |
//! | `command` | runs the app's own commands, and keeps their words out of the process list |
//! | `sibling` | starts a process that the app's PID 1 never sees |
//! | `client` | calls the sidecar |

mod client;
pub(crate) mod command;
pub(crate) mod hooks;
pub(crate) mod probe;
pub(crate) mod resident;
mod sibling;

pub(crate) use self::client::{CallError, Endpoint, Place};
