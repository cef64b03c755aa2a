//! A Prometheus registry that makes each metric and registers it in one call.

use prometheus::{
    Gauge, GaugeVec, IntCounter, IntCounterVec, Opts, Result, TextEncoder, core::Collector,
};

#[derive(Clone)]
pub struct Registry(prometheus::Registry);

impl Registry {
    /// Each name gets this prefix, and an underscore.
    pub fn new(prefix: &str) -> Result<Self> {
        prometheus::Registry::new_custom(Some(prefix.into()), None).map(Self)
    }

    pub fn add<M: Collector + Clone + 'static>(&self, metric: M) -> Result<M> {
        self.0.register(Box::new(metric.clone())).map(|()| metric)
    }

    pub fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        self.add(IntCounter::new(name, help)?)
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<Gauge> {
        self.add(Gauge::new(name, help)?)
    }

    pub fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(name, help), labels)?)
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        self.add(GaugeVec::new(Opts::new(name, help), labels)?)
    }

    pub fn render(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.0.gather())
    }
}
