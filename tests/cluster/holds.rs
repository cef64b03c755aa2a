//! Failures that a restart would not mend, beside twins that are restarted for them.

use serde_json::json;

use crate::{
    database::Database,
    manifest::{exec, get, injected, jvm, pod, shell, web_replicas, with},
    namespace::{Namespace, Pod},
    support::{assert_has, sleep_ms},
    twins::{READY, Twins},
};

#[test]
fn three_replicas_ride_out_a_postgresql_outage_and_one_that_stays_broken_is_restarted() {
    let namespace = Namespace::unique();
    let database = Database::start(&namespace);
    let address = &database.address;
    namespace.apply(web_replicas("native", 3, address));
    let flags = format!("--depends-on tcp://{address}:5432");
    namespace.apply(injected(&flags, web_replicas("ours", 3, address)));
    let [native, ours] = ["native", "ours"].map(|name| namespace.replicas(name));
    let all_are_unready = || {
        let apps = Vec::from_iter(ours.iter().map(Pod::app));
        assert!(apps.iter().all(|app| app["restartCount"] == 0), "{apps:#?}");
        apps.iter().all(|app| app["ready"] == false)
    };

    // A dependency grants a hold only once it has been seen up.
    ours.iter().for_each(|pod| pod.goes_on_passing_liveness(2));
    database.go_down();
    namespace.until("ours are unready", all_are_unready);
    ours[0].shell("touch /tmp/break");
    namespace.until("each twin is restarted twice", || {
        assert!(all_are_unready());
        native.iter().all(|pod| pod.restarts() >= 2)
    });
    assert_has(&ours[1].readylatch("status"), "hold dependency_down, ");

    database.come_back();
    ours[0].becomes_ready_after(1);
    ours[1..].iter().for_each(|pod| pod.becomes_ready_after(0));
    assert_has(&ours[0].log(), "was held as dependency_down");
}

fn throttled_jvms<'a>(namespace: &'a Namespace, flags: &str, seconds_of_work: u32) -> Twins<'a> {
    let limited = with(jvm("shop"), json!({"resources": {"limits": {"cpu": "150m"}}}));
    let twins = Twins::start(namespace, flags, limited);
    twins.reach(READY);
    twins.run(&format!("wget -qO- http://127.0.0.1:8080/work/{seconds_of_work}"));
    twins
}

#[test]
fn an_overloaded_and_throttled_jvm_is_held_and_recovers() {
    let namespace = Namespace::unique();
    let twins = throttled_jvms(&namespace, "--hold-when busy", 30);
    namespace.until("ours is unready", || twins.ours.app()["ready"] == false);
    twins.native.is_restarted();
    twins.ours.becomes_ready_after(0);
    for part in ["because the app is busy", " of 0.15 CPU and was throttled "] {
        assert_has(&twins.ours.log(), part);
    }
}

#[test]
fn a_spin_loop_is_restarted_at_max_hold() {
    let namespace = Namespace::unique();
    let twins = throttled_jvms(&namespace, "--hold-when busy --max-hold 20s", 86_400);
    twins.each(|pod| pod.is_restarted());
    assert_has(&twins.ours.describe(), "the hold ran out after 20s; liveness check: GET");
    assert_has(&twins.ours.log(), "was held as busy");
}

#[test]
fn a_silent_boot_lives_past_its_budget_while_it_works_and_is_restarted_if_it_sleeps() {
    let namespace = Namespace::unique();
    let silent = |name, boot: &str| {
        let command = shell(&format!("until [ -e /tmp/go ]; do {boot}; done; exec test-app"));
        with(pod(name, 0), json!({"command": command, "startupProbe": get("/ready")}))
    };
    let flags = "--progress activity --stall-timeout 10s";
    let limited = with(silent("works", ":"), json!({"resources": {"limits": {"cpu": "100m"}}}));
    let works = Twins::start(&namespace, flags, limited);
    // An exec probe uses the app's CPU, which must not pass for work.
    let sleepers = ["http", "exec"].map(|style| {
        namespace.start(injected(&format!("{flags} --style {style}"), silent(style, "sleep 1d")))
    });
    for sleeper in &sleepers {
        sleeper.is_restarted();
        assert_has(&sleeper.describe(), "stalled for longer than 10s (next to no CPU or disk I/O)");
    }
    works.native.crash_loops();
    namespace.until("it has booted for four times the stall timeout", || {
        assert_eq!(works.ours.restarts(), 0);
        works.ours.gate()["phase_for_ms"].as_u64() > Some(40_000)
    });
    works.ours.shell("touch /tmp/go");
    works.ours.becomes_ready_after(0);
}

#[test]
fn a_workers_heartbeat_from_before_a_restart_does_not_set_the_latch() {
    let namespace = Namespace::unique();
    let script = "until [ -e /data/go ]; do sleep 1; done; rm /data/go; \
                  until [ -e /tmp/crash ]; do touch /data/beat; sleep 1; done";
    let is_fresh = exec(shell("find /data/beat -mmin -60 | grep ."));
    let fields = json!({
        "command": shell(script), "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "readinessProbe": is_fresh, "livenessProbe": null,
    });
    let mut worker = with(pod("worker", 0), fields);
    worker["spec"]["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    let beat = "file:///data/beat?max-age=1h";
    let twins = Twins::start(&namespace, &format!("--ready {beat} --live {beat}"), worker);
    twins.run("touch /data/go");
    twins.reach(READY);

    twins.end_with("touch /tmp/crash");
    twins.native.becomes_ready_after(1);
    twins.ours.is_restarted();
    namespace
        .until("it is found stale", || twins.ours.log().contains("before the container started"));
    sleep_ms(6000);
    let gate = twins.ours.gate();
    assert_eq!([&gate["generation"], &gate["latched"]], [&json!(2), &json!(false)]);
    assert_eq!(twins.ours.app()["ready"], false);
    twins.ours.shell("touch /data/go");
    twins.ours.becomes_ready_after(1);
}
