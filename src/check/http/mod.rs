//! An HTTP check, with the kubelet's request and the kubelet's verdict.
//!
//! No HTTP/1 client can give either: reqwest always adds an Accept header and rewrites paths by
//! browsers' rules, and hyper refuses answers that Go reads. HTTP/2 is left to hyper.
//!
//! [`attempt`] has `exchange` send the request and follow its redirects, and then judges the final
//! answer. `http1` reads an answer in that version.

pub(crate) mod exchange;
pub(crate) mod http1;

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use hyper::header::RETRY_AFTER;
use model::{
    Cause,
    config::{Expect, Http, Pattern},
};
use runtime::threads;

use self::exchange::{Request, Response};
use super::{
    components,
    connect::USER_AGENT,
    result::{CheckError, CheckResult, ErrorKind},
    secrets::Secrets,
};
use crate::check::deadline::Deadline;

/// The kubelet reads no more than this, and what follows can't change its verdict.
const MAX_BODY_BYTES: usize = 10 * 1024;

/// Mirrors `DoHTTPProbe` in pkg/probe/http/http.go.
pub(super) async fn attempt(check: &Http, deadline: Deadline<'_>) -> CheckResult {
    let (request, secrets) = match deadline.bound(Request::first(check, USER_AGENT)).await {
        Some(Ok(prepared)) => prepared,
        Some(Err(error)) => return error.into(),
        None => return CheckError::ours("a header's file could not be read in time").into(),
    };
    let mut redirects = 0;
    let mut attempt = match deadline.bound(exchange::follow(check, request, &mut redirects)).await {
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
) -> CheckResult {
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
        None => error_in(&check.expect, status, &body),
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
    CheckResult { error, http_status: Some(status), text, ..CheckResult::default() }
}

fn error_in(expect: &Expect, status: u16, body: &[u8]) -> Option<CheckError> {
    let mismatch = |what: String| {
        CheckError::new(Cause::BodyMismatch, format!("answered {status}, but {what}"))
    };
    status_error(expect, status).or_else(|| body_mismatch(expect, body).map(mismatch))
}

fn status_error(expect: &Expect, status: u16) -> Option<CheckError> {
    // To the kubelet (`DoHTTPProbe`), a redirect that it does not follow is a pass.
    let is_accepted = if expect.statuses.is_empty() {
        (200..400).contains(&status)
    } else {
        expect.names_status(status)
    };
    let answered = || format!("answered {status}");
    Some(match status {
        _ if is_accepted => return None,
        429 => CheckError::new(Cause::Throttled, answered())
            .hinting("is a rate limiter in front of the health route? Exempt it"),
        404 => CheckError::new(Cause::BadStatus, answered()).hinting(
            "does this image serve the probe's `httpGet.path`, or is it older than the manifest?",
        ),
        400..600 => CheckError::new(Cause::BadStatus, answered()),
        200..400 => {
            CheckError::new(Cause::BadStatus, format!("answered {status}, not an expected status"))
        }
        _ => CheckError::new(
            Cause::BadResponse,
            format!("answered {status}, which is not a final HTTP status"),
        ),
    })
}

fn body_mismatch(expect: &Expect, body: &[u8]) -> Option<String> {
    if let Some(Pattern(regex)) = &expect.body
        && !regex.is_match(&String::from_utf8_lossy(body))
    {
        return Some(format!("the body does not match `{}`", regex.as_str().escape_debug()));
    }
    if expect.json.is_empty() {
        return None;
    }
    let without_bom = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let Ok(document) = serde_json::from_slice::<serde_json::Value>(without_bom) else {
        return Some("the body is not JSON of at most 10 KiB".into());
    };
    let (pointer, wanted) = expect.json.iter().find(|(pointer, wanted)| {
        !document.pointer(pointer).is_some_and(|found| {
            found == wanted
                || (found.is_f64() != wanted.is_f64() && found.as_f64() == wanted.as_f64())
        })
    })?;
    Some(format!("{pointer} is not {wanted}"))
}

const HOOK_USER_AGENT: &str = "kube-lifecycle/1.34";

/// Mirrors `runHTTPHandler` in pkg/kubelet/lifecycle/handlers.go: there is no timeout, any status
/// will do, and an HTTPS hook that meets plain HTTP is sent again, without its credentials.
pub(crate) fn call_hook(hook: &Http) -> Result<(), CheckError> {
    threads::block_on(call_hook_in_full(hook)).unwrap_or_else(|no_event_loop| {
        if hook.location.https {
            return Err(CheckError::ours(no_event_loop));
        }
        threads::block_on_without_io(call_hook_once(hook)).map_err(CheckError::ours)?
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
        exchange::follow(hook, request, &mut 0).await.map(drop)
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
