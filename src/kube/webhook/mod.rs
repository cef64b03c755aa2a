//! `readylatch webhook`: injects pods as they are created, with the plan that `inject` uses.
//!
//! It must never cost a pod its admission. So it always allows, its configuration ignores a call
//! that fails, and whatever goes wrong leaves the pod with its native probes.
//!
//! `routes` reads the call, and `admission` decides what becomes of the pod. The certificate that is
//! being served is the `identity`. It comes from files, or else from a CA of our own (`authority`).

mod admission;
mod api_server;
mod authority;
mod error;
mod identity;
mod routes;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use futures_util::FutureExt;
use tokio::{net::TcpListener, time::sleep};

use self::{
    admission::Policy,
    api_server::ApiServer,
    authority::SelfManaged,
    error::WebhookError,
    identity::{Identity, TlsFiles},
    routes::Webhook,
};
use super::inject::InjectFlags;
use crate::{
    api::{VERSION, duration, terminal::CliError},
    config::{Listen, setting::RawSettings},
    sidecar::{
        log::{Format, LevelFlag},
        server::{HttpServer, Incoming, Mode, Signals, bind_port},
    },
};

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// Take the API server's calls on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "10250")]
    listen: Listen,
    /// Serve /livez, /readyz and /metrics here without TLS
    #[arg(long, value_name = "ADDR", default_value = "8080")]
    health_listen: Listen,
    /// The webhook's own namespace, whose pods it never touches
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// Another namespace never to touch, as kube-system never is. You can give several
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    exclude_namespace: Vec<String>,
    /// Let a pod choose the sidecar's image with the annotation readylatch/image
    #[arg(long)]
    allow_image_annotation: bool,
    /// Add this Secret of the pod's namespace to its imagePullSecrets. You can give several
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pull_secret: Vec<String>,
    /// Read each pod's Namespace, LimitRanges and ResourceQuotas, to fit the sidecar to them, and
    /// leave it out where they would refuse it
    #[arg(long)]
    read_namespace_rules: bool,
    /// After SIGTERM, go on taking calls for this long
    #[arg(long, value_name = "D", default_value = "5s", value_parser = duration::parse)]
    shutdown_delay: Duration,
    #[command(flatten)]
    log_level: LevelFlag,
    #[command(flatten, next_help_heading = "Certificate")]
    tls: TlsFlags,
    #[command(flatten, next_help_heading = "Defaults for each pod")]
    defaults: InjectFlags,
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

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let Arguments { namespace, tls, .. } = &arguments;
    let defaults = arguments.defaults.settings()?;
    if tls.tls_cert.is_none() && tls.ca_lifetime < SelfManaged::MIN_LIFETIME {
        let least = duration::exact(SelfManaged::MIN_LIFETIME);
        return Err(CliError::Usage(format!("--ca-lifetime: use {least} or more")));
    }
    if tls.tls_cert.is_none() && namespace.is_none() {
        let why =
            "give --tls-cert and --tls-key, or else --namespace for a CA of the webhook's own";
        return Err(CliError::Usage(why.into()));
    }
    let is_json = defaults.get("log-format").is_some_and(|format| format == "json");
    arguments.log_level.install(if is_json { Format::Json } else { Format::Text });
    serve(arguments, defaults).await.map_err(|error| match error {
        WebhookError::NotPem(..) | WebhookError::Tls(_) | WebhookError::Malformed(_) | WebhookError::Unreadable(..) => CliError::Usage(error.to_string()),
        WebhookError::NotInCluster => CliError::Usage(format!("{error}; outside a cluster, give --tls-cert and --tls-key, and no --read-namespace-rules")),
        _ => CliError::cannot_start(error),
    })
}

async fn serve(config: Arguments, defaults: RawSettings) -> Result<(), WebhookError> {
    let (mut signals, identity) = (Signals::listen()?, Arc::new(Identity::default()));
    let TlsFlags {
        tls_cert,
        tls_key,
        ca_secret: secret,
        ca_lifetime: lifetime,
        service,
        configuration,
    } = config.tls;
    let keep_identity = if let Some((certificate, key)) = tls_cert.zip(tls_key) {
        let files = TlsFiles { certificate, key };
        identity.serve(files.read()?);
        files.keep_loaded(identity.clone()).boxed()
    } else {
        let namespace = config.namespace.clone().unwrap_or_default();
        let names = SelfManaged { namespace, service, secret, configuration, lifetime };
        names.keep_renewed(ApiServer::in_cluster()?, identity.clone()).boxed()
    };
    let policy = Policy {
        defaults,
        allows_image: config.allow_image_annotation,
        pull_secrets: config.pull_secret,
        excluded_namespaces: config.exclude_namespace.into_iter().chain(config.namespace).collect(),
    };
    let rules = config.read_namespace_rules.then(ApiServer::in_cluster).transpose()?;
    let [with_tls, without] = Webhook::new(policy, rules, identity.clone())?.routers();
    let (port, health_port) = (
        TcpListener::from_std(bind_port(config.listen)?)?,
        TcpListener::from_std(bind_port(config.health_listen)?)?,
    );
    tracing::info!(address = %port.local_addr()?, health = %health_port.local_addr()?, version = VERSION, "listening");
    let admissions = HttpServer::new(with_tls, Mode::OneCall(Some(identity.acceptor()?)));
    let health = HttpServer::new(without, Mode::OneCall(None));
    let time_to_stop = async {
        signals.next().await;
        // A Service goes on sending calls to a pod for a moment after the pod has been told to stop.
        sleep(config.shutdown_delay).await;
    };
    tokio::select! {
        () = keep_identity => {}
        never = admissions.accept(Incoming::on_port(port), || {}) => match never {},
        never = health.accept(Incoming::on_port(health_port), || {}) => match never {},
        () = time_to_stop => {}
    }
    admissions.shutdown().await;
    tracing::info!("stopped");
    Ok(())
}
