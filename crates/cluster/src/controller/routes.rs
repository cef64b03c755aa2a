//! The controller's health and metrics.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use model::routes;
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use runtime::lock;
use tokio::time::Instant;

use super::{events::Event, tracked_pod::TrackedPod};
use crate::{
    api_server::NotReady,
    cache::Cache,
    report::{BackOutState, ReportSummary},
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

impl Caches {
    fn check(&self) -> Result<(), NotReady> {
        self.injector.check_caches()?;
        self.pods.read().map(drop)?;
        self.events.read().map(drop)?;
        self.reports.read().map(drop)
    }
}

#[derive(Clone)]
pub(crate) struct ControllerMetrics {
    registry: Registry,
    ready: prometheus::IntGauge,
    back_outs: IntGaugeVec,
    restarts: IntCounterVec,
    /// When each series of `restarts` last moved, by its labels.
    restarted_at: Arc<Mutex<HashMap<[String; 4], Instant>>>,
    pub report_writes: IntCounter,
    pub deleted_pods: IntCounter,
    pub errors: IntCounter,
}

impl ControllerMetrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("readylatch_controller".into()), None)?;
        let counter = |name, help| {
            let counter = IntCounter::new(name, help)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let ready = prometheus::IntGauge::new("ready", "Whether the caches are up to date.")?;
        let back_outs = IntGaugeVec::new(
            Opts::new(
                "back_outs",
                "Revisions of a workload that may be unable to start with the sidecar.",
            ),
            &["namespace", "workload", "state", "cause"],
        )?;
        let restarts = IntCounterVec::new(
            Opts::new("restarts_total", "Restarts of containers, with or without the sidecar."),
            &["namespace", "workload", "container", "cause"],
        )?;
        registry.register(Box::new(restarts.clone()))?;
        registry.register(Box::new(ready.clone()))?;
        registry.register(Box::new(back_outs.clone()))?;
        Ok(Self {
            report_writes: counter("report_writes_total", "ProbeReports written or deleted.")?,
            deleted_pods: counter(
                "deleted_pods_total",
                "Pods that were deleted, to be replaced without the sidecar or with it.",
            )?,
            errors: counter("errors_total", "Calls to the API server that failed.")?,
            ready,
            back_outs,
            restarts,
            restarted_at: Arc::default(),
            registry,
        })
    }

    pub(crate) fn count_restarts(&self, labels: [&str; 4], count: u64) {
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

    fn render(&self, caches: &Caches) -> prometheus::Result<String> {
        self.ready.set(caches.check().is_ok().into());
        if let Ok(reports) = caches.reports.read() {
            self.back_outs.reset();
            for ((namespace, _), ReportSummary { workload, back_outs, .. }) in &reports.objects {
                for back_out in back_outs.iter().filter(|it| it.state != BackOutState::Lapsed) {
                    let labels =
                        [&**namespace, workload, back_out.state.into(), back_out.cause.into()];
                    self.back_outs.with_label_values(&labels).inc();
                }
            }
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

type Shared = State<(Arc<Caches>, ControllerMetrics)>;

pub(crate) fn router(caches: Arc<Caches>, metrics: ControllerMetrics) -> Router {
    Router::new()
        .route(routes::LIVEZ, get(async || "ok\n"))
        .route(routes::READYZ, get(readyz))
        .route(routes::METRICS, get(scrape))
        .with_state((caches, metrics))
}

async fn readyz(State((caches, _)): Shared) -> impl IntoResponse {
    let unready = |error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n"));
    caches.check().map(|()| "ok\n").map_err(unready)
}

async fn scrape(State((caches, metrics)): Shared) -> impl IntoResponse {
    let text = metrics.render(&caches).or(Err(StatusCode::INTERNAL_SERVER_ERROR));
    text.map(|text| ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
