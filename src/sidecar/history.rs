//! What has happened to one container: bounded, and saved with its gate.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};

use super::verdict::Verdict;
use crate::{
    api::{
        cause::Cause,
        control::StandbySettings,
        duration::rough,
        probe::Probe,
        report::{Detail, Status},
        status,
    },
    gate::{Gate, Generation, MonotonicMs},
    state::timestamp,
};

const MAX_CHANGES: usize = 32;
const MAX_PAST_BOOTS: usize = 8;
/// How far back a repeated entry is looked for. If two probes each flap between two answers, the
/// same entry comes back after three others.
const REPEAT_DEPTH: usize = 4;
/// The kubelet restarts a container within its grace period and its back-off, which is five minutes
/// at most. A later restart has nothing to do with an outage.
const OUTAGE_AFTERMATH: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Only release 0.1.0 wrote this. It is now part of the gate's generation.
    #[serde(skip_serializing)]
    pub has_exec_readiness: bool,
    pub progress: Option<String>,
    /// The app runs for a moment before its hook does, which begins the generation.
    pub container_started_at: Option<MonotonicMs>,
    /// What a resident of this container was told when it joined. The next one may begin while the
    /// sidecar is down, and then takes this over.
    pub standby: Option<StandbySettings>,
    last_failure: Option<SavedFailure>,
    /// When the sidecar came back, if it has answered no startup or liveness probe since. The
    /// kubelet sends none to a container that it has decided to restart.
    outage_ended_at: Option<MonotonicMs>,
    trouble: Option<Trouble>,
    past_boots: VecDeque<SavedBoot>,
    timeline: VecDeque<SavedChange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedFailure {
    probe: Probe,
    cause: Cause,
    message: String,
    at: MonotonicMs,
    recovered: bool,
}

/// What has happened since the liveness checks last passed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Trouble {
    since: MonotonicMs,
    last_hold: Option<Cause>,
    /// The probes that have failed in a row, as the kubelet counts them.
    failures: u32,
}

