//! Finds the pods that a command is meant for.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::{
    kubectl::{Kubectl, KubectlError},
    pod::{Metadata, Pod},
};
use crate::kube::inject::{Get, OPT_IN, items};

/// The pods of these kinds are told by their owner too, because another workload's pods, such as a
/// canary's, can match the same selector.
const OWNERS: [&str; 5] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job"];

pub struct Target {
    /// Each is `TYPE/NAME`, or the name of a pod.
    pub names: Vec<String>,
    pub selector: Option<String>,
    pub namespaces: Namespaces,
    /// `None` for every container that has a gate.
    pub container: Option<String>,
}

pub enum Namespaces {
    /// The one that kubectl's context names.
    Current,
    One(String),
    All,
}

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error(transparent)]
    Kubectl(#[from] KubectlError),
    #[error("{0} selects no pods")]
    NoSelector(String),
    #[error("{0} has no pods that are still running")]
    NoPods(String),
    #[error("no pod matches")]
    NoMatch,
    #[error("no pod here has the sidecar, or has opted in to it")]
    NoSidecars,
}

pub struct Found {
    /// By namespace and name. There is at least one.
    pub pods: Vec<Pod>,
    /// Why we can't tell which namespaces have opted in.
    pub unread_namespaces: Option<KubectlError>,
}

#[derive(Deserialize)]
struct List<T> {
    items: Vec<T>,
}

#[derive(Deserialize)]
struct Namespace {
    metadata: Metadata,
}

impl Target {
    /// Whether the user has said which pods, and not only which cluster.
    pub fn names_pods(&self) -> bool {
        !self.names.is_empty()
            || self.selector.is_some()
            || !matches!(self.namespaces, Namespaces::Current)
    }

    /// Pods that were named or selected are all included, so that nobody takes one without the
    /// sidecar for paused. Of whole namespaces, those that have nothing to do with us are left out.
    pub async fn find(&self, kubectl: &Kubectl) -> Result<Found, TargetError> {
        let mut pods = Vec::new();
        for name in &self.names {
            pods.extend(self.pods_of(kubectl, name).await?);
        }
        if self.names.is_empty() {
            pods = self.list(kubectl, self.selector.as_deref()).await?;
        }
        let key = |pod: &Pod| (pod.metadata.namespace.clone(), pod.metadata.name.clone());
        pods.sort_by_cached_key(key);
        pods.dedup_by_key(|pod| key(pod));
        let unread_namespaces = self.read_namespaces(kubectl, &mut pods).await.err();
        let is_whole_namespace = self.names.is_empty() && self.selector.is_none();
        pods.retain(|pod| !is_whole_namespace || pod.has_sidecar() || pod.opts_in());
        // In a sidecar that was written by hand, a gate need not have its container's name.
        if let Some(name) = &self.container
            && pods.iter().any(|pod| pod.has_container(name))
        {
            pods.retain(|pod| pod.has_container(name));
        }
        match (pods.is_empty(), is_whole_namespace) {
            (false, _) => Ok(Found { pods, unread_namespaces }),
            (true, false) => Err(TargetError::NoMatch),
            (true, true) => Err(TargetError::NoSidecars),
        }
    }

    /// The pods of the target's namespaces that have not ended.
    pub(super) async fn list(
        &self,
        kubectl: &Kubectl,
        selector: Option<&str>,
    ) -> Result<Vec<Pod>, KubectlError> {
        let selector = format!("--selector={}", selector.unwrap_or_default());
        let list: List<Pod> = kubectl.json(&["get", "pods", &self.scope(), &selector]).await?;
        Ok(list.items.into_iter().filter(|pod| !pod.has_ended()).collect())
    }

