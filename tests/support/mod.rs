//! What the tests, the test app and the benchmarks share. Each uses only a part, so each declares
//! this module `pub`.

pub mod app;
pub mod cases;
pub mod crowd;
pub mod fleet;
pub mod h2_app;
pub mod http;
pub mod process;
pub mod sidecar;
pub mod webhook;

use std::time::{Duration, Instant};

/// Waits for something to become true. The bound only keeps a broken test from hanging.
#[track_caller]
pub fn eventually(what: &str, is_true: impl FnMut() -> bool) {
    assert!(
        becomes_true(Duration::from_secs(30), Duration::from_millis(5), is_true),
        "never happened: {what}"
    );
}

pub fn becomes_true(
    patience: Duration,
    interval: Duration,
    mut is_true: impl FnMut() -> bool,
) -> bool {
    let started = Instant::now();
    while !is_true() {
        if started.elapsed() > patience {
            return false;
        }
        std::thread::sleep(interval);
    }
    true
}

pub fn sleep_ms(ms: u64) {
    std::thread::sleep(Duration::from_millis(ms));
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// A number from the environment, for the tests that also have a long form.
pub fn scale(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

pub fn in_project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The ID that a saved gate must have to be taken up.
pub fn this_boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().into()
}

/// The YAML blocks of a page of the manual.
pub fn yaml_blocks(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(in_project(page)).unwrap();
    text.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

#[expect(clippy::disallowed_methods, reason = "Kubernetes' timestamps go by it")]
pub fn wall_clock() -> std::time::SystemTime {
    std::time::SystemTime::now()
}
