//! Prometheus metrics, whose names all get the prefix `readylatch_`.
//!
//! Every label comes from the config or from an enum, never from a caller.

use gate::{Gate, Override};
use model::{Cause, HoldStatus, MonotonicMs, RefusalReason, VERSION, Vitals};
use prometheus::{CounterVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Result};
use runtime::metrics::Registry;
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
    registry: Registry,
    verdicts: IntCounterVec,
    spared: IntCounterVec,
    durations: HistogramVec,
    retries: IntCounterVec,
    refusals: IntCounterVec,
}

/// What a scrape shows of one container.
pub(super) struct Snapshot<'a> {
    pub name: &'a str,
    pub gate: Gate,
    pub now: MonotonicMs,
    pub hold: Option<HoldStatus>,
    pub vitals: Option<Vitals>,
    pub resident_connected: Option<bool>,
}

/// A name, its help, and how its value is read. `None` leaves out that container's series.
type Family = (&'static str, &'static str, fn(&Snapshot) -> Option<f64>);

/// These are read when we are scraped. The totals begin again with each run.
const PER_CONTAINER: [Family; 14] = [
    ("latched", "1 once the app has been ready in this generation.", |it| {
        Some(it.gate.is_latched().into())
    }),
    ("generation", "The number of postStart calls.", |it| Some(it.gate.run().number as f64)),
    (
        "starting_seconds",
        "How long the app has been starting, less time paused; 0 once latched.",
        |it| Some(if it.gate.is_latched() { 0.0 } else { it.gate.age(it.now).as_secs_f64() }),
    ),
    ("time_to_ready_seconds", "How long this generation took to be ready.", |it| {
        Some(it.gate.run().latched_at?.since(it.gate.run().started_at).as_secs_f64())
    }),
    ("pause_remaining_seconds", "Time until liveness is no longer paused.", |it| {
        Some(seconds_left(it.gate.pause_at(it.now), it.now))
    }),
    ("drain_remaining_seconds", "Time until a drain ends.", |it| {
        Some(seconds_left(it.gate.drain_at(it.now), it.now))
    }),
    ("resident_connected", RESIDENT_HELP, |it| it.resident_connected.map(f64::from)),
    ("vitals_available", "1 if the app's vitals can be read.", |it| {
        Some(it.vitals.is_some().into())
    }),
    ("app_cpu_seconds_total", "CPU time that the app has used.", |it| {
        Some(it.vitals.as_ref()?.cpu_seconds_total)
    }),
    ("app_cpu_throttled_periods_total", "Periods in which it used up its CPU limit.", |it| {
        Some(it.vitals.as_ref()?.throttled_periods_total? as f64)
    }),
    ("app_io_bytes_total", "Its disk reads and writes.", |it| {
        Some(it.vitals.as_ref()?.io_bytes_total? as f64)
    }),
    ("app_cpu_limit_cores", "Its CPU limit.", |it| it.vitals.as_ref()?.cpu_limit_cores),
    ("app_memory_bytes", "Its working set.", |it| Some(it.vitals.as_ref()?.memory_bytes? as f64)),
    ("app_memory_limit_bytes", "Its memory limit.", |it| {
        Some(it.vitals.as_ref()?.memory_limit_bytes? as f64)
    }),
];
const RESIDENT_HELP: &str =
    "1 if the container's resident is there. It is absent if none is expected.";

fn seconds_left(active: Option<&Override>, now: MonotonicMs) -> f64 {
    active.map_or(0.0, |active| active.until.since(now).as_secs_f64())
}

impl Metrics {
    pub(crate) fn new() -> Result<Self> {
        let registry = Registry::new("readylatch")?;
        let (per_check, per_verdict) =
            (&["container", "probe", "check"], &["container", "probe", "status", "cause"]);
        let spared = "Liveness probes that passed under a hold although the app's checks failed.";
        let durations =
            HistogramOpts::new("check_duration_seconds", "Time for a check with its retries.");
        let durations = HistogramVec::new(durations.buckets(DURATION_BUCKETS.into()), per_check)?;
        let refused = "Calls that were not carried out.";
        Ok(Self {
            verdicts: registry.counters("verdicts_total", "Answers to probes.", per_verdict)?,
            spared: registry.counters("spared_total", spared, &["container", "hold"])?,
            durations: registry.add(durations)?,
            retries: registry.counters(
                "check_retries_total",
                "Attempts beyond a check's first.",
                per_check,
            )?,
            refusals: registry.counters("refused_calls_total", refused, &["call", "reason"])?,
            registry,
        })
    }

    pub(super) fn count_answer(&self, answer @ Answer { probe, status, .. }: &Answer) {
        let (container, cause) =
            (&*answer.container.name, answer.cause().map_or("none", |it| it.into_str()));
        self.verdicts
            .with_label_values(&[container, probe.into_str(), status.into_str(), cause])
            .inc();
        if answer.cause().is_some_and(|cause| Cause::SPARED.contains(&cause)) {
            self.spared.with_label_values(&[container, cause]).inc();
        }
    }

    /// The labels are the container, the probe and the check.
    pub(super) fn observe_check(&self, labels: [&str; 3], result: &CheckResult) {
        self.durations.with_label_values(&labels).observe(result.took.as_secs_f64());
        self.retries.with_label_values(&labels).inc_by(result.attempts.saturating_sub(1).into());
    }

    pub(crate) fn count_refusal(&self, call: CallKind, reason: RefusalReason) {
        self.refusals.with_label_values(&[call.into_str(), reason.into_str()]).inc();
    }

    pub(super) fn render(&self, containers: &[Snapshot]) -> Result<String> {
        // A series must be seen at 0 for `increase` to notice its first step.
        for call in CallKind::iter() {
            for reason in RefusalReason::iter() {
                self.refusals.with_label_values(&[call.into_str(), reason.into_str()]);
            }
        }
        let now = Registry::new("readylatch")?;
        now.gauges("build_info", "Always 1.", &["version"])?.with_label_values(&[VERSION]).set(1.0);
        let help = "The most time that a hold has left. It is absent while there is none.";
        let holds = now.gauges("hold_remaining_seconds", help, &["container", "hold"])?;
        for Snapshot { name, hold, .. } in containers {
            Cause::SPARED
                .iter()
                .for_each(|it| _ = self.spared.with_label_values(&[name, it.into_str()]));
            if let Some(hold) = hold {
                let left = hold.left_ms.map_or(f64::INFINITY, |ms| ms as f64 / 1000.0);
                holds.with_label_values(&[name, hold.name.into_str()]).set(left);
            }
        }
        for (name, help, read) in PER_CONTAINER {
            let values = containers.iter().filter_map(|it| Some(([it.name], read(it)?)));
            // By Prometheus' convention, the name tells a counter.
            if name.ends_with("_total") {
                let counter = now.add(CounterVec::new(Opts::new(name, help), &["container"])?)?;
                values.for_each(|(labels, value)| counter.with_label_values(&labels).inc_by(value));
            } else {
                let gauge = now.gauges(name, help, &["container"])?;
                values.for_each(|(labels, value)| gauge.with_label_values(&labels).set(value));
            }
        }
        Ok(self.registry.render()? + &now.render()?)
    }
}
