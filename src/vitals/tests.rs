use std::{fs, path::Path, time::Duration};

use model::MonotonicMs;
use tempfile::TempDir;

use super::{
    cgroup::{Counters, CpuLimit, Memory, open_below},
    *,
};

/// The files in a folder, whatever they hold.
fn cgroup(folder: &Path) -> Cgroup {
    let open = |name| Some((name, fs::File::open(folder.join(name)).ok()?));
    Cgroup(FILE_NAMES.into_iter().filter_map(open).collect())
}

fn samples(version: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/cgroup").join(version)
}

#[test]
fn both_versions_give_the_same_figures() {
    for version in ["v1", "v2"] {
        let (cgroup, ms) = (cgroup(&samples(version)), Duration::from_millis);
        let waited = (version == "v2").then(|| ms(31_500));
        let counters = Counters {
            cpu: ms(8250),
            throttled_periods: Some(300),
            waited,
            io_bytes: Some(73_000),
        };
        assert_eq!(cgroup.counters(), Some(counters));
        assert_eq!(cgroup.cpu_limit(), Some(CpuLimit { quota: ms(50), period: ms(100) }));
        assert_eq!(
            cgroup.memory(),
            Some(Memory { working_set: 150 << 20, limit: Some(256 << 20) })
        );
    }
}

#[test]
fn no_limit_and_any_damage_read_as_nothing() {
    for version in ["v1", "v2"] {
        let folder = tempfile::tempdir().unwrap();
        let huge = "9".repeat(30);
        for text in ["", "max 100000\n", "-1\n", "0\n", "0 0\n", "usage_usec x\n", "\u{0}é", &huge]
        {
            for file in fs::read_dir(samples(version)).unwrap() {
                fs::write(folder.path().join(file.unwrap().file_name()), text).unwrap();
            }
            let cgroup = cgroup(folder.path());
            assert_eq!(
                (cgroup.counters(), cgroup.cpu_limit(), cgroup.memory()),
                (None, None, None)
            );
        }
    }
}

/// The folder whose files the hook opens, if it is process 42 and `own` has these members.
fn opened(memberships: &str, own: &str, members: &str, has_namespace: bool) -> Option<String> {
    let root = tempfile::tempdir().unwrap();
    for (folder, members) in [("", "1"), ("cpu", "1"), (own, members)] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
        fs::write(root.path().join(folder).join("cgroup.procs"), members).unwrap();
        fs::write(root.path().join(folder).join("cpu.stat"), folder).unwrap();
    }
    if has_namespace {
        fs::write(root.path().join("cgroup.type"), "domain").unwrap();
    }
    let (_, file) = open_below(root.path(), memberships, 42).pop()?;
    Some(std::io::read_to_string(file).unwrap())
}

#[test]
fn the_hook_opens_its_own_cgroup_wherever_that_is_mounted_and_never_the_nodes() {
    for (memberships, own, is_found) in [
        ("0::/\n", "", true),
        ("0::/kubepods/a\n", "kubepods/a", true),
        ("4:cpu,cpuacct:/kubepods/a\n0::/\n", "cpu", true),
        ("4:cpu,cpuacct:/kubepods/a\n", "cpu/kubepods/a", true),
        ("0::/../b\n", "c", false),
    ] {
        let found = opened(memberships, own, "1\n42", false);
        assert_eq!(found.as_deref(), is_found.then_some(own), "{memberships}");
    }
    // The node is itself a container, as with kind.
    assert_eq!(opened("0::/kubepods/a", "kubepods/a", "1\n42", true).unwrap(), "kubepods/a");
}

#[test]
fn a_hook_in_a_child_cgroup_opens_the_containers_or_none() {
    assert_eq!(opened("0::/exec", "exec", "42", true).unwrap(), "");
    assert_eq!(opened("0::/kubepods/a/exec", "kubepods/a/exec", "42", false), None);
    assert_eq!(opened("4:cpu:/exec", "cpu/exec", "42", false), None);
}

/// A cgroup v2 whose use a test plays, second by second.
struct App {
    folder: TempDir,
    meter: Meter,
    now: MonotonicMs,
    totals: [u64; 3],
}

