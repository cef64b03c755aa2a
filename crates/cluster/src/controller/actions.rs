//! Carries out what the `reconciler` has decided. Each write names the version that the decision was made
//! on, so the API server refuses it if anything has changed since.

use std::sync::Arc;

use inject::{
    Get, OPT_IN, value_at,
    view::{self, Metadata},
    views,
};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::{Event, Namespace, Pod, ReplicationController},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions},
};
use serde_json::{Value, json};

use super::{
    back_out::OwnerState,
    reference::{PodVersion, Reference, WorkloadId},
    step::Notice,
};
use crate::{
    api_server::{ApiError, FIELD_MANAGER, call, kind},
    pod::{self, LivePod},
    report::{self, Report, ReportStatus},
    time,
    webhook::Injector,
};

pub(crate) struct Actions {
    pub client: Client,
    pub injector: Arc<Injector>,
}

views! {
    /// The fields of all five kinds of owner.
    struct OwnerObject { spec: OwnerSpec, status: OwnerStatus }
    struct OwnerSpec { replicas: Option<u64>, template: Value, update_strategy: UpdateStrategy }
    struct UpdateStrategy { rolling_update: RollingUpdate }
    struct RollingUpdate { partition: u64 }

    struct OwnerStatus {
        replicas: u64,
        current_replicas: u64,
        current_revision: Option<String>,
        update_revision: Option<String>,
        desired_number_scheduled: Option<u64>,
        updated_number_scheduled: u64,
        conditions: Vec<pod::Condition>,
    }
}

impl OwnerObject {
    /// How many pods it has, and how many it wants.
    fn pods(&self) -> (u64, u64) {
        let Self { spec, status } = self;
        match (spec.replicas, status.desired_number_scheduled) {
            (Some(wanted), _) => (status.replicas, wanted),
            (_, Some(wanted)) => (status.updated_number_scheduled, wanted),
            // A Job has a condition once it has ended or is suspended.
            _ => (0, status.conditions.iter().all(|it| it.status != "True").into()),
        }
    }
}

impl Actions {
    fn api(&self, kind: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, kind)
    }

    fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// `None` if it has gone, or is of a kind that we may not read.
    async fn get_owner(&self, owner: &Reference) -> Result<Option<Value>, ApiError> {
        let kinds = [
            kind::<ReplicaSet>(),
            kind::<StatefulSet>(),
            kind::<DaemonSet>(),
            kind::<Job>(),
            kind::<ReplicationController>(),
        ];
        let found =
            kinds.iter().find(|it| it.api_version == owner.api_version && it.kind == owner.kind);
        let Some(kind) = found else { return Ok(None) };
        let object = call(self.api(kind, &owner.namespace).get_opt(&owner.name)).await?;
        let is_alive = |it: &DynamicObject| {
            it.metadata.uid.as_ref() == Some(&owner.uid) && it.metadata.deletion_timestamp.is_none()
        };
        Ok(object.filter(is_alive).map(|it| json!(it)))
    }

    pub(crate) async fn look_up(&self, reference: &Reference) -> Result<OwnerState, ApiError> {
        let Some(object) = self.get_owner(reference).await? else {
            return Ok(OwnerState::default());
        };
        let (has, wants) = view::of::<OwnerObject>(&object).pods();
        let mut owner = OwnerState { is_active: wants > 0, lacks_injected_pod: None };
        let pod = next_pod(&object, reference);
        if has < wants && self.reaches_webhook(&pod, &reference.namespace).await? {
            let revision = self.injector.would_inject(&pod, &reference.namespace)?;
            owner.lacks_injected_pod = revision.map(|it| (WorkloadId::of(&view::of(&pod)), it));
        }
        Ok(owner)
    }

    /// Mirrors the selectors in the chart's MutatingWebhookConfiguration.
    async fn reaches_webhook(&self, pod: &Value, namespace: &str) -> Result<bool, ApiError> {
        if view::of::<Metadata>(pod.at("metadata")).labels.get(OPT_IN) == Some("true") {
            return Ok(true);
        }
        let namespace = call(Api::<Namespace>::all(self.client.clone()).get(namespace)).await?;
        Ok(namespace.labels().get(OPT_IN).is_some_and(|it| it == "true"))
    }

    pub(crate) async fn read_report(
        &self,
        workload: &WorkloadId,
    ) -> Result<Option<Report>, ApiError> {
        let (namespace, name) = &workload.report;
        let report = call(self.api(&report::kind(), namespace).get_opt(name)).await?;
        Ok(report.map(|it| view::of(&json!(it))))
    }

    /// Gives the report this status, or deletes it if there is none. `version` is that of the report as
    /// it was read, and `None` if there was none.
    pub(crate) async fn write_report(
        &self,
        WorkloadId { report: (namespace, name), title }: &WorkloadId,
        version: Option<String>,
        status: Option<&ReportStatus>,
    ) -> Result<(), ApiError> {
        let (kind, field_manager) = (report::kind(), Some(FIELD_MANAGER.into()));
        let (reports, parameters) =
            (self.api(&kind, namespace), PostParams { field_manager, dry_run: false });
        let Some(status) = status else {
            return call(reports.delete(name, &only_if(None, version))).await.map(drop);
        };
        let fields = json!({"spec": {"workload": title}, "status": status});
        let mut report = DynamicObject::new(name, &kind).data(fields);
        report.metadata.resource_version = version;
        match report.metadata.resource_version {
            Some(_) => call(reports.replace(name, &parameters, &report)).await.map(drop),
            None => call(reports.create(&parameters, &report)).await.map(drop),
        }
    }

    /// Records it on the workload, where `kubectl describe` shows it. That is its subject, or the Deployment or
    /// CronJob above that.
    pub(crate) async fn record_event(
        &self,
        workload: &WorkloadId,
        notice: &Notice,
    ) -> Result<(), ApiError> {
        let mut subject = notice.subject.clone();
        if let Some(object) = self.get_owner(&subject).await?
            && let Some(above) = view::of::<LivePod>(&object).metadata.owner()
            && workload.title == format!("{}/{}", above.kind.to_lowercase(), above.name)
        {
            subject = Reference::to(above, &subject.namespace);
        }
        let (kind, now) = (kind::<Event>(), time::timestamp(time::now()));
        let name = format!("readylatch.{}", pod::hash(&format!("{}{now}{notice:?}", subject.uid)));
        let event = DynamicObject::new(&name, &kind).data(json!({
            "involvedObject": subject,
            "type": notice.kind,
            "reason": notice.reason,
            "message": notice.message,
            "source": {"component": "readylatch-controller"},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }));
        let events = self.api(&kind, &subject.namespace);
        call(events.create(&PostParams::default(), &event)).await.map(drop)
    }

    /// Whether the pod is still as our cache had it.
    pub(crate) async fn is_current(&self, known: &PodVersion) -> Result<bool, ApiError> {
        let found = call(self.pods(&known.pod.namespace).get_opt(&known.pod.name)).await?;
        Ok(found.is_some_and(|it| it.resource_version().as_ref() == Some(&known.resource_version)))
    }

    pub(crate) async fn delete_pod(&self, known: &PodVersion) -> Result<(), ApiError> {
        let PodVersion { pod, resource_version } = known.clone();
        let conditions = only_if(Some(pod.uid), Some(resource_version));
        call(self.pods(&pod.namespace).delete(&pod.name, &conditions)).await.map(drop)
    }
}

