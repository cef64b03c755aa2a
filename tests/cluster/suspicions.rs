//! A wrong suspicion does no harm. The chart has its defaults, and each story has a twin without us.

use std::{process::Command, thread};

use serde_json::{Value, json};

use crate::{
    back_out::{is_ready, marks, pods_by_app},
    manifest::{
        deployment, get, has_sidecar, pod, shell, sidecar_list, sidecar_of, with, with_setting,
        workload,
    },
    namespace::{Namespace, Pod},
    other_webhook::OtherWebhook,
    registry::Registry,
    release::{Release, try_to_create},
    support::{process::run, sleep_ms, wall_clock},
};

const IMAGE: &str = concat!("docker.io/library/readylatch:", env!("CARGO_PKG_VERSION"));
/// Nothing listens there, so this can be had only while the node has it.
const MIRRORED_IMAGE: &str = "localhost:1/readylatch:mirrored";

/// The namespace of the twins, and one with the label.
type Sides<'a> = [&'a Namespace; 2];

fn on_the_node(command: &str) {
    let mut words = command.split(' ');
    run(Command::new(words.next().unwrap()).args(words)).ok();
}

fn assert_no_blame(shop: &Namespace) {
    let is_blame = |mark: &Value| ["backed_out", "reported"].iter().any(|it| mark["state"] == *it);
    assert!(!marks(shop).values().any(is_blame), "{:#?}", marks(shop));
    assert_eq!(
        shop.kubectl("get events -o name --field-selector source=readylatch-controller"),
        ""
    );
}

/// It works for 100 s before it serves, and its own probes allow far more.
fn migration_runs_once(sides: Sides, name: &str, disturb: impl FnOnce(&[Pod; 2])) {
    let mut startup = get("/ready");
    (startup["periodSeconds"], startup["failureThreshold"]) = (1.into(), 600.into());
    let set =
        workload("apps/v1", "StatefulSet", with(pod(name, 100), json!({"startupProbe": startup})));
    sides.iter().for_each(|side| side.apply(&set));
    let pods = sides.map(|side| {
        let is_running =
            |pod: &Value| pod["status"]["containerStatuses"][0]["state"]["running"].is_object();
        side.until("it runs", || pods_by_app(side).get(name).is_some_and(is_running));
        side.pod(&format!("{name}-0"))
    });
    let runs = || pods.each_ref().map(|it| it.app()["containerID"].take());
    let first_runs = runs();
    disturb(&pods);
    pods.iter().for_each(|it| it.becomes_ready_after(0));
    assert_eq!(runs(), first_runs);
    sides[1].until("no mark is left", || !marks(sides[1]).contains_key(name));
}

fn cut_off_for_20_seconds(pods: &[Pod; 2]) {
    let ips = pods.each_ref().map(|it| it.object()["status"]["podIP"].as_str().unwrap().to_owned());
    on_the_node(&format!("iptables -w -A OUTPUT -d {} -j DROP", ips.join(",")));
    sleep_ms(20_000);
    on_the_node(&format!("iptables -w -D OUTPUT -d {} -j DROP", ips.join(",")));
}

