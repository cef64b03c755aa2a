//! What the sidecar and the cluster's code agree on: the config, routes, JSON bodies, and the ways in
//! which durations and other people's text are written.
//!
//! Route names, JSON fields and causes are a public interface, so they can be added to but never renamed.

#![cfg_attr(test, allow(clippy::restriction))]

pub mod config;
pub mod control;
pub mod duration;
pub mod ending;
pub mod peers;
pub mod probe;
pub mod redact;
pub mod routes;
pub mod status;
pub mod tags;
pub mod text;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const DEFAULT_PORT: u16 = 7311;
/// The gate's name when only flags are given.
pub const DEFAULT_CONTAINER: &str = "app";
/// Tells the sidecar which pod it is in, so that it takes up no state from another.
pub const POD_UID_VARIABLE: &str = "READYLATCH_POD_UID";
