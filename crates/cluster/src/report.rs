//! The ProbeReport, in which the controller keeps what it has found out about one workload. The
//! webhook, `status`, `history` and `advise` read it.
//!
//! It is stored data, and its version is that of its API. `deploy/chart/templates/crd.yaml` has its schema.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use inject::{
    view::{self, Metadata},
    views,
};
use kube::api::{ApiResource, GroupVersionKind};
use model::{BootLimit, EndCause, Symptom, redact, text};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{
    pod::Workload,
    time::{self, UnixTime, rfc3339},
};

/// As kubectl takes it. This is also the name of its CustomResourceDefinition.
pub(crate) const RESOURCE: &str = "probereports.readylatch.internal";
/// With these two bounds, the back-outs take under 26 KiB even if JSON escapes every character.
pub(crate) const MAX_BACK_OUTS: usize = 8;
pub(crate) const MAX_MESSAGE_CHARS: usize = 500;
/// Stands for the name of a container or a workload where there is more than one.
pub(crate) const SEVERAL: &str = "(several)";
/// Stands in a message for words that only an event had.
pub(crate) const REASON_IS_LOST: &str = "the kubelet's event with the reason is lost";
/// How long an entry is kept.
pub(crate) const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a back-out stays in force at first. The time doubles with each repeat, up to the second of these.
pub(crate) const FIRST_BACK_OUT: Duration = Duration::from_secs(15 * 60);
pub(crate) const LONGEST_BACK_OUT: Duration = Duration::from_secs(24 * 3600);
/// A check that fails for this long is more likely wrong than early. It is also how long a Deployment
/// waits for a pod by default.
pub(crate) const LONG_BOOT: Duration = Duration::from_secs(600);

pub(crate) fn kind() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("readylatch.internal", "v1", "ProbeReport"))
}

views! {
    pub struct Report { metadata: Metadata, spec: ReportSpec, status: ReportStatus }
    /// The workload is written as `deployment/shop`.
    pub struct ReportSpec { workload: String }
}

/// What a cache keeps of a report. The rest can take 64 KiB, and a cluster can have thousands.
#[derive(Clone, Debug)]
pub(crate) struct ReportSummary {
    pub workload: String,
    pub back_outs: Vec<BackOut>,
    pub last_entry_at: Option<UnixTime>,
}

impl From<Report> for ReportSummary {
    fn from(Report { spec, status, .. }: Report) -> Self {
        Self {
            workload: spec.workload,
            last_entry_at: status.last_entry_at(),
            back_outs: status.back_outs,
        }
    }
}

/// In each list the newest comes first, which is the one that kubectl's columns show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReportStatus {
    #[serde(rename = "marks")]
    pub back_outs: Vec<BackOut>,
    pub restarts: Vec<Restarts>,
    /// The sum of their counts.
    pub restart_count: u64,
    /// Evicted pods, and containers that have failed and are not restarted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ended: Vec<Restarts>,
    pub boots: Vec<Boot>,
    pub spared: Vec<Spared>,
    /// The `restartCount` up to which each container has been recorded, by a hash of its pod's UID and
    /// its name. It is written together with the entries, so no restart is counted twice.
    pub counted: BTreeMap<String, u64>,
    /// When `counted` last had no room for every container. Those restarts may be missing from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overflowed_at: Option<String>,
}

/// Equal endings of one container. Each time is that at which a run ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Restarts {
    /// This, the node and the image are `None` once entries that differ in them have been joined to save room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    pub container: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(with = "rfc3339")]
    pub first_at: UnixTime,
    #[serde(with = "rfc3339")]
    pub at: UnixTime,
    pub count: u64,
    /// Those of the newest few, in seconds since 1970. It is empty until two have been joined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub times: Vec<u64>,
    pub cause: EndCause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    pub message: String,
    #[serde(default)]
    pub facts: Facts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub together: Option<Together>,
}

impl Restarts {
    /// Leaves those in this time, and returns whether there are any. The times of a long series are not all kept,
    /// and it stays whole unless those that are reach back far enough.
    pub(crate) fn keep_within(&mut self, span: &RangeInclusive<UnixTime>) -> bool {
        let times = self.times.iter().copied().map(Duration::from_secs);
        if self.times.len() as u64 == self.count || times.clone().any(|at| at < *span.start()) {
            let within = times.filter(|at| span.contains(at));
            let Some(ends) = within.clone().min().zip(within.clone().max()) else { return false };
            ((self.first_at, self.at), self.count) = (ends, within.count() as u64);
        }
        self.at >= *span.start() && self.first_at <= *span.end()
    }
}

