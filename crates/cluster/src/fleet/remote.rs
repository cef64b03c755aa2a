//! Runs our own commands in a pod's sidecar.

use futures_util::{Stream, StreamExt, stream};
use inject::view::NAME;
use model::{ContainerStatus, NotOurProbe, Probe, SidecarStatus, text};

use super::kubectl::{CALLS_AT_ONCE, Kubectl, KubectlError};
use crate::pod::LivePod;

/// The name of the user gets at most this much of a reason's length.
const MAX_USER_CHARS: usize = 100;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PodError {
    #[error("{0}")]
    NoSidecar(String),
    #[error("{0}")]
    Pending(String),
    #[error("{0}")]
    Ended(String),
    #[error("the sidecar is not running: {0}")]
    SidecarDown(String),
    /// The user may not ask the sidecar, and its log does not help.
    #[error("{0}")]
    NotInLog(String),
    #[error(transparent)]
    NotOurProbe(#[from] NotOurProbe),
    #[error(transparent)]
    Kubectl(#[from] KubectlError),
}

impl PodError {
    /// Whether the pod has a sidecar that should have answered.
    pub(crate) fn is_failure(&self) -> bool {
        matches!(self, Self::SidecarDown(_) | Self::NotInLog(_) | Self::Kubectl(_))
    }
}

/// Gives each pod's result as it comes, so that a slow pod holds up no other.
pub(crate) fn side_by_side<'a, T, F: Future<Output = T>>(
    pods: impl IntoIterator<Item = &'a LivePod>,
    call: impl Fn(&'a LivePod) -> F,
) -> impl Stream<Item = (&'a LivePod, T)> {
    let calls = stream::iter(pods).map(move |pod| {
        let result = call(pod);
        async move { (pod, result.await) }
    });
    calls.buffer_unordered(CALLS_AT_ONCE)
}

pub(crate) async fn status(
    kubectl: &Kubectl,
    pod: &LivePod,
    container: Option<&str>,
) -> Result<SidecarStatus, PodError> {
    let output = run(kubectl, pod, &["status", "--json"], container).await?;
    Ok(serde_json::from_str(&output).map_err(KubectlError::from)?)
}

/// `None` if it has no dump.
pub(crate) async fn dump(
    kubectl: &Kubectl,
    pod: &LivePod,
    container: Option<&str>,
) -> Result<Option<String>, PodError> {
    match run(kubectl, pod, &["dump"], container).await {
        Ok(output) => Ok(Some(output)),
        Err(error) if !error.is_failure() => Ok(None),
        Err(PodError::Kubectl(KubectlError::Exited { code: 1, .. })) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Runs `pause`, `drain` or `resume` for one container of the pod, or else for each that has a gate.
/// `probe` is the one that the command acts through.
pub(crate) async fn change(
    kubectl: &Kubectl,
    pod: &LivePod,
    command: &[&str],
    probe: Option<Probe>,
    container: Option<&str>,
) -> Vec<Result<String, PodError>> {
    // A sidecar knows which probes ask it only if its config says so, and one written by hand may not.
    let bypassing = |gate: Option<&str>| pod.bypasses_sidecar(gate, probe?);
    let change_gate = async |gate: Option<&str>| match probe.zip(bypassing(gate)) {
        Some((probe, name)) if obstacle(pod).is_none() => {
            Err(NotOurProbe { probe, container: name.into() }.into())
        }
        _ => run(kubectl, pod, command, gate).await,
    };
    let result = change_gate(container).await;
    // Nearly all sidecars have one gate, and take one call. One that has several refuses that call as
    // bad usage, and we then ask it for their names.
    if let (None, Err(PodError::Kubectl(KubectlError::Exited { code: 2, .. }))) =
        (container, &result)
        && let Ok(SidecarStatus { containers, .. }) = status(kubectl, pod, None).await
        && containers.len() > 1
    {
        // One unready container makes the pod unready, and one with no liveness probe needs no pause.
        let matters = |it: &&ContainerStatus| match probe {
            Some(probe)
                if it.probes_not_redirected.contains(&probe)
                    || bypassing(Some(&it.name)).is_some() =>
            {
                probe == Probe::Liveness && pod.has_liveness_probe(&it.name)
            }
            _ => true,
        };
        let none_matters = !containers.iter().any(|it| matters(&it));
        let chosen = containers.iter().filter(|it| none_matters || matters(it));
        let each = stream::iter(chosen).then(|it| change_gate(Some(&it.name)));
        return each.collect().await;
    }
    vec![result]
}

/// Who asked is part of the reason, which every release logs, shows and saves. The sidecar cuts a
/// long reason at its end, so we shorten it first.
pub(crate) fn signed_reason(reason: Option<&str>, user: Option<&str>) -> String {
    let asked =
        format!("asked by {}", text::one_line(user.unwrap_or("an unknown user"), MAX_USER_CHARS));
    let room = text::MAX_QUOTE_CHARS - asked.chars().count() - "… ()".chars().count();
    match text::one_line(reason.unwrap_or_default(), room).as_str() {
        "" => asked,
        reason => format!("{reason} ({asked})"),
    }
}

async fn run(
    kubectl: &Kubectl,
    pod: &LivePod,
    command: &[&str],
    container: Option<&str>,
) -> Result<String, PodError> {
    obstacle(pod).map_or(Ok(()), Err)?;
    let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
    let mut words = vec!["-n", namespace, name, "-c", NAME, "--", "readylatch"];
    words.extend(command);
    words.extend(container.into_iter().flat_map(|name| ["--container", name]));
    let gone = || PodError::Ended("the pod has been deleted".into());
    match kubectl.exec(&words).await {
        Err(KubectlError::NotFound(_)) => Err(gone()),
        Err(error @ KubectlError::PodEnded) => Err(PodError::Ended(error.to_string())),
        // The pod may have ended since it was listed, and each runtime has other words for that.
        Err(error @ (KubectlError::Failed(_) | KubectlError::Exited { code: 1 | 128.., .. })) => {
            match kubectl.json(&["get", &format!("pod/{name}"), "-n", namespace]).await {
                Ok(pod) => Err(obstacle(&pod).unwrap_or(error.into())),
                Err(KubectlError::NotFound(_)) => Err(gone()),
                Err(_) => Err(error.into()),
            }
        }
        result => Ok(result?),
    }
}

/// Why no command can be run in the pod's sidecar.
pub(crate) fn obstacle(pod: &LivePod) -> Option<PodError> {
    if !pod.has_sidecar() {
        return Some(PodError::NoSidecar(pod.why_no_sidecar().into()));
    }
    let why = pod.why_sidecar_is_down()?;
    Some(if pod.has_ended() {
        PodError::Ended(pod.how_it_ended())
    } else if pod.is_pending() {
        PodError::Pending(why)
    } else {
        PodError::SidecarDown(why)
    })
}
