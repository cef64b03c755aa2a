//! The clock of saved timers, and what its readings are on the wall clock.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use model::MonotonicMs;

#[cfg(test)]
pub(crate) use crate::monitor::tests::now;

/// Every process on the node shares this clock, and nobody can set it.
#[cfg(not(test))]
pub(crate) fn now() -> MonotonicMs {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    MonotonicMs(u64::try_from(time.tv_sec * 1000 + time.tv_nsec / 1_000_000).unwrap_or_default())
}

/// When that was, by the wall clock as it is set now.
#[expect(clippy::disallowed_methods, reason = "no timer depends on the result")]
pub(crate) fn wall_time(at: MonotonicMs) -> SystemTime {
    let (now, wall) = (now(), SystemTime::now());
    let moved =
        if at > now { wall.checked_add(at.since(now)) } else { wall.checked_sub(now.since(at)) };
    moved.unwrap_or(wall)
}

/// The same in RFC 3339, which can hold only the years from 1970 to 9999.
pub(crate) fn timestamp(at: MonotonicMs) -> String {
    let latest = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(wall_time(at).clamp(UNIX_EPOCH, latest)).to_string()
}
