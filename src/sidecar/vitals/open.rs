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
pub const FILE_NAMES: [&str; 14] = [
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
pub fn is_cgroup_file(file: &File) -> bool {
    // These are `CGROUP_SUPER_MAGIC` and `CGROUP2_SUPER_MAGIC` in linux/magic.h.
    rustix::fs::fstatfs(file).is_ok_and(|found| matches!(found.f_type, 0x0027_e0eb | 0x6367_7270))
        && file.metadata().is_ok_and(|found| found.is_file())
}
