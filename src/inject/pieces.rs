//! Cuts input into runs of whole documents, which can be rewritten side by side.

use std::thread;

use serde::de::IgnoredAny;

/// Less is not worth a thread.
const MIN_PIECE_BYTES: usize = 64 * 1024;

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// kubectl also reads JSON objects that simply follow one another, which is not YAML.
pub fn of_json(source: &str) -> Option<Vec<&str>> {
    let json = source.trim_start_matches('\u{feff}');
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<IgnoredAny>();
    let (mut pieces, mut start) = (Vec::new(), 0);
    while let Some(value) = values.next() {
        value.ok().filter(|_| json.trim_start().starts_with('{'))?;
        let end = source.len() - json.get(values.byte_offset()..)?.trim_start().len();
        pieces.push(source.get(start..end)?);
        start = end;
    }
    Some(pieces).filter(|pieces| !pieces.is_empty())
}

/// Three dashes at the start of a line begin a document, wherever they stand.
pub fn of_yaml(source: &str) -> Vec<&str> {
    // A directive stands before its document's dashes.
    if source.contains("\n%") {
        return vec![source];
    }
    let size = MIN_PIECE_BYTES.max(source.len() / cores());
    let (mut pieces, mut start) = (Vec::new(), 0);
    for (at, _) in source.match_indices("\n---") {
        if at - start.min(at) >= size
            && source.as_bytes().get(at + 4).is_some_and(u8::is_ascii_whitespace)
        {
            pieces.extend(source.get(start..=at));
            start = at + 1;
        }
    }
    pieces.extend(source.get(start..));
    pieces
}

/// The results keep the order of the pieces.
pub fn on_every_core<T: Send>(pieces: &[&str], work: impl Fn(&str) -> T + Sync) -> Vec<T> {
    let run = |share: &[&str]| Vec::from_iter(share.iter().map(|piece| work(piece)));
    let mut shares = pieces.chunks(pieces.len().div_ceil(cores()).max(1));
    let first = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let spawn = |share| (share, thread::Builder::new().spawn_scoped(scope, move || run(share)));
        let others = Vec::from_iter(shares.map(spawn));
        let mut results = run(first);
        for (share, thread) in others {
            // What no thread could be had for is done here.
            results.extend(thread.ok().and_then(|t| t.join().ok()).unwrap_or_else(|| run(share)));
        }
        results
    })
}
