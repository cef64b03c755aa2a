//! The commands' side of the routes.
//!
//! `probe` and `hook` run in the app's container, and call the sidecar through `blocking`. The
//! commands that a person runs use the [`Client`] below.

mod blocking;
pub mod command;
mod endpoint;
pub mod hidden;
pub mod hook;
pub mod probe;
pub mod screen;

use std::{error::Error, time::Duration};

use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

pub use self::endpoint::{CallError, Endpoint, Place};
use crate::api::{duration::rough, routes};

pub struct Client {
    http: reqwest::Client,
    endpoint: Endpoint,
}

impl Client {
    pub fn new(endpoint: Endpoint) -> Result<Self, String> {
        let mut builder =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        if let Some(folder) = endpoint.folder() {
            builder = builder.unix_socket(folder.socket());
        }
        Ok(Self { http: builder.build().map_err(|error| error.to_string())?, endpoint })
    }

    pub fn request(&self, method: Method, route: &str, timeout: Duration) -> RequestBuilder {
        let url = format!("http://{}{route}", self.endpoint.host());
        let request = self.http.request(method, url).timeout(timeout);
        request.query(&[("container", &self.endpoint.container)])
    }

    pub async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, CallError> {
        let response = request.send().await.map_err(|error| self.down(&error))?;
        let status = response.status().as_u16();
        let body = response.bytes().await.map_err(|error| self.down(&error))?;
        self.endpoint.decode(status, &body)
    }

    /// Returns as soon as the sidecar answers.
    pub async fn wait(&self, limit: Duration) -> Result<(), String> {
        let started = Instant::now();
        loop {
            let left = limit.saturating_sub(started.elapsed()).max(Duration::from_millis(50));
            let ping = self.request(Method::GET, routes::PING, left).send().await;
            match ping.and_then(reqwest::Response::error_for_status) {
                Ok(_) => return Ok(()),
                Err(error) if started.elapsed() >= limit => {
                    return Err(format!("gave up after {}: {}", rough(limit), self.down(&error)));
                }
                // Every millisecond here is added to the pod's start.
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    fn down(&self, error: &reqwest::Error) -> CallError {
        let root = std::iter::successors(Some(error as &dyn Error), |&error| error.source()).last();
        self.endpoint.down(root.unwrap_or(error))
    }
}
