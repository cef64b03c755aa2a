//! The webhook's own metrics.

use prometheus::{Gauge, IntCounter, IntCounterVec, Opts, Registry, Result, TextEncoder};
use strum::IntoEnumIterator;

use super::{admission::SkipReason, identity::UnixTime};

pub struct Metrics {
    registry: Registry,
    injected: IntCounter,
    skipped: IntCounterVec,
    expiry: Gauge,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("readylatch_webhook".into()), None)?;
        let injected = IntCounter::new("injected_total", "Pods that were given the sidecar.")?;
        let skipped = IntCounterVec::new(
            Opts::new("skipped_total", "Calls that gave no sidecar."),
            &["reason"],
        )?;
        let expiry = Gauge::new(
            "certificate_expiry_timestamp_seconds",
            "When the certificate that is served expires; 0 while there is none.",
        )?;
        // A series must be seen at 0 for `increase` to notice its first step.
        for reason in SkipReason::iter() {
            skipped.with_label_values(&[reason.into_str()]);
        }
        registry.register(Box::new(injected.clone()))?;
        registry.register(Box::new(skipped.clone()))?;
        registry.register(Box::new(expiry.clone()))?;
        Ok(Self { registry, injected, skipped, expiry })
    }

    pub fn count(&self, skipped: Option<SkipReason>) {
        match skipped {
            Some(reason) => self.skipped.with_label_values(&[reason.into_str()]).inc(),
            None => self.injected.inc(),
        }
    }

    pub fn render(&self, expires_at: Option<UnixTime>) -> Result<String> {
        self.expiry.set(expires_at.unwrap_or_default().as_secs_f64());
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
