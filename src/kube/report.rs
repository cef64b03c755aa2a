//! The ProbeReport, in which the controller keeps what it has found out about one workload. The
//! webhook and `status` read it.
//!
//! It is stored data, and its version is that of its API. `deploy/chart/templates/crd.yaml` has its schema.

use kube::{
    Client,
    api::{ApiResource, GroupVersionKind},
};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{
    api_server::Cache,
    pod::Workload,
    view::{self, Metadata, views},
};

/// As kubectl takes it.
pub const RESOURCE: &str = "probereports.readylatch.internal";
/// With these two bounds, a report stays under 64 KiB even if JSON escapes every character.
pub const MAX_MARKS: usize = 8;
pub const MAX_MESSAGE_CHARS: usize = 500;

pub fn kind() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("readylatch.internal", "v1", "ProbeReport"))
}

pub fn watch(client: &Client) -> Cache<Report> {
    Cache::watch(client, &kind(), "", |update| Some(view::of(&update.object)))
}

views! {
    struct Report { metadata: Metadata, spec: ReportSpec, status: ReportStatus }
    /// The workload is written as `deployment/shop`.
    struct ReportSpec { workload: String }
    /// The newest comes first, which is the one that kubectl's columns show.
    struct ReportStatus { marks: Vec<Mark> }
}

/// Says that one revision of a workload could not start with the sidecar.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// A hash of the pod template and of our settings for it. See [`Stamp`](super::pod::Stamp).
    pub revision: String,
    pub state: MarkState,
    pub cause: Cause,
    pub message: String,
    pub at: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MarkState {
    /// The webhook leaves new pods of this revision alone.
    BackedOut,
    /// The controller would have backed out, but has been told only to report.
    Reported,
    /// Pods without the sidecar were refused in the same words, so we were not the cause.
    Withdrawn,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    PodRefused,
    ImageNotPulled,
    SidecarFailing,
    HookNotRun,
    PortUnreachable,
}

/// A kind has no dash, so two workloads never share a name.
pub fn name_for(workload: Workload) -> String {
    let name = format!("{}-{}", workload.kind.to_lowercase(), workload.name);
    // An object's name has 253 characters at most, and so may the workload's alone.
    match name.get(..230).filter(|_| name.len() > 253) {
        Some(start) => format!("{}-{}", start.trim_end_matches('.'), super::pod::hash(&name)),
        None => name,
    }
}

impl Report {
    pub fn mark(&self, revision: &str) -> Option<&Mark> {
        self.status.marks.iter().find(|mark| mark.revision == revision)
    }

    /// The reason for one of its marks, and the way out.
    pub fn explain(&self, mark: &Mark) -> String {
        let Metadata { namespace, name, .. } = &self.metadata;
        let [namespace, name] = [namespace, name].map(|it| it.as_deref().unwrap_or_default());
        let delete = format!("run `kubectl -n {namespace} delete probereport {name}`");
        // Only for these kinds does the webhook notice every change of the template.
        let kinds = ["deployment/", "statefulset/", "daemonset/", "rollout/"];
        let way_out = match mark.state {
            MarkState::BackedOut if kinds.iter().any(|it| self.spec.workload.starts_with(it)) => {
                format!("to try again, change the pod template, or {delete} and replace the pods")
            }
            MarkState::BackedOut => format!("to try again, {delete} and replace the pods"),
            MarkState::Reported => "backOut is off, so new pods still get the sidecar; \
                                    to leave it out, label them readylatch/inject=false"
                .into(),
            MarkState::Withdrawn => "the same happens without the sidecar".into(),
        };
        format!("{}; {way_out}", mark.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_version_1_opens_whole() {
        let stored: serde_json::Value =
            serde_json::from_str(include_str!("../../tests/fixtures/probereport-v1.json")).unwrap();
        let report: Report = crate::kube::view::of(&stored);
        assert_eq!(report.spec.workload, "deployment/shop");
        assert_eq!(serde_json::json!(report.status.marks), stored["status"]["marks"]);
    }

    #[test]
    fn the_longest_names_stay_valid_and_apart() {
        let [a, b] = ["a", "b"].map(|last| {
            let name = &format!("{}{last}", "x.".repeat(126));
            name_for(Workload { namespace: "", kind: "Job", name })
        });
        assert!(a != b && a.len() <= 253 && !a.contains(".-"), "{a}");
    }
}
