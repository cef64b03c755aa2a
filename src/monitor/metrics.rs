//! Prometheus metrics, whose names all get the prefix `readylatch_`.
//!
//! Every label comes from the config or from an enum, never from a caller.

use gate::{Gate, Override};
use model::{Cause, HoldStatus, MonotonicMs, Probe, RefusalReason, VERSION, Vitals};
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, Result,
    TextEncoder,
};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use super::answer::Answer;
use crate::check::CheckResult;

const DURATION_BUCKETS: [f64; 9] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

/// The kind of call that was refused.
#[derive(Clone, Copy, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum CallKind {
    Hook,
    Control,
    Other,
}

pub(crate) struct Metrics {
    verdicts: IntCounterVec,
    spared: IntCounterVec,
    durations: HistogramVec,
    retries: IntCounterVec,
    refusals: IntCounterVec,
}

/// What a scrape shows of one container.
pub(crate) struct Snapshot<'a> {
    pub name: &'a str,
    pub gate: Gate,
    pub hold: Option<HoldStatus>,
    pub vitals: Option<Vitals>,
    pub resident_connected: Option<bool>,
}

type GateReading = fn(&Gate, MonotonicMs) -> Option<f64>;

/// Read from each gate when we are scraped.
const GAUGES: [(&str, &str, GateReading); 6] = [
    ("latched", "1 once the app has been ready in this generation.", |gate, _| {
        Some(u8::from(gate.is_latched()).into())
    }),
    ("generation", "The number of postStart calls.", |gate, _| Some(gate.run().number as f64)),
    (
        "starting_seconds",
        "How long the app has been starting, less time paused; 0 once latched.",
        |gate, now| Some(if gate.is_latched() { 0.0 } else { gate.age(now).as_secs_f64() }),
    ),
    ("time_to_ready_seconds", "How long this generation took to be ready.", |gate, _| {
        Some(gate.run().latched_at?.since(gate.run().started_at).as_secs_f64())
    }),
    ("pause_remaining_seconds", "Time until liveness is no longer paused.", |gate, now| {
        Some(seconds_left(gate.pause_at(now), now))
    }),
    ("drain_remaining_seconds", "Time until a drain ends.", |gate, now| {
        Some(seconds_left(gate.drain_at(now), now))
    }),
];

type Vital = fn(&Vitals) -> Option<f64>;

/// Read from each app's cgroup when we are scraped. The totals begin again with each run.
const VITALS: [(&str, &str, Vital); 6] = [
    ("app_cpu_seconds_total", "CPU time that the app has used.", |it| Some(it.cpu_seconds_total)),
    ("app_cpu_throttled_periods_total", "Periods in which it used up its CPU limit.", |it| {
        Some(it.throttled_periods_total? as f64)
    }),
    ("app_io_bytes_total", "Its disk reads and writes.", |it| Some(it.io_bytes_total? as f64)),
    ("app_cpu_limit_cores", "Its CPU limit.", |it| it.cpu_limit_cores),
    ("app_memory_bytes", "Its working set.", |it| Some(it.memory_bytes? as f64)),
    ("app_memory_limit_bytes", "Its memory limit.", |it| Some(it.memory_limit_bytes? as f64)),
];

fn seconds_left(active: Option<&Override>, now: MonotonicMs) -> f64 {
    active.map_or(0.0, |active| active.until.since(now).as_secs_f64())
}

impl Metrics {
    pub(crate) fn new() -> Result<Self> {
        let counter =
            |name, help, labels: &[&str]| IntCounterVec::new(Opts::new(name, help), labels);
        let (per_check, per_verdict) =
            (&["container", "probe", "check"], &["container", "probe", "status", "cause"]);
        let per_refusal = &["call", "reason"];
        let durations =
            HistogramOpts::new("check_duration_seconds", "Time for a check with its retries.");
        Ok(Self {
            verdicts: counter("verdicts_total", "Answers to probes.", per_verdict)?,
            spared: counter(
                "spared_total",
                "Liveness probes that passed under a hold although the app's checks failed.",
                &["container", "hold"],
            )?,
            durations: HistogramVec::new(durations.buckets(DURATION_BUCKETS.into()), per_check)?,
            retries: counter("check_retries_total", "Attempts beyond a check's first.", per_check)?,
            refusals: counter(
                "refused_calls_total",
                "Calls that were not carried out.",
                per_refusal,
            )?,
        })
    }

