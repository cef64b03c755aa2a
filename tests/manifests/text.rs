//! A review shows only our lines.

use super::*;
use crate::support::{assert_has, process::run};

const BEFORE: &str = include_str!("../fixtures/before-inject.yaml");
const PLAIN: &str = include_str!("../../deploy/kustomize/slow-app.yaml");

#[test]
fn the_diff_removes_only_the_old_handlers_and_eject_restores_every_byte() {
    let diff = ran("inject --diff", PLAIN).ok();
    let removed = diff.lines().filter_map(|line| line.strip_prefix("- ")).map(str::trim);
    assert_eq!(Vec::from_iter(removed), ["httpGet: {path: /healthz, port: 8080}"; 2]);
    assert_eq!(ran("eject", &ran("inject", PLAIN).ok()).ok(), PLAIN);
}

#[test]
fn scalars_that_yaml_1_1_reads_differently_and_comments_stay_as_written() {
    let out = ran("inject", BEFORE).ok();
    for line in BEFORE.lines().filter(|line| line.contains("# stays")) {
        assert!(out.lines().any(|kept| kept == line), "{line}");
    }
    assert_eq!(out.matches('#').count(), BEFORE.matches('#').count());
}

#[test]
fn probes_that_share_an_anchor_each_get_their_own_route() {
    let out = yaml(&ran("inject", BEFORE).ok());
    let web = &out["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(web["readinessProbe"]["httpGet"]["path"], "/readyz?container=web");
    assert_eq!(web["livenessProbe"]["httpGet"]["path"], "/livez?container=web");
    let periods = ["readinessProbe", "livenessProbe"].map(|probe| &web[probe]["periodSeconds"]);
    assert_eq!(periods, [5, 30]);
}

#[test]
fn documents_that_we_do_not_change_come_out_byte_for_byte() {
    let before = "%YAML 1.1\n--- # note\nkind:   ConfigMap\ndata:\n  a: |\n    ---\n    b\n---\n---\n# empty\n---\n";
    let after = "...\n---\n{kind: Secret,   data: {a: !!binary YQ==}}   # no newline";
    let out = ran("inject", &format!("{before}{PLAIN}{after}")).ok();
    assert_eq!(out, format!("{before}{}{after}", ran("inject", PLAIN).ok()));
}

#[test]
fn line_ends_and_a_byte_order_mark_are_kept() {
    let as_on_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(
        ran("inject", &as_on_windows(BEFORE)).ok(),
        as_on_windows(&ran("inject", BEFORE).ok())
    );
}

#[test]
fn json_stays_json_in_its_own_layout_also_as_a_stream() {
    let (original, expected) = (pod(LIVE), rewritten("inject", &pod(LIVE)));
    let out = ran("inject", &format!("{original:#}\n{original}\n")).ok();
    assert_eq!(out, format!("{expected:#}\n{}\n", ran("inject", &original).ok()));
}

#[test]
fn a_stream_large_enough_for_several_threads_keeps_its_order_and_its_line_numbers() {
    let numbered = |text: &str| String::from_iter((0..300).map(|n| format!("--- # {n}\n{text}")));
    assert!(ran("inject", &numbered(PLAIN)).ok() == numbered(&ran("inject", PLAIN).ok()));
    let line = numbered(PLAIN).lines().count() + 2;
    let error = ran("inject", &format!("{}---\nnot a map\n", numbered(PLAIN))).err;
    assert_has(&error, &format!("document 301, line {line}:"));
}

#[test]
fn several_files_become_one_stream() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.json"), pod(LIVE).to_string()).unwrap();
    std::fs::write(folder.path().join("b.yaml"), PLAIN.trim_end()).unwrap();
    std::fs::write(folder.path().join("c.json"), format!("{0}\n{0}", pod(LIVE))).unwrap();
    let both = run(readylatch("inject a.json b.yaml c.json").current_dir(&folder));
    assert_has(&both.err, "Deployment/slow-app: injected app (readiness by http");
    let objects: Vec<Value> = serde_saphyr::from_multiple(&both.ok()).unwrap();
    assert_eq!(
        Vec::from_iter(objects.iter().map(|o| &o["kind"])),
        ["Pod", "Deployment", "Pod", "Pod"]
    );
}
