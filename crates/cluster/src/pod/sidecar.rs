//! Whether a pod has the sidecar or why not, and which of its probes ask it.

use inject::{
    OPT_IN, is_proxy,
    view::{Handler, NAME},
};
use model::{DEFAULT_PORT, Probe};

use super::{Container, KubeletStatus, LivePod};

/// The first word of `readylatch/skipped` on a pod that the webhook has backed out of.
pub(crate) const BACKED_OUT: &str = "backed_out";

impl LivePod {
    pub fn has_sidecar(&self) -> bool {
        self.has_container(NAME)
    }

    /// The annotation that the webhook puts on a pod that it has injected, or has backed out of.
    ///
    /// A `revision` is a hash of the pod's template and of our settings for it, and a back-out applies to one.
    /// The owner's UID tells the pod that we stamped from a copy in another workload's template.
    pub fn stamp(&self, revision: &str) -> String {
        format!("{revision}/{}", self.metadata.owner_uid())
    }

    /// The revision in its [stamp](LivePod::stamp), if that was made for this pod.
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

    /// The names of the containers that have a liveness probe and no other.
    pub fn with_only_liveness(&self) -> impl Iterator<Item = &str> {
        let has_it = |it: &&Container| {
            Probe::ALL
                .into_iter()
                .all(|probe| it.probe(probe).is_some() == (probe == Probe::Liveness))
        };
        self.spec.containers.iter().filter(has_it).map(|it| &*it.name).filter(|it| !is_proxy(it))
    }

    /// This probe of a container, if it asks the port that the sidecar declares.
    pub fn probe_on_our_port(&self, container: &str, probe: Probe) -> Option<&Handler> {
        let port = self.spec_of(NAME)?.ports.first()?.container_port?;
        self.spec_of(container)?.probe(probe).filter(|it| it.asks_port(port))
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
}
