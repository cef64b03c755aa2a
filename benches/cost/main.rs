//! What the static binary costs, beside its peers. Start this with `benches/run`.

#![allow(clippy::restriction)]

#[path = "../../tests/support/mod.rs"]
pub mod support;

mod fleet;
mod inject;
mod load;
mod peers;

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener},
    time::Duration,
};

use support::{median, process::Running};

fn main() {
    let sections: [(&str, fn()); 6] = [
        ("peers", peers::compare),
        ("containers", load::containers),
        ("crowds", load::crowds),
        ("inject", inject::sizes),
        ("fleet", fleet::against_a_loop),
        ("cluster", fleet::a_large_cluster),
    ];
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    for (name, run) in sections {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            println!("\n## {name}\n");
            run();
        }
    }
}

/// An app that answers 200 and closes. It calls `on_request` for each request.
fn start_app(on_request: impl Fn() + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            if stream.read(&mut [0; 2048]).is_ok_and(|count| count > 0) {
                on_request();
                let answer = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok";
                stream.write_all(answer).ok();
            }
        }
    });
    address
}

/// User and system time of every thread, as the scheduler counts it.
fn cpu_time(process: &Running) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.0.id())).unwrap();
    let of_thread = |thread: std::fs::DirEntry| {
        let numbers = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        numbers.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    threads.flatten().filter_map(of_thread).sum()
}

/// In microseconds.
fn cpu_for_each(process: &Running, count: u32, work: impl FnMut(u32)) -> f64 {
    let before = cpu_time(process);
    (0..count).for_each(work);
    (cpu_time(process) - before).as_secs_f64() * 1e6 / f64::from(count)
}

fn mib(process: &Running, field: &str) -> f64 {
    process.status(field) as f64 / 1024.0
}
