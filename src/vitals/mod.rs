//! The app's CPU, throttling, memory and disk I/O, as its cgroup counts them.
//!
//! The sidecar has no privilege, and can't see another container's cgroup. So the postStart hook,
//! which runs in that container, opens the files and passes them over the control socket. `cgroup`
//! finds and reads them, and `meter` tells what happened between two samples. `connections` looks at
//! the pod's sockets. Nothing polls: a sample is taken only when a request comes.
//!
//! Whatever is missing or malformed is `None`, and no caller may take that for a fault of the app.

mod cgroup;
mod connections;
mod meter;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    cgroup::{Cgroup, FILE_NAMES, container_age, is_cgroup_file, open_own_cgroup},
    connections::has_outbound_connection,
    meter::{Meter, Usage},
};
