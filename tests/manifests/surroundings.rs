//! The sidecar among LimitRanges, quotas, autoscalers and network policies.

use super::*;
use crate::support::assert_has;

const BURSTABLE: &str = "{requests: {cpu: 200m, memory: 128Mi}}";
const GUARANTEED: &str = "{limits: {cpu: 200m, memory: 128Mi}}";

fn with_resources(resources: &str) -> Value {
    pod(&format!("{LIVE}, resources: {resources}"))
}

fn limit_range(item: &str) -> Value {
    object("v1", "LimitRange", &format!("limits: [{{type: Container, {item}}}]"))
}

/// Requests and then limits, each of CPU and then memory.
fn amounts(pod: &Value) -> String {
    let resources = &sidecar(pod)["resources"];
    let all = ["requests", "limits"]
        .map(|kind| ["cpu", "memory"].map(|it| resources[kind][it].as_str().unwrap_or("-")));
    all.concat().join(" ")
}

#[test]
fn the_sidecar_is_fitted_to_a_limit_range() {
    for (app, range, expected) in [
        (BURSTABLE, "min: {cpu: 60m, memory: 64Mi}", "60m 64Mi - 64Mi"),
        (GUARANTEED, "min: {cpu: 60m, memory: 64Mi}", "60m 64Mi 60m 64Mi"),
        (BURSTABLE, "maxLimitRequestRatio: {cpu: 4, memory: 1.5}", "13m 21846Ki 50m 32Mi"),
        (BURSTABLE, "max: {cpu: 1}", "10m 16Mi 50m 32Mi"),
        // With these defaults the app is Guaranteed, and so the sidecar has to be.
        ("{}", "default: {cpu: 500m, memory: 512Mi}", "50m 32Mi 50m 32Mi"),
        ("{}", "default: {memory: 512Mi}", "10m 16Mi - 32Mi"),
    ] {
        let (pod, warnings) = injected_among("", &with_resources(app), &[limit_range(range)]);
        assert_eq!((amounts(&pod).as_str(), warnings), (expected, vec![]), "{range}");
    }
}

#[test]
fn only_objects_of_the_workloads_namespace_count() {
    let (mut pod, mut range) = (with_resources(BURSTABLE), limit_range("min: {memory: 64Mi}"));
    pod["metadata"]["namespace"] = "shop".into();
    for (namespace, applies) in
        [(json!("shop"), true), (Value::Null, true), (json!("other"), false)]
    {
        range["metadata"]["namespace"] = namespace;
        assert_eq!(
            amounts(&injected_among("", &pod, &[range.clone()]).0).contains("64Mi"),
            applies
        );
    }
}

#[test]
fn a_limit_range_in_another_file_counts() {
    let range = tempfile::NamedTempFile::new().unwrap();
    let text = "apiVersion: v1\r\nkind: &k\r\n  \"LimitRange\"\r\nspec: {limits: [{type: Container, min: {memory: 77Mi}}]}\r\n";
    std::fs::write(&range, text).unwrap();
    let out = ran(&format!("inject - {}", range.path().display()), &with_resources(BURSTABLE)).ok();
    assert_eq!(out.matches("77Mi").count(), 3);
}

#[test]
fn settings_come_last_and_keep_the_two_amounts_valid() {
    for (app, flags, expected) in [
        (BURSTABLE, "--memory-request 64Mi --cpu-request none", "- 64Mi - 64Mi"),
        (BURSTABLE, "--memory-limit none --cpu-limit 0.2", "10m 16Mi 0.2 -"),
        (GUARANTEED, "--memory-limit 64Mi --cpu-request 80m", "80m 64Mi 80m 64Mi"),
    ] {
        let (pod, warnings) = injected_among(flags, &with_resources(app), &[]);
        assert_eq!((amounts(&pod).as_str(), warnings), (expected, vec![]), "{flags}");
    }
    let again = rewritten("inject --memory-limit 99Mi", &injected("", &with_resources(BURSTABLE)));
    assert_eq!(amounts(&again), "10m 16Mi - 99Mi");
    let args = &sidecar(&injected("--log-format json --detail cause", &pod(LIVE)))["args"].clone();
    assert_has(&words(args), "--log-format json --detail cause");
}

#[test]
fn a_bad_setting_is_refused_with_the_way_out() {
    for (flags, said) in [
        ("--memory-limit 32m", "--memory-limit: use an amount of memory, such as 64Mi, or none"),
        ("--memory-limit 32MB", "--memory-limit: use an amount"),
        ("--cpu-limit=-1", "--cpu-limit: use an amount of CPU"),
        ("--cpu-request 2 --cpu-limit 1", "--cpu-request: use an amount that is no more than"),
        ("--mesh kuma", "--mesh: use auto, istio, ambient, linkerd, consul or none"),
        ("--detail some", "--detail: use auto, full or cause"),
    ] {
        let ran = ran(&format!("inject {flags}"), &pod(LIVE));
        assert_eq!((ran.code, ran.out.as_str()), (2, ""));
        assert_has(&ran.err, said);
    }
}

