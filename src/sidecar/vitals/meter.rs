//! Keeps a few samples of a cgroup, to tell what the app has used lately. Time is passed in.

use std::{collections::VecDeque, time::Duration};

use super::{
    cgroup::Cgroup,
    usage::{NO_IO, Sample, Usage},
};
use crate::gate::MonotonicMs;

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

pub struct Meter {
    pub cgroup: Cgroup,
    /// Oldest first.
    samples: VecDeque<Sample>,
    /// Where the window for [`Meter::activity`] begins.
    activity_since: Sample,
    /// What it used in the window before, if it was active then.
    last_activity: Option<Usage>,
    /// What our own probes have used in the app's container, in all.
    discounted: Duration,
}

impl Meter {
    /// `None` if the cgroup does not even give its CPU time.
    pub fn new(cgroup: Cgroup, now: MonotonicMs) -> Option<Self> {
        let first = Sample { at: now, counters: cgroup.counters()?, discounted: Duration::ZERO };
        let samples = VecDeque::from([first]);
        Some(Self {
            cgroup,
            samples,
            activity_since: first,
            last_activity: None,
            discounted: Duration::ZERO,
        })
    }

    fn read(&self, at: MonotonicMs) -> Option<Sample> {
        Some(Sample { at, counters: self.cgroup.counters()?, discounted: self.discounted })
    }

    /// Takes a sample, unless there is a recent one.
    pub fn sample(&mut self, now: MonotonicMs) {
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
    pub fn usage(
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
        let usage = idle.filter(|_| recent.cores < 2.0 * ACTIVITY_FLOOR && !recent.is_working());
        Some(Usage { memory: self.cgroup.memory(), ..usage.unwrap_or(recent) })
    }

    /// An exec probe runs in the app's cgroup, and what it uses is no work of the app's.
    pub fn discount(&mut self, cpu: Duration) {
        self.discounted = self.discounted.saturating_add(cpu);
    }

    /// What the app has used since it was last found active, if that is more than an idle one would.
    /// The outer `None` is for files that can't be read.
    pub fn activity(&mut self, now: MonotonicMs) -> Option<Option<Usage>> {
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
