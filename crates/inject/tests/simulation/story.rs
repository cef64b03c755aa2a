//! Makes up a pod, the app in it, and what happens around it.

use std::ops::Range;

use fastrand::Rng;
use gate::WorkResult;
use model::config::RawSettings;
use serde_json::{Value, json};

/// Milliseconds since the pod started.
pub(crate) type Time = u64;
/// The clock moves in these steps, so things often happen at the same moment.
pub(crate) const STEP: Time = 500;
pub(crate) const SECOND: Time = 1000;
/// The app has three things that a probe may ask, each named by a port from this one on.
pub(crate) const FIRST_PORT: u64 = 8000;

fn pick<T: Copy>(random: &mut Rng, values: &[T]) -> T {
    values[random.usize(..values.len())]
}

fn time_in(random: &mut Rng, range: Range<Time>) -> Time {
    random.u64(range) / STEP * STEP
}

pub(crate) fn pod(random: &mut Rng) -> Value {
    let mut app = json!({"name": "app"});
    for (own_port, field) in (FIRST_PORT..).zip(["startupProbe", "readinessProbe", "livenessProbe"])
    {
        if random.u8(..4) == 0 {
            continue;
        }
        let port = if random.u8(..4) == 0 { FIRST_PORT + random.u64(..3) } else { own_port };
        let mut probe = match random.u8(..4) {
            0 => json!({"exec": {"command": ["check", port.to_string()]}}),
            _ => json!({"httpGet": {"port": port}}),
        };
        probe["initialDelaySeconds"] = pick(random, &[0, 0, 5, 25]).into();
        probe["periodSeconds"] = pick(random, &[1, 2, 5, 10]).into();
        probe["timeoutSeconds"] = pick(random, &[1, 1, 3, 5]).into();
        probe["failureThreshold"] = match field {
            "startupProbe" => pick(random, &[1, 3, 10, 30]).into(),
            _ => pick(random, &[1, 3, 3, 5]).into(),
        };
        if field == "readinessProbe" {
            probe["successThreshold"] = pick(random, &[1, 1, 2]).into();
        }
        app[field] = probe;
    }
    json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [app]}})
}

pub(crate) fn flags(random: &mut Rng) -> RawSettings {
    let choices: [(&str, &[&str]); 13] = [
        ("style", &["exec", "grpc", "live=exec"]),
        ("probes", &["live", "live,startup", "live,ready", "ready,startup", "ready"]),
        ("enforce-after", &["20s", "2m", "never"]),
        ("startup-deadline", &["1m", "3m", "10m"]),
        ("stall-timeout", &["10s", "1m"]),
        ("depends-on", &["tcp://db:5432"]),
        ("hold-when", &["busy", "peers", "busy,peers"]),
        ("max-hold", &["10s", "1m"]),
        ("observe", &["true", "false", "false"]),
        ("latch-on", &["live"]),
        ("enforce-if-idle", &["20s", "20s", "2m"]),
        ("standby", &["false"]),
        ("exec-probes", &["resident"]),
    ];
    let mut flags = RawSettings::new();
    // Chance alone would hardly ever give the default settings.
    if random.u8(..4) == 0 {
        return flags;
    }
    for (key, values) in choices {
        if random.u8(..4) == 0 {
            flags.insert(key.into(), pick(random, values).into());
        }
    }
    if flags.contains_key("stall-timeout") {
        flags.insert("progress".into(), "http://:9000/progress".into());
        if random.bool() {
            flags.insert("hold-when".into(), pick(random, &["progress", "busy,progress"]).into());
        }
    }
    flags
}

/// A few lives outlast the default `--enforce-after`.
pub(crate) fn length(random: &mut Rng) -> Time {
    SECOND * if random.u8(..50) == 0 { 2400 } else { 300 }
}