/// What `advise` goes by.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Facts {
    /// How far the run had come. `None` if we can't tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symptom: Option<Symptom>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<BootLimit>,
    /// This run was killed in its boot, but an earlier one of the same pod had become Ready.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub had_booted: bool,
    /// See [`Setup::fingerprint`](super::setup::Setup::fingerprint).
    #[serde(skip_serializing_if = "String::is_empty")]
    pub probes: String,
    /// See [`Setup::revision`](super::setup::Setup::revision).
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// The limit that the run met, of memory or of CPU, in thousandths.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// It had never been Ready.
    Booting,
    /// It had booted, but its liveness probe had not passed yet.
    Booted,
    /// Its liveness probe had passed.
    Healthy,
}

/// Liveness restarted half of the replicas or more, within two minutes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Together {
    pub restarted: usize,
    pub replicas: usize,
}

/// Replicas that the hold on peers kept from a restart, and that then got well without one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spared {
    pub container: String,
    /// When the hold began.
    #[serde(with = "rfc3339")]
    pub first_at: UnixTime,
    #[serde(with = "rfc3339")]
    pub at: UnixTime,
    pub count: u64,
}

/// A boot that has come to its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Boot {
    pub pod: String,
    pub container: String,
    #[serde(with = "rfc3339")]
    pub at: UnixTime,
    pub seconds: u64,
    /// It used over 70% of the time that its probes allow.
    pub is_slow: bool,
    /// It took longer than the app's own probes allow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_latch: bool,
    /// Release 0.3.0 also stored boots that had not ended, with how their readiness check failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck_on: Option<Symptom>,
    /// These two are as in [`Facts`].
    pub probes: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
}

impl Boot {
    /// Whether it is reason enough to write a report, and to keep one.
    pub(crate) fn is_notable(&self) -> bool {
        self.is_slow || self.needs_latch || self.seconds >= LONG_BOOT.as_secs()
    }
}

impl ReportStatus {
    /// The time of its last entry. Back-outs have rules of their own.
    pub(crate) fn last_entry_at(&self) -> Option<UnixTime> {
        let boots = self.boots.iter().filter(|boot| boot.is_notable()).map(|boot| boot.at);
        boots.chain(self.endings().map(|it| it.at)).chain(self.spared.first().map(|it| it.at)).max()
    }

    /// The restarts, and then the others.
    pub(crate) fn endings(&self) -> impl Iterator<Item = &Restarts> + Clone {
        self.restarts.iter().chain(&self.ended)
    }
}

/// Says that one revision of a workload may be unable to start with the sidecar, and how the trial without
/// it stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BackOut {
    /// A hash of the pod template and of our settings for it.
    pub revision: String,
    pub state: BackOutState,
    pub cause: Cause,
    pub message: String,
    /// When it came to its state, or to the one from which it has lapsed.
    pub at: String,
    /// How many back-outs of this revision have lapsed before it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub repeats: u32,
    /// The cluster has refused a pod without the sidecar too, during the refusal in `message`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub refused_too: bool,
    /// It is withdrawn for the sake of one pod, after the trial had helped another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_helped: bool,
    /// Since when no new pod has depended on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unused_since: Option<String>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum BackOutState {
    /// The webhook leaves new pods of this revision alone, to see whether that helps.
    Testing,
    /// It has helped, and the webhook goes on with it.
    BackedOut,
    /// A pod without the sidecar has not started either.
    Withdrawn,
    /// The controller would have begun a trial, but has been told only to report.
    Reported,
    /// The next pod gets the sidecar again.
    Lapsed,
}

impl BackOut {
    pub(crate) fn time(&self) -> UnixTime {
        time::parse(&self.at).unwrap_or_default()
    }

    /// The webhook asks this too, so a back-out lapses even while the controller is down.
    pub(crate) fn is_in_force(&self, now: UnixTime) -> bool {
        let lasts = FIRST_BACK_OUT.saturating_mul(2_u32.saturating_pow(self.repeats));
        self.state != BackOutState::Lapsed && now < self.time() + lasts.min(LONGEST_BACK_OUT)
    }

    pub(crate) fn keeps_sidecar_out(&self, now: UnixTime) -> bool {
        matches!(self.state, BackOutState::Testing | BackOutState::BackedOut)
            && self.is_in_force(now)
    }

