//! The call of the hold on peers: a sidecar tells the controller that liveness has failed, and is told
//! whether to hold. After a restart, the sidecar also tells how the boot is going.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A call is a POST with a [`Call`] as its query, and the pod's token as its bearer token.
pub const ROUTE: &str = "/peers";
/// The token is made for this audience, so it is of no use with the API server.
pub const AUDIENCE: &str = "readylatch.internal";
pub const TOKEN_FILE: &str = "/var/run/secrets/readylatch/token";

#[derive(Default, Serialize, Deserialize)]
pub struct Call {
    pub container: String,
    /// It tells of no failure, but that the container has been restarted and is not known to be ready.
    /// There is then no verdict.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_booting: bool,
    /// Its liveness check passes all the same.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_alive: bool,
    /// A caller that is being held repeats these two from its last verdict. A new controller knows nothing
    /// of the hold, and would otherwise choose another canary.
    pub canary: Option<String>,
    pub canary_run: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub is_held: bool,
    pub failing: usize,
    pub replicas: usize,
    /// `None` while too few are failing for anything to be held.
    pub canary: Option<Canary>,
}

/// The one replica that is restarted, to see whether that helps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Canary {
    pub pod: String,
    pub outcome: Outcome,
    /// The `restartCount` at which it last failed.
    #[serde(default)]
    pub run: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Restarting,
    /// It has been restarted, and neither is Ready nor passes its liveness check.
    NotReady,
    /// It has come back, but not yet for long enough to tell.
    Watched,
    FailedAgain,
    Cured,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} replicas are failing", self.failing, self.replicas)?;
        let Some(Canary { pod, outcome, .. }) = &self.canary else { return Ok(()) };
        let what = match outcome {
            Outcome::Restarting => "is being restarted first",
            Outcome::NotReady => "was restarted and has not become ready",
            Outcome::Watched => "was restarted and has just come back",
            Outcome::FailedAgain => "was restarted and has failed again",
            Outcome::Cured => "was cured by its restart",
        };
        write!(f, ", and the canary {} {what}", super::text::one_line(pod, 253))
    }
}
