//! What the rest of the input says about the cluster that a workload lands in.

use std::collections::{BTreeMap, HashMap};

use model::{Probe, config::RawSettings};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{json::Get, settings};
use crate::{
    view::{self, Container, Expression, Labels, Metadata, Pod, ResourceList, Selector},
    views,
};

/// The kinds that bear on the sidecar.
pub(crate) const KINDS: [&str; 8] = [
    "LimitRange",
    "ResourceQuota",
    "HorizontalPodAutoscaler",
    "NetworkPolicy",
    "Namespace",
    "Service",
    "Ingress",
    "IngressClass",
];

views! {
    pub(crate) struct LimitRange { limits: Vec<LimitRangeItem> }

    pub(crate) struct LimitRangeItem {
        r#type: String,
        min: ResourceList,
        max: ResourceList,
        default: ResourceList,
        default_request: ResourceList,
        max_limit_request_ratio: ResourceList,
    }

    pub(crate) struct Quota { spec: QuotaSpec, status: QuotaAmounts }
    pub(crate) struct QuotaSpec { hard: ResourceList, scopes: Vec<String>, scope_selector: ScopeSelector }
    pub(crate) struct ScopeSelector { match_expressions: Vec<Scope> }
    pub(crate) struct Scope { scope_name: String, operator: String, values: Vec<Value> }
    pub(crate) struct QuotaAmounts { hard: ResourceList, used: ResourceList }
    pub(crate) struct Autoscaler { scale_target_ref: ScaleTarget, metrics: Vec<Metric> }
    pub(crate) struct ScaleTarget { kind: String, name: String }
    pub(crate) struct Metric { resource: ResourceMetric }
    pub(crate) struct ResourceMetric { name: String, target: MetricTarget }
    pub(crate) struct MetricTarget { r#type: String }
    pub(crate) struct NetworkPolicy { pod_selector: Selector, policy_types: Vec<String>, ingress: Vec<PolicyRule> }
    pub(crate) struct PolicyRule { ports: Vec<PolicyPort>, from: Vec<PolicyPeer> }
    pub(crate) struct PolicyPeer { ip_block: IpBlock }
    pub(crate) struct IpBlock { cidr: String, except: Vec<String> }
    pub(crate) struct PolicyPort { protocol: Option<String>, port: Value, end_port: Option<u64> }
    pub(crate) struct Service { selector: Labels }
    pub(crate) struct Ingress { ingress_class_name: Option<String>, default_backend: Backend, rules: Vec<IngressRule> }
    pub(crate) struct IngressClass { controller: String }
    pub(crate) struct IngressRule { http: IngressPaths }
    pub(crate) struct IngressPaths { paths: Vec<IngressPath> }
    pub(crate) struct IngressPath { backend: Backend }
    pub(crate) struct Backend { service: Metadata }
}

#[derive(Default)]
pub struct Cluster {
    namespaces: Index<Metadata>,
    limit_ranges: Index<LimitRange>,
    quotas: Index<Quota>,
    autoscalers: Index<Autoscaler>,
    policies: Index<NetworkPolicy>,
    /// Each with its name.
    services: Index<(String, Selector)>,
    /// The classes of the Ingresses, by the Services that they lead to.
    ingresses: Index<Option<String>>,
    /// The controller of each IngressClass. That of the default class is also under `None`.
    ingress_controllers: HashMap<Option<String>, String>,
}

/// The input may have objects for each of thousands of workloads. They are indexed by what they apply
/// to, so that no workload has to look at those of all the others.
struct Index<T> {
    objects: Vec<T>,
    /// Positions in `objects`, by namespace. That of a Namespace is its own name.
    positions: HashMap<Subject, BTreeMap<Option<String>, Vec<usize>>>,
}

/// What an object applies to.
#[derive(PartialEq, Eq, Hash)]
enum Subject {
    /// Everything in the namespace.
    All,
    /// The workload or the Service of this name.
    Name(String),
    /// Pods that have this label, with this value if one is given. The selector may ask for more.
    Label(String, Option<String>),
}

/// One workload, and the cluster around it.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub kind: &'a str,
    pub name: &'a str,
    pub namespace: Option<&'a str>,
    /// What its user writes before the name of a setting: that of a flag, or that of an annotation.
    pub setting_prefix: &'a str,
    /// The webhook has met it, perhaps only because of its namespace's label.
    pub is_admission: bool,
}

