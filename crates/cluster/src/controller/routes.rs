//! The controller's health and metrics.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use prometheus::{Gauge, GaugeVec, IntCounter, IntCounterVec};
use runtime::{lock, metrics::Registry};
use tokio::time::Instant;

use super::{events::Event, tracked_pod::TrackedPod};
use crate::{
    cache::Cache,
    report::{BackOutState, ReportSummary},
    server::Health,
    webhook::Injector,
};

/// Jobs and bare pods come and go, so a series that has not moved for this long is dropped.
const SERIES_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Caches {
    pub pods: Cache<TrackedPod>,
    pub events: Cache<Event>,
    pub reports: Cache<ReportSummary>,
    /// It has the namespaces and their rules.
    pub injector: Arc<Injector>,
}

pub(crate) struct ControllerMetrics {
    caches: Arc<Caches>,
    registry: Registry,
    ready: Gauge,
    back_outs: GaugeVec,
    restarts: IntCounterVec,
    /// When each series of `restarts` last moved, by its labels.
    restarted_at: Mutex<HashMap<[String; 5], Instant>>,
    pub report_writes: IntCounter,
    pub deleted_pods: IntCounter,
    pub errors: IntCounter,
}

impl ControllerMetrics {
    pub(crate) fn new(caches: Arc<Caches>) -> prometheus::Result<Self> {
        let registry = Registry::new("readylatch_controller")?;
        let back_outs = "Revisions of a workload that may be unable to start with the sidecar.";
        let restarts = "Restarts of containers, with or without the sidecar.";
        let deleted = "Pods that were deleted, to be replaced without the sidecar or with it.";
        let by_state = ["namespace", "workload", "state", "cause"];
        let by_container = ["namespace", "workload", "container", "cause", "clean_exit"];
        Ok(Self {
            caches,
            ready: registry.gauge("ready", "Whether the caches are up to date.")?,
            back_outs: registry.gauges("back_outs", back_outs, &by_state)?,
            restarts: registry.counters("restarts_total", restarts, &by_container)?,
            restarted_at: Mutex::default(),
            report_writes: registry
                .counter("report_writes_total", "ProbeReports written or deleted.")?,
            deleted_pods: registry.counter("deleted_pods_total", deleted)?,
            errors: registry.counter("errors_total", "Calls to the API server that failed.")?,
            registry,
        })
    }

    pub(crate) fn count_restarts(&self, labels: [&str; 5], count: u64) {
        self.restarts.with_label_values(&labels).inc_by(count);
        lock(&self.restarted_at).insert(labels.map(String::from), Instant::now());
    }

    pub(crate) fn drop_idle_series(&self) {
        for (labels, _) in
            lock(&self.restarted_at).extract_if(|_, at| at.elapsed() > SERIES_KEPT_FOR)
        {
            self.restarts.remove_label_values(&labels).ok();
        }
    }
}

impl Health for ControllerMetrics {
    fn check_ready(&self) -> Result<(), String> {
        let Caches { pods, events, reports, injector } = &*self.caches;
        let caches = [injector.check_caches(), pods.check(), events.check(), reports.check()];
        caches.into_iter().collect::<Result<(), _>>().map_err(|error| error.to_string())
    }

    fn render_metrics(&self) -> prometheus::Result<String> {
        self.ready.set(self.check_ready().is_ok().into());
        if let Ok(reports) = self.caches.reports.read() {
            self.back_outs.reset();
            for ((namespace, _), ReportSummary { workload, back_outs, .. }) in &reports.objects {
                for it in back_outs.iter().filter(|it| it.state != BackOutState::Lapsed) {
                    let labels = [&**namespace, workload, it.state.into(), it.cause.into()];
                    self.back_outs.with_label_values(&labels).inc();
                }
            }
        }
        self.registry.render()
    }
}
