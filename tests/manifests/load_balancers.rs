//! Probes that a cloud's load balancer reads.

use super::*;
use crate::support::assert_has;

/// An Ingress of this class in front of the Service `a`, which selects pods with this label.
fn ingress(class: &str, label: &str) -> [Value; 2] {
    let rules = "rules: [{http: {paths: [{backend: {service: {name: a}}}]}}]";
    let mut ingress = object("networking.k8s.io/v1", "Ingress", &format!("{{{rules}}}"));
    match class.strip_prefix("annotation ") {
        Some(class) => {
            ingress["metadata"]["annotations"] = json!({"kubernetes.io/ingress.class": class})
        }
        None if class.is_empty() => {}
        None => ingress["spec"]["ingressClassName"] = class.into(),
    }
    [ingress, object("v1", "Service", &format!("{{selector: {{app: {label}}}}}"))]
}

fn shop(probes: &str) -> Value {
    let mut shop = pod(probes);
    shop["metadata"]["labels"] = json!({"app": "shop"});
    shop
}

#[test]
fn the_readiness_probe_stays_only_behind_an_ingress_that_reads_it() {
    let original = shop(&format!("{LIVE}, {READY}"));
    for (flags, class, label, stays) in [
        ("", "annotation gce", "shop", true),
        ("", "annotation gce-internal", "shop", true),
        ("", "", "shop", true),
        ("", "annotation azure/application-gateway", "shop", true),
        ("", "azure-application-gateway", "shop", true),
        ("", "nginx", "shop", false),
        ("", "annotation gce", "other", false),
        ("--probes live,ready", "annotation gce", "shop", false),
    ] {
        let (out, _) = injected_among(flags, &original, &ingress(class, label));
        let readiness = [&out, &original].map(|pod| &app(pod)["readinessProbe"]);
        assert_eq!(readiness[0] == readiness[1], stays, "{flags} {class} {label}");
        assert_eq!(app(&out)["livenessProbe"]["httpGet"]["port"], 7311);
    }
}

#[test]
fn an_ingress_class_in_the_input_says_who_serves_an_ingress() {
    let original = shop(&format!("{LIVE}, {READY}"));
    for (class, controller, stays) in
        [("a", "azure/application-gateway", true), ("", "k8s.io/ingress-nginx", false)]
    {
        let default = object(
            "networking.k8s.io/v1",
            "IngressClass",
            &format!("{{controller: {controller}}}"),
        );
        let default = annotated("ingressclass.kubernetes.io/is-default-class: 'true'", default);
        let (out, _) =
            injected_among("", &original, &[&ingress(class, "shop")[..], &[default]].concat());
        assert_eq!(
            app(&out)["readinessProbe"] == app(&original)["readinessProbe"],
            stays,
            "{controller}"
        );
    }
}

#[test]
fn a_service_that_is_not_in_the_input_is_known_by_its_name_and_inject_says_why() {
    let ingress =
        object("networking.k8s.io/v1", "Ingress", "defaultBackend: {service: {name: shop}}");
    let list = json!({"kind": "List", "items": [pod(&format!("{LIVE}, {READY}")), ingress]});
    assert_has(&ran("inject", &list).err, "app's readinessProbe stays, because GKE's Ingress");
}

#[test]
fn azure_falls_back_on_the_liveness_probe() {
    let [ingress, service] = ingress("azure-application-gateway", "shop");
    let list = json!({"kind": "List", "items": [shop(LIVE), ingress, service]});
    assert_has(&ran("inject", &list).err, "left alone: app's livenessProbe stays, because Azure's");
}
