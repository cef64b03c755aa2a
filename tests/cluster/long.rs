//! Stories that take too long for CI. They run only if asked for, by `tests/cluster/run long::`.

use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::mpsc,
    thread,
};

use serde_json::{Value, json};

use crate::{
    back_out::{BLOCKED_PORT, become_ready_natively, block_port, marks},
    database::Database,
    manifest::{
        app_of, deployment, exec, get, has_sidecar, pod, push, shell, web_replicas, with,
        with_setting, workload,
    },
    other_webhook::OtherWebhook,
    release::{Release, admitted},
    support::{assert_has, in_project, sleep_ms},
};

#[test]
#[ignore = "needs the throwaway node"]
fn a_wrong_readiness_path_gets_its_advice_after_ten_minutes() {
    let release = Release::prepare("helm");
    let both = [&release.own.another(), &release.shop];
    release.install("");
    release.injects();
    let httpd = shell("touch /tmp/live; exec httpd -f -p 8080 -h /tmp");
    let fields = json!({"command": httpd, "readinessProbe": get("/typo")});
    let mut typo = deployment(with(pod("typo", 0), fields));
    typo["spec"]["replicas"] = 3.into();
    both.iter().for_each(|side| side.apply(&typo));
    sleep_ms(540_000);
    both.iter().for_each(|side| assert_eq!(side.readylatch("advise").ok(), ""));
    for side in both {
        side.until("there is advice", || !side.readylatch("advise").ok().is_empty());
        assert_has(&side.readylatch("advise").ok(), "Its readiness check got a 404 in 3 runs");
    }
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_canary_that_is_ready_all_through_its_boot_is_not_taken_for_cured() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("");
    let native = release.own.another();
    let database = Database::start(&native);
    release.injects();
    let mut web = web_replicas("web", 3, &database.address);
    web["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] = Value::Null;
    shop.apply(with_setting("probes", "live", with_setting("hold-when", "peers", web)));
    let web = shop.replicas("web");
    web.iter().for_each(|pod| pod.goes_on_passing_liveness(2));
    database.go_down();
    shop.until("the canary is restarted", || shop.restarts() > 0);
    sleep_ms(60_000);
    assert_eq!(shop.restarts(), 1);
    assert_has(&shop.readylatch("status").ok(), "was restarted and has not become ready");
}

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

#[test]
#[ignore = "needs the throwaway node"]
fn rarer_faults_of_ours_are_backed_out_of_too() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("");
    release.injects();
    // Below its partition, a StatefulSet makes pods from its earlier template.
    shop.apply(workload("apps/v1", "StatefulSet", pod("partitioned", 0)));
    shop.kubectl("rollout status statefulset/partitioned --timeout 240s");
    let template = json!({"metadata": {"labels": {"release": "2"}}});
    let update = json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 1}}, "template": template}});
    shop.kubectl(&format!("patch statefulset/partitioned -p {update}"));
    let _other = OtherWebhook::start(shop, break_in_rarer_ways);
    shop.until("the other webhook acts", || release.try_to_create(&pod("unverified", 0)).code != 0);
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

#[test]
#[ignore = "needs the throwaway node"]
fn a_workload_whose_pods_we_harm_after_they_are_ready_is_marked_and_keeps_them() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("");
    release.injects();
    let _other = OtherWebhook::start(shop, break_in_rarer_ways);
    shop.until("the other webhook acts", || release.try_to_create(&pod("unverified", 0)).code != 0);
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
        !shop.items("pods -l app=evicted").iter().all(has_sidecar)
    });
}

/// A registry that begins its answers and never ends them. It hangs up when the sender is dropped.
fn stalling_registry() -> (String, mpsc::Sender<()>) {
    let (listener, (sender, is_over)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten().take(10) {
            let mut method = [0; 3];
            socket.read_exact(&mut method).ok();
            let head = format!(
                "HTTP/1.1 200 OK\r\nContent-Type: application/vnd.oci.image.manifest.v1+json\r\n\
                 Content-Length: 99\r\nDocker-Content-Digest: sha256:{:064}\r\nConnection: close\r\n\r\n",
                0
            );
            socket.read(&mut [0; 4096]).and_then(|_| socket.write_all(head.as_bytes())).ok();
            if method == *b"GET" {
                is_over.recv().ok();
            }
        }
    });
    (address, sender)
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_pull_that_hangs_is_backed_out_of() {
    let (release, (registry, _hangs)) = (Release::prepare("helm"), stalling_registry());
    let shop = &release.shop;
    release.install(&format!("--set defaults.image={registry}/readylatch:1"));
    release.injects();
    shop.apply(deployment(pod("a", 0)));
    become_ready_natively(shop, vec!["a".into()]);
    assert_has(marks(shop)["a"]["message"].as_str().unwrap(), "the pull hangs");
}

#[test]
#[ignore = "needs the throwaway node"]
fn an_old_helm_names_the_causes_of_a_failed_test_and_leaves_no_pod() {
    let release = Release::prepare("helm3");
    release.install("--set replicas=0");
    let failed = release.helm("test readylatch");
    assert_ne!(failed.code, 0);
    assert_has(&failed.out, "On EKS Fargate");
    release.helm("uninstall readylatch").ok();
    release.own.until("no pod is left", || release.own.pod_names().is_empty());
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_quota_keeps_the_sidecar_out_only_of_the_pods_in_its_scope() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("");
    let spec = json!({"hard": {"requests.memory": "100Mi"}, "scopes": ["Terminating"]});
    shop.apply(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "a"}, "spec": spec}));
    let lasting = with(pod("a", 0), json!({"resources": {"requests": {"memory": "99Mi"}}}));
    let mut terminating = lasting.clone();
    terminating["spec"]["activeDeadlineSeconds"] = 600.into();
    shop.until("the quota applies", || {
        release.try_to_create(&terminating).out.contains("would_be_refused")
    });
    assert!(has_sidecar(&admitted(shop, &lasting)));
}

/// cert-manager is not installed, so the test defines its kinds and makes its Secrets.
#[test]
#[ignore = "needs the throwaway node"]
fn an_uninstall_removes_the_secrets_of_cert_manager() {
    for helm in ["helm3", "helm"] {
        let release = Release::prepare(helm);
        let (own, chart) = (&release.own, in_project("deploy/chart"));
        for kind in ["Issuer", "Certificate"] {
            let plural = format!("{}s", kind.to_lowercase());
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            own.apply(json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": {"name": format!("{plural}.cert-manager.io")},
                "spec": {
                    "group": "cert-manager.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
                },
            }));
            own.kubectl(&format!("wait --for condition=Established crd/{plural}.cert-manager.io"));
        }
        release
            .helm(&format!(
                "install readylatch {chart} --set image=localhost:1/none,tls.mode=cert-manager"
            ))
            .ok();
        for name in ["readylatch-issuer", "readylatch-tls"] {
            own.kubectl(&format!("create secret generic {name} --type kubernetes.io/tls --from-literal tls.crt= --from-literal tls.key="));
        }
        release.helm("uninstall readylatch").ok();
        assert_eq!(own.kubectl("get secrets -o name"), "");
    }
}
