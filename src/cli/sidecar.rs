//! The flags of every command that talks to a sidecar.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::Failure;
use crate::{
    client::{CallError, Client},
    config::{check::Target, container, spec},
    state::Folder,
};

/// For the commands that a person runs.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct SidecarFlags {
    /// The sidecar's state folder; its socket is used instead of --addr
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The sidecar's address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7311", value_parser = parse_address)]
    addr: String,
    /// Which container's gate; may be left out when there is one
    #[arg(long, value_name = "NAME", value_parser = container::parse_name)]
    container: Option<String>,
}

impl SidecarFlags {
    pub fn client(self) -> Result<Client, Failure> {
        Client::new(self.state_dir.map(Folder), &self.addr, self.container).map_err(Failure::Failed)
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match &error {
            CallError::Refused(refusal) if refusal.error != "forbidden" => {
                Self::Usage(error.to_string())
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    match spec::parse(&format!("tcp://{text}")) {
        Ok(Target::Tcp(address)) => Ok(address.to_string()),
        _ => Err("write HOST:PORT, such as 127.0.0.1:7311"),
    }
}
