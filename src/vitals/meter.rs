//! Keeps a few samples of a cgroup, to tell what the app has used lately. Time is passed in.

use std::{collections::VecDeque, fmt, time::Duration};

use model::{
    MonotonicMs, Symptom,
    duration::{millis, rough},
};

use super::cgroup::{Cgroup, Counters, CpuLimit, Memory};

const MAX_SAMPLES: usize = 16;
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel hands out CPU in periods of 100 ms, so a shorter window shows little.
const MIN_WINDOW: Duration = Duration::from_millis(300);
/// An idle runtime stays under this many cores, with its timers and its answers to our checks.
const ACTIVITY_FLOOR: f64 = 0.02;
/// The floor is an average over at least this long, so that one short burst is no activity.
const ACTIVITY_WINDOW: Duration = Duration::from_secs(5);
/// An app that is kept from a CPU this much may be working, however little our probes leave it.
const SATURATED: f64 = 0.9;

pub(crate) struct Meter {
    pub cgroup: Cgroup,
    /// Oldest first.
    samples: VecDeque<Reading>,
    /// Where the window for [`Meter::activity`] begins.
    activity_since: Reading,
    /// What it used in the window before, if it was active then.
    last_activity: Option<Usage>,
    /// What our own probes have used in the app's container, in all.
    discounted: Duration,
}

impl Meter {
    /// `None` if the cgroup does not even give its CPU time.
    pub(crate) fn new(cgroup: Cgroup, now: MonotonicMs) -> Option<Self> {
        let first = Reading { at: now, counters: cgroup.counters()?, discounted: Duration::ZERO };
        let samples = VecDeque::from([first]);
        Some(Self {
            cgroup,
            samples,
            activity_since: first,
            last_activity: None,
            discounted: Duration::ZERO,
        })
    }

    fn read(&self, at: MonotonicMs) -> Option<Reading> {
        Some(Reading { at, counters: self.cgroup.counters()?, discounted: self.discounted })
    }

    /// Takes a sample, unless there is a recent one.
    pub(crate) fn sample(&mut self, now: MonotonicMs) {
        if self.samples.back().is_none_or(|last| now.since(last.at) >= MIN_SAMPLE_INTERVAL) {
            if self.samples.len() == MAX_SAMPLES {
                self.samples.pop_front();
            }
            self.samples.extend(self.read(now));
        }
    }

    /// The usage over about the last `span`, so that the work before a deadlock does not hide it.
    /// Unless the app was working then, the window reaches back for as long as it shows no CPU,
    /// though not to before `since`.
    pub(crate) fn usage(
        &self,
        span: Duration,
        since: Option<MonotonicMs>,
        now: MonotonicMs,
    ) -> Option<Usage> {
        let (latest, limit) = (self.read(now)?, self.cgroup.cpu_limit());
        let windows = self.samples.iter().filter(|sample| now.since(sample.at) >= MIN_WINDOW);
        let windows = windows.filter_map(|sample| Usage::between(*sample, latest, limit));
        // The sample that was taken as a check began is about as old as the check, give or take.
        let recent = windows.clone().rfind(|usage| usage.window >= span.mul_f64(0.8));
        let recent = recent.or_else(|| windows.clone().next())?;
        let longest = since.map_or(Duration::MAX, |since| now.since(since) + MIN_SAMPLE_INTERVAL);
        let idle = (windows.clone().filter(|usage| usage.window <= longest))
            .find(|usage| usage.is_idle() && usage.window > recent.window);
        let is_quiet_now = recent.cores < 2.0 * ACTIVITY_FLOOR && !recent.is_working();
        let usage = if is_quiet_now { idle.unwrap_or(recent) } else { recent };
        Some(Usage { memory: self.cgroup.memory(), ..usage })
    }

    /// An exec probe runs in the app's cgroup, and what it uses is no work of the app's.
    pub(crate) fn discount(&mut self, cpu: Duration) {
        self.discounted = self.discounted.saturating_add(cpu);
    }

    /// What the app has used since it was last found active, if that is more than an idle one would.
    /// The outer `None` is for files that can't be read.
    pub(crate) fn activity(&mut self, now: MonotonicMs) -> Option<Option<Usage>> {
        let (latest, window) = (self.read(now)?, now.since(self.activity_since.at));
        // Progress and idleness may both be looked at after one probe, and must get the same answer.
        if window < MIN_WINDOW {
            return Some(self.last_activity);
        }
        let usage = Usage::between(self.activity_since, latest, self.cgroup.cpu_limit())?;
        let floor = usage.limit_cores.map_or(ACTIVITY_FLOOR, |it| ACTIVITY_FLOOR.min(it / 2.0));
        let share = window.div_duration_f64(ACTIVITY_WINDOW).min(1.0);
        let is_active = usage.cores * share >= floor
            || usage.io_bytes_per_second * share >= NO_IO
            || usage.throttled.max(usage.waiting) * share >= SATURATED;
        if is_active || window >= ACTIVITY_WINDOW {
            (self.activity_since, self.last_activity) = (latest, is_active.then_some(usage));
        }
        Some(is_active.then_some(usage))
    }
}

/// A runtime's timers, and the accepting of our checks, stay under this many cores.
const NO_CPU: f64 = 0.01;
/// An idle app's log stays under this many bytes a second.
pub(super) const NO_IO: f64 = 32.0 * 1024.0;
/// Beyond this share of the time, waiting for a CPU may be why a check timed out.
const NOTABLE_WAIT: f64 = 0.25;
/// Beyond this share of its limit, memory is worth a mention.
const NEARLY_FULL: f64 = 0.9;

#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub at: MonotonicMs,
    pub counters: Counters,
    /// The part of the CPU time that our exec probes are known to have used.
    pub discounted: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Usage {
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
    pub(super) fn between(first: Reading, last: Reading, limit: Option<CpuLimit>) -> Option<Self> {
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
    pub(crate) fn is_working(&self) -> bool {
        // A costly probe can use up the limit of an idle app all by itself.
        let is_starved =
            self.throttled.max(self.waiting) >= 0.5 && self.cores >= self.probe_cores / 2.0;
        self.cores >= self.limit_cores.unwrap_or(1.0).min(1.0) / 2.0 || is_starved
    }

    /// What this usage says about a check that timed out meanwhile.
    pub(crate) fn symptom(&self) -> Option<Symptom> {
        if self.is_idle() {
            Some(Symptom::Hung)
        } else {
            (self.throttled >= NOTABLE_WAIT).then_some(Symptom::Throttled)
        }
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
