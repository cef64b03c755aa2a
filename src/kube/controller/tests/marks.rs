//! What one mark permits, and when it changes or ends.

use serde_json::json;

use super::{at, merged, snapshot};
use crate::kube::{
    api_server::Objects,
    controller::{
        evidence::TrackedPod,
        reconciler::Reconciler,
        reference::WorkloadId,
        step::{Action, CALL_INTERVAL},
    },
    report::{RETENTION, Report},
    time::{UnixTime, timestamp},
    view,
};

#[test]
fn a_report_goes_when_no_pod_depends_on_it_and_it_is_old_or_superseded() {
    let workload = WorkloadId { report: ("shop".into(), "pod-a".into()), title: "pod/a".into() };
    let reports = |unused_since: Option<UnixTime>| {
        let mark = json!({"revision": "r1", "state": "backed_out", "cause": "pod_refused", "message": "", "at": timestamp(at(0))});
        let marks = [merged(mark, &json!({"unusedSince": unused_since.map(timestamp)}))];
        let metadata = json!({"namespace": "shop", "name": "pod-a"});
        let report = json!({"metadata": metadata, "spec": {"workload": "pod/a"}, "status": {"marks": marks}});
        Objects::from([(workload.report.clone(), view::of::<Report>(&report))])
    };
    let native = TrackedPod {
        workload: workload.clone(),
        revision: Some("r1".into()),
        created_at: at(5),
        ..TrackedPod::default()
    };
    let later = TrackedPod {
        revision: Some("r2".into()),
        is_injected: true,
        is_ready: true,
        ..native.clone()
    };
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
    ] {
        let pods = pods
            .into_iter()
            .enumerate()
            .map(|(n, pod)| ((n.to_string(), String::new()), pod.clone()));
        let actions = Reconciler::new(true, at(0))
            .step(snapshot(&pods.collect(), &reports(unused_since)), now);
        let expected = afterwards.map(|since| reports(since)[&workload.report].status.clone());
        match &actions[..] {
            [Action::WriteReport { status, .. }] => assert_eq!(*status, expected),
            other => assert!(other.is_empty() && afterwards == Some(unused_since), "{other:?}"),
        }
    }
    let just_started = Reconciler::new(true, now)
        .step(snapshot(&Objects::new(), &reports(long_ago)), now + CALL_INTERVAL / 2);
    assert!(just_started.is_empty(), "the controller before it may just have written");
}
