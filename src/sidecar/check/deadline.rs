//! When a check must end.

use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use crate::api::duration::millis;

/// Time added to a running check, so that a caller who joins it late gets a whole timeout too.
#[derive(Default)]
pub struct Extension(AtomicU64);

impl Extension {
    pub fn raise_to(&self, time: Duration) {
        self.0.fetch_max(millis(time), Relaxed);
    }
}

#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    first: Instant,
    extension: &'a Extension,
}

impl<'a> Deadline<'a> {
    pub fn after(timeout: Duration, extension: &'a Extension) -> Self {
        Self { first: Instant::now() + timeout, extension }
    }

    pub fn instant(self) -> Instant {
        self.first + Duration::from_millis(self.extension.0.load(Relaxed))
    }

    /// The work's result, or `None` if the deadline came first.
    pub async fn bound<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            let instant = self.instant();
            match timeout_at(instant, &mut work).await {
                Ok(result) => return Some(result),
                Err(_) if self.instant() == instant => return None,
                Err(_) => {}
            }
        }
    }
}
