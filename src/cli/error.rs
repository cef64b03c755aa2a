//! Turns the typed errors of the other folders into an exit code and a line for the terminal. They
//! say what went wrong, and this adds the flag that it came from and the way out.

use std::collections::BTreeSet;

use crate::{
    agent::CallError,
    api::{control::RefusalReason, terminal::CliError},
    kube::fleet::{KubectlError, Pod, PodError, TargetError},
    sidecar::server::ServeError,
};

impl From<CallError> for CliError {
    fn from(error: CallError) -> Self {
        match &error {
            CallError::Refused(refusal)
                if !matches!(
                    refusal.error,
                    RefusalReason::Forbidden | RefusalReason::NotOurProbe
                ) =>
            {
                Self::Usage(error.to_string())
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<ServeError> for CliError {
    fn from(error: ServeError) -> Self {
        Self::Failed(match error {
            ServeError::Bind(..) => format!("{error}; choose another with --listen"),
            ServeError::Install(..) => {
                format!("--install-to {error}; mount a writable emptyDir there")
            }
            ServeError::StateFolder(..) => {
                format!("--state-dir {error}; give a writable folder of this sidecar's own")
            }
            _ => error.to_string(),
        })
    }
}

impl From<KubectlError> for CliError {
    fn from(error: KubectlError) -> Self {
        Self::Failed(format!("{error}{}", way_out(&error)))
    }
}

impl From<TargetError> for CliError {
    fn from(error: TargetError) -> Self {
        Self::Failed(match error {
            TargetError::Kubectl(error) => return error.into(),
            TargetError::NoSelector(_) => {
                format!("{error}; name a workload, a Service or a pod, or use -l")
            }
            TargetError::NoPods(_) => error.to_string(),
            TargetError::NoMatch | TargetError::NoSidecars => {
                format!("{error}; look elsewhere with -n or -A")
            }
        })
    }
}

fn way_out(error: &KubectlError) -> &'static str {
    match error {
        KubectlError::Missing => "; install it, because we reach pods through it",
        KubectlError::Forbidden(_) => {
            "; you need the rights to get the target, to list pods, and to get pods and create pods/exec"
        }
        KubectlError::TimedOut(_) => "; --request-timeout gives each call more time",
        _ => "",
    }
}

/// The pods for which a command has failed. Each has been named already, and this sums them up.
pub struct Failures<'a> {
    pods: &'a [Pod],
    failed: BTreeSet<(&'a str, &'a str)>,
    ways_out: BTreeSet<&'static str>,
}

impl<'a> Failures<'a> {
    pub fn among(pods: &'a [Pod]) -> Self {
        Self { pods, failed: BTreeSet::new(), ways_out: BTreeSet::new() }
    }

    pub fn add(&mut self, pod: &'a Pod, error: &PodError) {
        self.failed.insert((&pod.metadata.namespace, &pod.metadata.name));
        if let PodError::Kubectl(error) = error {
            self.ways_out.insert(way_out(error));
        }
    }

    pub fn into_result(self) -> Result<(), CliError> {
        if !self.pods.iter().any(Pod::has_sidecar) {
            return Err(CliError::Failed("none of these pods has the sidecar".into()));
        }
        let (total, ways_out) = (self.pods.len(), String::from_iter(self.ways_out));
        match self.failed.len() {
            0 => Ok(()),
            count => Err(CliError::Failed(format!("failed for {count} of {total} pods{ways_out}"))),
        }
    }
}
