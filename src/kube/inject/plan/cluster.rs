//! What the rest of the input says about the cluster that a workload lands in.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::{
    json::{Get, items},
    pod::selects,
    quantity::Quantity,
};

/// The kinds that bear on the sidecar.
pub const KINDS: [&str; 7] = [
    "LimitRange",
    "ResourceQuota",
    "HorizontalPodAutoscaler",
    "NetworkPolicy",
    "Namespace",
    "Service",
    "Ingress",
];

/// The input may have such objects for each of thousands of workloads. They are indexed by what
/// they apply to, so that no workload has to look at those of all the others.
#[derive(Default)]
pub struct Cluster {
    objects: Vec<Value>,
    /// Positions in `objects`, by namespace. That of a Namespace is its own name.
    index: HashMap<Key, BTreeMap<Option<String>, Vec<usize>>>,
}

/// An object's kind, and what it applies to.
type Key = (&'static str, Subject);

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
pub struct Surroundings<'a> {
    pub cluster: &'a Cluster,
    pub kind: &'a str,
    pub name: &'a str,
    pub namespace: Option<&'a str>,
}

impl Cluster {
    /// Keeps the object if it is of one of the [`KINDS`]. Other projects have kinds of the same
    /// names, so the API group counts too.
    pub fn add(&mut self, api_version: &str, kind: &str, object: &Value) {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        let is_built_in = ["", "autoscaling", "networking.k8s.io"].contains(&group);
        let Some(kind) = KINDS.into_iter().find(|known| is_built_in && *known == kind) else {
            return;
        };
        let (metadata, spec) = (object.at("metadata"), object.at("spec"));
        let name = |name: &Value| name.as_str().map(|name| Subject::Name(name.into()));
        let mut subjects = match kind {
            "HorizontalPodAutoscaler" => Vec::from_iter(name(spec.at("scaleTargetRef").at("name"))),
            "Ingress" => Vec::from_iter(backends(spec).filter_map(name)),
            "Service" => Vec::from_iter(name(metadata.at("name"))),
            "NetworkPolicy" => Vec::new(),
            _ => vec![Subject::All],
        };
        subjects.extend(pod_selector(kind, object).iter().flat_map(|it| self.narrowest(kind, it)));
        let namespace = metadata.at(if kind == "Namespace" { "name" } else { "namespace" });
        for subject in subjects {
            let by_namespace = self.index.entry((kind, subject)).or_default();
            let positions = by_namespace.entry(namespace.as_str().map(String::from)).or_default();
            positions.push(self.objects.len());
        }
        self.objects.push(object.clone());
    }

    /// Every pod that the selector selects is one of these subjects. All the objects of a chart
    /// share some labels, so we choose the requirement that has the fewest objects so far.
    fn narrowest(&self, kind: &'static str, selector: &Value) -> Vec<Subject> {
        let label = |key: &str, value: &Value| {
            (kind, Subject::Label(key.into(), value.as_str().map(String::from)))
        };
        let labels = selector.at("matchLabels").as_object().into_iter().flatten();
        let expressions = items(selector.at("matchExpressions")).filter_map(|expression| {
            let key = expression.at("key").as_str()?;
            match expression.at("operator").as_str()? {
                "In" => Some(items(expression.at("values")).map(|it| label(key, it)).collect()),
                "Exists" => Some(vec![label(key, &Value::Null)]),
                _ => None,
            }
        });
        let count = |keys: &Vec<Key>| -> usize {
            let by_namespace = keys.iter().filter_map(|key| self.index.get(key));
            by_namespace.flat_map(BTreeMap::values).take(100).map(Vec::len).sum()
        };
        let requirements = labels.map(|(key, value)| vec![label(key, value)]).chain(expressions);
        match requirements.min_by_key(count) {
            Some(keys) => keys.into_iter().map(|(_, subject)| subject).collect(),
            None => vec![Subject::All],
        }
    }
}

/// `None` for a kind that selects no pods, and for a Service with no selector.
fn pod_selector(kind: &str, object: &Value) -> Option<Value> {
    let spec = object.at("spec");
    match kind {
        "NetworkPolicy" => Some(spec.at("podSelector").clone()),
        "Service" => (spec.at("selector").as_object())
            .filter(|labels| !labels.is_empty())
            .map(|labels| json!({"matchLabels": labels})),
        _ => None,
    }
}

/// The names of the Services that an Ingress sends traffic to.
fn backends(ingress: &Value) -> impl Iterator<Item = &Value> {
    let paths = items(ingress.at("rules")).flat_map(|rule| items(rule.at("http").at("paths")));
    let backends = paths.map(|path| path.at("backend")).chain([ingress.at("defaultBackend")]);
    backends.map(|backend| backend.at("service").at("name"))
}

impl<'a> Surroundings<'a> {
    /// Charts name the namespace on some objects and not on others, so one that names none is taken
    /// to be in the workload's.
    fn find(self, kind: &'static str, subject: Subject) -> Vec<&'a Value> {
        let Some(by_namespace) = self.cluster.index.get(&(kind, subject)) else {
            return Vec::new();
        };
        let lists = match self.namespace {
            Some(ours) => Vec::from_iter(
                [None, Some(ours.into())].iter().filter_map(|name| by_namespace.get(name)),
            ),
            None => Vec::from_iter(by_namespace.values()),
        };
        lists.into_iter().flatten().filter_map(|at| self.cluster.objects.get(*at)).collect()
    }

    /// The Namespaces, LimitRanges or ResourceQuotas that apply to the workload.
    pub fn all(self, kind: &'static str) -> impl Iterator<Item = &'a Value> + Clone {
        self.find(kind, Subject::All).into_iter()
    }

    /// The Service of that name, the autoscalers whose target has it, or the Ingresses whose
    /// backend has it.
    pub fn by_name(self, kind: &'static str, name: &str) -> Vec<&'a Value> {
        self.find(kind, Subject::Name(name.into()))
    }

    /// The NetworkPolicies or Services that select a pod with these labels.
    pub fn selecting(self, kind: &'static str, labels: &Value) -> Vec<&'a Value> {
        let subjects = labels.as_object().into_iter().flatten().flat_map(|(key, value)| {
            let values = [None, value.as_str().map(String::from)];
            values.map(|value| Subject::Label(key.clone(), value))
        });
        let candidates = subjects.chain([Subject::All]).flat_map(|it| self.find(kind, it));
        let applies = |it: &&Value| pod_selector(kind, it).is_some_and(|it| selects(&it, labels));
        candidates.filter(applies).collect()
    }

    /// The items of the LimitRanges for `Container` or for `Pod`.
    pub fn limit_ranges(self, of: &'a str) -> impl Iterator<Item = &'a Value> + Clone {
        let limits = self.all("LimitRange").flat_map(|range| items(range.at("spec").at("limits")));
        limits.filter(move |item| item.at("type") == of)
    }

    /// The least that a ResourceQuota has left of this, in thousandths. Only a live one tells.
    pub fn room_in_quotas(self, key: &str) -> Option<u128> {
        let rooms = self.all("ResourceQuota").filter_map(|quota| {
            let [hard, used] = ["hard", "used"].map(|it| quota.at("status").at(it).get(key));
            let amount = |value| Quantity::read(value).map_or(0, |it| it.thousandths);
            Some(amount(hard?).saturating_sub(amount(used?)))
        });
        rooms.min()
    }

    /// Whether a ResourceQuota counts this, such as `limits.cpu`.
    pub fn has_quota_on(self, key: &str) -> bool {
        self.all("ResourceQuota").any(|quota| !quota.at("spec").at("hard").at(key).is_null())
    }
}
