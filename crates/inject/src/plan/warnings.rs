//! Why a pod can't have the sidecar, and what the sidecar changes for the things around it.
//!
//! No warning names the workload, so that all the workloads with one cause share one line.

use std::{net::Ipv4Addr, path::Path};

use ipnet::Ipv4Net;

use super::{
    cluster::{Context, PolicyPeer, PolicyPort},
    container::GatedContainer,
    mesh::Mesh,
    settings::InjectSettings,
};
use crate::view::{FOLDER, Labels, Mount, NAME, Pod, PodSpec, Selector, TOKEN_VOLUME};

const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
/// The address from which Istio's ambient mode makes the kubelet's probes come.
const AMBIENT_KUBELET: Ipv4Addr = Ipv4Addr::new(169, 254, 7, 127);

/// Why the pod can't have the sidecar, although it has probes.
pub(crate) fn obstacle(
    pod: &Pod,
    settings: &InjectSettings,
    gated: &[GatedContainer],
    context: Context,
) -> Option<String> {
    let (spec, port, prefix) = (&pod.spec, settings.port(), context.setting_prefix);
    let declares_port =
        pod.containers().flat_map(|it| &it.ports).any(|it| it.container_port == Some(port.into()));
    let is_in_our_place = |mount: &Mount| {
        let mut paths = mount.mount_path.iter().chain(&mount.device_path);
        mount.name == NAME || paths.any(|path| Path::new(path) == Path::new(FOLDER))
    };
    let mut mounts =
        pod.containers().flat_map(|it| it.volume_mounts.iter().chain(&it.volume_devices));
    Some(if runs_on_windows(spec) {
        "it runs on Windows".into()
    } else if spec.host_network && settings.port.is_none() {
        format!(
            "it uses the host's network, where two sidecars on one port would answer for each other; give it a {prefix}port of its own"
        )
    } else if declares_port || gated.iter().any(|container| container.checks_port(port)) {
        format!("it uses port {port} itself; choose another with {prefix}port")
    } else if settings.is_classic() && matches!(&*spec.restart_policy, "Never" | "OnFailure") {
        format!("a classic sidecar would keep it from completing; use {prefix}layout native")
    } else if spec.volumes.iter().any(|volume| volume.name == NAME) || mounts.any(is_in_our_place) {
        format!("it already has a volume named {NAME}, or one mounted at {FOLDER}")
    } else if gated.iter().any(GatedContainer::asks_controller)
        && spec.volumes.iter().any(|it| it.name == TOKEN_VOLUME)
    {
        format!("it already has a volume named {TOKEN_VOLUME}")
    } else {
        return None;
    })
}

fn runs_on_windows(spec: &PodSpec) -> bool {
    let required = &spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution;
    // A node has to meet every expression of any one term.
    let rules_out_linux = |term: &Selector| {
        let mut about_os = term.match_expressions.iter().filter(|it| OS_LABELS.contains(&&*it.key));
        about_os.any(|expression| !expression.accepts(Some(&"linux".into())))
    };
    let terms = &required.node_selector_terms;
    spec.os.name == "windows"
        || OS_LABELS.iter().any(|label| spec.node_selector.get(label) == Some("windows"))
        || (!terms.is_empty() && terms.iter().all(rules_out_linux))
}

/// For network policies, node drains and meshes.
pub(crate) fn about_the_cluster(
    pod: &Pod,
    gated: &[GatedContainer],
    port: u16,
    mesh: Mesh,
    context: Context,
) -> Vec<String> {
    let mut warnings = Vec::new();
    let is_closed_to = |source| is_port_closed(&pod.metadata.labels, port, source, context);
    if mesh == Mesh::Ambient
        && gated.iter().any(GatedContainer::is_probed_on_our_port)
        && is_closed_to(Some(AMBIENT_KUBELET))
    {
        warnings.push(format!("a NetworkPolicy does not admit port {port} from {AMBIENT_KUBELET}, and in Istio's ambient mode some networks apply it to the kubelet's probes, which would then all fail; add the port to it, or use --style exec"));
    } else if is_closed_to(None) {
        warnings.push(format!("a NetworkPolicy does not admit port {port}; most networks let the kubelet's probes through anyway, but not Prometheus, so add the port to it"));
    }
    // kubectl never evicts a DaemonSet's pods.
    if context.kind != "DaemonSet"
        && pod.spec.volumes.iter().all(|volume| volume.empty_dir.is_none())
    {
        warnings.push(
            "the pod now has an emptyDir, so `kubectl drain` needs --delete-emptydir-data".into(),
        );
    }
    let mut dependencies = gated.iter().flat_map(|it| it.spec.depends_on.iter().flatten());
    if mesh != Mesh::None && dependencies.any(|check| check.value.tcp_socket.is_some()) {
        warnings.push("the mesh's proxy accepts every connection, so a tcp:// dependency never looks down; use an http:// or grpc:// check, or exclude its port from the mesh".into());
    }
    warnings
}

pub(crate) const NO_GRPC_IN_LINKERD: &str = "Linkerd does not authorise gRPC probes, so they became http; use --style exec to have the reason in events";
pub(crate) const NO_REASON_IN_ISTIO: &str = "Istio still rewrites the pod's probes, which drops the reason from a gRPC probe's event; use --style exec to keep it";

/// With no `source`, whether it is closed to everyone.
fn is_port_closed(labels: &Labels, port: u16, source: Option<Ipv4Addr>, context: Context) -> bool {
    let mut isolating = (context.network_policies(labels))
        .filter(|policy| {
            policy.policy_types.is_empty() || policy.policy_types.iter().any(|it| it == "Ingress")
        })
        .peekable();
    let is_ours = |entry: &PolicyPort| {
        let is_in_range =
            |first: u64| (first..=entry.end_port.unwrap_or(first)).contains(&port.into());
        entry.protocol.as_ref().is_none_or(|protocol| protocol == "TCP")
            && (entry.port.is_null()
                || entry.port == NAME
                || entry.port.as_u64().is_some_and(is_in_range))
    };
    let has_source = |cidr: &String| {
        cidr.parse::<Ipv4Net>().is_ok_and(|net| source.is_some_and(|it| net.contains(&it)))
    };
    let is_source = |PolicyPeer { ip_block }: &PolicyPeer| {
        has_source(&ip_block.cidr) && !ip_block.except.iter().any(has_source)
    };
    isolating.peek().is_some()
        && !isolating
            .flat_map(|policy| &policy.ingress)
            .filter(|rule| {
                source.is_none() || rule.from.is_empty() || rule.from.iter().any(is_source)
            })
            .any(|rule| rule.ports.is_empty() || rule.ports.iter().any(is_ours))
}
