//! An imitation of two meshes: their real iptables rules in the pod, and a stand-in for the proxy.
//!
//! Istio's agent and its rewriting of probes are not imitated, since inject turns that off.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    manifest::{
        SLOW_BOOT, app_of, container, has_sidecar, injected, pod, sidecar_list, sidecar_of,
    },
    namespace::{Namespace, Pod},
    release::{Release, admitted},
    support::process::run,
};

const EXCLUDED_PORTS: &str = "traffic.sidecar.istio.io/excludeInboundPorts";

/// Like a mesh's webhook, this reads the pod after inject, and puts its proxy first. The proxy's
/// hook holds the other containers back until the rules are in place.
fn start_in_mesh<'a>(
    namespace: &'a Namespace,
    mut pod: Value,
    (port, user, on_connection): (u16, u32, &str),
    rules: &[String],
) -> Pod<'a> {
    let mark = format!("{}-{}", namespace.name, pod["metadata"]["name"].as_str().unwrap());
    let mut proxy = container(
        "proxy",
        &["nc", "-ll", "-p", &port.to_string(), "-e", "sh", "-c", on_connection, &mark],
    );
    if sidecar_list() == "initContainers" {
        proxy["restartPolicy"] = "Always".into();
    }
    proxy["securityContext"]["runAsUser"] = user.into();
    let wait = ["sh", "-c", "until [ -e /tmp/rules ]; do sleep 0.2; done"];
    proxy["lifecycle"] = json!({"postStart": {"exec": {"command": wait}}});
    pod["spec"][sidecar_list()].as_array_mut().unwrap().insert(0, proxy);
    let pod = namespace.start(pod);
    let find = || run(Command::new("pgrep").args(["-of", &format!("^nc .* {mark}$")])).out;
    namespace.until("the proxy runs", || !find().is_empty());
    let pid = find().trim().to_owned();
    rules.iter().for_each(|rule| change_rules(&pid, &format!("-A {rule}")));
    std::fs::write(format!("/proc/{pid}/root/tmp/rules"), "").unwrap();
    pod
}

/// In the network of this process.
fn change_rules(pid: &str, change: &str) {
    let iptables = ["--target", pid, "--net", "iptables", "-t", "nat"];
    run(Command::new("nsenter").args(iptables).args(change.split(' '))).ok();
}

/// Under STRICT the proxy closes every plain connection.
fn start_in_istio(namespace: &Namespace, pod: Value) -> Pod<'_> {
    let excluded = pod["metadata"]["annotations"][EXCLUDED_PORTS].as_str().unwrap_or("15020");
    let rules = [
        &format!("PREROUTING -p tcp -m multiport --dports 15020,{excluded} -j RETURN"),
        "PREROUTING -p tcp -j REDIRECT --to-ports 15006",
        "OUTPUT -o lo -s 127.0.0.6 -j RETURN",
        "OUTPUT -o lo -p tcp ! -d 127.0.0.1 -m owner --uid-owner 1337 -j REDIRECT --to-ports 15006",
        "OUTPUT -o lo -j RETURN",
        "OUTPUT -m owner --uid-owner 1337 -j RETURN",
        "OUTPUT -p tcp -j REDIRECT --to-ports 15001",
    ];
    let rules = rules.map(String::from);
    start_in_mesh(namespace, pod, (15006, 1337, "exit"), &rules)
}

/// Under default-deny the proxy passes on only a GET of the path of an httpGet probe.
fn start_in_linkerd(namespace: &Namespace, mut pod: Value) -> Pod<'_> {
    let containers = [app_of(&mut pod).clone(), sidecar_of(&mut pod).clone()];
    let probes = containers.iter().flat_map(|it| [&it["livenessProbe"], &it["readinessProbe"]]);
    let paths = Vec::from_iter(probes.filter_map(|probe| probe["httpGet"]["path"].as_str()));
    let on_connection = format!(
        r#"read -r method path _; case $path in {}) printf '%s %s HTTP/1.0\r\n\r\n' $method $path | nc 127.0.0.1 7311;; *) printf 'HTTP/1.0 403 Forbidden\r\n\r\n';; esac; timeout 1 cat >/dev/null"#,
        paths.join("|")
    );
    let rules = [
        "PREROUTING -p tcp -m multiport --dports 4190,4191,4567,4568 -j RETURN",
        "PREROUTING -p tcp -j REDIRECT --to-ports 4143",
        "OUTPUT -m owner --uid-owner 2102 -j RETURN",
        "OUTPUT -o lo -j RETURN",
        "OUTPUT -p tcp -j REDIRECT --to-ports 4140",
    ];
    start_in_mesh(namespace, pod, (4143, 2102, &on_connection), &rules.map(String::from))
}

