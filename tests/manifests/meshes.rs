//! What inject writes for a pod in a service mesh.

use super::*;
use crate::support::assert_has;

const EXCLUDED: &str = "traffic.sidecar.istio.io/excludeInboundPorts";
const REWRITES: &str = "sidecar.istio.io/rewriteAppHTTPProbers";

fn with_metadata(metadata: &str, mut object: Value) -> Value {
    object["metadata"] = yaml(&format!("{{name: shop, {metadata}}}"));
    object
}

#[test]
fn a_mesh_is_known_by_the_pod_or_by_its_namespace() {
    let (istio, linkerd) =
        ("labels: {istio-injection: enabled}", "annotations: {linkerd.io/inject: enabled}");
    for (flags, of_pod, of_namespace, mesh) in [
        ("", "", "", "none"),
        ("", "", istio, "istio"),
        ("", "", "labels: {istio.io/rev: canary}", "istio"),
        ("", "labels: {sidecar.istio.io/inject: 'true'}", "", "istio"),
        ("", "labels: {sidecar.istio.io/inject: 'false'}", istio, "none"),
        ("", "", "labels: {istio.io/dataplane-mode: ambient}", "none"),
        ("", "", linkerd, "linkerd"),
        ("", linkerd, "", "linkerd"),
        ("", "annotations: {linkerd.io/inject: disabled}", linkerd, "none"),
        ("--mesh none", "", istio, "none"),
        ("--mesh istio", "", "", "istio"),
    ] {
        let namespace = with_metadata(of_namespace, object("v1", "Namespace", "{}"));
        let original = with_metadata(of_pod, pod("livenessProbe: {grpc: {port: 9090}}"));
        let (pod, warnings) = injected_among(flags, &original, &[namespace]);
        let annotations = &pod["metadata"]["annotations"];
        let found = [
            annotations[EXCLUDED] == "7311" && annotations[REWRITES] == "false",
            app(&pod)["livenessProbe"]["grpc"].is_null(),
        ];
        assert_eq!(found, [mesh == "istio", mesh == "linkerd"], "{of_pod} {of_namespace}");
        assert_eq!(warnings.len(), usize::from(mesh == "linkerd"));
    }
}

#[test]
fn our_port_joins_those_that_are_already_excluded() {
    for (before, after) in [("9090", "9090,7311"), ("7311, 9090", "7311, 9090"), ("", "7311")] {
        let pod = with_metadata(&format!("annotations: {{{EXCLUDED}: '{before}'}}"), pod(LIVE));
        assert_eq!(injected("--mesh istio", &pod)["metadata"]["annotations"][EXCLUDED], after);
    }
}

#[test]
fn where_another_probe_needs_istios_rewriting_it_stays_on() {
    let with_hook = pod(&format!("{LIVE}, lifecycle: {{preStop: {{httpGet: {{port: 8080}}}}}}"));
    for (flags, original) in [("--probes live", pod(&format!("{LIVE}, {READY}"))), ("", with_hook)]
    {
        let (pod, warnings) =
            injected_among(&format!("--mesh istio --style grpc {flags}"), &original, &[]);
        assert_eq!(pod["metadata"]["annotations"][REWRITES], Value::Null);
        assert_has(&warnings[0], "drops the reason");
    }
}

#[test]
fn a_pod_that_istio_has_injected_is_left_alone_also_by_a_second_inject() {
    let rewritten_probe = json!({"path": "/app-health/app/livez", "port": 15020});
    for mut pod in [pod(LIVE), injected("", &pod(LIVE))] {
        pod["spec"]["containers"][0]["livenessProbe"]["httpGet"] = rewritten_probe.clone();
        assert_has(&ran("inject", &pod).err, "left alone: Istio has already injected it");
        assert_eq!(rewritten("inject", &pod), pod);
    }
}

#[test]
fn we_neither_gate_the_proxy_nor_run_as_it() {
    let containers = format!("{{name: app, {LIVE}}}, {{name: istio-proxy, {READY}}}");
    let original = pod_with("securityContext: {runAsUser: 1337, runAsGroup: 1337}", &containers);
    let pod = injected("", &original);
    assert_eq!(pod["spec"]["containers"][1], original["spec"]["containers"][1]);
    let context = &sidecar(&pod)["securityContext"];
    assert_eq!([&context["runAsUser"], &context["runAsGroup"]], [65532, 65532]);
}

#[test]
fn other_namespaces_in_the_input_neither_hide_a_mesh_nor_undo_it() {
    let plain = object("v1", "Namespace", "{}");
    let meshed = with_metadata("labels: {istio-injection: enabled}", plain.clone());
    let (pod, _) = injected_among("", &pod(LIVE), &[plain.clone(), meshed.clone(), meshed]);
    assert_eq!(pod["metadata"]["annotations"][EXCLUDED], "7311");
    let list = json!({"kind": "List", "items": [pod, plain]});
    assert_eq!(rewritten("inject", &list), list);
}

#[test]
fn an_apps_own_path_is_not_taken_for_istios() {
    let original = pod("livenessProbe: {httpGet: {path: /app-health/live, port: 8080}}");
    assert_eq!(app(&injected("", &original))["livenessProbe"]["httpGet"]["port"], 7311);
}

#[test]
fn consul_is_told_to_leave_our_port_and_our_probes_alone() {
    let prefix = "consul.hashicorp.com";
    let original = annotated(&format!("{prefix}/connect-inject: 'true'"), pod(LIVE));
    let annotations = injected("", &original)["metadata"]["annotations"].take();
    assert_eq!(annotations[format!("{prefix}/transparent-proxy-exclude-inbound-ports")], "7311");
    assert_eq!(annotations[format!("{prefix}/transparent-proxy-overwrite-probes")], "false");
}

#[test]
fn in_ambient_mode_a_closed_port_and_a_tcp_dependency_are_pointed_out() {
    let ambient = "labels: {istio.io/dataplane-mode: ambient}";
    let policy =
        object("networking.k8s.io/v1", "NetworkPolicy", "{ingress: [{ports: [{port: 15008}]}]}");
    for (of_pod, of_namespace, is_ambient) in [
        ("", ambient, true),
        (ambient, "", true),
        ("labels: {istio.io/dataplane-mode: none}", ambient, false),
    ] {
        let others = [with_metadata(of_namespace, object("v1", "Namespace", "{}")), policy.clone()];
        let original = with_metadata(of_pod, pod(LIVE));
        let said = injected_among("--depends-on tcp://db:1", &original, &others).1.join("\n");
        let has = ["would then all fail", "never looks down"].map(|words| said.contains(words));
        assert_eq!(has, [is_ambient; 2], "{said}");
    }
}

#[test]
fn in_ambient_mode_only_a_rule_that_admits_the_kubelets_address_opens_our_port() {
    let original = with_metadata("labels: {istio.io/dataplane-mode: ambient}", pod(LIVE));
    for (flags, from, would_fail) in [
        ("", "{podSelector: {}}", true),
        ("", "{ipBlock: {cidr: 169.254.7.127/32}}", false),
        ("", "{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}}", true),
        ("--style exec", "{podSelector: {}}", false),
    ] {
        let policy = object(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            &format!("{{ingress: [{{from: [{from}]}}]}}"),
        );
        let said = injected_among(flags, &original, &[policy]).1.join("\n");
        assert_eq!(said.contains("would then all fail"), would_fail, "{flags} {from}");
    }
}
