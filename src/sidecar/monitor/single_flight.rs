//! One run of some work that callers share, so that a flood of probes reaches the app at about ten
//! checks a second.
//!
//! Only callers who come at nearly the same time share a run. A later caller would inherit an
//! older deadline, and could be told of a timeout where the kubelet's own probe would have passed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use super::lock::lock;
use crate::sidecar::check::Extension;

/// How long after its start a run can be joined, even if its result is never reused.
const JOIN_WINDOW: Duration = Duration::from_millis(100);

pub struct SingleFlight<T> {
    reuse_for: Duration,
    latest: Mutex<Option<Run<T>>>,
}

struct Run<T> {
    generation: u64,
    started: Instant,
    extension: Arc<Extension>,
    result: Pending<T>,
}

/// The result of a run that may still be going.
#[derive(Clone)]
pub struct Pending<T>(watch::Receiver<Option<T>>);

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    pub fn new(reuse_for: Duration) -> Self {
        Self { reuse_for, latest: Mutex::new(None) }
    }

    /// Joins this generation's run, or starts one. It goes on whether or not anyone waits.
    pub fn join<F>(&self, generation: u64, work: impl FnOnce(Arc<Extension>) -> F) -> Pending<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut latest = lock(&self.latest);
        if let Some(run) = &*latest
            && run.generation == generation
            && self.can_share(run)
        {
            run.extension.raise_to(run.started.elapsed().min(JOIN_WINDOW));
            return run.result.clone();
        }
        let (sender, receiver) = watch::channel(None);
        let (extension, result) = (Arc::<Extension>::default(), Pending(receiver));
        let work = work(extension.clone());
        tokio::spawn(async move { sender.send_replace(Some(work.await)) });
        *latest =
            Some(Run { generation, started: Instant::now(), extension, result: result.clone() });
        result
    }

    fn can_share(&self, run: &Run<T>) -> bool {
        let (age, Pending(result)) = (run.started.elapsed(), &run.result);
        if result.borrow().is_some() {
            return age < self.reuse_for;
        }
        let has_panicked = result.has_changed().is_err();
        !has_panicked && age < self.reuse_for.max(JOIN_WINDOW)
    }
}

impl<T: Clone> Pending<T> {
    /// `None` if the work panicked.
    pub async fn result(mut self) -> Option<T> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}

#[cfg(test)]
mod tests {

    use tokio::time::sleep;

    use super::*;
    use crate::sidecar::check::Deadline;

    const REUSE: Duration = Duration::from_millis(100);

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// Work that takes so long to give its answer, with a timeout of one second.
    fn ask(flight: &SingleFlight<u32>, generation: u64, takes: u64, answer: u32) -> Pending<u32> {
        flight.join(generation, |extension| async move {
            assert_ne!(answer, 0, "a planted panic");
            Deadline::after(ms(1000), &extension)
                .bound(sleep(ms(takes)))
                .await
                .map_or(0, |()| answer)
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_is_shared_outlives_its_caller_and_is_reused_briefly() {
        let flight = SingleFlight::new(REUSE);
        drop(ask(&flight, 1, 10, 1));
        assert_eq!(ask(&flight, 1, 10, 2).result().await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 10, 3).result().await, Some(1));
        sleep(REUSE / 2).await;
        assert_eq!(ask(&flight, 1, 10, 4).result().await, Some(4));
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_has_a_whole_timeout_whenever_it_comes() {
        for comes_at in (0..1500).step_by(10) {
            let flight = SingleFlight::new(REUSE);
            // The app stalls until just before this caller's own second is up.
            drop(ask(&flight, 1, comes_at + 995, 1));
            sleep(ms(comes_at)).await;
            assert_eq!(ask(&flight, 1, 995, 1).result().await, Some(1), "at {comes_at} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_starts_ten_runs_a_second_however_slow_the_app_is() {
        for takes in [0, 50, 5000] {
            let (flight, mut runs) = (SingleFlight::new(REUSE), 0);
            for _ in 0..3000 {
                flight.join(1, |_| {
                    runs += 1;
                    sleep(ms(takes))
                });
                sleep(ms(1)).await;
            }
            assert_eq!(runs, 30);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_caller_joins_an_older_generation() {
        let flight = SingleFlight::new(REUSE);
        let old = ask(&flight, 1, 10, 1);
        assert_eq!(ask(&flight, 2, 10, 2).result().await, Some(2));
        assert_eq!(old.result().await, Some(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_run() {
        let flight = SingleFlight::new(REUSE);
        assert_eq!(ask(&flight, 1, 10, 0).result().await, None);
        assert_eq!(ask(&flight, 1, 10, 2).result().await, Some(2));
    }
}
