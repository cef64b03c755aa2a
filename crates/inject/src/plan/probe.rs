//! A container's probes and hooks: what they asked of the app, and what they will ask of us.

use std::time::Duration;

use model::{
    Probe,
    config::{self, CheckSpec, DurationSpec, ExecAction, timeouts},
    duration,
};
use serde_json::{Value, json};

use super::{
    decision::{PlanError, PlanErrorKind},
    json::{
        Get, Object, escape_dollars, field_variable, object_at, open, open_list, open_map, value_at,
    },
    original::OriginalContainer,
    settings::Style,
};
use crate::view::{self, BINARY, Container, Handler, NetworkAction, Pod};

pub(crate) const HANDLERS: [&str; 4] = ["httpGet", "tcpSocket", "grpc", "exec"];
pub(crate) const TIMEOUT: &str = "timeoutSeconds";
pub(crate) const THRESHOLD: &str = "failureThreshold";
/// The fields of any network handler, all of which move to the sidecar's check.
const HANDLER_FIELDS: [&str; 8] =
    ["path", "port", "host", "scheme", "protocol", "httpHeaders", "service", "mode"];

/// One probe of one container.
pub(crate) struct ProbePlan {
    /// What it asked before us.
    pub target: Target,
    pub timing: Timing,
    /// How it will ask us. `None` if it stays as it is.
    pub style: Option<Style>,
    /// If the container lacked this probe, the one that it gets, with no handler yet.
    pub added: Option<Value>,
}

/// In seconds, with the API server's defaults filled in.
#[derive(Clone, Copy, Debug)]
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

pub(crate) enum Target {
    /// A check for the sidecar's config.
    App(Box<CheckSpec>),
    Command(Vec<Value>),
    OtherHost,
    /// The readiness probe that we add, which the gate answers from the results of liveness.
    FollowsLiveness,
}

/// How the kubelet reaches a container's gate.
pub(crate) struct Route<'a> {
    pub port: u16,
    /// Left out when the sidecar has one gate.
    pub container: Option<&'a str>,
    pub state_dir: &'a str,
}

impl ProbePlan {
    /// `spec` is the probe at `at`. A `replacement` takes the place of any handler that it has.
    pub(crate) fn read(
        spec: &Value,
        replacement: Option<&CheckSpec>,
        container: &Container,
        at: &str,
    ) -> Result<Self, PlanError> {
        let timing = Timing::read(spec, at)?;
        let target = match replacement {
            Some(check) => Target::App(check.clone().into()),
            None => Target::read(spec, container, at)?,
        };
        Ok(Self::new(target, timing))
    }

    fn new(mut target: Target, timing: Timing) -> Self {
        if let Target::App(check) = &mut target {
            check.timeout = Some(DurationSpec(Duration::from_secs(timing.timeout)));
        }
        Self { target, timing, style: None, added: None }
    }

    /// The readiness probe for a container that has only a liveness probe. `kept` is the one that an
    /// earlier inject added at `at`, whose timing may have been changed since.
    ///
    /// Such a container is Ready for as long as it runs, so only its restart keeps a dead release from
    /// rolling out. We may spare it that restart, and this probe then makes it unready instead.
    pub(crate) fn following(
        liveness: &Self,
        style: Style,
        kept: Option<&Value>,
        at: &str,
    ) -> Result<Self, PlanError> {
        // Without this probe the container would be Ready at once, so it comes often. An exec probe
        // costs the node too much to come more often than the app's own.
        let period = if style == Style::Exec { liveness.timing.period.max(2) } else { 2 };
        // The gate answers at once. The timeout is for a frozen serving process, until it has been
        // replaced, and the threshold is for a probe that is lost.
        let usual = json!({"periodSeconds": period, "timeoutSeconds": 4, "failureThreshold": 2});
        let added = kept.cloned().unwrap_or(usual);
        let timing = Timing::read(&added, at)?;
        Ok(Self { target: Target::FollowsLiveness, timing, style: Some(style), added: Some(added) })
    }

