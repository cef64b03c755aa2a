//! `history` and `advise`, with reports behind the stand-in for kubectl.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    assert_has,
    fleet::{Fleet, cells, column, pod, pod_without_sidecar},
    wall_clock,
};

const REPORTS: &str = "get-probereports.readylatch.internal";

fn hours_ago(hours: u64) -> String {
    humantime::format_rfc3339_seconds(wall_clock() - Duration::from_secs(3600 * hours)).to_string()
}

fn entry(pod: &str, hours: u64, count: u64, cause: &str) -> Value {
    json!({
        "pod": pod, "container": "app", "firstAt": hours_ago(hours + 1), "at": hours_ago(hours),
        "count": count, "cause": cause, "exitCode": 137, "message": format!("{pod} \u{1b}[2J said why"),
        "facts": {"resourceLimit": 64_000_u64 << 20},
    })
}

fn fleet() -> Fleet {
    let report = |name: &str, restarts: Value| {
        let metadata = json!({"namespace": "prod", "name": format!("deployment-{name}")});
        json!({"metadata": metadata, "spec": {"workload": format!("deployment/{name}")}, "status": {"restarts": restarts}})
    };
    let cart = json!([entry("cart-1", 1, 4, "oom_killed"), entry("cart-0", 50, 9, "exited")]);
    let shop = json!([
        entry("shop-2", 2, 2, "exited"),
        entry("shop-1", 3, 1, "liveness"),
        entry("shop-0", 4, 2, "liveness")
    ]);
    let (fleet, list) =
        (Fleet::with_shop(), json!({"items": [report("cart", cart), report("shop", shop)]}));
    fleet.write(&format!("{REPORTS}.json"), &list);
    fleet.write("get-raw.json", &list);
    fleet.write("get-crd.json", json!({"metadata": {"creationTimestamp": hours_ago(60)}}));
    fleet
}

#[test]
fn the_workload_that_restarted_most_is_at_the_top_and_one_workload_has_a_timeline() {
    let (fleet, installed_at) = (fleet(), hours_ago(50));
    fleet.write("get-crd.json", json!({"metadata": {"creationTimestamp": installed_at}}));
    let all = fleet.run("history -A");
    assert_has(&all.err, &format!("the record begins at {installed_at}, when the controller"));
    assert_eq!(
        cells(&all.out)[1],
        [
            "prod",
            "deployment/shop",
            "app",
            "3",
            "liveness",
            "3h ago",
            "shop-1 \u{fffd}[2J said why"
        ]
    );
    assert_eq!(column(&all.out, "CAUSE"), ["liveness", "exited", "oom_killed"]);
    assert_eq!(column(&fleet.run("history --since 3d").ok(), "RESTARTS"), ["9", "4", "3", "2"]);
    // Neither these pods nor their workload are in the cluster any more.
    for (target, pods) in [
        ("deploy/shop", &["shop-0", "shop-1", "shop-2"][..]),
        ("Deployments.apps/cart", &["cart-1"]),
        ("shop-1", &["shop-1"]),
        ("po/shop-2", &["shop-2"]),
    ] {
        assert_eq!(column(&fleet.run(&format!("history {target}")).ok(), "POD"), pods);
    }
    let history: Value =
        serde_json::from_str(&fleet.run("history deploy/cart -o json").ok()).unwrap();
    let fields =
        Vec::from_iter(history["restarts"][0].as_object().unwrap().keys().cloned()).join(" ");
    assert_eq!(
        fields,
        "namespace workload pod container at first_at count cause exit_code message"
    );
    assert_eq!(fleet.run("history -c other --json").ok().trim(), r#"{"restarts":[],"spared":[]}"#);
    assert!(!fleet.calls().contains("exec"));
}

#[test]
fn it_says_why_the_record_is_empty_or_may_have_gaps() {
    let fleet = fleet();
    assert_has(&fleet.run("history --since 1m").err, "no restart was recorded here in the last 1m");
    let typo = fleet.run("history deploy/shpo");
    assert_eq!((typo.code, typo.err.contains("not found")), (1, true));
    fleet.write("get-deployments.json", json!({"items": [{"status": {}}]}));
    assert_has(&fleet.run("history").err, "the controller is not running");

    let bare = Fleet::with_shop();
    bare.write(
        &format!("{REPORTS}.error"),
        "error: the server doesn't have a resource type \"probereports\"",
    );
    for command in ["history", "history -A --json", "advise"] {
        let ran = bare.run(command);
        assert_eq!((ran.code, &*ran.out), (1, ""));
        assert_has(&ran.err, "the controller is not installed");
    }
}

#[test]
fn advice_is_a_command_to_paste_and_goes_by_the_newest_pod() {
    let with_memory = |mut pod: Value, amount: &str, hours| {
        pod["spec"]["containers"][0]["resources"] =
            json!({"limits": {"memory": amount}, "requests": {"memory": amount}});
        pod["metadata"]["creationTimestamp"] = hours_ago(hours).into();
        pod
    };
    let mut fleet = fleet();
    assert_has(&fleet.run("advise").err, "nothing in the record calls for a change");
    fleet.add(pod("shop-3"));
    fleet.add(with_memory(pod_without_sidecar("cart-1"), "64Mi", 5));
    let resources = r#"{"limits":{"memory":"128Mi"},"requests":{"memory":"128Mi"}}"#;
    let patch = format!(
        r#"{{"spec":{{"template":{{"spec":{{"containers":[{{"name":"app","resources":{resources}}}]}}}}}}}}"#
    );
    let expected = json!({"advice": [{
        "namespace": "prod", "workload": "deployment/cart", "container": "app", "rule": "out_of_memory",
        "evidence": "It was OOMKilled in 4 runs, at its memory limit of 64Mi.",
        "change": format!("kubectl -n prod patch deployment/cart -p '{patch}'"),
    }]});
    assert_eq!(serde_json::from_str::<Value>(&fleet.run("advise --json").ok()).unwrap(), expected);
    assert_has(
        &fleet.run("advise deploy/cart").ok(),
        "deployment/cart in prod, container app: out_of_memory\n  It was",
    );
    fleet.add(with_memory(pod_without_sidecar("cart-2"), "128Mi", 0));
    assert_eq!(fleet.run("advise").ok(), "");
}

#[test]
fn a_change_is_no_command_where_a_patch_would_not_do_and_a_stuck_statefulset_loses_its_pod() {
    for (kind, name, expected) in [
        ("StatefulSet", "db", "}}}}' && kubectl -n prod delete pod db-0"),
        ("StatefulSet", "db;reboot", "Merge this into"),
        ("Job", "db", "Merge this into"),
    ] {
        let (mut fleet, mut pod) = (Fleet::with_shop(), pod_without_sidecar("db-0"));
        pod["metadata"]["ownerReferences"] =
            json!([{"kind": kind, "name": name, "controller": true}]);
        pod["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi"}});
        pod["status"]["conditions"] = json!([]);
        fleet.add(pod);
        let metadata =
            json!({"namespace": "prod", "name": format!("{}-{name}", kind.to_lowercase())});
        let report = json!({"metadata": metadata, "status": {"restarts": [entry("db-0", 1, 1, "oom_killed")]}});
        fleet.write(&format!("{REPORTS}.json"), json!({"items": [report]}));
        assert_has(&fleet.run("advise").ok(), expected);
    }
}
