//! The flags that aim a command at pods in a cluster.

use std::{path::Path, time::Duration};

use clap::Args;

use super::{
    kubectl::Kubectl,
    target::{Namespaces, Target},
};
use crate::api::duration;

/// Under this name kubectl finds us, and runs us as `kubectl readylatch`.
const PLUGIN: &str = "kubectl-readylatch";

#[derive(Args)]
#[command(next_help_heading = "Pods in a cluster, through kubectl")]
#[group(id = "target", conflicts_with = "state_dir")]
pub struct TargetFlags {
    /// A workload or a pod, such as deploy/shop or pod/shop-0. With no target, and none of -l, -n
    /// and -A, the command is for the pod that it runs in
    #[arg(value_name = "TARGET", help_heading = None, conflicts_with_all = ["selector", "all_namespaces"])]
    pub names: Vec<String>,
    /// The pods that have these labels, such as app=shop
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = not_empty)]
    selector: Option<String>,
    /// The namespace to look in. By itself it means all of its pods
    #[arg(short, long, value_name = "NAME", value_parser = not_empty)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME", value_parser = not_empty)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, value_name = "FILE", value_parser = not_empty)]
    kubeconfig: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER", value_parser = not_empty, hide_short_help = true)]
    as_user: Option<String>,
    /// The UID to impersonate
    #[arg(long, value_name = "UID", value_parser = not_empty, hide_short_help = true)]
    as_uid: Option<String>,
    /// The kubeconfig user to use
    #[arg(long, value_name = "NAME", value_parser = not_empty, hide_short_help = true)]
    user: Option<String>,
    /// The kubeconfig cluster to use
    #[arg(long, value_name = "NAME", value_parser = not_empty, hide_short_help = true)]
    cluster: Option<String>,
    /// The API server's address
    #[arg(short, long, value_name = "URL", value_parser = not_empty, hide_short_help = true)]
    server: Option<String>,
    /// A bearer token for the API server
    #[arg(long, value_name = "TOKEN", value_parser = not_empty, hide_short_help = true)]
    token: Option<String>,
    /// The API server's CA
    #[arg(long, value_name = "FILE", value_parser = not_empty, hide_short_help = true)]
    certificate_authority: Option<String>,
    /// A client certificate for the API server
    #[arg(long, value_name = "FILE", value_parser = not_empty, hide_short_help = true)]
    client_certificate: Option<String>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", value_parser = not_empty, hide_short_help = true)]
    client_key: Option<String>,
    /// The name in the API server's certificate
    #[arg(long, value_name = "NAME", value_parser = not_empty, hide_short_help = true)]
    tls_server_name: Option<String>,
    /// kubectl's cache
    #[arg(long, value_name = "DIR", value_parser = not_empty, hide_short_help = true)]
    cache_dir: Option<String>,
    /// A group to impersonate. You can give several
    #[arg(long, value_name = "GROUP", value_parser = not_empty, hide_short_help = true)]
    as_group: Vec<String>,
    /// Do not check the API server's certificate
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_short_help = true)]
    insecure_skip_tls_verify: Option<String>,
    /// How long each call of kubectl may take [default: 15s]
    #[arg(long, value_name = "D", value_parser = duration::parse_positive)]
    request_timeout: Option<Duration>,
}

/// kubectl takes an empty value for none, so an unset shell variable would widen the target.
fn not_empty(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("it must not be empty") } else { Ok(text.into()) }
}

pub struct Cluster {
    pub kubectl: Kubectl,
    pub target: Target,
}

pub fn is_plugin() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(PLUGIN))
}

impl TargetFlags {
    /// `None` if the command is for the sidecar beside us.
    pub fn cluster(self, container: Option<String>) -> Option<Cluster> {
        let given = [
            ("context", self.context),
            ("kubeconfig", self.kubeconfig),
            ("as", self.as_user),
            ("as-uid", self.as_uid),
            ("user", self.user),
            ("cluster", self.cluster),
            ("server", self.server),
            ("token", self.token),
            ("certificate-authority", self.certificate_authority),
            ("client-certificate", self.client_certificate),
            ("client-key", self.client_key),
            ("tls-server-name", self.tls_server_name),
            ("cache-dir", self.cache_dir),
            ("insecure-skip-tls-verify", self.insecure_skip_tls_verify),
        ];
        let groups = self.as_group.into_iter().map(|group| ("as-group", Some(group)));
        let flags = Vec::from_iter(
            given
                .into_iter()
                .chain(groups)
                .filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))),
        );
        let namespaces = match self.namespace {
            Some(name) => Namespaces::One(name),
            None if self.all_namespaces => Namespaces::All,
            None => Namespaces::Current,
        };
        let target = Target { names: self.names, selector: self.selector, namespaces, container };
        let timeout = self.request_timeout.unwrap_or(Duration::from_secs(15));
        (target.names_pods() || !flags.is_empty() || is_plugin())
            .then(|| Cluster { kubectl: Kubectl::new(flags, timeout), target })
    }
}