    /// Turns a command into a check that the resident runs. One that the sidecar would refuse stays
    /// a command.
    pub(crate) fn give_to_resident(&mut self, container: &Container) {
        let Target::Command(words) = &self.target else { return };
        let words = words.iter().map(|word| Some(for_the_resident(word.as_str()?, container)));
        if let Some(command) =
            words.collect::<Option<Vec<_>>>().filter(|it| config::validate_command(it).is_ok())
        {
            let check = CheckSpec { exec: Some(ExecAction { command }), ..CheckSpec::default() };
            self.target = Self::new(Target::App(check.into()), self.timing).target;
        }
    }

    pub(crate) fn check(&self) -> Option<&CheckSpec> {
        if let Target::App(check) = &self.target { Some(check) } else { None }
    }

    /// A command that the resident does not run can only be run by an exec probe.
    pub(crate) fn choose_style(&mut self, wanted: Option<Style>) {
        self.style = Some(match &self.target {
            Target::Command(_) => Style::Exec,
            Target::App(check) if check.grpc.is_some() => wanted.unwrap_or(Style::Grpc),
            _ => wanted.unwrap_or(Style::Http),
        });
    }

    /// Points the probe at the sidecar, and returns the fields that it had before.
    /// `extra_seconds` is for the checks that the gate may run before or after this probe's own.
    pub(crate) fn redirect(
        &self,
        spec: &mut Object,
        probe: Probe,
        style: Style,
        route: &Route,
        extra_seconds: u64,
    ) -> Object {
        let Route { port, container, .. } = *route;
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
                let is_command = matches!(self.target, Target::Command(_));
                let timeout = self.timing.timeout + if is_command { 0 } else { extra_seconds };
                command.extend(["--timeout".into(), format!("{timeout}s").into()]);
                if let Target::Command(own) = &self.target {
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
                || (HANDLERS.contains(&key) && !matches!(self.target, Target::Command(_)))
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
        let timeout =
            timeouts::for_kubelet(self.timing.timeout, extra_seconds, style == Style::Exec);
        spec.insert(TIMEOUT.into(), timeout.into());
        before
    }
}

impl Target {
    /// `spec` is the probe at `at`.
    fn read(spec: &Value, container: &Container, at: &str) -> Result<Self, PlanError> {
        let mut present = HANDLERS.into_iter().filter(|name| !spec.at(name).is_null());
        let (Some(name), None) = (present.next(), present.next()) else {
            return Err(PlanErrorKind::NotOneHandler.located_at(at));
        };
        let (handler, at): (Handler, _) = (view::of(spec), format!("{at}/{name}"));
        if name == "exec" {
            let command = handler.command().filter(|command| !command.is_empty());
            return Ok(Self::Command(
                command.ok_or_else(|| PlanError::wrong_type(&at, "command", "a list"))?.into(),
            ));
        }
        if handler.network_actions().any(|action| !action.host.is_empty()) {
            return Ok(Self::OtherHost);
        }
        let resolved = resolved(spec.at(name), container, &at)?;
        let read = |handler| serde_json::from_value::<Box<CheckSpec>>(json!({name: handler}));
        // serde's own words might repeat a header's value, so the field is found by trying each.
        read(json!(resolved)).map(Self::App).map_err(|_| {
            let bad =
                resolved.iter().find(|(key, value)| read(json!({"port": 1, *key: value})).is_err());
            let expected = "as the API server takes it; see `kubectl explain`";
            PlanError::wrong_type(&at, bad.map_or(name, |(key, _)| key), expected)
        })
    }
}

impl Route<'_> {
    pub(crate) fn command(&self, words: &[&str]) -> Vec<Value> {
        let container = self.container.into_iter().flat_map(|name| ["--container", name]);
        let words = [&[BINARY], words, &["--state-dir", self.state_dir]].concat();
        words.into_iter().chain(container).map(Value::from).collect()
    }
}

