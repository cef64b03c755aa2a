//! `serve --supervise`: a parent that owns the sockets, and a worker that serves them.
//!
//! The kubelet restarts a container that exits only after a back-off, and meanwhile the pod is
//! unready. The parent replaces a dead or frozen worker at once instead. It keeps the sockets open,
//! so a probe that comes in between waits in their backlog.
//!
//! The worker is this binary with the same arguments. Its standard input is a socket to the parent,
//! which carries the listening sockets, and then a ping and its answer every few seconds.

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::ExitStatus,
    time::Duration,
};

#[cfg(target_os = "linux")]
use nix::sys::timer::{Expiration, TimerSetTimeFlags};
use runtime::{Signals, sockets};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    net::unix::pipe,
    process::{Child, Command},
    signal::unix,
    time::{Instant, sleep},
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

/// Each ping wakes both processes once, and nothing else wakes an idle sidecar.
const PING_INTERVAL: Duration = Duration::from_millis(2200);
/// After a ping that has no answer yet, we look again this soon.
const LATE_PING_INTERVAL: Duration = Duration::from_millis(250);
/// We count looks and not time. If the whole container is throttled or paused, the worker has had no
/// more chance to run than we have, and that costs it only one.
const MAX_LOOKS: u32 = 3;
/// Under a small CPU limit, a worker may need seconds to read a large config.
const MAX_LOOKS_AT_START: u32 = 100;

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
    let mut ticker = Ticker::start().ok();
    let (mut start, mut failed_starts) = (StartReason::Container, 0);
    loop {
        let started = Instant::now();
        let (why, has_served) =
            match run_worker(&program, listeners, start, &mut signals, &mut ticker).await {
                Ok(Ended::AsTold) => return Ok(()),
                Ok(Ended::Unasked { status, has_served }) => {
                    (format!("ended ({status})"), has_served)
                }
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
    ticker: &mut Option<Ticker>,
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
    // The event loop does not know this socket, so an answer waits in it and does not wake us.
    ours.set_nonblocking(true)?;
    let (mut is_stopping, mut has_served, mut looks_left) = (false, false, MAX_LOOKS_AT_START);
    let mut has_answered = || {
        let mut bytes = Vec::new();
        (&ours).read_to_end(&mut bytes).ok();
        has_served |= bytes.contains(&HAS_SERVED);
        bytes.contains(&ALIVE)
    };
    let status = loop {
        (&ours).write_all(&[0]).ok();
        let next_look = async {
            match ticker.as_mut() {
                Some(ticker) if looks_left == MAX_LOOKS => ticker.wait().await,
                _ if looks_left == MAX_LOOKS => sleep(PING_INTERVAL).await,
                _ => sleep(LATE_PING_INTERVAL).await,
            }
        };
        tokio::select! {
            // Ctrl-C reaches both of us, and the worker's exit must not be taken for a crash.
            biased;
            signal = signals.next() => {
                (is_stopping, looks_left) = (true, looks_left.min(MAX_LOOKS));
                send_signal(&worker, signal);
            }
            status = worker.wait() => break status?,
            () = next_look => looks_left = if has_answered() { MAX_LOOKS } else { looks_left - 1 },
        }
        if looks_left == 0 {
            tracing::error!("the serving process is frozen, so it is killed");
            worker.kill().await.ok();
        }
    };
    has_answered();
    Ok(if is_stopping { Ended::AsTold } else { Ended::Unasked { status, has_served } })
}

fn send_signal(worker: &Child, signal: Signal) {
    if let Some(pid) = worker.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        kill_process(pid, signal).ok();
    }
}

/// The socket to the process that has started us and passed us what to listen on. For a worker that
/// is the supervisor, and for a standby the resident.
pub(crate) struct Parent(pipe::Receiver);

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
        channel.set_nonblocking(true)?;
        // tokio would also watch a socket for room to write, and so wake us each time that an answer is read.
        Ok((Self(pipe::Receiver::from_owned_fd_unchecked(channel.into())?), listeners, start))
    }

    pub(crate) fn report_serving(&self) {
        rustix::io::write(&self.0, &[HAS_SERVED]).ok();
    }

    /// To the parent, this looks as if we had exited.
    pub(crate) fn leave(self) {
        rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both).ok();
    }

    /// Answers each ping and then calls `on_ping`, until the parent has ended or has closed its end.
    pub(crate) async fn answer_pings(&self, on_ping: impl Fn()) {
        while self.0.readable().await.is_ok() {
            match self.0.try_read(&mut [0; 64]) {
                Ok(1..) => {
                    rustix::io::write(&self.0, &[ALIVE]).ok();
                    on_ping();
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => return,
            }
        }
    }
}

/// A timer of the kernel's, which ticks by sending this process SIGCONT. One of tokio's would wake us twice a tick.
///
/// A script in a pod that shares its processes can stop all of ours. Without this signal they would then keep
/// the port and answer nothing, and with no probe of its own the kubelet would never replace the sidecar.
struct Ticker {
    ticks: unix::Signal,
    #[cfg(target_os = "linux")]
    timer: nix::sys::timer::Timer,
}

impl Ticker {
    #[cfg(target_os = "linux")]
    fn start() -> io::Result<Self> {
        use nix::sys::{
            signal::{SigEvent, SigevNotify, Signal::SIGCONT},
            timer::Timer,
        };
        let ticks = unix::signal(unix::SignalKind::from_raw(SIGCONT as i32))?;
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: SIGCONT, si_value: 0 });
        let mut ticker =
            Self { ticks, timer: Timer::new(nix::time::ClockId::CLOCK_MONOTONIC, event)? };
        ticker.restart().map(|()| ticker)
    }

    /// On other systems we run in no pod.
    #[cfg(not(target_os = "linux"))]
    fn start() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn restart(&mut self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        self.timer.set(Expiration::Interval(PING_INTERVAL.into()), TimerSetTimeFlags::empty())?;
        Ok(())
    }

    /// Waits for a whole interval. An earlier tick may be pending, and anyone can send us that signal.
    async fn wait(&mut self) {
        let began = Instant::now();
        self.restart().ok();
        while began.elapsed() < PING_INTERVAL {
            self.ticks.recv().await;
        }
    }
}
