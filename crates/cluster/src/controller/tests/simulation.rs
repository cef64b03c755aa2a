//! A cluster around the real reconciler, in steps of a second: owners, a webhook, a kubelet and watches.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use fastrand::Rng;
use serde_json::{Value, json};
use strum::VariantArray;

use super::{at, event, merged, running, snapshot, waiting};
use crate::{
    cache::Objects,
    controller::{
        back_out::OwnerState,
        events::Event,
        reconciler::Reconciler,
        reference::{PodVersion, Reference, WorkloadId},
        runs::PodUpdate,
        step::{Action, NewBackOuts, Snapshot},
        tracked_pod::TrackedPod,
    },
    report::{BackOut, BackOutState, Cause, PodFault, ReportStatus, ReportSummary},
    time::timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub(crate) enum App {
    Quick,
    /// Its liveness probe kills it in its boot, unless it has the latch.
    Slow,
    /// The same with no readiness probe, so without the sidecar it is Ready whenever it runs.
    SlowButReady,
    /// It boots for long, and its own probes allow far more.
    Migration,
}

#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub(crate) enum Trouble {
    // These strike only a pod with the sidecar.
    NoImage,
    SidecarExits,
    NoHook,
    BlockedPort,
    SidecarRefused,
    // These strike its twin too.
    AllRefused,
    /// The refusal names each container.
    RefusedByName,
    /// The app exits in its boot.
    NoDatabase,
    NoNetwork,
    // These strike us.
    /// The controller finds a fault in a pod that has none.
    WrongSuspicion,
    EventsAreLost,
    /// An owner's first refusals use up its allowance of events.
    OwnerIsSilenced,
}

#[derive(Debug)]
pub(crate) struct Workload {
    pub kind: &'static str,
    pub app: App,
    pub replicas: usize,
    pub troubles: Vec<(Trouble, Range<u64>)>,
    /// After a refusal it tries again at this second, and then waits twice as long.
    next_attempt: (u64, u64),
    /// Each state that its back-out has come to, with the second.
    pub states: Vec<(u64, BackOutState)>,
    pub deletions: usize,
}

impl Workload {
    pub(crate) fn new(app: App, replicas: usize, troubles: &[(Trouble, Range<u64>)]) -> Self {
        let (troubles, (states, deletions)) = (troubles.into(), Default::default());
        Self {
            kind: "ReplicaSet",
            app,
            replicas,
            troubles,
            next_attempt: (0, 0),
            states,
            deletions,
        }
    }

    fn has(&self, trouble: Trouble, now: u64) -> bool {
        self.troubles.iter().any(|(it, span)| *it == trouble && span.contains(&now))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pod {
    workload: usize,
    created: u64,
    version: u64,
    pub has_sidecar: bool,
    /// Why the sidecar is not running.
    sidecar_waits: Option<&'static str>,
    running_since: Option<u64>,
    next_start: u64,
    back_off: u64,
    runs: u64,
    exit_code: i32,
    hook_has_failed: bool,
    pub ready_at: Option<u64>,
}

/// What one watch has yet to deliver.
struct Watch<T> {
    queue: VecDeque<(u64, String, Option<T>)>,
    frozen_until: u64,
}

impl<T> Default for Watch<T> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), frozen_until: 0 }
    }
}

impl<T> Watch<T> {
    fn deliver(&mut self, now: u64) -> impl Iterator<Item = ((String, String), Option<T>)> {
        let count =
            self.queue.partition_point(|(sent, ..)| *sent < now && now >= self.frozen_until);
        self.queue.drain(..count).map(|(_, name, object)| (("shop".into(), name), object))
    }
}

pub(crate) struct Simulation {
    pub random: Rng,
    pub now: u64,
    pub workloads: Vec<Workload>,
    /// Calls fail, the controller restarts, and watches freeze for as long as they are believed.
    pub is_stormy: bool,
    is_enabled: bool,
    // What the API server holds.
    pods: BTreeMap<String, Pod>,
    pub back_outs: BTreeMap<usize, Vec<BackOut>>,
    pod_watch: Watch<Value>,
    event_watch: Watch<Value>,
    /// The controller's, and the webhook's.
    report_watches: [Watch<ReportSummary>; 2],
    // What they have seen of it.
    seen_pods: Objects<TrackedPod>,
    seen_events: Objects<Event>,
    seen_reports: [Objects<ReportSummary>; 2],
    controller: Reconciler,
    deleted_at: Option<u64>,
}

