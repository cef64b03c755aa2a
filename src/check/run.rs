//! Runs one check: picks its protocol, and repeats attempts that got no answer within one deadline.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::{
    deadline::{Deadline, Extension},
    dial,
    error::{CheckError, ErrorKind},
    grpc, heartbeat, http,
    outcome::Outcome,
    resident::Resident,
};
use crate::{
    api::{cause::Cause, control::Task, duration},
    config::check::{Address, Check, Target},
};

const FIRST_WAIT: Duration = Duration::from_millis(25);

/// What some checks need of the app's container.
#[derive(Clone, Copy, Default)]
pub struct App<'a> {
    /// When the container started, if that is known.
    pub started: Option<SystemTime>,
    pub resident: Option<&'a Resident>,
}

pub async fn run(check: &Check) -> Outcome {
    run_shared(check, App::default(), &Extension::default()).await
}

/// Runs a check whose deadline a later caller may put off.
pub async fn run_shared(check: &Check, app: App<'_>, extension: &Extension) -> Outcome {
    let started = Instant::now();
    let deadline = Deadline::after(check.retry_policy.timeout, extension);
    let attempt = || async {
        // Boxed, so that a TCP check does not carry an HTTP check's buffers.
        match &check.target {
            Target::Http(http) => Box::pin(http::attempt(http, deadline)).await,
            Target::Grpc(grpc) => Box::pin(grpc::attempt(grpc, deadline)).await,
            Target::Tcp(address) => connect_and_close(address, deadline).await,
            Target::File(file) => {
                Box::pin(heartbeat::attempt(file, app.started, app.resident, deadline)).await
            }
            Target::Exec(words) => match app.resident {
                Some(resident) => {
                    let task = Task::Command(words.iter().map(|word| word.0.clone()).collect());
                    Box::pin(resident.run(task, check.retry_policy.timeout)).await
                }
                None => CheckError::ours("only a sidecar's resident runs commands").into(),
            },
        }
    };
    let (mut last, attempts) = until_answered(check.retry_policy.retries, deadline, attempt).await;
    if let Target::Grpc(grpc) = &check.target {
        Box::pin(grpc::look_for_tls(grpc, &mut last, deadline)).await;
    }
    if let Some(CheckError { reason, .. }) = &mut last.error
        && reason.cause == Cause::Timeout
    {
        let limit = duration::exact(check.retry_policy.timeout);
        reason.hint.get_or_insert(format!("the check may take {limit}, which is its `timeout` in the sidecar's config or else --timeout; to change it, set the probe's timeoutSeconds and inject again"));
    }
    last.concluded(&check.target, attempts, started.elapsed())
}

/// Mirrors `DoTCPProbe` in pkg/probe/tcp/tcp.go.
async fn connect_and_close(address: &Address, deadline: Deadline<'_>) -> Outcome {
    match deadline.bound(dial::tcp(address)).await {
        Some(Ok(_connection)) => Outcome { text: Some(String::new()), ..Outcome::default() },
        Some(Err(error)) => error.into(),
        None => CheckError::timeout("before it could connect").into(),
    }
}

/// The last attempt that ran to its end, and how many were begun.
async fn until_answered<F: Future<Output = Outcome>>(
    retries: u32,
    deadline: Deadline<'_>,
    attempt: impl Fn() -> F,
) -> (Outcome, u32) {
    let is = |attempt: &Outcome, kind| attempt.error.as_ref().is_some_and(|p| p.kind == kind);
    let mut last = attempt().await;
    let mut attempts = 1;
    let mut wait = FIRST_WAIT;
    while is(&last, ErrorKind::Unanswered) && attempts <= retries {
        let jittered = wait.mul_f64(0.8 + 0.4 * fastrand::f64());
        if Instant::now() + jittered >= deadline.instant() {
            break;
        }
        tracing::debug!(attempts, "the app did not answer; trying again");
        sleep(jittered).await;
        wait *= 2;
        attempts += 1;
        let next = attempt().await;
        // "Refused" says more than "timed out" from an attempt that had only the leftover time.
        if is(&next, ErrorKind::Unfinished) {
            break;
        }
        last = next;
    }
    (last, attempts)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn refused() -> CheckError {
        CheckError::new(Cause::ConnectionRefused, "refused").of_kind(ErrorKind::Unanswered)
    }

    /// Plays the problems in turn, the last for ever.
    async fn play(retries: u32, script: &[CheckError]) -> (Cause, u32, Duration) {
        let started = Instant::now();
        let steps = RefCell::new(script.iter().chain(script.last().into_iter().cycle()));
        let attempt = || std::future::ready(steps.borrow_mut().next().unwrap().clone().into());
        let extension = Default::default();
        let deadline = Deadline::after(Duration::from_millis(900), &extension);
        let (last, attempts) = until_answered(retries, deadline, attempt).await;
        (last.error.unwrap().reason.cause, attempts, started.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn waits_double_from_25ms() {
        let (_, attempts, took) = play(3, &[refused()]).await;
        assert_eq!(attempts, 4);
        assert!((140..=213).contains(&took.as_millis()), "{took:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn the_deadline_bounds_any_number_of_retries() {
        let (cause, _, took) = play(100, &[refused()]).await;
        assert_eq!(cause, Cause::ConnectionRefused);
        assert!(took <= Duration::from_millis(901));
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_ends_the_retries() {
        let (cause, attempts, _) =
            play(3, &[refused(), CheckError::new(Cause::Throttled, "429")]).await;
        assert_eq!((cause, attempts), (Cause::Throttled, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn the_cause_is_that_of_the_last_completed_attempt() {
        let (cause, attempts, _) = play(3, &[refused(), CheckError::timeout("")]).await;
        assert_eq!((cause, attempts), (Cause::ConnectionRefused, 2));
    }
}
