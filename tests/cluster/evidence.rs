//! What is left to read after a restart.

use serde_json::json;

use crate::{
    manifest::{jvm, pod, shell, with},
    namespace::{Namespace, Pod},
    support::assert_has,
    twins::{READY, READY_AGAIN, Twins},
};

fn last_words(pod: &Pod) -> String {
    pod.app()["lastState"]["terminated"]["message"].as_str().unwrap_or_default().into()
}

#[test]
fn a_deadlocked_jvm_is_not_held_and_leaves_its_vitals_and_a_thread_dump() {
    let namespace = Namespace::unique();
    let own_hook =
        json!({"preStop": {"exec": {"command": shell("echo drained >>/dev/termination-log")}}});
    let mut shop = with(jvm("shop"), json!({"lifecycle": own_hook}));
    shop["spec"]["terminationGracePeriodSeconds"] = 60.into();
    let flags = r#"--hold-when busy --on-kill ["jcmd","1","Thread.print"]"#;
    let twins = Twins::start(&namespace, flags, shop);
    twins.reach(READY);
    twins.run("wget -qO- http://127.0.0.1:8080/deadlock");
    twins.reach(READY_AGAIN);

    // The twin's probe allows three failures too, so no time was lost.
    let log = twins.ours.log();
    assert!(
        log.contains("restarted: liveness failed 3 times in a row") && !log.contains("held"),
        "{log}"
    );
    assert_has(
        &twins.ours.describe(),
        "timed out before it answered (limit 3s); the app used no CPU in the last",
    );
    assert_eq!(last_words(&twins.native), "drained\n");
    assert!(last_words(&twins.ours).ends_with("\ndrained\n"));
    for part in ["generation 1, at 2", "Found one Java-level deadlock", "Shop.lockBoth"] {
        assert_has(&twins.ours.readylatch("dump"), part);
    }
}

#[test]
fn failures_short_of_the_threshold_are_not_blamed_for_a_crash_and_a_fallback_to_logs_stays() {
    let namespace = Namespace::unique();
    let script = "echo ok >/tmp/live; httpd -p 8080 -h /tmp; echo 'the log'; \
                  until [ -e /tmp/crash ]; do sleep 1; done; exit 1";
    let start = |name, policy| {
        let mut app = with(
            pod(name, 0),
            json!({"command": shell(script), "terminationMessagePolicy": policy, "readinessProbe": null}),
        );
        app["spec"]["containers"][0]["livenessProbe"]["failureThreshold"] = 100.into();
        Twins::start(&namespace, "", app)
    };
    let (plain, fallback) = (start("plain", "File"), start("fallback", "FallbackToLogsOnError"));
    for twins in [&plain, &fallback] {
        twins.ours.latches();
        twins.run("rm /tmp/live");
        namespace.until("liveness fails", || twins.ours.gate()["phase"] == "failing");
    }
    for (twins, words) in [(&plain, ""), (&fallback, "the log\n")] {
        twins.end_with("touch /tmp/crash");
        twins.reach(READY_AGAIN);
        twins.each(|pod| assert_eq!(last_words(pod), words));
    }
    assert_has(&plain.ours.log(), "restarted: the sidecar did not see why");
}
