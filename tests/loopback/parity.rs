//! The kubelet's verdict and the kubelet's request, for every recorded kind of answer.

use crate::support::{app::App, cases, sidecar::Sidecar};

#[test]
fn every_recorded_case_gets_the_kubelets_verdict_and_request() {
    // The kubelet's timeout was a second. Ours is longer, for busy machines, and so is the slow answer.
    let mut cases = cases::all();
    let slow = cases.iter_mut().find(|case| case.name == "slow-2s").unwrap();
    slow.routes["*"]["delay_ms"] = 60_000.into();
    let apps: Vec<_> =
        cases.iter().map(|case| App::closed().serving(&case.routes, case.tls.as_deref())).collect();
    let sidecar =
        Sidecar::with_config(&cases::config(&cases, |n| apps[n].address.port()), "--timeout 4s");
    let mut wrong = Vec::new();
    std::thread::scope(|scope| {
        let sidecar = &sidecar;
        let ask = |n| scope.spawn(move || sidecar.get(&format!("/readyz?container=case-{n}")));
        let asked: Vec<_> =
            (0..cases.len()).map(|n| (crate::support::sleep_ms(10), ask(n)).1).collect();
        for ((case, app), answer) in cases.iter().zip(&apps).zip(asked) {
            let answer = answer.join().unwrap();
            if ((answer.code == 200) == case.kubelet.ready) == case.differs.is_some() {
                wrong.push(format!("{}: {}", case.name, answer.body));
            }
            let recorded = case
                .kubelet
                .request
                .iter()
                .flatten()
                .map(|line| line.replace("{host}:{port}", &app.address.to_string()));
            let recorded: Vec<_> = recorded.collect();
            if !recorded.is_empty() && app.requests().first() != Some(&recorded) {
                wrong.push(format!("{}: sent {:?}", case.name, app.requests().first()));
            }
        }
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
