//! One check as it is written: a Kubernetes handler, and what we add to it.

use std::{
    collections::BTreeMap, fmt, net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration,
};

use http::header::{HeaderName, HeaderValue};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{
    check::{
        Address, Check, Expect, Grpc, Header, Heartbeat, Http, Location, Pattern, RetryPolicy,
        Secret, Target, Tls,
    },
    container::Progress,
    error::ConfigError,
    request_target,
};
use crate::duration::{self, DurationError};

/// A check: exactly one of httpGet, tcpSocket, grpc, exec and file.
#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Check"))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CheckSpec {
    /// Shown in reports and metrics.
    pub name: Option<String>,
    pub http_get: Option<HttpGet>,
    pub tcp_socket: Option<TcpSocket>,
    pub grpc: Option<GrpcAction>,
    pub file: Option<File>,
    /// Under `progress` only: count just this regular expression's last match.
    pub pattern: Option<Pattern>,
    pub exec: Option<ExecAction>,
    /// Time for the check with all its retries, such as 2s. Default: --timeout.
    pub timeout: Option<DurationSpec>,
    /// Further attempts when one gets no answer. Default: --retries.
    pub retries: Option<u32>,
    pub expect: Option<ExpectSpec>,
    pub tls: Option<TlsSpec>,
}

/// Kubernetes' httpGet handler.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HttpGet {
    pub path: Option<String>,
    pub port: NumberOrText,
    /// Default: --app-host.
    pub host: Option<String>,
    pub scheme: Option<Scheme>,
    /// HTTP2 without TLS is h2c.
    pub protocol: Option<Protocol>,
    pub http_headers: Option<Vec<HttpHeader>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    Http,
    Https,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HttpHeader {
    pub name: String,
    pub value: Option<String>,
    /// A file, read afresh for each check and appended to `value`.
    pub value_file: Option<PathBuf>,
}

/// Kubernetes' tcpSocket handler.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct TcpSocket {
    pub port: NumberOrText,
    /// Default: --app-host.
    pub host: Option<String>,
}

/// Kubernetes' grpc handler.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct GrpcAction {
    pub port: NumberOrText,
    /// Default: --app-host.
    pub host: Option<String>,
    pub service: Option<String>,
    pub mode: Option<Mode>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Mode {
    Plaintext,
    #[serde(rename = "TLS")]
    Tls,
}

/// Kubernetes' exec handler. The postStart hook leaves a process in the app's container to run it.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ExecAction {
    /// $(NAME) is that variable of the app's container, and $$ is $.
    pub command: Vec<String>,
}

/// A file that the app keeps writing.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct File {
    pub path: PathBuf,
    /// The check passes if the file was written within this time. Leave it out under `progress`.
    pub max_age: Option<DurationSpec>,
}

/// What an HTTP answer must look like.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Expect"))]
#[serde(deny_unknown_fields)]
pub struct ExpectSpec {
    /// Codes, and ranges such as "200-299". Default: 200-399.
    status: Option<Vec<NumberOrText>>,
    /// A regular expression that the first 10 KiB of the body must match.
    body: Option<Pattern>,
    /// JSON pointers, such as /status, and the value that each must lead to.
    json: Option<BTreeMap<String, serde_json::Value>>,
}

/// PEM files, read afresh for each check.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Tls"))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TlsSpec {
    /// Verify the app's certificate against this CA. Default: accept any, as the kubelet does.
    ca_file: Option<PathBuf>,
    /// A client certificate; needs keyFile.
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    /// The name to send and to verify. Default: the host.
    server_name: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "expected a whole number")]
pub enum NumberOrText {
    Number(i64),
    Text(String),
}

/// A duration with its unit, such as 900ms or 30s.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "String", inline))]
#[serde(try_from = "String", into = "String")]
pub struct DurationSpec(pub Duration);

impl TryFrom<String> for DurationSpec {
    type Error = DurationError;

    fn try_from(text: String) -> Result<Self, DurationError> {
        duration::parse(&text).map(Self)
    }
}

/// It is written in seconds, so that it reads like the probe's field that it came from.
impl From<DurationSpec> for String {
    fn from(DurationSpec(duration): DurationSpec) -> Self {
        if duration.subsec_nanos() == 0 {
            format!("{}s", duration.as_secs())
        } else {
            duration::exact(duration)
        }
    }
}

