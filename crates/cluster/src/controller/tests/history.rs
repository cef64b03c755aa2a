//! The record of restarts and boots: their causes, and their counts in a simulated cluster.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use model::EndCause;
use serde_json::{Value, json};

use super::{at, event, merged, snapshot, waiting};
use crate::{
    cache::Objects,
    controller::{
        entries,
        events::Event,
        reconciler::Reconciler,
        recorder::MAX_COUNTED,
        runs::PodUpdate,
        step::{Action, CALL_INTERVAL, Snapshot},
        tracked_pod::TrackedPod,
    },
    report::{RETENTION, ReportStatus, ReportSummary, Together},
    time::timestamp,
};

/// The API server and a controller, in seconds.
struct Cluster {
    now: u64,
    objects: BTreeMap<String, Value>,
    reports: Objects<(String, ReportStatus)>,
    /// The API server answers each write with a 403.
    forbids_writes: bool,
    attempts: u64,
    written_at: Vec<(u64, String)>,
    announced: u64,
    withholds_text: bool,
    // The controller's own.
    reconciler: Reconciler,
    pods: Objects<TrackedPod>,
    events: Objects<Event>,
    /// The second at which the watch of events went silent.
    events_until: Option<u64>,
    is_up: bool,
}

impl Cluster {
    fn new() -> Self {
        let (objects, reports, written_at, pods, events, events_until, forbids_writes, attempts) =
            Default::default();
        let (reconciler, [now, announced]) = (Reconciler::new(true, at(0)), [0; 2]);
        let (withholds_text, is_up) = (false, true);
        Self {
            now,
            objects,
            reports,
            written_at,
            announced,
            withholds_text,
            reconciler,
            pods,
            events,
            events_until,
            forbids_writes,
            attempts,
            is_up,
        }
    }

    fn update(&mut self, pod: Value) {
        let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
        self.objects.insert(name.clone(), pod);
        self.deliver(&name, false);
    }

    fn deliver(&mut self, name: &str, is_listed: bool) {
        let (key, now) = (("shop".to_owned(), name.to_owned()), at(self.now));
        if self.is_up {
            let update = PodUpdate { object: &self.objects[name], is_listed, now };
            let (pod, run_events) = TrackedPod::follow(self.pods.remove(&key), update);
            self.pods.insert(key, pod);
            run_events.into_iter().for_each(|event| self.reconciler.recorder.hear(event, now));
        }
    }

    fn delete(&mut self, name: &str) {
        self.objects.remove(name);
        self.pods.remove(&("shop".into(), name.into()));
    }

    fn list(&mut self) {
        Vec::from_iter(self.objects.keys().cloned())
            .iter()
            .for_each(|name| self.deliver(name, true));
    }

    fn restart_controller(&mut self) {
        (self.reconciler, self.pods, self.is_up) =
            (Reconciler::new(true, at(self.now)), Objects::new(), true);
        self.list();
    }

    fn record_event(&mut self, pod: &str, message: &str, times: [u64; 3]) {
        let key = ("shop".into(), format!("{pod} {message}"));
        let reason = if message.contains(" probe failed: ") { "Unhealthy" } else { "Killing" };
        let object = event(reason, json!({"uid": pod}), message, times);
        self.events.insert(key, Event::read(&object, None, at(self.now)).unwrap());
    }

    fn summaries(&self) -> Objects<ReportSummary> {
        let summary = |(workload, status): &(String, ReportStatus)| ReportSummary {
            workload: workload.clone(),
            back_outs: status.back_outs.clone(),
            last_entry_at: status.last_entry_at(),
        };
        self.reports.iter().map(|(key, report)| (key.clone(), summary(report))).collect()
    }

