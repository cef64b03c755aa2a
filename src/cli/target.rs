//! The flags that aim a command at pods in a cluster, and what those commands share.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    pin::pin,
    time::Duration,
};

use clap::Args;
use futures_util::StreamExt;

use crate::{
    api::{
        duration,
        terminal::{CliError, note, prompt},
    },
    kube::fleet::{self, Kubectl, Namespaces, Pod, Target},
};

/// Under this name kubectl finds us, and runs us as `kubectl readylatch`.
const PLUGIN: &str = "kubectl-readylatch";
const CLEAR_LINE: &str = "\r\x1b[K";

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
    /// Whether the user has said which pods, and not only which cluster.
    pub fn names_pods(&self) -> bool {
        !self.names.is_empty()
            || self.selector.is_some()
            || self.namespace.is_some()
            || self.all_namespaces
    }

    pub fn is_whole_cluster(&self) -> bool {
        self.all_namespaces && self.selector.is_none()
    }

    /// `None` if the command is for the sidecar beside us.
    pub fn cluster(self, container: Option<String>) -> Option<Cluster> {
        let has_pods = self.names_pods();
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
        (has_pods || !flags.is_empty() || is_plugin()).then(|| Cluster {
            kubectl: Kubectl::new(
                flags,
                self.request_timeout.unwrap_or(Duration::from_secs(15)),
                prompt,
            ),
            target: Target { names: self.names, selector: self.selector, namespaces, container },
        })
    }
}

impl Cluster {
    pub async fn pods(&self) -> Result<Vec<Pod>, CliError> {
        let found = self.target.find(&self.kubectl).await?;
        if let Some(error) = found.unread_namespaces {
            note(&format!("can't tell whether a namespace has opted in: {error}"));
        }
        Ok(found.pods)
    }

    pub fn container(&self) -> Option<&str> {
        self.target.container.as_deref()
    }

    pub fn spans_namespaces(&self) -> bool {
        matches!(self.target.namespaces, Namespaces::All)
    }

    pub fn name_of(&self, pod: &Pod) -> String {
        let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
        if self.spans_namespaces() { format!("{namespace}/{name}") } else { name.clone() }
    }
}

/// Makes the call for each pod, and passes on each result as it comes. On a terminal, a line on
/// standard error counts them meanwhile.
pub async fn for_each_pod<'a, T, F: Future<Output = T>>(
    pods: &'a [Pod],
    call: impl Fn(&'a Pod) -> F,
    mut on_result: impl FnMut(&'a Pod, T) -> Result<(), CliError>,
) -> Result<(), CliError> {
    let show = |line: &str| {
        if io::stderr().is_terminal() {
            write!(io::stderr(), "{CLEAR_LINE}{line}").ok();
        }
    };
    let mut results = pin!(fleet::side_by_side(pods, call));
    for done in 0..pods.len() {
        show(&format!("{done} of {} pods done", pods.len()));
        let next = results.next().await;
        show("");
        next.map_or(Ok(()), |(pod, result)| on_result(pod, result))?;
    }
    Ok(())
}
