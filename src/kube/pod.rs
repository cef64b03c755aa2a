//! What the API server says about a pod, as far as we need it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, de::IgnoredAny};

use crate::{
    api::ending::{Ending, Observed, Termination},
    kube::{
        inject::OPT_IN,
        view::{NAME, views},
    },
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    spec: Spec,
    status: Status,
    /// Whether its namespace has the webhook's label.
    #[serde(skip)]
    pub(crate) namespace_opts_in: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    annotations: Annotations,
    owner_references: Vec<Owner>,
    deletion_timestamp: Option<String>,
}

/// Others can be large, and we may hold every pod of a cluster.
#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "readylatch/inject")]
    opt_in: Option<String>,
    #[serde(rename = "readylatch/skipped")]
    skipped: Option<String>,
}

views! {
    struct Owner { kind: String, name: String, controller: bool }
    struct Spec { init_containers: Vec<Container>, containers: Vec<Container> }
    struct Container { name: String, liveness_probe: Option<IgnoredAny> }

    struct Status {
        phase: String,
        conditions: Vec<Condition>,
        init_container_statuses: Vec<KubeletStatus>,
        container_statuses: Vec<KubeletStatus>,
    }

    struct Condition { r#type: String, status: String, message: Option<String> }
    struct KubeletStatus { name: String, restart_count: u64, state: State, last_state: State }

    /// At most one field is set.
    struct State { waiting: Option<Waiting>, running: Option<IgnoredAny>, terminated: Option<Termination> }
    struct Waiting { reason: String, message: Option<String> }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.reason)?;
        self.message.iter().try_for_each(|message| write!(f, ": {message}"))
    }
}

impl KubeletStatus {
    pub fn is_down(&self) -> bool {
        self.state.waiting.is_some() || self.state.terminated.is_some()
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        self.state.waiting.as_ref()
    }

    /// That of the newest run that has ended.
    pub fn termination(&self) -> Option<&Termination> {
        self.state.terminated.as_ref().or(self.last_state.terminated.as_ref())
    }

    /// How many times the container has been started.
    pub fn runs(&self) -> u64 {
        self.restart_count + u64::from(self.waiting().is_none() || self.termination().is_some())
    }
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
    pub(crate) fn controller(&self) -> Workload<'_> {
        let Metadata { namespace, name, owner_references, .. } = &self.metadata;
        match owner_references.iter().find(|owner| owner.controller) {
            Some(Owner { kind, name, .. }) => Workload { namespace, kind, name },
            None => Workload { namespace, kind: "Pod", name },
        }
    }

    /// A ReplicaSet is named after its Deployment and the hash in its pods' labels
    /// (`getNewReplicaSet` in pkg/controller/deployment/sync.go), and Argo's Rollouts do the same.
    /// So we need no right to read ReplicaSets.
    pub(crate) fn workload(&self) -> Workload<'_> {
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
    pub(crate) fn has_ended(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
            || matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|it| it.status == "True")
    }

    pub fn has_sidecar(&self) -> bool {
        self.has_container(NAME)
    }

    pub(crate) fn has_container(&self, name: &str) -> bool {
        let Spec { init_containers, containers } = &self.spec;
        init_containers.iter().chain(containers).any(|it| it.name == name)
    }

    /// Whether someone has asked for the sidecar, even if in a way that does not work.
    pub(crate) fn opts_in(&self) -> bool {
        let marks = [self.label(), self.metadata.annotations.opt_in.as_deref()];
        let was_skipped = self.metadata.annotations.skipped.is_some();
        !marks.contains(&Some("false"))
            && (marks.contains(&Some("true")) || self.namespace_opts_in || was_skipped)
    }

    pub(crate) fn why_no_sidecar(&self) -> &str {
        match &self.metadata.annotations.skipped {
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
    pub(crate) fn why_sidecar_is_down(&self) -> Option<String> {
        let sidecar = self.container(NAME);
        if sidecar.is_some_and(|it| it.state.running.is_some()) {
            return None;
        }
        let ending =
            sidecar.and_then(KubeletStatus::termination).map(|it| match it.message.trim() {
                "" => Ending::of(&Observed::default(), Some(it)).message,
                own_words => own_words.into(),
            });
        let waiting = sidecar.and_then(KubeletStatus::waiting).map(ToString::to_string);
        let unscheduled = self.condition("PodScheduled").and_then(|it| it.message.clone());
        let facts = Vec::from_iter([ending, waiting, unscheduled].into_iter().flatten());
        Some(if facts.is_empty() {
            format!("the pod is {}", self.status.phase)
        } else {
            facts.join("; ")
        })
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    /// For a pod that [has ended](Pod::has_ended), how it did.
    pub(crate) fn how_it_ended(&self) -> String {
        let what = match self.status.phase.as_str() {
            "Succeeded" => "the pod has completed",
            "Failed" => "the pod has failed",
            _ => "the pod is being deleted",
        };
        let endings = self.apps().filter_map(|app| {
            let ending = Ending::of(&Observed::default(), Some(app.state.terminated.as_ref()?));
            Some(format!("; {}: {}", app.name, ending.message))
        });
        [what.to_owned()].into_iter().chain(endings).collect()
    }

    pub(crate) fn has_liveness_probe(&self, container: &str) -> bool {
        self.spec.containers.iter().any(|it| it.name == container && it.liveness_probe.is_some())
    }

    /// The containers other than ours, less the init containers.
    pub(crate) fn apps(&self) -> impl Iterator<Item = &KubeletStatus> {
        self.status.container_statuses.iter().filter(|it| it.name != NAME)
    }

    /// In a sidecar that was written by hand, the gate of the only app may have another name.
    pub fn container_of_gate(&self, gate: &str) -> Option<&KubeletStatus> {
        self.container(gate).or_else(|| self.apps().next().filter(|_| self.apps().count() == 1))
    }

    fn container(&self, name: &str) -> Option<&KubeletStatus> {
        let Status { init_container_statuses, container_statuses, .. } = &self.status;
        init_container_statuses.iter().chain(container_statuses).find(|it| it.name == name)
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|it| it.r#type == kind)
    }

    fn label(&self) -> Option<&str> {
        self.metadata.labels.get(OPT_IN).map(String::as_str)
    }
}
