//! What keeps the probes answered when a part of the sidecar fails. Each file covers one failure.
//!
//! | failure | file | what happens |
//! |---|---|---|
//! | The serving process dies or freezes. | `supervise` | Its parent keeps the sockets open, and starts another at once. |
//! | The sidecar's container is down, and an exec probe comes. | `fallback` | `readylatch probe` loads the saved gate, and runs the checks itself. |
//! | The sidecar's container is down, and an http or grpc probe comes. | `standby` | A process in the app's container serves our port, with a `fallback` for each probe. |
//! | The app removes or changes our files. | `repair` | They are put back, before the next postStart hook needs them. |
//!
//! A restart of the app while the sidecar is down needs nothing from here. The hook leaves a reset file in
//! the state folder, and whoever answers a probe reads those first.

pub(crate) mod fallback;
pub(crate) mod repair;
pub(crate) mod standby;
pub(crate) mod supervise;
