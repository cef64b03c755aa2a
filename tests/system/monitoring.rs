//! The alerts, the dashboard and the PodMonitors in deploy/, under promtool and a real Prometheus.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    process::{Command, Stdio},
    time::Duration,
};

use regex_lite::Regex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has, becomes_true, http, in_project,
    process::{Running, readylatch, run, run_with_input},
    sidecar::Sidecar,
    wall_clock,
    webhook::{Controller, Webhook, api_answer, kubeconfig_of, listing},
};

const ALERTS: &str = include_str!("../../deploy/alerts.yaml");

fn promtool(arguments: &str) -> Command {
    let mut command = Command::new("promtool");
    command.args(arguments.split(' ')).current_dir(in_project(""));
    command
}

/// Those of the sidecars, of the webhook and of the controller.
fn pod_monitors() -> [Value; 3] {
    let documents = include_str!("../../deploy/podmonitor.yaml").split("\n---\n");
    let specs = documents.map(|text| serde_saphyr::from_str::<Value>(text).unwrap()["spec"].take());
    Vec::from_iter(specs).try_into().unwrap()
}

/// What the Prometheus Operator makes of a PodMonitor, for pods that we name.
fn scrape_config(monitor: &Value, pods: &[(&str, SocketAddr)]) -> Value {
    let endpoint = &monitor["podMetricsEndpoints"][0];
    let (relabel, pods) = (&endpoint["relabelings"][0], pods.iter());
    let copies_job = monitor["podTargetLabels"] == json!(["job-name"]);
    let job_of =
        |pod: &str| if copies_job && pod.starts_with("index-") { "index-29000000" } else { "" };
    json!({
        "job_name": relabel["replacement"],
        "honor_labels": endpoint["honorLabels"] == true,
        "relabel_configs": [{"target_label": relabel["targetLabel"], "replacement": relabel["replacement"]}],
        "static_configs": Vec::from_iter(pods.map(|(pod, address)| json!({
            "targets": [address],
            "labels": {"namespace": "prod", "pod": pod, "container": "readylatch", "job_name": job_of(pod)},
        }))),
    })
}

/// Its API server has one report, with marks, and one pod, whose containers have each restarted three times.
/// This returns when the controller has recorded those restarts.
fn controller() -> (Controller, App) {
    let mut report: Value =
        serde_json::from_str(include_str!("../fixtures/probereport-v1.json")).unwrap();
    let endings =
        [("a", "OOMKilled", ""), ("b", "Error", ""), ("c", "Error", "readylatch: liveness failed")];
    let statuses = endings.map(|(name, reason, message)| {
        let ending = json!({"exitCode": 1, "reason": reason, "message": message});
        json!({"name": name, "restartCount": 3, "lastState": {"terminated": ending}})
    });
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "shop", "uid": "d", "controller": true});
    // Only recent restarts are counted in the metrics, and the pod's age is all that dates the first two.
    let now = humantime::format_rfc3339_seconds(wall_clock()).to_string();
    let pod = json!({
        "metadata": {"namespace": "shop", "name": "shop-1", "uid": "p", "creationTimestamp": now, "ownerReferences": [owner]},
        "spec": {"initContainers": [{"name": "readylatch"}]},
        "status": {"containerStatuses": statuses},
    });
    report["metadata"]["resourceVersion"] = "1".into();
    let mut routes = listing(&[pod], &[report.clone()]);
    let path = "/apis/readylatch.internal/v1/namespaces/shop/probereports/deployment-shop";
    routes[path] = api_answer(&report);
    routes[format!("{path}?&fieldManager=readylatch")] = api_answer(&report);
    let api_server = App::with_routes(&routes);
    let controller = Controller::start(kubeconfig_of(&api_server.url("")).path());
    let has_recorded = || controller.get("/metrics").body.contains("restarts_total");
    assert!(becomes_true(Duration::from_secs(60), Duration::from_millis(200), has_recorded));
    (controller, api_server)
}

struct Prometheus {
    address: SocketAddr,
    _process: Running,
    _folder: TempDir,
}

impl Prometheus {
    fn start(scrape_configs: &[Value]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // The tests under promtool cover how long a rule waits before it fires.
        let rules = Regex::new(r" +for: \w+\n").unwrap().replace_all(ALERTS, "");
        fs::write(folder.path().join("rules"), &*rules).unwrap();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules"],
            "scrape_configs": scrape_configs,
        });
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        // No other test binds this address, so the port stays free.
        let address = TcpListener::bind("127.0.0.90:0").unwrap().local_addr().unwrap();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=config", "--storage.tsdb.path=data"]).current_dir(&folder);
        command.arg(format!("--web.listen-address={address}")).stderr(Stdio::null());
        Self { address, _process: Running::start(&mut command), _folder: folder }
    }

    /// Waits until the query gives a number, doing `meanwhile` before each attempt.
    #[track_caller]
    fn has_data(&self, query: &str, meanwhile: impl Fn()) {
        let encoded = String::from_iter(url::form_urlencoded::byte_serialize(query.as_bytes()));
        let mut body = String::new();
        let has_data = becomes_true(Duration::from_secs(60), Duration::from_millis(200), || {
            meanwhile();
            let answer =
                http::request(self.address, &format!("GET /api/v1/query?query={encoded}"), "");
            body = answer.map(|answer| answer.body).unwrap_or_default();
            body.matches(r#""value":["#).count() > body.matches("NaN").count()
        });
        assert!(has_data, "{query} gave {body}");
    }
}

