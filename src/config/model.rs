//! The config as it is written, by a person or by `inject`, and its way to a [`Container`].
//!
//! To add a setting of a container, give [`ContainerSpec`] a field, add a row to its `SETTINGS`,
//! and pass the value on in [`ContainerSpec::resolve`]. The row makes it a flag of `serve`, a flag
//! of `inject` and an annotation. What is left is to act on it, which is usually done in `gate/`.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_saphyr::{Location, Spanned};

use super::{
    check::Pattern,
    check_spec::{CheckDefaults, CheckSpec, DurationSpec},
    check_url,
    container::{self, Container, NamedCheck},
    error::ConfigError,
};
use crate::{
    api::{
        duration::{DurationError, Limit},
        probe::{PerProbe, Probe},
        text,
    },
    gate::{Limits, StartupProbe},
};

/// The containers that one readylatch sidecar watches.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "readylatch config"))]
#[serde(deny_unknown_fields)]
pub struct ConfigFile {
    /// The format's version.
    #[cfg_attr(test, schemars(with = "u32", extend("const" = 1)))]
    pub version: Spanned<u32>,
    /// One gate for each container, by its name.
    #[cfg_attr(test, schemars(with = "BTreeMap<String, ContainerSpec>"))]
    pub containers: IndexMap<String, Spanned<ContainerSpec>>,
}

pub type CheckSpecs = Option<Vec<Spanned<CheckSpec>>>;

// inject writes the fields in this order, so to change it would roll out every workload again.
#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Container"))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ContainerSpec {
    /// Checks that set the latch. Default: the readiness checks.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    pub startup: CheckSpecs,
    /// Startup is the app's own command, so only `readylatch probe startup` can pass it.
    pub exec_startup: Option<bool>,
    /// Default: the liveness checks.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    pub readiness: CheckSpecs,
    /// Readiness is the app's own command, reported by `readylatch probe ready`.
    pub exec_readiness: Option<bool>,
    /// Default: a TCP connect to the first readiness check's port.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    pub liveness: CheckSpecs,
    /// No startup check counts before this: the initialDelaySeconds of a startupProbe, such as 25s.
    pub startup_delay: Option<DurationSpec>,
    /// For this long after the latch is set, liveness does not fail unless it has passed once: the
    /// periodSeconds of a startupProbe, such as 10s.
    pub startup_period: Option<DurationSpec>,
    /// Fail liveness if the app has not been ready after this long: 1h, or never.
    pub startup_deadline: Option<Limit>,
    /// Something whose output changes while the boot makes progress.
    #[cfg_attr(test, schemars(with = "Option<CheckSpec>"))]
    pub progress: Option<Spanned<CheckSpec>>,
    /// Fail liveness if a boot shows no progress for this long: 5m, or never.
    pub stall_timeout: Option<Limit>,
    /// Run the liveness checks after this long even if the app was never ready: 30m, or never.
    pub enforce_after: Option<Limit>,
}

/// Settings as text, by name.
pub type RawSettings = BTreeMap<String, String>;

/// A value that can be given as the flag `--NAME`, and to inject as the annotation
/// `readylatch/NAME`.
pub struct Setting<T> {
    pub name: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    /// Reads the text, and stores the value unless `T` has one of its own.
    pub fill: fn(&mut T, &str) -> Result<(), ConfigError>,
}

pub trait Settings: Sized + 'static {
    const SETTINGS: &[Setting<Self>];

    /// Fills each gap for which `lookup` has a text.
    fn fill<'a>(&mut self, lookup: impl Fn(&str) -> Option<&'a String>) -> Result<(), ConfigError> {
        Self::SETTINGS.iter().try_for_each(|Setting { name, fill, .. }| {
            lookup(name).map_or(Ok(()), |text| fill(self, text).map_err(|e| e.under(name)))
        })
    }
}

pub fn set<T>(field: &mut Option<T>, value: T) -> Result<(), ConfigError> {
    field.get_or_insert(value);
    Ok(())
}

impl Settings for ContainerSpec {
    const SETTINGS: &[Setting<Self>] = &[
        Setting {
            name: "enforce-after",
            value_name: "D",
            help: "Run the liveness checks after this long, even if the app has never been ready \
                   [default: never; inject writes 30m unless it is given a limit]",
            fill: |spec, text| set(&mut spec.enforce_after, text.to_owned().try_into()?),
        },
        Setting {
            name: "startup-deadline",
            value_name: "D",
            help: "Fail liveness if the app has not been ready after this long [default: never]",
            fill: |spec, text| set(&mut spec.startup_deadline, text.to_owned().try_into()?),
        },
        Setting {
            name: "progress",
            value_name: "CHECK",
            help: "Watch an answer or a file that changes while the boot makes progress, such as \
                   http://:8080/progress or file:///data/boot.log",
            fill: |spec, text| set(&mut spec.progress, unplaced(check_url::parse_progress(text)?)),
        },
        Setting {
            name: "progress-pattern",
            value_name: "REGEX",
            help: "Count only the last match of this regular expression as progress",
            fill: |spec, text| {
                let pattern = Pattern::try_from(text.to_owned())?;
                spec.progress.as_mut().map_or(Ok(()), |it| set(&mut it.value.pattern, pattern))
            },
        },
        Setting {
            name: "stall-timeout",
            value_name: "D",
            help: "Fail liveness if the boot shows no progress for this long",
            fill: |spec, text| set(&mut spec.stall_timeout, positive(text.to_owned().try_into()?)?),
        },
    ];
}

