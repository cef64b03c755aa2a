//! Time and peak memory of `inject`. Every document is a workload that it has to change.

use std::process::{Command, Stdio};

use crate::support::process::binary;

const WORKLOAD: &str = include_str!("../../deploy/kustomize/slow-app.yaml");

pub fn sizes() {
    println!("| input | seconds | peak memory, MiB |\n|---|---|---|");
    let stream = |bytes: usize| format!("---\n{WORKLOAD}").repeat(bytes / WORKLOAD.len());
    let list = |bytes: usize| {
        let item = format!("- {}\n", WORKLOAD.trim_end().replace('\n', "\n  "));
        format!("apiVersion: v1\nkind: List\nitems:\n{}", item.repeat(bytes / item.len()))
    };
    for megabytes in [10, 100] {
        measure(&format!("{megabytes} MB as a stream"), &stream(megabytes * 1_000_000), true);
    }
    for megabytes in [10, 100] {
        measure(&format!("{megabytes} MB as one List"), &list(megabytes * 1_000_000), true);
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
