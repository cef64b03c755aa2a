//! Starts a process that the app's PID 1 never sees.
//!
//! The parent of a hook or of an exec probe is the container runtime, but a child that outlives it would
//! pass to the app's PID 1. That may wait for all its children before it exits, or take the death of one
//! for a crash of its own, as PostgreSQL does. A sibling belongs to the runtime instead. It is still in
//! the container's namespaces and cgroup, and ends with the container.

use std::io;

/// Runs `work` in a copy of this process, which must have a single thread. It returns the exit code.
#[cfg(target_os = "linux")]
pub(super) fn start(work: impl FnMut() -> isize) -> io::Result<()> {
    use nix::{
        sched::{CloneFlags, clone},
        sys::signal::Signal,
    };

    const STACK_BYTES: usize = 256 * 1024;

    let (mut stack, signal) = (vec![0; STACK_BYTES], Some(Signal::SIGCHLD as i32));
    // SAFETY: Without `CLONE_VM` the new process gets a copy of our memory, as after a fork, so it can
    // change nothing of ours. There is a single thread, so no lock is held in that copy. The callers
    // only start a command and wait for it, which needs a small part of the stack.
    #[expect(unsafe_code, reason = "the standard library can't start a sibling")]
    unsafe { clone(Box::new(work), &mut stack, CloneFlags::CLONE_PARENT, signal) }?;
    Ok(())
}

/// On other systems we run in no container.
#[cfg(not(target_os = "linux"))]
pub(super) fn start(_: impl FnMut() -> isize) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
