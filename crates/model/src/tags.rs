//! The facts about a probe's kill that `advise` goes by.
//!
//! Our line in the app's termination message is all that the controller gets from a sidecar. Its words
//! are for people and may change, so the line ends with these tags, as in `… timed out [symptom=hung]`.
//! Pods keep their sidecar when the controller is upgraded, so a tag must not be renamed.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::Cause;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tags {
    pub symptom: Option<Symptom>,
    pub limit: Option<BootLimit>,
}

/// How the probe's last check failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Symptom {
    Refused,
    NotFound,
    /// It got a 503, or an answer that may just say that the app is starting, as a body or a command can.
    Unavailable,
    /// It got any other answer that fails, such as a 401 or a 500.
    BadAnswer,
    TimedOut,
    /// It timed out while the app used no CPU.
    Hung,
    /// It timed out while the app was throttled.
    Throttled,
}

impl Symptom {
    /// `None` if the cause is not about the app's answer.
    pub fn of(cause: Cause, http_status: Option<u16>) -> Option<Self> {
        Some(match (cause, http_status) {
            (Cause::ConnectionRefused | Cause::ConnectionReset, _) => Self::Refused,
            (Cause::Timeout, _) => Self::TimedOut,
            (Cause::BadStatus, Some(404)) => Self::NotFound,
            (Cause::BadStatus | Cause::Throttled, Some(503))
            | (Cause::NotServing | Cause::GrpcError | Cause::BodyMismatch, _)
            | (Cause::ExecFailed | Cause::Stale, _) => Self::Unavailable,
            (Cause::BadStatus | Cause::Throttled | Cause::BadResponse | Cause::Tls, _)
            | (Cause::UnknownService | Cause::NoHealthService, _) => Self::BadAnswer,
            _ => return None,
        })
    }

    /// Whether an app that is still booting would fail in this way.
    pub fn fits_a_boot(self) -> bool {
        !matches!(self, Self::NotFound | Self::BadAnswer)
    }
}

/// The setting that has ended a boot. `enforce-after` is not among them, because from then on
/// liveness fails like any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum BootLimit {
    StartupDeadline,
    StallTimeout,
    EnforceIfIdle,
}

/// Each tag has a space before it, so that they can follow a message.
impl fmt::Display for Tags {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.symptom.iter().try_for_each(|symptom| write!(f, " [symptom={symptom}]"))?;
        self.limit.iter().try_for_each(|limit| write!(f, " [limit={limit}]"))
    }
}

impl Tags {
    /// Splits a line into its message and its tags.
    pub fn split_off(mut line: &str) -> (&str, Self) {
        let limit = take_last(&mut line, "limit");
        let symptom = take_last(&mut line, "symptom");
        (line, Self { symptom, limit })
    }
}

fn take_last<T: FromStr>(line: &mut &str, key: &str) -> Option<T> {
    let (rest, value) = line.strip_suffix(']')?.rsplit_once(&format!(" [{key}="))?;
    value.parse().ok().inspect(|_| *line = rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_read_back_from_the_end_of_a_line_and_from_nowhere_else() {
        let message = "answered 503: [symptom=hung] [limit=none]";
        for (symptom, limit, written) in [
            (None, None, ""),
            (Some(Symptom::NotFound), None, " [symptom=not_found]"),
            (None, Some(BootLimit::StallTimeout), " [limit=stall-timeout]"),
            (
                Some(Symptom::Refused),
                Some(BootLimit::EnforceIfIdle),
                " [symptom=refused] [limit=enforce-if-idle]",
            ),
        ] {
            let tags = Tags { symptom, limit };
            assert_eq!(tags.to_string(), written);
            assert_eq!(Tags::split_off(&format!("{message}{written}")), (message, tags));
        }
    }
}