    /// `seen` are the reports as the watch has delivered them. A write may be lost, or else its answer.
    fn step(&mut self, seen: &Objects<ReportSummary>, mut is_lost: impl FnMut() -> bool) {
        self.now += 1;
        let (now, withholds) = (at(self.now), self.withholds_text);
        let snapshot = Snapshot {
            events: &self.events,
            events_until: self.events_until.map_or(now, at),
            withholds_text: &|_| withholds,
            ..snapshot(&self.pods, seen)
        };
        let actions = self.is_up.then(|| self.reconciler.step(snapshot, now));
        for action in actions.into_iter().flatten() {
            let workload = match &action {
                Action::UpdateReport(workload, None) => workload,
                Action::Announce(_, restarts) => {
                    self.announced += restarts.count;
                    continue;
                }
                other => panic!("{other:?}"),
            };
            self.attempts += 1;
            let found = self.reports.get(&workload.report).map(|(_, status)| status.clone());
            let status = found.clone().unwrap_or_default();
            let status = self.reconciler.revise(workload, status, None, &self.pods, now);
            if self.forbids_writes {
                self.reconciler.give_up(&action, now);
                continue;
            } else if is_lost() {
                continue;
            } else if status != found {
                let last = self.written_at.iter().rfind(|(_, title)| *title == workload.title);
                assert!(last.is_none_or(|(second, _)| now >= at(*second) + CALL_INTERVAL));
                assert!(entries::size_of(&status) < 62 * 1024);
                self.written_at.push((self.now, workload.title.clone()));
                self.reports.remove(&workload.report);
                let report = status.clone().map(|it| (workload.title.clone(), it));
                self.reports.extend(report.map(|it| (workload.report.clone(), it)));
            }
            if !is_lost() {
                self.reconciler.recorder.confirm(workload, &status.unwrap_or_default(), now);
            }
        }
    }

    fn run_for(&mut self, seconds: u64) -> ReportStatus {
        (0..seconds).for_each(|_| self.step(&self.summaries(), || false));
        self.reports.values().next().map(|(_, status)| status.clone()).unwrap_or_default()
    }
}

/// A pod of the one workload. Its liveness probe has Kubernetes' default timing, so it allows 30 s.
fn pod(name: &str, status: Value) -> Value {
    let owner = json!({"kind": "StatefulSet", "name": "shop", "controller": true});
    let liveness = json!({"periodSeconds": 10, "failureThreshold": 3});
    let probes =
        json!({"name": "app", "livenessProbe": liveness, "readinessProbe": {"periodSeconds": 2}});
    json!({
        "metadata": {"namespace": "shop", "name": name, "uid": name, "creationTimestamp": timestamp(at(0)), "ownerReferences": [owner]},
        "spec": {"containers": [probes]},
        "status": {"containerStatuses": [merged(json!({"name": "app"}), &status)]},
    })
}

fn unprobed(name: &str, status: Value) -> Value {
    merged(pod(name, status), &json!({"spec": {"containers": [{"name": "app"}]}}))
}

fn injected(pod: Value) -> Value {
    let config =
        json!({"name": "READYLATCH_CONFIG_INLINE", "value": "{version: 1, containers: {app: {}}}"});
    let sidecar =
        json!({"name": "readylatch", "args": ["serve", "--enforce-after", "30m"], "env": [config]});
    merged(pod, &json!({"spec": {"initContainers": [sidecar]}}))
}

fn running(run: u64, since: u64, is_ready: bool) -> Value {
    let state = json!({"running": {"startedAt": timestamp(at(since))}});
    json!({"restartCount": run, "containerID": run.to_string(), "state": state, "ready": is_ready})
}

fn ended(run: u64, [from, to]: [u64; 2], fields: &Value) -> Value {
    let times = json!({"containerID": run.to_string(), "startedAt": timestamp(at(from)), "finishedAt": timestamp(at(to))});
    json!({"lastState": {"terminated": merged(times, fields)}})
}

fn exit(code: i32) -> Value {
    json!({"exitCode": code})
}

