//! How one container of a live pod is probed and limited, with or without the sidecar. The controller
//! notes this with each restart, and `advise` compares that with how it is now.

use std::time::Duration;

use gate::{Holds, Limits};
use inject::{
    CONFIG_VARIABLE, Get, Timing, items, value_at,
    view::{self, Container, NAME, Quantity, Resources, probe_field},
    without_sidecar,
};
use model::{
    PerProbe, Probe,
    config::{ConfigFile, ContainerSpec, RawSettings, Settings},
};
use serde_json::{Value, json};

use super::{pod, time::UnixTime};

#[derive(Clone, Default)]
pub(crate) struct Setup {
    /// The probes that the kubelet sends.
    pub probes: PerProbe<Option<Timing>>,
    /// `None` unless the sidecar watches this container.
    pub gate: Option<GateSetup>,
    /// A hash of its probes and of its part of the sidecar's config. What was seen under other probes
    /// is no ground for advice on these.
    pub fingerprint: String,
    /// A hash of its image, command, arguments and variables. Unlike the label that names a pod's template,
    /// it is the same after `kubectl rollout restart`, and can be worked out for a workload with no pod.
    pub revision: String,
    pub resources: Resources,
    /// Its own limit or the pod's, whichever is lower.
    pub memory_limit: Option<Quantity>,
    /// The setting `detail`, where the pod has one of its own.
    pub detail: Option<String>,
    /// It has a postStart hook other than ours, or one that ours runs.
    pub has_own_hook: bool,
    pub is_init: bool,
    /// From SIGTERM to SIGKILL, when liveness kills it.
    pub grace: Duration,
    /// Those of its probes that it would have without the sidecar.
    pub own_probes: PerProbe<Value>,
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
        let untyped = container_in(object, name);
        let container: Container = view::of(untyped);
        let sidecar = Some(container_in(object, NAME)).filter(|it| name != NAME && !it.is_null());
        let sidecar = sidecar.map(view::of::<Container>);
        let flags = sidecar.as_ref().map(flags_of).unwrap_or_default();
        let spec = sidecar.and_then(|sidecar| spec_of(&sidecar, name, &flags));
        let probes = PerProbe::from_fn(|probe| untyped.at(probe_field(probe)));
        let ejected = spec.as_ref().and_then(|_| without_sidecar(object));
        let native = ejected.as_ref().map_or(untyped, |it| container_in(it, name));
        let of_pod: Resources = view::of(value_at(object, "/spec/resources"));
        let limits = [&container.resources, &of_pod].map(|it| it.limits.get("memory"));
        let annotation =
            value_at(object, "/metadata/annotations/readylatch~1detail").as_str().map(String::from);
        Self {
            probes: PerProbe::from_fn(|it| timing_of(probes[it])),
            own_probes: PerProbe::from_fn(|it| native.at(probe_field(it)).clone()),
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
            fingerprint: hash_of(json!([probes, spec])),
            revision: hash_of(json!(["image", "command", "args", "env"].map(|it| native.at(it)))),
            grace: Duration::from_secs(
                view::of::<view::Pod>(object).grace_seconds(container.liveness_probe.as_ref()),
            ),
            memory_limit: limits.into_iter().flatten().min(),
            detail: match spec {
                Some(_) => flags.get("detail").cloned().or(Some("auto".into())),
                None => annotation,
            },
            has_own_hook: view::of::<Container>(native)
                .lifecycle
                .post_start
                .is_some_and(|it| !it.runs_ours("poststart")),
            is_init: !items(value_at(object, "/spec/containers")).any(|it| it.at("name") == name),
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

    /// If our readiness probe follows liveness, the time by which it fails in a boot that needs the latch.
    pub(crate) fn unready_in_boot_by(&self, started_at: Option<UnixTime>) -> Option<UnixTime> {
        self.gate.filter(|gate| gate.readiness_follows_liveness)?;
        let [liveness, readiness] = [self.probes.liveness?, self.probes.readiness?];
        Some(started_at? + liveness.longest_budget() + readiness.longest_budget())
    }

    /// As [`Setup::boot_allowance`], but without the sidecar.
    pub(crate) fn own_allowance(&self) -> Option<Duration> {
        let PerProbe { startup, liveness, .. } = &self.own_probes;
        Some(timing_of(startup).or(timing_of(liveness))?.budget())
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

/// Null if the pod has no such container.
fn container_in<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let lists = ["/spec/containers", "/spec/initContainers"].map(|it| value_at(pod, it));
    lists.into_iter().flat_map(items).find(|it| it.at("name") == name).unwrap_or(&Value::Null)
}

pub(crate) fn timing_of(probe: &Value) -> Option<Timing> {
    Timing::read(probe, "").ok().filter(|_| !probe.is_null())
}

/// kubectl sorts the keys of an object, and the API server does not.
fn hash_of(mut value: Value) -> String {
    value.sort_all_objects();
    pod::hash(&value.to_string())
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
