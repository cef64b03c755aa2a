use std::time::Duration;

use serde_json::{Value, json};

use super::{
    admission::{
        Outcome, Policy,
        SkipReason::{self, *},
    },
    authority::Authority,
    routes::unless_it_panics,
};
use crate::kube::inject::Cluster;

fn pod(changes: &str) -> Value {
    let app = json!({"name": "app", "livenessProbe": {"tcpSocket": {"port": 80}}, "resources": {"requests": {"cpu": "100m"}}});
    let mut pod = json!({"kind": "Pod", "metadata": {"generateName": "shop-"}, "spec": {"containers": [app]}});
    json_patch::merge(&mut pod, &serde_saphyr::from_str(changes).unwrap());
    pod
}

fn policy() -> Policy {
    let defaults = [("image", "ours:1"), ("port", "7400"), ("enforce-after", "1h")];
    Policy {
        defaults: defaults.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        excluded_namespaces: vec!["readylatch".into()],
        ..Policy::default()
    }
}

/// The pod as the API server would have it afterwards.
fn admitted(
    policy: &Policy,
    namespace: &str,
    pod: &Value,
    cluster: &Cluster,
) -> (Option<SkipReason>, Value) {
    let Outcome { skipped, patch, .. } =
        policy.screen(pod, namespace).unwrap_or_else(|| policy.inject(pod, namespace, cluster));
    let mut patched = pod.clone();
    json_patch::patch(&mut patched, &patch).unwrap();
    (skipped, patched)
}

fn in_shop(policy: &Policy, pod: &Value) -> (Option<SkipReason>, Value) {
    admitted(policy, "shop", pod, &Cluster::default())
}

#[test]
fn a_pod_that_is_left_alone_gains_only_the_annotation_that_says_why() {
    for (changes, reason, words) in [
        ("metadata: {labels: {readylatch/inject: 'false'}}", OptedOut, "opted_out: "),
        ("metadata: {annotations: {readylatch/inject: 'false'}}", OptedOut, "opted_out: "),
        ("spec: {containers: [{name: a}]}", NoProbes, "no_probes: it has no probes"),
        (
            "metadata: {annotations: {readylatch/max-hold: soon}}",
            BadSettings,
            "readylatch/max-hold: expected",
        ),
        ("metadata: {annotations: {readylatch/styl: grpc}}", BadSettings, "the nearest is `style`"),
        ("spec: {hostNetwork: true}", Unsupported, "a readylatch/port of its own"),
        (
            "{metadata: {annotations: {readylatch/memory-limit: 1Gi, readylatch/memory-request: 16Mi}}, spec: {resources: {limits: {memory: 128Mi}}}}",
            WouldBeRefused,
            "see readylatch/memory-request",
        ),
        (
            "spec: {initContainers: [{name: a, volumeDevices: [{devicePath: /readylatch}]}]}",
            Unsupported,
            "at /readylatch",
        ),
        (
            "spec: {containers: [{name: a, livenessProbe: {grpc: {port: 1}, timeoutSeconds: 2147483647}}]}",
            BadSettings,
            "at most a year",
        ),
        ("spec: {os: {name: windows}}", Unsupported, "Windows"),
        ("metadata: {annotations: {sidecar.istio.io/status: a}}", Unsupported, "Istio has already"),
        (
            "metadata: {labels: {kubevirt.io: virt-launcher, readylatch/inject: 'true'}}",
            Operator,
            "KubeVirt",
        ),
        ("metadata: {labels: {serving.knative.dev/revision: a}}", Operator, "Knative"),
        ("metadata: {labels: {cnpg.io/cluster: a}}", Operator, "CloudNativePG"),
    ] {
        let (skipped, patched) = in_shop(&policy(), &pod(changes));
        let why = patched["metadata"]["annotations"]["readylatch/skipped"].as_str().unwrap();
        assert!(why.contains(words), "{why}");
        assert_eq!((skipped, &patched["spec"]), (Some(reason), &pod(changes)["spec"]));
    }
    let asked_for = pod("metadata: {labels: {cnpg.io/cluster: a, readylatch/inject: 'true'}}");
    assert_eq!(in_shop(&policy(), &asked_for).0, None);
}

#[test]
fn some_pods_get_no_patch_at_all() {
    let (plain, mut crowded) = (pod("{}"), pod("{}"));
    crowded["metadata"]["annotations"] = json!({"a": "x".repeat(256 * 1024 - 1)});
    for (namespace, pod, reason) in [
        ("kube-system", &plain, Excluded),
        ("readylatch", &plain, Excluded),
        ("shop", &pod("metadata: {annotations: {kubernetes.io/config.mirror: a}}"), Excluded),
        ("shop", &in_shop(&policy(), &plain).1, AlreadyInjected),
        ("shop", &crowded, WouldBeRefused),
    ] {
        assert!(
            admitted(&policy(), namespace, pod, &Cluster::default()) == (Some(reason), pod.clone()),
            "{reason:?}"
        );
    }
}

