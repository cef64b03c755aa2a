//! `dump`: prints what the `on-kill` command has left.

use std::path::PathBuf;

use clap::Args;

use super::{
    error::Failures,
    screen::inert,
    target::{Cluster, TargetFlags, for_each_pod},
};
use crate::{
    api::{
        control::NO_DUMP,
        terminal::{CliError, note, say},
        text,
    },
    kube::fleet::remote,
    sidecar::state::{self, Folder},
};

#[derive(Args)]
pub struct Arguments {
    /// The sidecar's state folder
    #[arg(long, value_name = "DIR", default_value = "/readylatch")]
    state_dir: PathBuf,
    /// Print only this container's dumps
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    #[command(flatten)]
    target: TargetFlags,
}

pub async fn run(Arguments { state_dir, container, target }: Arguments) -> Result<(), CliError> {
    let count = match target.cluster(container.clone()) {
        Some(cluster) => in_cluster(&cluster).await?,
        None => in_folder(&Folder(state_dir), container.as_deref())?,
    };
    if count == 0 {
        let of =
            container.map(|name| format!(" of a container named `{name}`")).unwrap_or_default();
        return Err(CliError::Failed(format!(
            "{NO_DUMP}{of}; one is left when liveness ends an app that has the annotation readylatch/on-kill"
        )));
    }
    Ok(())
}

/// Returns how many dumps there were.
fn in_folder(folder: &Folder, container: Option<&str>) -> Result<usize, CliError> {
    let unreadable = |error| {
        CliError::Failed(format!("can't read the dumps in {}: {error}", folder.0.display()))
    };
    let paths = folder.dumps(container).map_err(unreadable)?;
    for path in &paths {
        say(&text::inert_lines(&state::read_dump(path).map_err(unreadable)?))?;
    }
    Ok(paths.len())
}

/// Returns how many pods had dumps.
async fn in_cluster(cluster: &Cluster) -> Result<usize, CliError> {
    let pods = cluster.pods().await?;
    let (mut failures, mut count) = (Failures::among(&pods), 0);
    let call = |pod| remote::dump(&cluster.kubectl, pod, cluster.container());
    for_each_pod(&pods, call, |pod, result| {
        let name = cluster.name_of(pod);
        match result {
            Ok(None) => {}
            Ok(Some(dumps)) => {
                count += 1;
                say(&text::inert_lines(&format!("==> pod {name} <==\n{}\n", dumps.trim_end())))?;
            }
            Err(error) => {
                note(&format!("pod {name}: {}", inert(&error.to_string())));
                failures.add(pod, &error);
            }
        }
        Ok(())
    })
    .await?;
    failures.into_result().map(|()| count)
}
