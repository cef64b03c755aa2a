//! Builds a container's part of `/status`.

use std::time::Duration;

use gate::{LatchOn, Override, Request, Rule, Source, Step, Work};
use model::{
    Cause, ContainerStatus, Detail, HoldStatus, MonotonicMs, OverrideStatus, PerProbe, Phase,
    Probe, ProbeStatus, ProgressStatus, Status,
    duration::{millis, rough},
};
use tokio::time::timeout;

use super::{
    answer::{Answer, Observation, decisive},
    container::ContainerMonitor,
    state::MonitorState,
    wording,
    work::Cutoff,
};
use crate::{
    check::{PATIENCE, progress::SampleError},
    state::timestamp,
};

/// A healthy pod does not call the controller, so it can't learn that the fault has been mended.
const NO_VERDICT_SHOWN_FOR: Duration = Duration::from_secs(3600);

/// A paused app is often stopped in a debugger, and `status` must still answer.
const CHECK_WAIT: Duration = Duration::from_secs(2);

/// What a probe's checks say now, where its last answer did not ask them.
type Fresh = PerProbe<Option<Observation>>;

impl ContainerMonitor {
    pub(crate) async fn status(&self) -> ContainerStatus {
        let [readiness, liveness] =
            [Probe::Readiness, Probe::Liveness].map(|it| self.check_if_overridden(it));
        let (readiness, liveness) = tokio::join!(readiness, liveness);
        self.with_state(|state, now| {
            state.notice_stop(now);
            status(self, state, &PerProbe { startup: None, readiness, liveness }, now)
        })
    }

    /// A pause or a drain answers without asking the app, but whoever is about to end it wants to
    /// know what the app would say. The gate is not told, so looking changes nothing.
    async fn check_if_overridden(&self, probe: Probe) -> Option<Observation> {
        let work = Work::Checks(probe);
        let mut job = self.with_state(|state, now| {
            let is_overridden =
                was_overridden(state, probe) || override_on(state, probe, now).is_some();
            let has_checks = matches!(state.gate.source(probe), Source::Checks(_));
            (is_overridden && has_checks).then(|| self.workers.start(work, state, now))
        })?;
        let found = timeout(CHECK_WAIT, job.result(PATIENCE)).await;
        Some(found.unwrap_or_else(|_| self.workers.cut_short(work, Cutoff::Never, CHECK_WAIT)))
    }

    /// `None` if no resident is expected. A hook that is no command leaves none, and one in a sandbox
    /// may never reach us.
    pub(super) fn is_resident_connected(&self, state: &MonitorState) -> Option<bool> {
        let is_expected = self.config.has_commands() || state.history.standby.is_some();
        is_expected.then(|| self.resident().is_connected())
    }
}

pub(super) fn status(
    monitor: &ContainerMonitor,
    state: &MonitorState,
    fresh: &Fresh,
    now: MonotonicMs,
) -> ContainerStatus {
    let is_down = state.history.stopped_at.is_some();
    let (gate, config) = (&state.gate, &state.config);
    let boots = state.history.boots(gate, config, now);
    let (phase, since) = phase(state, fresh, now);
    let active = |active: &Override| OverrideStatus {
        left_ms: active.until.ms_since(now),
        until: timestamp(active.until),
        reason: active.reason.clone(),
    };
    let is_followed = !gate.is_latched() || config.holds.progress;
    let progress = if is_followed { state.history.progress.clone() } else { None };
    let hold = hold(state, now);
    let probes = Probe::ALL
        .into_iter()
        .filter_map(|probe| probe_status(state, probe, fresh[probe].as_ref(), now));
    ContainerStatus {
        name: config.name.clone(),
        phase,
        phase_for_ms: now.ms_since(since),
        phase_since: Some(timestamp(since)),
        ending: boots.iter().rev().find_map(|boot| boot.ending.clone()),
        waiting_reason: None,
        generation: gate.run().number,
        latched: gate.is_latched(),
        liveness_enforced: hold.is_none(),
        hold,
        peers: state.verdict_of_peers().cloned(),
        latches_on_live: state.config.latch_on == LatchOn::Live,
        pause: gate.pause_at(now).map(active),
        drain: gate.drain_at(now).map(active),
        progress: progress.map(|last_seen| ProgressStatus {
            last_seen,
            unchanged_for_ms: millis(gate.quiet_for(now)),
        }),
        vitals: state.app_files.vitals(now),
        resident_connected: monitor.is_resident_connected(state),
        warnings: if is_down { Vec::new() } else { warnings(monitor, state, now) },
        settings: config.settings(),
        probes_not_redirected: config.probes_not_redirected.clone(),
        probes: probes.collect(),
        boots,
        timeline: state.history.timeline(now),
    }
}

