//! What happens to the app when the sidecar is down.

use serde_json::json;

use crate::{
    manifest::{SLOW_BOOT, container, injected, pod, push, shell, sidecar_of, with, with_data},
    namespace::{Namespace, Pod},
    support::assert_has,
    twins::{READY, Twins},
};

fn sidecar_comes_back(namespace: &Namespace, pod: &Pod, restarts: u64) {
    namespace.until("the sidecar is back", || {
        let sidecar = pod.container("readylatch");
        sidecar["restartCount"] == restarts && sidecar["ready"] == true
    });
}

#[test]
fn a_killed_sidecar_comes_back_latched_and_the_app_is_not_restarted() {
    let namespace = Namespace::unique();
    let ours = namespace.start(injected("", pod("ours", 0)));
    ours.becomes_ready_after(0);
    // So that only the saved gate can say "latched".
    ours.shell("touch /tmp/busy");
    ours.kill_sidecar(1);
    sidecar_comes_back(&namespace, &ours, 1);
    let gate = ours.gate();
    assert_eq!((&gate["latched"], &gate["generation"]), (&json!(true), &json!(1)));
    ours.shell("rm /tmp/busy");
    ours.becomes_ready_after(0);
}

#[test]
fn a_sidecar_that_cannot_start_says_why_in_its_status() {
    let namespace = Namespace::unique();
    let mut broken = injected("", pod("ours", 0));
    push(&mut sidecar_of(&mut broken)["args"], "--ready=tcp://nowhere".into());
    let ours = namespace.start(broken);
    let message = || ours.container("readylatch")["lastState"]["terminated"]["message"].take();
    namespace.until("it has exited", || {
        message()
            .as_str()
            .is_some_and(|it| it.starts_with("readylatch: ") && it.contains("--ready"))
    });
}

#[test]
fn a_frozen_sidecar_recovers_before_an_app_with_the_default_budget_is_restarted() {
    let namespace = Namespace::unique();
    let liveness = json!({"livenessProbe": {"httpGet": {"port": 8080}}});
    let ours = namespace.start(injected("", with(pod("ours", 0), liveness)));
    ours.becomes_ready_after(0);
    ours.signal_sidecar("STOP");
    namespace.until("it is replaced", || ours.log().contains("the serving process is frozen"));
    ours.goes_on_passing_liveness(1);
}

#[test]
fn a_pod_with_a_frozen_sidecar_is_deleted_long_before_its_grace_period_ends() {
    let namespace = Namespace::unique();
    let script = "trap exit TERM; test-app & wait";
    let mut patient = with(pod("ours", 0), json!({"command": shell(script)}));
    patient["spec"]["terminationGracePeriodSeconds"] = 3600.into();
    let ours = namespace.start(injected("", patient));
    ours.becomes_ready_after(0);
    ours.shell(&format!("kill -STOP {}", ours.sidecar_processes()[1]));
    namespace.kubectl("delete pod ours --timeout 120s");
}

#[test]
fn with_the_sidecar_in_back_off_an_exec_probed_app_lives_and_its_reset_is_not_lost() {
    let namespace = Namespace::unique();
    // With another container running, the kubelet restarts the app without waiting for us.
    let mut both = pod("ours", 2 * SLOW_BOOT);
    push(&mut both["spec"]["containers"], container("other", &["sleep", "1d"]));
    let ours = namespace.start(injected("--style exec", both));
    ours.becomes_ready_after(0);
    // The 10 s between the second kill and the third are more than the app's liveness allows.
    // The fourth leaves 40 s for the rest.
    ours.kill_sidecar(4);
    assert_eq!(ours.restarts(), 0);

    ours.exec("other", &["sh", "-c", "kill -KILL $(pidof test-app)"]).ok();
    namespace.until("the hook leaves its marker", || {
        !ours.exec("app", &["ls", "/readylatch/markers"]).out.is_empty()
    });
    assert!(ours.container("readylatch")["state"]["running"].is_null());
    sidecar_comes_back(&namespace, &ours, 4);
    assert_eq!(ours.gate()["generation"], 2);
    ours.becomes_ready_after(1);
    assert!(!ours.events().contains("FailedPostStartHook"));
}

#[test]
fn a_healthy_app_rides_out_five_kills_of_the_sidecar_and_a_hung_one_is_restarted_meanwhile() {
    let namespace = Namespace::unique();
    // Every boot but the first is slow, and so needs the standby of a resident that never joins.
    let script = "mkdir /data/once || export BOOT=15; exec test-app";
    let app = with_data(with(pod("kills", 0), json!({"command": shell(script)})));
    let twins = Twins::start(&namespace, "", app);
    twins.reach(READY);
    twins.ours.kill_sidecar(4);
    sidecar_comes_back(&namespace, &twins.ours, 4);
    namespace.until("the vitals are back", || twins.ours.gate()["vitals"].is_object());
    // After this one, the kubelet leaves the sidecar down for 80 s.
    twins.ours.signal_sidecar("KILL");
    twins.stay(READY, 10);

    twins.run("kill -STOP $(pidof test-app)");
    twins.native.is_restarted();
    twins.ours.is_restarted();
    assert!(twins.ours.container("readylatch")["state"]["running"].is_null());
    twins.ours.becomes_ready_after(1);
    sidecar_comes_back(&namespace, &twins.ours, 5);
    assert_has(&twins.ours.readylatch("status"), "liveness failed 3 times in a row: ");
}

#[test]
fn with_no_standby_a_sidecar_in_back_off_costs_a_restart_and_status_says_why() {
    let namespace = Namespace::unique();
    let ours = namespace.start(injected("--standby false", pod("ours", 0)));
    ours.becomes_ready_after(0);
    // Only from a liveness probe does the sidecar learn that the kubelet needs its port.
    ours.goes_on_passing_liveness(2);
    ours.kill_sidecar(3);
    sidecar_comes_back(&namespace, &ours, 3);
    namespace.until("status blames the outage", || {
        ours.readylatch("status").contains("the sidecar was down, and an http or grpc probe fails")
    });
}
