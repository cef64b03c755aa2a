//! What planning gives: a decision, or an error at a place in the template.

use std::path::PathBuf;

use model::{VERSION, config::ConfigError};
use serde_json::Value;

pub enum Decision {
    Change {
        template: Value,
        notes: Notes,
    },
    OptedOut,
    /// It has nothing to gain.
    NotWanted(String),
    /// Its containers have only liveness probes, and nobody has asked for them.
    NotAsked(String),
    /// It has probes and has not opted out, which is what `--strict` objects to.
    Skipped(String),
}

/// What the user is told of a change.
#[derive(Default)]
pub struct Notes {
    /// What was done.
    pub summary: Vec<String>,
    /// What the change will do to things around the pod.
    pub warnings: Vec<String>,
    /// Why the cluster will refuse the changed pod.
    pub refusals: Vec<String>,
    /// How the sidecar will shift an autoscaler by more than a little.
    pub changes_to_scaling: Vec<String>,
    /// The containers that keep their liveness probes until someone asks.
    pub not_asked: Vec<String>,
    /// The settings of the namespace that the webhook has left out, each with the reason.
    pub ignored: Vec<String>,
}

impl Decision {
    pub(super) fn change(template: Value, summary: impl Into<String>) -> Self {
        Self::Change {
            template,
            notes: Notes { summary: vec![summary.into()], ..Notes::default() },
        }
    }
}

#[derive(Debug)]
pub struct PlanError {
    /// A JSON pointer into the template.
    pub pointer: String,
    pub kind: PlanErrorKind,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanErrorKind {
    #[error("{workload}: {source}")]
    In { workload: String, source: Box<Self> },
    #[error("`{0}` must be {1}")]
    WrongType(String, &'static str),
    #[error("a container needs a name")]
    UnnamedContainer,
    #[error("two containers are named `{0}`")]
    DuplicateContainer(String),
    #[error("a probe takes exactly one of httpGet, tcpSocket, grpc and exec")]
    NotOneHandler,
    #[error(
        "container `{container}` declares no port named `{port}`; add it to its `ports`, or use the number"
    )]
    UnknownPort { container: String, port: String },
    #[error("the kubelet can only run an exec, httpGet or sleep hook; correct or remove this one")]
    UnknownHook,
    #[error("{0}{1}")]
    Setting(&'static str, #[source] ConfigError),
    #[error("its namespace's setting readylatch/{0}")]
    NamespaceSetting(#[source] ConfigError),
    #[error("a setting names the container `{0}`, but no container has that name")]
    UnknownContainer(String),
    #[error(
        "several containers have probes; say whose progress it is, with the annotations \
             readylatch/progress.NAME and readylatch/stall-timeout.NAME"
    )]
    AmbiguousProgress,
    #[error(
        "the pod has several containers; say whose check it is, with the annotation readylatch/{0}.NAME, or choose one with the setting `containers`"
    )]
    AmbiguousCheck(&'static str),
    #[error(
        "an earlier release injected it, and that release's image can't run what this one writes; \
         name the image of {VERSION} with --image"
    )]
    ImageOfEarlierRelease,
    #[error("the sidecar would need two volumes at {0}; mount one of them elsewhere")]
    MountClash(String),
    #[error("the sidecar can't see {0}; put it on a volume, or in /readylatch")]
    UnsharedFile(PathBuf),
    #[error("the sidecar would refuse its config: {0}")]
    Config(#[source] ConfigError),
    #[error("the probes take more than 127 KiB, which no variable can hold")]
    ConfigTooLarge,
    #[error(
        "the sidecar's READYLATCH_ORIGINAL is from a later release of readylatch; use that one"
    )]
    LaterRecord,
    #[error("the sidecar's READYLATCH_ORIGINAL is damaged; start again from the original manifest")]
    DamagedRecord,
    #[error(
        "nothing is known of `{0}`'s first probes; was it renamed or copied after inject? \
             Eject first, and change the original"
    )]
    UnrecordedContainer(String),
}

impl PlanErrorKind {
    pub fn located_at(self, pointer: impl Into<String>) -> PlanError {
        PlanError { pointer: pointer.into(), kind: self }
    }
}

impl PlanError {
    /// `expected` completes "must be", as in "a list".
    pub fn wrong_type(parent: &str, key: &str, expected: &'static str) -> Self {
        PlanErrorKind::WrongType(key.into(), expected).located_at(format!("{parent}/{key}"))
    }

    /// The same error, seen from the object that holds the template at `prefix`.
    pub fn below(self, prefix: &str) -> Self {
        self.kind.located_at(format!("{prefix}{}", self.pointer))
    }
}
