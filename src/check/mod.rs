//! Asks the app, as the kubelet would.

pub mod command;
mod deadline;
mod dial;
mod expect;
mod grpc;
mod h2;
pub mod http;
mod outcome;
mod p521;
pub mod progress;
mod retry;
pub mod runtime;
mod secrets;
mod tls;

pub use deadline::{Deadline, Extension};
pub use outcome::Outcome;
use outcome::{Attempt, CheckError};
use tokio::time::Instant;

use crate::config::check::{Address, Check, Target};

/// Apps and their access logs tell probes from traffic by this prefix.
const USER_AGENT: &str = "kube-probe/1.34";

pub async fn run(check: &Check) -> Outcome {
    run_extensible(check, &Extension::default()).await
}

pub async fn run_extensible(check: &Check, extension: &Extension) -> Outcome {
    let started = Instant::now();
    let deadline = Deadline::after(check.retry_policy.timeout, extension);
    let attempt = || async {
        // Boxed, so that a TCP check does not carry an HTTP check's buffers.
        match &check.target {
            Target::Http(http) => Box::pin(http::attempt(http, deadline)).await,
            Target::Grpc(grpc) => Box::pin(grpc::attempt(grpc, deadline)).await,
            Target::Tcp(address) => connect_and_close(address, deadline).await,
        }
    };
    let (mut last, attempts) =
        retry::until_answered(check.retry_policy.retries, deadline, attempt).await;
    if let Target::Grpc(grpc) = &check.target {
        Box::pin(grpc::look_for_tls(grpc, &mut last, deadline)).await;
    }
    Outcome::new(&check.target, last, attempts, started.elapsed())
}

async fn connect_and_close(address: &Address, deadline: Deadline<'_>) -> Attempt {
    match deadline.bound(dial::tcp(address)).await {
        Some(Ok(_connection)) => {
            Attempt { error: None, http_status: None, text: Some(String::new()) }
        }
        Some(Err(error)) => error.into(),
        None => CheckError::timeout("before it could connect").into(),
    }
}