#[test]
fn what_can_not_be_fitted_is_a_warning_that_names_the_way_out() {
    let quota = object("v1", "ResourceQuota", "hard: {limits.cpu: 4}");
    let of_pod = object("v1", "LimitRange", "limits: [{type: Pod, max: {memory: 128Mi}}]");
    let autoscaler = |name: &str, metrics: &str| {
        let spec = format!("{{scaleTargetRef: {{kind: Pod, name: {name}}}, metrics: [{metrics}]}}");
        object("autoscaling/v2", "HorizontalPodAutoscaler", &spec)
    };
    let on = |kind: &str| format!("{{{kind}: {{name: memory, target: {{type: Utilization}}}}}}");
    let policy = |spec: &str| object("networking.k8s.io/v1", "NetworkPolicy", spec);
    let admitting =
        |port: &str| policy(&format!("{{podSelector: {{}}, ingress: [{{ports: [{port}]}}]}}"));
    for (flags, others, said) in [
        (
            "--memory-limit 40Mi",
            vec![limit_range("min: {memory: 64Mi}")],
            Some("refuse the sidecar's memory; see --memory-request"),
        ),
        ("", vec![of_pod], Some("maximum of memory for a pod")),
        ("--cpu-limit 10m", vec![], Some("with its cpu limit under 50m")),
        ("--cpu-limit none", vec![], Some("QoS class from Guaranteed to Burstable")),
        ("", vec![quota], Some("a ResourceQuota counts the sidecar's")),
        ("", vec![autoscaler("shop", "")], Some("on cpu utilization now counts")),
        ("", vec![autoscaler("shop", &on("resource"))], Some("from Resource to ContainerResource")),
        ("", vec![autoscaler("shop", &on("containerResource")), autoscaler("other", "")], None),
        ("", vec![admitting("{port: 8080}")], Some("does not admit port 7311")),
        ("", vec![admitting("{port: 7311, protocol: UDP}")], Some("does not admit port 7311")),
        ("", vec![admitting("{port: 8080}"), admitting("{port: 7000, endPort: 8000}")], None),
        ("", vec![admitting("{port: readylatch}")], None),
        ("", vec![admitting("")], None),
        ("", vec![policy("{podSelector: {}, policyTypes: [Egress]}")], None),
        ("", vec![policy("podSelector: {matchExpressions: [{key: a, operator: Exists}]}")], None),
    ] {
        let (_, warnings) = injected_among(flags, &with_resources(GUARANTEED), &others);
        assert_eq!(warnings.len(), usize::from(said.is_some()), "{others:?}: {warnings:?}");
        said.into_iter().for_each(|said| assert_has(&warnings[0], said));
    }
}

