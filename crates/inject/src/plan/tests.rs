//! The planner's own rules. `tests/manifests` runs whole manifests through the binary.

use model::config::RawSettings;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, Context},
    decision::Decision,
    probe::Timing,
};
use crate::view::{self, Pod, Quantity, Selector};

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn pod(spec: &str, container: &str) -> Value {
    let probes = "livenessProbe: {tcpSocket: {port: 80}}, readinessProbe: {tcpSocket: {port: 80}}";
    yaml(&format!("spec: {{containers: [{{name: app, {probes}, {container}}}], {spec}}}"))
}

/// `others` are the objects around it, and `settings` is a map.
fn plan(template: &Value, settings: &str, others: &[&str]) -> Decision {
    let mut cluster = Cluster::default();
    for object in others.iter().map(|text| yaml(text)) {
        cluster.add("v1", object["kind"].as_str().unwrap(), &object);
    }
    let context = Context {
        cluster: &cluster,
        kind: "Pod",
        name: "",
        namespace: None,
        setting_prefix: "readylatch/",
        is_admission: false,
    };
    let annotations = serde_saphyr::from_str(settings).unwrap();
    super::inject(template, &RawSettings::new(), &annotations, context).unwrap()
}

fn changed(decision: Decision) -> Value {
    let Decision::Change { template, .. } = decision else { panic!("it was left alone") };
    template
}

#[test]
fn a_view_takes_a_field_of_the_wrong_type_for_a_missing_one_and_keeps_the_rest() {
    let pod: Pod = view::of(&pod(
        "hostNetwork: $HOST, volumes: 7",
        "ports: [{name: web, containerPort: $PORT}]",
    ));
    let app = pod.container("app").unwrap();
    assert!(!pod.spec.host_network && pod.spec.volumes.is_empty() && app.is_probed());
    assert_eq!((&*app.ports[0].name, app.ports[0].container_port), ("web", None));
}

#[test]
fn quantities_compare_by_amount() {
    let amount = |text: &str| Quantity::read(&yaml(text)).map(|it| it.thousandths);
    for (text, thousandths) in
        [("100m", 100), ("0.5", 500), ("1Ki", 1_024_000), ("1k", 1_000_000), ("1e3", 1_000_000)]
    {
        assert_eq!(amount(text), Some(thousandths), "{text}");
    }
    assert_eq!(["0", "1MB", "-1", "[]"].map(amount), [None; 4]);
}

#[test]
fn a_selector_needs_all_of_its_requirements() {
    let labels = view::of(&yaml("{app: shop, tier: web}"));
    for (selector, selects) in [
        ("{}", true),
        ("matchLabels: {app: shop, tier: db}", false),
        ("matchExpressions: [{key: tier, operator: In, values: [db, web]}]", true),
        ("matchExpressions: [{key: zone, operator: NotIn, values: [a]}]", true),
        (
            "matchExpressions: [{key: app, operator: Exists}, {key: tier, operator: DoesNotExist}]",
            false,
        ),
    ] {
        assert_eq!(view::of::<Selector>(&yaml(selector)).selects(&labels), selects, "{selector}");
    }
}

#[test]
fn a_probes_timing_has_the_api_servers_defaults_and_a_bad_number_names_its_field() {
    let timing =
        Timing::read(&yaml("{initialDelaySeconds: 5, periodSeconds: 0, timeoutSeconds: 20}"), "")
            .unwrap();
    assert_eq!((timing.budget().as_secs(), timing.longest_budget().as_secs()), (35, 75));
    let error = Timing::read(&yaml("periodSeconds: '5'"), "/probe").err().unwrap();
    assert_eq!(error.pointer, "/probe/periodSeconds");
}

#[test]
fn each_check_that_a_probe_may_run_adds_to_its_timeout() {
    let exec = "startupProbe: {exec: {command: [a]}, timeoutSeconds: 5}";
    for (settings, readiness, liveness) in [
        ("{}", 2, 2),
        ("style: exec", 3, 3),
        ("depends-on: 'tcp://db:1'", 2, 3),
        ("{exec-probes: resident, startup-deadline: 1h}", 8, 2),
    ] {
        let app = changed(plan(&pod("", exec), settings, &[]))["spec"]["containers"][0].take();
        let timeouts =
            ["readinessProbe", "livenessProbe"].map(|probe| app[probe]["timeoutSeconds"].clone());
        assert_eq!(timeouts, [readiness, liveness], "{settings}");
    }
}

#[test]
fn the_sidecar_gets_the_least_that_keeps_the_pods_class() {
    let (small, large) =
        (json!({"cpu": "10m", "memory": "16Mi"}), json!({"cpu": "50m", "memory": "32Mi"}));
    for (app, ours) in [
        ("{}", Value::Null),
        ("{requests: {cpu: 1}}", json!({"requests": small, "limits": {"memory": "32Mi"}})),
        ("{limits: {cpu: 1}}", json!({"requests": small, "limits": large})),
        ("{limits: {cpu: 1, memory: 1Gi}}", json!({"requests": large, "limits": large})),
    ] {
        let template = changed(plan(&pod("", &format!("resources: {app}")), "{}", &[]));
        assert_eq!(template["spec"]["initContainers"][0]["resources"], ours, "{app}");
    }
}

#[test]
fn a_refusal_is_foreseen_only_where_it_is_the_sidecar_that_does_not_fit() {
    let template = pod("", "resources: {requests: {cpu: 100m}}");
    for (room, is_ours) in [(99, false), (100, true), (109, true), (110, false)] {
        let quota = format!(
            "{{kind: ResourceQuota, status: {{hard: {{cpu: {room}m}}, used: {{cpu: 0}}}}}}"
        );
        let Decision::Change { notes, .. } = plan(&template, "{}", &[&quota]) else { panic!() };
        assert_eq!(notes.refusals.len(), usize::from(is_ours), "{room}");
    }
}

#[test]
fn an_obstacle_skips_a_pod_and_names_the_setting_as_its_user_writes_it() {
    let Decision::Skipped(why) = plan(&pod("hostNetwork: true", ""), "{}", &[]) else { panic!() };
    assert!(why.ends_with("give it a readylatch/port of its own"), "{why}");
    assert!(matches!(plan(&pod("", ""), "inject: 'false'", &[]), Decision::OptedOut));
}

#[test]
fn a_pod_that_opts_out_after_it_was_injected_comes_back_as_it_was() {
    let original = pod("volumes: []", "lifecycle: {postStart: {sleep: {seconds: 1}}}");
    let injected = changed(plan(&original, "{}", &[]));
    assert_ne!(injected, original);
    assert_eq!(changed(plan(&injected, "inject: 'false'", &[])), original);
}
