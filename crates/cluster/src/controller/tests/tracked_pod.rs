//! What points at us in pods and events.

use serde_json::{Value, json};

use super::{at, cache, event, merged, running, snapshot, waiting};
use crate::{
    cache::Objects,
    controller::{
        back_out::{BackOutPlanner, OwnerState},
        events::Event,
        reference::WorkloadId,
        runs::PodUpdate,
        step::{Action, Snapshot},
        tracked_pod::TrackedPod,
    },
    report::{Cause, MAX_BACK_OUTS, ReportSummary},
    time::timestamp,
};

/// The kubelet's event when a firewall drops its readiness probe.
const DROPPED: &str = "Readiness probe failed: Get \"http://10.0.0.1:7311/readyz\": i/o timeout";

fn followed(object: &Value, previous: Option<TrackedPod>) -> TrackedPod {
    TrackedPod::follow(previous, PodUpdate { object, is_listed: false, now: at(0) }).0
}

/// A pod that the webhook has injected, that started at second 0, and that has never been ready.
fn stuck_pod(sidecar: Value, app: Value) -> Value {
    let hook = json!({"postStart": {"exec": {"command": ["/readylatch/readylatch", "poststart"]}}});
    let condition =
        json!({"type": "Ready", "status": "False", "lastTransitionTime": timestamp(at(0))});
    json!({
        "metadata": {"namespace": "shop", "name": "a", "uid": "a", "annotations": {"readylatch/admitted": "r1/"}},
        "spec": {
            "initContainers": [{"name": "readylatch", "ports": [{"containerPort": 7311}]}],
            "containers": [{
                "name": "app", "lifecycle": hook,
                "readinessProbe": {"httpGet": {"port": 7311}, "periodSeconds": 10},
                "livenessProbe": {"httpGet": {"port": 8080}},
            }],
        },
        "status": {
            "startTime": timestamp(at(0)), "conditions": [condition],
            "initContainerStatuses": [merged(json!({"name": "readylatch"}), &sidecar)],
            "containerStatuses": [merged(json!({"name": "app"}), &app)],
        },
    })
}

fn after_exit(status: Value, restarts: u64, code: i32) -> Value {
    merged(
        status,
        &json!({"restartCount": restarts, "lastState": {"terminated": {"exitCode": code}}}),
    )
}

fn hook_error(error: &str, exit_code: i32) -> Value {
    let message = format!(
        "Exec lifecycle hook ([/readylatch/readylatch poststart -- x hunter2]) for Container \"app\" \
         in Pod \"a_shop(a)\" failed - error: {error}, message: \"\""
    );
    after_exit(waiting("PostStartHookError", &message), 0, exit_code)
}

fn cause_of(pod: &Value) -> Option<Cause> {
    let fault = followed(pod, None).fault?;
    assert!(!fault.message.contains("hunter2"), "{fault:?}");
    Some(fault.cause)
}

#[test]
fn only_a_fault_of_our_own_container_points_at_us() {
    let idle = || waiting("PodInitializing", "");
    for (sidecar, app, cause) in [
        (waiting("ErrImagePull", "https://me:hunter2@a"), idle(), Some(Cause::ImageNotPulled)),
        (waiting("InvalidImageName", ""), idle(), Some(Cause::ImageNotPulled)),
        (waiting("CreateContainerConfigError", ""), idle(), Some(Cause::SidecarFailing)),
        (after_exit(waiting("CrashLoopBackOff", ""), 2, 2), idle(), Some(Cause::SidecarFailing)),
        (
            after_exit(waiting("CrashLoopBackOff", ""), 1, 137),
            running(),
            Some(Cause::SidecarFailing),
        ),
        (after_exit(waiting("CrashLoopBackOff", ""), 0, 2), idle(), Some(Cause::SidecarFailing)),
        (after_exit(running(), 9, 137), running(), None),
        (idle(), idle(), None),
        (running(), waiting("ImagePullBackOff", ""), None),
        (running(), after_exit(waiting("CrashLoopBackOff", ""), 9, 1), None),
    ] {
        assert_eq!(cause_of(&stuck_pod(sidecar.clone(), app)), cause, "{sidecar}");
    }
    for (names, cause) in [("[readylatch vault]", Some(Cause::SidecarFailing)), ("[vault]", None)] {
        let message = format!("containers with incomplete status: {names}");
        let status =
            json!({"status": {"conditions": [{"type": "Initialized", "message": message}]}});
        assert_eq!(cause_of(&merged(stuck_pod(running(), idle()), &status)), cause);
    }
    let stuck = stuck_pod(waiting("ErrImagePull", ""), idle());
    let copied = json!({"ownerReferences": [{"uid": "another", "controller": true}]});
    for not_ours in [json!({"annotations": null}), copied] {
        assert_eq!(cause_of(&merged(stuck.clone(), &json!({"metadata": not_ours}))), None);
    }
}

