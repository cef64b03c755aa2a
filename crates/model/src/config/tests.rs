use std::time::Duration;

use gate::{Holds, LatchOn};

use super::{
    check::Target,
    check_spec::CheckDefaults,
    check_url,
    container::Container,
    file, request_target,
    spec::{ConfigFile, Defaults},
};
use crate::Probe;

fn parse(text: &str) -> Result<Vec<Container>, String> {
    let check = CheckDefaults { app_host: "fd00::7".into(), ..CheckDefaults::default() };
    let settings = [("enforce-after".into(), "7s".into())].into();
    file::parse(text, &Defaults { check, settings }).map_err(|error| error.to_string())
}

fn target(text: &str) -> Result<Target, String> {
    let spec = check_url::parse(text).map_err(|error| error.to_string())?;
    Ok(spec.resolve(&CheckDefaults::default()).unwrap().target)
}

fn with_check(check: &str) -> String {
    format!("version: 1\ncontainers:\n  app:\n    readiness:\n      - {check}\n")
}

fn targets(container: &Container, probe: Probe) -> Vec<String> {
    container
        .checks_for(probe)
        .iter()
        .map(|named| format!("{}={}", named.name, named.check.target))
        .collect()
}

#[test]
fn missing_checks_take_their_defaults() {
    let app = &parse(&with_check(
        "httpGet: {path: /r, port: 8080}\n      - grpc: {port: 9, service: db}",
    ))
    .unwrap()[0];
    let readiness = ["ready=GET http://[fd00::7]:8080/r", "ready-2=grpc://[fd00::7]:9/db"];
    assert_eq!(targets(app, Probe::Startup), readiness);
    assert_eq!(targets(app, Probe::Liveness), ["live=tcp://[fd00::7]:8080"]);
    let app =
        &parse("{version: 1, containers: {app: {liveness: [{tcpSocket: {port: 1}}]}}}").unwrap()[0];
    assert_eq!(targets(app, Probe::Startup), ["live=tcp://[fd00::7]:1"]);
}

#[test]
fn a_container_inherits_the_flags_limits_unless_it_has_its_own() {
    let all =
        parse("{version: 1, containers: {a: {}, b: {enforceAfter: 1m}, c: {enforceAfter: never}}}")
            .unwrap();
    let limits: Vec<_> = all
        .iter()
        .map(|container| container.limits.enforce_after.map(|limit| limit.as_secs()))
        .collect();
    assert_eq!(limits, [Some(7), Some(60), None]);
}

#[test]
fn holds_are_keys_of_a_container_and_one_on_progress_is_inherited_only_with_progress() {
    let text = "{version: 1, containers: {
        a: {dependsOn: [{tcpSocket: {host: db, port: 1}}], maxHold: never, observe: true},
        b: {progress: activity, stallTimeout: 1m, latchOn: live},
        c: {holdWhen: [], latchOn: live, startup: [{file: {path: /a, maxAge: 1s}}]}}}";
    let settings = [("hold-when".into(), "busy,progress".into())].into();
    let all = file::parse(text, &Defaults { settings, ..Defaults::default() }).unwrap();
    let usual = Holds { max: Some(Duration::from_secs(600)), ..Holds::default() };
    assert_eq!(
        Vec::from_iter(all.iter().map(|container| (container.holds, container.latch_on))),
        [
            (
                Holds { dependency: true, busy: true, observe: true, ..Holds::default() },
                LatchOn::Ready
            ),
            (Holds { progress: true, busy: true, ..usual }, LatchOn::Live),
            (usual, LatchOn::Ready),
        ]
    );
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let plain = with_check("httpGet: {path: /r, port: 8080}");
    let expected = parse(&plain).unwrap()[0].checks.clone();
    for variant in [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        format!("# ours\n---\n{}...\n", plain.replace('\n', "  # note\n")),
        plain.replace("8080", "\"8080\""),
        "{\n\t\"version\": 1, \"containers\": {\"app\": {\"readiness\": [{\"httpGet\": {\"path\": \"\\/r\", \"port\": 8080}}]}}}".into(),
    ] {
        assert_eq!(parse(&variant).unwrap()[0].checks, expected, "{variant}");
    }
}

