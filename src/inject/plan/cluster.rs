//! What the rest of the input says about the cluster that a workload lands in.

use serde_json::Value;

use super::{
    json::{Get, items},
    quantity::Quantity,
};

/// The kinds that bear on the sidecar.
pub const KINDS: [&str; 5] =
    ["LimitRange", "ResourceQuota", "HorizontalPodAutoscaler", "NetworkPolicy", "Namespace"];

#[derive(Default)]
pub struct Cluster(Vec<Entry>);

struct Entry {
    kind: &'static str,
    /// Of a Namespace, its own name.
    namespace: Option<String>,
    object: Value,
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
        if let Some(kind) = KINDS.into_iter().find(|known| is_built_in && *known == kind) {
            let key = if kind == "Namespace" { "name" } else { "namespace" };
            let namespace = object.at("metadata").at(key).as_str().map(String::from);
            self.0.push(Entry { kind, namespace, object: object.clone() });
        }
    }
}

impl<'a> Surroundings<'a> {
    /// The objects of this kind in the workload's namespace. Charts name the namespace on some
    /// objects and not on others, so one that names none is taken to be in the same.
    pub fn all(self, kind: &'a str) -> impl Iterator<Item = &'a Value> + Clone {
        let is_here = move |entry: &&Entry| {
            let both = entry.namespace.as_deref().zip(self.namespace);
            entry.kind == kind && both.is_none_or(|(theirs, ours)| theirs == ours)
        };
        self.cluster.0.iter().filter(is_here).map(|entry| &entry.object)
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
