//! Each peer is one process with no access log, and gets a new connection on both legs.

use std::{
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use super::{cpu_for_each, median, mib, start_app};
use crate::support::{
    becomes_true, http,
    process::{Running, readylatch, status_of},
    sidecar::Sidecar,
    sleep_ms,
};

const NAMES: [&str; 4] = ["readylatch", "nginx", "HAProxy", "blackbox-exporter"];
const STARTS: usize = 31;
const ROUNDS: usize = 40;
const PROBES_A_ROUND: u32 = 250;
const PROBES_BEFORE_MEMORY: usize = 2000;

struct Proxy {
    process: Running,
    address: SocketAddr,
    request: String,
    started_in: Duration,
}

fn command(name: &str, listen: SocketAddr, app: SocketAddr, folder: &Path) -> Command {
    let (line, config) = match name {
        "nginx" => (
            "nginx -e stderr -p . -c config".into(),
            format!(
                "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; \
                 server {{ listen {listen}; location / {{ proxy_pass http://{app}; }} }} }}"
            ),
        ),
        "HAProxy" => (
            "haproxy -db -f config".into(),
            format!(
                "global\n nbthread 1\n maxconn 512\nlisten probes\n mode http\n bind {listen}\n \
                 option httpclose\n timeout connect 1s\n timeout client 1s\n timeout server 1s\n \
                 server app {app}\n"
            ),
        ),
        "blackbox-exporter" => (
            format!(
                "prometheus-blackbox-exporter --config.file=config --web.listen-address={listen}"
            ),
            "modules: {http_2xx: {prober: http}}".into(),
        ),
        _ => {
            return readylatch(&format!(
                "serve --listen {listen} --ready http://{app}/readyz --reuse-for 0s"
            ));
        }
    };
    std::fs::write(folder.join("config"), config).unwrap();
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(folder);
    command
}

impl Proxy {
    fn start(name: &str, app: SocketAddr) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let request = match name {
            "blackbox-exporter" => format!("GET /probe?target=http://{app}/readyz"),
            _ => "GET /readyz".into(),
        };
        let mut command = command(name, address, app, folder.path());
        let started = Instant::now();
        let process = Running::start(command.stderr(Stdio::null()));
        let answers = || http::request(address, &request, "").is_ok_and(|a| a.code == 200);
        assert!(
            becomes_true(Duration::from_secs(10), Duration::from_micros(50), answers),
            "{name}"
        );
        Self { process, address, request, started_in: started.elapsed() }
    }

    fn probe(&self) {
        let answer = http::request(self.address, &self.request, "").unwrap();
        assert!(answer.code == 200 && !answer.body.contains("probe_success 0"));
    }
}

pub(crate) fn compare() {
    let app = start_app(|| {});
    let start_ms = |name| Proxy::start(name, app).started_in.as_secs_f64() * 1e3;
    let starts: Vec<_> = (0..STARTS).map(|_| NAMES.map(start_ms)).collect();
    let proxies = NAMES.map(|name| Proxy::start(name, app));
    (0..PROBES_BEFORE_MEMORY).for_each(|_| proxies.iter().for_each(Proxy::probe));
    let memory = |field| proxies.each_ref().map(|proxy| mib(&proxy.process, field));
    let (resident, anonymous) = (memory("VmRSS"), memory("RssAnon"));
    let cpu = |proxy: &Proxy| cpu_for_each(&proxy.process, PROBES_A_ROUND, |_| proxy.probe());
    let rounds: Vec<_> = (0..ROUNDS).map(|_| proxies.each_ref().map(cpu)).collect();

    let medians =
        |runs: &[[f64; 4]]| std::array::from_fn(|n| median(runs.iter().map(|run| run[n])));
    println!("| | {} | ratio to the best peer |\n|---|---|---|---|---|---|", NAMES.join(" | "));
    for (title, figures) in [
        ("resident memory, MiB", resident),
        ("of which anonymous, MiB", anonymous),
        ("CPU for one probe, µs", medians(&rounds)),
        ("exec to first answer, ms", medians(&starts)),
    ] {
        let best = figures[1..].iter().copied().fold(f64::MAX, f64::min);
        let cells = figures.map(|figure| format!("{figure:.2}")).join(" | ");
        println!("| {title} | {cells} | {:.2} |", figures[0] / best);
    }

    supervised(app);
    println!(
        "binary: {:.2} MiB",
        std::fs::metadata(readylatch("serve").get_program()).unwrap().len() as f64 / 1_048_576.0
    );
}

/// The two processes share the binary's pages, so only their anonymous memory adds up.
fn supervised(app: SocketAddr) {
    let sidecar = Sidecar::start(&format!("--ready http://{app}/readyz --reuse-for 0s"));
    (0..PROBES_BEFORE_MEMORY).for_each(|_| assert_eq!(sidecar.get("/readyz").code, 200));
    let worker = sidecar.process.child().unwrap().as_raw_nonzero().get().unsigned_abs();
    let [parent, worker] =
        [sidecar.process.0.id(), worker].map(|id| status_of(id, "RssAnon") as f64 / 1024.0);
    println!(
        "anonymous memory with --supervise: {parent:.2} MiB, and {worker:.2} MiB in its worker"
    );
    // The timer of the last connection's idle limit has to run out first.
    sleep_ms(6000);
    let field = "voluntary_ctxt_switches";
    let wake_ups = || sidecar.process.status(field) + sidecar.worker_status(field);
    let before = wake_ups();
    sleep_ms(30_000);
    println!("wake-ups of both in an idle second: {:.2}", (wake_ups() - before) as f64 / 30.0);
}
