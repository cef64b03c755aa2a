//! Stories in which the default settings once left a pod worse off than its twin.

use serde_json::{Value, json};

use crate::{
    manifest::{
        app_of, container, exec, injected, pod, postgres, probe, push, shell, with, with_data,
        workload,
    },
    namespace::Namespace,
    support::{assert_has, sleep_ms},
    twins::{READY, READY_AGAIN, Twins},
};

#[test]
fn a_dead_release_with_only_a_liveness_probe_stalls_its_rollout() {
    let namespace = Namespace::unique();
    let release = |script: &str, min_ready_seconds: u32| {
        for name in ["native", "ours"] {
            let fields = json!({"command": shell(script), "readinessProbe": null});
            let mut deployment = workload("apps/v1", "Deployment", with(pod(name, 0), fields));
            deployment["spec"]["minReadySeconds"] = min_ready_seconds.into();
            deployment["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": 0}});
            namespace.apply(if name == "ours" { injected("", deployment) } else { deployment });
        }
    };
    release("exec test-app", 0);
    namespace.kubectl("rollout status deployment --timeout 240s");
    let good = namespace.pod_names();

    // The twin stays Ready through its first three or four runs, which take 6 s each on an idle node.
    release("exec sleep 1d", 60);
    let dead = |name: &str| {
        let mut names = namespace.pod_names().into_iter();
        names.find(|it| it.starts_with(name) && !good.contains(it)).map(|it| namespace.pod(&it))
    };
    namespace.until("both have a new pod", || dead("native").and(dead("ours")).is_some());
    sleep_ms(70_000);
    namespace.until("the twin crash-loops", || dead("native").unwrap().restarts() >= 3);
    for name in ["native", "ours"] {
        let status = namespace.get(&format!("deployment/{name}"))["status"].take();
        assert_eq!((&status["replicas"], &status["availableReplicas"]), (&json!(2), &json!(1)));
    }
    good.iter().for_each(|name| namespace.pod(name).becomes_ready_after(0));
    let ours = dead("ours").unwrap();
    assert_eq!((ours.app()["ready"].take(), ours.restarts()), (json!(false), 0));
    assert_has(&ours.readylatch("status"), "times in a row, which is its threshold");
}

#[test]
fn with_a_limit_on_idleness_a_boot_that_hangs_once_recovers_while_boots_that_work_or_wait_for_a_database_live()
 {
    const LIMIT: &str = "--enforce-if-idle 30s";
    let namespace = Namespace::unique();
    let is_up = json!({"readinessProbe": probe(json!({"tcpSocket": {"port": 5432}}))});
    let database = namespace.start(with(postgres("database", "exec postgres"), is_up));
    database.becomes_ready_after(0);
    let host = database.object()["status"]["podIP"].take();
    let start = |name, work: &str| {
        let fields = json!({
            "image": "readylatch-test-postgres:1",
            "command": shell(&format!("{work} & echo $! >/tmp/pid; wait; exec test-app")),
            "env": [{"name": "PGHOST", "value": host}],
            "resources": {"limits": {"cpu": "50m"}},
        });
        namespace.start(injected(LIMIT, with(pod(name, 0), fields)))
    };
    let patient = [
        start("migration", "psql -c 'select pg_sleep(1000)'"),
        start("silent", "while :; do :; done"),
    ];
    let script = "if mkdir /data/once; then exec sleep 1d; fi; exec test-app";
    let hangs_once = with_data(with(pod("hangs", 0), json!({"command": shell(script)})));
    let twins = Twins::start(&namespace, LIMIT, hangs_once);
    twins.reach(READY_AGAIN);
    let ended = &twins.ours.app()["lastState"]["terminated"];
    println!("the idle boot ran from {} to {}", ended["startedAt"], ended["finishedAt"]);
    assert_has(ended["message"].as_str().unwrap(), "the boot has been idle for over 30s");
    sleep_ms(10_000);
    for pod in patient {
        pod.shell("kill $(cat /tmp/pid)");
        pod.becomes_ready_after(0);
    }
}

