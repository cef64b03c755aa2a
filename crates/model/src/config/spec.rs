//! The config as it is written, by a person or by `inject`, and its way to a [`Container`].
//!
//! To add a setting of a container, give [`ContainerSpec`] a field, add a row to its `SETTINGS`,
//! and pass the value on in [`ContainerSpec::resolve`]. The row makes it a flag of `serve`, a flag
//! of `inject` and an annotation. What is left is to act on it, which is usually done in the gate.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    str::FromStr,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use gate::{Holds, LatchOn, Limits, StartupProbe};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_saphyr::{Location, Spanned};

use super::{
    check::Pattern,
    check_spec::{CheckDefaults, CheckSpec, DurationSpec, ProgressSpec},
    check_url,
    container::{self, Container, NamedCheck},
    error::ConfigError,
    setting::{RawSettings, Setting, Settings, Takes, set},
};
use crate::{
    PerProbe, Probe,
    duration::{DurationError, Limit},
    text,
};

pub const DEFAULT_ENFORCE_AFTER: Duration = Duration::from_secs(30 * 60);
const DEFAULT_MAX_HOLD: Limit = Limit::After(Duration::from_secs(600));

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
    /// Something whose output changes while the boot makes progress, or `activity`.
    #[cfg_attr(test, schemars(with = "Option<ProgressSpec>"))]
    pub progress: Option<Spanned<ProgressSpec>>,
    /// Fail liveness if a boot shows no progress for this long: 5m, or never.
    pub stall_timeout: Option<Limit>,
    /// Run the liveness checks after this long even if the app was never ready: 30m, or never.
    pub enforce_after: Option<Limit>,
    /// Checks that are made after liveness has failed. If one fails too, liveness is held.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    pub depends_on: CheckSpecs,
    /// Hold a failing liveness while the app is busy, while it shows progress, or while its peers fail too.
    pub hold_when: Option<Conditions>,
    /// How long failures in a row can be held: 10m, which is the default, or never.
    pub max_hold: Option<Limit>,
    /// Never fail liveness, but count each time that it would have failed, and log why.
    pub observe: Option<bool>,
    /// Whose first pass sets the latch, if there are no startup checks. Default: ready.
    #[cfg_attr(test, schemars(with = "Option<String>", extend("enum" = ["ready", "live", null])))]
    pub latch_on: Option<LatchOn>,
    /// Run the liveness checks once a boot has been idle for this long: 2m, or never.
    pub enforce_if_idle: Option<Limit>,
    /// The app has no readiness probe of its own. Readiness then passes from the start, and fails
    /// while the liveness checks have failed livenessFailureThreshold times in a row.
    pub readiness_follows_liveness: Option<bool>,
    /// The failureThreshold of the liveness probe. Without it, no restart is blamed on that probe.
    pub liveness_failure_threshold: Option<NonZeroU32>,
    /// The postStart hook leaves a resident, which has our port served while the sidecar is down.
    /// Default: true.
    pub standby: Option<bool>,
    /// The failureThreshold of the startup probe. Without it, no restart is blamed on that probe.
    pub startup_failure_threshold: Option<NonZeroU32>,
    /// The probes that the container lacks, or that do not ask the sidecar: liveness, readiness or
    /// both. A pause or a drain that would have no effect is then refused.
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    pub probes_not_redirected: Option<Vec<Probe>>,
}

