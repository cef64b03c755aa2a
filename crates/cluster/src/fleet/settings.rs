//! Finds the pods that were created before a change of their namespace's settings, or of the chart's.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use inject::{Cluster, items, value_at, view::NAME};
use model::config::RawSettings;
use serde_json::Value;

use super::{kubectl::CALLS_AT_ONCE, proxy::Proxy};
use crate::{pod::LivePod, webhook::Policy};

const WEBHOOKS: &str = "/apis/apps/v1/deployments?labelSelector=app.kubernetes.io/name=readylatch,app.kubernetes.io/component=webhook";
/// A pod's record does not have these as they were given.
const NOT_COMPARED: [&str; 4] = ["image", "controller", "port", "inject"];

/// What a new pod would inherit, as far as the user may read it.
#[derive(Default)]
pub(crate) struct Settings {
    of_chart: Option<RawSettings>,
    of_namespaces: BTreeMap<String, RawSettings>,
}

impl Settings {
    pub(crate) async fn read(proxy: &Proxy, pods: &[LivePod]) -> Self {
        let injected = pods.iter().filter(|pod| pod.revision().is_some());
        let names = BTreeSet::from_iter(injected.map(|pod| &pod.metadata.namespace));
        if names.is_empty() {
            return Self::default();
        }
        let namespaces = stream::iter(names).map(async |name| {
            let (mut cluster, object) =
                (Cluster::default(), proxy.get(&format!("/api/v1/namespaces/{name}")).await);
            cluster.add("v1", "Namespace", object.as_object().map(|_| &object)?);
            Some((name.clone(), cluster.settings_of(Some(name))?))
        });
        let namespaces =
            namespaces.buffer_unordered(CALLS_AT_ONCE).filter_map(async |it| it).collect();
        let (webhooks, of_namespaces) = tokio::join!(proxy.get(WEBHOOKS), namespaces);
        let arguments = items(value_at(&webhooks, "/items/0/spec/template/spec/containers/0/args"));
        // The chart doubles each $ for the kubelet.
        let arguments =
            Vec::from_iter(arguments.filter_map(Value::as_str).map(|it| it.replace("$$", "$")));
        Self { of_chart: Policy::of_webhook(&arguments).map(|it| it.defaults), of_namespaces }
    }

    /// The names of those that a new pod would have otherwise than this one.
    pub(crate) fn changed_for(&self, pod: &LivePod) -> Vec<String> {
        let sidecar = pod.revision().and(pod.spec_of(NAME));
        let Some([of_chart, of_namespace]) = sidecar.and_then(|it| it.env.0.as_deref()) else {
            return Vec::new();
        };
        // The record lacks a setting that was ignored.
        let current = self
            .of_namespaces
            .get(&pod.metadata.namespace)
            .filter(|_| pod.ignored_settings().is_none());
        let then = BTreeMap::from_iter(of_chart.iter().chain(of_namespace));
        let now = self
            .of_chart
            .as_ref()
            .unwrap_or(of_chart)
            .iter()
            .chain(current.unwrap_or(of_namespace));
        let now = BTreeMap::from_iter(now);
        let names = BTreeSet::from_iter(then.keys().chain(now.keys()));
        let changed = names.into_iter().filter(|name| then.get(*name) != now.get(*name));
        changed
            .filter(|name| !NOT_COMPARED.contains(&name.as_str()))
            .map(|name| name.to_string())
            .collect()
    }
}
