//! Many small calls to the API server, through one `kubectl proxy`. That has the user's own login and flags, and
//! spares us a process for each call.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, process::Stdio};

use inject::{value_at, view::NAME};
use reqwest::{Client, RequestBuilder};
use runtime::{Signals, terminal::CliError, tls_provider};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    time::timeout,
};

use super::kubectl::Kubectl;
use crate::pod::LivePod;

/// A healthy sidecar logs about ten lines in all.
const TAIL_LINES: u32 = 100;

pub(crate) struct Proxy {
    client: Client,
    _process: Child,
    /// It holds the socket. Only our own user may enter it.
    _folder: TempDir,
}

impl Proxy {
    /// `None` if it does not start. The caller then does without.
    pub(crate) async fn start(kubectl: &Kubectl) -> Option<Self> {
        let folder =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().ok()?;
        let socket = folder.path().join("socket");
        let arguments = ["proxy", &format!("--unix-socket={}", socket.display())];
        let mut process =
            kubectl.spawn(&arguments, [Stdio::null(), Stdio::piped(), Stdio::null()]).ok()?;
        // It prints one line, when it listens.
        let mut lines = BufReader::new(process.stdout.as_mut()?).lines();
        timeout(kubectl.timeout, lines.next_line()).await.ok()?.ok()??;
        // The socket has no TLS, but reqwest would otherwise read the system's certificates.
        let tls = ClientConfig::builder_with_provider(tls_provider().into());
        let tls = tls.with_safe_default_protocol_versions().ok()?;
        let tls = tls.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let builder = Client::builder().tls_backend_preconfigured(tls);
        let client = builder.unix_socket(socket).timeout(kubectl.timeout).build().ok()?;
        Some(Self { client, _process: process, _folder: folder })
    }

    /// Null if it can't be read.
    pub(crate) async fn get(&self, path: &str) -> Value {
        json_of(self.client.get(url(path))).await
    }

    /// The end of the sidecar's log.
    pub(crate) async fn log(&self, pod: &LivePod) -> reqwest::Result<String> {
        let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
        let path = format!(
            "/api/v1/namespaces/{namespace}/pods/{name}/log?container={NAME}&tailLines={TAIL_LINES}"
        );
        text_of(self.client.get(url(&path))).await
    }

    /// False unless the API server says so.
    pub(crate) async fn forbids_exec(&self, pod: &LivePod) -> bool {
        let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
        let exec = json!({"verb": "create", "resource": "pods", "subresource": "exec", "namespace": namespace, "name": name});
        let request =
            self.client.post(url("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"));
        let request = request.header("content-type", "application/json");
        let review =
            json_of(request.body(json!({"spec": {"resourceAttributes": exec}}).to_string())).await;
        value_at(&review, "/status/allowed") == false
    }
}

/// Runs a command that may start a proxy, which would outlive us if a signal ended us at once.
pub(crate) async fn until_a_signal(
    command: impl Future<Output = Result<(), CliError>>,
) -> Result<(), CliError> {
    let mut signals = Signals::listen().map_err(CliError::cannot_start)?;
    tokio::select! {
        result = command => result,
        signal = signals.next() => Err(CliError::Exited(128 + signal.as_raw() as u8, String::new())),
    }
}

fn url(path: &str) -> String {
    format!("http://localhost{path}")
}

async fn text_of(request: RequestBuilder) -> reqwest::Result<String> {
    request.send().await?.error_for_status()?.text().await
}

async fn json_of(request: RequestBuilder) -> Value {
    serde_json::from_str(&text_of(request).await.unwrap_or_default()).unwrap_or_default()
}
