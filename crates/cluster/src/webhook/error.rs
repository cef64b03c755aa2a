//! What can keep the webhook from starting, or from renewing its certificate.

use std::{io, path::PathBuf};

use runtime::sockets::BindError;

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
    #[error(transparent)]
    Listen(#[from] BindError),
    #[error(transparent)]
    WebhookMetrics(#[from] prometheus::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}