#[test]
fn a_warning_is_given_once_and_the_rarest_comes_last() {
    let numbered = |n: usize| {
        format!("---\n{}\n", with_resources(GUARANTEED))
            .replace(r#""name":"shop""#, &format!(r#""name":"p{n}""#))
    };
    let autoscaler = object(
        "autoscaling/v1",
        "HorizontalPodAutoscaler",
        "scaleTargetRef: {kind: Pod, name: p0}",
    );
    let said =
        ran("inject", &format!("{}---\n{autoscaler}", String::from_iter((0..30).map(numbered))))
            .err;
    let [drain, scaling] = Vec::from_iter(said.lines().skip(30)).try_into().unwrap();
    assert_has(
        drain,
        "--delete-emptydir-data (Pod/p0, Pod/p1, Pod/p2, Pod/p3, Pod/p4 and 25 more)",
    );
    assert!(scaling.contains("HorizontalPodAutoscaler") && scaling.ends_with("(Pod/p0)"));
    let has_one =
        pod_with("volumes: [{name: tmp, emptyDir: {}}]", &format!("{{name: app, {LIVE}}}"));
    assert!(!ran("inject", &has_one).err.contains("warning"));
}

#[test]
fn the_sidecar_brings_its_own_storage_only_where_storage_is_limited() {
    let limit = |app| {
        sidecar(&injected("", &with_resources(app)))["resources"]["limits"]["ephemeral-storage"]
            .clone()
    };
    assert_eq!(
        [limit("{limits: {ephemeral-storage: 10Mi}}"), limit(GUARANTEED)],
        [json!("48Mi"), Value::Null]
    );
}

#[test]
fn a_seccomp_profile_is_named_only_where_the_pod_would_lose_its_level_without() {
    let profile = "securityContext: {seccompProfile: {type: RuntimeDefault}}";
    for (of_pod, of_app, is_named) in
        [("", "", false), (profile, "", false), (profile, profile, false), ("", profile, true)]
    {
        let pod = injected("", &pod_with(of_pod, &format!("{{name: app, {LIVE}, {of_app}}}")));
        assert_eq!(sidecar(&pod)["securityContext"]["seccompProfile"].is_object(), is_named);
    }
}

#[test]
fn windows_by_affinity_and_a_mount_in_our_place_are_left_alone() {
    let on = |terms: &[&str]| {
        let terms = Vec::from_iter(
            terms
                .iter()
                .map(|it| format!("{{matchExpressions: [{{key: kubernetes.io/os, {it}}}]}}")),
        );
        let required = format!(
            "requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{}]}}",
            terms.join(",")
        );
        pod_with(
            &format!("affinity: {{nodeAffinity: {{{required}}}}}"),
            &format!("{{name: app, {LIVE}}}"),
        )
    };
    let (windows, linux) = ("operator: In, values: [windows]", "operator: In, values: [linux]");
    for (pod, is_left) in [
        (on(&[windows]), true),
        (on(&["operator: NotIn, values: [linux]"]), true),
        (on(&[windows, linux]), false),
        (pod(&format!("{LIVE}, volumeMounts: [{{name: readylatch, mountPath: /a}}]")), true),
        (pod(&format!("{LIVE}, volumeMounts: [{{name: a, mountPath: /readylatch/}}]")), true),
    ] {
        assert_eq!(ran("inject --strict", &pod).code, i32::from(is_left), "{pod}");
    }
}

#[test]
fn strict_names_an_operators_kind_that_has_probes_anywhere() {
    let deep = format!("a: {{b: [{{{LIVE}}}]}}");
    let said = ran("inject --strict", &object("db.test/v1", "Cluster", &deep));
    assert_eq!(said.code, 1);
    assert_has(&said.err, "Cluster/a: left alone: it has probes");
    ran("inject --strict", &object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &deep))
        .ok();
}

#[test]
fn an_empty_scheme_is_taken_and_a_services_link_is_ignored() {
    let original = pod("livenessProbe: {httpGet: {port: 8080, scheme: ''}}");
    let mut inject = readylatch("inject");
    inject.env("READYLATCH_PORT", "tcp://10.96.0.9:80");
    let out = run_with_input(&mut inject, original.to_string().as_bytes()).ok();
    assert_eq!(yaml(&out), injected("", &original));
}

