//! Why the sidecar could not start, or had to stop.

use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ServeError {
    #[error("{0}; choose another with --listen")]
    Bind(#[from] runtime::sockets::BindError),
    #[error("--install-to {0}: {1}; mount a writable emptyDir there")]
    Install(PathBuf, #[source] io::Error),
    #[error("--state-dir {0}: {1}; give a writable folder of this sidecar's own")]
    StateFolder(PathBuf, #[source] io::Error),
    #[error("can't reach the supervisor: {0}")]
    Attach(#[source] io::Error),
    #[error("the supervising process has gone")]
    Orphaned,
    #[error(
        "giving up: the serving process failed to start {times} times in a row, and the last one {last}"
    )]
    WorkerKeepsFailing { times: u32, last: String },
    #[error("can't start: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
}
