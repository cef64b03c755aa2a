//! inject over a workload that is already in the cluster, by each of kubectl's ways.

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, injected, pod, probe, rewritten, with, workload},
    namespace::Namespace,
    support::process::{readylatch, run_with_input},
};

/// With no replicas, since only what the API server stores matters here.
fn deployment(name: &str) -> Value {
    let https = json!({"httpGet": {"path": "/live", "port": 8443, "scheme": "HTTPS"}});
    let probes = json!({"livenessProbe": probe(https), "readinessProbe": probe(json!({"tcpSocket": {"port": 8443}}))});
    let mut deployment = workload("apps/v1", "Deployment", with(pod(name, 0), probes));
    deployment["spec"]["replicas"] = 0.into();
    deployment
}

#[track_caller]
fn assert_asks_us_plainly(workload: &Value) {
    let app = app_of(&mut workload["spec"]["template"].clone()).take();
    for (probe, path) in [(&app["livenessProbe"], "/livez"), (&app["readinessProbe"], "/readyz")] {
        assert_eq!(probe["httpGet"], json!({"path": path, "port": 7311, "scheme": "HTTP"}));
        assert_eq!(probe["tcpSocket"], Value::Null);
    }
}

#[test]
fn apply_over_a_created_deployment_leaves_no_https_behind() {
    let (namespace, mut original) = (Namespace::unique(), deployment("shop"));
    original["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] =
        probe(json!({"httpGet": {"port": 8443, "scheme": "HTTPS"}}));
    namespace.pipe("create -f -", &original);
    namespace.apply(injected("", original));
    assert_asks_us_plainly(&namespace.get("deployment/shop"));
}

#[test]
fn server_side_apply_works_once_the_live_object_has_been_replaced() {
    let (namespace, original) = (Namespace::unique(), deployment("shop"));
    namespace.pipe("create -f -", &original);
    let live = namespace.get("deployment/shop");
    // A replace is refused if the Deployment's controller has written its status in between.
    let replace = |command| {
        namespace.until("it is replaced", || {
            let new = rewritten(command, &namespace.get("deployment/shop")).to_string();
            run_with_input(&mut namespace.command("replace -f -"), new.as_bytes()).code == 0
        })
    };
    replace("inject --strict");
    assert_asks_us_plainly(&namespace.get("deployment/shop"));
    namespace.pipe("apply --server-side --force-conflicts -f -", injected("", original));
    assert_asks_us_plainly(&namespace.get("deployment/shop"));
    replace("eject");
    assert_eq!(namespace.get("deployment/shop")["spec"], live["spec"]);
}

#[test]
fn server_side_apply_works_by_itself_over_what_it_applied() {
    let (namespace, original) = (Namespace::unique(), deployment("shop"));
    namespace.pipe("apply --server-side -f -", &original);
    namespace.pipe("apply --server-side -f -", injected("", original));
    assert_asks_us_plainly(&namespace.get("deployment/shop"));
}

#[test]
fn the_diff_of_a_live_object_that_is_injected_already_is_empty() {
    let namespace = Namespace::unique();
    for (name, flags) in [
        ("http", ""),
        ("grpc", "--style grpc --cpu-limit 0.2"),
        ("exec", "--style exec --layout classic --mesh istio"),
    ] {
        namespace.apply(injected(flags, deployment(name)));
        let live = namespace.kubectl(&format!("get deployment/{name} -o yaml"));
        assert_eq!(run_with_input(&mut readylatch("inject --diff"), live.as_bytes()).ok(), "");
    }
}

#[test]
#[ignore = "defines a kind for the whole cluster, so it needs the throwaway node"]
fn a_rollout_is_changed_by_replace() {
    let namespace = Namespace::unique();
    // A stand-in for Argo's definition.
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "rollouts.argoproj.io"},
        "spec": {
            "group": "argoproj.io", "scope": "Namespaced", "names": {"plural": "rollouts", "kind": "Rollout"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    });
    namespace.apply(definition);
    let mut rollout = deployment("shop");
    (rollout["apiVersion"], rollout["kind"]) = ("argoproj.io/v1alpha1".into(), "Rollout".into());
    namespace.until("the new kind is served", || {
        run_with_input(&mut namespace.command("create -f -"), rollout.to_string().as_bytes()).code
            == 0
    });
    namespace.pipe("replace -f -", injected("", namespace.get("rollouts/shop")));
    assert_asks_us_plainly(&namespace.get("rollouts/shop"));
}
