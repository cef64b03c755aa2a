//! The controller's decisions, in virtual time.

mod back_out;
mod history;
mod peers;
mod simulation;
mod stories;
mod tracked_pod;

use std::time::Duration;

use serde_json::{Value, json};

use super::{events::Event, step::Snapshot, tracked_pod::TrackedPod};
use crate::{
    cache::Objects,
    report::ReportSummary,
    time::{UnixTime, timestamp},
};

const START: u64 = 2_000_000_000;

fn at(second: u64) -> UnixTime {
    Duration::from_secs(START + second)
}

fn merged(mut object: Value, changes: &Value) -> Value {
    json_patch::merge(&mut object, changes);
    object
}

fn event(reason: &str, subject: Value, message: &str, [first, last, count]: [u64; 3]) -> Value {
    json!({
        "metadata": {"namespace": "shop"},
        "involvedObject": merged(json!({"namespace": "shop", "fieldPath": "spec.containers{app}"}), &subject),
        "reason": reason, "message": message, "count": count,
        "firstTimestamp": timestamp(at(first)), "lastTimestamp": timestamp(at(last)),
    })
}

fn cache<T>(objects: impl IntoIterator<Item = T>) -> Objects<T> {
    objects.into_iter().enumerate().map(|(n, it)| ((String::new(), n.to_string()), it)).collect()
}

fn running() -> Value {
    json!({"state": {"running": {"startedAt": timestamp(at(1))}}})
}

fn waiting(reason: &str, message: &str) -> Value {
    json!({"state": {"waiting": {"reason": reason, "message": message}}})
}

/// With no events.
fn snapshot<'a>(
    pods: &'a Objects<TrackedPod>,
    reports: &'a Objects<ReportSummary>,
) -> Snapshot<'a> {
    static EVENTS: Objects<Event> = Objects::new();
    let events_until = Duration::MAX;
    Snapshot { pods, events: &EVENTS, events_until, reports, withholds_text: &|_| false }
}
