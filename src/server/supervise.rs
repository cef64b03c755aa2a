//! `serve --supervise`: a parent that owns the sockets, and a worker that serves them.
//!
//! The kubelet restarts a container that exits only after a back-off, and meanwhile the pod is
//! unready and every probe aimed at it fails. The parent replaces a dead worker at once instead.
//! It keeps the sockets open, so a probe that comes in between waits in their backlog.
//!
//! The worker is this binary with the same arguments. Its standard input is a socket to the
//! parent, which carries the listening sockets one way and "I have served" the other.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::ExitStatus,
    time::Duration,
};

use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags, recvmsg, sendmsg,
    },
    process::{Pid, kill_process},
};
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{descriptors::CLOSE_ON_EXEC, error::ServeError, listen::Listeners, signals::Signals};
use crate::sidecar::StartReason;

const WORKER_VARIABLE: &str = "READYLATCH_IS_WORKER";
/// A worker that ends sooner than this, with no connection accepted, has failed to start.
const START_TIME: Duration = Duration::from_secs(1);
const MAX_FAILED_STARTS: u32 = 10;
const PAUSE_AFTER_FAILED_START: Duration = Duration::from_millis(20);

/// Returns when the worker has been told to stop, and has.
pub async fn supervise(listeners: &Listeners, mut signals: Signals) -> Result<(), ServeError> {
    let program = std::env::current_exe()?;
    let (mut start, mut failed_starts) = (StartReason::Container, 0);
    loop {
        let started = Instant::now();
        let (why, has_served) = match run_worker(&program, listeners, start, &mut signals).await {
            Ok(Ended::AsTold) => return Ok(()),
            Ok(Ended::Unasked { status, has_served }) => (format!("ended ({status})"), has_served),
            Err(error) => (format!("could not be started ({error})"), false),
        };
        let has_started = has_served || started.elapsed() >= START_TIME;
        failed_starts = if has_started { 0 } else { failed_starts + 1 };
        if failed_starts == MAX_FAILED_STARTS {
            return Err(ServeError::WorkerKeepsFailing { times: failed_starts, last: why });
        }
        tracing::error!("the serving process {why}; starting another");
        if !has_started {
            sleep(PAUSE_AFTER_FAILED_START).await;
        }
        start = StartReason::Replacement;
    }
}

enum Ended {
    AsTold,
    Unasked { status: ExitStatus, has_served: bool },
}

async fn run_worker(
    program: &Path,
    listeners: &Listeners,
    start: StartReason,
    signals: &mut Signals,
) -> io::Result<Ended> {
    let (mut ours, theirs) = UnixStream::pair()?;
    send_listeners(&ours, listeners, start)?;
    let mut worker = Command::new(program)
        .args(std::env::args_os().skip(1))
        .env(WORKER_VARIABLE, "1")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    let mut is_stopping = false;
    let status = loop {
        tokio::select! {
            // Ctrl-C reaches both of us, and the worker's exit must not be taken for a crash.
            biased;
            signal = signals.next() => {
                is_stopping = true;
                if let Some(pid) = worker.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
                    kill_process(pid, signal).ok();
                }
            }
            status = worker.wait() => break status?,
        }
    };
    if is_stopping {
        return Ok(Ended::AsTold);
    }
    ours.set_nonblocking(true)?;
    Ok(Ended::Unasked { status, has_served: ours.read(&mut [0]).is_ok_and(|count| count == 1) })
}

fn send_listeners(
    channel: &UnixStream,
    listeners: &Listeners,
    start: StartReason,
) -> io::Result<()> {
    let socket = listeners.socket.as_ref().map(AsFd::as_fd);
    let descriptors = Vec::from_iter([listeners.port.as_fd()].into_iter().chain(socket));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let is_replacement = [u8::from(start == StartReason::Replacement)];
    sendmsg(channel, &[IoSlice::new(&is_replacement)], &mut control, SendFlags::empty())?;
    Ok(())
}

/// A worker's end of the socket to its parent.
pub struct Supervisor(tokio::net::UnixStream);

impl Supervisor {
    /// `None` if this process is not a worker.
    pub fn attach() -> io::Result<Option<(Self, Listeners, StartReason)>> {
        if std::env::var_os(WORKER_VARIABLE).is_none() {
            return Ok(None);
        }
        let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut is_replacement = [0];
        let data = &mut [IoSliceMut::new(&mut is_replacement)];
        recvmsg(&channel, data, &mut control, CLOSE_ON_EXEC)?;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else {
            return Err(io::Error::other("it sent no sockets"));
        };
        let port = descriptors.next().ok_or(io::ErrorKind::UnexpectedEof)?.into();
        let listeners = Listeners { port, socket: descriptors.next().map(Into::into) };
        let start =
            if is_replacement == [0] { StartReason::Container } else { StartReason::Replacement };
        channel.set_nonblocking(true)?;
        Ok(Some((Self(tokio::net::UnixStream::from_std(channel)?), listeners, start)))
    }

    pub fn report_serving(&self) {
        rustix::io::write(&self.0, &[1]).ok();
    }

    /// A worker that outlived its parent would keep the port from the next sidecar.
    pub async fn has_gone(&self) {
        while self.0.readable().await.is_ok() {
            if !self.0.try_read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock) {
                return;
            }
        }
    }
}
