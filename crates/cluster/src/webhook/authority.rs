//! The webhook's own CA, which is kept in a Secret, and which the API server is kept trusting.
//!
//! There is no leader. Each replica does the same every few seconds, and each write names the
//! version that was read, so of two that race, one wins and the other takes the winner's CA. A
//! replica signs with a new CA only once the API server has had it for a moment, so a renewal
//! leaves no gap.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use x509_cert::{
    Certificate,
    der::{Decode, DecodePem, EncodePem, pem::LineEnding},
};

use super::{
    error::WebhookError,
    identity::{Identity, Leaf},
};
use crate::{
    api_server::{ApiError, FIELD_MANAGER, call},
    time::{self, UnixTime},
};

/// A certificate is valid from this long before it is made, for an API server whose clock is behind.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);
/// For this long after a renewal, other replicas may still serve under the CA before it.
const OVERLAP: Duration = Duration::from_secs(300);

pub(crate) struct Authority {
    pub certificate: Certificate,
    key: KeyPair,
}

fn made_at(certificate: &Certificate) -> UnixTime {
    certificate.tbs_certificate().validity().not_before.to_unix_duration() + CLOCK_SKEW
}

fn expires_at(certificate: &Certificate) -> UnixTime {
    certificate.tbs_certificate().validity().not_after.to_unix_duration()
}

