//! What earlier releases injected can be ejected and upgraded.

use super::*;
use crate::support::{assert_has, sidecar::Sidecar};

const ORIGINAL: &str = include_str!("../fixtures/release-0.1.0/original.yaml");
const INJECTED: &str = include_str!("../fixtures/release-0.1.0/injected.yaml");

#[test]
fn a_manifest_injected_in_format_1_is_still_understood() {
    let again = ran("inject", include_str!("../fixtures/injected-format-1.yaml"));
    assert_has(&again.err, "web (readiness by http");
    let ejected = ran("eject", include_str!("../fixtures/injected-format-1.yaml")).ok();
    // To kubectl, though not to this test's reader, 010 is octal.
    let original = include_str!("../fixtures/before-inject.yaml").replace(": 010", ": 8");
    assert_eq!(yaml(&ejected), yaml(&original));
}

#[test]
fn eject_gives_the_original_and_inject_gives_what_it_would_write_today() {
    let (original, old) = (yaml(ORIGINAL), yaml(INJECTED));
    assert_eq!(rewritten("eject", &old), original);
    assert_eq!(rewritten("inject", &old), injected("--style live=exec", &original));
}

#[test]
fn the_config_that_it_wrote_is_served() {
    let sidecar = Sidecar::with_config(&config_text(&yaml(INJECTED)), "");
    assert_eq!(sidecar.verdict("/livez?container=web"), "200 warn starting");
}

#[test]
fn an_image_of_release_0_1_is_given_nothing_that_it_would_refuse() {
    let with_image = |image| yaml(&INJECTED.replace("readylatch:0.1.0", image));
    for (flags, input, is_old) in [
        ("", with_image("mine/readylatch:0.1.0"), true),
        ("", with_image("mine/readylatch:stable"), true),
        ("", with_image("mine/readylatch:2025.10.1"), true),
        ("--image mine:5000/readylatch:v0.1.0@sha256:00", yaml(ORIGINAL), true),
        ("", with_image("mine/readylatch:0.2.0"), false),
        ("--image mine/readylatch:stable", with_image("mine/readylatch:0.1.0"), false),
    ] {
        let said = ran(&format!("inject {flags}"), &input);
        assert_eq!(said.err.contains("release 0.1"), is_old, "{}", said.err);
        let out: Value = serde_json::from_str(&said.ok()).unwrap();
        for news in ["--supervise", "execStartup", "startupDelay", "startupPeriod"] {
            assert_eq!(out.to_string().contains(news), !is_old, "{flags}: {news}");
        }
        assert_eq!(rewritten("inject", &out), out);
        assert_eq!(rewritten("eject", &out), yaml(ORIGINAL));
    }
}

#[test]
fn earlier_defaults_are_upgraded_and_what_was_tuned_is_kept() {
    let original = yaml(include_str!("../fixtures/guaranteed.yaml"));
    let old = include_str!("../fixtures/guaranteed-format-1.yaml");
    assert_eq!(rewritten("eject", &yaml(old)), original);
    assert_eq!(rewritten("inject", &yaml(old)), injected("", &original));
    let tuned = yaml(&old.replace("32Mi", "48Mi"));
    assert_eq!(sidecar(&rewritten("inject", &tuned))["resources"], sidecar(&tuned)["resources"]);
}