#[test]
fn a_hook_that_cannot_be_run_is_told_from_an_app_that_has_exited_and_from_its_own_hook() {
    let runtime = "OCI runtime exec failed: exec failed:";
    let exited = "command '/readylatch/readylatch poststart -- x hunter2' exited with";
    for (error, exit_code, is_ours) in [
        (format!("{runtime} exec: \"/readylatch/readylatch\": permission denied"), 0, true),
        (format!("{runtime} chdir to cwd (\"/gone\") failed"), 137, true),
        (format!("{runtime} something that we have never seen"), 143, true),
        (format!("{exited} 255: exec /readylatch/readylatch: permission denied"), 0, true),
        (format!("{exited} 159: "), 0, true),
        (format!("{runtime} cannot exec in a stopped container"), 137, false),
        (format!("{runtime} error executing setns process: exit status 1"), 1, false),
        (format!("{exited} 126: {runtime} cannot exec a container that has stopped"), 1, false),
        (format!("{exited} 137: "), 0, true),
        (format!("{exited} 137: "), 1, false),
        (format!("{exited} 7: readylatch: app: generation 1 began"), 137, false),
    ] {
        let pod = stuck_pod(running(), hook_error(&error, exit_code));
        assert_eq!(cause_of(&pod), is_ours.then_some(Cause::HookNotRun), "{error}");
    }
    let first = followed(&stuck_pod(running(), hook_error(&format!("{exited} 159"), 0)), None);
    let then = |app| followed(&stuck_pod(running(), app), Some(first.clone())).fault.is_some();
    let backing_off = |restarts| after_exit(waiting("CrashLoopBackOff", ""), restarts, 0);
    assert_eq!([backing_off(0), running()].map(then), [true, false]);
    assert!(!then(hook_error(&format!("{exited} 7: readylatch: app: generation 2 began"), 137)));
}

/// The seconds, of the first hundred, at which the pod's workload would be marked. `seen` gives the pod
/// and the events.
fn marked_in(seen: impl Fn(u64) -> (Value, Vec<Value>)) -> Vec<u64> {
    let (mut back_out, reports) = (BackOutPlanner::new(true, at(0)), Objects::new());
    Vec::from_iter((0..100).filter(|second| {
        let ((pod, events), now) = (seen(*second), at(*second));
        let pods = cache([followed(&pod, None)]);
        let events = &cache(events.iter().filter_map(|it| Event::read(it, None, now)));
        !back_out.step(Snapshot { events, ..snapshot(&pods, &reports) }, now).1.is_empty()
    }))
}

fn about_the_pod(reason: &str, message: &str, second: u64) -> Value {
    event(reason, json!({"uid": "a"}), message, [0, second, 1])
}

#[test]
fn a_fault_has_to_last_for_thirty_seconds_without_a_break() {
    for (gap, marked_at) in [(0..0, 30), (20..25, 55)] {
        let seconds = marked_in(|second| {
            let sidecar =
                if gap.contains(&second) { running() } else { waiting("ErrImagePull", "") };
            (stuck_pod(sidecar, running()), Vec::new())
        });
        assert_eq!(seconds[0], marked_at);
    }
}

