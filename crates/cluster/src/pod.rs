//! What the API server says about a live pod: its state, its workload, and what the webhook made of it.

use std::{collections::BTreeMap, fmt, time::Duration};

use inject::{
    OPT_IN, is_proxy,
    view::{self, Handler, NAME, Port},
    views,
};
use model::{
    DEFAULT_PORT, EndCause, Ending, Evidence, Observed, Probe, Termination, config::RawSettings,
};
use serde::Deserialize;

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

    /// At most one field is set.
    pub struct State { waiting: Option<Waiting>, running: Option<Running>, terminated: Option<Termination> }
    pub struct Running { started_at: String }
    pub struct Waiting { reason: String, message: Option<String> }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletStatus {
    pub name: String,
    /// That of its newest run, whether or not that has ended.
    #[serde(rename = "containerID")]
    container_id: String,
    pub started: Option<bool>,
    pub ready: bool,
    pub restart_count: u64,
    pub state: State,
    last_state: State,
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

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.reason)?;
        self.message.iter().try_for_each(|message| write!(f, ": {message}"))
    }
}

/// What a container waits with when its postStart hook has failed.
pub(crate) const HOOK_ERROR: &str = "PostStartHookError";

/// Whether the error of containerd, CRI-O or runc says that the container was no longer there to run a hook in.
pub(crate) fn had_stopped(error: &str) -> bool {
    let words = [
        "stopped",
        "EXITED",
        "no running task",
        "setns",
        "namespace path",
        "deleted state",
        "not created or running",
    ];
    words.iter().any(|it| error.contains(it))
}

/// The kubelet's message about a hook, without the command, which may hold the app's secrets.
pub(crate) fn hook_error(message: &str) -> &str {
    let error = message.split_once("failed - error: ").map_or(message, |(_, error)| error);
    let error = error.get(error.rfind("' exited with ").map_or(0, |at| at + 2)..).unwrap_or(error);
    // The hook's output follows once more.
    error
        .rsplit_once(", message: \"")
        .map_or(error, |(error, _)| error)
        .trim_end_matches([':', ' ', '\n'])
}

impl KubeletStatus {
    /// `None` unless it is running.
    pub fn started_at(&self) -> Option<UnixTime> {
        time::parse(&self.state.running.as_ref()?.started_at)
    }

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

    /// How the run before the newest ended, and how the newest did. While the kubelet backs off, it
    /// shows the newest run as the last state, and the one before is no longer there. For a container that
    /// has left the runtime, it makes up a last state with no ID, and counts a restart.
    pub fn last_two_endings(&self) -> [Option<&Termination>; 2] {
        match (&self.last_state.terminated, self.waiting()) {
            (Some(last), Some(_))
                if last.container_id == self.container_id && !last.container_id.is_empty() =>
            {
                [None, Some(last)]
            }
            (last, _) => [last.as_ref(), self.state.terminated.as_ref()],
        }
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
        write!(f, "{} in {}", self.title(), self.namespace)
    }
}

/// The annotation that the webhook puts on a pod that it has injected, or has backed out of.
pub(crate) struct Revision<'a> {
    /// A hash of the pod's template and of our settings for it. A back-out applies to one revision.
    pub revision: &'a str,
    /// Empty for a bare pod. It tells the pod that we stamped from a copy in another workload's template.
    pub owner_uid: &'a str,
}

impl fmt::Display for Revision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.revision, self.owner_uid)
    }
}

/// FNV-1a, since unlike the standard library's hash it is the same in every build.
pub(crate) fn hash(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

/// The first word of `readylatch/skipped` on a pod that the webhook has backed out of.
pub(crate) const BACKED_OUT: &str = "backed_out";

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

impl Workload<'_> {
    /// Such as `deployment/shop`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.kind.to_lowercase(), self.name)
    }
}