impl Settings for ContainerSpec {
    const SETTINGS: &[Setting<Self>] = &[
        Setting {
            name: "enforce-after",
            takes: Takes::One("D"),
            help: "Run the liveness checks after this long, even if the app has never been ready \
                   [default: 30m if no other limit is set]",
            fill: |spec, text| set(&mut spec.enforce_after, text.to_owned().try_into()?),
        },
        Setting {
            name: "enforce-if-idle",
            takes: Takes::One("D"),
            help: "Run the liveness checks once a boot has been idle for this long, except in the \
                   boot after such a restart [default: never]",
            fill: |spec, text| {
                set(&mut spec.enforce_if_idle, positive(text.to_owned().try_into()?)?)
            },
        },
        Setting {
            name: "startup-deadline",
            takes: Takes::One("D"),
            help: "Fail liveness if the app has not been ready after this long [default: never]",
            fill: |spec, text| set(&mut spec.startup_deadline, text.to_owned().try_into()?),
        },
        Setting {
            name: "progress",
            takes: Takes::One("CHECK"),
            help: "Watch an answer or a file that changes while the boot makes progress, such as \
                   http://:8080/progress or file:///data/boot.log. With `activity`, watch the \
                   app's CPU time and disk I/O",
            fill: |spec, text| set(&mut spec.progress, unplaced(text.parse()?)),
        },
        Setting {
            name: "progress-pattern",
            takes: Takes::One("REGEX"),
            help: "Count only the last match of this regular expression as progress",
            fill: |spec, text| {
                let pattern = Pattern::try_from(text.to_owned())?;
                match spec.progress.as_mut().map(|progress| &mut progress.value) {
                    Some(ProgressSpec::Check(check)) => set(&mut check.pattern, pattern),
                    _ => Ok(()),
                }
            },
        },
        Setting {
            name: "stall-timeout",
            takes: Takes::One("D"),
            help: "Fail liveness if the boot shows no progress for this long",
            fill: |spec, text| set(&mut spec.stall_timeout, positive(text.to_owned().try_into()?)?),
        },
        Setting {
            name: "latch-on",
            takes: Takes::One("PROBE"),
            help: "Whose first pass ends the boot, if there is no startup check: ready, or live \
                   for a passive replica that may never be ready [default: ready]",
            fill: |spec, text| match Probe::from_word(text.trim()) {
                Ok(Probe::Readiness) => set(&mut spec.latch_on, LatchOn::Ready),
                Ok(Probe::Liveness) => set(&mut spec.latch_on, LatchOn::Live),
                _ => Err(ConfigError::Expected("ready or live")),
            },
        },
        Setting {
            name: "depends-on",
            takes: Takes::Many("CHECK"),
            help: "Do not fail liveness while this check fails too, such as tcp://db:5432. You \
                   can give several",
            fill: |spec, text| {
                let urls = if text == "none" { Vec::new() } else { check_url::split_list(text) };
                let checks = urls.into_iter().map(|url| check_url::parse(url).map(unplaced));
                set(&mut spec.depends_on, checks.collect::<Result<_, _>>()?)
            },
        },
        Setting {
            name: "hold-when",
            takes: Takes::Many("WHEN"),
            help: "With busy, do not fail liveness for a timeout while the app uses its CPU. With \
                   progress, do not fail it while --progress changes. With peers, do not fail it while \
                   half of the replicas fail, until a restart of one has helped. Separate several by commas",
            fill: |spec, text| set(&mut spec.hold_when, text.parse()?),
        },
        Setting {
            name: "max-hold",
            takes: Takes::One("D"),
            help: "End those holds once liveness has failed for this long [default: 10m]",
            fill: |spec, text| set(&mut spec.max_hold, text.to_owned().try_into()?),
        },
        Setting {
            name: "observe",
            takes: Takes::Nothing,
            help: "Never fail liveness, but count each time that it would have failed, and log why",
            fill: |spec, text| set(&mut spec.observe, boolean(text)?),
        },
        Setting {
            name: "standby",
            takes: Takes::One("BOOL"),
            help: "With false, the postStart hook leaves no resident to have the sidecar's port \
                   served while the sidecar is down [default: true]",
            fill: |spec, text| set(&mut spec.standby, boolean(text)?),
        },
    ];
}

