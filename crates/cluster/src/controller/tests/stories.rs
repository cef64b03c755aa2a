//! Replays what a real node did in each story of tests/stories, and scores the causes and the advice.

use std::{collections::BTreeMap, fs, time::Duration};

use fastrand::Rng;
use inject::view;
use serde_json::{Value, json, value::to_raw_value};

use super::{merged, snapshot};
use crate::{
    cache::Objects,
    controller::{
        events::Event,
        reconciler::Reconciler,
        runs::PodUpdate,
        step::{Action, Snapshot},
        tracked_pod::TrackedPod,
    },
    fleet::{
        advise::{Advice, Adviser, Dossier},
        template::Surroundings,
    },
    pod::LivePod,
    report::{ReportStatus, Restarts},
    time::UnixTime,
};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/stories");

struct Story {
    name: String,
    is_injected: bool,
    truth: Value,
    /// Each object after each of its updates, or null once it is deleted. The last is the workload.
    updates: Vec<(UnixTime, String, Value)>,
}

fn stories() -> Vec<Story> {
    let text = fs::read_to_string(format!("{FOLDER}/stories.yaml")).unwrap();
    let all: BTreeMap<String, Value> = serde_saphyr::from_str(&text).unwrap();
    let sides = all.iter().flat_map(|story| [(story, "native"), (story, "injected")]);
    let stories = sides.filter_map(|((name, truth), side)| {
        let truth = match truth.get("with_sidecar").filter(|_| side == "injected") {
            Some(Value::Null) => return None,
            changes => merged(truth.clone(), changes.unwrap_or(&json!({}))),
        };
        let name = format!("{name}.{side}");
        let text = fs::read_to_string(format!("{FOLDER}/recorded/{name}.jsonl")).expect(&name);
        let mut objects = BTreeMap::<String, Value>::new();
        let updates = text.lines().map(|line| {
            let (ms, name, change): (u64, String, Value) = serde_json::from_str(line).unwrap();
            let object = objects.entry(name.clone()).or_default();
            match serde_json::from_value::<json_patch::Patch>(change.clone()) {
                Ok(patch) => json_patch::patch(object, &patch).unwrap(),
                Err(_) => *object = change,
            }
            (Duration::from_millis(ms), name, object.clone())
        });
        Some(Story { name, is_injected: side == "injected", truth, updates: updates.collect() })
    });
    stories.collect()
}

#[derive(Default)]
struct Replay {
    pods: Objects<TrackedPod>,
    events: Objects<Event>,
    objects: BTreeMap<String, Value>,
    record: ReportStatus,
    /// The highest that each pod's app has had.
    restart_counts: BTreeMap<String, u64>,
    advice: Vec<Advice>,
    advice_without_sidecar: Vec<Advice>,
}

impl Replay {
    fn of(story: &Story, mut is_dropped: impl FnMut() -> bool) -> Self {
        let (mut replay, mut now) = (Self::default(), story.updates[0].0);
        let mut reconciler = Reconciler::new(false, now);
        for (at, name, object) in &story.updates {
            // The last restart has to settle, and then to wait for its report's turn.
            while now < *at + Duration::from_secs(if name.is_empty() { 20 } else { 0 }) {
                now += Duration::from_secs(1);
                replay.step(&mut reconciler, now);
            }
            let key = ("shop".to_owned(), name.clone());
            if object.is_null() {
                replay.pods.remove(&key);
                replay.objects.remove(name);
            } else if object["kind"] == "Event" && !is_dropped() {
                let event = Event::read(object, replay.events.remove(&key), *at);
                replay.events.extend(event.map(|it| (key, it)));
            } else if object["kind"] == "Pod" && !name.is_empty() {
                let update = PodUpdate { object, is_listed: false, now: *at };
                let (pod, found) = TrackedPod::follow(replay.pods.remove(&key), update);
                found.into_iter().for_each(|it| reconciler.recorder.hear(it, *at));
                let live: LivePod = view::of(object);
                let apps =
                    live.containers().filter(|it| it.name != "readylatch" && !live.has_ended());
                let count = replay.restart_counts.entry(name.clone()).or_default();
                *count = apps.map(|it| it.restart_count).sum::<u64>().max(*count);
                replay.pods.insert(key, pod);
                replay.objects.insert(name.clone(), object.clone());
            }
        }
        [replay.advice, replay.advice_without_sidecar] =
            [false, true].map(|it| replay.advise(story, it));
        replay
    }

    fn step(&mut self, reconciler: &mut Reconciler, now: UnixTime) {
        let reports = Objects::new();
        let snapshot = Snapshot { events: &self.events, ..snapshot(&self.pods, &reports) };
        for action in reconciler.step(snapshot, now) {
            if let Action::UpdateReport(workload, _) = action {
                let revised =
                    reconciler.revise(&workload, self.record.clone(), None, &self.pods, now);
                self.record = revised.unwrap_or_default();
                reconciler.recorder.confirm(&workload, &self.record, now);
            }
        }
    }

