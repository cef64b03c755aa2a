//! The config file, YAML or JSON.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use serde_saphyr::{Error, Location, Spanned};

use super::{
    check::RetryPolicy,
    check_spec::CheckSpec,
    container::{self, Container, NamedCheck},
    input,
};
use crate::{
    api::{
        duration,
        probe::{PerProbe, Probe},
        text,
    },
    gate::{Limits, StartupProbe},
};

pub const MAX_BYTES: u64 = input::MIB;
/// Far more than any real config has, and few enough to expand at once within our memory limit.
const MAX_NODES: usize = 50_000;

const SHAPE: &str = "a config is plain YAML or JSON with `version: 1` and `containers`";

/// What the flags say, for whatever the file leaves out.
pub struct Defaults {
    pub app_host: String,
    pub retry_policy: RetryPolicy,
    pub limits: Limits,
}

/// The containers that one readylatch sidecar watches.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "readylatch config"))]
#[serde(deny_unknown_fields)]
pub struct ConfigFile {
    /// The format's version.
    #[cfg_attr(test, schemars(with = "u32", extend("const" = 1)))]
    version: Spanned<u32>,
    /// One gate for each container, by its name.
    #[cfg_attr(test, schemars(with = "BTreeMap<String, ContainerSpec>"))]
    containers: BTreeMap<String, Spanned<ContainerSpec>>,
}

type RawChecks = Option<Vec<Spanned<CheckSpec>>>;

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Container"))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ContainerSpec {
    /// Checks that set the latch. Default: the readiness checks.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    startup: RawChecks,
    /// Default: the liveness checks.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    readiness: RawChecks,
    /// Default: a TCP connect to the first readiness check's port.
    #[cfg_attr(test, schemars(with = "Option<Vec<CheckSpec>>"))]
    liveness: RawChecks,
    /// Readiness is the app's own command, reported by `readylatch probe ready`.
    #[serde(default)]
    exec_readiness: bool,
    /// Startup is the app's own command, so only `readylatch probe startup` can pass it.
    #[serde(default)]
    exec_startup: bool,
    /// No startup check counts before this: the initialDelaySeconds of a startupProbe, such as 25s.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    startup_delay: Option<Spanned<String>>,
    /// For this long after the latch is set, liveness does not fail unless it has passed once: the
    /// periodSeconds of a startupProbe, such as 10s.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    startup_period: Option<Spanned<String>>,
    /// Run the liveness checks after this long even if the app was never ready: 30m, or never.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    enforce_after: Option<Spanned<String>>,
    /// Fail liveness if the app has not been ready after this long: 1h, or never.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    startup_deadline: Option<Spanned<String>>,
    /// Something whose output changes while the boot makes progress.
    #[cfg_attr(test, schemars(with = "Option<CheckSpec>"))]
    progress: Option<Spanned<CheckSpec>>,
    /// Fail liveness if a boot shows no progress for this long.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    stall_timeout: Option<Spanned<String>>,
}

pub fn parse(text: &str, defaults: &Defaults) -> Result<Vec<Container>, String> {
    if text.len() as u64 > MAX_BYTES {
        return Err(input::too_large(MAX_BYTES));
    }
    let options = serde_saphyr::options! {
        // A snippet of the file might show a header's value.
        with_snippet: false,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_total_scalar_bytes: 2 * MAX_BYTES as usize,
            enforce_alias_anchor_ratio: false,
        },
    };
    let file: ConfigFile = serde_saphyr::from_str_with_options(text, options).map_err(explain)?;
    if file.version.value != 1 {
        return Err(at(file.version.referenced, "this release reads `version: 1` only"));
    }
    if file.containers.is_empty() {
        return Err("`containers` is empty; name at least one".into());
    }
    file.containers.into_iter().map(|(name, raw)| validate(&name, raw, defaults)).collect()
}