pub(crate) fn hold(state: &MonitorState, now: MonotonicMs) -> Option<HoldStatus> {
    if state.history.stopped_at.is_some() {
        return None;
    }
    let Some((rule, left)) = state.gate.hold_at(now) else {
        let latest = state.recent.latest.liveness.as_ref().map(|latest| &latest.answer);
        let reason = match latest.filter(|answer| answer.cause() == Some(Cause::Observing)) {
            Some(answer) => format!("liveness would fail: {}", answer.message(Detail::Full)),
            None => "liveness is only observed, and is not failing".into(),
        };
        let observing = HoldStatus { name: Cause::Observing, reason, left_ms: None, until: None };
        return state.config.holds.observe.then_some(observing);
    };
    let observation =
        &state.recent.checks[if rule == Rule::Starting { Probe::Startup } else { Probe::Liveness }];
    let reason = wording::reason(state, Probe::Liveness, rule, observation, now)?;
    let (left_ms, until) = (left.map(millis), left.map(|left| timestamp(now.after(left))));
    Some(HoldStatus { name: reason.cause, reason: reason.message(Detail::Full), left_ms, until })
}

pub(super) fn warnings(
    monitor: &ContainerMonitor,
    state: &MonitorState,
    now: MonotonicMs,
) -> Vec<String> {
    let recent = &state.recent;
    let latest = Probe::ALL.into_iter().filter_map(|probe| {
        Some((probe.into_str(), &recent.latest[probe].as_ref()?.answer.observation.checks))
    });
    let no_results =
        latest.chain([("a dependency", &recent.dependencies)]).filter_map(|(what, checks)| {
            let reason = decisive(checks).filter(|it| it.is_inconclusive())?.reason()?;
            Some(format!("{what} gives no result: {}", reason.message(Detail::Full)))
        });
    let no_progress = match &recent.sample_error {
        Some(SampleError::Unreadable(why)) => Some(format!("progress is unknown, because {why}")),
        _ => None,
    };
    let lost = monitor.is_resident_connected(state).filter(|is_connected| !is_connected);
    let lost = lost.and(monitor.saver.as_ref()).map(|saver| {
        let cost = match state.config.has_commands() {
            true => "no command can be run",
            false => "nothing would stand in for a sidecar that is down",
        };
        format!(
            "resident: not connected, so {cost}; in the app's container, run \
             `/readylatch/readylatch resident --state-dir {} --container {}`",
            saver.folder.0.display(),
            state.config.name
        )
    });
    let no_verdict = state.peers.as_ref().and_then(|call| {
        let (ago, failure) = (now.since(call.at), call.failure()?);
        (ago < NO_VERDICT_SHOWN_FOR)
            .then(|| format!("peers: when liveness failed {} ago, {failure}", rough(ago)))
    });
    no_results
        .chain(no_progress)
        .chain(state.unverified_warning())
        .chain(lost)
        .chain(no_verdict)
        .collect()
}

/// What a probe would be told now, unless that needs checks that we have not run.
fn answer_now(
    state: &MonitorState,
    probe: Probe,
    fresh: Option<&Observation>,
    now: MonotonicMs,
) -> Option<Answer> {
    let mut gate = state.gate.clone();
    let (step, observation) = match gate.begin(Request::by_checks(probe), now) {
        Step::Do(ticket) if ticket.work == Work::Checks(probe) => {
            (gate.finish_now(ticket, fresh?.result, now), fresh?.clone())
        }
        step => (step, Observation::default()),
    };
    let Step::Answer(decision) = step else { return None };
    Some(wording::answer(state, probe, decision, observation, now))
}

