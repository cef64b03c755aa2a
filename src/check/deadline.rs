//! The time by which a check has to end, which its callers may put off.

use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use model::{config::RetryPolicy, duration::millis};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// What the callers of a running check add to its time.
#[derive(Default)]
pub(crate) struct Extension {
    added_ms: AtomicU64,
    waiters: watch::Sender<()>,
}

/// A patient check goes on for as long as one of these exists.
pub(crate) type Waiter = watch::Receiver<()>;

impl Extension {
    /// So that a caller who joins late gets a whole timeout too.
    pub(crate) fn raise_to(&self, time: Duration) {
        self.added_ms.fetch_max(millis(time), Relaxed);
    }

    pub(crate) fn waiter(&self) -> Waiter {
        self.waiters.subscribe()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Deadline<'a> {
    first: Instant,
    is_patient: bool,
    extension: &'a Extension,
}

impl<'a> Deadline<'a> {
    pub(crate) fn of(policy: RetryPolicy, extension: &'a Extension) -> Self {
        Self { first: Instant::now() + policy.timeout, is_patient: policy.is_patient, extension }
    }

    pub(crate) fn instant(self) -> Instant {
        self.first + Duration::from_millis(self.extension.added_ms.load(Relaxed))
    }

    /// The work's result, or `None` if the deadline came first.
    pub(crate) async fn bound<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            let instant = self.instant();
            match timeout_at(instant, &mut work).await {
                Ok(result) => return Some(result),
                Err(_) if self.instant() == instant => break,
                Err(_) => {}
            }
        }
        tokio::select! {
            result = work, if self.is_patient => Some(result),
            () = self.extension.waiters.closed(), if self.is_patient => None,
            else => None,
        }
    }
}
