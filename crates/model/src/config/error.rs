//! What can be wrong with a flag's value, a config or an annotation. No variant holds text that
//! may be a secret, such as a check's URL or a header's value.

use std::path::PathBuf;

use http::{header::HeaderName, uri::InvalidUri};

use crate::{UnknownProbe, duration::DurationError};

const CHECK_FORMS: &str = "write http://HOST:PORT/PATH, https://…, h2c://…, tcp://HOST:PORT, \
                           grpc://HOST:PORT[/SERVICE], grpcs://…, file:///PATH?max-age=D or \
                           exec:[\"PROGRAM\", …]";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    // Where another error is.
    #[error("line {line}, column {column}: {source}")]
    At { line: u64, column: u64, source: Box<Self> },
    #[error("{key}: {source}")]
    Under { key: String, source: Box<Self> },

    // The file as a whole.
    #[error("{0}")]
    Syntax(String),
    #[error("{0}; a config is plain YAML or JSON with `version: 1` and `containers`")]
    NotAConfig(String),
    #[error("larger than the limit of 1 MiB")]
    TooLarge,
    #[error("too large or too deep once aliases are expanded (the limit is {0} values)")]
    TooManyValues(usize),
    #[error("this release reads `version: 1` only")]
    UnknownVersion,
    #[error("`containers` is empty; name at least one")]
    NoContainers,
    #[error("unknown key `{key}`{note}; {suggestion}")]
    UnknownKey { key: String, note: &'static str, suggestion: String },

    // A container's settings.
    #[error("unknown setting; {0}")]
    UnknownSetting(String),
    #[error("this is a setting of the whole pod, and can't be set for one container")]
    NotPerContainer,
    #[error("a container's name is 1 to 63 lower-case letters, digits and dashes")]
    ContainerName,
    #[error("`progress` needs `stall-timeout` (in a config, stallTimeout)")]
    NoStallTimeout,
    #[error("`stall-timeout` (in a config, stallTimeout) needs `progress`")]
    NoProgress,
    #[error("a hold on progress needs `progress` and `stall-timeout`")]
    NoProgressToHoldOn,
    #[error("`progress-pattern` needs `progress`, with a file or a check that gives text")]
    NoTextToMatch,
    #[error("readinessFollowsLiveness is for an app with no readiness check; remove one of them")]
    TwoKindsOfReadiness,
    #[error("two checks are named `{0}`; rename one")]
    DuplicateCheck(String),

    // A check in the file.
    #[error("a check takes exactly one of httpGet, tcpSocket, grpc, exec and file")]
    NotOneHandler,
    #[error("`pattern` belongs under `progress`; for a body, use `expect`")]
    OnlyForProgress,
    #[error("give the file a max-age above zero, as in file:///PATH?max-age=30s (`maxAge: 30s`)")]
    NoMaxAge,
    #[error("a progress file takes no max-age; `stall-timeout` says how long it may stand still")]
    UnusedMaxAge,
    #[error("`tls` needs httpGet with `scheme: HTTPS`, or grpc with `mode: TLS`")]
    UnusedTls,
    #[error("`expect` needs httpGet")]
    UnusedExpect,
    #[error("tls: certFile and keyFile go together")]
    HalfAnIdentity,
    #[error(
        "httpHeaders: a name holds a space, a colon or the like; give `name` and `value` apart"
    )]
    HeaderName,
    #[error("httpHeaders: the value of {0} holds a line break or control character")]
    HeaderValue(HeaderName),
    #[error("expect.json: keys are JSON pointers; write `/{}`", .0.replace('.', "/"))]
    JsonPointer(String),
    #[error("expect.status: `{0}` is not a code from 200 to 599, or a range such as 200-299")]
    StatusRange(String),
    #[error("port `{0}` is not a number from 1 to 65535; the sidecar can't look up a port's name")]
    Port(String),
    #[error("{0} is not a file; is it mounted in the sidecar too?")]
    MissingFile(PathBuf),

    // A check as a URL.
    #[error("not a check; {CHECK_FORMS}")]
    NotAUrl,
    #[error("unknown kind of check; {CHECK_FORMS}")]
    UnknownScheme,
    #[error("{0}; {CHECK_FORMS}")]
    Url(#[from] url::ParseError),
    #[error("a port from 1 to 65535 is needed, as in {0}://127.0.0.1:8080")]
    NoPort(String),
    #[error("a {0} check takes no user or password")]
    UnusedLogin(String),
    #[error("a tcp check takes no path; write tcp://HOST:PORT")]
    UnusedPath,

    // A single value.
    #[error("use {0}")]
    Expected(&'static str),
    #[error("expected a host name or an IP address, with no scheme or port")]
    Host,
    #[error("the path can't be sent: {0}")]
    Path(#[from] InvalidUri),
    #[error("not a usable regular expression: {0}")]
    Pattern(#[from] regex_lite::Error),
    #[error(transparent)]
    Duration(#[from] DurationError),
    #[error(transparent)]
    Probe(#[from] UnknownProbe),
}

impl ConfigError {
    pub fn at(self, place: serde_saphyr::Location) -> Self {
        match place.line() {
            // A value that came from a flag or from inject has no place in a file.
            0 => self,
            line => Self::At { line, column: place.column(), source: self.into() },
        }
    }

    pub fn under(self, key: &str) -> Self {
        Self::Under { key: key.into(), source: self.into() }
    }
}
