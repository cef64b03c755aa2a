//! What can keep the webhook from starting, or from renewing its certificate.

use std::{io, path::PathBuf};

use runtime::terminal::CliError;

use crate::api_server::ApiError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum WebhookError {
    #[error("{0}: {1}")]
    Unreadable(PathBuf, #[source] io::Error),
    /// The parser's own words might quote a line of the key.
    #[error("{0} holds no PEM {1}")]
    NotPem(PathBuf, &'static str),
    #[error("the certificate can't be used: {0}")]
    Tls(#[from] rustls::Error),
    #[error("the certificate can't be read: {0}")]
    Malformed(#[from] x509_cert::der::Error),
    #[error("a certificate can't be made: {0}")]
    Issue(#[from] rcgen::Error),
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl From<WebhookError> for CliError {
    fn from(error: WebhookError) -> Self {
        match error {
            WebhookError::Api(ApiError::NotInCluster) => Self::Usage(format!(
                "{error}; outside a cluster, give --tls-cert and --tls-key, and neither --read-namespace-rules nor --back-out"
            )),
            WebhookError::Api(_) | WebhookError::Issue(_) => Self::cannot_start(error),
            _ => Self::Usage(error.to_string()),
        }
    }
}
