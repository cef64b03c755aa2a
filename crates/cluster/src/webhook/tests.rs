use std::time::Duration;

use inject::{Cluster, keep_injected};
use serde_json::{Value, json};

use super::{
    admission::{
        Known, Outcome, Policy,
        SkipReason::{self, *},
    },
    authority::Authority,
    routes::unless_it_panics,
};

fn pod(changes: &str) -> Value {
    let app = json!({"name": "app", "livenessProbe": {"tcpSocket": {"port": 80}}, "readinessProbe": {"httpGet": {"port": 80}}, "resources": {"requests": {"cpu": "100m"}}});
    let mut pod = json!({"kind": "Pod", "metadata": {"generateName": "shop-"}, "spec": {"containers": [app]}});
    json_patch::merge(&mut pod, &serde_saphyr::from_str(changes).unwrap());
    pod
}

fn policy() -> Policy {
    let defaults = [("image", "ours:1"), ("port", "7400"), ("enforce-after", "1h")];
    Policy {
        defaults: defaults.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        own_namespace: Some("readylatch".into()),
        ..Policy::default()
    }
}

/// The pod as the API server would have it afterwards.
fn admitted(
    policy: &Policy,
    namespace: &str,
    pod: &Value,
    known: Result<Known, String>,
) -> (Option<SkipReason>, Value) {
    let Outcome { skipped, patch, .. } = policy.review(pod, namespace, known);
    let mut patched = pod.clone();
    json_patch::patch(&mut patched, &patch).unwrap();
    (skipped, patched)
}

fn in_shop(policy: &Policy, pod: &Value) -> (Option<SkipReason>, Value) {
    admitted(policy, "shop", pod, Ok(Known::default()))
}

fn beside(kind: &str, object: Value) -> Result<Known, String> {
    let mut cluster = Cluster::default();
    cluster.add("v1", kind, &object);
    Ok(Known { cluster, ..Known::default() })
}

fn with_cpu_quota(used: &str) -> Result<Known, String> {
    let hard = json!({"cpu": "1"});
    let quota = json!({"spec": {"hard": hard}, "status": {"hard": hard, "used": {"cpu": used}}});
    beside("ResourceQuota", quota)
}

fn annotated_namespace(annotations: Value) -> Result<Known, String> {
    beside("Namespace", json!({"metadata": {"name": "shop", "annotations": annotations}}))
}

fn why_skipped(pod: &Value) -> &str {
    pod["metadata"]["annotations"]["readylatch/skipped"].as_str().unwrap()
}

const OWNED: &str = "metadata: {labels: {pod-template-hash: a}, ownerReferences: [{kind: ReplicaSet, name: shop-a, uid: u, controller: true}]}";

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
        (
            "spec: {containers: [{name: a, readinessProbe: {grpc: {port: 1}}}]}",
            NoLiveness,
            "no_liveness: ",
        ),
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
            "spec: {containers: [{name: a, livenessProbe: {grpc: {port: 1}, timeoutSeconds: 2147483647}, readinessProbe: {grpc: {port: 1}}}]}",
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
    for asks in
        ["labels: {readylatch/inject: 'true'}", "annotations: {readylatch/live: 'tcp://:1'}"]
    {
        let container = "{name: a, readinessProbe: {grpc: {port: 1}}}";
        let only_ready =
            pod(&format!("{{metadata: {{{asks}}}, spec: {{containers: [{container}]}}}}"));
        assert_eq!(in_shop(&policy(), &only_ready).0, None, "{asks}");
    }
    let (skipped, patched) = admitted(&policy(), "shop", &pod("{}"), Err("not ready".into()));
    assert_eq!((skipped, why_skipped(&patched)), (Some(Error), "error: not ready"));
}

/// The names of the containers that have our hook.
fn gated(pod: &Value) -> String {
    let all = pod["spec"]["containers"].as_array().unwrap().iter();
    all.filter(|it| it["lifecycle"].is_object()).map(|it| it["name"].as_str().unwrap()).collect()
}

