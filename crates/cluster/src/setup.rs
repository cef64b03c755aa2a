//! How one container of a live pod is probed and limited, with or without the sidecar. The controller
//! notes this with each restart, and `advise` compares that with how it is now.

use std::time::Duration;

use gate::{Holds, Limits};
use inject::{
    CONFIG_VARIABLE, Get, Timing, items, value_at,
    view::{self, Container, NAME, Resources, probe_field},
};
use model::{
    PerProbe, Probe,
    config::{ConfigFile, ContainerSpec, RawSettings, Settings},
};
use serde_json::{Value, json};

use super::pod;

#[derive(Clone, Default)]
pub(crate) struct Setup {
    /// The probes that the kubelet sends.
    pub probes: PerProbe<Option<Timing>>,
    /// `None` unless the sidecar watches this container.
    pub gate: Option<GateSetup>,
    /// A hash of its probes and of its part of the sidecar's config. What was seen under other probes
    /// is no ground for advice on these.
    pub fingerprint: String,
    pub resources: Resources,
    /// The setting `detail`, where the pod has one of its own.
    pub detail: Option<String>,
    /// Our hook passes the sidecar its termination log, so a kill by the gate leaves our line there.
    pub has_our_hook: bool,
    pub has_on_kill: bool,
    pub is_init: bool,
    /// It declares ports, and this probe asks another.
    pub asks_undeclared_port: PerProbe<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct GateSetup {
    pub limits: Limits,
    pub holds: Holds,
    pub redirects_liveness: bool,
    /// The readiness probe is ours, and passes from the start.
    pub readiness_follows_liveness: bool,
    /// For this long after the boot, a failure of liveness does not count.
    pub startup_period: Duration,
}

impl Setup {
    pub(crate) fn read(object: &Value, name: &str) -> Self {
        let find = |list, name| items(value_at(object, list)).find(|it| it.at("name") == name);
        let container_named =
            |name| find("/spec/containers", name).or_else(|| find("/spec/initContainers", name));
        let untyped = container_named(name).unwrap_or(&Value::Null);
        let container: Container = view::of(untyped);
        let sidecar =
            if name == NAME { None } else { container_named(NAME).map(view::of::<Container>) };
        let flags = sidecar.as_ref().map(flags_of).unwrap_or_default();
        let spec = sidecar.and_then(|sidecar| spec_of(&sidecar, name, &flags));
        let probes = PerProbe::from_fn(|probe| untyped.at(probe_field(probe)));
        // kubectl sorts the keys of an object, and the API server does not.
        let mut checked = json!([probes, spec]);
        checked.sort_all_objects();
        let annotation =
            value_at(object, "/metadata/annotations/readylatch~1detail").as_str().map(String::from);
        Self {
            probes: PerProbe::from_fn(|it| {
                if probes[it].is_null() { None } else { Timing::read(probes[it], "").ok() }
            }),
            gate: spec.as_ref().map(|spec| GateSetup {
                limits: spec.limits(),
                holds: spec.holds(),
                redirects_liveness: !spec
                    .probes_not_redirected
                    .iter()
                    .flatten()
                    .any(|it| *it == Probe::Liveness),
                readiness_follows_liveness: spec.readiness_follows_liveness == Some(true),
                startup_period: spec.startup_period.unwrap_or_default().0,
            }),
            fingerprint: pod::hash(&checked.to_string()),
            detail: match spec {
                Some(_) => flags.get("detail").cloned().or(Some("auto".into())),
                None => annotation,
            },
            has_our_hook: container
                .lifecycle
                .post_start
                .as_ref()
                .is_some_and(|it| it.runs_ours("poststart")),
            has_on_kill: container
                .lifecycle
                .pre_stop
                .as_ref()
                .is_some_and(|it| it.runs_ours("prestop")),
            is_init: find("/spec/containers", name).is_none(),
            asks_undeclared_port: PerProbe::from_fn(|probe| {
                spec.is_none() && asks_undeclared_port(&container, probe)
            }),
            resources: container.resources,
        }
    }

    /// The gate, if it is what decides about liveness.
    pub(crate) fn liveness_gate(&self) -> Option<GateSetup> {
        self.gate.filter(|gate| gate.redirects_liveness && self.probes.liveness.is_some())
    }

    /// The probe whose first pass shows that the boot is over. With no such probe, a container is Ready
    /// as soon as it runs.
    pub(crate) fn boot_probe(&self) -> Option<(Probe, Timing)> {
        let is_ours = self.gate.is_some_and(|gate| gate.readiness_follows_liveness);
        match (self.probes.startup, self.probes.readiness) {
            (Some(startup), _) => Some((Probe::Startup, startup)),
            (None, Some(readiness)) if !is_ours => Some((Probe::Readiness, readiness)),
            _ => None,
        }
    }

    /// How long after its start a container can be Ready although liveness would fail.
    pub(crate) fn time_until_liveness_shows(&self) -> Option<Duration> {
        let liveness = self.probes.liveness?;
        // Until liveness has passed once, only the readiness probe that follows it shows its failures.
        Some(match self.boot_probe() {
            None => liveness.longest_budget(),
            Some(_) => Duration::from_secs(liveness.delay),
        })
    }

    /// How long a boot may take before a probe kills it. `None` if none would.
    pub(crate) fn boot_allowance(&self) -> Option<Duration> {
        if let Some(startup) = self.probes.startup {
            return Some(startup.budget());
        }
        let liveness = self.probes.liveness?;
        let Some(GateSetup { limits, .. }) = self.liveness_gate() else {
            return Some(liveness.budget());
        };
        let first_limit =
            [limits.enforce_after, limits.startup_deadline].into_iter().flatten().min()?;
        Some(Timing { delay: liveness.delay.max(first_limit.as_secs()), ..liveness }.budget())
    }
}

/// The sidecar's flags that have a value, by name, whether they are arguments or variables.
fn flags_of(sidecar: &Container) -> RawSettings {
    let variables = sidecar.env.iter().filter_map(|variable| {
        let name = variable.name.strip_prefix("READYLATCH_")?;
        Some((name.to_lowercase().replace('_', "-"), variable.value.clone()))
    });
    let words = Vec::from_iter(sidecar.args.iter().filter_map(Value::as_str));
    let arguments = words.iter().enumerate().filter_map(|(index, word)| {
        let flag = word.strip_prefix("--")?;
        let next = words.get(index + 1).filter(|next| !next.starts_with("--")).unwrap_or(&"true");
        let (name, value) = flag.split_once('=').unwrap_or((flag, next));
        Some((name.into(), value.into()))
    });
    variables.chain(arguments).collect()
}

/// `None` if the sidecar's config does not name this container. One that was written by hand may have
/// only flags.
fn spec_of(sidecar: &Container, name: &str, flags: &RawSettings) -> Option<ContainerSpec> {
    let mut spec = match sidecar.variable(CONFIG_VARIABLE) {
        Some(text) => {
            let mut file: ConfigFile = serde_saphyr::from_str(text).ok()?;
            file.containers.swap_remove(name)?.value
        }
        None => ContainerSpec::default(),
    };
    spec.fill(|name| flags.get(name)).ok().map(|()| spec)
}

fn asks_undeclared_port(container: &Container, probe: Probe) -> bool {
    let actions = container.probe(probe).into_iter().flat_map(|it| it.network_actions());
    let mut ports = actions.filter_map(|it| it.port.as_u64());
    let is_declared = |port| container.ports.iter().any(|it| it.container_port == Some(port));
    !container.ports.is_empty() && ports.any(|port| !is_declared(port))
}
