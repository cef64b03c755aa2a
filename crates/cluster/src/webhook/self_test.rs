//! What `helm test` runs, in a pod that has asked for the sidecar.

use std::{path::Path, thread::sleep, time::Duration};

use clap::Args;
use inject::view::BINARY;
use runtime::terminal::{CliError, say};

use super::admission::SkipReason;

/// The kubelet kills us if it can't run our hook, which fails the test as it should.
const TIME_FOR_THE_HOOK: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct SelfTestArguments {
    /// This pod's annotation readylatch/skipped
    #[arg(long, default_value = "")]
    skipped: String,
    /// What to advise if the API server has not reached the webhook
    #[arg(long, default_value = "")]
    advice: String,
}

pub(crate) fn self_test(
    SelfTestArguments { skipped, advice }: SelfTestArguments,
) -> Result<(), CliError> {
    if Path::new(BINARY).exists() {
        sleep(TIME_FOR_THE_HOOK);
        say("this pod has got the sidecar, and the sidecar has started")
    } else if skipped.starts_with(SkipReason::Unsupported.into_str()) {
        // A pod that runs to completion can't have a classic sidecar.
        say(&format!(
            "the API server reaches the webhook, though it can't inject a test: {skipped}"
        ))
    } else if skipped.is_empty() {
        let why =
            "this pod did not get the sidecar, because the API server did not reach the webhook";
        Err(CliError::Failed(format!("{why}. {advice}")))
    } else {
        Err(CliError::Failed(format!("the webhook has left this pod alone: {skipped}")))
    }
}
