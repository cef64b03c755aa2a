//! Calls to the API server, with the pod's service account.

use std::{env, fs, path::Path, time::Duration};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{RequestBuilder, header::CONTENT_TYPE};
use serde_json::{Value, json};

use super::error::WebhookError;
use crate::{
    api::text,
    config::check::Address,
    kube::inject::{Cluster, Get, items},
    sidecar::check::{connect, root_cause},
};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct ApiServer {
    http: reqwest::Client,
    address: Address,
}

fn of_account(name: &str) -> Result<String, WebhookError> {
    let path = Path::new(ACCOUNT).join(name);
    fs::read_to_string(&path).map_err(|error| WebhookError::Unreadable(path, error))
}

fn no_answer(error: reqwest::Error) -> WebhookError {
    WebhookError::NoAnswer(root_cause(&error).to_string())
}

impl ApiServer {
    pub fn in_cluster() -> Result<Self, WebhookError> {
        let [host, port] =
            ["HOST", "PORT"].map(|it| env::var(format!("KUBERNETES_SERVICE_{it}")).ok());
        let (host, port) =
            host.zip(port.and_then(|port| port.parse().ok())).ok_or(WebhookError::NotInCluster)?;
        let http = connect::reqwest_trusting(of_account("ca.crt")?.as_bytes())?.timeout(TIMEOUT);
        Ok(Self { http: http.build().map_err(no_answer)?, address: Address { host, port } })
    }

    pub async fn get(&self, path: &str) -> Result<Value, WebhookError> {
        self.send(self.http.get(self.url(path))).await
    }

    /// Merges a value into one field. It is refused with 409 if the object is no longer as `read`.
    pub async fn patch(
        &self,
        path: &str,
        read: &Value,
        field: &str,
        value: Value,
    ) -> Result<Value, WebhookError> {
        let version = read.at("metadata").at("resourceVersion");
        let patch = json!({"metadata": {"resourceVersion": version}, field: value});
        let request = self.http.patch(self.url(path)).query(&[("fieldManager", "readylatch")]);
        self.send(
            request
                .header(CONTENT_TYPE, "application/strategic-merge-patch+json")
                .body(patch.to_string()),
        )
        .await
    }

    /// The Namespace, its LimitRanges and its ResourceQuotas, as they are now.
    pub async fn rules_of(&self, namespace: &str) -> Result<Cluster, WebhookError> {
        // The name comes from a caller whom we don't know.
        let path =
            format!("/api/v1/namespaces/{}", utf8_percent_encode(namespace, NON_ALPHANUMERIC));
        let get = async |rest| self.get(&format!("{path}{rest}")).await;
        let (own, ranges, quotas) =
            tokio::try_join!(get(""), get("/limitranges"), get("/resourcequotas"))?;
        let mut cluster = Cluster::default();
        cluster.add("v1", "Namespace", &own);
        for (kind, list) in [("LimitRange", ranges), ("ResourceQuota", quotas)] {
            items(list.at("items")).for_each(|item| cluster.add("v1", kind, item));
        }
        Ok(cluster)
    }

    fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.address)
    }

    /// The token is read for each call, because the kubelet renews it.
    async fn send(&self, request: RequestBuilder) -> Result<Value, WebhookError> {
        let response =
            request.bearer_auth(of_account("token")?.trim()).send().await.map_err(no_answer)?;
        let status = response.status();
        match serde_json::from_slice::<Value>(&response.bytes().await.map_err(no_answer)?) {
            Ok(object) if status.is_success() => Ok(object),
            other => {
                let message =
                    other.unwrap_or_default().at("message").as_str().and_then(text::quote);
                Err(WebhookError::Refused {
                    status: status.as_u16(),
                    message: message.unwrap_or_default(),
                })
            }
        }
    }
}