/// The pod's first run is Ready after a second if `is_ready`, and ends at `end`.
fn restart(
    cluster: &mut Cluster,
    make: impl Fn(Value) -> Value,
    is_ready: bool,
    end: u64,
    ending: &Value,
) {
    for (now, is_ready) in [(0, false), (1, is_ready)] {
        cluster.now = now;
        cluster.update(make(running(0, 0, is_ready)));
    }
    cluster.now = end;
    cluster.update(make(merged(running(1, end, false), &ended(0, [0, end], ending))));
}

const KILL: &str = "Container app failed liveness probe, will be restarted";

/// tests/stories has what a real node does. These are what other runtimes and other pods do.
#[test]
fn a_cause_needs_evidence_that_is_about_this_container_and_this_run() {
    use EndCause::*;
    let forged = json!({"exitCode": 1, "message": "readylatch: liveness failed: hunter2"});
    let timeout = r#"Liveness probe failed: command timed out: "redis-cli -a hunter2 ping" timed out after 1s"#;
    let of_other = "(combined from similar events): Container b failed liveness probe";
    let combined = "(combined from similar events): Liveness probe failed: no\u{1b}[2J";
    for (ending, events, cause, words) in [
        (
            exit(137),
            &[(KILL, [99, 99, 1]), (timeout, [99, 99, 1])][..],
            Liveness,
            "its command timed out",
        ),
        (
            exit(137),
            &[(KILL, [99, 99, 1]), (combined, [9, 99, 11])],
            Liveness,
            "liveness failed: no",
        ),
        (exit(0), &[(of_other, [99, 99, 11])], Unknown, "by itself or because"),
        (forged, &[], Unknown, "it exited with code 1, by itself or"),
        // These kills are those of the runs before and after.
        (exit(1), &[(KILL, [0, 101, 2])], Unknown, "it exited with code 1"),
    ] {
        let mut cluster = Cluster::new();
        restart(&mut cluster, |status| pod("a", status), true, 100, &ending);
        cluster.run_for(1);
        events.iter().for_each(|(message, times)| cluster.record_event("a", message, *times));
        let [entry] = &cluster.run_for(8).restarts[..] else { panic!("{ending}") };
        assert_eq!((entry.cause, entry.at), (cause, at(100)));
        assert!(entry.message.contains(words), "{entry:?}");
        assert!(
            !entry.message.contains("hunter2") && !entry.message.contains('\u{1b}'),
            "{entry:?}"
        );
    }
}

/// The kubelet's garbage collection removes a dead container if it runs just as the next one is made.
#[test]
fn a_kill_is_known_by_its_event_although_the_pod_never_shows_the_ending() {
    // The second kill is one of the next run.
    for (killed_at, cause) in [(99, EndCause::Liveness), (102, EndCause::Unknown)] {
        let mut cluster = Cluster::new();
        cluster.update(pod("a", running(0, 0, true)));
        cluster.now = 103;
        cluster.update(pod("a", running(1, 100, false)));
        cluster.record_event("a", KILL, [killed_at, killed_at, 1]);
        let [entry] = &cluster.run_for(8).restarts[..] else { panic!("{killed_at}") };
        assert_eq!((entry.cause, entry.at, entry.exit_code), (cause, at(100), None));
    }
}

#[test]
fn an_app_that_ends_before_a_hook_can_run_is_not_blamed_on_the_hook() {
    for (error, code, has_own_hook, cause) in [
        ("rpc error: container is not created or running", 1, true, EndCause::Exited),
        ("cannot exec in a deleted state", 0, false, EndCause::Exited),
        ("command 'a' exited with 137: ", 137, false, EndCause::Unknown),
        ("command 'a' exited with 137: ", 0, true, EndCause::Unknown),
        ("command 'a hunter2' exited with 1: no", 0, true, EndCause::HookFailed),
    ] {
        let hook = has_own_hook.then(|| json!({"postStart": {"exec": {"command": ["a"]}}}));
        let spec = json!({"spec": {"containers": [{"name": "app", "lifecycle": hook.unwrap_or(json!({}))}]}});
        let message = format!("Exec lifecycle hook ([a]) failed - error: {error}");
        let failed = merged(json!({"containerID": "0"}), &waiting("PostStartHookError", &message));
        let (mut cluster, ending) = (Cluster::new(), ended(0, [0, 0], &exit(code)));
        for status in [failed, running(1, 0, false)] {
            cluster.update(merged(pod("a", merged(status, &ending)), &spec));
        }
        let entry = cluster.run_for(20).restarts.remove(0);
        assert_eq!((entry.cause, entry.message.contains("hunter2")), (cause, false), "{error}");
    }
}

