//! A Kubernetes sidecar that holds liveness until the app has been ready, and says why a probe
//! failed. The interface is the `readylatch` command; this library is only its entry point.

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
