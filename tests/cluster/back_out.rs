//! The controller takes the sidecar out of a workload that can't start with it, and out of no other.

use std::{collections::BTreeMap, process::Command, time::Instant};

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, deployment, has_sidecar, pod, shell, with, with_setting, workload},
    namespace::Namespace,
    other_webhook::OtherWebhook,
    release::Release,
    support::{assert_has, fleet::column, process::run},
};

pub(crate) const BLOCKED_PORT: &str = "7399";
const NO_IMAGE: &str = "localhost:1/readylatch:none";

fn others_rule(pod: &mut Value) -> Result<(), &'static str> {
    match pod["metadata"]["labels"]["app"].as_str().unwrap_or_default() {
        "refused" | "refused-set" if has_sidecar(pod) => {
            return Err("only one container is allowed");
        }
        "own-refusal" => return Err("this team may not deploy today"),
        "no-hook" => app_of(pod)["volumeMounts"] = json!([]),
        _ => {}
    }
    Ok(())
}

pub(crate) fn block_port() {
    let firewall = format!("-A OUTPUT -p tcp --dport {BLOCKED_PORT} -j DROP");
    run(Command::new("iptables").args(firewall.split(' '))).ok();
}

/// Each workload that we break, and the cause that its report should give.
fn broken_by_us() -> [(Value, &'static str); 7] {
    let set = |name| workload("apps/v1", "StatefulSet", pod(name, 0));
    [
        (deployment(pod("refused", 0)), "pod_refused"),
        (set("refused-set"), "pod_refused"),
        (with_setting("image", NO_IMAGE, deployment(pod("no-image", 0))), "image_not_pulled"),
        (with_setting("image", NO_IMAGE, set("no-image-set")), "image_not_pulled"),
        (with_setting("image", "busybox:1.35", deployment(pod("exits", 0))), "sidecar_failing"),
        (deployment(pod("no-hook", 0)), "hook_not_run"),
        (with_setting("port", BLOCKED_PORT, deployment(pod("no-port", 0))), "port_unreachable"),
    ]
}

fn broken_by_themselves() -> [Value; 6] {
    let own_hook = json!({"lifecycle": {"postStart": {"exec": {"command": ["false"]}}}});
    [
        with(pod("exits-at-once", 0), json!({"command": ["false"]})),
        with(pod("crashes", 0), json!({"command": shell("sleep 2; exit 1")})),
        with(pod("own-hook", 600), own_hook),
        pod("slow", 600),
        with(pod("unscheduled", 0), json!({"resources": {"requests": {"cpu": "1000"}}})),
        pod("own-refusal", 0),
    ]
    .map(|mut pod| {
        // As its first process, the app takes the hook with it when it exits.
        pod["spec"]["shareProcessNamespace"] = false.into();
        deployment(pod)
    })
}

/// The first mark of each report, by the workload's name.
pub(crate) fn marks(shop: &Namespace) -> BTreeMap<String, Value> {
    let reports = shop.reports().into_iter();
    let name = |report: &Value| {
        report["spec"]["workload"].as_str().unwrap().split('/').nth(1).unwrap().into()
    };
    let marks = reports.map(|report| (name(&report), report["status"]["marks"][0].clone()));
    marks.filter(|(_, mark)| !mark.is_null()).collect()
}

pub(crate) fn pods_by_app(shop: &Namespace) -> BTreeMap<String, Value> {
    let live = shop.pods("").into_iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
    live.map(|pod| (pod["metadata"]["labels"]["app"].as_str().unwrap().into(), pod)).collect()
}

pub(crate) fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// Waits until each of these apps is ready, which it has to be without the sidecar.
pub(crate) fn become_ready_natively(shop: &Namespace, mut waiting: Vec<String>) {
    let started = Instant::now();
    shop.until("each is ready without the sidecar", || {
        let pods = pods_by_app(shop);
        for name in waiting.extract_if(.., |name| pods.get(name).is_some_and(is_ready)) {
            assert!(!has_sidecar(&pods[&name]), "{name}");
            println!("{name} was ready after {} s", started.elapsed().as_secs());
        }
        waiting.is_empty()
    });
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_workload_that_we_break_gets_its_native_probes_back_and_one_that_fails_by_itself_keeps_its_pods()
 {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("--set allowImageAnnotation=true");
    release.injects();
    let _other = OtherWebhook::start(shop, others_rule);
    shop.until("the other webhook acts", || release.try_to_create(&pod("refused", 0)).code != 0);
    block_port();

    let mut bare = pod("bare", 0);
    bare["metadata"]["annotations"] = json!({"readylatch/image": NO_IMAGE});
    let kept = broken_by_themselves().into_iter().chain([bare]);
    shop.apply(json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(kept)}));
    shop.until("all but one have a pod", || pods_by_app(shop).len() == 6);
    let first_pods = pods_by_app(shop);
    shop.apply(json!({"apiVersion": "v1", "kind": "List", "items": broken_by_us().map(|it| it.0)}));
    let name = |workload: &Value| workload["metadata"]["name"].as_str().unwrap().to_owned();
    become_ready_natively(shop, broken_by_us().map(|(workload, _)| name(&workload)).into());
    shop.until("the mark that has not helped is withdrawn", || {
        marks(shop).get("own-refusal").is_some_and(|mark| mark["state"] == "withdrawn")
    });
    shop.until("each trial has ended", || {
        marks(shop).iter().all(|(name, mark)| name == "bare" || mark["state"] != "testing")
    });
    let found = marks(shop);
    println!("{}", shop.kubectl("get probereports"));
    for (workload, cause) in broken_by_us() {
        let mark = &found[&name(&workload)];
        assert_eq!([&mark["state"], &mark["cause"]], ["backed_out", cause], "{mark}");
    }
    assert_eq!(found.len(), broken_by_us().len() + ["bare", "own-refusal"].len(), "{found:#?}");
    shop.until("the back-out has its event", || {
        shop.kubectl("describe deployment no-image").contains("Warning  SidecarBackedOut")
    });
    for name in ["deployment/own-refusal", "pod/bare"] {
        assert!(!shop.kubectl(&format!("describe {name}")).contains("readylatch-controller"));
    }
    shop.until("the stuck pod has gone", || shop.pods("app=no-image").len() == 1);
    let table = shop.readylatch("status deploy/no-image bare").out;
    assert_eq!(column(&table, "PHASE"), ["stuck", "pending", "backed-out"], "{table}");
    assert_has(column(&table, "REASON")[2], "image can't be pulled");
    assert_has(column(&table, "REASON")[2], "delete probereport deployment-no-image");

    // A restart loses nothing, and each of the three ways to end a mark works.
    release.restart_controller();
    assert_eq!(marks(shop), found);
    drop(_other);
    shop.until("the other webhook has gone", || {
        release.try_to_create(&pod("refused", 0)).code == 0
    });
    shop.kubectl("delete probereport deployment-refused");
    shop.kubectl("rollout restart deployment/no-hook");
    // Nothing shows when each replica of the webhook has heard of a change, so a pod may come too early.
    let gets_it_again = |name: &str| {
        shop.until(name, || {
            let Some(pod) = pods_by_app(shop).remove(name) else { return false };
            if !has_sidecar(&pod) {
                shop.kubectl(&format!("delete pod {}", pod["metadata"]["name"].as_str().unwrap()));
            }
            has_sidecar(&pod) && is_ready(&pod)
        })
    };
    gets_it_again("refused");
    shop.replicas("no-hook");
    assert!(has_sidecar(&pods_by_app(shop)["no-hook"]));
    shop.kubectl(&format!("annotate namespace {} readylatch/observe=true", shop.name));
    gets_it_again("refused-set");
    shop.until("the mark of a cured workload goes", || !marks(shop).contains_key("no-hook"));

    let last_pods = pods_by_app(shop);
    for (name, pod) in first_pods {
        assert_eq!(last_pods[&name]["metadata"]["uid"], pod["metadata"]["uid"], "{name}");
    }
    let rights =
        ["delete pods", "create pods", "get secrets", "patch replicasets", "create pods/exec"];
    assert_eq!(
        rights.map(|what| release.may("readylatch-controller", what)),
        [true, false, false, false, false]
    );
    shop.add_viewer();
    assert_has(&shop.kubectl("get probereports --as viewer"), "image can't be pulled");
}
