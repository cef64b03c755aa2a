//! The chart and its webhook, under a real API server.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, has_sidecar, injected, pod, sidecar_list, sidecar_of, with},
    operations::follow,
    release::{CONFIGURATION, Release, admitted, try_to_create},
    support::{assert_has, fleet::column, in_project},
};

fn labelled(value: &str) -> Value {
    let mut pod = pod("a", 0);
    pod["metadata"]["labels"]["readylatch/inject"] = value.into();
    pod
}

#[test]
#[ignore = "needs the throwaway node"]
fn one_install_and_one_label_protect_a_slow_app_which_runs_on_after_the_uninstall() {
    let release = Release::prepare("helm3");
    let (own, shop) = (&release.own, &release.shop);
    release.install("");
    release.injects();
    shop.apply_example("kustomize/slow-app");

    // Two replicas have started together.
    let ca = release.ca();
    assert_eq!(release.bundles(), [ca.clone(), ca]);
    let logs = own.kubectl("logs -l app.kubernetes.io/component=webhook");
    assert_eq!(
        ["made a new CA", "serving a certificate"].map(|it| logs.matches(it).count()),
        [1, 2],
        "{logs}"
    );
    let rights = [
        "patch secret/readylatch-ca",
        "get secret/other",
        "create secrets",
        "get pods",
        "list limitranges",
        "create mutatingwebhookconfigurations",
    ];
    assert_eq!(
        rights.map(|what| release.may("readylatch", what)),
        [true, false, false, false, true, false]
    );

    let unlabelled = own.another();
    let by_inject = admitted(&unlabelled, &injected("", admitted(&unlabelled, &pod("a", 0))));
    let by_webhook = admitted(shop, &pod("a", 0));
    assert_eq!(by_webhook["spec"], by_inject["spec"]);
    assert_eq!(
        admitted(shop, &by_webhook)["spec"],
        by_webhook["spec"],
        "a debug copy, or a restore"
    );
    assert!(has_sidecar(&admitted(&unlabelled, &labelled("true"))));
    assert!(
        !has_sidecar(&admitted(shop, &labelled("false")))
            && !has_sidecar(&admitted(own, &labelled("true")))
    );
    let in_kube_system = try_to_create(own, "-n kube-system -o json", &labelled("true")).ok();
    assert!(!in_kube_system.contains("/readylatch/readylatch"));
    let mut bad = pod("a", 0);
    bad["metadata"]["annotations"] = json!({"readylatch/max-hold": "soon"});
    assert_has(
        &admitted(shop, &bad)["metadata"]["annotations"]["readylatch/skipped"].to_string(),
        "bad_settings: ",
    );
    let mut huge = pod("a", 0);
    app_of(&mut huge)["args"] = json!(["x".repeat(1_100_000)]);
    assert!(!has_sidecar(&admitted(shop, &huge)));
    release.helm("test readylatch").ok();
    let lenient = release.another_shop();
    lenient.enforce_only_baseline();
    follow(&lenient, "GitOps", "");
    let wipe = [0, 1]
        .map(|n| json!({"op": "remove", "path": format!("/webhooks/{n}/clientConfig/caBundle")}));
    let ca = release.ca();
    for first in ["get secret/readylatch-ca", "delete secret/readylatch-ca"] {
        own.kubectl(first);
        own.kubectl(&format!("patch {CONFIGURATION} --type json -p {}", json!(wipe)));
        own.until("the caBundle is back", || release.bundles() == [ca.clone(), ca.clone()]);
    }
    release.install("");
    own.until("there is a new CA", || !["", &ca].contains(&release.ca().as_str()));
    release.injects();

    shop.kubectl("rollout status deployment/slow-app --timeout 240s");
    let slow = shop.pod(&shop.pod_names()[0]);
    slow.becomes_ready_after(0);
    own.kubectl("scale deployment/readylatch --replicas 0");
    own.until("the webhook is down", || release.replicas().is_empty());
    assert_eq!(admitted(shop, &pod("a", 0))["spec"], admitted(&unlabelled, &pod("a", 0))["spec"]);

    release.helm("uninstall readylatch").ok();
    let kinds = "all,secrets,serviceaccounts,pdb,roles,rolebindings,clusterroles,clusterrolebindings,mutatingwebhookconfigurations,crds";
    own.until("only the test's pod is left", || {
        let left = own.kubectl(&format!("get {kinds} -o name"));
        left.lines().filter(|it| it.contains("readylatch")).eq(["pod/readylatch-test"])
    });
    slow.goes_on_passing_liveness(2);
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_rolling_upgrade_and_a_renewal_of_the_ca_miss_no_pod() {
    let release = Release::prepare("helm");
    release.install("--set tls.caLifetime=90s");
    release.injects();
    let (first, is_over) = (release.ca(), AtomicBool::new(false));
    let shop = &release.shop;
    let batch = json!({"apiVersion": "v1", "kind": "List", "items": vec![pod("a", 0); 10]});
    thread::scope(|scope| {
        let stream = scope.spawn(|| {
            // The bound only ends the stream if the story fails.
            for batches in 0..1000 {
                if is_over.load(Relaxed) {
                    return batches;
                }
                let first_names = format!("-o jsonpath={{.spec.{}[0].name}}", sidecar_list());
                let names = try_to_create(shop, &first_names, &batch).ok();
                assert_eq!(names, "readylatch".repeat(10));
                crate::support::sleep_ms(200);
            }
            unreachable!()
        });
        release.install("--set tls.caLifetime=90s --set podAnnotations.second=yes");
        let names = || release.replicas();
        release.own.until("the old replicas have gone", || names().len() == 2);
        let (upgraded, before) = (names(), release.ca());
        release.own.until("the CA has been renewed, and the old one has expired", || {
            stream.is_finished() || !release.bundles().concat().contains(&before)
        });
        is_over.store(true, Relaxed);
        assert!(stream.join().unwrap() > 5);
        assert_ne!(release.ca(), first);
        assert_eq!((names(), release.own.restarts()), (upgraded, 0));
    });
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_limit_range_or_a_full_quota_refuses_the_sidecar_unless_the_webhook_may_read_them() {
    let release = Release::prepare("helm");
    let (own, shop, folder) = (&release.own, &release.shop, tempfile::tempdir().unwrap());
    let made =
        rcgen::generate_simple_self_signed([format!("readylatch.{}.svc", own.name)]).unwrap();
    let pem = json!({"tls.crt": made.cert.pem(), "tls.key": made.signing_key.serialize_pem()});
    own.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "stringData": pem}));
    let ca = folder.path().join("ca.pem");
    std::fs::write(&ca, made.cert.pem()).unwrap();
    let from_files = format!(
        "--set tls.mode=secret,tls.secretName=mine --set-file tls.caBundle={}",
        ca.display()
    );
    release.install(&format!("{from_files} --set readNamespaceRules=false"));
    release.injects();
    assert!(!release.may("readylatch", "get secret/readylatch-ca"));

    let rule = |kind, spec| {
        shop.apply(
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}),
        )
    };
    rule("LimitRange", json!({"limits": [{"type": "Container", "min": {"memory": "64Mi"}}]}));
    rule("ResourceQuota", json!({"hard": {"requests.memory": "256Mi"}}));
    let asking = |memory| with(pod("a", 0), json!({"resources": {"requests": {"memory": memory}}}));
    shop.until("the pod is refused", || {
        try_to_create(shop, "", &asking("128Mi")).err.contains("minimum memory usage")
    });

    release.install(&from_files);
    own.until("the old replicas have gone", || release.replicas().len() == 2);
    assert_eq!(
        sidecar_of(&mut admitted(shop, &asking("128Mi")))["resources"]["requests"]["memory"],
        "64Mi"
    );
    let without = admitted(shop, &asking("200Mi"));
    assert_has(
        &without["metadata"]["annotations"]["readylatch/skipped"].to_string(),
        "would_be_refused: a ResourceQuota",
    );
    assert!(!has_sidecar(&without));
}

