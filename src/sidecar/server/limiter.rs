//! Ties the [`Table`] to real connections: each holds a [`Permit`], and closes when it loses it.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::table::{HTTP2_WEIGHT, Table};
use crate::sidecar::monitor::lock;

const MAX_WEIGHT: usize = 256;
/// The time to send a whole request, or to begin the next one. hyper's own limit on a head does
/// not cover the wait for the first bytes, a body, or HTTP/2.
const MAX_IDLE: Duration = Duration::from_secs(5);

/// Nothing is ever sent: to drop an entry's sender is to tell its connection to close.
type SharedTable = Arc<Mutex<Table<oneshot::Sender<()>>>>;

pub struct ConnectionLimiter(SharedTable);

/// A connection's place in the table.
#[derive(Clone)]
pub struct Permit {
    table: SharedTable,
    id: u64,
}

/// Frees the place when it is dropped.
pub struct Expiry {
    permit: Permit,
    evicted: oneshot::Receiver<()>,
}

/// While this exists, its connection is not idle.
pub struct InFlight(Permit);

impl ConnectionLimiter {
    pub fn new() -> Self {
        // Half the descriptors are kept for checks and files.
        let limit = getrlimit(Resource::Nofile).current.and_then(|it| usize::try_from(it).ok());
        let capacity = (limit.unwrap_or(usize::MAX) / 2).clamp(HTTP2_WEIGHT, MAX_WEIGHT);
        Self(Arc::new(Mutex::new(Table::new(capacity))))
    }

    pub fn admit(&self, address: Option<IpAddr>) -> (Permit, Expiry) {
        let (handle, evicted) = oneshot::channel();
        let id = lock(&self.0).insert(address, handle, Instant::now());
        let permit = Permit { table: self.0.clone(), id };
        (permit.clone(), Expiry { permit, evicted })
    }

    /// There are more connections than a kubelet and a scraper would make.
    pub fn is_busy(&self) -> bool {
        lock(&self.0).percent_full() > 12
    }

    pub fn is_half_full(&self) -> bool {
        lock(&self.0).percent_full() > 50
    }

    pub fn has_requests(&self) -> bool {
        lock(&self.0).has_requests()
    }

    pub fn evict_one(&self) {
        lock(&self.0).evict(None, Instant::now());
    }
}

impl Permit {
    pub fn count_as_http2(&self) {
        lock(&self.table).raise_weight(self.id, HTTP2_WEIGHT, Instant::now());
    }

    pub fn begin_request(self) -> InFlight {
        lock(&self.table).begin_request(self.id);
        InFlight(self)
    }
}

impl Expiry {
    /// Returns once the connection has to close, and says why.
    pub async fn reached(&mut self) -> &'static str {
        loop {
            let Permit { table, id } = &self.permit;
            let deadline = lock(table).idle_since(*id, Instant::now()) + MAX_IDLE;
            if deadline <= Instant::now() {
                return "it was idle";
            }
            if timeout_at(deadline, &mut self.evicted).await.is_ok() {
                return "it was evicted";
            }
        }
    }
}

impl Drop for Expiry {
    fn drop(&mut self) {
        lock(&self.permit.table).remove(self.permit.id);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        lock(&self.0.table).end_request(self.0.id, Instant::now());
    }
}
