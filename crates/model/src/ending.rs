//! Why one run of a container ended. [`Ending::of`] alone decides that and words it, for `history`, for
//! `status` inside and outside the pod, for the log and for the termination message.
//!
//! Each cause needs evidence of its own. An app that is told to stop may exit with any code, so even an
//! exit code proves nothing while the news of a kill may have been lost.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{redact, tags::Tags, text};
use crate::Probe;

/// Begins our line in the app's termination message, which goes on with [`Ending::message`] and
/// ends with its [`Tags`].
pub const TERMINATION_PREFIX: &str = "readylatch: ";
/// Comes before failures that may not have been the cause.
pub const AS_CONTEXT: &str = "before it ended, ";
/// The runtime puts some 150 characters of its own before the reason why it could not start a container.
const MAX_LAST_WORDS_CHARS: usize = 300;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EndCause {
    Liveness,
    Startup,
    OomKilled,
    Exited,
    HookFailed,
    StartFailed,
    Stopped,
    Evicted,
    Unknown,
}

/// What was seen during the run, by the sidecar or in the kubelet's events.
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

/// All that is known of how one run ended. Any part may be missing.
#[derive(Default)]
pub struct Evidence<'a> {
    pub observed: Observed,
    pub termination: Option<&'a Termination>,
    /// The words of the pod's status, if it was evicted.
    pub eviction: Option<&'a str>,
    /// Why the kubelet stopped it, if it has said that this was for no probe and no hook.
    pub stop: Option<&'a str>,
    /// The kubelet may have killed it, although nothing here says so.
    pub may_lack_a_kill: bool,
}

impl Ending {
    pub fn of(evidence: &Evidence) -> Self {
        let Evidence { observed, termination, .. } = evidence;
        let (cause, why) = evidence.cause().unwrap_or_else(|| evidence.by_exit_code());
        let (exit_code, mut parts) = (termination.map(|it| it.exit_code), vec![why]);
        if let EndCause::Exited | EndCause::Unknown = cause {
            parts.extend(observed.failing_liveness.as_ref().map(FailedProbe::as_context));
            let outage = "the sidecar was down, and an http or grpc probe fails while it is";
            parts.extend(observed.sidecar_was_down.then(|| outage.into()));
        } else if let EndCause::Liveness | EndCause::Startup | EndCause::HookFailed = cause {
            // A bare code would be taken for that of the probe's command, or of the hook.
            parts.extend(exit_code.map(|code| format!("the app ended with exit code {code}")));
        } else if cause != EndCause::Evicted {
            parts.extend(exit_code.map(|code| format!("exit code {code}")));
        }
        if let Some(termination) = termination {
            // The runtime keeps this reason once any process of the container has been killed for memory.
            if termination.is_oom_killed() && cause != EndCause::OomKilled {
                parts.push("one of its processes was OOMKilled during that run".into());
            }
            if termination.was_started() && !termination.was_lost() {
                parts.extend(termination.last_words().map(|it| format!("its last words: {it}")));
            }
        }
        parts.retain(|part| !part.is_empty());
        Self { cause, exit_code, message: parts.join("; ") }
    }
}

impl Evidence<'_> {
    /// `None` if nothing but the exit code tells. Probes go on while the kubelet stops a container, and
    /// so may fail because of that, which is why the kubelet's own reasons come first.
    fn cause(&self) -> Option<(EndCause, String)> {
        let Self { observed, termination, .. } = self;
        let has = |is_so: fn(&Termination) -> bool| termination.is_some_and(is_so);
        let code = termination.map(|it| it.exit_code);
        let failed_probe = observed.failed_probe.as_ref().map(FailedProbe::describe);
        Some(if let Some(words) = self.eviction {
            (EndCause::Evicted, format!("the pod was evicted: {words}"))
        } else if let Some(why) = self.stop {
            (EndCause::Stopped, format!("the kubelet stopped it {why}"))
        } else if let Some(kill) = failed_probe.or_else(|| (*termination)?.failed_probe()) {
            kill
        } else if has(Termination::is_oom_killed) && (code == Some(137) || !self.is_in_doubt()) {
            (EndCause::OomKilled, "it was OOMKilled".into())
        } else if let Some(how) = &observed.failed_hook {
            (EndCause::HookFailed, format!("its own postStart hook failed: {how}"))
        } else if has(|it| !it.was_started()) {
            let error = termination.and_then(Termination::last_words).map(|it| format!(": {it}"));
            let why = format!("the runtime could not start it{}", error.unwrap_or_default());
            (EndCause::StartFailed, why)
        } else if has(Termination::was_lost) {
            (EndCause::Unknown, "the runtime lost it, as when its node restarts".into())
        } else if observed.sandbox_replaced && termination.is_none_or(Termination::seems_stopped) {
            let why = "the pod's sandbox was replaced, which stops every container";
            (EndCause::Stopped, why.into())
        } else {
            return None;
        })
    }

    /// The kubelet stops a container with SIGTERM and then SIGKILL, but so can anybody else.
    fn by_exit_code(&self) -> (EndCause, String) {
        let why = match self.termination.map(|it| it.exit_code) {
            None if self.observed.sidecar_was_down => String::new(),
            None => "the sidecar did not see why; `kubectl describe pod` has the exit code".into(),
            Some(137) => "it was ended by SIGKILL, with exit code 137".into(),
            Some(143) => "it was ended by SIGTERM, with exit code 143".into(),
            Some(code) if self.is_in_doubt() => {
                format!("it exited with code {code}, by itself or because the kubelet stopped it")
            }
            Some(code) => return (EndCause::Exited, format!("it exited with code {code}")),
        };
        (EndCause::Unknown, why)
    }

    /// Whether something may have made the kubelet stop it.
    fn is_in_doubt(&self) -> bool {
        let Observed { failing_liveness, sandbox_replaced, sidecar_was_down, .. } = &self.observed;
        let was_failing = failing_liveness.is_some() || *sidecar_was_down;
        self.may_lack_a_kill
            || *sandbox_replaced
            || (was_failing && self.termination.is_some_and(Termination::seems_stopped))
    }
}

