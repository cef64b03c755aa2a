//! The log of the sidecar, the webhook or the controller, on standard error.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use clap::{Args, ValueEnum};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

/// A pipe that is writable at all takes this much in one piece.
const PIPE_BUF: usize = 4096;

static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);

#[derive(Args)]
pub struct LogFlags {
    /// The form of the log, which has a line for each change of state
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    #[command(flatten)]
    level: LevelFlag,
}

#[derive(Args)]
pub struct LevelFlag {
    /// debug, info, warn, error or off. In the sidecar, debug adds a line for each check and each decision
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl LogFlags {
    pub fn install(&self) {
        self.level.install(self.log_format);
    }
}

impl LevelFlag {
    pub fn install(&self, format: LogFormat) {
        // Below info, our libraries would log headers.
        let filter = Targets::new()
            .with_default(self.log_level.min(LevelFilter::INFO))
            .with_target("readylatch", self.log_level);
        let lines =
            tracing_subscriber::fmt::layer().with_writer(move || Stderr(format)).with_target(false);
        let log = tracing_subscriber::registry().with(filter);
        match format {
            LogFormat::Text => log.with(lines).try_init(),
            LogFormat::Json => log.with(lines.json().flatten_event(true)).try_init(),
        }
        .ok();
    }
}

/// Drops lines while nobody reads them. To block would stop our one thread, and fail the probes.
struct Stderr(LogFormat);

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let dropped = DROPPED_LINES.swap(0, Relaxed);
        let dropped_notice = || {
            let message =
                format!("{dropped} log lines were dropped, because nothing was reading them");
            match self.0 {
                LogFormat::Text => format!("{message}\n"),
                LogFormat::Json => {
                    format!("{}\n", serde_json::json!({"level": "WARN", "message": message}))
                }
            }
        };
        if dropped > 0 && !write_if_ready(dropped_notice().as_bytes()) {
            DROPPED_LINES.fetch_add(dropped + 1, Relaxed);
        } else if !line.chunks(PIPE_BUF).all(write_if_ready) {
            DROPPED_LINES.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_if_ready(bytes: &[u8]) -> bool {
    is_writable() && io::stderr().write_all(bytes).is_ok()
}

/// Whether a line that is logged now would be written, and not dropped.
pub fn is_writable() -> bool {
    let mut stderr = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::OUT)];
    poll(&mut stderr, Some(&Timespec::default())) == Ok(1)
}
