//! Moves the marks of one workload from state to state. There is no I/O here, and time is passed in.
//!
//! We can't know whose fault a stuck pod is, but we can find out, by letting new pods go without the
//! sidecar. A *mark* in the workload's report says how that trial stands for one revision.
//!
//! | from | to | when |
//! |---|---|---|
//! | no mark, `lapsed` | `testing` | A pod has been stuck or refused for some time. |
//! | `testing` | `backed_out` | A pod without the sidecar has become Ready. |
//! | `testing` | `withdrawn` | Such a pod is refused too, or keeps exiting. |
//! | any | `withdrawn` | Such a pod is killed by its own probes, and so may need the latch. |
//! | `withdrawn` | `testing` | A pod is stuck or refused, and the reason for the withdrawal has gone, or the trial had helped before. |
//! | any | `lapsed` | The mark's time is over, or a pod with the sidecar has become Ready and none is stuck. |
//!
//! If we may only report, `reported` takes the place of `testing`, and can only lapse.

use std::time::Duration;

use super::{evidence::TrackedPod, reference::Reference};
use crate::{
    report::{Cause, Fault, LONGEST_BACK_OUT, MAX_MARKS, Mark, MarkState},
    time::{self, UnixTime},
};

/// By then the webhook obeys a mark.
const OBEYED_AFTER: Duration = Duration::from_secs(10);

/// All that bears on one workload's marks.
#[derive(Default)]
pub(crate) struct Case<'a> {
    pub pods: Vec<&'a TrackedPod>,
    pub findings: Vec<Finding<'a>>,
    /// The pods that went without the sidecar because of us, and that their own probes kill before they
    /// have ever been Ready.
    pub killed: Vec<&'a TrackedPod>,
}

/// A suspicion that has lasted.
pub(crate) struct Finding<'a> {
    pub revision: String,
    pub fault: Fault,
    pub seen_at: UnixTime,
    pub witness: Witness<'a>,
}

