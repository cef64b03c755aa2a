//! Why the sidecar could not start, or had to stop.

use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Bind(#[from] runtime::sockets::BindError),
    #[error("{0}: {1}")]
    Install(PathBuf, #[source] io::Error),
    #[error("{0}: {1}")]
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
