//! `status` and `wait`.

use std::{io::IsTerminal, time::Duration};

use clap::{Args, ValueEnum};
use tokio::time::{Instant, sleep};

use super::{
    error::Failures,
    flags::SidecarFlags,
    screen,
    table::Table,
    target::{Cluster, TargetFlags, for_each_pod},
};
use crate::{
    agent::{CallError, Client},
    api::{
        duration,
        terminal::{CliError, emit, note, say, say_json, to_json},
    },
    kube::fleet::{Pod, remote, status::PodStatus},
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
    /// As for kubectl. json is the same as --json, and wide adds each container's limits and holds to the table
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
    /// Print again every second, or every two with a target
    #[arg(short, long)]
    watch: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Json,
    Wide,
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
            Ok(status) if output.is_json() => say_json(&status)?,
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

/// Of each answer only what will be printed is kept, since there may be many thousands.
async fn show_pods(cluster: &Cluster, pods: &[Pod], output: &OutputFlags) -> Result<(), CliError> {
    let (mut table, mut items, mut failures) =
        (Table::default(), Vec::new(), Failures::among(pods));
    let call = |pod| remote::status(&cluster.kubectl, pod, cluster.container());
    for_each_pod(pods, call, |pod, answer| {
        if let Some(error) = answer.as_ref().err().filter(|error| error.is_failure()) {
            failures.add(pod, error);
        }
        let status = PodStatus::new(pod, answer);
        if output.is_json() {
            let json = to_json(&status)?.into_boxed_str();
            items.push((status.severity(), &pod.metadata.namespace, &pod.metadata.name, json));
        } else {
            table.add(&status);
        }
        Ok(())
    })
    .await?;
    if output.is_json() {
        items.sort();
        emit(br#"{"pods":["#)?;
        for (index, (.., json)) in items.iter().enumerate() {
            emit(format!("{}{json}", if index == 0 { "" } else { "," }).as_bytes())?;
        }
        say("]}")?;
    } else {
        output
            .draw(&table.render(cluster.spans_namespaces(), output.output == Some(Format::Wide)))?;
    }
    failures.into_result()
}

impl OutputFlags {
    fn is_json(&self) -> bool {
        self.json || self.output == Some(Format::Json)
    }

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
