//! The settings of a container that only inject has, because they change the container itself.

use crate::{
    api::probe::{PerProbe, Probe},
    config::{
        check_spec::CheckSpec,
        check_url, command,
        error::ConfigError::{self, Expected},
        setting::{Setting, Settings, Takes, set},
    },
};

/// The inner `None` is the setting `none`, which undoes one that was given for all containers, or
/// to an earlier inject.
#[derive(Default)]
pub struct ContainerSettings {
    checks: PerProbe<Option<Option<CheckSpec>>>,
    on_kill: Option<Option<Vec<String>>>,
    is_resident: Option<bool>,
}

impl Settings for ContainerSettings {
    const SETTINGS: &[Setting<Self>] = &[
        Setting {
            name: "ready",
            takes: Takes::One("CHECK"),
            help: "Make this the readiness check, and add the probe if there is none. A worker \
                   with no port can have a heartbeat, such as file:///readylatch/beat?max-age=30s",
            fill: |it, text| set(&mut it.checks.readiness, unless_none(text, check)?),
        },
        Setting {
            name: "live",
            takes: Takes::One("CHECK"),
            help: "The same for liveness",
            fill: |it, text| set(&mut it.checks.liveness, unless_none(text, check)?),
        },
        Setting {
            name: "startup",
            takes: Takes::One("CHECK"),
            help: "The same for startup",
            fill: |it, text| set(&mut it.checks.startup, unless_none(text, check)?),
        },
        Setting {
            name: "on-kill",
            takes: Takes::One("JSON"),
            help: "Run this in the app's container before liveness restarts it, such as \
                   '[\"jcmd\", \"1\", \"Thread.print\"]'. `readylatch dump` prints its output",
            fill: |it, text| set(&mut it.on_kill, unless_none(text, command::parse)?),
        },
        Setting {
            name: "exec-probes",
            takes: Takes::One("HOW"),
            help: "With wrap, an exec probe stays one. With resident, it becomes an http or grpc \
                   probe, and an idle process of ours in the app's container runs its command, \
                   which costs the node far less [default: wrap]",
            fill: |it, text| match text.trim() {
                "wrap" => set(&mut it.is_resident, false),
                "resident" => set(&mut it.is_resident, true),
                _ => Err(Expected("wrap or resident")),
            },
        },
    ];
}

impl ContainerSettings {
    pub fn check(&self, probe: Probe) -> Option<&CheckSpec> {
        self.checks[probe].as_ref()?.as_ref()
    }

    pub fn is_resident(&self) -> bool {
        self.is_resident == Some(true)
    }

    pub fn on_kill(&self) -> Option<&[String]> {
        self.on_kill.as_ref()?.as_deref()
    }
}

fn unless_none<T>(
    text: &str,
    parse: fn(&str) -> Result<T, ConfigError>,
) -> Result<Option<T>, ConfigError> {
    (text.trim() != "none").then(|| parse(text)).transpose()
}

fn check(text: &str) -> Result<CheckSpec, ConfigError> {
    let check = check_url::parse(text)?;
    stays_in_pod(&check).map(|()| check)
}

/// The sidecar must not become a way round Pod Security's ban on probing other hosts.
pub fn stays_in_pod(check: &CheckSpec) -> Result<(), ConfigError> {
    let hosts = [
        check.http_get.as_ref().map(|get| &get.host),
        check.tcp_socket.as_ref().map(|tcp| &tcp.host),
        check.grpc.as_ref().map(|grpc| &grpc.host),
    ];
    let is_local = |host: &String| matches!(host.as_str(), "127.0.0.1" | "::1" | "localhost");
    let has_login = check.http_get.as_ref().is_some_and(|get| get.http_headers.is_some());
    let forms = "a file, a command, or a URL with no host or login, such as http://:PORT/PATH, to ask the pod's own address";
    (hosts.into_iter().flatten().flatten().all(is_local) && !has_login)
        .then_some(())
        .ok_or(Expected(forms))
}