#[test]
fn annotations_outrank_the_defaults_except_for_the_image() {
    let original = pod("{metadata: {annotations: {readylatch/image: 'theirs:1', readylatch/enforce-after: 2h, readylatch/skipped: old}},
                         spec: {imagePullSecrets: [{name: a}, {name: b}]}}");
    for (allows_image, image) in [(false, "ours:1"), (true, "theirs:1")] {
        let policy =
            Policy { allows_image, pull_secrets: vec!["b".into(), "c".into()], ..policy() };
        let (_, patched) = in_shop(&policy, &original);
        let (sidecar, annotations) =
            (&patched["spec"]["initContainers"][0], &patched["metadata"]["annotations"]);
        assert_eq!([&sidecar["image"], &annotations["readylatch/image"]], [image, "theirs:1"]);
        assert!(
            sidecar["args"].to_string().ends_with(r#""--enforce-after","2h","--listen","7400"]"#)
        );
        assert_eq!(annotations.get("readylatch/skipped"), None);
        assert_eq!(
            patched["spec"]["imagePullSecrets"],
            json!([{"name": "a"}, {"name": "b"}, {"name": "c"}])
        );
    }
}

#[test]
fn a_pod_that_a_known_rule_would_refuse_with_the_sidecar_goes_without() {
    for (used, skipped) in [("800m", None), ("900m", Some(WouldBeRefused))] {
        let (mut cluster, hard) = (Cluster::default(), json!({"cpu": "1"}));
        cluster.add(
            "v1",
            "ResourceQuota",
            &json!({"spec": {"hard": hard}, "status": {"hard": hard, "used": {"cpu": used}}}),
        );
        assert_eq!(admitted(&policy(), "shop", &pod("{}"), &cluster).0, skipped);
    }
}

#[test]
fn a_panic_or_a_pod_of_any_shape_costs_no_admission() {
    assert_eq!(unless_it_panics(&pod("{}"), || panic!("a planted panic")).skipped, Some(Error));
    let whole = pod(
        "{metadata: {annotations: {a: b}, labels: {}}, spec: {volumes: [], initContainers: []}}",
    );
    let places = "/metadata /metadata/annotations /metadata/labels /spec /spec/volumes /spec/initContainers \
                  /spec/containers /spec/containers/0 /spec/containers/0/livenessProbe /spec/containers/0/resources";
    for place in places.split(' ') {
        for strange in [json!(null), json!(1), json!("a"), json!([1]), json!({"a": 1})] {
            let mut pod = whole.clone();
            *pod.pointer_mut(place).unwrap() = strange;
            let (skipped, patched) = in_shop(&policy(), &pod);
            assert_eq!(skipped.is_some(), patched["spec"] == pod["spec"], "{pod}");
        }
    }
}

const DAY: Duration = Duration::from_secs(86_400);
const NOW: Duration = Duration::from_secs(2_000_000_000);

#[test]
fn a_ca_is_read_back_only_with_its_own_key_and_is_due_at_two_thirds() {
    let [ours, other] = [(); 2].map(|()| Authority::generate(NOW, 90 * DAY).unwrap());
    let ([certificate, key], [_, other_key]) = (ours.to_pem().unwrap(), other.to_pem().unwrap());
    let read = Authority::from_pem(&certificate, &key).unwrap();
    assert!(
        Authority::from_pem(&certificate, &other_key).is_none()
            && Authority::from_pem("", "").is_none()
    );
    let is_due = |(days, lifetime): (u32, u32)| read.is_due(NOW + days * DAY, lifetime * DAY);
    assert_eq!(
        [(59, 90), (60, 90), (60, 365), (2, 3), (400, 90)].map(is_due),
        [false, true, true, true, true]
    );
}

#[test]
fn a_bundle_keeps_the_last_ca_while_any_replica_may_serve_under_it() {
    let old = Authority::generate(NOW - 60 * DAY, 90 * DAY).unwrap().certificate;
    let authority = Authority::generate(NOW, 90 * DAY).unwrap();
    let (new, minute) = (authority.certificate.clone(), Duration::from_secs(60));
    let (both, only_new) = (vec![old.clone(), new.clone()], vec![new.clone()]);
    assert_eq!(authority.bundle(&both[..1], None, NOW), both);
    assert_eq!(authority.bundle(&both, Some(&new), NOW + minute), both, "another replica's");
    assert_eq!(authority.bundle(&[], Some(&old), NOW), [new.clone(), old.clone()], "after a wipe");
    assert_eq!(authority.bundle(&both, Some(&old), NOW + DAY), both, "our own");
    assert_eq!(authority.bundle(&both, Some(&new), NOW + DAY), only_new);
    assert_eq!(authority.bundle(&both, Some(&old), NOW + 31 * DAY), only_new, "it has expired");
}
