//! The two signals that tell a server to stop.

use std::io;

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
