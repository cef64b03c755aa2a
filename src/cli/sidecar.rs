//! The flags of every command that talks to a sidecar.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::CliError;
use crate::{
    api::control::RefusalReason,
    client::{CallError, Client, Endpoint, Place},
    config::{check::Target, check_url, container},
    state::Folder,
};

/// For the commands that a person runs.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);

// The values are checked later and not by clap, because a bad one must not fail a hook.
#[derive(Args)]
pub struct SidecarFlags {
    /// The sidecar's state folder; its socket is used instead of --addr
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The sidecar's address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7311")]
    addr: String,
    /// Which container's gate; may be left out when there is one
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
}

impl SidecarFlags {
    pub fn client(self) -> Result<Client, CliError> {
        Client::new(self.endpoint()?).map_err(CliError::Failed)
    }

    pub fn endpoint(self) -> Result<Endpoint, CliError> {
        let place = match self.state_dir {
            Some(folder) => Place::Folder(Folder(folder)),
            None => Place::Address(
                parse_address(&self.addr).map_err(|e| CliError::Usage(format!("--addr: {e}")))?,
            ),
        };
        let container = self.container.as_deref().map(container::parse_name).transpose();
        let container = container.map_err(|e| CliError::Usage(format!("--container: {e}")))?;
        Ok(Endpoint { place, container })
    }
}

impl From<CallError> for CliError {
    fn from(error: CallError) -> Self {
        match &error {
            CallError::Refused(refusal) if refusal.error != RefusalReason::Forbidden => {
                Self::Usage(error.to_string())
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    match check_url::parse(&format!("tcp://{text}")) {
        Ok(Target::Tcp(address)) => Ok(address.to_string()),
        _ => Err("write HOST:PORT, such as 127.0.0.1:7311"),
    }
}
