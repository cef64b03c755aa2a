//! Exec probes that a resident runs, beside twins whose kubelet runs them.

use serde_json::{Value, json};

use crate::{
    manifest::{exec, injected, pod, postgres, shell, with, workload},
    namespace::Namespace,
    support::assert_has,
    twins::{READY, READY_AGAIN, Twins},
};

const RESIDENT: &str = "--exec-probes resident";

/// A shell that is healthy until /tmp/break appears.
fn worker(name: &str, script: &str, shares_processes: bool) -> Value {
    let is_whole = exec(shell("! ls /tmp/break"));
    let fields =
        json!({"command": shell(script), "readinessProbe": is_whole, "livenessProbe": is_whole});
    let mut worker = with(pod(name, 0), fields);
    worker["spec"]["shareProcessNamespace"] = shares_processes.into();
    worker
}

#[test]
fn postgresql_as_pid_1_sees_nothing_of_the_resident_or_of_a_probe_that_times_out() {
    let namespace = Namespace::unique();
    let mut startup = exec(json!(["pg_isready"]));
    startup["failureThreshold"] = 100.into();
    let probes = json!({
        "startupProbe": startup, "livenessProbe": exec(json!(["pg_isready"])),
        "readinessProbe": exec(shell("psql -c 'select count(*) from t' || exit 1")),
    });
    let twins =
        Twins::start(&namespace, RESIDENT, with(postgres("postgres", "exec postgres"), probes));
    twins.reach(READY);
    twins.lock_a_table_until_ours_is_unready();
    assert_has(&twins.ours.log(), "`sh` timed out after 3s");
}

#[test]
fn a_command_sees_the_same_user_environment_folder_and_limits_as_in_the_twin() {
    let namespace = Namespace::unique();
    let script = "(id; pwd; ulimit -a; umask; cat /proc/self/oom_score_adj; echo \"$@\"; \
        grep -E '^(Cap|Seccomp|NoNewPrivs|SigIgn|SigBlk)' /proc/self/status; \
        env | grep -v ^HOSTNAME | sort) >/tmp/new && mv /tmp/new /tmp/seen";
    let words =
        ["sh", "-c", script, "sh", "$(PLAIN)", "$(NESTED)", "<$(FROM)>", "$(NONE)", "$$(PLAIN)"];
    let fields = json!({
        "workingDir": "/bin",
        "env": [
            {"name": "PLAIN", "value": "a"}, {"name": "NESTED", "value": "$(PLAIN)b"},
            {"name": "FROM", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        ],
        "readinessProbe": exec(json!(words)),
        "livenessProbe": exec(json!(["no-such-program"])),
    });
    let twins =
        Twins::start(&namespace, RESIDENT, with(worker("same", "sleep 1d; :", false), fields));
    twins.reach(READY);
    // glibc's posix_spawn ignores the two signals that it keeps for itself, which are 32 and 33.
    let [native, ours] = [&twins.native, &twins.ours]
        .map(|pod| pod.shell("sed '/^SigIgn/s/180000000$/000000000/' /tmp/seen"));
    assert_eq!(native, ours);
    assert_has(&ours, "a $(PLAIN)b <> $(NONE) $(PLAIN)\n");
    // A missing command is no result.
    twins.stay(READY, 10);
}

#[test]
fn a_dead_worker_is_not_found_by_pgrep_with_or_without_shared_processes() {
    let namespace = Namespace::unique();
    let both = [("own", false), ("shared", true)].map(|(name, shares_processes)| {
        let script = "sh -c 'sleep 1d; :' $NAME & echo $! >/tmp/pid; sleep 1d & wait";
        let fields = json!({
            "env": [{"name": "NAME", "value": "my-worker"}],
            "livenessProbe": exec(json!(["pgrep", "-f", "my-worker"])),
        });
        Twins::start(&namespace, RESIDENT, with(worker(name, script, shares_processes), fields))
    });
    for twins in &both {
        twins.reach(READY);
        twins.run("kill $(cat /tmp/pid)");
    }
    for twins in &both {
        twins.reach(READY_AGAIN);
        twins.ours.resident();
        assert_has(&twins.ours.describe(), "`pgrep` exited with code 1");
    }
}

#[test]
fn a_job_whose_shell_waits_for_its_children_completes() {
    let namespace = Namespace::unique();
    for (name, shares_processes) in [("own", false), ("shared", true)] {
        let mut job =
            worker(name, "(until [ -e /tmp/seen ]; do sleep 1; done) & wait", shares_processes);
        job["spec"]["restartPolicy"] = "Never".into();
        let job = with(job, json!({"readinessProbe": exec(json!(["touch", "/tmp/seen"]))}));
        namespace.apply(injected(RESIDENT, workload("batch/v1", "Job", job)));
    }
    namespace.kubectl("wait jobs --all --for condition=Complete --timeout 240s");
}

#[test]
fn a_throttled_app_lives_while_it_is_healthy_and_is_restarted_once_it_is_not() {
    let namespace = Namespace::unique();
    let script = "for i in 1 2 3 4 5 6 7 8; do while :; do :; done & done; wait";
    let mut probe = exec(shell("! ls /tmp/break"));
    (probe["periodSeconds"], probe["timeoutSeconds"]) = (5.into(), 5.into());
    let fields = json!({"resources": {"limits": {"cpu": "100m"}}, "readinessProbe": probe, "livenessProbe": probe});
    let twins =
        Twins::start(&namespace, RESIDENT, with(worker("throttled", script, false), fields));
    twins.reach(READY);
    twins.stay(READY, 20);
    twins.run("touch /tmp/break");
    twins.reach(READY_AGAIN);
}

#[test]
fn a_killed_resident_costs_a_restart_only_at_max_hold() {
    let namespace = Namespace::unique();
    let twins = Twins::start(
        &namespace,
        &format!("{RESIDENT} --max-hold 30s"),
        worker("killed", "sleep 1d; :", false),
    );
    twins.reach(READY);
    twins.ours.shell(&format!("kill -KILL {}", twins.ours.resident()));
    namespace.until("it is held", || twins.ours.gate()["hold"]["name"] == "resident_lost");
    twins.stay(READY, 10);
    twins.ours.becomes_ready_after(1);
    assert_has(&twins.ours.describe(), "the hold ran out after 30s");
    assert_eq!(
        (twins.native.restarts(), twins.ours.gate()["resident_connected"].take()),
        (0, json!(true))
    );
}

#[test]
fn the_resident_joins_a_restarted_sidecar_and_passes_the_vitals_again() {
    let namespace = Namespace::unique();
    let app = worker("rejoins", "sleep 1d; :", true);
    let twins = Twins::start(&namespace, RESIDENT, app);
    twins.reach(READY);
    let resident = twins.ours.resident();
    twins.ours.kill_sidecar(1);
    namespace.until("the sidecar is back", || {
        let sidecar = twins.ours.container("readylatch");
        sidecar["restartCount"] == 1 && sidecar["ready"] == true
    });
    namespace.until("it has the vitals", || twins.ours.gate()["vitals"].is_object());
    twins.reach(READY);
    assert_eq!(twins.ours.resident(), resident);
    twins.run("touch /tmp/break");
    twins.reach(READY_AGAIN);
    assert_has(&twins.ours.describe(), "`sh` exited with code 1: /tmp/break");
}
