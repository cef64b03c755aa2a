//! The async runtime that checks run on.

use std::{io, os::unix::net::UnixStream};

use tokio::runtime::{Builder, Runtime};

/// Runs `work` on this thread.
/// This fails where a seccomp profile denies the calls that an event loop needs.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    // tokio makes such a pair for its signal handling, and would panic if it could not.
    UnixStream::pair()?;
    Ok(run(builder().enable_io().build()?, work))
}

/// For work that opens no socket.
pub fn block_on_without_io<T>(work: impl Future<Output = T>) -> io::Result<T> {
    Ok(run(builder().build()?, work))
}

fn builder() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_time();
    builder
}

fn run<T>(runtime: Runtime, work: impl Future<Output = T>) -> T {
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}