fn boolean(text: &str) -> Result<bool, ConfigError> {
    text.parse().or(Err(ConfigError::Expected("\"true\" or \"false\"")))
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
            let own = spec.clone();
            spec.fill(|name| defaults.settings.get(name))?;
            spec.drop_inherited_use_of_progress(&own);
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
        let default = self.enforce_after.is_none().then_some(DEFAULT_ENFORCE_AFTER);
        let [startup_deadline, stall_timeout] =
            [self.startup_deadline, self.stall_timeout].map(|it| it.and_then(Limit::duration));
        Limits {
            enforce_after: match self.has_limit() {
                true => self.enforce_after.and_then(Limit::duration),
                false => default,
            },
            enforce_if_idle: self.enforce_if_idle.and_then(Limit::duration),
            startup_deadline,
            stall_timeout,
            enforce_if_blind: if startup_deadline.is_none() {
                stall_timeout.and(default)
            } else {
                None
            },
        }
    }

    /// Whether anything takes the place of the default limit. `enforce-after: never` does, being a choice.
    pub fn has_limit(&self) -> bool {
        let is_set = |limit: Option<Limit>| limit.and_then(Limit::duration).is_some();
        self.enforce_after.is_some() || is_set(self.startup_deadline) || is_set(self.stall_timeout)
    }

    /// A stall timeout or a hold on progress that was given for all containers is meant for those
    /// that show their progress. `own` is what was given for this one alone.
    pub fn drop_inherited_use_of_progress(&mut self, own: &Self) {
        if self.progress.is_none() {
            self.stall_timeout = own.stall_timeout;
        }
        if (self.progress.is_none() || self.stall_timeout == Some(Limit::Never))
            && own.hold_when.is_none()
            && let Some(Conditions(conditions)) = &mut self.hold_when
        {
            conditions.remove(&Condition::Progress);
        }
    }

    /// Every check, whatever it is for.
    pub fn checks(&self) -> impl Iterator<Item = &CheckSpec> {
        let lists = [&self.startup, &self.readiness, &self.liveness, &self.depends_on];
        let listed = lists.into_iter().flatten().flatten().map(|check| &check.value);
        listed.chain(self.progress.iter().filter_map(|progress| progress.value.check()))
    }

    pub fn holds(&self) -> Holds {
        let has = |wanted| self.hold_when.as_ref().is_some_and(|given| given.0.contains(&wanted));
        Holds {
            dependency: self.depends_on.as_ref().is_some_and(|checks| !checks.is_empty()),
            progress: has(Condition::Progress),
            busy: has(Condition::Busy),
            peers: has(Condition::Peers),
            max: self.max_hold.unwrap_or(DEFAULT_MAX_HOLD).duration(),
            observe: self.observe.unwrap_or_default(),
        }
    }

    pub fn resolve(self, name: &str, defaults: &CheckDefaults) -> Result<Container, ConfigError> {
        let (limits, holds, spec) = (self.limits(), self.holds(), SavedSpec::of(&self, defaults));
        let has_startup = self.exec_startup == Some(true)
            || self.startup.as_ref().is_some_and(|checks| !checks.is_empty());
        let stall_timeout = self.stall_timeout.map(positive).transpose();
        let progress = self.progress.map(|Spanned { value, referenced, .. }| {
            value.resolve(defaults).map_err(|error| error.at(referenced))
        });
        let progress =
            match (progress.transpose()?, stall_timeout.map_err(|e| e.under("stallTimeout"))?) {
                (None, None) | (_, Some(Limit::Never)) => None,
                (Some(_), None) => return Err(ConfigError::NoStallTimeout),
                (None, Some(_)) => return Err(ConfigError::NoProgress),
                (progress, Some(_)) => progress,
            };
        if holds.progress && progress.is_none() {
            return Err(ConfigError::NoProgressToHoldOn);
        }
        self.enforce_if_idle.map(positive).transpose().map_err(|e| e.under("enforceIfIdle"))?;
        let readiness_follows_liveness = self.readiness_follows_liveness.unwrap_or_default();
        let has_readiness = self.exec_readiness == Some(true)
            || self.readiness.as_ref().is_some_and(|checks| !checks.is_empty());
        if readiness_follows_liveness && has_readiness {
            return Err(ConfigError::TwoKindsOfReadiness);
        }
        Ok(Container {
            name: container::parse_name(name)?,
            checks: PerProbe {
                startup: resolve_checks(Probe::Startup.word(), self.startup, defaults)?,
                readiness: resolve_checks(Probe::Readiness.word(), self.readiness, defaults)?,
                liveness: resolve_checks(Probe::Liveness.word(), self.liveness, defaults)?,
            },
            exec_readiness: self.exec_readiness.unwrap_or_default(),
            readiness_follows_liveness,
            liveness_failure_threshold: self.liveness_failure_threshold.map(NonZeroU32::get),
            startup_failure_threshold: self.startup_failure_threshold.map(NonZeroU32::get),
            probes_not_redirected: self.probes_not_redirected.unwrap_or_default(),
            standby: self.standby.unwrap_or(true),
            startup_probe: StartupProbe {
                delay: self.startup_delay.unwrap_or_default().0,
                period: self.startup_period.unwrap_or_default().0,
                is_command: self.exec_startup.unwrap_or_default(),
            },
            limits,
            progress,
            dependencies: resolve_checks("dependency", self.depends_on, defaults)?,
            holds,
            latch_on: if has_startup { LatchOn::Ready } else { self.latch_on.unwrap_or_default() },
            spec,
        })
    }
}