/// What a check gets where it says nothing itself.
#[derive(Serialize, Deserialize)]
pub struct CheckDefaults {
    pub app_host: String,
    pub retry_policy: RetryPolicy,
    /// A misspelt path is better found at start than by the first probe. A saved spec leaves this off, since
    /// the container that reads it may not have the sidecar's files.
    #[serde(skip)]
    pub files_must_exist: bool,
}

impl Default for CheckDefaults {
    fn default() -> Self {
        Self {
            app_host: "127.0.0.1".into(),
            retry_policy: RetryPolicy::DEFAULT,
            files_must_exist: true,
        }
    }
}

impl NumberOrText {
    fn into_text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

impl CheckSpec {
    pub fn has_port(&self, port: u16) -> bool {
        let ports = [
            self.http_get.as_ref().map(|get| &get.port),
            self.tcp_socket.as_ref().map(|tcp| &tcp.port),
            self.grpc.as_ref().map(|grpc| &grpc.port),
        ];
        ports.into_iter().flatten().any(|own| own.clone().into_text() == port.to_string())
    }

    pub fn resolve_progress(mut self, defaults: &CheckDefaults) -> Result<Progress, ConfigError> {
        let pattern = self.pattern.take();
        if let Some(file) = &mut self.file {
            // Only a change of the file counts, so it may be of any age.
            if file.max_age.replace(DurationSpec(duration::MAX)).is_some() {
                return Err(ConfigError::UnusedMaxAge);
            }
            // A config of version 1 may have these here, where they mean nothing.
            (self.tls, self.expect) = (None, None);
        }
        Ok(Progress { check: Some(self.resolve(defaults)?), pattern })
    }

    pub fn resolve(self, defaults: &CheckDefaults) -> Result<Check, ConfigError> {
        if self.pattern.is_some() {
            return Err(ConfigError::OnlyForProgress);
        }
        if defaults.files_must_exist
            && let Some((key, path)) = self.files().find(|(_, path)| !path.is_file())
        {
            return Err(ConfigError::MissingFile(path.clone()).under(key));
        }
        let retry_policy = self.retry_policy(defaults)?;
        // Each handler takes the options that it can use. Any left over would be silently ignored.
        let mut tls = self.tls.map(TlsSpec::resolve).transpose()?;
        let mut expect = self.expect.map(ExpectSpec::resolve).transpose()?;
        let host = &defaults.app_host;
        let target = match (self.http_get, self.tcp_socket, self.grpc, self.file) {
            (None, None, None, None) => {
                let ExecAction { command } = self.exec.ok_or(ConfigError::NotOneHandler)?;
                validate_command(&command).map_err(|error| error.under("exec.command"))?;
                Target::Exec(command.into_iter().map(Secret).collect())
            }
            _ if self.exec.is_some() => return Err(ConfigError::NotOneHandler),
            (Some(get), None, None, None) => {
                let mut http = get.resolve(host)?;
                http.tls = tls.take_if(|_| http.location.https).unwrap_or_default();
                http.expect = expect.take().unwrap_or_default();
                Target::Http(http.into())
            }
            (None, Some(tcp), None, None) => Target::Tcp(address(tcp.host, tcp.port, host)?),
            (None, None, Some(grpc), None) => Target::Grpc(Box::new(Grpc {
                address: address(grpc.host, grpc.port, host)?,
                service: grpc.service.unwrap_or_default(),
                tls: (grpc.mode == Some(Mode::Tls)).then(|| tls.take().unwrap_or_default()),
            })),
            (None, None, None, Some(File { path, max_age })) => {
                let max_age = max_age.map(|age| age.0).filter(|age| age.as_millis() > 0);
                Target::File(Heartbeat { path, max_age: max_age.ok_or(ConfigError::NoMaxAge)? })
            }
            _ => return Err(ConfigError::NotOneHandler),
        };
        match (tls, expect) {
            (Some(_), _) => Err(ConfigError::UnusedTls),
            (_, Some(_)) => Err(ConfigError::UnusedExpect),
            (None, None) => Ok(Check { target, retry_policy }),
        }
    }

