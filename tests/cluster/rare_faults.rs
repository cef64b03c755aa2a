//! The controller backs out of the rarer faults of ours too. The stories run side by side.

use std::thread;

use serde_json::{Value, json};

use crate::{
    back_out::{BLOCKED_PORT, become_ready_natively, block_port, marks},
    manifest::{
        app_of, deployment, exec, has_sidecar, pod, push, shell, with, with_setting, workload,
    },
    namespace::Namespace,
    other_webhook::OtherWebhook,
    registry::Registry,
    release::{Release, try_to_create},
    support::{assert_has, sleep_ms},
};

fn break_in_rarer_ways(pod: &mut Value) -> Result<(), &'static str> {
    match pod["metadata"]["labels"]["app"].as_str().unwrap_or_default() {
        _ if !has_sidecar(pod) => {}
        "partitioned" => return Err("only one container is allowed"),
        "unverified" => return Err("can't verify the image: connect: connection refused"),
        // The API server waits 10 s for a webhook.
        "slow-policy" => sleep_ms(11_000),
        "wiped" => {
            pod["metadata"]["annotations"] = json!({"replaces": "all of them"});
            app_of(pod)["volumeMounts"] = json!([]);
        }
        "evicted" => {
            let mut volumes = pod["spec"]["volumes"].as_array_mut().unwrap().iter_mut();
            volumes.find(|it| it["name"] == "readylatch").unwrap()["emptyDir"]["sizeLimit"] =
                "1Mi".into();
        }
        "killed-hook" => {
            let volume =
                json!({"name": "killed", "configMap": {"name": "killed", "defaultMode": 0o755}});
            push(&mut pod["spec"]["volumes"], volume);
            app_of(pod)["volumeMounts"] = json!([{"name": "killed", "mountPath": "/readylatch"}]);
        }
        _ => {}
    }
    Ok(())
}

fn refusals_and_hooks_that_are_broken_in_rarer_ways_are_backed_out_of(shop: &Namespace) {
    // Below its partition, a StatefulSet makes pods from its earlier template.
    shop.apply(workload("apps/v1", "StatefulSet", pod("partitioned", 0)));
    shop.kubectl("rollout status statefulset/partitioned --timeout 240s");
    let template = json!({"metadata": {"labels": {"release": "2"}}});
    let update = json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 1}}, "template": template}});
    shop.kubectl(&format!("patch statefulset/partitioned -p {update}"));
    let _other = OtherWebhook::start(shop, break_in_rarer_ways);
    shop.until("the other webhook acts", || {
        try_to_create(shop, "", &pod("unverified", 0)).code != 0
    });
    shop.kubectl("delete pod partitioned-0");

    let data = json!({"readylatch": "#!/bin/sh\nkill -9 $$"});
    shop.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "killed"}, "data": data}));
    let causes = [
        ("partitioned", "pod_refused"),
        ("unverified", "pod_refused"),
        ("slow-policy", "pod_refused"),
        ("killed-hook", "hook_not_run"),
        ("wiped", "hook_not_run"),
    ];
    let graceful = json!({"command": shell("trap 'exit 0' TERM; test-app & wait")});
    for (name, _) in &causes[1..] {
        shop.apply(deployment(with(pod(name, 0), graceful.clone())));
    }
    become_ready_natively(shop, causes.map(|(name, _)| name.into()).into());
    for (name, cause) in causes {
        shop.until(name, || marks(shop)[name]["state"] == "backed_out");
        assert_eq!(marks(shop)[name]["cause"], cause);
    }
}

fn a_workload_whose_pods_we_harm_after_they_are_ready_is_marked_and_keeps_them(shop: &Namespace) {
    let _other = OtherWebhook::start(shop, break_in_rarer_ways);
    shop.until("the other webhook acts", || {
        try_to_create(shop, "", &pod("unverified", 0)).code != 0
    });
    block_port();
    let blocked = with(pod("blocked", 0), json!({"readinessProbe": exec(json!(["true"]))}));
    shop.apply(with_setting("port", BLOCKED_PORT, deployment(blocked)));
    shop.apply(deployment(pod("evicted", 0)));
    let blocked = shop.replicas("blocked").remove(0);

    shop.until("the eviction brings the mark", || marks(shop).contains_key("evicted"));
    shop.until("a long back-off brings the mark", || marks(shop).contains_key("blocked"));
    let found = marks(shop);
    assert_eq!(found["blocked"]["cause"], "port_unreachable");
    assert_has(found["evicted"]["message"].as_str().unwrap(), "exceeds the limit \"1Mi\"");
    for (name, words) in [("blocked", "don't reach the sidecar's port"), ("evicted", "Evicted: ")] {
        shop.until("status gives the reason and the way out", || {
            let table = shop.readylatch(&format!("status deploy/{name}")).out;
            table.contains(words) && table.contains("to try again")
        });
    }
    shop.kubectl(&format!("delete pod {}", blocked.name));
    become_ready_natively(shop, vec!["blocked".into()]);
    shop.until("a pod with no sidecar has followed the evicted ones", || {
        !shop.pods("app=evicted").iter().all(has_sidecar)
    });
}

fn a_pull_that_hangs_is_backed_out_of(shop: &Namespace) {
    let registry = Registry::stalling();
    shop.apply(with_setting("image", &registry.image("readylatch"), deployment(pod("a", 0))));
    become_ready_natively(shop, vec!["a".into()]);
    assert_has(marks(shop)["a"]["message"].as_str().unwrap(), "the pull hangs");
}

#[test]
#[ignore = "needs the throwaway node"]
fn the_rarer_faults_of_ours_are_backed_out_of_too() {
    let release = Release::prepare("helm");
    release.install("--set allowImageAnnotation=true");
    release.injects();
    let stories = [
        refusals_and_hooks_that_are_broken_in_rarer_ways_are_backed_out_of,
        a_workload_whose_pods_we_harm_after_they_are_ready_is_marked_and_keeps_them,
        a_pull_that_hangs_is_backed_out_of,
    ];
    thread::scope(|scope| {
        for story in stories {
            let release = &release;
            scope.spawn(move || story(&release.another_shop()));
        }
    });
}
