//! The commands across pods, through a stand-in kubectl.

use std::{
    fs,
    io::{BufRead, Read, Write},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::support::{
    app::App,
    assert_has,
    fleet::{Fleet, cells, column, pod, pod_without_sidecar},
    process::{Running, binary, run},
    sidecar::{Sidecar, serve},
};

const FORBIDDEN: &str = r#"Error from server (Forbidden): pods "shop-1" is forbidden: User "bob" cannot create resource "pods/exec""#;

fn reason_of(sidecar: &Sidecar, what: &str) -> Value {
    sidecar.status()[what]["reason"].take()
}

#[test]
fn status_has_the_worst_first_with_each_hold_and_reason() {
    let (mut fleet, app, good) =
        (Fleet::with_shop(), App::answering(200, ""), App::answering(200, ""));
    let (bad, good) = (app.url("/"), good.url("/"));
    let sidecars = [
        ("shop-ready", format!("--ready {good}")),
        ("shop-paused", format!("--ready {good}")),
        ("shop-draining", format!("--ready {good}")),
        ("shop-unready", format!("--ready {bad} --live {good}")),
        ("shop-observed", format!("--live {bad} --observe")),
        ("shop-held", format!("--live {bad} --depends-on {bad} --max-hold 2h")),
        ("shop-failing", format!("--live {bad}")),
        ("shop-stopped", format!("--live {bad}")),
        ("shop-warming", format!("--ready {bad} --live {good}")),
        ("shop-fine", format!("--live {good} --observe")),
    ]
    .map(|(name, flags)| fleet.start(name, &flags));
    let probe = |sidecar: &Sidecar| ["/readyz", "/livez"].map(|route| sidecar.get(route));
    sidecars.iter().for_each(|sidecar| drop(probe(sidecar)));
    app.answer(503, "rebuilding index");
    sidecars.iter().for_each(|sidecar| drop(probe(sidecar)));
    let starting = fleet.start("shop-starting", &format!("--ready {bad} --enforce-after 1h"));
    probe(&starting);
    for index in [1, 7, 8] {
        sidecars[index].run("pause 3h --reason breakpoint").ok();
    }
    sidecars[2].run("drain 3h --reason upgrade").ok();

    let table = fleet.run("status deploy/shop").ok();
    let headings = ["POD", "CONTAINER", "PHASE", "FOR", "HOLD", "LEFT", "RESTARTS", "REASON"];
    assert_eq!(cells(&table)[0], headings);
    let rows = [
        ("failing", "failing", "-", "-", "answered 503: rebuilding index"),
        ("held", "unready", "dependency_down", "h", "rebuilding index"),
        ("stopped", "paused", "paused", "h", "breakpoint; liveness would fail: GET"),
        ("observed", "unready", "observing", "-", "liveness would fail: "),
        ("unready", "unready", "-", "-", "answered 503: rebuilding index"),
        ("warming", "paused", "paused", "h", "answered 503: rebuilding index"),
        ("starting", "starting", "starting", "", "answered 503: rebuilding index"),
        ("draining", "draining", "-", "-", ": upgrade"),
        ("paused", "paused", "paused", "h", "breakpoint"),
        ("fine", "ready", "observing", "-", ""),
        ("ready", "ready", "-", "-", ""),
    ];
    assert_eq!(column(&table, "POD"), rows.map(|row| format!("shop-{}", row.0)), "{table}");
    assert_eq!(column(&table, "PHASE"), rows.map(|row| row.1));
    assert_eq!(column(&table, "HOLD"), rows.map(|row| row.2));
    for (index, (.., left, reason)) in rows.into_iter().enumerate() {
        assert_has(column(&table, "LEFT")[index], left);
        assert_has(column(&table, "REASON")[index], reason);
    }

    let json: Value = serde_json::from_str(&fleet.run("status -n prod --json").ok()).unwrap();
    let worst = &json["pods"][0];
    assert_eq!([&worst["namespace"], &worst["name"]], ["prod", "shop-failing"]);
    assert_eq!(worst["containers"][0]["phase"], "failing");
    assert_eq!(column(&fleet.run("status -A").ok(), "NAMESPACE"), ["prod"; 11]);
}

#[test]
fn status_says_why_a_pod_that_opted_in_has_no_sidecar() {
    let mut fleet = Fleet::with_shop();
    let _sidecar = fleet.start("shop-1", "");
    for (name, field, key, value) in [
        ("a-skipped", "annotations", "readylatch/skipped", "bad_settings: max-hold"),
        ("b-missed", "labels", "readylatch/inject", "true"),
        ("c-annotated", "annotations", "readylatch/inject", "true"),
        ("d-out", "labels", "readylatch/inject", "false"),
        ("shop-plain", "labels", "app", "shop"),
    ] {
        let mut pod = pod_without_sidecar(name);
        pod["metadata"][field][key] = value.into();
        fleet.add(pod);
    }
    let table = fleet.run("status -n prod").ok();
    assert_eq!(column(&table, "POD"), ["shop-1", "a-skipped", "b-missed", "c-annotated"]);
    assert_eq!(column(&table, "PHASE")[1..], ["no-sidecar"; 3]);
    let reasons = ["bad_settings: max-hold", "could not be reached", "needs it as a label"];
    column(&table, "REASON")[1..].iter().zip(reasons).for_each(|(it, why)| assert_has(it, why));
    assert_eq!(column(&fleet.run("status deploy/shop").ok(), "REASON")[1], "it was not injected");

    let labelled = json!({"metadata": {"name": "prod", "labels": {"readylatch/inject": "true"}}});
    fleet.write("get-namespace.json", &labelled);
    fleet.write("get-namespaces.json", json!({"items": [labelled]}));
    for target in ["-n prod", "-A"] {
        let table = fleet.run(&format!("status {target}")).ok();
        assert_eq!(column(&table, "POD")[3..], ["c-annotated", "shop-plain"]);
    }
    let annotated = json!({"name": "prod", "annotations": {"readylatch/inject": "true"}});
    fleet.write("get-namespace.json", json!({"metadata": annotated}));
    assert_has(column(&fleet.run("status -n prod").ok(), "REASON")[4], "needs it as a label");
    fs::remove_file(fleet.path("get-namespaces.json")).unwrap();
    let ran = fleet.run("status -A");
    assert_has(&ran.err, "can't tell whether a namespace has opted in");
    assert_eq!(column(&ran.ok(), "POD").len(), 4);
}

#[test]
fn status_gives_the_mark_of_a_workload_whose_pods_are_refused() {
    let fleet = Fleet::with_shop();
    let spec = json!({"selector": {"matchLabels": {"app": "shop"}}});
    let metadata = |name| json!({"namespace": "prod", "name": name});
    let mut shop = json!({"kind": "Deployment", "metadata": metadata("shop"), "spec": spec});
    fleet.write("get-deploy-shop.json", &shop);
    let mark = json!({"revision": "a", "state": "reported", "cause": "pod_refused", "message": "refused \u{1b}[2J", "at": ""});
    let report = json!({"metadata": metadata("deployment-shop"), "status": {"marks": [mark]}});
    fleet.write("get-probereports.readylatch.internal.json", json!({"items": [report]}));
    let ran = fleet.run("status deploy/shop");
    assert_has(&ran.err, "deploy/shop has no pods: refused");
    assert_has(&ran.err, "backOut is off");
    assert!(ran.code == 1 && !ran.err.contains('\u{1b}'));
    shop["spec"]["replicas"] = 0.into();
    fleet.write("get-deploy-shop.json", shop);
    assert_has(&fleet.run("status deploy/shop").err, "has no pods that are still running");
}

#[test]
fn a_pod_of_the_last_release_answers_and_its_version_is_shown() {
    let mut fleet = Fleet::with_shop();
    let (_sidecar, mut old) = (fleet.start("shop-new", ""), pod("shop-old"));
    old["status"]["containerStatuses"][0]["restartCount"] = 7.into();
    fleet.add(old);
    fleet.write("shop-old.exec", "exec cat old.json");
    fleet.write("old.json", include_str!("../fixtures/release-0.3.0/status.json"));
    let table = fleet.run("status deploy/shop").ok();
    assert_has(column(&table, "REASON")[0], "3 of 4 replicas are failing");
    fleet.write("old.json", include_str!("../fixtures/release-0.2.0/status.json"));
    let table = fleet.run("status deploy/shop").ok();
    assert_eq!(column(&table, "VERSION"), [env!("CARGO_PKG_VERSION"), "0.2.0"]);
    for (heading, cell) in [("HOLD", "paused"), ("RESTARTS", "7"), ("REASON", "heap dump")] {
        assert_eq!(column(&table, heading)[1], cell);
    }
}

#[test]
fn a_slow_a_broken_or_a_stopped_pod_hides_no_other() {
    let mut fleet = Fleet::with_shop();
    let good = fleet.start("shop-good", "");
    for (name, script) in [
        ("shop-hangs", "exec sleep 600"),
        ("shop-lost", "echo 'E0101 log' >&2; echo 'error: no route to host' >&2; exit 1"),
        ("shop-rambles", "exec head -c 40000000 /dev/zero"),
    ] {
        fleet.add(pod(name));
        fleet.write(&format!("{name}.exec"), script);
    }
    let (mut waiting, mut ended) = (pod("shop-waits"), pod("shop-ended"));
    waiting["status"]["initContainerStatuses"][0]["state"] =
        json!({"waiting": {"reason": "ImagePullBackOff", "message": "no such tag"}});
    ended["status"]["phase"] = "Succeeded".into();
    [waiting, ended].into_iter().for_each(|pod| fleet.add(pod));

    let status = fleet.run("status deploy/shop --request-timeout 8");
    assert_eq!(
        column(&status.out, "PHASE"),
        ["unknown", "unknown", "unknown", "unknown", "starting"]
    );
    let reasons = [
        "no answer within 8s",
        "no route to host",
        "the answer is longer than 32 MiB",
        "the sidecar is not running: ImagePullBackOff: no such tag",
    ];
    assert_eq!(column(&status.out, "REASON")[..4], reasons);
    assert_has(&status.err, "failed for 4 of 5 pods; --request-timeout");

    let pause = fleet.run("pause 1h shop-lost shop-waits shop-good");
    assert_eq!((status.code, pause.code), (1, 1));
    assert_has(&pause.err, "pod shop-lost may not have been changed: no route to host");
    assert_has(&pause.err, "pod shop-waits was not changed: the sidecar is not running");
    assert_eq!(good.status()["phase"], "paused");
}

#[test]
fn a_change_names_each_pod_and_container_and_records_who_asked() {
    let mut fleet = Fleet::with_shop();
    let (one, canary) = (fleet.start("shop-1", ""), fleet.start("shop-canary-1", ""));
    let config = "{version: 1, containers: {web: {}, db: {}}}";
    let _two = fleet.start_with("shop-2", serve("").env("READYLATCH_CONFIG_INLINE", config));

    let ran = run(fleet.command("pause 30m deploy/shop --context eu").arg("--reason=-a $(b)"));
    assert_has(&ran.err, "the pause does not cover pods that are created later");
    let mut lines = Vec::from_iter(ran.ok().lines().map(String::from));
    lines.sort();
    let expected = ["1, container app", "2, container db", "2, container web"]
        .map(|it| format!("pod shop-{it}: liveness paused for 30m: -a $(b) (asked by alice)"));
    assert_eq!(lines, expected);
    assert_has(&one.log(), "(asked by alice)");
    assert_eq!(reason_of(&canary, "pause"), Value::Null);
    assert!(fleet.calls().lines().all(|call| call.starts_with("--context=eu ")));

    assert_eq!(
        fleet.run("resume shop-2 -c db").ok(),
        "pod shop-2, container db: resumed, which ended the pause: asked by alice\n"
    );
    fs::remove_file(fleet.path("auth-whoami.json")).unwrap();
    fleet.write("config-view.json", json!({"contexts": [{"context": {"user": "admin"}}]}));
    fleet.run(&format!("pause pod/shop-1 1h --reason {}", "é".repeat(999))).ok();
    assert!(reason_of(&one, "pause").as_str().unwrap().ends_with("é… (asked by admin)"));

    let mut other = pod("other-1");
    other["spec"]["containers"][0]["name"] = "worker".into();
    fleet.add(other);
    assert!(!fleet.run("status -n prod -c app").out.contains("other-1"));

    fleet.add(pod_without_sidecar("shop-3"));
    let ran = fleet.run("pause 1h deploy/shop");
    assert_has(&ran.err, "pod shop-3 has no sidecar, and was not changed");
    assert_eq!((ran.code, fleet.run("resume deploy/shop").code), (1, 0));
}

#[test]
fn a_drain_that_leaves_a_workload_no_ready_pod_needs_force() {
    let mut fleet = Fleet::with_shop();
    let [one, two, other] = ["shop-1", "shop-2", "other-1"].map(|name| fleet.start(name, ""));
    let (mut unready, mut leaving) = (pod_without_sidecar("shop-3"), pod_without_sidecar("shop-4"));
    unready["status"]["conditions"][0]["status"] = "False".into();
    leaving["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    [unready, leaving, pod("shop-unreachable")].into_iter().for_each(|pod| fleet.add(pod));
    let app = App::answering(503, "");
    let broken = fleet.start("shop-broken", &format!("--ready {}", app.url("/")));
    broken.get("/readyz");
    let is_refused = |target: &str, workloads: &str| {
        let ran = fleet.run(&format!("drain 1h {target}"));
        assert_has(&ran.err, &format!("no ready pod would be left of {workloads}; add --force"));
        assert_eq!((ran.code, ran.out.as_str()), (1, ""));
    };
    is_refused("deploy/shop", "deployment/shop in prod");
    is_refused("shop-1 other-1", "deployment/other in prod");
    assert_eq!([&one, &other].map(|it| reason_of(it, "drain")), [Value::Null, Value::Null]);

    fleet.run("drain 1h shop-1").ok();
    // The API server still has shop-1 as Ready.
    is_refused("shop-2", "deployment/shop in prod");
    fleet.run("drain 1h shop-2 --force").ok();
    assert_eq!(reason_of(&two, "drain"), "asked by alice");
    fleet.add(pod_without_sidecar("other-2"));
    fleet.run("drain 1h other-1").ok();
}

#[test]
fn what_stands_in_the_way_is_said_plainly() {
    let mut fleet = Fleet::with_shop();
    let fails = |fleet: &Fleet, arguments: &str, code, words: &str| {
        let ran = fleet.run(arguments);
        assert_has(&ran.err, words);
        assert_eq!(ran.code, code, "{arguments}");
    };
    for (arguments, words) in [
        ("pause 1h --context eu", "say which pods"),
        ("pause 1h --selector=", "must not be empty"),
        ("pause deploy/shop", "`deploy/shop`: expected a duration"),
        ("pause deploy/shop soon", "`soon`: expected a duration"),
        ("drain 25h -A", "the maximum is 24h"),
        ("status deploy/shop -A", "cannot be used with"),
        ("status deploy/shop --state-dir /tmp", "cannot be used with"),
    ] {
        fails(&fleet, arguments, 2, words);
    }
    assert_eq!(fleet.calls(), "");
    let no_login =
        "E0101 a log\nUnable to connect to the server: no login-helper\n\nSee the manual.";
    fleet.write("get-sts-db.error", no_login);
    fails(
        &fleet,
        "status sts/db",
        1,
        "readylatch: Unable to connect to the server: no login-helper See",
    );
    fleet.write("get-cm-a.json", json!({"kind": "ConfigMap"}));
    for (arguments, words) in [
        ("status -l app=shop", "no pod matches"),
        ("status -n prod --watch", "no pod here has the sidecar"),
        ("resume deploy/shop", "deploy/shop has no pods"),
        ("dump deploy/shp", "deploy/shp not found"),
        ("pause 1h cm/a", "cm/a selects no pods"),
    ] {
        fails(&fleet, arguments, 1, words);
    }
    fleet.add(pod_without_sidecar("plain-1"));
    fails(&fleet, "status plain-1", 1, "none of these pods has the sidecar");
    fleet.add(pod("shop-1"));
    fleet.write("shop-1.exec", format!("echo '{FORBIDDEN}' >&2; exit 1"));
    fails(&fleet, "pause 1h shop-1", 1, "pod shop-1 was not changed: not allowed: pods \"shop-1\"");
    fails(&fleet, "status shop-1", 1, "; you need the rights to");
    let ran = run(fleet.command("status -A").env("PATH", fleet.path("")));
    assert_has(&ran.err, "kubectl is not on PATH");
    assert_eq!(ran.code, 1);
}

#[test]
fn text_from_a_pod_stays_text() {
    let mut fleet = Fleet::with_shop();
    let trick = "a\u{1b}[2J\u{9b}\u{202e}\r\nshop-9   app   ready";
    let mut status: Value =
        serde_json::from_str(include_str!("../fixtures/release-0.2.0/status.json")).unwrap();
    for pointer in ["/version", "/containers/0/name", "/containers/0/pause/reason"] {
        *status.pointer_mut(pointer).unwrap() = trick.into();
    }
    fleet.write("trick", trick);
    fleet.write("status", status);
    for (name, script) in [
        ("shop-1", "[[ $1 == status ]] && exec cat status; exec cat trick"),
        ("shop-2", "head -n1 trick >&2; exit 1"),
    ] {
        fleet.add(pod(name));
        fleet.write(&format!("{name}.exec"), script);
    }
    for (command, lines) in [("status", 3), ("pause 1h", 1), ("dump", 4)] {
        let ran = fleet.run(&format!("{command} deploy/shop"));
        assert_eq!(ran.out.lines().count(), lines, "{ran:?}");
        let all = ran.out + &ran.err;
        assert!(all.matches("a\u{fffd}[2J").count() >= 2, "{all}");
        assert!(!all.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']), "{all:?}");
    }
}

#[test]
fn dump_prints_the_pods_that_have_one() {
    let mut fleet = Fleet::with_shop();
    let _sidecars = ["shop-1", "shop-2"].map(|name| fleet.start(name, ""));
    let ran = fleet.run("dump deploy/shop");
    assert_has(&ran.err, "there is no dump; one is left when");
    assert_eq!(ran.code, 1);
    fs::create_dir_all(fleet.path("shop-2/dumps")).unwrap();
    fleet.write("shop-2/dumps/app.2026.txt", "a deadlock\n");
    assert_eq!(fleet.run("dump deploy/shop").ok(), "==> pod shop-2 <==\na deadlock\n\n");
}

#[test]
fn sixteen_calls_run_at_once_and_no_more() {
    let mut fleet = Fleet::with_shop();
    (0..40).for_each(|n| fleet.add(pod(&format!("shop-{n}"))));
    fs::create_dir(fleet.path("running")).unwrap();
    // Each call counts those that are running, and none ends before one has seen sixteen.
    let script = r#"touch "running/$pod"
        until [[ -e full ]]; do all=(running/*); ((${#all[@]} < 16)) || touch full; sleep 0.05; done
        sleep 0.2; all=(running/*); echo ${#all[@]} >>counts; rm "running/$pod"; exec echo done"#;
    fleet.write("every-exec", script);
    assert_eq!(fleet.run("resume deploy/shop").ok().lines().count(), 40);
    let counts = fs::read_to_string(fleet.path("counts")).unwrap();
    assert_eq!(counts.lines().map(|count| count.parse::<u32>().unwrap()).max(), Some(16));
}

#[test]
fn a_watch_follows_pods_as_they_go_and_come() {
    let mut fleet = Fleet::with_shop();
    let _first = fleet.start("shop-1", "");
    let mut watch = fleet.command("status deploy/shop --watch");
    let mut watch = Running::start(watch.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut out = std::io::BufReader::new(watch.0.stdout.take().unwrap()).lines().take(100);
    let mut err = std::io::BufReader::new(watch.0.stderr.take().unwrap()).lines().take(100);
    assert!(out.any(|line| line.unwrap().starts_with("shop-1 ")));
    fleet.write("get-pods.json", json!({"items": []}));
    assert!(err.any(|line| line.unwrap().contains("has no pods")));
    let _second = fleet.start("shop-2", "");
    assert!(out.any(|line| line.unwrap().starts_with("shop-2 ")));
}

#[test]
fn as_a_kubectl_plugin_it_needs_no_target_to_look_but_one_to_change() {
    let mut fleet = Fleet::with_shop();
    let sidecar = fleet.start("shop-1", "");
    let link = fleet.path("kubectl-readylatch");
    std::os::unix::fs::symlink(binary(), &link).unwrap();
    let plugin = |arguments: &str| run(fleet.program(&link).args(arguments.split(' ')));
    assert_eq!(column(&plugin("status").ok(), "POD"), ["shop-1"]);
    assert_has(&plugin("pause --help").ok(), "Usage: kubectl readylatch pause");
    assert_eq!((plugin("pause 1h").code, reason_of(&sidecar, "pause")), (2, Value::Null));
}

#[test]
fn a_pause_by_kubectl_exec_says_which_one_pod_it_has_changed() {
    let mut fleet = Fleet::with_shop();
    let sidecar = fleet.start("shop-1", "");
    let exec = "exec -n prod shop-1 -c readylatch -- readylatch pause 1h";
    let ran = run(fleet.program("kubectl").args(exec.split(' ')));
    assert_has(&ran.err, "this covers only the pod whose host name is shop-1; ");
    assert_eq!(ran.ok(), "app: liveness paused for 1h\n");
    assert_eq!(fleet.run("resume deploy/shop").err, "");
    assert_eq!(sidecar.run("pause 1h").err, "");
}

#[test]
fn a_pause_of_the_whole_cluster_needs_force() {
    let mut fleet = Fleet::with_shop();
    let sidecar = fleet.start("shop-a", "");
    let refused = fleet.run("pause 24h -A");
    assert_eq!((refused.code, sidecar.status()["pause"].is_null()), (1, true));
    assert_has(&refused.err, "--force");
    fleet.run("pause 24h -A --force").ok();
    assert_eq!(sidecar.status()["phase"], "paused");
}

#[test]
fn a_check_that_gives_no_result_shows_in_the_table_above_the_healthy_pods() {
    let mut fleet = Fleet::with_shop();
    let sidecars = ["shop-a", "shop-b"].map(|name| fleet.start(name, "--exec-readiness"));
    for (sidecar, command) in sidecars.iter().zip(["true", "no-such-program"]) {
        sidecar.probe("ready -- true").ok();
        sidecar.probe(&format!("live -- {command}")).ok();
    }
    let table = fleet.run("status deploy/shop").ok();
    assert_eq!(column(&table, "POD"), ["shop-b", "shop-a"]);
    assert_has(column(&table, "REASON")[0], "liveness gives no result: `no-such-program`");
}

#[test]
fn a_container_that_is_not_running_is_down_and_first_with_what_the_kubelet_knows() {
    let (mut fleet, app) = (Fleet::with_shop(), App::answering(200, ""));
    let ended = |code, reason| json!({"terminated": {"exitCode": code, "reason": reason}});
    let (back_off, running) =
        (json!({"waiting": {"reason": "CrashLoopBackOff"}}), json!({"running": {}}));
    let cases = [
        (
            "shop-crashed",
            1,
            &back_off,
            ended(1, "Error"),
            "down",
            "it exited with code 1; waiting: CrashLoopBackOff",
        ),
        (
            "shop-back",
            2,
            &running,
            ended(137, "OOMKilled"),
            "ready",
            "ago: it was OOMKilled; exit code 137",
        ),
        // The kubelet has not yet reported the run that the sidecar knows of.
        (
            "shop-newer",
            3,
            &back_off,
            ended(1, "Error"),
            "ready",
            "ago: the sidecar did not see why",
        ),
    ];
    let _sidecars = cases.each_ref().map(|(name, runs, state, last, ..)| {
        let mut pod = pod(name);
        pod["status"]["containerStatuses"][0] =
            json!({"name": "app", "restartCount": 1, "state": state, "lastState": last});
        let sidecar = fleet.start_as(pod, &mut serve(&format!("--live {}", app.url("/"))));
        (0..*runs).for_each(|_| drop(sidecar.post("/poststart")));
        sidecar.get("/readyz");
        sidecar
    });
    let table = fleet.run("status deploy/shop").ok();
    assert_eq!(column(&table, "POD"), cases.each_ref().map(|case| case.0));
    for (index, (.., phase, reason)) in cases.into_iter().enumerate() {
        assert_eq!(column(&table, "PHASE")[index], phase);
        assert_has(column(&table, "REASON")[index], reason);
    }
    let json: Value = serde_json::from_str(&fleet.run("status deploy/shop -o json").ok()).unwrap();
    let worst = &json["pods"][0]["containers"][0];
    assert_eq!(
        (&worst["ending"]["exit_code"], &worst["waiting_reason"]),
        (&json!(1), &json!("CrashLoopBackOff"))
    );
}

#[test]
fn a_pending_pod_and_one_that_ends_meanwhile_are_no_failures() {
    let mut fleet = Fleet::with_shop();
    let _sidecar = fleet.start("shop-good", "");
    let (mut pending, mut done) = (pod("shop-pending"), pod("job-done"));
    let unscheduled = json!([{"type": "PodScheduled", "status": "False", "message": "no room"}]);
    pending["status"] = json!({"phase": "Pending", "conditions": unscheduled});
    [pending, done.clone(), pod("job-gone")].into_iter().for_each(|pod| fleet.add(pod));
    done["status"] = json!({"phase": "Succeeded"});
    fleet.write("get-pod-job-done.json", done);
    fs::remove_file(fleet.path("get-pod-job-gone.json")).unwrap();
    for name in ["job-done", "job-gone"] {
        fleet.write(&format!("{name}.exec"), "echo 'error: container not found' >&2; exit 1");
    }
    let table = fleet.run("status -n prod").ok();
    assert_eq!(column(&table, "PHASE"), ["pending", "starting", "ended", "ended"]);
    let reasons = column(&table, "REASON");
    assert_eq!(
        [reasons[0], reasons[2], reasons[3]],
        ["no room", "the pod has completed", "the pod has been deleted"]
    );
    fleet.run("resume -n prod").ok();
}

#[test]
fn a_change_that_would_have_no_effect_is_refused() {
    let mut fleet = Fleet::with_shop();
    let start = |fleet: &mut Fleet, name, containers: &str| {
        let config = format!("{{version: 1, containers: {{{containers}}}}}");
        fleet.start_with(name, serve("").env("READYLATCH_CONFIG_INLINE", config))
    };
    let neither = "{probesNotRedirected: [readiness, liveness]}";
    let one = start(&mut fleet, "shop-1", &format!("app: {neither}"));
    let _two = start(&mut fleet, "shop-2", &format!("app: {{}}, helper: {neither}"));
    for (command, probe) in [("pause 1h", "livenessProbe"), ("drain 1h --force", "readinessProbe")]
    {
        for ran in [one.run(command), fleet.run(&format!("{command} shop-1"))] {
            assert_has(&ran.err, &format!("would have no effect, because app has no {probe}"));
            assert_eq!((ran.code, one.status()["phase"].take()), (1, json!("starting")));
        }
        assert_has(&fleet.run(&format!("{command} shop-2")).ok(), "container app: ");
    }
}

#[test]
fn the_pods_spec_shows_a_probe_that_is_not_ours_where_the_sidecar_was_not_told() {
    let get = |port: u16| json!({"httpGet": {"path": "/readyz", "port": port}});
    let exec = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}});
    let cases = [
        (json!(null), "other", 1),
        (get(8080), "other", 1),
        (exec("pg_isready"), "istio-proxy", 1),
        (get(15020), "istio-proxy", 0),
        (get(7311), "other", 0),
        (exec("wget 127.0.0.1:7311/readyz"), "other", 0),
    ];
    for (readiness, neighbour, code) in cases {
        let (mut fleet, mut pod) = (Fleet::with_shop(), pod("shop-1"));
        let app = json!({"name": "app", "livenessProbe": get(7311), "readinessProbe": readiness});
        pod["spec"]["containers"] = json!([app, {"name": neighbour, "readinessProbe": get(1)}]);
        let sidecar = fleet.start_as(pod, &mut serve(""));
        let ran = fleet.run("drain 1h --force shop-1");
        assert_eq!(ran.code, code, "{readiness}: {}", ran.err);
        assert_eq!(ran.err.contains("app has no readinessProbe that asks the sidecar"), code == 1);
        assert_eq!(sidecar.status()["drain"].is_null(), code == 1);
        fleet.run("pause 1h shop-1").ok();
    }
}

#[test]
fn status_gives_the_limits_and_holds_of_each_container() {
    let mut fleet = Fleet::with_shop();
    let sidecar = fleet.start("shop-1", "--enforce-after 1h --hold-when busy");
    let settings = "enforce-after=1h hold-when=busy max-hold=10m";
    assert_eq!(column(&fleet.run("status shop-1 -o wide").ok(), "SETTINGS"), [settings]);
    assert_has(&sidecar.run("status").ok(), &format!("settings: {settings}"));
    assert_eq!(sidecar.status()["settings"]["hold-when"], "busy");
}

#[test]
fn kubectls_own_flags_its_path_and_a_login_prompt_work_as_they_do_there() {
    let mut fleet = Fleet::with_shop();
    let _sidecar = fleet.start("shop-1", "");
    let script = "#!/bin/sh\n[ -e \"$CLUSTER/login\" ] || { printf 'Enter the code AB-12: ' >&2; read -r _; }\n\
                  touch \"$CLUSTER/login\"; exec kubectl \"$@\"";
    fleet.write("script", script);
    run(Command::new("install").args([fleet.path("script"), fleet.path("other")])).ok();
    let mut status = fleet.command("status shop-1 --as bob --as-group a --as-group b");
    status.env("KUBECTL_PATH", fleet.path("other"));
    let mut status =
        Running::start(status.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()));
    let mut prompt = [0; 22];
    status.0.stderr.as_mut().unwrap().read_exact(&mut prompt).unwrap();
    assert_eq!(&prompt, b"Enter the code AB-12: ");
    writeln!(status.0.stdin.as_mut().unwrap()).unwrap();
    assert!(status.0.wait().unwrap().success());
    for call in ["get", "proxy", "exec"] {
        let calls = fleet.calls();
        let call = calls.lines().find(|it| it.contains(&format!(" {call} "))).unwrap();
        assert_has(call, "--as=bob --as-group=a --as-group=b ");
    }
}

#[test]
fn kubectls_log_is_shown_with_v_and_is_not_taken_for_a_pods_words() {
    let mut fleet = Fleet::with_shop();
    let _sidecar = fleet.start("shop-1", "");
    fleet.write("every-exec", "trap 'echo I0102 closed >&2' EXIT");
    assert_eq!(fleet.run("status shop-1").err, "");
    assert_eq!(fleet.run("status shop-1 -v 6").err, "I0102 closed\n");
    assert_eq!(fleet.calls().matches("--v=6 ").count(), 3);
    assert_has(&fleet.run("status shop-1 -v=6 --container other").out, "other");
}

#[test]
fn json_escapes_what_a_terminal_would_act_on() {
    let mut fleet = Fleet::with_shop();
    let (_sidecar, mut skipped) = (fleet.start("shop-1", ""), pod_without_sidecar("shop-2"));
    skipped["metadata"]["annotations"]["readylatch/skipped"] = "a\u{9b}\u{202e}".into();
    fleet.add(skipped);
    assert_has(&fleet.run("status -n prod --json").ok(), r#""error":"a\u009b\u202e""#);
}

#[test]
fn the_guard_of_a_drain_asks_workloads_side_by_side_and_names_only_a_few() {
    let mut fleet = Fleet::with_shop();
    let drained = Vec::from_iter((0..8).map(|n| format!("app{n}-1")));
    (0..8).for_each(|n| {
        (1..=2).for_each(|pod_number| fleet.add(pod(&format!("app{n}-{pod_number}"))))
    });
    fs::create_dir(fleet.path("running")).unwrap();
    // No call ends before all eight are running.
    let script = r#"touch "running/$pod"; until all=(running/*); ((${#all[@]} == 8)); do sleep 0.05; done
        touch "$pod.met"; exit 1"#;
    fleet.write("every-exec", script);
    let ran = fleet.run(&format!("drain 1h {}", drained.join(" ")));
    assert_has(&ran.err, "deployment/app4 in prod and 3 more; add --force");
    assert!(fleet.path("app0-2.met").exists());
}
