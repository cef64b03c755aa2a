//! What happens to the app when the sidecar is down.

use serde_json::json;

use crate::{
    manifest::{SLOW_BOOT, container, get, injected, pod, push, with},
    namespace::{Namespace, Pod},
    support::assert_has,
};

fn sidecar_comes_back(namespace: &Namespace, pod: &Pod, restarts: u64) {
    namespace.until("the sidecar is back", || {
        let sidecar = pod.container("readylatch");
        sidecar["restartCount"] == restarts && sidecar["ready"] == true
    });
}

#[test]
fn a_killed_sidecar_comes_back_latched_and_the_app_is_not_restarted() {
    let namespace = Namespace::new();
    let mut liveness = get("/live");
    // Half the default budget. No HTTP probe of 6 s is sure to outlast a container's restart.
    liveness["periodSeconds"] = 5.into();
    let ours =
        namespace.start(injected("", with(pod("ours", 0), json!({"livenessProbe": liveness}))));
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
fn a_frozen_sidecar_is_replaced_before_an_app_with_the_default_budget_is() {
    let namespace = Namespace::new();
    let liveness = json!({"livenessProbe": {"httpGet": {"port": 8080}}});
    let ours = namespace.start(injected("", with(pod("ours", 0), liveness)));
    ours.becomes_ready_after(0);
    ours.signal_sidecar("STOP");
    sidecar_comes_back(&namespace, &ours, 1);
    ours.goes_on_passing_liveness(1);
}

#[test]
fn with_the_sidecar_in_back_off_an_exec_probed_app_lives_and_its_reset_is_not_lost() {
    let namespace = Namespace::new();
    // With another container running, the kubelet restarts the app without waiting for us.
    let mut both = pod("ours", 2 * SLOW_BOOT);
    push(&mut both["spec"]["containers"], container("other", &["sleep", "1d"]));
    let ours = namespace.start(injected("--style exec", both));
    ours.becomes_ready_after(0);
    // The 10 s between the second kill and the third are more than the app's liveness allows.
    ours.kill_sidecar(3);
    assert_eq!(ours.restarts(), 0);

    ours.exec("other", &["sh", "-c", "kill -KILL $(pidof test-app)"]).ok();
    namespace.until("the hook leaves its marker", || {
        !ours.exec("app", &["ls", "/readylatch/markers"]).out.is_empty()
    });
    assert!(ours.container("readylatch")["state"]["running"].is_null());
    sidecar_comes_back(&namespace, &ours, 3);
    assert_eq!(ours.gate()["generation"], 2);
    ours.becomes_ready_after(1);
    assert!(!ours.events().contains("FailedPostStartHook"));
}

/// The exception to the promise that the exec style avoids.
#[test]
fn with_the_sidecar_in_back_off_an_http_probed_app_is_restarted_and_status_says_why() {
    let namespace = Namespace::new();
    let ours = namespace.start(injected("", pod("ours", 0)));
    ours.becomes_ready_after(0);
    ours.kill_sidecar(2);
    sidecar_comes_back(&namespace, &ours, 2);
    namespace.until("the app runs again", || ours.gate()["generation"].as_u64() > Some(1));
    assert_has(&ours.readylatch("status"), "the sidecar was down, and an http or grpc probe fails");
}