    /// The files that it reads for each attempt, by their keys.
    fn files(&self) -> impl Iterator<Item = (&str, &PathBuf)> {
        let headers = self.http_get.iter().flat_map(|get| get.http_headers.iter().flatten());
        let tls = self.tls.iter().flat_map(|it| {
            [("caFile", &it.ca_file), ("certFile", &it.cert_file), ("keyFile", &it.key_file)]
        });
        let all = tls.chain(headers.map(|it| ("valueFile", &it.value_file)));
        all.filter_map(|(key, path)| Some((key, path.as_ref()?)))
    }

    fn retry_policy(&self, defaults: &CheckDefaults) -> Result<RetryPolicy, ConfigError> {
        let policy = defaults.retry_policy.with_timeout(self.timeout.map(|timeout| timeout.0));
        let retries = self.retries.unwrap_or(policy.retries);
        if policy.timeout > duration::MAX {
            return Err(DurationError::TooLong.into());
        }
        if policy.timeout.as_millis() == 0 {
            return Err(ConfigError::from(DurationError::Zero).under("timeout"));
        }
        if retries > RetryPolicy::MAX_RETRIES {
            return Err(ConfigError::Expected("at most 100").under("retries"));
        }
        Ok(RetryPolicy { retries, ..policy })
    }
}

impl HttpGet {
    pub fn resolve(self, app_host: &str) -> Result<Http, ConfigError> {
        let headers = self.http_headers.into_iter().flatten().map(HttpHeader::resolve);
        Ok(Http {
            location: Location {
                https: self.scheme == Some(Scheme::Https),
                address: address(self.host, self.port, app_host)?,
                target: request_target::from_probe_path(&self.path.unwrap_or_default())?,
            },
            h2c: self.protocol == Some(Protocol::Http2),
            headers: headers.collect::<Result<_, _>>()?,
            tls: Tls::default(),
            expect: Expect::default(),
        })
    }
}

impl HttpHeader {
    fn resolve(self) -> Result<Header, ConfigError> {
        // A whole `Name: secret` line may have been put in `name`, so a bad one is not repeated.
        let name = HeaderName::try_from(self.name).map_err(|_| ConfigError::HeaderName)?;
        let value = self.value.unwrap_or_default();
        if HeaderValue::from_bytes(value.as_bytes()).is_err() {
            return Err(ConfigError::HeaderValue(name));
        }
        Ok(Header { name, value: Secret(value), file: self.value_file })
    }
}

impl ExpectSpec {
    fn resolve(self) -> Result<Expect, ConfigError> {
        let json = self.json.unwrap_or_default();
        if let Some(key) = json.keys().find(|key| !key.is_empty() && !key.starts_with('/')) {
            return Err(ConfigError::JsonPointer(key.clone()));
        }
        let statuses = self.status.into_iter().flatten().map(status_range);
        let statuses = statuses.collect::<Result<_, _>>()?;
        Ok(Expect { statuses, body: self.body, json: Vec::from_iter(json) })
    }
}

impl TlsSpec {
    fn resolve(self) -> Result<Tls, ConfigError> {
        if self.cert_file.is_some() != self.key_file.is_some() {
            return Err(ConfigError::HalfAnIdentity);
        }
        let server_name = self.server_name.as_deref().map(parse_host).transpose();
        Ok(Tls {
            ca_file: self.ca_file,
            identity: self.cert_file.zip(self.key_file),
            server_name: server_name.map_err(|error| error.under("tls.serverName"))?,
        })
    }
}

/// The kubelet dials the pod's IP for a handler with no host (`runProbe` in
/// pkg/kubelet/prober/prober.go).
fn address(
    host: Option<String>,
    port: NumberOrText,
    app_host: &str,
) -> Result<Address, ConfigError> {
    let host = host.as_deref().filter(|host| !host.is_empty()).unwrap_or(app_host);
    let port = port.into_text();
    Ok(Address {
        host: parse_host(host).map_err(|error| error.under("host"))?,
        port: port.parse().ok().filter(|port| *port != 0).ok_or(ConfigError::Port(port))?,
    })
}

/// Reads a name or an IP address, in brackets or not.
pub fn parse_host(text: &str) -> Result<String, ConfigError> {
    let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let is_valid =
        bare.parse::<IpAddr>().is_ok() || (!bare.is_empty() && bare.chars().all(is_name));
    is_valid.then(|| bare.to_owned()).ok_or(ConfigError::Host)
}

fn status_range(status: NumberOrText) -> Result<RangeInclusive<u16>, ConfigError> {
    let text = status.into_text();
    let (low, high) = text.split_once('-').unwrap_or((&text, &text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low @ 200..600), Ok(high @ 200..600)) if low <= high => Ok(low..=high),
        _ => Err(ConfigError::StatusRange(text)),
    }
}

