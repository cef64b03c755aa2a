//! `/mutate` with its AdmissionReview, and the webhook's own health and metrics.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use axum::{
    Router,
    body::{Body, HttpBody, to_bytes},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::post,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use inject::Get;
use model::text;
use prometheus::{Gauge, IntCounter, IntCounterVec};
use runtime::metrics::Registry;
use serde::Deserialize;
use serde_json::{Value, json};
use strum::IntoEnumIterator;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    admission::{Outcome, SkipReason},
    identity::Identity,
    injector::Injector,
};
use crate::{
    server::{Health, health_routes},
    time,
};

/// A pod that is larger is admitted as it is.
const MAX_BODY_BYTES: usize = 1024 * 1024;
/// Anyone in the cluster can call us, so only a few bodies beyond this size are held at a time.
const USUAL_BODY_BYTES: u64 = 64 * 1024;
const MAX_LARGE_BODIES: usize = 2;
/// This is well within the API server's patience, which the chart sets to 5 s.
const BODY_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Webhook {
    injector: Injector,
    identity: Arc<Identity>,
    large_bodies: Semaphore,
    registry: Registry,
    injected: IntCounter,
    skipped: IntCounterVec,
    ready: Gauge,
    expiry: Gauge,
}

impl Health for Webhook {
    /// Without these we would inject no pod.
    fn check_ready(&self) -> Result<(), String> {
        match self.identity.expires_at() {
            None => Err("there is no certificate that the API server trusts yet".into()),
            Some(expiry) if expiry <= time::now() => Err("the certificate has expired".into()),
            Some(_) => self.injector.check_caches().map_err(|error| error.to_string()),
        }
    }

    fn render_metrics(&self) -> prometheus::Result<String> {
        // A series must be seen at 0 for `increase` to notice its first step.
        SkipReason::iter().for_each(|it| _ = self.skipped.with_label_values(&[it.into_str()]));
        self.ready.set(self.check_ready().is_ok().into());
        self.expiry.set(self.identity.expires_at().unwrap_or_default().as_secs_f64());
        self.registry.render()
    }
}

impl Webhook {
    pub(crate) fn new(injector: Injector, identity: Arc<Identity>) -> prometheus::Result<Self> {
        let registry = Registry::new("readylatch_webhook")?;
        let ready = "Whether it has a certificate, and its caches are up to date.";
        let expiry = "When the certificate that is served expires; 0 while there is none.";
        Ok(Self {
            injector,
            identity,
            large_bodies: Semaphore::new(MAX_LARGE_BODIES),
            injected: registry.counter("injected_total", "Pods that were given the sidecar.")?,
            skipped: registry.counters(
                "skipped_total",
                "Calls that gave no sidecar.",
                &["reason"],
            )?,
            ready: registry.gauge("ready", ready)?,
            expiry: registry.gauge("certificate_expiry_timestamp_seconds", expiry)?,
            registry,
        })
    }

    /// The routes for the port with TLS, and those for the port without.
    pub(crate) fn routers(self) -> [Router; 2] {
        let webhook = Arc::new(self);
        let health = health_routes(webhook.clone());
        let mutate = async move |body| {
            webhook.answer(body).await.inspect_err(|_| webhook.count(Some(SkipReason::BadRequest)))
        };
        [health.clone().route("/mutate", post(mutate)), health]
    }

    fn count(&self, skipped: Option<SkipReason>) {
        match skipped {
            Some(reason) => self.skipped.with_label_values(&[reason.into_str()]).inc(),
            None => self.injected.inc(),
        }
    }

    async fn answer(&self, body: Body) -> Result<Response, (StatusCode, &'static str)> {
        let too_large = (StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 1 MiB\n");
        let size = body.size_hint();
        if size.lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large);
        }
        let read = async {
            let is_usual = size.upper().is_some_and(|bytes| bytes <= USUAL_BODY_BYTES);
            let turn = if is_usual { None } else { self.large_bodies.acquire().await.ok() };
            to_bytes(body, MAX_BODY_BYTES).await.map(|bytes| (bytes, turn))
        };
        let read = timeout(BODY_TIMEOUT, read)
            .await
            .or(Err((StatusCode::REQUEST_TIMEOUT, "the body did not come in time\n")))?;
        let (bytes, _turn) = read.or(Err(too_large))?;
        let Review { request } = serde_json::from_slice(&bytes)
            .or(Err((StatusCode::BAD_REQUEST, "invalid AdmissionReview\n")))?;
        drop(bytes);
        let outcome = self.decide(&request);
        if !outcome.is_repeat && request.dry_run != Some(true) {
            self.count(outcome.skipped);
        }
        let (pod, reason) = (request.pod_name(), outcome.skipped.map(|reason| reason.into_str()));
        match &outcome.warning {
            Some(warning) => tracing::warn!(pod, reason, "{warning}"),
            None => tracing::debug!(pod, reason, "admitted"),
        }
        Ok(([(CONTENT_TYPE, "application/json")], request.answer(&outcome).to_string())
            .into_response())
    }

    fn decide(&self, request: &Request) -> Outcome {
        let Request { object: pod, old_object: live, namespace, .. } = request;
        match request.operation_on_a_pod() {
            Some("CREATE") => unless_it_panics(pod, || self.injector.review(pod, namespace)),
            Some("UPDATE") => Outcome::repeat(pod, &inject::keep_injected(live, pod)),
            _ => Outcome::untouched(SkipReason::Excluded),
        }
    }
}

pub(super) fn unless_it_panics(pod: &serde_json::Value, plan: impl FnOnce() -> Outcome) -> Outcome {
    catch_unwind(AssertUnwindSafe(plan)).unwrap_or_else(|_| {
        Outcome::skipped(pod, SkipReason::Error, "the webhook has a bug; its log has more")
    })
}

/// kube's type for this would hand us the pod with its metadata written anew, but our patch has to fit the
/// pod as it was sent.
#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: Option<String>,
    sub_resource: Option<String>,
    /// A controller's pod does not have its own yet.
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
    dry_run: Option<bool>,
}

impl Request {
    /// Our configuration asks only about pods themselves, but someone may have edited it.
    fn operation_on_a_pod(&self) -> Option<&str> {
        let is_whole = self.sub_resource.as_deref().is_none_or(str::is_empty);
        if is_whole && self.object.at("kind") == "Pod" { self.operation.as_deref() } else { None }
    }

    /// For the log. A controller's pod has only the start of its name yet.
    fn pod_name(&self) -> String {
        let names = ["name", "generateName"].map(|key| self.object.at("metadata").at(key).as_str());
        let name = names.into_iter().flatten().next().unwrap_or_default();
        text::one_line(&format!("{}/{name}", self.namespace), 320)
    }

    fn answer(&self, Outcome { patch, warning, .. }: &Outcome) -> Value {
        let mut response = vec![("uid", json!(self.uid)), ("allowed", json!(true))];
        if !patch.is_empty() {
            let patch = BASE64_STANDARD.encode(json!(patch).to_string());
            response.extend([("patchType", json!("JSONPatch")), ("patch", json!(patch))]);
        }
        response
            .extend(warning.iter().map(|it| ("warnings", json!([format!("readylatch: {it}")]))));
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": Value::from_iter(response)})
    }
}
