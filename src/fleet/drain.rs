//! Whether a drain would take a whole workload out of its Services.

use std::{collections::BTreeSet, pin::pin};

use futures_util::StreamExt;

use super::{
    kubectl::{Kubectl, KubectlError},
    pod::{Pod, Workload},
    remote::{self, PodError, side_by_side},
    status::failure,
    target::Target,
};
use crate::api::probe::Probe;

/// The workloads that would have no ready pod left once `pods` are drained.
pub async fn cut_off<'a>(
    kubectl: &Kubectl,
    target: &Target,
    pods: &'a [Pod],
) -> Result<BTreeSet<Workload<'a>>, KubectlError> {
    let drained = || pods.iter().filter(|pod| pod.has_sidecar());
    let names = BTreeSet::from_iter(drained().map(|pod| (pod.workload(), &pod.metadata.name)));
    let all = target.list(kubectl, None).await?;
    let mut cut_off = BTreeSet::new();
    for workload in BTreeSet::from_iter(drained().map(Pod::workload)) {
        let others = all.iter().filter(|pod| {
            pod.is_ready()
                && pod.workload() == workload
                && !names.contains(&(workload, &pod.metadata.name))
        });
        let answers = side_by_side(others, |pod| stays_ready(kubectl, pod));
        if !pin!(answers).any(async |(_, stays_ready)| stays_ready).await {
            cut_off.insert(workload);
        }
    }
    Ok(cut_off)
}

/// A pod that was drained or has broken a moment ago is Ready until its probe has failed often
/// enough, so we ask its sidecar. One that does not answer can't be counted on.
async fn stays_ready(kubectl: &Kubectl, pod: &Pod) -> bool {
    match remote::status(kubectl, pod, None).await {
        Ok(status) => status.containers.iter().all(|container| {
            let fails = |probe| failure(container, probe).is_some();
            container.drain.is_none() && !fails(Probe::Readiness) && !fails(Probe::Liveness)
        }),
        Err(error) => matches!(error, PodError::NoSidecar(_)),
    }
}
