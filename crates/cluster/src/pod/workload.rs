//! Which workload a pod belongs to.

use std::fmt;

use super::{LivePod, Metadata, Owner};

/// What keeps a pod's replicas, such as a Deployment. A pod with no controller is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload<'a> {
    pub namespace: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
}

impl Workload<'_> {
    /// Such as `deployment/shop`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.kind.to_lowercase(), self.name)
    }
}

impl fmt::Display for Workload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} in {}", self.title(), self.namespace)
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
}
