//! What earlier releases offered and stored still works. Their own binaries wrote the fixtures.

use std::fs;

use serde_json::Value;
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
fn all_that_a_release_saved_is_saved_again() {
    for release in ["0.2.0", "0.3.0"] {
        let (folder, old) = folder_of(release);
        Sidecar::with_state(folder.path(), "").post_and_save("/pause?for=1h");
        let new = fs::read_to_string(folder.path().join("app.gate.json")).unwrap();
        let new: Value = serde_json::from_str(&new).unwrap();
        // The others change with this start, with the pause, or with the time since the node booted.
        let changes =
            ["pause", "drain", "timeline", "outage_ended_at", "sandbox", "sandbox_replaced"];
        for part in ["gate", "notes"] {
            for (key, value) in old[part].as_object().unwrap() {
                let is_kept = changes.contains(&key.as_str()) || is_within(value, &new[part][key]);
                assert!(is_kept, "{release} {key}");
            }
        }
    }
}

/// Whether `new` is the same, except that its maps may have more fields.
fn is_within(old: &Value, new: &Value) -> bool {
    match old {
        Value::Object(map) => map.iter().all(|(key, value)| is_within(value, &new[key])),
        Value::Array(items) => items.iter().enumerate().all(|(n, item)| is_within(item, &new[n])),
        _ => old == new,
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
