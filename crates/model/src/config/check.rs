//! A validated check: what to ask, and what counts as a pass.

use std::{fmt, ops::RangeInclusive, path::PathBuf, time::Duration};

use http::{header::HeaderName, uri::PathAndQuery};
use serde::{Deserialize, Serialize};

use super::{error::ConfigError, sent_secrets};
use crate::{redact::REDACTED, text::one_line};

#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub target: Target,
    pub retry_policy: RetryPolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryPolicy {
    /// Bounds the check with all its retries.
    pub timeout: Duration,
    pub retries: u32,
    /// Nobody has given it a timeout, so past that time it goes on while a caller still waits.
    pub is_patient: bool,
}

impl RetryPolicy {
    pub const MAX_RETRIES: u32 = 100;
    /// The timeout ends just inside the kubelet's default of one second.
    pub const DEFAULT: Self =
        Self { timeout: Duration::from_millis(900), retries: 3, is_patient: true };

    pub fn with_timeout(self, timeout: Option<Duration>) -> Self {
        timeout.map_or(self, |timeout| Self { timeout, is_patient: false, ..self })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Http(Box<Http>),
    Tcp(Address),
    Grpc(Box<Grpc>),
    File(Heartbeat),
    /// A program and its arguments, which the resident runs in the app's container.
    Exec(Vec<Secret>),
}

impl Target {
    /// `None` for a file or a command.
    pub fn address(&self) -> Option<&Address> {
        match self {
            Self::Http(http) => Some(&http.location.address),
            Self::Tcp(address) => Some(address),
            Self::Grpc(grpc) => Some(&grpc.address),
            Self::File(_) | Self::Exec(_) => None,
        }
    }
}

/// How a check is named in messages. It never shows a secret.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Http(http) => write!(f, "GET {}", http.location),
            Self::Tcp(address) => write!(f, "tcp://{address}"),
            Self::Grpc(grpc) => {
                let scheme = if grpc.tls.is_some() { "grpcs" } else { "grpc" };
                let slash = if grpc.service.is_empty() { "" } else { "/" };
                write!(f, "{scheme}://{}{slash}{}", grpc.address, grpc.service.escape_debug())
            }
            Self::File(file) => write!(f, "file://{}", file.path.to_string_lossy().escape_debug()),
            Self::Exec(words) => {
                write!(f, "`{}`", one_line(words.first().map_or("", |it| &it.0), 100))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Http {
    pub location: Location,
    /// HTTP/2 without TLS. With TLS, the app chooses.
    pub h2c: bool,
    pub headers: Vec<Header>,
    pub tls: Tls,
    pub expect: Expect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub https: bool,
    pub address: Address,
    pub target: PathAndQuery,
}

impl Location {
    pub fn scheme(&self) -> &'static str {
        if self.https { "https" } else { "http" }
    }

    /// The whole URL, secrets and all: for the wire, never for messages.
    pub fn url(&self) -> String {
        format!("{}://{}{}", self.scheme(), self.address, self.target)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let target = sent_secrets::without_values(self.target.as_str());
        write!(f, "{}://{}{target}", self.scheme(), self.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub name: HeaderName,
    pub value: Secret,
    /// Read for each check, and appended to `value`.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grpc {
    pub address: Address,
    pub service: String,
    pub tls: Option<Tls>,
}

/// A file that the app writes again and again while it is well.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    pub path: PathBuf,
    pub max_age: Duration,
}

/// By default any certificate is accepted and none is sent, as the kubelet does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub server_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expect {
    /// Empty means the kubelet's rule: 200 to 399.
    pub statuses: Vec<RangeInclusive<u16>>,
    pub body: Option<Pattern>,
    /// JSON pointers and the value that each must lead to.
    pub json: Vec<(String, serde_json::Value)>,
}

impl Expect {
    pub fn names_status(&self, status: u16) -> bool {
        self.statuses.iter().any(|range| range.contains(&status))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "String", inline))]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(pub regex_lite::Regex);

impl TryFrom<String> for Pattern {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        // Matching takes time in proportion to the compiled size, on the one thread we have.
        Ok(Self(regex_lite::RegexBuilder::new(&text).size_limit(32 * 1024).build()?))
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.0.as_str().into()
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

/// Text that must not be shown, even by `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(REDACTED)
    }
}