#[test]
fn a_container_with_only_a_liveness_probe_keeps_it_unless_someone_asks() {
    let (live, ready) = ("livenessProbe: {grpc: {port: 1}}", "readinessProbe: {grpc: {port: 1}}");
    let alone = format!("{{name: b, {live}}}");
    let [beside_an_app, beside_a_ready_one] =
        [format!("{live}, {ready}"), ready.into()].map(|it| format!("{{name: a, {it}}}, {alone}"));
    let labelled = "labels: {readylatch/inject: 'true'}";
    for (containers, metadata, expected) in [
        (&alone, "", ""),
        (&alone, labelled, "b"),
        (&alone, "annotations: {readylatch/enforce-after: 1h}", "b"),
        (&alone, "annotations: {readylatch/observe: 'false', readylatch/log-format: json}", ""),
        (&beside_a_ready_one, "", ""),
        (&beside_an_app, labelled, "a"),
        (&beside_an_app, "annotations: {readylatch/enforce-after: 1h}", "a"),
        (&beside_an_app, "annotations: {readylatch/max-hold.b: 1h}", "ab"),
        (&beside_an_app, "annotations: {readylatch/hold-when: busy}", "ab"),
        (&beside_an_app, "annotations: {readylatch/containers: b}", "b"),
    ] {
        let original =
            pod(&format!("{{metadata: {{{metadata}}}, spec: {{containers: [{containers}]}}}}"));
        let known = annotated_namespace(json!({"readylatch/hold-when": "busy"}));
        let (skipped, patched) = admitted(&policy(), "shop", &original, known);
        assert_eq!(gated(&patched), expected, "{containers} {metadata}");
        assert_eq!(skipped, expected.is_empty().then_some(NoReadiness));
        assert!(
            skipped.is_none() || why_skipped(&patched).ends_with("readylatch/latch-on.b: live")
        );
    }
}

#[test]
fn the_sidecar_shifts_an_autoscaler_by_a_twentieth_at_most_or_stays_out() {
    let autoscaler = json!({"spec": {"scaleTargetRef": {"kind": "Deployment", "name": "shop"}}});
    let fixed = |cpu| json!({"limits": {"cpu": cpu, "memory": "1Gi"}});
    for (resources, is_labelled, expected) in [
        (json!({"requests": {"cpu": "1"}}), false, Some("10m")),
        (json!({"requests": {"cpu": "110m"}}), false, Some("5m")),
        (json!({"requests": {"cpu": "10m"}}), false, None),
        (json!({"requests": {"cpu": "10m"}}), true, Some("1m")),
        (fixed("1"), false, Some("50m")),
        (fixed("500m"), false, None),
    ] {
        let mut original = pod(OWNED);
        original["spec"]["containers"][0]["resources"] = resources;
        original["metadata"]["labels"][if is_labelled { "readylatch/inject" } else { "a" }] =
            "true".into();
        let known = beside("HorizontalPodAutoscaler", autoscaler.clone());
        let (skipped, patched) = admitted(&policy(), "shop", &original, known);
        assert_eq!(
            patched["spec"]["initContainers"][0]["resources"]["requests"]["cpu"].as_str(),
            expected
        );
        assert_eq!(skipped, expected.is_none().then_some(WouldChangeScaling));
    }
}

#[test]
fn a_readiness_probe_that_a_load_balancer_reads_stays() {
    let ingress = json!({"spec": {"ingressClassName": "gce", "defaultBackend": {"service": {"name": "shop"}}}});
    let (skipped, patched) = admitted(&policy(), "shop", &pod(OWNED), beside("Ingress", ingress));
    let app = &patched["spec"]["containers"][0];
    assert_eq!((skipped, &app["readinessProbe"]["httpGet"]), (None, &json!({"port": 80})));
    assert_eq!(app["livenessProbe"]["httpGet"]["port"], 7400);
}

#[test]
fn a_pod_whose_namespace_opts_out_is_not_said_to_lack_probes() {
    let known = annotated_namespace(json!({"readylatch/inject": "false"}));
    assert_eq!(admitted(&policy(), "shop", &pod("{}"), known).0, Some(OptedOut));
}

