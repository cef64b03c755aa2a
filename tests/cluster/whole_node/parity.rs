//! Puts the same apps before a native probe and before us.

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, container, injected, pod, push, sidecar_of, with},
    namespace::Namespace,
    support::cases::{self, Case, KUBELET_PORTS, SIDECAR_PORTS},
};

type Requests = Vec<Vec<String>>;

/// We mirror 1.34. Each of these cases gets another verdict or request from the kubelet of that
/// minor release, and from older ones. docs/checks.md lists them.
const OLDER_KUBELETS: [(u32, &str); 9] = [
    (25, "header-repeated"),
    (25, "request-agent-twice"),
    (25, "request-order"),
    (29, "informational-many"),
    (29, "header-without-name"),
    (29, "length-empty"),
    (29, "chunked-bare-newlines"),
    (29, "redirect-name-in-brackets"),
    (29, "redirect-ipv4-in-brackets"),
];

/// One pod: the apps, a sidecar with a gate for each case, and a container for each native probe.
fn pod_with(cases: &[Case]) -> Value {
    let started = json!({"exec": {"command": ["true"]}, "periodSeconds": 60});
    let fields =
        json!({"command": ["test-app", "cases"], "readinessProbe": null, "livenessProbe": started});
    let mut pod = injected("--probes live", with(pod("cases", 0), fields));
    app_of(&mut pod)["livenessProbe"].take();
    app_of(&mut pod)["lifecycle"].take();
    // Or else containerd takes minutes to stop so many containers.
    pod["spec"]["shareProcessNamespace"] = false.into();
    let sidecar = sidecar_of(&mut pod);
    let config = cases::config(cases, |n| SIDECAR_PORTS + n as u16);
    let mut variables = sidecar["env"].as_array_mut().unwrap().iter_mut();
    variables.find(|it| it["name"] == "READYLATCH_CONFIG_INLINE").unwrap()["value"] =
        config.replace('$', "$$").into();
    push(&mut sidecar["args"], "--timeout=1s".into());
    push(&mut sidecar["args"], "--retries=0".into());
    for (n, case) in cases.iter().enumerate() {
        let mut probed = container(&format!("case-{n}"), &["sleep", "1d"]);
        probed["readinessProbe"] = case.handler(KUBELET_PORTS + n as u16);
        push(&mut pod["spec"]["containers"], probed);
    }
    pod
}

#[test]
fn every_case_gets_the_same_verdict_and_the_same_requests_from_the_kubelet_and_from_us() {
    let namespace = Namespace::with_the_node_to_itself();
    let cases = cases::all();
    let pod = namespace.start(pod_with(&cases));
    namespace.until("every container runs", || {
        pod.container(&format!("case-{}", cases.len() - 1))["started"] == true
    });
    let node =
        namespace.get(&format!("node/{}", pod.object()["spec"]["nodeName"].as_str().unwrap()));
    let release = node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap();
    let minor: u32 = release.split('.').nth(1).unwrap().parse().unwrap();
    let ask_each = format!(
        "for n in $(seq 0 {}); do /readylatch/readylatch probe ready --timeout 9s \
         --state-dir /readylatch --container case-$n >/dev/null; echo $?; done",
        cases.len() - 1
    );
    // A busy machine can turn any pass into a timeout, on either side, so a pass counts once seen.
    let mut passed = vec![[false; 2]; cases.len()];
    let mut differences = Vec::new();
    for _ in 0..12 {
        let ours = pod.shell(&ask_each);
        let native = pod.object()["status"]["containerStatuses"].take();
        let requests: [Vec<Requests>; 2] =
            serde_json::from_str(&pod.shell("cat /tmp/requests.json")).unwrap();
        differences.clear();
        for ((n, case), exit_code) in cases.iter().enumerate().zip(ours.lines()) {
            let mut statuses = native.as_array().unwrap().iter();
            let status = statuses.find(|status| status["name"] == format!("case-{n}")).unwrap();
            passed[n][0] |= status["ready"] == true;
            passed[n][1] |= exit_code == "0";
            let [theirs, ours] = [(0, KUBELET_PORTS), (1, SIDECAR_PORTS)]
                .map(|(side, first)| one_probe(&requests[side][n], first + n as u16));
            let is_same = passed[n][0] == passed[n][1] && theirs == ours;
            let is_older = OLDER_KUBELETS.iter().any(|it| minor <= it.0 && it.1 == case.name);
            // Either way, one side has to give the verdict that was recorded.
            if passed[n][usize::from(is_older)] != case.kubelet.ready
                || is_same == (is_older || case.differs.is_some())
            {
                let [kubelet, us] = passed[n];
                differences.push(format!(
                    "{}: recorded {}\n  kubelet {kubelet} {theirs:?}\n  us      {us} {ours:?}",
                    case.name, case.kubelet.ready
                ));
            }
        }
        if differences.is_empty() {
            break;
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// A request and the redirects that it led to, less the port and the kubelet's version. The longest
/// chain counts, since a busy machine can cut one short.
fn one_probe(requests: &Requests, port: u16) -> Requests {
    let chains = requests.chunk_by(|_, next| next.iter().any(|line| line.starts_with("Referer: ")));
    let chain = chains.rev().max_by_key(|chain| chain.len()).unwrap_or_default().iter();
    let plain = |line: &String| match line.split_once("kube-probe/") {
        Some((before, _)) => format!("{before}kube-probe"),
        None => line.replace(&format!(":{port}"), ":PORT"),
    };
    chain.map(|request| request.iter().map(plain).collect()).collect()
}
