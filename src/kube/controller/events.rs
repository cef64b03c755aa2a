//! What the controller keeps of Kubernetes' events.
//!
//! An event that comes again is one object with a count and its latest time. To tell which run of a
//! container it is about, we keep the last few of those times as the watch delivers them.

use serde_json::Value;

use super::reference::Reference;
use crate::{
    api::{probe::Probe, redact, text},
    kube::{
        inject::most_for_sidecar,
        report::{Cause, Fault, MAX_MESSAGE_CHARS},
        time::{self, UnixTime},
        view::{self, NAME, Quantity, views},
    },
};

const MAX_TIMES: usize = 8;

views! {
    struct Event {
        involved_object: Subject,
        reason: String,
        message: String,
        count: u32,
        first_timestamp: String,
        last_timestamp: String,
        source: Source,
    }

    struct Source { host: String }
    struct Subject { field_path: String }
}

impl Event {
    /// The event and what it is about. Whoever can write events in one namespace must have no say
    /// over another.
    fn read(object: &Value) -> Option<(Self, Reference)> {
        let subject: Reference = view::of(object.get("involvedObject")?);
        object.pointer("/metadata/namespace").filter(|it| **it == subject.namespace)?;
        Some((view::of(object), subject))
    }

    fn message(&self) -> &str {
        self.message.trim_start_matches("(combined from similar events): ")
    }

    fn container(&self) -> Option<String> {
        Some(self.involved_object.field_path.split_once('{')?.1.strip_suffix('}')?.into())
    }

    fn times(&self) -> Times {
        let both = [&self.first_timestamp, &self.last_timestamp];
        Times(both.into_iter().filter_map(|it| time::parse(it)).collect())
    }
}

/// When an event has come, as far as we have seen. The oldest is first.
#[derive(Clone, Debug, Default)]
pub struct Times(pub Vec<UnixTime>);

impl Times {
    fn add(&mut self, earlier: Self) {
        self.0.extend(earlier.0);
        self.0.sort();
        self.0.dedup();
        self.0.drain(..self.0.len().saturating_sub(MAX_TIMES));
    }

    pub fn last_within(&self, span: &std::ops::RangeInclusive<UnixTime>) -> Option<UnixTime> {
        self.0.iter().copied().rfind(|time| span.contains(time))
    }
}

/// The kubelet has set out to stop a container.
#[derive(Clone, Debug)]
pub struct Killing {
    pub pod_key: String,
    pub container: String,
    pub motive: Motive,
    pub count: u32,
    pub times: Times,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Motive {
    Probe(Probe),
    FailedHook,
    /// Its image has been changed, for example, or its pod needs a new sandbox.
    Other,
}

impl Killing {
    /// The messages are those of `computePodActions` and `startContainer` in pkg/kubelet/kuberuntime.
    pub fn read(object: &Value, previous: Option<Self>) -> Option<Self> {
        let (event, subject) = Event::read(object)?;
        let has_failed =
            |probe: &Probe| event.message().contains(&format!(" failed {probe} probe"));
        let motive = match Probe::ALL.into_iter().find(has_failed) {
            Some(probe) => Motive::Probe(probe),
            None if event.message() == "FailedPostStartHook" => Motive::FailedHook,
            None => Motive::Other,
        };
        let mut times = event.times();
        times.add(previous.map(|it| it.times).unwrap_or_default());
        Some(Self {
            pod_key: subject.key(),
            container: event.container()?,
            motive,
            count: event.count,
            times,
        })
    }
}

/// The kubelet has set out to pull an image.
#[derive(Clone, Debug)]
pub struct Pull {
    pub node: String,
    /// Its namespace and its name.
    pub pod: (String, String),
    pub pod_uid: String,
    /// The image is for a native sidecar of ours. The kubelet reports a classic one as started only with
    /// the app, so there the status can't show when the pull has ended.
    pub is_ours: bool,
    pub at: UnixTime,
}

impl Pull {
    pub fn read(object: &Value) -> Option<Self> {
        let (event, Reference { namespace, name, uid, .. }) = Event::read(object)?;
        Some(Self {
            is_ours: event.involved_object.field_path == format!("spec.initContainers{{{NAME}}}"),
            at: time::parse(&event.last_timestamp)?,
            node: event.source.host,
            pod: (namespace, name),
            pod_uid: uid,
        })
    }
}

/// What the controller keeps of a Warning event.
#[derive(Clone, Debug)]
pub enum Warning {
    Refusal(Refusal),
    ProbeFailure(ProbeFailure),
    Eviction(Eviction),
}

/// The kubelet has evicted a pod over a limit of our volume or our container.
#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod_key: String,
    pub fault: Fault,
    pub at: UnixTime,
}

/// A workload's controller could not create a pod.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub owner: Reference,
    /// `None` if it has nothing to do with what is in the pod.
    pub fault: Option<Fault>,
    pub last_at: UnixTime,
    /// When we heard of it, by our own clock.
    pub seen_at: UnixTime,
    /// We heard of it from a list, so it may be much older than `seen_at`.
    pub is_listed: bool,
}

