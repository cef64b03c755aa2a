//! `readylatch webhook`: injects pods as they are created, with the plan that `inject` uses.
//!
//! It must never cost a pod its admission. So it always allows, its configuration ignores a call
//! that fails, and whatever goes wrong leaves the pod with its native probes.
//!
//! | file | job |
//! |---|---|
//! | `listener` | accepts a connection, with or without TLS |
//! | `routes` | reads the call, and counts the outcome in `metrics` |
//! | `review` | the AdmissionReview, and its answer |
//! | `admission` | decides what becomes of the pod, with no I/O |
//!
//! The certificate that is being served is the `identity`. It comes from `files`, or else `renewal`
//! keeps a CA (`authority`) in a Secret. `api_server` is all of our talk with Kubernetes.

mod admission;
mod api_server;
mod authority;
mod error;
mod identity;
mod listener;
mod renewal;
mod routes;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::sleep;

pub use self::{admission::Policy, error::WebhookError, identity::TlsFiles, renewal::SelfManaged};
use self::{api_server::ApiServer, identity::Identity, listener::Listener, routes::Webhook};
use crate::{api::VERSION, config::Listen, sidecar::server::Signals};

pub struct Config {
    pub listen: Listen,
    /// Without TLS, for the kubelet and for Prometheus.
    pub health_listen: Listen,
    pub tls: TlsSource,
    pub policy: Policy,
    pub reads_namespace_rules: bool,
    pub shutdown_delay: Duration,
}

pub enum TlsSource {
    Files(TlsFiles),
    SelfManaged(SelfManaged),
}

pub async fn serve(config: Config) -> Result<(), WebhookError> {
    let (mut signals, identity) = (Signals::listen()?, Arc::new(Identity::default()));
    let keep_identity = match config.tls {
        TlsSource::Files(files) => {
            identity.serve(files.read()?);
            files.keep_loaded(identity.clone()).boxed()
        }
        TlsSource::SelfManaged(names) => {
            names.keep_renewed(ApiServer::in_cluster()?, identity.clone()).boxed()
        }
    };
    let rules = config.reads_namespace_rules.then(ApiServer::in_cluster).transpose()?;
    let [with_tls, without] = Webhook::new(config.policy, rules, identity.clone())?.routers();
    let admissions = Listener::bind(config.listen, Some(identity.acceptor()?), with_tls)?;
    let health = Listener::bind(config.health_listen, None, without)?;
    tracing::info!(address = %admissions.address, health = %health.address, version = VERSION, "listening");
    let time_to_stop = async {
        signals.next().await;
        // A Service goes on sending calls to a pod for a moment after the pod has been told to stop.
        sleep(config.shutdown_delay).await;
    };
    tokio::select! {
        () = keep_identity => {}
        () = admissions.accept() => {}
        () = health.accept() => {}
        () = time_to_stop => {}
    }
    admissions.finish().await;
    tracing::info!("stopped");
    Ok(())
}