impl Cluster {
    /// Keeps the object if it is of one of the [`KINDS`]. Other projects have kinds of the same
    /// names, so the API group counts too.
    pub fn add(&mut self, api_version: &str, kind: &str, object: &Value) {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        if !["", "autoscaling", "networking.k8s.io"].contains(&group) {
            return;
        }
        let (metadata, spec): (Metadata, _) = (view::of(object.at("metadata")), object.at("spec"));
        let namespace = metadata.namespace.clone();
        match kind {
            "Namespace" => self.namespaces.add(metadata.name.clone(), [Subject::All], metadata),
            "LimitRange" => self.limit_ranges.add(namespace, [Subject::All], view::of(spec)),
            "ResourceQuota" => self.quotas.add(namespace, [Subject::All], view::of(object)),
            "HorizontalPodAutoscaler" => {
                let autoscaler: Autoscaler = view::of(spec);
                let target = Subject::Name(autoscaler.scale_target_ref.name.clone());
                self.autoscalers.add(namespace, [target], autoscaler);
            }
            "NetworkPolicy" => {
                let policy: NetworkPolicy = view::of(spec);
                self.policies.add(namespace, self.policies.narrowest(&policy.pod_selector), policy);
            }
            "Service" => {
                let (name, Service { selector: match_labels }) =
                    (metadata.name.unwrap_or_default(), view::of(spec));
                let (selector, mut subjects) = (
                    Selector { match_labels, ..Selector::default() },
                    vec![Subject::Name(name.clone())],
                );
                // A Service with no selector selects no pods.
                if !selector.match_labels.0.is_empty() {
                    subjects.extend(self.services.narrowest(&selector));
                }
                self.services.add(namespace, subjects, (name, selector));
            }
            "Ingress" => {
                let ingress: Ingress = view::of(spec);
                let class = metadata.annotations.get("kubernetes.io/ingress.class");
                let class = class.map(String::from).or(ingress.ingress_class_name);
                let paths = ingress.rules.into_iter().flat_map(|rule| rule.http.paths);
                let backends = paths.map(|path| path.backend).chain([ingress.default_backend]);
                let services = backends.filter_map(|it| it.service.name).map(Subject::Name);
                self.ingresses.add(namespace, services, class);
            }
            "IngressClass" => {
                let IngressClass { controller } = view::of(spec);
                let is_default =
                    metadata.annotations.get("ingressclass.kubernetes.io/is-default-class")
                        == Some("true");
                let classes = metadata.name.map(Some).into_iter().chain(is_default.then_some(None));
                self.ingress_controllers.extend(classes.map(|class| (class, controller.clone())));
            }
            _ => {}
        }
    }

    /// The settings of this Namespace. `None` if the input does not have it, or
    /// if no name is given and the input has several.
    pub fn settings_of(&self, namespace: Option<&str>) -> Option<RawSettings> {
        match self.namespaces.find(namespace, Subject::All)[..] {
            [only] => Some(settings::of_namespace(only)),
            _ => None,
        }
    }
}

impl QuotaSpec {
    /// Mirrors `podMatchesScopeFunc` in pkg/quota/v1/evaluator/core. Any other scope is taken to match.
    fn counts(&self, Pod { spec, .. }: &Pod) -> bool {
        let listed = self.scopes.iter().map(|name| (name, "Exists", &[][..]));
        let selected = self
            .scope_selector
            .match_expressions
            .iter()
            .map(|it| (&it.scope_name, &*it.operator, &it.values[..]));
        listed.chain(selected).all(|(name, operator, values)| match name.as_str() {
            "Terminating" => spec.active_deadline_seconds.is_some(),
            "NotTerminating" => spec.active_deadline_seconds.is_none(),
            "PriorityClass" => {
                let expression = Expression {
                    key: name.clone(),
                    operator: operator.into(),
                    values: values.into(),
                };
                expression.accepts(spec.priority_class_name.as_ref())
            }
            _ => true,
        })
    }
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { objects: Vec::new(), positions: HashMap::new() }
    }
}

