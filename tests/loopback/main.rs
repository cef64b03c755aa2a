//! The real binary on loopback. Needs neither root nor a cluster.

#![allow(clippy::restriction)]

#[path = "../support/mod.rs"]
pub mod support;

mod checks;
mod control;
mod crowds;
mod endings;
mod endurance;
mod evidence;
mod exec;
#[cfg(feature = "kube")]
mod fleet;
mod heartbeat;
#[cfg(feature = "kube")]
mod history;
mod holds;
mod hooks;
mod latch;
mod limits;
mod no_sidecar;
mod on_call;
mod on_kill;
mod parity;
mod patience;
mod peers;
mod process;
mod reasons;
mod released;
mod resident;
mod secrets;
mod standby;
mod state;
mod supervise;
#[cfg(feature = "kube")]
mod webhook;
mod wrapper;
