//! `history` and `advise`, with reports behind the stand-in for kubectl.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::support::{
    assert_has,
    fleet::{Fleet, cells, column, pod, pod_without_sidecar},
    process::run,
    wall_clock,
};

const REPORTS: &str = "get-probereports.readylatch.internal";

fn hours_ago(hours: u64) -> String {
    humantime::format_rfc3339_seconds(wall_clock() - Duration::from_secs(3600 * hours)).to_string()
}

fn entry(pod: &str, hours: u64, count: u64, cause: &str) -> Value {
    json!({
        "pod": pod, "container": "app", "firstAt": hours_ago(hours + 1), "at": hours_ago(hours),
        "node": "node-1", "image": "shop:2", "count": count, "cause": cause, "exitCode": 137, "message": format!("{pod} \u{1b}[2J said why"),
        "facts": {"resourceLimit": 64_000_u64 << 20},
    })
}

fn table(output: &str) -> &str {
    output.split("\nnote: ").next().unwrap()
}

fn with_one_report(fleet: &Fleet, workload: &str, status: Value) {
    let metadata = json!({"namespace": "prod", "name": workload.replace('/', "-")});
    let report = json!({"metadata": metadata, "spec": {"workload": workload}, "status": status});
    fleet.write(&format!("{REPORTS}.json"), json!({"items": [report]}));
}

fn advice(fleet: &Fleet, flags: &str) -> Value {
    serde_json::from_str::<Value>(&fleet.run(&format!("advise --json {flags}")).ok()).unwrap()["advice"].take()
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
    assert_eq!(column(table(&all.out), "CAUSE"), ["liveness", "exited", "oom_killed"]);
    assert_has(
        &all.out,
        "note: of 5 restarts of deployment/shop in prod, 5 were on node node-1, and 5 were with image shop:2",
    );
    assert_eq!(
        column(table(&fleet.run("history --since 3d").ok()), "RESTARTS"),
        ["9", "4", "3", "2"]
    );
    // Neither these pods nor their workload are in the cluster any more.
    for (target, pods) in [
        ("deploy/shop", &["shop-0", "shop-1", "shop-2"][..]),
        ("Deployments.apps/cart", &["cart-1"]),
        ("shop-1", &["shop-1"]),
        ("po/shop-2", &["shop-2"]),
    ] {
        assert_eq!(column(table(&fleet.run(&format!("history {target}")).ok()), "POD"), pods);
    }
    let history: Value =
        serde_json::from_str(&fleet.run("history deploy/cart -o json").ok()).unwrap();
    let fields =
        Vec::from_iter(history["restarts"][0].as_object().unwrap().keys().cloned()).join(" ");
    assert_eq!(
        fields,
        "namespace workload pod container node image at first_at count cause exit_code message"
    );
    assert_eq!(
        fleet.run("history -c other --json").ok().trim(),
        r#"{"restarts":[],"ended":[],"spared":[]}"#
    );
    assert!(!fleet.calls().contains("exec"));
}

#[test]
fn history_takes_a_span_of_time_and_a_cause_and_wide_adds_the_node_and_the_image() {
    let fleet = fleet();
    let column_of = |flags: &str, heading| {
        column(table(&fleet.run(&format!("history {flags}")).ok()), heading).join(" ")
    };
    let (long_ago, ago) = (hours_ago(52), hours_ago(40));
    assert_eq!(column_of(&format!("--since-time {long_ago} --until-time {ago}"), "RESTARTS"), "9");
    assert_eq!(column_of("--cause exited,oom_killed", "CAUSE"), "oom_killed exited");
    assert_eq!(column_of("deploy cart -o wide", "NODE"), "node-1");
    assert_eq!(column_of("--cause liveness -o wide", "IMAGE"), "shop:2");
    // The entry spans an hour, and has no times of its own.
    let half_way =
        humantime::format_rfc3339_seconds(wall_clock() - Duration::from_secs(50 * 3600 + 1800));
    assert_eq!(column_of(&format!("--until-time {half_way}"), "RESTARTS"), "9 at most");
    for (flags, error) in [
        (format!("--since-time {ago} --until-time {long_ago}"), "is before"),
        ("--since-time 02:00".into(), "such as 2027-"),
        ("--cause oom".into(), "oom_killed"),
    ] {
        let ran = fleet.run(&format!("history {flags}"));
        assert_eq!(ran.code, 2);
        assert_has(&ran.err, error);
    }
}

