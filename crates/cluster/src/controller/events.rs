//! What the controller keeps of Kubernetes' events.
//!
//! An event that comes again is one object with a count and its latest time. To tell which run of a
//! container it is about, we keep the last few of those times as the watch delivers them.

use std::time::Duration;

use inject::{
    view::{self, NAME},
    views,
};
use model::{Probe, Symptom, redact, text};
use serde_json::Value;

use super::reference::Reference;
use crate::{
    report::{Cause, MAX_MESSAGE_CHARS, PodFault},
    time::{self, UnixTime},
};

const MAX_TIMES: usize = 8;
const BURST: Duration = Duration::from_secs(5);
/// Once a pod has had ten events of one reason in different words, the kubelet makes one of all further ones.
/// That has the newest words, but goes on naming the container of the first.
const COMBINED: &str = "(combined from similar events): ";
/// The port speaks another protocol than the probe does, or lacks its gRPC service.
const WRONG_PROTOCOL: [&str; 4] =
    ["HTTP response to HTTPS", "malformed HTTP", "does not implement", "code = NotFound"];

views! {
    struct EventView {
        involved_object: InvolvedObject,
        reason: String,
        message: String,
        count: u32,
        first_timestamp: String,
        last_timestamp: String,
    }

    struct InvolvedObject { field_path: String }
}

/// The events that say something which a pod's status does not.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    ProbeFailure(ProbeFailure),
    Killing(Killing),
    Start(Start),
    /// The kubelet has set out to pull our image.
    Pull {
        pod_key: String,
        at: UnixTime,
    },
    Eviction(Eviction),
    Refusal(Refusal),
}

impl Event {
    /// `previous` is the same event, as it was before it came again.
    pub(crate) fn read(object: &Value, previous: Option<Self>, now: UnixTime) -> Option<Self> {
        let subject: Reference = view::of(object.get("involvedObject")?);
        // Whoever can write events in one namespace must have no say over another.
        object.pointer("/metadata/namespace").filter(|it| **it == subject.namespace)?;
        let event: EventView = view::of(object);
        let (pod_key, message) = (subject.key(), event.message());
        // The sender's clock may be ahead of ours.
        let at = time::parse(&event.last_timestamp)?.min(now);
        let is_ours = event.container().is_some_and(|it| it == NAME);
        let times = event.times(match previous {
            Some(Self::ProbeFailure(it)) => it.times,
            Some(Self::Killing(it)) => it.times,
            _ => Times::default(),
        });
        match event.reason.as_str() {
            "Unhealthy" => ProbeFailure::read(&event, pod_key, times).map(Self::ProbeFailure),
            "Killing" => Some(Self::Killing(Killing {
                pod_key,
                container: match message.split_once("ontainer ") {
                    Some((_, rest)) => rest.split(' ').next()?.into(),
                    None => event.container().filter(|_| !event.is_combined())?,
                },
                reason: KillReason::of(message),
                count: event.count,
                times,
            })),
            "Started" => Some(Self::Start(Start { pod_key, is_ours, count: event.count, at })),
            "Pulling" if is_ours => Some(Self::Pull { pod_key, at }),
            "Evicted" if is_over_our_limit(message) => {
                let fault = PodFault::new(Cause::SidecarFailing, &format!("Evicted: {message}"));
                Some(Self::Eviction(Eviction { pod_key, fault, at }))
            }
            "FailedCreate" => {
                let fault = PodFault::new(Cause::PodRefused, message);
                let began_at = time::parse(&event.first_timestamp).unwrap_or(at);
                let is_burst = event.count > 2 && at < began_at + BURST;
                Some(Self::Refusal(Refusal { owner: subject, fault, at, is_burst }))
            }
            _ => None,
        }
    }
}

impl EventView {
    fn message(&self) -> &str {
        self.message.trim_start_matches(COMBINED)
    }

    fn is_combined(&self) -> bool {
        self.message.starts_with(COMBINED)
    }

    fn container(&self) -> Option<String> {
        Some(self.involved_object.field_path.split_once('{')?.1.strip_suffix('}')?.into())
    }

