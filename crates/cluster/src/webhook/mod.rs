//! `readylatch webhook`: injects pods as they are created, with the plan that `inject` uses.
//!
//! It must never cost a pod its admission. So it always allows, its configuration ignores a call
//! that fails, and whatever goes wrong leaves the pod with its native probes.
//!
//! `routes` reads the call, the `injector` adds what its caches know, and `admission` decides what
//! becomes of the pod. The certificate that is being served is the `identity`. It comes from files, or
//! else from a CA of our own (`authority`).

mod admission;
mod authority;
mod error;
mod identity;
mod injector;
mod routes;
mod self_test;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::{Args, FromArgMatches};
use futures_util::FutureExt;
use model::{VERSION, config::Listen, duration};
use runtime::{Signals, log::LevelFlag, terminal::CliError};
use tokio::time::sleep;

pub(crate) use self::{
    admission::Policy,
    injector::{Injector, PolicyFlags},
    self_test::{SelfTestArguments, self_test},
};
use self::{
    authority::SelfManaged,
    error::WebhookError,
    identity::{Identity, TlsFiles},
    routes::Webhook,
};
use crate::{api_server, server::Server};

#[derive(Args)]
#[group(skip)]
pub struct WebhookArguments {
    /// Check the flags, and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten, next_help_heading = "Which pods, and how")]
    policy: PolicyFlags,
}

#[derive(Args)]
struct ServerFlags {
    /// Take the API server's calls on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "10250")]
    listen: Listen,
    /// Serve /livez, /readyz and /metrics here without TLS
    #[arg(long, value_name = "ADDR", default_value = "8080")]
    health_listen: Listen,
    /// After SIGTERM, go on taking calls for this long
    #[arg(long, value_name = "D", default_value = "5s", value_parser = duration::parse)]
    shutdown_delay: Duration,
    /// Give pods with the hold on peers the cluster IP of this Service of --namespace
    #[arg(long, value_name = "NAME", requires = "own_namespace")]
    controller_service: Option<String>,
    #[command(flatten)]
    log_level: LevelFlag,
    #[command(flatten, next_help_heading = "Certificate")]
    tls: TlsFlags,
}

#[derive(Args)]
struct TlsFlags {
    /// Serve this PEM certificate, and load it again when it changes. Without it, the webhook keeps
    /// a CA of its own
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The Secret that holds the webhook's own CA. It has to exist
    #[arg(long, value_name = "NAME", default_value = "readylatch-ca")]
    ca_secret: String,
    /// How long that CA lasts. It is renewed after two thirds of this
    #[arg(long, value_name = "D", default_value = "365d", value_parser = duration::parse)]
    ca_lifetime: Duration,
    /// The Service that the API server calls
    #[arg(long, value_name = "NAME", default_value = "readylatch")]
    service: String,
    /// The MutatingWebhookConfiguration whose caBundle is kept up to date
    #[arg(long, value_name = "NAME", default_value = "00-readylatch")]
    configuration: String,
}

impl Policy {
    /// That of a webhook with these arguments, of which the first is its command.
    pub(crate) fn of_webhook(arguments: &[String]) -> Option<Self> {
        arguments.first()?;
        let matches =
            WebhookArguments::augment_args(clap::Command::new("")).try_get_matches_from(arguments);
        WebhookArguments::from_arg_matches(&matches.ok()?).ok()?.policy.into_policy().ok()
    }
}

pub(crate) async fn run(
    WebhookArguments { check, server, policy }: WebhookArguments,
) -> Result<(), CliError> {
    let (policy, tls) = (policy.into_policy()?, &server.tls);
    if tls.tls_cert.is_none() && tls.ca_lifetime < SelfManaged::MIN_LIFETIME {
        let least = duration::exact(SelfManaged::MIN_LIFETIME);
        return Err(CliError::Usage(format!("--ca-lifetime: use {least} or more")));
    }
    if tls.tls_cert.is_none() && policy.own_namespace.is_none() {
        let why =
            "give --tls-cert and --tls-key, or else --namespace for a CA of the webhook's own";
        return Err(CliError::Usage(why.into()));
    }
    if check {
        return Ok(());
    }
    server.log_level.install(policy.log_format());
    serve(server, policy).await
}

async fn serve(config: ServerFlags, policy: Policy) -> Result<(), CliError> {
    let mut signals = Signals::listen().map_err(CliError::cannot_start)?;
    let connect = async || api_server::connect().await.map_err(WebhookError::from);
    let identity = Arc::new(Identity::default());
    let TlsFlags { tls_cert, tls_key, ca_secret: secret, service, configuration, .. } = config.tls;
    let keep_identity = if let Some((certificate, key)) = tls_cert.zip(tls_key) {
        let files = TlsFiles { certificate, key };
        identity.serve(files.read()?);
        files.keep_loaded(identity.clone()).boxed()
    } else {
        let namespace = policy.own_namespace.clone().unwrap_or_default();
        let lifetime = config.tls.ca_lifetime;
        let names = SelfManaged { namespace, service, secret, configuration, lifetime };
        names.keep_renewed(connect().await?, identity.clone()).boxed()
    };
    let watches =
        policy.reads_namespace_rules || policy.backs_out || config.controller_service.is_some();
    let client = if watches { Some(connect().await?) } else { None };
    let mut injector = Injector::start(policy, client.as_ref());
    if let Some((client, service)) = client.as_ref().zip(config.controller_service) {
        injector = injector.with_controller(client, &service);
    }
    let webhook = Webhook::new(injector, identity.clone()).map_err(CliError::cannot_start)?;
    let ([with_tls, without], tls) =
        (webhook.routers(), identity.acceptor().map_err(WebhookError::from)?);
    let admissions = Server::bind(config.listen, with_tls, Some(tls))?;
    let health = Server::bind(config.health_listen, without, None)?;
    tracing::info!(address = %admissions.address, health = %health.address, version = VERSION, "listening");
    let time_to_stop = async {
        signals.next().await;
        // A Service goes on sending calls to a pod for a moment after the pod has been told to stop.
        sleep(config.shutdown_delay).await;
    };
    tokio::select! {
        () = health.serve_during(keep_identity) => {}
        () = admissions.serve_during(time_to_stop) => {}
    }
    tracing::info!("stopped");
    Ok(())
}
