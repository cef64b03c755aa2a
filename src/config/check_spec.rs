//! One check in the config file: a Kubernetes handler, and what we add to it.

use std::{collections::BTreeMap, ops::RangeInclusive, path::PathBuf, time::Duration};

use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    check::{
        Address, Check, Expect, Grpc, Header, Http, Location, Pattern, RetryPolicy, Secret, Target,
        Tls,
    },
    check_url,
    container::{Progress, ProgressSource},
    file::Defaults,
    flags::MAX_RETRIES,
    request_target,
};
use crate::api::duration;

/// A check: exactly one of httpGet, tcpSocket and grpc (or, under `progress`, file).
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Check"))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CheckSpec {
    /// Shown in reports and metrics.
    pub name: Option<String>,
    http_get: Option<HttpGet>,
    tcp_socket: Option<TcpSocket>,
    grpc: Option<GrpcAction>,
    /// Under `progress` only: a file whose size or content changes.
    file: Option<File>,
    /// Under `progress` only: count just this regular expression's last match.
    pattern: Option<String>,
    /// Read only to explain why it can't work here.
    #[cfg_attr(test, schemars(skip))]
    exec: Option<IgnoredAny>,
    /// Time for the check with all its retries, such as 2s. Default: --timeout.
    timeout: Option<String>,
    /// Further attempts when one gets no answer. Default: --retries.
    retries: Option<u32>,
    expect: Option<ExpectSpec>,
    tls: Option<TlsSpec>,
}

/// Kubernetes' httpGet handler.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HttpGet {
    path: Option<String>,
    port: NumberOrText,
    /// Default: --app-host.
    host: Option<String>,
    scheme: Option<Scheme>,
    /// HTTP2 without TLS is h2c.
    protocol: Option<Protocol>,
    http_headers: Option<Vec<HttpHeader>>,
}

#[derive(Deserialize, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
enum Scheme {
    Http,
    Https,
}

#[derive(Deserialize, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
enum Protocol {
    Http1,
    Http2,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct HttpHeader {
    name: String,
    value: Option<String>,
    /// A file, read afresh for each check and appended to `value`.
    value_file: Option<PathBuf>,
}

/// Kubernetes' tcpSocket handler.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct TcpSocket {
    port: NumberOrText,
    /// Default: --app-host.
    host: Option<String>,
}

/// Kubernetes' grpc handler.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct GrpcAction {
    port: NumberOrText,
    service: Option<String>,
    mode: Option<Mode>,
    /// Default: --app-host.
    host: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
enum Mode {
    Plaintext,
    #[serde(rename = "TLS")]
    Tls,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct File {
    path: PathBuf,
}

/// What an HTTP answer must look like.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Expect"))]
#[serde(deny_unknown_fields)]
struct ExpectSpec {
    /// Codes, and ranges such as "200-299". Default: 200-399.
    status: Option<Vec<NumberOrText>>,
    /// A regular expression that the first 10 KiB of the body must match.
    body: Option<String>,
    /// JSON pointers, such as /status, and the value that each must lead to.
    json: Option<BTreeMap<String, serde_json::Value>>,
}

/// PEM files, read afresh for each check.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Tls"))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct TlsSpec {
    /// Verify the app's certificate against this CA. Default: accept any, as the kubelet does.
    ca_file: Option<PathBuf>,
    /// A client certificate; needs keyFile.
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    /// The name to send and to verify. Default: the host.
    server_name: Option<String>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "expected a whole number")]
enum NumberOrText {
    Number(i64),
    Text(String),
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
    pub fn into_progress(mut self, defaults: &Defaults) -> Result<Progress, String> {
        let pattern = self
            .pattern
            .take()
            .map(|text| Pattern::parse(&text).map_err(|e| format!("pattern: {e}")));
        let has_handler =
            self.http_get.is_some() || self.tcp_socket.is_some() || self.grpc.is_some();
        let source = match self.file.take() {
            Some(_) if has_handler => {
                return Err("progress takes a file or a handler, not both".into());
            }
            Some(File { path }) => {
                ProgressSource::File { path, timeout: self.retry_policy(defaults)?.timeout }
            }
            None => ProgressSource::Check(self.into_check(defaults)?),
        };
        Ok(Progress { source, pattern: pattern.transpose()? })
    }

