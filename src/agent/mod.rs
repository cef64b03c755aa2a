//! The commands' side of the routes.
//!
//! `hook`, `on_kill` and `probe` run in the app's container, as its hooks and its exec probes, and
//! the hook may leave a `resident` there, as its `sibling`, which starts a `runner` for each task.
//! They must work under the app's seccomp profile and CPU
//! limit, so they call the sidecar through `blocking`. `command` runs the app's own commands, and
//! `hidden` keeps their words out of the process list.
//!
//! The commands that a person runs use the [`Client`] below, which is reqwest.

mod blocking;
pub mod command;
mod endpoint;
pub mod hooks;
pub mod probe;
pub mod resident;

use std::{error::Error, time::Duration};

use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;

pub use self::endpoint::{CallError, Endpoint, Place};
use crate::{
    api::{control::Ack, duration, routes, status::SidecarStatus},
    sidecar::check::{connect, root_cause},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Client {
    http: reqwest::Client,
    endpoint: Endpoint,
}

impl Client {
    pub fn new(endpoint: Endpoint) -> Result<Self, Box<dyn Error>> {
        // The sidecar speaks no TLS.
        let mut builder = connect::reqwest_trusting(&[])?;
        if let Some(folder) = endpoint.folder() {
            builder = builder.unix_socket(folder.socket());
        }
        Ok(Self { http: builder.build()?, endpoint })
    }

    pub async fn status(&self) -> Result<SidecarStatus, CallError> {
        self.send(self.request(Method::GET, routes::STATUS, CALL_TIMEOUT)).await
    }

    /// Calls `/pause`, `/drain` or `/resume`.
    pub async fn control(
        &self,
        route: &str,
        span: Option<Duration>,
        reason: Option<String>,
    ) -> Result<Ack, CallError> {
        let query = [("for", span.map(duration::exact)), ("reason", reason)];
        self.send(self.request(Method::POST, route, CALL_TIMEOUT).query(&query)).await
    }

    fn request(&self, method: Method, route: &str, timeout: Duration) -> RequestBuilder {
        let url = format!("http://{}{route}", self.endpoint.host());
        let request = self.http.request(method, url).timeout(timeout);
        request.query(&[("container", &self.endpoint.container)])
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, CallError> {
        let response = request.send().await.map_err(|error| self.down(&error))?;
        let status = response.status().as_u16();
        let body = response.bytes().await.map_err(|error| self.down(&error))?;
        self.endpoint.decode(status, &body)
    }

    pub async fn ping(&self, timeout: Duration) -> Result<(), CallError> {
        let ping = self.request(Method::GET, routes::PING, timeout).send().await;
        ping.and_then(reqwest::Response::error_for_status).map(drop).map_err(|it| self.down(&it))
    }

    fn down(&self, error: &reqwest::Error) -> CallError {
        self.endpoint.down(root_cause(error))
    }
}
