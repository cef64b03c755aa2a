//! The app's own httpGet postStart hook, which ours has taken the place of.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use super::{redirect, request::Request};
use crate::{
    api::cause::Cause,
    config::check::Http,
    sidecar::check::{error::CheckError, runtime},
};

const USER_AGENT: &str = "kube-lifecycle/1.34";

/// Mirrors `runHTTPHandler` in pkg/kubelet/lifecycle/handlers.go: there is no timeout, any status
/// will do, and an HTTPS hook that meets plain HTTP is sent again, without its credentials.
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
    let (request, _) = Request::first(hook, USER_AGENT).await?;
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
        let (request, _) = Request::first(hook, USER_AGENT).await?;
        redirect::follow(hook, request, &mut 0).await.map(drop)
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