/// A container's spec with its defaults. It may hold a password, so it is in base64, as in a Kubernetes Secret.
/// That protects nothing, but whoever prints the state folder to look at something else does not show it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SavedSpec(String);

impl SavedSpec {
    fn of(spec: &ContainerSpec, defaults: &CheckDefaults) -> Self {
        Self(BASE64_STANDARD.encode(serde_json::to_vec(&(spec, defaults)).unwrap_or_default()))
    }

    /// `None` if it has been damaged.
    pub fn resolve(&self, name: &str) -> Option<Container> {
        let json = BASE64_STANDARD.decode(&self.0).ok()?;
        let (spec, defaults): (ContainerSpec, _) = serde_json::from_slice(&json).ok()?;
        spec.resolve(name, &defaults).ok()
    }
}

/// Checks with no name of their own are named after their `kind`: `ready`, `ready-2` and so on.
fn resolve_checks(
    kind: &str,
    specs: CheckSpecs,
    defaults: &CheckDefaults,
) -> Result<Vec<NamedCheck>, ConfigError> {
    let mut checks: Vec<NamedCheck> = Vec::new();
    for Spanned { value: spec, referenced: place, .. } in specs.into_iter().flatten() {
        let name = match &spec.name {
            Some(name) => text::one_line(name, 63),
            None if checks.is_empty() => kind.into(),
            None => format!("{kind}-{}", checks.len() + 1),
        };
        if checks.iter().any(|earlier| earlier.name == name) {
            return Err(ConfigError::DuplicateCheck(name).at(place));
        }
        checks.push(NamedCheck { name, check: spec.resolve(defaults).map_err(|e| e.at(place))? });
    }
    Ok(checks)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Condition {
    Busy,
    Progress,
    Peers,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "Words", inline))]
#[serde(try_from = "Words")]
pub struct Conditions(pub BTreeSet<Condition>);

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[serde(untagged, expecting = "expected busy, progress, peers, or a list of them")]
enum Words {
    Joined(String),
    Listed(Vec<String>),
}

impl FromStr for Conditions {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        if text == "none" {
            return Ok(Self([].into()));
        }
        let conditions = text.split(',').map(str::trim).map(str::parse).collect::<Result<_, _>>();
        conditions.map(Self).or(Err(ConfigError::Expected(
            "busy, progress or peers, or several with commas, or none",
        )))
    }
}

impl TryFrom<Words> for Conditions {
    type Error = ConfigError;

    fn try_from(words: Words) -> Result<Self, ConfigError> {
        match words {
            Words::Joined(text) => text.parse(),
            Words::Listed(words) if words.is_empty() => Ok(Self(BTreeSet::new())),
            Words::Listed(words) => words.join(",").parse(),
        }
    }
}
