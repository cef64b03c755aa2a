//! A Kubernetes sidecar that holds liveness until the app has been ready, and says why a probe
//! failed. The interface is the `readylatch` command; this library is only its entry point.

// No input may reach a panic.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::indexing_slicing, clippy::string_slice))]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::disallowed_methods)]
// The shared folders have items that only `kube/` calls. The full build still finds dead code.
#![cfg_attr(not(feature = "kube"), allow(dead_code))]

mod agent;
mod api;
mod cli;
mod config;
mod gate;
#[cfg(feature = "kube")]
mod kube;
mod sidecar;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod verify;

pub use crate::cli::main;

#[cfg(panic = "abort")]
compile_error!("a panic in one request must not end the process");