/// How a generation ended.
pub struct Ending {
    /// What was failing then, if anything was.
    pub why: Option<String>,
    pub cause: Option<Cause>,
    /// The whole generation in one sentence.
    pub story: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedBoot {
    generation: u64,
    started_at: MonotonicMs,
    latched_at: Option<MonotonicMs>,
    last_failure: Option<SavedFailure>,
    #[serde(default)]
    sidecar_was_down: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedChange {
    message: String,
    at: MonotonicMs,
    first_at: MonotonicMs,
    count: u64,
}

/// The words that hold no digit. Texts that differ only in a counter, a time or an ID say the
/// same thing.
pub fn words_without_digits(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', '"', ',']).filter(|word| !word.contains(|c: char| c.is_ascii_digit()))
}

impl History {
    pub fn note(&mut self, message: String, at: MonotonicMs) {
        self.timeline.push_back(SavedChange { message, at, first_at: at, count: 1 });
        if self.timeline.len() > MAX_CHANGES {
            self.timeline.pop_front();
        }
    }

    /// Moves a recent entry that says the same to the end, instead of adding another.
    pub fn note_or_count(&mut self, message: String, since: MonotonicMs, at: MonotonicMs) {
        let recent = self.timeline.iter().enumerate().rev().take(REPEAT_DEPTH);
        let mut this_boot = recent.take_while(|(_, change)| change.at >= since);
        let same = this_boot.find(|(_, change)| {
            words_without_digits(&change.message).eq(words_without_digits(&message))
        });
        match same.map(|(index, _)| index).and_then(|index| self.timeline.remove(index)) {
            Some(same) => {
                let count = same.count.saturating_add(1);
                self.timeline.push_back(SavedChange { message, at, count, ..same });
            }
            None => self.note(message, at),
        }
    }

    pub fn note_outage(&mut self, ended_at: MonotonicMs) {
        self.outage_ended_at = Some(ended_at);
    }

    /// Takes in why liveness failed for a `readylatch probe` that answered without us, since that
    /// may be why the app was restarted.
    pub fn merge(&mut self, copy: Self, probe: Probe) {
        let failure = copy.last_failure.filter(|failure| failure.probe == Probe::Liveness);
        if probe == Probe::Liveness && failure.is_some() {
            (self.last_failure, self.trouble) = (failure, copy.trouble);
        }
    }

    pub fn track_failure(&mut self, verdict: &Verdict, at: MonotonicMs) {
        if verdict.probe != Probe::Readiness {
            self.outage_ended_at = None;
        }
        if verdict.probe == Probe::Liveness {
            self.track_trouble(verdict, at);
        }
        let standing = self.last_failure.as_mut().filter(|failure| !failure.recovered);
        match (verdict.status, verdict.cause(), standing) {
            // Readiness goes on being probed while the kubelet kills the container, and its
            // "connection refused" must not bury the reason for the kill.
            (Status::Fail, _, Some(fatal))
                if verdict.probe == Probe::Readiness && fatal.probe != Probe::Readiness => {}
            (Status::Fail, Some(Cause::Starting | Cause::Draining | Cause::LivenessFailing), _) => {
            }
            (Status::Fail, Some(cause), _) => {
                let message = verdict.message(Detail::Full);
                self.last_failure = Some(SavedFailure {
                    probe: verdict.probe,
                    cause,
                    message,
                    at,
                    recovered: false,
                });
            }
            (Status::Pass, _, Some(failure))
                if failure.probe == verdict.probe || failure.probe == Probe::Startup =>
            {
                failure.recovered = true;
            }
            // To the kubelet this is a pass, so it begins its count of failures again.
            (Status::Warn, Some(cause), Some(failure))
                if failure.probe == verdict.probe && Cause::SPARED.contains(&cause) =>
            {
                failure.recovered = true;
            }
            _ => {}
        }
    }

    fn track_trouble(&mut self, verdict: &Verdict, at: MonotonicMs) {
        let earlier = self.trouble.unwrap_or(Trouble { since: at, last_hold: None, failures: 0 });
        self.trouble = match (verdict.status, verdict.cause()) {
            (Status::Pass, _) => None,
            (Status::Fail, _) => {
                Some(Trouble { failures: earlier.failures.saturating_add(1), ..earlier })
            }
            (Status::Warn, last_hold @ Some(cause)) if Cause::SPARED.contains(&cause) => {
                Some(Trouble { last_hold, failures: 0, ..earlier })
            }
            (Status::Warn, _) => self.trouble.map(|trouble| Trouble { failures: 0, ..trouble }),
        };
    }

    /// How many liveness probes have failed in a row, and what the last of them was told.
    pub fn liveness_failures(&self) -> Option<(u32, &str)> {
        let failure = self.last_failure.as_ref().filter(|it| it.probe == Probe::Liveness)?;
        Some((self.trouble?.failures, &failure.message))
    }

    /// Files a generation among the past boots. The result is `None` if no app ran in it.
    pub fn close_boot(&mut self, ended: &Generation, now: MonotonicMs) -> Option<Ending> {
        let mut boot = self.current_boot(ended);
        let standing = boot.last_failure.clone().filter(|failure| !failure.recovered);
        let is_explained =
            standing.as_ref().is_some_and(|failure| failure.probe == Probe::Liveness);
        let outage = self.outage_ended_at.take().filter(|at| now.since(*at) < OUTAGE_AFTERMATH);
        // Generation 0 is the time before the first hook, and its end is no restart.
        let (why, cause) = if outage.is_some() && !is_explained && ended.number > 0 {
            // What readiness found since is the kubelet's kill, and no fault of the app's.
            boot.last_failure.take_if(|failure| Some(failure.at) >= outage);
            boot.sidecar_was_down = true;
            (Some("the sidecar was down".into()), None)
        } else {
            standing
                .map(|it| (format!("{} was failing: {}", it.probe, it.message), it.cause))
                .unzip()
        };
        let trouble = self.trouble.take().filter(|_| is_explained);
        let story = story(ended, trouble, why.as_deref(), now);
        (self.last_failure, self.progress, self.container_started_at) = (None, None, None);
        // Before the first hook there was usually no app at all.
        if boot.generation == 0 && boot.latched_at.is_none() && boot.last_failure.is_none() {
            return None;
        }
        self.past_boots.push_back(boot);
        if self.past_boots.len() > MAX_PAST_BOOTS {
            self.past_boots.pop_front();
        }
        Some(Ending { why, cause, story })
    }

    fn current_boot(&self, generation: &Generation) -> SavedBoot {
        let Generation { number, started_at, latched_at, .. } = *generation;
        let last_failure = self.last_failure.clone();
        SavedBoot {
            generation: number,
            started_at,
            latched_at,
            last_failure,
            sidecar_was_down: false,
        }
    }

    pub fn boots(&self, gate: &Gate, now: MonotonicMs) -> Vec<status::Boot> {
        let boots = self.past_boots.iter().cloned().chain([self.current_boot(gate.generation())]);
        let failure = |SavedFailure { probe, cause, message, at, recovered }| {
            let ago_ms = now.ms_since(at);
            status::Failure { probe, cause, message, ago_ms, at: Some(timestamp(at)), recovered }
        };
        let shown = boots.map(|boot| status::Boot {
            generation: boot.generation,
            started_ago_ms: now.ms_since(boot.started_at),
            started_at: Some(timestamp(boot.started_at)),
            ready_at: boot.latched_at.map(timestamp),
            ready_after_ms: boot.latched_at.map(|at| at.ms_since(boot.started_at)),
            sidecar_was_down: boot.sidecar_was_down,
            last_failure: boot.last_failure.map(failure),
        });
        shown.collect()
    }

    pub fn timeline(&self, now: MonotonicMs) -> Vec<status::Change> {
        let shown = self.timeline.iter().map(|change| status::Change {
            message: change.message.clone(),
            ago_ms: now.ms_since(change.at),
            at: Some(timestamp(change.at)),
            count: change.count,
            first_ago_ms: now.ms_since(change.first_at),
            first_at: Some(timestamp(change.first_at)),
        });
        shown.collect()
    }
}

/// The log outlives the pod, so this has to be understood without `status`.
fn story(
    ended: &Generation,
    trouble: Option<Trouble>,
    why: Option<&str>,
    now: MonotonicMs,
) -> String {
    let Generation { number, started_at, latched_at, .. } = *ended;
    let mut parts = vec![format!("generation {number} began at {}", timestamp(started_at))];
    parts.push(latched_at.map_or("never latched".into(), |at| {
        format!("latched after {}", rough(at.since(started_at)))
    }));
    if let Some(Trouble { since, last_hold, failures }) = trouble {
        parts.push(format!("failed its liveness checks from {}", timestamp(since)));
        parts.extend(last_hold.map(|hold| format!("was held as {hold}")));
        parts.push(format!("failed {failures} probes in a row"));
    }
    let (lasted, why) = (rough(now.since(started_at)), why.unwrap_or("no probe was failing"));
    format!("{}, and was replaced after {lasted}; {why}", parts.join(", "))
}