fn parameters(name: &str, made_at: UnixTime, expires_at: UnixTime) -> CertificateParams {
    let (mut parameters, epoch) = (CertificateParams::default(), date_time_ymd(1970, 1, 1));
    parameters.not_before = epoch + made_at.saturating_sub(CLOCK_SKEW);
    parameters.not_after = epoch + expires_at;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

fn parameters_of_ca(made_at: UnixTime, expires_at: UnixTime) -> CertificateParams {
    let mut parameters = parameters("readylatch webhook CA", made_at, expires_at);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

impl Authority {
    pub(crate) fn generate(now: UnixTime, lifetime: Duration) -> Result<Self, WebhookError> {
        let key = KeyPair::generate()?;
        let certificate = parameters_of_ca(now, now + lifetime).self_signed(&key)?;
        Ok(Self { certificate: Certificate::from_pem(certificate.pem())?, key })
    }

    /// `None` unless they are a pair that [`Authority::generate`] has made.
    pub(crate) fn from_pem(certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Option<Self> {
        let certificate = Certificate::from_pem(certificate).ok()?;
        let key = KeyPair::from_pem(str::from_utf8(key.as_ref()).ok()?).ok()?;
        let own = Certificate::from_pem(
            parameters_of_ca(CLOCK_SKEW, CLOCK_SKEW).self_signed(&key).ok()?.pem(),
        )
        .ok()?;
        let [found, own] = [&certificate, &own]
            .map(|it| it.tbs_certificate())
            .map(|it| (it.subject(), it.subject_public_key_info()));
        (found == own).then_some(Self { certificate, key })
    }

    /// The certificate and the key.
    pub(crate) fn to_pem(&self) -> Result<[String; 2], WebhookError> {
        Ok([self.certificate.to_pem(LineEnding::LF)?, self.key.serialize_pem()])
    }

    /// Once two thirds of its life have passed, or of a shorter `lifetime` that has been set since.
    pub(crate) fn is_due(&self, now: UnixTime, lifetime: Duration) -> bool {
        let own = expires_at(&self.certificate).saturating_sub(made_at(&self.certificate));
        now >= made_at(&self.certificate) + own.min(lifetime) * 2 / 3
    }

    /// A certificate for this host, which lasts as long as the CA. Its key is only ever in memory.
    pub(crate) fn issue(&self, host: &str) -> Result<Leaf, WebhookError> {
        let (made_at, expires_at) = (made_at(&self.certificate), expires_at(&self.certificate));
        let (mut leaf, key) =
            (parameters("readylatch webhook", made_at, expires_at), KeyPair::generate()?);
        leaf.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let certificate =
            leaf.signed_by(&key, &Issuer::new(parameters_of_ca(made_at, expires_at), &self.key))?;
        Leaf::new(vec![certificate.into()], key.into())
    }

    /// What a `caBundle` should hold, given what it does hold and the CA that this replica serves
    /// under. Replicas that disagree only add to each other's, so they never fight.
    pub(crate) fn bundle(
        &self,
        found: &[Certificate],
        served: Option<&Certificate>,
        now: UnixTime,
    ) -> Vec<Certificate> {
        let is_new = now < made_at(&self.certificate) + OVERLAP;
        let ours = [&self.certificate].into_iter().chain(served);
        let mut bundle = Vec::from_iter(
            found.iter().filter(|it| is_new || ours.clone().any(|own| own == *it)).cloned(),
        );
        for certificate in ours {
            if !bundle.contains(certificate) {
                bundle.push(certificate.clone());
            }
        }
        bundle.retain(|certificate| expires_at(certificate) > now);
        bundle
    }
}

const INTERVAL: Duration = Duration::from_secs(10);
/// While a change is under way.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
/// For every API server of the cluster to have heard of a new `caBundle`.
const SPREAD_TIME: Duration = Duration::from_secs(2);
const KEYS: [&str; 2] = ["ca.crt", "ca.key"];

/// The chart makes these objects, so that an uninstall removes them. We only change them.
pub(crate) struct SelfManaged {
    pub namespace: String,
    pub service: String,
    pub secret: String,
    pub configuration: String,
    pub lifetime: Duration,
}

#[derive(Default)]
struct Rotation {
    serves_under: Option<Certificate>,
    /// The CA that is to come next, and since when we have seen it in every `caBundle`.
    next: Option<(Certificate, Instant)>,
}

impl SelfManaged {
    /// Its last third has to be time enough for every replica to change over.
    pub(crate) const MIN_LIFETIME: Duration = Duration::from_secs(90);

    /// Never returns.
    pub(super) async fn keep_renewed(self, api: Client, identity: Arc<Identity>) {
        let (mut rotation, mut last_error) = (Rotation::default(), None);
        loop {
            let result = self.reconcile(&api, &identity, &mut rotation).await;
            let is_settled = matches!(result, Ok(true));
            let error = match result {
                Ok(_) => None,
                // Another replica has written first.
                Err(WebhookError::Api(ApiError::Refused { status: 409, .. })) => None,
                Err(error) => Some(error.to_string()),
            };
            if error != last_error
                && let Some(error) = &error
            {
                tracing::error!("can't keep the CA up to date: {error}");
            }
            let is_failing_again = error.is_some() && last_error.is_some();
            last_error = error;
            sleep(if is_settled || is_failing_again { INTERVAL } else { SHORT_INTERVAL }).await;
        }
    }

    /// Says whether we now serve under the CA that is in the Secret.
    async fn reconcile(
        &self,
        api: &Client,
        identity: &Identity,
        rotation: &mut Rotation,
    ) -> Result<bool, WebhookError> {
        let (authority, served) =
            (self.current_authority(api).await, rotation.serves_under.as_ref());
        let bundle = |found: &[Certificate]| match &authority {
            Ok(authority) => authority.bundle(found, served, time::now()),
            // Someone may have deleted the Secret. What we serve still has to be trusted.
            Err(_) => {
                found.iter().chain(served.filter(|it| !found.contains(it))).cloned().collect()
            }
        };
        self.publish(api, bundle).await?;
        let authority = authority?;
        if rotation.serves_under.as_ref() == Some(&authority.certificate) {
            return Ok(true);
        }
        rotation.next.take_if(|(next, _)| *next != authority.certificate);
        let (_, since) =
            rotation.next.get_or_insert_with(|| (authority.certificate.clone(), Instant::now()));
        if since.elapsed() < SPREAD_TIME {
            return Ok(false);
        }
        identity.serve(authority.issue(&format!("{}.{}.svc", self.service, self.namespace))?);
        rotation.serves_under = Some(authority.certificate);
        Ok(true)
    }

    async fn current_authority(&self, api: &Client) -> Result<Authority, WebhookError> {
        let secrets = Api::<Secret>::namespaced(api.clone(), &self.namespace);
        let mut secret = call(secrets.get(&self.secret)).await?;
        let mut data = secret.data.take().unwrap_or_default();
        let [certificate, key] = KEYS.map(|key| data.remove(key).unwrap_or_default().0);
        let found = Authority::from_pem(&certificate, &key);
        if let Some(authority) = found.filter(|it| !it.is_due(time::now(), self.lifetime)) {
            return Ok(authority);
        }
        let authority = Authority::generate(time::now(), self.lifetime)?;
        let pems = authority.to_pem()?.map(|pem| json!(ByteString(pem.into())));
        let data = Value::from_iter(KEYS.into_iter().zip(pems));
        patch(&secrets, &secret, "data", data).await?;
        tracing::info!("made a new CA");
        Ok(authority)
    }

    /// Changes nothing but `caBundle`, since others may have their say in the rest.
    async fn publish(
        &self,
        api: &Client,
        bundle: impl Fn(&[Certificate]) -> Vec<Certificate>,
    ) -> Result<(), WebhookError> {
        let configurations = Api::<MutatingWebhookConfiguration>::all(api.clone());
        let configuration = call(configurations.get(&self.configuration)).await?;
        let mut changes = Vec::new();
        for webhook in configuration.webhooks.iter().flatten() {
            let found =
                certificates(&webhook.client_config.ca_bundle.clone().unwrap_or_default().0);
            let wanted = bundle(&found);
            if wanted != found {
                let pems = wanted.iter().map(|it| it.to_pem(LineEnding::LF));
                let pem = ByteString(pems.collect::<Result<String, _>>()?.into());
                changes.push(json!({"name": webhook.name, "clientConfig": {"caBundle": pem}}));
            }
        }
        if !changes.is_empty() {
            patch(&configurations, &configuration, "webhooks", changes.into()).await?;
            tracing::info!("updated the caBundle of {}", self.configuration);
        }
        Ok(())
    }
}

/// Merges a value into one field. It is refused with 409 if the object is no longer as `read`.
async fn patch<K>(api: &Api<K>, read: &K, field: &str, value: Value) -> Result<(), ApiError>
where
    K: ResourceExt + Clone + DeserializeOwned + Debug,
{
    let patch = json!({"metadata": {"resourceVersion": read.resource_version()}, field: value});
    let parameters = PatchParams::apply(FIELD_MANAGER);
    call(api.patch(&read.name_any(), &parameters, &Patch::Strategic(patch))).await.map(drop)
}

fn certificates(pem: &[u8]) -> Vec<Certificate> {
    let found = CertificateDer::pem_slice_iter(pem).map_while(Result::ok);
    found.filter_map(|der| Certificate::from_der(&der).ok()).collect()
}