#[test]
fn promtool_accepts_the_metrics_and_each_alert_fires_only_when_it_should() {
    let app = App::answering(503, "");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    sidecar.get("/readyz");
    app.answer(200, "");
    sidecar.get("/readyz");
    for metrics in [
        sidecar.get("/metrics"),
        Webhook::start("").get("/metrics"),
        controller().0.get("/metrics"),
    ] {
        run_with_input(&mut promtool("check metrics"), metrics.body.as_bytes()).ok();
    }
    run(&mut promtool("check rules deploy/alerts.yaml")).ok();
    run(&mut promtool("test rules tests/system/alerts-test.yaml")).ok();
    assert!(ALERTS.matches("- alert:").count() <= 10);
    for alert in Regex::new(r"alert: (\w+)").unwrap().captures_iter(ALERTS) {
        assert_has(include_str!("alerts-test.yaml"), &format!("alertname=\"{}\"", &alert[1]));
    }
}

#[test]
fn every_query_of_the_dashboard_and_every_selector_of_the_alerts_finds_real_series() {
    let (app, webhook) = (App::answering(200, ""), Webhook::start(""));
    let held = Sidecar::start(&format!(
        "--live {0} --ready {0} --depends-on {0} --max-hold 2m",
        app.url("/")
    ));
    let healthy = App::answering(200, "");
    let (restarting, no_result) =
        (Sidecar::start(&format!("--ready {}", healthy.url("/"))), Sidecar::start(""));
    held.get("/readyz");
    app.answer(503, "");
    no_result.probe("live -- true").ok();
    no_result.probe("live -- no-such-program").ok();
    let [of_sidecars, of_webhook, of_controller] = pod_monitors();
    let (controller, _api_server) = controller();
    let pods = [
        ("held", &held),
        ("shop-5d9c7b6f4-b4m9t", &restarting),
        ("no-result", &no_result),
        ("index-29000000-3-b4m9t", &held),
    ];
    let prometheus = Prometheus::start(&[
        scrape_config(&of_sidecars, &pods.map(|(name, sidecar)| (name, sidecar.address))),
        scrape_config(&of_webhook, &[("webhook", webhook.health)]),
        scrape_config(&of_controller, &[("controller", controller.health)]),
    ]);
    let traffic = || {
        ["/readyz", "/livez"].into_iter().for_each(|route| drop(held.get(route)));
        restarting.post("/poststart");
        assert_eq!(no_result.probe("live -- false").code, 1);
        no_result.probe("live -- no-such-program").ok();
        restarting.get("/readyz");
        webhook.mutate("no review").unwrap();
    };

    let dashboard: Value =
        serde_json::from_str(include_str!("../../deploy/dashboard.json")).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let panels = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let variables = list(&dashboard["templating"]["list"]).into_iter().skip(1);
    let in_label_values = Regex::new(r"^label_values\((.*), \w+\)$").unwrap();
    let queries = (panels
        .map(|target| target["expr"].as_str().unwrap().replace(" or vector(0)", "")))
    .chain(variables.map(|it| in_label_values.replace(it["query"].as_str().unwrap(), "$1").into()));
    for query in queries {
        let query = query.replace("$namespace", "prod|shop").replace("$pod", ".*");
        prometheus.has_data(&query.replace("$__rate_interval", "1m"), traffic);
    }
    let by_workload =
        list(&dashboard["panels"]).into_iter().find(|it| it["title"] == "Time to ready");
    let query =
        by_workload.unwrap()["targets"][0]["expr"].as_str().unwrap().replace("$namespace", "prod");
    let two_lines = format!("count({}) == 2", query.replace("$pod", "held|shop-.*"));
    prometheus.has_data(&two_lines, traffic);
    for workload in ["shop", "index"] {
        let is_it = format!(
            r#"and on (workload) label_replace(vector(1), "workload", "{workload}", "", "")"#
        );
        prometheus.has_data(&format!("{} {is_it}", query.replace("$pod", ".*")), traffic);
    }
    for selector in Regex::new(r"readylatch_\w+(\{[^}]*\})?|up\{[^}]*\}").unwrap().find_iter(ALERTS)
    {
        prometheus.has_data(selector.as_str(), traffic);
    }
    let firing = r#"ALERTS{alertname="ReadylatchLivenessHeld", namespace="prod", hold="dependency_down", alertstate="firing"}"#;
    prometheus.has_data(firing, traffic);
    let firing = r#"ALERTS{alertname="ReadylatchRestartLoop", namespace="shop", workload="deployment/shop", container="a"}"#;
    prometheus.has_data(firing, traffic);
    prometheus
        .has_data(r#"ALERTS{alertname="ReadylatchCheckHasNoResult", pod="no-result"}"#, traffic);
}

#[test]
fn the_pod_monitors_name_the_ports_and_labels_that_pods_really_have() {
    let [of_sidecars, of_webhook, of_controller] = pod_monitors();
    let port =
        |monitor: &Value| monitor["podMetricsEndpoints"][0]["port"].as_str().unwrap().to_owned();
    let injected = run(readylatch("inject").arg(in_project("deploy/kustomize/slow-app.yaml"))).ok();
    let injected: Value = serde_saphyr::from_str(&injected).unwrap();
    let ports = &injected["spec"]["template"]["spec"]["initContainers"][0]["ports"];
    assert_eq!(ports[0]["name"], port(&of_sidecars));

    for (file, monitor) in [("webhook", of_webhook), ("controller", of_controller)] {
        let only = &format!("-s=templates/{file}.yaml");
        let chart = ["template", &in_project("deploy/chart"), "--set=image=a", only];
        let chart = run(Command::new("helm").args(chart)).ok();
        assert_has(&chart, &format!("{{name: {}, containerPort: 8080", port(&monitor)));
        for (key, value) in monitor["selector"]["matchLabels"].as_object().unwrap() {
            assert_has(&chart, &format!("        {key}: {}\n", value.as_str().unwrap()));
        }
    }
}