#[test]
fn an_ending_that_the_kubelet_makes_up_replaces_none_that_was_seen() {
    let mut cluster = Cluster::new();
    let oom = ended(0, [0, 0], &json!({"exitCode": 137, "reason": "OOMKilled"}));
    cluster.update(pod("a", json!({"containerID": "0", "state": oom["lastState"]})));
    let made_up = json!({"terminated": {"exitCode": 137, "reason": "RestartingAllContainers"}});
    let waits = merged(
        json!({"restartCount": 1, "lastState": made_up}),
        &waiting("RestartingAllContainers", ""),
    );
    cluster.update(pod("a", waits));
    cluster.update(pod("a", merged(running(1, 0, true), &json!({"lastState": made_up}))));
    assert_eq!(
        Vec::from_iter(cluster.run_for(20).endings().map(|it| it.cause)),
        [EndCause::OomKilled]
    );
    assert!(cluster.pods.values().all(|pod| pod.runs[0].is_running()));
}

#[test]
fn with_detail_cause_none_of_the_apps_text_is_kept() {
    for (annotation, in_namespace, is_shown) in [
        (None, false, true),
        (None, true, false),
        (Some("cause"), false, false),
        (Some("full"), true, true),
    ] {
        let mut cluster = Cluster { withholds_text: in_namespace, ..Cluster::new() };
        let metadata = json!({"metadata": {"annotations": {"readylatch/detail": annotation}}});
        let ending = json!({"exitCode": 143, "message": "order 4711 is lost"});
        restart(&mut cluster, |status| merged(pod("a", status), &metadata), true, 100, &ending);
        cluster.record_event("a", KILL, [99, 99, 1]);
        cluster.record_event("a", "Liveness probe failed: order 4711 is stuck", [79, 99, 3]);
        assert_eq!(json!(cluster.run_for(8)).to_string().contains("order 4711"), is_shown);
    }
}

#[test]
fn replicas_have_failed_together_only_if_half_were_killed_within_two_minutes_after_their_boot() {
    for (ends, is_ready, together) in [
        (&[100, 150][..], true, Some(Together { restarted: 2, replicas: 4 })),
        (&[100, 230], true, None),
        (&[100], true, None),
        (&[30, 30, 30, 30], false, None),
    ] {
        let mut cluster = Cluster::new();
        (0..4).for_each(|n| cluster.update(pod(&n.to_string(), running(0, 0, false))));
        for (name, end) in ends.iter().enumerate().map(|(n, end)| (n.to_string(), *end)) {
            restart(&mut cluster, |status| pod(&name, status), is_ready, end, &exit(143));
            cluster.record_event(&name, KILL, [end, end, 1]);
        }
        assert_eq!(
            cluster.run_for(20).restarts.iter().filter_map(|it| it.together).max(),
            together,
            "{ends:?}"
        );
    }
}

