//! The commands for people, each beside `kubectl get pods`.

use std::time::Instant;

use crate::{
    manifest::{deployment, pod},
    namespace::Namespace,
    release::Release,
    support::{
        fleet::report,
        median,
        process::{readylatch, run},
    },
};

const ROUNDS: usize = 11;

pub(crate) fn beside_kubectl() {
    let release = Release::prepare("helm");
    release.install("");
    release.injects();
    let shop = &release.shop;
    shop.add_viewer();
    let mut web = deployment(pod("web", 0));
    for probe in ["livenessProbe", "readinessProbe"] {
        web["spec"]["template"]["spec"]["containers"][0][probe]["periodSeconds"] = 10.into();
    }
    println!("| load | command | seconds | times `kubectl get pods` |\n|---|---|---|---|");
    for replicas in [1, 40] {
        web["spec"]["replicas"] = replicas.into();
        shop.apply(&web);
        shop.kubectl("rollout status deployment/web --timeout 600s");
        let load = format!("{replicas} pods");
        for command in [
            "status",
            "status --as viewer",
            "status deploy/web",
            "status --json",
            "history",
            "advise",
            "pause 1s deploy/web",
        ] {
            compare(shop, &load, command, || shop.readylatch(command).ok());
        }
    }
    // The controller keeps 500 reports in a namespace.
    let others = [(); 2].map(|()| shop.another());
    for other in &others {
        (0..500)
            .for_each(|n| _ = other.send("POST", "probereports", &report(&format!("w{n}"), 10)));
    }
    for command in ["history -A", "advise -A"] {
        compare(shop, "1,000 reports of 10 entries", command, || {
            run(&mut readylatch(command)).ok()
        });
    }
}

/// The two take turns, so that both meet the same load.
fn compare(namespace: &Namespace, load: &str, command: &str, ours: impl Fn() -> String) {
    let seconds = |work: &dyn Fn() -> String| {
        let started = Instant::now();
        work();
        started.elapsed().as_secs_f64()
    };
    let rounds =
        [(); ROUNDS].map(|()| [seconds(&ours), seconds(&|| namespace.kubectl("get pods"))]);
    let [ours, theirs] = [0, 1].map(|side| median(rounds.iter().map(|it| it[side])));
    println!("| {load} | {command} | {ours:.2} | {:.1} |", ours / theirs);
}
