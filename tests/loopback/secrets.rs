//! Who is shown the app's text, and that no output has a credential.

use std::fs;

use serde_json::json;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{readylatch, run},
    scale,
    sidecar::{Sidecar, serve},
};

/// One of the known forms that have this name, with this secret in it, inside one of the usual shapes of body.
fn body_with(secret: &str, name: &str, random: &mut fastrand::Rng) -> String {
    let forms = include_str!("../fixtures/credentials.txt").lines();
    let forms =
        Vec::from_iter(forms.filter(|form| form.contains(name) && form.contains("hunter2")));
    let form = random.choice(forms).unwrap().replace(['«', '»'], "");
    // After a slash, as in a URL with no user or in an Oracle login, another slash would begin a path.
    let secret = if form.contains("/hunter2") { &secret.replace('/', "") } else { secret };
    let text = form.replace("hunter2", secret);
    // Some of these lengths put the secret where a quote is cut short.
    let text = format!("the reason {}\n{text}", "is long ".repeat(random.usize(..32)));
    let escaped =
        text.replace('&', "&amp;").replace('"', "&quot;").replace('<', "&lt;").replace('>', "&gt;");
    match random.usize(..6) {
        0 => text,
        1 => json!({"error": text}).to_string(),
        2 => json!({"errors": [{"detail": text}]}).to_string().replace('/', "\\/"),
        3 => json!({"checks": [{"name": "db", "status": "DOWN", "error": text}]}).to_string(),
        4 => format!("[+]ping ok\n[-]db failed: {}", text.replace('\n', " ")),
        _ => format!("<html><body><p>error: {escaped}</p></body></html>"),
    }
}

#[test]
fn a_planted_secret_is_in_no_output() {
    let (app, folder) = (App::answering(200, ""), tempfile::tempdir().unwrap());
    let url = app.url("/");
    let flags = format!(
        "--live {url} --enforce-after 0s --liveness-failure-threshold 1 --progress {url} \
         --stall-timeout 1h --log-level debug"
    );
    let sidecar = Sidecar::with_state(folder.path(), &flags);
    let in_app = |arguments: &str| {
        let ran = run(readylatch(arguments).env("READYLATCH_STATE_DIR", ".").current_dir(&folder));
        ran.out + &ran.err
    };
    for seed in 0..scale("SECRET_SEEDS", 40) {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let middle = String::from_iter((0..random.usize(1..16)).map(|_| random.alphanumeric()));
        let secret =
            format!("Zq7{middle}{}Zq7", random.choice(["", "@", "#", "/", "!", "$", "+"]).unwrap());
        // A plain word does not look like a secret, so only the name before it can give it away.
        let (secret, name, sign) = if seed % 2 == 0 {
            (&*secret, "", "Zq7")
        } else {
            ("swordfish", "assword", "swordfish")
        };
        let body = body_with(secret, name, &mut random);
        app.answer(503, &body);
        fs::write(folder.path().join("log"), "").unwrap();
        let page = tempfile::NamedTempFile::new().unwrap();
        fs::write(&page, &body).unwrap();
        let page = page.path().display();
        in_app("poststart --termination-log log");
        let routes = ["/readyz", "/livez?verbose", "/startupz", "/status", "/metrics"];
        let mut outputs = Vec::from(routes.map(|route| sidecar.get(route).body));
        assert_has(&outputs[0], "the reason");
        let commands = [
            format!(r#"prestop --failure-threshold 1 --on-kill ["cat","{page}"]"#),
            format!("probe live -- cat {page} /missing"),
            format!("check {url}"),
            "dump".into(),
            "status".into(),
        ];
        outputs.extend(commands.iter().map(|command| in_app(command)));
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap_or_default();
        eventually("the termination log is written", || !read("log").is_empty());
        outputs.extend([read("log"), read("app.gate.json"), sidecar.log()]);
        for output in outputs {
            assert!(!output.contains(sign), "seed {seed}: {body}\n{output}");
        }
    }
}

#[test]
fn a_caller_from_the_network_is_shown_only_what_it_could_have_asked_the_app() {
    let app = App::answering(503, "own words");
    let header = |name, value| json!([{"name": name, "value": value}]);
    for (path, headers, detail, is_shown) in [
        ("/", json!([]), "auto", true),
        ("/?full=1", header("X-Probe", "ready"), "auto", true),
        ("/", header("Authorization", "Bearer SECRET1"), "auto", false),
        ("/?verbose&exclude=database", header("Custom-Header", "Awesome"), "auto", true),
        ("/", header("X-Access", "swordfish"), "auto", false),
        ("/?opensesame", json!([]), "auto", false),
        ("/?code=SECRET", json!([]), "auto", false),
        ("/?SECRET", json!([]), "auto", false),
        ("/ping/SECRET0123456789abc", json!([]), "auto", false),
        ("/?code=SECRET", json!([]), "full", true),
        ("/", json!([]), "cause", false),
    ] {
        let get = json!({"port": app.address.port(), "path": path, "httpHeaders": headers});
        let config =
            json!({"version": 1, "containers": {"app": {"readiness": [{"httpGet": get}]}}});
        let flag = if detail == "auto" { String::new() } else { format!("--detail {detail}") };
        let sidecar =
            Sidecar::with_config(&config.to_string(), &format!("--no-loopback-control {flag}"));
        for route in ["/readyz", "/readyz?verbose", "/livez"] {
            let body = sidecar.get(route).body;
            assert_has(&body, "answered 503");
            assert_eq!(body.contains("own words"), is_shown, "{path}: {body}");
            assert!(!body.contains("SECRET") && !body.contains("full=1"), "{body}");
        }
    }
    // In a pod, the app may listen on loopback alone.
    let mut in_pod = serve(&format!("--ready {} --no-loopback-control", app.url("/")));
    assert!(!Sidecar::spawn(in_pod.env("POD_IP", "10.0.0.7")).get("/readyz").body.contains("own"));
}

#[test]
fn only_a_caller_with_control_is_shown_a_commands_output() {
    let folder = tempfile::tempdir().unwrap();
    let sidecar = Sidecar::with_state(folder.path(), "--exec-readiness --no-loopback-control");
    let mut probe = readylatch("probe ready --state-dir . -- ls /own-words");
    assert_has(&run(probe.current_dir(&folder)).out, "own-words");
    let body = sidecar.get("/readyz").body;
    assert_has(&body, "`ls` exited with code");
    assert!(!body.contains("own-words"), "{body}");
}

#[test]
fn the_reason_for_a_pause_or_a_drain_is_only_for_a_caller_with_control() {
    let folder = tempfile::tempdir().unwrap();
    let sidecar = Sidecar::with_state(folder.path(), "--no-loopback-control");
    let as_operator = |arguments| run(readylatch(arguments).current_dir(&folder)).ok();
    as_operator("pause 1h --reason Acme --state-dir .");
    as_operator("drain 1h --reason Acme --state-dir .");
    for (route, cause) in [("/livez", "paused"), ("/readyz", "draining")] {
        let answer = sidecar.get(route).body;
        assert!(answer.contains(cause) && !answer.contains("Acme"), "{answer}");
    }
    assert!(as_operator("status --state-dir .").contains("Acme"));
}
