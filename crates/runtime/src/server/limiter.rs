//! Bounds the number of connections, and the time that each may be idle.
//!
//! Anyone on the pod network can connect, and the kubelet must still get in. A semaphore would
//! lock it out, so a new connection is always admitted, and a full [`Table`] evicts another.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::lock;

/// The time to send a whole request, or to begin the next one. hyper's own limit on a head does
/// not cover the wait for the first bytes, a body, or HTTP/2.
const MAX_IDLE: Duration = Duration::from_secs(5);

/// Nothing is ever sent: to drop an entry's sender is to tell its connection to close.
type SharedTable = Arc<Mutex<Table<oneshot::Sender<()>>>>;

pub(crate) struct ConnectionLimiter(SharedTable);

/// A connection's place in the table.
#[derive(Clone)]
pub(crate) struct Permit {
    table: SharedTable,
    id: u64,
}

/// Frees the place when it is dropped.
pub(crate) struct Expiry {
    permit: Permit,
    evicted: oneshot::Receiver<()>,
}

/// While this exists, its connection is not idle.
pub(crate) struct InFlight(Permit);

impl ConnectionLimiter {
    pub(crate) fn new(max_weight: usize) -> Self {
        // Half the descriptors are kept for checks and files.
        let limit = getrlimit(Resource::Nofile).current.and_then(|it| usize::try_from(it).ok());
        let capacity = (limit.unwrap_or(usize::MAX) / 2).clamp(HTTP2_WEIGHT, max_weight);
        Self(Arc::new(Mutex::new(Table::new(capacity))))
    }

    pub(crate) fn admit(&self, address: Option<IpAddr>) -> (Permit, Expiry) {
        let (handle, evicted) = oneshot::channel();
        let id = lock(&self.0).insert(address, handle, Instant::now());
        let permit = Permit { table: self.0.clone(), id };
        (permit.clone(), Expiry { permit, evicted })
    }

    /// There are more connections than a kubelet and a scraper would make.
    pub(crate) fn is_busy(&self) -> bool {
        lock(&self.0).percent_full() > 12
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).entries.is_empty()
    }

    pub(crate) fn is_half_full(&self) -> bool {
        lock(&self.0).percent_full() > 50
    }

    pub(crate) fn has_requests(&self) -> bool {
        lock(&self.0).has_requests()
    }

    pub(crate) fn evict_one(&self) {
        lock(&self.0).evict(None, Instant::now());
    }
}

impl Permit {
    pub(crate) fn count_as_http2(&self) {
        lock(&self.table).raise_weight(self.id, HTTP2_WEIGHT, Instant::now());
    }

    pub(crate) fn begin_request(self) -> InFlight {
        lock(&self.table).begin_request(self.id);
        InFlight(self)
    }
}