    pub fn into_check(self, defaults: &Defaults) -> Result<Check, String> {
        if self.exec.is_some() {
            return Err("an exec handler can only run in the app's own container; make its probe \
                        `readylatch probe live|ready|startup -- COMMAND` instead"
                .into());
        }
        if self.file.is_some() || self.pattern.is_some() {
            return Err(
                "`file` and `pattern` belong under `progress`; for a body, use `expect`".into()
            );
        }
        let retry_policy = self.retry_policy(defaults)?;
        // Each handler takes the options that it can use. Any left over would be silently ignored.
        let mut tls = self.tls.map(TlsSpec::validate).transpose()?;
        let mut expect = self.expect.map(ExpectSpec::validate).transpose()?;
        let host = &defaults.app_host;
        let target = match (self.http_get, self.tcp_socket, self.grpc) {
            (Some(get), None, None) => {
                let http = get.validate(host)?;
                let tls = tls.take_if(|_| http.location.https).unwrap_or_default();
                Target::Http(Box::new(Http {
                    tls,
                    expect: expect.take().unwrap_or_default(),
                    ..http
                }))
            }
            (None, Some(tcp), None) => Target::Tcp(address(tcp.host, tcp.port, host)?),
            (None, None, Some(grpc)) => Target::Grpc(Box::new(Grpc {
                address: address(grpc.host, grpc.port, host)?,
                service: grpc.service.unwrap_or_default(),
                tls: (grpc.mode == Some(Mode::Tls)).then(|| tls.take().unwrap_or_default()),
            })),
            _ => return Err("a check takes exactly one of httpGet, tcpSocket and grpc".into()),
        };
        match (tls, expect) {
            (Some(_), _) => {
                Err("`tls` needs httpGet with `scheme: HTTPS`, or grpc with `mode: TLS`".into())
            }
            (_, Some(_)) => Err("`expect` needs httpGet".into()),
            (None, None) => Ok(Check { target, retry_policy }),
        }
    }

    fn retry_policy(&self, defaults: &Defaults) -> Result<RetryPolicy, String> {
        let timeout: Option<Duration> = (self.timeout.as_deref().map(duration::parse_positive))
            .transpose()
            .map_err(|error| format!("timeout: {error}"))?;
        if self.retries > Some(MAX_RETRIES) {
            return Err(format!("retries: at most {MAX_RETRIES}"));
        }
        Ok(RetryPolicy {
            timeout: timeout.unwrap_or(defaults.retry_policy.timeout),
            retries: self.retries.unwrap_or(defaults.retry_policy.retries),
        })
    }
}

impl HttpGet {
    pub fn validate(self, app_host: &str) -> Result<Http, String> {
        let headers = self.http_headers.into_iter().flatten().map(HttpHeader::validate);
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
    fn validate(self) -> Result<Header, String> {
        // A whole `Name: secret` line may have been put in `name`, so a bad one is not repeated.
        let name = HeaderName::try_from(self.name)
            .map_err(|_| "httpHeaders: a name holds a space, a colon or the like; give `name` and `value` apart")?;
        let value = self.value.unwrap_or_default();
        if HeaderValue::from_bytes(value.as_bytes()).is_err() {
            return Err(format!(
                "httpHeaders: the value of {name} holds a line break or control character"
            ));
        }
        Ok(Header { name, value: Secret(value), file: existing("valueFile", self.value_file)? })
    }
}

impl ExpectSpec {
    fn validate(self) -> Result<Expect, String> {
        let json = Vec::from_iter(self.json.unwrap_or_default());
        if let Some((key, _)) =
            json.iter().find(|(key, _)| !key.is_empty() && !key.starts_with('/'))
        {
            return Err(format!(
                "expect.json: keys are JSON pointers; write `/{}`",
                key.replace('.', "/")
            ));
        }
        let statuses =
            self.status.into_iter().flatten().map(|status| status_range(&status.into_text()));
        let body = self.body.as_deref().map(Pattern::parse).transpose();
        Ok(Expect {
            statuses: statuses.collect::<Result<_, _>>()?,
            body: body.map_err(|error| format!("expect.body: {error}"))?,
            json,
        })
    }
}

impl TlsSpec {
    fn validate(self) -> Result<Tls, String> {
        let identity =
            match (existing("certFile", self.cert_file)?, existing("keyFile", self.key_file)?) {
                (Some(certificate), Some(key)) => Some((certificate, key)),
                (None, None) => None,
                _ => return Err("tls: certFile and keyFile go together".into()),
            };
        let server_name = self.server_name.as_deref().map(check_url::parse_host).transpose();
        Ok(Tls {
            ca_file: existing("caFile", self.ca_file)?,
            identity,
            server_name: server_name.map_err(|error| format!("tls.serverName: {error}"))?,
        })
    }
}

fn address(host: Option<String>, port: NumberOrText, app_host: &str) -> Result<Address, String> {
    let host = host.filter(|host| !host.is_empty()).unwrap_or_else(|| app_host.to_owned());
    let port = port.into_text();
    Ok(Address {
        host: check_url::parse_host(&host).map_err(|error| format!("host: {error}"))?,
        port: port.parse().ok().filter(|port| *port != 0).ok_or_else(|| {
            format!("port `{port}` is not a number from 1 to 65535; the sidecar can't look up a port's name")
        })?,
    })
}

fn status_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low @ 200..600), Ok(high @ 200..600)) if low <= high => Ok(low..=high),
        _ => Err(format!(
            "expect.status: `{text}` is not a code from 200 to 599, or a range such as 200-299"
        )),
    }
}

/// A misspelt path is better found at start than by the first probe.
fn existing(key: &str, path: Option<PathBuf>) -> Result<Option<PathBuf>, String> {
    match &path {
        Some(path) if !path.is_file() => Err(format!(
            "{key}: {} is not a file; is it mounted in the sidecar too?",
            path.display()
        )),
        _ => Ok(path),
    }
}