    fn times(&self, Times(mut times): Times) -> Times {
        if self.is_combined() {
            return Times(Vec::from_iter(time::parse(&self.last_timestamp)));
        }
        let both = [&self.first_timestamp, &self.last_timestamp];
        times.extend(both.into_iter().filter_map(|it| time::parse(it)));
        times.sort();
        times.dedup();
        times.drain(..times.len().saturating_sub(MAX_TIMES));
        Times(times)
    }
}

/// When an event has come, as far as we have seen. The oldest is first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Times(pub Vec<UnixTime>);

impl Times {
    pub(crate) fn last_within(
        &self,
        span: &std::ops::RangeInclusive<UnixTime>,
    ) -> Option<UnixTime> {
        self.0.iter().copied().rfind(|time| span.contains(time))
    }
}

/// The kubelet has started a container, for the last time `at` this.
#[derive(Clone, Debug)]
pub(crate) struct Start {
    pub pod_key: String,
    /// It is the sidecar.
    pub is_ours: bool,
    pub count: u32,
    pub at: UnixTime,
}

/// The kubelet has set out to stop a container.
#[derive(Clone, Debug)]
pub(crate) struct Killing {
    pub pod_key: String,
    pub container: String,
    pub reason: KillReason,
    pub count: u32,
    pub times: Times,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KillReason {
    Probe(Probe),
    FailedHook,
    Resize,
    /// Its image has been changed, for example.
    NewDefinition,
    /// The kubelet stops the whole pod.
    Pod,
}

impl KillReason {
    /// The messages are those of `computePodActions` and `startContainer` in pkg/kubelet/kuberuntime.
    fn of(message: &str) -> Self {
        let has_failed = |probe: &Probe| message.contains(&format!(" failed {probe} probe"));
        match Probe::ALL.into_iter().find(has_failed) {
            Some(probe) => Self::Probe(probe),
            None if message == "FailedPostStartHook" => Self::FailedHook,
            None if message.contains(" resize requires ") => Self::Resize,
            None if message.contains(" definition changed") => Self::NewDefinition,
            None => Self::Pod,
        }
    }
}

/// The kubelet has evicted a pod over a limit of our volume or our container.
#[derive(Clone, Debug)]
pub(crate) struct Eviction {
    pub pod_key: String,
    pub fault: PodFault,
    pub at: UnixTime,
}

/// The messages are from pkg/kubelet/eviction. A node under pressure names our container too, but in other
/// words, and only as one of those that use more than they request.
fn is_over_our_limit(message: &str) -> bool {
    let limits =
        [format!("Usage of EmptyDir volume \"{NAME}\""), format!("Container {NAME} exceeded")];
    limits.iter().any(|it| message.starts_with(it))
}

/// A workload's controller could not create a pod.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub owner: Reference,
    pub fault: PodFault,
    pub at: UnixTime,
    /// It has come several times, all within a moment.
    pub is_burst: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct ProbeFailure {
    pub pod_key: String,
    pub container: String,
    /// It may be about another container. See [`COMBINED`].
    is_combined: bool,
    pub probe: Probe,
    /// The kubelet's message, with no credentials. For a command it is the app's output.
    pub output: String,
    pub count: u32,
    pub last_at: UnixTime,
    pub times: Times,
}

impl ProbeFailure {
    fn read(event: &EventView, pod_key: String, times: Times) -> Option<Self> {
        let (probe, output) = event.message().split_once(" probe failed: ")?;
        // The kubelet quotes a command that has timed out, and its arguments may hold a password.
        let is_timeout = output.starts_with("command ") && output.contains(" timed out");
        let output = if is_timeout { "its command timed out" } else { output };
        Some(Self {
            pod_key,
            container: event.container()?,
            is_combined: event.is_combined(),
            probe: Probe::from_word(&probe.to_lowercase()).ok()?,
            output: text::one_line(
                &redact::all(&text::one_line(output, 4 * MAX_MESSAGE_CHARS)),
                MAX_MESSAGE_CHARS,
            ),
            count: event.count,
            last_at: time::parse(&event.last_timestamp)?,
            times,
        })
    }