    fn advise(&self, story: &Story, without_sidecar: bool) -> Vec<Advice> {
        let (now, _, workload) = story.updates.last().unwrap();
        let mut adviser = Adviser { without_sidecar, now: *now, ..Adviser::default() };
        self.events.values().for_each(|event| adviser.hear(event.clone()));
        let pods =
            self.objects.values().map(|it| (view::of::<LivePod>(it), to_raw_value(it).unwrap()));
        let dossier = Dossier {
            namespace: "shop".into(),
            title: format!("{}/story", workload["kind"].as_str().unwrap().to_lowercase()),
            record: self.record.clone(),
            object: Some(workload.clone()),
            pods: pods.filter(|(pod, _)| !pod.has_ended()).collect(),
        };
        adviser.advise(&dossier, &Surroundings::default())
    }

    fn endings_of_the_app(&self) -> impl Iterator<Item = &Restarts> {
        self.record.endings().filter(|it| it.container != "readylatch")
    }

    /// What it says that is not so.
    fn falsehoods(&self, story: &Story) -> Vec<String> {
        let (truth, mut found) = (&story.truth, Vec::new());
        let first_at = self.endings_of_the_app().map(|it| it.first_at).min();
        for entry in self.record.endings() {
            let cause = match truth.get("first_cause") {
                _ if entry.container == "readylatch" => &truth["sidecar_cause"],
                _ if entry.exit_code == Some(143) && truth["cause_of_143"].is_string() => {
                    &truth["cause_of_143"]
                }
                Some(cause) if Some(entry.first_at) == first_at => cause,
                _ => &truth["cause"],
            };
            let is_true = json!(entry.cause) == *cause
                || (json!(entry.cause) == "unknown" && !cause.is_null());
            if !is_true || self.record.ended.contains(entry) != (truth["ends"] == true) {
                found.push(format!("{entry:?}"));
            }
        }
        let restarts = self.record.restarts.iter().filter(|it| it.container != "readylatch");
        let counts = [restarts.map(|it| it.count).sum::<u64>(), self.restart_counts.values().sum()];
        if counts[0] != counts[1] {
            found.push(format!("the record's and the kubelet's counts are {counts:?}"));
        }
        let wrong = self.advice.iter().filter(|it| json!(it.rule) != truth["advice"]);
        let needless = self.advice_without_sidecar.iter().filter(|_| truth["latch"] != true);
        found.extend(wrong.chain(needless).map(|it| format!("{it:?}")));
        let text = self.text();
        let ours =
            if story.is_injected { &["statuscode: 502", "statuscode: 504"][..] } else { &[] };
        let shown = ["hunter2"].iter().chain(ours).filter(|it| text.contains(**it));
        found.extend(shown.map(ToString::to_string));
        found
    }

    /// What it should say, and does not.
    fn omissions(&self, story: &Story) -> Vec<String> {
        let (truth, text) = (&story.truth, self.text());
        let omissions = [
            ("an ending", !truth["cause"].is_null() && self.endings_of_the_app().next().is_none()),
            ("its advice", !truth["advice"].is_null() && self.advice.is_empty()),
            ("the latch", truth["latch"] == true && self.advice_without_sidecar.is_empty()),
            ("its words", truth["says"].as_str().is_some_and(|words| !text.contains(words))),
        ];
        omissions
            .iter()
            .filter(|it| it.1)
            .map(|(what, _)| format!("{what} is missing from {text}"))
            .collect()
    }

    fn text(&self) -> String {
        let messages = Vec::from_iter(self.record.endings().map(|it| &it.message));
        json!([messages, self.advice, self.advice_without_sidecar]).to_string()
    }
}

#[test]
fn with_all_events_nothing_is_false_or_missing_and_few_causes_are_unknown() {
    let (stories, mut faults, mut scores) = (stories(), Vec::new(), [[0_u64; 2]; 2]);
    for story in &stories {
        let replay = Replay::of(story, || false);
        let found = replay.falsehoods(story).into_iter().chain(replay.omissions(story));
        faults.extend(found.map(|it| format!("{}: {it}", story.name)));
        for entry in replay.endings_of_the_app() {
            if json!(entry.cause) == "unknown" {
                println!("{}: {}", story.name, entry.message);
            }
            let [known, all] = &mut scores[usize::from(story.is_injected)];
            *known += if json!(entry.cause) == "unknown" { 0 } else { entry.count };
            *all += entry.count;
        }
    }
    let [[known, all], [known_injected, all_injected]] = scores;
    println!(
        "{} recordings; known: {known} of {all}, and with the sidecar {known_injected} of {all_injected}",
        stories.len()
    );
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(100 * known >= 85 * all && 100 * known_injected >= 95 * all_injected);
}

#[test]
fn with_events_dropped_at_random_nothing_is_false() {
    let (seeds, mut faults) =
        (std::env::var("STORY_SEEDS").map_or(4, |it| it.parse().unwrap()), Vec::new());
    for story in stories() {
        for seed in 0..seeds {
            let (mut random, percent) =
                (Rng::with_seed(seed), [100, 20, 50, 80][seed as usize % 4]);
            let found = Replay::of(&story, || random.u8(..100) < percent).falsehoods(&story);
            faults.extend(found.into_iter().map(|it| format!("{}, seed {seed}: {it}", story.name)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
