//! The hold on peers, for one container of one workload. There is no I/O here, and time is passed in.
//!
//! Sidecars report each failure of liveness, so a replica is failing for as long as its calls keep coming.
//! Once half of the replicas fail, one of them, the *canary*, is left to the kubelet and the others are
//! held. If the canary comes back, by passing its liveness check, and stays well while they still fail, restarts help, and they are
//! *released*. Otherwise it is restarted again and again, and each time is another try.
//!
//! Nothing here has to last. A new controller hears from every failing replica within one period, and
//! those that are held tell it which one is the canary.

use std::{collections::HashMap, time::Duration};

use inject::Timing;
use model::peers::{self, Outcome, Verdict};

use crate::time::UnixTime;

/// Added to each wait, since a call takes time to arrive and the kubelet may send a probe late.
const SLACK: Duration = Duration::from_secs(1);

/// One pod's container, as the API server has it.
#[derive(Clone, Copy)]
pub(crate) struct Replica<'a> {
    pub uid: &'a str,
    pub name: &'a str,
    /// Its `restartCount`.
    pub run: u64,
    /// `None` unless it is running.
    pub started_at: Option<UnixTime>,
    /// `None` unless it is Ready.
    pub ready_at: Option<UnixTime>,
    /// The pod has been Ready at some time.
    pub has_served: bool,
}

/// The timing of a container's probes, which tells how soon a failing replica would call us.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProbeTiming {
    pub liveness: Timing,
    pub grace: Duration,
    /// From a start until the sidecar would call about a failure, if the app were Ready at once.
    pub first_call: Duration,
    /// For this long after its boot, the sidecar does not call either.
    pub startup_period: Duration,
}

impl ProbeTiming {
    /// The longest time between two calls of a replica that goes on failing.
    fn interval(&self) -> Duration {
        let Timing { period, timeout, .. } = self.liveness;
        Duration::from_secs(period + timeout) + SLACK
    }

    /// How many probes have come from the first time to the last. We go by the time and not by the
    /// calls, since one may be lost, and anybody's request for `/livez` causes one too.
    fn probes(&self, [first, last]: [UnixTime; 2]) -> u64 {
        (last.saturating_sub(first).as_secs_f64() / self.liveness.period as f64).round() as u64 + 1
    }

    /// After this much silence, a replica that is still in its run has not been killed.
    fn aftermath(&self) -> Duration {
        Timing { delay: 0, ..self.liveness }.longest_budget() + self.grace + self.interval()
    }
}

#[derive(Default)]
pub(crate) struct Group {
    /// By UID, the replicas that have failed lately.
    members: HashMap<String, Member>,
    /// `None` while nothing is held.
    canary: Option<Canary>,
    /// When a replica was first held, and how many have since got well with no restart.
    spared: Option<(UnixTime, u64)>,
    /// We have last told that a hold has begun, and not that it has ended.
    is_announced: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum HoldNews {
    Began { canary: String },
    Ended,
}

/// Failures in a row of one run.
struct Member {
    name: String,
    run: u64,
    timing: ProbeTiming,
    /// The first call and the last.
    failed: [UnixTime; 2],
    calls: u64,
    /// The time of the first call after the last one that was expected and did not come.
    unbroken_since: UnixTime,
    /// The first and the last of the calls in a row that were not held, which are those that the kubelet counts.
    unheld: Option<[UnixTime; 2]>,
    was_held: bool,
    /// The canary whose successful restart has ended this replica's hold.
    released_by: Option<peers::Canary>,
}

#[derive(Default)]
struct Canary {
    uid: String,
    name: String,
    has_failed_again: bool,
    /// When it last said that it is in its boot, and does not pass its liveness check yet.
    booting_at: Option<UnixTime>,
    /// The first and the last of the calls in a row that said that it does.
    alive: Option<[UnixTime; 2]>,
    /// We have taken over the hold, and before this time we may not have heard from every failing replica.
    settled_at: UnixTime,
}

impl Canary {
    fn new(replica: &Replica) -> Self {
        Self { uid: replica.uid.into(), name: replica.name.into(), ..Self::default() }
    }
}

impl Member {
    fn new(name: &str, run: u64, timing: ProbeTiming, now: UnixTime) -> Self {
        Self {
            name: name.into(),
            run,
            timing,
            failed: [now; 2],
            calls: 1,
            unbroken_since: now,
            unheld: None,
            was_held: false,
            released_by: None,
        }
    }

