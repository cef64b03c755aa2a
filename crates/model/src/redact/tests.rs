use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;

use super::*;

/// In each line, the part that has to go is between guillemets.
const MARKED: &str = include_str!("../../../../tests/fixtures/credentials.txt");
const PLAIN: &str = include_str!("../../../../tests/fixtures/plain-errors.txt");

#[test]
fn a_credential_goes_and_the_rest_stays() {
    let marked = Regex::new("«.*?»").unwrap();
    let shown = MARKED.lines().map(|line| (line, all(&line.replace(['«', '»'], ""))));
    let wrong =
        shown.filter(|(line, it)| *it != marked.replace_all(line, REDACTED) || all(it) != *it);
    assert_eq!(Vec::from_iter(wrong), []);
}

#[test]
fn hosts_ports_exceptions_codes_and_stack_frames_stay() {
    PLAIN.lines().for_each(|line| assert_eq!(all(line), line));
}

fn secret(kind: usize, random: &mut Rng) -> String {
    const LOWER: &str = "abcdefghijklmnopqrstuvwxyz";
    const DIGITS: &str = "0123456789";
    let (upper, hex) = (&*LOWER.to_uppercase(), "0123456789abcdef");
    let mut of = |alphabets: &[&str], length| {
        let all = alphabets.concat().into_bytes();
        String::from_iter((0..length).map(|_| char::from(*random.choice(&all).unwrap())))
    };
    match kind {
        0 => of(&[LOWER, upper, DIGITS], 12),
        1 => of(&[LOWER, upper, DIGITS], 32),
        2 => of(&[LOWER, upper], 16),
        3 => of(&[LOWER, DIGITS], 20),
        4 => of(&[upper, DIGITS], 20),
        5 => of(&[hex], 32),
        6 => [8, 4, 4, 4, 12].map(|length| of(&[hex], length)).join("-"),
        7 => of(&[LOWER, upper, DIGITS, "!@#$%^&*"], 16),
        8 => of(&[LOWER, upper, DIGITS, "-_"], 22),
        9 => format!("Summer{}!", of(&[DIGITS], 4)),
        _ => BASE64_STANDARD.encode(random.u128(..).to_be_bytes()),
    }
}

#[test]
fn a_generated_secret_is_hidden_wherever_it_stands_with_no_name_before_it() {
    let (lines, mut random) = (Vec::from_iter(PLAIN.lines()), Rng::with_seed(1));
    for kind in 0..=10 {
        let shown = Vec::from_iter((0..300).filter_map(|_| {
            let secret = secret(kind, &mut random);
            let frame =
                random.choice(["_", "'_'", "\"_\"", "b'_\\n'", "(_)", "x=_,", "_:"]).unwrap();
            let planted = frame.replace('_', &secret);
            let mut words = Vec::from_iter(random.choice(&lines).unwrap().split(' '));
            words.insert(random.usize(..=words.len()), &planted);
            let text = all(&words.join(" "));
            (0..=secret.len() - 10)
                .any(|at| text.contains(part(&secret, at..at + 10)))
                .then_some(text)
        }));
        assert!(shown.len() <= 3, "kind {kind}: {shown:#?}");
    }
}

#[test]
fn a_credential_is_found_behind_escapes_and_in_text_that_was_cut_short() {
    for text in [
        r"redis:\/\/:hunter2@cache",
        r"Server\u003ddb;Password\u003dhunter2;",
        r"{\u0022password\u0022:\u0022hunter2\u0022}",
        "{&quot;password&quot;: &quot;hunter2&quot;}",
        "{&quot;password&quot;=&gt;&quot;hunter2&quot;}",
        "next=postgres%3A%2F%2Fapp%3Ahunter2%40db",
        "postgres://app:hunter2",
        r#"{"error":"sent\nBasic YXBwhunter2"}"#,
        r#"{"error":"Server=db;Password=a\\nhunter2"}"#,
        "{\"password\":\n  \"hunter2\"}",
        r#"{"password":"my hunter2"#,
        "-----BEGIN RSA PRIVATE KEY-----\nhunter2\nab",
    ] {
        assert!(!all(text).contains("hunter2"), "{}", all(text));
    }
}

#[test]
fn no_mixture_of_the_marks_that_it_goes_by_makes_it_panic() {
    let parts = "password|token|cookie|value|curl|-u|</td>|(|oracle:|://|:|=|@|/|?|&|;|,| |\"|'|\\|{|}|[|<|>|é|\u{2003}|b|1";
    let (parts, mut random) = (Vec::from_iter(parts.split('|')), fastrand::Rng::with_seed(1));
    for _ in 0..5000 {
        let text = String::from_iter((0..12).map(|_| *random.choice(&parts).unwrap()));
        let shown = all(&text);
        assert!(shown == text || shown.contains(REDACTED), "{text}");
    }
}
