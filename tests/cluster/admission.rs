//! The API server and the kubelet take an injected pod wherever they take its twin.

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, injected, pod, sidecar_of, with},
    namespace::Namespace,
    support::{
        assert_has,
        process::{Ran, run, run_with_input},
        sleep_ms,
    },
};

fn object(kind: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "rules"}, "spec": spec})
}

fn try_to_create(namespace: &Namespace, pod: &Value) -> Ran {
    let mut create = namespace.command("create --dry-run=server -o json -f -");
    run_with_input(&mut create, pod.to_string().as_bytes())
}

fn injected_beside(rules: &Value, pod: &Value) -> Value {
    injected("", json!({"apiVersion": "v1", "kind": "List", "items": [pod, rules]}))["items"][0]
        .take()
}

#[test]
fn a_sidecar_that_was_fitted_to_a_limit_range_is_admitted_and_keeps_the_qos_class() {
    let app = json!({"requests": {"cpu": "200m", "memory": "128Mi"}, "limits": {"cpu": "400m", "memory": "128Mi"}});
    for (mut range, resources, is_refused_unfitted) in [
        (json!({"min": {"cpu": "50m", "memory": "64Mi"}}), &app, true),
        (json!({"maxLimitRequestRatio": {"cpu": "4", "memory": "1.5"}}), &app, true),
        (json!({"default": {"cpu": "500m", "memory": "512Mi"}}), &json!({}), false),
    ] {
        let namespace = Namespace::unique();
        range["type"] = "Container".into();
        let rules = object("LimitRange", json!({"limits": [range]}));
        namespace.apply(&rules);
        let original = with(pod("shop", 0), json!({"resources": resources}));
        let unfitted = injected("", original.clone());
        namespace.until("the LimitRange acts", || {
            let ran = try_to_create(&namespace, &unfitted);
            if is_refused_unfitted {
                ran.err.contains("Forbidden")
            } else {
                ran.out.matches("512Mi").count() == 4
            }
        });
        let [twin, mut ours] = [&original, &injected_beside(&rules, &original)].map(|pod| {
            serde_json::from_str::<Value>(&try_to_create(&namespace, pod).ok()).unwrap()
        });
        assert_eq!(ours["status"]["qosClass"], twin["status"]["qosClass"]);
        assert!(!sidecar_of(&mut ours).to_string().contains("512Mi"));
    }
}

#[test]
fn a_quota_that_demands_limits_admits_the_sidecar_unless_one_is_left_out() {
    let namespace = Namespace::unique();
    let hard = json!({"limits.cpu": "4", "limits.memory": "4Gi", "requests.cpu": "4"});
    let rules = object("ResourceQuota", json!({"hard": hard}));
    namespace.apply(&rules);
    let resources = json!({"requests": {"cpu": "100m"}, "limits": {"cpu": "1", "memory": "64Mi"}});
    let original = with(pod("shop", 0), json!({"resources": resources}));
    let without_limit = injected("--cpu-limit none", original.clone());
    namespace.until("the quota acts", || {
        try_to_create(&namespace, &without_limit)
            .err
            .contains("must specify limits.cpu for: readylatch")
            && try_to_create(&namespace, &original).code == 0
    });
    try_to_create(&namespace, &injected_beside(&rules, &original)).ok();
}

#[test]
fn a_pod_with_a_seccomp_profile_on_each_container_stays_restricted() {
    let (namespace, mut original) = (Namespace::unique(), pod("shop", 0));
    let profile = original["spec"]["securityContext"]["seccompProfile"].take();
    app_of(&mut original)["securityContext"]["seccompProfile"] = profile;
    let mut ours = injected("", original);
    try_to_create(&namespace, &ours).ok();
    sidecar_of(&mut ours)["securityContext"]["seccompProfile"].take();
    assert_has(&try_to_create(&namespace, &ours).err, "seccompProfile");
}

#[test]
fn a_drain_needs_the_flag_that_inject_names() {
    let namespace = Namespace::unique();
    let ours = namespace.start(injected("", pod("ours", 0)));
    namespace.start(pod("twin", 0)).becomes_ready_after(0);
    ours.becomes_ready_after(0);
    let node = ours.object()["spec"]["nodeName"].as_str().unwrap().to_owned();
    // A label of this test's own, since a drain looks at every namespace.
    for name in ["ours", "twin"] {
        namespace.kubectl(&format!("label pod {name} {}={name}", namespace.name));
    }
    let drain = |name: &str, flag: &str| {
        let selector = format!("--pod-selector {}={name}", namespace.name);
        run(&mut namespace
            .command(&format!("drain {node} --dry-run=client --force {selector} {flag}")))
    };
    drain("twin", "").ok();
    assert_has(&drain("ours", "").err, "--delete-emptydir-data");
    drain("ours", "--delete-emptydir-data").ok();
}

#[test]
fn our_binary_does_not_count_against_the_apps_storage() {
    let namespace = Namespace::unique();
    let [ours, without_allowance] = ["ours", "without"].map(|name| {
        let command = ["sh", "-c", "head -c 5000000 /dev/zero >/tmp/data; exec test-app"];
        let resources = json!({"limits": {"ephemeral-storage": "10Mi"}});
        let mut pod =
            injected("", with(pod(name, 0), json!({"command": command, "resources": resources})));
        if name == "without" {
            sidecar_of(&mut pod)["resources"].take();
        }
        namespace.start(pod)
    });
    without_allowance.gets_event("Evicted");
    // The kubelet looks every 10 s.
    sleep_ms(12_000);
    ours.becomes_ready_after(0);
    assert!(!ours.events().contains("Evicted"));
}
