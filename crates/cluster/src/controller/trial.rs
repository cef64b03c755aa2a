//! Moves the back-outs of one workload from state to state. There is no I/O here, and time is passed in.
//!
//! We can't know whose fault a stuck pod is, but we can find out, by letting new pods go without the
//! sidecar. A *back-out* in the workload's report says how that trial stands for one revision.
//!
//! | from | to | when |
//! |---|---|---|
//! | no back-out, `lapsed` | `testing` | A pod has been stuck or refused for some time. |
//! | `testing` | `backed_out` | A pod without the sidecar has become Ready. |
//! | `testing` | `withdrawn` | Such a pod is refused too, or keeps exiting. |
//! | any | `withdrawn` | Such a pod is killed by its own probes, and so may need the latch. |
//! | `withdrawn` | `testing` | A pod is stuck or refused, and the reason for the withdrawal has gone, or the trial had helped before. |
//! | any | `lapsed` | The back-out's time is over, or a pod with the sidecar has become Ready and none is stuck. |
//!
//! If we may only report, `reported` takes the place of `testing`, and can only lapse.

use std::time::Duration;

use super::{reference::Reference, tracked_pod::TrackedPod};
use crate::{
    report::{BackOut, BackOutState, Cause, LONGEST_BACK_OUT, MAX_BACK_OUTS, PodFault},
    time::{self, UnixTime},
};

/// By then the webhook obeys a back-out.
const OBEYED_AFTER: Duration = Duration::from_secs(10);

/// All that bears on one workload's back-outs.
#[derive(Default)]
pub(crate) struct Trial<'a> {
    pub pods: Vec<&'a TrackedPod>,
    pub suspicions: Vec<Suspicion<'a>>,
    /// The pods that went without the sidecar because of us, and that their own probes kill before they
    /// have ever been Ready.
    pub killed: Vec<&'a TrackedPod>,
}

/// A suspicion that has lasted.
pub(crate) struct Suspicion<'a> {
    pub revision: String,
    pub fault: PodFault,
    pub seen_at: UnixTime,
    pub witness: Witness<'a>,
}

