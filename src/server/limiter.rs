//! Bounds open connections. Anyone on the pod network can connect, and the kubelet must still get
//! in, so when the table is full we evict another connection instead of refusing the new one.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustix::process::{Resource, getrlimit};
use tokio::{sync::watch, task::AbortHandle, time::Instant};

use crate::sidecar::lock;

const MAX_WEIGHT: usize = 256;
/// An HTTP/2 connection holds about this many times the memory of an HTTP/1 one.
const HTTP2_WEIGHT: usize = 8;
/// The latest arrivals may not have been read yet, so they don't count as idle.
const NEWEST_CONNECTIONS: u64 = 16;
/// The kubelet sends its request as soon as it has connected, so it is never silent for this long.
const LONG_SILENCE: Duration = Duration::from_secs(1);
/// The kubelet may run all three probes of a container at once, and `/ping` beside them.
const USUAL_CONNECTIONS: usize = 4;

pub struct ConnectionLimiter {
    capacity: usize,
    table: Mutex<Table>,
}

struct Table {
    entries: BTreeMap<u64, Entry>,
    arrivals: u64,
    weight: usize,
    /// Each call in flight holds a receiver. Taken away when we stop.
    calls: Option<watch::Sender<()>>,
}

struct Entry {
    /// `None` on the control socket.
    address: Option<IpAddr>,
    weight: usize,
    calls: usize,
    active_at: Instant,
    task: Option<AbortHandle>,
}

/// A connection's entry in the table, which is removed when this is dropped.
pub struct Permit {
    limiter: Arc<ConnectionLimiter>,
    number: u64,
}

/// A call being answered.
pub struct InFlightCall {
    permit: Arc<Permit>,
    _in_flight: Option<watch::Receiver<()>>,
}

impl ConnectionLimiter {
    pub fn new() -> Self {
        // Half the descriptors are kept for checks and files.
        let limit =
            getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit).ok());
        let capacity = (limit.unwrap_or(usize::MAX) / 2).clamp(HTTP2_WEIGHT, MAX_WEIGHT);
        let table = Table {
            entries: BTreeMap::new(),
            arrivals: 0,
            weight: 0,
            calls: Some(watch::Sender::new(())),
        };
        Self { capacity, table: Mutex::new(table) }
    }

    pub fn admit<F>(self: &Arc<Self>, address: Option<IpAddr>, serve: impl FnOnce(Permit) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let number = {
            let mut table = lock(&self.table);
            table.arrivals += 1;
            let number = table.arrivals;
            table.entries.insert(
                number,
                Entry { address, weight: 0, calls: 0, active_at: Instant::now(), task: None },
            );
            number
        };
        let task = tokio::spawn(serve(Permit { limiter: self.clone(), number })).abort_handle();
        self.with_entry(number, |entry| entry.task = Some(task));
        self.set_weight(number, 1);
    }

    pub fn is_busy(&self) -> bool {
        lock(&self.table).weight > self.capacity / 8
    }

    /// Closes the connection that is least likely to be a probe of the kubelet's.
    pub fn evict_one(&self) {
        let mut table = lock(&self.table);
        let task =
            table.next_to_evict(Instant::now()).and_then(|number| table.remove(number)?.task);
        drop(table);
        if let Some(task) = task {
            task.abort();
        }
    }

    /// Waits for the calls that are in flight now. Each has its own deadline.
    pub async fn finish_calls(&self) {
        let calls = lock(&self.table).calls.take();
        if let Some(calls) = calls {
            calls.closed().await;
        }
        // An HTTP/2 answer is written by another task than the one that made it.
        tokio::time::sleep(Duration::from_millis(5)).await;
    }

    fn set_weight(&self, number: u64, weight: usize) {
        if let Some(old) =
            self.with_entry(number, |entry| std::mem::replace(&mut entry.weight, weight))
        {
            lock(&self.table).weight += weight - old;
        }
        while lock(&self.table).weight > self.capacity {
            self.evict_one();
        }
    }

    fn with_entry<T>(&self, number: u64, work: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        lock(&self.table).entries.get_mut(&number).map(work)
    }
}

impl Table {
    /// In order: one that has long been silent, one from the address with most connections beyond
    /// the usual few, one with no call in flight, and the oldest. Weight plays no part, or a gRPC
    /// probe would be the first to go for speaking HTTP/2.
    fn next_to_evict(&self, now: Instant) -> Option<u64> {
        let mut counts = HashMap::<_, usize>::new();
        for entry in self.entries.values() {
            *counts.entry(entry.address).or_default() += 1;
        }
        let next_to_evict = self.entries.iter().max_by_key(|(number, entry)| {
            let has_no_call = entry.calls == 0;
            (
                has_no_call && now - entry.active_at >= LONG_SILENCE,
                counts.get(&entry.address).map(|count| count.saturating_sub(USUAL_CONNECTIONS)),
                has_no_call && **number + NEWEST_CONNECTIONS <= self.arrivals,
                std::cmp::Reverse(**number),
            )
        });
        next_to_evict.map(|(number, _)| *number)
    }

    fn remove(&mut self, number: u64) -> Option<Entry> {
        self.entries.remove(&number).inspect(|entry| self.weight -= entry.weight)
    }
}

impl Permit {
    pub fn is_table_half_full(&self) -> bool {
        lock(&self.limiter.table).weight > self.limiter.capacity / 2
    }

    pub fn count_as_http2(&self) {
        self.limiter.set_weight(self.number, HTTP2_WEIGHT);
    }

    pub fn begin_call(self: Arc<Self>) -> InFlightCall {
        self.limiter.with_entry(self.number, |entry| entry.calls += 1);
        let in_flight = lock(&self.limiter.table).calls.as_ref().map(watch::Sender::subscribe);
        InFlightCall { permit: self, _in_flight: in_flight }
    }

    /// Returns once the connection has gone that long without a whole request to answer.
    pub async fn idle_for(&self, limit: Duration) {
        let idle_since =
            |entry: &mut Entry| if entry.calls > 0 { Instant::now() } else { entry.active_at };
        while let Some(since) =
            self.limiter.with_entry(self.number, idle_since).filter(|at| at.elapsed() < limit)
        {
            tokio::time::sleep_until(since + limit).await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        lock(&self.limiter.table).remove(self.number);
    }
}

impl Drop for InFlightCall {
    fn drop(&mut self) {
        self.permit.limiter.with_entry(self.permit.number, |entry| {
            entry.calls -= 1;
            entry.active_at = Instant::now();
        });
    }
}