impl Expiry {
    /// Returns once the connection has to close, and says why.
    pub(crate) async fn reached(&mut self) -> &'static str {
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

/// An HTTP/2 connection holds about this many times the memory of an HTTP/1 one.
pub(crate) const HTTP2_WEIGHT: usize = 8;
/// The latest arrivals may not have been read yet, so they don't count as idle.
const NEWEST_CONNECTIONS: u64 = 16;
/// The kubelet sends its request as soon as it has connected, so it is never silent for this long.
const LONG_SILENCE: Duration = Duration::from_secs(1);
/// The kubelet may run all three probes of a container at once, and a hook beside them.
const USUAL_CONNECTIONS: usize = 4;

/// Each connection has a `T`, which is dropped when it is evicted or removed.
pub(crate) struct Table<T> {
    capacity: usize,
    /// By ID, which counts arrivals.
    entries: BTreeMap<u64, Entry<T>>,
    last_id: u64,
    weight: usize,
}

struct Entry<T> {
    /// `None` on the control socket.
    address: Option<IpAddr>,
    weight: usize,
    requests: usize,
    active_at: Instant,
    _handle: T,
}

impl<T> Table<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, entries: BTreeMap::new(), last_id: 0, weight: 0 }
    }

    pub(crate) fn percent_full(&self) -> usize {
        self.weight * 100 / self.capacity
    }

    pub(crate) fn insert(&mut self, address: Option<IpAddr>, _handle: T, now: Instant) -> u64 {
        self.last_id += 1;
        let entry = Entry { address, weight: 0, requests: 0, active_at: now, _handle };
        self.entries.insert(self.last_id, entry);
        self.raise_weight(self.last_id, 1, now);
        self.last_id
    }

    pub(crate) fn remove(&mut self, id: u64) {
        self.weight -= self.entries.remove(&id).map_or(0, |entry| entry.weight);
    }

    /// Evicts other connections until this one fits.
    pub(crate) fn raise_weight(&mut self, id: u64, weight: usize, now: Instant) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.weight < weight) {
            self.weight += weight - std::mem::replace(&mut entry.weight, weight);
        }
        while self.weight > self.capacity && self.evict(Some(id), now) {}
    }

    pub(crate) fn begin_request(&mut self, id: u64) {
        self.entries.entry(id).and_modify(|entry| entry.requests += 1);
    }

    pub(crate) fn end_request(&mut self, id: u64, now: Instant) {
        if let Some(entry) = self.entries.get_mut(&id) {
            (entry.requests, entry.active_at) = (entry.requests - 1, now);
        }
    }

    pub(crate) fn has_requests(&self) -> bool {
        self.entries.values().any(|entry| entry.requests > 0)
    }

    /// Since when the connection has had no whole request to answer.
    pub(crate) fn idle_since(&self, id: u64, now: Instant) -> Instant {
        self.entries.get(&id).filter(|entry| entry.requests == 0).map_or(now, |it| it.active_at)
    }

    /// Evicts the connection that is least likely to be the kubelet's, and says whether there was
    /// one. In order, that is one that has long been silent, one from the address with most
    /// connections beyond the usual few, one with no request in flight, and the oldest. Weight
    /// plays no part, or a gRPC probe would be the first to go for speaking HTTP/2.
    pub(crate) fn evict(&mut self, spared: Option<u64>, now: Instant) -> bool {
        let mut counts = HashMap::<_, usize>::new();
        for entry in self.entries.values() {
            *counts.entry(entry.address).or_default() += 1;
        }
        let others = self.entries.iter().filter(|(id, _)| Some(**id) != spared);
        let victim = others.max_by_key(|(id, entry)| {
            let is_idle = entry.requests == 0;
            (
                is_idle && now - entry.active_at >= LONG_SILENCE,
                counts.get(&entry.address).map(|count| count.saturating_sub(USUAL_CONNECTIONS)),
                is_idle && **id + NEWEST_CONNECTIONS <= self.last_id,
                Reverse(**id),
            )
        });
        victim.map(|(id, _)| *id).map(|id| self.remove(id)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A full table with one connection from each of these hosts. Their IDs count from 1.
    fn full(hosts: impl IntoIterator<Item = u8>, now: Instant) -> Table<()> {
        let hosts = Vec::from_iter(hosts);
        let mut table = Table::new(hosts.len());
        for host in hosts {
            table.insert(Some([10, 0, 0, host].into()), (), now);
        }
        table
    }

    /// The IDs that have gone once one more connection has come.
    fn evicted(mut table: Table<()>, now: Instant) -> Vec<u64> {
        let newcomer = table.insert(None, (), now);
        Vec::from_iter((1..=newcomer).filter(|id| !table.entries.contains_key(id)))
    }

    #[test]
    fn the_oldest_goes_unless_it_has_a_request_in_flight() {
        let now = Instant::now();
        assert_eq!(evicted(full(0..32, now), now), [1]);
        let mut table = full(0..32, now);
        table.begin_request(1);
        assert_eq!(evicted(table, now), [2]);
    }

    #[test]
    fn an_address_with_more_than_the_usual_few_loses_one_even_if_all_are_busy() {
        let now = Instant::now();
        let mut table = full([1, 2, 2, 2, 2, 2], now);
        (2..=6).for_each(|id| table.begin_request(id));
        assert_eq!(evicted(table, now), [2]);
        assert_eq!(evicted(full([1, 2, 2, 2, 2], now), now), [1]);
    }

    #[test]
    fn a_long_silence_comes_before_all_else() {
        let now = Instant::now();
        let mut table = full([2, 2, 2, 2, 2, 1], now);
        (1..=5).for_each(|id| table.begin_request(id));
        assert_eq!(evicted(table, now + LONG_SILENCE), [6]);
    }

    #[test]
    fn a_connection_that_has_not_been_read_yet_is_not_taken_for_idle() {
        let now = Instant::now();
        let mut table = full(0..32, now);
        (1..=30).for_each(|id| table.begin_request(id));
        assert_eq!(evicted(table, now), [1]);
    }

    #[test]
    fn whatever_happens_the_weight_fits_and_the_connection_that_needs_room_stays() {
        let (mut random, mut now) = (fastrand::Rng::with_seed(3), Instant::now());
        let mut table = Table::new(32);
        for _ in 0..5000 {
            now += Duration::from_millis(random.u64(..200));
            let id = table.insert(Some([10, 0, 0, random.u8(..6)].into()), (), now);
            let other = random.choice(Vec::from_iter(table.entries.keys().copied())).unwrap();
            assert!(table.entries.contains_key(&id));
            match random.u8(..8) {
                0 => table.remove(other),
                1..4 => table.begin_request(other),
                _ => {
                    table.raise_weight(other, HTTP2_WEIGHT, now);
                    assert!(table.entries.contains_key(&other));
                }
            }
            assert_eq!(
                table.weight,
                table.entries.values().map(|entry| entry.weight).sum::<usize>()
            );
            assert!(table.weight <= 32);
        }
    }
}