    fn is_silent(&self, intervals: u32, now: UnixTime) -> bool {
        now > self.failed[1] + intervals * self.timing.interval()
    }

    /// After a pause in an outage, the canary is well until its next probe. This is true only once that
    /// probe would have come.
    fn keeps_failing(&self, now: UnixTime) -> bool {
        !self.is_silent(1, now) && self.failed[1] >= self.unbroken_since + self.timing.interval()
    }

    fn unheld_probes(&self) -> u64 {
        self.unheld.map_or(0, |span| self.timing.probes(span))
    }

    /// The kubelet has had enough failures to restart it.
    fn is_doomed(&self) -> bool {
        self.unheld_probes() >= self.timing.liveness.threshold
    }
}

impl Group {
    /// Liveness has failed in `caller`. `replicas` are the workload's pods that have not ended.
    pub(crate) fn report(
        &mut self,
        caller: Replica,
        timing: ProbeTiming,
        replicas: &[Replica],
        now: UnixTime,
    ) -> Verdict {
        self.end_if_silent(now);
        self.note_failure(caller, timing, now);
        if self.outcome(replicas, now) == Some(Outcome::Cured) {
            self.release();
        }
        let failing = Vec::from_iter(replicas.iter().filter(|it| self.is_failing(it, now)));
        // Pods that have never served can't fail liveness, and an autoscaler may add many in an outage.
        let total =
            replicas.iter().filter(|it| it.has_served || self.members.contains_key(it.uid)).count();
        let is_settled = self.canary.as_ref().is_none_or(|it| now >= it.settled_at);
        if is_settled && (failing.len() < 2 || 2 * failing.len() < total) {
            self.canary = None;
        } else if self.outcome(replicas, now).is_none() {
            self.canary = self.choose_canary(&failing, caller, now);
        }
        let canary = self.canary.as_ref().zip(self.outcome(replicas, now));
        let mut verdict = Verdict {
            is_held: canary.is_some_and(|(canary, _)| canary.uid != caller.uid),
            failing: failing.len(),
            replicas: total,
            canary: canary.map(|(canary, outcome)| {
                let run = self.members.get(&canary.uid).map_or(0, |it| it.run);
                peers::Canary { pod: canary.name.clone(), outcome, run }
            }),
        };
        let released =
            self.members.values().filter(|it| it.released_by.is_some() && !it.is_silent(1, now));
        verdict.failing += released.count();
        if let Some(member) = self.members.get_mut(caller.uid) {
            if member.released_by.is_some() {
                (verdict.is_held, verdict.canary) = (false, member.released_by.clone());
            }
            member.was_held |= verdict.is_held;
            member.unheld =
                (!verdict.is_held).then(|| [member.unheld.map_or(now, |[first, _]| first), now]);
        }
        if verdict.is_held {
            self.spared.get_or_insert((now, 0));
        }
        verdict
    }

    /// `caller` says that it is being held for `canary`, which last failed in that `run`. If we don't know
    /// the caller, an earlier controller has told it so, and we go on from there.
    pub(crate) fn resume(
        &mut self,
        caller: Replica,
        canary: &Replica,
        run: u64,
        timing: ProbeTiming,
        now: UnixTime,
    ) {
        self.end_if_silent(now);
        let is_known = self.members.get(caller.uid).is_some_and(|it| !it.is_silent(2, now));
        if self.canary.is_some() || is_known {
            return;
        }
        let member = self.members.entry(canary.uid.into());
        member.or_insert_with(|| Member::new(canary.name, run, timing, now));
        self.canary =
            Some(Canary { settled_at: now + 2 * timing.interval(), ..Canary::new(canary) });
    }

