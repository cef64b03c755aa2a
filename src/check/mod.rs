//! Asks the app, as the kubelet would.

pub mod command;
mod dial;
mod expect;
mod grpc;
mod h2;
pub mod http;
mod outcome;
mod p521;
pub mod progress;
mod retry;
mod secrets;
mod tls;

pub use outcome::Outcome;
use outcome::{Attempt, Problem};
use tokio::time::{Instant, timeout_at};

use crate::config::check::{Address, Check, Target};

/// Apps and their access logs tell probes from traffic by this prefix.
const USER_AGENT: &str = "kube-probe/1.34";

pub async fn run(check: &Check) -> Outcome {
    let started = Instant::now();
    let deadline = started + check.patience.timeout;
    let attempt = || async {
        // Boxed, so that a TCP check does not carry an HTTP check's buffers.
        match &check.target {
            Target::Http(http) => Box::pin(http::attempt(http, deadline)).await,
            Target::Grpc(grpc) => Box::pin(grpc::attempt(grpc, deadline)).await,
            Target::Tcp(address) => connect_and_close(address, deadline).await,
        }
    };
    let (mut last, attempts) =
        retry::until_answered(check.patience.retries, deadline, attempt).await;
    if let Target::Grpc(grpc) = &check.target {
        Box::pin(grpc::look_for_tls(grpc, &mut last, deadline)).await;
    }
    Outcome::new(&check.target, last, attempts, started.elapsed())
}

async fn connect_and_close(address: &Address, deadline: Instant) -> Attempt {
    match timeout_at(deadline, dial::tcp(address)).await {
        Ok(Ok(_connection)) => {
            Attempt { problem: None, http_status: None, text: Some(String::new()) }
        }
        Ok(Err(problem)) => problem.into(),
        Err(_) => Problem::timeout("before it could connect").into(),
    }
}
