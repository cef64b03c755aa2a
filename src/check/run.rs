//! Runs one check: picks its protocol, and repeats attempts that got no answer within one deadline.

use std::{
    env,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use model::{
    Cause, Task,
    config::{Address, Check, Header, RetryPolicy, Target, sent_secrets},
    duration::rough,
};
use tokio::time::{Instant, sleep};

use super::{
    connect, file, grpc, http,
    resident::ResidentLink,
    result::{CheckError, CheckResult, ErrorKind},
    secrets::{is_credential, is_guessable},
};
use crate::check::deadline::{Deadline, Extension};

/// How long a patient check may take if no kubelet waits for it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_WAIT: Duration = Duration::from_millis(25);

/// What some checks need of the app's container.
#[derive(Clone, Copy, Default)]
pub(crate) struct App<'a> {
    /// When the container started, if that is known.
    pub started: Option<SystemTime>,
    pub resident: Option<&'a ResidentLink>,
}

pub(crate) async fn run(check: &Check) -> CheckResult {
    run_shared(check, App::default(), &Extension::default()).await
}

/// Runs a check whose deadline a later caller may put off.
pub(crate) async fn run_shared(check: &Check, app: App<'_>, extension: &Extension) -> CheckResult {
    let started = Instant::now();
    let deadline = Deadline::of(check.retry_policy, extension);
    let attempt = || async {
        // Boxed, so that a TCP check does not carry an HTTP check's buffers.
        match &check.target {
            Target::Http(http) => Box::pin(http::attempt(http, deadline)).await,
            Target::Grpc(grpc) => Box::pin(grpc::attempt(grpc, deadline)).await,
            Target::Tcp(address) => connect_and_close(address, deadline).await,
            Target::File(file) => {
                Box::pin(file::heartbeat(file, app.started, app.resident, deadline)).await
            }
            Target::Exec(words) => match app.resident {
                Some(resident) => {
                    let task = Task::Command(words.iter().map(|word| word.0.clone()).collect());
                    Box::pin(command(resident, task, check.retry_policy, deadline)).await
                }
                None => CheckError::ours("only a sidecar's resident runs commands").into(),
            },
        }
    };
    let (mut last, attempts) = until_answered(check.retry_policy.retries, deadline, attempt).await;
    if let Target::Grpc(grpc) = &check.target {
        Box::pin(grpc::look_for_tls(grpc, &mut last, deadline)).await;
    }
    let (RetryPolicy { timeout, is_patient, .. }, took) = (check.retry_policy, started.elapsed());
    if let Some(CheckError { reason, .. }) = &mut last.error
        && reason.cause == Cause::Timeout
        && (is_patient || !matches!(check.target, Target::Exec(_)))
        && took >= timeout
    {
        reason.fact += &format!(" (limit {})", rough(if is_patient { took } else { timeout }));
    }
    if last.error.is_some() && is_private(&check.target) {
        last = last.private();
    }
    last.concluded(&check.target, attempts, took)
}

/// A runner can't be told that its caller has left, so even a patient command has a limit.
async fn command(
    resident: &ResidentLink,
    task: Task,
    policy: RetryPolicy,
    deadline: Deadline<'_>,
) -> CheckResult {
    resident.wait_until_connected(policy.timeout).await;
    if !policy.is_patient || !resident.is_connected() {
        return resident.run(task, policy.timeout).await;
    }
    let result = deadline.bound(resident.run(task, PATIENCE)).await;
    result.unwrap_or_else(|| CheckError::timeout("before it ended").into())
}

/// Whether the check asks what a caller from the network could not ask the app itself.
pub(crate) fn is_private(target: &Target) -> bool {
    let is_loopback =
        |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    // In a pod, an app that is asked on loopback may listen nowhere else.
    let is_in_pod = || env::var("POD_IP").is_ok_and(|ip| !is_loopback(&ip));
    let has_credential = match target {
        Target::Http(http) => {
            let is_secret = |it: &Header| {
                it.file.is_some()
                    || is_credential(&it.name, &it.value.0)
                    || !is_guessable(it.name.as_str(), &it.value.0)
            };
            let target = http.location.target.as_str();
            http.tls.identity.is_some()
                || http.headers.iter().any(is_secret)
                || sent_secrets::credentials(target).next().is_some()
                || sent_secrets::query_values(target)
                    .any(|(name, value)| !is_guessable(name, value))
        }
        Target::Grpc(grpc) => grpc.tls.as_ref().is_some_and(|tls| tls.identity.is_some()),
        _ => false,
    };
    has_credential || target.address().is_none_or(|it| is_loopback(&it.host) && is_in_pod())
}

/// Mirrors `DoTCPProbe` in pkg/probe/tcp/tcp.go.
async fn connect_and_close(address: &Address, deadline: Deadline<'_>) -> CheckResult {
    match deadline.bound(connect::tcp(address)).await {
        Some(Ok(_connection)) => {
            CheckResult { text: Some(String::new()), ..CheckResult::default() }
        }
        Some(Err(error)) => error.into(),
        None => CheckError::timeout("before it could connect").into(),
    }
}

/// The last attempt that ran to its end, and how many were begun.
async fn until_answered<F: Future<Output = CheckResult>>(
    retries: u32,
    deadline: Deadline<'_>,
    attempt: impl Fn() -> F,
) -> (CheckResult, u32) {
    let is = |attempt: &CheckResult, kind| attempt.error.as_ref().is_some_and(|p| p.kind == kind);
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
        let deadline = Deadline::of(RetryPolicy::DEFAULT, &extension);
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