#[test]
fn a_bad_setting_of_a_namespace_is_left_out_and_the_others_stay() {
    for (key, value, words) in [
        ("readylatch/maxhold", "5m", "the nearest is `max-hold`"),
        ("readylatch/hold-when", "peer", "readylatch/hold-when: "),
        ("readylatch/inject", "yes", "readylatch/inject: "),
        ("readylatch/stall-timeout", "5m", "readylatch/stall-timeout: "),
    ] {
        let known = annotated_namespace(json!({key: value, "readylatch/enforce-after": "2h"}));
        let (skipped, patched) = admitted(&policy(), "shop", &pod("{}"), known);
        let ignored = patched["metadata"]["annotations"]["readylatch/ignored"].to_string();
        assert!(skipped.is_none() && ignored.contains(words), "{patched}");
        assert!(
            patched["spec"]["initContainers"][0]["env"].to_string().contains("enforceAfter: 2h")
        );
    }
    for (progress, ignored) in [(None, 3), (Some("activity"), 1)] {
        let mut settings = json!({"readylatch/hold-when": "progress", "readylatch/stall-timeout": "5m", "readylatch/observe": "true", "readylatch/containers.app": "a"});
        progress.inspect(|it| settings["readylatch/progress"] = json!(it));
        let (_, patched) = admitted(&policy(), "shop", &pod("{}"), annotated_namespace(settings));
        let said = patched["metadata"]["annotations"]["readylatch/ignored"].to_string();
        assert!(patched["spec"].to_string().contains("observe") && !said.contains("observe"));
        assert_eq!(said.matches("; readylatch/").count() + 1, ignored, "{said}");
    }
    let of_its_own = pod("metadata: {annotations: {readylatch/stall-timeout: 5m}}");
    let known = annotated_namespace(json!({"readylatch/maxhold": "5m"}));
    assert_eq!(admitted(&policy(), "shop", &of_its_own, known).0, Some(BadSettings));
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
            admitted(&policy(), namespace, pod, Ok(Known::default()))
                == (Some(reason), pod.clone()),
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
        assert!(sidecar["args"].to_string().ends_with(r#""--listen","7400"]"#));
        assert!(sidecar["env"].to_string().contains("enforceAfter: 2h"), "{sidecar}");
        assert_eq!(annotations.get("readylatch/skipped"), None);
        assert_eq!(
            patched["spec"]["imagePullSecrets"],
            json!([{"name": "a"}, {"name": "b"}, {"name": "c"}])
        );
    }
}

#[test]
fn a_pod_that_a_known_rule_would_refuse_with_the_sidecar_goes_without() {
    for (used, changes, skipped) in [
        ("800m", "{}", None),
        ("900m", "{}", Some(WouldBeRefused)),
        ("800m", "spec: {overhead: {cpu: 100m}}", Some(WouldBeRefused)),
    ] {
        assert_eq!(admitted(&policy(), "shop", &pod(changes), with_cpu_quota(used)).0, skipped);
    }
}

#[test]
fn a_namespaces_annotations_outrank_the_defaults_and_a_pods_outrank_both() {
    let of_namespace = json!({"readylatch/enforce-after": "2h", "readylatch/max-hold.other": "1m"});
    for (changes, limit) in
        [("{}", "2h"), ("metadata: {annotations: {readylatch/enforce-after: 3h}}", "3h")]
    {
        let known = annotated_namespace(of_namespace.clone());
        let (_, patched) = admitted(&policy(), "shop", &pod(changes), known);
        let variables = patched["spec"]["initContainers"][0]["env"].to_string();
        assert!(variables.contains(&format!("enforceAfter: {limit}")), "{variables}");
    }
    let labels = json!({"readylatch/inject": "true", "readylatch/team": "a", "readylatch/image": "other", "readylatch/enforce-after": "4h", "readylatch/port": "7500"});
    let metadata =
        json!({"name": "shop", "labels": labels, "annotations": {"readylatch/port": "7600"}});
    let known = beside("Namespace", json!({"metadata": metadata}));
    let sidecar =
        admitted(&policy(), "shop", &pod("{}"), known).1["spec"]["initContainers"][0].take();
    assert!(sidecar["env"].to_string().contains("enforceAfter: 4h"), "{sidecar}");
    assert_eq!(
        json!([sidecar["image"], sidecar["ports"][0]["containerPort"]]),
        json!(["ours:1", 7600])
    );
}

#[test]
fn a_mark_applies_until_the_template_or_our_settings_change() {
    let revision = policy().revision(&pod(OWNED), "shop", &Cluster::default());
    let review = |policy: &Policy, pod: &Value, known: Result<Known, String>| {
        let back_outs = vec![(revision.clone(), "why".into())];
        admitted(policy, "shop", pod, known.map(|known| Known { back_outs, ..known }))
    };
    let nothing = || Ok(Known::default());
    let (skipped, native) = review(&policy(), &pod(OWNED), nothing());
    assert_eq!((skipped, &native["spec"]), (Some(BackedOut), &pod(OWNED)["spec"]));
    assert_eq!(why_skipped(&native), "backed_out: why");

    let with_secret = Policy { pull_secrets: vec!["a".into()], ..policy() };
    let annotated = annotated_namespace(json!({"readylatch/style": "exec"}));
    for (skipped, _) in [
        review(&policy(), &pod(&OWNED.replace("hash: a", "hash: b")), nothing()),
        review(&with_secret, &pod(OWNED), nothing()),
        review(&policy(), &pod(OWNED), annotated),
    ] {
        assert_eq!(skipped, None);
    }
}

#[test]
fn a_second_call_repairs_what_a_later_webhook_has_done_and_reverses_no_skip() {
    let mut best_effort = pod(OWNED);
    best_effort["spec"]["containers"][0]["resources"] = json!({});
    let (_, injected) = in_shop(&policy(), &best_effort);
    let mut changed = injected.clone();
    changed["spec"]["initContainers"][0].as_object_mut().unwrap().remove("restartPolicy");
    assert_eq!(in_shop(&policy(), &changed).1, injected);
    assert_eq!(admitted(&policy(), "shop", &changed, Err("not ready".into())).1, injected);

    changed["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "100m"}});
    let cpu = |pod: &Value| {
        in_shop(&policy(), pod).1["spec"]["initContainers"][0]["resources"]["requests"]["cpu"]
            .take()
    };
    assert_eq!(cpu(&changed), "10m");
    let (skipped, ejected) = admitted(&policy(), "shop", &changed, with_cpu_quota("900m"));
    assert_eq!((skipped, &ejected["spec"]), (Some(WouldBeRefused), &pod(OWNED)["spec"]));
    changed["spec"]["initContainers"][0]["resources"] = json!({"requests": {"cpu": "1"}});
    assert_eq!(cpu(&changed), "1", "someone has given the sidecar more");

    let outcome = policy().review(&ejected, "shop", Ok(Known::default()));
    assert!(outcome.is_repeat && outcome.patch.is_empty());
}

#[test]
fn a_second_call_brings_back_a_lost_stamp_only_if_the_sidecar_is_our_own() {
    let mut original = pod(OWNED);
    original["metadata"]["annotations"] = json!({"readylatch/max-hold": "1m"});
    let (_, injected) = in_shop(&policy(), &original);
    let stamp = |pod: &Value| pod["metadata"]["annotations"]["readylatch/admitted"].clone();
    let sent = |list: &str, name: &str| json!([{"fieldsV1": {"f:spec": {list: {format!(r#"k:{{"name":"{name}"}}"#): {}}}}}]);
    let (with_label, without) = (&injected["metadata"]["labels"], &json!({}));
    for (managed_fields, labels, expected) in [
        (sent("f:containers", "app"), with_label, stamp(&injected)),
        (sent("f:containers", "app"), without, Value::Null),
        (sent("f:containers", "readylatch"), with_label, Value::Null),
        (sent("f:initContainers", "readylatch"), with_label, Value::Null),
        (Value::Null, with_label, Value::Null),
    ] {
        let mut wiped = injected.clone();
        wiped["metadata"]["annotations"] = json!({"other": "yes"});
        wiped["metadata"]["labels"] = labels.clone();
        wiped["metadata"]["managedFields"] = managed_fields;
        let (_, repaired) = in_shop(&policy(), &wiped);
        assert_eq!((stamp(&repaired), &repaired["spec"]), (expected, &injected["spec"]), "{wiped}");
    }
}

#[test]
fn a_second_apply_keeps_our_probes_but_a_real_change_is_left_to_be_refused() {
    let original = pod("{}");
    let (_, live) = in_shop(&policy(), &original);
    let applied = |probe: &Value| {
        let mut updated = live.clone();
        json_patch::merge(&mut updated["spec"]["containers"][0]["livenessProbe"], probe);
        updated
    };
    assert_eq!(keep_injected(&live, &applied(&json!({"tcpSocket": {"port": 80}}))), live);
    for change in [json!({"tcpSocket": {"port": 81}}), json!({"periodSeconds": 1}), json!(null)] {
        assert_eq!(keep_injected(&live, &applied(&change)), applied(&change));
    }
    assert_eq!(keep_injected(&original, &live), live, "it was never injected");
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
