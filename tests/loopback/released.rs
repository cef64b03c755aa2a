//! What 0.1.0 offered and stored still works. The fixtures were written by that release's binary.

use std::fs;

use serde_json::Value;

use crate::support::{
    assert_has,
    process::{readylatch, run},
    sidecar::Sidecar,
    this_boot,
};

#[test]
fn every_command_flag_and_variable_is_still_there() {
    for line in include_str!("../fixtures/release-0.1.0/commands.txt").lines() {
        let mut names = line.split(' ');
        let help = run(&mut readylatch(&format!("{} --help", names.next().unwrap()))).ok();
        let offered: Vec<_> = help.split([' ', '\n', ']']).collect();
        names.for_each(|name| assert!(offered.contains(&name), "{name} is not in:\n{help}"));
    }
}

#[test]
fn its_saved_gate_opens_whole_and_every_route_metric_and_field_is_still_there() {
    let folder = tempfile::tempdir().unwrap();
    let mut saved: Value =
        serde_json::from_str(include_str!("../fixtures/release-0.1.0/gate.json")).unwrap();
    saved["boot_id"] = this_boot().into();
    fs::write(folder.path().join("app.gate.json"), saved.to_string()).unwrap();
    let sidecar = Sidecar::with_state(folder.path(), "");
    let status = sidecar.status();
    assert_eq!((status["generation"].as_u64(), status["latched"].as_bool()), (Some(2), Some(true)));
    assert_has(&status["boots"][0]["last_failure"].to_string(), "exited with code 1: deadlock");
    for change in saved["notes"]["timeline"].as_array().unwrap() {
        assert_has(&status["timeline"].to_string(), change["message"].as_str().unwrap());
    }

    for command in ["probe ready -- true", "probe live -- true", "pause 1h", "drain 1h"] {
        sidecar.run(command).ok();
    }
    let status = sidecar.get("/status").json();
    for field in include_str!("../fixtures/release-0.1.0/status-fields.txt").lines() {
        assert!(has_field(&status, &Vec::from_iter(field.split('.'))), "{field}: {status:#}");
    }
    let metrics = sidecar.get("/metrics").body;
    for name in include_str!("../fixtures/release-0.1.0/metrics.txt").lines() {
        assert_has(&metrics, &format!("# TYPE {name} "));
    }
    for route in include_str!("../fixtures/release-0.1.0/routes.txt").lines() {
        assert_ne!(sidecar.get(route).code, 404, "{route}");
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
