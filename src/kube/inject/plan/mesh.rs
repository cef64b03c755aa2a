//! Service meshes, which redirect a pod's inbound ports to a proxy.
//!
//! Istio captures our port, and under strict mTLS it resets the kubelet's plain connections. So the
//! port is excluded from capture. Linkerd captures it too, but authorises the paths of httpGet
//! probes, so there we only avoid the grpc style. Consul is like Istio. Istio's ambient mode lets the
//! kubelet through on any port. None of them captures our checks, which go to the pod's own address.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    json::Get,
    pod::{containers, probe_field},
};
use crate::api::probe::Probe;

/// Istio takes traffic from this user or group for its proxy's own, and captures it differently.
pub const ISTIO_PROXY_ID: u64 = 1337;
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
pub fn detect<'a>(template: &Value, namespaces: impl Iterator<Item = &'a Value>) -> Option<Mesh> {
    let found = namespaces.filter_map(|namespace| detect_in(template, namespace));
    found.min_by_key(|mesh| *mesh as u8).or_else(|| detect_in(template, &Value::Null))
}

fn detect_in(template: &Value, namespace: &Value) -> Option<Mesh> {
    let [pod, of_namespace] = [template, namespace].map(|it| it.at("metadata"));
    let has = |name: &str| containers(template).any(|container| container.at("name") == name);
    let has_revision = |metadata: &Value| metadata.at("labels").at("istio.io/rev").is_string();
    let opt_in = ["labels", "annotations"]
        .iter()
        .find_map(|it| pod.at(it).at("sidecar.istio.io/inject").as_str());
    let istio = match (of_namespace.at("labels").at("istio-injection").as_str(), opt_in) {
        (Some("disabled"), _) | (_, Some("false")) => Some(false),
        (Some("enabled"), _) | (_, Some("true")) => Some(true),
        _ => {
            (has_revision(pod) || has_revision(of_namespace) || has("istio-proxy")).then_some(true)
        }
    };
    let linkerd = [pod, of_namespace]
        .iter()
        .find_map(|it| it.at("annotations").at("linkerd.io/inject").as_str());
    let consul = pod.at("annotations").at("consul.hashicorp.com/connect-inject").as_str();
    let dataplane = [pod, of_namespace]
        .iter()
        .find_map(|it| it.at("labels").at("istio.io/dataplane-mode").as_str());
    match (istio, linkerd) {
        // No mesh injects such a pod, whose ports are the node's.
        _ if template.at("spec").at("hostNetwork") == true => Some(Mesh::None),
        (Some(true), _) => Some(Mesh::Istio),
        (_, Some("enabled" | "ingress")) => Some(Mesh::Linkerd),
        _ if has("linkerd-proxy") => Some(Mesh::Linkerd),
        _ if consul == Some("true") => Some(Mesh::Consul),
        _ if dataplane == Some("ambient") => Some(Mesh::Ambient),
        (None, None) if consul.or(dataplane).is_none() => None,
        _ => Some(Mesh::None),
    }
}

/// Whether Istio has already injected this pod. Its rules are then fixed, and capture our port.
/// Its probes point at Istio's agent, so to take them for the app's would build a loop.
pub fn is_injected_by_istio(template: &Value) -> bool {
    let is_rewritten = |handler: &Value| {
        let get = handler.at("httpGet");
        let path = get.at("path").as_str().and_then(|path| path.strip_prefix("/app-health/"));
        let names_a_probe =
            |path: &str| Probe::ALL.iter().any(|probe| path.ends_with(probe.route()));
        path.is_some_and(|path| *get.at("port") == AGENT_PORT || names_a_probe(path))
    };
    !template.at("metadata").at("annotations").at("sidecar.istio.io/status").is_null()
        || containers(template).any(|container| container.at("name") == "istio-init")
        || handlers(template).any(is_rewritten)
}

/// Whether a probe or a hook of the pod still dials another port than ours, and so needs the mesh
/// to pass it through its proxy.
pub fn needs_probe_rewrite(template: &Value, our_port: u16) -> bool {
    let mut network =
        handlers(template).flat_map(|it| ["httpGet", "tcpSocket", "grpc"].map(|kind| it.at(kind)));
    network.any(|handler| handler.is_object() && *handler.at("port") != our_port)
}

/// The probes and hooks of the pod, less those of a mesh's proxy.
fn handlers(template: &Value) -> impl Iterator<Item = &Value> {
    let apps = containers(template).filter(|it| !it.at("name").as_str().is_some_and(is_proxy));
    apps.flat_map(|container| {
        let probes = Probe::ALL.map(|probe| container.at(probe_field(probe)));
        probes
            .into_iter()
            .chain(["postStart", "preStop"].map(|it| container.at("lifecycle").at(it)))
    })
}
