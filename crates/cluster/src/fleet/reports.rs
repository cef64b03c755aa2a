//! Reads the controller's record of a target: its ProbeReports, and from when they tell the whole story.
//!
//! The record outlives pods and workloads, so a target is first looked for in it, and only then in the
//! cluster.

use std::collections::BTreeSet;

use clap::{ArgGroup, Args};
use inject::{items, value_at, view};
use runtime::terminal::{CliError, OutputFlags, note};
use serde_json::Value;

use super::{
    kubectl::KubectlError,
    target::{List, Namespaces, Target, TargetError, TargetFlags, kind_named},
};
use crate::{
    pod::{LivePod, Workload},
    report::{self, RETENTION, Report},
    time::{self, UnixTime},
};

/// Some object of each workload has the labels of its pods, even while there is no pod.
const LABELLED_LIKE_PODS: &str =
    "deployments,statefulsets,daemonsets,cronjobs,jobs,replicasets,controllerrevisions";
const OF_CONTROLLER: &str =
    "--selector=app.kubernetes.io/name=readylatch,app.kubernetes.io/component=controller";

#[derive(Args)]
#[group(skip)]
// These commands have no form for the pod that they run in, and so no --state-dir.
#[command(mut_group("target", |_| ArgGroup::new("target")))]
#[command(mut_arg("names", |it| it.help("A workload or a pod, such as deploy/shop or pod/shop-0 [default: the whole namespace]")))]
pub(crate) struct ReportFlags {
    /// Only this container
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    target: TargetFlags,
}

pub(crate) struct Reports {
    pub target: Target,
    pub output: OutputFlags,
    /// All that the target's namespaces have.
    pub reports: Vec<Report>,
    pub scope: Scope,
    /// Says from when it is complete.
    pub beginning: String,
}

/// What the target names. A workload is given by the key of its report.
pub(crate) struct Scope {
    takes_all: bool,
    workloads: BTreeSet<(String, String)>,
    pods: BTreeSet<((String, String), String)>,
}

impl Scope {
    /// Whether it has this workload, or one of its pods.
    pub(crate) fn has_workload(&self, key: &(String, String)) -> bool {
        self.has(key, None) || self.pods.iter().any(|(it, _)| it == key)
    }

    pub(crate) fn has(&self, key: &(String, String), pod: Option<&String>) -> bool {
        self.takes_all
            || self.workloads.contains(key)
            || pod.is_some_and(|pod| self.pods.contains(&(key.clone(), pod.clone())))
    }
}

impl ReportFlags {
    pub(crate) async fn read(self, now: UnixTime) -> Result<Reports, CliError> {
        let target = self.target.into_target(self.container);
        let reports = read_reports(&target).await?;
        // By now the user has logged in, so these can be asked side by side.
        let (beginning, is_down) =
            tokio::join!(beginning(&target, now), is_controller_down(&target));
        if is_down {
            note("the controller is not running, so the newest restarts may be missing");
        }
        let scope = scope_of(&target, &reports).await?;
        Ok(Reports { target, output: self.output, reports, scope, beginning })
    }
}

async fn read_reports(target: &Target) -> Result<Vec<Report>, CliError> {
    let list = target.list(&report::kind().api_version, report::RESOURCE, "").await;
    list.map_err(|error| match error {
        KubectlError::NotFound(_) => CliError::Failed(
            "the controller is not installed in this cluster, so no restart has been recorded; \
                 install the chart, with controller.enabled=true"
                .into(),
        ),
        KubectlError::Forbidden(_) => CliError::Failed(format!(
            "{error}; you need the right to list probereports, as the role view has it"
        )),
        other => other.into(),
    })
}