    /// `caller` is still in its boot, although its pod may be Ready.
    pub(crate) fn report_boot(&mut self, caller: Replica, is_alive: bool, now: UnixTime) {
        let Some(canary) = self.canary.as_mut().filter(|it| it.uid == caller.uid) else { return };
        if is_alive {
            let of_this_run = canary.alive.filter(|[first, _]| Some(*first) >= caller.started_at);
            canary.alive = Some([of_this_run.map_or(now, |[first, _]| first), now]);
        } else {
            (canary.alive, canary.booting_at) = (None, Some(now));
        }
    }

    /// One call may be lost without ending anything.
    fn end_if_silent(&mut self, now: UnixTime) {
        if self.members.values().all(|member| member.is_silent(2, now)) {
            self.canary = None;
        }
    }

    fn note_failure(&mut self, caller: Replica, timing: ProbeTiming, now: UnixTime) {
        let earlier = self.members.get_mut(caller.uid);
        if let Some(canary) = self.canary.as_mut().filter(|it| it.uid == caller.uid) {
            canary.has_failed_again |= earlier.as_ref().is_some_and(|it| it.run != caller.run);
            canary.alive = None;
        }
        match earlier.filter(|it| it.run == caller.run && !it.is_silent(2, now)) {
            Some(member) => {
                if member.is_silent(1, now) {
                    member.unbroken_since = now;
                }
                (member.failed[1], member.calls) = (now, member.calls + 1);
            }
            None => {
                let member = Member::new(caller.name, caller.run, timing, now);
                self.members.insert(caller.uid.into(), member);
            }
        }
    }

    /// A replica that has been restarted reports no failure while it boots. During a hold it still counts,
    /// since nothing shows that it is well.
    fn is_failing(&self, replica: &Replica, now: UnixTime) -> bool {
        let Some(member) = self.members.get(replica.uid).filter(|it| it.released_by.is_none())
        else {
            return false;
        };
        let is_out = |canary: &Canary| canary.uid == replica.uid || replica.ready_at.is_none();
        !member.is_silent(1, now) || self.canary.as_ref().is_some_and(is_out)
    }

    /// The one that is nearest to its restart, so that the try begins as soon as it can. Among equals it
    /// is the caller, so that another replica's stray failure does not delay it.
    fn choose_canary(
        &self,
        failing: &[&Replica],
        caller: Replica,
        now: UnixTime,
    ) -> Option<Canary> {
        let candidates = failing.iter().filter_map(|replica| {
            let (member, is_caller) = (self.members.get(replica.uid)?, replica.uid == caller.uid);
            let probes = match member.unheld {
                _ if !is_caller => member.unheld_probes(),
                unheld => member.timing.probes([unheld.map_or(now, |[first, _]| first), now]),
            };
            (!member.is_silent(1, now))
                .then_some(((member.is_doomed(), probes, is_caller), replica))
        });
        candidates.max_by_key(|(rank, _)| *rank).map(|(_, replica)| Canary::new(replica))
    }

