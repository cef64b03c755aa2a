//! One run of some work that any number of callers share.

use std::{sync::Mutex, time::Duration};

use tokio::{sync::watch, time::Instant};

pub struct Flight<T> {
    reuse_for: Duration,
    latest: Mutex<Option<Ticket<T>>>,
}

pub struct Ticket<T> {
    pub generation: u64,
    landing: watch::Receiver<Option<(Instant, T)>>,
}

impl<T: Send + Sync + 'static> Flight<T> {
    pub fn new(reuse_for: Duration) -> Self {
        Self { reuse_for, latest: Mutex::new(None) }
    }

    /// Joins this generation's run, or starts one. It goes on whether or not anyone waits.
    pub fn join<F>(&self, generation: u64, work: impl FnOnce() -> F) -> Ticket<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut latest = super::lock(&self.latest);
        let current =
            latest.take().filter(|ticket| ticket.generation == generation && self.is_fresh(ticket));
        let ticket = current.unwrap_or_else(|| {
            let (sender, landing) = watch::channel(None);
            let work = work();
            tokio::spawn(async move {
                let result = work.await;
                sender.send_replace(Some((Instant::now(), result)));
            });
            Ticket { generation, landing }
        });
        *latest = Some(Ticket { generation, landing: ticket.landing.clone() });
        ticket
    }

    fn is_fresh(&self, ticket: &Ticket<T>) -> bool {
        let landed_at = ticket.landing.borrow().as_ref().map(|(at, _)| *at);
        match landed_at {
            Some(at) => at.elapsed() < self.reuse_for,
            None => ticket.landing.has_changed().is_ok(),
        }
    }
}

impl<T: Clone> Ticket<T> {
    /// `None` if the work panicked.
    pub async fn result(&mut self) -> Option<T> {
        let landed = self.landing.wait_for(Option::is_some).await.ok()?;
        landed.as_ref().map(|(_, result)| result.clone())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const REUSE: Duration = Duration::from_millis(100);

    fn ask(flight: &Flight<u32>, generation: u64, answer: u32) -> Ticket<u32> {
        flight.join(generation, || async move {
            sleep(Duration::from_secs(1)).await;
            assert_ne!(answer, 0, "a planted panic");
            answer
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_is_shared_outlives_its_caller_and_is_reused_briefly() {
        let flight = Flight::new(REUSE);
        drop(ask(&flight, 1, 1));
        assert_eq!(ask(&flight, 1, 2).result().await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 3).result().await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 4).result().await, Some(4));
    }

    #[tokio::test(start_paused = true)]
    async fn no_caller_joins_an_older_generation() {
        let flight = Flight::new(REUSE);
        let mut old = ask(&flight, 1, 1);
        assert_eq!(ask(&flight, 2, 2).result().await, Some(2));
        assert_eq!(old.result().await, Some(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_run() {
        let flight = Flight::new(REUSE);
        assert_eq!(ask(&flight, 1, 0).result().await, None);
        assert_eq!(ask(&flight, 1, 2).result().await, Some(2));
    }
}