pub const ACTIVITY: &str = "activity";

#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Progress"))]
#[serde(rename_all = "lowercase")]
pub enum ProgressSpec {
    /// The app's own CPU time or disk I/O.
    Activity,
    #[serde(untagged)]
    Check(Box<CheckSpec>),
}

impl ProgressSpec {
    pub fn check(&self) -> Option<&CheckSpec> {
        match self {
            Self::Activity => None,
            Self::Check(check) => Some(check),
        }
    }

    pub fn resolve(self, defaults: &CheckDefaults) -> Result<Progress, ConfigError> {
        match self {
            Self::Activity => Ok(Progress { check: None, pattern: None }),
            Self::Check(check) => check.resolve_progress(defaults),
        }
    }
}

/// An untagged enum would lose the place and the words of an error within the check.
impl<'de> Deserialize<'de> for ProgressSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(WordOrCheck)
    }
}

struct WordOrCheck;

impl<'de> Visitor<'de> for WordOrCheck {
    type Value = ProgressSpec;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("`activity`, or a check such as {httpGet: {path: /progress, port: 8080}}")
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<ProgressSpec, E> {
        // The text is not repeated, because it may be a URL with a password.
        let expected = || E::custom(format!("expected {}", &self as &dyn de::Expected));
        (word == ACTIVITY).then_some(ProgressSpec::Activity).ok_or_else(expected)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<ProgressSpec, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(fields)).map(ProgressSpec::Check)
    }
}

/// As JSON. It has to fit into the resident's pipe with room to spare.
const MAX_BYTES: usize = 16 * 1024;

/// Reads a JSON array, as in a Dockerfile's exec form.
pub fn parse_command(json: &str) -> Result<Vec<String>, ConfigError> {
    let words: Vec<String> = serde_json::from_str(json).unwrap_or_default();
    validate_command(&words).map(|()| words)
}

pub fn validate_command(words: &[String]) -> Result<(), ConfigError> {
    if words.first().is_none_or(String::is_empty) || words.iter().any(|word| word.contains('\0')) {
        return Err(ConfigError::Expected(
            r#"a JSON array of strings, such as ["pg_isready", "-q"]"#,
        ));
    }
    let fits = serde_json::to_string(words).is_ok_and(|json| json.len() <= MAX_BYTES);
    fits.then_some(())
        .ok_or(ConfigError::Expected("a command of at most 16 KiB; put the rest in a script"))
}

/// Mirrors `Expand` in third_party/forked/golang/expansion/expand.go: `$(NAME)` becomes the value
/// of that variable, and stays if there is none. `$$` becomes `dollar`.
pub fn expand(word: &str, dollar: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let (mut expanded, mut rest) = (String::new(), word);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inside| inside.split_once(')'));
        let (text, next) = match (after.strip_prefix('$'), reference) {
            (Some(next), _) => (dollar.into(), next),
            (_, Some((name, next))) => {
                (value_of(name).unwrap_or_else(|| format!("$({name})")), next)
            }
            _ => ("$".into(), after),
        };
        expanded.extend([before, &text]);
        rest = next;
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_expanded_as_by_the_kubelet() {
        for (word, expanded) in [
            ("a$(A)b$(A)", "a1b1"),
            ("$$(A) $$$(A) $$$$", "$(A) $1 $$"),
            ("$(B) $(echo $$) $()", "$(B) $(echo $$) $()"),
            ("$A ${A} $é $(A $", "$A ${A} $é $(A $"),
            ("$($(A))", "$($(A))"),
        ] {
            assert_eq!(expand(word, "$", |name| (name == "A").then(|| "1".into())), expanded);
        }
    }
}
