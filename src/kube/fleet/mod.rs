//! The commands across pods. They work through `kubectl`, so they have the user's own login and
//! rights, and the sidecar needs no port that is open for control.
//!
//! Begin at `commands`. The `flags` give a `target`, which is turned into its pods (`pod`). Our own
//! command is then run in each pod's sidecar with `kubectl exec` (`remote`). The answers to `status`
//! are ranked in `status` and shown as a `table`. `drain` says whether a drain would cut off a workload.

mod commands;
mod drain;
mod flags;
mod kubectl;
mod pod;
mod remote;
mod status;
mod table;
mod target;

pub use self::{
    commands::{dump, intervene, status},
    flags::{TargetFlags, is_plugin},
};
