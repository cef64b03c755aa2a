//! How the controller names an object, and a workload.

use serde::Serialize;

use crate::{
    pod, report,
    report::{ReportSummary, SEVERAL},
};

/// Names an object, as an event's `involvedObject` does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Reference {
    pub fn to(owner: &pod::Owner, namespace: &str) -> Self {
        let pod::Owner { api_version, kind, name, uid, .. } = owner.clone();
        Self { api_version, kind, namespace: namespace.into(), name, uid }
    }

    /// Whoever can write an event can put any UID in it, but only the namespace that the event is in. So
    /// we tell objects apart by both, and an event has no say over another namespace.
    pub fn key(&self) -> String {
        key_of(&self.namespace, &self.uid)
    }
}

/// A pod, as it was when we made a decision about it.
#[derive(Clone, Debug)]
pub struct PodVersion {
    pub pod: Reference,
    pub resource_version: String,
}

/// See [`Reference::key`].
pub fn key_of(namespace: &str, uid: &str) -> String {
    format!("{namespace}/{uid}")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadId {
    /// The namespace and the name of its report.
    pub report: (String, String),
    /// Such as `deployment/shop`.
    pub title: String,
}

impl WorkloadId {
    pub fn of(pod: &pod::LivePod) -> Self {
        let workload = pod.workload();
        Self { report: report::key_of(workload), title: workload.title() }
    }

    pub fn of_report(key: &(String, String), report: &ReportSummary) -> Self {
        Self { report: key.clone(), title: report.workload.clone() }
    }

    /// The report for the workloads of this kind that have none of their own.
    pub fn shared(&self) -> Self {
        let report = report::shared_key(&self.report);
        Self { title: format!("{}/{SEVERAL}", report.1), report }
    }

    pub fn is_shared(&self) -> bool {
        self.title.ends_with(SEVERAL)
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.report.0, self.report.1)
    }
}
