//! A Kubernetes sidecar that holds liveness until the app has been ready, and says why a probe
//! failed. The interface is the `readylatch` command; this library is only its entry point.
//!
//! A probe comes in at `server`. Its container's `monitor` asks the crate `gate`, which keeps the latch and
//! makes every decision, and runs each `check` that the gate wants. `agent` is what runs in the app's
//! container, such as the postStart hook that clears the latch. docs/architecture.md has the whole map.

#![cfg_attr(test, allow(clippy::restriction))]

mod agent;
mod check;
mod cli;
#[cfg(any(test, fuzzing))]
#[path = "../tests/fuzz/targets.rs"]
pub mod fuzz;
mod monitor;
mod recovery;
mod server;
mod state;
mod vitals;

pub use crate::cli::main;

#[cfg(panic = "abort")]
compile_error!("a panic in one request must not end the process");
