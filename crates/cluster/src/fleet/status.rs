//! `status` for pods in a cluster: asks each pod in the cheapest way that will do, and prints what it finds.
//!
//! The table is made from the sidecars' logs, which the role `view` may read. `exec` is for `--json`, and for fresh
//! detail on a pod that is not simply well, if the user has that right.

use std::time::Duration;

use runtime::{
    Signals,
    terminal::{CliError, StatusFlags, emit, note, say, to_json},
};
use tokio::time::sleep;

use super::{
    commands::{Failures, for_each_pod, pods_of},
    kubectl::KubectlError,
    log::{self, LoggedState},
    proxy::Proxy,
    remote::{self, PodError},
    rows::{PodStatus, Severity, Table},
    settings::Settings,
    target::Cluster,
};
use crate::{pod::LivePod, time};

/// After a restart, only the sidecar may know its reason in full.
const LATELY: Duration = Duration::from_secs(3600);

/// A watch needs a target that works at first. After that it goes on through any failure.
pub async fn status(cluster: &Cluster, flags: &StatusFlags) -> Result<(), CliError> {
    let show = async {
        let (first, proxy) = tokio::join!(pods_of(cluster), Proxy::start(&cluster.kubectl));
        let mut found = Ok(first?);
        loop {
            match async { show_pods(cluster, proxy.as_ref(), &found?, flags).await }.await {
                Ok(()) if flags.watch => {}
                Err(CliError::Failed(message)) if flags.watch => note(&message),
                result => return result,
            }
            sleep(Duration::from_secs(2)).await;
            found = pods_of(cluster).await;
        }
    };
    // The proxy would outlive us if a signal ended us at once.
    let mut signals = Signals::listen().map_err(CliError::cannot_start)?;
    tokio::select! {
        result = show => result,
        signal = signals.next() => Err(CliError::Exited(128 + signal.as_raw() as u8, String::new())),
    }
}

/// Of each answer only what will be printed is kept, since there may be many thousands.
async fn show_pods(
    cluster: &Cluster,
    proxy: Option<&Proxy>,
    pods: &[LivePod],
    flags: &StatusFlags,
) -> Result<(), CliError> {
    let (mut table, mut items, mut failures) =
        (Table::default(), Vec::new(), Failures::among(pods));
    let settings = match proxy {
        Some(proxy) => Settings::read(proxy, pods).await,
        None => Settings::default(),
    };
    let (output, mut has_trouble) = (&flags.output, false);
    let needs_all = output.is_json() || output.is_wide();
    for_each_pod(
        pods,
        |pod| look_at(cluster, proxy, pod, needs_all),
        |pod, mut status| {
            status.old_settings = settings.changed_for(pod);
            if let Some(error) = status.error().filter(|error| error.is_failure()) {
                failures.add(pod, error);
            }
            let rows = status.rows(cluster.container(), output.is_wide());
            let severity = rows.iter().map(|row| row.severity).min().unwrap_or(Severity::Ready);
            has_trouble |= severity.is_trouble();
            if output.is_json() {
                let json = to_json(&status.item(&rows))?.into_boxed_str();
                items.push((severity, &pod.metadata.namespace, &pod.metadata.name, json));
            } else {
                table.add(&status, rows);
            }
            Ok(())
        },
    )
    .await?;
    if output.is_json() {
        items.sort();
        emit(br#"{"pods":["#)?;
        for (index, (.., json)) in items.iter().enumerate() {
            emit(format!("{}{json}", if index == 0 { "" } else { "," }).as_bytes())?;
        }
        say("]}")?;
    } else {
        flags.draw(&table.render(cluster.spans_namespaces(), output))?;
    }
    failures.into_result()?;
    if flags.exit_code && has_trouble { Err(CliError::AlreadyReported) } else { Ok(()) }
}

async fn look_at<'a>(
    cluster: &Cluster,
    proxy: Option<&Proxy>,
    pod: &'a LivePod,
    needs_all: bool,
) -> PodStatus<'a> {
    let (proxy, now) = (proxy.filter(|_| remote::obstacle(pod).is_none()), time::now());
    let read_log = async || {
        let mut states = log::states(&proxy?.log(pod).await?);
        states.retain(|it| {
            pod.container_of_gate(&it.container).is_some_and(|app| it.is_current(app, now))
        });
        Some(states)
    };
    let logged = if needs_all { None } else { read_log().await };
    let is_simply_well = |states: &Vec<LoggedState>| {
        let has_restarted =
            pod.apps().any(|it| it.restart_count > 0 && it.started_at() > now.checked_sub(LATELY));
        states.len() >= pod.gated().count().max(1)
            && states.iter().all(LoggedState::is_well)
            && !has_restarted
    };
    let answer = match proxy {
        _ if logged.as_ref().is_some_and(is_simply_well) => None,
        Some(proxy) if proxy.forbids_exec(pod).await => None,
        _ => Some(remote::status(&cluster.kubectl, pod, cluster.container()).await),
    };
    let answer = answer.filter(|it| {
        proxy.is_none() || !matches!(it, Err(PodError::Kubectl(KubectlError::Forbidden(_))))
    });
    let logged = if needs_all && answer.is_none() { read_log().await } else { logged };
    PodStatus::new(pod, answer, logged.unwrap_or_default(), now)
}
