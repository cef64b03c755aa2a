//! `dump`: prints what the `on-kill` command has left.

use std::path::PathBuf;

use clap::Args;

use super::{error::CliError, output::say};
use crate::{
    api::text,
    state::{Folder, dumps},
};

#[derive(Args)]
pub struct Arguments {
    /// The sidecar's state folder
    #[arg(long, value_name = "DIR", default_value = "/readylatch")]
    state_dir: PathBuf,
    /// Print only this container's dumps
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
}

pub fn run(Arguments { state_dir, container }: Arguments) -> Result<(), CliError> {
    let unreadable = |error| {
        CliError::Failed(format!("can't read the dumps in {}: {error}", state_dir.display()))
    };
    let paths = Folder(state_dir.clone()).dumps(container.as_deref()).map_err(unreadable)?;
    if paths.is_empty() {
        let of =
            container.map(|name| format!(" of a container named `{name}`")).unwrap_or_default();
        return Err(CliError::Failed(format!(
            "there is no dump{of}; one is left when liveness ends an app that was injected with --on-kill"
        )));
    }
    paths
        .iter()
        .try_for_each(|path| say(&text::inert_lines(&dumps::read(path).map_err(unreadable)?)))
}
