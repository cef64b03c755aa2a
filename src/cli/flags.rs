//! The flags that several commands share.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use model::{
    RefusalReason,
    config::{self, CheckDefaults, RetryPolicy, check_url, parse_host},
    duration,
};
use runtime::terminal::CliError;

use crate::{
    agent::{CallError, Endpoint, Place},
    state::Folder,
};

#[derive(Args)]
pub(crate) struct RetryFlags {
    /// How long a check may take, with all its retries. If this is under the probe's timeoutSeconds, the
    /// kubelet's event has our reason for a timeout [default: 900ms, or for as long as a probe waits]
    #[arg(long, value_name = "D", value_parser = duration::parse_positive)]
    timeout: Option<Duration>,
    /// How many more attempts to make when one is refused, reset or closed without an answer
    #[arg(long, value_name = "N", default_value_t = RetryPolicy::DEFAULT.retries,
          value_parser = clap::value_parser!(u32).range(..=i64::from(RetryPolicy::MAX_RETRIES)))]
    retries: u32,
}

impl RetryFlags {
    pub(crate) fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy { retries: self.retries, ..RetryPolicy::DEFAULT }.with_timeout(self.timeout)
    }
}

#[derive(Args)]
pub(crate) struct AppHostFlag {
    /// The host to dial when a handler names none [default: $POD_IP, else 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    app_host: Option<String>,
}

impl AppHostFlag {
    /// The kubelet dials the pod's IP, never localhost.
    pub(crate) fn host(&self) -> Result<String, CliError> {
        match (&self.app_host, std::env::var("POD_IP").ok().filter(|ip| !ip.is_empty())) {
            (Some(host), _) => parse_host(host).map_err(CliError::usage("--app-host")),
            (None, Some(ip)) => parse_host(&ip).map_err(CliError::usage("POD_IP")),
            (None, None) => Ok(CheckDefaults::default().app_host),
        }
    }
}

// The values are checked later and not by clap, because a bad one must not fail a hook.
#[derive(Args)]
pub(crate) struct SidecarFlags {
    /// The sidecar's state folder. The socket in it is used instead of --addr
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The sidecar's address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7311")]
    addr: String,
    /// The app's container. Inside a pod it is needed if the sidecar watches several
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
}

impl SidecarFlags {
    pub(crate) fn without_folder(&self) -> Self {
        Self { state_dir: None, addr: self.addr.clone(), container: self.container.clone() }
    }

    pub(crate) fn endpoint(self) -> Result<Endpoint, CliError> {
        let container = self.container();
        let place = match self.state_dir {
            Some(folder) => Place::Folder(Folder(folder)),
            None => check_url::parse(&format!("tcp://{}", self.addr))
                .and_then(|spec| spec.resolve(&CheckDefaults::default()))
                .ok()
                .and_then(|check| Some(Place::Address(check.target.address()?.to_string())))
                .ok_or("write HOST:PORT, such as 127.0.0.1:7311")
                .map_err(CliError::usage("--addr"))?,
        };
        Ok(Endpoint { place, container: container? })
    }

    pub(crate) fn container(&self) -> Result<Option<String>, CliError> {
        let name = self.container.as_deref().map(config::parse_name).transpose();
        name.map_err(CliError::usage("--container"))
    }
}

impl From<CallError> for CliError {
    fn from(error: CallError) -> Self {
        match &error {
            CallError::Refused(refusal)
                if !matches!(
                    refusal.error,
                    RefusalReason::Forbidden | RefusalReason::NotOurProbe
                ) =>
            {
                Self::Usage(error.to_string())
            }
            CallError::NoAnswer { .. } if cfg!(feature = "kube") => Self::Failed(format!(
                "{error}; for pods in a cluster, add -n NAMESPACE or a target"
            )),
            _ => Self::Failed(error.to_string()),
        }
    }
}
