//! An HTTP check, with the kubelet's request and the kubelet's verdict.
//!
//! No HTTP/1 client can give either: reqwest always adds an Accept header and rewrites paths by
//! browsers' rules, and hyper refuses answers that Go reads. HTTP/2 is left to hyper.

mod body;
mod exchange;
mod head;
mod redirect;
mod request;

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use hyper::header::RETRY_AFTER;

use self::{exchange::Response, request::Request};
use super::{
    deadline::Deadline,
    outcome::{Attempt, CheckError, ErrorKind},
    runtime,
    secrets::Secrets,
};
use crate::{api::cause::Cause, config::check::Http};

/// The kubelet reads no more than this, and what follows can't change its verdict.
const MAX_BODY_BYTES: usize = 10 * 1024;
/// Go reads this much of a redirect's body, so one that stalls costs the whole timeout.
const MAX_REDIRECT_BODY_BYTES: usize = 2 * 1024;
/// The tenth redirect fails the probe.
const MAX_REDIRECTS: u32 = 9;
const HOOK_USER_AGENT: &str = "kube-lifecycle/1.34";

pub(super) async fn attempt(check: &Http, deadline: Deadline<'_>) -> Attempt {
    let (request, secrets) = match deadline.bound(Request::first(check, super::USER_AGENT)).await {
        Some(Ok(prepared)) => prepared,
        Some(Err(error)) => return error.into(),
        None => return CheckError::ours("a header's file could not be read in time").into(),
    };
    let mut redirects = 0;
    let mut attempt = match deadline.bound(follow(check, request, &mut redirects)).await {
        Some(Ok(answer)) => judge(check, answer, &secrets, deadline).await,
        Some(Err(mut error)) => {
            error.reason.quote = error.reason.quote.map(|quote| secrets.scrub(quote.as_bytes()));
            error.into()
        }
        None => CheckError::timeout("before it answered").into(),
    };
    if let Some(error) = attempt.error.as_mut().filter(|_| redirects > 0) {
        error.reason.fact = format!("was redirected and then {}", error.reason.fact);
        // A redirect is an answer, and an answer is never retried.
        if error.kind == ErrorKind::Unanswered {
            error.kind = ErrorKind::Final;
        }
    }
    attempt
}

/// Calls an app's own httpGet postStart hook as the kubelet does: no timeout, any status will do,
/// and an HTTPS hook that meets plain HTTP is sent again, without its credentials.
pub fn call_hook(hook: &Http) -> Result<(), CheckError> {
    runtime::block_on(call_hook_in_full(hook)).unwrap_or_else(|no_event_loop| {
        if hook.location.https {
            return Err(CheckError::ours(no_event_loop));
        }
        runtime::block_on_without_io(call_hook_once(hook)).map_err(CheckError::ours)?
    })
}

/// For a container whose seccomp profile allows no event loop. It follows no redirect.
async fn call_hook_once(hook: &Http) -> Result<(), CheckError> {
    let (request, _) = Request::first(hook, HOOK_USER_AGENT).await?;
    let address = &hook.location.address;
    let called =
        TcpStream::connect((address.host.as_str(), address.port)).and_then(|mut stream| {
            stream.write_all(&request.for_http1())?;
            stream.read_exact(&mut [0])
        });
    called.map_err(|error| CheckError::new(Cause::Unreachable, format!("failed: {error}")))
}

async fn call_hook_in_full(hook: &Http) -> Result<(), CheckError> {
    let call = async |hook: &Http| {
        let (request, _) = Request::first(hook, HOOK_USER_AGENT).await?;
        follow(hook, request, &mut 0).await.map(drop)
    };
    match call(hook).await {
        Err(error) if error.reason.cause == Cause::Tls => {
            let mut plain = hook.clone();
            plain.location.https = false;
            plain.headers.retain(|header| header.name != hyper::header::AUTHORIZATION);
            call(&plain).await
        }
        called => called,
    }
}

async fn follow(
    check: &Http,
    mut request: Request,
    redirects: &mut u32,
) -> Result<Response, CheckError> {
    loop {
        let mut answer = exchange::send(check, &request).await?;
        if check.expect.names_status(answer.status) {
            return Ok(answer);
        }
        let Some(next) = redirect::next(&request, answer.status, &answer.headers)? else {
            return Ok(answer);
        };
        if *redirects == MAX_REDIRECTS {
            return Err(CheckError::new(Cause::BadResponse, "stopped after 10 redirects"));
        }
        if answer.length().is_none_or(|length| length <= MAX_REDIRECT_BODY_BYTES as u64) {
            answer.read(MAX_REDIRECT_BODY_BYTES, &mut Vec::new()).await;
        }
        *redirects += 1;
        request = next;
    }
}

async fn judge(
    check: &Http,
    mut answer: Response,
    secrets: &Secrets,
    deadline: Deadline<'_>,
) -> Attempt {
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
        CheckError { retry_after: retry_after.map(str::to_owned), ..error.quoting(&text) }
    });
    Attempt { error, http_status: Some(status), text: broken.is_none().then_some(text) }
}