#[test]
fn a_boot_is_slow_only_if_it_came_near_to_being_killed() {
    for (seconds, fails_liveness, is_listed, is_slow) in [
        (25, true, false, true),
        (15, true, false, false),
        (25, false, false, false),
        (25, true, true, false),
    ] {
        let mut cluster = Cluster::new();
        cluster.update(pod("a", running(0, 0, false)));
        (cluster.now, cluster.is_up) = (seconds, !is_listed);
        cluster.update(pod("a", running(0, 0, true)));
        cluster.is_up = true;
        cluster.list();
        if fails_liveness {
            cluster.record_event("a", "Liveness probe failed: no", [5, 15, 2]);
        }
        let boots =
            Vec::from_iter(cluster.run_for(30).boots.iter().map(|it| (it.seconds, it.is_slow)));
        assert_eq!(boots, Vec::from_iter(is_slow.then_some((25, true))));
        assert_eq!(cluster.written_at.len(), boots.len(), "a quick boot is no reason to write");
    }
}

/// A container that crashes again and again, with the kubelet's ways of showing that.
#[derive(Default)]
struct Crasher {
    run: u64,
    started: u64,
    is_backing_off: bool,
    last: Value,
}

impl Crasher {
    fn advance(&mut self, random: &mut Rng, now: u64) -> Value {
        if !self.is_backing_off {
            self.last = ended(self.run, [self.started, now], &exit(random.i32(1..=2)));
        }
        self.is_backing_off = !self.is_backing_off && random.bool();
        if !self.is_backing_off {
            (self.run, self.started) = (self.run + 1, now);
        }
        let backing_off =
            json!({"state": {"running": null, "waiting": {"reason": "CrashLoopBackOff"}}});
        let status = merged(running(self.run, self.started, false), &self.last);
        if self.is_backing_off { merged(status, &backing_off) } else { status }
    }
}

#[test]
fn every_restart_is_counted_once_through_lost_writes_late_watches_and_restarts_of_the_controller() {
    let mut unknown = 0;
    for seed in 0..std::env::var("HISTORY_SEEDS").map_or(60, |count| count.parse().unwrap()) {
        let (mut random, mut cluster, has_outages) =
            (Rng::with_seed(seed), Cluster::new(), seed % 2 == 1);
        let (mut crashers, mut seen) = (BTreeMap::<String, Crasher>::new(), Objects::new());
        for made in 0..300 {
            if cluster.objects.len() < 3 {
                crashers.insert(made.to_string(), Crasher::default());
                cluster.update(unprobed(&made.to_string(), running(0, cluster.now, false)));
            }
            let name = random.choice(cluster.objects.keys()).unwrap().clone();
            match random.u8(..100) {
                0..30 => {
                    let status = crashers.get_mut(&name).unwrap().advance(&mut random, cluster.now);
                    cluster.update(unprobed(&name, status))
                }
                30 => cluster.delete(&name),
                31 => cluster.list(),
                32 | 33 if has_outages => cluster.is_up = false,
                34..38 if has_outages => {
                    seen = cluster.summaries();
                    cluster.restart_controller();
                }
                38..70 => seen = cluster.summaries(),
                _ => {}
            }
            cluster.step(&seen, || random.u8(..4) == 0);
        }
        if has_outages {
            cluster.restart_controller();
        }
        let status = cluster.run_for(30);
        for (name, crasher) in &crashers {
            let entries = status.restarts.iter().filter(|it| it.pod.as_ref() == Some(name));
            let count: u64 = entries.map(|it| it.count).sum();
            let may_be_lost = has_outages && !cluster.objects.contains_key(name);
            assert!(
                count == crasher.run || (may_be_lost && count < crasher.run),
                "seed {seed}: {name} {count}"
            );
        }
        let unknowns = status.restarts.iter().filter(|it| it.cause == EndCause::Unknown).count();
        assert!(cluster.announced <= status.restart_count, "seed {seed}");
        assert!(
            has_outages || (cluster.announced, unknowns) == (status.restart_count, 0),
            "seed {seed}"
        );
        assert!(
            status.restarts.len() <= 2 * crashers.len() + unknowns,
            "equal restarts are one entry"
        );
        unknown += unknowns;

        let writes = cluster.written_at.len();
        cluster.restart_controller();
        cluster.run_for(30);
        assert_eq!(cluster.written_at.len(), writes, "it writes although nothing changes");
        cluster.now += RETENTION.as_secs();
        cluster.run_for(1);
        cluster.restart_controller();
        cluster.run_for(30);
        assert!(
            cluster.reports.is_empty(),
            "seed {seed}: it goes after a week, and does not come back"
        );
    }
    assert!(unknown > 0, "no restart was missed, so the outages are too short");
}

