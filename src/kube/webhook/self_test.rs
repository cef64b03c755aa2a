//! What `helm test` runs, in a pod that has asked for the sidecar.

use std::{path::Path, thread::sleep, time::Duration};

use clap::Args;

use super::admission::SkipReason;
use crate::{
    api::terminal::{CliError, say},
    kube::view::BINARY,
};

/// The kubelet kills us if it can't run our hook, which fails the test as it should.
const TIME_FOR_THE_HOOK: Duration = Duration::from_secs(3);

const USUAL_CAUSES: &str = "this pod did not get the sidecar, because the API server did not reach the webhook. The usual causes:
- The webhook is not ready. See `kubectl logs deployment/readylatch` in this namespace.
- On EKS Fargate, port 10250 is the kubelet's. Set port=10260.
- A firewall, a security group or a NetworkPolicy keeps the API server from the webhook's port. Admit it.
- The API server can't reach pods, as on EKS with an overlay network. Set hostNetwork=true, and other ports.
- The webhook's certificate does not match the caBundle of 00-readylatch. Check the values under tls.";

#[derive(Args)]
pub struct SelfTestArguments {
    /// This pod's annotation readylatch/skipped
    #[arg(long, default_value = "")]
    skipped: String,
}

pub fn self_test(SelfTestArguments { skipped }: SelfTestArguments) -> Result<(), CliError> {
    if Path::new(BINARY).exists() {
        sleep(TIME_FOR_THE_HOOK);
        say("this pod has got the sidecar, and the sidecar has started")
    } else if skipped.starts_with(SkipReason::Unsupported.into_str()) {
        // A pod that runs to completion can't have a classic sidecar.
        say(&format!(
            "the API server reaches the webhook, though it can't inject a test: {skipped}"
        ))
    } else if skipped.is_empty() {
        Err(CliError::Failed(USUAL_CAUSES.into()))
    } else {
        Err(CliError::Failed(format!("the webhook has left this pod alone: {skipped}")))
    }
}