fn validate(
    name: &str,
    raw: Spanned<ContainerSpec>,
    defaults: &Defaults,
) -> Result<Container, String> {
    let Spanned { value: raw, referenced: place, .. } = raw;
    let limit = |text: &str| duration::parse_or_never(text).map(|limit| limit.0);
    let stall = |text: &str| duration::parse_positive(text).map(Some);
    let inherited_stall = defaults.limits.stall_timeout.filter(|_| raw.progress.is_some());
    let container = Container {
        name: container::parse_name(name).map_err(|error| at(place, &error))?,
        checks: PerProbe {
            startup: checks(Probe::Startup, raw.startup, defaults)?,
            readiness: checks(Probe::Readiness, raw.readiness, defaults)?,
            liveness: checks(Probe::Liveness, raw.liveness, defaults)?,
        },
        exec_readiness: raw.exec_readiness,
        startup_probe: StartupProbe {
            delay: setting(raw.startup_delay, duration::parse, Duration::ZERO)?,
            period: setting(raw.startup_period, duration::parse, Duration::ZERO)?,
            is_command: raw.exec_startup,
        },
        limits: Limits {
            enforce_after: setting(raw.enforce_after, limit, defaults.limits.enforce_after)?,
            startup_deadline: setting(
                raw.startup_deadline,
                limit,
                defaults.limits.startup_deadline,
            )?,
            stall_timeout: setting(raw.stall_timeout, stall, inherited_stall)?,
        },
        progress: (raw.progress)
            .map(|raw| {
                raw.value.into_progress(defaults).map_err(|error| at(raw.referenced, &error))
            })
            .transpose()?,
    };
    container.validate().map_err(|error| at(place, error))?;
    Ok(container)
}

fn setting<T>(
    raw: Option<Spanned<String>>,
    parse: impl Fn(&str) -> Result<T, String>,
    default: T,
) -> Result<T, String> {
    raw.map_or(Ok(default), |raw| parse(&raw.value).map_err(|error| at(raw.referenced, &error)))
}

fn checks(probe: Probe, raw: RawChecks, defaults: &Defaults) -> Result<Vec<NamedCheck>, String> {
    let mut checks: Vec<NamedCheck> = Vec::new();
    for Spanned { value: mut raw, referenced: place, .. } in raw.into_iter().flatten() {
        let given_name = raw.name.take().map(|name| text::one_line(&name, 63));
        let check = raw.into_check(defaults).map_err(|error| at(place, &error))?;
        let mut named = NamedCheck::nth(probe, checks.len(), check.target, check.retry_policy);
        named.name = given_name.unwrap_or(named.name);
        if checks.iter().any(|earlier| earlier.name == named.name) {
            return Err(at(place, &format!("two checks are named `{}`; rename one", named.name)));
        }
        checks.push(named);
    }
    Ok(checks)
}

fn at(place: Location, problem: &str) -> String {
    format!("line {}, column {}: {problem}", place.line(), place.column())
}

fn explain(error: Error) -> String {
    match error {
        Error::SerdeUnknownField { field, expected, location } => {
            let is_timing = field.ends_with("Seconds") || field.ends_with("Threshold");
            let note =
                if is_timing { " (timing and thresholds stay on the kubelet's probe)" } else { "" };
            let expected: Vec<_> = expected.into_iter().filter(|key| *key != "exec").collect();
            let nearest = text::nearest(&field, &expected).unwrap_or_default();
            let field = text::one_line(&field, 40);
            at(
                location,
                &format!("unknown key `{field}`{note}; the nearest valid key is `{nearest}`"),
            )
        }
        Error::AliasError { error, .. } => explain(*error),
        Error::Budget { .. } => format!(
            "too large or too deep once aliases are expanded (the limit is {MAX_NODES} values)"
        ),
        error => {
            let said = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            match error.location() {
                Some(place) if place.line() == 1 => format!("{said}; {SHAPE}"),
                _ => said,
            }
        }
    }
}
