//! What the API server says about a pod, as far as we need it.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;

use crate::inject::{OPT_IN, SIDECAR_NAME, SKIPPED_ANNOTATION};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    spec: Spec,
    status: Status,
    /// Whether its namespace has the webhook's label.
    #[serde(skip)]
    pub(super) namespace_opts_in: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<Owner>,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    name: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    restart_count: u64,
    /// It has one key: `waiting`, `running` or `terminated`.
    state: BTreeMap<String, StateDetail>,
}

#[derive(Deserialize)]
struct StateDetail {
    reason: Option<String>,
    message: Option<String>,
}

/// What keeps a pod's replicas, such as a Deployment. A pod with no controller is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload<'a> {
    pub namespace: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
}

impl fmt::Display for Workload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{} in {}", self.kind.to_lowercase(), self.name, self.namespace)
    }
}

impl Pod {
    pub(super) fn controller(&self) -> Workload<'_> {
        let Metadata { namespace, name, owner_references, .. } = &self.metadata;
        match owner_references.iter().find(|owner| owner.controller) {
            Some(Owner { kind, name, .. }) => Workload { namespace, kind, name },
            None => Workload { namespace, kind: "Pod", name },
        }
    }

    /// A ReplicaSet is named after its Deployment and the hash in its pods' labels
    /// (`getNewReplicaSet` in pkg/controller/deployment/sync.go), and Argo's Rollouts do the same.
    /// So we need no right to read ReplicaSets.
    pub(super) fn workload(&self) -> Workload<'_> {
        let controller = self.controller();
        let above = |(kind, label)| {
            let hash = self.metadata.labels.get(label)?;
            let name = controller.name.strip_suffix(hash)?.strip_suffix('-')?;
            (controller.kind == "ReplicaSet").then_some(Workload { kind, name, ..controller })
        };
        let kinds =
            [("Deployment", "pod-template-hash"), ("Rollout", "rollouts-pod-template-hash")];
        kinds.into_iter().find_map(above).unwrap_or(controller)
    }

    /// It is being deleted, or has finished, so no probe matters any more.
    pub(super) fn has_ended(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
            || matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub(super) fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|it| it.status == "True")
    }

    pub fn has_sidecar(&self) -> bool {
        self.has_container(SIDECAR_NAME)
    }

    pub(super) fn has_container(&self, name: &str) -> bool {
        let Spec { init_containers, containers } = &self.spec;
        init_containers.iter().chain(containers).any(|it| it.name == name)
    }

    /// Whether someone has asked for the sidecar, even if in a way that does not work.
    pub(super) fn opts_in(&self) -> bool {
        let marks = [self.label(), self.annotation(OPT_IN)];
        let was_skipped = self.annotation(SKIPPED_ANNOTATION).is_some();
        !marks.contains(&Some("false"))
            && (marks.contains(&Some("true")) || self.namespace_opts_in || was_skipped)
    }

    pub(super) fn why_no_sidecar(&self) -> &str {
        match self.annotation(SKIPPED_ANNOTATION) {
            Some(why) => why,
            None if !self.opts_in() => "it was not injected",
            None if self.label().is_none() && !self.namespace_opts_in => {
                "readylatch/inject is an annotation here, and the webhook needs it as a label"
            }
            None => {
                "it was created before the label, or while the webhook could not be reached; \
                 a new pod would get the sidecar"
            }
        }
    }

    /// `None` if the sidecar's container runs.
    pub(super) fn why_sidecar_is_down(&self) -> Option<String> {
        let Some((state, detail)) =
            self.container(SIDECAR_NAME).and_then(|it| it.state.first_key_value())
        else {
            let unscheduled = self.condition("PodScheduled").and_then(|it| it.message.clone());
            return Some(unscheduled.unwrap_or(format!("the pod is {}", self.status.phase)));
        };
        let reason = detail.reason.as_ref().unwrap_or(state);
        let message = detail.message.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
        (state != "running").then(|| format!("{reason}{message}"))
    }

    /// As the kubelet counts them.
    pub fn restarts(&self, container: &str) -> Option<u64> {
        Some(self.container(container)?.restart_count)
    }

    fn container(&self, name: &str) -> Option<&ContainerStatus> {
        let Status { init_container_statuses, container_statuses, .. } = &self.status;
        init_container_statuses.iter().chain(container_statuses).find(|it| it.name == name)
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|it| it.r#type == kind)
    }

    fn label(&self) -> Option<&str> {
        self.metadata.labels.get(OPT_IN).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }
}
