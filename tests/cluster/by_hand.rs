//! The examples in deploy/, with probes whose timing the sidecar has not been told.

use serde_json::{Value, json};

use crate::{
    manifest::{self, SLOW_BOOT, app_of, pod, shell},
    namespace::Namespace,
    support::{assert_has, fleet::column, yaml_blocks},
};

/// It takes 1.4 s over each answer. With /tmp/hang it gives none, and with /tmp/exit it exits.
const APP: &str = "mkdir /tmp/cgi-bin; cd /tmp; cat >cgi-bin/healthz <<'END'\n#!/bin/sh\n\
    sleep 1.4; while [ -e /tmp/hang ]; do sleep 1; done; printf '\\r\\n'\nEND\n\
    chmod +x cgi-bin/healthz; httpd -p 8080; until [ -e exit ]; do sleep 1; done; exit 3";

fn slow_to_answer(example: &str, probe: impl Fn(&str) -> Value) -> Value {
    let url = "http://:8080/cgi-bin/healthz";
    let flags = format!("--ready={url}\n            - --live={url}");
    let example = example.replace("--ready=http://:8080/healthz", &flags);
    let mut deployment: Value = serde_saphyr::from_str(&example).unwrap();
    let app = app_of(&mut deployment["spec"]["template"]);
    app["command"] = shell(APP);
    for (field, route) in
        [("startupProbe", "/startupz"), ("readinessProbe", "/readyz"), ("livenessProbe", "/livez")]
    {
        app[field] = json!({"httpGet": probe(route), "periodSeconds": 3, "timeoutSeconds": 5, "failureThreshold": 12});
    }
    deployment
}

#[test]
fn an_app_that_answers_within_its_probes_timeout_is_ready_and_its_own_exit_is_not_blamed_on_liveness()
 {
    let namespace = Namespace::unique();
    let twins = namespace.another();
    let examples = [
        ("native", include_str!("../../deploy/native.yaml")),
        ("classic", include_str!("../../deploy/classic.yaml")),
        ("http-hook", include_str!("../../deploy/http-hook.yaml")),
    ];
    for (_, example) in examples {
        namespace.apply(slow_to_answer(example, |route| json!({"path": route, "port": 7311})));
    }
    let mut twin =
        slow_to_answer(examples[0].1, |_| json!({"path": "/cgi-bin/healthz", "port": 8080}));
    twin["spec"]["template"]["spec"]["initContainers"].take();
    app_of(&mut twin["spec"]["template"])["lifecycle"].take();
    twins.apply(twin);
    let [ours, ..] = examples.map(|(name, _)| namespace.replicas(name).remove(0));
    let both = [&ours, &twins.replicas("native").remove(0)];

    both.iter().for_each(|pod| drop(pod.shell("touch /tmp/hang")));
    namespace.until("liveness has failed four times", || {
        let line = ours.shell("cat /dev/termination-log");
        line.contains("4 times") && line.contains("timed out before it answered (limit ")
    });
    // The app may exit, and take this command with it, before the command has.
    both.iter().for_each(|pod| drop(pod.exec("app", &["touch", "/tmp/exit"])));
    both.iter().for_each(|pod| pod.becomes_ready_after(1));
    let status = namespace.readylatch(&format!("status {} --json", ours.name)).ok();
    assert_has(&status, "it exited with code 3; before it ended, liveness failed");
    assert_eq!(namespace.restarts(), 1);
}

#[test]
fn the_readmes_pod_spec_protects_both_boots() {
    let namespace = Namespace::unique();
    namespace.enforce_only_baseline();
    let [spec] = yaml_blocks("README.md").try_into().unwrap();
    let mut short = pod("short", SLOW_BOOT);
    let ours = app_of(&mut short).take();
    short["spec"] = serde_saphyr::from_str(&spec).unwrap();
    short["spec"]["terminationGracePeriodSeconds"] = 1.into();
    let app = app_of(&mut short);
    ["image", "command", "env"].into_iter().for_each(|field| app[field] = ours[field].clone());
    for probe in ["readinessProbe", "livenessProbe"] {
        app[probe] = manifest::probe(app[probe].take());
    }
    namespace.start(short);
    let short = namespace.pod("short");
    short.becomes_ready_after(0);
    namespace.add_viewer();
    let status = namespace.readylatch("status --as viewer").ok();
    assert_eq!(column(&status, "PHASE"), ["ready"]);
    assert_eq!(column(&status, "REASON"), [""]);
    short.shell("touch /tmp/break");
    short.becomes_ready_after(1);
}
