//! The flags of `serve`, and their way to a [`Config`].

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::{
    Access, Config, Listen,
    check::{Check, Pattern, RetryPolicy, Secret},
    check_url,
    container::{Container, NamedCheck, Progress, ProgressSource},
    file::{self, Defaults},
    input,
};
use crate::{
    api::{
        DEFAULT_CONTAINER,
        duration::{self, OrNever},
        probe::{PerProbe, Probe},
        report::Detail,
    },
    gate::{Limits, StartupProbe},
};

pub const MAX_RETRIES: u32 = 100;

#[derive(Args)]
pub struct RetryFlags {
    /// Time for a check with all its retries; keep it under the probe's timeoutSeconds
    #[arg(long, value_name = "D", default_value = "900ms", value_parser = duration::parse_positive)]
    timeout: Duration,
    /// Further attempts when one is refused, reset or closed without an answer
    #[arg(long, value_name = "N", default_value_t = 3,
          value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_RETRIES)))]
    retries: u32,
}

impl RetryFlags {
    pub fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy { timeout: self.timeout, retries: self.retries }
    }
}

#[derive(Args)]
pub struct AppHostFlag {
    /// Where a handler with no host is dialled [default: $POD_IP, else 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    app_host: Option<String>,
}

impl AppHostFlag {
    /// The kubelet dials the pod's IP, never localhost.
    pub fn host(&self) -> Result<String, String> {
        match (&self.app_host, std::env::var("POD_IP").ok().filter(|ip| !ip.is_empty())) {
            (Some(host), _) => {
                check_url::parse_host(host).map_err(|error| format!("--app-host: {error}"))
            }
            (None, Some(ip)) => {
                check_url::parse_host(&ip).map_err(|error| format!("POD_IP: {error}"))
            }
            (None, None) => Ok("127.0.0.1".into()),
        }
    }
}

// CHECKs stay strings here, because clap's errors repeat the value, password and all.
#[derive(Args)]
pub struct ServeFlags {
    /// A readiness check: http://…, https://…, h2c://…, tcp://HOST:PORT,
    /// grpc://HOST:PORT[/SERVICE] or grpcs://…; repeatable, and all must pass
    #[arg(long, value_name = "CHECK", help_heading = "Checks")]
    ready: Vec<String>,
    /// A liveness check [default: a TCP connect to the first readiness check's port]
    #[arg(long, value_name = "CHECK", help_heading = "Checks")]
    live: Vec<String>,
    /// A check that sets the latch [default: the readiness checks]
    #[arg(long, value_name = "CHECK", help_heading = "Checks")]
    startup: Vec<String>,
    /// Readiness is the app's own command, so wait for `readylatch probe ready -- …` to pass
    #[arg(long, help_heading = "Checks")]
    exec_readiness: bool,
    /// A YAML or JSON file of containers and their checks
    #[arg(long, value_name = "FILE", help_heading = "Checks")]
    config: Option<PathBuf>,
    /// The text of such a file
    #[arg(long, value_name = "TEXT", conflicts_with = "config", help_heading = "Checks")]
    config_inline: Option<String>,
    /// How long a result is reused; 0s turns that off
    #[arg(long, value_name = "D", default_value = "100ms", value_parser = duration::parse, help_heading = "Checks")]
    reuse_for: Duration,
    #[command(flatten, next_help_heading = "Checks")]
    retry_policy: RetryFlags,
    #[command(flatten)]
    app_host: AppHostFlag,

    #[command(flatten, next_help_heading = "Limits on a boot")]
    limits: LimitFlags,

    /// A port, on every address, or ADDRESS:PORT
    #[arg(long, value_name = "ADDR", default_value = "7311", value_parser = parse_listen, help_heading = "Sidecar")]
    listen: Listen,
    /// A folder for the saved gate, the reset markers and the control socket
    #[arg(long, value_name = "DIR", help_heading = "Sidecar")]
    state_dir: Option<PathBuf>,
    /// Copy this binary there before listening, for the app's hook and exec probes
    #[arg(long, value_name = "DIR", help_heading = "Sidecar")]
    install_to: Option<PathBuf>,
    /// Serve from a child process, and replace it at once if it dies
    #[arg(long, help_heading = "Sidecar")]
    supervise: bool,
    /// After SIGTERM, keep serving until the app has closed its ports, for this long at most
    #[arg(long, value_name = "D", value_parser = duration::parse, help_heading = "Sidecar")]
    outlast_app: Option<Duration>,
    /// A bearer token that opens /poststart, and nothing else, to any address
    #[arg(long, value_name = "TOKEN", help_heading = "Sidecar")]
    hook_token: Option<String>,
    /// Take control calls on the socket in --state-dir only
    #[arg(long, help_heading = "Sidecar")]
    no_loopback_control: bool,
    /// How much callers without control are told
    #[arg(long, value_enum, default_value = "full", help_heading = "Sidecar")]
    detail: Detail,
}

