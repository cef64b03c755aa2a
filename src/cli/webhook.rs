//! `webhook`: its flags, and their way to a [`Config`].

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::{flags::parse_listen, inject::InjectFlags};
use crate::{
    api::{duration, terminal::CliError},
    config::Listen,
    kube::webhook::{self, Config, Policy, SelfManaged, TlsFiles, TlsSource, WebhookError},
    sidecar::log::{Format, LevelFlag},
};

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// Take the API server's calls on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "10250", value_parser = parse_listen)]
    listen: Listen,
    /// Serve /livez, /readyz and /metrics here without TLS
    #[arg(long, value_name = "ADDR", default_value = "8080", value_parser = parse_listen)]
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

impl TlsFlags {
    fn source(self, namespace: Option<String>) -> Result<TlsSource, CliError> {
        if let Some((certificate, key)) = self.tls_cert.zip(self.tls_key) {
            return Ok(TlsSource::Files(TlsFiles { certificate, key }));
        }
        let Self { ca_secret: secret, ca_lifetime: lifetime, service, configuration, .. } = self;
        if lifetime < SelfManaged::MIN_LIFETIME {
            let least = duration::exact(SelfManaged::MIN_LIFETIME);
            return Err(CliError::Usage(format!("--ca-lifetime: use {least} or more")));
        }
        let missing =
            "give --tls-cert and --tls-key, or else --namespace for a CA of the webhook's own";
        let namespace = namespace.ok_or_else(|| CliError::Usage(missing.into()))?;
        Ok(TlsSource::SelfManaged(SelfManaged {
            namespace,
            service,
            secret,
            configuration,
            lifetime,
        }))
    }
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let defaults = arguments.defaults.settings()?;
    let is_json = defaults.get("log-format").is_some_and(|format| format == "json");
    let config = Config {
        listen: arguments.listen,
        health_listen: arguments.health_listen,
        tls: arguments.tls.source(arguments.namespace.clone())?,
        policy: Policy {
            defaults,
            allows_image: arguments.allow_image_annotation,
            pull_secrets: arguments.pull_secret,
            excluded_namespaces: arguments
                .exclude_namespace
                .into_iter()
                .chain(arguments.namespace)
                .collect(),
        },
        reads_namespace_rules: arguments.read_namespace_rules,
        shutdown_delay: arguments.shutdown_delay,
    };
    arguments.log_level.install(if is_json { Format::Json } else { Format::Text });
    webhook::serve(config).await.map_err(|error| match error {
        WebhookError::NotPem(..) | WebhookError::Tls(_) | WebhookError::Malformed(_) | WebhookError::Unreadable(..) => CliError::Usage(error.to_string()),
        WebhookError::NotInCluster => CliError::Usage(format!("{error}; outside a cluster, give --tls-cert and --tls-key, and no --read-namespace-rules")),
        _ => CliError::cannot_start(error),
    })
}
