//! A namespace's label does no harm. The chart has its defaults, and each story has a twin without us.

use serde_json::{Value, json};

use crate::{
    manifest::{
        app_of, container, deployment, exec, has_sidecar, pod, push, shell, sidecar_of, with,
        with_data,
    },
    release::{Release, admitted},
    support::assert_has,
};

/// Its liveness passes only once a member has joined, for which it has to be in its Service.
fn seed() -> Value {
    let mut liveness = exec(json!(["test", "-e", "/tmp/joined"]));
    liveness["failureThreshold"] = 60.into();
    with(pod("seed", 0), json!({"livenessProbe": liveness, "readinessProbe": null}))
}

/// The exporter hangs in its first run.
fn with_an_exporter() -> Value {
    let (mut pod, mut exporter) = (with_data(pod("web", 0)), container("exporter", &[]));
    exporter["command"] = shell("mkdir /data/once || touch /tmp/up; exec sleep 1d");
    exporter["livenessProbe"] = exec(json!(["test", "-e", "/tmp/up"]));
    exporter["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    push(&mut pod["spec"]["containers"], exporter);
    pod
}

#[test]
#[ignore = "needs the throwaway node"]
fn liveness_alone_a_mistyped_setting_an_autoscaler_and_a_load_balancer_cost_a_pod_nothing() {
    let release = Release::prepare("helm");
    let (twins, shop) = (&release.own.another(), &release.shop);
    shop.kubectl(&format!(
        "annotate namespace {} readylatch/maxhold=5m readylatch/hold-when=peer",
        shop.name
    ));
    let object = |api_version, kind, spec| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "web"}, "spec": spec});
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "scaled"});
    shop.apply(object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        json!({"scaleTargetRef": target, "maxReplicas": 1}),
    ));
    shop.apply(object(
        "v1",
        "Service",
        json!({"selector": {"app": "public"}, "ports": [{"port": 8080}]}),
    ));
    let backend = json!({"service": {"name": "web", "port": {"number": 8080}}});
    shop.apply(object(
        "networking.k8s.io/v1",
        "Ingress",
        json!({"ingressClassName": "gce", "defaultBackend": backend}),
    ));
    release.install("");
    release.injects();

    for side in [twins, shop] {
        side.apply(deployment(seed()));
        side.apply(deployment(with_an_exporter()));
    }
    for side in [twins, shop] {
        let [seed, web] = ["seed", "web"].map(|name| side.replicas(name).remove(0));
        seed.shell("touch /tmp/joined");
        side.until("the exporter has had its restart, and the pod is Ready", || {
            let exporter = web.container("exporter");
            exporter["restartCount"] == 1 && exporter["ready"] == true
        });
        assert_eq!((has_sidecar(&seed.object()), seed.restarts()), (false, 0));
        assert_eq!((has_sidecar(&web.object()), web.restarts()), (side.name == shop.name, 0));
    }
    let status = shop.readylatch("status").out;
    println!("{status}");
    for words in [
        "no_readiness: app has only a liveness probe",
        "note: exporter has only a liveness probe",
        "the nearest is `max-hold`",
        "readylatch/hold-when: ",
    ] {
        assert_has(&status, words);
    }

    assert!(!status.contains("old settings"), "{status}");
    shop.kubectl(&format!(
        "annotate namespace {} readylatch/maxhold- readylatch/hold-when-",
        shop.name
    ));
    shop.until("no setting is ignored", || {
        !admitted(shop, &pod("a", 0)).to_string().contains("maxhold")
    });
    shop.apply(deployment(pod("old", 0)));
    shop.replicas("old");
    assert!(!shop.readylatch("status deploy/old").ok().contains("old settings"));
    shop.kubectl(&format!("annotate namespace {} readylatch/max-hold=5m", shop.name));
    release.install("--set defaults.enforce-after=1h");
    assert_has(
        &shop.readylatch("status deploy/old").ok(),
        "has old settings, until it is replaced: enforce-after, max-hold",
    );

    let mut public = admitted(shop, &pod("public", 0));
    assert!(has_sidecar(&public));
    assert_eq!(app_of(&mut public)["readinessProbe"]["httpGet"]["path"], "/ready");
    shop.apply(deployment(with(
        pod("scaled", 0),
        json!({"resources": {"requests": {"cpu": "60m"}}}),
    )));
    let mut scaled = shop.replicas("scaled").remove(0).object();
    assert_eq!(sidecar_of(&mut scaled)["resources"]["requests"]["cpu"], "3m");
}