fn probe_status(
    state: &MonitorState,
    probe: Probe,
    fresh: Option<&Observation>,
    now: MonotonicMs,
) -> Option<ProbeStatus> {
    let latest = state.recent.latest[probe].as_ref();
    // An override decides from the moment it begins and until it ends, whenever the probes come.
    let (mut answer, since) = match override_on(state, probe, now) {
        Some(active) if latest.is_some() || fresh.is_some() => {
            let observation = latest.map(|latest| latest.answer.observation.clone());
            let answer = answer_now(state, probe, fresh, now)?;
            (Answer { observation: observation.unwrap_or_default(), ..answer }, active.since)
        }
        None if was_overridden(state, probe) => {
            (answer_now(state, probe, fresh, now)?, state.observed_since)
        }
        _ => latest.map(|latest| (latest.answer.clone(), latest.since))?,
    };
    let asked_ago_ms = now.ms_since(latest.map_or(now, |latest| latest.asked_at));
    if let Some(fresh) = fresh {
        answer.observation = fresh.clone();
    }
    let report = answer.report(Detail::Full);
    Some(ProbeStatus {
        probe,
        status: report.status,
        cause: report.cause,
        message: report.message,
        hint: report.hint,
        for_ms: now.ms_since(since),
        since: timestamp(since),
        asked_ago_ms,
        checked_ago_ms: if fresh.is_some() { 0 } else { asked_ago_ms },
        checks: report.checks,
    })
}

fn override_on(state: &MonitorState, probe: Probe, now: MonotonicMs) -> Option<&Override> {
    match probe {
        Probe::Startup => None,
        Probe::Readiness => state.gate.drain_at(now),
        Probe::Liveness => state.gate.pause_at(now),
    }
}

/// Whether a pause or a drain gave that probe's last answer.
fn was_overridden(state: &MonitorState, probe: Probe) -> bool {
    let cause = state.recent.latest[probe].as_ref().and_then(|latest| latest.answer.cause());
    matches!(cause, Some(Cause::Paused | Cause::Draining))
}

/// The most pressing thing that is true, and since when.
pub(super) fn phase(state: &MonitorState, fresh: &Fresh, now: MonotonicMs) -> (Phase, MonotonicMs) {
    let (gate, latest) = (&state.gate, &state.recent.latest);
    if let Some(stopped_at) = state.history.stopped_at {
        return (Phase::Down, stopped_at);
    }
    if let Some(pause) = gate.pause_at(now) {
        return (Phase::Paused, pause.since);
    }
    if let Some(failing) =
        latest.liveness.as_ref().filter(|latest| latest.answer.status == Status::Fail)
    {
        return (Phase::Failing, failing.since);
    }
    if let Some(drain) = gate.drain_at(now) {
        return (Phase::Draining, drain.since);
    }
    let run = gate.run();
    let Some(latched_at) = run.latched_at else {
        return (Phase::Starting, run.started_at);
    };
    // A failure from before the latch was set no longer says anything about the app.
    let readiness = latest.readiness.as_ref();
    let is_unready = match &fresh.readiness {
        Some(observation) => observation.has_failed(),
        None if let Source::LivenessFailures(threshold) = gate.source(Probe::Readiness) => {
            run.liveness_failures >= threshold
        }
        // This latch says nothing of readiness.
        None if state.config.latch_on == LatchOn::Live => run.last_passed.readiness == Some(false),
        None => {
            run.last_passed.readiness == Some(false)
                && readiness.is_none_or(|latest| latest.answer.latched)
        }
    };
    let since = readiness.map_or(latched_at, |latest| latest.since.max(latched_at));
    (if is_unready { Phase::Unready } else { Phase::Ready }, since.max(state.observed_since))
}
