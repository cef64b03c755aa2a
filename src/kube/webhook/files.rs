//! A certificate in files that something else renews, such as cert-manager.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::time::sleep;

use super::{
    error::WebhookError,
    identity::{Identity, Leaf},
};

const INTERVAL: Duration = Duration::from_secs(5);

pub struct TlsFiles {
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