impl LivePod {
    pub fn controller(&self) -> Workload<'_> {
        let Metadata { namespace, name, .. } = &self.metadata;
        match self.metadata.owner() {
            Some(Owner { kind, name, .. }) => Workload { namespace, kind, name },
            None => Workload { namespace, kind: "Pod", name },
        }
    }

    /// A ReplicaSet is named after its Deployment and the hash in its pods' labels
    /// (`getNewReplicaSet` in pkg/controller/deployment/sync.go), and Argo's Rollouts do the same.
    /// A CronJob's Job is named after it and the minutes since 1970 (`getJobName` in
    /// pkg/controller/cronjob). So nothing but the pod has to be read.
    pub fn workload(&self) -> Workload<'_> {
        let controller = self.controller();
        let Some((name, suffix)) = controller.name.rsplit_once('-') else { return controller };
        let is_label = |key| self.metadata.labels.get(key).is_some_and(|hash| hash == suffix);
        // These are the years 2023 to 2046, and no date such as 20270101 is among them.
        let is_minute = suffix.parse().is_ok_and(|it: u32| (28_000_000..40_000_000).contains(&it));
        let kind = match controller.kind {
            "ReplicaSet" if is_label("pod-template-hash") => "Deployment",
            "ReplicaSet" if is_label("rollouts-pod-template-hash") => "Rollout",
            "Job" if is_minute => "CronJob",
            _ => return controller,
        };
        Workload { kind, name, ..controller }
    }

    /// The revision in the webhook's [`Revision`], if that was made for this pod.
    pub fn revision(&self) -> Option<&str> {
        let (revision, owner_uid) = self.metadata.annotations.stamp.as_ref()?.split_once('/')?;
        (owner_uid == self.metadata.owner_uid()).then_some(revision)
    }

    /// The webhook's reason, if it has left the pod alone.
    pub fn skipped(&self) -> Option<&str> {
        self.metadata.annotations.skipped.as_deref()
    }

    /// The settings of its namespace that the webhook has left out.
    pub fn ignored_settings(&self) -> Option<&str> {
        self.metadata.annotations.ignored.as_deref()
    }

    /// The names of the containers that have a liveness probe and no other.
    pub fn with_only_liveness(&self) -> impl Iterator<Item = &str> {
        let has_it = |it: &&Container| {
            Probe::ALL
                .into_iter()
                .all(|probe| it.probe(probe).is_some() == (probe == Probe::Liveness))
        };
        self.spec.containers.iter().filter(has_it).map(|it| &*it.name).filter(|it| !is_proxy(it))
    }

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

    pub fn has_sidecar(&self) -> bool {
        self.has_container(NAME)
    }

    pub fn has_container(&self, name: &str) -> bool {
        self.spec_of(name).is_some()
    }

    pub fn spec_of(&self, container: &str) -> Option<&Container> {
        self.spec.containers().find(|it| it.name == container)
    }

    /// Whether someone has asked for the sidecar, even if in a way that does not work.
    pub fn opts_in(&self) -> bool {
        let opt_in = self.metadata.opt_in();
        let by_namespace = self.namespace_opts_in || self.namespace_is_annotated;
        !opt_in.contains(&Some("false"))
            && (opt_in.contains(&Some("true")) || by_namespace || self.skipped().is_some())
    }

    /// It has neither the sidecar nor the label, and nothing is known that would keep the label from giving it one.
    pub fn could_be_injected(&self) -> bool {
        let [label, annotation] = self.metadata.opt_in();
        !self.has_sidecar()
            && self.skipped().is_none()
            && label.is_none()
            && annotation != Some("false")
    }

    pub fn why_no_sidecar(&self) -> &str {
        match &self.metadata.annotations.skipped {
            Some(why) => why,
            None if !self.opts_in() => "it was not injected",
            None if !self.metadata.labels.contains_key(OPT_IN) && !self.namespace_opts_in => {
                "readylatch/inject is an annotation of the pod or its namespace, and the webhook needs it as a label"
            }
            None => {
                "it was created before the label, or while the webhook could not be reached; \
                 a new pod would get the sidecar"
            }
        }
    }

    /// `None` if the sidecar's container runs.
    pub fn why_sidecar_is_down(&self) -> Option<String> {
        let sidecar = self.container(NAME);
        if sidecar.is_some_and(|it| it.state.running.is_some()) {
            return None;
        }
        let ending =
            sidecar.and_then(KubeletStatus::termination).map(|it| match it.message.trim() {
                "" => it.ending().message,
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

    /// For a pod that [has ended](LivePod::has_ended), how it did.
    pub fn how_it_ended(&self) -> String {
        let what = match self.status.phase.as_str() {
            "Succeeded" => "the pod has completed",
            "Failed" => "the pod has failed",
            _ => "the pod is being deleted",
        };
        let endings = self.apps().filter_map(|app| {
            let ending = self.ending(app, app.state.terminated.as_ref()?, None);
            Some(format!("; {}: {}", app.name, ending.message))
        });
        [what.to_owned()].into_iter().chain(endings).collect()
    }

    /// For `status`, which has no events. `observed` is `None` if the sidecar could not be asked.
    pub fn ending(
        &self,
        container: &KubeletStatus,
        termination: &Termination,
        observed: Option<Observed>,
    ) -> Ending {
        let name = &container.name;
        let may_be_unseen =
            observed.is_none() || self.bypasses_sidecar(Some(name), Probe::Liveness).is_some();
        let may_lack_a_kill = self.has_changed()
            || (may_be_unseen
                && self.has_outlasted_a_probe(name, termination, container.restart_count == 0));
        let (observed, eviction) = (observed.unwrap_or_default(), self.eviction());
        let evidence = Evidence {
            observed,
            termination: Some(termination),
            eviction,
            stop: None,
            may_lack_a_kill,
        };
        let (own, at) =
            (Ending::of(&evidence), termination.finished_at.as_deref().and_then(time::parse));
        let mut recorded =
            self.recorded.iter().filter(|it| it.container == *name && Some(it.at) == at);
        match recorded.find(|it| ![own.cause, EndCause::Unknown].contains(&it.cause)) {
            Some(it) => Ending { cause: it.cause, message: it.message.clone(), ..own },
            None => own,
        }
    }

    /// The kubelet's words, if it has evicted the pod.
    pub fn eviction(&self) -> Option<&str> {
        (self.status.reason == "Evicted")
            .then_some(self.status.message.trim_end_matches(['.', ' ']))
    }

    /// Its spec has been changed since it was made, which the kubelet may have restarted a container for.
    /// Pods have a generation since Kubernetes 1.33.
    pub fn has_changed(&self) -> bool {
        self.metadata.generation > 1
    }

    /// Whether that run lasted long enough for a probe to kill it. The first attempt may come at once, and the
    /// kubelet goes on counting the failures of an earlier run.
    pub fn has_outlasted_a_probe(
        &self,
        container: &str,
        run: &Termination,
        is_first: bool,
    ) -> bool {
        let [start, end] = [&run.started_at, &run.finished_at].map(|it| time::parse(it.as_ref()?));
        let lasted = end.zip(start).map_or(Duration::MAX, |(end, start)| end.saturating_sub(start));
        let probes = [Probe::Startup, Probe::Liveness].map(|it| self.spec_of(container)?.probe(it));
        probes.into_iter().flatten().any(|it| {
            let retries = if is_first { it.failure_threshold.saturating_sub(1).into() } else { 0 };
            let soonest =
                it.period_seconds.saturating_mul(retries).saturating_add(it.initial_delay_seconds);
            lasted.as_secs().saturating_add(1) >= soonest
        })
    }

    /// Whether no other container has such a probe.
    pub fn is_alone_with(&self, container: &str, probe: Probe) -> bool {
        self.spec
            .containers()
            .filter(|it| it.probe(probe).is_some())
            .map(|it| &it.name)
            .eq([container])
    }

    /// This probe of a container, if it asks the port that the sidecar declares.
    pub fn probe_on_our_port(&self, container: &str, probe: Probe) -> Option<&Handler> {
        let port = self.spec_of(NAME)?.ports.first()?.container_port?;
        self.spec_of(container)?.probe(probe).filter(|it| it.asks_port(port))
    }

    pub fn has_liveness_probe(&self, container: &str) -> bool {
        self.spec.containers.iter().any(|it| it.name == container && it.liveness_probe.is_some())
    }

    pub fn has_killing_probe(&self, container: &str) -> bool {
        let spec = self.spec_of(container);
        spec.is_some_and(|it| it.liveness_probe.is_some() || it.startup_probe.is_some())
    }

    /// The name of the gate's container, if the spec shows that this probe of it is missing or does
    /// not ask the sidecar. With no `gate`, that is the only container whose probes ask the sidecar.
    ///
    /// A sidecar that was written by hand can be asked in many ways, so we say nothing of a container
    /// unless another of its probes looks like ours.
    pub fn bypasses_sidecar(&self, gate: Option<&str>, probe: Probe) -> Option<&str> {
        let named = gate.filter(|name| self.has_container(name));
        let gated = self.gated().filter(|app| named.is_none_or(|name| name == app.name));
        let [app] = Vec::from_iter(gated)[..] else { return None };
        (!self.may_ask_sidecar(app, probe)).then_some(&app.name)
    }

    /// The containers with a probe that looks like ours.
    pub fn gated(&self) -> impl Iterator<Item = &Container> {
        let apps =
            self.spec.containers.iter().filter(|app| app.name != NAME && !is_proxy(&app.name));
        apps.filter(|app| Probe::ALL.into_iter().any(|probe| self.may_ask_sidecar(app, probe)))
    }

    /// A mesh rewrites network probes, so there any may be ours.
    fn may_ask_sidecar(&self, app: &Container, probe: Probe) -> bool {
        let Some((sidecar, handler)) = self.spec_of(NAME).zip(app.probe(probe)) else {
            return false;
        };
        let port =
            sidecar.ports.first().and_then(|it| it.container_port).unwrap_or(DEFAULT_PORT.into());
        let names_us = |word: &str| word.contains(NAME) || word.contains(&port.to_string());
        match handler.command() {
            Some(command) => command.iter().filter_map(|word| word.as_str()).any(names_us),
            None => handler.asks_port(port) || self.spec.containers().any(|it| is_proxy(&it.name)),
        }
    }

    /// The containers other than ours, less the init containers.
    pub fn apps(&self) -> impl Iterator<Item = &KubeletStatus> {
        self.status.container_statuses.iter().filter(|it| it.name != NAME)
    }

    /// In a sidecar that was written by hand, the gate of the only app that asks it may have another name.
    pub fn container_of_gate(&self, gate: &str) -> Option<&KubeletStatus> {
        self.container(gate).or_else(|| {
            match (&Vec::from_iter(self.gated())[..], &Vec::from_iter(self.apps())[..]) {
                ([gated], _) => self.container(&gated.name),
                (_, [app]) => Some(app),
                _ => None,
            }
        })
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