#[test]
fn a_boot_that_sleeps_or_polls_for_150_seconds_is_not_killed() {
    let namespace = Namespace::unique();
    let polls = "for n in $(seq 30); do nc -z 127.0.0.1 5432; sleep 5; done";
    let both = [("sleeps", "sleep 150"), ("polls", polls)].map(|(name, wait)| {
        let fields = json!({"command": shell(&format!("{wait}; exec test-app"))});
        Twins::start(&namespace, "", with(pod(name, 0), fields))
    });
    for twins in both {
        twins.ours.becomes_ready_after(0);
        assert!(twins.native.restarts() > 0);
    }
}

#[test]
fn a_shutdown_script_that_waits_for_every_process_gets_to_flush() {
    let namespace = Namespace::unique();
    let stop = "kill -TERM -1; while kill -0 -1; do sleep 0.2; done; exit 7";
    let script = format!("trap '{stop}' USR1; test-app & wait");
    let mut flushes = with(pod("flushes", 0), json!({"command": shell(&script)}));
    flushes["spec"]["shareProcessNamespace"] = false.into();
    let twins = Twins::start(&namespace, "", flushes);
    twins.reach(READY);
    twins.ours.resident();
    twins.end_with("kill -USR1 1");
    twins.reach(READY_AGAIN);
    twins.each(|pod| assert_eq!(pod.app()["lastState"]["terminated"]["exitCode"], 7));
}

#[test]
fn an_app_that_really_sleeps_gets_its_whole_time_on_the_second_try() {
    let namespace = Namespace::unique();
    let sleeps = json!({"command": shell("sleep 40; exec test-app")});
    let ours = namespace.start(injected("--enforce-if-idle 10s", with(pod("ours", 0), sleeps)));
    ours.becomes_ready_after(1);
}