fn positive(limit: Limit) -> Result<Limit, ConfigError> {
    let is_zero = limit.duration().is_some_and(|duration| duration.as_millis() == 0);
    if is_zero { Err(DurationError::Zero.into()) } else { Ok(limit) }
}

/// For a value that does not come from a file.
pub fn unplaced<T>(value: T) -> Spanned<T> {
    Spanned::new(value, Location::UNKNOWN, Location::UNKNOWN)
}

/// What the flags of `serve` say, for whatever the file leaves out.
#[derive(Default)]
pub struct Defaults {
    pub check: CheckDefaults,
    pub settings: RawSettings,
}

impl ConfigFile {
    pub fn resolve(self, defaults: &Defaults) -> Result<Vec<Container>, ConfigError> {
        if self.version.value != 1 {
            return Err(ConfigError::UnknownVersion.at(self.version.referenced));
        }
        if self.containers.is_empty() {
            return Err(ConfigError::NoContainers);
        }
        let by_name = BTreeMap::from_iter(self.containers).into_iter();
        let containers = by_name.map(|(name, Spanned { value: mut spec, referenced, .. })| {
            // The flags' stall timeout is meant for the containers that show their progress.
            if spec.progress.is_none() {
                spec.stall_timeout.get_or_insert(Limit::Never);
            }
            spec.fill(|name| defaults.settings.get(name))?;
            spec.resolve(&name, &defaults.check).map_err(|error| match error {
                ConfigError::At { .. } => error,
                _ => error.at(referenced),
            })
        });
        containers.collect()
    }
}

impl ContainerSpec {
    pub fn limits(&self) -> Limits {
        Limits {
            enforce_after: self.enforce_after.and_then(Limit::duration),
            startup_deadline: self.startup_deadline.and_then(Limit::duration),
            stall_timeout: self.stall_timeout.and_then(Limit::duration),
        }
    }

    pub fn resolve(self, name: &str, defaults: &CheckDefaults) -> Result<Container, ConfigError> {
        let limits = self.limits();
        let stall_timeout = self.stall_timeout.map(positive).transpose();
        let progress = self.progress.map(|Spanned { value, referenced, .. }| {
            value.resolve_progress(defaults).map_err(|error| error.at(referenced))
        });
        let progress =
            match (progress.transpose()?, stall_timeout.map_err(|e| e.under("stallTimeout"))?) {
                (None, None) | (_, Some(Limit::Never)) => None,
                (Some(_), None) => return Err(ConfigError::NoStallTimeout),
                (None, Some(_)) => return Err(ConfigError::NoProgress),
                (progress, Some(_)) => progress,
            };
        Ok(Container {
            name: container::parse_name(name)?,
            checks: PerProbe {
                startup: resolve_checks(Probe::Startup, self.startup, defaults)?,
                readiness: resolve_checks(Probe::Readiness, self.readiness, defaults)?,
                liveness: resolve_checks(Probe::Liveness, self.liveness, defaults)?,
            },
            exec_readiness: self.exec_readiness.unwrap_or_default(),
            startup_probe: StartupProbe {
                delay: self.startup_delay.unwrap_or_default().0,
                period: self.startup_period.unwrap_or_default().0,
                is_command: self.exec_startup.unwrap_or_default(),
            },
            limits,
            progress,
        })
    }
}

/// Checks with no name of their own are named `ready`, `ready-2` and so on.
fn resolve_checks(
    probe: Probe,
    specs: CheckSpecs,
    defaults: &CheckDefaults,
) -> Result<Vec<NamedCheck>, ConfigError> {
    let mut checks: Vec<NamedCheck> = Vec::new();
    for Spanned { value: spec, referenced: place, .. } in specs.into_iter().flatten() {
        let name = match &spec.name {
            Some(name) => text::one_line(name, 63),
            None if checks.is_empty() => probe.word().into(),
            None => format!("{}-{}", probe.word(), checks.len() + 1),
        };
        if checks.iter().any(|earlier| earlier.name == name) {
            return Err(ConfigError::DuplicateCheck(name).at(place));
        }
        checks.push(NamedCheck { name, check: spec.resolve(defaults).map_err(|e| e.at(place))? });
    }
    Ok(checks)
}
