//! A live pod, as far as we read it from the API server.

mod container;
mod ending;
mod sidecar;
mod workload;

use std::collections::BTreeMap;

use inject::{
    OPT_IN,
    view::{self, Handler, NAME, Port},
    views,
};
use model::{Probe, config::RawSettings};
use serde::Deserialize;

pub(crate) use self::{
    container::{HOOK_ERROR, KubeletStatus, had_stopped, hook_error},
    sidecar::BACKED_OUT,
    workload::Workload,
};
use super::{
    report::Restarts,
    time::{self, UnixTime},
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LivePod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
    /// Whether its namespace has the webhook's label.
    #[serde(skip)]
    pub namespace_opts_in: bool,
    /// Whether its namespace has that as an annotation, which the webhook is not called for.
    #[serde(skip)]
    pub namespace_is_annotated: bool,
    /// What its workload's report says, if the pod may start only with the sidecar added or taken out.
    #[serde(skip)]
    pub back_out: Option<String>,
    /// The entries of that report which are about this pod.
    #[serde(skip)]
    pub(crate) recorded: Vec<Restarts>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    generation: u64,
    creation_timestamp: Option<String>,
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
    #[serde(rename = "readylatch/admitted")]
    stamp: Option<String>,
    #[serde(rename = "readylatch/ignored")]
    ignored: Option<String>,
}

views! {
    pub struct Owner { api_version: String, kind: String, name: String, uid: String, controller: bool }

    pub struct Spec {
        node_name: Option<String>,
        restart_policy: String,
        init_containers: Vec<Container>,
        containers: Vec<Container>,
    }

    /// The probes are boxed, because most containers lack some and we may hold every pod of a cluster.
    pub struct Container {
        name: String,
        image: Option<String>,
        restart_policy: String,
        env: InheritedSettings,
        ports: Vec<Port>,
        startup_probe: Option<Box<Handler>>,
        readiness_probe: Option<Box<Handler>>,
        liveness_probe: Option<Box<Handler>>,
    }

    pub struct Status {
        phase: String,
        reason: String,
        message: String,
        start_time: String,
        conditions: Vec<Condition>,
        init_container_statuses: Vec<KubeletStatus>,
        container_statuses: Vec<KubeletStatus>,
        ephemeral_container_statuses: Vec<KubeletStatus>,
    }

    pub struct Condition { r#type: String, status: String, last_transition_time: String, message: Option<String> }
}

/// All that we keep of a container's variables. See [`inject::inherited_settings`].
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Vec<view::Variable>")]
pub struct InheritedSettings(pub Option<Box<[RawSettings; 2]>>);

impl From<Vec<view::Variable>> for InheritedSettings {
    fn from(env: Vec<view::Variable>) -> Self {
        Self(
            inject::inherited_settings(&view::Container { env, ..Default::default() })
                .map(Box::new),
        )
    }
}

impl Spec {
    /// The init containers, and then the others.
    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }
}

impl Container {
    fn probe(&self, probe: Probe) -> Option<&Handler> {
        match probe {
            Probe::Startup => self.startup_probe.as_deref(),
            Probe::Readiness => self.readiness_probe.as_deref(),
            Probe::Liveness => self.liveness_probe.as_deref(),
        }
    }
}

/// FNV-1a, since unlike the standard library's hash it is the same in every build.
pub(crate) fn hash(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

impl Metadata {
    /// The owner that is its controller. A bare pod has none.
    pub fn owner(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    /// `readylatch/inject` as a label, and as an annotation.
    pub fn opt_in(&self) -> [Option<&str>; 2] {
        [self.labels.get(OPT_IN).map(String::as_str), self.annotations.opt_in.as_deref()]
    }

    pub fn created_at(&self) -> UnixTime {
        self.creation_timestamp.as_deref().and_then(time::parse).unwrap_or_default()
    }

    pub fn owner_uid(&self) -> &str {
        self.owner().map_or("", |owner| &owner.uid)
    }
}

impl LivePod {
    /// It is being deleted, or has finished, so no probe matters any more.
    pub fn has_ended(&self) -> bool {
        self.is_being_deleted() || self.has_failed() || self.status.phase == "Succeeded"
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|it| it.status == "True")
    }

    /// The kubelet stamps a pod's first conditions just before it sets the pod's `startTime`
    /// (`updateStatusInternal` in pkg/kubelet/status). So a condition that is false with a later stamp has
    /// been true in between, and we need not have watched.
    pub fn has_been_ready(&self) -> bool {
        let started_at = time::parse(&self.status.start_time);
        let mut conditions =
            ["Ready", "ContainersReady"].into_iter().filter_map(|it| self.condition(it));
        conditions
            .any(|it| it.status != "False" || time::parse(&it.last_transition_time) > started_at)
    }

    /// Init containers count too, and so does one that `kubectl debug` has added.
    pub fn runs_a_users_container(&self) -> bool {
        let mut all = self.containers().chain(&self.status.ephemeral_container_statuses);
        all.any(|it| it.name != NAME && it.state.running.is_some())
    }

    pub fn readiness_changed_at(&self) -> Option<UnixTime> {
        time::parse(&self.condition("Ready")?.last_transition_time)
    }

    pub fn ready_since(&self) -> Option<UnixTime> {
        self.readiness_changed_at().filter(|_| self.is_ready())
    }

    pub fn has_container(&self, name: &str) -> bool {
        self.spec_of(name).is_some()
    }

    pub fn spec_of(&self, container: &str) -> Option<&Container> {
        self.spec.containers().find(|it| it.name == container)
    }

    pub fn has_failed(&self) -> bool {
        self.status.phase == "Failed"
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Its containers are down, or are about to be stopped, through no fault of theirs.
    pub fn lacks_sandbox(&self) -> bool {
        self.condition("PodReadyToStartContainers").is_some_and(|it| it.status == "False")
    }

    pub fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    /// Whether no other container has such a probe.
    pub fn is_alone_with(&self, container: &str, probe: Probe) -> bool {
        self.spec
            .containers()
            .filter(|it| it.probe(probe).is_some())
            .map(|it| &it.name)
            .eq([container])
    }

    pub fn has_liveness_probe(&self, container: &str) -> bool {
        self.spec.containers.iter().any(|it| it.name == container && it.liveness_probe.is_some())
    }

    pub fn has_killing_probe(&self, container: &str) -> bool {
        let spec = self.spec_of(container);
        spec.is_some_and(|it| it.liveness_probe.is_some() || it.startup_probe.is_some())
    }

    /// The containers other than ours, less the init containers.
    pub fn apps(&self) -> impl Iterator<Item = &KubeletStatus> {
        self.status.container_statuses.iter().filter(|it| it.name != NAME)
    }

    pub fn container(&self, name: &str) -> Option<&KubeletStatus> {
        self.containers().find(|it| it.name == name)
    }

    /// The init containers, and then the others.
    pub fn containers(&self) -> impl Iterator<Item = &KubeletStatus> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses)
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|it| it.r#type == kind)
    }
}
