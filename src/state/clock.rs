//! The clock of saved timers.

use rustix::time::{ClockId, clock_gettime};

use crate::gate::MonotonicMs;

/// Every process on the node shares this clock, and nobody can set it.
pub fn now() -> MonotonicMs {
    let time = clock_gettime(ClockId::Monotonic);
    MonotonicMs(u64::try_from(time.tv_sec * 1000 + time.tv_nsec / 1_000_000).unwrap_or_default())
}
