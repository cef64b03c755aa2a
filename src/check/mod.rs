//! Asks the app, as the kubelet would, and says what it found in a [`CheckResult`].
//!
//! Begin at `run`. It hands each attempt to the file for its kind, which is `http`, `grpc`, `file`
//! or `resident`; a TCP check is no more than `connect`. `progress` samples a boot's progress.
//! `secrets` hides a check's own credentials in the app's answer, and `components` finds the part of
//! a long answer that is worth quoting.

mod components;
pub(crate) mod connect;
pub(crate) mod deadline;
pub(crate) mod file;
mod grpc;
pub(crate) mod http;
pub(crate) mod peers;
pub(crate) mod progress;
mod resident;
pub(crate) mod result;
mod run;
mod secrets;

pub(crate) use self::{
    resident::{ResidentLink, TaskRunner},
    result::CheckResult,
    run::{App, PATIENCE, run, run_shared},
};