#[test]
#[ignore = "needs the throwaway node"]
fn status_names_a_pod_that_was_missed_and_a_bad_tag_of_the_chart_reaches_no_pod() {
    let release = Release::prepare("helm");
    let (own, shop) = (&release.own, &release.shop);
    shop.start(pod("early", 0));
    release.install("");
    release.injects();
    let mut bad = pod("bad", 0);
    bad["metadata"]["annotations"] = json!({"readylatch/max-hold": "soon"});
    shop.start(bad);
    shop.start(pod("good", 0)).becomes_ready_after(0);
    let table = shop.readylatch("status").ok();
    assert_eq!(column(&table, "POD"), ["bad", "early", "good"]);
    assert_has(column(&table, "REASON")[0], "bad_settings: ");
    assert_has(column(&table, "REASON")[1], "created before the label");

    let image = || sidecar_of(&mut admitted(shop, &pod("a", 0)))["image"].take();
    let (good, typo, chart) = (image(), "localhost:1/readylatch:typo", in_project("deploy/chart"));
    release.helm(&format!("upgrade readylatch {chart} --set image={typo}")).ok();
    own.until("the pull has failed", || own.kubectl("get pods").contains("ImagePullBackOff"));
    assert_eq!(image(), good);
    release.install(&format!("--set defaults.image={typo}"));
    shop.until("pods get the bad tag", || image() == typo);
}
