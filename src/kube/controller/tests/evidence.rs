//! What points at us in pods and events.

use serde_json::{Value, json};

use super::{at, cache, event, merged, snapshot};
use crate::kube::{
    cache::Objects,
    controller::{
        back_out::BackOut,
        events::{Killing, Pull, Warning},
        evidence::TrackedPod,
        runs::Sighting,
        step::Snapshot,
        stuck::stuck_pods,
    },
    report::{Cause, Fault, MAX_MARKS},
    time::timestamp,
};

/// The kubelet's event when a firewall drops its readiness probe.
const DROPPED: &str = "Readiness probe failed: Get \"http://10.0.0.1:7311/readyz\": i/o timeout";

pub(super) fn followed(object: &Value, previous: Option<TrackedPod>) -> TrackedPod {
    TrackedPod::follow(previous, Sighting { object, is_listed: false, now: at(0) }).0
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

pub(super) fn running() -> Value {
    json!({"state": {"running": {"startedAt": timestamp(at(1))}}})
}

pub(super) fn waiting(reason: &str, message: &str) -> Value {
    json!({"state": {"waiting": {"reason": reason, "message": message}}})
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

fn fault_of(pod: &Value, events: &[Value]) -> Option<Fault> {
    let (pods, reports) = (cache([followed(pod, None)]), Objects::new());
    let warnings = &cache(events.iter().map(|it| Warning::read(it, at(0), false, true).unwrap()));
    stuck_pods(Snapshot { warnings, ..snapshot(&pods, &reports) }, at(0)).next().map(|it| it.1)
}

fn cause_of(pod: &Value) -> Option<Cause> {
    let fault = fault_of(pod, &[])?;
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
        (after_exit(waiting("CrashLoopBackOff", ""), 1, 137), running(), None),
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
        (format!("{exited} 137: "), 0, false),
        (format!("{exited} 7: readylatch: app: generation 1 began"), 137, false),
    ] {
        let pod = stuck_pod(running(), hook_error(&error, exit_code));
        assert_eq!(cause_of(&pod), is_ours.then_some(Cause::HookNotRun), "{error}");
    }
    let first = followed(&stuck_pod(running(), hook_error(&format!("{exited} 159"), 0)), None);
    let then = |app| followed(&stuck_pod(running(), app), Some(first.clone())).fault.is_some();
    let backing_off = |restarts| after_exit(waiting("CrashLoopBackOff", ""), restarts, 0);
    assert_eq!([backing_off(0), backing_off(2), running()].map(then), [true, false, false]);
    assert!(!then(hook_error(&format!("{exited} 7: readylatch: app: generation 2 began"), 137)));

    // A killed hook beside an app that exits with 0 counts only if that goes on from the first runs.
    for (runs_with_a_kill, exit_code, last_run, is_ours) in [
        (&[0, 1, 2][..], 0, 2, true),
        (&[1, 2, 3], 0, 3, true),
        (&[0, 1, 2], 1, 2, false),
        (&[0, 1, 1, 1], 0, 1, false),
        (&[0, 1, 2], 0, 3, false),
        (&[4, 5, 6], 0, 6, false),
    ] {
        let killed = |run| {
            merged(hook_error(&format!("{exited} 137: "), exit_code), &json!({"restartCount": run}))
        };
        let statuses = runs_with_a_kill.iter().map(killed).chain([backing_off(last_run)]);
        let pod = statuses.fold(None, |pod, app| Some(followed(&stuck_pod(running(), app), pod)));
        assert_eq!(pod.unwrap().fault.is_some(), is_ours, "{runs_with_a_kill:?}");
    }
}

#[test]
fn a_port_is_unreachable_only_if_our_probes_go_on_getting_no_answer() {
    let pod = stuck_pod(running(), running());
    let answered = "Readiness probe failed: HTTP probe failed with statuscode: 502";
    let combined = format!("(combined from similar events): {DROPPED}");
    for (events, is_unreachable) in [
        (&[(DROPPED, [2, 22, 3])][..], true),
        (&[(&combined, [2, 8, 12])], true),
        (&[("Readiness probe failed: HTTP probe failed with statuscode: 404", [2, 22, 3])], false),
        (&[("Readiness probe failed: timeout: failed to connect service", [2, 22, 3])], true),
        (&[(answered, [2, 2, 1]), (DROPPED, [12, 32, 3])], true),
        (&[(DROPPED, [2, 6, 3])], false),
        (&[(DROPPED, [20, 180, 3])], false),
        (&[(DROPPED, [2, 300, 2]), (answered, [12, 250, 24])], false),
        (&[(answered, [2, 900, 25])], false),
        (&[(DROPPED, [2, 22, 3]), (answered, [32, 32, 1])], false),
        (&[(DROPPED, [2, 40, 12]), (answered, [4, 38, 12])], false),
        (&[(&DROPPED.replace("Readiness", "Liveness"), [2, 22, 3])], false),
    ] {
        let failures = events
            .iter()
            .map(|(words, times)| event("Unhealthy", json!({"uid": "a"}), words, *times));
        let fault = fault_of(&pod, &Vec::from_iter(failures));
        assert_eq!(fault.is_some(), is_unreachable, "{events:?}");
    }
}

#[test]
fn unanswered_probes_count_only_in_a_pod_of_ours_that_they_keep_from_being_ready() {
    let failures = [event("Unhealthy", json!({"uid": "a"}), DROPPED, [2, 22, 3])];
    let unready_since = |second| {
        let ready = json!({"type": "Ready", "status": "False", "lastTransitionTime": timestamp(at(second))});
        json!({"status": {"conditions": [ready]}})
    };
    let (plain, restarting) = (json!({}), json!({"restartCount": 2}));
    for (change, app, is_unreachable) in [
        (json!({}), &plain, true),
        (json!({"metadata": {"annotations": null}}), &plain, false),
        (json!({"status": {"phase": "Failed"}}), &plain, false),
        (json!({}), &json!({"ready": true}), false),
        // It has been ready, so the failures count only if they are recent and restart the app.
        (unready_since(60), &plain, false),
        (unready_since(60), &restarting, true),
        (unready_since(300), &restarting, false),
    ] {
        let pod = merged(stuck_pod(running(), merged(running(), app)), &change);
        assert_eq!(fault_of(&pod, &failures).is_some(), is_unreachable, "{change} {app}");
    }
}

/// The seconds at which the pod's workload would be marked. `seen` gives the pod and the events.
///
/// Three pods without the sidecar are there too, each named for its state.
fn marked_in(seen: impl Fn(u64) -> (Value, Vec<Value>)) -> Vec<u64> {
    let (mut back_out, reports) = (BackOut::new(true, at(0)), Objects::new());
    let others = ["ready", "starting", "ended"].map(|name| {
        let pod = followed(&json!({"metadata": {"name": name, "uid": name}}), None);
        TrackedPod { is_ready: name == "ready", has_ended: name == "ended", ..pod }
    });
    Vec::from_iter((0..500).filter(|second| {
        let ((pod, events), now) = (seen(*second), at(*second));
        let pods = others.clone().into_iter().chain([followed(&pod, None)]);
        let pods = pods.map(|it| (("shop".into(), it.reference.name.clone()), it)).collect();
        let of = |reason: &'static str| events.iter().filter(move |it| it["reason"] == reason);
        let snapshot = Snapshot {
            warnings: &cache(events.iter().filter_map(|it| Warning::read(it, now, false, true))),
            killings: &cache(of("Killing").filter_map(|it| Killing::read(it, None))),
            pulls: &cache(of("Pulling").filter_map(Pull::read)),
            ..snapshot(&pods, &reports)
        };
        !back_out.step(snapshot, now).1.is_empty()
    }))
}

/// The first of those. `seen` gives the sidecar's status and an event.
fn marked_at(seen: impl Fn(u64) -> (Value, Option<Value>)) -> Option<u64> {
    let seconds = marked_in(|second| {
        let (sidecar, event) = seen(second);
        (stuck_pod(sidecar, running()), Vec::from_iter(event))
    });
    seconds.first().copied()
}

#[test]
fn a_fault_is_timed_from_its_first_sign_and_across_the_short_runs_of_a_sidecar() {
    let is_down_in = |spans: [std::ops::Range<u64>; 2]| {
        marked_at(|second| {
            let is_down = spans.iter().any(|it| it.contains(&second));
            let state = if is_down { waiting("CrashLoopBackOff", "") } else { running() };
            (after_exit(state, 2, 137), None)
        })
    };
    assert_eq!(is_down_in([0..20, 25..45]), Some(30));
    assert_eq!(is_down_in([0..20, 35..45]), Some(35));
    assert_eq!(is_down_in([0..20, 60..80]), None);

    let another_fault_follows = |second| match second {
        0 => (waiting("CreateContainerError", ""), None),
        15..35 => (waiting("ErrImagePull", ""), None),
        _ => (running(), None),
    };
    assert_eq!(marked_at(another_fault_follows), None);

    let every_ten_seconds = |second: u64| {
        let times = [10, second / 10 * 10, second / 10];
        (running(), (second >= 10).then(|| event("Unhealthy", json!({"uid": "a"}), DROPPED, times)))
    };
    assert_eq!(marked_at(every_ten_seconds), Some(40));
}

#[test]
fn a_ready_pod_is_marked_when_probes_that_have_never_got_through_kill_its_app() {
    let dropped = "Liveness probe failed: Get \"http://10.0.0.1:7311/livez\": i/o timeout";
    let answered = "Liveness probe failed: HTTP probe failed with statuscode: 503";
    let ours = json!({"httpGet": {"port": 7311}, "periodSeconds": 10, "failureThreshold": 3});
    let [plain, delayed, with_readiness, with_startup] = [
        json!({}),
        json!({"livenessProbe": {"initialDelaySeconds": 300}}),
        json!({"readinessProbe": ours}),
        json!({"startupProbe": ours}),
    ];
    for (probes, ready, failures, killed_at, is_marked) in [
        (&plain, "True", &[(dropped, [10, 30, 3])][..], 30, true),
        (&plain, "True", &[(answered, [10, 30, 3])], 30, false),
        (&plain, "True", &[(dropped, [10, 20, 2]), (answered, [30, 30, 1])], 30, false),
        (&plain, "True", &[(answered, [10, 20, 2]), (dropped, [30, 30, 1])], 30, false),
        (&plain, "True", &[(dropped, [10, 10, 1])], 100, false),
        (&plain, "True", &[(dropped, [10, 30, 3])], 1000, false),
        (&plain, "True", &[(dropped, [310, 330, 3])], 330, false),
        (&plain, "True", &[(dropped, [10, 12, 3])], 12, true),
        (&plain, "False", &[(dropped, [10, 12, 3])], 12, false),
        (&delayed, "True", &[(dropped, [310, 330, 3])], 330, true),
        (&with_readiness, "True", &[(dropped, [10, 30, 3])], 30, false),
        (&with_startup, "True", &[(dropped, [10, 30, 3])], 30, false),
    ] {
        let mut pod = stuck_pod(running(), merged(running(), &json!({"ready": true})));
        pod["status"]["conditions"][0]["status"] = ready.into();
        pod["spec"]["containers"][0] =
            merged(json!({"name": "app", "livenessProbe": ours}), probes);
        let about_it = |reason, message, times| event(reason, json!({"uid": "a"}), message, times);
        let seconds = marked_in(|second| {
            let killing = "Container app failed liveness probe, will be restarted";
            let killing = about_it("Killing", killing, [killed_at, killed_at, 1]);
            let failures =
                failures.iter().map(|(words, times)| about_it("Unhealthy", words, *times));
            (pod.clone(), failures.chain((second >= killed_at).then_some(killing)).collect())
        });
        let expected = Vec::from_iter((killed_at..=killed_at + 60).filter(|_| is_marked));
        assert_eq!(seconds, expected, "{probes} {ready} {failures:?} {killed_at}");
    }
}

#[test]
fn a_pull_hangs_only_if_no_other_may_be_ahead_of_it() {
    let pull = |pod: &str, container: &str, node: &str, second| {
        let subject = json!({"name": pod, "uid": pod, "fieldPath": container});
        let event = event("Pulling", subject, "", [second, second, 1]);
        merged(event, &json!({"source": {"host": node}}))
    };
    let ours = || pull("a", "spec.initContainers{readylatch}", "n1", 5);
    let of = |pod, node, second| pull(pod, "spec.initContainers{setup}", node, second);
    for (pulls, started_at, marked_at) in [
        (vec![ours()], 1000, Some(65)),
        (vec![ours()], 60, None),
        (vec![ours(), of("starting", "n1", 4)], 1000, None),
        (vec![ours(), of("excluded", "n1", 4)], 1000, None),
        (
            vec![ours(), of("ready", "n1", 4), of("ended", "n1", 4), of("a", "n1", 4)],
            1000,
            Some(65),
        ),
        (vec![ours(), of("starting", "n1", 6), of("starting", "n2", 4)], 1000, Some(65)),
        (vec![pull("a", "spec.containers{readylatch}", "n1", 5)], 1000, None),
        (vec![of("a", "n1", 5)], 1000, None),
    ] {
        let idle = || waiting("PodInitializing", "");
        let seconds = marked_in(|second| {
            (stuck_pod(if second < started_at { idle() } else { running() }, idle()), pulls.clone())
        });
        assert_eq!(seconds.first().copied(), marked_at, "{pulls:?}");
    }
}

#[test]
fn an_eviction_counts_for_a_minute_if_it_is_over_a_limit_of_ours() {
    let failed = merged(stuck_pod(running(), running()), &json!({"status": {"phase": "Failed"}}));
    for (message, is_ours) in [
        ("Usage of EmptyDir volume \"readylatch\" exceeds the limit \"1Mi\". ", true),
        ("Container readylatch exceeded its local ephemeral storage limit \"1Mi\". ", true),
        ("Usage of EmptyDir volume \"readylatch-2\" exceeds the limit \"1Mi\". ", false),
        ("Container app exceeded its local ephemeral storage limit \"1Mi\". ", false),
        ("The node was low on resource: memory. Container readylatch was using 3Mi", false),
    ] {
        let eviction = event("Evicted", json!({"uid": "a"}), message, [0, 0, 1]);
        let seconds = marked_in(|_| (failed.clone(), vec![eviction.clone()]));
        assert_eq!(seconds, Vec::from_iter((0..=60).filter(|_| is_ours)), "{message}");
    }
}

#[test]
fn a_refusal_may_be_ours_unless_its_words_rule_that_out() {
    let quota = |name: &str, [requested, used, limited]: [&str; 3]| {
        format!(
            "exceeded quota: q, requested: {name}={requested}, used: {name}={used}, limited: {name}={limited}"
        )
    };
    for (message, may_be_ours) in [
        ("violates PodSecurity".into(), true),
        ("failed calling webhook \"a\": context deadline exceeded".into(), true),
        ("failed calling webhook \"a\": connect: connection refused".into(), false),
        (
            "webhook \"a\" denied the request: can't verify the image: x509: unknown authority"
                .into(),
            true,
        ),
        (quota("requests.cpu", ["210m", "800m", "1"]), true),
        (quota("limits.memory", ["1056Mi", "0", "1Gi"]), true),
        (quota("requests.cpu", ["510m", "800m", "1"]), false),
        (quota("pods", ["1", "4", "4"]), false),
    ] {
        let refused = event("FailedCreate", json!({}), &message, [0, 0, 1]);
        let Some(Warning::Refusal(refusal)) = Warning::read(&refused, at(0), false, true) else {
            panic!()
        };
        assert_eq!(refusal.fault.is_some(), may_be_ours, "{message}");
    }
}

#[test]
fn the_text_of_an_event_stays_bounded_text_and_has_no_say_in_another_namespace() {
    let message = format!("password=hunter2 \u{1b}[2J\n{}", "<\"".repeat(100_000));
    let refused = event("FailedCreate", json!({}), &message, [0, 0, 1]);
    let Some(Warning::Refusal(refusal)) = Warning::read(&refused, at(0), false, true) else {
        panic!()
    };
    let message = refusal.fault.unwrap().message;
    assert!(!message.contains(['\u{1b}', '\n']) && !message.contains("hunter2"), "{message}");
    // Go writes `<` as six bytes, and the CRD allows 500 characters.
    assert!(message.chars().count() <= 500 && 500 * 6 * MAX_MARKS < 60 * 1024);
    let forged = merged(refused, &json!({"metadata": {"namespace": "other"}}));
    assert!(Warning::read(&forged, at(0), false, true).is_none());

    let eviction = "Container readylatch exceeded its local ephemeral storage limit";
    for namespace in ["shop", "other"] {
        let place = json!({"namespace": namespace});
        let event = event("Evicted", json!({"uid": "a"}), eviction, [0, 0, 1]);
        let event = merged(event, &json!({"metadata": place, "involvedObject": place}));
        let fault = fault_of(&stuck_pod(running(), running()), &[event]);
        assert_eq!(fault.is_some(), namespace == "shop");
    }
}