    async fn pods_of(&self, kubectl: &Kubectl, name: &str) -> Result<Vec<Pod>, TargetError> {
        let name = if name.contains('/') { name.into() } else { format!("pod/{name}") };
        let object: Value = kubectl.json(&["get", &name, &self.scope()]).await?;
        let kind = object.at("kind").as_str().unwrap_or_default();
        if kind == "Pod" {
            return Ok(vec![Pod::deserialize(&object).map_err(KubectlError::from)?]);
        }
        let selector = selector_of(object.at("spec").at("selector"));
        if selector.is_empty() {
            return Err(TargetError::NoSelector(name));
        }
        let mut pods = self.list(kubectl, Some(&selector)).await?;
        pods.retain(|pod| {
            let mut owners = [pod.controller(), pod.workload()].into_iter();
            !OWNERS.contains(&kind)
                || owners.any(|it| it.kind == kind && object.at("metadata").at("name") == it.name)
        });
        if pods.is_empty() { Err(TargetError::NoPods(name)) } else { Ok(pods) }
    }

    /// A namespace's label matters only to a pod that has no sidecar.
    async fn read_namespaces(
        &self,
        kubectl: &Kubectl,
        pods: &mut [Pod],
    ) -> Result<(), KubectlError> {
        let Some(pod) = pods.iter().find(|pod| !pod.has_sidecar()) else { return Ok(()) };
        // Who has rights in one namespace can usually get it, but not list namespaces.
        let namespaces: Vec<Namespace> = match self.namespaces {
            Namespaces::All => kubectl.json::<List<Namespace>>(&["get", "namespaces"]).await?.items,
            _ => vec![kubectl.json(&["get", "namespace", &pod.metadata.namespace]).await?],
        };
        let labelled = namespaces.iter().map(|it| &it.metadata).filter_map(|it| {
            it.labels.get(OPT_IN).is_some_and(|value| value == "true").then_some(&it.name)
        });
        let labelled = BTreeSet::from_iter(labelled);
        for pod in pods {
            pod.namespace_opts_in = labelled.contains(&pod.metadata.namespace);
        }
        Ok(())
    }

    /// kubectl takes an empty namespace for that of the context.
    fn scope(&self) -> String {
        match &self.namespaces {
            Namespaces::Current => "--namespace=".into(),
            Namespaces::One(name) => format!("--namespace={name}"),
            Namespaces::All => "--all-namespaces".into(),
        }
    }
}

/// A workload's LabelSelector, or a Service's plain map of labels, as `--selector` takes it.
fn selector_of(selector: &Value) -> String {
    let maps = [selector, selector.at("matchLabels")].into_iter().filter_map(Value::as_object);
    let labels = maps.flatten().filter_map(|(key, it)| Some(format!("{key}={}", it.as_str()?)));
    let expressions = items(selector.at("matchExpressions")).map(|expression| {
        let key = expression.at("key").as_str().unwrap_or_default();
        let values = Vec::from_iter(items(expression.at("values")).filter_map(Value::as_str));
        match expression.at("operator").as_str() {
            Some("In") => format!("{key} in ({})", values.join(",")),
            Some("NotIn") => format!("{key} notin ({})", values.join(",")),
            Some("DoesNotExist") => format!("!{key}"),
            _ => key.into(),
        }
    });
    Vec::from_iter(labels.chain(expressions)).join(",")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_shapes_of_selector_are_written_as_kubectl_takes_them() {
        assert_eq!(selector_of(&json!({"app": "shop", "tier": ""})), "app=shop,tier=");
        let expressions = json!([
            {"key": "a", "operator": "In", "values": ["1", "2"]},
            {"key": "b", "operator": "NotIn", "values": ["3"]},
            {"key": "c", "operator": "Exists"},
            {"key": "d", "operator": "DoesNotExist"},
        ]);
        assert_eq!(
            selector_of(&json!({"matchLabels": {"app": "shop"}, "matchExpressions": expressions})),
            "app=shop,a in (1,2),b notin (3),c,!d"
        );
        assert_eq!(selector_of(&Value::Null), "");
    }
}
