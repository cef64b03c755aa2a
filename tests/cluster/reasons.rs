//! The reason reaches the person on call, and exec probes get the latch too.

use serde_json::json;

use crate::{
    manifest::{app_of, injected, pod, probe, reporting_pod, with},
    namespace::Namespace,
    support::assert_has,
};

#[test]
fn the_apps_words_reach_events_log_and_status() {
    const WORDS: &str = "rebuilding index, 42%";
    let namespace = Namespace::unique();
    let start =
        |style| namespace.start(injected(&format!("--style {style}"), reporting_pod(style, 0, 42)));
    let [http, grpc, exec] = ["http", "grpc", "exec"].map(start);
    for pod in [&grpc, &exec] {
        pod.gets_event(WORDS);
    }
    http.gets_event("statuscode: 503");
    for pod in [&http, &grpc, &exec] {
        namespace.until("the words are logged", || pod.log().contains(WORDS));
        assert_has(&pod.readylatch("status"), WORDS);
    }
}

#[test]
fn redis_is_not_killed_while_it_loads_and_is_restarted_once_frozen() {
    // A real load of a real dump, slowed to 10 ms a key.
    let script = "cd /tmp
        redis-server --port 0 --unixsocket s --enable-debug-command yes &
        until redis-cli -s s debug populate 3000 key 200; do sleep 0.1; done
        redis-cli -s s shutdown save; wait
        exec redis-server --key-load-delay 10000 --loading-process-events-interval-bytes 1024";
    let ping = probe(json!({"exec": {"command": ["redis-cli", "-e", "ping"]}}));
    let fields =
        json!({"command": ["sh", "-c", script], "readinessProbe": ping, "livenessProbe": ping});
    let namespace = Namespace::unique();
    let native = namespace.start(with(pod("native", 0), fields.clone()));
    let mut ours = injected("", with(pod("ours", 0), fields));
    // A busy node may be slow to start the wrapper. The command keeps its own 3 s.
    app_of(&mut ours)["livenessProbe"]["timeoutSeconds"] = 15.into();
    let ours = namespace.start(ours);
    ours.becomes_ready_after(0);
    ours.gets_event("LOADING");
    native.is_restarted();
    ours.shell("kill -STOP $(pidof redis-server)");
    namespace.until("it is restarted", || ours.gate()["generation"] == 2);
    assert_has(
        &ours.readylatch("status"),
        "liveness failed 3 times in a row: `redis-cli` timed out after 3s",
    );
}
