//! The wall clock, which the API server's timestamps and a certificate's expiry go by.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The time since 1970.
pub type UnixTime = Duration;

#[expect(clippy::disallowed_methods, reason = "other machines' timestamps are compared with it")]
pub fn now() -> UnixTime {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// `None` if it is not in RFC 3339, as an empty text is not.
pub fn parse(timestamp: &str) -> Option<UnixTime> {
    humantime::parse_rfc3339(timestamp).ok()?.duration_since(UNIX_EPOCH).ok()
}

/// In whole seconds, as Kubernetes writes it.
pub fn timestamp(time: UnixTime) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + time).to_string()
}
