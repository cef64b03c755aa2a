//! Checks of a file that the app keeps writing.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use crate::support::{
    assert_has, eventually,
    process::{readylatch, run},
    sidecar::Sidecar,
};

#[test]
#[expect(clippy::disallowed_methods, reason = "the time of a file is on the wall clock")]
fn a_heartbeat_passes_only_while_it_is_fresh_and_of_this_generation() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("beat");
    let beat = |seconds_ago| {
        let time = SystemTime::now() - Duration::from_secs(seconds_ago);
        File::create(&path).unwrap().set_modified(time).unwrap();
    };
    let sidecar =
        Sidecar::start(&format!("--reuse-for 0s --live file://{}?max-age=1h", path.display()));
    let says = |route, words| {
        let answer = sidecar.get(route);
        assert_eq!(answer.verdict(), "503 fail stale");
        assert_has(&answer.message(), words);
    };
    says("/readyz", "/beat does not exist");
    beat(60);
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    beat(7200);
    says("/livez", "was last written 2h ago, and its max-age is 1h");

    beat(1);
    sidecar.post("/poststart");
    says("/readyz", "before the container started");
    assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
    eventually("a new beat sets the latch", || {
        beat(0);
        sidecar.verdict("/livez") == "200 pass"
    });
}

#[test]
fn a_file_check_needs_an_age_and_gives_liveness_no_port_to_default_to() {
    for (url, said) in [
        ("file:///beat", "file:///PATH?max-age=30s"),
        ("file:///beat?max-age=0s", "file:///PATH?max-age=30s"),
        ("file:///beat?max-age=30", "max-age: expected a duration"),
        ("file://beat?max-age=30s", "three slashes"),
    ] {
        let refused = run(&mut readylatch(&format!("check {url}")));
        assert_eq!(refused.code, 2);
        assert_has(&refused.err, said);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let sidecar = Sidecar::start(&format!("--ready file://{}?max-age=1h", file.path().display()));
    assert_eq!(sidecar.verdict("/readyz"), "200 pass");
    assert_eq!(sidecar.verdict("/livez"), "200 warn not_configured");
}