    /// Its reason, and what follows from it. The pair is the namespace and the name of its report.
    pub(crate) fn explain(&self, (namespace, name): &(String, String)) -> String {
        let delete = format!("delete probereport {name} in {namespace}");
        // Only for these kinds does the webhook notice every change of the template.
        let kinds = ["deployment-", "statefulset-", "daemonset-", "rollout-"];
        let way_out = match kinds.iter().any(|it| name.starts_with(it)) {
            true => format!("change the pod template, or {delete} and replace the pods"),
            false => format!("{delete} and replace the pods"),
        };
        let sequel = match self.state {
            BackOutState::Testing => format!(
                "this was seen at {}, and may have passed or not be our fault, so new pods go without the sidecar as a trial; to try again with it, {way_out}",
                self.at
            ),
            BackOutState::BackedOut => format!(
                "a pod without the sidecar has become Ready, so new pods go without it for now; to try again with it, {way_out}"
            ),
            BackOutState::Withdrawn => "a pod without the sidecar did not start either".into(),
            BackOutState::Reported => {
                "this may not be our fault, but backOut is off, so we have not tried a pod without \
                 the sidecar; to leave it out, label the pods readylatch/inject=false"
                    .into()
            }
            BackOutState::Lapsed => "new pods get the sidecar again".into(),
        };
        format!("{}; {sequel}", self.message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Cause {
    PodRefused,
    ImageNotPulled,
    SidecarFailing,
    HookNotRun,
    PortUnreachable,
}

/// Why a pod may be unable to start because of us.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PodFault {
    pub cause: Cause,
    pub message: String,
}

impl PodFault {
    /// `detail` is someone else's text.
    pub(crate) fn new(cause: Cause, detail: &str) -> Self {
        let what = match cause {
            Cause::PodRefused => "the cluster refuses its pods",
            Cause::ImageNotPulled => "the sidecar's image can't be pulled",
            Cause::SidecarFailing => "the sidecar can't run",
            Cause::HookNotRun => "our hook can't be run in the app's container",
            Cause::PortUnreachable => "the kubelet's probes don't reach the sidecar's port",
        };
        let detail = redact::all(&text::one_line(detail, 4 * MAX_MESSAGE_CHARS));
        // The ellipsis takes one character.
        Self { cause, message: text::one_line(&format!("{what}: {detail}"), MAX_MESSAGE_CHARS - 1) }
    }
}

/// The namespace and the name of a workload's report. A kind has no dash, so two never share a name.
pub(crate) fn key_of(workload: Workload) -> (String, String) {
    let name = format!("{}-{}", workload.kind.to_lowercase(), workload.name);
    // An object's name has 253 characters at most, and so may the workload's alone.
    let name = match name.get(..230) {
        Some(start) if name.len() > 253 => {
            format!("{}-{}", start.trim_end_matches('.'), crate::pod::hash(&name))
        }
        _ => name,
    };
    (workload.namespace.into(), name)
}

/// The report that the other workloads of this one's kind share, once a namespace has too many of them.
/// Its name is just the kind.
pub(crate) fn shared_key((namespace, name): &(String, String)) -> (String, String) {
    (namespace.clone(), name.split('-').next().unwrap_or_default().into())
}

impl Report {
    pub(crate) fn back_out(&self, revision: &str) -> Option<&BackOut> {
        self.status.back_outs.iter().find(|back_out| back_out.revision == revision)
    }

    /// Its namespace and its name.
    pub(crate) fn key(&self) -> (String, String) {
        [&self.metadata.namespace, &self.metadata.name]
            .map(|it| it.clone().unwrap_or_default())
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_version_1_opens_whole() {
        for text in [
            include_str!("../../../tests/fixtures/probereport-v1.json"),
            include_str!("../../../tests/fixtures/release-0.3.0/probereport.json"),
        ] {
            let stored: serde_json::Value = serde_json::from_str(text).unwrap();
            let report: Report = inject::view::of(&stored);
            assert_eq!(report.spec.workload, stored["spec"]["workload"]);
            assert_eq!(serde_json::json!(report.status), stored["status"]);
        }
    }

    #[test]
    fn the_longest_names_stay_valid_and_apart() {
        let [a, b] = ["a", "b"].map(|last| {
            let name = &format!("{}{last}", "x.".repeat(126));
            key_of(Workload { namespace: "", kind: "Job", name }).1
        });
        assert!(a != b && a.len() <= 253 && !a.contains(".-"), "{a}");
    }
}
