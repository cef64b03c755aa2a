//! Reads the files of a cgroup, v2 or v1. Their forms are in the kernel's
//! Documentation/admin-guide/cgroup-v2.rst and cgroup-v1/.

use std::{fs::File, os::unix::fs::FileExt, time::Duration};

use rustix::io::Errno;

/// `memory.stat` is the longest, and what we need is in its first 2 KiB.
const MAX_FILE_BYTES: usize = 8 * 1024;
/// For no limit, v1 gives the largest multiple of the page size.
const NO_MEMORY_LIMIT: u64 = 1 << 62;

/// Open files, by their names in the cgroup.
pub struct Cgroup(pub Vec<(&'static str, File)>);

/// Totals since the container started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counters {
    pub cpu: Duration,
    /// The periods in which it used up its CPU limit.
    pub throttled_periods: Option<u64>,
    /// The time in which any of its threads was waiting for a CPU. Only v2 counts this.
    pub waited: Option<Duration>,
    /// Read from and written to block devices.
    pub io_bytes: Option<u64>,
}

/// It may use `quota` of CPU time in each `period`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuLimit {
    pub quota: Duration,
    pub period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    /// Without the page cache that the kernel would drop first, as in `kubectl top`.
    pub working_set: u64,
    pub limit: Option<u64>,
}

impl CpuLimit {
    pub fn cores(self) -> f64 {
        self.quota.div_duration_f64(self.period)
    }
}

impl Cgroup {
    pub fn counters(&self) -> Option<Counters> {
        let stat = self.read("cpu.stat").unwrap_or_default();
        let cpu = (value_of(&stat, "usage_usec").map(Duration::from_micros))
            .or_else(|| self.number("cpuacct.usage").map(Duration::from_nanos));
        // The hook itself has used some, so a zero comes from a sandbox that does not count.
        let cpu = cpu.filter(|cpu| !cpu.is_zero())?;
        let throttled_periods = value_of(&stat, "nr_throttled");
        Some(Counters { cpu, throttled_periods, waited: self.waited(), io_bytes: self.io_bytes() })
    }

    /// From the line `some avg10=… total=MICROSECONDS`; see Documentation/accounting/psi.rst.
    fn waited(&self) -> Option<Duration> {
        let pressure = self.read("cpu.pressure")?;
        let some = pressure.lines().find(|line| line.starts_with("some "))?;
        some.rsplit_once("total=")?.1.parse().ok().map(Duration::from_micros)
    }

    fn io_bytes(&self) -> Option<u64> {
        let Some(stat) = self.read("io.stat") else {
            return value_of(&self.read("blkio.throttle.io_service_bytes")?, "Total");
        };
        let fields = stat.split_whitespace().filter_map(|field| field.split_once('='));
        let mut counts = fields.filter(|(key, _)| matches!(*key, "rbytes" | "wbytes"));
        counts.try_fold(0_u64, |sum, (_, count)| sum.checked_add(count.parse().ok()?))
    }

    /// `None` if there is none, which v2 writes as `max` and v1 as -1.
    pub fn cpu_limit(&self) -> Option<CpuLimit> {
        let (quota, period) = match self.read("cpu.max") {
            Some(max) => {
                let (quota, period) = max.trim().split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => (self.number("cpu.cfs_quota_us")?, self.number("cpu.cfs_period_us")?),
        };
        let [quota, period] = [quota, period].map(Duration::from_micros);
        (!quota.is_zero() && !period.is_zero()).then_some(CpuLimit { quota, period })
    }

    pub fn memory(&self) -> Option<Memory> {
        let used =
            self.number("memory.current").or_else(|| self.number("memory.usage_in_bytes"))?;
        let stat = self.read("memory.stat")?;
        let cache = value_of(&stat, "total_inactive_file").or(value_of(&stat, "inactive_file"))?;
        let limit = self.number("memory.max").or_else(|| self.number("memory.limit_in_bytes"));
        let limit = limit.filter(|limit| (1..NO_MEMORY_LIMIT).contains(limit));
        Some(Memory { working_set: used.saturating_sub(cache), limit })
    }

    /// Whether the container's processes have all gone. The runtime then removes its cgroup.
    pub fn is_vacant(&self) -> bool {
        let Some((_, file)) = self.0.iter().find(|(name, _)| *name == "pids.current") else {
            return false;
        };
        let mut count = [0; 2];
        match file.read_at(&mut count, 0) {
            Ok(_) => count == *b"0\n",
            Err(error) => Errno::from_io_error(&error) == Some(Errno::NODEV),
        }
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.read(name)?.trim().parse().ok()
    }

    /// Each read from the start gives fresh figures. It fails once the container has gone.
    fn read(&self, name: &str) -> Option<String> {
        let (_, file) = self.0.iter().find(|(known, _)| *known == name)?;
        let mut bytes = vec![0; MAX_FILE_BYTES];
        let count = file.read_at(&mut bytes, 0).ok()?;
        bytes.truncate(count);
        String::from_utf8(bytes).ok()
    }
}

/// From lines of `KEY VALUE`.
fn value_of(lines: &str, key: &str) -> Option<u64> {
    lines.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
