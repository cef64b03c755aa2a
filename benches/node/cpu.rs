//! What each kind of probe costs the node, and which process spends it.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    manifest::{pod, with},
    namespace::Namespace,
    read_number,
    support::{median, process::status_of},
    variant,
};

const PODS: usize = 10;
/// A multiple of the periods of the kubelet's own upkeep, so that each window has as much of it.
const WINDOW_SECONDS: u64 = 30;
/// From a pod's start. The first window comes before this, and the second after it.
const FIRST_PROBE_SECONDS: u64 = 55;
const CGROUPS: &str = "/sys/fs/cgroup/cpuacct";
/// These share our node, but not a real one.
const CONTROL_PLANE: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller", "kube-scheduler"];
/// The HTTP, TCP and exec probes of 304 workloads from public charts.
const PUBLIC_MIX: [f64; 3] = [346.0, 140.0, 148.0];

/// Milliseconds of the whole node, and of these the kubelet's, the sidecars' and the apps'. The rest
/// is mostly the container runtime's.
type Cpu = [f64; 4];

/// The ID, the name and the binary of each process.
fn processes() -> impl Iterator<Item = (u32, String, String)> {
    fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let read = |name| fs::read_to_string(entry.path().join(name)).ok();
        Some((
            entry.file_name().to_str()?.parse().ok()?,
            read("comm")?.trim().into(),
            fs::read_link(entry.path().join("exe")).ok()?.to_str()?.into(),
        ))
    })
}

fn used_so_far() -> Cpu {
    let of_process = |id: u32| -> f64 {
        let threads = fs::read_dir(format!("/proc/{id}/task")).unwrap().flatten();
        threads
            .filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok())
            .map(|it| crate::first_number(&it))
            .sum()
    };
    let of_cgroup = |path: &str| {
        read_number(Path::new(CGROUPS).join(path).join("cpuacct.usage").to_str().unwrap())
    };
    let [mut control_plane, mut kubelet, mut sidecars] = [0.0; 3];
    for (id, name, binary) in processes() {
        match name.as_str() {
            "kubelet" => kubelet += of_process(id),
            "readylatch" if binary == "/usr/local/bin/readylatch" => sidecars += of_process(id),
            name if CONTROL_PLANE.contains(&name) => control_plane += of_process(id),
            _ => {}
        }
    }
    let node = of_cgroup("") - control_plane - of_process(std::process::id());
    [node, kubelet, sidecars, of_cgroup("kubepods") - sidecars].map(|nanos| nanos / 1e6)
}

/// The CPU in a second before the pods' probes begin, and the CPU that one probe then adds. The
/// handler gets a word that makes a pod's two probes differ, so that they share no check.
fn measure(flags: Option<&str>, handler: fn(&str) -> Value) -> [Cpu; 2] {
    let namespace = Namespace::unique();
    let probe = |word| {
        let mut probe = handler(word);
        (probe["periodSeconds"], probe["initialDelaySeconds"]) =
            (1.into(), FIRST_PROBE_SECONDS.into());
        probe
    };
    let fields = json!({"command": ["test-app", "quiet"], "readinessProbe": probe("ready"), "livenessProbe": probe("live")});
    let created = Instant::now();
    for n in 0..PODS {
        namespace.start(variant(flags, with(pod(&format!("p{n}"), 0), fields.clone())));
    }
    let window_from = |second| {
        thread::sleep(
            (created + Duration::from_secs(second)).saturating_duration_since(Instant::now()),
        );
        let before = used_so_far();
        thread::sleep(Duration::from_secs(WINDOW_SECONDS));
        less(used_so_far(), before, WINDOW_SECONDS as f64)
    };
    let [unprobed, probed] =
        [FIRST_PROBE_SECONDS - WINDOW_SECONDS, FIRST_PROBE_SECONDS + 15].map(window_from);
    namespace.kubectl("wait pods --all --for condition=Ready --timeout 0");
    assert_eq!(namespace.restarts(), 0);
    let residents =
        processes().filter(|(.., binary)| binary == "/readylatch/readylatch").map(|(id, ..)| id);
    if let Some(id) = residents.min() {
        println!("(a resident has {} KiB of private memory)", status_of(id, "RssAnon"));
    }
    [unprobed, less(probed, unprobed, 2.0 * PODS as f64)]
}

fn less(more: Cpu, fewer: Cpu, divisor: f64) -> Cpu {
    [0, 1, 2, 3].map(|part| (more[part] - fewer[part]) / divisor)
}

pub(crate) fn probe_cost() {
    let http: fn(&str) -> Value =
        |word| json!({"httpGet": {"path": format!("/{word}"), "port": 8080}});
    let tcp: fn(&str) -> Value =
        |word| json!({"tcpSocket": {"port": if word == "live" { 8080 } else { 9090 }}});
    let exec: fn(&str) -> Value = |word| json!({"exec": {"command": ["true", word]}});
    println!(
        "\n| ms for one probe | node | kubelet | sidecar | app's container |\n|---|---|---|---|---|"
    );
    let row = |name: &str, cpu @ [node, kubelet, sidecar, app]: Cpu| {
        println!("| {name} | {node:.2} | {kubelet:.2} | {sidecar:.2} | {app:.2} |");
        cpu[0]
    };
    let mut unprobed = [Vec::new(), Vec::new()];
    let mut cost = |name, flags: Option<&str>, handler| {
        let [idle, for_a_probe] = measure(flags, handler);
        unprobed[usize::from(flags.is_some())].push(idle);
        row(name, for_a_probe)
    };
    let [[native_http, our_http], [native_tcp, our_tcp], [native_exec, wrapped]] = [
        (["httpGet, native", "httpGet, through us"], http),
        (["tcpSocket, native", "tcpSocket, through us"], tcp),
        (["exec, native", "exec, wrapped"], exec),
    ]
    .map(|([native, ours], handler)| [cost(native, None, handler), cost(ours, Some(""), handler)]);
    let resident = cost("exec, resident", Some("--exec-probes resident"), exec);
    cost("httpGet, in the grpc style", Some("--style grpc"), http);
    let [bare, with_sidecar] =
        unprobed.map(|all| [0, 1, 2, 3].map(|part| median(all.iter().map(|it| it[part]))));
    let upkeep =
        row("a second of a sidecar that gets no probe", less(with_sidecar, bare, PODS as f64));

    let mix = |costs: [f64; 3]| {
        costs.iter().zip(PUBLIC_MIX).map(|(cost, count)| cost * count).sum::<f64>()
    };
    let native_mix = mix([native_http, native_tcp, native_exec]);
    println!("\nof native: httpGet {:.2}", our_http / native_http);
    for (name, exec) in [("wrapped", wrapped), ("resident", resident)] {
        let ours = mix([our_http, our_tcp, exec]);
        println!(
            "{name}: exec {:.2}, the public mix {:.2}, and {:.2} with the upkeep of 304 sidecars at a period of 10 s",
            exec / native_exec,
            ours / native_mix,
            (ours + 304.0 * 10.0 * upkeep) / native_mix
        );
    }
}
