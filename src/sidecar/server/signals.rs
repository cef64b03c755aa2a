//! The signals that end the sidecar, and the one that keeps it from staying stopped.

use std::{io, time::Duration};

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let terminate = unix::signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: unix::signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::TERM,
            _ = self.interrupt.recv() => Signal::INT,
        }
    }
}

/// Has the kernel send this process SIGCONT at that interval, for as long as the result is kept.
///
/// A script in a pod that shares its processes can stop all of ours. They would then keep the port and
/// answer nothing, and with no probe of its own the kubelet would never replace the sidecar.
#[cfg(target_os = "linux")]
pub fn keep_running(interval: Duration) -> io::Result<impl Sized> {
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
