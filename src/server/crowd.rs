//! Bounds open connections. Anyone on the pod network can connect, and the kubelet must still get
//! in, so a full house shows someone out instead of shutting the door.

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
const NEWCOMERS: u64 = 16;
/// The kubelet sends its request as soon as it has connected, so it is never silent for this long.
const LONG_SILENCE: Duration = Duration::from_secs(1);
/// The kubelet may run all three probes of a container at once, and `/ping` beside them.
const USUAL_CONNECTIONS: usize = 4;

pub struct Crowd {
    capacity: usize,
    room: Mutex<Room>,
}

struct Room {
    guests: BTreeMap<u64, Guest>,
    arrivals: u64,
    weight: usize,
    /// Each call in flight holds a receiver. Taken away when we stop.
    calls: Option<watch::Sender<()>>,
}

struct Guest {
    /// `None` on the control socket.
    address: Option<IpAddr>,
    weight: usize,
    calls: usize,
    active_at: Instant,
    task: Option<AbortHandle>,
}

/// A connection's place, given up when this is dropped.
pub struct Seat {
    crowd: Arc<Crowd>,
    number: u64,
}

/// A call being answered.
pub struct Call {
    seat: Arc<Seat>,
    _in_flight: Option<watch::Receiver<()>>,
}

impl Crowd {
    pub fn new() -> Self {
        // Half the descriptors are kept for checks and files.
        let limit =
            getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit).ok());
        let capacity = (limit.unwrap_or(usize::MAX) / 2).clamp(HTTP2_WEIGHT, MAX_WEIGHT);
        let room = Room {
            guests: BTreeMap::new(),
            arrivals: 0,
            weight: 0,
            calls: Some(watch::Sender::new(())),
        };
        Self { capacity, room: Mutex::new(room) }
    }

    pub fn admit<F>(self: &Arc<Self>, address: Option<IpAddr>, serve: impl FnOnce(Seat) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let number = {
            let mut room = lock(&self.room);
            room.arrivals += 1;
            let number = room.arrivals;
            room.guests.insert(
                number,
                Guest { address, weight: 0, calls: 0, active_at: Instant::now(), task: None },
            );
            number
        };
        let task = tokio::spawn(serve(Seat { crowd: self.clone(), number })).abort_handle();
        self.with_guest(number, |guest| guest.task = Some(task));
        self.weigh(number, 1);
    }

    pub fn is_busy(&self) -> bool {
        lock(&self.room).weight > self.capacity / 8
    }

    /// Closes the connection that is least likely to be a probe of the kubelet's.
    pub fn evict_one(&self) {
        let mut room = lock(&self.room);
        let task = room.victim(Instant::now()).and_then(|number| room.remove(number)?.task);
        drop(room);
        if let Some(task) = task {
            task.abort();
        }
    }

    /// Waits for the calls that are in flight now. Each has its own deadline.
    pub async fn finish_calls(&self) {
        let calls = lock(&self.room).calls.take();
        if let Some(calls) = calls {
            calls.closed().await;
        }
        // An HTTP/2 answer is written by another task than the one that made it.
        tokio::time::sleep(Duration::from_millis(5)).await;
    }

    fn weigh(&self, number: u64, weight: usize) {
        if let Some(old) =
            self.with_guest(number, |guest| std::mem::replace(&mut guest.weight, weight))
        {
            lock(&self.room).weight += weight - old;
        }
        while lock(&self.room).weight > self.capacity {
            self.evict_one();
        }
    }

    fn with_guest<T>(&self, number: u64, work: impl FnOnce(&mut Guest) -> T) -> Option<T> {
        lock(&self.room).guests.get_mut(&number).map(work)
    }
}

impl Room {
    /// In order: one that has long been silent, one from the address with most connections beyond
    /// the usual few, one with no call in flight, and the oldest. Weight plays no part, or a gRPC
    /// probe would be the first to go for speaking HTTP/2.
    fn victim(&self, now: Instant) -> Option<u64> {
        let mut counts = HashMap::<_, usize>::new();
        for guest in self.guests.values() {
            *counts.entry(guest.address).or_default() += 1;
        }
        let victim = self.guests.iter().max_by_key(|(number, guest)| {
            let has_no_call = guest.calls == 0;
            (
                has_no_call && now - guest.active_at >= LONG_SILENCE,
                counts.get(&guest.address).map(|count| count.saturating_sub(USUAL_CONNECTIONS)),
                has_no_call && **number + NEWCOMERS <= self.arrivals,
                std::cmp::Reverse(**number),
            )
        });
        victim.map(|(number, _)| *number)
    }

    fn remove(&mut self, number: u64) -> Option<Guest> {
        self.guests.remove(&number).inspect(|guest| self.weight -= guest.weight)
    }
}

impl Seat {
    pub fn is_in_a_crowd(&self) -> bool {
        lock(&self.crowd.room).weight > self.crowd.capacity / 2
    }

    pub fn make_room_for_http2(&self) {
        self.crowd.weigh(self.number, HTTP2_WEIGHT);
    }

    pub fn begin_call(self: Arc<Self>) -> Call {
        self.crowd.with_guest(self.number, |guest| guest.calls += 1);
        let in_flight = lock(&self.crowd.room).calls.as_ref().map(watch::Sender::subscribe);
        Call { seat: self, _in_flight: in_flight }
    }

    /// Returns once the connection has gone that long without a whole request to answer.
    pub async fn idle_for(&self, limit: Duration) {
        let idle_since =
            |guest: &mut Guest| if guest.calls > 0 { Instant::now() } else { guest.active_at };
        while let Some(since) =
            self.crowd.with_guest(self.number, idle_since).filter(|at| at.elapsed() < limit)
        {
            tokio::time::sleep_until(since + limit).await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.crowd.room).remove(self.number);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.seat.crowd.with_guest(self.seat.number, |guest| {
            guest.calls -= 1;
            guest.active_at = Instant::now();
        });
    }
}
