//! The commands across pods. They work through `kubectl`, so they have the user's own login and
//! rights, and the sidecar needs no port that is open for control.
//!
//! Begin at `commands`. The flags give a `target`, which is turned into its pods. Our own command is
//! then run in each pod's sidecar with `kubectl exec` (`remote`). `status` first reads each sidecar's
//! `log` through a `proxy`, and makes a `table` of its `rows`.
//!
//! `history` and `advise` ask no pod. They read the controller's `reports`, to which `advise` applies its
//! `rules`. It spells out each change for the workload's `template`.

pub(crate) mod advise;
mod commands;
mod history;
mod kubectl;
mod log;
mod proxy;
mod remote;
mod reports;
mod rows;
mod rules;
mod settings;
mod status;
mod table;
mod target;
pub(crate) mod template;

pub use self::{
    advise::{AdviseArguments, advise},
    commands::{dump, intervene},
    history::{HistoryArguments, history},
    status::status,
    target::{TargetFlags, is_plugin},
};
