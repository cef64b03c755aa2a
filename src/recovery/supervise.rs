//! `serve --supervise`: a parent that owns the sockets, and a worker that serves them.
//!
//! The kubelet restarts a container that exits only after a back-off, and meanwhile the pod is
//! unready. The parent replaces a dead or frozen worker at once instead. It keeps the sockets open,
//! so a probe that comes in between waits in their backlog.
//!
//! The worker is this binary with the same arguments. Its standard input is a socket to the parent,
//! which carries the listening sockets one way and the worker's heartbeats the other.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::ExitStatus,
    time::Duration,
};

use runtime::{Signals, sockets};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    signal::unix::{self, SignalKind},
    time::{Instant, sleep, timeout},
};

use crate::{
    monitor::StartReason,
    server::{ServeError, sockets::Listeners},
};

const WORKER_VARIABLE: &str = "READYLATCH_IS_WORKER";
/// A worker that ends sooner than this, with no connection accepted, has failed to start.
const START_TIME: Duration = Duration::from_secs(1);
const MAX_FAILED_STARTS: u32 = 10;
const PAUSE_AFTER_FAILED_START: Duration = Duration::from_millis(20);

pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// We count waits and not time. If the whole container is throttled or paused, the worker has had no
/// more chance to run than we have, and that costs it only one.
const HEARTBEAT_WAIT: Duration = Duration::from_millis(1250);
const MAX_MISSED_HEARTBEATS: u32 = 3;
/// Under a small CPU limit, a worker may need seconds to read a large config.
const MAX_MISSED_AT_START: u32 = 20;
const LONGEST_STOP: Duration = Duration::from_secs(5);

/// The bytes that a worker sends.
const ALIVE: u8 = 0;
const HAS_SERVED: u8 = 1;

/// Returns when the worker has been told to stop, and has.
pub(crate) async fn supervise(
    listeners: &Listeners,
    mut signals: Signals,
) -> Result<(), ServeError> {
    let program = std::env::current_exe()?;
    // A sandbox may lack such timers, and we can do without.
    let _timer = keep_running(LONGEST_STOP).ok();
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
    let (ours, theirs) = UnixStream::pair()?;
    let socket = listeners.socket.as_ref().map(AsFd::as_fd);
    let sockets = Vec::from_iter([listeners.port.as_fd()].into_iter().chain(socket));
    sockets::send_files(&ours, &[u8::from(start == StartReason::Replacement)], &sockets)?;
    let mut worker = Command::new(program)
        .arg0("readylatch")
        .args(std::env::args_os().skip(1))
        .env(WORKER_VARIABLE, "1")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    let (mut channel, mut bytes) = (register(ours)?, [0; 64]);
    let (mut is_stopping, mut has_served, mut waits_left) = (false, false, MAX_MISSED_AT_START);
    while waits_left > 0 {
        tokio::select! {
            // Ctrl-C reaches both of us, and the worker's exit must not be taken for a crash.
            biased;
            signal = signals.next() => {
                (is_stopping, waits_left) = (true, waits_left.min(MAX_MISSED_HEARTBEATS));
                send_signal(&worker, signal);
            }
            read = timeout(HEARTBEAT_WAIT, channel.read(&mut bytes)) => match read {
                Ok(Ok(count @ 1..)) => {
                    has_served |= bytes.iter().take(count).any(|byte| *byte == HAS_SERVED);
                    waits_left = MAX_MISSED_HEARTBEATS;
                }
                // The worker closes its end only by exiting.
                Ok(_) => break,
                Err(_) => waits_left -= 1,
            },
        }
    }
    if waits_left == 0 {
        tracing::error!("the serving process is frozen, so it is killed");
        send_signal(&worker, Signal::KILL);
    }
    let status = worker.wait().await?;
    Ok(if is_stopping { Ended::AsTold } else { Ended::Unasked { status, has_served } })
}

fn send_signal(worker: &Child, signal: Signal) {
    if let Some(pid) = worker.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        kill_process(pid, signal).ok();
    }
}

fn register(channel: UnixStream) -> io::Result<tokio::net::UnixStream> {
    channel.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(channel)
}

/// The socket to the process that has started us and passed us what to listen on. For a worker that
/// is the supervisor, and for a standby the resident.
pub(crate) struct Parent(tokio::net::UnixStream);

impl Parent {
    /// `None` if this process is not a worker.
    pub(crate) fn of_worker() -> io::Result<Option<(Self, Listeners, StartReason)>> {
        std::env::var_os(WORKER_VARIABLE).map(|_| Self::attach()).transpose()
    }

    pub(crate) fn attach() -> io::Result<(Self, Listeners, StartReason)> {
        let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut is_replacement = [0];
        let mut sockets = sockets::receive_files(&channel, &mut is_replacement)?.1.into_iter();
        let port = sockets.next().ok_or_else(|| io::Error::other("it sent no sockets"))?.into();
        let listeners = Listeners { port, socket: sockets.next().map(Into::into) };
        let start =
            if is_replacement == [0] { StartReason::Container } else { StartReason::Replacement };
        Ok((Self(register(channel)?), listeners, start))
    }

    pub(crate) fn report_alive(&self) {
        rustix::io::write(&self.0, &[ALIVE]).ok();
    }

    pub(crate) fn report_serving(&self) {
        rustix::io::write(&self.0, &[HAS_SERVED]).ok();
    }

    /// To the parent, this looks as if we had exited.
    pub(crate) fn leave(self) {
        rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both).ok();
    }

    /// Returns once the parent has ended, or has closed its end.
    pub(crate) async fn has_gone(&self) {
        while self.0.readable().await.is_ok() {
            if !self.0.try_read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock) {
                return;
            }
        }
    }
}

/// Has the kernel send this process SIGCONT at that interval, for as long as the result is kept.
///
/// A script in a pod that shares its processes can stop all of ours. They would then keep the port and
/// answer nothing, and with no probe of its own the kubelet would never replace the sidecar.
#[cfg(target_os = "linux")]
pub(crate) fn keep_running(interval: Duration) -> io::Result<impl Sized> {
    use nix::{
        sys::{
            signal::{SigEvent, SigevNotify, Signal},
            timer::{Expiration, Timer, TimerSetTimeFlags},
        },
        time::ClockId,
    };
    // The kernel does not repeat a timer whose signal is ignored, as this one is without a handler.
    let handler = unix::signal(SignalKind::from_raw(Signal::SIGCONT as i32))?;
    let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    timer.set(Expiration::Interval(interval.into()), TimerSetTimeFlags::empty())?;
    Ok((handler, timer))
}

/// On other systems we run in no pod.
#[cfg(not(target_os = "linux"))]
pub fn keep_running(_: Duration) -> io::Result<()> {
    Ok(())
}