/// The object that shows why a back-out should change.
#[derive(Clone, Copy)]
pub(crate) enum Witness<'a> {
    Pod(&'a TrackedPod),
    RefusedOwner(&'a Reference),
}

impl<'a> Trial<'a> {
    /// The back-outs as they should be now. If the first has a witness, it has just come to its state.
    pub(crate) fn next_back_outs(
        &self,
        found: &[BackOut],
        may_back_out: bool,
        now: UnixTime,
    ) -> (Vec<BackOut>, Option<Witness<'a>>) {
        let aged = found.iter().filter_map(|back_out| self.aged(back_out, may_back_out, now));
        let mut back_outs = Vec::from_iter(aged);
        let judged =
            if may_back_out { back_outs.iter().find_map(|it| self.judge(it, now)) } else { None };
        let Some((back_out, witness)) =
            judged.or_else(|| self.begin(&back_outs, may_back_out, now))
        else {
            return (back_outs, None);
        };
        let earlier = back_outs.extract_if(.., |it| it.revision == back_out.revision).next();
        let repeats = earlier
            .map_or(0, |it| it.repeats.saturating_add((it.state == BackOutState::Lapsed).into()));
        if back_outs.len() >= MAX_BACK_OUTS {
            // A back-out that has pods is never pushed out, or two revisions could take turns for ever.
            match back_outs.iter().rposition(|it| self.pods_of(&it.revision).next().is_none()) {
                Some(unused) => drop(back_outs.remove(unused)),
                None => return (back_outs, None),
            }
        }
        back_outs.insert(
            0,
            BackOut { at: time::timestamp(now), repeats, unused_since: None, ..back_out },
        );
        (back_outs, Some(witness))
    }

    /// Lets a back-out lapse. It is then kept for as long as it explains a pod without the sidecar, or a
    /// repeat should still count as one.
    fn aged(&self, back_out: &BackOut, may_back_out: bool, now: UnixTime) -> Option<BackOut> {
        let is_cured = self.suspicions_of(&back_out.revision).next().is_none()
            && self.killed_under(back_out).is_none()
            && self.pods.iter().any(|pod| pod.is_injected && pod.ready_at > Some(back_out.time()));
        let suits_policy = (back_out.state == BackOutState::Reported) != may_back_out;
        if back_out.is_in_force(now) && suits_policy && !is_cured {
            return Some(back_out.clone());
        }
        let unused_since = back_out.unused_since.as_deref().and_then(time::parse).unwrap_or(now);
        let is_kept = self.pods_without_sidecar(&back_out.revision).next().is_some()
            || (!is_cured && now < unused_since + LONGEST_BACK_OUT);
        let unused_since = Some(time::timestamp(unused_since));
        is_kept.then(|| BackOut { state: BackOutState::Lapsed, unused_since, ..back_out.clone() })
    }

    /// What has become of the pods without the sidecar. `None` if that changes nothing.
    fn judge(&self, back_out: &BackOut, now: UnixTime) -> Option<(BackOut, Witness<'a>)> {
        let has_helped = back_out.state == BackOutState::BackedOut;
        let with_state =
            |state| BackOut { state, refused_too: false, has_helped, ..back_out.clone() };
        if let Some(pod) = self.killed_under(back_out) {
            let is_news = back_out.state != BackOutState::Withdrawn || back_out.refused_too;
            return is_news.then(|| (with_state(BackOutState::Withdrawn), Witness::Pod(pod)));
        }
        if back_out.state != BackOutState::Testing {
            return None;
        }
        // If this refusal has once struck such a pod too, it may simply have ended.
        if !back_out.refused_too
            && let Some(pod) = self.ready_without_sidecar(back_out, now)
        {
            return Some((with_state(BackOutState::BackedOut), Witness::Pod(pod)));
        }
        if let Some(pod) =
            self.pods_without_sidecar(&back_out.revision).find(|it| it.keeps_exiting())
        {
            return Some((with_state(BackOutState::Withdrawn), Witness::Pod(pod)));
        }
        let refusal = self
            .suspicions_of(&back_out.revision)
            .find(|it| it.fault.cause == Cause::PodRefused && it.is_after(back_out))?;
        // A refusal may list the containers, so we keep the words that a pod with the sidecar gets.
        let back_out = match back_out.cause {
            Cause::PodRefused => with_state(BackOutState::Withdrawn),
            _ => refusal.back_out(BackOutState::Withdrawn),
        };
        Some((BackOut { refused_too: true, ..back_out }, refusal.witness))
    }

    /// Begins a trial for a suspicion that no back-out has dealt with.
    fn begin(
        &self,
        back_outs: &[BackOut],
        may_back_out: bool,
        now: UnixTime,
    ) -> Option<(BackOut, Witness<'a>)> {
        let state = if may_back_out { BackOutState::Testing } else { BackOutState::Reported };
        self.suspicions.iter().find_map(|suspicion| {
            let back_out = back_outs.iter().find(|it| it.revision == suspicion.revision);
            let refused_too =
                back_out.is_some_and(|it| it.refused_too && suspicion.is_same_refusal(it));
            let is_news = back_out.is_none_or(|back_out| match back_out.state {
                BackOutState::Lapsed => suspicion.is_after(back_out),
                BackOutState::Withdrawn if back_out.refused_too => {
                    !refused_too && suspicion.is_after(back_out)
                }
                BackOutState::Withdrawn => {
                    self.killed_under(back_out).is_none()
                        && (back_out.has_helped
                            || self.ready_without_sidecar(back_out, now).is_some())
                }
                BackOutState::Testing | BackOutState::BackedOut | BackOutState::Reported => false,
            });
            is_news
                .then(|| (BackOut { refused_too, ..suspicion.back_out(state) }, suspicion.witness))
        })
    }

    /// A pod that has first become Ready since the back-out came to its state.
    fn ready_without_sidecar(&self, back_out: &BackOut, now: UnixTime) -> Option<&'a TrackedPod> {
        let mut pods = self.pods_without_sidecar(&back_out.revision);
        pods.find(|pod| pod.ready_at.is_some_and(|at| (back_out.time()..=now).contains(&at)))
    }

    fn pods_without_sidecar(&self, revision: &str) -> impl Iterator<Item = &'a TrackedPod> {
        self.pods_of(revision).filter(|pod| !pod.is_injected)
    }

    fn pods_of(&self, revision: &str) -> impl Iterator<Item = &'a TrackedPod> {
        let pods = self.pods.iter().copied();
        pods.filter(move |pod| !pod.has_ended && pod.revision.as_deref() == Some(revision))
    }

    /// A pod that we can't replace counts only against the back-out under which it was made. Otherwise it would
    /// keep every later trial from beginning.
    fn killed_under(&self, back_out: &BackOut) -> Option<&'a TrackedPod> {
        self.killed.iter().copied().find(|pod| {
            pod.revision.as_ref() == Some(&back_out.revision)
                && (pod.has_nothing_to_lose() || pod.created_at >= back_out.time())
        })
    }

    fn suspicions_of(&self, revision: &str) -> impl Iterator<Item = &Suspicion<'a>> {
        self.suspicions.iter().filter(move |it| it.revision == revision)
    }
}

impl Suspicion<'_> {
    /// [`Trial::next_back_outs`] gives it its time and its count.
    fn back_out(&self, state: BackOutState) -> BackOut {
        BackOut {
            revision: self.revision.clone(),
            state,
            cause: self.fault.cause,
            message: self.fault.message.clone(),
            at: String::new(),
            repeats: 0,
            refused_too: false,
            has_helped: false,
            unused_since: None,
        }
    }

    /// It is about a pod that the webhook saw after the back-out had come to its state, or had lapsed.
    fn is_after(&self, back_out: &BackOut) -> bool {
        let lapsed_at = back_out.unused_since.as_deref().and_then(time::parse);
        self.seen_at >= lapsed_at.unwrap_or(back_out.time() + OBEYED_AFTER)
    }

    /// The name of the pod, any figures and what we have redacted differ from one refusal to the next, so those are left out.
    fn is_same_refusal(&self, back_out: &BackOut) -> bool {
        let Witness::RefusedOwner(owner) = self.witness else { return false };
        let is_steady = |word: &&str| {
            !word.contains(&owner.name) && !word.contains(|c: char| c.is_ascii_digit() || c == '[')
        };
        let [old, new] = [&back_out.message, &self.fault.message].map(|it| it.split(' '));
        old.filter(is_steady).eq(new.filter(is_steady))
    }
}
