//! `webhook` with certificate files. Its decisions are tested beside them, and its own CA on a node.

use std::{fs, io::Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    assert_has, eventually, http,
    process::{readylatch, run, run_with_input},
    webhook::{Controller, Webhook, head, kubeconfig_of_a_closed_port, review, write_certificate},
};

fn pod() -> Value {
    let app = json!({"name": "app", "livenessProbe": {"exec": {"command": ["a"]}}, "readinessProbe": {"grpc": {"port": 1}}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "shop-"}, "spec": {"containers": [app]}})
}

#[test]
fn the_patch_makes_the_pod_that_inject_writes_and_a_second_call_gives_none() {
    for flags in
        ["", "--layout classic --image ours:1 --depends-on tcp://db:1 --exec-probes resident"]
    {
        let (webhook, mut patched) = (Webhook::start(flags), pod());
        let answer = webhook.mutate(&review(&patched)).unwrap();
        assert_has(&answer.head, "connection: close");
        let response = &answer.json()["response"];
        assert_eq!(
            [&response["uid"], &response["allowed"], &response["patchType"]],
            [&json!("a1"), &json!(true), &json!("JSONPatch")]
        );
        let patch = BASE64_STANDARD.decode(response["patch"].as_str().unwrap()).unwrap();
        json_patch::patch(
            &mut patched,
            &serde_json::from_slice::<json_patch::Patch>(&patch).unwrap(),
        )
        .unwrap();
        let by_inject = run_with_input(
            &mut readylatch(&format!("inject {flags}")),
            pod().to_string().as_bytes(),
        );
        let stamp = patched["metadata"]["annotations"]
            .as_object_mut()
            .unwrap()
            .remove("readylatch/admitted");
        assert!(stamp.is_some());
        assert_eq!(patched, serde_json::from_str::<Value>(&by_inject.ok()).unwrap());
        webhook.mutate(&review(&pod()).replace(r#""uid""#, r#""dryRun":true,"uid""#)).unwrap();

        assert_eq!(
            webhook.mutate(&review(&patched)).unwrap().json()["response"],
            json!({"uid": "a1", "allowed": true})
        );
        let metrics = webhook.get("/metrics").body;
        for line in [
            "injected_total 1\n",
            r#"skipped_total{reason="already_injected"} 1"#,
            "expiry_timestamp_seconds 6",
        ] {
            assert_has(&metrics, line);
        }
    }
}

#[test]
fn a_bad_call_is_refused_at_once_and_a_bad_pod_is_allowed() {
    let webhook = Webhook::start("");
    for body in ["", "{", "{}", &"[".repeat(100_000)] {
        assert_eq!(webhook.mutate(body).unwrap().code, 400);
    }
    assert_eq!(webhook.get("/mutate").code, 404, "the port without TLS");
    // The answer comes although the body never does.
    let mut stream = webhook.connect().unwrap();
    stream.write_all(head(2 << 20).as_bytes()).unwrap();
    assert_eq!(http::read_answer(stream).unwrap().code, 413);
    assert_has(&webhook.get("/metrics").body, r#"skipped_total{reason="bad_request"} 5"#);

    let mut bad = pod();
    bad["metadata"]["annotations"] = json!({"readylatch/depends-on": "ftp://me:hunter2@db"});
    let answer = webhook.mutate(&review(&bad)).unwrap();
    assert_has(
        &answer.json()["response"]["warnings"][0].to_string(),
        "keeps its own probes: readylatch/depends-on",
    );
    assert!(
        !(answer.body + &fs::read_to_string(webhook.folder.path().join("log")).unwrap())
            .contains("hunter2")
    );
    let update = webhook.mutate(&review(&pod()).replace("CREATE", "UPDATE")).unwrap();
    assert_eq!(update.json()["response"], json!({"uid": "a1", "allowed": true}));
}

#[test]
fn while_a_cache_is_not_ready_neither_server_is_and_a_pod_is_left_alone_with_the_reason() {
    let kubeconfig = kubeconfig_of_a_closed_port();
    let webhook = Webhook::start_with("--read-namespace-rules", Some(kubeconfig.path()));
    let answer = webhook.mutate(&review(&pod())).unwrap().json();
    assert_has(
        &answer["response"]["warnings"][0].to_string(),
        "the cache of namespaces is not ready",
    );
    assert_eq!([webhook.get("/readyz").code, webhook.get("/livez").code], [503, 200]);
    assert_has(&webhook.get("/metrics").body, "readylatch_webhook_ready 0");

    let controller = Controller::start(kubeconfig.path());
    eventually("it says why", || controller.get("/readyz").body.contains("Connection refused"));
    assert_eq!([controller.get("/readyz").code, controller.get("/livez").code], [503, 200]);
    assert_has(&controller.get("/metrics").body, "readylatch_controller_ready 0");
}

#[test]
fn new_certificate_files_are_served_and_broken_ones_are_not() {
    let mut webhook = Webhook::start("");
    let log = webhook.folder.path().join("log");
    fs::write(webhook.folder.path().join("tls.key"), "half").unwrap();
    eventually("it notices", || {
        fs::read_to_string(&log).unwrap().contains("the last certificate stays in use")
    });
    assert_eq!(
        [webhook.mutate(&review(&pod())).unwrap().code, webhook.get("/readyz").code],
        [200, 200]
    );
    webhook.client = write_certificate(webhook.folder.path());
    eventually("the new one is served", || webhook.mutate(&review(&pod())).is_ok());
}

#[test]
fn a_call_that_has_begun_is_answered_after_sigterm() {
    let mut webhook = Webhook::start("--shutdown-delay 0s");
    let (body, mut stream) = (review(&pod()), webhook.connect().unwrap());
    stream.write_all(head(body.len()).as_bytes()).unwrap();
    webhook.process.signal(Signal::TERM);
    eventually("it takes no new calls", || webhook.connect().is_err());
    stream.write_all(body.as_bytes()).unwrap();
    assert_eq!(http::read_answer(stream).unwrap().code, 200);
    assert!(webhook.process.0.wait().unwrap().success());
}

#[test]
fn a_bad_start_names_the_way_out() {
    for (flags, words) in [
        ("", "give --tls-cert and --tls-key, or else --namespace"),
        ("--namespace a", "outside a cluster, give --tls-cert"),
        ("--namespace a --ca-lifetime 1s", "--ca-lifetime: use 1m30s or more"),
        ("--tls-cert Cargo.toml --tls-key Cargo.toml", "Cargo.toml holds no PEM certificate"),
        ("--namespace a --style fancy", "--style: use http"),
    ] {
        let ran = run(&mut readylatch(&format!("webhook {flags}")));
        assert_has(&ran.err, words);
        assert_eq!(ran.code, 2);
    }
}
