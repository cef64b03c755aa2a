//! What the app used between two samples, and how that is put into words.

use std::{fmt, time::Duration};

use super::cgroup::{Counters, CpuLimit, Memory};
use crate::{
    api::duration::{millis, rough},
    gate::MonotonicMs,
};

/// A runtime's timers, and the accepting of our checks, stay under this many cores.
const NO_CPU: f64 = 0.01;
/// An idle app's log stays under this many bytes a second.
pub(super) const NO_IO: f64 = 32.0 * 1024.0;
/// Beyond this share of the time, waiting for a CPU is worth a mention.
const NOTABLE_WAIT: f64 = 0.25;
/// Beyond this share of its limit, memory is worth a mention.
const NEARLY_FULL: f64 = 0.9;

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub at: MonotonicMs,
    pub counters: Counters,
    /// The part of the CPU time that our exec probes are known to have used.
    pub discounted: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub window: Duration,
    /// Without those of our exec probes.
    pub cores: f64,
    pub probe_cores: f64,
    pub limit_cores: Option<f64>,
    /// The share of the window, from 0 to 1, that fell in periods in which it used up its limit.
    pub throttled: f64,
    /// The share of the window in which it was waiting for a CPU, because of its limit or a full node.
    pub waiting: f64,
    pub io_bytes_per_second: f64,
    /// At the window's end.
    pub memory: Option<Memory>,
}

impl Usage {
    /// `None` if the counters have gone backwards. The samples are of different times.
    pub(super) fn between(first: Sample, last: Sample, limit: Option<CpuLimit>) -> Option<Self> {
        let (window, before, after) = (last.at.since(first.at), first.counters, last.counters);
        let probes = last.discounted.saturating_sub(first.discounted);
        let per_second = |count: fn(Counters) -> Option<u64>| {
            let counts = count(before).zip(count(after)).unwrap_or_default();
            counts.1.saturating_sub(counts.0) as f64 / window.as_secs_f64()
        };
        // The kernel's own count of periods leaves out those in which the app slept, so an idle
        // app would seem to be throttled most of the time.
        let period = limit.map_or(0.0, |limit| limit.period.as_secs_f64());
        Some(Self {
            window,
            cores: after
                .cpu
                .checked_sub(before.cpu)?
                .saturating_sub(probes)
                .div_duration_f64(window),
            probe_cores: probes.div_duration_f64(window),
            limit_cores: limit.map(CpuLimit::cores),
            throttled: (per_second(|it| it.throttled_periods) * period).min(1.0),
            waiting: (per_second(|it| it.waited.map(millis)) / 1000.0).min(1.0),
            io_bytes_per_second: per_second(|it| it.io_bytes),
            memory: None,
        })
    }

    /// It used half a core or half of a smaller limit, or was kept from a CPU for half the time. A
    /// single thread can't use more than one core, however high the limit is.
    pub fn is_working(&self) -> bool {
        // A costly probe can use up the limit of an idle app all by itself.
        let is_starved =
            self.throttled.max(self.waiting) >= 0.5 && self.cores >= self.probe_cores / 2.0;
        self.cores >= self.limit_cores.unwrap_or(1.0).min(1.0) / 2.0 || is_starved
    }

    pub(super) fn is_idle(&self) -> bool {
        self.cores < NO_CPU && !self.is_working()
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self { cores, .. }, window) = (self, rough(self.window));
        let percent = (self.throttled * 100.0).round();
        match self.limit_cores {
            _ if self.is_idle() => write!(f, "the app used no CPU in the last {window}"),
            None => write!(f, "the app used {cores:.2} CPU in the last {window}"),
            // A window that is no whole number of periods can catch a little more than the limit.
            Some(limit) if percent > 0.0 => write!(
                f,
                "the app used {:.2} of {limit:.2} CPU and was throttled {percent}% of the time",
                cores.min(limit)
            ),
            Some(limit) => {
                write!(f, "the app used {cores:.2} of {limit:.2} CPU in the last {window}")
            }
        }?;
        // Waiting includes the time throttled, which has been told already.
        if self.waiting - self.throttled >= NOTABLE_WAIT {
            write!(f, ", and waited for a CPU {:.0}% of the time", self.waiting * 100.0)?;
        }
        if self.io_bytes_per_second >= NO_IO {
            write!(f, ", with {:.2} MiB/s of disk I/O", self.io_bytes_per_second / 1_048_576.0)?;
        }
        match self.memory.and_then(|it| Some(it.working_set as f64 / it.limit? as f64)) {
            Some(share @ NEARLY_FULL..) => {
                write!(f, ", and its memory is at {:.0}% of its limit", share * 100.0)
            }
            _ => Ok(()),
        }
    }
}
