//! `deploy/chart`, as Helm 3 and 4 render it.

use std::{collections::BTreeSet, process::Command};

use serde_json::{Value, json};

use crate::support::{
    assert_has, in_project,
    process::{Ran, readylatch, run, run_with_input},
    webhook::Webhook,
};

fn render(helm: &str, flags: &str, values: &Value) -> Ran {
    let mut command = Command::new(helm);
    command.args([
        "template",
        "readylatch",
        &in_project("deploy/chart"),
        "-n",
        "ours",
        "--set",
        "image=ours:1",
        "-f",
        "-",
    ]);
    run_with_input(command.args(flags.split_whitespace()), values.to_string().as_bytes())
}

fn objects(flags: &str, values: &Value) -> Vec<Value> {
    serde_saphyr::from_multiple(&render("helm", flags, values).ok()).unwrap()
}

fn arguments(objects: &[Value]) -> Vec<String> {
    arguments_of("readylatch", objects)
}

fn arguments_of(name: &str, objects: &[Value]) -> Vec<String> {
    let is_it = |it: &&Value| it["kind"] == "Deployment" && it["metadata"]["name"] == name;
    let deployment = objects.iter().find(is_it).unwrap();
    serde_json::from_value(deployment["spec"]["template"]["spec"]["containers"][0]["args"].clone())
        .unwrap()
}

#[test]
fn every_render_is_the_same_and_has_neither_a_key_nor_a_ca_bundle() {
    let renders = ["helm", "helm", "helm3"].map(|helm| {
        run(Command::new(helm).args([
            "lint",
            "--strict",
            "--set",
            "image=a",
            &in_project("deploy/chart"),
        ]))
        .ok();
        render(helm, "--kube-version 1.34.0", &json!({})).ok()
    });
    assert_eq!(renders[0], renders[1]);
    let [by_4, _, by_3] =
        renders.each_ref().map(|text| serde_saphyr::from_multiple::<Value>(text).unwrap());
    assert_eq!(by_3, by_4);
    assert!(!renders[0].contains("caBundle") && !renders[0].contains("\ndata:"));
}

