//! Reads the controller's record of a target: its ProbeReports, and from when they tell the whole story.
//!
//! The record outlives pods and workloads, so a target is first looked for in it, and only then in the
//! cluster.

use std::collections::BTreeSet;

use clap::{ArgGroup, Args};
use inject::{items, value_at};
use runtime::terminal::{CliError, note};
use serde_json::Value;

use super::{
    kubectl::KubectlError,
    target::{Cluster, List, TargetError, TargetFlags},
};
use crate::{
    pod::LivePod,
    report::{self, RETENTION, Report},
    time::{self, UnixTime},
};

const SHORT_NAMES: [(&str, &str); 7] = [
    ("po", "pod"),
    ("deploy", "deployment"),
    ("sts", "statefulset"),
    ("ds", "daemonset"),
    ("rs", "replicaset"),
    ("cj", "cronjob"),
    ("ro", "rollout"),
];
const OF_CONTROLLER: &str =
    "--selector=app.kubernetes.io/name=readylatch,app.kubernetes.io/component=controller";

#[derive(Args)]
#[group(skip)]
// These commands have no form for the pod that they run in, and so no --state-dir.
#[command(mut_group("target", |_| ArgGroup::new("target")))]
#[command(mut_arg("names", |it| it.help("A workload or a pod, such as deploy/shop or pod/shop-0 [default: the whole namespace]")))]
pub struct ReportFlags {
    /// Only this container
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// As for kubectl. json is the same as --json
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    target: TargetFlags,
}

pub struct Reports {
    pub cluster: Cluster,
    pub is_json: bool,
    pub reports: Vec<Report>,
    /// Says from when it is complete.
    pub beginning: String,
}

impl ReportFlags {
    pub async fn read(self, now: UnixTime) -> Result<Reports, CliError> {
        let cluster = self.target.into_cluster(self.container);
        let mut reports = read_reports(&cluster).await?;
        // By now the user has logged in, so these can be asked side by side.
        let (beginning, is_down) =
            tokio::join!(beginning(&cluster, now), is_controller_down(&cluster));
        if is_down {
            note("the controller is not running, so the newest restarts may be missing");
        }
        narrow(&cluster, &mut reports).await?;
        Ok(Reports { cluster, is_json: self.json || self.output.is_some(), reports, beginning })
    }
}

async fn read_reports(cluster: &Cluster) -> Result<Vec<Report>, CliError> {
    let (kubectl, kind) = (&cluster.kubectl, report::kind());
    let list: Result<List<Report>, _> = match cluster.spans_namespaces() {
        true => kubectl.raw(&format!("/apis/{}/{}", kind.api_version, kind.plural)).await,
        false => kubectl.json(&["get", report::RESOURCE, &cluster.target.scope()]).await,
    };
    list.map(|list| list.items).map_err(|error| match error {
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
async fn beginning(cluster: &Cluster, now: UnixTime) -> String {
    let definition =
        cluster.kubectl.json::<Value>(&["get", "crd", report::RESOURCE]).await.unwrap_or_default();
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
            "the record begins 7 days ago, or when the controller was installed if that is later; \
                     to see when, you need the right to get customresourcedefinitions"
                .into()
        }
    }
}

/// False if the user may not look.
async fn is_controller_down(cluster: &Cluster) -> bool {
    let list = cluster
        .kubectl
        .json::<Value>(&["get", "deployments", "--all-namespaces", OF_CONTROLLER])
        .await;
    let has_pod = |it: &Value| value_at(it, "/status/readyReplicas").as_u64() > Some(0);
    list.is_ok_and(|list| {
        let mut found = items(value_at(&list, "/items")).peekable();
        found.peek().is_some() && !found.any(has_pod)
    })
}

/// Leaves only what the target names.
async fn narrow(cluster: &Cluster, reports: &mut Vec<Report>) -> Result<(), TargetError> {
    let (kubectl, target) = (&cluster.kubectl, &cluster.target);
    let (mut workloads, mut pods) = (BTreeSet::new(), BTreeSet::new());
    let mut live_pods = Vec::new();
    for name in &target.names {
        let title = title_of(name);
        let pod = title.strip_prefix("pod/").map(String::from);
        let has_pod =
            |it: &Report| it.status.restarts.iter().any(|it| pod.is_some() && it.pod == pod);
        let found = reports.iter().find(|it| it.spec.workload == title || has_pod(it));
        match (found.map(Report::key), pod) {
            (Some(key), Some(pod)) => _ = pods.insert((key, pod)),
            (Some(key), None) => _ = workloads.insert(key),
            (None, pod) => match target.pods_of(kubectl, name).await {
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
        live_pods.extend(target.list(kubectl, Some(selector)).await?);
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
    reports.retain_mut(|report| {
        let key = report.key();
        let is_wanted = |pod: Option<&String>, container: &String| {
            let is_named = pod.is_some_and(|pod| pods.contains(&(key.clone(), pod.clone())));
            (takes_all || is_named || workloads.contains(&key))
                && target.container.as_ref().is_none_or(|wanted| wanted == container)
        };
        let status = &mut report.status;
        status.restarts.retain(|it| is_wanted(it.pod.as_ref(), &it.container));
        status.boots.retain(|it| is_wanted(Some(&it.pod), &it.container));
        status.spared.retain(|it| is_wanted(None, &it.container));
        !status.restarts.is_empty() || !status.boots.is_empty() || !status.spared.is_empty()
    });
    Ok(())
}

/// Each of kubectl's spellings, such as `deploy/shop` or `deployments.apps/shop`, as a report has it.
fn title_of(target: &str) -> String {
    let (kind, name) = target.split_once('/').unwrap_or(("pod", target));
    let kind = kind.split('.').next().unwrap_or_default().to_lowercase();
    let long = SHORT_NAMES.iter().find(|(short, _)| *short == kind).map(|(_, long)| *long);
    format!("{}/{name}", long.or(kind.strip_suffix('s')).unwrap_or(&kind))
}
