//! What the sidecar and the cluster's code agree on: the config, routes, JSON bodies, and the ways in
//! which durations and other people's text are written.
//!
//! Route names, JSON fields and causes are a public interface, so they can be added to but never renamed.

#![cfg_attr(test, allow(clippy::restriction))]

pub mod config;
mod control;
pub mod duration;
mod ending;
pub mod peers;
mod probe;
pub mod redact;
pub mod routes;
mod status;
mod tags;
pub mod text;

pub use gate::{MonotonicMs, PerProbe, Probe, Sender, Status, UnknownProbe};

pub use self::{
    control::{
        Ack, ExecResult, ExecStep, Exit, Intervention, Joined, LivenessFailures, MAX_PASSED_FILES,
        NotOurProbe, Refusal, RefusalReason, RunTask, StandbySettings, TERMINATION_LOG, Task,
    },
    ending::{
        AS_CONTEXT, EndCause, Ending, Evidence, FailedProbe, Observed, TERMINATION_PREFIX,
        Termination,
    },
    probe::{Cause, CheckReport, Detail, Reason, Report},
    status::{
        Boot, Change, ContainerStatus, Failure, HoldStatus, OverrideStatus, Phase, ProbeStatus,
        ProgressStatus, STATE_IS_LOGGED_EVERY, SidecarStatus, Timestamp, Vitals,
    },
    tags::{BootLimit, Symptom, Tags},
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const DEFAULT_PORT: u16 = 7311;
/// The gate's name when only flags are given.
pub const DEFAULT_CONTAINER: &str = "app";
/// Tells the sidecar which pod it is in, so that it takes up no state from another.
pub const POD_UID_VARIABLE: &str = "READYLATCH_POD_UID";
