//! `status` for pods in a cluster: asks each pod in the cheapest way that will do, and prints what it finds.
//!
//! The table is made from the sidecars' logs, which the role `view` may read. `exec` is for `--json`, and for fresh
//! detail on a pod that is not simply well, if the user has that right.

use std::time::Duration;

use runtime::terminal::{CliError, StatusFlags, emit, note, say, to_json};
use tokio::time::sleep;

use super::{
    commands::{Failures, for_each_pod, pods_of},
    kubectl::KubectlError,
    log::{self, LoggedState},
    proxy::{self, Proxy},
    remote::{self, PodError},
    rows::{PodStatus, Severity, Table},
    settings::Settings,
    target::Target,
};
use crate::{
    pod::{KubeletStatus, LivePod},
    time::{self, UnixTime},
};

/// After a restart, only the sidecar may know its reason in full.
const LATELY: Duration = Duration::from_secs(3600);

/// A watch needs a target that works at first. After that it goes on through any failure.
pub async fn status(target: &Target, flags: &StatusFlags) -> Result<(), CliError> {
    let show = async {
        let (first, proxy) = tokio::join!(pods_of(target), Proxy::start(&target.kubectl));
        let mut found = Ok(first?);
        loop {
            match async { show_pods(target, proxy.as_ref(), &found?, flags).await }.await {
                Ok(()) if flags.watch => {}
                Err(CliError::Failed(message)) if flags.watch => note(&message),
                result => return result,
            }
            sleep(Duration::from_secs(2)).await;
            found = pods_of(target).await;
        }
    };
    proxy::until_a_signal(show).await
}

/// Of each answer only what will be printed is kept, since there may be many thousands.
async fn show_pods(
    target: &Target,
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
        |pod| look_at(target, proxy, pod, needs_all),
        |pod, mut status| {
            status.old_settings = settings.changed_for(pod);
            if let Some(error) = status.error().filter(|error| error.is_failure()) {
                failures.add(pod, error);
            }
            let rows = status.rows(target.container(), output.is_wide());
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
        flags.draw(&table.render(target.spans_namespaces(), output))?;
    }
    failures.into_result()?;
    if flags.exit_code && has_trouble { Err(CliError::AlreadyReported) } else { Ok(()) }
}

async fn look_at<'a>(
    target: &Target,
    proxy: Option<&Proxy>,
    pod: &'a LivePod,
    needs_all: bool,
) -> PodStatus<'a> {
    let (container, now) = (target.container(), time::now());
    let ask = async || remote::status(&target.kubectl, pod, container).await;
    let Some(proxy) = proxy.filter(|_| remote::obstacle(pod).is_none()) else {
        return PodStatus::new(pod, Some(ask().await), Vec::new(), now);
    };
    let logged = logged_states(proxy, pod, container).await;
    let is_enough = !needs_all && logged.as_ref().is_ok_and(|it| is_simply_well(pod, it, now));
    if !is_enough && !proxy.forbids_exec(pod).await {
        match ask().await {
            Err(PodError::Kubectl(KubectlError::Forbidden(_))) => {}
            answer => return PodStatus::new(pod, Some(answer), Vec::new(), now),
        }
    }
    match logged {
        Ok(states) => PodStatus::new(pod, None, states, now),
        Err(error) => PodStatus::new(pod, Some(Err(error)), Vec::new(), now),
    }
}

async fn logged_states(
    proxy: &Proxy,
    pod: &LivePod,
    container: Option<&str>,
) -> Result<Vec<LoggedState>, PodError> {
    let log = proxy.log(pod).await.map_err(|error| {
        PodError::NotInLog(format!("the sidecar's log can't be read: {}", error.without_url()))
    })?;
    let mut states = log::states(&log);
    if let Some(name) = container
        && pod.container(name).is_none()
        && !states.iter().any(|it| it.container == name)
    {
        return Err(PodError::NotInLog(format!("it has no container {name}")));
    }
    states.retain(|it| pod.container_of_gate(&it.container).is_some_and(|app| it.is_about(app)));
    Ok(states)
}

fn is_simply_well(pod: &LivePod, states: &[LoggedState], now: UnixTime) -> bool {
    let is_settled = |app: &KubeletStatus| {
        app.ready && (app.restart_count == 0 || app.started_at() < now.checked_sub(LATELY))
    };
    states.len() >= pod.gated().count().max(1)
        && states.iter().all(LoggedState::is_well)
        && pod.apps().all(is_settled)
}
