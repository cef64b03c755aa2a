//! What earlier releases offered and stored still works. Their own binaries wrote the fixtures.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_has, in_project, sidecar::Sidecar, this_boot};

const RELEASES: [&str; 3] = ["0.1.0", "0.2.0", "0.3.0"];

fn fixture(release: &str, name: &str) -> String {
    fs::read_to_string(in_project(&format!("tests/fixtures/release-{release}/{name}"))).unwrap()
}

/// A state folder with the gate that the release saved, and that gate.
fn folder_of(release: &str) -> (TempDir, Value) {
    let folder = tempfile::tempdir().unwrap();
    let saved = fixture(release, "gate.json").replace("BOOT_ID", &this_boot());
    fs::write(folder.path().join("app.gate.json"), &saved).unwrap();
    (folder, serde_json::from_str(&saved).unwrap())
}

#[test]
#[cfg(feature = "kube")]
fn every_command_flag_and_variable_is_still_there() {
    use crate::support::process::{readylatch, run};
    for line in RELEASES.map(|release| fixture(release, "commands.txt")).concat().lines() {
        let mut names = line.split(' ');
        let help = run(&mut readylatch(&format!("{} --help", names.next().unwrap()))).ok();
        let offered: Vec<_> = help.split([' ', '\n', ']', '[']).collect();
        names.for_each(|name| assert!(offered.contains(&name), "{name} is not in:\n{help}"));
    }
}

#[test]
fn a_saved_gate_opens_whole_and_every_route_metric_and_field_is_still_there() {
    for release in RELEASES {
        let (folder, saved) = folder_of(release);
        let sidecar = Sidecar::with_state(folder.path(), "");
        let status = sidecar.status();
        assert_eq!((&status["generation"], &status["latched"]), (&2.into(), &true.into()));
        assert_eq!(
            status["boots"][0]["last_failure"]["message"],
            saved["notes"]["past_boots"][0]["last_failure"]["message"]
        );
        for change in saved["notes"]["timeline"].as_array().unwrap() {
            assert_has(&status["timeline"].to_string(), change["message"].as_str().unwrap());
        }

        sidecar.run("resume").ok();
        sidecar.probe("ready -- true").ok();
        sidecar.probe("live -- true").ok();
        sidecar.run("drain 1h").ok();
        sidecar.run("pause 1h").ok();
        let status = sidecar.get("/status").json();
        for field in fixture(release, "status-fields.txt").lines() {
            assert!(has_field(&status, &Vec::from_iter(field.split('.'))), "{field}: {status:#}");
        }
        let metrics = sidecar.get("/metrics").body;
        for name in fixture(release, "metrics.txt").lines() {
            assert_has(&metrics, &format!("# TYPE {name} "));
        }
        for route in fixture(release, "routes.txt").lines() {
            assert_ne!(sidecar.get(route).code, 404, "{route}");
        }
    }
}

#[test]
fn what_a_release_saved_shows_the_same_after_it_has_been_saved_again() {
    for release in RELEASES {
        let (folder, _) = folder_of(release);
        let [first, second] = [(); 2].map(|()| {
            let sidecar = Sidecar::with_state(folder.path(), "");
            sidecar.post_and_save("/pause?for=1h");
            let status = sidecar.status();
            let of_runs = status["boots"].as_array().unwrap().iter().map(|run| {
                json!([
                    run["generation"],
                    run["ready_after_ms"],
                    run["last_failure"]["message"],
                    run["ending"]["cause"]
                ])
            });
            json!([status["latched"], status["drain"]["reason"], Vec::from_iter(of_runs)])
        });
        assert_eq!(first, second, "{release}");
        assert_eq!(first[2].as_array().unwrap().len(), 2, "{release}");
    }
}

#[test]
fn a_hold_that_a_release_saved_is_still_told_of_when_the_run_ends() {
    let (folder, _) = folder_of("0.3.0");
    let sidecar = Sidecar::with_state(folder.path(), "--liveness-failure-threshold 1");
    sidecar.probe("live -- false");
    sidecar.post("/poststart");
    for part in
        ["first `sh` exited with code 1: no database; last `false`", "was held as peers_failing"]
    {
        assert_has(&sidecar.log(), part);
    }
}

/// `*` stands for any item of a list.
fn has_field(value: &Value, path: &[&str]) -> bool {
    match path {
        [] => true,
        ["*", rest @ ..] => value.as_array().unwrap().iter().any(|item| has_field(item, rest)),
        [key, rest @ ..] => value.get(key).is_some_and(|field| has_field(field, rest)),
    }
}
