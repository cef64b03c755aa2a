//! Why one run of a container ended. [`Ending::of`] alone decides that and words it, for `status`
//! inside and outside the pod, for the log and for the termination message.
//!
//! The sidecar knows about probes and hooks, and the kubelet knows the exit code. Either may be
//! missing, and what neither knows is left unsaid.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{redact, tags::Tags, text};
use crate::Probe;

/// Begins our line in the app's termination message, which goes on with [`Ending::message`] and
/// ends with its [`Tags`].
pub const TERMINATION_PREFIX: &str = "readylatch: ";
/// Comes before failures that may not have been the cause.
pub const AS_CONTEXT: &str = "before it ended, ";

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EndCause {
    Liveness,
    Startup,
    OomKilled,
    Exited,
    HookFailed,
    Unknown,
}

/// What the sidecar saw during the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observed {
    /// It has reached its `failureThreshold`.
    pub failed_probe: Option<FailedProbe>,
    /// Liveness was failing, but we were not told its threshold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_liveness: Option<FailedProbe>,
    /// How the app's own postStart hook failed.
    pub failed_hook: Option<String>,
    /// The pod has had another network since, so the kubelet has stopped all its containers.
    pub sandbox_replaced: bool,
    /// Liveness probes went unanswered just before the end. We can't know how many.
    pub sidecar_was_down: bool,
}

/// The failures in a row of a liveness or startup probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedProbe {
    pub probe: Probe,
    /// The failures in a row. `None` in a record from a release that did not keep this.
    pub count: Option<u32>,
    /// `None` if it says the same as the last.
    pub first: Option<String>,
    pub last: String,
}

/// The kubelet's `ContainerStateTerminated`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Termination {
    pub exit_code: i32,
    pub reason: String,
    pub message: String,
    pub started_at: Option<String>,
    pub finished_at: Option<String>,
    #[serde(rename = "containerID")]
    pub container_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub cause: EndCause,
    pub exit_code: Option<i32>,
    /// The cause comes first.
    pub message: String,
}

impl Ending {
    pub fn of(observed: &Observed, termination: Option<&Termination>) -> Self {
        let exit_code = termination.map(|it| it.exit_code);
        let probe = observed.failed_probe.as_ref().map(FailedProbe::describe);
        let probe = probe.or_else(|| termination?.failed_probe());
        let causes = [
            (termination.is_some_and(|it| it.reason == "OOMKilled"))
                .then(|| (EndCause::OomKilled, "it was OOMKilled".into())),
            probe,
            observed
                .failed_hook
                .as_ref()
                .map(|how| (EndCause::HookFailed, format!("its own postStart hook failed: {how}"))),
            (observed.sandbox_replaced)
                .then(|| (EndCause::Unknown, with_sandbox(exit_code).into())),
            termination
                .and_then(Termination::never_exited)
                .map(|why| (EndCause::Unknown, why.into())),
        ];
        let (causes, mut parts): (Vec<_>, Vec<_>) = causes.into_iter().flatten().unzip();
        let cause = match (causes.first(), exit_code) {
            (Some(cause), _) => {
                parts.extend(exit_code.map(|code| format!("exit code {code}")));
                *cause
            }
            (None, _) => {
                let (cause, words) = by_exit_code(exit_code);
                if exit_code.is_some() || !observed.sidecar_was_down {
                    parts.push(words);
                }
                parts.extend(observed.failing_liveness.as_ref().map(FailedProbe::as_context));
                if observed.sidecar_was_down {
                    parts.push(
                        "the sidecar was down, and an http or grpc probe fails while it is".into(),
                    );
                }
                cause
            }
        };
        Self { cause, exit_code, message: parts.join("; ") }
    }
}

impl Termination {
    /// The message and the tags of our line in the termination message, if there is one.
    pub fn our_line(&self) -> Option<(&str, Tags)> {
        let mut lines = self.message.lines().rev();
        lines.find_map(|line| line.strip_prefix(TERMINATION_PREFIX)).map(Tags::split_off)
    }

    /// Our line begins with the probe's name, and outlasts the sidecar. The app can write such a line
    /// too, so credentials are removed from it again.
    fn failed_probe(&self) -> Option<(EndCause, String)> {
        let (message, _) = self.our_line()?;
        let cause = match Probe::from_word(message.split(' ').next()?).ok()? {
            Probe::Liveness => EndCause::Liveness,
            Probe::Startup => EndCause::Startup,
            Probe::Readiness => return None,
        };
        Some((cause, text::one_line(&redact::all(message), 1024)))
    }

