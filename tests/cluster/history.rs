//! A bad night in miniature, with and without the sidecar, and what can be learned the morning after.

use std::{collections::BTreeMap, process::Command, thread};

use serde_json::{Value, json};

use crate::{
    database::Database,
    manifest::{
        app_of, deployment, get, pod, probe, shell, web_replicas, with, with_data, with_setting,
        workload,
    },
    namespace::Namespace,
    release::Release,
    support::{assert_has, process::run},
};

/// Each workload that restarts, with its cause and the rule that it calls for.
const NIGHT: [(&str, &str, Option<&str>); 6] = [
    ("crash", "exited", None),
    ("deadlock", "liveness", None),
    ("greedy", "oom_killed", Some("out_of_memory")),
    ("slow", "liveness", Some("killed_while_starting")),
    ("web", "liveness", Some("failed_together")),
    ("wrong-path", "liveness", Some("never_passed")),
];

/// The pods of the Job and the one that is evicted end for good.
const RESTARTED: &str = "app!=db,app!=batch,app!=hog";

/// Slow boots that need other commands than a Deployment does.
fn other_slow_boots() -> Value {
    let mut opted_out = deployment(pod("opted-out", 20));
    opted_out["spec"]["template"]["metadata"]["labels"]["readylatch/inject"] = "false".into();
    let items = [opted_out, workload("apps/v1", "StatefulSet", pod("set", 20))];
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// Releases that fail from their start, where no event of the kubelet's has the app's answer.
fn broken_releases() -> Value {
    let broken =
        |name, code| with(pod(name, 0), json!({"command": ["test-app", "answer", code, code]}));
    let only_liveness = with(broken("only-liveness", "401"), json!({"readinessProbe": null}));
    let https = probe(json!({"httpGet": {"port": 8080, "scheme": "HTTPS"}}));
    let items = [
        with_setting("latch-on", "live", deployment(only_liveness)),
        with_setting("style", "grpc", deployment(broken("by-grpc", "401"))),
        deployment(broken("bad-gateway", "502")),
        deployment(with(pod("wrong-scheme", 0), json!({"readinessProbe": https}))),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// Pastes each command into a shell in which kubectl has no current context, and returns how many there were.
fn paste(namespace: &Namespace, flags: &str) -> usize {
    let advice = list(namespace, &format!("advise {flags}"), "advice");
    let commands = Vec::from_iter(advice.iter().filter(|it| !it["patch"].is_null()));
    for command in commands.iter().map(|it| it["change"].as_str().unwrap()) {
        let script = format!(r#"kubectl() {{ command kubectl --context=none "$@"; }}; {command}"#);
        println!("{command}\n{}", run(Command::new("sh").args(["-c", &script])).ok());
    }
    commands.len()
}

/// With thirty pods starting on two cores, any boot can take the 6 s that our usual probes allow.
fn with_time_to_boot(mut pod: Value) -> Value {
    app_of(&mut pod)["livenessProbe"]["initialDelaySeconds"] = 12.into();
    pod
}

fn workloads(database: &str) -> Value {
    let quick = |name| with_time_to_boot(pod(name, 0));
    let ending = |name, last_words: &str| {
        let command = shell(&format!("mkfifo /tmp/go; test-app & cat /tmp/go; {last_words}"));
        with(quick(name), json!({"command": command, "resources": {"limits": {"memory": "32Mi"}}}))
    };
    let httpd = shell("touch /tmp/ready; exec httpd -f -p 8080 -h /tmp");
    // Without a delay, a busy kubelet begins to probe so late that the run seems to have passed once.
    let mut typo = get("/typo");
    typo["initialDelaySeconds"] = 5.into();
    // containerd begins to watch a container's memory only after it has started it.
    let greedy = json!({"command": shell("sleep 3; exec tail /dev/zero"), "resources": {"limits": {"memory": "32Mi"}}});
    let mut job = workload("batch/v1", "Job", with(quick("batch"), greedy));
    json_patch::merge(
        &mut job["spec"],
        &json!({"backoffLimit": 1, "template": {"spec": {"restartPolicy": "Never"}}}),
    );
    let fills_volume = shell("head -c 3000000 /dev/zero >/data/0; exec test-app");
    let mut hog = with_data(with(quick("hog"), json!({"command": fills_volume})));
    hog["spec"]["volumes"][0]["emptyDir"] = json!({"sizeLimit": "1Mi"});
    let mut web = web_replicas("web", 3, database);
    web["spec"]["template"] = with_time_to_boot(web["spec"]["template"].take());
    let items = [
        job,
        hog,
        deployment(quick("healthy")),
        deployment(quick("deadlock")),
        deployment(ending("crash", "exit 3")),
        deployment(ending("greedy", "exec tail /dev/zero")),
        with_setting("enforce-after", "1s", deployment(pod("slow", 20))),
        deployment(with(pod("wrong-path", 0), json!({"command": httpd, "livenessProbe": typo}))),
        web,
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// The kubelet's count for each pod that has restarted.
fn restarts(namespace: &Namespace) -> BTreeMap<String, u64> {
    let counts = namespace.pods(RESTARTED).into_iter().map(|pod| {
        let count = pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
        (pod["metadata"]["name"].as_str().unwrap().to_owned(), count.unwrap_or_default())
    });
    counts.filter(|(_, count)| *count > 0).collect()
}

fn has_restarted(namespace: &Namespace, workload: &str, pods: usize, times: u64) -> bool {
    restarts(namespace)
        .iter()
        .filter(|(pod, count)| pod.starts_with(workload) && **count >= times)
        .count()
        == pods
}

fn list(namespace: &Namespace, command: &str, key: &str) -> Vec<Value> {
    let mut output: Value =
        serde_json::from_str(&namespace.readylatch(&format!("{command} --json")).ok()).unwrap();
    serde_json::from_value(output[key].take()).unwrap()
}

/// Of events, or of entries of the history.
fn total<'a>(items: impl Iterator<Item = &'a Value>) -> u64 {
    items.map(|it| it["count"].as_u64().unwrap()).sum()
}

/// Whether this pod goes on restarting while we look.
fn loops(name: &str) -> bool {
    name.starts_with("slow") || name.starts_with("wrong-path")
}

fn workload_of(item: &Value) -> &str {
    item["workload"].as_str().unwrap().split_once('/').unwrap().1
}

#[test]
#[ignore = "needs the throwaway node"]
fn the_morning_after_every_restart_has_its_cause_and_each_trouble_its_advice() {
    let release = Release::prepare("helm");
    let (native, shop) = (&release.own.another(), &release.shop);
    assert_has(&shop.readylatch("history").err, "the controller is not installed");
    release.install("");
    let database = Database::start(native);
    release.injects();
    let both = [native, shop];
    both.iter().for_each(|side| side.apply(workloads(&database.address)));
    let third = release.own.another();
    third.apply(other_slow_boots());
    let fourth = release.another_shop();
    fourth.apply(broken_releases());
    fourth.until("each is told from a slow boot", || {
        let advice = list(&fourth, "advise", "advice");
        let answers = ["answered 502", "answered 401", "answered 401", "answered without TLS"];
        let is_right = |(it, answer): (&Value, &str)| {
            it["rule"] == "never_passed" && it["evidence"].to_string().contains(answer)
        };
        advice.len() == answers.len() && advice.iter().zip(answers).all(is_right)
    });
    drop(fourth);
    let pods =
        both.map(|side| ["deadlock", "crash", "greedy", "web"].map(|name| side.replicas(name)));
    // A run that ends before liveness has passed in it is another story.
    pods[1][3].iter().for_each(|web| web.goes_on_passing_liveness(3));
    database.go_down();
    for [deadlock, crash, greedy, _] in &pods {
        deadlock[0].shell("pkill -STOP test-app");
        [crash, greedy]
            .iter()
            .for_each(|pods| drop(pods[0].exec("app", &["sh", "-c", ": >/tmp/go"])));
    }
    shop.until("the outage has restarted every replica", || {
        both.iter().all(|it| has_restarted(it, "web", 3, 1))
    });
    database.come_back();
    for side in both {
        for (workload, times) in
            [("deadlock", 1), ("crash", 1), ("greedy", 1), ("slow", 2), ("wrong-path", 3)]
        {
            side.until(&format!("{workload} has restarted"), || {
                has_restarted(side, workload, 1, times)
            });
        }
        side.replicas("web");
        side.until("the Job and the eviction are recorded", || {
            total(list(side, "history", "ended").iter()) == 3
        });
    }
    // Side by side, since the loops go on until their pods are deleted.
    let truth = thread::scope(|scope| {
        let end = |side: &Namespace| {
            (restarts(side), side.kubectl(&format!("delete pods -l {RESTARTED} --now"))).0
        };
        both.map(|side| scope.spawn(move || end(side))).map(|it| it.join().unwrap())
    });
    release.restart_controller();

    for (side, truth) in both.into_iter().zip(truth) {
        println!("{}\n{}", side.readylatch("history").ok(), side.readylatch("advise").ok());
        let (history, kills) = (
            list(side, "history", "restarts"),
            side.items("events --field-selector reason=Killing"),
        );
        for item in &history {
            let (_, cause, _) = NIGHT.iter().find(|it| it.0 == workload_of(item)).unwrap();
            let pod = item["pod"].as_str().unwrap();
            let of_pod = || history.iter().filter(|it| it["pod"] == pod);
            // The kubelet drops the events of a long crash loop, and without the sidecar nothing else
            // tells. So a cause may be unknown only if there is one for each kill that it did tell of.
            let told = total(kills.iter().filter(|it| {
                it["involvedObject"]["name"] == pod
                    && it["message"].to_string().contains("failed liveness probe")
            }));
            let known = total(of_pod().filter(|it| it["cause"] == *cause));
            let has_lost_events = side.name == native.name && (1..=known).contains(&told);
            // The pods that replace the night's may restart several times while the controller is down.
            let is_replacement = !truth.contains_key(pod);
            // A busy kubelet may post no status between two quick restarts, so that one ending is never shown.
            let was_never_shown = item["exit_code"].is_null() && item["count"] == 1 && known > 0;
            let may_be_unknown = has_lost_events || is_replacement || was_never_shown;
            assert!(
                item["cause"] == *cause || (may_be_unknown && item["cause"] == "unknown"),
                "{item} {told} {:#?}",
                Vec::from_iter(of_pod().map(Value::to_string))
            );
        }
        for (pod, count) in truth {
            let recorded = total(history.iter().filter(|it| it["pod"] == pod));
            assert!(
                (count..=count + u64::from(loops(&pod))).contains(&recorded),
                "{pod}: {count} {recorded}"
            );
        }
        let ended = list(side, "history", "ended");
        let mut ended = Vec::from_iter(
            ended.iter().map(|it| json!([workload_of(it), it["cause"], it["node"], it["image"]])),
        );
        ended.sort_by_key(Value::to_string);
        let expected = [("batch", "oom_killed"), ("batch", "oom_killed"), ("hog", "evicted")];
        assert_eq!(
            ended,
            expected.map(|(name, cause)| json!([name, cause, "node", "readylatch-test-app:1"]))
        );

        // Advice goes by the template, so it needs no pod.
        side.kubectl("scale deployment/wrong-path --replicas 0");
        side.until("it has no pod", || side.pods("app=wrong-path").is_empty());
        let advice = list(side, "advise", "advice");
        let expected = NIGHT.iter().filter_map(|(workload, _, rule)| Some((*workload, (*rule)?)));
        let given = advice.iter().map(|it| (workload_of(it), it["rule"].as_str().unwrap()));
        assert_eq!(
            Vec::from_iter(given),
            Vec::from_iter(expected.chain([("batch", "out_of_memory")]))
        );
        if side.name == native.name {
            // This annotation was meant for its twin, and would now apply.
            side.kubectl(r#"patch deployment/slow --type=json -p [{"op":"remove","path":"/spec/template/metadata/annotations"}]"#);
        }
        assert_eq!(paste(side, ""), 2);
    }
    assert_has(&third.readylatch("advise").ok(), "delete pod --ignore-not-found set-0");
    assert_eq!(paste(&third, ""), 2);
    println!("{}", shop.readylatch("history deploy/web").ok());
    for (side, name) in [(native, "slow"), (shop, "slow"), (&third, "opted-out")] {
        side.replicas(name)[0].becomes_ready_after(0);
    }
    third.kubectl("rollout status statefulset/set --timeout 240s");
    third.pod("set-0").becomes_ready_after(0);
    for (side, target) in
        [(native, "deploy/slow deploy/web"), (shop, "deploy/slow deploy/web"), (&third, "")]
    {
        side.readylatch(&format!("advise --exit-code {target}")).ok();
    }
    shop.add_viewer();
    assert_has(&shop.readylatch("history --as viewer").ok(), "deployment/greedy");
    assert_has(&shop.readylatch("advise --as viewer").ok(), "out_of_memory");

    // The way out leaves the slow boot with a probe that lets it finish.
    third.until("the boot is recorded", || {
        third.readylatch("advise --without-sidecar --exit-code").code == 1
    });
    assert_eq!(paste(&third, "--without-sidecar"), 1);
    assert!(
        third.items("statefulsets")[0]["spec"]["template"]["spec"]["containers"][0]["startupProbe"]
            .is_object()
    );
    third.until("it no longer needs the latch", || {
        list(&third, "advise --without-sidecar", "advice").is_empty()
    });
}
