//! Raw flags and files in, one validated value out, before anything binds.

mod as_text;
pub mod check;
pub mod check_spec;
pub mod check_url;
pub mod container;
pub mod file;
pub mod flags;
pub mod input;
pub mod request_target;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, path::PathBuf, time::Duration};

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

/// Who may do and see what.
#[derive(Debug)]
pub struct Access {
    pub hook_token: Option<check::Secret>,
    pub loopback_control: bool,
    pub detail: Detail,
}
