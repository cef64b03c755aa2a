//! What earlier releases injected can be ejected and upgraded.

use super::*;
use crate::support::{assert_has, sidecar::Sidecar};

/// Each release's original and injected manifests, and the flags that it was given.
const RELEASES: [(&str, &str, &str); 3] = [
    (
        include_str!("../fixtures/release-0.1.0/original.yaml"),
        include_str!("../fixtures/release-0.1.0/injected.yaml"),
        "--style live=exec",
    ),
    (
        include_str!("../fixtures/release-0.2.0/original.yaml"),
        include_str!("../fixtures/release-0.2.0/injected.yaml"),
        "--log-format json",
    ),
    (
        include_str!("../fixtures/release-0.3.0/original.yaml"),
        include_str!("../fixtures/release-0.3.0/injected.yaml"),
        "--log-format json",
    ),
];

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
    for (original, old, flags) in RELEASES {
        let (original, old) = (yaml(original), yaml(old));
        assert_eq!(rewritten("eject", &old), original);
        // A container with only a liveness probe keeps its latch, though today it has to be asked for.
        let names = |it: &Value| {
            let gates = gates(it.pointer("/spec/template").unwrap_or(it));
            Vec::from_iter(gates.as_object().unwrap().keys().cloned()).join(",")
        };
        assert_eq!(names(&rewritten("inject", &old)), names(&old));
        let all = format!("--containers {}", names(&old));
        let mut expected = injected(&format!("{flags} {all}"), &original);
        // Someone may have tuned these, so they stay as they are found.
        let template = if old["kind"] == "Pod" { "" } else { "/spec/template" };
        for field in ["resources", "securityContext"] {
            let at = format!("{template}/spec/initContainers/0/{field}");
            if let Some(found) = old.pointer(&at) {
                *expected.pointer_mut(&at).unwrap() = found.clone();
            }
        }
        assert_eq!(rewritten(&format!("inject {all}"), &old), expected);
    }
}

#[test]
fn the_config_that_it_wrote_is_served() {
    for (_, old, _) in RELEASES {
        let (old, folder) = (yaml(old), tempfile::tempdir().unwrap());
        let config = config_text(old.pointer("/spec/template").unwrap_or(&old));
        let flags = format!("--controller 127.0.0.1:1 --state-dir {}", folder.path().display());
        let sidecar = Sidecar::with_config(&config, &flags);
        assert_eq!(sidecar.verdict("/livez?container=web"), "200 warn starting");
    }
}

#[test]
fn an_image_that_an_earlier_release_was_given_has_to_be_named_again() {
    for (original, old, _) in RELEASES {
        let old = yaml(&old.replace("image: readylatch:", "image: mine/readylatch:"));
        let refused = ran("inject", &old);
        assert_eq!((refused.code, refused.out.as_str()), (2, ""));
        assert_has(&refused.err, "with --image");
        let upgraded = rewritten("inject --image mine/readylatch:stable", &old);
        assert_eq!(rewritten("inject", &upgraded), upgraded);
        assert_eq!(rewritten("eject", &old), yaml(original));
    }
}

#[test]
fn a_tag_means_nothing() {
    let with_tag =
        |tag| injected(&format!("--image mine/readylatch:{tag}"), &pod(LIVE)).to_string();
    assert_eq!(with_tag("v0.1.7").replace("v0.1.7", "stable"), with_tag("stable"));
}

#[test]
fn the_resources_that_it_wrote_are_kept() {
    let original = yaml(include_str!("../fixtures/guaranteed.yaml"));
    let old = include_str!("../fixtures/guaranteed-format-1.yaml");
    assert_eq!(rewritten("eject", &yaml(old)), original);
    let tuned = yaml(&old.replace("32Mi", "48Mi"));
    assert_eq!(sidecar(&rewritten("inject", &tuned))["resources"], sidecar(&tuned)["resources"]);
}
