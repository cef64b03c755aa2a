//! `readylatch serve`, the sidecar itself. It does what the gates ask, and decides nothing about a probe.
//!
//! | folder | job |
//! |---|---|
//! | `server` | accepts the kubelet's probes and the hooks' calls; `routes.rs` has `/livez` and `/poststart` |
//! | `monitor` | takes each probe through its container's gate, and keeps history and metrics |
//! | `check` | asks the app, as the kubelet would |
//! | `state` | reads and writes the folder that is shared with the app's container |
//! | `vitals` | reads the app's cgroup |

pub mod check;
pub mod log;
pub mod monitor;
pub mod server;
pub mod state;
pub mod vitals;
