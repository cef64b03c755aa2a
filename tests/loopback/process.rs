//! How the process starts and stops.

use std::{fs, io::Write, thread};

use rustix::process::Signal;

use crate::support::{
    app::App,
    assert_has, crowd, eventually,
    process::{readylatch, run},
    sidecar::{Sidecar, serve},
    sleep_ms,
};

#[test]
fn a_bad_start_gives_one_clear_line_and_a_telling_exit_code() {
    let (taken, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let _owner = Sidecar::with_state(folder.path(), "");
    let big = folder.path().join("big.yaml");
    fs::File::create(&big).unwrap().set_len(1 << 40).unwrap();
    for (flags, code, said) in [
        ("--timeout 5".into(), 2, "a duration with a unit"),
        ("--redy tcp://a:1".into(), 2, "'--ready'"),
        ("--ready ftp://me:hunter2@a".into(), 2, "--ready: unknown kind of check"),
        ("http://me:hunter2@a".into(), 2, "unexpected argument"),
        ("--stall-timeout 1m".into(), 2, "needs `progress`"),
        ("--stall-timeout 0s".into(), 2, "--stall-timeout: the duration must be"),
        ("--hook-token=".into(), 2, "--hook-token is empty"),
        ("--config /no/such.yaml".into(), 2, "/no/such.yaml"),
        ("--config-inline {} --ready tcp://a:1".into(), 2, "can't be combined"),
        (format!("--config {}", big.display()), 2, "limit of 1 MiB"),
        (format!("--listen {}", taken.address), 1, "Address already in use"),
        ("--state-dir /dev/null/state".into(), 1, "--state-dir /dev/null/state"),
        ("--install-to /dev/null/bin".into(), 1, "--install-to /dev/null/bin"),
        (format!("--state-dir {}", folder.path().display()), 1, "another sidecar is using it"),
    ] {
        let ran = run(&mut serve(&flags));
        assert_eq!((ran.code, ran.err.lines().count()), (code, 1), "{flags}: {ran:?}");
        assert!(ran.err.contains(said) && !ran.err.contains("hunter2"), "{flags}: {ran:?}");
    }
}

#[test]
fn every_flag_has_a_variable_whose_value_help_does_not_show() {
    let help = run(readylatch("serve --help").env("READYLATCH_HOOK_TOKEN", "hunter2")).ok();
    let flags =
        help.lines().filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next());
    assert!(flags.clone().count() > 20 && !help.contains("hunter2"));
    flags.for_each(|flag| {
        assert_has(&help, &format!("READYLATCH_{}]", flag.to_uppercase().replace('-', "_")))
    });

    let app = App::answering(200, "");
    let checks = format!("{} tcp://{}", app.url("/"), app.address);
    let sidecar =
        Sidecar::spawn(serve("").envs([
            ("READYLATCH_READY", checks.as_str()),
            ("READYLATCH_NO_LOOPBACK_CONTROL", "1"),
        ]));
    assert_eq!(
        (sidecar.get("/readyz").json()["checks"][1]["name"].as_str(), sidecar.get("/status").code),
        (Some("ready-2"), 403)
    );
}

#[test]
fn a_config_saved_by_powershell_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let text = "\u{feff}version: 1\r\ncontainers:\r\n  web: {}\r\n";
    fs::write(
        folder.path().join("c.yaml"),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(
        Sidecar::start(&format!("--config {}/c.yaml", folder.path().display())).status()["name"],
        "web"
    );
}

#[test]
fn sigterm_finishes_calls_in_flight_and_exits_0() {
    let app = App::answering(200, "");
    app.hold_answers(true);
    let mut sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    let _idle = std::net::TcpStream::connect(sidecar.address).unwrap();
    thread::scope(|scope| {
        let asked = scope.spawn(|| sidecar.verdict("/readyz"));
        eventually("the app is asked", || app.requests().len() == 1);
        sidecar.process.signal(Signal::TERM);
        sleep_ms(100);
        app.hold_answers(false);
        assert_eq!(asked.join().unwrap(), "200 pass");
    });
    assert!(sidecar.process.0.wait().unwrap().success());
}

