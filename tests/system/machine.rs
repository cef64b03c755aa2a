//! Bad disks, a jumping clock and no IPv6, each for our process alone.

use std::{fs, os::unix::fs::DirBuilderExt, process::Command};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{binary, kill_all_in, readylatch, run},
    sidecar::{Sidecar, with_test_defaults},
};

/// `serve`, started by another program that then becomes it.
fn serve_through(launcher: &[&str], flags: &str) -> Command {
    let mut command = with_test_defaults(Command::new(launcher[0]));
    command.args(&launcher[1..]).args([&binary(), "serve"]).args(flags.split(' '));
    command
}

fn with_state(launcher: &[&str], app: &App) -> (Sidecar, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--live {} --state-dir .", app.url("/"));
    (Sidecar::spawn(serve_through(launcher, &flags).current_dir(&folder)), folder)
}

fn the_gate_works_unsaved(sidecar: &Sidecar, app: &App) {
    assert_eq!(sidecar.post("/poststart").json()["saved"], false);
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    app.answer(200, "");
    eventually("it is ready", || sidecar.verdict("/readyz") == "200 pass");
    app.answer(500, "");
    assert_eq!(sidecar.verdict("/livez"), "500 fail bad_status");
}

#[test]
fn probes_go_on_while_the_disk_is_full_or_read_only_and_saving_resumes() {
    let own_disk = "mount -t tmpfs -o size=64k disk \"$PWD\" && cd \"$PWD\" && exec \"$@\"";
    for (spoil, mend, said) in [
        ("head -c 64k /dev/zero >filler; true", "rm filler", "No space left"),
        ("mount -o remount,ro .", "mount -o remount,rw .", "Read-only file system"),
    ] {
        let app = App::answering(200, "");
        let (sidecar, _folder) = with_state(&["unshare", "-m", "sh", "-c", own_disk, "sh"], &app);
        let on_its_disk = |script| {
            let target = format!("--target={}", sidecar.process.0.id());
            run(Command::new("nsenter").args([&target, "--mount", "--wd", "sh", "-c", script])).ok()
        };
        sidecar.get("/readyz");
        eventually("all is saved", || sidecar.post("/resume").json()["saved"] == true);
        on_its_disk(spoil);
        the_gate_works_unsaved(&sidecar, &app);
        eventually("the log says why", || sidecar.log().contains(said));
        on_its_disk(mend);
        eventually("it saves again", || sidecar.post("/poststart").json()["saved"] == true);
    }
}

#[test]
fn as_pid_1_it_stops_cleanly_on_sigterm() {
    let as_pid_1 = ["unshare", "--pid", "--kill-child"];
    let mut sidecar = Sidecar::spawn(&mut serve_through(&as_pid_1, "--retries 0"));
    kill_process(sidecar.process.child().unwrap(), Signal::TERM).unwrap();
    assert!(sidecar.process.0.wait().unwrap().success());
    assert_has(&sidecar.log(), "stopped");
}

/// strace as a grandchild, so that the process that we hold is the sidecar.
fn tampering(rule: &str) -> [&str; 7] {
    ["strace", "-D", "-f", "-o", "/dev/null", "-e", rule]
}

#[test]
fn a_disk_that_hangs_blocks_no_probe_and_no_hook() {
    let app = App::answering(200, "");
    let (sidecar, folder) = with_state(&tampering("inject=/^rename:delay_enter=60s"), &app);
    the_gate_works_unsaved(&sidecar, &app);
    assert!(folder.path().join("app.gate.json.tmp").exists());
    assert!(!folder.path().join("app.gate.json").exists());
    // Or else the sidecar could not be ended until the delay was over.
    let strace = Pid::from_raw(sidecar.process.status("TracerPid") as i32).unwrap();
    kill_process(strace, Signal::KILL).unwrap();
}

#[test]
fn with_ipv6_switched_off_the_listener_and_the_checks_use_ipv4() {
    let app = App::answering(200, "");
    let first_socket_fails = tampering("inject=socket:error=EAFNOSUPPORT:when=1");
    let flags = format!("--listen 0 --ready {}", app.url("/"));
    let sidecar = Sidecar::spawn(&mut serve_through(&first_socket_fails, &flags));
    assert_has(&sidecar.log(), "address=0.0.0.0:");
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
}

#[test]
fn a_jump_of_the_wall_clock_moves_no_timer() {
    let (app, clock) = (App::closed(), tempfile::NamedTempFile::new().unwrap());
    let library =
        format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    let flags = format!("--live {} --startup-deadline 1h", app.url("/"));
    fs::write(&clock, "2030-01-01 00:00:00").unwrap();
    let sidecar = Sidecar::spawn(
        serve_through(&["env"], &flags)
            .envs([("LD_PRELOAD", library.as_str()), ("TZ", "UTC")])
            .envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")])
            .env("FAKETIME_TIMESTAMP_FILE", clock.path()),
    );
    sidecar.post("/drain?for=1h");
    for year in ["2035", "2020"] {
        fs::write(&clock, format!("{year}-01-01 00:00:00")).unwrap();
        assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
        assert_has(&sidecar.get("/readyz").message(), "draining for another 59m");
        sidecar.post("/pause?for=1ms");
        assert_has(&sidecar.log(), &format!("{year}-01-01T"));
        eventually("the pause ends", || sidecar.status()["pause"].is_null());
    }
}