    /// `is_alone` says that no other container of the pod has this probe.
    pub(crate) fn is_of(&self, container: &str, is_alone: bool) -> bool {
        if self.is_combined { is_alone } else { self.container == container }
    }

    fn status_code(&self) -> Option<u16> {
        self.output.strip_prefix("HTTP probe failed with statuscode: ")?.parse().ok()
    }

    /// What the status code means, if it is one that the sidecar gives for an app that has not answered.
    fn sidecars_words(&self, asks_sidecar: bool) -> Option<&'static str> {
        match self.status_code() {
            Some(502) if asks_sidecar => Some("the sidecar got no good answer from the app"),
            Some(504) if asks_sidecar => {
                Some("the sidecar got no good answer from the app in time")
            }
            _ => None,
        }
    }

    /// By the errors of Go's clients. Any other words are a command's, or those of a gRPC server that is not serving.
    pub(crate) fn symptom(&self, asks_sidecar: bool) -> Option<Symptom> {
        // An HTTP client's error begins with the URL, whose path may have any word.
        let error = match self.output.strip_prefix("Get \"") {
            Some(rest) => rest.split_once("\": ")?.1,
            None => &self.output,
        };
        let has = |words: &[&str]| words.iter().any(|it| error.contains(it));
        match self.status_code() {
            _ if self.sidecars_words(asks_sidecar).is_some() => Some(Symptom::Unavailable),
            Some(code) => Symptom::of(model::Cause::BadStatus, Some(code)),
            None if has(&WRONG_PROTOCOL) => Some(Symptom::BadAnswer),
            None if !self.is_unanswered() && !error.starts_with("dial tcp ") => {
                Some(Symptom::Unavailable)
            }
            None if has(&["connection refused", "connection reset", "EOF"]) => {
                Some(Symptom::Refused)
            }
            None => has(&["timeout", "deadline exceeded"]).then_some(Symptom::TimedOut),
        }
    }

    pub(crate) fn words(&self, asks_sidecar: bool, withholds_text: bool) -> &str {
        self.sidecars_words(asks_sidecar).unwrap_or(match self.output.as_str() {
            "" => "its command failed, and printed nothing",
            _ if withholds_text && self.status_code().is_none() => "its output is withheld",
            output => output,
        })
    }

    /// By the messages of pkg/probe/http and pkg/probe/grpc. The sidecar passes on the app's own status
    /// code, so any code counts as its answer.
    pub(crate) fn is_unanswered(&self) -> bool {
        let beginnings = [
            "Get \"",
            "timeout: ",
            "error: failed to connect",
            "error: this server does not implement",
            "error: health rpc probe failed: rpc error: code = Unavailable desc = connection error",
        ];
        beginnings.iter().any(|it| self.output.starts_with(it))
    }
}

/// The events of one pod.
#[derive(Default)]
pub(crate) struct PodEvents<'a> {
    pub failures: Vec<&'a ProbeFailure>,
    pub killings: Vec<&'a Killing>,
    pub starts: Vec<&'a Start>,
    pub pull_began_at: Option<UnixTime>,
    pub eviction: Option<&'a Eviction>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_of_a_probe_has_no_say_in_its_symptom() {
        let symptom = |path: &str, error: &str| {
            let event = view::of(&serde_json::json!({
                "involvedObject": {"fieldPath": "spec.containers{app}"},
                "message": format!("Liveness probe failed: Get \"http://10.0.0.7{path}\": {error}"),
                "lastTimestamp": "2027-01-03T02:00:00Z",
            }));
            ProbeFailure::read(&event, String::new(), Times::default()).unwrap().symptom(false)
        };
        for path in ["/live", "/EOF", "/timeout"] {
            assert_eq!(symptom(path, "context deadline exceeded"), Some(Symptom::TimedOut));
            assert_eq!(symptom(path, "EOF"), Some(Symptom::Refused));
            assert_eq!(symptom(path, "dial tcp 10.0.0.7:80: connect: no route to host"), None);
        }
    }
}
