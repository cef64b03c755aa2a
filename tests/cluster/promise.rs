//! Stories in which an injected pod must do as its twin does.

use serde_json::{Value, json};

use crate::{
    manifest::{
        app_of, exec, get, injected, pod, postgres, probe, push, reporting_pod, shell, with,
    },
    namespace::Namespace,
    support::{
        assert_has, in_project,
        process::{readylatch, run},
    },
    twins::{READY, READY_AGAIN, Twins, UNREADY},
};

#[test]
fn the_readmes_slow_app_boots_is_restarted_once_broken_and_boots_again() {
    let namespace = Namespace::unique();
    let mut inject = readylatch("inject");
    namespace.apply(run(inject.arg(in_project("deploy/kustomize/slow-app.yaml"))).ok());
    namespace.kubectl("rollout status deployment/slow-app --timeout 240s");
    let ours = namespace.pod(&namespace.pod_names()[0]);
    ours.becomes_ready_after(0);
    ours.shell("rm /tmp/healthz");
    ours.becomes_ready_after(1);
    assert_has(&ours.readylatch("status"), "answered 404");
}

#[test]
fn a_dead_worker_is_not_found_by_pgrep() {
    let namespace = Namespace::unique();
    let worker = json!({
        "command": shell("sh -c 'sleep 1d; :' $NAME & echo $! >/tmp/pid; exec sleep 1d"),
        // The pod shares its processes, and the sidecar is started with this word too.
        "env": [{"name": "NAME", "value": "serve"}],
        "readinessProbe": null,
        "livenessProbe": exec(json!(["pgrep", "-f", "serve"])),
    });
    let twins = Twins::start(&namespace, "", with(pod("worker", 0), worker));
    twins.ours.latches();
    twins.reach(READY);
    twins.run("kill $(cat /tmp/pid)");
    twins.reach(READY_AGAIN);
}

#[test]
fn postgresql_as_pid_1_sees_nothing_of_a_probe_that_times_out() {
    let namespace = Namespace::unique();
    let probes =
        json!({"readinessProbe": exec(shell("psql -c 'select count(*) from t' || exit 1"))});
    let twins = Twins::start(&namespace, "", with(postgres("postgres", "exec postgres"), probes));
    twins.reach(READY);
    twins.lock_a_table_until_ours_is_unready();
}

#[test]
fn a_daemon_that_a_probe_started_lives_on() {
    let namespace = Namespace::unique();
    let script = "if [ -e /tmp/pid ]; then kill -0 `cat /tmp/pid`; \
                  else sleep 1d >/dev/null 2>&1 & echo $! >/tmp/pid; fi";
    let probes = json!({"livenessProbe": exec(shell(script)), "readinessProbe": null});
    let twins = Twins::start(&namespace, "", with(pod("daemon", 0), probes));
    twins.ours.latches();
    twins.reach(READY);
    twins.stay(READY, 15);
    twins.run("kill -0 $(cat /tmp/pid)");
}

#[test]
fn a_hung_app_that_uses_up_its_cpu_limit_is_restarted_in_the_exec_style() {
    let namespace = Namespace::unique();
    let mut liveness = get("/live");
    (liveness["periodSeconds"], liveness["initialDelaySeconds"]) = (5.into(), 10.into());
    let throttled = json!({
        "command": shell("test-app & until [ -e /tmp/hang ]; do sleep 1; done; kill -STOP $!; \
                          for i in 1 2 3 4 5 6 7 8; do while :; do :; done & done; wait"),
        "resources": {"limits": {"cpu": "50m"}},
        "livenessProbe": liveness,
    });
    let twins = Twins::start(&namespace, "--style live=exec", with(pod("hung", 0), throttled));
    twins.reach(READY);
    twins.run("touch /tmp/hang");
    twins.reach(READY_AGAIN);
}

/// It has a startupProbe and no readinessProbe, and boots until it is told to go on.
fn held_in_its_boot() -> Value {
    let mut startup = get("/ready");
    startup["failureThreshold"] = 300.into();
    let command = shell("until [ -e /tmp/go ]; do sleep 1; done; exec test-app");
    with(
        pod("boot", 0),
        json!({"command": command, "startupProbe": startup, "readinessProbe": null}),
    )
}

#[test]
fn a_pause_does_not_make_a_booting_app_ready() {
    let namespace = Namespace::unique();
    let mut paused = held_in_its_boot();
    push(&mut app_of(&mut paused)["env"], json!({"name": "READYLATCH_PAUSE", "value": "1h"}));
    let twins = Twins::start(&namespace, "", paused);
    twins.stay(UNREADY, 10);
    assert_eq!(twins.ours.gate()["phase"], "paused");
    twins.run("touch /tmp/go");
    twins.reach(READY);
}