#[test]
fn a_connection_that_the_kernel_loops_back_to_itself_counts_as_refused() {
    // In a network of its own whose only local port is the one that is dialled.
    let one_port = "ip link set lo up && echo 50000 50000 >/proc/sys/net/ipv4/ip_local_port_range \
                    && exec \"$@\"";
    for scheme in ["tcp", "http", "grpc"] {
        let mut check = Command::new("unshare");
        check.args(["--net", "sh", "-c", one_port, "sh", &binary(), "check", "--timeout=20s"]);
        let ran = run(check.arg(format!("{scheme}://127.0.0.1:50000")));
        assert_has(&ran.out, "fail (connection_refused)");
    }
}

#[test]
fn a_seccomp_profile_that_allows_no_event_loop_fails_no_hook_and_no_probe() {
    for denied in ["socketpair", "eventfd2", "epoll_create1", "sendmsg", "socket"] {
        let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
        // strace would wait for a resident.
        let sidecar = Sidecar::with_state(folder.path(), "--exec-readiness --standby false");
        let confined = |arguments: &[&str]| {
            let rule = format!("inject={denied}:error=EPERM");
            let mut command = Command::new("strace");
            command.args(&tampering(&rule)[1..]).arg(binary()).args(arguments);
            run(command.env("READYLATCH_STATE_DIR", folder.path()).env("READYLATCH_TIMEOUT", "20s"))
        };
        assert_eq!(confined(&["poststart", "--", "echo", "theirs"]).ok(), "theirs\n");
        confined(&["poststart", "--then", r#"{"sleep": {"seconds": 0}}"#]).ok();
        assert_eq!(sidecar.status()["generation"], 2);
        if !["socket", "sendmsg"].contains(&denied) {
            let get = format!(r#"{{"httpGet": {{"port": {}}}}}"#, app.address.port());
            confined(&["poststart", "--then", &get]).ok();
            assert_eq!(app.requests().len(), 1);
            let https = get.replace("}}", r#", "scheme": "HTTPS"}}"#);
            assert_eq!(confined(&["poststart", "--then", &https]).code, 1);
        }
        confined(&["probe", "ready", "--", "true"]).ok();
        eventually("the latch is saved", || sidecar.post("/resume").json()["saved"] == true);
        assert_eq!(confined(&["probe", "live", "--", "false"]).code, 1);
        drop(sidecar);
        assert_eq!(confined(&["probe", "live", "--", "false"]).code, 1, "{denied}");
    }
}

#[test]
fn a_file_that_only_the_apps_user_may_see_is_read_by_the_resident() {
    let folder = tempfile::tempdir().unwrap();
    let private = folder.path().join("private");
    fs::DirBuilder::new().mode(0o700).create(&private).unwrap();
    let (beat, log) = (private.join("beat"), private.join("log"));
    [&beat, &log].iter().for_each(|file| fs::write(file, "step 7").unwrap());
    let flags = format!(
        "--standby true --state-dir {} --live file://{}?max-age=1h --progress file://{} --stall-timeout 1h --hold-when progress --max-hold 1ms",
        folder.path().display(),
        beat.display(),
        log.display()
    );
    // With no capabilities, root can't enter a folder of another user's.
    std::os::unix::fs::chown(&private, Some(1000), None).unwrap();
    let launcher = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
    let sidecar = Sidecar::spawn(&mut serve_through(&launcher, &flags));
    sidecar.get("/readyz");
    assert_has(&sidecar.run("status").ok(), "readiness gives no result");

    run(readylatch("poststart --state-dir").arg(folder.path()).current_dir(&folder)).ok();
    eventually("it is ready", || {
        fs::write(&beat, "").unwrap();
        sidecar.verdict("/readyz") == "200 pass"
    });
    eventually("its progress is seen", || {
        sidecar.get("/livez");
        sidecar.status()["progress"]["last_seen"] == "step 7"
    });
    fs::File::open(&beat).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    eventually("the hung worker fails", || sidecar.verdict("/livez") == "503 fail stale");
    kill_all_in(folder.path());
}

#[test]
fn saving_and_file_checks_go_on_at_the_limit_of_processes() {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = memberships.lines().find_map(|line| line.split_once(":pids:")).unwrap().1;
    let cgroup = tempfile::tempdir_in(format!("/sys/fs/cgroup/pids{own}")).unwrap().keep();
    let (folder, beat) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let flags = format!("--live file://{}?max-age=1h", beat.path().display());
    let sidecar = Sidecar::with_state(folder.path(), &flags);
    fs::write(cgroup.join("cgroup.procs"), sidecar.process.0.id().to_string()).unwrap();
    for limit in ["1", "max"] {
        fs::write(cgroup.join("pids.max"), limit).unwrap();
        assert_eq!(sidecar.verdict("/readyz"), "200 pass");
        let drained = format!("/drain?for=1ms&reason=limit-{limit}");
        eventually("it saves", || sidecar.post(&drained).json()["saved"] == true);
        assert_has(
            &fs::read_to_string(folder.path().join("app.gate.json")).unwrap(),
            &format!("limit-{limit}"),
        );
        crate::support::sleep_ms(10);
    }
    drop(sidecar);
    fs::remove_dir(cgroup).unwrap();
}