/// The app exits by itself, so its pod is never Ready, and for most of the time has nothing to lose.
fn events_of_another_namespace_change_nothing([other, shop]: Sides) {
    shop.apply(deployment(with(pod("victim", 0), json!({"command": shell("sleep 4; exit 1")}))));
    shop.until("it has a pod", || pods_by_app(shop).contains_key("victim"));
    let metadata = pods_by_app(shop)["victim"]["metadata"].clone();
    for round in 0..20 {
        let now = humantime::format_rfc3339_seconds(wall_clock()).to_string();
        let events = [
            ("Evicted", "Container readylatch exceeded its forged limit"),
            ("Killing", "Container app failed liveness probe, will be restarted"),
            ("Unhealthy", "Liveness probe failed: Get \"forged\": timeout"),
        ];
        let events = events.map(|(reason, message)| {
            let subject = json!({"kind": "Pod", "namespace": other.name, "name": metadata["name"], "uid": metadata["uid"], "fieldPath": "spec.containers{app}"});
            json!({
                "apiVersion": "v1", "kind": "Event", "metadata": {"name": format!("{}-{round}", reason.to_lowercase())},
                "involvedObject": subject, "type": "Warning", "reason": reason, "message": message,
                "count": 1, "firstTimestamp": now, "lastTimestamp": now,
            })
        });
        other.apply(json!({"apiVersion": "v1", "kind": "List", "items": events}));
        sleep_ms(3000);
    }
    let report = shop.get("probereport/deployment-victim")["status"].take();
    let restarts = report["restarts"].as_array().unwrap();
    // On Kubernetes 1.25, which has only classic sidecars, we can't always rule out a kill.
    let is_classic = sidecar_list() == "containers";
    let mut known = restarts.iter().filter(|it| !is_classic || it["cause"] != "unknown").peekable();
    assert!(known.peek().is_some() && known.all(|it| it["cause"] == "exited"), "{report:#}");
    assert_eq!(report["marks"], json!([]));
    assert_eq!(pods_by_app(shop)["victim"]["metadata"]["uid"], metadata["uid"]);
}

/// The twin of a slow app never gets through its boot, with or without the story.
fn start_slow_app(sides @ [_, shop]: Sides, kind: &str, name: &str, replicas: usize) {
    let mut slow = workload("apps/v1", kind, pod(name, 20));
    sides[0].apply(&slow);
    slow["spec"]["replicas"] = replicas.into();
    shop.apply(slow);
    all_are_ready_with_the_sidecar(shop, name, replicas);
}

fn all_are_ready_with_the_sidecar(shop: &Namespace, name: &str, replicas: usize) {
    shop.until(&format!("{replicas} of {name} are Ready with the sidecar"), || {
        let mut pods = shop.pods(&format!("app={name}"));
        pods.retain(|it| it["metadata"]["deletionTimestamp"].is_null());
        pods.len() == replicas && pods.iter().all(|it| is_ready(it) && has_sidecar(it))
    });
}

fn a_slow_app_outlasts_a_freeze(sides @ [twins, shop]: Sides, kind: &str, seconds: u64) {
    let name = &format!("{}-frozen-for-{seconds}", kind.to_lowercase());
    start_slow_app(sides, kind, name, 1);
    let freeze = OtherWebhook::start(shop, |_| Err("there is a freeze"));
    shop.until("the freeze has begun", || try_to_create(shop, "", &pod("a", 0)).code != 0);
    shop.kubectl("delete pods --all --wait=false");
    sleep_ms(1000 * seconds);
    drop(freeze);
    all_are_ready_with_the_sidecar(shop, name, 1);
    assert!(!is_ready(&pods_by_app(twins)[name]));
}

fn a_slow_app_outlasts_an_outage_of_the_registry(sides @ [twins, shop]: Sides) {
    let _mirror = OtherWebhook::start(shop, |pod| {
        if has_sidecar(pod) {
            sidecar_of(pod)["image"] = MIRRORED_IMAGE.into();
        }
        Ok(())
    });
    let offer_image = || on_the_node(&format!("ctr -n k8s.io images tag {IMAGE} {MIRRORED_IMAGE}"));
    offer_image();
    shop.until("the mirror is used", || {
        try_to_create(shop, "-o json", &pod("a", 0)).out.contains(MIRRORED_IMAGE)
    });
    start_slow_app(sides, "Deployment", "mirrored", 2);
    on_the_node(&format!("ctr -n k8s.io images remove {MIRRORED_IMAGE}"));
    shop.kubectl("scale deployment/mirrored --replicas 3");
    sleep_ms(75_000);
    shop.until("the trial has failed", || marks(shop)["mirrored"]["state"] == "withdrawn");
    offer_image();
    all_are_ready_with_the_sidecar(shop, "mirrored", 3);
    shop.kubectl("delete pods --all --wait=false");
    all_are_ready_with_the_sidecar(shop, "mirrored", 3);
    assert!(!is_ready(&pods_by_app(twins)["mirrored"]));
}