#[derive(Clone, Debug)]
pub struct ProbeFailure {
    pub pod_key: String,
    pub container: String,
    pub probe: Probe,
    /// The kubelet's message, with no credentials. For a command it is the app's output.
    pub output: String,
    pub count: u32,
    pub first_at: UnixTime,
    pub last_at: UnixTime,
    pub times: Times,
}

/// The API server refuses a pod with these messages whatever is in it, as when another webhook is down.
/// A timeout is not among them, because a policy may be slow only over our image.
const UNRELATED_REFUSALS: [&str; 10] = [
    "error looking up service account",
    "because it is being terminated",
    "no PriorityClass with name",
    "no endpoints available for service",
    "connect: connection refused",
    "x509: ",
    "etcdserver: ",
    "Operation cannot be fulfilled",
    "already exists",
    "PersistentVolumeClaim",
];

fn may_be_ours(refusal: &str, checks_quotas: bool) -> bool {
    match refusal.split_once("exceeded quota") {
        // A policy has looked at the pod, whatever error its message goes on to quote.
        _ if refusal.contains("denied the request") || refusal.contains("denied request") => true,
        // A later webhook, such as Istio's, can take the room that we have counted on.
        Some((_, figures)) if checks_quotas => {
            lacks_only_a_sidecars_room(figures).unwrap_or_default()
        }
        _ => !UNRELATED_REFUSALS.iter().any(|it| refusal.contains(it)),
    }
}

/// The figures are as in `requested: cpu=2,memory=2Gi, used: cpu=1,memory=1Gi, limited: …`, for the
/// resources that are exceeded (`CheckRequest` in k8s.io/apiserver's resourcequota).
fn lacks_only_a_sidecars_room(figures: &str) -> Option<bool> {
    let list = |title: &str| {
        let entries = figures.split_once(title)?.1.split(' ').next()?.split(',');
        let amount = |text: &str| Quantity::read(&text.into()).map_or(0, |it| it.thousandths);
        Some(Vec::from_iter(
            entries.filter_map(|it| it.split_once('=')).map(|(name, it)| (name, amount(it))),
        ))
    };
    let (requested, used, limited) = (list("requested: ")?, list("used: ")?, list("limited: ")?);
    let mut rows = requested.into_iter().zip(used).zip(limited);
    Some(rows.all(|(((name, requested), (_, used)), (_, limited))| {
        requested.saturating_add(used).saturating_sub(limited) <= most_for_sidecar(name)
    }))
}

impl Warning {
    /// `checks_quotas` says that the webhook adds no sidecar for which a quota lacks room.
    pub fn read(
        object: &Value,
        now: UnixTime,
        is_listed: bool,
        checks_quotas: bool,
    ) -> Option<Self> {
        let (event, subject) = Event::read(object)?;
        let message = event.message();
        let last_at = time::parse(&event.last_timestamp)?;
        if event.reason == "FailedCreate" {
            let fault =
                may_be_ours(message, checks_quotas).then(|| Fault::new(Cause::PodRefused, message));
            let refusal = Refusal { owner: subject, fault, last_at, seen_at: now, is_listed };
            return Some(Self::Refusal(refusal));
        }
        if event.reason == "Evicted" {
            // These are from pkg/kubelet/eviction. A node under pressure names our container too, but
            // in other words, and only as one of those that use more than they request.
            let limits = [
                format!("Usage of EmptyDir volume \"{NAME}\""),
                format!("Container {NAME} exceeded"),
            ];
            let is_ours = limits.iter().any(|it| message.starts_with(it));
            let fault = Fault::new(Cause::SidecarFailing, &format!("Evicted: {message}"));
            let eviction = Eviction { pod_key: subject.key(), fault, at: last_at };
            return is_ours.then_some(Self::Eviction(eviction));
        }
        let (probe, output) = message.split_once(" probe failed: ")?;
        // The kubelet quotes a command that has timed out, and its arguments may hold a password.
        let is_timeout = output.starts_with("command ") && output.contains(" timed out");
        let output = if is_timeout { "its command timed out" } else { output };
        (event.reason == "Unhealthy").then_some(Self::ProbeFailure(ProbeFailure {
            pod_key: subject.key(),
            container: event.container()?,
            probe: Probe::from_word(&probe.to_lowercase()).ok()?,
            output: text::one_line(
                &redact::credentials(&text::one_line(output, 4 * MAX_MESSAGE_CHARS)),
                MAX_MESSAGE_CHARS,
            ),
            count: event.count,
            first_at: time::parse(&event.first_timestamp)?,
            last_at,
            times: event.times(),
        }))
    }

    /// Keeps the times of the same event as it was before.
    pub fn after(mut self, previous: Option<Self>) -> Self {
        if let (Self::ProbeFailure(new), Some(Self::ProbeFailure(old))) = (&mut self, previous) {
            new.times.add(old.times);
        }
        self
    }
}

impl ProbeFailure {
    /// By the messages of pkg/probe/http and pkg/probe/grpc. The sidecar passes on the app's own status
    /// code, so any code counts as its answer.
    pub fn is_unanswered(&self) -> bool {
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
pub struct PodEvents<'a> {
    pub failures: Vec<&'a ProbeFailure>,
    pub killings: Vec<&'a Killing>,
    pub eviction: Option<&'a Eviction>,
}