#[test]
fn a_mount_and_a_timeout_that_were_added_later_are_carried_over() {
    let mut live = injected(
        "",
        &pod_with("volumes: [{name: tls, secret: {}}]", &format!("{{name: app, {LIVE}}}")),
    );
    let mount = json!({"name": "tls", "mountPath": "/tls"});
    live["spec"]["initContainers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount.clone());
    live["spec"]["containers"][0]["livenessProbe"]["timeoutSeconds"] = 10.into();
    let again = rewritten("inject", &live);
    assert_eq!(sidecar(&again)["volumeMounts"][1], mount);
    assert_eq!(gates(&again)["app"]["liveness"][0]["timeout"], "10s");
    assert_eq!(rewritten("inject", &again), again);
}

#[test]
fn a_rule_for_the_whole_pod_counts_containers_as_the_api_server_does() {
    let of_pod =
        |rule: &str| vec![object("v1", "LimitRange", &format!("limits: [{{type: Pod, {rule}}}]"))];
    let with_init = |app: &str, init: &str| {
        let init = format!("initContainers: [{{name: init, resources: {init}}}]");
        pod_with(&init, &format!("{{name: app, {LIVE}, resources: {app}}}"))
    };
    let [small, half, whole] =
        ["64Mi", "512Mi", "1Gi"].map(|it| format!("{{limits: {{memory: {it}}}}}"));
    let own = pod_with(
        "resources: {requests: {cpu: 1}}",
        &format!("{{name: app, {LIVE}, resources: {{requests: {{cpu: 1}}}}}}"),
    );
    let quota = vec![object("v1", "ResourceQuota", "hard: {cpu: 4}")];
    for (flags, pod, others, is_refused) in [
        ("", with_init(&whole, &small), of_pod("max: {memory: 1Gi}"), true),
        ("", with_init(&half, &half), of_pod("max: {memory: 1Gi}"), false),
        ("", with_init("{limits: {cpu: 1}}", "{}"), of_pod("max: {cpu: 1}"), true),
        ("--cpu-request 10m", own, vec![], true),
        ("--cpu-request none", with_resources(BURSTABLE), quota, true),
    ] {
        let (_, warnings) = injected_among(flags, &pod, &others);
        assert_eq!(
            warnings.iter().any(|it| it.contains("refuse")),
            is_refused,
            "{pod}: {warnings:?}"
        );
    }
    let app = with_resources("{requests: {cpu: 100m}, limits: {cpu: 200m}}");
    let (fitted, _) = injected_among("", &app, &of_pod("maxLimitRequestRatio: {cpu: 2}"));
    assert_eq!(amounts(&fitted), "25m 16Mi 50m 32Mi");
}

#[test]
fn a_second_inject_keeps_a_request_of_zero_and_does_not_doubt_an_earlier_fit() {
    let range = limit_range("default: {cpu: 500m, memory: 512Mi}");
    let (mut pod, _) = injected_among("", &with_resources("{}"), &[range]);
    assert!(!ran("inject", &pod).err.contains("QoS"));
    pod["spec"]["initContainers"][0]["resources"]["requests"]["cpu"] = "0".into();
    assert_eq!(rewritten("inject", &pod), pod);
}

#[test]
fn a_full_quota_matters_only_to_the_pods_in_its_scopes() {
    let app = format!("{{name: app, {LIVE}, resources: {{requests: {{cpu: 100m}}}}}}");
    let high = "scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [high]}]}";
    for (scope, field, matters) in [
        (high, "", false),
        (high, "priorityClassName: high", true),
        ("scopes: [Terminating]", "", false),
        ("scopes: [Terminating]", "activeDeadlineSeconds: 5", true),
    ] {
        let mut quota = object("v1", "ResourceQuota", &format!("{{hard: {{cpu: 1}}, {scope}}}"));
        quota["status"] = json!({"hard": {"cpu": "1"}, "used": {"cpu": "900m"}});
        let said = injected_among("", &pod_with(field, &app), &[quota]).1.join("\n");
        assert_eq!(said.contains("has room for the pod's cpu"), matters, "{scope} {field}");
    }
}

#[test]
fn a_live_quota_with_room_for_the_pod_but_not_for_the_sidecar_is_pointed_out() {
    let original = pod(&format!("{LIVE}, resources: {{requests: {{cpu: 100m}}}}"));
    let is_pointed_out = |used: &str| {
        let mut quota = object("v1", "ResourceQuota", "hard: {requests.cpu: '1'}");
        quota["status"] = json!({"hard": {"requests.cpu": "1"}, "used": {"requests.cpu": used}});
        injected_among("", &original, &[quota])
            .1
            .iter()
            .any(|it| it.contains("has room for the pod's cpu"))
    };
    assert_eq!(
        ["0", "890m", "891m", "900m", "901m"].map(is_pointed_out),
        [false, false, true, true, false]
    );
}

#[test]
fn a_profile_of_the_pods_own_is_not_forced_on_the_sidecar() {
    for kind in ["seccompProfile", "appArmorProfile"] {
        let context =
            format!("securityContext: {{{kind}: {{type: Localhost, localhostProfile: a}}}}");
        let out = injected("", &pod_with(&context, &format!("{{name: app, {LIVE}}}")));
        assert_eq!(sidecar(&out)["securityContext"][kind], json!({"type": "RuntimeDefault"}));
    }
}

#[test]
fn an_autoscaler_divides_by_the_pods_own_limits_where_it_has_no_requests() {
    let target = "scaleTargetRef: {kind: Pod, name: shop}";
    let autoscaler = [object("autoscaling/v1", "HorizontalPodAutoscaler", target)];
    for (resources, warnings) in [("", 1), ("resources: {limits: {cpu: 1}}", 0)] {
        let app = format!("{{name: app, {LIVE}, resources: {{requests: {{cpu: 10m}}}}}}");
        let original = pod_with(resources, &app);
        assert_eq!(injected_among("", &original, &autoscaler).1.len(), warnings);
    }
}

#[test]
fn a_network_policy_is_found_by_any_form_of_selector_among_many_others() {
    let policy = |selector: &str| {
        object("networking.k8s.io/v1", "NetworkPolicy", &format!("podSelector: {selector}"))
    };
    let mut original = pod(LIVE);
    original["metadata"]["labels"] = json!({"chart": "all", "app": "shop"});
    let others = (0..5).map(|n| policy(&format!("{{matchLabels: {{chart: all, app: a{n}}}}}")));
    for (selector, selects) in [
        ("{}", true),
        ("{matchLabels: {chart: all, app: shop}}", true),
        ("{matchLabels: {app: shop, tier: web}}", false),
        ("{matchExpressions: [{key: app, operator: In, values: [cart, shop]}]}", true),
        ("{matchExpressions: [{key: app, operator: Exists}]}", true),
        ("{matchExpressions: [{key: app, operator: NotIn, values: [cart]}]}", true),
        ("{matchExpressions: [{key: app, operator: DoesNotExist}]}", false),
    ] {
        let policies = Vec::from_iter(others.clone().chain([policy(selector)]));
        assert_eq!(
            injected_among("", &original, &policies).1.len(),
            usize::from(selects),
            "{selector}"
        );
    }
}