/// The object that shows why a mark should change.
#[derive(Clone, Copy)]
pub(crate) enum Witness<'a> {
    Pod(&'a TrackedPod),
    RefusedOwner(&'a Reference),
}

impl<'a> Case<'a> {
    /// The marks as they should be now. If the first has a witness, it has just come to its state.
    pub(crate) fn next_marks(
        &self,
        found: &[Mark],
        may_back_out: bool,
        now: UnixTime,
    ) -> (Vec<Mark>, Option<Witness<'a>>) {
        let aged = found.iter().filter_map(|mark| self.aged(mark, may_back_out, now));
        let mut marks = Vec::from_iter(aged);
        let judged = marks.iter().find_map(|mark| self.judge(mark, now).filter(|_| may_back_out));
        let Some((mark, witness)) = judged.or_else(|| self.begin(&marks, may_back_out, now)) else {
            return (marks, None);
        };
        let earlier = marks.extract_if(.., |it| it.revision == mark.revision).next();
        let repeats = earlier
            .map_or(0, |it| it.repeats.saturating_add((it.state == MarkState::Lapsed).into()));
        if marks.len() >= MAX_MARKS {
            // A mark that has pods is never pushed out, or two revisions could take turns for ever.
            match marks.iter().rposition(|it| self.pods_of(&it.revision).next().is_none()) {
                Some(unused) => drop(marks.remove(unused)),
                None => return (marks, None),
            }
        }
        marks.insert(0, Mark { at: time::timestamp(now), repeats, unused_since: None, ..mark });
        (marks, Some(witness))
    }

    /// Lets a mark lapse. It is then kept for as long as it explains a pod without the sidecar, or a
    /// repeat should still count as one.
    fn aged(&self, mark: &Mark, may_back_out: bool, now: UnixTime) -> Option<Mark> {
        let is_cured = self.findings_of(&mark.revision).next().is_none()
            && self.killed_under(mark).is_none()
            && self.pods.iter().any(|pod| pod.is_injected && pod.ready_at > Some(mark.time()));
        let suits_policy = (mark.state == MarkState::Reported) != may_back_out;
        if mark.is_in_force(now) && suits_policy && !is_cured {
            return Some(mark.clone());
        }
        let unused_since = mark.unused_since.as_deref().and_then(time::parse).unwrap_or(now);
        let is_kept = self.pods_without_sidecar(&mark.revision).next().is_some()
            || (!is_cured && now < unused_since + LONGEST_BACK_OUT);
        let unused_since = Some(time::timestamp(unused_since));
        is_kept.then(|| Mark { state: MarkState::Lapsed, unused_since, ..mark.clone() })
    }

    /// What has become of the pods without the sidecar. `None` if that changes nothing.
    fn judge(&self, mark: &Mark, now: UnixTime) -> Option<(Mark, Witness<'a>)> {
        let has_helped = mark.state == MarkState::BackedOut;
        let with_state = |state| Mark { state, refused_too: false, has_helped, ..mark.clone() };
        if let Some(pod) = self.killed_under(mark) {
            let is_news = mark.state != MarkState::Withdrawn || mark.refused_too;
            return is_news.then(|| (with_state(MarkState::Withdrawn), Witness::Pod(pod)));
        }
        if mark.state != MarkState::Testing {
            return None;
        }
        // If this refusal has once struck such a pod too, it may simply have ended.
        if let Some(pod) = self.ready_without_sidecar(mark, now).filter(|_| !mark.refused_too) {
            return Some((with_state(MarkState::BackedOut), Witness::Pod(pod)));
        }
        if let Some(pod) = self.pods_without_sidecar(&mark.revision).find(|it| it.keeps_exiting()) {
            return Some((with_state(MarkState::Withdrawn), Witness::Pod(pod)));
        }
        let refusal = self
            .findings_of(&mark.revision)
            .find(|it| it.fault.cause == Cause::PodRefused && it.is_after(mark))?;
        // A refusal may list the containers, so we keep the words that a pod with the sidecar gets.
        let mark = match mark.cause {
            Cause::PodRefused => with_state(MarkState::Withdrawn),
            _ => refusal.mark(MarkState::Withdrawn),
        };
        Some((Mark { refused_too: true, ..mark }, refusal.witness))
    }

    /// Begins a trial for a finding that no mark has dealt with.
    fn begin(
        &self,
        marks: &[Mark],
        may_back_out: bool,
        now: UnixTime,
    ) -> Option<(Mark, Witness<'a>)> {
        let state = if may_back_out { MarkState::Testing } else { MarkState::Reported };
        self.findings.iter().find_map(|finding| {
            let mark = marks.iter().find(|it| it.revision == finding.revision);
            let refused_too = mark.is_some_and(|it| it.refused_too && finding.is_same_refusal(it));
            let is_news = mark.is_none_or(|mark| match mark.state {
                MarkState::Lapsed => finding.is_after(mark),
                MarkState::Withdrawn if mark.refused_too => !refused_too && finding.is_after(mark),
                MarkState::Withdrawn => {
                    self.killed_under(mark).is_none()
                        && (mark.has_helped || self.ready_without_sidecar(mark, now).is_some())
                }
                MarkState::Testing | MarkState::BackedOut | MarkState::Reported => false,
            });
            is_news.then(|| (Mark { refused_too, ..finding.mark(state) }, finding.witness))
        })
    }

    /// A pod that has first become Ready since the mark came to its state.
    fn ready_without_sidecar(&self, mark: &Mark, now: UnixTime) -> Option<&'a TrackedPod> {
        let mut pods = self.pods_without_sidecar(&mark.revision);
        pods.find(|pod| pod.ready_at.is_some_and(|at| (mark.time()..=now).contains(&at)))
    }

    fn pods_without_sidecar(&self, revision: &str) -> impl Iterator<Item = &'a TrackedPod> {
        self.pods_of(revision).filter(|pod| !pod.is_injected)
    }

    fn pods_of(&self, revision: &str) -> impl Iterator<Item = &'a TrackedPod> {
        let pods = self.pods.iter().copied();
        pods.filter(move |pod| !pod.has_ended && pod.revision.as_deref() == Some(revision))
    }

    /// A pod that we can't replace counts only against the mark under which it was made. Otherwise it would
    /// keep every later trial from beginning.
    fn killed_under(&self, mark: &Mark) -> Option<&'a TrackedPod> {
        self.killed.iter().copied().find(|pod| {
            pod.revision.as_ref() == Some(&mark.revision)
                && (pod.has_nothing_to_lose() || pod.created_at >= mark.time())
        })
    }

    fn findings_of(&self, revision: &str) -> impl Iterator<Item = &Finding<'a>> {
        self.findings.iter().filter(move |it| it.revision == revision)
    }
}

impl Finding<'_> {
    /// [`Case::next_marks`] gives it its time and its count.
    fn mark(&self, state: MarkState) -> Mark {
        Mark {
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

    /// It is about a pod that the webhook saw after the mark had come to its state, or had lapsed.
    fn is_after(&self, mark: &Mark) -> bool {
        let lapsed_at = mark.unused_since.as_deref().and_then(time::parse);
        self.seen_at >= lapsed_at.unwrap_or(mark.time() + OBEYED_AFTER)
    }

    /// The name of the pod, any figures and what we have redacted differ from one refusal to the next, so those are left out.
    fn is_same_refusal(&self, mark: &Mark) -> bool {
        let Witness::RefusedOwner(owner) = self.witness else { return false };
        let is_steady = |word: &&str| {
            !word.contains(&owner.name) && !word.contains(|c: char| c.is_ascii_digit() || c == '[')
        };
        let [old, new] = [&mark.message, &self.fault.message].map(|it| it.split(' '));
        old.filter(is_steady).eq(new.filter(is_steady))
    }
}
