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
/// A crash loop has fewer restarts in its first hour.
const MAX_TIMES: usize = 24;
const MAX_BOOTS: usize = 8;
const MAX_HOLDS: usize = 16;
/// This many of the newest entries keep their pod and their words for as long as possible.
const KEPT_APART: usize = 32;

/// An entry spans an hour at most, so that it has room for the time of each.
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
        && a.image == b.image
        && a.at.max(b.at).saturating_sub(a.first_at.min(b.first_at)) <= span
}

/// The result has the newer one's words, and of the rest only what is true of both.
fn join(entry: &mut Restarts, mut other: Restarts) {
    if other.at >= entry.at {
        std::mem::swap(entry, &mut other);
    }
    entry.times = Vec::from_iter(times_of(entry).chain(times_of(&other)));
    entry.times.sort_by_key(|time| Reverse(*time));
    entry.times.truncate(MAX_TIMES);
    entry.count = entry.count.saturating_add(other.count);
    entry.first_at = entry.first_at.min(other.first_at);
    entry.together = entry.together.max(other.together);
    entry.pod.take_if(|pod| other.pod.as_ref() != Some(pod));
    entry.node.take_if(|node| other.node.as_ref() != Some(node));
    entry.image.take_if(|image| other.image.as_ref() != Some(image));
    if entry.container != other.container {
        entry.container = SEVERAL.into();
    }
    entry.exit_code.take_if(|code| other.exit_code != Some(*code));
    if entry.facts != other.facts {
        entry.facts = Facts::default();
    }
}

/// Those that have no time of their own are given the entry's last.
fn times_of(entry: &Restarts) -> impl Iterator<Item = u64> {
    let times = entry.times.iter().copied().chain(std::iter::repeat(entry.at.as_secs()));
    times.take(entry.count.min(MAX_TIMES as u64) as usize)
}

/// Slow boots are kept before quick ones, and then newer before older.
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
    for entries in [&mut status.restarts, &mut status.ended] {
        entries.retain(|entry| now < entry.at + RETENTION);
        entries.sort_by_key(|entry| Reverse(entry.at));
    }
    status.spared.retain(|entry| now < entry.at + RETENTION);
    status.boots.retain(|boot| now < boot.at + RETENTION);
    let mut shrink = |kept_apart, may_join: &dyn Fn(&Restarts, &Restarts) -> bool| {
        let mut excess = size_of(status).saturating_sub(MAX_STATUS_BYTES);
        for entries in [&mut status.ended, &mut status.restarts] {
            join_oldest(entries, &mut excess, kept_apart, may_join);
        }
    };
    for span in [HOUR / 6, HOUR, 6 * HOUR, 24 * HOUR] {
        shrink(KEPT_APART, &|a, b| is_like(a, b, span));
    }
    for kept_apart in [KEPT_APART, 0] {
        shrink(kept_apart, &|a, b| is_like(a, b, Duration::MAX));
    }
    shrink(0, &|a, b| (&a.container, a.cause) == (&b.container, b.cause));
    // A shared report can have hundreds of containers, since `kubectl run` names each after its pod.
    shrink(0, &|a, b| a.cause == b.cause);
    status.restart_count = status.restarts.iter().map(|it| it.count).fold(0, u64::saturating_add);
}

/// Goes on until it has saved `excess` bytes, and takes what it saves off that.
fn join_oldest(
    entries: &mut Vec<Restarts>,
    excess: &mut usize,
    kept_apart: usize,
    may_join: impl Fn(&Restarts, &Restarts) -> bool,
) {
    let mut joined = Vec::<Restarts>::new();
    for entry in entries.drain(kept_apart.min(entries.len())..).rev() {
        match joined.iter_mut().rev().take_while(|_| *excess > 0).find(|it| may_join(it, &entry)) {
            Some(older) => {
                let before = size_of(older) + size_of(&entry);
                join(older, entry);
                *excess = (*excess + size_of(older)).saturating_sub(before);
            }
            None => joined.push(entry),
        }
    }
    entries.extend(joined.into_iter().rev());
    entries.sort_by_key(|entry| Reverse(entry.at));
}

/// As the API server writes it. Go's JSON takes six bytes for each of these three characters.
pub(crate) fn size_of(value: &impl Serialize) -> usize {
    let json = serde_json::to_string(value).unwrap_or_default();
    json.len() + 5 * json.matches(['<', '>', '&']).count()
}
