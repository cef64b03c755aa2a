//! The webhook's own CA, and which CAs the API server should trust. Time is passed in.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use x509_cert::{
    Certificate,
    der::{DecodePem, EncodePem, pem::LineEnding},
};

use super::{
    error::WebhookError,
    identity::{Leaf, UnixTime},
};

/// A certificate is valid from this long before it is made, for an API server whose clock is behind.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);
/// For this long after a renewal, other replicas may still serve under the CA before it.
const OVERLAP: Duration = Duration::from_secs(300);

pub struct Authority {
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
    pub fn generate(now: UnixTime, lifetime: Duration) -> Result<Self, WebhookError> {
        let key = KeyPair::generate()?;
        let certificate = parameters_of_ca(now, now + lifetime).self_signed(&key)?;
        Ok(Self { certificate: Certificate::from_pem(certificate.pem())?, key })
    }

    /// `None` unless they are a pair that [`Authority::generate`] has made.
    pub fn from_pem(certificate: &str, key: &str) -> Option<Self> {
        let (certificate, key) =
            (Certificate::from_pem(certificate).ok()?, KeyPair::from_pem(key).ok()?);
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
    pub fn to_pem(&self) -> Result<[String; 2], WebhookError> {
        Ok([self.certificate.to_pem(LineEnding::LF)?, self.key.serialize_pem()])
    }

    /// Once two thirds of its life have passed, or of a shorter `lifetime` that has been set since.
    pub fn is_due(&self, now: UnixTime, lifetime: Duration) -> bool {
        let own = expires_at(&self.certificate).saturating_sub(made_at(&self.certificate));
        now >= made_at(&self.certificate) + own.min(lifetime) * 2 / 3
    }

    /// A certificate for this host, which lasts as long as the CA. Its key is only ever in memory.
    pub fn issue(&self, host: &str) -> Result<Leaf, WebhookError> {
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
    pub fn bundle(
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