#[test]
fn our_port_is_suspected_while_the_last_probe_of_it_got_no_answer() {
    let answered = "Readiness probe failed: HTTP probe failed with statuscode: 502";
    let (combined, native) = (
        format!("(combined from similar events): {DROPPED}"),
        DROPPED.replace("Readiness", "Liveness"),
    );
    let has_been_ready = json!({"status": {"startTime": timestamp(at(0) / 2)}});
    let by_liveness = json!({"name": "app", "livenessProbe": {"httpGet": {"port": 7311}}});
    let by_liveness =
        merged(has_been_ready.clone(), &json!({"spec": {"containers": [by_liveness]}}));
    let plain = json!({});
    // Each failure is repeated from second 5 until its own last second.
    for (failures, restarts, change, marked_at) in [
        (&[(DROPPED, 99)][..], 0, &plain, Some(35)),
        (&[(&combined, 99)], 0, &plain, Some(35)),
        (
            &[("Readiness probe failed: timeout: failed to connect service", 99)],
            0,
            &plain,
            Some(35),
        ),
        (&[(answered, 99)], 1, &plain, None),
        (&[(&native, 99)], 1, &plain, None),
        (&[(DROPPED, 25)], 0, &plain, None),
        (&[(DROPPED, 25)], 1, &plain, Some(35)),
        (&[(DROPPED, 25), (answered, 26)], 1, &plain, None),
        (&[(DROPPED, 99)], 1, &has_been_ready, None),
        (&[(&native, 99)], 1, &by_liveness, Some(35)),
        (&[(DROPPED, 99)], 1, &json!({"metadata": {"annotations": null}}), None),
    ] {
        let app = merged(running(), &json!({"restartCount": restarts}));
        let pod = merged(stuck_pod(running(), app), change);
        let seconds = marked_in(|second| {
            let sent = failures.iter().filter(|_| second >= 5);
            let events =
                sent.map(|(words, last)| about_the_pod("Unhealthy", words, second.min(*last)));
            (pod.clone(), events.collect())
        });
        assert_eq!(seconds.first().copied(), marked_at, "{failures:?} {restarts} {change}");
    }
}

#[test]
fn a_pull_hangs_if_the_sidecar_has_not_started_a_minute_later() {
    // A classic sidecar's start shows only in an event, while the app's image is being pulled.
    for (container, reasons, started_at, marked_at) in [
        ("spec.initContainers{readylatch}", &["Pulling"][..], 1000, Some(60)),
        ("spec.initContainers{readylatch}", &["Pulling"], 55, None),
        ("spec.initContainers{setup}", &["Pulling"], 1000, None),
        ("spec.containers{readylatch}", &["Pulling"], 1000, Some(60)),
        ("spec.containers{readylatch}", &["Pulling", "Started"], 1000, None),
    ] {
        let subject = json!({"uid": "a", "fieldPath": container});
        let events =
            Vec::from_iter(reasons.iter().map(|it| event(it, subject.clone(), "", [0, 0, 1])));
        let idle = || waiting("PodInitializing", "");
        let seconds = marked_in(|second| {
            let sidecar = if second < started_at { idle() } else { running() };
            (stuck_pod(sidecar, idle()), events.clone())
        });
        assert_eq!(seconds.first().copied(), marked_at, "{container}");
    }
}

#[test]
fn an_eviction_counts_for_a_minute_if_it_is_over_a_limit_of_ours_and_the_pod_has_ended() {
    let ours = "Container readylatch exceeded its local ephemeral storage limit \"1Mi\". ";
    for (message, phase, namespace, is_ours) in [
        (
            "Usage of EmptyDir volume \"readylatch\" exceeds the limit \"1Mi\". ",
            "Failed",
            "shop",
            true,
        ),
        (ours, "Failed", "shop", true),
        (ours, "Running", "shop", false),
        (ours, "Failed", "other", false),
        ("Usage of EmptyDir volume \"readylatch-2\" exceeds the limit", "Failed", "shop", false),
        ("Container app exceeded its local ephemeral storage limit", "Failed", "shop", false),
        ("The node was low on memory. Container readylatch was using 3Mi", "Failed", "shop", false),
    ] {
        let pod = merged(stuck_pod(running(), running()), &json!({"status": {"phase": phase}}));
        let place = json!({"namespace": namespace});
        let place = json!({"metadata": place, "involvedObject": place});
        let eviction = merged(about_the_pod("Evicted", message, 0), &place);
        let seconds = marked_in(|_| (pod.clone(), vec![eviction.clone()]));
        assert_eq!(seconds, Vec::from_iter((0..60).filter(|_| is_ours)), "{message}");
    }
}

