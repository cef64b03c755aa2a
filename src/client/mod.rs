//! The commands' side of the routes.

pub mod hook;
pub mod probe;
pub mod screen;

use std::{error::Error, fmt, time::Duration};

use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::{
    api::{control::Refusal, duration::rough, routes, text},
    state::Folder,
};

pub struct Client {
    http: reqwest::Client,
    base: String,
    pub folder: Option<Folder>,
    pub container: Option<String>,
    /// For messages.
    place: String,
}

#[derive(Debug)]
pub enum CallError {
    /// No answer: the sidecar is down, frozen or somewhere else.
    Down(String),
    Refused(Refusal),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Down(message) => f.write_str(message),
            Self::Refused(refusal) => {
                write!(f, "the sidecar refused: {}", text::one_line(&refusal.message, 4096))
            }
        }
    }
}

impl Client {
    pub fn new(
        folder: Option<Folder>,
        address: &str,
        container: Option<String>,
    ) -> Result<Self, String> {
        let builder =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let (builder, host, place) = match &folder {
            Some(folder) => (
                builder.unix_socket(folder.socket()),
                "readylatch",
                folder.socket().display().to_string(),
            ),
            None => (builder, address, address.to_owned()),
        };
        let http = builder.build().map_err(|error| error.to_string())?;
        Ok(Self { http, base: format!("http://{host}"), folder, container, place })
    }

    pub fn request(&self, method: Method, route: &str, timeout: Duration) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{route}", self.base)).timeout(timeout);
        request.query(&[("container", &self.container)])
    }

    pub async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, CallError> {
        let response = request.send().await.map_err(|error| self.down(&error))?;
        let status = response.status();
        let body = response.bytes().await.map_err(|error| self.down(&error))?;
        serde_json::from_slice(&body).map_err(|_| match serde_json::from_slice(&body) {
            Ok(refusal) => CallError::Refused(refusal),
            Err(_) => CallError::Down(format!(
                "{} answered {status}, but not as readylatch does",
                self.place
            )),
        })
    }

    /// Returns as soon as the sidecar answers.
    pub async fn wait(&self, patience: Duration) -> Result<(), String> {
        let started = Instant::now();
        loop {
            let left = patience.saturating_sub(started.elapsed()).max(Duration::from_millis(50));
            let ping = self.request(Method::GET, routes::PING, left).send().await;
            match ping.and_then(reqwest::Response::error_for_status) {
                Ok(_) => return Ok(()),
                Err(error) if started.elapsed() >= patience => {
                    return Err(format!(
                        "gave up after {}: {}",
                        rough(patience),
                        self.down(&error)
                    ));
                }
                // Every millisecond here is added to the pod's start.
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    fn down(&self, error: &reqwest::Error) -> CallError {
        let root = std::iter::successors(Some(error as &dyn Error), |&error| error.source()).last();
        let why = root.map(ToString::to_string).unwrap_or_default();
        CallError::Down(format!("the sidecar does not answer at {}: {why}", self.place))
    }
}