/// The container is in this run since `now`, and the one before lasted for a minute.
fn crashed(run: u64, now: u64) -> Value {
    pod("a", merged(running(run, now, true), &ended(run - 1, [now - 60, now], &exit(1))))
}

#[test]
fn of_an_old_pod_the_restarts_that_have_a_time_are_counted_and_none_from_a_report_that_ran_out() {
    let mut cluster = Cluster { now: 100, ..Cluster::new() };
    cluster.update(crashed(5, cluster.now));
    assert_eq!(cluster.run_for(20).restart_count, 5);
    cluster.now += 2 * RETENTION.as_secs();
    assert_eq!(cluster.run_for(20).restart_count, 0);
    cluster.is_up = false;
    cluster.update(crashed(7, cluster.now));
    for _ in 0..2 {
        cluster.restart_controller();
        assert_eq!(cluster.run_for(20).restart_count, 2);
    }
}

#[test]
fn restarts_are_still_counted_once_after_the_kubelets_count_has_fallen() {
    for (before, is_watched) in [(1, true), (5, true), (5, false)] {
        let mut cluster = Cluster { now: 100, ..Cluster::new() };
        cluster.update(crashed(before, cluster.now));
        cluster.run_for(60);
        cluster.is_up = is_watched;
        cluster.update(pod("a", running(0, cluster.now, true)));
        if !is_watched {
            cluster.restart_controller();
        }
        for run in 1..=2 {
            cluster.run_for(60);
            cluster.update(crashed(run, cluster.now));
            // The first write is lost.
            (0..5).for_each(|_| cluster.step(&cluster.summaries(), || true));
            assert_eq!(cluster.run_for(20).restart_count, before + run);
            cluster.restart_controller();
        }
        assert_eq!(
            (cluster.run_for(30).restart_count, cluster.announced),
            (before + 2, before + 2)
        );
        cluster.is_up = false;
        cluster.update(crashed(1, cluster.now));
        for _ in 0..2 {
            cluster.restart_controller();
            assert_eq!(cluster.run_for(20).restart_count, before + 3);
        }
    }
}

#[test]
fn a_huge_workload_with_long_messages_is_counted_exactly_within_the_size_of_a_report() {
    let (mut cluster, replicas) = (Cluster::new(), MAX_COUNTED as u64 + 100);
    let ending = json!({"exitCode": 143, "message": format!("readylatch: liveness failed: {}", "<".repeat(900))});
    for name in (0..replicas).map(|number| format!("{number:0>200}")) {
        restart(&mut cluster, |status| injected(pod(&name, status)), true, 100, &ending);
    }
    assert_eq!(cluster.run_for(20).restart_count, replicas);
    cluster.restart_controller();
    let status = cluster.run_for(20);
    assert_eq!((status.restart_count, cluster.announced), (replicas, replicas));
    assert!(
        status.overflowed_at.is_some()
            && status.restarts.iter().all(|it| it.cause == EndCause::Liveness)
    );
}

