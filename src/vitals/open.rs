//! Finds the files of this process's own cgroup.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

const ROOT: &str = "/sys/fs/cgroup";
/// A container that has only just started has few.
const MAX_PROCESSES: usize = 64;

/// Each name begins with its controller. Those of cgroup v2 come first, and v1 has
/// `pids.current` too, and two of the `.stat` files in another form.
pub const FILE_NAMES: [&str; 13] = [
    "cpu.stat",
    "cpu.max",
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
pub fn open_own_cgroup() -> Vec<(&'static str, File)> {
    open_below(Path::new(ROOT), &memberships(), std::process::id())
}

/// How long ago the oldest process in our cgroup was started, which in a container is its first.
pub fn container_age() -> Option<Duration> {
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
    // A runtime mounts either the whole hierarchy or only the container's part of it. The path does
    // not say which, and the wrong one would show the whole node.
    [mount.join(path), mount].into_iter().find(|folder| {
        let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        members.lines().any(|member| member.parse() == Ok(pid))
    })
}

/// The kernel answers a read of such a file from memory. This call itself may wait for a disk.
pub fn is_cgroup_file(file: &File) -> bool {
    // These are `CGROUP_SUPER_MAGIC` and `CGROUP2_SUPER_MAGIC` in linux/magic.h.
    rustix::fs::fstatfs(file).is_ok_and(|found| matches!(found.f_type, 0x0027_e0eb | 0x6367_7270))
        && file.metadata().is_ok_and(|found| found.is_file())
}
