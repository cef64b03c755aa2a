//! What one mark permits, and when it changes or ends.

use serde_json::{Value, json};

use super::{
    at, cache, event,
    evidence::{followed, running},
    merged, snapshot,
};
use crate::kube::{
    cache::Objects,
    controller::{
        back_out::{BackOut, Owner},
        events::Warning,
        evidence::TrackedPod,
        reconciler::Reconciler,
        reference::{Reference, WorkloadId},
        step::{Action, CALL_INTERVAL, Snapshot},
    },
    report::{Cause, Fault, MarkState, RETENTION, Report},
    time::{UnixTime, timestamp},
    view,
};

fn workload() -> WorkloadId {
    WorkloadId { report: ("shop".into(), "statefulset-db".into()), title: "statefulset/db".into() }
}

fn owner() -> Reference {
    let [api_version, kind, namespace, name, uid] =
        ["apps/v1", "StatefulSet", "shop", "db", "db"].map(String::from);
    Reference { api_version, kind, namespace, name, uid }
}

/// A pod of the marked revision, without the sidecar.
fn native_pod() -> TrackedPod {
    let (owner, revision) = (Some(owner()), Some("r1".into()));
    TrackedPod { workload: workload(), owner, revision, created_at: at(5), ..TrackedPod::default() }
}

/// The workload's report, with a mark from second 0.
fn marked(changes: &Value) -> Objects<Report> {
    let mark = json!({"revision": "r1", "state": "backed_out", "cause": "pod_refused", "message": "", "at": timestamp(at(0))});
    let (WorkloadId { report: key, title }, marks) = (workload(), [merged(mark, changes)]);
    let metadata = json!({"namespace": key.0, "name": key.1});
    let report =
        json!({"metadata": metadata, "spec": {"workload": title}, "status": {"marks": marks}});
    Objects::from([(key, view::of(&report))])
}

#[test]
fn only_a_back_out_permits_a_deletion_and_one_that_has_no_effect_is_repeated_slowly() {
    let fault = Some(Fault::new(Cause::ImageNotPulled, "not found"));
    let pods = cache([TrackedPod { is_injected: true, fault, ..native_pod() }]);
    for (state, expected) in
        [("backed_out", &[30, 41, 52][..]), ("reported", &[]), ("withdrawn", &[])]
    {
        let (mut back_out, reports) = (BackOut::new(true, at(0)), marked(&json!({"state": state})));
        let seconds = Vec::from_iter((0..60).filter(|second| {
            back_out.learn(&owner(), Owner { is_active: true, ..Owner::default() }, at(*second));
            let (actions, _) = back_out.step(snapshot(&pods, &reports), at(*second));
            actions.iter().any(|it| matches!(it, Action::DeletePod { .. }))
        }));
        assert_eq!(seconds, expected, "{state}");
    }
}

#[test]
fn no_pod_is_deleted_while_a_container_of_the_users_runs() {
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    for (list, name) in lists.into_iter().flat_map(|it| [(it, "readylatch"), (it, "migrate")]) {
        let status = json!({"status": {list: [merged(running(), &json!({"name": name}))]}});
        let is_running = followed(&status, None).is_running;
        let fault = Some(Fault::new(Cause::PortUnreachable, "timed out"));
        let pods = cache([TrackedPod { is_injected: true, fault, is_running, ..native_pod() }]);
        let (mut back_out, reports) = (BackOut::new(true, at(0)), marked(&json!({})));
        let is_deleted = (0..60).any(|second| {
            back_out.learn(&owner(), Owner { is_active: true, ..Owner::default() }, at(second));
            let (actions, _) = back_out.step(snapshot(&pods, &reports), at(second));
            actions.iter().any(|it| matches!(it, Action::DeletePod { .. }))
        });
        assert_eq!(is_deleted, name == "readylatch", "{status}");
    }
}

#[test]
fn a_mark_is_withdrawn_only_when_a_pod_without_the_sidecar_meets_the_same_refusal() {
    let refusal = |message: &str, is_listed| {
        let event = event("FailedCreate", json!(owner()), message, [0, 20, 2]);
        Warning::read(&event, at(20), is_listed, true).unwrap()
    };
    let first = "pods \"db-0\" is forbidden: by a policy, used: cpu=1";
    let Warning::Refusal(found) = refusal(first, false) else { panic!() };
    let message = found.fault.unwrap().message;
    for (cause, refusal, pod, is_withdrawn) in [
        ("pod_refused", refusal(first, false), None, true),
        (
            "pod_refused",
            refusal(&first.replace("db-0", "db-1").replace("=1", "=2"), false),
            None,
            true,
        ),
        ("pod_refused", refusal(&first.replace("policy", "quota"), false), None, false),
        // A listed event may be from before the mark, and a native pod shows that the back-out has helped.
        ("pod_refused", refusal(first, true), None, false),
        ("pod_refused", refusal(first, false), Some(native_pod()), false),
        ("image_not_pulled", refusal(first, false), None, false),
    ] {
        let (pods, reports) =
            (cache(pod.clone()), marked(&json!({"cause": cause, "message": message})));
        let warnings = &cache([refusal]);
        let snapshot = Snapshot { warnings, ..snapshot(&pods, &reports) };
        let mut back_out = BackOut::new(true, at(0));
        back_out.step(snapshot, at(20));
        let lacks_injected_pod = Some((workload(), "r1".into()));
        back_out.learn(&owner(), Owner { is_active: true, lacks_injected_pod }, at(50));
        let state = back_out.step(snapshot, at(50)).1.get(&workload()).map(|it| it.marks[0].state);
        assert_eq!(
            state,
            is_withdrawn.then_some(MarkState::Withdrawn),
            "{cause} {warnings:?} {pod:?}"
        );
    }
}

#[test]
fn a_report_goes_when_no_pod_depends_on_it_and_it_is_old_or_superseded() {
    let reports = |since: Option<UnixTime>| marked(&json!({"unusedSince": since.map(timestamp)}));
    let native = native_pod();
    let later = TrackedPod {
        revision: Some("r2".into()),
        is_injected: true,
        is_ready: true,
        ..native.clone()
    };
    let unready = TrackedPod { is_ready: false, ..later.clone() };
    let earlier = TrackedPod { created_at: at(0), ..later.clone() };
    let now = at(0) + 2 * RETENTION;
    let [lately, long_ago] = [RETENTION / 2, RETENTION].map(|age| Some(now - age));
    // Each row has a new controller. The last column is the mark's time afterwards, if it is still there.
    for (pods, unused_since, afterwards) in [
        (vec![], None, Some(Some(now))),
        (vec![], lately, Some(lately)),
        (vec![], long_ago, None),
        (vec![&native], long_ago, Some(None)),
        (vec![&native, &later], None, Some(None)),
        (vec![&later], lately, None),
        (vec![&unready, &earlier], lately, Some(lately)),
    ] {
        let actions = Reconciler::new(true, at(0))
            .step(snapshot(&cache(pods.into_iter().cloned()), &reports(unused_since)), now);
        let expected = afterwards.map(|since| reports(since)[&workload().report].status.clone());
        match &actions[..] {
            [Action::WriteReport { status, .. }] => assert_eq!(*status, expected),
            other => assert!(other.is_empty() && afterwards == Some(unused_since), "{other:?}"),
        }
    }
    let just_started = Reconciler::new(true, now)
        .step(snapshot(&Objects::new(), &reports(long_ago)), now + CALL_INTERVAL / 2);
    assert!(just_started.is_empty(), "the controller before it may just have written");
}