#[test]
fn an_error_names_the_place_and_the_way_out() {
    for (check, expected) in [
        (
            "httpget: {port: 1}",
            "line 5, column 9: unknown key `httpget`; the nearest valid key is `httpGet`",
        ),
        (
            "httpGet: {prot: 1}",
            "line 5, column 19: unknown key `prot`; the nearest valid key is `port`",
        ),
        ("timeoutSeconds: 2", "stay on the kubelet's probe); the nearest valid key is `timeout`"),
        ("httpGet: {port: http}", "line 5, column 9: port `http` is not a number"),
        ("httpGet: {port: 65536}", "port `65536` is not a number from 1 to 65535"),
        ("exec: {command: []}", "exec.command: use a JSON array of strings"),
        ("{exec: {command: [a]}, grpc: {port: 1}}", "exactly one of"),
        ("{tcpSocket: {port: 1}, grpc: {port: 1}}", "exactly one of"),
        (
            "{tcpSocket: {port: 1}, timeout: 5}",
            "line 5, column 41: expected a duration with a unit",
        ),
        ("{tcpSocket: {port: 1}, expect: {body: a}}", "`expect` needs httpGet"),
        ("{httpGet: {port: 1}, tls: {serverName: a}}", "`scheme: HTTPS`"),
        ("{httpGet: {port: 1}, expect: {json: {a.b: 1}}}", "write `/a/b`"),
        (
            "{httpGet: {port: 1}, expect: {body: '('}}",
            "line 5, column 45: not a usable regular expression",
        ),
        ("httpGet: {port: 1, httpHeaders: [{name: A, valueFile: /no/such}]}", "is it mounted"),
    ] {
        let error = parse(&with_check(check)).unwrap_err();
        assert!(error.contains(expected), "{check}: {error}");
    }
    for shapeless in ["", "```yaml", "version: one"] {
        assert!(parse(shapeless).unwrap_err().contains("with `version: 1` and"), "{shapeless}");
    }
    for (settings, expected) in [
        ("startupDeadline: &a never, startupDelay: *a", "line 1, column 72: expected a duration"),
        ("holdWhen: [bsy]", "column 41: use busy, progress"),
        ("progress: active", "column 41: expected `activity`, or a check"),
        ("progress: {httpget: {}}", "column 42: unknown key `httpget`; the nearest"),
        ("stallTimeout: 0s", "stallTimeout: the duration must be at least 1ms"),
        ("stallTimeout: never, progress: {tcpSocket: {port: 0}}", "port `0` is not"),
    ] {
        let error =
            parse(&format!("{{version: 1, containers: {{a: {{{settings}}}}}}}")).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    assert!(parse("version: 2\ncontainers: {a: {}}").unwrap_err().contains("line 1, column 10"));
}

#[test]
fn no_error_shows_a_headers_value() {
    for headers in [
        "[{name: A, value: \"hunter2\\n\"}]",
        "[{name: 'A: hunter2'}]",
        "[{name: A, valeu: hunter2}]",
        "['A: hunter2']",
        "{A: hunter2}",
        "hunter2",
        "[{name: A, value: \"hunter2}]",
    ] {
        let error = parse(&with_check(&format!("httpGet: {{port: 1, httpHeaders: {headers}}}")))
            .unwrap_err();
        assert!(!error.contains("hunter2") && error.contains("line"), "{error}");
    }
}

#[test]
fn a_config_that_expands_without_bound_is_refused() {
    let levels = (1..30).map(|n| format!("/k{n}: &a{n} [{}]", format!("*a{}, ", n - 1).repeat(9)));
    let json = format!("/k0: &a0 [x], {}", levels.collect::<Vec<_>>().join(", "));
    let error =
        parse(&with_check(&format!("{{httpGet: {{port: 1}}, expect: {{json: {{{json}}}}}}}")))
            .unwrap_err();
    assert!(error.contains("aliases are expanded"), "{error}");
    assert!(parse(&"#".repeat((1 << 20) + 1)).unwrap_err().contains("1 MiB"));
}

#[test]
fn the_shipped_schema_is_the_one_that_the_types_give() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/config.schema.json");
    let schema = serde_json::to_string_pretty(&schemars::schema_for!(ConfigFile)).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(path, &schema).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == schema,
        "run UPDATE_SCHEMA=1 cargo test --lib schema"
    );
}

#[test]
fn a_check_string_keeps_its_path_and_hides_its_secrets() {
    for (text, shown) in [
        ("http://a", "GET http://a:80/"),
        ("HTTPS://[::1]/x/../y?q='", "GET https://[::1]:443/x/../y?q=[redacted]"),
        ("http://a:1//b", "GET http://a:1//b"),
        (
            "http://me:hunter2@a:1/?api_key=hunter2&full=1",
            "GET http://a:1/?api_key=[redacted]&full=[redacted]",
        ),
        ("grpcs://a:1/my.Service", "grpcs://a:1/my.Service"),
        ("grpc://a:1/b%0A", "grpc://a:1/b\\n"),
        ("tcp://a:80", "tcp://a:80"),
    ] {
        assert_eq!(target(text).unwrap().to_string(), shown);
    }
    for bad in [
        "",
        "a:1",
        "ftp://a",
        "tcp://a",
        "tcp://a:0",
        "tcp://a:1/x",
        "http://me:hunter2@a:x",
        "grpc://me:hunter2@a:1",
    ] {
        assert!(!target(bad).unwrap_err().contains("hunter2"), "{bad}");
    }
    assert!(matches!(target("h2c://a:1"), Ok(Target::Http(http)) if http.h2c));
}

#[test]
fn a_check_asks_the_apps_address_only_if_it_names_no_host() {
    let host = |url| check_url::parse(url).unwrap().http_get.unwrap().host;
    assert_eq!(host("http://:8080/p"), None);
    assert_eq!(host("http://:token@other:8080/p").as_deref(), Some("other"));
}

#[test]
fn one_variable_holds_several_checks() {
    assert_eq!(
        check_url::split_list("http://a/?x=1,2 tcp://b:1,\ngrpc://c:1"),
        ["http://a/?x=1,2", "tcp://b:1", "grpc://c:1"]
    );
}

#[test]
fn a_query_that_no_request_line_can_hold_is_escaped() {
    assert_eq!(request_target::from_probe_path("/h?a=b c\"").unwrap(), "/h?a=b%20c%22");
}