fn apps_that_fail_by_themselves_are_not_blamed_on_us(shop: &Namespace) {
    let limits = json!({"limits": [{"type": "Container", "max": {"memory": "128Mi"}}]});
    let quota = json!({"hard": {"requests.ephemeral-storage": "1Gi"}});
    for (kind, spec) in [("LimitRange", limits), ("ResourceQuota", quota)] {
        shop.apply(
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}),
        );
    }
    let asking = |name, resource: &str, amount| {
        with(pod(name, 0), json!({"resources": {"limits": {resource: amount}}}))
    };
    let refused =
        [asking("too-large", "memory", "256Mi"), asking("over-quota", "ephemeral-storage", "2Gi")];
    shop.until("the rules apply", || {
        refused.iter().all(|it| try_to_create(shop, "", it).code != 0)
    });
    let exiting = [0, 137, 143].map(|code| {
        let command = shell(&format!("exit {code}"));
        let mut pod = with(pod(&format!("exits-{code}"), 0), json!({"command": command}));
        // As its first process, the app takes the hook with it when it exits.
        pod["spec"]["shareProcessNamespace"] = false.into();
        pod
    });
    refused.into_iter().chain(exiting).for_each(|pod| shop.apply(deployment(pod)));
    shop.until("both trials have failed", || {
        let marks = marks(shop);
        ["too-large", "over-quota"]
            .iter()
            .all(|it| marks.get(*it).is_some_and(|it| it["state"] == "withdrawn"))
    });
}

#[test]
#[ignore = "needs the throwaway node"]
fn faults_that_pass_or_are_not_ours_cost_no_running_app_no_latch_and_no_blame() {
    let release = Release::prepare("helm");
    release.install("");
    release.injects();
    let twins = &release.own.another();
    let stories: [fn(Sides); 8] = [
        |sides| migration_runs_once(sides, "cut-off", cut_off_for_20_seconds),
        |sides| migration_runs_once(sides, "killed", |[_, ours]| ours.kill_sidecar(4)),
        events_of_another_namespace_change_nothing,
        |sides| a_slow_app_outlasts_a_freeze(sides, "Deployment", 24),
        |sides| a_slow_app_outlasts_a_freeze(sides, "Deployment", 60),
        // On Kubernetes 1.29 its events fall silent, so a trial begins although the freeze is over, and has to be undone.
        |sides| a_slow_app_outlasts_a_freeze(sides, "StatefulSet", 50),
        a_slow_app_outlasts_an_outage_of_the_registry,
        |[_, shop]| apps_that_fail_by_themselves_are_not_blamed_on_us(shop),
    ];
    thread::scope(|scope| {
        for story in stories {
            let release = &release;
            scope.spawn(move || {
                let shop = release.another_shop();
                story([twins, &shop]);
                assert_no_blame(&shop);
            });
        }
    });
}

/// The kubelet pulls one image at a time, so this story can't run beside the others.
#[test]
#[ignore = "needs the throwaway node"]
fn a_slow_pull_of_the_apps_image_is_not_taken_for_ours_in_the_classic_layout() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("--set allowImageAnnotation=true");
    release.injects();
    let (ours, stalling) = (Registry::with_the_nodes_copy_of(IMAGE), Registry::stalling());
    let app = deployment(with(pod("a", 0), json!({"image": stalling.image("app")})));
    shop.apply(with_setting(
        "layout",
        "classic",
        with_setting("image", &ours.image("readylatch"), app),
    ));
    shop.until("it has a pod", || pods_by_app(shop).contains_key("a"));
    let pod = shop.pod(&shop.pod_names()[0]);
    [ours.image("readylatch"), stalling.image("app")]
        .iter()
        .for_each(|it| pod.gets_event(&format!("Pulling image \"{it}")));
    sleep_ms(75_000);
    assert!(pod.container("readylatch")["state"]["waiting"].is_object(), "{:#}", pod.object());
    assert_eq!((shop.pod_names(), marks(shop)), (vec![pod.name], Default::default()));
}
