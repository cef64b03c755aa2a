//! Service meshes, which redirect a pod's inbound ports to a proxy.
//!
//! Istio captures our port, and under strict mTLS it resets the kubelet's plain connections. So the
//! port is excluded from capture. Linkerd captures it too, but authorises the paths of httpGet
//! probes, so there we only avoid the grpc style. Consul is like Istio. Istio's ambient mode lets the
//! kubelet through on any port. None of them captures our checks, which go to the pod's own address.

use model::Probe;
use serde::{Deserialize, Serialize};

use crate::view::{Container, Handler, Metadata, NetworkAction, Pod};

/// Istio takes traffic from this user or group for its proxy's own, and captures it differently.
pub(crate) const ISTIO_PROXY_ID: u64 = 1337;
const AGENT_PORT: u16 = 15020;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Mesh {
    Istio,
    Linkerd,
    Consul,
    Ambient,
    None,
}

/// The annotations by which a pod tells its mesh what to leave alone.
pub struct MeshAnnotations {
    /// The inbound ports that are not captured, with commas between them.
    pub excluded_ports: &'static str,
    /// With "false", the pod's probes are not pointed at the mesh's proxy.
    pub rewrites_probes: &'static str,
}

impl Mesh {
    /// `None` if the kubelet reaches our port without any.
    pub fn annotations(self) -> Option<MeshAnnotations> {
        match self {
            Self::Istio => Some(MeshAnnotations {
                excluded_ports: "traffic.sidecar.istio.io/excludeInboundPorts",
                rewrites_probes: "sidecar.istio.io/rewriteAppHTTPProbers",
            }),
            Self::Consul => Some(MeshAnnotations {
                excluded_ports: "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
                rewrites_probes: "consul.hashicorp.com/transparent-proxy-overwrite-probes",
            }),
            Self::Linkerd | Self::Ambient | Self::None => None,
        }
    }
}

pub fn is_proxy(container: &str) -> bool {
    matches!(container, "istio-proxy" | "linkerd-proxy" | "consul-dataplane")
}

/// The mesh that will inject this pod, or `None` if nothing says. If the input has several
/// Namespaces that may be the pod's, any mesh among them counts: to prepare for a mesh that never
/// comes does no harm.
pub(crate) fn detect(pod: &Pod, namespaces: &[&Metadata]) -> Option<Mesh> {
    let found = namespaces.iter().filter_map(|namespace| detect_in(pod, namespace));
    found.min_by_key(|mesh| *mesh as u8).or_else(|| detect_in(pod, &Metadata::default()))
}

fn detect_in(pod: &Pod, namespace: &Metadata) -> Option<Mesh> {
    let (own, both) = (&pod.metadata, [&pod.metadata, namespace]);
    let opt_in =
        [&own.labels, &own.annotations].iter().find_map(|it| it.get("sidecar.istio.io/inject"));
    let has_revision = both.iter().any(|it| it.labels.get("istio.io/rev").is_some());
    let istio = match (namespace.labels.get("istio-injection"), opt_in) {
        (Some("disabled"), _) | (_, Some("false")) => Some(false),
        (Some("enabled"), _) | (_, Some("true")) => Some(true),
        _ => (has_revision || pod.container("istio-proxy").is_some()).then_some(true),
    };
    let linkerd = both.iter().find_map(|it| it.annotations.get("linkerd.io/inject"));
    let consul = own.annotations.get("consul.hashicorp.com/connect-inject");
    let dataplane = both.iter().find_map(|it| it.labels.get("istio.io/dataplane-mode"));
    match (istio, linkerd) {
        // No mesh injects such a pod, whose ports are the node's.
        _ if pod.spec.host_network => Some(Mesh::None),
        (Some(true), _) => Some(Mesh::Istio),
        (_, Some("enabled" | "ingress")) => Some(Mesh::Linkerd),
        _ if pod.container("linkerd-proxy").is_some() => Some(Mesh::Linkerd),
        _ if consul == Some("true") => Some(Mesh::Consul),
        _ if dataplane == Some("ambient") => Some(Mesh::Ambient),
        (None, None) if consul.or(dataplane).is_none() => None,
        _ => Some(Mesh::None),
    }
}

/// Whether Istio has already injected this pod. Its rules are then fixed, and capture our port.
/// Its probes point at Istio's agent, so to take them for the app's would build a loop.
pub(crate) fn is_injected_by_istio(pod: &Pod) -> bool {
    let is_rewritten = |get: &NetworkAction| {
        let names_a_probe = Probe::ALL.iter().any(|probe| get.path.ends_with(probe.route()));
        get.path.starts_with("/app-health/") && (get.port == AGENT_PORT || names_a_probe)
    };
    pod.metadata.annotations.has("sidecar.istio.io/status")
        || pod.container("istio-init").is_some()
        || handlers(pod).filter_map(|it| it.http_get.as_ref()).any(is_rewritten)
}

/// Whether a probe or a hook of the pod still dials another port than ours, and so needs the mesh
/// to pass it through its proxy.
pub(crate) fn needs_probe_rewrite(pod: &Pod, our_port: u16) -> bool {
    handlers(pod).flat_map(Handler::network_actions).any(|action| action.port != our_port)
}

/// The probes and hooks of the pod, less those of a mesh's proxy.
fn handlers(pod: &Pod) -> impl Iterator<Item = &Handler> {
    pod.containers().filter(|it| !is_proxy(&it.name)).flat_map(Container::handlers)
}
