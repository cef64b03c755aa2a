//! The commands across pods, beside a shell loop over `kubectl exec`.

use std::time::Instant;

use crate::support::{fleet::Fleet, process::run};

const PODS: usize = 100;

pub fn against_a_loop() {
    let mut fleet = Fleet::new();
    let _sidecars = Vec::from_iter((0..PODS).map(|n| fleet.start(&format!("shop-{n}"), "")));
    fleet.write("every-exec", "sleep 0.2");
    let seconds = |mut command| {
        let started = Instant::now();
        run(&mut command).ok();
        started.elapsed().as_secs_f64()
    };
    println!("| {PODS} pods | a loop, s | ours, s | ratio |\n|---|---|---|---|");
    for command in ["status", "pause 1h", "resume"] {
        let exec = format!("kubectl exec -n prod shop-$n -c readylatch -- readylatch {command}");
        let mut shell = fleet.program("sh");
        shell.args(["-ec", &format!("for n in $(seq 0 {}); do {exec}; done", PODS - 1)]);
        let (theirs, ours) =
            (seconds(shell), seconds(fleet.command(&format!("{command} deploy/shop"))));
        println!("| {command} | {theirs:.1} | {ours:.1} | {:.2} |", ours / theirs);
    }
}
