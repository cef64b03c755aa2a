//! What the sidecar is told to do.
//!
//! There are two layers. A *spec* is what a person or `inject` writes, with gaps where defaults
//! apply. Resolving a spec fills the gaps and checks every value, and the rest of the program sees
//! only the result. All of this happens before anything binds.
//!
//! | written as | read by | into the spec | which resolves to |
//! |---|---|---|---|
//! | YAML or JSON | `file` | `model::ConfigFile` | a list of `container::Container` |
//! | flags or annotations | `setting` | `model::ContainerSpec` | `container::Container` |
//! | a URL, such as `tcp://db:5432` | `check_url` | `check_spec::CheckSpec` | `check::Check` |
//!
//! `inject` builds the same specs and serializes them, so it can write nothing that `serve` would
//! not read. `model.rs` says how to add a setting.

mod as_text;
pub mod check;
pub mod check_spec;
pub mod check_url;
pub mod command;
pub mod container;
pub mod error;
pub mod file;
pub mod model;
pub mod request_target;
pub mod setting;
#[cfg(test)]
mod tests;
pub mod timeouts;

use std::{net::SocketAddr, path::PathBuf, str::FromStr, time::Duration};

use crate::api::report::Detail;

#[derive(Debug)]
pub struct Config {
    pub listen: Listen,
    pub containers: Vec<container::Container>,
    pub reuse_for: Duration,
    pub access: Access,
    pub state_dir: Option<PathBuf>,
    pub install_to: Option<PathBuf>,
    pub outlast_app: Option<Duration>,
    pub supervise: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listen {
    /// IPv4 and IPv6, or IPv4 alone where IPv6 is switched off.
    EveryAddress(u16),
    On(SocketAddr),
}

impl Listen {
    pub fn port(self) -> u16 {
        match self {
            Self::EveryAddress(port) => port,
            Self::On(address) => address.port(),
        }
    }
}

/// Who may do and see what.
#[derive(Debug)]
pub struct Access {
    pub hook_token: Option<check::Secret>,
    pub loopback_control: bool,
    pub detail: Detail,
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(port) = text.trim_start_matches(':').parse() {
            return Ok(Self::EveryAddress(port));
        }
        let address = text.replace("localhost:", "127.0.0.1:").parse();
        address.map(Self::On).or(Err("write a port or IP:PORT, such as 7311 or 127.0.0.1:7311"))
    }
}
