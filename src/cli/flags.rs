//! The flags that several commands share.

use std::{marker::PhantomData, path::PathBuf, time::Duration};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches,
    builder::{BoolishValueParser, TypedValueParser},
};

use crate::{
    agent::{Client, Endpoint, Place},
    api::{duration, terminal::CliError},
    config::{
        Listen,
        check::RetryPolicy,
        check_spec::{CheckDefaults, parse_host},
        check_url, container,
        setting::{RawSettings, Setting, Settings, Takes},
    },
    sidecar::state::Folder,
};

/// A flag for each of `T`'s settings. The values stay text, because annotations set the same things
/// and are read the same way, and because clap's errors would repeat a URL's password.
pub struct SettingFlags<T>(pub RawSettings, PhantomData<T>);

impl<T: Settings> Args for SettingFlags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::SETTINGS.iter().map(|Setting { name, takes, help, .. }| {
            let flag = Arg::new(name).long(name).help(help);
            match takes {
                Takes::One(value_name) => flag.value_name(value_name),
                Takes::Many(value_name) => flag.value_name(value_name).action(ArgAction::Append),
                // `--NAME=false` undoes what an earlier inject was told.
                Takes::Nothing => (flag.value_name("BOOL").num_args(0..=1).require_equals(true))
                    .default_missing_value("true")
                    .hide_possible_values(true)
                    .value_parser(BoolishValueParser::new().map(|is_on| is_on.to_string())),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Settings> FromArgMatches for SettingFlags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name: &str| {
            let values = Vec::from_iter(matches.get_many::<String>(name)?.map(String::as_str));
            Some((name.into(), values.join(",")))
        };
        Ok(Self(
            T::SETTINGS.iter().filter_map(|setting| given(setting.name)).collect(),
            PhantomData,
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| self.0.extend(newer.0))
    }
}

#[derive(Args)]
pub struct RetryFlags {
    /// How long a check may take, with all its retries. Keep it under the probe's timeoutSeconds
    #[arg(long, value_name = "D", default_value = duration::exact(RetryPolicy::DEFAULT.timeout),
          value_parser = duration::parse_positive)]
    timeout: Duration,
    /// How many more attempts to make when one is refused, reset or closed without an answer
    #[arg(long, value_name = "N", default_value_t = RetryPolicy::DEFAULT.retries,
          value_parser = clap::value_parser!(u32).range(..=i64::from(RetryPolicy::MAX_RETRIES)))]
    retries: u32,
}

impl RetryFlags {
    pub fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy { timeout: self.timeout, retries: self.retries }
    }
}

#[derive(Args)]
pub struct AppHostFlag {
    /// The host to dial when a handler names none [default: $POD_IP, else 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    app_host: Option<String>,
}

impl AppHostFlag {
    /// The kubelet dials the pod's IP, never localhost.
    pub fn host(&self) -> Result<String, CliError> {
        match (&self.app_host, std::env::var("POD_IP").ok().filter(|ip| !ip.is_empty())) {
            (Some(host), _) => parse_host(host).map_err(CliError::usage("--app-host")),
            (None, Some(ip)) => parse_host(&ip).map_err(CliError::usage("POD_IP")),
            (None, None) => Ok(CheckDefaults::default().app_host),
        }
    }
}

// The values are checked later and not by clap, because a bad one must not fail a hook.
#[derive(Args)]
pub struct SidecarFlags {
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
    pub fn without_folder(&self) -> Self {
        Self { state_dir: None, addr: self.addr.clone(), container: self.container.clone() }
    }

    pub fn client(self) -> Result<Client, CliError> {
        Client::new(self.endpoint()?).map_err(CliError::cannot_start)
    }

    pub fn endpoint(self) -> Result<Endpoint, CliError> {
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

    pub fn container(&self) -> Result<Option<String>, CliError> {
        let name = self.container.as_deref().map(container::parse_name).transpose();
        name.map_err(CliError::usage("--container"))
    }
}

pub fn parse_listen(text: &str) -> Result<Listen, &'static str> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok(Listen::EveryAddress(port));
    }
    let address = text.replace("localhost:", "127.0.0.1:").parse();
    address.map(Listen::On).or(Err("write a port or IP:PORT, such as 7311 or 127.0.0.1:7311"))
}
