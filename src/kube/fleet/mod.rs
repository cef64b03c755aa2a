//! The commands across pods. They work through `kubectl`, so they have the user's own login and
//! rights, and the sidecar needs no port that is open for control.
//!
//! Begin at `commands`. The flags give a `target`, which is turned into its pods (`pod`). Our own
//! command is then run in each pod's sidecar with `kubectl exec` (`remote`). `status` ranks the
//! answers to that command, and makes a table of them.

mod commands;
mod kubectl;
mod remote;
mod status;
mod target;

pub use self::{
    commands::{dump, intervene, status},
    target::{TargetFlags, is_plugin},
};