    /// `None` if there is no canary, or if it can tell us nothing: its pod has gone, or it has stopped
    /// failing with no restart.
    fn outcome(&self, replicas: &[Replica], now: UnixTime) -> Option<Outcome> {
        let canary = self.canary.as_ref()?;
        let (replica, member) =
            (replicas.iter().find(|it| it.uid == canary.uid)?, self.members.get(&canary.uid)?);
        let ProbeTiming { liveness, grace, first_call, startup_period } = member.timing;
        if replica.run == member.run {
            // The kubelet sends no liveness probe to a container that it is stopping. It may have counted
            // failures before we took over.
            let may_be_doomed = member.is_doomed() || member.failed[0] < canary.settled_at;
            let is_stopping = may_be_doomed && !member.is_silent(2, now.saturating_sub(grace));
            let is_on_its_way =
                !member.is_silent(2, now) || is_stopping || replica.started_at.is_none();
            let outcome =
                if canary.has_failed_again { Outcome::FailedAgain } else { Outcome::Restarting };
            return is_on_its_way.then_some(outcome);
        }
        let (interval, Some(started_at)) = (member.timing.interval(), replica.started_at) else {
            return Some(Outcome::NotReady);
        };
        let alive =
            canary.alive.filter(|[first, last]| *first >= started_at && now <= *last + interval);
        // Once it is Ready, the sidecar enforces liveness and calls only if that fails. But some pods are
        // Ready all through their boot, and one that failed before we took over may be stopping in silence.
        let booting_at = canary.booting_at.filter(|at| Some(*at) >= replica.ready_at);
        let booted_at = booting_at.map_or(UnixTime::ZERO, |at| at + interval);
        let ready_at = if booted_at <= now { replica.ready_at } else { None };
        let enforced_at = ready_at.map(|at| {
            (at.max(booted_at).max(started_at + first_call) + startup_period)
                .max(canary.settled_at + grace)
        });
        let Some(back_at) = alive.map(|[first, _]| first).into_iter().chain(enforced_at).min()
        else {
            return Some(Outcome::NotReady);
        };
        let proven_at = back_at + interval.max(Duration::from_secs(2 * liveness.period));
        // If the others fail only now and then, it takes longer to rule out a pause in an outage.
        let is_cured = match self.members.values().any(|other| other.keeps_failing(now)) {
            true => now >= proven_at,
            false => now >= proven_at + 2 * interval,
        };
        Some(if is_cured { Outcome::Cured } else { Outcome::Watched })
    }

    /// Lets the kubelet restart each held replica once. If one fails again after that, it counts as a new failure.
    fn release(&mut self) {
        let Some(canary) = self.canary.take() else { return };
        let run = self.members.remove(&canary.uid).map_or(0, |it| it.run);
        let cured = peers::Canary { pod: canary.name, outcome: Outcome::Cured, run };
        self.members.values_mut().for_each(|member| member.released_by = Some(cured.clone()));
    }

    /// Forgets the replicas that have long been silent. `find` gives one by its name. If any of them has
    /// been spared a restart, this returns since when replicas have been held, and how many were spared.
    pub(crate) fn sweep<'a>(
        &mut self,
        find: impl Fn(&str) -> Option<Replica<'a>>,
        now: UnixTime,
    ) -> Option<(UnixTime, u64)> {
        self.end_if_silent(now);
        let mut spared = 0;
        self.members.retain(|uid, member| {
            let Some(replica) = find(&member.name).filter(|it| it.uid == uid) else { return false };
            let is_out = |canary: &Canary| canary.uid == *uid || replica.ready_at.is_none();
            if now <= member.failed[1] + member.timing.aftermath()
                || self.canary.as_ref().is_some_and(is_out)
            {
                return true;
            }
            // Probes that time out come less often than their period, so a count that went by the time alone would be too high.
            let was_due = member.calls.min(member.timing.probes(member.failed))
                >= member.timing.liveness.threshold;
            spared += u64::from(
                member.was_held
                    && was_due
                    && replica.run == member.run
                    && replica.started_at.is_some(),
            );
            false
        });
        let (since, total) = self.spared.as_mut()?;
        *total += spared;
        (spared > 0).then_some((*since, *total))
    }

    /// What there is to tell, if a hold has begun or ended since the last call.
    pub(crate) fn news(&mut self, now: UnixTime) -> Option<HoldNews> {
        let held = self
            .members
            .values()
            .filter(|it| it.was_held && it.unheld.is_none() && !it.is_silent(2, now));
        let canary = self.canary.as_ref().filter(|_| self.is_announced || held.count() > 0);
        let has_changed =
            std::mem::replace(&mut self.is_announced, canary.is_some()) != canary.is_some();
        has_changed.then(|| {
            canary.map_or(HoldNews::Ended, |it| HoldNews::Began { canary: it.name.clone() })
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.members.is_empty() && !self.is_announced
    }
}