#[test]
fn postgresql_as_pid_1_does_not_notice_a_killed_resident_or_a_killed_exec_probe() {
    let namespace = Namespace::unique();
    let probes = json!({
        "readinessProbe": {"exec": {"command": ["pg_isready"]}, "periodSeconds": 2, "timeoutSeconds": 20},
        "livenessProbe": probe(json!({"tcpSocket": {"port": 5432}, "initialDelaySeconds": 30})),
    });
    let twins = Twins::start(&namespace, "", with(postgres("postgres", "exec postgres"), probes));
    twins.reach(READY);
    twins.run("psql -c 'select pg_sleep(1000)' >/dev/null 2>&1 &");
    let resident = twins.ours.resident();
    assert_eq!(twins.ours.shell(&format!("grep PPid /proc/{resident}/status")), "PPid:\t0\n");
    twins.ours.shell(&format!("kill -KILL {resident}"));
    namespace.until("it is missed", || twins.ours.gate()["resident_connected"] == false);
    // The runtime does this to a probe that overruns its timeout.
    let probe = "/readylatch/readylatch probe ready --state-dir /readylatch --timeout 20s";
    let script = format!(r#"exec {probe} -- sh -c "kill -KILL $$; sleep 1; exit 3""#);
    assert_eq!(twins.ours.exec("app", &["sh", "-c", &script]).code, 137);
    twins.stay(READY, 10);
    twins.each(|pod| {
        let sleepers =
            "psql -Atc \"select count(*) from pg_stat_activity where wait_event = 'PgSleep'\"";
        assert_eq!(pod.shell(sleepers), "1\n");
    });
}

fn completes(namespace: &Namespace, name: &str, phase: &str) {
    namespace.until(&format!("{name} has ended"), || {
        namespace.pod(name).object()["status"]["phase"] == phase
    });
}

#[test]
fn a_pid_1_that_waits_for_all_its_children_completes() {
    let namespace = Namespace::unique();
    for (name, shares_processes) in [("own", false), ("shared", true)] {
        let script = "httpd -f -p 8080 & until [ -e /tmp/done ]; do sleep 1; done; kill $!";
        let fields = json!({
            "command": ["test-app", "batch", script],
            "readinessProbe": null, "livenessProbe": probe(json!({"tcpSocket": {"port": 8080}})),
        });
        let mut batch = with(pod(name, 0), fields);
        batch["spec"]["restartPolicy"] = "Never".into();
        batch["spec"]["shareProcessNamespace"] = shares_processes.into();
        let twins = Twins::start(&namespace, "", batch);
        twins.ours.resident();
        twins.end_with("touch /tmp/done");
        twins.each(|pod| completes(&namespace, &pod.name, "Succeeded"));
    }
}

#[test]
fn the_dump_of_a_pod_that_is_never_restarted_is_in_the_sidecars_log() {
    let namespace = Namespace::unique();
    let mut once = pod("once", 0);
    once["spec"]["restartPolicy"] = "Never".into();
    once["spec"]["terminationGracePeriodSeconds"] = 30.into();
    let ours = namespace.start(injected(r#"--on-kill ["seq","5000"]"#, once));
    ours.becomes_ready_after(0);
    ours.shell("touch /tmp/break");
    completes(&namespace, "once", "Failed");
    namespace.until("the sidecar has stopped", || ours.log().contains("stopped"));
    assert_eq!(ours.log().matches("dump: ").count(), 5_003);
}

#[test]
fn one_container_cannot_change_what_another_runs() {
    let namespace = Namespace::unique();
    let (mut both, mut other) = (pod("both", 0), container("other", &["sleep", "1d"]));
    other["livenessProbe"] = exec(json!(["true"]));
    push(&mut both["spec"]["containers"], other);
    app_of(&mut both)["env"] = Value::Null;
    let ours = namespace.start(injected("--containers app,other", both));
    ours.becomes_ready_after(0);
    for file in ["readylatch", "control.sock", "app.checks.json"] {
        let refused = ours.exec("other", &["rm", &format!("/readylatch/{file}")]);
        assert_has(&refused.err, "Read-only file system");
    }
    // The standby and its state still have a place.
    ours.kill_sidecar(2);
    sleep_ms(8000);
    ours.shell("touch /tmp/break");
    ours.becomes_ready_after(1);
    assert_eq!(ours.container("other")["restartCount"], 0);
}

#[test]
fn a_container_with_its_heartbeat_in_our_folder_cannot_change_what_another_runs() {
    let namespace = Namespace::unique();
    let beat = "until [ -e /tmp/hang ]; do touch /readylatch/next; mv /readylatch/next /readylatch/beat; sleep 1; done; sleep 1d";
    let mut both = pod("both", 0);
    push(&mut both["spec"]["containers"], container("worker", &["sh", "-c", beat]));
    both["metadata"]["annotations"] =
        json!({"readylatch/ready.worker": "file:///readylatch/beat?max-age=8s"});
    let ours = namespace.start(injected("", both));
    ours.becomes_ready_after(0);
    namespace.until("the worker is ready", || ours.container("worker")["ready"] == true);
    for attack in
        ["rm readylatch", "mv state old", "rm state/control.sock", "rm state/app.checks.json"]
    {
        let refused = ours.exec("worker", &["sh", "-c", &format!("cd /readylatch; {attack}")]).err;
        assert!(refused.contains("Read-only") || refused.contains("busy"), "{attack}: {refused}");
    }
    ours.exec("worker", &["touch", "/tmp/hang"]).ok();
    ours.shell("touch /tmp/break");
    ours.becomes_ready_after(1);
    assert_eq!(ours.gate()["generation"], 2);
    namespace.until("the worker is stale", || ours.container("worker")["ready"] == false);
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_seccomp_profile_that_allows_only_what_the_app_needs_does_not_stop_the_sidecar() {
    let namespace = Namespace::unique();
    let denied = json!({"names": ["epoll_create1", "eventfd2"], "action": "SCMP_ACT_ERRNO"});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [denied]});
    let folder = "/var/lib/kubelet/seccomp";
    std::fs::create_dir_all(folder).unwrap();
    std::fs::write(format!("{folder}/narrow.json"), profile.to_string()).unwrap();
    let fields = json!({
        "command": ["httpd", "-f", "-p", "8080"],
        "readinessProbe": null, "livenessProbe": probe(json!({"tcpSocket": {"port": 8080}})),
    });
    let mut narrow = with(pod("narrow", 0), fields);
    narrow["spec"]["securityContext"]["seccompProfile"] =
        json!({"type": "Localhost", "localhostProfile": "narrow.json"});
    let twins = Twins::start(&namespace, "", narrow);
    twins.reach(READY);
    twins.ours.goes_on_passing_liveness(2);
}
