//! What the sidecar is told to do.
//!
//! There are two layers. A *spec* is what a person or `inject` writes, with gaps where defaults
//! apply. Resolving a spec fills the gaps and checks every value, and the rest of the program sees
//! only the result. All of this happens before anything binds.
//!
//! | written as | read by | into the spec | which resolves to |
//! |---|---|---|---|
//! | YAML or JSON | `file` | `spec::ConfigFile` | a list of `container::Container` |
//! | flags or annotations | `setting` | `spec::ContainerSpec` | `container::Container` |
//! | a URL, such as `tcp://db:5432` | `check_url` | `check_spec::CheckSpec` | `check::Check` |
//!
//! `inject` builds the same specs and serializes them, so it can write nothing that `serve` would
//! not read. `spec.rs` says how to add a setting.

mod check;
mod check_spec;
pub mod check_url;
mod container;
mod error;
pub mod file;
pub mod request_target;
pub mod sent_secrets;
mod setting;
mod spec;
#[cfg(test)]
mod tests;
pub mod timeouts;

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, str::FromStr, time::Duration};

use clap::Args;
use url::Url;

pub use self::{
    check::{
        Address, Check, Expect, Grpc, Header, Heartbeat, Http, Location, Pattern, RetryPolicy,
        Secret, Target, Tls,
    },
    check_spec::{
        ACTIVITY, CheckDefaults, CheckSpec, DurationSpec, ExecAction, ExpectSpec, File, GrpcAction,
        HttpGet, HttpHeader, Mode, NumberOrText, ProgressSpec, Protocol, Scheme, TcpSocket,
        TlsSpec, expand, parse_command, parse_host, validate_command,
    },
    container::{Container, NamedCheck, Progress, parse_name},
    error::ConfigError,
    setting::{RawSettings, Setting, SettingFlags, Settings, Takes, set},
    spec::{
        CheckSpecs, Condition, Conditions, ConfigFile, ContainerSpec, DEFAULT_ENFORCE_AFTER,
        Defaults, SavedSpec, unplaced,
    },
};
use crate::{duration, peers, probe::Detail};

pub struct Config {
    pub containers: Vec<Container>,
    pub reuse_for: Duration,
    pub process: Process,
}

// The settings of the sidecar's process. clap would take a doc comment here for its help.
#[derive(Args)]
pub struct Process {
    /// Listen on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "7311")]
    pub listen: Listen,
    /// Keep state that outlasts a restart in this folder, and take control calls on a socket there
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Copy this binary there before listening, for the app's hook and exec probes
    #[arg(long, value_name = "DIR")]
    pub install_to: Option<PathBuf>,
    /// Serve from a child process, and replace it if it dies or freezes
    #[arg(long)]
    pub supervise: bool,
    /// After SIGTERM, keep serving until the app has closed its ports, for this long at most
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub outlast_app: Option<Duration>,
    /// A bearer token that opens /poststart, and nothing else, to any address
    // A token from a Secret often ends in a newline, which no header can carry.
    #[arg(long, value_name = "TOKEN", value_parser = |token: &str| Ok::<_, Infallible>(Secret(token.trim().into())))]
    pub hook_token: Option<Secret>,
    /// Take control calls, such as pause and status, only on the socket in --state-dir
    #[arg(long)]
    pub no_loopback_control: bool,
    /// How much of a failure's reason is shown to callers from the network
    #[arg(long, value_enum, default_value = "auto")]
    pub detail: Detail,
    /// The controller that --hold-when peers asks, as HOST or HOST:PORT
    #[arg(long, value_name = "ADDR")]
    pub controller: Option<ControllerAddress>,
    /// The pod's token for that controller
    #[arg(long, value_name = "FILE", default_value = peers::TOKEN_FILE)]
    pub token_file: PathBuf,
}

#[derive(Clone)]
pub struct ControllerAddress(pub Url);

impl FromStr for ControllerAddress {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let authority = text.trim().trim_start_matches("http://").trim_end_matches('/');
        match Url::parse(&format!("http://{authority}")) {
            Ok(url) if !authority.contains(['/', '@', '?', '#', '$']) => Ok(Self(url)),
            _ => {
                Err(ConfigError::Expected("HOST or HOST:PORT, such as 10.96.0.7 or [fd00::7]:8080"))
            }
        }
    }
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