impl<T> Index<T> {
    fn add(
        &mut self,
        namespace: Option<String>,
        subjects: impl IntoIterator<Item = Subject>,
        object: T,
    ) {
        for subject in subjects {
            let by_namespace = self.positions.entry(subject).or_default();
            by_namespace.entry(namespace.clone()).or_default().push(self.objects.len());
        }
        self.objects.push(object);
    }

    /// Every pod that the selector selects is one of these subjects. All the objects of a chart
    /// share some labels, so we choose the requirement that has the fewest objects so far.
    fn narrowest(&self, selector: &Selector) -> Vec<Subject> {
        let label =
            |key: &str, value: &Value| Subject::Label(key.into(), value.as_str().map(String::from));
        let labels = selector.match_labels.0.iter().map(|(key, value)| vec![label(key, value)]);
        let expressions = selector.match_expressions.iter().filter_map(|it| match &*it.operator {
            "In" => Some(it.values.iter().map(|value| label(&it.key, value)).collect()),
            "Exists" => Some(vec![label(&it.key, &Value::Null)]),
            _ => None,
        });
        let count = |subjects: &Vec<Subject>| -> usize {
            let by_namespace = subjects.iter().filter_map(|subject| self.positions.get(subject));
            by_namespace.flat_map(BTreeMap::values).take(100).map(Vec::len).sum()
        };
        labels.chain(expressions).min_by_key(count).unwrap_or(vec![Subject::All])
    }

    /// Charts name the namespace on some objects and not on others, so an object that names none is
    /// taken to be in the workload's.
    fn find(&self, namespace: Option<&str>, subject: Subject) -> Vec<&T> {
        let Some(by_namespace) = self.positions.get(&subject) else { return Vec::new() };
        let lists = match namespace {
            Some(ours) => Vec::from_iter(
                [None, Some(ours.into())].iter().filter_map(|name| by_namespace.get(name)),
            ),
            None => Vec::from_iter(by_namespace.values()),
        };
        lists.into_iter().flatten().filter_map(|at| self.objects.get(*at)).collect()
    }

    /// The objects whose selectors may select a pod with these labels.
    fn candidates(&self, namespace: Option<&str>, labels: &Labels) -> Vec<&T> {
        let subjects = labels.0.iter().flat_map(|(key, value)| {
            [None, value.as_str().map(String::from)].map(|value| Subject::Label(key.clone(), value))
        });
        subjects.chain([Subject::All]).flat_map(|subject| self.find(namespace, subject)).collect()
    }
}

