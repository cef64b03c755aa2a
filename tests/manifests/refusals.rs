//! Bad input: nothing is written, and the error names the place.

use super::*;
use crate::support::{assert_has, process::run};

#[track_caller]
fn refusal(arguments: &str, input: &str) -> String {
    let ran = ran(arguments, input);
    assert_eq!((ran.code, ran.out.as_str(), ran.err.lines().count()), (2, "", 1), "{ran:?}");
    ran.err
}

#[test]
fn an_error_names_the_file_the_document_the_line_and_the_way_out() {
    let good = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - name: app\n    livenessProbe:\n      tcpSocket: {port: 1}\n";
    for (last_lines, said) in [
        (
            "      tcpSocket: {port: health}",
            "line 15: Pod/: container `app` declares no port named `health`",
        ),
        ("      tcpSocket: {port: 70000}", "line 15: Pod/: `port` must be"),
        (
            "      tcpSocket: {port: 1}\n      grpc: {port: 1}",
            "line 15: Pod/: a probe takes exactly one",
        ),
        (
            "      tcpSocket: {port: 1}\n      timeoutSeconds: '5'",
            "line 16: Pod/: `timeoutSeconds` must be",
        ),
        (
            "      tcpSocket: {port: 1}\nmetadata:\n  annotations: {readylatch/stile: grpc}",
            "line 17: Pod/: readylatch/stile: unknown setting; the nearest is `style`",
        ),
        (
            "      tcpSocket: {port: 1}\nmetadata:\n  annotations: {readylatch/colour: red}",
            "line 17: Pod/: readylatch/colour: unknown setting; use one of image, layout, ",
        ),
        ("      httpGet: {port: 1, scheme: https}", "line 15: Pod/: `scheme` must be as the API"),
        (
            "      tcpSocket: {port: 1}\n  - name: db\n  - name: db",
            "line 17: Pod/: two containers are named `db`",
        ),
        ("      tcpSocket: *nowhere", "line 15: "),
        ("\ttcpSocket: {port: 1}", "line 15: "),
    ] {
        let bad = good.replace("      tcpSocket: {port: 1}", last_lines);
        let error = refusal("inject", &format!("{good}---\n{bad}"));
        assert_has(&error, &format!("standard input: document 2, {said}"));
    }
    assert_has(&refusal("inject /no/such.yaml", ""), "/no/such.yaml");
    assert_has(&refusal("inject --style fancy", good), "--style: use http, grpc or exec");
}

#[test]
fn input_past_a_limit_of_size_depth_or_expansion_is_refused() {
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(1 << 40).unwrap();
    assert_has(&run(readylatch("inject").arg(huge.path())).err, "limit of 256 MiB");
    for deep in ["[".repeat(100_000), format!("a:\n{}x", "- ".repeat(100_000))] {
        assert_has(&refusal("inject", &deep), "deep");
    }
    let levels = (1..40).map(|n| format!("k{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)));
    assert_has(&refusal("inject", &format!("k0: &a0 x\n{}", String::from_iter(levels))), "aliases");
}

#[test]
fn eject_refuses_to_guess() {
    let out = injected("", &pod(LIVE)).to_string();
    let later = out.replace(r#"{\"version\":1"#, r#"{\"version\":2"#);
    assert_has(&refusal("eject", &later), "from a later release");
    let renamed = out.replace(r#""name":"app""#, r#""name":"web""#);
    assert_has(&refusal("eject", &renamed), "was it renamed");
}

#[test]
fn a_document_of_millions_of_tiny_values_is_refused_before_it_takes_much_memory() {
    let numbers = "1,".repeat(1_100_000);
    for input in [
        format!("kind: A\ndata: [{numbers}1]"),
        format!(r#"{{"kind": "List", "items": [{numbers}1]}}"#),
    ] {
        assert_has(&refusal("inject", &input), "more than the limit of 1000000 values");
    }
}
