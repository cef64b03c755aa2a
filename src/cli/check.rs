//! `check`: runs one check from the command line.

use clap::Args;
use futures_util::{StreamExt, future::ready, stream};
use hyper::http::uri::PathAndQuery;
use model::{
    CheckReport, Detail,
    config::{Check, CheckDefaults, Target, check_url},
    duration::rough,
    redact,
};
use runtime::terminal::{CliError, say, say_json};
use serde::Serialize;

use super::flags::RetryFlags;
use crate::check;

const USUAL_PATHS: &str = "/healthz /readyz /livez /health /ready /live /ping /status \
    /health/ready /health/live /-/ready /-/healthy /actuator/health /api/health";

#[derive(Args)]
pub(crate) struct CheckArguments {
    /// http://…, https://…, h2c://…, tcp://HOST:PORT, grpc://HOST:PORT[/SERVICE], grpcs://… or
    /// file:///PATH?max-age=D
    check: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    retry_policy: RetryFlags,
}

#[derive(Serialize)]
struct JsonOutput {
    #[serde(flatten)]
    report: CheckReport,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
}

pub(crate) async fn run(arguments: CheckArguments) -> Result<(), CliError> {
    let retry_policy = arguments.retry_policy.retry_policy();
    let check = check_url::parse(&arguments.check)
        .and_then(|spec| spec.resolve(&CheckDefaults { retry_policy, ..CheckDefaults::default() }))
        .map_err(|error| CliError::Usage(error.to_string()))?;
    if matches!(check.target, Target::Exec(_)) {
        return Err(CliError::Usage(
            "a command runs in the app's container; try it with `kubectl exec`".into(),
        ));
    }
    redact::READER_IS_TRUSTED.get_or_init(|| ());
    let outcome = check::run(&check).await;
    let message = match (outcome.reason(), outcome.http_status) {
        (Some(reason), _) => reason.message(Detail::Full),
        (None, Some(status)) => {
            format!("{} answered {status} in {}", check.target, rough(outcome.took))
        }
        (None, None) if check.target.address().is_none() => format!("{} is fresh", check.target),
        (None, None) => format!("{} answered in {}", check.target, rough(outcome.took)),
    };
    let hint = match outcome.http_status {
        Some(404) => Some(other_paths(&check).await),
        _ => outcome.reason().and_then(|reason| reason.hint.clone()),
    };
    let report = outcome.report("check", Detail::Full);
    if arguments.json {
        say_json(&JsonOutput { report: CheckReport { message: Some(message), ..report }, hint })?;
    } else {
        let verdict = report.cause.map_or("pass".into(), |cause| format!("fail ({cause})"));
        let hint = hint.map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
        say(&format!("{verdict}: {message}{hint}"))?;
    }
    outcome.error.map_or(Ok(()), |_| Err(CliError::AlreadyReported))
}

/// A manifest that is newer than its image asks for a path that the app does not have yet.
async fn other_paths(check: &Check) -> String {
    let attempts = USUAL_PATHS.split(' ').map(async |path| {
        let mut other = check.clone();
        let Target::Http(http) = &mut other.target else { return None };
        if http.location.target.path() == path {
            return None;
        }
        http.location.target = PathAndQuery::from_static(path);
        let status = check::run(&other).await.http_status.filter(|status| *status != 404)?;
        Some(format!("{path} ({status})"))
    });
    // A few at a time, because a small server's backlog may be as short as five.
    let answers: Vec<_> = stream::iter(attempts).buffered(4).filter_map(ready).collect().await;
    if answers.is_empty() {
        return "none of the usual health paths answers on this port either; is it the right port?"
            .into();
    }
    format!(
        "is the image older than the manifest? These answer on the same port: {}",
        answers.join(", ")
    )
}
