//! The certificate that we serve. It can be replaced at any time, and the next handshake has it.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use runtime::{lock, tls_provider};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use x509_cert::{Certificate, der::Decode};

use super::error::WebhookError;
use crate::time::{self, UnixTime};

#[derive(Debug, Default)]
pub(crate) struct Identity(Mutex<Option<Leaf>>);

/// A certificate for a server, with its chain and its key.
#[derive(Clone, Debug)]
pub(crate) struct Leaf {
    key: Arc<CertifiedKey>,
    expires_at: UnixTime,
}

impl Leaf {
    /// Fails unless the key is the certificate's.
    pub(crate) fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, WebhookError> {
        let key = CertifiedKey::from_der(chain, key, &tls_provider())?;
        let certificate = Certificate::from_der(key.end_entity_cert()?)?;
        let expires_at = certificate.tbs_certificate().validity().not_after.to_unix_duration();
        Ok(Self { key: key.into(), expires_at })
    }
}

impl Identity {
    pub(crate) fn serve(&self, leaf: Leaf) {
        let mut current = lock(&self.0);
        if current.as_ref().is_none_or(|current| current.key.cert != leaf.key.cert) {
            let until = time::timestamp(leaf.expires_at);
            tracing::info!("serving a certificate that is valid until {until}");
            *current = Some(leaf);
        }
    }

    pub(crate) fn expires_at(&self) -> Option<UnixTime> {
        lock(&self.0).as_ref().map(|leaf| leaf.expires_at)
    }

    pub(crate) fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor, rustls::Error> {
        let builder = ServerConfig::builder_with_provider(tls_provider().into())
            .with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(self);
        // The API server resumes no sessions.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        lock(&self.0).as_ref().map(|leaf| leaf.key.clone())
    }
}

const INTERVAL: Duration = Duration::from_secs(5);

/// A certificate in files that something else renews, such as cert-manager.
pub(crate) struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl TlsFiles {
    pub(super) fn read(&self) -> Result<Leaf, WebhookError> {
        let read = |path: &Path| {
            std::fs::read(path).map_err(|error| WebhookError::Unreadable(path.into(), error))
        };
        let chain = Vec::from_iter(
            CertificateDer::pem_slice_iter(&read(&self.certificate)?).map_while(Result::ok),
        );
        if chain.is_empty() {
            return Err(WebhookError::NotPem(self.certificate.clone(), "certificate"));
        }
        let key = PrivateKeyDer::from_pem_slice(&read(&self.key)?);
        Leaf::new(chain, key.map_err(|_| WebhookError::NotPem(self.key.clone(), "private key"))?)
    }

    /// Never returns. Files that are half written, or that don't match, leave the old pair in use.
    pub(super) async fn keep_loaded(self, identity: Arc<Identity>) {
        let mut was_working = true;
        loop {
            sleep(INTERVAL).await;
            let result = self.read().map(|leaf| identity.serve(leaf));
            if let (Err(error), true) = (&result, was_working) {
                tracing::warn!("the last certificate stays in use: {error}");
            }
            was_working = result.is_ok();
        }
    }
}
