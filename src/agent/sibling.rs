//! Starts a process that the app's PID 1 never sees.
//!
//! A hook's parent is the container runtime, but a child that outlives the hook would pass to the
//! app's PID 1. That may wait for all its children before it exits, or take the death of one for a
//! crash of its own, as PostgreSQL does. A sibling of the hook belongs to the runtime instead. It is
//! still in the container's namespaces and cgroup, and ends with the container.

use std::{io, process::Command};

#[cfg(target_os = "linux")]
pub fn spawn(command: &mut Command) -> io::Result<()> {
    use std::os::unix::process::CommandExt;

    use nix::{
        sched::{CloneFlags, clone},
        sys::signal::Signal,
    };

    /// The new process only has to get as far as its `exec`.
    const STACK_BYTES: usize = 256 * 1024;

    let exec = Box::new(|| {
        drop(command.exec());
        1
    });
    let (mut stack, signal) = (vec![0; STACK_BYTES], Some(Signal::SIGCHLD as i32));
    // SAFETY: Without `CLONE_VM` the new process gets a copy of our memory, as after a fork, so it
    // can change nothing of ours. The commands that call this have a single thread, so no lock is
    // held in that copy. `exec` needs only a small part of the stack.
    #[expect(unsafe_code, reason = "the standard library can't start a sibling")]
    unsafe { clone(exec, &mut stack, CloneFlags::CLONE_PARENT, signal) }?;
    Ok(())
}

/// On other systems we run in no container.
#[cfg(not(target_os = "linux"))]
pub fn spawn(command: &mut Command) -> io::Result<()> {
    command.spawn().map(drop)
}