#[test]
fn each_setting_of_inject_has_a_default_that_reaches_the_webhook() {
    let flags = regex_lite::Regex::new(r"(?m)^ +--([a-z-]+)").unwrap();
    let help = run(&mut readylatch("inject --help")).ok();
    let names = flags.captures_iter(&help).map(|found| found[1].to_owned());
    let settings = BTreeSet::from_iter(
        names.filter(|name| !["diff", "patch", "strict"].contains(&name.as_str())),
    );
    let values: Value =
        serde_saphyr::from_str(include_str!("../../deploy/chart/values.yaml")).unwrap();
    let schema: Value =
        serde_json::from_str(include_str!("../../deploy/chart/values.schema.json")).unwrap();
    for listed in [&values["defaults"], &schema["properties"]["defaults"]["properties"]] {
        assert_eq!(BTreeSet::from_iter(listed.as_object().unwrap().keys().cloned()), settings);
    }

    let defaults = json!({"port": 7400, "observe": true, "cpu-limit": 0.5, "depends-on": ["tcp://a:1", "tcp://b:1"], "on-kill": ["a", "$(B)"], "hold-when": [], "standby": false});
    let values = json!({"defaults": defaults, "sidecarPullSecrets": ["s"], "excludeNamespaces": ["n"], "allowImageAnnotation": true, "readNamespaceRules": false, "backOut": false});
    let objects = objects("--kube-version 1.28.0", &values);
    let flags = arguments(&objects)[6..].join(" ");
    assert_eq!(arguments_of("readylatch-controller", &objects)[2..].join(" "), flags);
    assert!(!json!(objects).to_string().contains(r#"["pods"],"verbs":["list","watch","delete"]"#));
    assert_eq!(
        flags,
        "--namespace=ours --allow-image-annotation --exclude-namespace=n --pull-secret=s --cpu-limit=0.5 --depends-on=tcp://a:1,tcp://b:1 \
         --image=ours:1 --layout=classic --observe=true --on-kill=[\"a\",\"$$(B)\"] --port=7400 --standby=false"
    );
    assert_eq!(Webhook::start(&flags).get("/readyz").code, 200);
}

#[test]
fn the_webhook_reads_the_rules_of_a_namespace_by_default() {
    let objects = objects("", &json!({}));
    assert!(arguments(&objects).contains(&"--read-namespace-rules".into()));
    assert_has(&json!(objects).to_string(), "limitranges");
}

#[test]
fn with_cert_manager_the_webhook_can_do_without_rights_and_a_token() {
    let objects = objects(
        "",
        &json!({"tls": {"mode": "cert-manager"}, "readNamespaceRules": false, "controller": {"enabled": false}}),
    );
    let kinds = BTreeSet::from_iter(objects.iter().map(|it| it["kind"].as_str().unwrap()));
    let expected = "Certificate Deployment Issuer MutatingWebhookConfiguration Pod PodDisruptionBudget Service ServiceAccount";
    assert_eq!(Vec::from_iter(kinds).join(" "), expected);
    for part in [
        r#""automountServiceAccountToken":false"#,
        r#""cert-manager.io/inject-ca-from":"ours/readylatch-tls""#,
        r#""dnsNames":["readylatch.ours.svc"],"secretName":"readylatch-tls""#,
        r#""secret":{"secretName":"readylatch-tls"}"#,
    ] {
        assert_has(&json!(objects).to_string(), part);
    }
}

#[test]
fn a_mesh_leaves_our_ports_alone_unless_the_values_say_otherwise() {
    let objects = objects(
        "",
        &json!({"port": 9443, "podAnnotations": {"config.linkerd.io/skip-inbound-ports": "1"}}),
    );
    for (name, port) in [("readylatch", "9443"), ("readylatch-controller", "8080")] {
        let is_it = |it: &&Value| it["kind"] == "Deployment" && it["metadata"]["name"] == name;
        let metadata = &objects.iter().find(is_it).unwrap()["spec"]["template"]["metadata"];
        let expected = json!({
            "traffic.sidecar.istio.io/excludeInboundPorts": port,
            "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports": port,
            "config.linkerd.io/skip-inbound-ports": "1",
        });
        assert_eq!(metadata["annotations"], expected);
    }
}

/// The pod that checks the values before Helm changes anything.
fn check_in(objects: &[Value]) -> Option<&Value> {
    objects.iter().find(|it| it["metadata"]["labels"]["app.kubernetes.io/component"] == "check")
}

/// Runs that pod's command.
fn verdict_on(values: &Value) -> Ran {
    let objects = objects("", values);
    let check = check_in(&objects).unwrap();
    let arguments = check["spec"]["containers"][0]["args"].as_array().unwrap();
    run(readylatch("").args(arguments.iter().map(|it| it.as_str().unwrap())))
}

#[test]
fn what_the_schema_cannot_judge_is_checked_by_a_pod_with_a_name_for_each_set_of_values() {
    for (values, name) in [
        (json!({"defaults": {"memory-request": "1Gi", "memory-limit": "64Mi"}}), "memory-request"),
        (json!({"defaults": {"max-hold": "53w"}}), "max-hold"),
        (json!({"defaults": {"image": "a b"}}), "image"),
        (json!({"defaults": {"live": "http://:99999/"}}), "live"),
        (json!({"defaults": {"on-kill": r#"["a",1]"#}}), "on-kill"),
        (json!({"tls": {"caLifetime": "10s"}}), "ca-lifetime"),
    ] {
        let verdict = verdict_on(&values);
        assert_eq!(verdict.code, 2);
        assert_has(&verdict.err, name);
    }
    assert_eq!(verdict_on(&json!({"defaults": {"max-hold": "52w"}})).code, 0);
    let name = |defaults| {
        let objects = objects("", &json!({"defaults": defaults}));
        check_in(&objects).map(|it| it["metadata"]["name"].clone())
    };
    assert_eq!(name(json!({})), None);
    assert_eq!(name(json!({"port": 7400})), name(json!({"port": 7400})));
    assert_ne!(name(json!({"port": 7400})), name(json!({"port": 7401})));
}

#[test]
fn helm_refuses_by_name_the_defaults_that_the_webhook_would_refuse_and_no_others() {
    for (name, values) in [
        ("hold-when", &["bussy", "busy", "busy, progress", "none", "none,busy"][..]),
        (
            "enforce-after",
            &["30", "5M", "soon", "1h30m", "1h 30min", "never", "0s", "1.5h", "365d", "366d", "2y"],
        ),
        ("enforce-if-idle", &["0s", "10s", "never"]),
        ("progress-pattern", &["(", "(?=a)", r"step (\d+)"]),
        ("style", &["htp", "alive=exec", "grpc", "live=exec,readiness=grpc"]),
        ("probes", &["all", "live,startup", "live,"]),
        ("containers", &["App", "a,b-1"]),
        ("port", &["80", "1023", "1024", "http", "7400", "65535", "65999", "70000"]),
        ("cpu-limit", &["1 core", "0", "0.5", "50m", "none"]),
        ("memory-limit", &["32m", "32MB", "32", "32Ki", "32768Ki", "32Mi", "1G", "none"]),
        ("depends-on", &["db:5432", "tcp://db", "postgres://db:1", "TCP://a:1,tcp://b:1", "none"]),
        ("progress", &["active", "activity", "file:///a"]),
        (
            "live",
            &["activity", "exec:true", r#"exec:["true"]"#, "exec:[", "grpc://:1", "http://:1/"],
        ),
        ("ready", &["http://db:80/", "tcp://db:1", "http://localhost:80", "tcp://[::1]:1"]),
        ("controller", &["a:b", "a", "a:1", "[::1]:1"]),
        ("on-kill", &["jcmd 1", "[]", r#"["a"]"#, "none"]),
    ] {
        for value in values {
            let by_helm = render("helm3", "", &json!({"defaults": {name: value}}));
            let by_us = run_with_input(readylatch("inject").arg(format!("--{name}={value}")), b"");
            assert_eq!(by_helm.code == 0, by_us.code == 0, "{name}={value}: {}", by_helm.err);
            assert!(by_helm.code == 0 || by_helm.err.contains(name), "{}", by_helm.err);
        }
    }
}

#[test]
fn values_that_cannot_work_are_refused() {
    for (flags, words) in [
        ("--set image=", "set image to"),
        ("--set defaults.styl=grpc", "styl"),
        ("--set defaults.hold-when=bussy", "hold-when"),
        ("--set defaults.layout=modern", "layout"),
        ("--set excludeNamespaces=null", "excludeNamespaces"),
        ("--set healthPort=10250", "have to differ"),
        ("--set hostNetwork=true", "the kubelet has 10250"),
        ("--set tls.mode=secret", "needs tls."),
    ] {
        for helm in ["helm", "helm3"] {
            let ran = render(helm, flags, &json!({}));
            assert_has(&ran.err, words);
            assert_ne!(ran.code, 0);
        }
    }
}
