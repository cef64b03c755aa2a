//! The clock of saved timers, and what its readings are on the wall clock.

use std::time::SystemTime;

use rustix::time::{ClockId, clock_gettime};

use crate::gate::MonotonicMs;

/// Every process on the node shares this clock, and nobody can set it.
pub fn now() -> MonotonicMs {
    let time = clock_gettime(ClockId::Monotonic);
    MonotonicMs(u64::try_from(time.tv_sec * 1000 + time.tv_nsec / 1_000_000).unwrap_or_default())
}

/// When that was, by the wall clock as it is set now.
#[expect(clippy::disallowed_methods, reason = "no timer depends on the result")]
pub fn wall_time(at: MonotonicMs) -> SystemTime {
    let (now, wall) = (now(), SystemTime::now());
    let moved =
        if at > now { wall.checked_add(at.since(now)) } else { wall.checked_sub(now.since(at)) };
    moved.unwrap_or(wall)
}
