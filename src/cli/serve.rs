//! `serve`: its flags, and their way to a [`Config`].

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use clap::Args;
use model::{
    DEFAULT_CONTAINER,
    config::{
        CheckDefaults, CheckSpecs, Config, ConfigError, Container, ContainerSpec, Defaults,
        Process, SettingFlags, Settings, check_url, file, unplaced,
    },
    duration,
};
use runtime::{log::LogFlags, terminal::CliError};

use super::flags::{AppHostFlag, RetryFlags};
use crate::server::{self};

// Checks stay text here, because clap's errors repeat the value, password and all.
#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Checks")]
pub(crate) struct ServeArguments {
    /// A readiness check: http://…, https://…, h2c://…, tcp://HOST:PORT,
    /// grpc://HOST:PORT[/SERVICE], grpcs://…, file:///PATH?max-age=D or exec:["PROGRAM", …]. If
    /// you give several, all must pass
    #[arg(long, value_name = "CHECK")]
    ready: Vec<String>,
    /// A liveness check [default: a TCP connect to the first readiness check's port]
    #[arg(long, value_name = "CHECK")]
    live: Vec<String>,
    /// A check that shows that the app has started. Liveness is not enforced until it has passed
    /// once [default: the readiness checks]
    #[arg(long, value_name = "CHECK")]
    startup: Vec<String>,
    /// Readiness is the app's own command, so wait for `readylatch probe ready -- …` to pass
    #[arg(long)]
    exec_readiness: bool,
    /// The liveness probe's failureThreshold. Without it, no restart is blamed on that probe
    #[arg(long, value_name = "N")]
    liveness_failure_threshold: Option<NonZeroU32>,
    /// The startup probe's failureThreshold. Without it, no restart is blamed on that probe
    #[arg(long, value_name = "N")]
    startup_failure_threshold: Option<NonZeroU32>,
    /// A YAML or JSON file of containers and their checks
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The text of such a file
    #[arg(long, value_name = "TEXT", conflicts_with = "config")]
    config_inline: Option<String>,
    /// How long a check's result answers later probes too. 0s turns that off
    #[arg(long, value_name = "D", default_value = "100ms", value_parser = duration::parse)]
    reuse_for: Duration,
    #[command(flatten)]
    retry_policy: RetryFlags,
    #[command(flatten)]
    app_host: AppHostFlag,
    #[command(flatten, next_help_heading = "Limits and holds")]
    settings: SettingFlags<ContainerSpec>,
    #[command(flatten, next_help_heading = "Sidecar")]
    process: Process,
    #[command(flatten, next_help_heading = "Log")]
    log: LogFlags,
}

pub(crate) async fn run(arguments: ServeArguments) -> Result<(), CliError> {
    let containers = arguments.containers()?;
    let flags = arguments.process;
    if let Some(container) =
        containers.iter().find(|it| it.has_commands() && flags.state_dir.is_none())
    {
        return Err(CliError::Usage(format!(
            "`{}` has an exec check, which needs --state-dir, and `readylatch poststart` with the same \
             folder as the app's postStart hook",
            container.name
        )));
    }
    if let Some(container) =
        containers.iter().find(|it| it.holds.peers && flags.controller.is_none())
    {
        let name = &container.name;
        return Err(CliError::Usage(format!(
            "`{name}` has the hold on peers, which needs --controller"
        )));
    }
    if flags.hook_token.as_ref().is_some_and(|token| token.0.is_empty()) {
        return Err(CliError::Usage(
            "--hook-token is empty; give a token or leave the flag out".into(),
        ));
    }
    let config = Config { containers, reuse_for: arguments.reuse_for, process: flags };
    arguments.log.install();
    server::serve(config).await.map_err(|error| CliError::Failed(error.to_string()))
}

impl ServeArguments {
    fn containers(&self) -> Result<Vec<Container>, CliError> {
        let spec = self.container_spec()?;
        let retry_policy = self.retry_policy.retry_policy();
        let check =
            CheckDefaults { app_host: self.app_host.host()?, retry_policy, files_must_exist: true };
        let (origin, text) = match (&self.config, &self.config_inline) {
            (Some(path), _) => {
                let (name, text) = (path.display(), file::read_file(path, file::MAX_BYTES));
                (name.to_string(), text.map_err(CliError::usage(format!("--config {name}")))?)
            }
            (None, Some(text)) => ("READYLATCH_CONFIG_INLINE".to_owned(), text.clone()),
            (None, None) => {
                let container = spec.resolve(DEFAULT_CONTAINER, &check);
                return Ok(vec![container.map_err(|error| CliError::Usage(error.to_string()))?]);
            }
        };
        let has_checks =
            [&self.ready, &self.live, &self.startup].iter().any(|urls| !urls.is_empty());
        let has_threshold =
            self.liveness_failure_threshold.or(self.startup_failure_threshold).is_some();
        if has_checks || has_threshold || self.exec_readiness || spec.progress.is_some() {
            return Err(CliError::Usage(format!(
                "--ready, --live, --startup, --exec-readiness, --progress and the thresholds \
                 can't be combined with a config; move them into {origin}"
            )));
        }
        let defaults = Defaults { check, settings: self.settings.0.clone() };
        file::parse(&text, &defaults).map_err(CliError::usage(origin))
    }

    /// The one container that the flags describe.
    fn container_spec(&self) -> Result<ContainerSpec, CliError> {
        let checks = |flag: &str, values: &[String]| -> Result<CheckSpecs, CliError> {
            let urls = values.iter().flat_map(|value| check_url::split_list(value));
            let specs = urls.map(|url| check_url::parse(url).map(unplaced));
            specs.collect::<Result<_, _>>().map(Some).map_err(CliError::usage(flag))
        };
        let mut spec = ContainerSpec {
            startup: checks("--startup", &self.startup)?,
            readiness: checks("--ready", &self.ready)?,
            liveness: checks("--live", &self.live)?,
            exec_readiness: Some(self.exec_readiness),
            liveness_failure_threshold: self.liveness_failure_threshold,
            startup_failure_threshold: self.startup_failure_threshold,
            ..ContainerSpec::default()
        };
        let settings = &self.settings.0;
        spec.fill(|name| settings.get(name))
            .map_err(|error| CliError::Usage(format!("--{error}")))?;
        let has_text = spec.progress.as_ref().is_some_and(|it| it.value.check().is_some());
        if settings.contains_key("progress-pattern") && !has_text {
            return Err(CliError::Usage(ConfigError::NoTextToMatch.to_string()));
        }
        Ok(spec)
    }
}