/// One run of the app's container.
#[derive(Debug)]
pub(crate) struct App {
    pub started_at: Time,
    pub crashes_at: Option<Time>,
    /// For each port, how it replies from each moment on.
    replies: [Vec<(Time, Reply)>; 3],
    /// It makes progress in a part of its boot, and again in a later recovery.
    pub works: [Range<Time>; 2],
    /// When it times out, it is using its CPU.
    pub spins: bool,
    /// It has a connection to another host, as a migration has.
    pub waits_for_a_host: bool,
    /// Something kills the resident in its container then.
    pub loses_resident_at: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reply {
    pub finding: WorkResult,
    pub takes: Time,
}

const HANGS: Reply = Reply { finding: WorkResult::Failed, takes: Time::MAX };
const FAILS: Reply = Reply { finding: WorkResult::Failed, takes: 0 };
const BREAKS_OFF: Reply = Reply { finding: WorkResult::Inconclusive, takes: 0 };
const PASSES: Reply = Reply { finding: WorkResult::Passed, takes: 0 };
const PASSES_SLOWLY: Reply = Reply { finding: WorkResult::Passed, takes: 2500 };

impl App {
    pub(crate) fn random(random: &mut Rng, started_at: Time, length: Time) -> Self {
        let longest_boot = pick(random, &[SECOND, 30 * SECOND, 30 * SECOND, length]);
        let booted_at = started_at + time_in(random, 0..longest_boot);
        let mut replies = [(); 3].map(|()| {
            // A port may open long before the app is up, or long after.
            let opens_at = match random.u8(..4) {
                0 => started_at + time_in(random, 0..longest_boot),
                _ => booted_at,
            };
            let booting = pick(random, &[FAILS, FAILS, HANGS]);
            let up = pick(random, &[PASSES, PASSES, PASSES, PASSES_SLOWLY]);
            vec![(started_at, booting), (opens_at, up)]
        });
        let mut at = booted_at;
        for _ in 0..random.u8(..6) {
            let longest_wait = pick(random, &[3, 10, 60]) * SECOND;
            at += time_in(random, STEP..longest_wait);
            let reply = pick(random, &[HANGS, FAILS, BREAKS_OFF, PASSES, PASSES, PASSES_SLOWLY]);
            let only = random.usize(..5);
            for (index, changes) in replies.iter_mut().enumerate() {
                if only == index || only >= 3 {
                    changes.push((at, reply));
                }
            }
        }
        replies.iter_mut().for_each(|changes| changes.sort_by_key(|(at, _)| *at));
        let crashes_at = (random.u8(..4) == 0).then(|| started_at + time_in(random, STEP..length));
        let progress_ends_at = booted_at.min(started_at + time_in(random, 0..length));
        let works = [0..progress_ends_at, at..at + time_in(random, 0..60 * SECOND)];
        let loses_resident_at =
            (random.u8(..8) == 0).then(|| started_at + time_in(random, STEP..length / 2));
        let (spins, waits_for_a_host) = (random.bool(), random.u8(..4) == 0);
        Self { started_at, crashes_at, replies, works, spins, waits_for_a_host, loses_resident_at }
    }

    pub(crate) fn has_resident(&self, now: Time) -> bool {
        self.loses_resident_at.is_none_or(|at| now < at)
    }

    pub(crate) fn is_idle(&self, span: &Range<Time>) -> bool {
        !self.waits_for_a_host && self.progress(span.start) == self.progress(span.end)
    }

    /// What a caller with this timeout gets.
    pub(crate) fn ask(&self, port: u64, timeout: Time, now: Time) -> Reply {
        let changes = &self.replies[(port - FIRST_PORT) as usize];
        let (_, reply) = changes.iter().rfind(|(from, _)| *from <= now).unwrap();
        if reply.takes < timeout { *reply } else { Reply { takes: timeout, ..FAILS } }
    }

    pub(crate) fn progress(&self, now: Time) -> u64 {
        self.works.iter().map(|work| now.clamp(work.start, work.end)).sum()
    }

    pub(crate) fn last_change(&self) -> Time {
        self.replies.iter().flatten().map(|(at, _)| *at).max().unwrap()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Disturbances {
    pub pause: Range<Time>,
    /// The sidecar's whole container is down.
    pub outage: Range<Time>,
    /// What the app depends on does not answer.
    pub dependency_outage: Range<Time>,
    /// The controller says to hold. At other times it does not answer.
    pub peers_failing: Range<Time>,
}

impl Disturbances {
    pub(crate) fn random(random: &mut Rng, length: Time) -> Self {
        let mut span = || {
            let latest = pick(random, &[20 * SECOND, length]);
            let from = time_in(random, 0..latest);
            let lasts = if random.u8(..3) == 0 { time_in(random, STEP..60 * SECOND) } else { 0 };
            from..from + lasts
        };
        let (pause, outage, from) = (span(), span(), time_in(random, 0..length / 2));
        let lasts = time_in(random, 0..length / 2);
        // The two overlap in part, so that each hold is seen alone and after the other.
        let peers_failing = lasts..lasts + from;
        Self { pause, outage, dependency_outage: from..from + lasts, peers_failing }
    }
}
