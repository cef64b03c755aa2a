//! The calls to the controller, for the hold on peers.

use std::{fs, path::PathBuf};

use model::{
    config::{Process, timeouts::HOLD_CHECK},
    duration::rough,
    peers::{Call, Canary, ROUTE, Verdict},
    redact,
};
use reqwest::Response;
use runtime::{root_cause, threads};
use tokio::time::timeout;
use tower::BoxError;
use url::Url;

use super::connect;

const MAX_ANSWER_BYTES: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Controller {
    url: Url,
    token_file: PathBuf,
}

impl Controller {
    pub(crate) fn of(process: &Process) -> Option<Self> {
        let url = process.controller.as_ref()?.0.join(ROUTE).ok()?;
        Some(Self { url, token_file: process.token_file.clone() })
    }

    /// `canary` is the one that we are being held for. The error says why there is no verdict.
    pub(crate) async fn report_failure(
        &self,
        container: String,
        canary: Option<Canary>,
    ) -> Result<Verdict, String> {
        let (canary, canary_run) = canary.map(|it| (it.pod, it.run)).unzip();
        let call = Call { container, canary, canary_run, ..Call::default() };
        let ask = async { read_verdict(self.send(call).await?).await };
        let why = match timeout(HOLD_CHECK, ask).await {
            Ok(Ok(verdict)) => return Ok(verdict),
            Ok(Err(error)) => match error.downcast_ref::<reqwest::Error>() {
                Some(error) => format!("can't be reached: {}", root_cause(error)),
                None => error.to_string(),
            },
            Err(_) => format!(
                "can't be reached within {}; does a NetworkPolicy block it?",
                rough(HOLD_CHECK)
            ),
        };
        Err(format!("the controller at {} {why}", self.url.authority()))
    }

    /// Nothing here depends on the answer.
    pub(crate) async fn report_boot(&self, container: String, is_alive: bool) {
        let call = Call { container, is_booting: true, is_alive, ..Call::default() };
        timeout(HOLD_CHECK, self.send(call)).await.ok();
    }

    async fn send(&self, call: Call) -> Result<Response, BoxError> {
        // The kubelet replaces the token before it runs out, so it is read for each call.
        let token = threads::for_file(&self.token_file, |path| fs::read_to_string(path)).await;
        let token = token.map_err(|error| {
            format!("was not asked, for lack of {}: {error}", self.token_file.display())
        })?;
        // reqwest's own lookups could pile up threads while DNS is down.
        let host = self.url.host_str().unwrap_or_default();
        let addresses = threads::lookup_host(host.trim_matches(['[', ']']), 0).await;
        let addresses = addresses.map_err(|error| format!("can't be reached: {error}"))?;
        let client = connect::plain_reqwest()?.resolve_to_addrs(host, &addresses).build()?;
        let request = client.post(self.url.clone()).query(&call);
        Ok(request.bearer_auth(token.trim()).send().await?)
    }
}

async fn read_verdict(answer: Response) -> Result<Verdict, BoxError> {
    let (status, is_short) =
        (answer.status(), answer.content_length().is_some_and(|it| it <= MAX_ANSWER_BYTES));
    let body = if is_short { answer.text().await? } else { String::new() };
    let verdict = if status.is_success() { serde_json::from_str(&body).ok() } else { None };
    let words = || redact::quote(&body).unwrap_or("no verdict".into());
    Ok(verdict.ok_or_else(|| format!("answered {}: {}", status.as_u16(), words()))?)
}
