//! Whether a drain would take a whole workload out of its Services.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use futures_util::{StreamExt, stream};

use super::{
    kubectl::{CALLS_AT_ONCE, Kubectl, KubectlError},
    pod::Pod,
    remote::{self, PodError, side_by_side},
    status::failure,
    target::Target,
};
use crate::api::{probe::Probe, status::Phase};

/// The workloads that would have no ready pod left once `pods` are drained.
pub async fn cut_off(
    kubectl: &Kubectl,
    target: &Target,
    pods: &[Pod],
) -> Result<Vec<String>, KubectlError> {
    let drained = || pods.iter().filter(|pod| pod.has_sidecar());
    let names = BTreeSet::from_iter(drained().map(|pod| (pod.workload(), &pod.metadata.name)));
    let all = target.list(kubectl, None).await?;
    let mut others = BTreeMap::from_iter(drained().map(|pod| (pod.workload(), Vec::new())));
    for pod in all.iter().filter(|pod| pod.is_ready()) {
        if !names.contains(&(pod.workload(), &pod.metadata.name)) {
            others.get_mut(&pod.workload()).into_iter().for_each(|others| others.push(pod));
        }
    }
    let verdicts = stream::iter(others).map(async |(workload, others)| {
        let answers = side_by_side(others, |pod| stays_ready(kubectl, pod));
        (workload, pin!(answers).any(async |(_, stays_ready)| stays_ready).await)
    });
    let verdicts: Vec<_> = verdicts.buffer_unordered(CALLS_AT_ONCE).collect().await;
    let cut_off = BTreeSet::from_iter(verdicts.into_iter().filter(|it| !it.1).map(|it| it.0));
    Ok(cut_off.iter().map(ToString::to_string).collect())
}

/// A pod that was drained or has broken a moment ago is Ready until its probe has failed often
/// enough, so we ask its sidecar. One that does not answer can't be counted on.
async fn stays_ready(kubectl: &Kubectl, pod: &Pod) -> bool {
    match remote::status(kubectl, pod, None).await {
        Ok(status) => status.containers.iter().all(|container| {
            let fails = |probe| failure(container, probe).is_some();
            container.phase != Phase::Down
                && container.drain.is_none()
                && !fails(Probe::Readiness)
                && !fails(Probe::Liveness)
        }),
        Err(error) => matches!(error, PodError::NoSidecar(_)),
    }
}
