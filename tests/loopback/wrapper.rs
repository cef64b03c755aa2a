//! A wrapped command can't tell that it is wrapped, and neither can the app.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    exec::{probe, start},
    support::{
        eventually,
        process::{answered, is_running, readylatch, run, state_of},
        sidecar::Sidecar,
    },
};

fn pids_in(file: &Path) -> Vec<Pid> {
    let text = fs::read_to_string(file).unwrap();
    text.lines().map(|line| Pid::from_raw(line.parse().unwrap()).unwrap()).collect()
}

#[test]
fn no_process_shows_the_commands_words_or_the_containers_name() {
    let name = format!("my-worker-{:08x}", fastrand::u32(..));
    let sidecar =
        Sidecar::with_config(&format!("{{version: 1, containers: {{{name}: {{}}}}}}"), "");
    let wrapped = |command: &str| sidecar.probe(&format!("ready --container {name} -- {command}"));
    let search = wrapped(&format!("pgrep -f {name}"));
    let message = "`pgrep` exited with code 1: no output from `pgrep -f my-worker-";
    assert!(search.code == 1 && search.out.starts_with(message), "{search:?}");
    assert_eq!(wrapped("pgrep -f readylatch").code, 0);
}

#[test]
fn a_silent_command_is_named_without_its_passwords() {
    let (sidecar, _folder) = start("");
    let said = sidecar.probe("ready -- false -su admin:medlar -w otter -p 6379 ping").out;
    assert!(
        said.ends_with("no output from `false -su [redacted] -w [redacted] -p 6379 ping`\n"),
        "{said}"
    );
}

#[test]
fn the_sidecars_processes_show_only_our_name() {
    let sidecar = Sidecar::start("--supervise --enforce-after 30m");
    for pid in [sidecar.process.0.id() as i32, sidecar.process.child().unwrap().as_raw_pid()] {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
        // An emulator puts its own words first.
        assert_eq!(words.rsplit_terminator('\0').next(), Some("readylatch"));
    }
}

#[test]
fn a_command_and_a_hook_get_the_environment_and_descriptors_that_we_got() {
    let (_sidecar, folder) = start("");
    // The masks are cut to the signals below 29, since the C library keeps some others for itself.
    let script = "env | sort; ls /proc/self/fd; pwd; \
                  grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c 18-";
    let seen = |mut command: Command| {
        command.args(["-c", script]).current_dir(&folder).env_clear();
        command.envs([("PATH", "/usr/bin:/bin"), ("TWO_LINES", "a\nb"), ("EMPTY", "")]);
        answered(|| run(&mut command)).ok()
    };
    let native = seen(Command::new("sh"));
    assert_eq!(seen(readylatch("probe ready --state-dir . --timeout 20s -- sh")), native);
    assert_eq!(seen(readylatch("poststart --state-dir . -- sh")), native);
}

#[test]
fn empty_words_and_line_breaks_reach_the_command_as_they_were() {
    let (sidecar, _folder) = start("");
    let mut command = sidecar.command("probe ready --timeout 20s -- printf [%s]");
    command.args(["", "a\nb", "--", ""]);
    assert_eq!(answered(|| run(&mut command)).ok(), "[][a\nb][--][]\n");
}

#[test]
fn a_helper_that_is_left_behind_lives_on_even_if_it_writes_to_the_commands_output() {
    let (_sidecar, folder) = start("");
    let helper = "until [ -e go ]; do sleep 0.01; done; seq 100000 && touch wrote; exec sleep 600";
    probe(folder.path(), "ready", Some(&format!("({helper}) & echo $! >pids"))).ok();
    fs::write(folder.path().join("go"), "").unwrap();
    eventually("the helper has written", || folder.path().join("wrote").exists());
    let helper = pids_in(&folder.path().join("pids"))[0];
    assert!(is_running(helper));
    kill_process(helper, Signal::KILL).unwrap();
}

#[test]
fn on_a_timeout_all_that_the_command_started_is_killed_and_reaped() {
    let (_sidecar, folder) = start("");
    let script = "sleep 600 & echo $! >>pids; (sleep 600 & echo $! >>pids); \
                  setsid sh -c 'sleep 600 & echo $! >>pids; echo $$ >>pids; wait' & wait";
    assert_eq!(probe(folder.path(), "ready --timeout 3s", Some(script)).code, 1);
    let states = Vec::from_iter(pids_in(&folder.path().join("pids")).into_iter().map(state_of));
    assert_eq!(states, [None; 4]);
}

/// An exception to the promise.
#[test]
fn the_wrapper_shows_as_a_process_named_readylatch() {
    let (_sidecar, folder) = start("");
    let parent = answered(|| probe(folder.path(), "ready", Some("ps -o args= -p $PPID")));
    assert_eq!(parent.ok(), "readylatch\n");
}

#[test]
fn a_program_that_cannot_be_loaded_fails_and_one_that_is_missing_gives_no_result() {
    let (_sidecar, folder) = start("");
    probe(folder.path(), "live", Some("true")).ok();
    for (name, text, mode, code) in [
        ("no-first-line", "true\n", 0o755, 1),
        ("saved-on-windows", "#!/bin/sh\r\ntrue\r\n", 0o755, 1),
        ("not-executable", "#!/bin/sh\n", 0o644, 0),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
        fs::set_permissions(folder.path().join(name), PermissionsExt::from_mode(mode)).unwrap();
        let ran = probe(folder.path(), &format!("live -- ./{name}"), None);
        assert!(ran.code == code && ran.out.contains("could not be started"), "{name}: {ran:?}");
    }
    assert_eq!(probe(folder.path(), "live -- ./missing", None).code, 0);
}