#[test]
fn a_caller_who_ignores_our_goodbye_does_not_hold_up_the_exit() {
    let mut sidecar = Sidecar::start("");
    let mut stream =
        crowd::gather(sidecar.address, 1, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
            .remove(0);
    sidecar.get("/ping");
    sidecar.process.signal(Signal::TERM);
    // Each round asks for `/` on a new stream, so the connection is never idle.
    let mut streams = (1_u32..).step_by(2);
    eventually("it exits", || {
        let id = streams.next().unwrap().to_be_bytes();
        stream.write_all(&[&[0, 0, 3, 1, 5][..], &id, &[0x82, 0x86, 0x84]].concat()).ok();
        sleep_ms(200);
        sidecar.process.0.try_wait().unwrap().is_some()
    });
    assert_has(&sidecar.log(), "stopped");
}

#[test]
fn a_classic_sidecar_outlasts_the_app_within_a_bound() {
    let app = App::answering(200, "");
    let [mut patient, mut bounded] = ["1h", "100ms"]
        .map(|bound| Sidecar::start(&format!("--ready {} --outlast-app {bound}", app.url("/"))));
    patient.process.signal(Signal::TERM);
    bounded.process.signal(Signal::TERM);
    assert!(bounded.process.0.wait().unwrap().success());
    assert_eq!(patient.verdict("/readyz"), "200 pass");
    app.stop_accepting();
    assert!(patient.process.0.wait().unwrap().success());
}

#[test]
fn an_idle_sidecar_and_its_supervisor_wake_less_than_once_a_second() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let sidecar =
        Sidecar::with_state(folder.path(), &format!("--ready {} --enforce-after 1s", app.url("/")));
    sidecar.get("/readyz");
    sidecar.post("/pause?for=1h");
    let both = |field| sidecar.process.status(field) + sidecar.worker_status(field);
    // Five pings wake each process five times. At first the gate may still be on its way to the disk.
    let has_been_quiet = (0..3).any(|_| {
        let before = both("voluntary_ctxt_switches");
        sleep_ms(10_900);
        both("voluntary_ctxt_switches") - before <= 10
    });
    assert!(has_been_quiet);
    assert_eq!(both("Threads"), 2);
}

#[test]
fn debug_lines_show_each_check_and_decision_but_no_secret() {
    let app = App::answering(503, "");
    let url = app.url("/?token=hunter2").replace("://", "://me:hunter2@");
    let [quiet, debug] = ["info", "debug"]
        .map(|level| Sidecar::start(&format!("--ready {url} --log-level {level}")));
    for sidecar in [&quiet, &debug] {
        sidecar.run(&format!("check grpc://{}/readyz", sidecar.address));
    }
    for line in ["the gate asks for work", "checked: GET http://", "the gate has decided"] {
        assert_has(&debug.log(), line);
        assert!(!quiet.log().contains(line));
    }
    // Our libraries' own debug lines stay off.
    assert_eq!(debug.log().matches("DEBUG").count(), 3, "{}", debug.log());
    assert!(!debug.log().contains("hunter2"));
}

#[test]
#[cfg(feature = "kube")]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert_has(&run(&mut readylatch(&format!("completions {shell}"))).ok(), "enforce-after");
    }
}

#[test]
#[cfg_attr(feature = "kube", ignore = "needs READYLATCH_BINARY to name the pod's build")]
fn the_pods_build_says_where_the_other_commands_are() {
    for command in ["inject a.yaml", "webhook", "status deploy/shop", "pause 1m -n shop"] {
        let ran = run(&mut readylatch(command));
        assert_eq!(ran.code, 2);
        assert_has(&ran.err, "/usr/local/bin/kubectl-readylatch");
    }
    assert_has(&run(&mut readylatch("serve --nonsense")).err, "(see --help)");
}

#[test]
fn each_commands_help_begins_with_its_line_in_the_list() {
    let list = run(&mut readylatch("-h")).ok();
    let row = regex_lite::Regex::new(r"(?m)^  ([a-z]+) +(.*)$").unwrap();
    let rows =
        row.captures_iter(&list).map(|found| found.extract().1).filter(|[name, _]| *name != "help");
    let rows = Vec::from_iter(rows);
    assert!(rows.len() > 10, "{list}");
    for [name, about] in rows {
        assert_eq!(run(&mut readylatch(&format!("{name} -h"))).ok().lines().next(), Some(about));
    }
}
