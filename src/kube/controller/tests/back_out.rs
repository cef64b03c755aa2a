//! Backing out, in a simulated cluster.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use serde_json::{Value, json};
use strum::VariantArray;

use super::{
    at, event,
    evidence::{followed, running, waiting},
    merged, snapshot,
};
use crate::kube::{
    cache::Objects,
    controller::{
        back_out::{DELETE_INTERVAL, Owner},
        events::Warning,
        evidence::TrackedPod,
        reconciler::Reconciler,
        reference::{Reference, WorkloadId},
        step::{Action, CALL_INTERVAL, Snapshot},
    },
    report::{Mark, MarkState, Report},
    time::timestamp,
    view,
};

/// What is wrong with a simulated workload.
#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
enum Trouble {
    None,
    /// The app never becomes ready, with or without us.
    OwnCrash,
    /// Its pods are refused, with or without us.
    OwnRefusal,
    Refused,
    Stuck,
    /// Its pods are stuck with us, and crash without us.
    StuckAndOwnCrash,
    /// Its pods become ready with us, and are stuck after that.
    StuckLater,
    /// As `Stuck`, but the sidecar is in its template.
    StuckByInject,
    /// As `Stuck`, but the webhook never hears of the mark.
    StuckAndWebhookDeaf,
}

#[derive(Debug)]
struct SimWorkload {
    kind: &'static str,
    trouble: Trouble,
    replicas: usize,
    /// It makes no more pods, as if it were being deleted.
    is_abandoned: bool,
    /// It tries again after a refusal at this second, and then after twice as long.
    next_attempt: (u64, u64),
    pods_made: usize,
}

#[derive(Clone, Debug)]
struct SimPod {
    workload: usize,
    created: u64,
    version: u64,
    has_sidecar: bool,
    has_stamp: bool,
    is_ready: bool,
    has_been_ready: bool,
    is_stuck: bool,
    is_deleted: bool,
}

/// What the API server holds.
#[derive(Clone, Default)]
struct Store {
    pods: BTreeMap<String, SimPod>,
    /// The second of each workload's latest refusal.
    refusals: BTreeMap<usize, u64>,
    reports: Objects<Report>,
}