/// The handler's known fields, with its port as a number. The kubelet looks a name up in the
/// probed container alone (`ResolveContainerPort` in pkg/probe/util.go), and so must we, since two
/// containers may use one name.
pub(crate) fn resolved(
    handler: &Value,
    container: &Container,
    at: &str,
) -> Result<Object, PlanError> {
    let port = match view::of::<NetworkAction>(handler).port {
        Value::String(name) => {
            let declared = container.ports.iter().find(|port| port.name == name);
            declared.and_then(|port| port.container_port).or(name.parse().ok()).ok_or_else(
                || {
                    PlanErrorKind::UnknownPort { container: container.name.clone(), port: name }
                        .located_at(format!("{at}/port"))
                },
            )?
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

/// The resident takes `$(NAME)` from its environment, but the kubelet takes it from the plain values
/// in `env` (`ExpandContainerCommandOnlyStatic` in pkg/kubelet/container/helpers.go). So a reference
/// stays only where the two agree, and is otherwise replaced by what the kubelet would make of it.
fn for_the_resident(word: &str, container: &Container) -> String {
    config::expand(word, "$$", |name| match container.variable(name) {
        None => Some(escape_dollars(&format!("$({name})"))),
        Some(value) if value.is_empty() || value.contains('$') => Some(escape_dollars(value)),
        Some(_) => None,
    })
}

/// How the hook learns the pod's address, for an httpGet hook of the app's own.
pub(crate) const APP_HOST_VARIABLE: &str = "READYLATCH_APP_HOST";

pub(crate) fn poststart(container: &Container, route: &Route) -> Vec<Value> {
    let path = match &*container.termination_message_path {
        // The kubelet falls back to the app's log only while this file is empty.
        _ if container.termination_message_policy == "FallbackToLogsOnError" => "none",
        "" | "/dev/termination-log" => return route.command(&["poststart"]),
        path => path,
    };
    [route.command(&["poststart"]), vec!["--termination-log".into(), path.into()]].concat()
}

pub(crate) fn prestop(
    on_kill: &[String],
    threshold: u64,
    container: &Container,
    pod: &Pod,
    route: &Route,
) -> Vec<Value> {
    let half = Duration::from_secs(pod.grace_seconds(container.liveness_probe.as_ref())) / 2;
    let flags = [
        ("--on-kill", json!(on_kill).to_string()),
        ("--failure-threshold", threshold.to_string()),
        ("--timeout", duration::exact(half)),
    ];
    let flags = flags.into_iter().flat_map(|(flag, value)| [flag.into(), value.into()]);
    route.command(&["prestop"]).into_iter().chain(flags).collect()
}

/// Makes `command` the hook of that kind, in the container at `at`. Returns the app's own hook if
/// eject can't read it from the result.
pub(crate) fn wrap(
    template: &mut Value,
    at: &str,
    kind: &str,
    mut command: Vec<Value>,
    was: &mut OriginalContainer,
) -> Result<Option<Value>, PlanError> {
    let (container, hook_at): (Container, _) =
        (view::of(value_at(template, at)), format!("{at}/lifecycle/{kind}"));
    let original = value_at(template, &hook_at);
    let (own, mut hook, mut needs_pod_address): (Handler, _, _) =
        (view::of(original), json!({"exec": {}}), false);
    // Unlike a probe's command, a hook's has no `$(NAME)` expanded (`Run` in
    // pkg/kubelet/lifecycle/handlers.go).
    if let Some(words) = own.command() {
        command.push("--".into());
        command.extend_from_slice(words);
        hook = original.clone();
    } else if let Some(action) = &own.http_get {
        let get = resolved(original.at("httpGet"), &container, &format!("{hook_at}/httpGet"))?;
        command.extend(["--then".into(), json!({"httpGet": get}).to_string().into()]);
        needs_pod_address =
            action.host.is_empty() && container.variable(APP_HOST_VARIABLE).is_none();
    } else if let Some(seconds) = own.sleep.as_ref().and_then(|sleep| sleep.seconds) {
        command
            .extend(["--then".into(), json!({"sleep": {"seconds": seconds}}).to_string().into()]);
    } else if !original.is_null() {
        return Err(PlanErrorKind::UnknownHook.located_at(hook_at));
    }
    let recorded = (!original.is_null() && own.command().is_none()).then(|| original.clone());
    object_at(&mut hook, "/exec")?.insert("command".into(), command.into());
    let container = object_at(template, at)?;
    let lifecycle = open_map(container, at, "lifecycle", &mut was.blanks)?;
    *open(lifecycle, kind, Value::Null, &mut was.blanks) = hook;
    if needs_pod_address {
        let variable = field_variable(APP_HOST_VARIABLE, "status.podIP");
        open_list(container, at, "env", &mut was.blanks)?.push(variable);
        was.added_app_host = true;
    }
    Ok(recorded)
}