    /// With these reasons the exit code is made up by the runtime or the kubelet, and is not the app's.
    fn never_exited(&self) -> Option<&'static str> {
        match self.reason.as_str() {
            "Unknown" | "ContainerStatusUnknown" => {
                Some("the runtime lost it, as when its node restarts")
            }
            "StartError" | "ContainerCannotRun" => Some("the runtime could not start it"),
            _ => None,
        }
    }
}

/// An app that is told to stop mostly exits with 0, or dies of the signal. With any other code it may
/// have crashed just before, or at a time when we could not watch it.
fn with_sandbox(exit_code: Option<i32>) -> &'static str {
    match exit_code {
        None | Some(0 | 137 | 143) => "the pod's sandbox was replaced, which stops every container",
        Some(_) => "it exited, either by itself or because the pod's sandbox was replaced",
    }
}

/// The kubelet stops a container with SIGTERM and then SIGKILL, but so can anybody else.
fn by_exit_code(code: Option<i32>) -> (EndCause, String) {
    let killed = |signal, code| format!("it was ended by {signal}, with exit code {code}");
    match code {
        Some(code @ 137) => (EndCause::Unknown, killed("SIGKILL", code)),
        Some(code @ 143) => (EndCause::Unknown, killed("SIGTERM", code)),
        Some(code) => (EndCause::Exited, format!("it exited with code {code}")),
        None => (
            EndCause::Unknown,
            "the sidecar did not see why; `kubectl describe pod` has the exit code".into(),
        ),
    }
}

impl FailedProbe {
    /// This does not begin with the probe's name, so a line with it puts no blame on the probe.
    pub fn as_context(&self) -> String {
        format!("{AS_CONTEXT}{}", self.describe().1)
    }

    fn describe(&self) -> (EndCause, String) {
        let Self { probe, count, first, last } = self;
        let times =
            count.filter(|count| *count > 1).map(|count| format!(" {count} times in a row"));
        let why =
            first.as_ref().map_or(last.clone(), |first| format!("first {first}; last {last}"));
        let cause = if *probe == Probe::Startup { EndCause::Startup } else { EndCause::Liveness };
        (cause, format!("{probe} failed{}: {why}", times.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_comes_first_and_nothing_is_guessed() {
        let (first, last) = (Some("503".into()), "timed out".into());
        let probe = FailedProbe { probe: Probe::Liveness, count: Some(3), first, last };
        let nothing = Observed::default;
        let killed = Observed { failed_probe: Some(probe), sidecar_was_down: true, ..nothing() };
        let hook = Observed { failed_hook: Some("exit 7".into()), ..nothing() };
        let sandbox = Observed { sandbox_replaced: true, ..nothing() };
        let outage = Observed { sidecar_was_down: true, ..nothing() };
        let liveness = "liveness failed 3 times in a row: first 503; last timed out";
        for (observed, exit, cause, begins) in [
            (&killed, None, "liveness", liveness),
            (&killed, Some((0, "Completed", "")), "liveness", liveness),
            (&killed, Some((137, "OOMKilled", "")), "oom_killed", "it was OOMKilled; liveness"),
            (
                &hook,
                Some((137, "Error", "")),
                "hook_failed",
                "its own postStart hook failed: exit 7",
            ),
            (&sandbox, Some((137, "Error", "")), "unknown", "the pod's sandbox was replaced"),
            (&sandbox, Some((1, "Error", "")), "unknown", "it exited, either by itself or"),
            (&outage, Some((1, "Error", "")), "exited", "it exited with code 1; the sidecar was"),
            (&nothing(), Some((0, "Completed", "")), "exited", "it exited with code 0"),
            (&nothing(), Some((143, "Error", "")), "unknown", "it was ended by SIGTERM"),
            (&nothing(), Some((255, "Unknown", "")), "unknown", "the runtime lost it"),
            (&nothing(), Some((128, "StartError", "")), "unknown", "the runtime could not start"),
            (&nothing(), None, "unknown", "the sidecar did not see why"),
            (
                &nothing(),
                Some((1, "", "own\nreadylatch: startup failed: 500 [limit=stall-timeout]\n")),
                "startup",
                "startup failed: 500; exit code 1",
            ),
            (&nothing(), Some((1, "", "readylatch: can't start")), "exited", "it exited"),
        ] {
            let termination = exit.map(|(exit_code, reason, message)| Termination {
                exit_code,
                reason: reason.into(),
                message: message.into(),
                ..Termination::default()
            });
            let ending = Ending::of(observed, termination.as_ref());
            assert_eq!((ending.cause.into(), ending.exit_code), (cause, exit.map(|it| it.0)));
            assert!(ending.message.starts_with(begins), "{ending:?}");
        }
    }
}