    pub(crate) fn count_answer(&self, container: &str, answer: &Answer) {
        let cause = answer.cause().map_or("none", |cause| cause.into_str());
        self.verdicts
            .with_label_values(&[
                container,
                answer.probe.into_str(),
                answer.status.into_str(),
                cause,
            ])
            .inc();
        if answer.cause().is_some_and(|cause| Cause::SPARED.contains(&cause)) {
            self.spared.with_label_values(&[container, cause]).inc();
        }
    }

    pub(crate) fn observe_check(
        &self,
        container: &str,
        probe: Probe,
        check: &str,
        outcome: &CheckResult,
    ) {
        let labels = [container, probe.into_str(), check];
        self.durations.with_label_values(&labels).observe(outcome.took.as_secs_f64());
        self.retries.with_label_values(&labels).inc_by(outcome.attempts.saturating_sub(1).into());
    }

    pub(crate) fn count_refusal(&self, call: CallKind, reason: RefusalReason) {
        self.refusals.with_label_values(&[call.into_str(), reason.into_str()]).inc();
    }

    pub(crate) fn render(&self, containers: &[Snapshot], now: MonotonicMs) -> Result<String> {
        // A series must be seen at 0 for `increase` to notice its first step.
        for call in CallKind::iter() {
            for reason in RefusalReason::iter() {
                self.refusals.with_label_values(&[call.into_str(), reason.into_str()]);
            }
        }
        for container in containers {
            for hold in Cause::SPARED {
                self.spared.with_label_values(&[container.name, hold.into_str()]);
            }
        }
        let registry = Registry::new_custom(Some("readylatch".into()), None)?;
        for counter in [&self.verdicts, &self.spared, &self.retries, &self.refusals] {
            registry.register(Box::new(counter.clone()))?;
        }
        registry.register(Box::new(self.durations.clone()))?;
        let build = GaugeVec::new(Opts::new("build_info", "Always 1."), &["version"])?;
        build.with_label_values(&[VERSION]).set(1.0);
        registry.register(Box::new(build))?;
        register_gates(&registry, containers, now)?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn register_gates(registry: &Registry, containers: &[Snapshot], now: MonotonicMs) -> Result<()> {
    let family = |name, help, read: &dyn Fn(&Snapshot) -> Option<f64>| {
        register(registry, name, help, containers, read)
    };
    for (name, help, read) in GAUGES {
        family(name, help, &|it| read(&it.gate, now))?;
    }
    for (name, help, read) in VITALS {
        family(name, help, &|it| read(it.vitals.as_ref()?))?;
    }
    let help = "1 if the container's resident is there. It is absent if none is expected.";
    family("resident_connected", help, &|it| it.resident_connected.map(f64::from))?;
    family("vitals_available", "1 if the app's vitals can be read.", &|it| {
        Some(it.vitals.is_some().into())
    })?;

    let help = "The most time that a hold has left. It is absent while there is none.";
    let holds = GaugeVec::new(Opts::new("hold_remaining_seconds", help), &["container", "hold"])?;
    for (name, hold) in containers.iter().filter_map(|it| Some((it.name, it.hold.as_ref()?))) {
        let left = hold.left_ms.map_or(f64::INFINITY, |ms| ms as f64 / 1000.0);
        holds.with_label_values(&[name, hold.name.into_str()]).set(left);
    }
    registry.register(Box::new(holds))
}

/// A series for each container that has a value. By Prometheus' convention, the name tells a counter.
fn register(
    registry: &Registry,
    name: &str,
    help: &str,
    containers: &[Snapshot],
    read: &dyn Fn(&Snapshot) -> Option<f64>,
) -> Result<()> {
    let values = containers.iter().filter_map(|it| Some((it.name, read(it)?)));
    if name.ends_with("_total") {
        let counter = CounterVec::new(Opts::new(name, help), &["container"])?;
        values.for_each(|(name, value)| counter.with_label_values(&[name]).inc_by(value));
        registry.register(Box::new(counter))
    } else {
        let gauge = GaugeVec::new(Opts::new(name, help), &["container"])?;
        values.for_each(|(name, value)| gauge.with_label_values(&[name]).set(value));
        registry.register(Box::new(gauge))
    }
}