struct Simulation {
    random: Rng,
    now: u64,
    workloads: Vec<SimWorkload>,
    store: Store,
    /// The store as it was in the last few seconds. Watches see it late.
    history: VecDeque<Store>,
    controller: Reconciler,
    restarted_at: u64,
    is_enabled: bool,
    deleted: Vec<(u64, String)>,
    written: Vec<(u64, String)>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let workloads = Vec::from_iter((0..4).map(|_| SimWorkload {
            kind:
                random.choice(["ReplicaSet", "StatefulSet", "DaemonSet", "Job", "Other"]).unwrap(),
            trouble: *random.choice(Trouble::VARIANTS).unwrap(),
            replicas: random.usize(1..=4),
            is_abandoned: random.u8(..8) == 0,
            next_attempt: (0, 1),
            pods_made: 0,
        }));
        let is_enabled = random.u8(..8) > 0;
        let (controller, store) = (Reconciler::new(is_enabled, at(0)), Store::default());
        let (history, deleted, written) = Default::default();
        Self {
            random,
            now: 0,
            workloads,
            store,
            history,
            controller,
            restarted_at: 0,
            is_enabled,
            deleted,
            written,
        }
    }

    fn owner(&self, index: usize) -> Reference {
        let (name, kind) = (format!("w{index}"), self.workloads[index].kind.into());
        Reference {
            api_version: "apps/v1".into(),
            kind,
            namespace: "shop".into(),
            uid: name.clone(),
            name,
        }
    }

    fn id(&self, index: usize) -> WorkloadId {
        let kind = self.workloads[index].kind.to_lowercase();
        WorkloadId {
            report: ("shop".into(), format!("{kind}-w{index}")),
            title: format!("{kind}/w{index}"),
        }
    }

    fn mark_in<'a>(&self, store: &'a Store, index: usize) -> Option<&'a Mark> {
        store.reports.get(&self.id(index).report)?.mark("r1")
    }

    fn pods_of(&self, index: usize) -> impl Iterator<Item = &SimPod> {
        self.store.pods.values().filter(move |pod| pod.workload == index && !pod.is_deleted)
    }

    /// The workload controllers, the webhook and the kubelet, for one second.
    fn run_cluster(&mut self) {
        use Trouble::*;
        for index in 0..self.workloads.len() {
            let mark = self.history.back().and_then(|store| self.mark_in(store, index));
            let is_marked = mark.is_some_and(|mark| mark.state == MarkState::BackedOut);
            let (count, workload) = (self.pods_of(index).count(), &mut self.workloads[index]);
            let (trouble, (due, wait)) = (workload.trouble, workload.next_attempt);
            let has_stopped = workload.is_abandoned && self.now > 10;
            if count >= workload.replicas || has_stopped || self.now < due {
                continue;
            }
            let has_sidecar = !is_marked || matches!(trouble, StuckByInject | StuckAndWebhookDeaf);
            if trouble == OwnRefusal || (trouble == Refused && has_sidecar) {
                workload.next_attempt = (self.now + wait, 2 * wait);
                self.store.refusals.insert(index, self.now);
                continue;
            }
            workload.pods_made += 1;
            let [is_ready, has_been_ready, is_stuck, is_deleted] = [false; 4];
            let (created, has_stamp) = (self.now, trouble != StuckByInject);
            let pod = SimPod {
                workload: index,
                created,
                version: 0,
                has_sidecar,
                has_stamp,
                is_ready,
                has_been_ready,
                is_stuck,
                is_deleted,
            };
            self.store.pods.insert(format!("{:08x}", self.random.u32(..)), pod);
        }
        for pod in self.store.pods.values_mut().filter(|pod| !pod.is_deleted) {
            let (age, before) = (self.now - pod.created, (pod.is_ready, pod.is_stuck));
            // A fault can end at any moment, also between our decision and our call.
            let recovers = pod.is_stuck && self.random.u16(..400) == 0;
            (pod.is_ready, pod.is_stuck) = match self.workloads[pod.workload].trouble {
                _ if age < 2 => before,
                OwnCrash => (false, false),
                StuckAndOwnCrash => (false, pod.has_sidecar),
                StuckLater if pod.has_sidecar => (age < 6, age >= 6),
                None | OwnRefusal | Refused => (true, false),
                _ if recovers || pod.is_ready || !pod.has_sidecar => (true, false),
                _ => (false, true),
            };
            pod.has_been_ready |= pod.is_ready;
            pod.version += u64::from(before != (pod.is_ready, pod.is_stuck));
        }
        self.history.push_front(self.store.clone());
        self.history.truncate(3);
    }

    /// As the API server would send it. A restarted controller knows nothing else of the pod.
    fn object(&self, uid: &str, pod: &SimPod) -> Value {
        let owner = merged(json!(self.owner(pod.workload)), &json!({"controller": true}));
        let changed = timestamp(at(pod.created + if pod.has_been_ready { 2 } else { 0 }));
        let status = if pod.is_ready { "True" } else { "False" };
        let sidecar = if pod.is_stuck { waiting("ImagePullBackOff", "") } else { running() };
        json!({
            "metadata": {
                "namespace": "shop", "name": uid, "uid": uid, "resourceVersion": pod.version.to_string(),
                "creationTimestamp": timestamp(at(pod.created)), "ownerReferences": [owner],
                "deletionTimestamp": pod.is_deleted.then_some("soon"),
                "annotations": {"readylatch/admitted": pod.has_stamp.then(|| format!("r1/w{}", pod.workload))},
            },
            "spec": {"initContainers": Vec::from_iter(pod.has_sidecar.then(|| json!({"name": "readylatch"})))},
            "status": {
                "startTime": timestamp(at(pod.created)),
                "conditions": [{"type": "Ready", "status": status, "lastTransitionTime": changed}],
                "initContainerStatuses": [merged(sidecar, &json!({"name": "readylatch"}))],
            },
        })
    }

    /// `read` saves reading one version of a pod twice.
    fn run_controller(&mut self, has_faults: bool, read: &mut BTreeMap<(String, u64), TrackedPod>) {
        let seen = &self.history[self.random.usize(..self.history.len())];
        let pods = Objects::from_iter(seen.pods.iter().map(|(uid, pod)| {
            let entry = read.entry((uid.clone(), pod.version));
            let pod = entry.or_insert_with(|| followed(&self.object(uid, pod), None));
            (("shop".into(), uid.clone()), pod.clone())
        }));
        let mut warnings = Objects::from_iter(seen.refusals.iter().map(|(index, second)| {
            let message = format!("pods \"w{index}-{second}\" is forbidden: by a policy");
            let event = event("FailedCreate", json!(self.owner(*index)), &message, [0, *second, 1]);
            let (seen_at, is_listed) =
                (at(self.restarted_at.max(*second)), *second < self.restarted_at);
            (
                ("shop".into(), index.to_string()),
                Warning::read(&event, seen_at, is_listed, true).unwrap(),
            )
        }));
        // An eviction points at us even after the pod has ended, which must not get it deleted again.
        for (uid, _) in seen.pods.iter().filter(|(_, pod)| pod.is_deleted) {
            let message = "Container readylatch exceeded its local ephemeral storage limit";
            let event = event("Evicted", json!({"uid": uid}), message, [0, self.now, 1]);
            let warning = Warning::read(&event, at(self.now), false, true).unwrap();
            warnings.insert(("shop".into(), uid.clone()), warning);
        }
        let snapshot = Snapshot { warnings: &warnings, ..snapshot(&pods, &seen.reports) };
        for action in self.controller.step(snapshot, at(self.now)) {
            // The API server is down, or else the controller dies before or after the call.
            match if has_faults { self.random.u8(..10) } else { u8::MAX } {
                0 | 1 => {}
                2 => return self.restart(),
                3 => {
                    self.carry_out(action);
                    return self.restart();
                }
                _ => self.carry_out(action),
            }
        }
    }

    fn restart(&mut self) {
        (self.controller, self.restarted_at) =
            (Reconciler::new(self.is_enabled, at(self.now)), self.now);
    }

    /// The API server's part, with the limits that each call has to keep.
    fn carry_out(&mut self, action: Action) {
        match action {
            Action::LookUp(owner) => {
                let index: usize = owner.name[1..].parse().unwrap();
                let workload = &self.workloads[index];
                let is_active = !workload.is_abandoned && workload.kind != "Other";
                let lacks_pod = is_active && self.pods_of(index).count() < workload.replicas;
                let lacks_injected_pod = lacks_pod.then(|| (self.id(index), "r1".into()));
                self.controller.back_out.learn(
                    &owner,
                    Owner { is_active, lacks_injected_pod },
                    at(self.now),
                );
            }
            Action::Announce(..) => panic!("nothing restarts here"),
            Action::WriteReport { workload, version, status, .. } => {
                let found = self.store.reports.get(&workload.report);
                if found.and_then(|it| it.metadata.resource_version.clone()) != version {
                    return;
                }
                let last = self.written.iter().rfind(|(_, name)| *name == workload.title);
                assert!(last.is_none_or(|(second, _)| at(self.now) >= at(*second) + CALL_INTERVAL));
                let marks = status.expect("a mark is lost").marks;
                self.written.push((self.now, workload.title.clone()));
                let metadata = json!({"namespace": "shop", "name": workload.report.1, "resourceVersion": self.written.len().to_string()});
                let report = json!({"metadata": metadata, "spec": {"workload": workload.title}, "status": {"marks": marks}});
                self.store.reports.insert(workload.report, view::of(&report));
            }
            Action::DeletePod { pod: Reference { uid, .. }, version } => {
                let pod = self.store.pods[&uid].clone();
                if pod.version.to_string() != version {
                    return;
                }
                let workload = &self.workloads[pod.workload];
                assert!(self.is_enabled && pod.is_stuck && !pod.is_deleted, "{pod:?}");
                assert!(!pod.has_been_ready, "it has been ready");
                assert!(pod.has_sidecar && pod.has_stamp, "the webhook did not inject it");
                assert!(
                    !workload.is_abandoned && !["Job", "Other"].contains(&workload.kind),
                    "nothing replaces it"
                );
                let mark = self.mark_in(self.history.back().unwrap(), pod.workload);
                assert_eq!(
                    mark.map(|it| it.state),
                    Some(MarkState::BackedOut),
                    "the webhook has not heard"
                );
                assert!(
                    self.deleted
                        .last()
                        .is_none_or(|(second, _)| at(self.now) >= at(*second) + DELETE_INTERVAL)
                );
                self.deleted.push((self.now, uid.clone()));
                self.store
                    .pods
                    .insert(uid, SimPod { is_deleted: true, version: pod.version + 1, ..pod });
            }
        }
    }

    /// How each workload has to end up. `is_settled` says that owners have had time to try again.
    fn check_outcome(&self, is_settled: bool) {
        use Trouble::*;
        for (index, workload) in self.workloads.iter().enumerate() {
            let state = self.mark_in(&self.store, index).map(|mark| mark.state);
            let ready = self.pods_of(index).filter(|pod| pod.is_ready).count();
            let is_helped = self.is_enabled && !workload.is_abandoned && workload.kind != "Other";
            let is_replaced = is_helped && workload.kind != "Job";
            let most_rounds = if workload.trouble == StuckAndWebhookDeaf { 3 } else { 2 };
            assert!(
                workload.pods_made <= most_rounds * workload.replicas,
                "it loops: {workload:?}"
            );
            match workload.trouble {
                None | OwnCrash | StuckByInject => assert_eq!(state, Option::None, "{workload:?}"),
                OwnRefusal if is_helped && is_settled => {
                    assert_eq!(state, Some(MarkState::Withdrawn))
                }
                Refused if is_helped => assert_eq!(state, Some(MarkState::BackedOut)),
                StuckLater => assert!(state.is_some() && workload.pods_made == workload.replicas),
                Stuck if is_replaced => assert_eq!(ready, workload.replicas, "{workload:?}"),
                _ => {}
            }
            if workload.trouble == Refused && is_helped && is_settled {
                assert_eq!(ready, workload.replicas, "{workload:?}");
            }
        }
    }
}

