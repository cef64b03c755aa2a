//! An HTTP check, with the kubelet's request and the kubelet's verdict.
//!
//! No HTTP/1 client can give either: reqwest always adds an Accept header and rewrites paths by
//! browsers' rules, and hyper refuses answers that Go reads. HTTP/2 is left to hyper.
//!
//! [`attempt`] builds the `request`, and `redirect` sends it through `exchange` until an answer is
//! final. `head` and `body` read HTTP/1, and `expect` judges the answer.

pub mod body;
mod exchange;
mod expect;
pub mod head;
mod hook;
pub mod redirect;
pub mod request;

use hyper::header::RETRY_AFTER;

pub use self::hook::call_hook;
use self::{exchange::Response, request::Request};
use super::{
    components,
    deadline::Deadline,
    dial::USER_AGENT,
    error::{CheckError, ErrorKind},
    outcome::Outcome,
    secrets::Secrets,
};
use crate::{api::cause::Cause, config::check::Http};

/// The kubelet reads no more than this, and what follows can't change its verdict.
const MAX_BODY_BYTES: usize = 10 * 1024;

/// Mirrors `DoHTTPProbe` in pkg/probe/http/http.go.
pub(super) async fn attempt(check: &Http, deadline: Deadline<'_>) -> Outcome {
    let (request, secrets) = match deadline.bound(Request::first(check, USER_AGENT)).await {
        Some(Ok(prepared)) => prepared,
        Some(Err(error)) => return error.into(),
        None => return CheckError::ours("a header's file could not be read in time").into(),
    };
    let mut redirects = 0;
    let mut attempt = match deadline.bound(redirect::follow(check, request, &mut redirects)).await {
        Some(Ok(answer)) => judge(check, answer, &secrets, deadline).await,
        Some(Err(mut error)) => {
            error.reason.quote = error.reason.quote.map(|quote| secrets.scrub(quote.as_bytes()));
            error.into()
        }
        None => CheckError::timeout("before it answered").into(),
    };
    if redirects > 0
        && let Some(error) = &mut attempt.error
    {
        error.reason.fact = format!("was redirected and then {}", error.reason.fact);
        // A redirect is an answer, and an answer is never retried.
        if error.kind == ErrorKind::Unanswered {
            error.kind = ErrorKind::Final;
        }
    }
    attempt
}

async fn judge(
    check: &Http,
    mut answer: Response,
    secrets: &Secrets,
    deadline: Deadline<'_>,
) -> Outcome {
    let status = answer.status;
    let mut body = Vec::new();
    // The kubelet reads the body before it looks at the status, and discards the result if that
    // fails: even a 500 is then no verdict.
    let broken = match deadline.bound(answer.read(MAX_BODY_BYTES, &mut body)).await {
        Some(Some(())) => None,
        Some(None) => Some((Cause::BadResponse, "broke off")),
        None => Some((Cause::Timeout, "stalled")),
    };
    let text = secrets.scrub(&body);
    let error = match broken {
        Some((cause, how)) => {
            let fact = format!("answered {status}, but the body {how} after {} bytes", body.len());
            Some(CheckError::new(cause, fact).of_kind(ErrorKind::Inconclusive))
        }
        None => check.expect.error_in(status, &body),
    };
    let error = error.map(|error| {
        let retry_after = answer.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = retry_after.filter(|value| status == 429 && value.len() <= 64);
        // Reading the JSON undoes its escapes, behind which a secret may have been.
        let failing = components::failing(&text).map(|it| secrets.scrub(it.as_bytes()));
        let error = error.quoting(failing.as_ref().unwrap_or(&text));
        CheckError { retry_after: retry_after.map(Box::from), ..error }
    });
    let text = broken.is_none().then_some(text);
    Outcome { error, http_status: Some(status), text, ..Outcome::default() }
}
