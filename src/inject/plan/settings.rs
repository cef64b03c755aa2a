//! What to do with a workload. Flags, annotations and a KRM function's config all say it in the
//! same words.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use super::{Get, PlanError, json::items};
use crate::{
    api::{
        DEFAULT_PORT,
        duration::{self, OrNever},
        probe::{PerProbe, Probe},
        text,
    },
    config::{
        check::{Pattern, Target},
        check_url, container,
    },
};

pub const ANNOTATION_PREFIX: &str = "readylatch/";
const KEYS: [&str; 12] = [
    "inject",
    "image",
    "layout",
    "port",
    "style",
    "containers",
    "probes",
    "enforce-after",
    "startup-deadline",
    "progress",
    "progress-pattern",
    "stall-timeout",
];
/// Stands for the host in `http://:8080/progress`.
const POD_HOST: &str = "pod.invalid";

/// Settings as text, by key.
pub type RawSettings = BTreeMap<String, String>;

#[derive(Default)]
pub struct Settings {
    pub inject: bool,
    pub image: Option<String>,
    pub layout: Layout,
    pub port: Option<u16>,
    pub styles: PerProbe<Option<Style>>,
    containers: Option<Vec<String>>,
    probes: Option<Vec<Probe>>,
    /// By container; the empty name is for all of them.
    policies: BTreeMap<String, RawPolicy>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Layout {
    #[default]
    Native,
    Classic,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Style {
    Http,
    Grpc,
    Exec,
}

/// The limits on one container's boot.
#[derive(Clone)]
pub struct Policy {
    pub enforce_after: Option<OrNever>,
    pub startup_deadline: Option<Duration>,
    /// As the sidecar's config has it.
    pub progress: Option<Value>,
    pub progress_pattern: Option<String>,
    pub stall_timeout: Option<Duration>,
}

/// A `never` for one container overrides a limit for all of them, which `None` does not.
#[derive(Clone, Default)]
struct RawPolicy {
    enforce_after: Option<OrNever>,
    startup_deadline: Option<OrNever>,
    progress: Option<Value>,
    progress_pattern: Option<String>,
    stall_timeout: Option<OrNever>,
}

impl Settings {
    pub fn read(written: &RawSettings) -> Result<Self, String> {
        let mut settings = Self { inject: true, ..Self::default() };
        for (key, value) in written {
            settings
                .set(key, value)
                .map_err(|error| format!("{}: {error}", text::one_line(key, 100)))?;
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let words = || value.split(',').map(str::trim);
        match key {
            "inject" => self.inject = value.parse().map_err(|_| "use \"true\" or \"false\"")?,
            "image" if value.is_empty() || value.contains(char::is_whitespace) => {
                return Err("not an image's name".into());
            }
            "image" => self.image = Some(value.into()),
            "layout" if value == "native" => self.layout = Layout::Native,
            "layout" if value == "classic" => self.layout = Layout::Classic,
            "layout" => return Err("use native or classic".into()),
            "port" => {
                let port = value.parse().ok().filter(|port| *port >= 1024);
                self.port =
                    Some(port.ok_or(
                        "use a number from 1024 to 65535; the sidecar does not run as root",
                    )?);
            }
            "style" => words().try_for_each(|word| self.set_style(word))?,
            "containers" => {
                self.containers =
                    Some(words().map(container::parse_name).collect::<Result<_, _>>()?)
            }
            "probes" => {
                self.probes = Some(
                    words()
                        .map(Probe::from_word)
                        .collect::<Result<_, _>>()
                        .map_err(|e| e.to_string())?,
                )
            }
            _ => {
                let (key, container) = key.split_once('.').unwrap_or((key, ""));
                self.policies.entry(container.into()).or_default().set(key, value)?;
            }
        }
        Ok(())
    }

    fn set_style(&mut self, word: &str) -> Result<(), String> {
        let (probes, name) = match word.split_once('=') {
            Some((probe, name)) => {
                (vec![Probe::from_word(probe).map_err(|e| e.to_string())?], name)
            }
            None => (Probe::ALL.to_vec(), word),
        };
        let style = name.parse().map_err(
            |_| "use http, grpc or exec, or one for each probe, as in live=exec,ready=grpc",
        )?;
        probes.into_iter().for_each(|probe| self.styles[probe] = Some(style));
        Ok(())
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }

    pub fn chooses_container(&self, name: &str) -> bool {
        self.containers.as_ref().is_none_or(|chosen| chosen.iter().any(|chosen| chosen == name))
    }

    pub fn chooses_probe(&self, probe: Probe) -> bool {
        self.probes.as_ref().is_none_or(|chosen| chosen.contains(&probe))
    }

    pub fn policy(&self, container: &str) -> Policy {
        let [own, all] =
            [container, ""].map(|name| self.policies.get(name).cloned().unwrap_or_default());
        let stall_timeout = own.stall_timeout.or(all.stall_timeout);
        let progress =
            own.progress.or(all.progress).filter(|_| stall_timeout != Some(OrNever(None)));
        // A stall timeout for all containers is meant for those that show their progress.
        let is_for_others = own.stall_timeout.is_none()
            && progress.is_none()
            && self.policies.values().any(|policy| policy.progress.is_some());
        Policy {
            enforce_after: own.enforce_after.or(all.enforce_after),
            startup_deadline: own.startup_deadline.or(all.startup_deadline).and_then(|set| set.0),
            progress,
            progress_pattern: own.progress_pattern.or(all.progress_pattern),
            stall_timeout: stall_timeout.filter(|_| !is_for_others).and_then(|set| set.0),
        }
    }

    /// Whether this container's progress is one that was set for all of them.
    pub fn inherits_progress(&self, container: &str) -> bool {
        self.policy(container).progress.is_some()
            && self.policies.get(container).is_none_or(|own| own.progress.is_none())
    }

    pub fn check_names(&self, pod: &Value) -> Result<(), PlanError> {
        let exists = |name: &str| {
            items(pod.at("spec").at("containers")).any(|container| container.at("name") == name)
        };
        match self.policies.keys().find(|name| !name.is_empty() && !exists(name)) {
            Some(name) => Err(PlanError::new(
                "/metadata/annotations",
                format!("a limit is set for `{name}`, but no container has that name"),
            )),
            None => Ok(()),
        }
    }
}

impl RawPolicy {
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "enforce-after" => self.enforce_after = Some(duration::parse_or_never(value)?),
            "startup-deadline" => self.startup_deadline = Some(duration::parse_or_never(value)?),
            "stall-timeout" if value.trim() == "never" => self.stall_timeout = Some(OrNever(None)),
            "stall-timeout" => {
                self.stall_timeout = Some(OrNever(Some(duration::parse_positive(value)?)))
            }
            "progress" => self.progress = Some(progress_handler(value)?),
            "progress-pattern" => {
                self.progress_pattern = Some(Pattern::parse(value).map(|_| value.into())?)
            }
            _ if KEYS.contains(&key) => {
                return Err("only a limit can be set for one container".into());
            }
            _ => {
                return Err(format!(
                    "unknown setting; the nearest is `{}`",
                    text::nearest(key, &KEYS).unwrap_or_default()
                ));
            }
        }
        Ok(())
    }
}

impl Policy {
    pub fn has_limit(&self) -> bool {
        self.enforce_after.is_some()
            || self.startup_deadline.is_some()
            || self.stall_timeout.is_some()
    }
}

fn progress_handler(text: &str) -> Result<Value, String> {
    if let Some(path) = text.strip_prefix("file://").filter(|path| path.starts_with('/')) {
        return Ok(json!({"file": {"path": path}}));
    }
    let Target::Http(http) =
        check_url::parse(&text.replacen("://:", &format!("://{POD_HOST}:"), 1))?
    else {
        return Err("use http://:PORT/PATH or file:///PATH".into());
    };
    let (location, host) = (&http.location, http.location.address.host.as_str());
    // The sidecar must not become a way round Pod Security's ban on probing other hosts.
    if ![POD_HOST, "127.0.0.1", "::1", "localhost"].contains(&host) || !http.headers.is_empty() {
        return Err(
            "write http://:PORT/PATH, with no host or login, to ask the pod's own address".into()
        );
    }
    let mut get = json!({"path": location.target.as_str(), "port": location.address.port});
    let extras = [
        ("host", host, host != POD_HOST),
        ("scheme", "HTTPS", location.https),
        ("protocol", "HTTP2", http.h2c),
    ];
    if let Some(get) = get.as_object_mut() {
        get.extend(
            extras
                .into_iter()
                .filter(|extra| extra.2)
                .map(|(key, value, _)| (key.into(), value.into())),
        );
    }
    Ok(json!({"httpGet": get}))
}
