//! Many containers, and many callers.

use std::{
    io::Write,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::{Map, json};

use super::{cpu_for_each, median, mib, start_app};
use crate::support::{
    crowd::{self, OPENINGS},
    http,
    sidecar::{Sidecar, serve},
    sleep_ms,
};

const CROWD: usize = 3000;
const FLOODERS: usize = 32;
const SIEGE: Duration = Duration::from_secs(8);

pub(crate) fn containers() {
    let check = json!([{"httpGet": {"port": start_app(|| {}).port()}}]);
    let sidecars = [1, 10, 25, 50].map(|count| {
        let gates = (0..count).map(|n| (format!("c{n}"), json!({"readiness": check})));
        let config = json!({"version": 1, "containers": Map::from_iter(gates)});
        (
            count,
            Sidecar::spawn(
                alone("--reuse-for 0s").env("READYLATCH_CONFIG_INLINE", config.to_string()),
            ),
        )
    });
    let cpu = |(count, sidecar): &(u32, Sidecar)| {
        cpu_for_each(&sidecar.process, 250, |n| {
            assert_eq!(sidecar.get(&format!("/readyz?container=c{}", n % count)).code, 200);
        })
    };
    let rounds: Vec<_> = (0..20).map(|_| sidecars.each_ref().map(cpu)).collect();
    println!("| containers | anonymous memory, MiB | CPU for one probe, µs |\n|---|---|---|");
    for (n, (count, sidecar)) in sidecars.iter().enumerate() {
        let cpu = median(rounds.iter().map(|round| round[n]));
        println!("| {count} | {:.2} | {cpu:.0} |", mib(&sidecar.process, "RssAnon"));
    }
}

pub(crate) fn crowds() {
    println!(
        "| load | slowest probe, ms | peak memory, MiB | checks a second |\n|---|---|---|---|"
    );
    for (name, opening) in OPENINGS {
        besiege(&format!("{CROWD} connections, {name}"), 1, |address| {
            let mut streams = crowd::gather(address, CROWD, &opening());
            for _ in 0..5 {
                sleep_ms(200);
                let dribblers = streams.iter_mut().filter(|_| name != "idle");
                dribblers.for_each(|stream| drop(stream.write(b"a")));
            }
        });
    }
    besiege(&format!("{FLOODERS} callers asking without pause"), FLOODERS, |address| {
        http::request(address, "GET /readyz", "").ok();
    });
}

/// The probes come from the same address as the load, which is the worst case.
fn besiege(title: &str, threads: usize, load: impl Fn(SocketAddr) + Sync) {
    let checks = Arc::new(AtomicU32::new(0));
    let counted = checks.clone();
    let app = start_app(move || _ = counted.fetch_add(1, Relaxed));
    let sidecar = Sidecar::spawn(&mut alone(&format!("--ready http://{app}/")));
    let (started, is_over, mut slowest) = (Instant::now(), AtomicBool::new(false), Duration::ZERO);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !is_over.load(Relaxed) && started.elapsed() < 2 * SIEGE {
                    load(sidecar.address);
                }
            });
        }
        while started.elapsed() < SIEGE {
            let asked = Instant::now();
            assert_eq!(sidecar.verdict("/readyz"), "200 pass");
            slowest = slowest.max(asked.elapsed());
            sleep_ms(20);
        }
        is_over.store(true, Relaxed);
    });
    println!(
        "| {title} | {} | {:.1} | {:.1} |",
        slowest.as_millis(),
        mib(&sidecar.process, "VmHWM"),
        f64::from(checks.load(Relaxed)) / SIEGE.as_secs_f64()
    );
}

/// With no supervisor, so that the process which we measure is the one that serves.
fn alone(flags: &str) -> std::process::Command {
    let mut command = serve(flags);
    command.env_remove("READYLATCH_SUPERVISE");
    command
}