#[test]
fn a_selector_finds_a_workload_with_no_pod_and_a_namespace_that_does_not_exist_is_an_error() {
    let fleet = fleet();
    let cart = json!({"kind": "Deployment", "metadata": {"namespace": "prod", "name": "cart"}});
    let kinds = "deployments,statefulsets,daemonsets,cronjobs,jobs,replicasets,controllerrevisions";
    fleet.write(&format!("get-{kinds}.json"), json!({"items": [cart]}));
    assert_eq!(
        column(table(&fleet.run("history -l app=cart").ok()), "WORKLOAD"),
        ["deployment/cart"]
    );

    fleet.write(&format!("{REPORTS}.json"), json!({"items": []}));
    std::fs::remove_file(fleet.path("get-namespace.json")).unwrap();
    for command in ["history", "advise"] {
        let ran = fleet.run(&format!("{command} -n shpo"));
        assert_eq!(ran.code, 1);
        assert_has(&ran.err, "not found");
    }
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
fn a_summary_has_the_commonest_known_reason_and_counts_only_the_time_that_was_asked_for() {
    let (fleet, now) =
        (Fleet::with_shop(), wall_clock().duration_since(UNIX_EPOCH).unwrap().as_secs());
    let entries =
        [(0, 9, "the kubelet's event with the reason is lost"), (1, 1, "rare"), (2, 2, "common")];
    let mut entries = entries.map(|(hours, count, message)| {
        let mut entry = entry("shop-0", hours, count, "liveness");
        entry["message"] = message.into();
        entry
    });
    entries[0]["times"] = json!([now, now - 60, now - 1800]);
    with_one_report(
        &fleet,
        "deployment/shop",
        json!({"restarts": entries, "ended": [entry("shop-1", 1, 1, "evicted")]}),
    );
    let summary = fleet.run("history").ok();
    assert_eq!(column(table(&summary), "RESTARTS"), ["12", "1 ended"]);
    assert_eq!(column(table(&summary), "MESSAGE")[0], "common");
    assert_eq!(column(table(&fleet.run("history --since 5m").ok()), "RESTARTS"), ["2"]);
}

#[test]
fn advice_on_memory_goes_by_the_template_and_the_limit_range_and_is_no_command() {
    let fleet = fleet();
    let cart = |resources: Value| {
        let spec = json!({"template": {"spec": {"containers": [{"name": "app", "resources": resources}]}}});
        fleet.write(
            "get-deployments.json",
            json!({"items": [{"metadata": {"namespace": "prod", "name": "cart"}, "spec": spec}]}),
        );
    };
    let limits = json!([{"type": "Container", "default": {"memory": "64Mi"}}]);
    fleet.write(
        "get-limitranges.json",
        json!({"items": [{"metadata": {"namespace": "prod"}, "spec": {"limits": limits}}]}),
    );
    cart(json!({}));
    let expected = json!([{
        "namespace": "prod", "workload": "deployment/cart", "container": "app", "rule": "out_of_memory",
        "evidence": "It was OOMKilled in 4 runs, at its memory limit of 64Mi.",
        "change": "Find out how much it needs, or whether it leaks. No probe setting will help.", "patch": null,
    }]);
    assert_eq!([advice(&fleet, ""), advice(&fleet, "-A")], [expected.clone(), expected]);
    let ran = fleet.run("advise deploy/cart --exit-code");
    assert_eq!(ran.code, 1);
    assert_has(&ran.out, "deployment/cart in prod, container app: out_of_memory\n  It was");
    cart(json!({"limits": {"memory": "128Mi"}}));
    assert_eq!(fleet.run("advise --exit-code").ok(), "");
}

#[test]
fn advise_does_not_say_that_all_is_well_while_a_pod_is_not_ready() {
    let mut fleet = Fleet::with_shop();
    fleet.write(&format!("{REPORTS}.json"), json!({"items": []}));
    assert_has(&fleet.run("advise").err, "nothing in the record calls for a change");
    let mut pod = pod_without_sidecar("cart-1");
    pod["status"]["conditions"] = json!([]);
    fleet.add(pod);
    let said = fleet.run("advise").err;
    assert!(
        said.contains("no rule applies to deployment/cart in prod") && !said.contains("nothing"),
        "{said}"
    );
}

#[test]
fn a_command_is_quoted_and_has_the_users_context_and_there_is_none_where_a_patch_would_not_do() {
    let (plain, secret) = (
        json!({"httpGet": {"path": "/it's", "port": 80}}),
        json!({"httpGet": {"path": "/?token=hunter2", "port": 80}}),
    );
    let operator = json!([{"kind": "Database", "controller": true}]);
    for (kind, name, probe, owners, expected) in [
        ("StatefulSet", "db", &plain, json!([]), "\"failureThreshold\":120}}]}}}}'\n"),
        (
            "StatefulSet",
            "db;reboot",
            &plain,
            json!([]),
            "kubectl '--context=a b' -n prod patch 'statefulset/db;reboot' -p '",
        ),
        (
            "DaemonSet",
            "db",
            &plain,
            json!([]),
            r#""startupProbe":{"httpGet":{"path":"/it'\''s","port":80},"periodSeconds":5,"#,
        ),
        (
            "DaemonSet",
            "db",
            &secret,
            json!([]),
            "Give it a startupProbe with the check of its livenessProbe",
        ),
        ("StatefulSet", "db", &plain, operator, "Merge this into"),
        ("Job", "db", &plain, json!([]), "Merge this into"),
    ] {
        let (mut fleet, mut pod, plural) =
            (Fleet::with_shop(), pod("db-0"), kind.to_lowercase() + "s");
        pod["metadata"]["ownerReferences"] =
            json!([{"kind": kind, "name": name, "controller": true}]);
        pod["status"]["conditions"] = json!([]);
        fleet.add(pod);
        let spec = json!({"containers": [{"name": "app", "livenessProbe": probe, "readinessProbe": probe}]});
        let template = json!({"metadata": {"labels": {"readylatch/inject": "true"}}, "spec": spec});
        let metadata = json!({"namespace": "prod", "name": name, "ownerReferences": owners});
        fleet.write(
            &format!("get-{plural}.json"),
            json!({"items": [{"metadata": metadata, "spec": {"template": template}}]}),
        );
        let boot = json!({"pod": "db-0", "container": "app", "at": hours_ago(1), "seconds": 90, "isSlow": false, "needsLatch": true, "probes": ""});
        with_one_report(
            &fleet,
            &format!("{}/{name}", kind.to_lowercase()),
            json!({"boots": [boot]}),
        );
        let ran =
            run(fleet.command("advise --without-sidecar --token=hunter2").arg("--context=a b"));
        assert!(
            ran.out.contains(expected) && !ran.out.contains("hunter2"),
            "{}{}",
            ran.out,
            ran.err
        );
    }
}
