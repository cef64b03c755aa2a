//! One of a container's probes: what it asked the app, and what it will ask us.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    decision::{PlanError, PlanErrorKind},
    json::{Get, Object, items},
    pod::{BINARY, FOLDER},
    resident,
    settings::Style,
};
use crate::{
    api::{duration, probe::Probe},
    config::check_spec::{CheckSpec, DurationSpec},
};

pub const HANDLERS: [&str; 4] = ["httpGet", "tcpSocket", "grpc", "exec"];
pub const TIMEOUT: &str = "timeoutSeconds";
pub const THRESHOLD: &str = "failureThreshold";
/// The fields of any network handler, all of which move to the sidecar's check.
const HANDLER_FIELDS: [&str; 8] =
    ["path", "port", "host", "scheme", "protocol", "httpHeaders", "service", "mode"];

pub struct OriginalProbe {
    pub handler: Handler,
    pub timing: Timing,
}

/// In seconds, with the API server's defaults filled in.
#[derive(Clone, Copy)]
pub struct Timing {
    pub delay: u64,
    pub period: u64,
    pub timeout: u64,
    /// Its `failureThreshold`.
    pub threshold: u64,
}

impl Timing {
    /// `spec` is the probe at `at`.
    pub fn read(spec: &Value, at: &str) -> Result<Self, PlanError> {
        // Zero means the default, as in `SetDefaults_Probe` in pkg/apis/core/v1/defaults.go.
        let number = |key: &str, default: u64| match spec.at(key) {
            Value::Null => Ok(default),
            value => match value.as_u64().filter(|number| i32::try_from(*number).is_ok()) {
                Some(number) => Ok(if number == 0 { default } else { number }),
                None => Err(PlanError::wrong_type(at, key, "a whole number, without quotes")),
            },
        };
        let timing = Self {
            delay: number("initialDelaySeconds", 0)?,
            period: number("periodSeconds", 10)?,
            threshold: number(THRESHOLD, 3)?,
            timeout: number(TIMEOUT, 1)?,
        };
        if Duration::from_secs(timing.timeout) > duration::MAX {
            return Err(PlanError::wrong_type(at, TIMEOUT, "at most a year"));
        }
        Ok(timing)
    }

    /// How long after the container's start the kubelet gives up on a probe that keeps failing.
    pub fn budget(&self) -> Duration {
        Duration::from_secs(self.delay + self.period * self.threshold)
    }

    /// When the last attempt ends at the latest. The first may come a period late, each may run
    /// into its timeout, and a probe never overlaps itself.
    pub fn longest_budget(&self) -> Duration {
        let Self { delay, period, timeout, threshold } = *self;
        Duration::from_secs(delay + period + period.max(timeout) * (threshold - 1) + timeout)
    }
}

pub enum Handler {
    /// A check for the sidecar's config.
    App(Box<CheckSpec>),
    Command(Vec<Value>),
    OtherHost,
    /// The readiness probe that we add, which the gate answers from the results of liveness.
    FollowsLiveness,
}

/// How the kubelet reaches a container's gate.
pub struct Route<'a> {
    pub port: u16,
    /// Left out when the sidecar has one gate.
    pub container: Option<&'a str>,
}

impl OriginalProbe {
    /// `spec` is the probe at `at`. A `replacement` takes the place of any handler that it has.
    pub fn read(
        spec: &Value,
        replacement: Option<&CheckSpec>,
        container: &Value,
        at: &str,
    ) -> Result<Option<Self>, PlanError> {
        if spec.is_null() {
            return Ok(None);
        }
        let timing = Timing::read(spec, at)?;
        let timeout = Some(DurationSpec(Duration::from_secs(timing.timeout)));
        if let Some(check) = replacement {
            let check = CheckSpec { timeout, ..check.clone() };
            return Ok(Some(Self { handler: Handler::App(check.into()), timing }));
        }
        let mut present = HANDLERS.into_iter().filter(|name| !spec.at(name).is_null());
        let (Some(name), None) = (present.next(), present.next()) else {
            return Err(PlanErrorKind::NotOneHandler.at(at));
        };
        let (handler, at) = (spec.at(name), format!("{at}/{name}"));
        let handler = if name == "exec" {
            let command = handler.at("command").as_array().filter(|command| !command.is_empty());
            Handler::Command(
                command.ok_or_else(|| PlanError::wrong_type(&at, "command", "a list"))?.clone(),
            )
        } else if has_host(handler) {
            Handler::OtherHost
        } else {
            let resolved = resolved(handler, container, &at)?;
            let read = |handler| serde_json::from_value::<Box<CheckSpec>>(json!({name: handler}));
            // serde's own words might repeat a header's value, so the field is found by trying each.
            let mut check = read(json!(resolved)).map_err(|_| {
                let bad = resolved
                    .iter()
                    .find(|(key, value)| read(json!({"port": 1, *key: value})).is_err());
                let expected = "as the API server takes it; see `kubectl explain`";
                PlanError::wrong_type(&at, bad.map_or(name, |(key, _)| key), expected)
            })?;
            check.timeout = timeout;
            Handler::App(check)
        };
        Ok(Some(Self { handler, timing }))
    }

    /// Makes a check of the probe's command, if it has one.
    pub fn give_to_resident(&mut self, container: &Value) {
        if let Handler::Command(words) = &self.handler
            && let Some(check) = resident::check(words, container)
        {
            let timeout = Some(DurationSpec(Duration::from_secs(self.timing.timeout)));
            self.handler = Handler::App(CheckSpec { timeout, ..check }.into());
        }
    }