/// The chart installs the resource's definition together with the controller.
async fn beginning(target: &Target, now: UnixTime) -> String {
    let definition =
        target.kubectl.json::<Value>(&["get", "crd", report::RESOURCE]).await.unwrap_or_default();
    match value_at(&definition, "/metadata/creationTimestamp").as_str().and_then(time::parse) {
        Some(at) if now < at + RETENTION => format!(
            "the record begins at {}, when the controller was installed; of earlier restarts it has only those that pods still showed",
            time::timestamp(at)
        ),
        Some(_) => format!(
            "the record begins at {}, since it is kept for 7 days",
            time::timestamp(now - RETENTION)
        ),
        None => {
            "the record covers the time since the chart was installed, and 7 days at most".into()
        }
    }
}

/// False if the user may not look.
async fn is_controller_down(target: &Target) -> bool {
    let list = target
        .kubectl
        .json::<Value>(&["get", "deployments", "--all-namespaces", OF_CONTROLLER])
        .await;
    let has_pod = |it: &Value| value_at(it, "/status/readyReplicas").as_u64() > Some(0);
    list.is_ok_and(|list| {
        let mut found = items(value_at(&list, "/items")).peekable();
        found.peek().is_some() && !found.any(has_pod)
    })
}

async fn scope_of(target: &Target, reports: &[Report]) -> Result<Scope, TargetError> {
    // A list of a namespace that does not exist is empty, which would read as all being well.
    if let (Namespaces::One(name), []) = (&target.namespaces, reports)
        && let Err(error @ KubectlError::NotFound(_)) = target.namespaces::<Value>(name).await
    {
        return Err(error.into());
    }
    let (mut workloads, mut pods) = (BTreeSet::new(), BTreeSet::new());
    let mut live_pods = Vec::new();
    for name in &target.names {
        let title = title_of(name);
        let pod = title.strip_prefix("pod/").map(String::from);
        let has_pod = |it: &Report| it.status.endings().any(|it| pod.is_some() && it.pod == pod);
        let found = reports.iter().find(|it| it.spec.workload == title || has_pod(it));
        match (found.map(Report::key), pod) {
            (Some(key), Some(pod)) => _ = pods.insert((key, pod)),
            (Some(key), None) => _ = workloads.insert(key),
            (None, pod) => match target.pods_of(name).await {
                Err(
                    TargetError::NoPods(_) | TargetError::Refused(..) | TargetError::NoSelector(_),
                ) => {}
                found if pod.is_some() => {
                    let key_of = |it: &LivePod| report::key_of(it.workload());
                    pods.extend(found?.into_iter().map(|it| (key_of(&it), it.metadata.name)))
                }
                found => live_pods.extend(found?),
            },
        }
    }
    if let Some(selector) = &target.selector {
        let arguments =
            ["get", LABELLED_LIKE_PODS, &target.scope(), &format!("--selector={selector}")];
        let (pods, others) = tokio::join!(
            target.pods(Some(selector)),
            target.kubectl.json::<List<Value>>(&arguments)
        );
        live_pods.extend(pods?);
        for object in others.iter().flat_map(|list| &list.items) {
            let (like_pod, kind) =
                (view::of::<LivePod>(object), value_at(object, "/kind").as_str());
            let itself = Workload {
                kind: kind.unwrap_or_default(),
                name: &like_pod.metadata.name,
                ..like_pod.controller()
            };
            workloads.extend([itself, like_pod.controller()].map(report::key_of));
        }
        if live_pods.is_empty() && workloads.is_empty() {
            return Err(TargetError::NoMatch);
        }
    }
    for pod in live_pods {
        let key = report::key_of(pod.workload());
        pods.insert((report::shared_key(&key), pod.metadata.name));
        workloads.insert(key);
    }
    let takes_all = target.names.is_empty() && target.selector.is_none();
    Ok(Scope { takes_all, workloads, pods })
}

/// Each of kubectl's spellings, such as `deploy/shop` or `deployments.apps/shop`, as a report has it.
fn title_of(target: &str) -> String {
    let (kind, name) = target.split_once('/').unwrap_or(("pod", target));
    let other = kind.split('.').next().unwrap_or_default().to_lowercase();
    format!("{}/{name}", kind_named(kind).or(other.strip_suffix('s')).unwrap_or(&other))
}
