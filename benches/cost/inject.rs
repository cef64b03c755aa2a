//! Time and peak memory of `inject`.

use std::process::{Command, Stdio};

use crate::support::process::binary;

const WORKLOAD: &str = include_str!("../../deploy/kustomize/slow-app.yaml");

/// With this there is a workload in every 2.6 kB, which is usual in projects' release manifests.
fn other_objects() -> String {
    let rule = "  - apiGroups: [apps]\n    resources:\n      - deployments\n    verbs: [get, list, watch]\n";
    let head = "apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata:\n  name: reader\n";
    format!("---\n{head}rules:\n{}", rule.repeat(4)).repeat(4)
}

pub(crate) fn sizes() {
    println!("| input | seconds | peak memory, MiB |\n|---|---|---|");
    let workload = format!("---\n{WORKLOAD}");
    let item = format!("- {}\n", WORKLOAD.trim_end().replace('\n', "\n  "));
    let mix = workload.clone() + &other_objects();
    for megabytes in [10, 100] {
        let input = mix.repeat(megabytes * 1_000_000 / mix.len());
        measure(&format!("{megabytes} MB, a usual mix of objects"), &input, true);
    }
    let json = serde_saphyr::from_str::<serde_json::Value>(WORKLOAD).unwrap();
    for count in [500, 5000] {
        let as_json = serde_json::json!({"kind": "List", "items": vec![&json; count]});
        measure(&format!("{count} workloads in a stream"), &workload.repeat(count), true);
        measure(
            &format!("{count} in a List"),
            &format!("kind: List\nitems:\n{}", item.repeat(count)),
            true,
        );
        measure(&format!("{count} in a List, as JSON"), &format!("{as_json:#}"), true);
    }
    let levels = (1..40).map(|n| format!("k{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)));
    measure("an alias bomb, refused", &format!("k0: &a0 x\n{}", String::from_iter(levels)), false);
    measure("10 MB of brackets, refused", &"[".repeat(10_000_000), false);
}

fn measure(title: &str, input: &str, is_accepted: bool) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("input"), input).unwrap();
    let mut timed = Command::new("time");
    timed.args(["-qo", "usage", "-f", "%e %M", &binary(), "inject", "input"]).current_dir(&folder);
    let status = timed.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();
    assert_eq!(status.success(), is_accepted, "{title}");
    let usage = std::fs::read_to_string(folder.path().join("usage")).unwrap();
    let (seconds, kib) = usage.trim().split_once(' ').unwrap();
    println!("| {title} | {seconds} | {} |", kib.parse::<u64>().unwrap() / 1024);
}
