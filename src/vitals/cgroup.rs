//! Reads the files of a cgroup, v2 or v1. Their forms are in the kernel's
//! Documentation/admin-guide/cgroup-v2.rst and cgroup-v1/.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::io::Errno;

/// `memory.stat` is the longest, and what we need is in its first 2 KiB.
const MAX_FILE_BYTES: usize = 8 * 1024;
/// For no limit, v1 gives the largest multiple of the page size.
const NO_MEMORY_LIMIT: u64 = 1 << 62;

/// Open files, by their names in the cgroup.
pub(crate) struct Cgroup(pub Vec<(&'static str, File)>);

/// Totals since the container started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Counters {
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
pub(crate) struct CpuLimit {
    pub quota: Duration,
    pub period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Memory {
    /// Without the page cache that the kernel would drop first, as in `kubectl top`.
    pub working_set: u64,
    pub limit: Option<u64>,
}

impl CpuLimit {
    pub(crate) fn cores(self) -> f64 {
        self.quota.div_duration_f64(self.period)
    }
}

impl Cgroup {
    pub(crate) fn counters(&self) -> Option<Counters> {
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
    pub(crate) fn cpu_limit(&self) -> Option<CpuLimit> {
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

    pub(crate) fn memory(&self) -> Option<Memory> {
        let used =
            self.number("memory.current").or_else(|| self.number("memory.usage_in_bytes"))?;
        let stat = self.read("memory.stat")?;
        let cache = value_of(&stat, "total_inactive_file").or(value_of(&stat, "inactive_file"))?;
        let limit = self.number("memory.max").or_else(|| self.number("memory.limit_in_bytes"));
        let limit = limit.filter(|limit| (1..NO_MEMORY_LIMIT).contains(limit));
        Some(Memory { working_set: used.saturating_sub(cache), limit })
    }

    /// Whether the container's processes have all gone. The runtime then removes its cgroup.
    pub(crate) fn is_vacant(&self) -> bool {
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

const ROOT: &str = "/sys/fs/cgroup";
/// A container that has only just started has few.
const MAX_PROCESSES: usize = 64;

/// Each name begins with its controller. Those of cgroup v2 come first, and v1 has
/// `pids.current` too, and two of the `.stat` files in another form.
pub(crate) const FILE_NAMES: [&str; 14] = [
    "cpu.stat",
    "cpu.max",
    "cpu.pressure",
    "io.stat",
    "memory.stat",
    "memory.current",
    "memory.max",
    "pids.current",
    "cpuacct.usage",
    "cpu.cfs_quota_us",
    "cpu.cfs_period_us",
    "blkio.throttle.io_service_bytes",
    "memory.usage_in_bytes",
    "memory.limit_in_bytes",
];

/// Those that exist and can be read. They are single files, because a folder's descriptor would
/// open a way into the rest of the container.
pub(crate) fn open_own_cgroup() -> Vec<(&'static str, File)> {
    open_below(Path::new(ROOT), &memberships(), std::process::id())
}

/// How long ago the oldest process in our cgroup was started, which in a container is its first.
pub(crate) fn container_age() -> Option<Duration> {
    let folder = own_folder("cpu", Path::new(ROOT), &memberships(), std::process::id())?;
    let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
    // This is `starttime` in proc_pid_stat(5). Like the uptime, it is in hundredths of a second.
    let started = members.lines().take(MAX_PROCESSES).filter_map(|pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse::<u64>().ok()
    });
    let started = started.min()?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let now: u64 = uptime.split(' ').next()?.replace('.', "").parse().ok()?;
    Some(Duration::from_millis(now.checked_sub(started)?.saturating_add(1).saturating_mul(10)))
}

fn memberships() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

pub(super) fn open_below(root: &Path, memberships: &str, pid: u32) -> Vec<(&'static str, File)> {
    let open = |name: &'static str| {
        let folder = own_folder(name.split_once('.')?.0, root, memberships, pid)?;
        Some((name, File::open(folder.join(name)).ok()?))
    };
    FILE_NAMES.into_iter().filter_map(open).collect()
}

/// `memberships` has lines of `ID:CONTROLLERS:PATH`, and the one for v2 names no controller.
fn own_folder(controller: &str, root: &Path, memberships: &str, pid: u32) -> Option<PathBuf> {
    let path_for = |controller: &str| {
        let mut lines = memberships.lines().filter_map(|it| it.split_once(':')?.1.split_once(':'));
        let line = lines.find(|(controllers, _)| controllers.split(',').any(|it| it == controller));
        line.map(|(_, path)| path.trim_start_matches('/'))
    };
    let (mount, path) = match path_for(controller) {
        Some(path) => (root.join(controller), path),
        None => (root.to_owned(), path_for("")?),
    };
    // A runtime may run hooks in a cgroup below the container's, as CRI-O can. With a cgroup
    // namespace, the mount's root is the container's cgroup, and v2 gives it a `cgroup.type` as it
    // does every cgroup but the node's. A path through `kubepods` shows that the namespace is a node's.
    if mount.join("cgroup.type").exists() && !path.contains("kubepods") {
        return Some(mount);
    }
    // A runtime mounts either the whole hierarchy or only the container's part of it. The path does
    // not say which, and the wrong one would show the whole node.
    let (folder, members) = [mount.join(path), mount].into_iter().find_map(|folder| {
        let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
        members.lines().any(|member| member.parse() == Ok(pid)).then_some((folder, members))
    })?;
    // A cgroup with only our own processes is not the app's, and would show that it does nothing.
    let has_app = members.lines().any(|member| member.parse() != Ok(pid) && !is_ours(member));
    has_app.then_some(folder)
}

fn is_ours(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm"))
        .is_ok_and(|name| name.trim_end() == "readylatch")
}

/// The kernel answers a read of such a file from memory. This call itself may wait for a disk.
pub(crate) fn is_cgroup_file(file: &File) -> bool {
    // These are `CGROUP_SUPER_MAGIC` and `CGROUP2_SUPER_MAGIC` in linux/magic.h.
    rustix::fs::fstatfs(file).is_ok_and(|found| matches!(found.f_type, 0x0027_e0eb | 0x6367_7270))
        && file.metadata().is_ok_and(|found| found.is_file())
}
