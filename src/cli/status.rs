//! `status` and `wait`.

use std::{io::IsTerminal, time::Duration};

use clap::Args;
use tokio::time::{Instant, sleep};

use serde_json::json;

use super::{
    error::{CliError, Failures},
    flags::SidecarFlags,
    output::{note, say, say_json},
    screen, table,
    target::{Cluster, TargetFlags, for_each_pod},
};
use crate::{
    api::duration,
    client::{CallError, Client},
    fleet::{Pod, remote, status::PodStatus},
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[command(flatten)]
    target: TargetFlags,
}

#[derive(Args)]
struct OutputFlags {
    /// Print JSON, as /status gives it. With a target, it is {"pods": [...]}
    #[arg(long)]
    json: bool,
    /// Print again every second, or every two with a target
    #[arg(short, long)]
    watch: bool,
}

pub async fn run(Arguments { output, sidecar, target }: Arguments) -> Result<(), CliError> {
    match target.cluster(sidecar.container()?) {
        Some(cluster) => in_cluster(&cluster, &output).await,
        None => in_this_pod(&sidecar.client()?, &output).await,
    }
}

async fn in_this_pod(client: &Client, output: &OutputFlags) -> Result<(), CliError> {
    let has_colour = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    loop {
        match client.status().await {
            Ok(status) if output.json => say_json(&status)?,
            Ok(status) => output.draw(&screen::render(&status, has_colour))?,
            Err(error @ CallError::Refused(_)) => return Err(error.into()),
            Err(error) if output.watch => note(&error.to_string()),
            Err(error) => return Err(error.into()),
        }
        if !output.watch {
            return Ok(());
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// A watch needs a target that works at first. After that it goes on through any failure.
async fn in_cluster(cluster: &Cluster, output: &OutputFlags) -> Result<(), CliError> {
    let mut found = Ok(cluster.pods().await?);
    loop {
        match async { show_pods(cluster, &found?, output).await }.await {
            Ok(()) if output.watch => {}
            Err(CliError::Failed(message)) if output.watch => note(&message),
            result => return result,
        }
        sleep(Duration::from_secs(2)).await;
        found = cluster.pods().await;
    }
}

async fn show_pods(cluster: &Cluster, pods: &[Pod], output: &OutputFlags) -> Result<(), CliError> {
    let (mut statuses, mut failures) = (Vec::new(), Failures::among(pods));
    let call = |pod| remote::status(&cluster.kubectl, pod, cluster.container());
    for_each_pod(pods, call, |pod, answer| {
        if let (Err(error), true) = (&answer, pod.has_sidecar()) {
            failures.add(pod, error);
        }
        statuses.push(PodStatus { pod, answer });
        Ok(())
    })
    .await?;
    statuses.sort_by_key(|it| (it.severity(), &it.pod.metadata.namespace, &it.pod.metadata.name));
    match output.json {
        true => say_json(&json!({"pods": statuses}))?,
        false => output.draw(&table::render(&statuses, cluster.spans_namespaces()))?,
    }
    failures.into_result()
}

impl OutputFlags {
    fn draw(&self, screen: &str) -> Result<(), CliError> {
        match (self.watch, std::io::stdout().is_terminal()) {
            (true, true) => say(&format!("{CLEAR_SCREEN}{screen}")),
            (true, false) => say(&format!("{screen}\n")),
            (false, _) => say(screen),
        }
    }
}

#[derive(Args)]
pub struct WaitArguments {
    /// Give up after this long
    // It runs in the sidecar's container, where READYLATCH_TIMEOUT is meant for checks.
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::parse, env = "READYLATCH_WAIT_TIMEOUT")]
    timeout: Duration,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

/// The state folder of a sandboxed pod may hold no socket, so the port counts too.
pub async fn wait(WaitArguments { timeout, sidecar }: WaitArguments) -> Result<(), CliError> {
    let (by_address, preferred) = (sidecar.without_folder().client()?, sidecar.client()?);
    let started = Instant::now();
    loop {
        let left = || timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(50));
        match preferred.ping(left()).await {
            Ok(()) => return Ok(()),
            Err(_) if by_address.ping(left().min(Duration::from_secs(1))).await.is_ok() => {
                return Ok(());
            }
            Err(error) if started.elapsed() >= timeout => {
                let timeout = duration::rough(timeout);
                return Err(CliError::Failed(format!("gave up after {timeout}: {error}")));
            }
            // Every millisecond here is added to the pod's start.
            Err(_) => sleep(Duration::from_millis(10)).await,
        }
    }
}