    pub fn is_for_resident(&self) -> bool {
        matches!(&self.handler, Handler::App(check) if check.exec.is_some())
    }

    /// A command that is no check can only be run by an exec probe.
    pub fn style(&self, wanted: Option<Style>) -> Style {
        match &self.handler {
            Handler::Command(_) => Style::Exec,
            Handler::App(check) if check.grpc.is_some() => wanted.unwrap_or(Style::Grpc),
            _ => wanted.unwrap_or(Style::Http),
        }
    }

    /// Points the probe at the sidecar, and returns the fields that it had before.
    /// `extra_seconds` is for the checks that the gate may run before or after this probe's own.
    pub fn redirect(
        &self,
        spec: &mut Object,
        probe: Probe,
        style: Style,
        route: &Route,
        extra_seconds: u64,
    ) -> Object {
        let Route { port, container } = *route;
        let (name, fields) = match style {
            Style::Http => {
                let query = container.map(|name| format!("?container={name}")).unwrap_or_default();
                let path = format!("{}{query}", probe.route());
                // A merge over a live probe would otherwise keep its HTTPS, which we don't speak.
                ("httpGet", json!({"path": path, "port": port, "scheme": "HTTP"}))
            }
            Style::Grpc => {
                let prefix = container.map(|name| format!("{name}/")).unwrap_or_default();
                ("grpc", json!({"port": port, "service": format!("{prefix}{}", probe.service())}))
            }
            Style::Exec => {
                let mut command = route.command(&["probe", probe.word()]);
                // A command must get no more time than it had, or it would pass where it failed.
                let is_command = matches!(self.handler, Handler::Command(_));
                let timeout = self.timing.timeout + if is_command { 0 } else { extra_seconds };
                command.extend(["--timeout".into(), format!("{timeout}s").into()]);
                if let Handler::Command(own) = &self.handler {
                    if extra_seconds > 0 {
                        let flag = if probe == Probe::Liveness {
                            "--hold-timeout"
                        } else {
                            "--startup-timeout"
                        };
                        command.extend([flag.into(), format!("{extra_seconds}s").into()]);
                    }
                    command.push("--".into());
                    command.extend(own.iter().cloned());
                }
                ("exec", json!({"command": command}))
            }
        };
        // A wrapped command is not recorded: it stays in plain sight, where it may be edited.
        let is_recorded = |key: &str| {
            key == TIMEOUT
                || (HANDLERS.contains(&key) && !matches!(self.handler, Handler::Command(_)))
        };
        let mut before = spec.clone();
        before.retain(|key, _| is_recorded(key));
        // Their order differs after an eject, and a second inject must write the same record.
        before.sort_keys();
        let mut handler = spec.get(name).and_then(Value::as_object).cloned().unwrap_or_default();
        let had_tls = handler.get("mode").is_some_and(|mode| mode == "TLS");
        handler.retain(|key, _| !HANDLER_FIELDS.contains(&key.as_str()));
        handler.extend(fields.as_object().cloned().unwrap_or_default());
        handler.extend(had_tls.then(|| ("mode".into(), "Plaintext".into())));
        spec.retain(|key, value| {
            key == name || value.is_null() || !HANDLERS.contains(&key.as_str())
        });
        spec.insert(name.into(), handler.into());
        let timeout = with_headroom(self.timing.timeout, style == Style::Exec) + extra_seconds;
        spec.insert(TIMEOUT.into(), timeout.into());
        before
    }
}

/// The check must run out first, or the kubelet would report a bare timeout in place of our reason.
/// An exec probe also has to start, and to call the sidecar twice.
pub fn with_headroom(seconds: u64, is_exec: bool) -> u64 {
    seconds.max(1).saturating_add(if is_exec { 2 } else { 1 })
}

impl Route<'_> {
    pub fn command(&self, words: &[&str]) -> Vec<Value> {
        let container = self.container.into_iter().flat_map(|name| ["--container", name]);
        let words = [&[BINARY], words, &["--state-dir", FOLDER]].concat();
        words.into_iter().chain(container).map(Value::from).collect()
    }
}

pub fn has_host(handler: &Value) -> bool {
    handler.at("host").as_str().is_some_and(|host| !host.is_empty())
}

/// The handler's known fields, with its port as a number. The kubelet looks a name up in the
/// probed container alone (`ResolveContainerPort` in pkg/probe/util.go), and so must we, since two
/// containers may use one name.
pub fn resolved(handler: &Value, container: &Value, at: &str) -> Result<Object, PlanError> {
    let port = match handler.at("port") {
        Value::String(name) => {
            let declared = items(container.at("ports")).find(|port| port.at("name") == name);
            let number = declared.and_then(|port| port.at("containerPort").as_u64());
            number.or(name.parse().ok()).ok_or_else(|| {
                let container = container.at("name").as_str().unwrap_or_default().into();
                PlanErrorKind::UnknownPort { container, port: name.clone() }
                    .at(format!("{at}/port"))
            })?
        }
        other => other.as_u64().unwrap_or_default(),
    };
    if !(1..=65_535).contains(&port) {
        return Err(PlanError::wrong_type(at, "port", "a name, or a number from 1 to 65535"));
    }
    // The API server takes an empty word for the default.
    let is_defaulted =
        |key: &str| ["scheme", "protocol", "mode"].contains(&key) && handler.at(key) == "";
    let known =
        HANDLER_FIELDS.into_iter().filter(|key| !handler.at(key).is_null() && !is_defaulted(key));
    Ok(known
        .map(|key| (key.into(), if key == "port" { port.into() } else { handler.at(key).clone() }))
        .collect())
}
