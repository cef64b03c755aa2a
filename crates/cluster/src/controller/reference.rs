//! How the controller names an object, and a workload.

use serde::Serialize;

use crate::{
    pod,
    report::{self, ReportSummary, SEVERAL},
};

/// Names an object, as an event's `involvedObject` does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Reference {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Reference {
    pub(crate) fn to(owner: &pod::Owner, namespace: &str) -> Self {
        let pod::Owner { api_version, kind, name, uid, .. } = owner.clone();
        Self { api_version, kind, namespace: namespace.into(), name, uid }
    }

    /// Whoever can write an event can put any UID in it, but only the namespace that the event is in. So
    /// we tell objects apart by both, and an event has no say over another namespace.
    pub(crate) fn key(&self) -> String {
        key_of(&self.namespace, &self.uid)
    }
}

/// A pod, as it was when we made a decision about it.
#[derive(Clone, Debug)]
pub(crate) struct PodVersion {
    pub pod: Reference,
    pub resource_version: String,
}

/// See [`Reference::key`].
pub(crate) fn key_of(namespace: &str, uid: &str) -> String {
    format!("{namespace}/{uid}")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WorkloadId {
    /// The namespace and the name of its report.
    pub report: (String, String),
    /// Such as `deployment/shop`.
    pub title: String,
}

impl WorkloadId {
    pub(crate) fn of(pod: &pod::LivePod) -> Self {
        let workload = pod.workload();
        Self { report: report::key_of(workload), title: workload.title() }
    }

    pub(crate) fn of_report(key: &(String, String), report: &ReportSummary) -> Self {
        Self { report: key.clone(), title: report.workload.clone() }
    }

    /// The report for the workloads of this kind that have none of their own.
    pub(crate) fn shared(&self) -> Self {
        let report = report::shared_key(&self.report);
        Self { title: format!("{}/{SEVERAL}", report.1), report }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.title.ends_with(SEVERAL)
    }

    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.report.0, self.report.1)
    }
}
