//! The wall clock, which the API server's timestamps and a certificate's expiry go by.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The time since 1970.
pub(crate) type UnixTime = Duration;

#[expect(clippy::disallowed_methods, reason = "other machines' timestamps are compared with it")]
pub(crate) fn now() -> UnixTime {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// `None` if it is not in RFC 3339, as an empty text is not.
pub(crate) fn parse(timestamp: &str) -> Option<UnixTime> {
    humantime::parse_rfc3339(timestamp).ok()?.duration_since(UNIX_EPOCH).ok()
}

/// What is left of a time once it has been stored.
pub(crate) fn whole_seconds(time: UnixTime) -> UnixTime {
    Duration::from_secs(time.as_secs())
}

/// In whole seconds, as Kubernetes writes it.
pub(crate) fn timestamp(time: UnixTime) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + time).to_string()
}

/// For serde's `with`.
pub(crate) mod rfc3339 {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::time::{self, UnixTime};

    pub(crate) fn serialize<S: Serializer>(at: &UnixTime, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&time::timestamp(*at))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<UnixTime, D::Error> {
        time::parse(&String::deserialize(from)?).ok_or(D::Error::custom("not a time in RFC 3339"))
    }
}