impl Simulation {
    pub(crate) fn new(seed: u64, workloads: Vec<Workload>, is_enabled: bool) -> Self {
        let (pods, back_outs, pod_watch, event_watch, report_watches) = Default::default();
        let (seen_pods, seen_events, seen_reports) = Default::default();
        Self {
            random: Rng::with_seed(seed),
            now: 0,
            workloads,
            is_stormy: false,
            is_enabled,
            pods,
            back_outs,
            pod_watch,
            event_watch,
            report_watches,
            seen_pods,
            seen_events,
            seen_reports,
            controller: Reconciler::new(is_enabled, at(0)),
            deleted_at: None,
        }
    }

    pub(crate) fn run_until(&mut self, end: u64) {
        while self.now < end {
            self.now += 1;
            (0..self.workloads.len()).for_each(|index| self.run_owner(index));
            Vec::from_iter(self.pods.keys().cloned()).iter().for_each(|it| self.run_kubelet(it));
            self.run_watches();
            self.run_controller();
        }
    }

    pub(crate) fn pods_of(&self, index: usize) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(move |pod| pod.workload == index)
    }

    pub(crate) fn is_ready(&self, index: usize) -> bool {
        let ready = self.pods_of(index).filter(|pod| pod.ready_at.is_some());
        ready.count() == self.workloads[index].replicas
    }

    /// As a user would.
    pub(crate) fn replace_pods(&mut self, index: usize) {
        for (name, _) in self.pods.extract_if(.., |_, pod| pod.workload == index) {
            self.pod_watch.queue.push_back((self.now, name, None));
        }
    }

    /// As an autoscaler would.
    pub(crate) fn scale(&mut self, index: usize, replicas: usize) {
        self.workloads[index].replicas = replicas;
        if replicas == 0 {
            self.replace_pods(index);
        }
    }

    pub(crate) fn freeze_pod_watch(&mut self, until: u64) {
        self.pod_watch.frozen_until = until;
    }

    pub(crate) fn store_back_outs(&mut self, index: usize, back_outs: Vec<BackOut>) {
        let WorkloadId { report: (_, name), title } = self.id(index);
        let summary =
            ReportSummary { workload: title, back_outs: back_outs.clone(), last_entry_at: None };
        for watch in &mut self.report_watches {
            let report = (!back_outs.is_empty()).then(|| summary.clone());
            watch.queue.push_back((self.now, name.clone(), report));
        }
        self.back_outs.insert(index, back_outs);
    }

    fn owner(&self, index: usize) -> Reference {
        let (name, kind) = (format!("w{index}"), self.workloads[index].kind.into());
        let (api_version, namespace) = ("apps/v1".into(), "shop".into());
        Reference { api_version, kind, namespace, uid: name.clone(), name }
    }

    fn id(&self, index: usize) -> WorkloadId {
        let kind = self.workloads[index].kind.to_lowercase();
        let report = ("shop".into(), format!("{kind}-w{index}"));
        WorkloadId { report, title: format!("{kind}/w{index}") }
    }

    fn send_event(
        &mut self,
        index: usize,
        subject: Value,
        reason: &str,
        message: &str,
        count: u64,
    ) {
        if !self.workloads[index].has(Trouble::EventsAreLost, self.now) {
            let name = format!("{} {reason}", subject["uid"]);
            let object = event(reason, subject, message, [self.now, self.now, count]);
            self.event_watch.queue.push_back((self.now, name, Some(object)));
        }
    }

    fn run_owner(&mut self, index: usize) {
        let (now, workload) = (self.now, &self.workloads[index]);
        let (due, wait) = workload.next_attempt;
        if now < due || self.pods_of(index).count() >= workload.replicas {
            return;
        }
        let report = self.seen_reports[1].get(&self.id(index).report);
        let has_sidecar = !report.is_some_and(|it| it.back_outs[0].keeps_sidecar_out(at(now)));
        let refusal = match has_sidecar && workload.has(Trouble::SidecarRefused, now) {
            _ if workload.has(Trouble::AllRefused, now) => Some("there is a freeze"),
            _ if workload.has(Trouble::RefusedByName, now) => {
                Some(if has_sidecar { "app and readylatch are root" } else { "app is root" })
            }
            is_refused => is_refused.then_some("only one container is allowed"),
        };
        if let Some(why) = refusal {
            let is_silenced = workload.has(Trouble::OwnerIsSilenced, now);
            // The real ones begin at 5 ms, and so try at about 5, 10, 20, 41 and 82 s.
            self.workloads[index].next_attempt =
                (now + wait.max(5), (wait.max(5) + wait).min(1000));
            let message = format!("pods \"w{index}-{now}\" is forbidden: {why}");
            let owner = json!(self.owner(index));
            match (is_silenced, wait) {
                (false, _) => self.send_event(index, owner, "FailedCreate", &message, 1),
                (true, 0) => self.send_event(index, owner, "FailedCreate", &message, 8),
                (true, _) => {}
            }
            return;
        }
        self.workloads[index].next_attempt = (0, 0);
        let sidecar_waits = has_sidecar.then_some("PodInitializing");
        let pod =
            Pod { workload: index, created: now, has_sidecar, sidecar_waits, ..Pod::default() };
        let name = format!("{:08x}", self.random.u32(..));
        self.store_pod(&name, pod);
    }

    fn run_kubelet(&mut self, name: &str) {
        use Trouble::*;
        let (now, before) = (self.now, &self.pods[name]);
        if before.ready_at.is_some() || (before.running_since.is_none() && now < before.next_start)
        {
            return;
        }
        let (mut pod, workload) = (before.clone(), &self.workloads[before.workload]);
        let has = |trouble| workload.has(trouble, now);
        let (boot, budget) = match workload.app {
            App::Quick => (3, 6),
            App::Slow | App::SlowButReady => (20, 6),
            App::Migration => (100, 600),
        };
        let (mut has_failed, mut events) = (false, Vec::new());
        if pod.sidecar_waits.is_some() {
            let reasons = [(NoImage, "ImagePullBackOff"), (SidecarExits, "CreateContainerError")];
            pod.sidecar_waits = reasons.into_iter().find(|it| has(it.0)).map(|it| it.1);
            has_failed = pod.sidecar_waits.is_some();
        } else if let Some(age) = pod.running_since.map(|since| now - since) {
            let is_cut_off = has(NoNetwork) || (pod.has_sidecar && has(BlockedPort));
            if now.is_multiple_of(3) {
                let why = if is_cut_off { "Get \"http://a\": i/o timeout" } else { "not yet" };
                events.push(("Unhealthy", format!("Readiness probe failed: {why}")));
            }
            if has(NoDatabase) && age >= 2 {
                (has_failed, pod.exit_code) = (true, 1);
            } else if age >= boot && !is_cut_off {
                pod.ready_at = Some(now);
            } else if age >= budget && (is_cut_off || !pod.has_sidecar) {
                // Some apps exit with a code of their own when they are stopped.
                (has_failed, pod.exit_code) = (true, [143, 2][pod.workload % 2]);
                events.push(("Killing", "Container app failed liveness probe".into()));
            }
        } else {
            (pod.runs, pod.running_since) = (pod.runs + 1, Some(now));
            pod.hook_has_failed = pod.has_sidecar && has(NoHook);
            has_failed = pod.hook_has_failed;
        }
        if has_failed {
            (pod.running_since, pod.next_start) = (None, now + pod.back_off);
            pod.back_off = (2 * pod.back_off).clamp(10, 300);
        }
        for (reason, message) in events {
            self.send_event(pod.workload, json!({"uid": name}), reason, &message, 1);
        }
        if pod != self.pods[name] {
            self.store_pod(name, Pod { version: pod.version + 1, ..pod });
        }
    }

    fn store_pod(&mut self, name: &str, pod: Pod) {
        let owner = merged(json!(self.owner(pod.workload)), &json!({"controller": true}));
        let has_readiness =
            pod.has_sidecar || self.workloads[pod.workload].app != App::SlowButReady;
        let ready_at = if has_readiness { pod.ready_at } else { pod.running_since };
        let unready_at = if has_readiness || pod.runs == 0 { pod.created } else { self.now };
        let ready = json!({
            "type": "Ready", "status": if ready_at.is_some() { "True" } else { "False" },
            "lastTransitionTime": timestamp(at(ready_at.unwrap_or(unready_at))),
        });
        let state = match pod.running_since {
            Some(since) => json!({"state": {"running": {"startedAt": timestamp(at(since))}}}),
            None if pod.hook_has_failed => waiting("PostStartHookError", "no such file"),
            None => waiting("CrashLoopBackOff", ""),
        };
        let has_ended = pod.runs > pod.running_since.map_or(0, |_| 1);
        let last = has_ended
            .then(|| json!({"terminated": {"exitCode": pod.exit_code, "containerID": "a"}}));
        let app = json!({"name": "app", "containerID": "a", "restartCount": pod.runs.saturating_sub(1), "lastState": last.unwrap_or(json!({}))});
        let sidecar = pod.sidecar_waits.map_or(running(), |reason| waiting(reason, ""));
        let only_ours = |item| Vec::from_iter(pod.has_sidecar.then_some(item));
        let hook =
            json!({"postStart": {"exec": {"command": ["/readylatch/readylatch", "poststart"]}}});
        let probe = json!({"httpGet": {"port": 7311}});
        let object = json!({
            "metadata": {
                "namespace": "shop", "name": name, "uid": name, "resourceVersion": pod.version.to_string(),
                "creationTimestamp": timestamp(at(pod.created)), "ownerReferences": [owner],
                "annotations": {"readylatch/admitted": format!("r1/w{}", pod.workload), "readylatch/skipped": if pod.has_sidecar { "" } else { "backed_out: why" }},
            },
            "spec": {
                "initContainers": only_ours(json!({"name": "readylatch", "ports": [{"containerPort": 7311}]})),
                "containers": [{"name": "app", "lifecycle": hook, "readinessProbe": has_readiness.then_some(&probe), "livenessProbe": probe}],
            },
            "status": {
                "startTime": timestamp(at(pod.created)), "conditions": [ready],
                "initContainerStatuses": only_ours(merged(sidecar, &json!({"name": "readylatch"}))),
                "containerStatuses": [merged(state, &app)],
            },
        });
        self.pod_watch.queue.push_back((self.now, name.into(), Some(object)));
        self.pods.insert(name.into(), pod);
    }

    fn run_watches(&mut self) {
        let now = self.now;
        if self.is_stormy && self.random.u8(..100) == 0 {
            let [of_controller, of_webhook] = &mut self.report_watches;
            let ends = [&mut self.pod_watch.frozen_until, &mut self.event_watch.frozen_until];
            let ends =
                ends.into_iter().chain([of_controller, of_webhook].map(|it| &mut it.frozen_until));
            let end = Vec::from_iter(ends).swap_remove(self.random.usize(..4));
            if *end < now {
                *end = now + self.random.u64(..45);
            }
        }
        for (key, object) in self.pod_watch.deliver(now) {
            let previous = self.seen_pods.remove(&key);
            let Some(object) = &object else { continue };
            let update = PodUpdate { object, is_listed: false, now: at(now) };
            self.seen_pods.insert(key, TrackedPod::follow(previous, update).0);
        }
        for (key, object) in self.event_watch.deliver(now) {
            let event = Event::read(&object.unwrap(), self.seen_events.remove(&key), at(now));
            self.seen_events.insert(key, event.unwrap());
        }
        for (watch, seen) in self.report_watches.iter_mut().zip(&mut self.seen_reports) {
            for (key, report) in watch.deliver(now) {
                seen.remove(&key);
                seen.extend(report.map(|it| (key, it)));
            }
        }
        // Events of pods that have gone would only slow the test.
        if now.is_multiple_of(100) {
            let is_live = |uid: &str| uid.starts_with('w') || self.pods.contains_key(uid);
            self.seen_events.retain(|(_, name), _| name.split('"').nth(1).is_some_and(is_live));
        }
    }

    fn run_controller(&mut self) {
        let mut faults = Vec::new();
        for (key, pod) in &mut self.seen_pods {
            let workload = &self.workloads[index_of(&pod.workload.title)];
            if workload.has(Trouble::WrongSuspicion, self.now) {
                let planted = PodFault::new(Cause::SidecarFailing, "it is not so");
                faults.push((key.clone(), pod.fault.replace(planted)));
            }
        }
        let snapshot = Snapshot {
            events: &self.seen_events,
            ..snapshot(&self.seen_pods, &self.seen_reports[0])
        };
        let actions = self.controller.step(snapshot, at(self.now));
        faults.into_iter().for_each(|(key, it)| self.seen_pods.get_mut(&key).unwrap().fault = it);
        for action in actions {
            // The call fails, or else the controller dies before or after it.
            let luck = if self.is_stormy { self.random.u8(..20) } else { u8::MAX };
            if luck >= 4 {
                self.carry_out(action);
            }
            if matches!(luck, 3 | 4) {
                self.controller = Reconciler::new(self.is_enabled, at(self.now));
                return;
            }
        }
    }

    fn is_current(&self, PodVersion { pod, resource_version }: &PodVersion) -> bool {
        self.pods.get(&pod.name).is_some_and(|it| it.version.to_string() == *resource_version)
    }

    /// The API server's part, with what no call may ever do.
    fn carry_out(&mut self, action: Action) {
        let now = self.now;
        match action {
            Action::LookUp(owner) => {
                let index = index_of(&owner.name);
                let lacks_pod = self.pods_of(index).count() < self.workloads[index].replicas;
                let lacks_injected_pod = lacks_pod.then(|| (self.id(index), "r1".into()));
                let answer = OwnerState { is_active: true, lacks_injected_pod };
                self.controller.planner.learn(&owner, answer, at(now));
            }
            Action::UpdateReport(workload, Some(NewBackOuts { found, back_outs, pod, .. })) => {
                let index = index_of(&workload.title);
                if found != self.back_outs.get(&index).cloned().unwrap_or_default()
                    || pod.is_some_and(|it| !self.is_current(&it))
                {
                    return;
                }
                let status = ReportStatus { back_outs: found, ..ReportStatus::default() };
                let status = self.controller.revise(
                    &workload,
                    status,
                    Some(back_outs),
                    &self.seen_pods,
                    at(now),
                );
                let back_outs = status.unwrap_or_default().back_outs;
                if let Some(BackOut { state, .. }) = back_outs.first() {
                    let has_helped =
                        self.pods_of(index).any(|it| !it.has_sidecar && it.ready_at.is_some());
                    assert!(
                        *state != BackOutState::BackedOut || has_helped,
                        "we are blamed without proof"
                    );
                    self.workloads[index].states.push((now, *state));
                }
                self.store_back_outs(index, back_outs);
            }
            Action::DeletePod(version) if self.is_current(&version) => {
                let pod = self.pods.remove(&version.pod.name).unwrap();
                assert_eq!((pod.running_since, pod.ready_at), (None, None), "{pod:?}");
                let workload = &mut self.workloads[pod.workload];
                assert!(self.is_enabled && workload.kind != "Job", "{workload:?}");
                assert_ne!(self.deleted_at.replace(now), Some(now), "two in one second");
                workload.deletions += 1;
                self.pod_watch.queue.push_back((now, version.pod.name, None));
            }
            Action::DeletePod(_) => {}
            other => panic!("{other:?}"),
        }
    }
}

/// Of a workload, by its name or its title.
fn index_of(name: &str) -> usize {
    name.rsplit('w').next().unwrap().parse().unwrap()
}