#[test]
fn in_any_cluster_it_deletes_only_what_it_may_and_the_workloads_that_we_broke_recover() {
    let seeds = std::env::var("BACK_OUT_SEEDS").map_or(100, |count| count.parse().unwrap());
    let (mut deletions, mut states) = (0, BTreeSet::new());
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut simulation, mut read) = (Simulation::new(seed), BTreeMap::new());
        // Half of the runs begin with failed calls and restarts. The others have two minutes.
        let faults_until = if seed % 2 == 0 { 0 } else { 150 };
        let mut run_until = |simulation: &mut Simulation, end: u64| {
            while simulation.now < end {
                simulation.now += 1;
                simulation.run_cluster();
                simulation.run_controller(simulation.now < faults_until, &mut read);
            }
        };
        run_until(&mut simulation, faults_until + 120);
        simulation.check_outcome(faults_until == 0);
        let calls = |it: &Simulation| (it.written.len(), it.deleted.len());
        let before = calls(&simulation);
        run_until(&mut simulation, faults_until + 200);
        assert!(
            faults_until > 0 || calls(&simulation) == before,
            "it writes although nothing changes"
        );
        deletions += simulation.deleted.len();
        let marks = simulation.store.reports.values().flat_map(|it| &it.status.marks);
        states.extend(marks.map(|mark| <&str>::from(mark.state)));
    }
    assert!(deletions as u64 > seeds / 2 && states.len() == 3, "{deletions} {states:?}");
}