#[derive(Args)]
struct LimitFlags {
    /// Run the liveness checks after this long even if the app was never ready [default: never]
    #[arg(long, value_name = "D", value_parser = duration::parse_or_never)]
    enforce_after: Option<OrNever>,
    /// Fail liveness if the app has not been ready after this long [default: never]
    #[arg(long, value_name = "D", value_parser = duration::parse_or_never)]
    startup_deadline: Option<OrNever>,
    /// A check, or file:///PATH, whose output changes while the boot makes progress
    #[arg(long, value_name = "CHECK")]
    progress: Option<String>,
    /// Count only this regular expression's last match in that output
    #[arg(long, value_name = "REGEX", requires = "progress", value_parser = Pattern::parse)]
    progress_pattern: Option<Pattern>,
    /// Fail liveness if a boot shows no progress for this long
    #[arg(long, value_name = "D", value_parser = duration::parse_positive)]
    stall_timeout: Option<Duration>,
}

impl ServeFlags {
    pub fn into_config(self) -> Result<Config, String> {
        let containers = self.containers()?;
        // A token from a Secret often ends in a newline, which no header can carry.
        let hook_token = self.hook_token.map(|token| Secret(token.trim().to_owned()));
        if hook_token.as_ref().is_some_and(|token| token.0.is_empty()) {
            return Err("--hook-token is empty; give a token or leave the flag out".into());
        }
        Ok(Config {
            listen: self.listen,
            containers,
            reuse_for: self.reuse_for,
            access: Access {
                hook_token,
                loopback_control: !self.no_loopback_control,
                detail: self.detail,
            },
            state_dir: self.state_dir,
            install_to: self.install_to,
            outlast_app: self.outlast_app,
            supervise: self.supervise,
        })
    }

    fn containers(&self) -> Result<Vec<Container>, String> {
        let from_flags = self.container_from_flags()?;
        let app_host = self.app_host.host()?;
        let (origin, text) = match (&self.config, &self.config_inline) {
            (Some(path), _) => {
                let text = input::read_file(path, file::MAX_BYTES);
                (
                    path.display().to_string(),
                    text.map_err(|e| format!("--config {}: {e}", path.display()))?,
                )
            }
            (None, Some(text)) => ("READYLATCH_CONFIG_INLINE".to_owned(), text.clone()),
            (None, None) => {
                from_flags.validate()?;
                return Ok(vec![from_flags]);
            }
        };
        if from_flags.checks != PerProbe::default()
            || self.exec_readiness
            || from_flags.progress.is_some()
        {
            return Err(format!(
                "--ready, --live, --startup, --exec-readiness and --progress can't be combined \
                 with a config; move them into {origin}"
            ));
        }
        let defaults = Defaults {
            app_host,
            retry_policy: self.retry_policy.retry_policy(),
            limits: from_flags.limits,
        };
        file::parse(&text, &defaults).map_err(|error| format!("{origin}: {error}"))
    }

    fn container_from_flags(&self) -> Result<Container, String> {
        let retry_policy = self.retry_policy.retry_policy();
        let checks = |probe: Probe, values: &[String]| -> Result<Vec<NamedCheck>, String> {
            let specs = values.iter().flat_map(|value| check_url::split_list(value));
            let named = specs.enumerate().map(|(index, text)| {
                let target =
                    check_url::parse(text).map_err(|e| format!("--{}: {e}", probe.word()))?;
                Ok(NamedCheck::nth(probe, index, target, retry_policy))
            });
            named.collect()
        };
        let flags = &self.limits;
        let source = flags.progress.as_deref().map(|text| progress_source(text, retry_policy));
        let source = source.transpose().map_err(|error| format!("--progress: {error}"))?;
        Ok(Container {
            name: DEFAULT_CONTAINER.into(),
            checks: PerProbe {
                startup: checks(Probe::Startup, &self.startup)?,
                readiness: checks(Probe::Readiness, &self.ready)?,
                liveness: checks(Probe::Liveness, &self.live)?,
            },
            exec_readiness: self.exec_readiness,
            startup_probe: StartupProbe::default(),
            limits: Limits {
                enforce_after: flags.enforce_after.and_then(|limit| limit.0),
                startup_deadline: flags.startup_deadline.and_then(|limit| limit.0),
                stall_timeout: flags.stall_timeout,
            },
            progress: source
                .map(|source| Progress { source, pattern: flags.progress_pattern.clone() }),
        })
    }
}

fn progress_source(text: &str, retry_policy: RetryPolicy) -> Result<ProgressSource, String> {
    if !text.starts_with("file:") {
        return check_url::parse(text)
            .map(|target| ProgressSource::Check(Check { target, retry_policy }));
    }
    let path = text.strip_prefix("file://").filter(|path| path.starts_with('/'));
    let path = path.ok_or("write file:///PATH, with three slashes")?;
    Ok(ProgressSource::File { path: path.into(), timeout: retry_policy.timeout })
}

fn parse_listen(text: &str) -> Result<Listen, String> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok(Listen::EveryAddress(port));
    }
    let address = text.replace("localhost:", "127.0.0.1:").parse();
    address
        .map(Listen::On)
        .map_err(|_| "write a port or IP:PORT, such as 7311 or 127.0.0.1:7311".into())
}
