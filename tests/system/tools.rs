//! Helm, kustomize, kubectl and a terminal.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use crate::support::{
    assert_has,
    fleet::Fleet,
    in_project,
    process::{binary, readylatch, run, run_with_input},
    sidecar::Sidecar,
};

/// A command line, run in the project with our binary on its PATH.
fn tool(line: &str) -> Command {
    let (ours, mut words) = (binary(), line.split_whitespace());
    let ours = Path::new(&ours).parent().unwrap().display();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(in_project(""));
    command.env("PATH", format!("{ours}:{}", std::env::var("PATH").unwrap()));
    command
}

#[track_caller]
fn assert_is_injected_with_45m(rendered: &str) {
    let ran = run_with_input(&mut readylatch("inject --strict"), rendered.as_bytes());
    assert_has(&ran.err, "Deployment/slow-app: already injected");
    assert_has(&ran.err, "--enforce-after 45m");
}

#[test]
fn inject_is_a_post_renderer_for_helm_3_and_4() {
    let home = tempfile::tempdir().unwrap();
    let chart = home.path().join("chart");
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: shop, version: 1.0.0}").unwrap();
    fs::copy(in_project("deploy/kustomize/slow-app.yaml"), chart.join("templates/a.yaml")).unwrap();
    let helm = |line: &str| run(tool(line).env("HELM_DATA_HOME", home.path())).ok();
    let render = format!("template shop {} --post-renderer readylatch", chart.display());
    let limit = "--post-renderer-args --enforce-after=45m";
    assert_is_injected_with_45m(&helm(&format!(
        "helm3 {render} --post-renderer-args inject {limit}"
    )));
    helm("helm plugin install deploy/helm");
    assert_is_injected_with_45m(&helm(&format!("helm {render} {limit}")));

    // Helm 4 drops what a plugin writes to standard error.
    let said = |flag: &str| {
        let line = format!("helm {render} --post-renderer-args {flag}");
        run(tool(&line).env("HELM_DATA_HOME", home.path())).err
    };
    assert_has(&said("--port=8080"), "Deployment/slow-app: left alone: it uses port 8080");
    assert_has(&said("--style=fancy"), "--style: use http, grpc or exec");
}

#[test]
fn inject_is_a_kustomize_function() {
    let build = "kustomize build --enable-alpha-plugins --enable-exec deploy/kustomize";
    assert_is_injected_with_45m(&run(&mut tool(build)).ok());
}

#[test]
fn every_scalar_keeps_the_meaning_that_kubectl_gives_it() {
    let through =
        |mut command: Command, text: &str| run_with_input(&mut command, text.as_bytes()).ok();
    let kubectl_reads = |text: &str| through(tool("kubectl label --local -f - a=b -o json"), text);
    let json = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let original = include_str!("../fixtures/before-inject.yaml");
    let injected = through(readylatch("inject"), original);
    let expected = json(kubectl_reads(original));
    assert_eq!(json(through(readylatch("eject"), &kubectl_reads(&injected))), expected);
    assert_eq!(json(kubectl_reads(&through(readylatch("eject"), &injected))), expected);
    let db = &json(kubectl_reads(&injected))["spec"]["template"]["spec"]["containers"][1];
    assert_eq!(db["startupProbe"]["timeoutSeconds"], 0o10 + 1);
}

#[test]
fn status_has_colour_on_a_terminal_unless_no_color_is_set() {
    let sidecar = Sidecar::start("");
    let on_terminal = |no_color| {
        let status = format!("readylatch status --addr {}", sidecar.address);
        run(tool("script -qe /dev/null -c").arg(status).env("NO_COLOR", no_color)).ok()
    };
    assert_has(&on_terminal(""), "\x1b[33mstarting\x1b[0m");
    assert_has(&on_terminal("1"), "app: starting for");
}

#[test]
fn a_command_across_pods_counts_them_on_a_terminal_only() {
    let mut fleet = Fleet::with_shop();
    let _sidecars = ["shop-1", "shop-2"].map(|name| fleet.start(name, ""));
    let script = ["-qe", "/dev/null", "-c", "$READYLATCH status deploy/shop"];
    assert_has(&run(fleet.program("script").args(script)).ok(), "1 of 2 pods done\r\x1b[KPOD ");
    assert_eq!(fleet.run("status deploy/shop").err, "");
}