fn only_if(uid: Option<String>, resource_version: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid, resource_version })
}

/// The pod that this owner sends to the API server, as far as the webhook's decision depends on it.
fn next_pod(object: &Value, owner: &Reference) -> Value {
    let OwnerObject { spec: OwnerSpec { template: mut pod, update_strategy, .. }, status } =
        view::of(object);
    // A StatefulSet makes its lowest pods first, and below the partition they keep the old revision.
    let is_below_partition = status.current_replicas < update_strategy.rolling_update.partition;
    let revision =
        if is_below_partition { status.current_revision } else { status.update_revision };
    let generation =
        value_at(object, "/metadata/annotations/deprecated.daemonset.template.generation");
    let mut reference = json!(owner);
    json_patch::merge(&mut reference, &json!({"controller": true}));
    // A StatefulSet and a DaemonSet add a label that names the template's revision.
    let labels = json!({
        "controller-revision-hash": revision,
        "pod-template-generation": (owner.kind == "DaemonSet").then_some(generation),
    });
    let metadata =
        json!({"namespace": owner.namespace, "labels": labels, "ownerReferences": [reference]});
    json_patch::merge(&mut pod, &json!({"metadata": metadata}));
    pod
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::mpsc};

    use axum::http::{Request, Response};
    use kube::client::Body;

    use super::*;
    use crate::webhook::Policy;

    #[test]
    fn each_kind_of_owner_shows_whether_it_lacks_a_pod_and_of_which_revision() {
        let set = |partition| {
            json!({
                "spec": {"replicas": 3, "updateStrategy": {"rollingUpdate": {"partition": partition}}},
                "status": {"replicas": 2, "currentReplicas": 1, "currentRevision": "old", "updateRevision": "new"},
            })
        };
        let daemons = json!({
            "metadata": {"annotations": {"deprecated.daemonset.template.generation": "7"}},
            "status": {"desiredNumberScheduled": 5, "updatedNumberScheduled": 4},
        });
        let ended = json!({"status": {"conditions": [{"type": "Complete", "status": "True"}]}});
        for (kind, object, pods, labels) in [
            ("StatefulSet", set(0), (2, 3), json!({"controller-revision-hash": "new"})),
            ("StatefulSet", set(2), (2, 3), json!({"controller-revision-hash": "old"})),
            ("DaemonSet", daemons, (4, 5), json!({"pod-template-generation": "7"})),
            ("Job", json!({}), (0, 1), json!({})),
            ("Job", ended, (0, 0), json!({})),
        ] {
            let pod = next_pod(&object, &Reference { kind: kind.into(), ..Reference::default() });
            assert_eq!(
                (view::of::<OwnerObject>(&object).pods(), &pod["metadata"]["labels"]),
                (pods, &labels)
            );
        }
    }

    #[tokio::test]
    async fn a_pod_is_deleted_only_if_it_still_has_its_uid_and_its_version() {
        let (sender, bodies) = mpsc::channel();
        let api_server = tower::service_fn(move |request: Request<Body>| {
            let sender = sender.clone();
            async move {
                sender.send(request.into_body().collect_bytes().await.unwrap()).unwrap();
                Ok::<_, Infallible>(Response::new(Body::from(b"{}".to_vec())))
            }
        });
        let injector = Injector::start(Policy::default(), None);
        let actions =
            Actions { client: Client::new(api_server, "shop"), injector: injector.into() };
        let pod = Reference { name: "a".into(), uid: "b".into(), ..Reference::default() };
        actions.delete_pod(&PodVersion { pod, resource_version: "7".into() }).await.ok();
        let body: Value = serde_json::from_slice(&bodies.try_recv().unwrap()).unwrap();
        assert_eq!(body["preconditions"], json!({"uid": "b", "resourceVersion": "7"}));
    }
}