impl<'a> Context<'a> {
    /// There may be several, if the workload names none.
    pub fn namespaces(self) -> Vec<&'a Metadata> {
        self.cluster.namespaces.find(self.namespace, Subject::All)
    }

    /// The items of the LimitRanges for `Container` or for `Pod`.
    pub(crate) fn limit_ranges(
        self,
        of: &'a str,
    ) -> impl Iterator<Item = &'a LimitRangeItem> + Clone {
        let ranges = self.cluster.limit_ranges.find(self.namespace, Subject::All).into_iter();
        ranges.flat_map(|range| &range.limits).filter(move |item| item.r#type == of)
    }

    /// Whether a ResourceQuota counts this, such as `limits.cpu`.
    pub fn has_quota_on(self, key: &str) -> bool {
        self.cluster
            .quotas
            .find(self.namespace, Subject::All)
            .iter()
            .any(|it| it.spec.hard.has(key))
    }

    /// The least that a ResourceQuota has left of this, in thousandths. Only a quota that was read
    /// from a cluster has the status that tells.
    pub fn room_in_quotas(self, key: &str, pod: &Pod) -> Option<u128> {
        let quotas = self
            .cluster
            .quotas
            .find(self.namespace, Subject::All)
            .into_iter()
            .filter(|it| it.spec.counts(pod));
        let amount = |list: &ResourceList| {
            list.has(key).then(|| list.get(key).map_or(0, |it| it.thousandths))
        };
        quotas
            .filter_map(|it| {
                Some(amount(&it.status.hard)?.saturating_sub(amount(&it.status.used)?))
            })
            .min()
    }

    /// Whether an autoscaler goes by how much of this resource's requests the pods use.
    pub fn scales_on_utilization_of(self, resource: &str) -> bool {
        let named = self.cluster.autoscalers.find(self.namespace, Subject::Name(self.name.into()));
        let is_it = |it: &Metric| {
            it.resource.name == resource && it.resource.target.r#type == "Utilization"
        };
        named.iter().filter(|it| it.scale_target_ref.kind == self.kind).any(|it| {
            match &it.metrics[..] {
                // That is autoscaling/v1, and the default of v2.
                [] => resource == "cpu",
                metrics => metrics.iter().any(is_it),
            }
        })
    }

    pub(crate) fn network_policies(
        self,
        labels: &Labels,
    ) -> impl Iterator<Item = &'a NetworkPolicy> {
        let candidates = self.cluster.policies.candidates(self.namespace, labels);
        candidates.into_iter().filter(|policy| policy.pod_selector.selects(labels))
    }

    /// The one that an Ingress in the input puts in front of this pod.
    pub fn load_balancer(self, pod: &Pod) -> Option<LoadBalancer> {
        let (Cluster { services, ingresses, ingress_controllers, .. }, labels) =
            (self.cluster, &pod.metadata.labels);
        let candidates = services.candidates(self.namespace, labels).into_iter();
        let selecting =
            candidates.filter(|(_, selector)| selector.selects(labels)).map(|it| &*it.0);
        // A Service that is not in the input is usually named after its workload.
        let likely = (labels.0.values().filter_map(Value::as_str).chain([self.name]))
            .filter(|name| services.find(self.namespace, Subject::Name((*name).into())).is_empty());
        let names = selecting.chain(likely).map(|name| Subject::Name(name.into()));
        let classes = names.flat_map(|name| ingresses.find(self.namespace, name));
        let serving = classes.map(|class| ingress_controllers.get(class).or(class.as_ref()));
        serving.filter_map(|name| LoadBalancer::named(name.map(String::as_str))).max()
    }
}

/// A load balancer that takes its health check from a pod's probes. It would not find the app's
/// health path in a probe that points at us, and would send the pod no traffic. So the probes that it
/// reads stay as they are.
///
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
    /// By an Ingress's controller, or by its class if the input has no IngressClass for that.
    fn named(name: Option<&str>) -> Option<Self> {
        match name {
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
    pub fn reads(self, probe: Probe, container: &Container) -> bool {
        let is_http = container.readiness_probe.as_ref().is_some_and(|it| it.http_get.is_some());
        match (self, probe) {
            (Self::Gke, Probe::Readiness) => is_http,
            (Self::Azure, Probe::Readiness) => true,
            (Self::Azure, Probe::Liveness) => !is_http,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_workload_looks_at_only_a_few_of_thousands_of_policies() {
        let (mut cluster, labels) =
            (Cluster::default(), |n: u32| json!({"chart": "shop", "app": n.to_string()}));
        for n in 0..3000 {
            let policy = json!({"spec": {"podSelector": {"matchLabels": labels(n)}}});
            cluster.add("networking.k8s.io/v1", "NetworkPolicy", &policy);
        }
        let found = cluster.policies.candidates(None, &view::of(&labels(2999))).len();
        assert!((1..=3).contains(&found), "{found}");
    }
}