#[test]
fn a_killed_sidecar_does_not_make_a_booting_app_ready_in_the_exec_style() {
    let namespace = Namespace::unique();
    let twins = Twins::start(&namespace, "--style exec", held_in_its_boot());
    twins.ours.kill_sidecar(2);
    twins.stay(UNREADY, 10);
    twins.ours.gets_event("connection refused (the sidecar does not answer");
    twins.run("touch /tmp/go");
    twins.reach(READY);
}

#[test]
fn a_serving_process_that_is_killed_three_times_costs_no_traffic_and_no_restart() {
    let namespace = Namespace::unique();
    let twins = Twins::start(&namespace, "", pod("killed", 0));
    twins.reach(READY);
    for _ in 0..3 {
        twins.ours.shell(&format!("kill -KILL {}", twins.ours.sidecar_processes()[1]));
        twins.stay(READY, 4);
    }
    assert_eq!(twins.ours.log().matches("starting another").count(), 3);
    assert_eq!(namespace.restarts(), 0);
}

#[test]
fn an_app_that_wipes_the_shared_folder_still_restarts() {
    let namespace = Namespace::unique();
    let twins = Twins::start(&namespace, "", pod("wiped", 0));
    twins.reach(READY);
    twins.run("rm -rf /readylatch/*");
    namespace.until("all is put back", || {
        twins
            .ours
            .exec("app", &["/readylatch/readylatch", "status", "--state-dir", "/readylatch"])
            .code
            == 0
    });
    twins.run("touch /tmp/break");
    twins.reach(READY_AGAIN);
    assert_eq!(twins.ours.gate()["generation"], 2);
}

/// Here the two are meant to differ.
#[test]
fn a_boot_that_outlasts_its_startup_probe_lives_where_the_twin_is_killed() {
    let namespace = Namespace::unique();
    let mut startup = get("/ready");
    startup["failureThreshold"] = 5.into();
    let twins =
        Twins::start(&namespace, "", with(pod("slow", 40), json!({"startupProbe": startup})));
    twins.native.crash_loops();
    twins.ours.becomes_ready_after(0);
}

#[test]
fn a_startup_probe_that_moves_into_the_gate_keeps_its_initial_delay() {
    let namespace = Namespace::unique();
    let port_is_open = probe(json!({"tcpSocket": {"port": 8080}}));
    let mut startup = port_is_open.clone();
    startup["initialDelaySeconds"] = 25.into();
    let probes = json!({"startupProbe": startup, "readinessProbe": port_is_open});
    let delayed = with(reporting_pod("delayed", 15, 100), probes);
    let twins = Twins::start(&namespace, "--startup-deadline 10m", delayed);
    twins.reach(READY);
    twins.each(|pod| {
        let time = |text: &Value| humantime::parse_rfc3339(text.as_str().unwrap()).unwrap();
        let conditions = pod.object()["status"]["conditions"].take();
        let ready = conditions.as_array().unwrap().iter().find(|c| c["type"] == "Ready").unwrap();
        let started = time(&pod.app()["state"]["running"]["startedAt"]);
        let waited = time(&ready["lastTransitionTime"]).duration_since(started).unwrap();
        assert!(waited.as_secs() >= 25, "{}: {waited:?}", pod.name);
    });
}

/// The kubelet drops the output of a probe that it had to cut off, so our words in an event show
/// that we ended first.
#[test]
fn with_its_own_defaults_a_probe_ends_within_the_kubelets_default_second() {
    let namespace = Namespace::unique();
    let by_hand = |words: &str| {
        let command = format!("/readylatch/readylatch probe {words}");
        json!({"exec": {"command": Vec::from_iter(command.split(' '))}, "periodSeconds": 5, "failureThreshold": 1000})
    };
    // A pod for each probe, because the kubelet drops a pod's events after the first 25.
    let start = |name, probes| namespace.start(with(injected("", pod(name, 0)), probes));
    let hung_command = start(
        "command",
        json!({"readinessProbe": by_hand("ready --state-dir /readylatch -- sleep 60")}),
    );
    let hung_app = start(
        "app",
        json!({"livenessProbe": by_hand("live --state-dir /readylatch"), "readinessProbe": null}),
    );
    hung_app.becomes_ready_after(0);
    hung_app.latches();
    hung_app.shell("kill -STOP $(pidof test-app)");
    hung_command.gets_event("timed out after 700ms");
    hung_app.gets_event("the probe's own deadline");
    // The readiness check of the config sets the latch, whatever the command does.
    hung_command.latches();
}
