//! `status` for a user who may read logs but may not exec, and kubectl's habits.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::support::{
    app::App,
    assert_has, eventually,
    fleet::{Fleet, cells, column, running_pod},
    process::{readylatch, run},
    sidecar::{Sidecar, serve},
};

fn probe(sidecar: &Sidecar) {
    for route in ["/readyz", "/livez"] {
        sidecar.get(route);
    }
}

/// Waits for the line, and gives the log to the pod of that name.
fn publish(fleet: &Fleet, name: &str, sidecar: &Sidecar, line: &str) {
    eventually(line, || sidecar.log().contains(line));
    fleet.write(&format!("{name}.log"), sidecar.log());
}

/// A line that a sidecar has logged so many seconds ago.
fn line(ago: u64, phase: &str, reason: &str) -> String {
    let at = crate::support::wall_clock() - std::time::Duration::from_secs(ago);
    let at = humantime::format_rfc3339_millis(at);
    format!(
        "{at}  INFO app is {phase}{reason} container=\"app\" phase=\"{phase}\" since=\"{at}\" version=\"{}\"\n",
        env!("CARGO_PKG_VERSION")
    )
}

#[test]
fn the_log_gives_each_phase_hold_and_reason_in_either_format() {
    for format in ["text", "json"] {
        let (mut fleet, app, good) =
            (Fleet::with_shop(), App::answering(200, ""), App::answering(200, ""));
        fleet.serve_api(false);
        let (bad, good) = (app.url("/"), good.url("/"));
        let pods = [
            ("shop-failing", "failing", format!("--live {bad}")),
            ("shop-held", "unready", format!("--live {bad} --depends-on {bad} --max-hold 2h")),
            ("shop-ready", "ready", format!("--ready {good}")),
        ]
        .map(|(name, phase, flags)| {
            let mut serve = serve(&format!("{flags} --log-format {format}"));
            (name, phase, fleet.start_as(running_pod(name, phase == "ready"), &mut serve))
        });
        pods.iter().for_each(|(.., sidecar)| probe(sidecar));
        // These words look like our fields.
        app.answer(503, r#"no database container="app" phase="ready""#);
        for (name, phase, sidecar) in &pods {
            probe(sidecar);
            publish(&fleet, name, sidecar, &format!("app is {phase}"));
        }
        publish(&fleet, "shop-held", &pods[1].2, "until");

        let table = fleet.run("status deploy/shop").ok();
        assert_eq!(column(&table, "PHASE"), pods.each_ref().map(|it| it.1), "{table}");
        assert_eq!(column(&table, "HOLD"), ["-", "dependency_down", "-"]);
        assert_has(column(&table, "LEFT")[1], "h");
        column(&table, "REASON")[..2].iter().for_each(|it| assert_has(it, "503: no database"));
        assert_eq!(fleet.run("status deploy/shop --exit-code").code, 1);
        assert_eq!(fleet.run("status shop-ready --exit-code").code, 0);
        let json: Value = serde_json::from_str(&fleet.run("status -n prod --json").ok()).unwrap();
        assert_eq!(json["pods"][1]["containers"][0]["hold"]["name"], "dependency_down");
        assert!(!fleet.calls().contains("exec"), "{}", fleet.calls());
    }
}

#[test]
fn the_log_has_a_symptom_only_for_an_answer_that_no_boot_gives() {
    for (status, scheme, has_symptom) in
        [(502, "http", true), (429, "http", true), (200, "https", true), (503, "http", false)]
    {
        let app = App::answering(status, "");
        let sidecar = Sidecar::start(&format!("--ready {scheme}://{}/", app.address));
        sidecar.get("/readyz");
        eventually("the state is logged", || sidecar.log().matches("app is starting").count() > 1);
        assert_eq!(sidecar.log().contains("symptom=bad_answer"), has_symptom, "{}", sidecar.log());
    }
}

#[test]
fn each_container_of_a_pod_has_its_own_state() {
    let (mut fleet, good, bad) =
        (Fleet::with_shop(), App::answering(200, ""), App::answering(503, "no cache"));
    fleet.serve_api(false);
    let container = |app: &App| json!({"readiness": [{"httpGet": {"port": app.address.port()}}]});
    let config =
        json!({"version": 1, "containers": {"app": container(&good), "cache": container(&bad)}});
    let sidecar = Sidecar::with_config(&config.to_string(), "");
    let mut pod = running_pod("shop-1", true);
    let mut cache = running_pod("shop-1", false)["status"]["containerStatuses"][0].take();
    cache["name"] = "cache".into();
    pod["status"]["containerStatuses"].as_array_mut().unwrap().push(cache);
    pod["spec"]["containers"] = json!([{"name": "app"}, {"name": "cache"}]);
    fleet.add(pod);
    ["/readyz?container=app", "/readyz?container=cache"]
        .into_iter()
        .for_each(|route| drop(sidecar.get(route)));
    publish(&fleet, "shop-1", &sidecar, "cache is starting: GET");
    let table = fleet.run("status shop-1").ok();
    assert_eq!(column(&table, "CONTAINER"), ["cache", "app"]);
    assert_eq!(column(&table, "PHASE"), ["starting", "ready"]);
    assert_has(column(&table, "REASON")[0], "no cache");
}

#[test]
fn a_line_that_may_be_out_of_date_is_not_shown() {
    let mut fleet = Fleet::with_shop();
    fleet.serve_api(false);
    let alone = "from the pod's status alone";
    let cases = [
        ("rotated", true, String::new(), "ready", alone),
        ("not-repeated", true, line(200, "failing", ": no database"), "unknown", "its log ends 3m"),
        (
            "of-a-later-release",
            true,
            line(90, "ready", "") + &line(5, "dozing", ""),
            "ready",
            alone,
        ),
        (
            "pause-over",
            true,
            line(5, "paused", "").replace("version", r#"until="2021-01-01T00:00:00Z" version"#),
            "ready",
            alone,
        ),
        ("contradicted", false, line(5, "ready", ""), "unready", alone),
        ("of-the-last-run", true, line(400_000_000, "ready", ""), "ready", alone),
        ("well-for-a-week", true, line(600_000, "ready", ""), "ready", ""),
        (
            "a-while-ago",
            false,
            line(90, "ready", "") + &line(40, "failing", ": no database"),
            "failing",
            "no database (logged 4",
        ),
    ];
    for (name, is_ready, log, phase, reason) in cases {
        let name = format!("shop-{name}");
        fleet.add(running_pod(&name, is_ready));
        fleet.write(&format!("{name}.log"), log);
        let table = fleet.run(&format!("status {name}")).ok();
        assert_eq!(column(&table, "PHASE"), [phase], "{table}");
        let shown = column(&table, "REASON")[0];
        assert!(shown.starts_with(reason) && shown.is_empty() == reason.is_empty(), "{table}");
    }
}

#[test]
fn a_log_that_cant_be_read_and_a_container_that_does_not_exist_are_errors() {
    let mut fleet = Fleet::with_shop();
    fleet.serve_api(false);
    fleet.add(running_pod("shop-1", true));
    let is_error = |flags: &str, reason: &str| {
        let ran = fleet.run(&format!("status shop-1 {flags}"));
        assert_eq!((ran.code, column(&ran.out, "PHASE")), (1, vec!["unknown"]));
        assert_has(&ran.out, reason);
    };
    is_error("", "the sidecar's log can't be read");
    fleet.write("shop-1.log", line(5, "ready", ""));
    is_error("-c other", "it has no container other");
}

#[test]
fn the_gate_of_a_sidecar_that_was_added_by_hand_is_that_of_the_container_that_asks_it() {
    let (mut fleet, mut pod) = (Fleet::with_shop(), running_pod("shop-1", true));
    fleet.serve_api(false);
    let probe = json!({"httpGet": {"path": "/livez", "port": 7311}});
    pod["spec"]["containers"] =
        json!([{"name": "logger"}, {"name": "web", "livenessProbe": probe}]);
    let statuses = &mut pod["status"]["containerStatuses"];
    *statuses = json!([statuses[0], statuses[0]]);
    (statuses[0]["name"], statuses[1]["name"]) = ("logger".into(), "web".into());
    fleet.add(pod);
    fleet.write("shop-1.log", line(5, "failing", ": deadlock"));
    let table = fleet.run("status shop-1").ok();
    assert_eq!(
        (column(&table, "CONTAINER"), column(&table, "PHASE")),
        (vec!["web"], vec!["failing"])
    );
}

#[test]
fn the_log_follows_a_new_code_and_a_shorter_pause_but_not_every_change_of_words() {
    let (mut fleet, app) = (Fleet::with_shop(), App::answering(200, ""));
    fleet.serve_api(false);
    let sidecar = fleet
        .start_as(running_pod("shop-1", false), &mut serve(&format!("--ready {}", app.url("/"))));
    for code in [200, 503, 401] {
        app.answer(code, "");
        probe(&sidecar);
    }
    ["pause 3h", "pause 3m"].iter().for_each(|it| drop(sidecar.run(it).ok()));
    publish(&fleet, "shop-1", &sidecar, "app is paused");
    let ran = fleet.run("status shop-1 --exit-code");
    assert_eq!((ran.code, sidecar.run("status --exit-code").code), (1, 1));
    assert!(column(&ran.out, "LEFT")[0].starts_with("2m"), "{}", ran.out);
    assert_has(&ran.out, "answered 401");
    for word in ["red", "green", "blue"].repeat(10) {
        app.answer(401, word);
        probe(&sidecar);
    }
    assert!(sidecar.log().matches("app is paused").count() < 12, "{}", sidecar.log());
}

#[test]
fn only_a_pod_in_trouble_costs_an_exec_and_the_proxy_ends_with_the_command() {
    let (mut fleet, app) = (Fleet::with_shop(), App::answering(503, "fresh words"));
    fleet.serve_api(true);
    fleet.add(running_pod("shop-1", true));
    fleet.write("shop-1.log", line(60, "ready", ""));
    let sidecar = fleet
        .start_as(running_pod("shop-2", false), &mut serve(&format!("--ready {}", app.url("/"))));
    fleet.write("shop-2.log", line(30, "starting", ": old words"));
    probe(&sidecar);
    assert_has(&fleet.run("status deploy/shop").ok(), "fresh words");
    assert_eq!(fleet.calls().matches("exec ").count(), 1);
    let proxy =
        format!("/proc/{}/cwd", fs::read_to_string(fleet.path("proxy.pid")).unwrap().trim());
    eventually("the proxy has ended", || !Path::new(&proxy).exists());
}

#[test]
fn a_healthy_sidecar_logs_its_state_once() {
    let app = App::answering(200, "");
    let sidecar = Sidecar::start(&format!("--ready {0} --live {0}", app.url("/")));
    probe(&sidecar);
    eventually("liveness has passed", || sidecar.log().contains("liveness passes"));
    let log = sidecar.log();
    (0..50).for_each(|_| probe(&sidecar));
    assert_eq!(sidecar.log(), log);
    assert_eq!(log.matches("app is ready").count(), 1);
}

#[test]
fn a_row_fits_the_terminal_and_wide_has_all_of_it() {
    let mut fleet = Fleet::with_shop();
    fleet.serve_api(false);
    fleet.add(running_pod("shop-1", false));
    let reason = format!("GET /ready {}the database is down", "and so on ".repeat(60));
    fleet.write("shop-1.log", line(0, "unready", &format!(": {reason}")));
    for width in [80, 160] {
        let table = |flags: &str| {
            run(fleet.command(&format!("status shop-1 {flags}")).env("COLUMNS", width.to_string()))
                .ok()
        };
        assert!(table("").lines().all(|it| it.chars().count() <= width), "{}", table(""));
        let words = Vec::from_iter(table("").split_whitespace().map(String::from)).join(" ");
        ["GET /ready", "…", "the database is down"].iter().for_each(|it| assert_has(&words, it));
        assert_has(&table("-o wide"), &reason);
    }
}

#[test]
fn kubectls_habits_work() {
    let mut fleet = Fleet::with_shop();
    let _sidecar = fleet.start("shop-1", "");
    for command in [
        "-n prod status",
        "--namespace=prod status",
        "-n status status",
        "status deploy shop",
        "status pod shop-1",
    ] {
        assert_eq!(column(&fleet.run(command).ok(), "POD"), ["shop-1"], "{command}");
    }
    assert_eq!(cells(&fleet.run("status -n prod --no-headers").ok())[0][0], "shop-1");
    assert_has(&fleet.run("pause deploy shop 30m").ok(), "paused for 30m");
    assert_eq!(fleet.run("version").ok(), fleet.run("--version").ok());
}

#[test]
fn the_help_has_the_commands_for_people_first_and_a_valid_example_for_each() {
    let help = run(&mut readylatch("--help")).ok();
    let (for_people, for_pods) = help.split_once("Commands that run in pods:").unwrap();
    assert!(for_people.contains("Commands:\n  status ") && !for_people.contains("\n  serve "));
    assert_has(for_pods, "\n  serve ");
    let commands = regex_lite::Regex::new(r"(?m)^  ([a-z]+)  ").unwrap();
    for name in commands.captures_iter(&help).map(|it| it[1].to_owned()).filter(|it| it != "help") {
        let help = run(&mut readylatch(&format!("{name} --help"))).ok();
        let (usage, example) = help.split_once("Example:\n  readylatch ").expect(&name);
        assert!(example.starts_with(&name), "{example}");
        let flags = example.split([' ', '\n']).take_while(|it| !["|", "--"].contains(it));
        flags
            .filter(|it| it.starts_with('-'))
            .for_each(|flag| assert_has(usage, &format!(" {flag}")));
    }
}
