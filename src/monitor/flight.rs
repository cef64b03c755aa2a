//! Shares some work between the callers who come at nearly the same time.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use runtime::lock;
use tokio::time::Instant;

use crate::check::deadline::{Extension, Waiter};

/// How long after its start a flight can be joined, even if its result is never reused.
const JOIN_WINDOW: Duration = Duration::from_millis(100);

/// Work that callers share, so that a flood of probes reaches the app at about ten
/// checks a second.
///
/// Only callers who come at nearly the same time share a flight. A later caller would inherit an older
/// deadline, and could be told of a timeout where the kubelet's own probe would have passed.
pub(crate) struct SingleFlight<T> {
    reuse_for: Duration,
    latest: Mutex<Option<Flight<T>>>,
}

struct Flight<T> {
    app_run: u64,
    started: Instant,
    extension: Arc<Extension>,
    result: Pending<T>,
}

/// The result of a flight that may still be going. It is `None` if the work panicked.
pub(crate) type Pending<T> = Shared<BoxFuture<'static, Option<T>>>;

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    pub(crate) fn new(reuse_for: Duration) -> Self {
        Self { reuse_for, latest: Mutex::new(None) }
    }

    /// Joins the flight for this run of the app, or starts one. It goes on whether or not anyone waits.
    pub(crate) fn join<F>(&self, app_run: u64, work: impl FnOnce(Arc<Extension>) -> F) -> Pending<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut latest = lock(&self.latest);
        if let Some(flight) =
            latest.as_ref().filter(|it| it.app_run == app_run && self.can_share(it))
        {
            flight.extension.raise_to(flight.started.elapsed().min(JOIN_WINDOW));
            return flight.result.clone();
        }
        let extension = Arc::<Extension>::default();
        // tokio copies a task's future several times, and this one is large unless it is boxed.
        let result =
            tokio::spawn(Box::pin(work(extension.clone()))).map(Result::ok).boxed().shared();
        *latest =
            Some(Flight { app_run, started: Instant::now(), extension, result: result.clone() });
        result
    }

    /// Keeps a patient check of the newest flight from timing out.
    pub(crate) fn waiter(&self) -> Option<Waiter> {
        Some(lock(&self.latest).as_ref()?.extension.waiter())
    }

    fn can_share(&self, flight: &Flight<T>) -> bool {
        let age = flight.started.elapsed();
        match flight.result.clone().now_or_never() {
            Some(result) => result.is_some() && age < self.reuse_for,
            None => age < self.reuse_for.max(JOIN_WINDOW),
        }
    }
}

#[cfg(test)]
mod tests {
    use model::config::RetryPolicy;
    use tokio::time::sleep;

    use super::*;
    use crate::check::deadline::Deadline;

    const REUSE: Duration = Duration::from_millis(100);

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// Work that takes so long to give its answer, with a timeout of one second.
    fn ask(flight: &SingleFlight<u32>, app_run: u64, takes: u64, answer: u32) -> Pending<u32> {
        flight.join(app_run, |extension| async move {
            assert_ne!(answer, 0, "a planted panic");
            Deadline::of(RetryPolicy::DEFAULT.with_timeout(Some(ms(1000))), &extension)
                .bound(sleep(ms(takes)))
                .await
                .map_or(0, |()| answer)
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_is_shared_outlives_its_caller_and_is_reused_briefly() {
        let flight = SingleFlight::new(REUSE);
        drop(ask(&flight, 1, 10, 1));
        assert_eq!(ask(&flight, 1, 10, 2).await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 10, 3).await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 10, 4).await, Some(4));
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_has_a_whole_timeout_whenever_it_comes() {
        for comes_at in (0..1500).step_by(10) {
            let flight = SingleFlight::new(REUSE);
            // The app stalls until just before this caller's own second is up.
            drop(ask(&flight, 1, comes_at + 995, 1));
            sleep(ms(comes_at)).await;
            assert_eq!(ask(&flight, 1, 995, 1).await, Some(1), "at {comes_at} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_starts_ten_runs_a_second_however_slow_the_app_is() {
        for takes in [0, 50, 5000] {
            let (flight, mut runs) = (SingleFlight::new(REUSE), 0);
            for _ in 0..3000 {
                drop(flight.join(1, |_| {
                    runs += 1;
                    sleep(ms(takes))
                }));
                sleep(ms(1)).await;
            }
            assert_eq!(runs, 30);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_caller_joins_the_work_for_an_earlier_run_of_the_app() {
        let flight = SingleFlight::new(REUSE);
        let old = ask(&flight, 1, 10, 1);
        assert_eq!(ask(&flight, 2, 10, 2).await, Some(2));
        assert_eq!(old.await, Some(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_run() {
        let flight = SingleFlight::new(REUSE);
        assert_eq!(ask(&flight, 1, 10, 0).await, None);
        assert_eq!(ask(&flight, 1, 10, 2).await, Some(2));
    }
}