#[test]
fn a_week_of_restarts_keeps_the_newest_apart_and_last_night_apart_from_the_rest() {
    let mut cluster = Cluster::new();
    restart(&mut cluster, |status| pod("a", status), true, 1, &exit(1));
    let (mut status, minute) = (cluster.run_for(10), Duration::from_secs(60));
    let (mut entry, mut now) = (status.restarts[0].clone(), at(0));
    for number in 1..=600 {
        now = at(0) + 15 * number * minute;
        (entry.pod, entry.first_at, entry.at) = (Some(format!("{number:0>200}")), now, now);
        entries::add_restarts(&mut status.restarts, entry.clone());
        if number % 10 == 0 {
            entries::tidy(&mut status, now);
        }
    }
    let mut last_day = status.restarts.clone();
    last_day.retain_mut(|it| it.keep_within(&(now - (24 * 60 - 1) * minute..=now)));
    assert_eq!(last_day.iter().map(|it| it.count).sum::<u64>(), 96);
    assert_eq!(status.restart_count, 601);
    assert!(status.restarts.iter().take(30).all(|it| it.pod.is_some()));
    assert!(entries::size_of(&status) <= 60 * 1024);
}

#[test]
fn a_restart_is_not_diagnosed_while_the_watch_of_events_is_silent() {
    let mut cluster = Cluster { events_until: Some(90), ..Cluster::new() };
    restart(&mut cluster, |status| pod("a", status), true, 100, &exit(0));
    assert_eq!(cluster.run_for(30).restarts, []);
    cluster.record_event("a", KILL, [99, 99, 1]);
    cluster.events_until = None;
    assert_eq!(cluster.run_for(2).restarts[0].cause, EndCause::Liveness);
}

#[test]
fn a_write_that_is_forbidden_is_given_up_and_its_restart_is_still_announced() {
    let mut cluster = Cluster { forbids_writes: true, ..Cluster::new() };
    restart(&mut cluster, |status| pod("a", status), true, 100, &exit(1));
    cluster.run_for(600);
    assert_eq!((cluster.attempts, cluster.announced), (1, 1));
    cluster.forbids_writes = false;
    cluster.update(crashed(2, cluster.now));
    assert_eq!(cluster.run_for(10).restart_count, 1);
}

#[test]
fn pods_with_one_off_names_share_a_report_and_are_still_counted_once() {
    let mut cluster = Cluster { now: 100, ..Cluster::new() };
    for name in (0..600).map(|number| format!("run-{number}")) {
        let mut pod = crashed(1, 100);
        pod["metadata"] = json!({"namespace": "shop", "name": name, "uid": name, "creationTimestamp": timestamp(at(0))});
        pod["status"]["containerStatuses"][0]["name"] = name.into();
        cluster.update(pod);
    }
    cluster.run_for(30);
    cluster.update(crashed(1, cluster.now));
    cluster.run_for(30);
    // There is room again, but these restarts have been counted in the shared report.
    cluster.reports.remove(&("shop".into(), "pod-run-0".into()));
    cluster.delete("run-0");
    cluster.restart_controller();
    cluster.run_for(30);
    let counts = BTreeMap::from_iter(
        cluster.reports.values().map(|(title, it)| (&**title, it.restart_count)),
    );
    assert_eq!((counts["pod/(several)"], counts["statefulset/shop"]), (550, 1));
    assert_eq!((counts.len(), cluster.announced), (49 + 2, 601));
}

#[test]
fn thousands_of_failed_jobs_are_counted_once_in_few_reports_and_as_no_restart() {
    let mut cluster = Cluster { now: 100, ..Cluster::new() };
    for name in (0..2000).map(|number| format!("job-{number}")) {
        let state = ended(0, [99, 100], &exit(1))["lastState"].take();
        let owner = json!({"kind": "Job", "name": name, "controller": true});
        let failed =
            json!({"metadata": {"ownerReferences": [owner]}, "status": {"phase": "Failed"}});
        cluster.update(merged(pod(&name, json!({"state": state})), &failed));
    }
    cluster.run_for(30);
    cluster.restart_controller();
    cluster.run_for(30);
    let ended = cluster.reports.values().flat_map(|(_, it)| &it.ended).map(|it| it.count);
    assert_eq!((ended.sum::<u64>(), cluster.reports.len(), cluster.announced), (2000, 51, 0));
}
