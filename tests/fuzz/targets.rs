//! What must hold for any input to our parsers. `tests/fuzz` drives these with cargo-fuzz.

use std::time::Duration;

use futures_util::FutureExt;
use gate::{OverrideKind, Policy, Request, Source, Step, WorkResult};
use model::{
    MonotonicMs, Probe, Reason,
    config::{CheckDefaults, ConfigError, Defaults, check_url, file, request_target},
    redact,
    text::MAX_QUOTE_CHARS,
};
use tokio::io::BufReader;

use crate::{
    check::http::{exchange, http1},
    monitor::History,
    state::saved::Saved,
};

pub fn check(text: &str) {
    for spec in check_url::split_list(text).into_iter().filter_map(|url| check_url::parse(url).ok())
    {
        let target = spec.resolve(&CheckDefaults::default()).unwrap().target;
        assert!(target.address().is_none_or(|address| !address.host.is_empty()));
        assert!(!target.to_string().contains(['\r', '\n']));
    }
    if let Ok(target) = request_target::from_probe_path(text) {
        assert!(target.as_str().starts_with('/') && !target.as_str().contains([' ', '\r', '\n']));
    }
}

/// An error says where it is. A config that is accepted gives the gate the checks that it will ask
/// for, and reads the same from the state folder.
pub fn config(text: &str) {
    use ConfigError::{At, NoContainers, NotAConfig, Syntax, TooLarge, TooManyValues};
    let containers = match file::parse(text, &Defaults::default()) {
        Ok(containers) => containers,
        Err(At { .. } | NoContainers | NotAConfig(_) | TooLarge | TooManyValues(_)) => return,
        Err(Syntax(message)) if message.contains("line ") => return,
        Err(error) => panic!("no place is named: {error}"),
    };
    for container in containers {
        assert!(!container.name.contains(['/', '.']));
        assert_eq!(container.progress.is_some(), container.limits.stall_timeout.is_some());
        let saved = container.spec.resolve(&container.name).unwrap();
        assert_eq!((saved.policy(), &saved.checks), (container.policy(), &container.checks));
        for probe in Probe::ALL {
            let asks_for_checks = matches!(container.policy().sources[probe], Source::Checks(_));
            assert_eq!(asks_for_checks, !container.checks_for(probe).is_empty());
        }
    }
}

/// An HTTP/1 answer reads the same however its bytes arrive, and its body stays within the limit.
/// A redirect never leaves the host, and can add no line to the next request but our own.
pub fn http(answer: &[u8]) {
    const LIMIT: usize = 64;
    let read = async |piece_size| {
        let mut stream = BufReader::with_capacity(piece_size, answer);
        let head = http1::read_head(&mut stream).await.map_err(|error| error.reason)?;
        let (framing, mut text) = (head.framing().map_err(|error| error.reason)?, Vec::new());
        let is_whole = http1::read_body(&mut stream, framing, LIMIT, &mut text).await.is_some();
        Ok::<_, Reason>((head.status, head.into_headers(), text, is_whole))
    };
    let [whole, pieces @ ..] =
        [answer.len() + 1, 1, 7].map(|size| read(size).now_or_never().unwrap());
    assert!(pieces.iter().all(|read| *read == whole));
    let Ok((status, headers, text, _)) = whole else { return };
    assert!((200..1000).contains(&status) && text.len() <= LIMIT);

    let get = check_url::parse("http://app:8080/a/b?c").unwrap().http_get.unwrap();
    let check = get.resolve("").unwrap();
    let (first, _) = exchange::Request::first(&check, "test").now_or_never().unwrap().unwrap();
    let Ok(Some(next)) = exchange::next_request(&first, status, &headers) else { return };
    assert_eq!(next.location.address.host, "app");
    let bytes = next.for_http1();
    let mut fields = [httparse::EMPTY_HEADER; 8];
    let mut request = httparse::Request::new(&mut fields);
    assert_eq!(request.parse(&bytes), Ok(httparse::Status::Complete(bytes.len())));
    let ours = ["Host", "User-Agent", "Accept", "Authorization", "Referer", "Connection"];
    assert!(request.headers.iter().all(|field| ours.contains(&field.name)));
}

/// A quote is one short line with nothing for a terminal to act on. No text before it uncovers a generated secret,
/// and neither does any text after it.
pub fn quote(text: &str) {
    const SECRET: &str = "kQ7vXz2Jw9RbT4xNq8Lm";
    for text in [text, &format!("{text} {SECRET}"), &format!("password={SECRET} {text}")] {
        let Some(quoted) = redact::quote(text) else { continue };
        assert!(
            quoted.chars().count() <= MAX_QUOTE_CHARS + 1 && !quoted.contains(char::is_control)
        );
        assert!(!quoted.contains(SECRET), "{quoted}");
    }
}

/// Whatever the file said, a reset clears the latch.
pub fn state(text: &str) {
    let Ok(Saved::<History> { gate, notes: mut history, limits, .. }) = serde_json::from_str(text)
    else {
        return;
    };
    let mut gate = gate.with_policy(Policy { limits, ..Policy::default() });
    for now in [0, 5000, u64::MAX].map(MonotonicMs) {
        for probe in Probe::ALL {
            if let Step::Do(ticket) = gate.begin(Request::by_command(probe), now) {
                gate.finish(ticket, WorkResult::Progress(Some(now.0)), now);
            }
        }
        history.boots(&gate, &Default::default(), now);
        history.timeline(now);
        history.close_run(gate.run(), &Default::default(), now);
        gate.begin_override(OverrideKind::Pause, Duration::from_secs(1), None, now);
        assert!(gate.reset(None, now) && !gate.is_latched());
    }
}

/// Whatever inject writes, a second inject leaves alone, and eject accepts.
pub fn inject(text: &str) {
    use inject::{self, Action, Job};
    use model::config::RawSettings;
    let run = |action, text: &str| {
        inject::documents::rewrite(text, &Job { action, as_patch: false }, &Default::default())
            .map(|done| done.text)
            .map_err(|e| e.to_string())
    };
    let eject = |text| run(Action::Eject { without_probes: false }, text);
    let was_ejectable = eject(text).is_ok();
    let Ok(once) = run(Action::Inject(RawSettings::new()), text) else { return };
    assert_eq!(run(Action::Inject(RawSettings::new()), &once).as_ref(), Ok(&once));
    assert_eq!(eject(&once).err().filter(|_| was_ejectable), None);
}

#[test]
fn seeded_damage_to_good_inputs_breaks_no_rule() {
    let mut random = fastrand::Rng::with_seed(7);
    let targets = [
        (check as fn(&str), "http://me:pw@[::1]:80/a%20b?key=1#f grpcs://a:1/b"),
        (config, include_str!("../fixtures/config.yaml")),
        (|text| http(text.as_bytes()), include_str!("../fixtures/redirect.http")),
        (quote, r#"FATAL: no entry for "postgres://me:pw@db:5432/shop?key=1", {"token": "a b"}"#),
        (state, include_str!("../fixtures/gate-format-1.json")),
        (inject, include_str!("../fixtures/before-inject.yaml")),
    ];
    for (target, sample) in targets {
        for _ in 0..300 {
            let mut text: Vec<char> = sample.chars().collect();
            let at = random.usize(..text.len());
            let cut = at..text.len().min(at + random.usize(..4));
            text.splice(cut, random.choice(Vec::from_iter(" \n\t#&*:-,[]{}'\"%9é".chars())));
            target(&String::from_iter(text));
        }
    }
}
