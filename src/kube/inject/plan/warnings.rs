//! What the sidecar changes for autoscalers, quotas, network policies and node drains.
//!
//! No text here names the workload, so that all the workloads with one cause share one line.

use serde_json::Value;

use super::{
    amounts::Amounts,
    cluster::Surroundings,
    json::{Get, items},
    mesh::Mesh,
    pod::NAME,
};

/// `original` is the template without us, and `resources` are the sidecar's.
pub fn about(
    original: &Value,
    resources: &Value,
    port: u16,
    mesh: Mesh,
    around: Surroundings,
) -> Vec<String> {
    // With pod-level requests, an autoscaler divides by those, and the sidecar changes nothing. The
    // API server fills them in where only limits are given.
    let of_pod = original.at("spec").at("resources");
    let sums_requests =
        ["cpu", "memory"].iter().all(|name| Amounts::read(of_pod, name) == Amounts::default());
    let mut warnings = Vec::from_iter(autoscalers(resources, around).filter(|_| sums_requests));
    let is_counted = |name: &str| {
        let Amounts { request, limit } = Amounts::read(resources, name);
        let counts = |prefix| around.has_quota_on(&format!("{prefix}{name}"));
        (request.is_some() && (counts("") || counts("requests.")))
            || (limit.is_some() && counts("limits."))
    };
    if ["cpu", "memory", "ephemeral-storage"].into_iter().any(is_counted) {
        warnings.push("a ResourceQuota counts the sidecar's resources too, so a full one will refuse new pods; leave room for them, or see --cpu-request and --memory-request".into());
    }
    if is_port_closed(original.at("metadata").at("labels"), port, around) {
        warnings.push(match mesh {
            Mesh::Ambient => format!("a NetworkPolicy does not admit port {port}, and in Istio's ambient mode some networks apply it to the kubelet's probes, which would then all fail; add the port to it, or use --style exec"),
            _ => format!("a NetworkPolicy does not admit port {port}; most networks let the kubelet's probes through anyway, but not Prometheus, so add the port to it"),
        });
    }
    // kubectl never evicts a DaemonSet's pods.
    let mut volumes = items(original.at("spec").at("volumes"));
    if around.kind != "DaemonSet" && !volumes.any(|volume| volume.get("emptyDir").is_some()) {
        warnings.push(
            "the pod now has an emptyDir, so `kubectl drain` needs --delete-emptydir-data".into(),
        );
    }
    warnings
}

/// Utilization is the use of all containers over the requests of all containers
/// (`calculatePodRequests` in pkg/controller/podautoscaler/replica_calculator.go).
fn autoscalers(resources: &Value, around: Surroundings) -> impl Iterator<Item = String> {
    let named = around.by_name("HorizontalPodAutoscaler", around.name).into_iter();
    let specs = named.map(|autoscaler| autoscaler.at("spec"));
    let ours = specs.filter(move |spec| spec.at("scaleTargetRef").at("kind") == around.kind);
    let scales_on = move |name: &&str| {
        let is_utilization =
            |it: &Value| it.at("name") == name && it.at("target").at("type") == "Utilization";
        ours.clone().any(|spec| match spec.at("metrics").as_array().filter(|all| !all.is_empty()) {
            Some(metrics) => metrics.iter().any(|metric| is_utilization(metric.at("resource"))),
            // That is autoscaling/v1, and the default of v2.
            None => *name == "cpu",
        })
    };
    ["cpu", "memory"].into_iter().filter(scales_on).map(|name| {
        let effect = match Amounts::read(resources, name) == Amounts::default() {
            true => "can't compute it while the sidecar has no request",
            false => "now counts the sidecar's request, so it scales up later or never",
        };
        format!("a HorizontalPodAutoscaler on {name} utilization {effect}; change its metric from Resource to ContainerResource, with the app's container")
    })
}

fn is_port_closed(labels: &Value, port: u16, around: Surroundings) -> bool {
    let specs =
        around.selecting("NetworkPolicy", labels).into_iter().map(|policy| policy.at("spec"));
    let mut isolating = specs
        .filter(|spec| {
            let mut types = items(spec.at("policyTypes")).peekable();
            types.peek().is_none() || types.any(|it| it == "Ingress")
        })
        .peekable();
    let is_ours = |entry: &Value| {
        let is_in_range = |first: u64| {
            (first..=entry.at("endPort").as_u64().unwrap_or(first)).contains(&port.into())
        };
        let named = entry.at("port");
        entry.at("protocol").as_str().is_none_or(|protocol| protocol == "TCP")
            && (named.is_null() || named == NAME || named.as_u64().is_some_and(is_in_range))
    };
    let admits = |rule: &Value| {
        items(rule.at("ports")).next().is_none() || items(rule.at("ports")).any(is_ours)
    };
    isolating.peek().is_some() && !isolating.flat_map(|spec| items(spec.at("ingress"))).any(admits)
}