#[track_caller]
fn is_ready_and_protected(pod: &Pod) {
    pod.becomes_ready_after(0);
    pod.shell("touch /tmp/break");
    pod.becomes_ready_after(1);
    assert_eq!(pod.container("readylatch")["restartCount"], 0);
}

#[test]
#[ignore = "needs the throwaway node"]
fn under_istios_rules_a_pod_needs_our_annotation_even_if_it_runs_as_the_proxys_user() {
    let namespace = Namespace::unique();
    let [ours, without] = [("ours", "istio"), ("without", "none")].map(|(name, mesh)| {
        let mut pod = pod(name, SLOW_BOOT);
        pod["spec"]["securityContext"]["runAsUser"] = 1337.into();
        // The kubelet sends only 25 events of a pod, and the boot must leave some for liveness.
        app_of(&mut pod)["readinessProbe"]["periodSeconds"] = 5.into();
        start_in_istio(&namespace, injected(&format!("--style grpc --mesh {mesh}"), pod))
    });
    is_ready_and_protected(&ours);
    ours.gets_event("/live failed: connection refused");
    namespace.until("the other is killed", || without.restarts() > 0);
    assert_eq!(without.app()["ready"], false);
}

#[test]
#[ignore = "needs the throwaway node"]
fn under_linkerds_rules_a_pod_needs_the_http_style() {
    let namespace = Namespace::unique();
    let [ours, without] = [("ours", "linkerd"), ("without", "none")].map(|(name, mesh)| {
        start_in_linkerd(
            &namespace,
            injected(&format!("--style grpc --mesh {mesh}"), pod(name, SLOW_BOOT)),
        )
    });
    is_ready_and_protected(&ours);
    without.crash_loops();
}

#[test]
#[ignore = "needs the throwaway node"]
fn behind_a_firewall_that_admits_only_the_apps_port_the_exec_style_runs() {
    let namespace = Namespace::unique();
    let rules = ["PREROUTING -p tcp ! --dport 8080 -j REDIRECT --to-ports 1".into()];
    let pod = injected("--style exec", pod("ours", SLOW_BOOT));
    is_ready_and_protected(&start_in_mesh(&namespace, pod, (15006, 1337, "exit"), &rules));
}

/// The API server is in no mesh, so under STRICT it gets through only on a port that is excluded.
#[test]
#[ignore = "needs the throwaway node"]
fn under_istios_rules_the_api_server_reaches_the_webhook_by_the_charts_annotation() {
    let release = Release::prepare("helm");
    release.install("--set replicas=1");
    release.injects();
    let webhook = release.own.pods("app.kubernetes.io/component=webhook").remove(0);
    let excluded = webhook["metadata"]["annotations"][EXCLUDED_PORTS].as_str().unwrap();
    let pattern = format!("readylatch webhook .*--namespace={}", release.own.name);
    let pid = run(Command::new("pgrep").args(["-of", &pattern])).ok();
    let change = |change: &str| change_rules(pid.trim(), change);
    let is_injected = || has_sidecar(&admitted(&release.shop, &pod("a", 0)));
    // Istio's agent would take over the kubelet's probes of port 8080.
    change("-A PREROUTING -p tcp ! --dport 8080 -j REDIRECT --to-ports 15006");
    release.shop.until("the rules keep the API server out", || !is_injected());
    change(&format!("-I PREROUTING -p tcp -m multiport --dports {excluded} -j RETURN"));
    release.injects();
}