impl App {
    fn new(cpu_max: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in
            [("cpu.max", cpu_max), ("cpu.stat", "usage_usec 1\nnr_throttled 0"), ("io.stat", "")]
        {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let meter = Meter::new(cgroup(folder.path()), MonotonicMs(0)).unwrap();
        Self { folder, meter, now: MonotonicMs(0), totals: [1, 0, 0] }
    }

    /// `each_second` is CPU in ms, throttled periods and KiB of I/O. Counts the looks that found it
    /// active.
    fn run(&mut self, seconds: u64, each_second: [u64; 3], by_our_probes_ms: u64) -> usize {
        let step = |_: &u64| {
            self.totals = [0, 1, 2].map(|n| self.totals[n] + each_second[n] * [1000, 1, 1024][n]);
            let [cpu, throttled, io] = self.totals;
            let write = |name, text| fs::write(self.folder.path().join(name), text).unwrap();
            write("cpu.stat", format!("usage_usec {cpu}\nnr_throttled {throttled}\n"));
            write("io.stat", format!("8:0 rbytes={io} wbytes=0\n"));
            self.now.0 += 1000;
            self.meter.discount(Duration::from_millis(by_our_probes_ms));
            self.meter.sample(self.now);
            self.meter.activity(self.now).unwrap().is_some()
        };
        (0..seconds).filter(step).count()
    }

    fn during_a_check_of(&self, seconds: u64) -> (bool, String) {
        let usage = self.meter.usage(Duration::from_secs(seconds), None, self.now).unwrap();
        (usage.is_working(), usage.to_string())
    }
}

#[test]
fn a_timeout_tells_a_deadlock_from_overload_and_throttling() {
    for (cpu_max, each_second, is_working, words) in [
        ("max 100000", [2, 0, 0], false, "no CPU in the last 10s"),
        ("max 100000", [490, 0, 0], false, "0.49 CPU in the last 2s"),
        (
            "max 100000",
            [500, 0, 2048],
            true,
            "0.50 CPU in the last 2s, with 2.00 MiB/s of disk I/O",
        ),
        ("400000 100000", [490, 0, 0], false, "0.49 of 4.00 CPU in the last 2s"),
        ("400000 100000", [1000, 0, 0], true, "1.00 of 4.00 CPU in the last 2s"),
        ("10000 100000", [50, 0, 0], true, "0.05 of 0.10 CPU in the last 2s"),
        ("10000 100000", [101, 10, 0], true, "0.10 of 0.10 CPU and was throttled 100% of the time"),
        ("10000 100000", [40, 5, 0], true, "0.04 of 0.10 CPU and was throttled 50% of the time"),
    ] {
        let mut app = App::new(cpu_max);
        app.run(5, [1000, 0, 0], 0);
        app.run(10, each_second, 0);
        assert_eq!(app.during_a_check_of(2), (is_working, format!("the app used {words}")));
    }
}

#[test]
fn a_costly_probe_does_not_make_an_idle_app_busy() {
    for (cpu_max, each_second, by_our_probes_ms, is_working) in [
        ("max 100000", [1000, 0, 0], 999, false),
        ("10000 100000", [100, 10, 0], 99, false),
        ("10000 100000", [100, 10, 0], 55, true),
    ] {
        let mut app = App::new(cpu_max);
        app.run(10, each_second, by_our_probes_ms);
        assert_eq!(app.during_a_check_of(2).0, is_working, "{each_second:?}");
    }
}

#[test]
fn an_app_that_waits_for_a_cpu_on_a_full_node_is_working() {
    let mut app = App::new("50000 100000");
    app.run(2, [40, 0, 0], 0);
    let fed = app.meter.usage(Duration::from_secs(2), None, app.now).unwrap();
    let starved = Usage { waiting: 0.96, ..fed };
    assert_eq!([fed, starved].map(|usage| usage.is_working()), [false, true]);
    let words =
        "the app used 0.04 of 0.50 CPU in the last 2s, and waited for a CPU 96% of the time";
    assert_eq!(starved.to_string(), words);
}

#[test]
fn memory_is_mentioned_only_near_its_limit() {
    let usage = App::new("").meter.usage(Duration::ZERO, None, MonotonicMs(1000)).unwrap();
    let with =
        |working_set| Usage { memory: Some(Memory { working_set, limit: Some(100) }), ..usage };
    assert_eq!(with(89).to_string(), "the app used no CPU in the last 1s");
    assert!(with(97).to_string().ends_with("1s, and its memory is at 97% of its limit"));
}

#[test]
fn activity_is_what_an_idle_runtime_and_our_own_probes_do_not_explain() {
    for (cpu_max, each_second, by_our_probes_ms, is_active) in [
        ("max 100000", [15, 0, 8], 0, false),
        ("max 100000", [160, 0, 0], 150, false),
        ("max 100000", [25, 0, 0], 0, true),
        ("max 100000", [0, 0, 64], 0, true),
        ("1000 100000", [9, 0, 0], 0, true),
        ("5000 100000", [50, 10, 0], 50, true),
    ] {
        let looks = App::new(cpu_max).run(30, each_second, by_our_probes_ms);
        assert!(if is_active { looks >= 6 } else { looks == 0 }, "{each_second:?}: {looks}");
    }
    let mut app = App::new("max 100000");
    assert_eq!(
        [(3, 900), (10, 0), (1, 60), (10, 0)].map(|(s, ms)| app.run(s, [ms, 0, 0], 0)),
        [3, 0, 0, 0]
    );
}
