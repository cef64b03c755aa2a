//! The client for the API server, and its errors.

use std::time::Duration;

use kube::{Client, Config, Resource, api::ApiResource};
use model::redact;
use runtime::{root_cause, tls_provider};
use tokio::time::timeout;

/// Names us in `managedFields`.
pub(crate) const FIELD_MANAGER: &str = "readylatch";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("there is no API server to call, because this is no pod with a service account")]
    NotInCluster,
    #[error("the API server does not answer: {0}")]
    NoAnswer(String),
    #[error("the API server answered {status}: {message}")]
    Refused { status: u16, message: String },
    #[error(transparent)]
    NotReady(#[from] NotReady),
}

#[derive(Debug, thiserror::Error)]
#[error("the cache of {plural} is not ready: {why}")]
pub(crate) struct NotReady {
    pub plural: String,
    pub why: String,
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused {
                status: status.code,
                message: redact::quote(&status.message).unwrap_or_default(),
            },
            other => Self::NoAnswer(root_cause(&other).to_string()),
        }
    }
}

/// With the kubeconfig's current context if there is one, and otherwise with the pod's service account.
pub(crate) async fn connect() -> Result<Client, ApiError> {
    // This fails only if it has been done before.
    tls_provider().install_default().ok();
    let mut config = Config::infer().await.or(Err(ApiError::NotInCluster))?;
    // kube would retry a 429 or a 503 for minutes before we heard of it. Our callers try again themselves.
    config.default_retry = false;
    Ok(config.try_into()?)
}

/// Bounds one call. The client's own timeouts have to be long enough for a watch.
pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    call_within(CALL_TIMEOUT, request).await
}

pub(crate) async fn call_within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let answer = timeout(limit, request).await;
    Ok(answer.map_err(|error| ApiError::NoAnswer(error.to_string()))??)
}

/// Names one of Kubernetes' own kinds, whose objects are then read untyped.
pub(crate) fn kind<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}
