//! Keeps a report's entries few and small. Entries are joined and never left out, so counts stay exact.

use std::{cmp::Reverse, time::Duration};

use model::text::words_without_digits;
use serde::Serialize;

use crate::{
    report::{Boot, Facts, RETENTION, ReportStatus, Restarts, SEVERAL, Spared},
    time::UnixTime,
};

const HOUR: Duration = Duration::from_secs(3600);
/// The rest of a report's 64 KiB is for its metadata.
const MAX_STATUS_BYTES: usize = 60 * 1024;
const MAX_BOOTS: usize = 8;
const MAX_HOLDS: usize = 16;
/// This many of the newest entries keep their pod and their words for as long as possible.
const KEPT_APART: usize = 32;

/// An entry spans an hour at most, so that `history --since` can tell last night from last week.
pub(crate) fn add_restarts(entries: &mut Vec<Restarts>, new: Restarts) {
    let is_equal = |it: &&mut Restarts| {
        it.pod == new.pod
            && is_like(it, &new, HOUR)
            && words_without_digits(&it.message).eq(words_without_digits(&new.message))
    };
    match entries.iter_mut().find(is_equal) {
        Some(entry) => join(entry, new),
        None => entries.push(new),
    }
}

fn is_like(a: &Restarts, b: &Restarts, span: Duration) -> bool {
    (&a.container, a.cause, a.exit_code, &a.facts) == (&b.container, b.cause, b.exit_code, &b.facts)
        && a.at.max(b.at).saturating_sub(a.first_at.min(b.first_at)) <= span
}

/// The result has the newer one's words, and of the rest only what is true of both.
fn join(entry: &mut Restarts, mut other: Restarts) {
    if other.at >= entry.at {
        std::mem::swap(entry, &mut other);
    }
    entry.count = entry.count.saturating_add(other.count);
    entry.first_at = entry.first_at.min(other.first_at);
    entry.together = entry.together.max(other.together);
    entry.pod.take_if(|pod| other.pod.as_ref() != Some(pod));
    if entry.container != other.container {
        entry.container = SEVERAL.into();
    }
    entry.exit_code.take_if(|code| other.exit_code != Some(*code));
    if entry.facts != other.facts {
        entry.facts = Facts::default();
    }
}

/// Slow and stuck boots are kept before quick ones, and then newer before older.
pub(crate) fn add_boot(boots: &mut Vec<Boot>, new: Boot) {
    if would_keep(boots, &new) {
        boots.push(new);
        boots.sort_by_key(|boot| Reverse((boot.is_notable(), boot.at)));
        boots.truncate(MAX_BOOTS);
        boots.sort_by_key(|boot| Reverse(boot.at));
    }
}

/// False if it is among them already, or is too old to find a place.
pub(crate) fn would_keep(boots: &[Boot], new: &Boot) -> bool {
    let ahead =
        boots.iter().filter(|boot| (boot.is_notable(), boot.at) >= (new.is_notable(), new.at));
    !boots.contains(new) && ahead.count() < MAX_BOOTS
}

/// The count is that of the whole hold so far, so to write it twice does no harm.
pub(crate) fn set_spared(all: &mut Vec<Spared>, new: Spared) {
    all.retain(|it| (&it.container, it.first_at) != (&new.container, new.first_at));
    all.push(new);
    all.sort_by_key(|it| Reverse(it.at));
    all.truncate(MAX_HOLDS);
}

/// Drops what has run out, and joins entries until the rest fits.
pub(crate) fn tidy(status: &mut ReportStatus, now: UnixTime) {
    status.restarts.retain(|entry| now < entry.at + RETENTION);
    status.spared.retain(|entry| now < entry.at + RETENTION);
    status.boots.retain(|boot| now < boot.at + RETENTION);
    status.restarts.sort_by_key(|entry| Reverse(entry.at));
    for span in [HOUR / 6, HOUR, 6 * HOUR, 24 * HOUR] {
        join_oldest(status, KEPT_APART, |a, b| is_like(a, b, span));
    }
    for kept_apart in [KEPT_APART, 0] {
        join_oldest(status, kept_apart, |a, b| is_like(a, b, Duration::MAX));
    }
    join_oldest(status, 0, |a, b| (&a.container, a.cause) == (&b.container, b.cause));
    // A shared report can have hundreds of containers, since `kubectl run` names each after its pod.
    join_oldest(status, 0, |a, b| a.cause == b.cause);
    status.restart_count = status.restarts.iter().map(|it| it.count).fold(0, u64::saturating_add);
}

fn join_oldest(
    status: &mut ReportStatus,
    kept_apart: usize,
    may_join: impl Fn(&Restarts, &Restarts) -> bool,
) {
    let (mut excess, mut joined) = (excess(status), Vec::<Restarts>::new());
    for entry in status.restarts.drain(kept_apart.min(status.restarts.len())..).rev() {
        match joined.iter_mut().rev().take_while(|_| excess > 0).find(|it| may_join(it, &entry)) {
            Some(older) => {
                excess = excess.saturating_sub(size_of(older));
                join(older, entry);
            }
            None => joined.push(entry),
        }
    }
    status.restarts.extend(joined.into_iter().rev());
    status.restarts.sort_by_key(|entry| Reverse(entry.at));
}

fn excess(status: &ReportStatus) -> usize {
    size_of(status).saturating_sub(MAX_STATUS_BYTES)
}

/// As the API server writes it. Go's JSON takes six bytes for each of these three characters.
pub(crate) fn size_of(value: &impl Serialize) -> usize {
    let json = serde_json::to_string(value).unwrap_or_default();
    json.len() + 5 * json.matches(['<', '>', '&']).count()
}