impl Observed {
    /// For the sidecar, which never learns the exit code.
    pub fn ending(&self) -> Ending {
        Ending::of(&Evidence { observed: self.clone(), ..Evidence::default() })
    }
}

impl Termination {
    /// For a container that no probe can kill.
    pub fn ending(&self) -> Ending {
        Ending::of(&Evidence { termination: Some(self), ..Evidence::default() })
    }

    /// The message and the tags of our line in the termination message, if there is one.
    pub fn our_line(&self) -> Option<(&str, Tags)> {
        let mut lines = self.message.lines().rev();
        lines.find_map(|line| line.strip_prefix(TERMINATION_PREFIX)).map(Tags::split_off)
    }

    /// The last line of the termination message that is not ours. Credentials are removed from the whole
    /// text first, since the name of one may be on an earlier line. The app may have written over the beginning of ours.
    pub fn last_words(&self) -> Option<String> {
        let is_ours =
            |line: &str| line.starts_with(TERMINATION_PREFIX) || Tags::split_off(line).0 != line;
        let lines = self.message.lines().filter(|line| !is_ours(line));
        let text = redact::all(&Vec::from_iter(lines).join("\n"));
        Some(text::one_line(text.trim_end().lines().last()?, MAX_LAST_WORDS_CHARS))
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

    /// These are the usual exit codes after the kubelet's SIGTERM or SIGKILL.
    pub fn seems_stopped(&self) -> bool {
        matches!(self.exit_code, 0 | 137 | 143) && !self.is_oom_killed()
    }

    fn is_oom_killed(&self) -> bool {
        self.reason == "OOMKilled"
    }

    pub fn was_started(&self) -> bool {
        !matches!(self.reason.as_str(), "StartError" | "ContainerCannotRun")
    }

    /// With these reasons the exit code is made up by the runtime or the kubelet, and is not the app's.
    pub fn was_lost(&self) -> bool {
        ["Unknown", "ContainerStatusUnknown", "RestartingAllContainers"].contains(&&*self.reason)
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
            (&killed, Some((137, "OOMKilled", "")), "liveness", liveness),
            (&nothing(), Some((137, "OOMKilled", "")), "oom_killed", "it was OOMKilled; exit"),
            (
                &hook,
                Some((137, "Error", "")),
                "hook_failed",
                "its own postStart hook failed: exit 7",
            ),
            (&sandbox, Some((137, "Error", "")), "stopped", "the pod's sandbox was replaced"),
            (&sandbox, Some((1, "Error", "")), "unknown", "it exited with code 1, by itself or"),
            (&outage, Some((1, "Error", "")), "exited", "it exited with code 1; the sidecar was"),
            (&outage, Some((0, "Completed", "")), "unknown", "it exited with code 0, by itself or"),
            (&nothing(), Some((0, "Completed", "")), "exited", "it exited with code 0"),
            (&nothing(), Some((143, "Error", "")), "unknown", "it was ended by SIGTERM"),
            (&nothing(), Some((255, "Unknown", "")), "unknown", "the runtime lost it"),
            (
                &nothing(),
                Some((128, "StartError", "no")),
                "start_failed",
                "the runtime could not start it: no;",
            ),
            (&nothing(), None, "unknown", "the sidecar did not see why"),
            (
                &nothing(),
                Some((1, "", "own\nreadylatch: startup failed: 500 [limit=stall-timeout]\n")),
                "startup",
                "startup failed: 500; the app ended with exit code 1; its last words: own",
            ),
            (&nothing(), Some((1, "", "readylatch: can't start")), "exited", "it exited"),
        ] {
            let termination = exit.map(|(exit_code, reason, message)| Termination {
                exit_code,
                reason: reason.into(),
                message: message.into(),
                ..Termination::default()
            });
            let (observed, termination) = (observed.clone(), termination.as_ref());
            let ending = Ending::of(&Evidence { observed, termination, ..Evidence::default() });
            assert_eq!((ending.cause.into(), ending.exit_code), (cause, exit.map(|it| it.0)));
            assert!(ending.message.starts_with(begins), "{ending:?}");
        }
    }
}
