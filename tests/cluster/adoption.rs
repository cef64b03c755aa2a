//! What `inject` and `eject` write, in a live cluster.

use serde_json::{Value, json};

use crate::{
    manifest::{
        SLOW_BOOT, container, get, has_sidecar, injected, pod, probe, push, rewritten, with,
        workload,
    },
    namespace::Namespace,
    support::assert_has,
};

fn probed_by(handler: Value, pod: Value) -> Value {
    with(pod, json!({"readinessProbe": probe(handler.clone()), "livenessProbe": probe(handler)}))
}

#[test]
fn a_slow_app_with_any_kind_of_probe_boots_and_is_restarted_once_broken() {
    let namespace = Namespace::unique();
    let handlers = [
        ("tcp", json!({"tcpSocket": {"port": 8080}})),
        ("grpc", json!({"grpc": {"port": 9090}})),
        ("exec", json!({"exec": {"command": ["wget", "-qO-", "http://127.0.0.1:8080"]}})),
    ];
    let pods = handlers.map(|(name, handler)| {
        namespace.start(injected("", probed_by(handler, pod(name, SLOW_BOOT))))
    });
    for pod in &pods {
        pod.becomes_ready_after(0);
        pod.shell("touch /tmp/break");
    }
    pods.iter().for_each(|pod| pod.becomes_ready_after(1));
}

#[test]
fn inject_and_eject_roll_out_over_a_live_deployment_by_apply_and_by_patch() {
    let namespace = Namespace::unique();
    // A tcpSocket becomes an httpGet, and the API server refuses a probe with both.
    let tcp = probed_by(json!({"tcpSocket": {"port": 8080}}), pod("shop", 0));
    let original = workload("apps/v1", "Deployment", tcp);
    let rolled_out = || {
        namespace.kubectl("rollout status deployment/shop --timeout 240s");
        namespace.get("deployment/shop")["spec"]["template"].take()
    };
    // Created, not applied, so kubectl has no record of what to remove.
    namespace.pipe("create -f -", &original);
    let before = rolled_out();

    let patch = |command| {
        let patch = rewritten(command, &namespace.get("deployment/shop"))["spec"].take();
        namespace.pipe("patch deployment/shop --patch-file /dev/stdin", json!({"spec": patch}));
    };
    patch("inject --patch");
    assert!(has_sidecar(&rolled_out()));
    patch("eject --patch");
    assert_eq!(rolled_out(), before);

    let with_sidecar = rewritten("inject --patch", &original);
    namespace.apply(&with_sidecar);
    assert!(has_sidecar(&rolled_out()));
    namespace.apply(rewritten("eject", &with_sidecar));
    assert_eq!(rolled_out(), before);

    namespace.apply(injected("", original.clone()));
    assert!(has_sidecar(&rolled_out()));
    namespace.apply(rewritten("eject", &injected("", original)));
    assert_eq!(rolled_out(), before);
}

#[test]
fn an_injected_job_completes_however_short_it_is() {
    let namespace = Namespace::unique();
    for (name, script) in [("slow", "sleep 10"), ("instant", "true")] {
        let mut pod = with(pod(name, 0), json!({"command": ["sh", "-c", script]}));
        pod["spec"]["restartPolicy"] = "Never".into();
        let mut job = workload("batch/v1", "Job", pod);
        job["spec"]["backoffLimit"] = 0.into();
        namespace.apply(injected("", job));
    }
    namespace.kubectl("wait --for condition=Complete job/slow job/instant --timeout 240s");
}

#[test]
fn every_hook_of_the_apps_own_still_runs_and_each_container_has_its_own_gate() {
    let namespace = Namespace::unique();
    let hooked = |name: &str, command: &[&str], lifecycle: Value| {
        let mut container = container(name, command);
        (container["livenessProbe"], container["readinessProbe"]) = (get("/live"), get("/ready"));
        container["lifecycle"] = lifecycle;
        container
    };
    let listen = "echo 'HTTP/1.0 200 OK\n' | nc -l -p 8081 >/tmp/asked; exec sleep 1d";
    let mut all = pod("ours", 0);
    for other in [
        hooked("listener", &["sh", "-c", listen], json!({"postStart": {"sleep": {"seconds": 1}}})),
        hooked(
            "http",
            &["sleep", "1d"],
            json!({"postStart": {"httpGet": {"path": "/warm?$(HOME)", "port": 8081}}}),
        ),
        hooked(
            "exec",
            &["sleep", "1d"],
            json!({"postStart": {"exec": {"command": ["sh", "-c", "echo '$(HOME) $$' >/tmp/ran"]}}}),
        ),
    ] {
        push(&mut all["spec"]["containers"], other);
    }
    let ours = namespace.start(injected("", all));
    namespace.kubectl("wait --for condition=Ready pod/ours --timeout 240s");
    assert_eq!(ours.exec("exec", &["cat", "/tmp/ran"]).ok(), "$(HOME) $$\n");
    assert_has(&ours.exec("listener", &["cat", "/tmp/asked"]).ok(), "GET /warm?$(HOME) HTTP/1.1");
    assert_eq!(ours.readylatch("status").matches("(generation 1, ").count(), 4);
    assert_eq!(namespace.restarts(), 0);
}
