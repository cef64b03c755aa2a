//! A Kubernetes sidecar that holds liveness until the app has been ready, and says why a probe
//! failed. The interface is the `readylatch` command; this library is only its entry point.

// No input may reach a panic.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::indexing_slicing, clippy::string_slice))]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::disallowed_methods)]

#[cfg(panic = "abort")]
compile_error!("a panic in one request must not end the process");

mod api;
mod check;
mod cli;
mod client;
mod config;
mod fleet;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gate;
mod inject;
mod server;
mod sidecar;
#[cfg(test)]
mod simulation;
mod state;
mod vitals;
mod webhook;

pub use cli::main;