#[test]
fn only_a_pod_with_nothing_to_lose_is_deleted_and_only_if_its_replacement_would_differ() {
    let owned_by = |api_version: &str, kind: &str| {
        let owner =
            json!({"apiVersion": api_version, "kind": kind, "name": "a", "controller": true});
        json!({"metadata": {"creationTimestamp": timestamp(at(0)), "ownerReferences": [owner]}})
    };
    let idle = waiting("PodInitializing", "");
    let stuck = stuck_pod(waiting("ErrImagePull", ""), idle);
    let stuck = merged(stuck, &owned_by("apps/v1", "StatefulSet"));
    let [sidecar, mine] = [
        &stuck["status"]["initContainerStatuses"][0],
        &merged(running(), &json!({"name": "mine"})),
    ]
    .map(Value::clone);
    let status = |fields: Value| json!({"status": fields});
    for (change, state, is_active, seconds) in [
        // A deletion that has no effect is repeated slowly.
        (json!({}), "testing", true, &[30, 41, 52][..]),
        (json!({}), "backed_out", true, &[30, 41, 52]),
        (json!({}), "withdrawn", true, &[]),
        (json!({}), "reported", true, &[]),
        (json!({}), "lapsed", true, &[]),
        (json!({}), "testing", false, &[]),
        (owned_by("batch/v1", "Job"), "testing", true, &[]),
        (owned_by("apps.kruise.io/v1", "StatefulSet"), "testing", true, &[]),
        (json!({"metadata": {"creationTimestamp": timestamp(at(61))}}), "testing", true, &[]),
        (status(json!({"startTime": timestamp(at(0) / 2)})), "testing", true, &[]),
        (status(json!({"containerStatuses": [mine]})), "testing", true, &[]),
        (status(json!({"initContainerStatuses": [mine, sidecar]})), "testing", true, &[]),
        (status(json!({"ephemeralContainerStatuses": [mine]})), "testing", true, &[]),
    ] {
        let pod = followed(&merged(stuck.clone(), &change), None);
        let (owner, WorkloadId { report: key, title }) =
            (pod.owner.clone().unwrap(), pod.workload.clone());
        let back_outs = json!([{"revision": "r1", "state": state, "cause": "pod_refused", "message": "", "at": timestamp(at(0))}]);
        let back_outs = serde_json::from_value(back_outs).unwrap();
        let reports = Objects::from([(
            key,
            ReportSummary { workload: title, back_outs, last_entry_at: None },
        )]);
        let (mut back_out, pods) = (BackOutPlanner::new(true, at(0)), cache([pod]));
        let deleted_at = Vec::from_iter((0..60).filter(|second| {
            back_out.learn(&owner, OwnerState { is_active, ..OwnerState::default() }, at(*second));
            let (actions, _) = back_out.step(snapshot(&pods, &reports), at(*second));
            actions.iter().any(|it| matches!(it, Action::DeletePod(_)))
        }));
        assert_eq!(deleted_at, seconds, "{change} {state}");
    }
}

#[test]
fn the_text_of_an_event_stays_bounded_text_and_has_no_say_in_another_namespace() {
    let message = format!("password=hunter2 \u{1b}[2J\n{}", "<\"".repeat(100_000));
    let refused = event("FailedCreate", json!({}), &message, [0, 0, 1]);
    let Some(Event::Refusal(refusal)) = Event::read(&refused, None, at(0)) else { panic!() };
    let message = refusal.fault.message;
    assert!(!message.contains(['\u{1b}', '\n']) && !message.contains("hunter2"), "{message}");
    // Go writes `<` as six bytes, and the CRD allows 500 characters.
    assert!(message.chars().count() <= 500 && 500 * 6 * MAX_BACK_OUTS < 60 * 1024);
    let forged = merged(refused, &json!({"metadata": {"namespace": "other"}}));
    assert!(Event::read(&forged, None, at(0)).is_none());
}
