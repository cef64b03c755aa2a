//! Load balancers that take their health check from a pod's probes.
//!
//! Such a load balancer would no longer find the app's health path in a probe that points at us, and
//! would send the pod no traffic. So the probes that it reads stay as they are.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{cluster::Surroundings, json::Get, pod::probe_field};
use crate::api::probe::Probe;

/// Azure's comes last, because it keeps more probes and so wins if a workload is behind both.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum LoadBalancer {
    #[strum(to_string = "GKE's Ingress")]
    Gke,
    #[strum(to_string = "Azure's Application Gateway")]
    Azure,
}

impl LoadBalancer {
    /// The one that an Ingress in the input puts in front of this pod.
    pub fn detect(template: &Value, around: Surroundings) -> Option<Self> {
        let labels = template.at("metadata").at("labels");
        let services = around.selecting("Service", labels).into_iter();
        let selecting = services.filter_map(|service| service.at("metadata").at("name").as_str());
        // A Service that is not in the input is usually named after its workload.
        let values = labels.as_object().into_iter().flatten().filter_map(|(_, it)| it.as_str());
        let likely =
            values.chain([around.name]).filter(|name| around.by_name("Service", name).is_empty());
        let ingresses = selecting.chain(likely).flat_map(|name| around.by_name("Ingress", name));
        ingresses.filter_map(Self::of_ingress).max()
    }

    fn of_ingress(ingress: &Value) -> Option<Self> {
        let annotation = ingress.at("metadata").at("annotations").at("kubernetes.io/ingress.class");
        match annotation.as_str().or(ingress.at("spec").at("ingressClassName").as_str()) {
            // GKE serves every Ingress that names no class.
            None | Some("gce" | "gce-internal" | "gce-regional-external") => Some(Self::Gke),
            Some("azure/application-gateway" | "azure-application-gateway") => Some(Self::Azure),
            Some(_) => None,
        }
    }

    /// Whether it reads this probe of the container, or would once that was an httpGet probe of ours.
    ///
    /// GKE reads an httpGet readiness probe of the Service's own port (`getHTTPProbe` in
    /// kubernetes/ingress-gce). Azure reads one of any port, and otherwise an httpGet liveness probe
    /// (pkg/appgw/health_probes.go in Azure/application-gateway-kubernetes-ingress).
    pub fn reads(self, probe: Probe, container: &Value) -> bool {
        let is_http = container.at(probe_field(Probe::Readiness)).at("httpGet").is_object();
        match (self, probe) {
            (Self::Gke, Probe::Readiness) => is_http,
            (Self::Azure, Probe::Readiness) => true,
            (Self::Azure, Probe::Liveness) => !is_http,
            _ => false,
        }
    }
}
